"""The rows that a model trains on, drawn afresh each time that an utterance is seen.

A model that is merely shown lists ignores them: it is easier to learn the training words by heart.
So listed words are respelled. And a run opens with a drill, which rewards copying at
nearly every token, until the induction heads that do it have formed (Olsson et al. 2022).

A list is long and settles only a word or two, so one list serves a whole row of utterances:

    list, audio, transcript, audio, transcript ...

A user's longer list pushes the transcript further along, and such rows train every position.
"""

import difflib
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.random import Generator, default_rng

from data import Example
from errors import UserError
from formats.run_files import BY_OUTCOME, IN_A_BRANCH
from recipes.common import pick
from recipes.speech.audio import Codebook
from recipes.speech.corpus import Recordings, SpeechNotes
from recipes.speech.manifests import Utterance
from recipes.speech.tasks import Prompter
from recipes.speech.wer import normalise
from support.files import absolute
from support.flags import Flags, flag, flag_values

VOWELS = "aeiouy"


@dataclass(frozen=True)
class Layout(Flags):
    """How a model's prompts are laid out. One that this recipe trained knows that itself."""

    list_first: bool | None = flag(
        None,
        "put the list before the audio; else after it, one utterance a row (default: the model's)",
        group="speech",
        free=IN_A_BRANCH,
    )
    start_token: bool | None = flag(
        None, "open a prompt with the start token (default: the model's)", free=IN_A_BRANCH
    )

    def applied_to(self, notes: Any, uses_lists: bool) -> SpeechNotes:
        notes = notes | {name: v for name, v in flag_values(self, Layout).items() if v is not None}
        if uses_lists and notes["list_first"] is None:
            raise UserError(
                "the model has tokens for a list, but does not say where the list stands; give "
                "--list-first for before the audio, or --no-list-first for after it"
            )
        return notes


