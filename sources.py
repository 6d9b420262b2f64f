"""Users' files to documents: finding the files, and reading each kind.

Nothing here holds a whole file. A text arrives in blocks, and a table one row at a time.
"""

import fnmatch
import gzip
import hashlib
import json
import os
import re
import sysconfig
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

from config import Reading
from documents import Document, Text, from_row
from errors import UserError, need, summary
from files import read_json
from report import Skipped

MAX_LINE = 64 * 2**20  # characters in one line of JSONL
_NOT_TEXT = ("__pycache__", "node_modules", "site-packages")
_STDLIB_TESTS = ("test", "tests", "idle_test", "dist-packages", "lib-dynload")
_SPLIT_WORD = re.compile(r"(?<![a-z])(train|validation|valid|val|dev|test)(?![a-z])")


class Bookmark(NamedTuple):
    """A place in a Hub stream from which reading can go on."""

    state: dict[str, Any]


def parse(source: str) -> tuple[str, str]:
    """`SOURCE#SPLIT` as its two parts. A file that really has a # in its name is left whole."""
    name, mark, split = source.rpartition("#")
    return (name, split) if mark and not os.path.exists(source) else (source, "")


def absolute(source: str) -> str:
    """The same source, named so that it can be found from any folder."""
    name, split = parse(source)
    if not os.path.exists(name):
        return source
    return os.path.abspath(name) + (f"#{split}" if split else "")


def identity(source: str, reading: Reading) -> list[Any]:
    """Something that changes whenever the source does, found without reading it."""
    if source.startswith("hf:"):
        return [source]
    return [absolute(source), *map(stamp, files(source, reading))]


def files(source: str, reading: Reading) -> list[Path]:
    units = _list(source, reading, Skipped())
    return [file for u in units for file in (sorted(u.glob("*.*")) if u.is_dir() else [u])]


