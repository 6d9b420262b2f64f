"""From a step's examples to tensors: sorted by length, cut into micro-batches, and padded.

Padding is known by its position, never by its id, so any token can be a target.

Shapes: B rows, T tokens in the longest row, N vectors in the longest condition.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from data import Example
from devices import Machine
from loss import Targets
from model import Condition

MAX_PADDING = 0.1  # the share of a micro-batch that may be padding


class Batch(NamedTuple):
    ids: torch.Tensor  # (B, T)
    targets: Targets
    condition: Condition | None


class Work(NamedTuple):
    """One rank's part of a step."""

    batches: list[Batch]
    targets: int  # in the whole step, over all ranks
    tokens: int  # likewise


def make_work(
    examples: Sequence[Example], max_rows: int, condition_width: int, machine: Machine
) -> Work:
    """This rank's examples as micro-batches. Every rank must call this together."""
    groups = group_by_length(examples, max_rows)
    batches = [collate([examples[index] for index in group], machine.device) for group in groups]
    own = len(batches), sum(len(batch.targets.ids) for batch in batches), sum(map(len, examples))
    passes, targets, tokens = machine.gather(own).astype(int).T
    # The ranks meet in every pass, so each must make as many as the busiest.
    batches += [filler(condition_width, machine.device) for _ in range(passes.max() - len(batches))]
    return Work(batches, max(1, int(targets.sum())), int(tokens.sum()))


def filler(condition_width: int, device: torch.device) -> Batch:
    """A micro-batch that is all padding: it goes through every layer and adds nothing."""
    condition = np.zeros((1, condition_width)) if condition_width else None
    batch = collate([Example.of([0, 0], first_target=2, condition=condition)], device)
    batch.targets.lengths.zero_()
    return batch


def group_by_length(examples: Sequence[Example], max_rows: int) -> list[list[int]]:
    """The examples' indices, cut into micro-batches of similar length."""
    groups: list[list[int]] = []
    lengths: list[int] = []  # of the last group, longest first
    for index in sorted(range(len(examples)), key=lambda index: -len(examples[index])):
        lengths.append(len(examples[index]))
        padding = 1 - sum(lengths) / (len(lengths) * lengths[0])
        if not groups or len(lengths) > max_rows or padding >= MAX_PADDING:
            groups.append([])
            lengths = lengths[-1:]
        groups[-1].append(index)
    return groups


def collate(examples: Sequence[Example], device: torch.device) -> Batch:
    """Pad on the right. Attention looks only left, so no real token ever sees the padding."""
    lengths = np.array([len(example) for example in examples])
    ids = np.zeros((len(examples), lengths.max() + 1), np.int64)
    is_target = np.zeros(ids.shape, bool)
    for row, example in enumerate(examples):
        ids[row, : len(example.ids)] = example.ids
        is_target[row, : len(example.ids)] = example.is_target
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
    for row, condition in enumerate(conditions):
        vectors[row, : len(condition)], mask[row, : len(condition)] = condition, True
    return Condition(_send(vectors, device), _send(mask, device))


def _send(array: np.ndarray, device: torch.device) -> torch.Tensor:
    tensor = torch.from_numpy(np.ascontiguousarray(array))
    if device.type == "cuda":  # from pinned memory the copy is queued, and the host moves on
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)
