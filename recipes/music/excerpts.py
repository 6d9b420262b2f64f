"""What the model trains on: a few bars of a piece, varied, with a caption that fits them.

    condition   A slow tune in E minor and 3/4, for violin and cello.
    tokens      start | E G B  violin cello | Bar 3/4 Tempo_65 ... Bar 3/4 ...

The header between the start and the first bar is the key's chord and the instruments. A key shows
in the notes only faintly and late. In the header it is one token, so the model soon learns to read
it from the caption, and can look it up for every note.

An excerpt closes with what follows it in its piece: the next `Bar`, or the end token. Without that
`Bar`, only the end would ever follow a bar late in the context, and pieces would stop there.
"""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.random import Generator, default_rng

from data import Example
from errors import UserError
from recipes.common import Prepared, pick
from recipes.encoders import FrozenEncoder
from recipes.music.captions import (
    HELD_OUT,
    TEMPO_EDGES,
    TOPICS,
    drop_sentences,
    fill,
    terms,
    write_caption,
)
from recipes.music.corpus import PIECES
from recipes.music.midi import FASTEST, SLOWEST, Facts, codec_of

HIGH = [0, 6, 19, 21, 24, 40, 41, 46, 48, 52, 56, 65, 68, 71, 73]  # programs that may take a part
LOW = [0, 19, 24, 32, 42, 48, 57, 60, 70]
MINORS = [[4, 9], [4, 9, 11]]  # the notes of a major scale that harmonic and natural minor lower
TEMPO_BINS = list(pairwise([SLOWEST, *TEMPO_EDGES, FASTEST]))


class Captioned(NamedTuple):
    ids: np.ndarray
    caption: str
    facts: Facts


