"""Files that survive a crash: what is written appears whole or not at all."""

import hashlib
import json
import os
import sqlite3
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from errors import UserError

FORMAT = 1  # the version of every file format that this project defines


class OtherFormat(UserError):
    """The file is whole, but not for this version to read."""


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON ({error}); restore or remove it") from error
    if not isinstance(value, dict):
        raise UserError(f"{path} should hold a JSON object; restore or remove it")
    return value


def read_versioned(path: Path) -> dict[str, Any]:
    value = read_json(path)
    check_format(value, path)
    return value


def check_format(value: dict[str, Any], path: Path) -> None:
    if value.get("format") != FORMAT:
        raise OtherFormat(
            f"{path} has format {value.get('format')}, and this flatgpt reads format {FORMAT}; "
            "if a newer flatgpt wrote it, upgrade"
        )


def check_writable(path: Path) -> None:
    """Make the folder that `path` will be in, and fail now if the work could not be kept there."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise UserError(f"cannot write {path} ({error.strerror}); choose another place") from error


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=1, ensure_ascii=False) + "\n")


def write_text(path: Path, text: str) -> None:
    path = path.resolve() if path.is_symlink() else path  # or the link itself would be replaced
    draft = path.with_name(path.name + ".partial")
    try:
        draft.write_text(text, encoding="utf-8")
        publish(draft, path)
    except OSError as error:
        draft.unlink(missing_ok=True)
        raise UserError(f"cannot write {path}: {error.strerror}") from error


def publish(draft: Path, path: Path) -> None:
    """Rename a finished file or folder into place, once its bytes are really on the disk."""
    flush(draft)
    draft.replace(path)


def flush(draft: Path) -> None:
    for file in draft.rglob("*") if draft.is_dir() else [draft]:
        if file.is_file():
            with file.open("r+b") as handle:
                os.fsync(handle.fileno())


@contextmanager
def locked(path: Path, refusal: str = "") -> Iterator[None]:
    """Be the only process inside: wait for any other, or, given a `refusal`, raise that.

    SQLite is the standard library's one portable file lock. It ends with its process, however
    that ends, so there is never a stale lock to remove.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()
    with closing(sqlite3.connect(path, timeout=0)) as lock:
        while True:
            try:
                lock.executescript("PRAGMA journal_mode = OFF; BEGIN IMMEDIATE")
                break
            except sqlite3.OperationalError as error:
                if error.sqlite_errorcode != sqlite3.SQLITE_BUSY:
                    raise UserError(f"cannot lock {path}: {error}") from error
                if refusal:
                    raise UserError(refusal) from error
                time.sleep(0.2)
        yield


def digest(value: Any) -> str:
    """A short fingerprint of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def parse_source(source: str) -> tuple[str, str]:
    """`SOURCE#SPLIT` as its two parts. A file that really has a # in its name is left whole."""
    name, mark, split = source.rpartition("#")
    return (name, split) if mark and not os.path.exists(source) else (source, "")


def absolute(source: str) -> str:
    """The same source, named so that it can be found from any folder."""
    name, split = parse_source(source)
    if not os.path.exists(name):
        return source
    return os.path.abspath(name) + (f"#{split}" if split else "")
