"""Seeded samples of a dataset: the same examples at every call, on every rank."""

from collections.abc import Iterator
from itertools import islice

import numpy as np

from data import Dataset, Example, Listed, permute


def shuffled(dataset: Dataset, seed: int = 0) -> Iterator[Example]:
    for start in range(0, len(dataset), 64):
        places = np.arange(start, min(start + 64, len(dataset)))
        yield from dataset.examples(permute(places, len(dataset), [seed]))


def sample_lengths(dataset: Dataset) -> np.ndarray:
    return np.array([len(example) for example in islice(shuffled(dataset), 128)])


def fixed_sample(dataset: Dataset, max_tokens: int, seed: int = 0) -> Listed:
    """Randomly chosen examples with at most `max_tokens` positions, the same at every call."""
    chosen: list[Example] = []
    for example in shuffled(dataset, seed):
        if len(example) > max_tokens:
            keep = slice(max_tokens + 1)
            if not chosen and example.is_target[keep].any():  # part of one is better than none
                chosen = [Example(example.ids[keep], example.is_target[keep], example.condition)]
            break
        chosen.append(example)
        max_tokens -= len(example)
    return Listed(chosen)
