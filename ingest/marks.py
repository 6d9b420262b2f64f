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
_ANY = re.compile("|".join(["train", *HELD_OUT]))
_WORD = re.compile(rf"(?<![a-z])(train|{'|'.join(HELD_OUT)})(?:ing|set|data)?(?![a-z])")
_LAST = re.compile(rf"{_WORD.pattern}([\d_ -]|of|data|set|split|clean|other)*(\..*)?$")
# As in newstest2014, devtest and testa; but not in contest or medieval.
_JOINED = re.compile(r"(test|dev|valid)(?=\d)|(?<![a-z])(?:news|dev)?(test|dev)[ab]?(?![a-z])")


class Mark(NamedTuple):
    split: str
    has_twin: bool  # the same name lies beside it, with "train" or with no such word
    in_data_set: bool  # training data lies beside it, so the name is no accident


def word_in(text: str) -> str:
    """The last, since medical_eval_train is for training."""
    return ["", *_WORD.findall(text.lower())][-1]


def marks_among(paths: Collection[Path]) -> dict[Path, Mark]:
    """The marks of files and folders that lie side by side. In a data set, the word marks a name
    wherever it stands. Elsewhere, the name must stand out or have a twin."""
    bare = {path: re.sub(r"\d", "", path.name.lower()) for path in paths}
    present = set(bare.values())
    names = {path: name for path, name in bare.items() if _ANY.search(name) and not is_code(path)}
    training = {path for path in names if word_in(path.name) == "train"}
    # Twins may also share only what comes before the word, as train_big and test_tiny do.
    openings = {
        _WORD.split(name)[0]
        for path, name in names.items()
        if re.match(r"train[\W_]", name) or (path in training and _is_data(path))
    }
    paired = {
        path
        for path, name in names.items()
        if ({_WORD.sub("train", name), name.replace("test", "train")} - {name}) & present
        or _WORD.split(name)[0] in openings
    } - training
    # A training.md is somebody's notes.
    is_data_set = bool(paired) or any(_stands_out(p) and suffix(p) != ".md" for p in training)

    marks = {}
    for path, name in names.items():
        without_word = {re.sub(f"[._-]{_WORD.pattern}", "", name)} - {name}
        has_twin = path in paired or bool(without_word & present)
        joined = "".join(["", *_JOINED.findall(path.name.lower())][-1])
        word = word_in(path.name) or ("test" if has_twin else joined)
        if word and (is_data_set or has_twin or _stands_out(path)):
            marks[path] = Mark(word, has_twin, is_data_set)
    return marks


def _stands_out(path: Path) -> bool:
    """The name is the word, perhaps with numbers. That of a table may also begin or end with it."""
    name = path.name.lower()
    return bool(_is_data(path) and (_WORD.match(name) or _LAST.search(name)) or _LAST.match(name))


def _is_data(path: Path) -> bool:
    """A table, a token file, or CoNLL's eng.train."""
    return is_table(path) or suffix(path) in (".bin", ".train")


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
