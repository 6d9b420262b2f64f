"""Which files a source means, and which of them may be trained on.

A source is a file, a folder without its junk and its secrets, one of its splits, or `stdlib`.
What it marks as held out, by a name or in a `split` column, is never part of its training split.
Text, rows and the recipes all find their files here.
"""

import fnmatch
import functools
import os
import re
import subprocess
import sysconfig
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from config import Reading
from errors import UserError, summary
from ingest.textfiles import is_code, is_dataset, is_table, plain_name, suffix
from support.console import Skipped, say
from support.files import absolute
from support.files import parse_source as parse

PREPARED = "prepared.json"
VALIDATION = ("val", "validation", "valid", "dev", "eval")
HELD_OUT = (*VALIDATION, "test")
_WORD = re.compile(rf"(?<![a-z])(train|{'|'.join(HELD_OUT)})(?:ing|set|data)?(?![a-z])")
_PLAIN = re.compile(rf"{_WORD.pattern}([\d_ -]|of|data|set|split|clean|other)*(\..*)?")
_PRIVATE = re.compile(
    r"id_(rsa|dsa|ecdsa|ed25519).*|_netrc|htpasswd|kubeconfig|wp-config\.php"
    r"|.*\.(pem|key|ppk|p8|p12|pfx|jks|keystore|kdbx|ovpn|env|tfvars|tfstate)(\..*)?"
    r"|(.*(?<!_of)_)?(credentials?|secrets?|passwords?|token|(api|access|root)?keys?)"
    r"(\.txt|\.csv|\.json)?"
    r"|.*(credential|secret|service.?account).*\.(json|ya?ml|toml|ini|cfg|conf|properties|xml)"
)
_PRIVATE_FOLDERS = {"secrets", ".ssh", ".aws", ".gnupg", ".kube"}
_NOT_TEXT = ("__pycache__", "node_modules", "site-packages")
_STDLIB_TESTS = ("test", "tests", "idle_test", "dist-packages", "lib-dynload")
_PRIVATE_FILES = "files of keys and credentials"
_CACHES = "virtual environments and caches"
_DISPLACED = "tables beside a training table"
_AMONG_CODE = "files among code that are named like a held-out split"
Splits = dict[str, list[Path]]  # under "train" is all that may be trained on


class Part(NamedTuple):
    """Sources that are prepared together. With no `val`, some of their documents are held out."""

    train: Sequence[str]
    val: Sequence[str]
    reading: Reading


def divide(
    data: Sequence[str], val: Sequence[str], reading: Reading, weighted: bool = False
) -> list[Part]:
    """What to train on and what to validate on, given --data and --val."""
    val = [held_out(name, reading) or name for name in val]
    # A source's first documents may be skipped in training so as to validate on them.
    skips = data if reading.skip_documents else []
    whole = [n for n in val if os.path.exists(n) and not is_prepared(n) and n not in skips]
    paths = {path for name in whole for path in [Path(name), *find(name, reading, Skipped())]}
    reading = replace(reading, without=tuple(sorted(map(os.path.realpath, paths))))
    skipped = Skipped()
    named = sort_named(data, reading, skipped)
    train = named["train"]
    skipped.report()
    if not train:
        raise UserError("every source is held out or skipped; give other text to train on")
    if weighted and len(train) < len(data):
        raise UserError("a source that is skipped has one of the --weights; leave both out")

    val = val or first_of(VALIDATION, named) or []
    raw = [name for name in train if not val and not is_tokenized(name)]
    own = {name: [split] for name in raw if (split := held_out(name, reading))}
    if weighted or own:
        return [Part([name], own.get(name, val), reading) for name in train]
    return [Part(train, val, reading)]


def joined(parts: Sequence[Part]) -> Part:
    """As one, for a folder of their own."""
    val = dict.fromkeys(name for part in parts for name in part.val)
    return Part([name for part in parts for name in part.train], list(val), parts[0].reading)


