"""Captions: written from a piece's facts, and checked against what a model knows.

Training puts captions together from the wordings at the end of this file, all model-written.
Validation and test have whole captions of their own, so a score says how well a model reads
sentences that it has never met.
"""

import re
from bisect import bisect_right
from collections.abc import Collection, Sequence

from numpy.random import Generator

from errors import need
from recipes.common import pick
from recipes.music.midi import DRUMS, FASTEST, NOTES, SLOWEST, Facts

TEMPO_EDGES = [40, 60, 70, 90, 110, 140, 160, 210]
TOPICS = ["key", "metre", "tempo", "instruments"]


def tempo_bin(tempo: float) -> int:
    return bisect_right(TEMPO_EDGES, tempo)


def instrument_names(program: int) -> list[str]:
    general_midi = need("miditok.constants", "music").MIDI_INSTRUMENTS
    return INSTRUMENTS.get(program) or [general_midi[program]["name"].lower()]


def write_caption(facts: Facts, topics: Sequence[str], random: Generator) -> str:
    """For training: the facts on `topics` in any order, in sentences that hold one or several."""
    left = [t for t in random.permutation(topics) if t != "key" or facts.programs != [DRUMS]]
    written = random.permutation(REMARKS)[: pick([0, 0, 1, 2], random)].tolist()
    while left or not written:
        n = random.integers(1, 5)
        some = left[:n]
        del left[:n]
        style = random.random()
        if some and style < 0.3:  # the key is E minor, and the pace is slow
            written.append(_listed([pick(SUBJECTS[t], random) for t in some], random))
        elif some and style < 0.45:  # E minor, slow
            written.append(", ".join(pick(ALONE[t], random) for t in some))
        else:  # a slow tune in E minor; a tune in E minor at a slow pace
            opener = pick(OPENERS, random)
            while some and "{piece}" in opener and random.random() < 0.4:
                opener = opener.replace("{piece}", f"{ALONE[some.pop()][0]} {{piece}}")
            phrases = [pick(PHRASES[t], random) for t in some]
            written.append(f"{opener} {pick([' ', ', '], random).join(phrases)}".strip())
    caption = fill(". ".join(random.permutation(written)) + ".", facts, random, vague=0.1)
    return caption.lower().rstrip(".") if random.random() < 0.1 else caption


