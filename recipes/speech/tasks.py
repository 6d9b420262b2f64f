"""Three tasks for one model, told apart by the tokens between the audio and the transcript.

plain     audio <|startoftranscript|> text <|endoftranscript|>
biased    audio <|startofprompt|> word <|sepofprompt|> word <|endofprompt|>, then as plain
entities  audio <|detectentities|>, then as plain, with <|entity:PER|>ada lovelace<|entity|>
"""

import operator
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from config import check_flags, flag
from data import Example, Listed
from devices import Machine
from errors import UserError
from generate import Sampling, generate
from model import GPT
from recipes.common import chunks
from recipes.speech.audio import Codebook
from recipes.speech.corpus import Prepared, audio_names
from recipes.speech.manifests import ENTITY_TYPES, Utterance
from recipes.speech.wer import Entity, normalise
from scoring.scores import LOSS, block_sums
from support.console import warn
from support.memory import generation_batch
from tokenizer import Tokenizer

START, END = "<|startoftranscript|>", "<|endoftranscript|>"
START_LIST, SEPARATOR, END_LIST = "<|startofprompt|>", "<|sepofprompt|>", "<|endofprompt|>"
DETECT, CLOSE = "<|detectentities|>", "<|entity|>"
MARKS = [*(f"<|entity:{kind}|>" for kind in ENTITY_TYPES), CLOSE]
TOKENS = [START, END, START_LIST, SEPARATOR, END_LIST, DETECT, *MARKS]
BONUS = 2.5  # nats for each letter of a listed word: about the surprise in a letter of a name
_SPECIAL = re.compile("|".join([r"<\|audio:", *map(re.escape, TOKENS)]))
_SPAN = re.compile(r"<\|entity:(\w+)\|>([^<]*)<\|entity\|>")


@dataclass(frozen=True)
class Tasks:
    task_weights: tuple[float, ...] = flag(
        (2.0, 1.0, 1.0), "the shares of plain, biased and entities", group="speech"
    )
    list_size: int = flag(25, "words in a biasing list", least=1)
    without_true_words: float = flag(0.2, "the share of lists that hold only distractors", most=1)
    rare_words: str = flag(
        "", "a file of rare words (default: the b_words, or all but the 5,000 commonest)"
    )
    loss_on: str = flag("transcript", "all also predicts the audio", choices=["transcript", "all"])
    blur: float = flag(0.3, "the share of audio tokens swapped for one that sounds alike", most=1)

    def __post_init__(self) -> None:
        check_flags(self)
        if len(self.task_weights) != 3 or not sum(self.task_weights):
            raise UserError(
                "--task-weights needs three numbers, not all 0: plain, biased, entities"
            )