def to_score(data: Sequence[str], reading: Reading) -> list[str]:
    """Their test split; or else their validation split; or else all of them."""
    words = ["test", *VALIDATION]
    names = first_of(words, sort_named(data, reading, Skipped())) or data
    names = [held_out(name, reading, words) or name for name in names]
    if names != list(data):
        say(f"there are several splits; scoring {' '.join(names)}")
    return names


def sort_named(data: Sequence[str], reading: Reading, skipped: Skipped) -> dict[str, list[str]]:
    """Sources by split. Several, perhaps from the shell's *, are judged as a folder's entries."""
    names = {Path(os.path.abspath(name)): name for name in data if os.path.exists(name)}
    reasons = {p: "sources that are --val" for p in names if os.path.realpath(p) in reading.without}
    found = {}
    if names and len(data) > 1:
        root = Path(os.path.commonpath([path.parent for path in names]))
        if (
            (root / ".git").exists()
            and {*names} == {*root.glob("[!.]*")}
            and len(names) == len(data)
        ):
            return {"train": [os.path.relpath(root)]}  # so that git is asked
        for path, name in names.items():
            if _is_private(path) or _is_cache(path):
                reasons[path] = _CACHES if _is_cache(path) else _PRIVATE_FILES
            elif path.is_dir() and not is_tokenized(name) and not find(name, reading, Skipped()):
                reasons[path] = "folders with nothing to train on"
        # Folders count for sources that lie side by side, and not for those from here and there.
        side_by_side = len({len(path.parts) for path in names}) == 1 and root != root.parent
        splits = by_split([*names], root if side_by_side else None)
        if splits.keys() - {"train", _DISPLACED} and ("train" in splits or len(names) < len(data)):
            reasons |= {p: _reason(w) for w in splits if w != "train" for p in splits[w]}
            found = {word: [names[path] for path in splits[word]] for word in splits}
    for path, reason in reasons.items():
        skipped.add(reason, names[path])
    dropped = {names[path] for path in reasons}
    return found | {"train": [name for name in data if name not in dropped]}


def held_out(source: str, reading: Reading, words: Sequence[str] = VALIDATION) -> str | None:
    """`SOURCE#SPLIT`, for the first of these splits that the source has."""
    if not os.path.exists(source) or _is_as_asked(Path(source), reading):
        return None
    if is_prepared(source):
        found = {"val"} if is_prepared(f"{source}/val") else set()
    else:
        splits = token_files(source) or _survey(source, reading, Skipped())
        found = {*splits, *_by_column(splits, reading)}
    return next((f"{source}#{word}" for word in words if word in found), None)


def _is_as_asked(path: Path, reading: Reading) -> bool:
    """A file such as test.csv is read whole, unless its column says that it has training rows."""
    is_marked = (path.is_file() or is_dataset(path)) and split_of(path) in HELD_OUT
    return is_marked and "train" not in _column_words(path, reading)


def find(source: str, reading: Reading, skipped: Skipped) -> dict[Path, str]:
    """A source's files and `datasets` folders, in an order that is the same everywhere. With each
    comes the split that a row of it must be in, for `in_split`; "" if any will do."""
    name, split = parse(source)
    if source == "stdlib":
        library = walk(Path(sysconfig.get_path("stdlib")), Skipped(), _STDLIB_TESTS)
        return {path: "" for path in library if path.suffix == ".py"}
    if split and is_dataset(Path(name, split)):  # `datasets` allows a split any name
        return {Path(name, split): ""}
    if _is_as_asked(Path(name), reading) and split in ("", split_of(Path(name))):
        return {Path(name): ""}
    splits = _survey(name, reading, skipped)
    if split not in ("", "train"):
        in_column = _by_column(splits, reading)
        choose_split(name, splits | in_column, split)
        whole = dict.fromkeys(splits.get(split, []), "")
        return whole | dict.fromkeys(in_column.get(split, []), split)
    for word in sorted(splits.keys() - {"train"}):
        for path in splits[word]:
            skipped.add(_reason(word), path)
    return dict.fromkeys(splits.get("train", []), "train")


