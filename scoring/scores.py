"""How well a model predicts text that it has not seen.

Everything is first a sum: over targets, then over blocks of examples, then over ranks. Means are
taken once, at the end, so neither batching nor the number of ranks can change them.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from batches import Batch, Batcher
from data import Dataset
from devices import Machine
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
    micro_batch: int,
    blocks: int = 1,
    tick: Callable[[float], None] = lambda done: None,
    end_token: bool = True,  # whether it counts as a target
    rough: bool = False,  # the logits too may be in 16 bits, as in training
) -> np.ndarray:
    """Sums (blocks, 7) over equal runs of the dataset. Every rank calls `tick` equally often."""
    sums = np.zeros((blocks, 7))
    batcher = Batcher(micro_batch, model.config.context, machine.device)
    round_size = micro_batch * machine.world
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
    x = batch.targets.select(model.transform(batch.ids, batch.condition)[0])
    size = chunk_size(model.config.vocab_size, x.device)
    losses, rivals = [], []
    for chunk, right in zip(x.split(size), batch.targets.ids.clamp(min=0).split(size), strict=True):
        # GPT-2's logits lie near -100, where bf16 moves in steps of 0.5.
        with nullcontext() if rough else torch.autocast(x.device.type, enabled=False):
            logits = model.logits(chunk.float()).float()
        losses.append(F.cross_entropy(logits, right, reduction="none"))
        # How many tokens score as high or higher: counted, since a sort would cost far more.
        rivals.append(logits.ge_(logits.gather(1, right[:, None])).sum(dim=1) - 1)
    (B, T), targets = batch.ids.shape, batch.targets
    by_target = torch.cat(losses), torch.cat(rivals), targets.ids, targets.positions // T
    real = targets.real.cpu()
    loss, above, ids, owners = (values.cpu()[real].numpy() for values in by_target)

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


def check_best(best: str, own_scores: Sequence[str] = ()) -> None:
    if best not in (names := [*VALIDATION, *own_scores]):
        raise UserError(f"--best {best} is not among {', '.join(names)}")


def step_means(sums: dict[str, torch.Tensor], machine: Machine) -> dict[str, Any]:
    """A training step's sums over all ranks: losses per target, and experts' loads as shares."""
    totals = {name: machine.sum(value.tolist()) for name, value in sums.items()}
    load, targets = totals.pop("expert_load", None), max(1, int(totals.pop("targets")))
    found: dict[str, Any] = {name: float(total) / targets for name, total in totals.items()}
    if load is not None:
        found["expert_load"] = (load / load.sum(axis=1, keepdims=True)).round(4).tolist()
    return found


def standard_error(losses: np.ndarray, tokens: np.ndarray) -> float | None:
    """The error of sum(losses) / sum(tokens), from how much the blocks disagree.

    Neighbouring tokens are far from independent; long blocks nearly are. Given the blocks'
    differences between two models, this is the paired error, in which the text's own ups and downs
    have cancelled.
    """
    n = len(losses)
    if n < 2:
        return None
    residuals = losses - tokens * losses.sum() / tokens.sum()
    return float(np.sqrt(n / (n - 1) * (residuals**2).sum()) / tokens.sum())
