"""Curriculum learning (Bengio et al. 2009): choose what to train on by how hard it is.

A curriculum has three parts:

    a measure of difficulty   ranks the examples from easy to hard: `rarity`, `entropy` or `loss`
    the pools                 say which part of that ranking each stage may sample from
    the pacing                says which stage a step is in: here ten stages of equal length

Within its pool, a stage shuffles as any run does. docs/studies.md has what we measured: so far, no
curriculum has beaten a plain shuffle.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from batches import Batcher, predictions
from data import Example, Sampler, endless_shuffle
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


@dataclass(kw_only=True)
class Curriculum(Sampler):
    """A sampler that paces the steps through the pools. Each source of data has its own ranking."""

    pools: Sequence[tuple[int, int]]  # one of POOLS
    paced_steps: int  # how long the stages take together; later steps sample from everything
    difficulty: Callable[[np.ndarray], np.ndarray]  # one of the measures, for examples' indices
    ranks_again: bool = False  # at each stage, for a difficulty that changes as the model learns

    def __post_init__(self) -> None:
        super().__post_init__()
        self.ranking = np.empty(0, np.int64)  # indices from easy to hard, one source after another
        self.ranked_stage = -1
        # Ranking a whole large corpus would take longer than training on a part of it. So a stage
        # ranks only five times the examples that it needs: enough for a pool of one fifth.
        needed = math.ceil(self.paced_steps / STAGES) * self.batch_size
        enough = 5 * needed * self.mix.turns // self.mix.turns.sum()  # shared by mixing weight
        self.n_ranked = enough.clip(1, list(map(len, self.ranges)))

    def indices(self, step: int) -> np.ndarray:
        """The examples of a step."""
        if step >= self.paced_steps:
            return self.sample(self.ranges, step, first_step=self.paced_steps)
        stage = step * STAGES // self.paced_steps  # the pacing
        if self._is_stale(stage):
            self._rank(stage)

        low, high = self.pools[stage]
        pools = []  # for each source, a range of places in the ranking
        for start, n in zip(self.n_ranked.cumsum() - self.n_ranked, self.n_ranked, strict=True):
            first = n * low // 100
            stop = max(n * high // 100, first + 1)  # a pool is never empty
            pools.append(range(start + first, start + stop))
        first_step = math.ceil(stage * self.paced_steps / STAGES)
        return self.ranking[self.sample(pools, step, first_step)]  # from places to their examples

    def _rank(self, stage: int) -> None:
        """Sort this stage's candidates from easy to hard. They are the next examples of a shuffle,
        so on a large corpus no two stages have one in common."""
        candidates = []
        for source, n in zip(self.ranges, self.n_ranked, strict=True):
            places = stage * n + np.arange(n)
            chosen = endless_shuffle(places, len(source), [self.seed, source.start])
            candidates.append(source.start + np.sort(chosen))
        indices = np.concatenate(candidates)
        sources = np.repeat(np.arange(len(candidates)), self.n_ranked)
        self.ranking = indices[np.lexsort((self.difficulty(indices), sources))]  # by source first
        self.ranked_stage = stage

    def _is_stale(self, stage: int) -> bool:
        """One ranking serves all stages if it has every example, and the measure is a fixed one."""
        if len(self.ranking) != self.n_ranked.sum():
            return True
        is_whole = len(self.ranking) == len(self.dataset)
        return stage != self.ranked_stage and (self.ranks_again or not is_whole)

    # A ranking by loss came from weights that have moved on since, so a checkpoint has to keep it.

    def state_dict(self) -> dict[str, Any]:
        return {"ranking": torch.from_numpy(self.ranking), "ranked_stage": self.ranked_stage}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.ranking = state["ranking"].numpy()
        self.ranked_stage = state["ranked_stage"]