def stamp(path: Path) -> list[Any]:
    status = path.stat()
    return [str(path.absolute()), status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def read(
    source: str, reading: Reading, skipped: Skipped, seen: set[bytes], bookmark: Any = None
) -> Iterator[Document | Bookmark]:
    """The source's documents. `seen` holds the hashes of text files that were already read."""
    to_skip = 0 if bookmark else reading.skip_documents
    for item in _read_all(source, reading, skipped, seen, bookmark):
        if not to_skip:
            yield item
        elif not isinstance(item, Bookmark):
            to_skip -= 1


def _read_all(
    source: str, reading: Reading, skipped: Skipped, seen: set[bytes], bookmark: Any
) -> Iterator[Document | Bookmark]:
    def documents(row: Any, where: str) -> Iterator[Document]:
        if document := from_row(row, where, reading.text_field):
            yield document
        else:
            skipped.add("empty rows", where)

    if source.startswith("hf:"):
        for number, row in enumerate(_hub_rows(source, bookmark), 1):
            if isinstance(row, Bookmark):
                yield row
            else:
                yield from documents(row, f"{source} row {number}")
        return
    named = Path(parse(source)[0]).is_file()  # what is named must be read; a folder may hold junk
    for path in _list(source, reading, skipped):
        if is_table(path) or (named and _suffix(path) == ".json"):
            try:
                for where, row in table_rows(path, reading.encoding):
                    yield from documents(row, where)
            except UserError as error:
                hint = "" if named else "; --include picks which of a folder's files are read"
                raise UserError(f"{error}{hint}") from error
            continue
        if reading.text_field != "text":
            if named:
                raise UserError(
                    f"--text-field needs JSONL, Parquet or a datasets folder, not {path}"
                )
            skipped.add("files that have no --text-field", path)
            continue
        try:
            content = _hash_text(path, reading.encoding)
        except UserError:
            if named:
                raise
            skipped.add(f"files that are binary or not {reading.encoding} (see --encoding)", path)
            continue
        if content is None:
            skipped.add("empty files", path)
        elif content in seen:
            skipped.add("exact duplicates", path)
        else:
            seen.add(content)
            yield Text(_blocks(path, reading.encoding))


def _list(source: str, reading: Reading, skipped: Skipped) -> list[Path]:
    """The files and `datasets` folders of a source, in an order that is the same everywhere."""
    name, split = parse(source)
    root = Path(name)
    if source == "stdlib":
        root = Path(sysconfig.get_path("stdlib"))
        return [path for path in walk(root, Skipped(), _STDLIB_TESTS) if path.suffix == ".py"]
    if not name or not root.exists():
        raise UserError(f"{name}: no such file or folder")
    if (root / "dataset_dict.json").is_file():
        splits = {s: [root / s] for s in read_json(root / "dataset_dict.json")["splits"]}
        return choose_split(name, splits, split)
    if root.is_file() or _is_dataset(root):
        return choose_split(name, {"": [root]}, split)
    paths = []
    for path in walk(root, skipped):
        names = path.name.lower(), path.relative_to(root).as_posix().lower()
        if not reading.include or any(fnmatch.filter(names, p.lower()) for p in reading.include):
            paths.append(path)
        else:
            skipped.add("files outside --include", path)
    splits = by_split([path for path in paths if is_table(path)], root)
    if not split and not ("train" in splits and splits.keys() - {"train", ""}):
        return paths
    if not split and sum(map(len, splits.values())) < len(paths) / 2:
        return paths  # a folder of text, in which some tables happen to have such names
    chosen = choose_split(name, splits, split)
    for path in sorted(set(paths) - set(chosen)):
        skipped.add(f"files outside the split {split}", path)
    return chosen


def by_split(paths: list[Path], root: Path) -> dict[str, list[Path]]:
    """Files grouped by the split that their path names, as in data/train-00001.parquet."""
    splits: dict[str, list[Path]] = {}
    for path in paths:
        word = _SPLIT_WORD.search(path.relative_to(root).as_posix().lower())
        splits.setdefault(word[1] if word else "", []).append(path)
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
        elif entry.name in _NOT_TEXT + unwanted and entry.is_dir():
            skipped.add("virtual environments and caches", path)
        elif entry.name == "results.json" or (entry.is_dir() and _is_output(path)):
            skipped.add("runs, results and prepared corpora", path)
        elif entry.is_file() or _is_dataset(path):
            yield path
        elif not entry.is_dir(follow_symlinks=False):
            skipped.add("links to folders and special files", path)
        elif _holds(path, "pyvenv.cfg", "conda-meta"):
            skipped.add("virtual environments and caches", path)
        else:
            yield from walk(path, skipped, unwanted)


def _holds(folder: Path, *names: str) -> bool:
    return any((folder / name).exists() for name in names)


def _is_output(folder: Path) -> bool:
    """Ours. Read as text, it would change the data of the very run that it belongs to."""
    return _holds(folder, "run.json", "prepared.json", "sweep.json") and _holds(
        folder, ".lock", "tokens.bin", "sweep.txt"
    )


def _is_dataset(path: Path) -> bool:
    return (path / "state.json").is_file() and (path / "dataset_info.json").is_file()


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def is_table(path: Path) -> bool:
    by_name = _suffix(path) in (".jsonl", ".ndjson", ".parquet")
    return by_name or path.name.lower().endswith(".json.gz") or path.is_dir()


def open_text(path: Path, encoding: str) -> IO[str]:
    """Without a byte-order mark, and with every kind of line end read as \\n."""
    encoding = "utf-8-sig" if encoding.lower() in ("utf-8", "utf8") else encoding
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    return opener(path, "rt", encoding=encoding)


def _blocks(path: Path, encoding: str, lines: bool = False) -> Iterator[str]:
    try:
        with open_text(path, encoding) as file:
            while block := file.readline(MAX_LINE + 1) if lines else file.read(2**18):
                if "\0" in block:
                    raise UnicodeError
                yield block
    except UnicodeError:
        raise UserError(
            f"{path} is not {encoding} text; save it as UTF-8 or, where the command has "
            "--encoding, name one such as utf-16 or cp1252"
        ) from None
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise UserError(f"{path} is a damaged gzip file ({error}); fetch it again") from error


def lines(path: Path, encoding: str) -> Iterator[tuple[str, str]]:
    """Each line that is not blank, after its place in the words that an error would use."""
    for number, line in enumerate(_blocks(path, encoding, lines=True), 1):
        if len(line) > MAX_LINE:
            raise UserError(f"{path} line {number} is over {MAX_LINE:,} characters; split it")
        if not line.isspace():
            yield f"{path} line {number}", line


def _hash_text(path: Path, encoding: str) -> bytes | None:
    content, empty = hashlib.sha256(), True
    for block in _blocks(path, encoding):
        content.update(block.encode())
        empty = False
    return None if empty else content.digest()


def table_rows(path: Path, encoding: str) -> Iterator[tuple[str, Any]]:
    """The rows of JSONL, Parquet or a `datasets` folder, each after its place."""
    if not path.is_dir() and _suffix(path) != ".parquet":
        for where, line in lines(path, encoding):
            try:
                yield where, json.loads(line.lstrip("\ufeff"))  # joined files keep their marks
            except (ValueError, RecursionError) as error:
                reason = getattr(error, "msg", "nested too deeply")
                raise UserError(
                    f"{where} is not JSON ({reason}); JSONL has one object a line"
                ) from error
        return
    try:
        if path.is_dir():
            batches = (
                need("datasets", "data").load_from_disk(str(path)).with_format("arrow").iter(64)
            )
        else:
            table = need("pyarrow.parquet", "data").ParquetFile(path, pre_buffer=False)
            batches = table.iter_batches(64)
        for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
            yield f"{path} row {number}", row
    except (ValueError, OSError) as error:
        raise UserError(f"cannot read {path}: {summary(error)}") from error


def tables(source: str) -> list[Path]:
    """A source's JSONL and Parquet files and `datasets` folders. A named .json file is JSONL."""
    named = Path(parse(source)[0]).is_file()
    paths = _list(source, Reading(), Skipped())
    return [path for path in paths if is_table(path) or (named and _suffix(path) == ".json")]


def count_rows(source: str, reading: Reading) -> int:
    """The rows in a source's tables, without parsing them. A Hub stream counts as none."""

    def count(path: Path) -> int:
        if path.is_dir():
            return len(need("datasets", "data").load_from_disk(str(path)))
        if _suffix(path) == ".parquet":
            return need("pyarrow.parquet", "data").read_metadata(path).num_rows
        return sum(1 for _ in lines(path, reading.encoding))

    paths = [] if source.startswith("hf:") else _list(source, reading, Skipped())
    return sum(map(count, filter(is_table, paths)))


def _hub_rows(source: str, bookmark: Any) -> Iterator[Any]:
    name, split = parse(source)
    parts = name.removeprefix("hf:").split("/", 2)
    if len(parts) < 2:
        raise UserError(f"{source} should have the form hf:OWNER/NAME or hf:OWNER/NAME/CONFIG")
    datasets = need("datasets", "data")
    try:
        splits = datasets.load_dataset("/".join(parts[:2]), *parts[2:], streaming=True)
        stream = choose_split(name, splits, split)
        if bookmark:
            stream.load_state_dict(bookmark)
        for number, row in enumerate(stream, 1):
            yield row
            if number % 1000 == 0:
                yield Bookmark(stream.state_dict())
    except UserError:
        raise
    except Exception as error:  # the network and the Hub fail in many ways; all mean the same here
        raise UserError(
            f"cannot read {source}: {summary(error)}; the same command goes on where this stopped"
        ) from error
