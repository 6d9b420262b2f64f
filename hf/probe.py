"""Does this code still compute that model? Ask both about one short fixed input, and compare.

Weights can fit a model whose code has been edited, and then give other answers without an error.
So a checkpoint records its answer, and loading asks again. The same input shows whether an edited
model is still GPT-2, by comparing it with a GPT-2 that is written here and that no edit reaches.

Shapes: T tokens, C the model's width, V tokens in the vocabulary.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from loss import Targets
from model import GPT, Condition, GPTConfig
from support.console import warn

LENGTH = 16


def answer(model: GPT) -> list[float]:
    """Of a model on the CPU, in evaluation mode."""
    ids = _input(model.config)[0]
    return _summary(_ask(model)[0], ids[0])


def check_training_loss(model: GPT) -> None:
    """Training makes its logits in loss.py, so an edit to `GPT.logits` alone would miss it."""
    ids = _input(model.config)[0]
    plain = F.cross_entropy(_ask(model.eval())[0], ids[0], reduction="sum")
    if not agree([plain.item()], [_ask(model, Targets.of(ids)).cross_entropy.item()]):
        warn("training does not compute the loss of GPT.logits; see docs/changing.md")


@torch.no_grad()
@torch.autocast("cpu", enabled=False)
def _ask(model: GPT, targets: Targets | None = None) -> Any:
    ids, vectors = _input(model.config)
    condition = Condition(vectors, torch.ones(1, 2, dtype=torch.bool))
    return model(ids, targets, condition if model.config.condition_width else None)


def agree(one: Sequence[float], other: Sequence[float]) -> bool:
    """Within what another processor's rounding can do."""
    tolerance = 1e-4 * max(1.0, *map(abs, one))
    return all(abs(a - b) <= tolerance for a, b in zip(one, other, strict=True))


def is_gpt2(model: GPT) -> bool:
    """Whether a new model's code is GPT-2. This overwrites its weights."""
    random = torch.Generator().manual_seed(0)
    for weight in model.parameters():
        if weight.min() == weight.max():  # a layer that starts at 0 would hide whatever it does
            weight.data += torch.randn(weight.shape, generator=random) / model.config.n_embd**0.5
    expected = gpt2_answer(model.config, model.state_dict())
    return expected is not None and agree(expected, answer(model))


@torch.no_grad()
@torch.autocast("cpu", enabled=False)
def gpt2_answer(config: GPTConfig, weights: Mapping[str, Tensor]) -> list[float] | None:
    """What `transformers`' GPT-2 answers with these weights. None if they are not a GPT-2's."""
    C, unused, (ids, condition) = config.n_embd, dict(weights), _input(config)

    def take(name: str, *shape: int) -> Tensor:
        if (weight := unused.pop(name)).shape != shape:
            raise KeyError(name)
        return weight.float()

    def linear(x: Tensor, name: str, n_out: int) -> Tensor:
        return x @ take(f"{name}.weight", x.shape[-1], n_out) + take(f"{name}.bias", n_out)

    def norm(x: Tensor, name: str) -> Tensor:
        return F.layer_norm(x, [C], take(f"{name}.weight", C), take(f"{name}.bias", C))

    def attention(qkv: Sequence[Tensor], name: str, causal: bool) -> Tensor:
        q, k, v = (part.unflatten(2, (config.n_head, -1)).transpose(1, 2) for part in qkv)
        y = F.scaled_dot_product_attention(q, k, v, is_causal=causal)
        return linear(y.transpose(1, 2).flatten(2), f"{name}.c_proj", C)

    try:
        embedding = take("wte.weight", config.vocab_size, C)
        x = embedding[ids] + take("wpe.weight", config.context, C)[: ids.shape[1]]
        for h in (f"h.{layer}" for layer in range(config.n_layer)):
            qkv = linear(norm(x, f"{h}.ln_1"), f"{h}.attn.c_attn", 3 * C).chunk(3, dim=2)
            x = x + attention(qkv, f"{h}.attn", causal=True)
            if config.condition_width:
                q = linear(norm(x, f"{h}.ln_cross_attn"), f"{h}.crossattention.q_attn", C)
                kv = linear(condition, f"{h}.crossattention.c_attn", 2 * C).chunk(2, dim=2)
                x = x + attention([q, *kv], f"{h}.crossattention", causal=False)
            hidden = linear(norm(x, f"{h}.ln_2"), f"{h}.mlp.c_fc", config.n_inner)
            x = x + linear(F.gelu(hidden, approximate="tanh"), f"{h}.mlp.c_proj", C)
        logits = norm(x, "ln_f") @ embedding.T
    except KeyError:
        return None
    return None if unused else _summary(logits[0], ids[0])


def _input(config: GPTConfig) -> tuple[Tensor, Tensor]:
    """Ids (1, T), and a condition of two vectors. Stored answers depend on both."""
    ids = (37 * torch.arange(min(LENGTH, config.context)) + 11) % config.vocab_size
    width = config.condition_width
    return ids[None], torch.arange(2.0 * width).sin().view(1, 2, width)


def _summary(logits: Tensor, ids: Tensor) -> list[float]:
    """Two of the V logits at each position: the highest, and that of the token before."""
    chosen = torch.cat([logits.amax(dim=1), logits[torch.arange(len(ids)), ids.roll(1)]])
    return [round(value, 6) for value in chosen.nan_to_num().tolist()]
