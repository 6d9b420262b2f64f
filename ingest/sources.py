"""What --data and --val can name: a file, a folder, one of its splits (`SOURCE#test`), or `stdlib`.

A command surveys its sources once (survey.py), divides them between training and validation
(dividing.py), and from then on works with lists of files. Text, rows and the recipes all do so. A
source that is tokenized already, or is on the Hub, is opened by its name.
"""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from config import Reading
from errors import UserError
from formats.store import META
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
    unused: Sequence[Source] = ()  # all that is marked as held out and is not `val`, as `test` is
    keep_copies: bool = False
    held: Mapping[str, list[int] | None] = {}  # what a stored run held out, by corpus


def inside(unit: Path) -> list[Path]:
    return sorted(unit.glob("*.*")) if unit.is_dir() else [unit]


def describe(sources: Sequence[Source]) -> str:
    names = [source.name for source in sources]
    return " ".join(names) if len(names) < 4 else f"{names[0]} and {len(names) - 1} more"


def is_file(source: str) -> bool:
    return os.path.isfile(parse(source)[0])


def is_prepared(source: str) -> bool:
    return os.path.isfile(os.path.join(parse(source)[0], META))


def is_fineweb(source: str) -> bool:
    """A file or folder of that name wins."""
    return parse(source)[0] == "fineweb" and not os.path.exists("fineweb")


def is_tokenized(source: str) -> bool:
    return is_prepared(source) or is_fineweb(source) or bool(token_files(source))


def token_files(source: str) -> Files:
    """A source's token files, each with its split; nothing if it is another kind of source. In a
    folder, only a README and scraps may lie beside them, unless their names mark a data set."""
    root = Path(parse(source)[0])
    if not root.is_dir() or is_prepared(source):
        return {root: "train"} if root.suffix.lower() == ".bin" and root.is_file() else {}
    if not (paths := sorted(root.glob("[!.]*.[bB][iI][nN]"))):
        return {}
    from ingest.marks import marks_among

    marks = marks_among(paths)
    others = [p for p in {*root.glob("[!.]*")} - {*paths} if p.stem.lower() != "readme"]
    are_scraps = 100 * sum(map(os.path.getsize, others)) <= sum(map(os.path.getsize, paths))
    is_data_set = any(mark.in_data_set for mark in marks.values())
    if is_data_set or (are_scraps and all(map(Path.is_file, others))):
        return {path: marks[path].split if path in marks else "train" for path in paths}
    return {}


def choose_split(name: str, splits: dict[str, Any], split: str) -> Any:
    if split in splits:
        return splits[split]
    if not split and len(splits) == 1:
        return next(iter(splits.values()))
    if names := sorted(splits.keys() - {"train"}):
        listed = ", ".join(splits)
        raise UserError(f"{name} has the splits {listed}; name one, as in '{name}#{names[0]}'")
    raise UserError(f"{name} has no splits; leave out #{split}")


def stamp(path: Path) -> list[Any]:
    status = path.stat()
    return [str(path.absolute()), status.st_size, status.st_mtime_ns, status.st_ctime_ns]