def in_split(
    rows: Iterable[tuple[str, Any]], split: str, skipped: Skipped
) -> Iterator[tuple[str, Any]]:
    """Those of a table's rows that are in the split that `find` gave."""
    for where, row in rows:
        fields = row.items() if isinstance(row, dict) else []
        marks = [_word_in(value) for name, value in fields if name.strip().lower() == "split"]
        own = next(filter(None, marks), "train")
        if split in ("", own):
            yield where, row
        elif split == "train":
            skipped.add(f"rows of the split #{own}", where)


def _word_in(value: object) -> str:
    """The last, since medical_eval_train is for training."""
    return ["", *_WORD.findall(str(value).lower())][-1]


def _reason(split: str) -> str:
    return f"files of the split #{split}" if split in HELD_OUT else split


def _by_column(splits: Splits, reading: Reading) -> Splits:
    """The held-out splits that tables' `split` columns name, each with those tables."""
    found = defaultdict(list)
    for path in splits.get("train", []):
        for word in _column_words(path, reading) & {*HELD_OUT}:
            found[word].append(path)
    return found


def _column_words(path: Path, reading: Reading) -> set[str]:
    if not is_table(path, reading.encoding):
        return set()
    from ingest import tables

    return set(map(_word_in, tables.column(path, "split", reading)))


def _survey(name: str, reading: Reading, skipped: Skipped) -> Splits:
    root = Path(name)
    if not name or not root.exists():
        raise UserError(f"{name}: no such file or folder")
    if root.is_file() or is_dataset(root):
        return {"train": [root]}
    paths, without = [], set(reading.without)
    for path in walk(root, skipped):
        names = [path.name.lower(), path.relative_to(root).as_posix().lower()]
        names += [file.name for file in path.glob("*.arrow")] if path.is_dir() else []
        if reading.include and not any(fnmatch.filter(names, p.lower()) for p in reading.include):
            skipped.add("files outside --include", path)
        elif without and os.path.realpath(path) in without:
            skipped.add("files that are --val", path)
        else:
            paths.append(path)
    return by_split(paths, root)


def by_split(paths: list[Path], root: Path | None) -> Splits:
    """Files by the split that their names give them, or those of their folders below `root`."""
    named, has_twin = functools.cache(split_of), functools.cache(_has_twin)
    tables = [path for path in paths if named(path) and is_table(path)]
    sure = [path for path in tables if _PLAIN.fullmatch(path.name.lower()) or has_twin(path)]
    with_training_table = {path.parent for path in tables if named(path) == "train"}
    with_training_table &= {path.parent for path in sure}  # dog_training_tips.csv is none
    among_code = any(map(is_code, paths))
    splits = defaultdict(list)
    for path in paths:
        below = [path, *path.parents][: len(path.relative_to(root or path.parent).parts)]
        below += [Path(os.path.realpath(path))] if path.is_symlink() else []
        marked = next((entry for entry in below if named(entry) in HELD_OUT), None)
        if marked and not has_twin(marked):  # then a repository's dev/ is code to learn from
            if any(map(is_code, path.rglob("*") if path.is_dir() else [path])):
                marked = None
            elif among_code and named(marked) in VALIDATION:  # such as requirements/dev.txt
                splits[_AMONG_CODE].append(path)
                continue
        if marked:
            splits[named(marked)].append(path)
        elif path.parent in with_training_table and not named(path) and is_table(path):
            splits[_DISPLACED].append(path)  # Common Voice's validated.tsv repeats its test rows
        else:
            splits["train"].append(path)
    return dict(splits)


