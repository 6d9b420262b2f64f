"""Lists of rare words: those of a corpus, and those that a user gives."""

import os
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ingest import textfiles
from recipes.speech.wer import normalise


def rare_words(lines: Sequence[Any], file: str | Path | None) -> list[str]:
    """Those of a file; else the lines' own; else all but the commonest, as in the benchmark."""
    if file:
        return sorted(read_words(Path(file)))
    if labelled := [line["rare"] for line in lines if line["rare"] is not None]:
        return sorted(set().union(*labelled))
    counts = Counter(word for line in lines for word in line["text"].split())
    return sorted(word for word, _ in counts.most_common()[5000:])


def common_words(lines: Sequence[Any], rare: Sequence[str], known: Sequence[str] = ()) -> list[str]:
    """Those of the lines and the `known` ones, less the rare."""
    return sorted({word for line in lines for word in line["text"].split()}.union(known) - {*rare})


def read_words(path: Path) -> list[str]:
    return _distinct("".join(textfiles.blocks(path, "utf-8")))


def given_words(given: Sequence[str]) -> list[str]:
    """Words and files of them, in any mix. What looks like a file's name must be one."""
    words = []
    for text in given:
        is_file = os.path.isfile(text) or text.lower().endswith((".txt", ".csv", ".tsv"))
        words += read_words(Path(text)) if is_file else [text]
    return _distinct(" ".join(words))


def _distinct(text: str) -> list[str]:
    return list(dict.fromkeys(normalise(re.sub("[,;]", " ", text)).split()))
