"""Curriculum learning (Bengio et al. 2009): choose what to train on by how hard it is.

A curriculum has three parts:

    a measure of difficulty   ranks the examples from easy to hard: `rarity`, `entropy` or `loss`
    the pools                 say which part of that ranking each stage may sample from
    the pacing                says which stage a step is in: here ten stages of equal length

So a stage sorts the examples, slices its pool out of that ranking, and samples from the pool with
the shuffle of data.py. In docs/performance.md's studies, no curriculum has beaten a plain shuffle.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from batches import Batcher, predictions
from data import Example, Mixture, Sampler, endless_shuffle
from model import GPT

# The measures of difficulty. They leave out an example's first token, which is never predicted.


def rarity(example: Example, token_counts: np.ndarray, n_tokens: int) -> float:
    """Text is hard if its tokens are rare in the corpus: the median of 1 / a token's frequency."""
    return float(np.median(n_tokens / token_counts[example.ids[1:]]))


def entropy(example: Example) -> float:
    """Text is hard if it does not repeat itself: the entropy of its own tokens, scaled so that it
    is 1 if they are all equally frequent, and 0 if there is only one."""
    _, counts = np.unique(example.ids[1:], return_counts=True)
    p = counts / counts.sum()
    return sum(-p * np.log(p)) / np.log(max(len(p), 2))


@torch.no_grad()
def loss(examples: Sequence[Example], model: GPT, batcher: Batcher) -> np.ndarray:
    """Text is hard if the model predicts it badly: each example's mean cross-entropy. Unlike the
    other two, this changes as the model learns."""
    totals = np.zeros(len(examples))
    for logits, targets, owners in predictions(model, examples, batcher, exact=False):
        losses = F.cross_entropy(logits, targets, reduction="none")
        np.add.at(totals, owners, losses.cpu().numpy())  # each target's loss goes to its example
    return totals / [max(1, example.is_target.sum()) for example in examples]


# The pools: for each stage, a range of percentiles, where 0 is the easiest and 100 the hardest.
STAGES = 10
POOLS = {
    # Begin with the easiest fifth, and let harder examples in.
    "curriculum": [(0, top) for top in (20, 20, 40, 40, 60, 60, 80, 80, 100, 100)],
    # Begin with the hardest fifth, and let easier examples in.
    "anticurriculum": [(low, 100) for low in (80, 80, 60, 60, 40, 40, 20, 20, 0, 0)],
    # Take one fifth after another, and never return to an easier one.
    "sequential": [(low, low + 20) for low in (0, 0, 20, 20, 40, 40, 60, 60, 80, 80)],
    # Slide a window of one fifth, so that each stage overlaps the one before.
    "hybrid": [(low, low + 20) for low in (0, 10, 20, 30, 40, 50, 60, 70, 80, 80)],
}


def pool_of(ranking: np.ndarray, low: int, high: int) -> np.ndarray:
    """The slice from `low` to `high` percent of a ranking. It is never empty."""
    start = len(ranking) * low // 100
    stop = len(ranking) * high // 100
    return ranking[start : max(stop, start + 1)]


@dataclass(kw_only=True)
class Curriculum(Sampler):
    """A sampler that sorts the examples, slices out a stage's pool, and samples from that."""

    pools: Sequence[tuple[int, int]]  # one of POOLS
    paced_steps: int  # how long the stages take together; later steps sample from everything
    difficulty: Callable[[np.ndarray], np.ndarray]  # one of the measures, for examples' indices
    ranks_again: bool = False  # at each stage, for a difficulty that changes as the model learns

    def __post_init__(self) -> None:
        super().__post_init__()
        self.ranking = np.empty(0, np.int64)  # examples' indices, from easy to hard
        self.ranked_stage = -1
        # Ranking a whole large corpus would take longer than training on a part of it. So a stage
        # ranks only five times the examples that it needs: enough for a pool of one fifth.
        self.enough = 5 * math.ceil(self.paced_steps / STAGES) * self.batch_size
        self.n_ranked = min(self.enough, len(self.dataset))

    def indices(self, step: int) -> np.ndarray:
        stage = min(step * STAGES // self.paced_steps, STAGES)  # the pacing
        if stage < STAGES and self._is_stale(stage):
            self.ranking = self.sort(stage)
            self.ranked_stage = stage
        # Each stage begins a new shuffle, which its first step seeds.
        first_step = math.ceil(stage * self.paced_steps / STAGES)
        return self.sample(stage, self.places(step - first_step), [self.seed, first_step])

    def sort(self, stage: int) -> np.ndarray:
        """This stage's candidates, from easy to hard."""
        indices = self.candidates(stage, self.n_ranked, range(len(self.dataset)))
        return indices[np.argsort(self.difficulty(indices), kind="stable")]

    def sample(self, stage: int, places: np.ndarray, seed: list[int]) -> np.ndarray:
        """The examples at these places in a shuffle of the stage's pool."""
        if stage == STAGES:  # the curriculum is over
            return endless_shuffle(places, len(self.dataset), [*seed, 0])
        pool = pool_of(self.ranking, *self.pools[stage])
        return pool[endless_shuffle(places, len(pool), [*seed, 0])]

    def candidates(self, stage: int, n: int, among: range) -> np.ndarray:
        """The next n examples of a shuffle, so on a large corpus no two stages share one."""
        chosen = endless_shuffle(stage * n + np.arange(n), len(among), [self.seed, among.start])
        return among.start + np.sort(chosen)

    def _is_stale(self, stage: int) -> bool:
        """One ranking serves all stages if it has every example, and the measure is a fixed one."""
        if len(self.ranking) != self.n_ranked:
            return True
        is_whole = self.n_ranked == len(self.dataset)
        return stage != self.ranked_stage and (self.ranks_again or not is_whole)

    # A ranking by loss came from weights that have moved on since, so a checkpoint has to keep it.

    def state_dict(self) -> dict[str, Any]:
        return {"ranking": torch.from_numpy(self.ranking), "ranked_stage": self.ranked_stage}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.ranking = state["ranking"].numpy()
        self.ranked_stage = state["ranked_stage"]


# That was a curriculum. The rest is for sources that are mixed by weight.


@dataclass(kw_only=True)
class MixedCurriculum(Curriculum):
    """Each source has its own part of the ranking, and its own pool, so that the mix stays."""

    weights: Sequence[float]

    def __post_init__(self) -> None:
        super().__post_init__()
        self.mix = Mixture(self.sources, self.batch_size, weights=self.weights)
        shares = self.enough * self.mix.turns // self.mix.turns.sum()
        self.sizes = shares.clip(1, list(map(len, self.sources)))  # of the parts
        self.n_ranked = self.sizes.sum()

    def sort(self, stage: int) -> np.ndarray:
        parts = map(partial(self.candidates, stage), self.sizes, self.mix.ranges)
        indices = np.concatenate(list(parts))
        owners = np.repeat(np.arange(len(self.sizes)), self.sizes)
        return indices[np.lexsort((self.difficulty(indices), owners))]  # by source first

    def sample(self, stage: int, places: np.ndarray, seed: list[int]) -> np.ndarray:
        if stage == STAGES:
            return self.mix.sample(self.mix.ranges, places, seed)
        parts = np.split(self.ranking, self.sizes.cumsum()[:-1])
        return self.mix.sample([pool_of(part, *self.pools[stage]) for part in parts], places, seed)
