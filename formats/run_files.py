"""Read a run's folder: its run.json, its log, its checkpoints and the settings that it hands down.
runs.py writes them.
"""

import json
import math
import os
import re
from collections.abc import Collection, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

from errors import UserError
from support.files import absolute, check_format, read_json
from support.flags import flag_name

Metrics = dict[str, Any]  # one step's numbers: a line of the log

RUN_FORMAT = 3  # of run.json
LOG = "metrics.jsonl"
FILES = "files.json"  # see ingest/reading.py


def checkpoints(run: Path) -> dict[int, Path]:
    """A run's checkpoints by step, oldest first."""
    named = (re.fullmatch(r"step-(\d+)", path.name) for path in run.glob("step-*"))
    return dict(sorted((int(match[1]), run / match[0]) for match in named if match))


def run_around(name: str) -> Path:
    """The run's folder, given that or one of its checkpoints."""
    for folder in Path(name), Path(name).resolve().parent:
        if Path(name).exists() and (folder / "run.json").is_file():
            return folder
    raise UserError(f"{name} is not a run, or a checkpoint in its run's folder")


def run_name(run: Path) -> str:
    """What a legend or a tracker calls a run: its folder's name and, in a sweep, its arm's too."""
    run = run.absolute()
    return f"{run.parent.name}/{run.name}" if re.fullmatch(r"seed-\d+", run.name) else run.name


def read_run(folder: Path) -> dict[str, Any]:
    """A run's run.json; nothing, where there is none of ours."""
    path = folder / "run.json"
    advice = f"restore it, or train in a new --out with --init {folder}"
    described = read_json(path, advice) if path.is_file() else {}
    if "settings" not in described:
        return {}
    described["settings"].setdefault("keep_copies", True)  # it began before copies were cut
    if described.get("format") == 1:
        from formats import migrate

        return migrate.run(described, folder)
    check_format(described, path, RUN_FORMAT)
    if "has_files" not in described:  # it began before the automatic split had passages
        described["settings"]["migrated"]["by_document"] = True
    return described


def read_metrics(run: Path) -> list[Metrics]:
    """Given the run or its log. A crash can leave part of a last line, which is left out."""
    path = run / LOG if run.is_dir() else run
    if not path.exists():
        return []
    try:
        return [json.loads(line) for line in path.read_bytes().split(b"\n")[:-1] if line.strip()]
    except ValueError as error:
        raise UserError(f"{path} has a line that is not JSON; remove that line") from error


# Going on from a stored run: which settings it hands down, and which may change.

# When a setting may differ from the stored run's. One that says nothing never may.
ALWAYS = "always"  # it decides how the run is computed, not what it computes
BY_OUTCOME = "by outcome"  # on resuming, the tokens and the number of steps are compared instead
IN_A_BRANCH = "in a branch"

# Settings whose rule depends on the run's length, and so is applied again when that changes.
BY_LENGTH = ["eval_every", "save_every", "warmup_steps", "fineweb_shards"]


def stored_run(run: Path, kind: Any, flags: dict[str, Any]) -> dict[str, Any]:
    """A run's run.json, with the settings of `kind`, a class of Settings."""
    described = read_run(run)
    if described.get("format") == 1:
        kind.migrate(described["settings"], run, flags)
    return described


def inherited(run: Path, flags: dict[str, Any], kind: Any) -> dict[str, Any]:
    """The settings of the run that these flags resume, or branch from."""
    if flags.get("branch") and "out" not in flags:
        raise UserError("--branch needs --out, a new folder for the branch")
    resumed = os.path.join(".", run) if checkpoints(run) else ""  # ./ keeps it from being a Hub id
    if not resumed:
        if flags.get("branch"):
            run = run_around(flags["branch"])
        elif "out" not in flags or flags.keys() & {"data", "preset", "init"}:
            return {}  # a run that has saved nothing binds only a command that merely names it
    if not (stored := stored_run(run, kind, flags).get("settings")):
        return {}
    data = flags.get("data", stored["data"])
    if "out" not in flags and list(map(absolute, data)) != list(map(absolute, stored["data"])):
        return {}  # a run that was not named, on other data, has nothing to do with this one

    stored["resumed_steps"] = stored.pop("steps")
    lengths = flags.keys() & {"steps", "epochs", "tokens_per_parameter"}
    if any(flags[name] != stored.get(name) for name in lengths):
        again = set(stored["derived"]) & {"eval_every", "save_every"}
        if not flags.get("branch") and flags.get("steps", math.inf) < stored["resumed_steps"]:
            again |= set(stored["derived"]) & {"warmup_steps"}  # the old one may outlast the run
        stored |= dict.fromkeys(again) | {"resumed_steps": 0, "epochs": 0.0}
    if len(data) != len(stored["data"]):
        stored["weights"] = ()
    stored["shortcuts"] = stored.get("shortcuts") is not False  # format 3 may have None
    out = str(flags.get("out", run))
    return stored | {"out": out, "resumed": resumed, "allow_changed_code": False, "max_context": 0}


def split_of_init(init: str, data: Sequence[str]) -> dict[str, Any]:
    """The settings that give a run on the same data the split of the run that it starts from.
    With another, it would validate on text that its weights have been trained on."""
    try:
        stored = read_run(run_around(init)).get("settings", {})
    except UserError:  # it is no run
        return {}
    if not {*map(absolute, data)} >= {*map(absolute, stored.get("data", [""]))}:
        return {}
    names = ["val", "migrated", *["keep_copies"] * (len(data) == len(stored["data"]))]
    return {name: stored[name] for name in names}


def differences(
    settings: Any, before: dict[str, Any], now: dict[str, Any], free: Collection[str]
) -> list[str]:
    """In words, the flags that differ between two run.json, and are not `free` to."""
    found = []
    for f in fields(settings):
        if not f.metadata or f.metadata.get("free") in free or f.name in settings.derived:
            continue
        new = now["settings"][f.name]
        old = before["settings"].get(f.name, new)
        is_same_path = f.name in ("init", "branch") and os.path.abspath(new) == os.path.abspath(old)
        if old != new and not is_same_path:
            was = "not given" if old in (None, "") else old
            found.append(f"{flag_name(f.name)} was {was} and is now {new}")
    return found


def check_same_run(settings: Any, before: dict[str, Any], now: dict[str, Any]) -> None:
    """Refuse to resume the run `before`, if this command would make it another."""
    found = differences(settings, before, now, [ALWAYS, BY_OUTCOME])
    folder, steps = Path(settings.out), now["settings"]["steps"]
    if steps < (reached := max(checkpoints(folder))):
        found.append(f"it has passed step {steps}, and is at {reached}")
    if before["data"] != now["data"]:
        found.insert(0, "the data or its tokens have changed")
    if found:
        raise UserError(
            f"{folder} holds a different run: {'; '.join(found)}. Choose another --out, "
            f"with --init {folder} to start from its weights, or --branch to go on"
        )
