"""Which examples a step draws: a function of the seed and the step's number.

Without options, that is the step's stretch of a shuffle of all examples. With weights, the sources
first share out the draws. A curriculum narrows each source to a pool of examples, ranked from easy
to hard (Bengio et al. 2009), and the shuffle picks from the pool. Only a ranking by the model's
loss depends on earlier steps, so a checkpoint needs to keep no more than that.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from data import Dataset, Example, Joined, draw

STAGES = 10
# Each stage's pool, as a range of percentiles of difficulty.
POOLS = {
    "curriculum": [(0, top) for top in (20, 20, 40, 40, 60, 60, 80, 80, 100, 100)],
    "anticurriculum": [(low, 100) for low in (80, 80, 60, 60, 40, 40, 20, 20, 0, 0)],
    "sequential": [(low, low + 20) for low in (0, 0, 20, 20, 40, 40, 60, 60, 80, 80)],
    "hybrid": [(low, low + 20) for low in (0, 10, 20, 30, 40, 50, 60, 70, 80, 80)],
}


@dataclass
class Order:
    sources: Sequence[Dataset]
    batch_size: int
    seed: int = 0
    weights: Sequence[float] = ()  # each source's share of the draws
    curriculum: str = "noop"
    by_loss: bool = False  # the model learns, so each stage needs a new ranking
    paced_steps: int = 0  # how many steps the curriculum's stages take together
    opening: Sequence[Example] = ()  # what the first steps take instead

    def __post_init__(self) -> None:
        self.dataset = Joined(self.sources)
        # Without weights all the sources count as one, so that every example is drawn as often.
        self.starts = self.dataset.starts if self.weights else np.array([0, len(self.dataset)])
        self.mix = Mix(self.weights or [1.0])
        if self.curriculum == "noop":
            self.paced_steps = 0
        self.sizes = np.diff(self.starts)
        # A stage ranks five times its draws from each source: enough for a pool of 20%.
        turns = self.mix.turns
        enough = 5 * math.ceil(self.paced_steps / STAGES) * self.batch_size * turns // turns.sum()
        self.n_ranked = enough.clip(1, self.sizes)
        self.ranking = np.empty(0, np.int64)  # each source's candidates, from easy to hard
        self.ranked_stage = -1

    def examples(self, step: int, rank: int = 0, world: int = 1) -> list[Example]:
        """One rank's share of the step. An example's seed goes with its place in the batch."""
        if (stop := (step + 1) * self.batch_size) <= len(self.opening):
            return list(self.opening[stop - self.batch_size + rank : stop : world])
        indices = self.indices(step)
        seeds = np.random.SeedSequence([self.seed, step]).generate_state(len(indices))
        return self.dataset.examples(indices[rank::world], seeds[rank::world])

    def indices(self, step: int) -> np.ndarray:
        """The step's whole batch, over all ranks, as indices into `self.dataset`."""
        # Number the draws, from the step where the present pool came into use (else from step 0).
        stage = self.stage(step)
        first_step = math.ceil(self.paced_steps * (STAGES if stage is None else stage) / STAGES)
        draws = (step - first_step) * self.batch_size + np.arange(self.batch_size)
        # Give each draw to a source, whose nth draw takes the nth entry of its shuffled pool.
        sources, nth = self.mix.share(draws)
        indices = np.empty(self.batch_size, np.int64)
        for source in np.unique(sources):
            pool, own = self._pool(stage, source), sources == source
            indices[own] = pool.start + draw(nth[own], len(pool), [self.seed, first_step, source])
        return indices if stage is None else self.ranking[indices]

    def stage(self, step: int) -> int | None:
        """None when the step draws from everything: with no curriculum, or after it."""
        return step * STAGES // self.paced_steps if step < self.paced_steps else None

    def needs_sorting(self, step: int) -> bool:
        stage, n = self.stage(step), self.n_ranked.sum()
        stale = stage != self.ranked_stage and (self.by_loss or n < len(self.dataset))
        return stage is not None and (stale or len(self.ranking) != n)

    def sort(self, step: int, difficulty: Callable[[np.ndarray], np.ndarray]) -> None:
        """Sort the stage's candidates. They are the next of a shuffle, so on a large corpus no two
        stages share an example. `difficulty` scores indices: by the model's loss, say."""
        stage, parts = self.stage(step) or 0, []
        for start, size, n in zip(self.starts, self.sizes, self.n_ranked, strict=False):
            parts.append(start + draw(stage * n + np.arange(n), int(size), [self.seed, start]))
        candidates = np.sort(np.concatenate(parts))
        sources = np.repeat(np.arange(len(parts)), self.n_ranked)
        self.ranking = candidates[np.lexsort((difficulty(candidates), sources))]  # by source first
        self.ranked_stage = stage

    def _pool(self, stage: int | None, source: int) -> range:
        """Places in the ranking, or without a stage in the dataset."""
        if stage is None:
            return range(self.starts[source], self.starts[source + 1])
        start, n = self.n_ranked[:source].sum(), self.n_ranked[source]
        low, high = POOLS[self.curriculum][stage]
        return range(start + n * low // 100, start + max(n * high // 100, n * low // 100 + 1))


class Mix:
    """Shares an endless sequence of draws among sources by weight, with no state to keep.

    The draws go in rounds. Each source has its weight's share of a round's turns, spread evenly
    through the round, so that every batch has about the right mix.
    """

    def __init__(self, weights: Sequence[float]) -> None:
        self.turns = np.ceil(10_000 * np.array(weights) / sum(weights)).astype(np.int64)
        owners = np.repeat(np.arange(len(weights)), self.turns)
        earlier = np.concatenate([np.arange(turns) for turns in self.turns])
        by_time = np.argsort((earlier + 0.5) / self.turns[owners], kind="stable")
        self.owners, self.earlier = owners[by_time], earlier[by_time]

    def share(self, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each draw: its source, and how many draws that source has had before."""
        rounds, turns = np.divmod(numbers, len(self.owners))
        return self.owners[turns], rounds * self.turns[self.owners[turns]] + self.earlier[turns]
