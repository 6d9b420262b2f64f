"""Which examples a step draws: a function of the seed and the step's number.

The sources share the draws by weight. Within a source, a curriculum narrows the draws to a pool of
examples, ranked from easy to hard (Bengio et al. 2009), and a seeded shuffle picks from the pool.
Only a ranking by the model's loss depends on earlier steps, so a checkpoint needs to keep no more.
"""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from config import Settings
from data import Dataset, Example, Joined
from shuffle import Mix, draw

STAGES = 10
# Each stage's pool, as a range of percentiles of difficulty.
POOLS = {
    "curriculum": [(0, top) for top in (20, 20, 40, 40, 60, 60, 80, 80, 100, 100)],
    "anticurriculum": [(low, 100) for low in (80, 80, 60, 60, 40, 40, 20, 20, 0, 0)],
    "sequential": [(low, low + 20) for low in (0, 0, 20, 20, 40, 40, 60, 60, 80, 80)],
    "hybrid": [(low, low + 20) for low in (0, 10, 20, 30, 40, 50, 60, 70, 80, 80)],
}


class Order:
    def __init__(self, sources: Sequence[Dataset], settings: Settings) -> None:
        self.dataset = Joined(sources if settings.weights else [Joined(sources)])
        self.sizes = np.diff(self.dataset.starts)
        self.settings = settings
        self.paced_steps = 0 if settings.curriculum == "noop" else settings.paced_steps
        self.ranking = np.empty(0, np.int64)  # each source's indices, from easy to hard
        self.ranked_stage = -1
        self.mix = Mix(settings.weights or [1.0])

    def stage(self, step: int) -> int | None:
        """None when the step draws from everything: with no curriculum, or after it."""
        return step * STAGES // self.paced_steps if step < self.paced_steps else None

    def indices(self, step: int) -> np.ndarray:
        """The step's whole batch, over all ranks, as indices into `self.dataset`."""
        stage, size = self.stage(step), self.settings.batch_size
        # Each stage counts its draws afresh, and so does the part after the last stage.
        first_step = math.ceil(self.paced_steps * (STAGES if stage is None else stage) / STAGES)
        owners, draws_so_far = self.mix.share((step - first_step) * size + np.arange(size))
        indices = np.empty(size, np.int64)
        for source in np.unique(owners):
            low, high = self._pool(stage, int(self.sizes[source]))
            seed = [self.settings.seed, first_step, source]
            places = draw(draws_so_far[owners == source], high - low, seed)
            indices[owners == source] = self.dataset.starts[source] + low + places
        return indices if stage is None else self.ranking[indices]

    def examples(self, step: int, rank: int = 0, world: int = 1) -> list[Example]:
        """One rank's share of the step. An example's seed goes with its place in the batch."""
        indices = self.indices(step)
        seeds = np.random.SeedSequence([self.settings.seed, step]).generate_state(len(indices))
        return self.dataset.examples(indices[rank::world], seeds[rank::world])

    def needs_ranking(self, step: int) -> bool:
        stage = self.stage(step)
        if stage is None:
            return False
        if self.settings.difficulty == "loss":  # what is hard changes as the model learns
            return stage != self.ranked_stage
        return len(self.ranking) == 0

    def make_ranking(self, step: int, model_losses: Callable[[Dataset], np.ndarray]) -> None:
        by = {"rarity": rarity, "entropy": entropy, "loss": model_losses}[self.settings.difficulty]
        difficulty = by(self.dataset)
        sources = np.repeat(np.arange(len(self.sizes)), self.sizes)
        self.ranking = np.lexsort((difficulty, sources))
        self.ranked_stage = self.stage(step) or 0

    def _pool(self, stage: int | None, n: int) -> tuple[int, int]:
        low, high = (0, 100) if stage is None else POOLS[self.settings.curriculum][stage]
        return n * low // 100, max(n * high // 100, n * low // 100 + 1)


def rarity(dataset: Dataset) -> np.ndarray:
    """For each example, the median over its tokens of 1 / (the token's share of the dataset)."""
    counts = np.zeros(0, np.int64)
    for _, ids, _ in _flat_chunks(dataset):
        found = np.bincount(ids, minlength=len(counts))
        counts = found + np.pad(counts, (0, len(found) - len(counts)))
    medians = []
    for rows, ids, lengths in _flat_chunks(dataset):
        values = counts.sum() / counts[ids]
        values = values[np.lexsort((values, rows))]  # sorted within each example
        starts = np.cumsum(lengths) - lengths
        medians.append((values[starts + (lengths - 1) // 2] + values[starts + lengths // 2]) / 2)
    return np.concatenate(medians)


def entropy(dataset: Dataset) -> np.ndarray:
    """For each example, the entropy of its tokens: 1 if all are equally frequent, 0 if all one."""
    scores = []
    for rows, ids, lengths in _flat_chunks(dataset):
        pairs, counts = np.unique(rows << 32 | ids, return_counts=True)  # (example, token) pairs
        owners = pairs >> 32
        p = counts / lengths[owners]
        distinct = np.bincount(owners)
        scores.append(np.bincount(owners, -p * np.log(p)) / np.log(np.maximum(distinct, 2)))
    return np.concatenate(scores)


def _flat_chunks(dataset: Dataset) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """A thousand examples at a time: each token's example, the tokens, the examples' lengths.

    An example's first token is left out: it is the start token, or the window before's last.
    """
    for start in range(0, len(dataset), 1000):
        examples = dataset.examples(np.arange(start, min(start + 1000, len(dataset))))
        lengths = np.array([len(example) for example in examples])
        rows = np.repeat(np.arange(len(examples)), lengths)
        yield rows, np.concatenate([example.ids[1:] for example in examples]), lengths
