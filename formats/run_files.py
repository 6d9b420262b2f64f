"""Read a run's folder: its run.json, its log and its checkpoints. runs.py writes them."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from errors import UserError
from support.files import check_format, read_json

Metrics = dict[str, Any]  # one step's numbers: a line of the log

RUN_FORMAT = 3  # of run.json
LOG = "metrics.jsonl"
FILES = "files.json"  # see training/reading.py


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
    return [metrics for metrics, _ in log_lines(run / LOG if run.is_dir() else run)]


def log_lines(path: Path) -> Iterator[tuple[Metrics, int]]:
    """Each line's metrics, and where it ends. A crash can leave part of a last line."""
    if not path.exists():
        return
    with path.open("rb") as log:
        try:
            for line in log:
                if line.endswith(b"\n") and line.strip():
                    yield json.loads(line), log.tell()
        except ValueError as error:
            raise UserError(f"{path} has a line that is not JSON; remove that line") from error
