"""Seeded samples of a dataset: the same examples at every call, on every rank."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np

from data import Dataset, Example, Listed, permute


def shuffled(dataset: Dataset, seed: int = 0) -> Iterator[Example]:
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


@dataclass
class Subset:
    """Some of a dataset's examples, read only when asked for."""

    dataset: Dataset
    indices: np.ndarray
    shortened: bool = False  # each then ends after a third of its targets

    def __len__(self) -> int:
        return len(self.indices)

    def examples(self, indices: np.ndarray, seeds: np.ndarray | None = None) -> list[Example]:
        examples = self.dataset.examples(self.indices[indices], seeds)
        return list(map(_first_third, examples)) if self.shortened else examples


def _first_third(example: Example) -> Example:
    counted = example.is_target.cumsum()
    keep = slice(max(2, np.searchsorted(counted, counted[-1] / 3) + 1))
    return Example(example.ids[keep], example.is_target[keep], example.condition)
