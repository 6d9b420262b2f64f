"""Score a model while it trains: on a fixed sample of held-out data, and for a curriculum."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from config import Plan
from curriculum import STAGES
from data import Data, Dataset, Joined
from devices import Machine
from errors import Diverged, UserError
from model import GPT
from scoring import scores
from scoring.difficulty import Tick, entropy, rarity
from support import parallel
from support.console import say
from support.progress import Watch
from support.samples import Subset, fixed_sample


class Evaluation(NamedTuple):
    """A recipe's own scores. At each validation, every rank computes them with the whole model."""

    names: Sequence[str]
    compute: Callable[[GPT, Machine], dict[str, float]]


@dataclass
class Validator:
    """Every rank must call its methods together."""

    model: GPT
    data: Data
    plan: Plan
    machine: Machine
    watch: Watch
    evaluation: Evaluation | None = None

    def __post_init__(self) -> None:
        self.sample = fixed_sample(self.data.val, self.plan.val_tokens)
        if not len(self.sample):
            raise UserError(f"--val-tokens {self.plan.val_tokens} holds no target; raise it")

    def metrics(self, step: int) -> dict[str, float]:
        model = parallel.unsharded(self.model, self.machine.device)
        means = scores.means(self._sums(model, self.sample, 1, self.watch.scoring))
        if not math.isfinite(means["loss"]):
            raise Diverged(step)
        found = {f"val_{name}": value for name, value in means.items()}
        if self.evaluation:
            machine = replace(self.machine, before_exchange=self.watch.stop_if_asked)
            with machine.evaluating(model), self.watch.stoppable(model.wte):
                found |= self.evaluation.compute(model, machine)
        say(f"step {step}  " + "  ".join(f"{name} {x:.4g}" for name, x in found.items()))
        return found

    def difficulties(self, indices: np.ndarray) -> np.ndarray:
        plan, dataset = self.plan, Subset(Joined(self.data.train), indices)
        if measure := {"rarity": rarity, "entropy": entropy}.get(plan.difficulty):
            return measure(dataset, self.watch.ranking)
        # Scoring a token costs a third of training on it, and must not outweigh the stage.
        draws = plan.paced_steps * plan.batch_size / STAGES
        dataset.shortened = plan.rules > 1 and len(indices) > 2 * draws
        model = parallel.unsharded(self.model, self.machine.device)
        sums = self._sums(model, dataset, len(dataset), self.watch.ranking, rough=plan.rules > 1)
        return sums[:, scores.LOSS] / sums[:, scores.TOKENS].clip(min=1)

    def _sums(
        self, model: GPT, dataset: Dataset, blocks: int, tick: Tick, rough: bool = False
    ) -> np.ndarray:
        tokenizer, machine, size = self.data.tokenizer, self.machine, self.plan.micro_batch
        return scores.block_sums(
            model, tokenizer, dataset, machine, size, blocks, tick, rough=rough
        )
