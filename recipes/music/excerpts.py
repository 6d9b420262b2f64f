"""What the model trains on: a few bars of a piece, varied, with a caption that fits them.

    condition   A slow tune in E minor and 3/4, for violin and cello.
    tokens      start | E G B  violin cello | Bar 3/4 Tempo_65 ... Bar 3/4 ...

The header between the start and the first bar is the key's chord and the instruments. A key shows
in the notes only faintly and late. In the header it is one token, so the model soon learns to read
it from the caption, and can look it up for every note.
"""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import cycle
from pathlib import Path
from typing import cast

import numpy as np

from core.console import warn
from data import Example
from errors import UserError
from ingest import tables
from ingest.store import Corpus
from recipes.common import prepared_notes
from recipes.encoders import FrozenEncoder
from recipes.music import captions, midi, wordings
from recipes.music.captions import TEMPO_EDGES, TOPICS, pick
from recipes.music.corpus import PIECES, MusicNotes
from recipes.music.midi import Codec, Facts

Captioned = tuple[np.ndarray, str, Facts]  # tokens, their caption, and what is true of them
HIGH = [0, 6, 19, 21, 24, 40, 41, 46, 48, 52, 56, 65, 68, 71, 73]  # programs that may take a part
LOW = [0, 19, 24, 32, 42, 48, 57, 60, 70]
MINORS = [[4, 9], [4, 9, 11]]  # the notes of a major scale that harmonic and natural minor lower


