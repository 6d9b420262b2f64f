"""The rows that a model trains on, drawn afresh each time that an utterance is seen.

A model that is merely shown lists ignores them: it is easier to learn the training words by heart.
So listed words are respelled (spelling.py). And a run opens with a drill, which rewards copying at
nearly every token, until the induction heads that do it have formed (Olsson et al. 2022).

A list is long and settles only a word or two, so one list serves a whole row of utterances:

    list, audio, transcript, audio, transcript ...

A user's longer list pushes the transcript further along, and such rows train every position.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.random import Generator

from config import BY_OUTCOME, IN_A_BRANCH, Flags, flag
from core.files import absolute
from data import Example
from errors import UserError
from recipes.speech.audio import Codebook
from recipes.speech.corpus import Prepared
from recipes.speech.cutting import spans
from recipes.speech.manifests import Utterance
from recipes.speech.spelling import Speller, any_of
from recipes.speech.tasks import Prompter

SILENCE = Utterance("", "", rare=[])


@dataclass(frozen=True)
class Tasks(Flags):
    task_weights: tuple[float, ...] = flag(
        (1.0, 3.0, 1.0), "shares of plain, biased and entities", group="speech", free=IN_A_BRANCH
    )
    list_size: int = flag(25, "the most words in a biasing list", least=1, free=IN_A_BRANCH)
    without_true_words: float = flag(
        0.1, "the share of lists that hold only distractors", most=1, free=IN_A_BRANCH
    )
    rare_words: str = flag(
        "",
        "a file of rare words (default: the b_words, or all but the 5,000 commonest)",
        free=BY_OUTCOME,
    )
    loss_on: str = flag(
        "transcript", "all also predicts the audio", choices=["transcript", "all"], free=IN_A_BRANCH
    )
    blur: float = flag(
        0.1, "the share of audio tokens swapped for one that sounds alike", most=1, free=IN_A_BRANCH
    )
    span: int = flag(
        24, "with a CTC head: the most audio tokens in a span (0: no spans)", free=IN_A_BRANCH
    )
    drill: int = flag(
        3200, "rows that open the run and only copy a list (at most a tenth)", free=IN_A_BRANCH
    )
    respell: float = flag(0.5, "the share of listed words respelled", most=1, free=IN_A_BRANCH)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.rare_words:  # so that the run finds it again from any folder
            object.__setattr__(self, "rare_words", absolute(self.rare_words))
        if len(self.task_weights) != 3 or not sum(self.task_weights):
            raise UserError(
                "--task-weights needs three numbers, not all 0: plain, biased, entities"
            )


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
            parts = spans(folder[number], self.span)
            if all(self._length(part, True) <= context + 1 for part in parts):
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
        seeds = indices if seeds is None else seeds
        return list(map(self._draw, utterances, map(np.random.default_rng, seeds)))

    def drill(self, random: Generator) -> Example:
        """No audio: a short list, and as the transcript its words in another order."""
        words = self._distractors(any_of(range(2, 9), random), Speller(self.prompter, 1.0, random))
        words = self.prompter.fitting(SILENCE.audio, words, False, self.context // 2)
        return self._example([replace(SILENCE, text=" ".join(random.permutation(words)))], words)

    def _draw(self, utterance: Utterance, random: Generator) -> Example:
        tasks, has_lists = self.tasks, len(self.prompter.distractors) > 0
        weights = np.array([1, has_lists, utterance.entities is not None]) * tasks.task_weights
        if not weights.any():
            weights = np.array([1.0, 0, 0])
        task = random.choice(["plain", "biased", "entities"], p=weights / weights.sum())
        listed, marked = task == "biased", task == "entities"
        if marked:  # it gets a list as often as the other rows do
            listed = random.random() * weights[:2].sum() < weights[1]
        truthful = listed and random.random() >= tasks.without_true_words
        size = self._size(random) if listed else 0
        said, words = self._packed(utterance, size, truthful, marked, random)
        if not said:  # not even one fits beside the list, which is then shortened
            said = [next(self._spoken(utterance, random))]
            words = self.prompter.draw_list(said[0], size, truthful, random) if size else []
        example = self._example([self._blurred(u, random) for u in said], words, marked)
        example.is_target[np.isin(example.ids, self.prompter.audio_ids)] = tasks.loss_on == "all"
        return example

    def _packed(
        self, first: Utterance, size: int, truthful: bool, marked: bool, random: Generator
    ) -> tuple[list[Utterance], list[str]]:
        """As many utterances as fit, and their list: their rare words, filled up to `size`."""
        speller = Speller(self.prompter, self.tasks.respell, random)
        others = self._distractors(size, speller)
        said, words, room = [], list[str](), self.context + 1
        for u in self._spoken(first, random):
            u = speller.respell(u) if truthful else u
            own = list(speller.spellings.values())
            listed = list(dict.fromkeys(own + others))[: max(size, len(own))]
            room -= self._length(u, marked)
            if room < len(self.prompter.listed(listed)) or len(listed) > self.tasks.list_size:
                break
            said.append(u)
            words = listed
        return said, random.permutation(words).tolist()

    def _spoken(self, utterance: Utterance, random: Generator) -> Iterator[Utterance]:
        """This utterance's spans in a random order, and then those of others, without end."""
        while True:
            parts = spans(utterance, self.span, random)
            yield from (parts[n] for n in (random.permutation(len(parts)) if self.span else [0]))
            utterance = self.folder[any_of(self.numbers, random)]

    def _distractors(self, size: int, speller: Speller) -> list[str]:
        words = self.prompter.draw_list(SILENCE, size, False, speller.random)
        return list(map(speller.changed, words))

    def _blurred(self, said: Utterance, random: Generator) -> Utterance:
        if not self.codebook:
            return said
        audio, neighbours = said.audio, self.codebook.neighbours
        alike = neighbours[audio, random.integers(1, neighbours.shape[1], len(audio))]
        blurred = np.where(random.random(len(audio)) < self.tasks.blur, alike, audio)
        return replace(said, audio=blurred)

    def _size(self, random: Generator) -> int:
        """Log-uniform, since short lists are easier to learn from. The top third are full."""
        most = self.tasks.list_size
        return min(most, int((5 * most) ** random.random()))

    def _turn(
        self, said: Utterance, words: Sequence[str], marked: bool
    ) -> tuple[list[int], list[int]]:
        """One utterance's prompt and transcript."""
        marked &= said.entities is not None
        transcript = self.prompter.transcript(said, marked)
        room = self.context + 1 - len(transcript)
        kept = words and self.prompter.fitting(said.audio, words, marked, room)
        return self.prompter.prompt(said.audio, kept, marked), transcript

    def _length(self, said: Utterance, marked: bool) -> int:
        return sum(map(len, self._turn(said, (), marked)))

    def _example(
        self, said: Sequence[Utterance], words: Sequence[str] = (), marked: bool = False
    ) -> Example:
        """The list stands once, in the first utterance's prompt."""
        ids, is_target = [], []
        for number, u in enumerate(said):
            prompt, transcript = self._turn(u, () if number else words, marked)
            ids += prompt + transcript
            is_target += [False] * len(prompt) + [True] * len(transcript)
        return Example(np.array(ids), np.array(is_target))