def split_of(path: Path) -> str:
    """The split that one file's or folder's own name marks; "" for none. docs/data.md lists how."""
    word = _word_in(path.name)
    if not word or is_code(path):
        return ""
    is_plain = _PLAIN.fullmatch(plain_name(Path(path.name)).name)
    return word if is_plain or is_table(path) or suffix(path) == ".bin" or _has_twin(path) else ""


def _has_twin(path: Path) -> bool:
    """Whether the same name, numbers apart, is beside it with "train" as its split, or none."""
    if _word_in(path.name) == "train":
        return False
    own, *others = (re.sub(r"\d", "", n.lower()) for n in [path.name, *os.listdir(path.parent)])
    twins = {_WORD.sub("train", own), re.sub(f"[._-]{_WORD.pattern}", "", own)} - {own}
    return bool(twins & {*others})


def first_of(words: Sequence[str], splits: dict[str, Any]) -> Any:
    return next((splits[word] for word in words if word in splits), None)


def choose_split(name: str, splits: dict[str, Any], split: str) -> Any:
    if split in splits:
        return splits[split]
    if not split and len(splits) == 1:
        return next(iter(splits.values()))
    if names := [known for known in splits if known not in ("train", _DISPLACED, _AMONG_CODE)]:
        listed = ", ".join(["train"] * ("train" in splits) + names)
        raise UserError(f"{name} has the splits {listed}; name one, as in '{name}#{names[0]}'")
    raise UserError(f"{name} has no splits; leave out #{split}")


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
        elif entry.name in ("results.json", "dataset_dict.json") or _is_output(path):
            skipped.add("runs, results and prepared corpora", path)
        elif path in ignored:
            skipped.add("files and folders that git ignores", path)
        elif _is_private(path):
            skipped.add(_PRIVATE_FILES, path)
        elif path.is_file() or is_dataset(path):
            yield path
        elif not entry.is_dir(follow_symlinks=False):
            skipped.add("links to folders and special files", path)
        elif entry.name in unwanted or _is_cache(path):
            skipped.add(_CACHES, path)
        else:
            yield from walk(path, skipped, unwanted, ignored)


def _is_private(path: Path) -> bool:
    """A link is judged by its target too. Hidden files, such as .netrc, count."""
    paths = [path, Path(os.path.realpath(path))] if path.is_symlink() else [path]
    return path.is_file() and any(
        p.name[:1] == "." or _PRIVATE.fullmatch(p.name.lower()) or p.parent.name in _PRIVATE_FOLDERS
        for p in paths
    )


def _is_cache(path: Path) -> bool:
    return path.is_dir() and (path.name in _NOT_TEXT or _holds(path, "pyvenv.cfg", "conda-meta"))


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
    is_described = folder.is_dir() and _holds(folder, "run.json", PREPARED, "sweep.json")
    return is_described and _holds(folder, "metrics.jsonl", "tokens.bin", "sweep.txt")


def is_file(source: str) -> bool:
    return Path(parse(source)[0]).is_file()


def is_prepared(source: str) -> bool:
    return Path(parse(source)[0], PREPARED).is_file()


def is_fineweb(source: str) -> bool:
    """A file or folder of that name wins."""
    return parse(source)[0] == "fineweb" and not os.path.exists("fineweb")


def is_tokenized(source: str) -> bool:
    return is_prepared(source) or is_fineweb(source) or bool(token_files(source))


def token_files(source: str) -> Splits:
    """A source's token files by split; nothing if it is another kind of source."""
    root = Path(parse(source)[0])
    if root.is_file():
        return {"train": [root]} if root.suffix.lower() == ".bin" else {}
    if not root.is_dir() or is_prepared(source):
        return {}
    entries = sorted(path for path in root.iterdir() if not path.name.startswith("."))
    paths = [path for path in entries if path.suffix.lower() == ".bin"]
    is_split_up = any(split_of(path) == "train" for path in paths)
    return by_split(paths, root) if is_split_up or paths == entries else {}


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
