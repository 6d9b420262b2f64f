"""Examples, datasets of them, and a shuffle that needs no memory.

There is one kind of example: token ids, which of them are targets, and perhaps a condition. Plain
text is cut into windows in which every token is a target; a prompt and its completion make one
example in which the prompt's tokens are not.

Nothing here reads a file. ingest/ tokenizes the user's files, once, into arrays on the disk, and
`plan.load_data` returns those as a `Data`. As a script, this file runs ingest/folders.py.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Protocol, TypedDict

import numpy as np

from errors import run_command
from tokenizer import Tokenizer


@dataclass(frozen=True)
class Example:
    ids: np.ndarray  # the model reads ids[:-1] and is asked for ids[1:]
    is_target: np.ndarray  # for each id, whether the loss counts it; never the first
    condition: np.ndarray | None = None  # (n, width)

    @staticmethod
    def of(
        ids: np.ndarray | Sequence[int], first_target: int = 1, condition: np.ndarray | None = None
    ) -> Example:
        return Example(np.asarray(ids, np.int64), np.arange(len(ids)) >= first_target, condition)

    def __len__(self) -> int:
        """The positions that the model computes."""
        return len(self.ids) - 1


class Dataset(Protocol):
    def __len__(self) -> int: ...

    def examples(self, indices: np.ndarray, seeds: np.ndarray | None = None) -> list[Example]:
        """The examples at `indices`. Training gives a seed for each, for any augmentation."""


class Notes(TypedDict, total=False):
    """How to use a model, kept as JSON in its checkpoints. A recipe adds keys of its own."""

    start_token: bool  # whether a prompt should open with the start token
    moves_space: bool  # whether a space that ended a prompt was learnt as part of the completion
    chat: bool  # whether it was trained on conversations, in the template of hf/chat.py
    one_vector: bool  # whether every condition in training was a single vector
    encoder: str  # what made the conditions
    recipe: str


@dataclass(frozen=True)
class Data:
    """All that the loop needs to know about a kind of data."""

    tokenizer: Tokenizer
    train: Sequence[Dataset]  # one for each source, which --weights mixes
    val: Dataset
    fingerprint: str  # a run resumes only on data with the same one
    condition_width: int = 0
    notes: Notes = field(default_factory=Notes)
    opening: Sequence[Example] = ()  # trained on once, before all else
    context: int = 0  # if not 0, a new model's: the examples may need more than the preset's


class Stream:
    """Arrays of tokens read as if they were one. A part may be a file, read when used."""

    def __init__(self, parts: Sequence[np.ndarray]) -> None:
        self.parts = parts
        self.starts = np.cumsum([0, *map(len, parts)])

    def __len__(self) -> int:
        return int(self.starts[-1])

    def slice(self, start: int, stop: int) -> list[np.ndarray]:
        first, last = np.searchsorted(self.starts, [start, stop], side="right") - 1
        return [
            self.parts[i][max(0, start - self.starts[i]) : stop - self.starts[i]]
            for i in range(first, min(last + 1, len(self.parts)))
        ]


class Windows:
    """A stream cut into windows of `context` inputs, so that each token is a target once.

    With a `stride` below the context, windows overlap, and the overlap has no targets. Training
    leaves out the short last window; evaluation keeps it.
    """

    def __init__(self, stream: Stream, context: int, stride: int = 0, tail: bool = False) -> None:
        self.stream, self.context, self.stride = stream, context, stride or context
        beyond_first = len(stream) - 1 - context  # the targets after the first window
        self.count = max(0, 1 + beyond_first // self.stride)
        if tail and len(stream) > 1:
            self.count = 1 + max(0, math.ceil(beyond_first / self.stride))

    def __len__(self) -> int:
        return self.count

    def examples(self, indices: np.ndarray, seeds: np.ndarray | None = None) -> list[Example]:
        return [self._window(start) for start in indices * self.stride]

    def _window(self, start: int) -> Example:
        ids = np.concatenate(self.stream.slice(start, start + self.context + 1))
        return Example.of(ids, first_target=1 + (self.context - self.stride if start else 0))


class Listed:
    """Examples that are already in memory."""

    def __init__(self, items: Sequence[Example]) -> None:
        self.items = items

    def __len__(self) -> int:
        return len(self.items)

    def examples(self, indices: np.ndarray, seeds: np.ndarray | None = None) -> list[Example]:
        return [self.items[index] for index in indices]


class Joined:
    """Several datasets, one after the other."""

    def __init__(self, parts: Sequence[Dataset]) -> None:
        self.parts = parts
        self.starts = np.cumsum([0, *map(len, parts)])

    def __len__(self) -> int:
        return int(self.starts[-1])

    def examples(self, indices: np.ndarray, seeds: np.ndarray | None = None) -> list[Example]:
        owners = np.searchsorted(self.starts, indices, side="right") - 1
        found: dict[int, Example] = {}
        for owner in np.unique(owners):
            places = np.flatnonzero(owners == owner)
            own_seeds = None if seeds is None else seeds[places]
            examples = self.parts[owner].examples(indices[places] - self.starts[owner], own_seeds)
            found.update(zip(places.tolist(), examples, strict=True))
        return [found[place] for place in range(len(indices))]


def permute(places: np.ndarray, n: int, seed: Sequence[int]) -> np.ndarray:
    """shuffle(range(n))[places], without building the shuffle.

    A cipher turns each number into another, and no two into the same one: it is a permutation. So
    "which example is drawn 5,000,000th?" is answered by encrypting 5,000,000, at the same cost for
    ten billion examples as for ten. The cipher here is a Feistel network, the simplest there is.
    """
    keys = np.random.SeedSequence(list(seed)).generate_state(6, np.uint64)
    half = max(3, ((n - 1).bit_length() + 1) // 2)  # the cipher works on numbers of 2 * half bits
    values = places.astype(np.uint64)
    pending = np.ones(len(values), dtype=bool)
    while pending.any():  # a value beyond n is encrypted again until it lands inside
        left, right = values[pending] >> half, values[pending] & (2**half - 1)
        for key in keys:  # each round can be undone, whatever `_scramble` does
            left, right = right, left ^ (_scramble(right ^ key) >> (64 - half))
        values[pending] = left << half | right
        pending = values >= n
    return values.astype(np.int64)


def _scramble(x: np.ndarray) -> np.ndarray:
    """Make the high bits depend on all bits. The odd constants are SplitMix64's."""
    x = (x ^ (x >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    return (x ^ (x >> 27)) * np.uint64(0x94D049BB133111EB)


def draw(numbers: np.ndarray, n: int, seed: Sequence[int]) -> np.ndarray:
    """The entries `numbers` of an endless sequence: range(n), shuffled anew for each epoch."""
    epochs, places = np.divmod(numbers, n)
    drawn = np.empty_like(places)
    for epoch in np.unique(epochs):
        drawn[epochs == epoch] = permute(places[epochs == epoch], n, [*seed, epoch])
    return drawn


def shuffled(dataset: Dataset, seed: int = 0) -> Iterator[Example]:
    """All the examples, in the same order at every call and on every rank."""
    for start in range(0, len(dataset), 64):
        places = np.arange(start, min(start + 64, len(dataset)))
        yield from dataset.examples(permute(places, len(dataset), [seed]))


def sample_lengths(dataset: Dataset) -> np.ndarray:
    return np.array([len(example) for example in islice(shuffled(dataset), 128)])


def fixed_sample(
    dataset: Dataset, max_tokens: int, seed: int = 0, tokens: Callable[[Example], int] = len
) -> Listed:
    """Randomly chosen examples that have at most `max_tokens` of their `tokens` together."""
    chosen: list[Example] = []
    for example in shuffled(dataset, seed):
        if (excess := tokens(example) - max_tokens) > 0:
            keep = slice(len(example.ids) - excess)
            if not chosen and example.is_target[keep].any():  # part of one is better than none
                chosen = [Example(example.ids[keep], example.is_target[keep], example.condition)]
            break
        chosen.append(example)
        max_tokens -= tokens(example)
    return Listed(chosen)


if __name__ == "__main__":
    from ingest.folders import main

    run_command(main)
