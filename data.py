"""From text to training examples: tokenize it into a file, cut that into windows, shuffle those.

    tokenizer = Tokenizer.from_merges()
    with open("tokens.bin", "wb") as file:                      # 1. text to a token file, once
        for text in "The first document.", "And the second one.":
            write_array(file, tokenize(text, tokenizer))
    tokens = FileArray.open(Path("tokens.bin"), token_dtype(tokenizer))
    windows = Windows(Stream([tokens]), context=8)              # 2. the file to windows
    sampler = Sampler([windows], batch_size=2)                  # 3. windows to a shuffled batch
    examples = sampler.examples(step=0)

A run goes the same way. ingest/ finds and reads the user's files, holds some out for validation,
and calls the functions here on all cores. `python data.py` does the first stage ahead of time.

The examples of a step depend only on the seed and the step's number. So a resumed run needs no
record of where it was, and several GPUs agree on the batch without talking to each other.
"""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from io import BufferedReader
from itertools import islice, pairwise, starmap
from pathlib import Path
from typing import Any, BinaryIO, Protocol, TypedDict

import numpy as np

from errors import UserError, run_command
from tokenizer import Tokenizer

# 1. Text to a token file.


def token_dtype(tokenizer: Tokenizer) -> np.dtype:
    """Two bytes hold any of GPT-2's 50,257 ids. A vocabulary beyond 65,536 takes four."""
    return np.dtype("<u2" if len(tokenizer) <= 2**16 else "<u4")


def tokenize(text: str, tokenizer: Tokenizer, ends: bool = True) -> np.ndarray:
    """A document's ids, and then the end token, which tells the model that what follows is another
    document. A long one comes in pieces (`Tokenizer.pieces`): all but the last have ends=False."""
    ids = tokenizer.encode_piece(text)
    if ends:
        ids = np.append(ids, [tokenizer.end])
    return ids.astype(token_dtype(tokenizer))


def write_array(file: BinaryIO, array: np.ndarray) -> None:
    """A token file is only the ids, one document after another. Since every id has the same size,
    any part of it can be read without reading what comes before."""
    file.write(np.ascontiguousarray(array).data)


# 2. The token file to windows. Think of the file as a numpy array; `FileArray`, further down, reads
# only the slices that are asked for.


@dataclass(frozen=True)
class Example:
    """One sequence to train on. In plain text, every token after the first is a target. In a prompt
    with its completion, only the completion's tokens are."""

    ids: np.ndarray  # the model reads ids[:-1] and is asked for ids[1:]
    is_target: np.ndarray  # for each id, whether the loss counts it; never the first
    condition: np.ndarray | None = None  # (n, width): vectors for cross-attention

    @staticmethod
    def of(
        ids: np.ndarray | Sequence[int], first_target: int = 1, condition: np.ndarray | None = None
    ) -> Example:
        return Example(np.asarray(ids, np.int64), np.arange(len(ids)) >= first_target, condition)

    def __len__(self) -> int:
        """The positions that the model computes."""
        return len(self.ids) - 1


class Dataset(Protocol):
    """Anything that has a length, and gives examples by their indices."""

    def __len__(self) -> int: ...

    def examples(self, indices: np.ndarray, seeds: np.ndarray | None = None) -> list[Example]:
        """Training gives a seed for each example, in case the dataset augments its data."""


class Stream:
    """Several arrays of tokens, such as the shards of a large corpus, read as if they were one."""

    def __init__(self, parts: Sequence[np.ndarray]) -> None:
        self.parts = parts
        self.starts = np.cumsum([0, *map(len, parts)])

    def __len__(self) -> int:
        return int(self.starts[-1])

    def slice(self, start: int, stop: int) -> list[np.ndarray]:
        """The tokens from `start` up to `stop`: a piece from each part that has some of them."""
        first, last = np.searchsorted(self.starts, [start, stop], side="right") - 1
        return [
            self.parts[i][max(0, start - self.starts[i]) : stop - self.starts[i]]
            for i in range(first, min(last + 1, len(self.parts)))
        ]