class Prompter:
    """Spells the tasks in one tokenizer's ids."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        audio_tokens: int,
        common: Collection[str],
        distractors: Sequence[str],
    ) -> None:
        self.tokenizer = tokenizer.with_tokens([*audio_names(audio_tokens), *TOKENS])
        self.ids = self.tokenizer.added_ids
        self.audio_ids = np.array([self.ids[name] for name in audio_names(audio_tokens)])
        self.common, self.distractors = set(common), distractors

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

    def prompt(
        self, audio: np.ndarray, words: Sequence[str] = (), entities: bool = False
    ) -> list[int]:
        listed = [
            id for word in words for id in (self.ids[SEPARATOR], *self.tokenizer.encode(word))
        ]
        task = [self.ids[START_LIST], *listed[1:], self.ids[END_LIST]] if words else []
        task += [self.ids[DETECT]] * entities
        return [self.tokenizer.start, *self.audio_ids[audio].tolist(), *task, self.ids[START]]

    def fitting_prompt(
        self, audio: np.ndarray, words: Sequence[str], entities: bool, room: int
    ) -> list[int]:
        """A transcript is never cut to make room. It is the list that gives way."""
        words = words[: max(room, 0) // 2]  # a word and its separator are at least two tokens
        while len(prompt := self.prompt(audio, words, entities)) > room and words:
            words = words[:-1]
        return prompt

    def transcript(self, utterance: Utterance, entities: bool = False) -> list[int]:
        text = mark(utterance.text, utterance.entities or []) if entities else utterance.text
        return [*self.tokenizer.encode(text), self.ids[END]]

    def transcribe(
        self,
        model: GPT,
        clips: Sequence[np.ndarray],
        lists: Sequence[Sequence[str]],
        entities: bool = False,
    ) -> list[str]:
        """Greedily, in batches of similar length. A list that would leave no room is shortened."""
        context, prompts = model.config.context, []
        for audio, words in zip(clips, lists, strict=True):
            room = context - len(audio) // 2 - 8  # speech has far fewer letters than audio tokens
            prompts.append(self.fitting_prompt(audio, words, entities, room))
        whole = map(self.prompt, clips, lists, [entities] * len(clips))
        if shortened := sum(map(operator.ne, prompts, whole)):
            warn(f"{shortened:,} lists were shortened to fit in the context of {context}")
        by_length = sorted(range(len(prompts)), key=lambda index: len(prompts[index]))
        written: dict[int, list[int]] = {}
        for batch in chunks(by_length, min(32, generation_batch(model))):
            new = self._write(model, [prompts[index] for index in batch], entities)
            written.update(zip(batch, new, strict=True))
        if cut := sum(len(prompts[index]) + len(ids) >= context for index, ids in written.items()):
            warn(f"{cut:,} transcripts reached the end of the context of {context}, and stop there")
        return [" ".join(self.tokenizer.decode(written[n]).split()) for n in sorted(written)]

    def _write(
        self, model: GPT, prompts: Sequence[Sequence[int]], entities: bool
    ) -> list[list[int]]:
        """Only text can be written, and the marks of entities if they were asked for."""
        allowed, end = [END, *MARKS] if entities else [END], self.ids[END]
        banned = [
            id for text, id in self.ids.items() if text not in allowed and _SPECIAL.match(text)
        ]
        banned_ids = torch.tensor(
            [*banned, *self.tokenizer.control], device=model.wte.weight.device
        )

        def steer(logits: torch.Tensor, written: list[list[int]]) -> torch.Tensor:
            logits = logits.index_fill(1, banned_ids, -torch.inf)
            for b, (prompt, new) in enumerate(zip(prompts, written, strict=True)):
                if len(prompt) + len(new) >= model.config.context:  # the audio must stay in view
                    logits[b, end] = torch.inf
            return logits

        # An untrained model rambles; no real transcript is twice as long as its audio.
        sampling = Sampling(2 * max(map(len, prompts)) + 64, temperature=0)
        return generate(model, replace(self.tokenizer, end=end), prompts, sampling, steer=steer)

    def favour(
        self, model: GPT, audio: np.ndarray, text: str, words: Sequence[str], entities: bool = False
    ) -> str:
        """A second pass of decoding, in which listed words compete for each uncommon word's place.

        Greedy decoding commits to a word's first letter before it knows the last. Here the model
        scores whole transcripts, and a listed word gets a bonus: spelling a name out of thin air
        has a cost for every letter, which the list has already paid.
        """
        prompt, machine = self.prompt(audio, entities=entities), Machine(model.wte.weight.device)
        parts = re.split(r"(<\|[^|]*\|>| )", text)  # words, and what stands between them
        for place in range(0, len(parts), 2):
            if not parts[place] or parts[place] in self.common:
                continue
            rivals, examples = [], []
            for word in dict.fromkeys([parts[place], *words]):
                said = "".join([*parts[:place], word, *parts[place + 1 :]])
                ids = [*prompt, *self.tokenizer.encode(said), self.ids[END]]
                if len(ids) <= model.config.context + 1:
                    rivals.append(word)
                    examples.append(Example.of(ids, first_target=len(prompt)))
            if rivals:
                sums = block_sums(
                    model, self.tokenizer, Listed(examples), machine, 32, len(examples)
                )
                bonuses = [BONUS * len(word) * (word in words) for word in rivals]
                parts[place] = rivals[np.argmin(sums[:, LOSS] - bonuses)]
        return "".join(parts)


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


class Utterances:
    """One split of a prepared folder. Each time an utterance is seen, its task is drawn afresh."""

    def __init__(
        self, folder: Prepared, split: str, prompter: Prompter, tasks: Tasks, context: int
    ) -> None:
        self.folder, self.prompter, self.tasks, self.context = folder, prompter, tasks, context
        described = folder.notes["codebook"]
        self.codebook = Codebook.from_json(described) if described else None
        self.numbers, self.too_long = [], []
        for number in folder.numbers(split):
            utterance = folder[number]
            marked = utterance.entities is not None
            ids = prompter.prompt(utterance.audio, (), marked) + prompter.transcript(
                utterance, marked
            )
            if len(ids) <= context + 1:
                self.numbers.append(number)
            else:
                self.too_long.append(utterance.name)
        if not self.numbers:
            raise UserError(f"no utterance of the {split} split fits in --context {context}")

    def __len__(self) -> int:
        return len(self.numbers)

    def examples(self, indices: np.ndarray, seeds: np.ndarray | None = None) -> list[Example]:
        utterances = [self.folder[self.numbers[index]] for index in indices]
        if seeds is None:  # validation, which is always of the plain task
            return [self._example(u, [], False, loss_on_audio=False) for u in utterances]
        return [
            self._draw(u, np.random.default_rng(s)) for u, s in zip(utterances, seeds, strict=True)
        ]

    def _draw(self, utterance: Utterance, random: np.random.Generator) -> Example:
        tasks, words = self.tasks, []
        possible = np.array([1, len(self.prompter.distractors) > 0, utterance.entities is not None])
        weights = possible * tasks.task_weights
        if not weights.any():
            weights = np.array([1.0, 0, 0])
        task = random.choice(["plain", "biased", "entities"], p=weights / weights.sum())
        if task == "biased":
            truthful = random.random() >= tasks.without_true_words
            words = self.prompter.draw_list(utterance, tasks.list_size, truthful, random)
        if self.codebook:
            audio, neighbours = utterance.audio, self.codebook.neighbours
            alike = neighbours[audio, random.integers(1, neighbours.shape[1], len(audio))]
            utterance = replace(
                utterance, audio=np.where(random.random(len(audio)) < tasks.blur, alike, audio)
            )
        return self._example(utterance, words, task == "entities", tasks.loss_on == "all")

    def _example(
        self, utterance: Utterance, words: list[str], entities: bool, loss_on_audio: bool
    ) -> Example:
        transcript = self.prompter.transcript(utterance, entities)
        room = self.context + 1 - len(transcript)
        prompt = self.prompter.fitting_prompt(utterance.audio, words, entities, room)
        example = Example.of(prompt + transcript, first_target=len(prompt))
        example.is_target[1 : 1 + len(utterance.audio)] = loss_on_audio
        return example
