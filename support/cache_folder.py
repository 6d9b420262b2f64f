"""The folder for what can be made again: tokenized text, vocabularies, large files' hashes."""

import hashlib
import os
import platform
import shutil
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from errors import UserError
from support.console import say, size
from support.files import digest, locked, read_json, write_json

_LARGE = 2**26  # bytes; a smaller file is read faster than a user notices


def cache_folder() -> Path:
    folder = Path(os.environ.get("FLATGPT_CACHE") or Path.home() / ".cache" / "flatgpt")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"cannot make {folder} ({error.strerror}); set FLATGPT_CACHE") from error
    return folder


def lock_for(path: Path) -> Path:
    """Where to lock a user's path, without leaving a file beside it."""
    return cache_folder() / f"{digest(str(path.resolve()))}.lock"


def remembered(path: Path, question: str, n_bytes: int, read: Callable[[], Any]) -> Any:
    """What `read` finds in `n_bytes` of a file. A large file is read again only once it changes."""
    if n_bytes < _LARGE:
        return read()
    status = path.stat()  # its number, unlike its path, stays when its folder is renamed
    stamp = [status.st_size, status.st_mtime_ns, status.st_ctime_ns]
    record = cache_folder() / f"file-{digest([status.st_ino, path.name, question])}.json"
    with locked(cache_folder() / "files.lock"):
        if not record.exists() or read_json(record)["stamp"] != stamp:
            say(f"checking {path} ({size(n_bytes)})")
            write_json(record, {"stamp": stamp, "found": read()})
        return read_json(record)["found"]


def _sha256(path: Path) -> str:
    def read() -> str:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    return remembered(path, "sha256", path.stat().st_size, read)


def drop_outdated(entry: Path, sources: Any, state: Any) -> None:
    """Note that `entry` is made from `sources` in this `state`, and delete all that was made from
    them in another. Hosts that share the folder may have different files at one path."""
    record = cache_folder() / f"sources-{digest([platform.node(), sources])}.json"
    with locked(cache_folder() / "sources.lock"):
        states = read_json(record) if record.exists() else {}
        for name in [name for name in states if states[name] != digest(state)]:
            # Renamed first, so that a half-deleted one is never read. A run that has it open goes
            # on reading it, or, on Windows, keeps it from being renamed.
            with suppress(OSError):
                shutil.rmtree(entry.with_name(name).rename(entry.with_name(f"{name}.outdated")))
            if not entry.with_name(name).exists():
                del states[name]
        write_json(record, states | {entry.name: digest(state)})


def digest_files(paths: Iterable[Path]) -> str:
    return digest([_sha256(path) for path in paths])
