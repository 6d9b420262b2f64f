"""The code that trains a run: kept with the run, so that a later edit can be noticed and undone."""

import functools
import os
import sys
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from support.files import digest, publish

ROOT = Path(__file__).parent.parent


@functools.cache  # an edit made while a sweep runs does not reach the process that runs it
def _text(name: str) -> str:
    path = ROOT / name
    return path.read_text("utf-8", "replace") if path.is_file() else ""


def _running() -> dict[str, str]:
    """Each file of this folder that the process has imported, the user's own too, with its text."""
    files = [str(getattr(m, "__dict__", {}).get("__file__")) for m in list(sys.modules.values())]
    inside = [Path(file).relative_to(ROOT) for file in files if file.startswith(f"{ROOT}{os.sep}")]
    names = [p.as_posix() for p in inside if p.suffix == ".py" and "site-packages" not in p.parts]
    return {name: _text(name) for name in sorted(names)}


def record(run: Path, step: int) -> dict[str, Any]:
    """Copy the code into the run's folder, and describe it for run.json."""
    texts, path = _running(), run / f"code-{step:06d}.zip"
    draft = path.with_name(path.name + ".partial")
    with zipfile.ZipFile(draft, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, text in texts.items():
            archive.writestr(name, text)
    publish(draft, path)
    return {"step": step, "files": {name: digest(text) for name, text in texts.items()}}


def changed(records: Sequence[dict[str, Any]]) -> str:
    """The files that are no longer as recorded, in words; "" if there are none."""
    recorded = [pair for one in records for pair in one["files"].items()]
    names = sorted({name for name, then in recorded if digest(_text(name)) != then})
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")
