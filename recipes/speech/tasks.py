"""Tasks for one model, told apart by the tokens around the audio.

plain     audio <|startoftranscript|> text <|endoftranscript|>
biased    <|startofprompt|> word <|sepofprompt|> word <|endofprompt|>, then as plain
entities  perhaps a list, audio, <|detectentities|>, and text like <|entity:PER|>ada<|entity|>
"""

import re
from collections.abc import Collection, Sequence

import numpy as np

from recipes.speech.corpus import audio_names
from recipes.speech.manifests import ENTITY_TYPES, Utterance
from recipes.speech.wer import Entity, normalise
from tokenizer import Tokenizer

START, END = "<|startoftranscript|>", "<|endoftranscript|>"
START_LIST, SEPARATOR, END_LIST = "<|startofprompt|>", "<|sepofprompt|>", "<|endofprompt|>"
DETECT, CLOSE = "<|detectentities|>", "<|entity|>"
MARKS = [*(f"<|entity:{kind}|>" for kind in ENTITY_TYPES), CLOSE]
TOKENS = [START, END, START_LIST, SEPARATOR, END_LIST, DETECT, *MARKS]
_SPAN = re.compile(r"<\|entity:(\w+)\|>([^<]*)<\|entity\|>")


class Prompter:
    """Spells the tasks in one tokenizer's ids."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        audio_tokens: int,
        common: Collection[str],
        distractors: Sequence[str],
        list_first: bool = True,  # some stored models read it after the audio
    ) -> None:
        self.tokenizer = tokenizer.with_tokens([*audio_names(audio_tokens), *TOKENS])
        self.ids = self.tokenizer.added_ids
        self.audio_ids = np.array([self.ids[name] for name in audio_names(audio_tokens)])
        self.common, self.distractors, self.list_first = set(common), distractors, list_first

    def rare_words(self, utterance: Utterance) -> list[str]:
        if utterance.rare is not None:
            return utterance.rare
        return [word for word in utterance.text.split() if word not in self.common]

    def draw_list(
        self, utterance: Utterance, size: int, truthful: bool, random: np.random.Generator
    ) -> list[str]:
        """Distinct words in a random order: the utterance's rare ones if `truthful`, and others."""
        spoken = set(utterance.text.split())
        drawn = random.choice(
            len(self.distractors), min(len(self.distractors), size + len(spoken)), replace=False
        )
        distractors = [
            self.distractors[index] for index in drawn if self.distractors[index] not in spoken
        ]
        true_words = self.rare_words(utterance) if truthful else []
        words = list(dict.fromkeys(true_words + distractors))[:size]
        return [words[index] for index in random.permutation(len(words))]

    def listed(self, words: Sequence[str]) -> list[int]:
        ids = [id for word in words for id in (self.ids[SEPARATOR], *self.tokenizer.encode(word))]
        return [self.ids[START_LIST], *ids[1:], self.ids[END_LIST]] if words else []

    def prompt(
        self, audio: np.ndarray, words: Sequence[str] = (), entities: bool = False
    ) -> list[int]:
        heard, listed = self.audio_ids[audio].tolist(), self.listed(words)
        both = listed + heard if self.list_first else heard + listed
        return [self.tokenizer.start, *both, *[self.ids[DETECT]] * entities, self.ids[START]]

    def fitting(
        self, audio: np.ndarray, words: Sequence[str], entities: bool, room: int
    ) -> list[str]:
        """The first words, as many as leave the prompt within `room`. A transcript is never cut."""
        kept = list(words[: max(room, 0) // 2])  # a word and its separator are at least two tokens
        excess = len(self.prompt(audio, kept, entities)) - room
        while excess > 0 and kept:
            excess -= 1 + len(self.tokenizer.encode(kept.pop()))
        return kept

    def transcript(self, utterance: Utterance, entities: bool = False) -> list[int]:
        text = mark(utterance.text, utterance.entities or []) if entities else utterance.text
        return [*self.tokenizer.encode(text), self.ids[END]]


def mark(text: str, entities: Sequence[Entity]) -> str:
    """The transcript with each entity's first free occurrence wrapped in its tokens."""
    words, taken = text.split(), set[int]()
    marked = list(words)
    for name, kind in sorted(entities, key=lambda entity: -len(entity[0])):
        parts = name.split()
        for start in range(len(words)):
            span = range(start, start + len(parts))
            if words[start : span.stop] == parts and taken.isdisjoint(span):
                taken.update(span)
                marked[start] = f"<|entity:{kind}|>{marked[start]}"
                marked[span[-1]] += CLOSE
                break
    return " ".join(marked)


def unmark(text: str) -> tuple[str, list[Entity]]:
    plain = normalise(re.sub(r"<\|[^|]*\|>", " ", text))
    return plain, [(normalise(words), kind) for kind, words in _SPAN.findall(text)]
