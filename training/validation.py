"""Score a model while it trains, always on the same sample of the held-out data."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from batches import Batcher
from data import Data, fixed_sample
from devices import Machine
from errors import UserError
from model import GPT
from plan import Plan
from training import scores

# The metrics that every validation gives, and for each whether lower is better.
LOWER_IS_BETTER = {
    "val_loss": True,
    "val_perplexity": True,
    "val_bits_per_byte": True,
    "val_top1": False,
    "val_top5": False,
}


class Evaluation(NamedTuple):
    """Metrics of your own. At each validation, every rank computes them with the whole model."""

    names: Sequence[str]
    compute: Callable[[GPT, Machine], dict[str, float]]
    lower_is_better: Mapping[str, bool] = {}  # --best can name only a metric that is in here


class Validation:
    def __init__(
        self,
        data: Data,
        plan: Plan,
        machine: Machine,
        batcher: Batcher,
        evaluation: Evaluation | None,
    ) -> None:
        self.tokenizer = data.tokenizer
        self.machine = machine
        self.batcher = batcher
        self.evaluation = evaluation or Evaluation([], lambda model, machine: {})
        directions = {**LOWER_IS_BETTER, **self.evaluation.lower_is_better}
        if plan.best not in directions:
            raise UserError(
                f"--best {plan.best} is not among {', '.join(directions)}. A metric of your own "
                "must say whether lower is better: in its Evaluation's lower_is_better, or in "
                "LOWER_IS_BETTER of training/validation.py"
            )
        self.lower_is_better = directions[plan.best]
        self.sample = fixed_sample(data.val, plan.val_tokens)
        if not len(self.sample):
            raise UserError(f"--val-tokens {plan.val_tokens} holds no target; raise it")

    def metrics(self, model: GPT, tick: scores.Tick) -> dict[str, float]:
        totals = scores.score(model, self.tokenizer, self.sample, self.machine, self.batcher, tick)
        found = {f"val_{name}": value for name, value in totals.means(self.machine).items()}
        if math.isfinite(found["val_loss"]):  # else the run has diverged, and is about to end
            with self.machine.evaluating(model):
                found |= self.evaluation.compute(model, self.machine)
        return found
