"""A copy of the code that trained a run, so that a later edit can be noticed and undone."""

import functools
import sys
import zipfile
from pathlib import Path
from typing import Any

from support.files import digest

ROOT = Path(__file__).parent.parent


def keep_code(run: Path, step: int) -> dict[str, Any]:
    """Copy each file of the checkout that the process has imported, the user's own too, into the
    run's folder. Returns their fingerprints."""
    fingerprints = {}
    with zipfile.ZipFile(run / f"code-{step:06d}.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for module in list(sys.modules.values()):
            path = Path(getattr(module, "__dict__", {}).get("__file__") or "")
            name = path.as_posix().removeprefix(ROOT.as_posix() + "/")
            is_ours = path.is_relative_to(ROOT) and "site-packages" not in name
            if is_ours and name not in fingerprints:
                archive.writestr(name, _source(name))
                fingerprints[name] = digest(_source(name))
    return {"step": step, "files": fingerprints}


def changed_code(kept: list[dict[str, Any]]) -> str:
    """The files that are no longer as they were kept, in words; "" if there are none."""
    pairs = [pair for one in kept for pair in one["files"].items()]
    names = sorted({name for name, then in pairs if digest(_source(name)) != then})
    return ", ".join(names[:5]) + " and more" * (len(names) > 5)


@functools.cache  # an edit made while a sweep runs does not reach the process that runs it
def _source(name: str) -> str:
    return (ROOT / name).read_text("utf-8", "replace") if (ROOT / name).is_file() else ""
