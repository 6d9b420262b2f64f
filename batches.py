"""From a step's examples to tensors: sorted by length, cut into micro-batches, and padded.

Padding is known by its position, never by its id, so any token can be a target.

Shapes: B sequences, T tokens in the longest, N vectors in the longest condition.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from data import Example
from loss import Targets
from model import Condition

MAX_PADDING = 0.1  # the share of a micro-batch that may be padding


class Batch(NamedTuple):
    ids: torch.Tensor  # (B, T)
    targets: Targets
    condition: Condition | None


class Work(NamedTuple):
    """One rank's part of a step."""

    micro_batches: list[Batch]
    n_targets: int  # in the whole step, over all ranks
    n_tokens: int  # likewise


def micro_batches(examples: Sequence[Example], size: int, device: torch.device) -> list[Batch]:
    groups = group_by_length(examples, size)
    return [collate([examples[index] for index in group], device) for group in groups]


def group_by_length(examples: Sequence[Example], size: int) -> list[list[int]]:
    """The examples' indices, in groups of at most `size` that are of similar length."""
    groups: list[list[int]] = []
    lengths: list[int] = []  # of the last group, longest first
    for index in sorted(range(len(examples)), key=lambda index: -len(examples[index])):
        lengths.append(len(examples[index]))
        padding = 1 - sum(lengths) / (len(lengths) * lengths[0])
        if not groups or len(lengths) > size or padding >= MAX_PADDING:
            groups.append([])
            lengths = lengths[-1:]
        groups[-1].append(index)
    return groups


def collate(examples: Sequence[Example], device: torch.device) -> Batch:
    """Pad on the right. Attention looks only left, so no real token ever sees the padding."""
    lengths = np.array([len(example) for example in examples])
    ids = np.zeros((len(examples), lengths.max() + 1), np.int64)
    is_target = np.zeros(ids.shape, bool)
    for b, example in enumerate(examples):
        ids[b, : len(example.ids)] = example.ids
        is_target[b, : len(example.ids)] = example.is_target
    inputs, following, is_target = ids[:, :-1], ids[:, 1:], is_target[:, 1:]
    targets = following[is_target], np.flatnonzero(is_target), lengths
    conditions = [example.condition for example in examples if example.condition is not None]
    return Batch(
        _send(inputs, device),
        Targets(*(_send(array, device) for array in targets)),
        pad_conditions(conditions, device) if conditions else None,
    )


def pad_conditions(conditions: Sequence[np.ndarray], device: torch.device) -> Condition:
    N, width = max(1, *map(len, conditions)), conditions[0].shape[1]
    vectors = np.zeros((len(conditions), N, width), np.float32)
    mask = np.zeros((len(conditions), N), bool)
    for b, condition in enumerate(conditions):
        vectors[b, : len(condition)], mask[b, : len(condition)] = condition, True
    return Condition(_send(vectors, device), _send(mask, device))


def filler(condition_width: int, device: torch.device) -> Batch:
    """A micro-batch that is all padding: it goes through every layer and adds nothing."""
    condition = np.zeros((1, condition_width)) if condition_width else None
    batch = collate([Example.of([0, 0], first_target=2, condition=condition)], device)
    batch.targets.lengths.zero_()
    return batch


def _send(array: np.ndarray, device: torch.device) -> torch.Tensor:
    tensor = torch.from_numpy(np.ascontiguousarray(array))
    if device.type == "cuda":  # from pinned memory the copy is queued, and the host moves on
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)
