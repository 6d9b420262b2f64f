"""Score a model while it trains, always on the same sample of the held-out data.

eval_revisions.py explains the metrics. Here the ranks share the work: each sums over its part of
the targets, and means are taken of the sums of all, so that no number of ranks can change them.
They share the scoring of a curriculum's examples in the same way.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

import curriculum
from batches import Batcher, predictions
from data import Data, Dataset, Example, Joined, fixed_sample
from devices import Machine
from errors import UserError
from model import GPT
from plan import Plan
from tokenizer import Tokenizer
from training.parallel import whole_model
from training.setup import fitting_tokens

Tick = Callable[[float], None]  # is told the fraction of some work that is done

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

    def metrics(self, model: GPT, tick: Tick) -> dict[str, float]:
        means = validate(model, self.tokenizer, self.sample, self.machine, self.batcher, tick)
        found = {f"val_{name}": value for name, value in means.items()}
        if math.isfinite(found["val_loss"]):  # else the run has diverged, and is about to end
            with self.machine.evaluating(model):
                found |= self.evaluation.compute(model, self.machine)
        return found


def validate(
    model: GPT,
    tokenizer: Tokenizer,
    dataset: Dataset,
    machine: Machine,
    batcher: Batcher,
    tick: Tick = lambda done: None,
) -> dict[str, float]:
    sums = np.zeros(5)
    with machine.evaluating(model):
        for logits, targets, _ in predict(model, dataset, batcher, machine, tick):
            nats = F.cross_entropy(logits, targets, reduction="sum").item()
            n_bytes = tokenizer.byte_lengths[targets.cpu().numpy()].sum()
            rivals = count_rivals(logits, targets)
            sums += nats, len(targets), n_bytes, (rivals < 1).sum(), (rivals < 5).sum()
    nats, tokens, n_bytes, top1, top5 = machine.sum(sums).tolist()
    return {
        "loss": nats / tokens,
        "perplexity": math.exp(min(nats / tokens, 700)),  # beyond that, a float overflows
        "bits_per_byte": nats / math.log(2) / max(n_bytes, 1),
        "top1": top1 / tokens,
        "top5": top5 / tokens,
    }


def count_rivals(logits: Tensor, targets: Tensor) -> np.ndarray:
    """For each target, how many other tokens score as high or higher. Counting costs far less than
    sorting. This overwrites the logits (n, V)."""
    as_high = logits.ge_(logits.gather(1, targets[:, None]))
    return as_high.sum(dim=1).to("cpu", torch.int32).numpy() - 1


def rounds(
    dataset: Dataset, indices: np.ndarray, size: int, machine: Machine, tick: Tick
) -> Iterator[tuple[np.ndarray, list[Example]]]:
    """This rank's part of the examples at `indices`, `size` at a time, with their places in
    `indices`. Every rank calls `tick` equally often, so `tick` may communicate."""
    for start in range(0, len(indices), size * machine.world):
        tick(start / len(indices))
        stop = min(start + size * machine.world, len(indices))
        places = np.arange(start + machine.rank, stop, machine.world)
        if len(places):
            yield places, dataset.examples(indices[places])


def predict(
    model: GPT, dataset: Dataset, batcher: Batcher, machine: Machine, tick: Tick
) -> Iterator[tuple[Tensor, Tensor, np.ndarray]]:
    """`batches.predictions`, for this rank's part of a whole dataset."""
    everything = np.arange(len(dataset))
    for indices, examples in rounds(dataset, everything, batcher.max_sequences, machine, tick):
        for logits, targets, owners in predictions(model, examples, batcher):
            yield logits, targets, indices[owners]


def scoring_batcher(model: GPT, machine: Machine, micro_batch: int = 0) -> Batcher:
    """Outside a run: `micro_batch` sequences at once, or else as many as fit."""
    context, tokens = model.config.context, fitting_tokens(model, machine)
    if micro_batch:
        return Batcher(micro_batch, context, machine.device)
    return Batcher(4 * (tokens // context), context, machine.device, tokens)


def difficulty(
    plan: Plan,
    data: Data,
    model: GPT,
    machine: Machine,
    batcher: Batcher,
    tick: Tick,
    indices: np.ndarray,
) -> np.ndarray:
    """Of the training examples at `indices`, by the measure that --difficulty names."""

    def chunks(size: int = 1000) -> Iterator[tuple[np.ndarray, list[Example]]]:
        return rounds(Joined(data.train), indices, size, machine, tick)

    found = np.zeros(len(indices))
    if plan.difficulty == "rarity":
        counts = np.zeros(len(data.tokenizer))
        for _, examples in chunks():
            np.add.at(counts, np.concatenate([example.ids[1:] for example in examples]), 1.0)
        counts = machine.sum(counts)
        n_tokens = counts.sum()
        for places, examples in chunks():
            found[places] = [curriculum.rarity(example, counts, n_tokens) for example in examples]
    elif plan.difficulty == "entropy":
        for places, examples in chunks():
            found[places] = list(map(curriculum.entropy, examples))
    else:
        # Scoring a token costs a third of training on it, and must not outweigh the stage.
        is_costly = len(indices) > 2 * plan.paced_steps * plan.batch_size / curriculum.STAGES
        model = whole_model(model)
        with machine.evaluating(model):
            for places, examples in chunks(batcher.max_sequences):
                scored = list(map(_first_third, examples)) if is_costly else examples
                found[places] = curriculum.loss(scored, model, batcher)
    return machine.sum(found)


def _first_third(example: Example) -> Example:
    counted = example.is_target.cumsum()
    keep = slice(max(2, np.searchsorted(counted, counted[-1] / 3) + 1))
    return Example(example.ids[keep], example.is_target[keep], example.condition)
