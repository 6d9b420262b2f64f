"""What --data and --val can name: a file, a folder, one of its splits (`SOURCE#test`), or `stdlib`.

A command surveys its sources once (survey.py), divides them between training and validation
(dividing.py), and from then on works with lists of files. Text, rows and the recipes all do so. A
source that is tokenized already, or is on the Hub, is opened by its name.
"""

import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from config import Reading
from ingest.marks import marks_among
from ingest.walking import PREPARED
from support.files import absolute
from support.files import parse_source as parse

Files = dict[Path, str]  # each with the split that its rows must be in, for `in_split`


class Source(NamedTuple):
    name: str
    files: Files = {}

    def paths(self) -> list[Path]:
        """With the files of each `datasets` folder in place of that folder."""
        return [p for unit in self.files for p in inside(unit)]

    def identity(self) -> list[Any]:
        """Something that changes whenever the source does, found without reading it."""
        return [absolute(self.name), *map(stamp, self.paths())]


class Part(NamedTuple):
    """Sources that are prepared together. With no `val`, some of their text is held out."""

    train: Sequence[Source]
    val: Sequence[Source]
    reading: Reading
    test: Sequence[Source] = ()


def inside(unit: Path) -> list[Path]:
    return sorted(unit.glob("*.*")) if unit.is_dir() else [unit]


def describe(sources: Sequence[Source]) -> str:
    names = [source.name for source in sources]
    return " ".join(names) if len(names) < 4 else f"{names[0]} and {len(names) - 1} more"


def is_file(source: str) -> bool:
    return os.path.isfile(parse(source)[0])


def is_prepared(source: str) -> bool:
    return os.path.isfile(os.path.join(parse(source)[0], PREPARED))


def is_fineweb(source: str) -> bool:
    """A file or folder of that name wins."""
    return parse(source)[0] == "fineweb" and not os.path.exists("fineweb")


def is_tokenized(source: str) -> bool:
    return is_prepared(source) or is_fineweb(source) or bool(token_files(source))


def token_files(source: str) -> dict[str, Files]:
    """A source's token files by split; nothing if it is another kind of source."""
    root = Path(parse(source)[0])
    if not root.is_dir() or is_prepared(source):
        return {"train": {root: ""}} if root.suffix.lower() == ".bin" and root.is_file() else {}
    names = sorted(name for name in os.listdir(root) if not name.startswith("."))
    paths = [root / name for name in names if name.lower().endswith(".bin")]
    marks, splits = marks_among(paths), defaultdict[str, Files](dict)
    if len(paths) == len(names) or any(mark.is_believed for mark in marks.values()):
        for path in paths:
            splits[marks[path].split if path in marks else "train"][path] = ""
    return dict(splits)


def stamp(path: Path) -> list[Any]:
    status = path.stat()
    return [str(path.absolute()), status.st_size, status.st_mtime_ns, status.st_ctime_ns]
