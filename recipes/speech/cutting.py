"""Cut audio between words: into spans to train on, with their text, and pieces to transcribe."""

import difflib
import re
from collections.abc import Sequence
from itertools import accumulate

from numpy.random import Generator

from recipes.speech.manifests import Utterance
from recipes.speech.tasks import mark, unmark


def spans(utterance: Utterance, longest: int, random: Generator | None = None) -> list[Utterance]:
    """Of up to `longest` audio tokens each where there is a place to cut, or of random lengths
    below that. 0: the whole."""
    if not longest:
        return [utterance]
    words = mark(utterance.text, utterance.entities or []).split()
    places, found, start = _word_starts(utterance, words), [], 0
    while start < len(places) - 1:
        (first_token, first_word), stop = places[start], start + 1
        most = random.integers(longest // 4, longest + 1) if random else longest
        while stop + 1 < len(places) and places[stop + 1][0] - first_token <= most:
            stop += 1
        text, entities = unmark(" ".join(words[first_word : places[stop][1]]))
        rare = utterance.rare and [word for word in utterance.rare if word in text.split()]
        audio = utterance.audio[first_token : places[stop][0]]
        labels = None if utterance.entities is None else entities
        found.append(Utterance(utterance.name, text, rare, labels, audio=audio))
        start = stop
    return found


def _word_starts(utterance: Utterance, marked: Sequence[str]) -> list[tuple[int, int]]:
    """Places to cut, as (audio token, word), with both ends: before each word that the CTC head
    heard rightly, and not inside an entity."""
    heard, words = utterance.letters.split(" "), utterance.text.split()
    tokens = [0, *accumulate(len(word) + 1 for word in heard)]
    marks = [0, *accumulate(word.count("<|entity") for word in marked)]
    matches = difflib.SequenceMatcher(None, heard, words, autojunk=False).get_matching_blocks()
    pairs = [(i + k, j + k) for i, j, size in matches for k in range(size)]
    inner = [(tokens[i], j) for i, j in pairs if i and j and marks[j] % 2 == 0]
    return [(0, 0), *inner, (len(utterance.audio), len(words))]


def pieces(letters: str, most: int) -> list[slice]:
    """Where to cut audio into pieces of at most `most` tokens. A space is a moment of pause."""

    def halve(start: int, stop: int) -> list[slice]:
        if stop - start <= most:
            return [slice(start, stop)]
        middle = (start + stop) // 2
        pauses = [found.span() for found in re.compile(" +").finditer(letters, start, stop)]
        # A long pause is good, and so is one that is far from both ends.
        worth = {end: (end - at) * min(at - start, stop - end) for at, end in pauses}
        cut = max(worth, key=worth.__getitem__) if any(worth.values()) else middle
        return halve(start, cut) + halve(cut, stop)

    if len(letters) <= most:
        return [slice(0, len(letters))] if letters.strip() else []
    phrases = re.finditer(r" ?\S(?: {0,7}\S)* ?", letters)  # longer pauses are left out
    return [piece for phrase in phrases for piece in halve(*phrase.span())]