class Excerpts(Prepared):
    """One split of a prepared folder, as runs of whole bars with their captions."""

    def __init__(self, folder: str, split: str, context: int, encoder: FrozenEncoder) -> None:
        super().__init__(folder, "music", PIECES)
        self.split = split
        self.encoder = encoder
        self.codec = codec_of(self.notes)
        self.ends = self.notes.get("ends")  # runs on a folder without it keep their examples
        self.pieces = self.numbers(split)
        self.spans: Any = [span for number in self.pieces for span in self._cut(number, context)]
        if split == "train":  # an epoch takes an excerpt up to four times, if its kind is rare
            facts = (Facts(*self.lines[number]["facts"]) for number, *_ in self.spans)
            kinds = [(f.minor, f.metre, len(f.programs) > 1) for f in facts]
            counts = Counter(kinds)
            rarity = max(counts.values()) / np.array([counts[kind] for kind in kinds])
            self.spans = np.repeat(self.spans, np.sqrt(rarity).round().clip(1, 4).astype(int), 0)

    def __len__(self) -> int:
        return len(self.spans)

    def examples(self, indices: np.ndarray, seeds: np.ndarray | None = None) -> list[Example]:
        pairs = zip(indices, indices if seeds is None else seeds, strict=True)
        drawn = [self.draw(index, default_rng(seed), seeds is not None) for index, seed in pairs]
        conditions = self.encoder.vectors([item.caption for item in drawn])  # and never stored
        return [Example.of(item.ids, 1, c) for item, c in zip(drawn, conditions, strict=True)]

    def draw(self, index: int, random: Generator, sparse: bool = False) -> Captioned:
        """An excerpt as the model reads it. A `sparse` caption may leave facts out."""
        codec = self.codec
        number, start, stop = self.spans[index]
        whole, caption, facts = self._piece(number)
        ids = codec.excerpt(whole, start, stop)
        is_last = stop == len(whole)
        if not caption:  # someone's own words could not follow a variation
            facts = codec.heard_in(ids, facts)
            if not (is_last and self.ends):  # a final cadence is in the piece's own key
                facts = codec.in_its_own_key(ids, facts)
            topics = [topic for topic in TOPICS if not sparse or random.random() < 0.8]
            # Minor keys are rare in most collections, and any major tune can be played in one.
            may_darken = self.split == "train" and "key" in topics and not facts.minor
            if may_darken and random.random() < 0.25:
                ids = codec.flatten(ids, facts.tonic, pick(MINORS, random))
                facts = facts._replace(minor=True)
            ids, facts = self.vary(ids, facts, topics, random)
            caption = write_caption(facts, topics, random)
        elif sparse:
            caption = drop_sentences(caption, random)
        ids = np.array([codec.tokenizer.start, *codec.header(facts), *ids])
        if is_last:
            ids = np.append(ids, codec.end)
        elif self.ends and whole[stop] == codec.bar:
            ids = np.append(ids, codec.bar)
        return Captioned(ids, caption, facts)

    def openings(self, n: int, bars: int) -> list[Captioned]:
        """The first bars of `n` pieces, for scoring, with the end token if those are all. Pieces
        without a caption of their own get a held-out wording, and go round again in other keys."""
        random = default_rng(0)
        order = random.permutation(self.pieces)
        found = []
        for number in order[:n] if self.lines[self.pieces[0]]["caption"] else np.resize(order, n):
            whole, caption, facts = self._piece(number)
            ids = self.codec.first_bars(np.append(whole, self.codec.end), bars)
            if not caption:
                ids, facts = self.vary(ids, self.codec.heard_in(ids, facts), TOPICS, random)
                caption = fill(pick(HELD_OUT[self.split], random), facts, random)
            found.append(Captioned(ids, caption, facts))
        return found

    def known_terms(self) -> set[str]:
        """What a caption can ask for: the terms that fit any of 2,000 excerpts."""
        random = default_rng(0)
        drawn = (self.draw(index, random) for index in random.integers(len(self), size=2000))
        return {term for item in drawn for term in terms(item.facts)}

    def vary(
        self, ids: np.ndarray, facts: Facts, topics: Sequence[str], random: Generator
    ) -> tuple[np.ndarray, Facts]:
        """The same music in another key, tempo and scoring. What the caption will not state stays
        as it is, so a caption without a tempo gets a usual one."""
        semitones = int(random.integers(-5, 7))
        if "key" in topics and (moved := self.codec.transpose(ids, semitones)) is not None:
            ids = moved
            facts = facts._replace(tonic=(facts.tonic + semitones) % 12)
        if "tempo" in topics:
            if facts.tempo == 120:  # which is MIDI's word for "no tempo given", so that any will do
                tempo = int(random.integers(*pick(TEMPO_BINS, random)))
            else:
                tempo = int(np.clip(facts.tempo * random.uniform(0.8, 1.25), SLOWEST, FASTEST))
            ids = self.codec.scale_tempo(ids, facts.tempo, tempo)
            facts = facts._replace(tempo=tempo)
        if "instruments" in topics and random.random() < 0.6:
            players: dict[int, int] = {}
            for pitch, program in self.codec.registers(ids):  # from the top down
                shared = players and random.random() < 0.3
                choices = [*players.values()][-1:] if shared else HIGH if pitch > 57 else LOW
                players[program] = pick(choices, random)
            ids = self.codec.rescore(ids, players)
            facts = facts._replace(programs=sorted({players.get(p, p) for p in facts.programs}))
        return ids, facts

    def _piece(self, number: int) -> Captioned:
        line = self.lines[number]
        return Captioned(self.ids(number), line["caption"], Facts(*line["facts"]))

    def _cut(self, number: int, context: int) -> Iterator[tuple[int, int, int]]:
        """As many whole bars as fit, again and again. A bar that is too long loses its end."""
        ids, _, facts = self._piece(number)
        # The start token, the header, a restated tempo and the end token come on top.
        room = context - 3 - len(self.codec.header(facts))
        if room < 8:
            raise UserError(f"--context {context} is too short for a bar of music")
        edges = [*np.flatnonzero(ids == self.codec.bar), len(ids)]
        bar = 0
        while (start := edges[bar]) < len(ids):
            bar = max(bar + 1, bisect_right(edges, start + room) - 1)
            yield number, start, min(edges[bar], start + room)
