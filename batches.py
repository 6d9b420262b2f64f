"""From a step's examples to tensors: sorted by length, cut into micro-batches, and padded.

Padding is known by its position, never by its id, so any token can be a target. A device prepares
a kernel for each new shape that it meets, so every size is padded up to one of a few.

Shapes: B sequences, T tokens in each, N vectors in a condition.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from data import Example
from loss import Targets
from model import Condition

# What one more forward and backward pass costs, as the number of tokens that would take as long.
PASS_COST = {"cpu": 256, "mps": 1024, "cuda": 4096}


class Batch(NamedTuple):
    ids: torch.Tensor  # (B, T)
    targets: Targets
    condition: Condition | None


def padded(n: int) -> int:
    """The next of 8, 16, 24 ... 64, 80, 96, 112, 128, 160 ...: four sizes for each doubling."""
    return n + -n % max(8, 2 ** n.bit_length() // 8)


@dataclass
class Batcher:
    most: int  # sequences in a micro-batch
    context: int
    device: torch.device
    tokens: int = 2**62  # in a micro-batch, with its padding

    def sequences(self, length: int) -> int:
        """How many of this length make a micro-batch."""
        return max(1, min(self.most, self.tokens // self._tokens(length)))

    def micro_batches(self, examples: Sequence[Example]) -> list[Batch]:
        return [self.collate([examples[i] for i in group]) for group in self.groups(examples)]

    def groups(self, examples: Sequence[Example]) -> list[list[int]]:
        """The examples' indices, longest first, cut so that passes and padding cost the least. This
        is dynamic programming: the best way to cut each tail follows from those of shorter ones."""
        order = sorted(range(len(examples)), key=lambda index: -len(examples[index]))
        sizes = {self._sequences(2**power) for power in range(self.most.bit_length() + 1)}
        best: dict[int, tuple[int, int]] = defaultdict(lambda: (0, 0))  # an empty tail is free
        for start in reversed(range(len(order))):  # (cost, first group's size) of order[start:]
            T, fixed = self._tokens(len(examples[order[start]])), PASS_COST[self.device.type]
            fitting = (B for B in sizes if B == 1 or self.tokens >= B * T)
            best[start] = min((fixed + B * T + best[start + B][0], B) for B in fitting)
        groups, start = [], 0
        while start < len(order):
            groups.append(order[start : start + best[start][1]])
            start += best[start][1]
        return groups

    def collate(self, examples: Sequence[Example]) -> Batch:
        width = 0 if examples[0].condition is None else examples[0].condition.shape[1]
        blanks = [blank(width)] * (self._sequences(len(examples)) - len(examples))
        return collate([*examples, *blanks], self.device, self._tokens(max(map(len, examples))))

    def _sequences(self, n: int) -> int:
        return min(2 ** (n - 1).bit_length(), self.most)  # the next power of two

    def _tokens(self, n: int) -> int:
        return max(n, min(padded(max(n, 1)), self.context))


def blank(condition_width: int) -> Example:
    """A sequence that is all padding: it goes through every layer and adds nothing."""
    return Example.of([0], condition=np.zeros((1, condition_width)) if condition_width else None)


def collate(examples: Sequence[Example], device: torch.device, T: int = 0) -> Batch:
    """Pad on the right: attention looks only left, so no real token ever sees the padding. Given a
    length `T`, the conditions are padded to a round size too."""
    lengths = np.array([len(example) for example in examples])
    ids = np.zeros((len(examples), (T or lengths.max()) + 1), np.int64)
    is_target = np.zeros(ids.shape, bool)
    for b, example in enumerate(examples):
        ids[b, : len(example.ids)] = example.ids
        is_target[b, : len(example.ids)] = example.is_target

    # Each token's target is the next one.
    inputs, following, is_target = ids[:, :-1], ids[:, 1:], is_target[:, 1:]
    arrays = following[is_target], np.flatnonzero(is_target), lengths
    targets = Targets(*(_send(array, device) for array in arrays))
    conditions = [example.condition for example in examples if example.condition is not None]
    condition = pad_conditions(conditions, device, padded if T else int)
    return Batch(_send(inputs, device), targets, condition)


def pad_conditions(
    conditions: Sequence[np.ndarray], device: torch.device, size: Callable[[int], int] = int
) -> Condition | None:
    if not len(conditions):
        return None
    longest = max(map(len, conditions))
    N = size(longest) if longest > 1 else 1
    vectors = np.zeros((len(conditions), N, conditions[0].shape[1]), np.float32)
    mask = np.zeros((len(conditions), N), bool)
    for b, condition in enumerate(conditions):
        vectors[b, : len(condition)], mask[b, : len(condition)] = condition, True
    return Condition(_send(vectors, device), _send(mask, device))


def _send(array: np.ndarray, device: torch.device) -> torch.Tensor:
    tensor = torch.from_numpy(np.ascontiguousarray(array))
    if device.type == "cuda":  # from pinned memory the copy is queued, and the host moves on
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)
