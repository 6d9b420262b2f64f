"""What earlier releases of this recipe stored, as today's code needs it."""

from pathlib import Path
from typing import Any

import checkpoint
from formats.run_files import checkpoints
from recipes.speech.tokens import mark

# The recipe's flags, for a model that did not store them.
_FIRST_TASKS = dict(
    task_weights=[2.0, 1.0, 1.0], list_size=25, without_true_words=0.2, loss_on="transcript",
    blur=0.3, span=0, drill=0, respell=0.0, pack=False, rare_words="",
)  # fmt: skip


def add_tasks(settings: dict[str, Any], run: Path, flags: dict[str, Any]) -> None:
    """Format 1 kept these flags in checkpoints, and in the fingerprint unless they were off. At
    first it only hashed them, so today's command has to say them again."""
    stored = {name: flags[name] for name in _FIRST_TASKS if name in flags}
    if checkpoints(run):
        notes: Any = checkpoint.notes_of(str(run))
        stored = notes.get("tasks", stored)
    tasks: dict[str, Any] = _FIRST_TASKS | stored
    tasks["task_weights"] = list(tasks["task_weights"])
    optional = "span", "drill", "respell", "pack"
    hashed = {name: value for name, value in tasks.items() if value or name not in optional}
    settings["migrated"]["hashed_tasks"] = [hashed | {"rare_words": ""}]
    settings |= tasks


def with_tasks(notes: Any) -> Any:
    """A model that was trained without --pack reads its list after the audio. One that does not
    say whether it had entity labels may be asked for entities."""
    tasks = _FIRST_TASKS | notes.get("tasks", {})
    return dict(list_first=tasks["pack"], list_size=tasks["list_size"], entities=True) | notes


def with_marks(line: Any) -> Any:
    """An utterance's `entities` were a list without their places."""
    entities = line.pop("entities", None)
    return {"labelled": None if entities is None else mark(line["text"], entities)} | line
