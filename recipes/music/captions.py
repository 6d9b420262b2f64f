"""Captions: written from a piece's facts, and checked against what a model knows."""

import re
from bisect import bisect_right
from collections.abc import Collection, Sequence

from numpy.random import Generator

from errors import need
from recipes.common import pick
from recipes.music import wordings
from recipes.music.midi import DRUMS, FASTEST, NOTES, SLOWEST, Facts

TEMPO_EDGES = [40, 60, 70, 90, 110, 140, 160, 210]
TOPICS = ["key", "metre", "tempo", "instruments"]


def tempo_bin(tempo: float) -> int:
    return bisect_right(TEMPO_EDGES, tempo)


def instrument_names(program: int) -> list[str]:
    general_midi = need("miditok.constants", "music").MIDI_INSTRUMENTS
    return wordings.INSTRUMENTS.get(program) or [general_midi[program]["name"].lower()]


def write_caption(facts: Facts, topics: Sequence[str], random: Generator) -> str:
    """For training: the facts on `topics` in any order, in sentences that hold one or several."""
    left = [t for t in random.permutation(topics) if t != "key" or facts.programs != [DRUMS]]
    written = random.permutation(wordings.REMARKS)[: pick([0, 0, 1, 2], random)].tolist()
    while left or not written:
        n = random.integers(1, 5)
        some = left[:n]
        del left[:n]
        style = random.random()
        if some and style < 0.3:  # the key is E minor, and the pace is slow
            written.append(_listed([pick(wordings.SUBJECTS[t], random) for t in some], random))
        elif some and style < 0.45:  # E minor, slow
            written.append(", ".join(pick(wordings.ALONE[t], random) for t in some))
        else:  # a slow tune in E minor; a tune in E minor at a slow pace
            opener = pick(wordings.OPENERS, random)
            while some and "{piece}" in opener and random.random() < 0.4:
                opener = opener.replace("{piece}", f"{wordings.ALONE[some.pop()][0]} {{piece}}")
            phrases = [pick(wordings.PHRASES[t], random) for t in some]
            written.append(f"{opener} {pick([' ', ', '], random).join(phrases)}".strip())
    caption = fill(". ".join(random.permutation(written)) + ".", facts, random, vague=0.1)
    return caption.lower().rstrip(".") if random.random() < 0.1 else caption


def fill(wording: str, facts: Facts, random: Generator, vague: float = 0) -> str:
    """A share `vague` of the keys are only major or minor. Moods and chords are drawn at random,
    so that a model learns to take the key from where it is stated."""
    names = map(instrument_names, facts.programs)
    tonic = pick(wordings.TONICS[facts.tonic], random).replace(" ", pick(" -", random))
    chords = [pick(NOTES, random) + pick(["", "", "m", "7"], random) for _ in range(3)]
    metre = wordings.METRE_NAMES.get(facts.metre) if random.random() < 0.15 else None
    text = wording.format(
        key=f"a {facts.mode} key" if random.random() < vague else f"{tonic} {facts.mode}",
        metre=metre or facts.metre,
        bpm=facts.tempo,
        pace=pick(wordings.PACES[tempo_bin(facts.tempo)], random),
        marking=wordings.MARKINGS[tempo_bin(facts.tempo)],
        instruments=_listed(random.permutation([pick(n, random) for n in names]).tolist(), random),
        chords=_listed(chords, random),
        piece=pick(wordings.PIECES, random),
        mood=pick(wordings.MOODS, random),
        other_mood=pick(wordings.MOODS, random),
    ).replace("time time", "time")
    text = re.sub(r"\b([Aa]) (?=[aeiou](?!nd\b))", r"\1n ", text)
    return " ".join(sentence[0].upper() + sentence[1:] for sentence in sentences(text))


def _listed(items: Sequence[str], random: Generator) -> str:
    last = pick([" and ", " and ", ", "], random)
    return last.join(filter(None, [", ".join(items[:-1]), items[-1]]))


def sentences(caption: str) -> list[str]:
    return re.split(r"(?<=[.!?])\s+", caption.strip())


def drop_sentences(caption: str, random: Generator) -> str:
    """Half the time, lose 20 to 50% of the sentences, so that a short caption is no surprise."""
    parts = sentences(caption)
    if len(parts) < 2 or random.random() < 0.5:
        return caption
    lost = random.integers((len(parts) + 4) // 5, len(parts) // 2, endpoint=True)
    return " ".join(parts[i] for i in sorted(random.permutation(len(parts))[lost:]))


def describe(facts: Facts) -> str:
    names = ", ".join(instrument_names(program)[0] for program in facts.programs)
    return f"{NOTES[facts.tonic]} {facts.mode}, {facts.metre}, {facts.tempo} BPM, {names}"


def terms(facts: Facts) -> list[str]:
    """The words by which a caption could ask for such music."""
    pace = tempo_bin(facts.tempo)
    found = [facts.mode, facts.metre, wordings.METRE_NAMES.get(facts.metre, facts.metre)]
    found += [wordings.MARKINGS[pace], *wordings.PACES[pace]]
    return sum(map(instrument_names, facts.programs), found)


def unknown_terms(caption: str, known: Collection[str]) -> list[str]:
    """The modes, metres, tempos and instruments in a caption that are not among `known` terms."""
    every = {*wordings.MODES, *wordings.MARKINGS, *wordings.METRE_NAMES.values()}
    every.update(*wordings.PACES, *map(instrument_names, range(DRUMS, 128)))
    words = "|".join(map(re.escape, sorted(every, key=len, reverse=True)))  # "very fast" first
    pattern = rf"\b(?:(\d{{1,4}}) ?(?:bpm|beats (?:per|a) minute)|(\d+/\d+|{words})s?)(?!\w)"
    lowered = {term.lower() for term in known}
    # An "electric bass (finger)" will do for "bass", but "very fast" does not for "fast".
    names = "".join(f" {term} |" for term in lowered.difference(*wordings.PACES))

    def is_known(bpm: str | None, term: str) -> bool:
        if bpm and SLOWEST <= int(bpm) <= FASTEST:
            return wordings.MARKINGS[tempo_bin(int(bpm))].lower() in lowered
        return not bpm and (term.lower() in lowered or f" {term.lower()} " in names)

    return [m[0] for m in re.finditer(pattern, caption, re.IGNORECASE) if not is_known(m[1], m[2])]
