"""Which files a source means, and which split each of them is in."""

import fnmatch
import functools
import os
import re
import subprocess
import sysconfig
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path

from config import Reading
from errors import UserError, summary
from formats.store import META
from ingest.marks import HELD_OUT, UNMARKED, VALIDATION, Mark, marks_among, word_in
from ingest.sources import (
    Files,
    Source,
    choose_split,
    inside,
    is_fineweb,
    is_prepared,
    is_tokenized,
    token_files,
)
from ingest.textfiles import is_code, is_dataset, is_table
from support.console import Skipped
from support.files import parse_source as parse

_STDLIB_TESTS = ("test", "tests", "idle_test", "dist-packages", "lib-dynload")


class Survey:
    """For each source, its files by split. Several sources, perhaps from the shell's *, are judged
    as a folder's entries are. Files that are `claimed` by another source are left to it."""

    def __init__(
        self,
        names: Sequence[str],
        reading: Reading,
        skipped: Skipped,
        claimed: Collection[str] = (),
    ) -> None:
        self.splits: dict[str, dict[str, Files]] = {name: defaultdict(dict) for name in names}
        self.marked: dict[Path, Mark] = {}  # the files that a name holds out
        self.named_train: list[Path] = []
        listed = {name: _list(name, reading, skipped) for name in names if _is_surveyed(name)}
        self._sort_by_name(listed, claimed)
        self._sort_by_column(reading)
        self.has_code = any(map(is_code, self.files()))
        for name, splits in self.splits.items():
            if name not in listed or ("train" in splits and token_files(name)):
                files = find(name, reading, skipped).files.items()
                taken = claimed if name in listed else ()
                splits["train"] = {p: s for p, s in files if os.path.abspath(p) not in taken}
        # In bytes. What is downloaded counts as a billion.
        is_vast = any(name.startswith("hf:") or is_fineweb(name) for name in names)
        self.total = _size({*self.files()}) + 10**9 * is_vast
        self.accidents = {path for split in HELD_OUT for path in self._accidents_in(split)}

    def _sort_by_name(self, listed: dict[str, list[Path]], claimed: Collection[str]) -> None:
        if not (tops := [Path(os.path.abspath(name)) for name in listed]):
            return
        parents = {top.parent for top in tops}
        root = Path(os.path.commonpath(parents))
        side_by_side = len({len(top.parts) for top in tops}) == 1 < len(root.parts)  # d/*/*.txt
        training = [top for top in tops if word_in(top.name) == "train"]

        @functools.cache
        def marks_in(folder: Path) -> dict[Path, Mark]:
            others = training if folder in parents else []
            return marks_among({*folder.iterdir(), *others})

        def mark_of(path: Path, below: Path, top: Path) -> Mark | None:
            """That of a file, or else of the nearest folder around it. Above the source, `top`,
            only a data set's layout counts, or ~/dev/ would mark all that is in it."""
            while path != below:
                mark = marks_in(path.parent).get(path)
                counts = mark and (mark.in_data_set or side_by_side or path.is_relative_to(top))
                if mark and counts and mark.split in HELD_OUT:
                    return mark
                path = path.parent
            return None

        # If nothing else is given, the sources' own names mark nothing.
        are_all_marked = all(mark_of(top, root, top) for top in tops)
        is_alone = len(tops) == len(self.splits) and (len(tops) == 1 or are_all_marked)
        for (name, paths), top in zip(listed.items(), tops, strict=True):
            below = top if is_alone else root
            for path in paths:
                whole = Path(os.path.abspath(path))
                if str(whole) in claimed:
                    continue
                mark = mark_of(whole, below, top)
                if not mark and whole != below and path.is_symlink():
                    mark = mark_of(target := path.resolve(), target.parent, target)
                if mark and (mark.has_twin or not is_code(path)):  # a repository's dev/ is code
                    self.splits[name][mark.split][path] = ""
                    self.marked[path] = mark
                else:
                    self.splits[name]["train"][path] = UNMARKED
                    if "train" in str(whole).removeprefix(str(below)).lower():
                        self.named_train.append(path)

    def _sort_by_column(self, reading: Reading) -> None:
        if not (paths := [p for p in self.files("train") if is_table(p, reading.encoding)]):
            return
        from ingest import tables

        values = {path: tables.splits_in(path, reading) for path in paths}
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

    def _accidents_in(self, split: str) -> list[Path]:
        """Outside a data set, a note dev.md is too small to validate on, and requirements/dev.txt
        among code is no prose. Such files are only skipped."""
        guessed = [p for p, m in self.marked.items() if m.split == split and not m.in_data_set]
        among_code = self.has_code and split in VALIDATION
        config = [path for path in guessed if among_code and not self.marked[path].has_twin]
        is_tiny = _size({*guessed} - {*config}) < min(self.total / 100, 100_000)
        return guessed if is_tiny else config

    def files(self, split: str = "") -> list[Path]:
        """Those of one split, or of any."""
        found = (f for s in self.splits.values() for word, f in s.items() if split in ("", word))
        return list(chain.from_iterable(found))

    def first(self, name: str, words: Sequence[str]) -> list[Source]:
        """The first of these splits that a source has, if any."""
        splits = self.splits[name]
        for word in words:
            files = {p: s for p, s in splits.get(word, {}).items() if p not in self.accidents}
            if files or (word == "train" and not _is_surveyed(name)):
                is_whole = word == "train" or not splits.get("train")
                return [Source(name if is_whole else f"{name}#{word}", files)]
        return []

    def sources(self, words: Sequence[str]) -> list[Source]:
        """The first of these splits that any source has, of all that have it."""
        found = ([s for name in self.splits for s in self.first(name, [word])] for word in words)
        return next(filter(None, found), [])

    def check_share(self) -> None:
        """Names may not hold out over a third of the bytes, unless most of the training text is
        named as such."""
        share = _size(self.marked) / max(1, self.total)
        if share > 1 / 3 and 2 * _size(self.named_train) <= _size(self.files("train")):
            held = os.path.commonpath(self.marked)
            if not word_in(Path(held).name):
                held = str(max(self.marked, key=os.path.getsize))
            raise UserError(
                f"names such as {held} would keep {share:.0%} of the data out of training. To "
                f"validate on it, give --val {held}; to train on it, name it in --data as "
                f"'{held}#train'"
            )

    def unused(self, used: Iterable[Source], skipped: Skipped) -> list[Source]:
        """The held-out splits, less the files that are `used`."""
        taken = {file for source in used for file in source.files.items()}
        found = []
        for name, splits in self.splits.items():
            for word in sorted(splits.keys() - {"train"}):
                files = dict(file for file in splits[word].items() if file not in taken)
                for path in filter(self.marked.get, files):  # rows count themselves
                    skipped.add(f"files that are named like the split #{word}", path)
                if files:
                    found.append(Source(name if is_tokenized(name) else f"{name}#{word}", files))
        return found