@dataclass(frozen=True)
class Tasks(Layout):
    task_weights: tuple[float, ...] = flag(
        (1.0, 3.0, 1.0), "shares of plain, biased and entities", free=IN_A_BRANCH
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
        self, prompter: Prompter, tasks: Tasks, context: int, folder: Recordings, split: str
    ) -> None:
        self.prompter = prompter
        self.tasks = tasks
        self.room = context + 1  # ids in a row
        self.folder = folder
        described = folder.notes["codebook"]
        self.codebook = described and Codebook.from_json(described)
        self.span = tasks.span if described and self.codebook.features.ctc else 0
        self.numbers = []
        self.too_long = []
        lengths = []
        for number in folder.numbers(split):
            parts = spans(folder[number], self.span)
            if all(len(prompter.turn(part, marked=True).ids) <= self.room for part in parts):
                self.numbers.append(number)
                lengths += [len(part.audio) for part in parts]
            else:
                self.too_long.append(folder[number].name)
        if not self.numbers:
            raise UserError(f"no utterance of the {split} split fits in --context {context}")
        self.longest = min(max(lengths), self.span or context)  # audio in one turn

    def __len__(self) -> int:
        return len(self.numbers)

    def examples(self, indices: np.ndarray, seeds: np.ndarray | None = None) -> list[Example]:
        return list(map(self._row, indices, map(default_rng, indices if seeds is None else seeds)))

    def drill(self, random: Generator) -> Example:
        """No audio: a short list, and as the transcript its words in another order."""
        words = Speller(self.prompter, 1.0, random).distractors(pick(range(2, 9), random))
        words = self.prompter.fitting(words, (self.room - 5) // 2)
        return self.prompter.turn(Utterance(text=" ".join(random.permutation(words)), listed=words))

    def _row(self, index: int, random: Generator) -> Example:
        prompter = self.prompter
        tasks = self.tasks
        first = self.folder[self.numbers[index]]

        # The task. A row with entities gets a list as often as the other rows do.
        possible = [True, bool(prompter.distractors), first.labelled is not None]
        plain, biased, entities = np.multiply(tasks.task_weights, possible)
        marked = random.random() * (plain + biased + entities) < entities
        size = 0
        if random.random() * (plain + biased) < biased and (prompter.list_first or not marked):
            # Log-uniform, since short lists are easier to learn from. The top third are full.
            size = min(tasks.list_size, int((5 * tasks.list_size) ** random.random()))
        truthful = size > 0 and random.random() >= tasks.without_true_words

        # As many utterances as fit, and their list: their rare words, filled up to `size`.
        speller = Speller(prompter, tasks.respell, random)
        others = speller.distractors(size)
        said = []
        room = self.room
        for u in self._spoken(first, random):
            u = speller.respell(u) if truthful else u
            own = list(speller.spellings.values())
            listed = list(dict.fromkeys(own + others))[: max(size, len(own))]
            room -= len(prompter.turn(u, marked).ids)
            if room < len(prompter.listed(listed)) or len(listed) > tasks.list_size:
                break
            said.append(u)
            words = listed
            if not prompter.list_first:  # a list that follows the audio serves only that audio
                break
        if not said:  # not even one fits beside the list, which is then shortened
            said = [u := next(self._spoken(first, random))]
            words = prompter.draw_list(size, random, u if truthful else u._replace(rare=[]))
            words = prompter.fitting(words, self.room - len(prompter.turn(u, marked).ids))

        said[0] = said[0]._replace(listed=random.permutation(words).tolist())
        turns = [prompter.turn(self._blurred(u, random), marked) for u in said]
        ids = np.concatenate([turn.ids for turn in turns])
        is_target = np.concatenate([turn.is_target for turn in turns])
        if tasks.loss_on == "all":
            is_target |= np.isin(ids, prompter.audio_ids)
        return Example(ids, is_target)

    def _spoken(self, utterance: Utterance, random: Generator) -> Iterator[Utterance]:
        """This utterance's spans in a random order, and then those of others, without end."""
        while True:
            parts = spans(utterance, self.span, random)
            random.shuffle(parts)
            yield from parts
            utterance = self.folder[pick(self.numbers, random)]

    def _blurred(self, said: Utterance, random: Generator) -> Utterance:
        if not self.codebook:
            return said
        neighbours = self.codebook.neighbours
        n = len(said.audio)
        alike = neighbours[said.audio, random.integers(1, neighbours.shape[1], n)]
        return said._replace(audio=np.where(random.random(n) < self.tasks.blur, alike, said.audio))


@dataclass
class Speller:
    """Respells words for one row, in list and transcript alike, so that only the list tells how."""

    prompter: Prompter
    share: float  # of the words, that are respelled
    random: Generator
    spellings: dict[str, str] = field(default_factory=dict)  # the words that the list must hold

    def distractors(self, n: int) -> list[str]:
        return list(map(self.changed, self.prompter.draw_list(n, self.random, Utterance())))

    def respell(self, said: Utterance) -> Utterance:
        """With its words as the list will spell them. Now and then two are joined into one."""
        if (rare := said.rare) is None:
            words = said.text.split()
            has_entities = said.labelled not in (None, said.text)
            if len(words) > 1 and not has_entities and self.random.random() < 0.05:
                at = self.random.integers(len(words) - 1)
                words[at : at + 2] = [words[at] + words[at + 1]]  # a new word, heard as two
                text = " ".join(words)
                said = said._replace(text=text, labelled=said.labelled and text)
            rare = self._worth_listing(words)
        for word in rare:
            self.spellings.setdefault(word, self.changed(word))
        spell = partial(re.sub, "[^ <>]+", lambda word: self.spellings.get(word[0], word[0]))
        return said._replace(text=spell(said.text), labelled=said.labelled and spell(said.labelled))

    def changed(self, word: str) -> str:
        """Perhaps with up to three letters changed, added, doubled or dropped, as if misheard."""
        random = self.random
        if random.random() >= self.share:
            return word
        for _ in range(random.integers(1, 2 + min(2, len(word) // 4))):
            at = random.integers(len(word))
            old = word[at]
            other = pick(pick(self.prompter.distractors, random), random)
            alike = pick(VOWELS, random) if old in VOWELS else other
            new = pick([alike, alike, old + other, old + old, ""], random)
            word = word[:at] + new + word[at + 1 :] or word
        return word

    def _worth_listing(self, words: Sequence[str]) -> list[str]:
        """Truly rare words are too few to learn from, so longer ones often count too. And there are
        decoys, which only begin like a spoken word: without them, a model takes whatever does."""
        random = self.random
        common = self.prompter.common
        found = [w for w in words if w not in common or random.random() < (len(w) - 3) / 10]
        for word in words:
            if random.random() < (len(word) - 2) / 10:
                start = word[: random.integers(1, len(word) // 2 + 2)]
                found.append(start + pick(self.prompter.distractors, random)[-5:])
        return found


def spans(utterance: Utterance, longest: int, random: Generator | None = None) -> list[Utterance]:
    """An utterance cut between words, each part with its text. Where there is a place to cut, they
    have up to `longest` audio tokens, or random lengths below that. With 0, it stays whole."""
    if not longest:
        return [utterance]
    marked = (utterance.labelled or utterance.text).split()
    places = _word_starts(utterance, marked)
    found = []
    while len(places) > 1:
        first_token, first_word = places[0]
        most = random.integers(longest // 4, longest + 1) if random else longest
        del places[: max(1, sum(token <= first_token + most for token, _ in places) - 1)]
        last_token, last_word = places[0]
        said = " ".join(marked[first_word:last_word])
        text = normalise(said)
        found.append(
            Utterance(
                text=text,
                rare=utterance.rare and [word for word in utterance.rare if word in text.split()],
                labelled=utterance.labelled and said,
                audio=utterance.audio[first_token:last_token],
            )
        )
    return found


def _word_starts(utterance: Utterance, marked: Sequence[str]) -> list[tuple[int, int]]:
    """Places to cut, as (audio token, word), with both ends: before each word that the CTC head
    heard rightly, and not inside an entity."""
    heard = utterance.letters.split(" ")
    words = utterance.text.split()
    tokens = [0, *accumulate(len(word) + 1 for word in heard)]
    marks = [0, *accumulate(word.count("<|entity") for word in marked)]
    matches = difflib.SequenceMatcher(None, heard, words, autojunk=False).get_matching_blocks()
    pairs = [(i + k, j + k) for i, j, size in matches for k in range(size)]
    inner = [(tokens[i], j) for i, j in pairs if i and j and marks[j] % 2 == 0]
    return [(0, 0), *inner, (len(utterance.audio), len(words))]
