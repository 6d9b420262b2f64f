"""`--branch`: a new run that goes on from another's checkpoint, with its optimizer and its log."""

from pathlib import Path
from typing import Any

import checkpoint
from config import Settings
from errors import UserError
from formats.run_files import run_around
from support.console import say, warn
from support.files import write_json, write_text
from training.resuming import ALWAYS, BY_OUTCOME, IN_A_BRANCH, differences, stored_run

_OF_TRAINING = ("step", "tokens", "loss", "lr", "grad_norm", "seconds")


def begin(settings: Settings, now: dict[str, Any]) -> dict[str, Any]:
    """The state to go on from. `now` is the branch's run.json, which gets its second warm-up."""
    run = run_around(settings.branch)
    parent = stored_run(run, type(settings), vars(settings))
    folder = checkpoint.read_model(settings.branch, Path, weights=True)
    state = checkpoint.read_state(folder, settings.allow_changed_code)
    step = state["metrics"]["step"]
    _check(settings, parent, now, step)

    now["second_warmup"] = parent.get("second_warmup", [0, 0])
    if (folder / checkpoint.RESUME).exists():
        state |= checkpoint.load_resume(folder)
    else:
        resolved = now["settings"]
        n_steps = max(1, min(resolved["warmup_steps"], (resolved["steps"] - step) // 4))
        now["second_warmup"] = [step, step + n_steps]
        warn(
            f"{folder} has no optimizer state, so the branch warms up again for {n_steps} steps; "
            "--keep-state N keeps it in every Nth checkpoint"
        )
    if parent["data"] != now["data"]:  # its ranking and its scores are of other text
        state.pop("curriculum", None)
        state["metrics"] = {name: state["metrics"][name] for name in _OF_TRAINING}

    say(f"branching from {folder}")
    write_json(Path(settings.out, "run.json"), now)  # first, so that the log is known as ours
    log = run / "metrics.jsonl"
    write_text(Path(settings.out, log.name), log.read_text("utf-8") if log.exists() else "")
    return state


def _check(settings: Settings, parent: dict[str, Any], now: dict[str, Any], step: int) -> None:
    found = differences(settings, parent, now, [ALWAYS, BY_OUTCOME, IN_A_BRANCH])
    if checkpoint.tokenizer_of(settings.origin).fingerprint != now["data"]["tokenizer"]:
        found.append("the tokenizer differs")
    if found:
        raise UserError(
            "a branch may change the length, the schedule, learning rates and the data, but "
            f"{'; '.join(found)}. For more, start from the weights with --init"
        )
    if (steps := now["settings"]["steps"]) <= step:
        raise UserError(
            f"the branch begins at step {step} and would end at {steps}; "
            "give a larger --steps, which counts from the parent's start"
        )
