"""How well a model predicts text that it has not seen.

Everything is first a sum: over targets, then over blocks of examples, then over ranks. Means are
taken once, at the end, so neither batching nor the number of ranks can change them.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from batches import Batch, Batcher
from config import Settings
from core.console import StatusLine
from data import Data, Dataset, fixed_sample
from devices import Machine, fitting_tokens
from errors import UserError
from loss import chunk_size
from model import GPT
from tokenizer import Tokenizer

# The columns of a table of sums. EXACT counts examples that greedy decoding would reproduce.
LOSS, TOKENS, BYTES, TOP1, TOP5, EXAMPLES, EXACT = range(7)
VALIDATION = ["val_loss", "val_perplexity", "val_bits_per_byte", "val_top1", "val_top5"]


def block_sums(
    model: GPT,
    tokenizer: Tokenizer,
    dataset: Dataset,
    machine: Machine,
    batcher: Batcher,
    blocks: int = 1,
    tick: Callable[[float], None] = lambda done: None,
    end_token: bool = True,  # whether it counts as a target
    rough: bool = False,  # the logits too may be in 16 bits, as in training
) -> np.ndarray:
    """Sums (blocks, 7) over equal runs of the dataset. Every rank calls `tick` equally often."""
    sums = np.zeros((blocks, 7))
    round_size = batcher.most * machine.world
    with machine.evaluating(model):
        for start in range(0, len(dataset), round_size):
            tick(start / len(dataset))
            indices = np.arange(start, min(start + round_size, len(dataset)))
            indices = indices[machine.rank :: machine.world]
            examples = dataset.examples(indices) if len(indices) else []
            for group in batcher.groups(examples):
                batch = batcher.collate([examples[member] for member in group])
                block = indices[group] * blocks // len(dataset)
                found = _sequence_sums(model, tokenizer, batch, end_token, rough)
                np.add.at(sums, block, found[: len(group)])
    return machine.sum(sums)


def _sequence_sums(
    model: GPT, tokenizer: Tokenizer, batch: Batch, end_token: bool, rough: bool
) -> np.ndarray:
    B, T = batch.ids.shape
    targets = batch.targets
    x = targets.select(model.transform(batch.ids, batch.condition)[0])
    size = chunk_size(model.config.vocab_size, x.device)
    losses, rivals = [], []
    for chunk, right in zip(x.split(size), targets.ids.split(size), strict=True):
        logits = model.logits(chunk).float() if rough else model.exact_logits(chunk)
        losses.append(F.cross_entropy(logits, right, reduction="none"))
        # How many tokens score as high or higher: counted, since a sort would cost far more.
        rivals.append(logits.ge_(logits.gather(1, right[:, None])).sum(dim=1) - 1)
    by_target = torch.cat(losses), torch.cat(rivals), targets.ids, targets.positions // T
    loss, above, ids, owners = (values.cpu().numpy() for values in by_target)

    def by_sequence(values: np.ndarray) -> np.ndarray:
        return np.bincount(owners, values, minlength=B)

    # The closing token need not be right, but an example that was cut before it cannot match.
    closing = ids == tokenizer.end
    exact = (by_sequence((above > 0) & ~closing) == 0) & (by_sequence(closing) > 0)
    columns = loss, np.ones(len(ids)), tokenizer.byte_lengths[ids], above < 1, above < 5
    counted = ~closing | end_token
    return np.stack([*(by_sequence(c * counted) for c in columns), np.ones(B), exact], axis=1)


def means(sums: np.ndarray) -> dict[str, float]:
    total = sums.sum(axis=0).tolist()
    loss = total[LOSS] / total[TOKENS]
    return {
        "loss": loss,
        "perplexity": math.exp(min(loss, 700)),  # beyond that, a float overflows
        "bits_per_byte": total[LOSS] / math.log(2) / max(total[BYTES], 1),
        "top1": total[TOP1] / total[TOKENS],
        "top5": total[TOP5] / total[TOKENS],
    }


class Evaluation(NamedTuple):
    """A recipe's own scores. At each validation, every rank computes them with the whole model."""

    names: Sequence[str]
    compute: Callable[[GPT, Machine], dict[str, float]]


class Validation:
    """Scores a model while it trains, always on the same sample of the held-out data."""

    def __init__(
        self,
        data: Data,
        plan: Settings,
        machine: Machine,
        batcher: Batcher,
        evaluation: Evaluation | None,
    ) -> None:
        self.tokenizer, self.machine, self.batcher = data.tokenizer, machine, batcher
        self.evaluation = evaluation or Evaluation([], lambda model, machine: {})
        if plan.best not in (names := [*VALIDATION, *self.evaluation.names]):
            raise UserError(f"--best {plan.best} is not among {', '.join(names)}")
        self.sample = fixed_sample(data.val, plan.val_tokens)
        if not len(self.sample):
            raise UserError(f"--val-tokens {plan.val_tokens} holds no target; raise it")

    def scores(self, model: GPT, status: StatusLine) -> dict[str, float]:
        sums = block_sums(
            model, self.tokenizer, self.sample, self.machine, self.batcher,
            tick=lambda done: status.show(f"validating  {done:.0%}", done),
        )  # fmt: skip
        found = {f"val_{name}": value for name, value in means(sums).items()}
        if math.isfinite(found["val_loss"]):  # else the run has diverged, and is about to end
            with self.machine.evaluating(model):
                found |= self.evaluation.compute(model, self.machine)
        return found


def scoring_batcher(model: GPT, machine: Machine, micro_batch: int = 0) -> Batcher:
    """Outside a run: `micro_batch` sequences at once, or else as many as fit."""
    context, tokens = model.config.context, fitting_tokens(model, machine)
    if micro_batch:
        return Batcher(micro_batch, context, machine.device)
    return Batcher(4 * (tokens // context), context, machine.device, tokens)
