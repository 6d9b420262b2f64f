"""Which files a source means: a file, a folder without its junk, one of its splits, or `stdlib`."""

import fnmatch
import os
import re
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from config import Reading
from errors import UserError
from support.console import Skipped
from support.files import read_json

_NOT_TEXT = ("__pycache__", "node_modules", "site-packages")
_STDLIB_TESTS = ("test", "tests", "idle_test", "dist-packages", "lib-dynload")
_SPLIT_WORD = re.compile(r"(?<![a-z])(train|validation|valid|val|dev|test)(?![a-z])")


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
    units = find(source, reading, Skipped())
    return [file for u in units for file in (sorted(u.glob("*.*")) if u.is_dir() else [u])]


def stamp(path: Path) -> list[Any]:
    status = path.stat()
    return [str(path.absolute()), status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def find(source: str, reading: Reading, skipped: Skipped) -> list[Path]:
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
    return _holds(folder, "run.json", "prepared.json", "sweep.json") and _holds(
        folder, ".lock", "tokens.bin", "sweep.txt"
    )


def _is_dataset(path: Path) -> bool:
    return (path / "state.json").is_file() and (path / "dataset_info.json").is_file()


def suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def is_file(source: str) -> bool:
    return Path(parse(source)[0]).is_file()


def is_table(path: Path, named: bool = False) -> bool:
    """A .json file that the user has `named` is JSONL. One found in a folder is only text."""
    if suffix(path) == ".json":
        return named or path.suffix.lower() == ".gz"
    return suffix(path) in (".jsonl", ".ndjson", ".parquet") or path.is_dir()


def tables(source: str) -> list[Path]:
    """A source's JSONL and Parquet files and `datasets` folders."""
    return [path for path in find(source, Reading(), Skipped()) if is_table(path, is_file(source))]