def fill(wording: str, facts: Facts, random: Generator, vague: float = 0) -> str:
    """A share `vague` of the keys are only major or minor. Moods and chords are drawn at random,
    so that a model learns to take the key from where it is stated."""
    names = map(instrument_names, facts.programs)
    tonic = pick(TONICS[facts.tonic], random).replace(" ", pick(" -", random))
    chords = [pick(NOTES, random) + pick(["", "", "m", "7"], random) for _ in range(3)]
    metre = METRE_NAMES.get(facts.metre) if random.random() < 0.15 else None
    text = wording.format(
        key=f"a {facts.mode} key" if random.random() < vague else f"{tonic} {facts.mode}",
        metre=metre or facts.metre,
        bpm=facts.tempo,
        pace=pick(PACES[tempo_bin(facts.tempo)], random),
        marking=MARKINGS[tempo_bin(facts.tempo)],
        instruments=_listed(random.permutation([pick(n, random) for n in names]).tolist(), random),
        chords=_listed(chords, random),
        piece=pick(PIECES, random),
        mood=pick(MOODS, random),
        other_mood=pick(MOODS, random),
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
    pace, metre = tempo_bin(facts.tempo), facts.metre
    found = [facts.mode, metre, METRE_NAMES.get(metre, metre), MARKINGS[pace], *PACES[pace]]
    return sum(map(instrument_names, facts.programs), found)


def unknown_terms(caption: str, known: Collection[str]) -> list[str]:
    """The modes, metres, tempos and instruments in a caption that are not among `known` terms."""
    every = {*MODES, *MARKINGS, *METRE_NAMES.values()}
    every.update(*PACES, *map(instrument_names, range(DRUMS, 128)))
    words = "|".join(map(re.escape, sorted(every, key=len, reverse=True)))  # "very fast" first
    pattern = rf"\b(?:(\d{{1,4}}) ?(?:bpm|beats (?:per|a) minute)|(\d+/\d+|{words})s?)(?!\w)"
    lowered = {term.lower() for term in known}
    # An "electric bass (finger)" will do for "bass", but "very fast" does not for "fast".
    names = "".join(f" {term} |" for term in lowered.difference(*PACES))

    def is_known(bpm: str | None, term: str) -> bool:
        if bpm and SLOWEST <= int(bpm) <= FASTEST:
            return MARKINGS[tempo_bin(int(bpm))].lower() in lowered
        return not bpm and (term.lower() in lowered or f" {term.lower()} " in names)

    return [m[0] for m in re.finditer(pattern, caption, re.IGNORECASE) if not is_known(m[1], m[2])]


# The wordings.


def _split(text: str) -> list[str]:
    return [part.strip() for part in text.strip().replace("\n", "|").split("|")]


def _bullets(text: str) -> list[str]:
    return " ".join(["", *text.split()]).split(" - ")[1:]


# For each bin of tempo, a score's marking and the plain words.
MARKINGS = _split("Grave|Largo|Adagio|Andante|Moderato|Allegro|Vivace|Presto|Prestissimo")
PACES = [
    ["extremely slow", "glacial"], ["very slow"], ["slow"], ["relaxed", "leisurely", "unhurried"],
    ["moderate", "medium"], ["fast", "upbeat", "lively"], ["quick", "brisk", "rapid"],
    ["very fast"], ["extremely fast", "breakneck"],
]  # fmt: skip
TONICS = [
    ["C"], ["C#", "C sharp", "Db", "D flat"], ["D"], ["Eb", "E flat", "D#", "D sharp"], ["E"],
    ["F"], ["F#", "F sharp", "Gb", "G flat"], ["G"], ["Ab", "A flat", "G#", "G sharp"], ["A"],
    ["Bb", "B flat", "A#", "A sharp"], ["B"],
]  # fmt: skip
MODES = _split("major|minor|ionian|dorian|phrygian|lydian|mixolydian|aeolian|locrian")
METRE_NAMES = {"4/4": "common time", "2/2": "cut time", "3/4": "waltz time"}
# By program, where people's name is not General MIDI's. The drum kit is -1.
INSTRUMENTS = {
    -1: ["drums"], 0: ["piano"], 19: ["organ", "church organ"], 24: ["guitar", "acoustic guitar"],
    32: ["bass"], 40: ["violin", "fiddle"], 46: ["harp"], 48: ["strings"], 52: ["choir", "voices"],
    60: ["horn", "French horn"], 65: ["saxophone", "sax"],
}  # fmt: skip
MOODS = _split("""
    calm|dark|happy|sad|dreamy|playful|warm|dramatic|gentle|nostalgic|hopeful|tense|elegant|simple
    romantic|cheerful|solemn|melodic|cinematic|haunting|festive|tender|bold|wistful|charming|proud
""")
PIECES = _split("piece|tune|song|melody|track|composition|theme|instrumental|dance|sketch|number")

# Each fact as a sentence's subject, as a phrase in a longer sentence, and alone in a list.
SUBJECTS = {
    "key": _split("""
        the key is {key}|its key is {key}|the tonality is {key}|{key} is the key|it uses {key}
        the harmony centres on {key}|key: {key}|the scale is {key}|it never leaves {key}
    """),
    "metre": _split("""
        the time signature is {metre}|the metre is {metre}|the meter is {metre}|time: {metre}
        it has a {metre} beat|the rhythm follows {metre}|{metre} is the time signature
    """),
    "tempo": _split("""
        the tempo is {pace}|the pace is {pace}|the tempo is {marking}|it is {pace}|tempo: {bpm}
        it moves at {bpm} BPM|the speed is {bpm} beats per minute|it has a {pace} pulse
        the beat is {pace}|play it {pace}|it is marked {marking}|the tempo is about {bpm}
    """),
    "instruments": _split("""
        the music features {instruments}|it uses {instruments}|you hear {instruments}
        the instruments are {instruments}|{instruments} will play it|instruments: {instruments}
        the sound comes from {instruments}|{instruments} can be heard throughout
    """),
}
PHRASES = {
    "key": _split("in {key}|in the key of {key}|set in {key}|written in {key}|rooted in {key}"),
    "metre": _split("""
        in {metre}|in {metre} time|with a {metre} time signature|in a {metre} meter
        with a {metre} rhythm|counted in {metre}
    """),
    "tempo": _split("""
        at a {pace} tempo|at a {pace} pace|with a {pace} beat|at {bpm} BPM|at {bpm} bpm
        at {bpm} beats per minute|played {marking}|at a {pace} speed|at around {bpm} beats a minute
        at a {pace} tempo of {bpm}|with a {marking} tempo|kept {pace}
    """),
    "instruments": _split("""
        for {instruments}|played on {instruments}|featuring {instruments}|with {instruments}
        on {instruments}|performed by {instruments}|led by {instruments}|arranged for {instruments}
    """),
}
ALONE = {
    "key": ["{key}"],
    "metre": ["{metre}", "{metre} time"],
    "tempo": ["{pace}", "{pace}", "{bpm} BPM", "{marking}"],
    "instruments": ["{instruments}"],
}
OPENERS = _split("""
    a {piece}|a {mood} {piece}|it is|this {piece} is|the {piece} is|this is a {mood} {piece}|music
    write a {piece}|compose something {mood}|I want a {piece}|make it|give me a {mood} {piece}
    something|please create a short {piece}|a {mood} and {other_mood} {piece}|we need {mood} music
""")
REMARKS = _split("""
    the mood is {mood}|it feels {mood} and {other_mood}|it would suit a {mood} scene in a film
    the chords {chords} recur|the progression is {chords}|it evokes a {mood} atmosphere
    listen for the chords {chords}|a major theme is its {mood} character|nothing too complicated
    there are minor changes along the way|think of a {mood} evening|it is about a minute long
""")

HELD_OUT = {
    "val": _bullets("""
        - Could you do a {pace} {piece} in {key}? {instruments} would be nice, and {metre} please.
        - My {piece} should be {mood}: {instruments} only, {metre}, {key}, roughly {bpm} BPM.
        - Scored for {instruments}, the {piece} unfolds in {key} over a {pace} {metre} groove.
        - Take {instruments} through {chords}. Home is {key}, bars are {metre}, and the feel {pace}.
        - {key} {piece} at {bpm} to the minute. Bars of {metre}. Just {instruments}.
        - A {marking} movement in {key} and {metre} time, given to {instruments}.
        - Background for a {mood} video. Keep things {pace}, stick to {key} and {metre}, and bring
          in {instruments}.
        - With {instruments} at the front, a {mood} {key} {piece} rolls along in {metre}, {pace} all
          the way.
    """),
    "test": _bullets("""
        - Here's an idea: {instruments} playing something {pace} in {key}, with {metre} bars.
        - Looking for a {pace}, {mood} {piece}. It ought to be in {key} and {metre}, on
          {instruments}.
        - Carried by {instruments}, this {mood} {piece} sits in {key} and keeps a {pace} {metre}
          time.
        - Set the metronome to {bpm} and count {metre}. We're in {key}. Parts: {instruments}.
        - {instruments} / {key} / {metre} / {bpm} BPM
        - An old-fashioned {piece} in {metre}, {pace} and {mood}, that {instruments} can play in
          {key}.
        - The opening credits call for {instruments}. Go with {key}, a {metre} signature and a
          {pace} tempo.
        - {marking}, {metre}. A study in {key} intended for {instruments}.
        - Built on {chords}, the {key} {piece} has {instruments} moving through {metre} at a {pace}
          clip.
        - Can I get {instruments} doing a {metre} {piece}? {key} if possible, and {pace}.
        - A {mood} {key} {piece} showcasing {instruments}. Its {metre} measures pass at {bpm} beats
          each minute.
        - For my game's village level I'd like {pace} music in {key}, {metre} time, using
          {instruments}.
        - Despite a few borrowed chords ({chords}), it stays in {key}. Expect {instruments},
          {metre}, and a {pace} feel.
        - Imagine {instruments} in a {mood} room, running through a {pace} {metre} {piece} in the
          {key} scale.
        - Recorded with {instruments} at {bpm} bpm, the {piece} is a {mood} one in {key} with a
          meter of {metre}.
        - Nothing fancy, just {instruments}. Tempo {pace}, time signature {metre}, key {key}.
    """),
}