def _size(paths: Iterable[Path]) -> int:
    return sum(file.stat().st_size for path in paths for file in inside(path))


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
        shards = token_files(name)
        known = [*shards.values(), *["val"] * is_prepared(f"{name}/val")]
        split = split or next((word for word in words if word in known), "")
        files = {path: word for path, word in shards.items() if split in ("", word)}
        return Source(f"{name}#{split}" if split else name, files)
    if split and is_dataset(Path(name, split)):  # `datasets` allows a split any name
        return Source(source, {Path(name, split): ""})
    if not os.path.exists(name):
        raise UserError(f"{name}: no such file or folder")

    survey = Survey([name], reading, skipped)
    if not split:
        return [*survey.first(name, [*words, "train"]), Source(name)][0]
    splits = survey.splits[name]
    is_own_name = split not in splits and split == word_in(Path(name).name)  # as in test.csv#test
    if split == "train" or is_own_name:
        return Source(source, splits["train"])
    return Source(source, choose_split(name, splits, split))


def _is_surveyed(name: str) -> bool:
    return name != "stdlib" and os.path.exists(name)


def _list(name: str, reading: Reading, skipped: Skipped) -> list[Path]:
    """A source's files and `datasets` folders, in an order that is the same everywhere."""
    root = Path(name)
    if root.is_file() or is_dataset(root) or is_tokenized(name):
        return [root]
    paths = []
    for path in walk(root, skipped):
        if reading.include and not _is_included(path, root, reading.include):
            skipped.add("files outside --include", path)
        else:
            paths.append(path)
    return paths


