"""Try the model's code before trusting a shortcut, or stored weights, with it.

model.py may have been edited. The chunked loss and the KV cache are used only where they are seen
to give its numbers, and a checkpoint records an answer of the code that trained it.

A trial must be able to see. A new model's zero projections would hide a broken cache, its small
logits a soft cap, and a short input a sliding window. So the weights here are all random, the
logits reach about 100, and the input is as long as any that will come. To keep that cheap, the
model that is asked is a narrow twin of the real one. All of it runs on the CPU, in 32 bits.
"""

import zlib
from collections.abc import Sequence
from dataclasses import replace
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from cache import Cache
from core.console import say
from errors import Incompatible
from model import GPT, Condition, GPTConfig

TOLERANCE = 5e-6  # of the largest number: 20 times the rounding, and less than exact GELU changes
# How `answer` begins for GPT-2, in the shape of `is_gpt2`: without, and with, cross-attention.
_GPT2_ANSWERS = [
    [-57.91319, 27.90287, -0.88118, 10.46172, -19.02831, 18.83119, 4.06757, -52.42163],
    [-64.0587, 16.92619, 5.56551, -19.76051, -30.93559, 32.5841, -3.20077, -54.57755],
]  # fmt: skip
_cache_verdicts: WeakKeyDictionary[GPT, tuple[int, bool]] = WeakKeyDictionary()  # up to a length


def agree(
    one: Tensor | Sequence[float], other: Tensor | Sequence[float], tolerance: float = TOLERANCE
) -> bool:
    """Within what rounding can do."""
    one, other = torch.as_tensor(one), torch.as_tensor(other)
    if one.shape != other.shape or not one.numel():
        return one.shape == other.shape
    return bool((one - other).abs().max() <= tolerance * one.abs().max())


def chunked_loss_agrees(model: GPT, smoothing: float) -> bool:
    """Whether it has the plain loss's value, and its gradient for every weight."""
    shape = 16, model.config.n_embd
    sizes = torch.logspace(-1, 1.5, shape[0])[:, None] / model.head.detach().norm(dim=1).mean()
    x = (sizes * _random("x", shape)).requires_grad_()  # each with larger logits than the last
    y = torch.arange(shape[0]) % model.config.vocab_size
    inputs = [x, *(weight for weight in model.parameters() if weight.requires_grad)]

    found = []
    for chunked_loss in True, False:
        model.chunked_loss = chunked_loss
        with torch.random.fork_rng(devices=[]):
            loss = model.cross_entropy(x, y, smoothing)
        gradients = torch.autograd.grad(loss, inputs, allow_unused=True)
        found.append([loss.detach(), *([] if g is None else g for g in gradients)])
    if all(agree(chunked, plain, 1e-3) for chunked, plain in zip(*found, strict=True)):
        return True
    say("loss.py's chunked loss differs from GPT.cross_entropy, so that runs: slower, and right")
    return False


def cache_agrees(model: GPT, length: int) -> bool:
    """Whether the KV cache gives the logits of a plain forward pass, up to `length` tokens."""
    tried, verdict = _cache_verdicts.get(model, (0, True))
    if verdict and tried < length:
        tried = min(model.config.context, max(2 * tried, length, 8))
        try:
            verdict = _try_cache(model, tried)
        except Exception:  # an edit may fail with a cache in any way
            verdict = False
        _cache_verdicts[model] = tried, verdict
        if not verdict:
            say("the KV cache differs from the plain forward pass, so that runs: slower, and right")
    return verdict


@torch.no_grad()
@torch.autocast("cpu", enabled=False)
def _try_cache(model: GPT, length: int) -> bool:
    twin, ids, condition = _twin(type(model), model.config, length)
    if list(map(type, twin.modules())) != list(map(type, model.modules())):
        return False  # a layer was replaced after the model was built
    plain = twin.transform(ids, condition)[0]
    # As in generation: padding, most of the tokens at once, and then one at a time.
    cache = Cache(3 + length, torch.tensor([3]))
    pieces = torch.cat([ids[:, :1].expand(1, 3), ids], dim=1).tensor_split([-2, -1], dim=1)
    cached = torch.cat([twin.transform(piece, condition, cache)[0] for piece in pieces], dim=1)
    return agree(plain, cached[:, 3:], 1e-3)


@torch.no_grad()
@torch.autocast("cpu", enabled=False)
def answer(config: GPTConfig) -> list[float]:
    """A few logits that tell this code, in this shape, from any that computes something else.
    Checkpoints store them, so the twin and its input can never change."""
    try:
        twin, ids, condition = _twin(GPT, config, config.context)
        x = twin.transform(ids, condition)[0][0, -1:]
        logits = twin.logits(30 * x)[0]
    except Exception:  # an edit that has a size written into it cannot be made narrow
        return []
    return [round(logit, 5) for logit in logits.nan_to_num().tolist()]


@torch.no_grad()
@torch.autocast("cpu", enabled=False)
def check_forward(config: GPTConfig) -> None:
    """Scoring and sampling call the two halves of `forward`, so it must be no more than those."""
    try:
        twin, ids, condition = _twin(GPT, config, min(8, config.context))
        whole = twin(ids, condition=condition)
        in_halves = twin.logits(twin.transform(ids, condition)[0])
    except Exception:  # as in `answer`
        return
    if not agree(whole, in_halves):
        raise Incompatible(
            "GPT.forward changes the logits, but scoring and sampling call only GPT.transform and "
            "GPT.logits; move the edit into one of those two"
        )


def is_gpt2(cross_attention: bool) -> bool:
    """Whether the code, with its config's defaults, is still `transformers`' GPT-2."""
    config = GPTConfig(n_layer=4, n_head=2, condition_width=768 * cross_attention)
    return agree(_GPT2_ANSWERS[cross_attention], answer(config)[:8])


def _twin(kind: type[GPT], config: GPTConfig, length: int) -> tuple[GPT, Tensor, Condition | None]:
    """A model with the same layers, heads and context but little width, and an input for it."""
    C = 8 * config.n_head
    width = 5 if config.projects_condition else C * bool(config.condition_width)
    narrow = replace(config, vocab_size=32, n_embd=C, n_inner=24, condition_width=width)
    # Every token goes to every expert, so that no tie can fall one way here and another there.
    twin = kind(replace(narrow, experts_per_token=config.experts)).eval()
    for name, weight in twin.named_parameters():
        weight.copy_(_random(name, weight.shape) * (C**-0.5 if weight.ndim > 1 else 1))
    ids = _random("ids", (1, length)).abs().mul(100).long() % 32
    condition = Condition(_random("condition", (1, 2, width)), torch.ones(1, 2, dtype=torch.bool))
    return twin, ids, condition if width else None


def _random(name: str, shape: Sequence[int]) -> Tensor:
    """numpy's RandomState is the one generator that promises the same numbers for ever."""
    random = np.random.RandomState(zlib.crc32(name.encode()))
    return torch.tensor(random.standard_normal(tuple(shape)), dtype=torch.float32)
