"""Which files a source means, and which split each of them is in."""

import fnmatch
import functools
import os
import sysconfig
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from itertools import chain, repeat
from pathlib import Path
from typing import Any

from config import Reading
from errors import UserError
from ingest.marks import HELD_OUT, UNMARKED, VALIDATION, Mark, marks_among, word_in
from ingest.sources import (
    Files,
    Source,
    inside,
    is_fineweb,
    is_prepared,
    is_tokenized,
    token_files,
)
from ingest.textfiles import is_code, is_dataset, is_table
from ingest.walking import walk
from support.console import Skipped
from support.files import parse_source as parse

_STDLIB_TESTS = ("test", "tests", "idle_test", "dist-packages", "lib-dynload")
DISPLACED = "tables beside a training table"
_AMONG_CODE = "files among code that are named like a held-out split"
_SCRAPS = "files that are named like a held-out split, and are too small to be one"
_UNUSED = DISPLACED, _AMONG_CODE, _SCRAPS  # these stand where a split's name would


class Survey:
    """For each source, its files by split. Several sources, perhaps from the shell's *, are judged
    as a folder's entries are. Marked files that are `claimed` by another source are left to it."""

    def __init__(
        self,
        names: Sequence[str],
        reading: Reading,
        skipped: Skipped,
        claimed: Collection[Path] = (),
    ) -> None:
        self.splits: dict[str, dict[str, Files]] = {name: defaultdict(dict) for name in names}
        self.guesses: dict[Path, str] = {}  # what is held out by a name, beside no training mark
        self.reading = reading
        listed = {name: _list(name, reading, skipped) for name in names if _is_surveyed(name)}
        self._sort_by_name(listed, has_others=len(listed) < len(names), claimed=claimed)
        self._displace()
        self._sort_by_column()
        for name in self.splits.keys() - listed.keys():
            self.splits[name]["train"] = find(name, reading, skipped).files

    def _sort_by_name(
        self, listed: dict[str, list[Path]], has_others: bool, claimed: Collection[Path]
    ) -> None:
        tops = [Path(os.path.abspath(name)) for name in listed]
        named_for_training = [top for top in tops if word_in(top.name) == "train"]

        @functools.cache
        def marks_in(folder: Path) -> dict[Path, Mark]:
            others = named_for_training if folder in parents else []
            return marks_among({*folder.iterdir(), *others}, bool(self.reading.migrated))

        def innermost(path: Path, depth: int, floor: int) -> Mark | None:
            """The mark of a file, or else of the nearest folder around it. Above `depth`, where the
            sources lie, only a data set's layout counts, or ~/dev/ would mark all that is in it."""
            while len(path.parts) > floor:
                mark = marks_in(path.parent).get(path)
                counts = mark and (mark.is_believed or len(path.parts) > depth)
                if mark and counts and mark.split in HELD_OUT:
                    return mark
                path = path.parent
            return None

        parents = {top.parent for top in tops}
        top_depth = len(Path(os.path.commonpath(parents) if tops else "").parts)
        side_by_side = len({len(top.parts) for top in tops}) == 1 < top_depth  # as after d/*/*.txt
        depths = [top_depth if side_by_side else len(top.parts) - 1 for top in tops]
        are_all_marked = all(map(innermost, tops, depths, repeat(top_depth)))
        is_alone = not has_others and (len(tops) == 1 or are_all_marked)

        among_code = any(is_code(path) for paths in listed.values() for path in paths)
        for (name, paths), top, depth in zip(listed.items(), tops, depths, strict=True):
            floor = len(top.parts) if is_alone else top_depth  # its own name then marks nothing
            for path in paths:
                whole = Path(os.path.abspath(path))
                mark = innermost(whole, depth, floor)
                if not mark and len(whole.parts) > floor and path.is_symlink():
                    mark = innermost(target := path.resolve(), 0, len(target.parts) - 1)
                if not mark or (is_code(path) and not mark.has_twin):  # a repository's dev/ is code
                    self.splits[name]["train"][path] = UNMARKED
                elif whole not in claimed:
                    is_data = mark.has_twin or (mark.is_believed and is_table(path))
                    is_config = among_code and mark.split in VALIDATION and not is_data
                    split = _AMONG_CODE if is_config else mark.split  # as requirements/dev.txt is
                    self.splits[name][split][path] = ""
                    if not mark.is_believed:
                        self.guesses[path] = split

    def _displace(self) -> None:
        """A training table displaces its folder's other tables, which may repeat the test rows, as
        Common Voice's validated.tsv does."""
        by_folder = defaultdict(list)
        for path in self.files():
            if word_in(path.name) and is_table(path):
                by_folder[path.parent].append(path)
        displacing = set()
        for folder, paths in by_folder.items():
            is_sure = any(mark.is_plain or mark.has_twin for mark in marks_among(paths).values())
            if is_sure and any(word_in(path.name) == "train" for path in paths):
                displacing.add(folder)
        for splits in self.splits.values():
            for path in [*splits.get("train", [])]:
                if path.parent in displacing and word_in(path.name) != "train" and is_table(path):
                    splits[DISPLACED][path] = splits["train"].pop(path)

    def _sort_by_column(self) -> None:
        if not (paths := [p for p in self.files("train") if is_table(p, self.reading.encoding)]):
            return
        from ingest import tables

        values = {path: tables.splits_in(path, self.reading) for path in paths}
        says_train = any("train" in found for found in values.values())
        for name, splits in self.splits.items():
            is_asked = len(self.splits) == 1 and word_in(Path(name).name) in HELD_OUT
            for path in filter(values.get, splits.get("train", [])):
                others = values[path] - {"", "train"}
                if says_train:
                    splits["train"][path] = "train"
                elif is_asked and path == Path(name):  # test.csv, named alone, is read whole
                    splits["train"][path], others = "", set()
                for word in others if says_train else others & {*HELD_OUT}:
                    splits[word][path] = word

    def files(self, split: str = "") -> list[Path]:
        """Those of one split, or of any."""
        found = (f for s in self.splits.values() for word, f in s.items() if split in ("", word))
        return list(chain.from_iterable(found))

    def first(self, name: str, words: Sequence[str]) -> list[Source]:
        """The first of these splits that a source has, if any."""
        splits = self.splits[name]
        for word in words:
            if splits.get(word) or (word == "train" and not _is_surveyed(name)):
                is_whole = word == "train" or not splits.get("train")
                return [Source(name if is_whole else f"{name}#{word}", splits[word])]
        return []

    def sources(self, words: Sequence[str]) -> list[Source]:
        """The first of these splits that any source has, of all that have it."""
        found = ([s for name in self.splits for s in self.first(name, [word])] for word in words)
        return next(filter(None, found), [])

    def set_scraps_aside(self) -> float:
        """A guessed split of under a hundredth of the bytes, and under 100 kB, is no split. Returns
        the share of the bytes that all the guesses keep out of training."""
        if not self.guesses:
            return 0.0
        sizes = {path: sum(p.stat().st_size for p in inside(path)) for path in self.files()}
        is_vast = any(name.startswith("hf:") or is_fineweb(name) for name in self.splits)
        total = sum(sizes.values()) + 10**9 * is_vast
        guessed: Counter[str] = Counter()
        for path, split in self.guesses.items():
            guessed[split] += sizes[path]
        for splits in self.splits.values():
            for split in guessed.keys() & splits.keys() - {_AMONG_CODE}:
                if guessed[split] < min(total / 100, 100_000):
                    for path in splits[split].keys() & self.guesses.keys():
                        splits[_SCRAPS][path] = splits[split].pop(path)
        return guessed.total() / max(1, total)

    def count_unused(self, used: Iterable[Source], skipped: Skipped) -> None:
        paths = {path for source in used for path in source.files}
        for splits in self.splits.values():
            for word, files in splits.items():
                for path in (path for path in files if path not in paths):
                    skipped.add(word if word in _UNUSED else f"files of the split #{word}", path)


