"""From a step's examples to tensors: pad them to one length, and stack them.

    example   d e f _ f      a b c
    ids       d e f _        a b 0 0      the model reads these
    targets   e f _ f        b c          and is asked for these

A whole step may not fit in memory, so a `Batcher` first cuts it into micro-batches. It puts
examples of similar length together, so that little work is spent on padding.

Shapes: B sequences, T tokens in each, N vectors in a condition, V tokens in the vocabulary.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from data import Example
from loss import Targets, chunk_size, round_up
from model import GPT, Condition

# The fixed cost of one more micro-batch, as the number of tokens that would take as long.
MICRO_BATCH_COST = {"cpu": 256, "mps": 1024, "cuda": 4096}


class Batch(NamedTuple):
    ids: Tensor  # (B, T)
    targets: Targets
    condition: Condition | None


def collate(examples: Sequence[Example], device: torch.device, T: int = 0) -> Batch:
    """Pad to the length `T`, or else to the longest example. The padding is on the right, where the
    causal mask already hides it from every real token. Its id does not matter: it is no target."""
    lengths = np.array([len(example) for example in examples])
    ids = np.zeros((len(examples), (T or lengths.max()) + 1), np.int64)
    is_target = np.zeros(ids.shape, bool)
    for b, example in enumerate(examples):
        ids[b, : len(example.ids)] = example.ids
        is_target[b, : len(example.ids)] = example.is_target

    # Shift by one: each position is asked for the token that follows it.
    inputs, following, is_target = ids[:, :-1], ids[:, 1:], is_target[:, 1:]
    targets = Targets(
        ids=_to_device(following[is_target], device),
        positions=_to_device(np.flatnonzero(is_target), device),
        lengths=_to_device(lengths, device),
    )
    conditions = [example.condition for example in examples if example.condition is not None]
    return Batch(_to_device(inputs, device), targets, pad_conditions(conditions, device))


def pad_conditions(conditions: Sequence[np.ndarray], device: torch.device) -> Condition | None:
    if not len(conditions):
        return None
    longest = max(map(len, conditions))
    N = padded(longest) if longest > 1 else 1
    vectors = np.zeros((len(conditions), N, conditions[0].shape[1]), np.float32)
    mask = np.zeros((len(conditions), N), bool)
    for b, condition in enumerate(conditions):
        vectors[b, : len(condition)] = condition
        mask[b, : len(condition)] = True
    return Condition(_to_device(vectors, device), _to_device(mask, device))


def _to_device(array: np.ndarray, device: torch.device) -> Tensor:
    tensor = torch.from_numpy(np.ascontiguousarray(array))
    if device.type == "cuda":  # from pinned memory the copy is queued, and the CPU need not wait
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def padded(n: int) -> int:
    """The next of 8, 16, 24 ... 64, 80, 96, 112, 128, 160 ...: four sizes for each doubling. Each
    new shape costs the time to compile or choose a kernel, so sizes are rounded up to a few."""
    return round_up(n, max(8, 2 ** n.bit_length() // 8))


def blank(condition_width: int) -> Example:
    """A sequence that is all padding: it goes through every layer, and adds nothing to the loss."""
    return Example.of([0], condition=np.zeros((1, condition_width)) if condition_width else None)


@dataclass
class Batcher:
    max_sequences: int  # in a micro-batch
    context: int
    device: torch.device
    max_tokens: int = 2**62  # in a micro-batch, with its padding

    def micro_batches(self, examples: Sequence[Example]) -> list[Batch]:
        return [self.collate([examples[i] for i in group]) for group in self.groups(examples)]

    def groups(self, examples: Sequence[Example]) -> Iterator[list[int]]:
        """The examples' indices, cut greedily into micro-batches. Each takes the longest that are
        left, and is halved while its padding costs more than another micro-batch would."""
        left = sorted(range(len(examples)), key=lambda index: -len(examples[index]))
        while left:
            T = self.padded_length(len(examples[left[0]]))
            B = min(self.n_sequences(T), self._padded_count(len(left)))
            while B > 1:
                needed = sum(self.padded_length(len(examples[index])) for index in left[:B])
                if B * T - needed <= MICRO_BATCH_COST[self.device.type]:
                    break
                B = _power_of_two_within(B - 1)
            yield left[:B]
            left = left[B:]

    def collate(self, examples: Sequence[Example]) -> Batch:
        """Padded to one of a few shapes: with blank sequences, and with blank tokens."""
        width = 0 if examples[0].condition is None else examples[0].condition.shape[1]
        blanks = [blank(width)] * (self._padded_count(len(examples)) - len(examples))
        T = self.padded_length(max(map(len, examples)))
        return collate([*examples, *blanks], self.device, T)

    def n_sequences(self, length: int) -> int:
        """How many sequences of this length make a full micro-batch."""
        fitting = max(1, self.max_tokens // self.padded_length(length))
        return _power_of_two_within(fitting) if fitting < self.max_sequences else self.max_sequences

    def _padded_count(self, n: int) -> int:
        return min(2 ** (n - 1).bit_length(), self.max_sequences)  # the next power of two

    def padded_length(self, n: int) -> int:
        return max(n, min(padded(max(n, 1)), self.context))


def _power_of_two_within(n: int) -> int:
    return 2 ** (n.bit_length() - 1)


def predictions(
    model: GPT, examples: Sequence[Example], batcher: Batcher, exact: bool = True
) -> Iterator[tuple[Tensor, Tensor, np.ndarray]]:
    """For scoring: the logits (n, V) at the examples' targets, those targets (n,), and the index of
    the example that each is in. They come a chunk at a time, since all would not fit in memory.
    Unless `exact`, the logits may be computed in 16 bits, as in training."""
    for group in batcher.groups(examples):
        batch = batcher.collate([examples[index] for index in group])
        x = batch.targets.select(model.transform(batch.ids, batch.condition))
        owners = np.repeat(group, [examples[index].is_target[1:].sum() for index in group])
        size = chunk_size(model.config.vocab_size, x.device)
        for start in range(0, len(x), size):
            chunk = slice(start, start + size)
            logits = model.exact_logits(x[chunk]) if exact else model.logits(x[chunk]).float()
            yield logits, batch.targets.ids[chunk], owners[chunk]
