"""What the name of a file or a folder, or a row's `split` column, says about its split.

docs/data.md states the rules.
"""

import re
import unicodedata
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ingest.textfiles import is_code, is_table, suffix
from support.console import Skipped

VALIDATION = ("val", "validation", "valid", "dev", "eval")
HELD_OUT = (*VALIDATION, "test")
UNMARKED = "unmarked"  # the rows to train on, where none says train: all that are not held out
_KINDS = ".bin", ".train"  # token files, and CoNLL's eng.train
_ANY = re.compile("|".join(["train", *HELD_OUT]))
_WORD = re.compile(rf"(?<![a-z])(train|{'|'.join(HELD_OUT)})(?:ing|set|data)?(?![a-z])")
_LAST = re.compile(rf"{_WORD.pattern}([\d_ -]|of|data|set|split|clean|other)*(\..*)?$")
# As in newstest2014, devtest and testa; but not in contest or medieval.
_JOINED = re.compile(r"(test|dev|valid)(?=\d)|(?<![a-z])(?:news|dev)?(test|dev)[ab]?(?![a-z])")


class Mark(NamedTuple):
    split: str
    is_plain: bool  # the name is the word, perhaps with numbers
    has_twin: bool  # the same name lies beside it, with "train" or with no such word
    is_believed: bool = False  # a training mark lies beside it


def word_in(text: str) -> str:
    """The last, since medical_eval_train is for training."""
    return ["", *_WORD.findall(text.lower())][-1]


def marks_among(paths: Collection[Path]) -> dict[Path, Mark]:
    """The marks of files and folders that lie side by side."""
    bare = {path: re.sub(r"\d", "", path.name.lower()) for path in paths}
    present = set(bare.values())
    names = {path: name for path, name in bare.items() if _ANY.search(name) and not is_code(path)}
    words = {path: word_in(path.name) for path in names}
    tables = {path for path in names if words[path] and (is_table(path) or suffix(path) in _KINDS)}
    openings = {_WORD.split(names[path])[0] for path in tables if words[path] == "train"} - {""}
    opens_with_train = any(re.match(r"train[\W_]", name) for name in names.values())
    marks, has_training = {}, False
    for path, name in names.items():
        word, full = words[path], path.name.lower()
        as_training = {_WORD.sub("train", name), name.replace("test", "train")} - {name}
        is_paired = as_training & present or (path in tables and _WORD.split(name)[0] in openings)
        if opens_with_train and word != "train" and _WORD.match(name):  # train_big, test_tiny
            is_paired = True
        without_word = {re.sub(f"[._-]{_WORD.pattern}", "", name)} - {name}
        has_twin = word != "train" and bool(is_paired or without_word & present)
        is_plain = bool(_LAST.match(full))
        at_an_edge = _WORD.match(full) or _LAST.search(full)
        if is_plain or has_twin or (path in tables and at_an_edge):
            marks[path] = Mark(word or "test", is_plain, has_twin)
            # A training.md is somebody's notes, and no data set.
            has_training |= bool(is_paired) if word != "train" else suffix(path) != ".md"
    if not has_training:
        return marks

    for path in names.keys() - marks.keys():
        joined = _JOINED.search(path.name.lower())
        if word := words[path] or (joined[1] or joined[2] if joined else ""):
            marks[path] = Mark(word, is_plain=False, has_twin=False)
    return {path: mark._replace(is_believed=True) for path, mark in marks.items()}


def split_of_value(value: Any) -> str:
    """The split that a cell of the `split` column names; "" if it is empty."""
    text = "" if value is None or value != value else str(value).strip().lower()  # NaN is empty
    return word_in(unicodedata.normalize("NFKC", text)) or text


def in_split(
    rows: Iterable[tuple[str, Any]], split: str, skipped: Skipped
) -> Iterator[tuple[str, Any]]:
    """Those of a table's rows that are in a split. With "", that is all of them."""
    for where, row in rows:
        fields = row.items() if split and isinstance(row, dict) else []
        own = next((split_of_value(v) for name, v in fields if name.strip().lower() == "split"), "")
        if split == UNMARKED and own == "train":  # a stream cannot be surveyed beforehand
            split = "train"
        if split in ("", own or "train") or (split == UNMARKED and own not in HELD_OUT):
            yield where, row
        elif split in ("train", UNMARKED):
            skipped.add(f"rows of the split #{own}", where)
