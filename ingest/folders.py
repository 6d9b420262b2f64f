"""Make a folder so that it is either whole or not there, and finished work is never lost."""

import shutil
from collections.abc import Callable
from pathlib import Path

from errors import UserError
from ingest.store import META, read_meta
from support.cache_folder import lock_for
from support.console import say
from support.files import flush, locked

Write = Callable[[Path], None]


def make_once(folder: Path, write: Write) -> bool:
    """Whether this call made the cache's folder. Of several ranks one does the work and the rest
    wait, before they have met each other, so that there is no timeout to run into."""
    with locked(folder.with_name(folder.name + ".lock")):
        if folder.exists():
            return False
        _make(folder.with_name(folder.name + ".partial"), folder, write)
        return True


def make_folder(out: Path, key: str, write: Write) -> None:
    """Let `write` fill a draft that becomes `out`; unless `out` was made with this key before."""
    out = out.resolve()
    with locked(lock_for(out)):
        if (out / META).exists() and read_meta(out).get("key") == key:
            say(f"{out} is prepared from these sources already; delete it to prepare it again")
            return
        if (out / META).exists():
            raise UserError(f"{out} holds other data; delete it, or choose another --out")
        draft = out.with_name(f".{out.name}-{key}.partial")
        if out.is_dir() and not draft.exists():  # perhaps a disk of its own, so work inside it
            draft = out / draft.name
        inside = out.iterdir() if out.is_dir() else []
        theirs = [p for p in inside if not p.name.startswith((".", "lost+found"))]
        if out.is_file() or theirs:
            raise UserError(f"--out {out} must be a new or an empty folder")
        _make(draft, out, write)


def _make(draft: Path, folder: Path, write: Write) -> None:
    written = False
    try:
        write(draft)
        flush(draft)
        written = True
        if folder.exists():  # it counts as prepared once its description is there
            for entry in sorted(draft.iterdir(), key=lambda entry: entry.name == META):
                entry.rename(folder / entry.name)
            draft.rmdir()
        else:
            draft.rename(folder)
    except OSError as error:
        kept = f"; the finished files are in {draft}" if written else ""
        raise UserError(f"cannot prepare {folder}: {error}{kept}") from error
    finally:
        if not written and not any(draft.rglob("progress.json")):  # a Hub stream can go on from it
            shutil.rmtree(draft, ignore_errors=True)
