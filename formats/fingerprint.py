"""Notice that the model's code has changed since some weights were saved.

Weights can fit edited code, and give other results without any error. So a checkpoint stores a
fingerprint of its code, under the key "answer": a few logits of a small copy of the model, whose
weights are fixed. Unlike a checksum of the source, it stays the same under a harmless edit.

A new model's zero projections would hide a change of a block, its small logits a soft cap, and a
short input a sliding window. So the copy's weights are all random, its logits reach about 100, and
its input fills the context. It runs on the CPU, in 32 bits.
"""

import zlib
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from model import GPT, Condition, GPTConfig

TOLERANCE = 5e-6  # of the largest number: 20 times the rounding, and less than exact GELU changes
# How GPT-2's fingerprint begins, in the shape of `is_gpt2s`: without and with cross-attention.
_OF_GPT2 = [
    [-57.91319, 27.90287, -0.88118, 10.46172, -19.02831, 18.83119, 4.06757, -52.42163],
    [-64.0587, 16.92619, 5.56551, -19.76051, -30.93559, 32.5841, -3.20077, -54.57755],
]  # fmt: skip


def agree(
    one: Tensor | Sequence[float], other: Tensor | Sequence[float], tolerance: float = TOLERANCE
) -> bool:
    """Within what rounding can do."""
    one, other = torch.as_tensor(one), torch.as_tensor(other)
    if one.shape != other.shape or not one.numel():
        return one.shape == other.shape
    return bool((one - other).abs().max() <= tolerance * one.abs().max())


@torch.no_grad()
@torch.autocast("cpu", enabled=False)
def of_code(config: GPTConfig, end: int | None = None) -> list[float]:
    """A few logits that tell this code, in this shape, from any that computes something else.
    Checkpoints store them, so the copy and its input can never change.

    Given the `end` token, this is a second fingerprint, for edits of routing or of documents: the
    copy has the whole vocabulary and picks its experts, and reads a short text with that token."""
    # In a long text, a router's tie could fall one way here and another there. So use all experts.
    sizes = dict(vocab_size=32, experts_per_token=config.experts) if end is None else {}
    try:
        copy, ids, condition = _small_copy(replace(config, **sizes))
        if end is not None:
            ids = ids[:, :16]
            ids[0, ids.shape[1] // 2] = end
        x = copy.transform(ids, condition)[0, -1:]
        logits = copy.logits(30 * x)[0, :32]
    except Exception:  # an edit that has a size written into it cannot be made narrow
        return []
    return [round(logit, 5) for logit in logits.nan_to_num().tolist()]


def is_gpt2s(config: GPTConfig) -> bool:
    """Whether the code has GPT-2's fingerprint, with this config's value of any added field."""
    if config.experts or config.projects_condition:
        return False
    has_condition = config.condition_width > 0
    sizes = dict(context=1024, n_layer=4, n_head=2, n_embd=768, condition_width=768 * has_condition)
    return agree(_OF_GPT2[has_condition], of_code(replace(config, **sizes))[:8])


def _small_copy(config: GPTConfig) -> tuple[GPT, Tensor, Condition | None]:
    """A model with the same layers, heads and context but little width, and an input for it."""
    C = 8 * config.n_head
    width = 5 if config.projects_condition else C * bool(config.condition_width)
    copy = GPT(replace(config, n_embd=C, n_inner=24, condition_width=width)).eval()
    for name, weight in copy.named_parameters():
        weight.copy_(_random(name, weight.shape) * (C**-0.5 if weight.ndim > 1 else 1))
    ids = _random("ids", (1, config.context)).abs().mul(100).long() % min(32, config.vocab_size)
    condition = Condition(_random("condition", (1, 2, width)), torch.ones(1, 2, dtype=torch.bool))
    return copy, ids, condition if width else None


def _random(name: str, shape: Sequence[int]) -> Tensor:
    """numpy's RandomState is the one generator that promises the same numbers for ever."""
    random = np.random.RandomState(zlib.crc32(name.encode()))
    return torch.tensor(random.standard_normal(tuple(shape)), dtype=torch.float32)
