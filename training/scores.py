"""How well a model predicts text that it has not seen.

Everything is first a sum: over each example's targets, then over the examples and the ranks. Means
are taken once, at the end, so neither batching nor the number of ranks can change them.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from batches import Batcher, predictions
from data import Dataset, Example
from devices import Machine
from model import GPT
from tokenizer import Tokenizer
from training.memory import fitting_tokens

Tick = Callable[[float], None]  # is told the fraction of some work that is done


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


class Totals:
    """Sums over each example's targets, by name. With `end_token` off, that one is no target."""

    def __init__(self, n_examples: int, tokenizer: Tokenizer, end_token: bool = True) -> None:
        self.sums: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(n_examples))
        self.tokenizer = tokenizer
        self.end_token = end_token

    def add(self, losses: Tensor, logits: Tensor, targets: Tensor, owners: np.ndarray) -> None:
        """Add a chunk of `predict`, with its losses. This overwrites the logits."""
        # How many other tokens score as high or higher. Counting costs far less than sorting.
        rivals = logits.ge_(logits.gather(1, targets[:, None])).sum(dim=1).cpu().numpy() - 1
        ids = targets.cpu().numpy()
        is_end = ids == self.tokenizer.end
        counts = ~is_end | self.end_token
        for name, values in {
            "loss": losses.cpu().numpy() * counts,
            "tokens": counts,
            "bytes": self.tokenizer.byte_lengths[ids],
            "top1": (rivals < 1) & counts,
            "top5": (rivals < 5) & counts,
            "mistakes": (rivals > 0) & ~is_end,
            "ends": is_end,
        }.items():
            np.add.at(self.sums[name], owners, values.astype(float))

    def means(self, machine: Machine) -> dict[str, float]:
        own = [self.sums[name].sum() for name in ("loss", "tokens", "bytes", "top1", "top5")]
        loss, tokens, n_bytes, top1, top5 = machine.sum(own).tolist()
        return {
            "loss": loss / tokens,
            "perplexity": math.exp(min(loss / tokens, 700)),  # beyond that, a float overflows
            "bits_per_byte": loss / math.log(2) / max(n_bytes, 1),
            "top1": top1 / tokens,
            "top5": top5 / tokens,
        }

    def exact_match(self) -> float:
        """The fraction of examples that greedy decoding would reproduce. The end token need not be
        right, but an example that was cut before it cannot match."""
        return ((self.sums["mistakes"] == 0) & (self.sums["ends"] > 0)).mean()

    def in_blocks(self, name: str, n_blocks: int) -> np.ndarray:
        """The sums over equally long runs of examples."""
        n = len(self.sums[name])
        return np.bincount(np.arange(n) * min(n_blocks, n) // n, self.sums[name])


def score(
    model: GPT,
    tokenizer: Tokenizer,
    dataset: Dataset,
    machine: Machine,
    batcher: Batcher,
    tick: Tick = lambda done: None,
) -> Totals:
    totals = Totals(len(dataset), tokenizer)
    with machine.evaluating(model):
        for logits, targets, owners in predict(model, dataset, batcher, machine, tick):
            totals.add(F.cross_entropy(logits, targets, reduction="none"), logits, targets, owners)
    return totals


def scoring_batcher(model: GPT, machine: Machine, micro_batch: int = 0) -> Batcher:
    """Outside a run: `micro_batch` sequences at once, or else as many as fit."""
    context, tokens = model.config.context, fitting_tokens(model, machine)
    if micro_batch:
        return Batcher(micro_batch, context, machine.device)
    return Batcher(4 * (tokens // context), context, machine.device, tokens)
