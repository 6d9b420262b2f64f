"""Score transcripts: error rates for words, characters, rare words and the rest, and entities.

Errors are counted over the whole corpus and divided once, so a short utterance weighs little.
B-WER and U-WER (Le et al. 2021) split the word errors: a word is biased if it is among its
reference's rare words, and an insertion counts under the word that was inserted.
"""

import json
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from errors import UserError
from ingest import sources

Entity = tuple[str, str]  # its words, and its type

# What a substitution costs, and what an insertion or a deletion does.
FEWEST_EDITS = (1, 1)
BENCHMARK = (4, 3)  # of the LibriSpeech biasing benchmark
_TAG = re.compile(r"\[{0}\]|<{0}>|\{{{0}\}}".format(r"[\w/][\w /-]*"))  # [noise], <unk>, {breath}
_EDITS = ["substitutions", "insertions", "deletions"]
COUNTS = [
    *("utterances", "skipped"),
    *(f"{kind}{what}" for kind in ("", "u_", "b_") for what in ("words", *_EDITS)),
    *("characters", "character_errors", "entities", "entities_found", "entities_right"),
]


def normalise(text: str) -> str:
    """Lower case, no tags, and no punctuation but the apostrophe. Accents and vowel marks stay."""
    kept, text = [], _TAG.sub(" ", text)
    for character in unicodedata.normalize("NFC", text.lower().replace("’", "'")):
        category = unicodedata.category(character)
        if category == "Pd" or character == "/" or character.isspace():  # these part two words
            kept.append(" ")
        elif character == "'" or category[0] in "LMN":
            kept.append(character)
    return " ".join("".join(kept).split())


def _costs(reference: Sequence[str], heard: Sequence[str], costs: tuple[int, int]) -> np.ndarray:
    """table[i, j] is the least that it costs to turn reference[:i] into heard[:j]."""
    substitution, gap = costs
    items, ramp = np.array(list(heard), str), gap * np.arange(len(heard) + 1)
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
    table, i, j = _costs(reference, heard, costs), len(reference), len(heard)
    while i or j:
        differs = i and j and reference[i - 1] != heard[j - 1]
        if i and j and table[i, j] == table[i - 1, j - 1] + costs[0] * differs:
            i, j = i - 1, j - 1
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
    words, heard_words = reference.split(), heard.split()
    counts = Counter(edit for edit, _ in edits(words, heard_words, costs))
    for what, word in [*(("words", word) for word in words), *edits(words, heard_words, BENCHMARK)]:
        counts[("b_" if word in rare else "u_") + what] += 1
    counts["words"], counts["characters"] = len(words), len(reference)
    counts["character_errors"] = int(_costs(reference, heard, FEWEST_EDITS)[-1, -1])
    return counts


def count_entities(wanted: Iterable[Entity], found: Iterable[Entity]) -> Counter[str]:
    """An entity is right if both its words and its type are."""
    one, other = Counter(wanted), Counter(found)
    return Counter(
        entities=one.total(), entities_found=other.total(), entities_right=(one & other).total()
    )


def rates(counts: Counter[str]) -> dict[str, Any]:
    """In percent. A rate over nothing is None."""

    def percent(part: int, whole: int) -> float | None:
        return 100 * part / whole if whole else None

    found = {
        f"{kind}wer": percent(sum(counts[kind + edit] for edit in _EDITS), counts[kind + "words"])
        for kind in ("", "u_", "b_")
    }
    found["cer"] = percent(counts["character_errors"], counts["characters"])
    right, wanted, proposed = counts["entities_right"], counts["entities"], counts["entities_found"]
    found["entity_precision"] = percent(right, proposed)
    found["entity_recall"] = percent(right, wanted)
    found["entity_f1"] = percent(2 * right, wanted + proposed)
    return found


def count_files(references: Path, hypotheses: Path, encoding: str = "utf-8") -> Counter[str]:
    """The benchmark's files: `id, text, rare words as JSON` and `id, text`, joined by id."""
    wanted, heard = _by_id(references, encoding), _by_id(hypotheses, encoding)
    for path, missing in (
        (hypotheses, wanted.keys() - heard.keys()),
        (references, heard.keys() - wanted.keys()),
    ):
        if missing:
            raise UserError(
                f"{path} lacks {len(missing)} of the other's ids, such as {min(missing)}"
            )
    counts = Counter(utterances=len(wanted))
    for id, (where, text, listed) in wanted.items():
        try:
            rare = normalise(" ".join(json.loads(listed or "[]"))).split()
        except (ValueError, TypeError) as error:
            raise UserError(f"{where}: column 3 should be a JSON list of words") from error
        counts.update(count_errors(normalise(text), normalise(heard[id][1]), rare, BENCHMARK))
    return counts


def _by_id(path: Path, encoding: str) -> dict[str, tuple[str, str, str]]:
    rows: dict[str, tuple[str, str, str]] = {}
    for where, line in sources.lines(path, encoding):
        id, text, listed, *_ = [*(cell.strip() for cell in line.split("\t")), "", ""]
        if "\t" not in line and " " in id:
            raise UserError(f"{where} has no tab between its id and its text")
        if listed.startswith('"'):  # as a spreadsheet quotes a cell that holds quotes
            listed = listed[1:-1].replace('""', '"')
        if rows.setdefault(id, (where, text, listed))[0] != where:
            raise UserError(f"{where} repeats the id {id}")
    if not rows:
        raise UserError(f"{path} is empty")
    return rows
