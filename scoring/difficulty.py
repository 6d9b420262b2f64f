"""How hard each example is, by its tokens or by the model's loss. A curriculum ranks by that."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from batches import Batcher
from core import scores
from core.watch import Progress
from curriculum import STAGES, Order
from data import Dataset, Example
from model import GPT

Tick = Callable[[float], None]  # is told the share of some work that is done


def rank_examples(order: Order, model: GPT, batcher: Batcher, progress: Progress) -> None:
    """Sort the stage's candidates. After Ctrl-C, the order is left as it was."""
    plan, machine = progress.plan, progress.machine

    def tick(done: float) -> None:
        if progress.is_stopped():
            raise InterruptedError
        progress.show(f"ranking the examples  {done:.0%}", done)

    def difficulty(indices: np.ndarray) -> np.ndarray:
        if measure := {"rarity": rarity, "entropy": entropy}.get(plan.difficulty):
            return measure(Subset(order.dataset, indices), tick)
        # Scoring a token costs a third of training on it, and must not outweigh the stage.
        draws = plan.paced_steps * plan.batch_size / STAGES
        dataset = Subset(order.dataset, indices, shortened=len(indices) > 2 * draws)
        sums = scores.block_sums(
            machine.whole_model(model), progress.data.tokenizer, dataset, machine, batcher,
            blocks=len(dataset), tick=tick, rough=True,
        )  # fmt: skip
        return sums[:, scores.LOSS] / sums[:, scores.TOKENS].clip(min=1)

    with suppress(InterruptedError):
        order.sort(progress.step, difficulty)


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