class Excerpts:
    """One split of a prepared folder, as runs of whole bars with their captions."""

    def __init__(self, folder: Path, split: str, context: int, encoder: FrozenEncoder) -> None:
        self.notes, self.encoder = cast(MusicNotes, prepared_notes(folder, "music")), encoder
        self.codec: Codec = midi.open_codec(json.dumps(self.notes["remi"]))
        self.corpus, self.split = Corpus.open(folder, self.codec.tokenizer), split
        self.pieces = [row for _, row in tables.rows(folder / PIECES, "utf-8")]
        self.facts = [Facts(*piece["facts"]) for piece in self.pieces]
        self.numbers = [n for n, piece in enumerate(self.pieces) if piece["split"] == split]
        # The start token, the header, a restated tempo and the end token come on top.
        self.rooms = {n: context - 3 - len(self.codec.header(self.facts[n])) for n in self.numbers}
        if min(self.rooms.values()) < 8:
            raise UserError(f"--context {context} is too short for a bar of music")
        spans = [(n, *span) for n in self.numbers for span in self._cut(n)]
        if too_long := sum(stop - start > self.rooms[n] for n, start, stop in spans):
            warn(f"{too_long:,} bars of the {split} split are longer than the context, and are cut")
        self.spans = np.repeat(spans, self.repeats([n for n, *_ in spans]), axis=0)

    def __len__(self) -> int:
        return len(self.spans)

    def examples(self, indices: np.ndarray, seeds: np.ndarray | None = None) -> list[Example]:
        excerpts, texts = [], []
        for index, seed in zip(indices, indices if seeds is None else seeds, strict=True):
            ids, caption, _ = self.draw(index, np.random.default_rng(seed), seeds is not None)
            excerpts.append(ids)
            texts.append(caption)
        conditions = self.encoder.vectors(texts)  # only now, so that nothing is stored for them
        return [Example.of(ids, 1, c) for ids, c in zip(excerpts, conditions, strict=True)]

    def draw(self, index: int, random: np.random.Generator, sparse: bool = False) -> Captioned:
        """An excerpt as the model reads it. A `sparse` caption may leave facts out."""
        number, start, stop = self.spans[index]
        whole, tokenizer = self._ids(number), self.codec.tokenizer
        stop = min(stop, start + self.rooms[number])
        bars = self.codec.excerpt(whole, start, stop)
        ids, caption, facts = self.captioned(bars, number, random, sparse)
        ending = [tokenizer.end] if stop == len(whole) else []
        return np.array([tokenizer.start, *self.codec.header(facts), *ids, *ending]), caption, facts

    def openings(self, n: int, bars: int) -> list[Captioned]:
        """The first bars of `n` pieces, for scoring. Pieces without a caption of their own get a
        held-out wording, and go round again in other keys."""
        random, found = np.random.default_rng(0), []
        if self.pieces[self.numbers[0]]["caption"]:
            n = min(n, len(self.numbers))
        for _, number in zip(range(n), cycle(random.permutation(self.numbers))):
            ids, facts = self.codec.first_bars(self._ids(number), bars), self.facts[number]
            if not (caption := self.pieces[number]["caption"]):
                ids, facts = self.vary(ids, self.codec.heard_in(ids, facts), TOPICS, random)
                caption = captions.fill(pick(wordings.HELD_OUT[self.split], random), facts, random)
            found.append((ids, caption, facts))
        return found

    def known_terms(self) -> set[str]:
        """What a caption can ask for: the terms that fit any of 2,000 excerpts."""
        random = np.random.default_rng(0)
        drawn = (self.draw(index, random) for index in random.integers(len(self), size=2000))
        return {term for *_, facts in drawn for term in captions.terms(facts)}

    def repeats(self, numbers: Sequence[int]) -> np.ndarray:
        """How often a pass takes each excerpt: up to four times, if its kind of music is rare."""
        kinds = [(f.minor, f.metre, len(f.programs) > 1) for f in (self.facts[n] for n in numbers)]
        counts = Counter(kinds)
        rarity = max(counts.values()) / np.array([counts[kind] for kind in kinds])
        return np.sqrt(rarity).round().astype(int).clip(1, 4 if self.split == "train" else 1)

    def captioned(
        self, ids: np.ndarray, number: int, random: np.random.Generator, sparse: bool
    ) -> Captioned:
        if caption := self.pieces[number]["caption"]:  # someone's words cannot follow a variation
            caption = captions.drop_sentences(caption, random) if sparse else caption
            return ids, caption, self.facts[number]
        facts = self.codec.in_its_own_key(ids, self.codec.heard_in(ids, self.facts[number]))
        topics = [topic for topic in TOPICS if not sparse or random.random() < 0.8]
        if self.split == "train" and "key" in topics and not facts.minor and random.random() < 0.25:
            # Minor keys are rare in most collections, and any major tune can be played in one.
            ids = self.codec.flatten(ids, facts.tonic, pick(MINORS, random))
            facts = facts._replace(minor=True)
        ids, facts = self.vary(ids, facts, topics, random)
        return ids, captions.write_caption(facts, topics, random), facts

    def vary(
        self, ids: np.ndarray, facts: Facts, topics: Sequence[str], random: np.random.Generator
    ) -> tuple[np.ndarray, Facts]:
        """The same music in another key, tempo and scoring. What the caption will not state stays
        as it is, so a caption without a tempo gets a usual one."""
        semitones = int(random.integers(-5, 7))
        if "key" in topics and (moved := self.codec.transpose(ids, semitones)) is not None:
            ids, facts = moved, facts._replace(tonic=(facts.tonic + semitones) % 12)
        if "tempo" in topics:
            tempo = _another_tempo(facts.tempo, random)
            ids = self.codec.scale_tempo(ids, facts.tempo, tempo)
            facts = facts._replace(tempo=tempo)
        if "instruments" in topics and random.random() < 0.6:
            players: dict[int, int] = {}
            for program, pitch in self.codec.registers(ids).items():  # from the top down
                shared = players and random.random() < 0.3
                choices = [*players.values()][-1:] if shared else HIGH if pitch > 57 else LOW
                players[program] = pick(choices, random)
            programs = sorted({players.get(program, program) for program in facts.programs})
            ids, facts = self.codec.rescore(ids, players), facts._replace(programs=programs)
        return ids, facts

    def _ids(self, number: int) -> np.ndarray:
        return self.corpus.rows.examples(np.array([number]))[0].ids

    def _cut(self, number: int) -> Iterator[tuple[int, int]]:
        """As many whole bars as fit, again and again; always at least one."""
        ids, bar = self._ids(number), 0
        edges = np.append(np.flatnonzero(ids == self.codec.bar), len(ids))
        while bar < len(edges) - 1:
            fitting = int(np.searchsorted(edges, edges[bar] + self.rooms[number], "right")) - 1
            next_bar = max(bar + 1, fitting)
            yield edges[bar], edges[next_bar]
            bar = next_bar


def _another_tempo(tempo: int, random: np.random.Generator) -> int:
    if tempo != 120:  # which is MIDI's word for "no tempo given", so that any will do
        return int(np.clip(tempo * random.uniform(0.8, 1.25), midi.TEMPOS[0], midi.TEMPOS[-1]))
    edges = [midi.TEMPOS[0], *TEMPO_EDGES, midi.TEMPOS[-1]]
    low = random.integers(len(edges) - 1)
    return int(random.integers(edges[low], edges[low + 1]))
