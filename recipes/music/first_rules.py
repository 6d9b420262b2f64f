"""The data of a run that began under rules 1, so that it resumes as it would have gone on.

Its excerpts have no header, repeats or other instruments. Its captions have a template's sentence
for each fact, and are encoded a sentence at a time. docs/install.md says what rules are.
"""

import functools
from collections.abc import Sequence

import numpy as np
import torch

from errors import need
from recipes.encoders import FrozenEncoder
from recipes.music.captions import drop_sentences, sentences, tempo_bin
from recipes.music.excerpts import Captioned, Excerpts
from recipes.music.midi import DRUMS, NOTES, Facts
from recipes.music.wordings import MARKINGS

TEMPLATES = [
    ["A piece for {names}.", "It is played on {names}.", "The music features {names}."],
    ["It is in {key}.", "The key is {key}.", "A tune in the key of {key}."],
    ["It is in {metre} time.", "The time signature is {metre}.", "The metre is {metre}."],
    ["The tempo is {word}.", "It is played {word}, at {tempo} beats per minute.",
     "It moves at {tempo} BPM."],
]  # fmt: skip


class SentenceEncoder(FrozenEncoder):
    """Each sentence goes alone, so it has the same vectors in every caption and can be kept."""

    def __init__(self, name: str, device: torch.device) -> None:
        super().__init__(name, device, "music")
        self.encode = functools.lru_cache(4096)(lambda sentence: self._at_once([sentence])[0])

    def vectors(self, texts: Sequence[str]) -> list[np.ndarray]:
        return [np.concatenate(list(map(self.encode, sentences(text)))) for text in texts]


class FirstExcerpts(Excerpts):
    def header(self, facts: Facts) -> list[int]:
        return []

    def repeats(self, numbers: Sequence[int]) -> np.ndarray:
        return np.ones(len(numbers), int)

    def captioned(
        self, ids: np.ndarray, number: int, random: np.random.Generator, sparse: bool
    ) -> Captioned:
        caption, facts = self.pieces[number]["caption"], self.facts[number]
        if not caption:
            ids, facts = self.vary(ids, self.codec.heard_in(ids, facts), ["key", "tempo"], random)
            caption = _from_templates(facts, random)
        return ids, drop_sentences(caption, random) if sparse else caption, facts


def _from_templates(facts: Facts, random: np.random.Generator) -> str:
    general_midi = need("miditok.constants", "music").MIDI_INSTRUMENTS
    names = ["drums" if p == DRUMS else general_midi[p]["name"].lower() for p in facts.programs]
    has_key = list(facts.programs) != [DRUMS]
    chosen = [random.choice(own) for own in TEMPLATES if has_key or "{key}" not in own[0]]
    return " ".join(random.permutation(chosen)).format(
        names=" and ".join(names[:4]), metre=facts.metre, tempo=facts.tempo,
        key=f"{NOTES[facts.tonic]} {'minor' if facts.minor else 'major'}",
        word=MARKINGS[tempo_bin(facts.tempo)],
    )  # fmt: skip
