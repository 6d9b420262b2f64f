"""Which files a source means, and the text in them.

A source is a file, a folder without its junk, one of its splits, or `stdlib`. A file's text comes
in blocks or in lines, whatever compresses it and whichever system saved it.
"""

import fnmatch
import importlib
import os
import re
import sysconfig
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

from config import Reading
from core.console import Skipped
from core.files import absolute, read_json
from core.files import parse_source as parse
from errors import UserError, need, summary

_NOT_TEXT = ("__pycache__", "node_modules", "site-packages")
_STDLIB_TESTS = ("test", "tests", "idle_test", "dist-packages", "lib-dynload")
_SPLIT_WORD = re.compile(r"(?<![a-z])(train|validation|valid|val|dev|eval|test)(?:ing)?(?![a-z])")
_PROSE = (".txt", ".text", ".md", ".raw", ".tokens")
VALIDATION = ("val", "validation", "valid", "dev", "eval")
PREPARED = "prepared.json"
TABLES = (".jsonl", ".ndjson", ".parquet")  # these always are
SHEETS = (".csv", ".tsv")
MAX_LINE = 2**26  # characters
_COMPRESSIONS = {".gz": "gzip", ".xz": "lzma", ".bz2": "bz2", ".zst": "pyzstd", ".zstd": "pyzstd"}
Splits = dict[str, list[Path]]


class Text(NamedTuple):
    blocks: Iterable[str]  # a long text need not be in memory at once


class Bookmark(NamedTuple):
    """A place in a Hub stream from which reading can go on."""

    state: dict[str, Any]


class Unusable(Exception):
    """A row or a file to pass over. The message is the reason, in the plural."""


def is_prepared(source: str) -> bool:
    return Path(parse(source)[0], PREPARED).is_file()


def is_fineweb(source: str) -> bool:
    """A file or folder of that name wins."""
    return parse(source)[0] == "fineweb" and not os.path.exists("fineweb")


def is_tokenized(source: str) -> bool:
    return is_prepared(source) or is_fineweb(source) or bool(token_files(source))


def token_files(source: str) -> dict[str, list[Path]]:
    """A source's token files by split; nothing if it is another kind of source."""
    root = Path(parse(source)[0])
    if root.is_file():
        return {"": [root]} if root.suffix.lower() == ".bin" else {}
    if not root.is_dir() or is_prepared(source):
        return {}
    entries = sorted(path for path in root.iterdir() if not path.name.startswith("."))
    paths = [path for path in entries if path.suffix.lower() == ".bin"]
    splits = by_split(paths, root)
    return splits if "train" in splits or paths == entries else {}


def identity(source: str, reading: Reading) -> list[Any]:
    """Something that changes whenever the source does, found without reading it."""
    if source.startswith("hf:"):
        return [source]
    return [absolute(source), *map(stamp, files(source, reading))]


def files(source: str, reading: Reading) -> list[Path]:
    units = find(source, reading, Skipped())
    return [file for u in units for file in (sorted(u.glob("*.*")) if u.is_dir() else [u])]


