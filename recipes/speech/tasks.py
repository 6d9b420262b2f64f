"""Tasks for one model, told apart by the tokens around the audio, and the words for their lists.

plain     audio <|startoftranscript|> text <|endoftranscript|>
biased    <|startofprompt|> word <|sepofprompt|> word <|endofprompt|>, then as plain
entities  perhaps a list, audio, <|detectentities|>, and text like <|entity:PER|>ada<|entity|>

With --no-list-first, the list follows the audio, and the task of entities has none.
"""

import os
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import accumulate
from pathlib import Path

import numpy as np
from numpy.random import Generator, default_rng

from data import Example
from ingest import textfiles
from recipes.speech.corpus import SpeechNotes
from recipes.speech.manifests import Utterance
from recipes.speech.tokens import (
    DETECT,
    END,
    END_LIST,
    MARKS,
    SEPARATOR,
    START,
    START_LIST,
    TOKENS,
    audio_names,
    ids_by_name,
)
from recipes.speech.wer import normalise
from tokenizer import Tokenizer

_FILE_NAME = re.compile(r"\.(txt|csv|tsv)$", re.IGNORECASE)


class Prompter:
    """Spells the tasks in one tokenizer's ids."""

    def __init__(
        self, tokenizer: Tokenizer, notes: SpeechNotes, distractors: Sequence[str] = ()
    ) -> None:
        audio = audio_names(notes["audio_tokens"])
        control = {tokenizer.decode([id]) for id in tokenizer.control}
        self.tokenizer = tokenizer.with_tokens(n for n in audio + TOKENS if n not in control)
        self.ids = ids_by_name(self.tokenizer)
        self.audio_ids = np.array([self.ids[name] for name in audio])
        self.common = set(notes["common_words"])
        self.list_first = notes["list_first"]
        self.notes = notes
        self.opening = [tokenizer.start] * notes.get("start_token", True)
        self.distractors = distractors

    def rare_words(self, said: Utterance) -> list[str]:
        if said.rare is not None:
            return said.rare
        return [word for word in said.text.split() if word not in self.common]

    def draw_list(self, size: int, random: Generator, said: Utterance) -> list[str]:
        """Distinct words in a random order: the utterance's rare ones, and some that it lacks."""
        spoken = set(said.text.split())
        n = len(self.distractors)
        drawn = (self.distractors[i] for i in random.choice(n, min(n, size + len(spoken)), False))
        words = self.rare_words(said) + [word for word in drawn if word not in spoken]
        return random.permutation(list(dict.fromkeys(words))[:size]).tolist()

    def with_lists(self, utterances: Sequence[Utterance], size: int) -> list[Utterance]:
        """Each with a list to be scored on, which is the same at every call."""
        random = default_rng(0)
        return [u._replace(listed=self.draw_list(size, random, u)) for u in utterances]

    def listed(self, words: Sequence[str]) -> list[int]:
        ids = [id for word in words for id in (self.ids[SEPARATOR], *self.tokenizer.encode(word))]
        return [self.ids[START_LIST], *ids[1:], self.ids[END_LIST]] if words else []

    def fitting(self, words: Sequence[str], room: int) -> list[str]:
        """The first words, as many as make a list of at most `room` tokens."""
        ends = accumulate(1 + len(self.tokenizer.encode(word)) for word in words)
        return [word for word, end in zip(words, ends, strict=True) if end < room]

    def prompt(self, said: Utterance, marked: bool) -> list[int]:
        heard = self.audio_ids[said.audio].tolist()
        listed = self.listed(said.listed)
        both = listed + heard if self.list_first else heard + listed
        task = [self.ids[DETECT]] if marked else []
        return self.opening + both + task + [self.ids[START]]

    def example(self, prompt: list[int], text: str) -> Example:
        return Example.of([*prompt, *self.tokenizer.encode(text), self.ids[END]], len(prompt))

    def turn(self, said: Utterance, marked: bool = False) -> Example:
        """The prompt and the transcript; with entities if that is asked for, and they are known."""
        labelled = said.labelled if marked else None
        return self.example(self.prompt(said, labelled is not None), labelled or said.text)

    def writable(self, marked: bool) -> np.ndarray:
        """Only text can be written, and the marks of entities if they were asked for."""
        allowed = self.tokenizer.byte_lengths > 0  # which a control token has not
        allowed[self.audio_ids] = False
        for name in TOKENS:
            allowed[self.ids[name]] = name == END or (marked and name in MARKS)
        return allowed


def rare_and_common(
    said: Sequence[Utterance], file: str | Path | None, known: Iterable[str] = ()
) -> tuple[list[str], list[str]]:
    """The rare words are those of a file; else the b_words; else all but the 5,000 commonest, as in
    the benchmark. The other words that are spoken, or `known` from earlier training, are common."""
    counts = Counter(word for u in said for word in u.text.split())
    rare = {word for word, _ in counts.most_common()[5000:]}
    if file:
        rare = set(read_words(Path(file)))
    elif labelled := [u.rare for u in said if u.rare is not None]:
        rare = set().union(*labelled)
    return sorted(rare), sorted({*counts, *known} - rare)


def read_words(*given: str | Path) -> list[str]:
    """Distinct words from words and files of them. What looks like a file's name must be one."""
    texts = []
    for item in given:
        is_file = os.path.isfile(item) or isinstance(item, Path) or _FILE_NAME.search(item)
        texts.append("".join(textfiles.blocks(Path(item), "utf-8")) if is_file else str(item))
    return list(dict.fromkeys(normalise(re.sub("[,;]", " ", " ".join(texts))).split()))
