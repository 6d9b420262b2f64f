"""The rows that a model trains on, drawn afresh each time that an utterance is seen.

A model that is merely shown lists ignores them: it is easier to learn the training words by heart.
Two things make it read. Listed words are respelled at random, in list and transcript alike, so that
only the list can tell their spelling. And a drill, rows without audio whose transcript is words of
the list, rewards copying at nearly every token, until the induction heads that do it have formed
(Olsson et al. 2022).
"""

import difflib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, TypeVar

import numpy as np
from numpy.random import Generator

from config import check_flags, flag, flag_values
from data import Example
from errors import UserError
from recipes.speech.audio import Codebook
from recipes.speech.corpus import Prepared
from recipes.speech.manifests import Utterance
from recipes.speech.tasks import Prompter, mark, unmark

# What a run that has not stored these flags was trained with.
OFF: dict[str, Any] = dict(span=0, drill=0.0, respell=0.0, vary_lists=False)
VOWELS = "aeiouy"
T = TypeVar("T")


@dataclass(frozen=True)
class Tasks:
    task_weights: tuple[float, ...] = flag(
        (1.0, 3.0, 1.0), "the shares of plain, biased and entities", group="speech"
    )
    list_size: int = flag(25, "the most words in a biasing list", least=1)
    without_true_words: float = flag(0.1, "the share of lists that hold only distractors", most=1)
    rare_words: str = flag(
        "", "a file of rare words (default: the b_words, or all but the 5,000 commonest)"
    )
    loss_on: str = flag("transcript", "all also predicts the audio", choices=["transcript", "all"])
    blur: float = flag(0.3, "the share of audio tokens swapped for one that sounds alike", most=1)
    span: int = flag(48, "with a CTC head: the most audio tokens in a row (0: whole utterances)")
    drill: float = flag(0.15, "the share of rows that only copy words from a list", most=1)
    respell: float = flag(0.5, "the share of listed words that are respelled", most=1)
    vary_lists: bool = flag(True, "draw each list's size, and give lists to rows with entities too")

    def __post_init__(self) -> None:
        check_flags(self)
        if len(self.task_weights) != 3 or not sum(self.task_weights):
            raise UserError(
                "--task-weights needs three numbers, not all 0: plain, biased, entities"
            )

    def key(self) -> dict[str, Any]:
        """For a run's fingerprint, which a flag must not change while it is off."""
        values = flag_values(replace(self, rare_words=""))
        return {name: value for name, value in values.items() if value != OFF.get(name)}