def stamp(path: Path) -> list[Any]:
    status = path.stat()
    return [str(path.absolute()), status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def find(source: str, reading: Reading, skipped: Skipped) -> list[Path]:
    """The files and `datasets` folders of a source, in an order that is the same everywhere."""
    name, split = parse(source)
    if source == "stdlib":
        root = Path(sysconfig.get_path("stdlib"))
        return [path for path in walk(root, Skipped(), _STDLIB_TESTS) if path.suffix == ".py"]
    paths, splits = _survey(name, reading, skipped)
    if not split and not _is_split_up(paths, splits):
        loosely = by_split(paths, Path(name)) if len(paths) > 1 else {}
        loosely.pop("", None)
        if _is_split_up(paths, loosely):
            what = "files that may be held out are read too, unless --include leaves them out"
            skipped.doubt(what, next(loosely[word][0] for word in loosely if word != "train"))
        return paths
    chosen = choose_split(name, splits, split or "train" * ("train" in splits))
    for path in [] if split else sorted(set(paths) - set(chosen)):
        skipped.add("files outside the training split", path)
    return chosen


def held_out(source: str, reading: Reading, words: Sequence[str] = VALIDATION) -> str | None:
    """`SOURCE#SPLIT` for the first of these splits that comes with a source's training split."""
    if parse(source)[1] or not Path(source).is_dir():
        return None
    paths, splits = _survey(source, reading, Skipped())
    found = [word for word in words if word in splits and "train" in splits]
    return f"{source}#{found[0]}" if found and _is_split_up(paths, splits) else None


def _survey(name: str, reading: Reading, skipped: Skipped) -> tuple[list[Path], Splits]:
    root = Path(name)
    if not name or not root.exists():
        raise UserError(f"{name}: no such file or folder")
    if (root / "dataset_dict.json").is_file():
        names = read_json(root / "dataset_dict.json")["splits"]
        return [root / split for split in names], {split: [root / split] for split in names}
    if root.is_file() or _is_dataset(root):
        return [root], {}
    paths = []
    for path in walk(root, skipped):
        names = path.name.lower(), path.relative_to(root).as_posix().lower()
        if not reading.include or any(fnmatch.filter(names, p.lower()) for p in reading.include):
            paths.append(path)
        else:
            skipped.add("files outside --include", path)
    splits = by_split([path for path in paths if _may_name_a_split(path, root)], root)
    splits.pop("", None)
    return paths, splits


def _may_name_a_split(path: Path, root: Path) -> bool:
    """Tables may, and so may wiki.train.raw; train.py and train-journey.txt may not."""
    if has_table_suffix(path):
        return True
    name = plain_name(path.relative_to(root))
    name = name.with_suffix("") if name.suffix in _PROSE else name
    return bool(
        re.search(rf"{_SPLIT_WORD.pattern}([\d_-]|of|data|set)*(/[^.]*)?$", name.as_posix())
    )


def _is_split_up(paths: list[Path], splits: Splits) -> bool:
    """A folder of text, in which a few files happen to have such names, is not."""
    if len(splits) < 2:
        return False
    named = [path for part in splits.values() for path in part]
    if "train" not in splits:
        return all(path.with_name("dataset_dict.json").exists() for path in named)
    own, everything = (sum(path.stat().st_size for path in part) for part in (named, paths))
    return 2 * len(named) >= len(paths) or 2 * own >= everything


def by_split(paths: list[Path], root: Path) -> Splits:
    """Files grouped by the split that their path names, as in data/train-00001.parquet."""
    splits: Splits = {}
    for path in paths:
        *folders, name = path.relative_to(root).as_posix().lower().split("/")
        found = [*map(_SPLIT_WORD.fullmatch, folders), *map(_SPLIT_WORD.search, [name, *folders])]
        splits.setdefault(next((word[1] for word in found if word), ""), []).append(path)
    return splits


def choose_split(name: str, splits: dict[str, Any], split: str) -> Any:
    if split and split in splits:
        return splits[split]
    if not split and len(splits) == 1:
        return next(iter(splits.values()))
    if names := [known for known in splits if known]:
        raise UserError(f"{name} has the splits {', '.join(names)}; name one: '{name}#{names[0]}'")
    raise UserError(f"{name} has no splits; leave out #{split}")


def walk(folder: Path, skipped: Skipped, unwanted: tuple[str, ...] = ()) -> Iterator[Path]:
    """Every file and `datasets` folder that could be the user's text."""
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        path = folder / entry.name
        if entry.name.startswith("."):
            skipped.add("hidden files and folders", path)
        elif entry.name == "results.json" or (entry.is_dir() and _is_output(path)):
            skipped.add("runs, results and prepared corpora", path)
        elif entry.is_file() or _is_dataset(path):
            yield path
        elif not entry.is_dir(follow_symlinks=False):
            skipped.add("links to folders and special files", path)
        elif entry.name in _NOT_TEXT + unwanted or _holds(path, "pyvenv.cfg", "conda-meta"):
            skipped.add("virtual environments and caches", path)
        else:
            yield from walk(path, skipped, unwanted)


def _holds(folder: Path, *names: str) -> bool:
    return any((folder / name).exists() for name in names)


def _is_output(folder: Path) -> bool:
    """Ours. Read as text, it would change the data of the very run that it belongs to."""
    return _holds(folder, "run.json", PREPARED, "sweep.json") and _holds(
        folder, "metrics.jsonl", "tokens.bin", "sweep.txt"
    )


def _is_dataset(path: Path) -> bool:
    return (path / "state.json").is_file() and (path / "dataset_info.json").is_file()


def is_file(source: str) -> bool:
    return Path(parse(source)[0]).is_file()


class NotText(UserError):
    """The file is whole, but no text in the given encoding."""


def plain_name(path: Path) -> Path:
    """In lower case, and without the suffix of a compression."""
    name = Path(path.as_posix().lower())
    return name.with_suffix("") if name.suffix in _COMPRESSIONS else name


def suffix(path: Path) -> str:
    return plain_name(path).suffix


def open_file(path: Path, encoding: str | None = None) -> IO:
    """As bytes; or as text, without a byte-order mark and with every line end read as \\n."""
    name = _COMPRESSIONS.get(path.suffix.lower(), "io")
    library = need(name, "data") if name == "pyzstd" else importlib.import_module(name)
    if encoding and encoding.lower() in ("utf-8", "utf8"):
        encoding = "utf-8-sig"
    return library.open(path, "rt" if encoding else "rb", encoding=encoding)


def blocks(path: Path, encoding: str, by_line: bool = False) -> Iterator[str]:
    with open_file(path, encoding) as file:
        try:
            while block := file.readline(MAX_LINE + 1) if by_line else file.read(2**18):
                if "\0" in block:
                    raise UnicodeError
                yield block
        except UnicodeError:
            raise NotText(_why_not_text(path, encoding)) from None
        except Exception as error:  # each library has error types of its own
            raise UserError(f"{path} is damaged ({summary(error)}); fetch it again") from error


def _why_not_text(path: Path, encoding: str) -> str:
    if suffix(path) in (".xls", ".xlsx", ".ods"):
        return f"{path} is a spreadsheet; save it as CSV"
    with open_file(path) as file:
        start = file.read(4096)
    in_utf16 = start[:2] in (b"\xff\xfe", b"\xfe\xff")
    if not in_utf16 and (b"\0\0" in start or start.startswith(b"%PDF")):
        return f"{path} is a binary file; unpack it if it is an archive, or save it as plain text"
    return (
        f"{path} is not {encoding} text; save it as UTF-8 or, where the command has "
        "--encoding, name one such as utf-16 or cp1252"
    )


def opening(path: Path, encoding: str) -> str:
    """Enough of a file to tell its kind. Nothing if it is not text."""
    try:
        return next(blocks(path, encoding), "")
    except NotText:
        return ""


def lines(path: Path, encoding: str, blank: bool = False) -> Iterator[tuple[str, str]]:
    """Each line after its place, in the words that an error would use. `blank` ones too?"""
    for number, line in enumerate(blocks(path, encoding, by_line=True), 1):
        if len(line) > MAX_LINE:
            raise UserError(f"{path} line {number} is over {MAX_LINE:,} characters; split it")
        if blank or not line.isspace():
            yield f"{path} line {number}", line


def has_table_suffix(path: Path) -> bool:
    """Of a table, though a sheet or a JSON file may turn out to be mere text."""
    return path.is_dir() or suffix(path) in (*TABLES, *SHEETS, ".json")
