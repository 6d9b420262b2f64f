"""Cut audio between words: into spans to train on, with their text, and pieces to transcribe."""

import difflib
import re
from collections.abc import Sequence
from itertools import accumulate

from numpy.random import Generator

from recipes.speech.manifests import Utterance
from recipes.speech.wer import normalise


def spans(utterance: Utterance, longest: int, random: Generator | None = None) -> list[Utterance]:
    """Of up to `longest` audio tokens each where there is a place to cut, or of random lengths
    below that. 0: the whole."""
    if not longest:
        return [utterance]
    marked = (utterance.labelled or utterance.text).split()
    places = _word_starts(utterance, marked)
    found = []
    while len(places) > 1:
        first_token, first_word = places[0]
        most = random.integers(longest // 4, longest + 1) if random else longest
        del places[: max(1, sum(token <= first_token + most for token, _ in places) - 1)]
        last_token, last_word = places[0]
        said = " ".join(marked[first_word:last_word])
        text = normalise(said)
        found.append(
            Utterance(
                text=text,
                rare=utterance.rare and [word for word in utterance.rare if word in text.split()],
                labelled=utterance.labelled and said,
                audio=utterance.audio[first_token:last_token],
            )
        )
    return found


def _word_starts(utterance: Utterance, marked: Sequence[str]) -> list[tuple[int, int]]:
    """Places to cut, as (audio token, word), with both ends: before each word that the CTC head
    heard rightly, and not inside an entity."""
    heard = utterance.letters.split(" ")
    words = utterance.text.split()
    tokens = [0, *accumulate(len(word) + 1 for word in heard)]
    marks = [0, *accumulate(word.count("<|entity") for word in marked)]
    matches = difflib.SequenceMatcher(None, heard, words, autojunk=False).get_matching_blocks()
    pairs = [(i + k, j + k) for i, j, size in matches for k in range(size)]
    inner = [(tokens[i], j) for i, j in pairs if i and j and marks[j] % 2 == 0]
    return [(0, 0), *inner, (len(utterance.audio), len(words))]


def pieces(utterance: Utterance, most: int) -> list[Utterance]:
    """Its speech, cut at pauses into pieces of at most `most` tokens. A codec's stays whole."""
    letters = utterance.letters

    def halve(start: int, stop: int) -> list[Utterance]:
        if stop - start <= most:
            fields = "audio", "letters", "logits"
            return [utterance._replace(**{n: getattr(utterance, n)[start:stop] for n in fields})]
        pauses = [found.span() for found in re.compile(" +").finditer(letters, start, stop)]
        # A long pause is good, and so is one that is far from both ends.
        worth = {end: (end - at) * min(at - start, stop - end) for at, end in pauses}
        cut = max(worth, key=worth.__getitem__) if any(worth.values()) else (start + stop) // 2
        return halve(start, cut) + halve(cut, stop)

    if letters.isspace() or not len(utterance.audio):
        return []
    if len(letters) <= most:
        return [utterance]
    phrases = re.finditer(r" ?\S(?: {0,7}\S)* ?", letters)  # longer pauses are left out
    return [piece for phrase in phrases for piece in halve(*phrase.span())]
