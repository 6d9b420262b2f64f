"""How hard each example is, from its tokens alone. A curriculum ranks the examples by that."""

from collections.abc import Callable, Iterator

import numpy as np

from data import Dataset

Tick = Callable[[float], None]  # is told the share of some work that is done


def rarity(dataset: Dataset, tick: Tick) -> np.ndarray:
    """For each example, the median over its tokens of 1 / (the token's share of the dataset)."""
    counts = np.zeros(0, np.int64)
    for _, ids, _ in _flat_chunks(dataset, lambda done: tick(done / 4)):
        found = np.bincount(ids, minlength=len(counts))
        counts = found + np.pad(counts, (0, len(found) - len(counts)))
    medians = []
    for owners, ids, lengths in _flat_chunks(dataset, lambda done: tick((1 + 3 * done) / 4)):
        values = counts.sum() / counts[ids]
        values = values[np.lexsort((values, owners))]  # sorted within each example
        starts = np.cumsum(lengths) - lengths
        medians.append((values[starts + (lengths - 1) // 2] + values[starts + lengths // 2]) / 2)
    return np.concatenate(medians)


def entropy(dataset: Dataset, tick: Tick) -> np.ndarray:
    """For each example, the entropy of its tokens: 1 if all are equally frequent, 0 if all one."""
    scores = []
    for owners, ids, lengths in _flat_chunks(dataset, tick):
        pairs, counts = np.unique(owners << 32 | ids, return_counts=True)  # (example, token) pairs
        pair_owners = pairs >> 32
        p = counts / lengths[pair_owners]
        distinct = np.bincount(pair_owners)
        scores.append(np.bincount(pair_owners, -p * np.log(p)) / np.log(np.maximum(distinct, 2)))
    return np.concatenate(scores)


def _flat_chunks(dataset: Dataset, tick: Tick) -> Iterator[tuple[np.ndarray, ...]]:
    """A thousand examples at a time: each token's example, the tokens, the examples' lengths.

    An example's first token is left out: it is the start token, or the window before's last.
    """
    for start in range(0, len(dataset), 1000):
        tick(start / len(dataset))
        examples = dataset.examples(np.arange(start, min(start + 1000, len(dataset))))
        lengths = np.array([len(example) for example in examples])
        owners = np.repeat(np.arange(len(examples)), lengths)
        yield owners, np.concatenate([example.ids[1:] for example in examples]), lengths