def find(source: str, reading: Reading, skipped: Skipped, words: Sequence[str] = ()) -> Source:
    """One source on its own: the split that it names, or the first of `words` that it has, or else
    what may be trained on."""
    name, split = parse(source)
    if source == "stdlib":
        library = walk(Path(sysconfig.get_path("stdlib")), Skipped(), _STDLIB_TESTS)
        return Source(source, {path: "" for path in library if path.suffix == ".py"})
    if source.startswith("hf:") or is_fineweb(source):
        return Source(source)
    if is_tokenized(source):
        known = token_files(name) or dict.fromkeys(["val"] * is_prepared(f"{name}/val"), {})
        split = split or next((word for word in words if word in known), "")
        return Source(f"{name}#{split}" if split else name, known.get(split or "train", {}))
    if split and is_dataset(Path(name, split)):  # `datasets` allows a split any name
        return Source(source, {Path(name, split): ""})
    if not os.path.exists(name):
        raise UserError(f"{name}: no such file or folder")

    survey = Survey([name], reading, skipped)
    if not split:
        survey.set_scraps_aside()
        return [*survey.first(name, [*words, "train"]), Source(name)][0]
    splits = survey.splits[name]
    is_own_name = split not in splits and split == word_in(Path(name).name)  # as in test.csv#test
    if split == "train" or is_own_name:
        return Source(source, splits["train"])
    return Source(source, choose_split(name, splits, split))


def choose_split(name: str, splits: dict[str, Any], split: str) -> Any:
    if split in splits:
        return splits[split]
    if not split and len(splits) == 1:
        return next(iter(splits.values()))
    if names := [known for known in splits if known not in ("train", *_UNUSED)]:
        listed = ", ".join(["train"] * ("train" in splits) + names)
        raise UserError(f"{name} has the splits {listed}; name one, as in '{name}#{names[0]}'")
    raise UserError(f"{name} has no splits; leave out #{split}")


def _is_surveyed(name: str) -> bool:
    return name != "stdlib" and os.path.exists(name)


def _list(name: str, reading: Reading, skipped: Skipped) -> list[Path]:
    """A source's files and `datasets` folders, in an order that is the same everywhere."""
    root = Path(name)
    if root.is_file() or is_dataset(root) or is_tokenized(name):
        return [root]
    paths, without = [], set(reading.without)
    for path in walk(root, skipped):
        if reading.include and not _is_included(path, root, reading.include):
            skipped.add("files outside --include", path)
        elif without and os.path.realpath(path) in without:
            skipped.add("files that are --val", path)
        else:
            paths.append(path)
    return paths


def _is_included(path: Path, root: Path, patterns: Sequence[str]) -> bool:
    names = [path.name, path.relative_to(root).as_posix(), *(p.name for p in inside(path))]
    return any(fnmatch.fnmatch(name.lower(), p.lower()) for name in names for p in patterns)
