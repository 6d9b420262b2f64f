"""Files that survive a crash, the cache folder, and fingerprints of what files hold."""

import hashlib
import json
import os
import platform
import shutil
import tempfile
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any

import filelock  # comes with torch

from errors import Incompatible, UserError
from support.console import say, size

FORMAT = 1  # the version of every kind of file that does not name its own
LARGE = 2**26  # bytes; a smaller file is read faster than a user notices
_states_in_use: dict[Path, Path] = {}  # in the cache: for some sources, the folder of their state


def read_json(path: Path, advice: str = "restore or remove it") -> dict[str, Any]:
    try:
        value = json.loads(path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON ({error}); {advice}") from error
    if not isinstance(value, dict):
        raise UserError(f"{path} should hold a JSON object; {advice}")
    return value


def read_versioned(path: Path) -> dict[str, Any]:
    return check_format(read_json(path), path)


def check_format(value: dict[str, Any], path: Path, known: int = FORMAT) -> dict[str, Any]:
    if value.get("format") != known:
        raise Incompatible(
            f"{path} has format {value.get('format')}, which this flatgpt cannot read; "
            "if a newer flatgpt wrote it, upgrade"
        )
    return value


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
    """The file is the old one or the new one, whenever the process ends."""
    path = path.resolve()  # or a link would itself be replaced
    draft = path.with_name(path.name + ".partial")
    try:
        draft.write_text(text, encoding="utf-8")
        flush(draft)
        draft.replace(path)
    except OSError as error:
        draft.unlink(missing_ok=True)
        raise UserError(f"cannot write {path}: {error.strerror}") from error


def flush(draft: Path) -> None:
    """Wait until a file or a folder is really on the disk, so that it may be renamed into place."""
    for file in filter(Path.is_file, [draft, *draft.rglob("*")]):
        with file.open("r+b") as handle:
            os.fsync(handle.fileno())


def delete(folder: Path) -> None:
    """It is renamed first, so that a half-deleted one is never read."""
    shutil.rmtree(folder.rename(f"{folder}.partial"))


def locked(path: Path, refusal: str = "") -> AbstractContextManager[Any]:
    """Be the only process inside: wait for any other, or, given a `refusal`, raise that."""
    try:
        return filelock.FileLock(path).acquire(blocking=not refusal)
    except filelock.Timeout as error:
        raise UserError(refusal) from error


def cache_folder() -> Path:
    """For what can be made again: tokenized text, vocabularies, large files' hashes."""
    folder = Path(os.environ.get("FLATGPT_CACHE") or Path.home() / ".cache" / "flatgpt")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"cannot make {folder} ({error.strerror}); set FLATGPT_CACHE") from error
    return folder


def lock_for(path: Path) -> Path:
    """Where to lock a path, without leaving a file beside it."""
    return cache_folder() / "locks" / digest(str(path.resolve()))


def cache_entry(sources: Any, state: Any, how: Any) -> Path:
    """Where to keep what is made, in some way, from sources in their present state."""
    host = platform.node()  # hosts that share the cache may have different files at one path
    folder = cache_folder() / f"sources-{digest([host, sources])}"
    _states_in_use[folder] = folder / digest(state)
    return _states_in_use[folder] / digest(how)


def evict_outdated() -> None:
    """Delete what was made from earlier states of the sources that this process has opened."""
    while _states_in_use:
        folder, in_use = _states_in_use.popitem()
        for outdated in set(folder.glob("*")) - {in_use}:
            with suppress(OSError):  # on Windows, a run that still reads it keeps it
                delete(outdated)


def digest(value: Any) -> str:
    """A short fingerprint of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def digest_files(paths: Iterable[Path]) -> str:
    return digest([remembered(path, path.stat().st_size, _sha256, path) for path in paths])


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def remembered(path: Path, n_bytes: int, read: Callable[[Any], Any], part: Any) -> Any:
    """`read(part)`, of `n_bytes` of a file. A large file is read again only once it changes."""
    if n_bytes < LARGE:
        return read(part)
    status = path.stat()  # its number, unlike its path, stays when its folder is renamed
    key = [status.st_ino, status.st_mtime_ns, status.st_ctime_ns, path.name, n_bytes, read.__name__]

    def check() -> Any:
        say(f"checking {path} ({size(n_bytes)})")
        return read(part)

    return once("file", key, check)


def once(kind: str, key: Any, compute: Callable[[], Any]) -> Any:
    """What `compute` gives, kept in the cache. Of several ranks one computes, and the rest wait."""
    record = cache_folder() / f"{kind}-{digest(key)}.json"
    with locked(lock_for(record)):
        if not record.exists():
            write_json(record, {"found": compute()})
    return read_json(record)["found"]


def parse_source(source: str) -> tuple[str, str]:
    """`SOURCE#SPLIT` as its two parts. A file that really has a # in its name is left whole."""
    name, mark, split = source.rpartition("#")
    return (name, split) if mark and not os.path.exists(source) else (source, "")


def absolute(source: str) -> str:
    """The same source, named so that it can be found from any folder."""
    name = parse_source(source)[0]
    return os.path.abspath(name) + source.removeprefix(name) if os.path.exists(name) else source