def _is_included(path: Path, root: Path, patterns: Sequence[str]) -> bool:
    names = [path.name, path.relative_to(root).as_posix(), *(p.name for p in inside(path))]
    return any(fnmatch.fnmatch(name.lower(), p.lower()) for name in names for p in patterns)


# The files of a folder that could be the user's data: not its junk, and not its secrets.

_PRIVATE = re.compile(
    r"id_(rsa|dsa|ecdsa|ed25519).*|_netrc|htpasswd|kubeconfig|wp-config\.php"
    r"|.*\.(pem|key|ppk|p8|p12|pfx|jks|keystore|kdbx|ovpn|env|tfvars|tfstate)(\..*)?"
    r"|(.*(?<!_of)_)?(credentials?|secrets?|passwords?|token|(api|access|root)?keys?)"
    r"(\.txt|\.csv|\.json)?"
    r"|.*(credential|secret|service.?account).*\.(json|ya?ml|toml|ini|cfg|conf|properties|xml)"
)
_PRIVATE_FOLDERS = {"secrets", ".ssh", ".aws", ".gnupg", ".kube"}
_NOT_TEXT = ("__pycache__", "node_modules", "site-packages")


def walk(
    folder: Path, skipped: Skipped, unwanted: tuple[str, ...] = (), ignored: Collection[Path] = ()
) -> Iterator[Path]:
    """Every file and `datasets` folder that could be the user's data."""
    if (folder / ".git").exists():
        ignored = _ignored_by_git(folder)
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        path = folder / entry.name
        if entry.name.startswith("."):
            skipped.add("hidden files and folders", path)
        elif entry.name == "results.json" or _is_output(path):
            skipped.add("runs, results and prepared corpora", path)
        elif path in ignored:
            skipped.add("files and folders that git ignores", path)
        elif reason := why_not_data(path):
            skipped.add(reason, path)
        elif path.is_file() or is_dataset(path):
            yield path
        elif not entry.is_dir(follow_symlinks=False):
            skipped.add("links to folders and special files", path)
        elif entry.name not in unwanted:
            yield from walk(path, skipped, unwanted, ignored)


def why_not_data(path: Path) -> str:
    """A link is judged by its target too. Hidden files, such as .netrc, count as private."""
    if path.is_dir():
        is_cache = path.name in _NOT_TEXT or _holds(path, "pyvenv.cfg", "conda-meta")
        return "virtual environments and caches" * is_cache
    if path.name == "dataset_dict.json":
        return "lists of a data set's splits"
    paths = [path, Path(os.path.realpath(path))] if path.is_symlink() else [path]
    return "files of keys and credentials" * any(
        p.name[:1] == "." or _PRIVATE.fullmatch(p.name.lower()) or p.parent.name in _PRIVATE_FOLDERS
        for p in paths
    )


def _ignored_by_git(root: Path) -> set[Path]:
    # A repository from elsewhere can name a program as its fsmonitor, which git would run.
    ask = (
        "git -c core.fsmonitor=false ls-files -z --others --ignored --exclude-standard --directory"
    )
    env = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    env["GIT_CEILING_DIRECTORIES"] = str(root.resolve().parent)  # this repository, or none
    try:
        listed = subprocess.run(ask.split(), cwd=root, env=env, capture_output=True, check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        why = os.fsdecode(getattr(error, "stderr", b"")).strip() or summary(error)
        raise UserError(
            f"git cannot say which files of {root} it ignores, and they may be private ({why}); "
            "fix that, or name the folders inside it"
        ) from error
    return {root / name for name in os.fsdecode(listed.stdout).split("\0") if name}


def _holds(folder: Path, *names: str) -> bool:
    return any((folder / name).exists() for name in names)


def _is_output(folder: Path) -> bool:
    """Ours. Read as text, it would change the data of the very run that it belongs to."""
    is_described = folder.is_dir() and _holds(folder, "run.json", META, "sweep.json")
    return is_described and _holds(folder, "metrics.jsonl", "tokens.bin", "sweep.txt")
