"""What a model is, measured by its logits on real text, so that an edit counts by what it does.

    Does GPT(config), given these weights, compute them? If not, no checkpoint would load.
    Does the KV cache compute them? If not, generation must do without it.
    Does GPT-2, written out once more below, compute them? Only then may the model be called so.

Shapes: T tokens, C the model's width, V tokens in the vocabulary.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from batches import pad_conditions
from data import Data, shuffled
from errors import Incompatible
from formats import carried, fingerprint
from generate import agree, cache_agrees, probe_text, probing
from model import GPT, Condition, GPTConfig
from support.console import say, warn


class Text(NamedTuple):
    ids: Tensor  # (1, T), with an end token midway
    condition: Condition | None


class Measured(NamedTuple):
    loads: bool
    is_causal: bool = False  # whether the first logits stay the same without the later tokens
    cache_agrees: bool = False
    is_gpt2: bool = False
    is_carried: bool = False  # whether the files of formats/carried.py define this model
    is_edited: bool = False  # it has GPT-2's fingerprint, yet on `filler` it is not GPT-2


def report(measured: Measured) -> None:
    """Before the first step, tell the user what follows from an edit."""
    if not measured.is_causal:
        warn("this model sees tokens that it must predict, so its losses are false; check its mask")
    if not measured.cache_agrees:
        say("the KV cache gives other logits for this model, so it will be sampled without it")
    if measured.is_carried:
        say("this model is not GPT-2, so its checkpoints carry its code")
    elif not measured.is_gpt2:
        say("this model is not GPT-2, and only this program can load it: see docs/changing.md")


def held_out(model: GPT, data: Data) -> Text:
    context, ids = model.config.context, []
    for example in shuffled(data.val):
        ids += example.ids.tolist()
        if len(ids) >= context:
            break
    conditions = [] if example.condition is None else [example.condition]
    condition = pad_conditions(conditions, model.head.device)
    return Text(probe_text(model, ids, data.tokenizer.end, context), condition)


def filler(model: GPT, end: int, length: int = 2**62) -> Text:
    """For where there is no real text, as when a checkpoint is loaded."""
    width = model.config.condition_width
    conditions = [np.sin(np.arange(2 * width)).reshape(2, width)] * bool(width)
    return Text(probe_text(model, [], end, length), pad_conditions(conditions, model.head.device))


def measure(model: GPT, text: Text, end: int) -> Measured:
    with probing(model):
        logits = _logits(model, text)
        if not _is_rebuilt(GPT, model, text, logits):
            return Measured(loads=False)
        is_causal = agree(logits[:, :2], _logits(model, text._replace(ids=text.ids[:, :2])))
        has_fingerprint = fingerprint.is_gpt2s(model.config)
        is_gpt2 = has_fingerprint and _is_gpt2(model, text, logits)
        is_carried = not is_gpt2 and _is_rebuilt(carried.build, model, text, logits)
    is_edited = has_fingerprint and not is_gpt2 and not computes_gpt2(model, end)
    return Measured(True, is_causal, cache_agrees(model, *text), is_gpt2, is_carried, is_edited)


def computes_gpt2(model: GPT, end: int) -> bool:
    text = filler(model, end)
    with probing(model):
        return _is_gpt2(model, text, _logits(model, text))


def check_forward(model: GPT, end: int) -> None:
    """Scoring and sampling call the two halves of `forward`, so it must be no more than those."""
    text = filler(model, end, length=4)
    with probing(model):
        in_halves = _logits(
            lambda ids, condition: model.logits(model.transform(ids, condition)), text
        )
        if not agree(_logits(model, text), in_halves):
            raise Incompatible(
                "GPT.forward changes the logits, but scoring and sampling call only GPT.transform "
                "and GPT.logits; move the edit into one of those two"
            )


def _logits(model: Callable[..., Any], text: Text) -> Tensor:
    """Each call gets the same random numbers, in case an edit uses some outside training."""
    with torch.random.fork_rng(devices=[]):
        if not text.ids.is_cpu:  # only a run measures on a GPU, and it seeds each step anew
            torch.manual_seed(0)
        return model(text.ids, condition=text.condition)


def _is_rebuilt(build: Callable[[GPTConfig], GPT], model: GPT, text: Text, logits: Tensor) -> bool:
    try:
        with Unfilled():
            other = build(model.config)
        other.load_state_dict(model.state_dict(), assign=True)  # which shares their memory
    except (RuntimeError, TypeError, ImportError):
        return False
    return agree(logits, _logits(other.to(logits.device).eval(), text))


class Unfilled(TorchFunctionMode):
    """Build a model without drawing random weights, which would only be overwritten."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is nn.init.normal_ and isinstance(kwargs["tensor"], nn.Parameter):
            return kwargs["tensor"]
        return function(*args, **kwargs or {})


def _is_gpt2(model: GPT, text: Text, logits: Tensor) -> bool:
    weights = model.state_dict()
    try:
        expected = gpt2_logits(weights, model.config, text)
    except torch.OutOfMemoryError:
        raise
    except (KeyError, RuntimeError):  # a weight is missing, or has another shape
        return False
    return not weights and agree(logits, expected)


def gpt2_logits(weights: dict[str, Tensor], config: GPTConfig, text: Text) -> Tensor:
    """GPT-2, with nothing of model.py, which may be edited. It takes from `weights` all it uses."""

    def norm(x: Tensor, name: str) -> Tensor:
        return F.layer_norm(
            x, x.shape[2:], weights.pop(f"{name}.weight"), weights.pop(f"{name}.bias")
        )

    def linear(x: Tensor, name: str) -> Tensor:
        return F.linear(x, weights.pop(f"{name}.weight").T, weights.pop(f"{name}.bias"))

    def attend(qkv: Sequence[Tensor], mask: Tensor | None = None) -> Tensor:
        q, k, v = (x.unflatten(2, (config.n_head, -1)).transpose(1, 2) for x in qkv)
        y = F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None)
        return y.transpose(1, 2).flatten(2)

    embedding = weights.pop("wte.weight")
    x = embedding[text.ids] + weights.pop("wpe.weight")
    for h in (f"h.{number}" for number in range(config.n_layer)):
        qkv = linear(norm(x, f"{h}.ln_1"), f"{h}.attn.c_attn").chunk(3, dim=2)
        x = x + linear(attend(qkv), f"{h}.attn.c_proj")
        if text.condition:
            q = linear(norm(x, f"{h}.ln_cross_attn"), f"{h}.crossattention.q_attn")
            kv = linear(text.condition.vectors, f"{h}.crossattention.c_attn").chunk(2, dim=2)
            x = x + linear(attend([q, *kv], text.condition.mask), f"{h}.crossattention.c_proj")
        hidden = linear(norm(x, f"{h}.ln_2"), f"{h}.mlp.c_fc")
        x = x + linear(F.gelu(hidden, approximate="tanh"), f"{h}.mlp.c_proj")
    return norm(x, "ln_f") @ embedding.T