class Rows:
    """One split of a prepared folder, as a dataset."""

    def __init__(
        self, folder: Prepared, split: str, prompter: Prompter, tasks: Tasks, context: int
    ) -> None:
        self.folder, self.prompter, self.tasks, self.context = folder, prompter, tasks, context
        described = folder.notes["codebook"]
        self.codebook = Codebook.from_json(described) if described else None
        self.span = tasks.span if self.codebook and self.codebook.features.ctc else 0
        self.numbers, self.too_long, self.longest = [], [], 0
        for number in folder.numbers(split):
            parts = self._spans(folder[number])
            if all(map(self._fits, parts)):
                self.numbers.append(number)
                self.longest = max(self.longest, *(len(part.audio) for part in parts))
            else:
                self.too_long.append(folder[number].name)
        if not self.numbers:
            raise UserError(f"no utterance of the {split} split fits in --context {context}")
        self.longest = min(self.longest, self.span or self.longest)

    def __len__(self) -> int:
        return len(self.numbers)

    def examples(self, indices: np.ndarray, seeds: np.ndarray | None = None) -> list[Example]:
        utterances = [self.folder[self.numbers[index]] for index in indices]
        if seeds is None:  # validation, which is always of the plain task
            return [self._example(self._spans(u)[0]) for u in utterances]
        return list(map(self._draw, utterances, map(np.random.default_rng, seeds)))

    def drill(self, random: Generator) -> Example:
        silent = Utterance("", "", rare=[])
        words = self.prompter.draw_list(silent, 1 + self._size(random), False, random)
        words = [self._respelled(word, random, 1.0) for word in words[: self.tasks.list_size]]
        words = words[: np.searchsorted(np.cumsum([len(w) + 1 for w in words]), self.context / 2)]
        return self._example(replace(silent, text=" ".join(random.permutation(words)[:10])), words)

    def _draw(self, utterance: Utterance, random: Generator) -> Example:
        tasks, words, has_lists = self.tasks, list[str](), len(self.prompter.distractors) > 0
        if tasks.drill and tasks.task_weights[1] and has_lists and random.random() < tasks.drill:
            return self.drill(random)
        if self.span:
            utterance = _any(self._spans(utterance, random), random)
        weights = np.array([1, has_lists, utterance.entities is not None]) * tasks.task_weights
        if not weights.any():
            weights = np.array([1.0, 0, 0])
        task = random.choice(["plain", "biased", "entities"], p=weights / weights.sum())
        listed = task == "biased"
        if task == "entities" and tasks.vary_lists:
            listed = random.random() * weights[:2].sum() < weights[1]
        if listed:
            utterance, words = self._with_list(utterance, random)
        if self.codebook:
            audio, neighbours = utterance.audio, self.codebook.neighbours
            alike = neighbours[audio, random.integers(1, neighbours.shape[1], len(audio))]
            blurred = np.where(random.random(len(audio)) < tasks.blur, alike, audio)
            utterance = replace(utterance, audio=blurred)
        example = self._example(utterance, words, task == "entities")
        example.is_target[1 : 1 + len(utterance.audio)] = tasks.loss_on == "all"
        return example

    def _with_list(self, said: Utterance, random: Generator) -> tuple[Utterance, list[str]]:
        """A list, and the utterance as it is spelled there."""
        tasks, truthful = self.tasks, random.random() >= self.tasks.without_true_words
        if tasks.respell and truthful and said.rare is None:
            said = self._with_more_rare_words(said, random)
        words = self.prompter.draw_list(said, self._size(random), truthful, random)
        if not tasks.respell:
            return said, words
        new = {word: self._respelled(word, random, tasks.respell) for word in words}
        if tasks.vary_lists and random.random() < 0.05:  # reach every position of the context
            others = [word for word in words if word not in said.text.split()]
            for _ in range(random.integers(self.context // 8) if others else 0):
                new[_any(others, random)] += _any(self.prompter.distractors, random)
        marked = said.entities is not None
        room = self.context + 1 - len(self.prompter.transcript(said, marked))
        room -= sum(max(0, len(new.get(word, "")) - len(word)) for word in said.text.split())
        kept = self.prompter.fitting(said.audio, list(new.values()), marked, room)
        new = dict(zip(words, kept, strict=False))  # a word that is left out keeps its spelling

        def spell(text: str) -> str:
            return " ".join(new.get(word, word) for word in text.split())

        entities = said.entities and [(spell(name), kind) for name, kind in said.entities]
        respelled = replace(said, text=spell(said.text), entities=entities)
        return (respelled, kept) if self._fits(respelled) else (said, [])

    def _with_more_rare_words(self, said: Utterance, random: Generator) -> Utterance:
        """Truly rare words are too few to learn from. So longer words often count as rare, and now
        and then two words as one, since an unknown word is often heard as two known ones."""
        words = said.text.split()
        rare = [word for word in words if random.random() < (len(word) - 3) / 5]
        if len(words) > 1 and not said.entities and random.random() < 0.1:
            at = _any(range(len(words) - 1), random)
            words[at : at + 2] = [words[at] + words[at + 1]]
        rare = [word for word in words if word in rare or word not in self.prompter.common]
        return replace(said, text=" ".join(words), rare=rare)

    def _size(self, random: Generator) -> int:
        """Mostly short lists, which are cheap and easier to begin with, and a fifth full ones."""
        most = self.tasks.list_size
        return min(most, int((2 * most) ** random.random())) if self.tasks.vary_lists else most

    def _respelled(self, word: str, random: Generator, share: float) -> str:
        """With up to three letters changed, added, doubled or dropped, as in a name misheard."""
        changes = _any(range(1, 2 + min(2, len(word) // 4)), random)
        for _ in range(changes if random.random() < share else 0):
            at = _any(range(len(word)), random)
            old, other = word[at], _any(_any(self.prompter.distractors, random), random)
            alike = _any(VOWELS, random) if old in VOWELS else other
            new = _any([alike, alike, old + other, old + old, ""], random)
            word = word[:at] + new + word[at + 1 :] or word
        return word

    def _spans(self, utterance: Utterance, random: Generator | None = None) -> list[Utterance]:
        """The utterance cut between words, into spans as long as --span allows, or at random."""
        if not self.span:
            return [utterance]
        words = mark(utterance.text, utterance.entities or []).split()
        places, spans, start = word_starts(utterance, words), [], 0
        while start < len(places) - 1:
            (first_token, first_word), stop = places[start], start + 1
            most = random.integers(self.span // 4, self.span + 1) if random else self.span
            while stop + 1 < len(places) and places[stop + 1][0] - first_token <= most:
                stop += 1
            text, entities = unmark(" ".join(words[first_word : places[stop][1]]))
            rare = utterance.rare and [word for word in utterance.rare if word in text.split()]
            audio = utterance.audio[first_token : places[stop][0]]
            labels = None if utterance.entities is None else entities
            spans.append(Utterance(utterance.name, text, rare, labels, audio=audio))
            start = stop
        return spans

    def _fits(self, utterance: Utterance) -> bool:
        marked = utterance.entities is not None
        prompt = self.prompter.prompt(utterance.audio, (), marked)
        return len(prompt + self.prompter.transcript(utterance, marked)) <= self.context + 1

    def _example(
        self, utterance: Utterance, words: Sequence[str] = (), entities: bool = False
    ) -> Example:
        transcript = self.prompter.transcript(utterance, entities)
        room = self.context + 1 - len(transcript)
        words = self.prompter.fitting(utterance.audio, words, entities, room)
        prompt = self.prompter.prompt(utterance.audio, words, entities)
        return Example.of(prompt + transcript, first_target=len(prompt))


def _any(items: Sequence[T], random: Generator) -> T:
    return items[int(random.random() * len(items))]  # ten times as fast as `random.choice`


def word_starts(utterance: Utterance, marked: Sequence[str]) -> list[tuple[int, int]]:
    """Places to cut, as (audio token, word), with both ends: before each word that the CTC head
    heard rightly, and not inside an entity."""
    heard, words = utterance.letters.split(" "), utterance.text.split()
    tokens = [0, *accumulate(len(word) + 1 for word in heard)]
    marks = [0, *accumulate(word.count("<|entity") for word in marked)]
    matches = difflib.SequenceMatcher(None, heard, words, autojunk=False).get_matching_blocks()
    pairs = [(i + k, j + k) for i, j, size in matches for k in range(size)]
    inner = [(tokens[i], j) for i, j in pairs if i and j and marks[j] % 2 == 0]
    return [(0, 0), *inner, (len(utterance.audio), len(words))]
