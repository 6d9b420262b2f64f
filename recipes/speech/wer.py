"""Score transcripts: error rates for words, characters, rare words and the rest, and entities.

Errors are counted over the whole corpus and divided once, so a short utterance weighs little.
B-WER and U-WER (Le et al. 2021) split the word errors: a word is biased if it is among its
reference's rare words, and an insertion counts under the word that was inserted.
"""

import json
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import regex

from errors import UserError
from ingest import textfiles

Entity = tuple[str, str]  # its words, and its type

# What a substitution costs, and what an insertion or a deletion does.
FEWEST_EDITS = (1, 1)
BENCHMARK = (4, 3)  # of the LibriSpeech biasing benchmark
# A tag is [noise], <unk> or {breath}, or a token such as <|entity:PER|>.
_TAG = re.compile(r"\[{0}\]|<{0}>|\{{{0}\}}|<\|[\w:]+\|>".format(r"[\w/][\w /-]*"))
# A mark before a word with a later one after a word. 'Tis, and the boys', have only one.
_QUOTED = regex.compile(r"(?<![\pL\pN])'(?!(?:tis|twas|em|til)\b)(\pL.*?)'(?![\pL\pN])")
_EDITS = ["substitutions", "insertions", "deletions"]
COUNTS = [
    *("utterances", "skipped"),
    *(f"{kind}{what}" for kind in ("", "u_", "b_") for what in ("words", *_EDITS)),
    *("characters", "character_errors", "entities", "entities_found", "entities_right"),
]


def normalise(text: str) -> str:
    """Lower case, no tags, and no punctuation but apostrophes and decimal marks. Accents and vowel
    marks stay."""
    text = text.replace("<|entity|>'", "'")  # a possessive stays with its name
    text = unicodedata.normalize("NFC", _TAG.sub(" ", text).lower())
    text = regex.sub("[‘’]", "'", text)
    text = _QUOTED.sub(r"\1", text)
    text = regex.sub(r"(?<=\d),(?=\d{3}\b)", "", text)  # 1,000
    text = regex.sub(r"(?<=\b\pL)\.(?=\pL\b)", "", text)  # U.S.
    text = regex.sub(r"(?!(?<=\d)[.,:]\d)[\p{Pd}/.,;:!?…，。]", " ", text)  # these part two words
    text = regex.sub(r"[^\pL\pM\pN\s'.,:]", "", text)
    return " ".join(word for word in text.split() if word.strip("'"))


def _costs(reference: Sequence[str], heard: Sequence[str], costs: tuple[int, int]) -> np.ndarray:
    """table[i, j] is the least that it costs to turn reference[:i] into heard[:j]."""
    substitution, gap = costs
    items = np.array(list(heard), str)
    ramp = gap * np.arange(len(heard) + 1)
    table = [ramp]
    for item in reference:
        row = table[-1] + gap
        row[1:] = np.minimum(row[1:], table[-1][:-1] + substitution * (items != item))
        table.append(np.minimum.accumulate(row - ramp) + ramp)  # then any number of insertions
    return np.array(table)


def edits(
    reference: Sequence[str], heard: Sequence[str], costs: tuple[int, int]
) -> Iterator[tuple[str, str]]:
    """The cheapest edits, each with its word. Ties go to the diagonal, then to an insertion."""
    table = _costs(reference, heard, costs)
    i = len(reference)
    j = len(heard)
    while i or j:
        differs = i and j and reference[i - 1] != heard[j - 1]
        if i and j and table[i, j] == table[i - 1, j - 1] + costs[0] * differs:
            i -= 1
            j -= 1
            if differs:
                yield "substitutions", reference[i]
        elif j and table[i, j] == table[i, j - 1] + costs[1]:
            j -= 1
            yield "insertions", heard[j]
        else:
            i -= 1
            yield "deletions", reference[i]


def count_errors(
    reference: str, heard: str, rare: Collection[str], costs: tuple[int, int] = FEWEST_EDITS
) -> Counter[str]:
    """One utterance's counts, from normalised text. `costs` is for the total; the split between
    rare words and the rest is always the benchmark's."""
    words = reference.split()
    heard_words = heard.split()
    counts = Counter(edit for edit, _ in edits(words, heard_words, costs))
    for what, word in [*(("words", word) for word in words), *edits(words, heard_words, BENCHMARK)]:
        counts[("b_" if word in rare else "u_") + what] += 1
    errors = int(_costs(reference, heard, FEWEST_EDITS)[-1, -1])
    counts.update(words=len(words), characters=len(reference), character_errors=errors)
    return counts


def count_entities(wanted: Sequence[Entity], found: Sequence[Entity]) -> Counter[str]:
    """An entity is right if both its words and its type are."""
    right = Counter(map(tuple, wanted)) & Counter(found)
    return Counter(entities=len(wanted), entities_found=len(found), entities_right=right.total())


def rates(counts: Mapping[str, int]) -> dict[str, Any]:
    """In percent. A rate over nothing is None."""

    def percent(part: int, whole: int) -> float | None:
        return 100 * part / whole if whole else None

    found = {
        f"{kind}wer": percent(sum(counts[kind + edit] for edit in _EDITS), counts[kind + "words"])
        for kind in ("", "u_", "b_")
    }
    found["cer"] = percent(counts["character_errors"], counts["characters"])
    right = counts["entities_right"]
    found["entity_precision"] = percent(right, counts["entities_found"])
    found["entity_recall"] = percent(right, counts["entities"])
    found["entity_f1"] = percent(2 * right, counts["entities"] + counts["entities_found"])
    return found


def report(counts: Counter[str]) -> dict[str, Any]:
    return rates(counts) | {name: counts[name] for name in COUNTS}


def count_files(references: Path, hypotheses: Path) -> Counter[str]:
    """The benchmark's files: `id, text, rare words as JSON` and `id, text`, joined by id."""
    wanted = _by_id(references)
    heard = _by_id(hypotheses)
    if odd := wanted.keys() ^ heard.keys():
        raise UserError(f"{len(odd)} ids are in only one of the two files, such as {min(odd)}")
    counts = Counter(utterances=len(wanted))
    for id, (text, listed) in wanted.items():
        try:
            rare = normalise(" ".join(json.loads(listed or "[]"))).split()
        except (ValueError, TypeError) as error:
            raise UserError(f"{references}: column 3 of {id} is no JSON list of words") from error
        counts.update(count_errors(text, heard[id][0], rare, BENCHMARK))
    return counts


def _by_id(path: Path) -> dict[str, tuple[str, str]]:
    rows = {}
    for where, line in textfiles.lines(path, "utf-8"):
        id, text, listed, *_ = map(str.strip, f"{line}\t\t".split("\t"))
        if id in rows or (" " in id and not text):
            raise UserError(f"{where} should have an id of its own, a tab and a text")
        rows[id] = normalise(text), listed
    if not rows:
        raise UserError(f"{path} is empty")
    return rows
