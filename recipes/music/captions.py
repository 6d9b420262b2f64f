"""Captions: written from a piece's facts, thinned out for training, and turned into conditions."""

import re
from bisect import bisect_right
from collections.abc import Sequence

import numpy as np
import torch

from errors import need
from recipes.encoders import FrozenEncoder
from recipes.music.midi import DRUMS, Facts

TEMPO_EDGES = [40, 60, 70, 90, 110, 140, 160, 210]
TEMPO_WORDS = [
    "Grave", "Largo", "Adagio", "Andante", "Moderato", "Allegro", "Vivace", "Presto", "Prestissimo",
]  # fmt: skip
NOTES = ["C", "C#", "D", "Eb", "E", "F", "F#", "G", "Ab", "A", "Bb", "B"]
_TEMPLATES = [
    [
        "A piece for {instruments}.",
        "It is played on {instruments}.",
        "The music features {instruments}.",
    ],
    ["It is in {key}.", "The key is {key}.", "A tune in the key of {key}."],
    ["It is in {metre} time.", "The time signature is {metre}.", "The metre is {metre}."],
    [
        "The tempo is {word}.",
        "It is played {word}, at {tempo} beats per minute.",
        "It moves at {tempo} BPM.",
    ],
]


def tempo_bin(tempo: float) -> int:
    return bisect_right(TEMPO_EDGES, tempo)


def parse_key(text: str) -> tuple[int, bool] | None:
    if not (match := re.fullmatch(r"([A-G])([#b-]?) (major|minor)", text.strip())):
        return None
    return (NOTES.index(match[1]) + {"#": 1, "": 0}.get(match[2], -1)) % 12, match[3] == "minor"


def write_caption(facts: Facts, random: np.random.Generator) -> str:
    """A sentence for each fact, in a random wording and order."""
    general_midi = need("miditok.constants", "music").MIDI_INSTRUMENTS
    names = ["drums" if p == DRUMS else general_midi[p]["name"].lower() for p in facts.programs]
    words = {
        "instruments": " and ".join(names[:4]),
        "key": f"{NOTES[facts.tonic]} {'minor' if facts.minor else 'major'}",
        "metre": facts.metre,
        "tempo": facts.tempo,
        "word": TEMPO_WORDS[tempo_bin(facts.tempo)],
    }
    has_key = list(facts.programs) != [DRUMS]
    chosen = [
        random.choice(wordings) for wordings in _TEMPLATES if has_key or "{key}" not in wordings[0]
    ]
    return " ".join(random.permutation(chosen)).format(**words)


def sentences(caption: str) -> list[str]:
    return re.split(r"(?<=[.!?])\s+", caption.strip())


def drop_sentences(caption: str, random: np.random.Generator) -> str:
    """Half the time, lose 20 to 50% of the sentences, so that a short caption is no surprise."""
    parts = sentences(caption)
    if len(parts) < 2 or random.random() < 0.5:
        return caption
    lost = random.integers(-(-len(parts) // 5), len(parts) // 2, endpoint=True)
    return " ".join(parts[i] for i in np.sort(random.permutation(len(parts))[lost:]))


class CaptionEncoder:
    """A caption's condition is its sentences' vectors, one sentence after another.

    Text2midi encodes a caption whole. Encoded apart, a sentence has the same vectors in every
    caption, so a bounded memory serves template captions entirely, and nothing needs storing.
    """

    MEMORY = 4096  # sentences

    def __init__(self, name: str, device: torch.device) -> None:
        self.encoder = FrozenEncoder(name, device, "music")
        self.width = self.encoder.width
        self._known: dict[str, np.ndarray] = {}

    def __call__(self, captions: Sequence[str]) -> list[np.ndarray]:
        wanted = dict.fromkeys(part for caption in captions for part in sentences(caption))
        if len(self._known) > self.MEMORY:
            self._known.clear()
        new = [sentence for sentence in wanted if sentence not in self._known]
        # Batching changes the rounding, and a CPU run should resume bit for bit.
        for batch in [[s] for s in new] if self.encoder.device.type == "cpu" else [new]:
            self._known.update(zip(batch, self.encoder.vectors(batch), strict=True))
        return [
            np.concatenate([self._known[s] for s in sentences(caption)]) for caption in captions
        ]