class Windows:
    """A dataset that cuts a stream into windows. They run on across documents, so none is padded.

        stream     a b c d e f g h i      With a context of 4, a window has 5 tokens: it reads
        window 0   a b c d e              the first four, and is asked for the last four. The
        window 1           e f g h i      next begins where it ends, so each is a target once.

    For scoring, a `stride` below the context makes windows overlap, so that each target has more
    text before it; and `tail` keeps a last window that is not full.
    """

    def __init__(self, stream: Stream, context: int, stride: int = 0, tail: bool = False) -> None:
        self.stream = stream
        self.context = context
        self.stride = stride or context
        beyond_first = len(stream) - 1 - context  # the targets that follow the first window
        self.count = max(0, 1 + beyond_first // self.stride)
        if tail and len(stream) > 1:
            self.count = 1 + max(0, math.ceil(beyond_first / self.stride))

    def __len__(self) -> int:
        return self.count

    def examples(self, indices: np.ndarray, seeds: np.ndarray | None = None) -> list[Example]:
        return [self._window(start) for start in indices * self.stride]

    def _window(self, start: int) -> Example:
        ids = np.concatenate(self.stream.slice(start, start + self.context + 1))
        overlap = self.context - self.stride if start else 0  # the window before has scored these
        return Example.of(ids, first_target=1 + overlap)


# 3. Windows to a shuffled batch. Each epoch takes all n examples in a new order. Write those orders
# one after another, and a step's batch is the next slice. With 5 examples and a batch size of 2:
#
#     place      0 1   2 3   4 5   6 7   8 9
#     epoch      0 0   0 0   0 1   1 1   1 1
#     example    3 0   4 1   2 1   4 2   0 3
#     step        0     1     2     3     4


def endless_shuffle(places: np.ndarray, n: int, seed: Sequence[int]) -> np.ndarray:
    """Which of n examples stands at each of these places."""
    epochs, within = np.divmod(places, n)
    indices = np.empty_like(places)
    for epoch in np.unique(epochs):  # a batch may end one epoch and begin the next
        own = epochs == epoch
        # This could be np.random.default_rng([*seed, epoch]).permutation(n)[within[own]].
        # `permute`, below, does that job without holding a list of all n.
        indices[own] = permute(within[own], n, [*seed, epoch])
    return indices


@dataclass
class Sampler:
    """Which examples each step trains on. The sources are shuffled together, as one dataset."""

    sources: Sequence[Dataset]
    batch_size: int
    seed: int = 0
    opening: Sequence[Example] = ()  # examples that the first steps take instead

    def __post_init__(self) -> None:
        self.dataset = Joined(self.sources)

    def places(self, step: int) -> np.ndarray:
        """With a batch size of 8: 0 to 7 for step 0, 8 to 15 for step 1, and so on."""
        return step * self.batch_size + np.arange(self.batch_size)

    def indices(self, step: int) -> np.ndarray:
        """Where a step's examples are in the dataset. The zeros in the seed say that this shuffle
        began at step 0, and is of source 0: curricula and mixtures have several shuffles."""
        return endless_shuffle(self.places(step), len(self.dataset), [self.seed, 0, 0])

    def examples(self, step: int, rank: int = 0, world: int = 1) -> list[Example]:
        """A step's batch. Of `world` processes, the one numbered `rank` gets every `world`th."""
        if (stop := (step + 1) * self.batch_size) <= len(self.opening):
            return list(self.opening[stop - self.batch_size + rank : stop : world])
        indices = self.indices(step)
        seeds = np.random.SeedSequence([self.seed, step]).generate_state(len(indices))
        return self.dataset.examples(indices[rank::world], seeds[rank::world])


# That was the way from text to a batch. The rest is for large corpora, sources that are mixed by
# weight, and other kinds of data.


def permute(places: np.ndarray, n: int, seed: Sequence[int]) -> np.ndarray:
    """What `shuffled_indices[places]` would be, without building a shuffled list of all n.

    A cipher turns each number into another, and no two into the same one: it is a permutation. So
    "which example comes 5,000,000th?" is answered by encrypting 5,000,000, at the same cost for
    ten billion examples as for ten. The cipher here is a Feistel network, the simplest there is.
    """
    keys = np.random.SeedSequence(list(seed)).generate_state(6, np.uint64)
    half = max(3, ((n - 1).bit_length() + 1) // 2)  # the cipher works on numbers of 2 * half bits
    values = places.astype(np.uint64)
    pending = np.ones(len(values), dtype=bool)
    while pending.any():  # a value of n or more is encrypted again, until it is below n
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


@dataclass(kw_only=True)
class Mixture(Sampler):
    """Mixes sources by weight, each from a shuffle of its own. The places are dealt out in cycles
    of about 10,000 turns. A source has its weight's share of the turns, spread evenly through the
    cycle, so that every batch has about the right mix."""

    weights: Sequence[float]

    def __post_init__(self) -> None:
        super().__post_init__()
        self.ranges = list(starmap(range, pairwise(self.dataset.starts)))  # each source's indices
        self.turns = np.ceil(10_000 * np.array(self.weights) / sum(self.weights)).astype(np.int64)
        owners = np.repeat(np.arange(len(self.weights)), self.turns)
        earlier = np.concatenate([np.arange(turns) for turns in self.turns])
        # Of a source's n turns, turn i falls at the time (i + 1/2) / n.
        by_time = np.argsort((earlier + 0.5) / self.turns[owners], kind="stable")
        self.owners = owners[by_time]  # whose each turn of the cycle is
        self.earlier = earlier[by_time]  # and how many turns that source has had before it

    def indices(self, step: int) -> np.ndarray:
        return self.sample(self.ranges, self.places(step), [self.seed, 0])

    def sample(self, pools: Sequence[Any], places: np.ndarray, seed: list[int]) -> np.ndarray:
        """For each place, the next entry in the shuffled pool of the source whose turn it is. A
        pool is a range or an array of indices."""
        cycles, turns = np.divmod(places, len(self.owners))
        owners = self.owners[turns]
        given = cycles * self.turns[owners] + self.earlier[turns]  # by that source, so far
        indices = np.empty_like(places)
        for source, pool in enumerate(pools):
            own = owners == source
            chosen = endless_shuffle(given[own], len(pool), [*seed, source])
            indices[own] = [pool[i] for i in chosen]
        return indices


@dataclass(frozen=True)
class FileArray:
    """An array that stays in its file, so that a corpus may be far larger than memory. Slicing it
    is free, and `np.asarray` reads the slice. It does the job of `np.memmap`, but a file that is
    rewritten during training gives an error, not other tokens or a crash."""

    path: Path
    stamp: tuple[int, ...]  # tells whether the file has changed
    dtype: np.dtype
    shape: tuple[int, ...]
    offset: int  # in bytes

    @staticmethod
    def open(path: Path, dtype: Any, shape: tuple[int, ...] = (), offset: int = 0) -> Any:
        status, dtype = path.stat(), np.dtype(dtype)
        shape = shape or ((status.st_size - offset) // dtype.itemsize,)
        array = FileArray(path.absolute(), _stamp(status), dtype, shape, offset)
        _opened(array.path, array.stamp)  # while it is open, it can be read even if it is deleted
        return array

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, part: slice) -> FileArray:
        start, stop, _ = part.indices(len(self))
        offset = self.offset + start * math.prod(self.shape[1:]) * self.dtype.itemsize
        return replace(self, shape=(max(0, stop - start), *self.shape[1:]), offset=offset)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        values = np.empty(self.shape, self.dtype)
        if values.size:
            file = _opened(self.path, self.stamp)
            file.seek(self.offset)
            file.readinto(values.data)
            if _stamp(os.fstat(file.fileno())) != self.stamp:
                raise UserError(
                    f"{self.path} has changed while it was in use; "
                    "with the content that it had, a run resumes from its last checkpoint"
                )
        return values


@functools.lru_cache(64)  # macOS allows a process 256 files
def _opened(path: Path, stamp: tuple[int, ...]) -> BufferedReader:
    return path.open("rb")


def _stamp(status: os.stat_result) -> tuple[int, ...]:
    return status.st_ino, status.st_size, status.st_mtime_ns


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


def shuffled(dataset: Dataset, seed: int = 0) -> Iterator[Example]:
    """All the examples, in the same order at every call and on every rank."""
    for start in range(0, len(dataset), 64):
        places = np.arange(start, min(start + 64, len(dataset)))
        yield from dataset.examples(permute(places, len(dataset), [seed]))


def sample_lengths(dataset: Dataset) -> np.ndarray:
    """The lengths of a few examples, from which to estimate those of all."""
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


class Notes(TypedDict, total=False):
    """Metadata on how to use a model, kept in its checkpoints. A recipe adds keys of its own."""

    start_token: bool  # whether a prompt should open with the start token
    moves_space: bool  # whether a space that ended a prompt was learnt as part of the completion
    chat: bool  # whether it was trained on conversations, in the template of formats/chat.py
    one_vector: bool  # whether every condition in training was a single vector
    encoder: str  # what made the conditions
    recipe: str


@dataclass(frozen=True)
class Data:
    """All that training needs to know about a kind of data. examples/waves.py builds one."""

    tokenizer: Tokenizer
    train: Sequence[Dataset]  # one for each source, which --weights mixes
    val: Dataset
    fingerprint: str  # a run resumes only on data with the same one
    condition_width: int = 0
    notes: Notes = field(default_factory=Notes)
    opening: Sequence[Example] = ()  # trained on once, before all else
    context: int = 0  # if not 0, a new model's: the examples may need more than the preset's
    files: dict[str, Any] = field(default_factory=dict)  # what was read, for the run to remember

    @functools.cached_property
    def lengths(self) -> np.ndarray:
        """Of a few training examples. They are kept, since a recipe's can be slow to make."""
        return sample_lengths(Joined(self.train))


if __name__ == "__main__":
    from ingest.folders import main

    run_command(main)
