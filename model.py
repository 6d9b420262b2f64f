"""GPT-2 (Radford et al. 2019): predict each token from the ones before it.

    logits = model(x)      # for ids x, a score for each token that could come next
    losses = model(x, y)   # y, the targets, are the tokens that did come next: y[t] = x[t + 1]
    losses.mean            # their mean cross-entropy, which training makes smaller

Each token becomes a vector. The vectors go through a stack of blocks, in which attention moves
information from earlier tokens to later ones, and an MLP works on each token alone. At the end,
each vector is compared with every token's embedding, and that gives the logits.

This file is the definition: what it says is what is trained, scored and sampled. The parameters
have the names of the released weights, so `transformers` can load them. For plain GPT-2, read as
far as `initialise`, and take `cache` and `condition` to be None. The first only saves work in
generation (cache.py), and the second is for cross-attention, at the end of this file.

Shapes: B sequences, T tokens in a sequence, C the model's width, H heads, V tokens in the
vocabulary, M targets, N vectors in a condition.
"""

from __future__ import annotations

import zlib
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

import moe
from cache import Cache
from loss import Losses, Targets, dot_products, in_chunks


@dataclass(frozen=True)
class GPTConfig:
    vocab_size: int = 50257
    context: int = 1024  # the most tokens that the model sees at once
    n_layer: int = 12
    n_head: int = 12
    n_embd: int = 768  # the width, C
    n_inner: int = 3072  # the MLP's width; it does not follow n_embd by itself
    dropout: float = 0.0
    # GPT-2 has none of the rest.
    experts: int = 0  # a mixture of this many experts replaces each MLP: see moe.py
    experts_per_token: int = 2
    condition_width: int = 0  # if not 0, the blocks attend to vectors of this width
    slots: int = 1  # how many vectors each of those is expanded into

    @property
    def projects_condition(self) -> bool:
        return self.condition_width > 0 and (self.condition_width, self.slots) != (self.n_embd, 1)


class Linear(nn.Module):
    """x @ weight + bias. GPT-2 stores the weight as (in, out), the transpose of nn.Linear's."""

    def __init__(self, n_in: int, n_out: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(n_in, n_out))  # `initialise` fills it
        self.bias = nn.Parameter(torch.zeros(n_out))

    def forward(self, x: Tensor) -> Tensor:
        y = torch.addmm(self.bias, x.flatten(0, -2), self.weight)  # all tokens as one matrix
        return y.unflatten(0, x.shape[:-1])


def split_heads(x: Tensor, n_head: int) -> Tensor:
    return x.unflatten(2, (n_head, -1)).transpose(1, 2)  # (B, T, C) -> (B, H, T, C/H)


def join_heads(x: Tensor) -> Tensor:
    return x.transpose(1, 2).flatten(2)  # (B, H, T, C/H) -> (B, T, C)


def attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout: float) -> Tensor:
    """Each query takes a mean of the values, weighted by how well it fits their keys:

        scores = q @ k.mT / sqrt(C / H)    # (B, H, T, T); the division keeps their variance near 1
        scores[~mask] = -inf               # a key that may not be seen gets a weight of 0
        return softmax(scores) @ v         # (B, H, T, C/H)

    torch does this in one kernel, which never stores all the scores. With no `mask` given, it uses
    the causal mask: a token sees itself and earlier tokens, and so never what it must predict.
    A given `mask` replaces that one, so it must hide the later tokens itself.
    """
    causal = mask is None
    if q.is_cpu:  # a CPU's attention kernel is faster in 32 bits than in 16
        with torch.autocast("cpu", enabled=False):
            q, k, v = q.float(), k.float(), v.float()
            return F.scaled_dot_product_attention(q, k, v, mask, dropout, is_causal=causal)
    return F.scaled_dot_product_attention(q, k, v, mask, dropout, is_causal=causal)


class SelfAttention(nn.Module):
    """Each token makes a query (what it looks for), a key (what it can be found by) and a value
    (what it passes on). H heads attend side by side, so each can look for something else."""

    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.n_head = config.n_head
        self.dropout = config.dropout
        self.c_attn = Linear(config.n_embd, 3 * config.n_embd)  # queries, keys and values at once
        self.c_proj = Linear(config.n_embd, config.n_embd)  # mixes the heads' results

    def forward(self, x: Tensor, positions: Tensor, cache: Cache | None) -> Tensor:
        """GPT-2 does not use `positions` here. Rotary embeddings would: see docs/changing.md."""
        q, k, v = (split_heads(part, self.n_head) for part in self.c_attn(x).chunk(3, dim=2))
        mask = None
        if cache is not None:  # it has the keys and values of the earlier tokens
            k, v, mask = cache.extend(self, k, v)
        dropout = self.dropout if self.training else 0.0
        return self.c_proj(join_heads(attention(q, k, v, mask, dropout)))


class MLP(nn.Module):
    """The feed-forward layer, applied to each token separately. GELU is a smooth max(x, 0)."""

    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.c_fc = Linear(config.n_embd, config.n_inner)
        self.c_proj = Linear(config.n_inner, config.n_embd)

    def forward(self, x: Tensor) -> Tensor:
        return self.c_proj(F.gelu(self.c_fc(x), approximate="tanh"))


class Block(nn.Module):
    """Each layer reads a normalised copy of the residual stream `x` (pre-norm), and adds its result
    to `x`. As layers only add, gradients have a straight path back through any number of blocks."""

    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.drop = nn.Dropout(config.dropout)
        self.ln_1 = nn.LayerNorm(config.n_embd)
        self.attn = SelfAttention(config)
        if config.condition_width:
            self.ln_cross_attn = nn.LayerNorm(config.n_embd)
            self.crossattention = CrossAttention(config)
        self.ln_2 = nn.LayerNorm(config.n_embd)
        self.mlp = moe.MixtureOfExperts(config) if config.experts else MLP(config)

    def forward(
        self, x: Tensor, positions: Tensor, condition: Condition | None, cache: Cache | None
    ) -> Tensor:
        x = x + self.drop(self.attn(self.ln_1(x), positions, cache))
        if condition is not None:
            x = x + self.drop(self.crossattention(self.ln_cross_attn(x), condition, cache))
        return x + self.drop(self.mlp(self.ln_2(x)))


class GPT(nn.Module):
    # Other ways to the same numbers, in less time or memory. The commands switch them on.
    chunked_loss = False
    activation_checkpointing = False
    compiled = False
    cuda_graphs = False

    shortcuts = True  # whether generation may use the KV cache

    def __init__(self, config: GPTConfig, seed: int = 0) -> None:
        super().__init__()
        self.config = config
        # The weights depend on `seed` alone, and the caller's random numbers are left as they were.
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(zlib.crc32(f"{seed}".encode()))
            self.wte = nn.Embedding(config.vocab_size, config.n_embd)  # a vector for each token
            self.wpe = nn.Embedding(config.context, config.n_embd)  # and one for each position
            self.drop = nn.Dropout(config.dropout)
            self.h = nn.ModuleList(Block(config) for _ in range(config.n_layer))
            self.ln_f = nn.LayerNorm(config.n_embd)
            if config.projects_condition:
                self.condition_proj = Linear(config.condition_width, config.slots * config.n_embd)
            initialise(self, seed)

    def forward(
        self,
        ids: Tensor,
        targets: Targets | Tensor | None = None,
        condition: Condition | None = None,
        cache: Cache | None = None,
        label_smoothing: float = 0.0,
    ) -> Tensor | Losses:
        """The logits (B, T, V) for ids (B, T); or, given the next tokens as well, the losses."""
        if targets is None:
            return self.exact_logits(self.transform(ids, condition, cache))
        if isinstance(targets, Tensor):
            targets = Targets.of(targets)
        return self.losses(ids, targets, condition, label_smoothing)

    def transform(
        self, ids: Tensor, condition: Condition | None = None, cache: Cache | None = None
    ) -> Tensor:
        """From ids (B, T) to a vector for each token, (B, T, C)."""
        T = ids.shape[1]
        positions = torch.arange(T, device=ids.device)[None] if cache is None else cache.advance(T)
        condition = prepare_condition(self, condition)
        # Attention by itself ignores order, so each token is told where it stands.
        x = self.drop(self.wte(ids) + self.wpe(positions))
        for block in self.h:
            if self.activation_checkpointing and self.training:
                # Save memory: keep only the block's input, and run it again in the backward pass.
                x = checkpoint(block, x, positions, condition, cache, use_reentrant=False)
            else:
                x = block(x, positions, condition, cache)
        return self.ln_f(x)

    @property
    def head(self) -> Tensor:
        """The output layer (V, C). Weight tying: it is the token embedding, used a second time."""
        return self.wte.weight

    def logits(self, x: Tensor) -> Tensor:
        """From vectors (..., C) to a score for each token of the vocabulary, (..., V)."""
        return dot_products(x, self.head)  # x @ self.head.T

    def exact_logits(self, x: Tensor) -> Tensor:
        """The same in 32 bits, for scoring and sampling. The released GPT-2's logits lie near -100,
        where bfloat16 moves in steps of 0.5."""
        with torch.autocast(x.device.type, enabled=False):
            return self.logits(x.float())

    def cross_entropy(self, x: Tensor, y: Tensor, smoothing: float) -> Tensor:
        """The mean of -log(the probability that the vectors x (M, C) give the tokens y (M,))."""
        return F.cross_entropy(self.logits(x).float(), y, label_smoothing=smoothing)

    def losses(
        self, ids: Tensor, targets: Targets, condition: Condition | None, smoothing: float
    ) -> Losses:
        """What training minimises, and what it logs. `Targets` (loss.py) lists the M right tokens,
        `ids`, with the `positions` that should predict them, and each sequence's true length."""
        with moe.record_routing() as router_logits:  # without experts, the list stays empty
            x = self.transform(ids, condition)
        x = targets.select(x)  # (B, T, C) -> (M, C): padding and prompts have no target
        y = targets.ids
        # This is self.cross_entropy(x, y, smoothing), called on a part of the targets at a time.
        loss = in_chunks(self, x, y, smoothing)

        logged = {"loss": loss}
        if router_logits:
            logged |= moe.routing_losses(router_logits, targets, self.config.experts_per_token)
            loss = loss + moe.BALANCE_WEIGHT * logged["balance_loss"]
            loss = loss + moe.Z_WEIGHT * logged["z_loss"]
        return Losses(loss, logged, len(y))


def initialise(model: GPT, seed: int) -> None:
    """Fill the linear layers and embeddings. Any other layer keeps the values that it made."""
    # This is GPT-2's 0.02 at its width of 768, scaled to keep activations the same size at others.
    std = 0.02 * (768 / model.config.n_embd) ** 0.5
    for name, layer in model.named_modules():
        if not isinstance(layer, Linear | moe.ExpertLinear | nn.Linear | nn.Embedding):
            continue
        if not isinstance(layer.weight, nn.Parameter):  # as under torch's weight_norm
            raise ValueError(f"{name}.weight is computed; parametrize it after `initialise`")
        # Each layer has a seed of its own, so two models of one seed agree where their shapes do.
        torch.default_generator.manual_seed(zlib.crc32(f"{seed} {name}.weight".encode()))
        # Embeddings start twice as large, to stand out from what the blocks will add to them.
        nn.init.normal_(layer.weight, std=2 * std if name in ("wte", "wpe") else std)
        if name.endswith("c_proj"):  # GPT-2 only scales these down. At 0, a new block adds nothing.
            nn.init.zeros_(layer.weight)
        if isinstance(layer, nn.Linear) and layer.bias is not None:
            nn.init.zeros_(layer.bias)
    # With blocks that add nothing and a tied head, a new model would predict the very token that it
    # was given: that token's logit is the sum of gain * embedding^2. With gains of alternating sign
    # the sum is near 0, so the loss starts near ln(V), that of a guess.
    model.ln_f.weight.data[0::2] = 0.5
    model.ln_f.weight.data[1::2] = -0.5


# That was all of GPT-2. The rest is cross-attention (Vaswani et al. 2017), with which the model
# writes about something that is not its own text, such as a caption or a molecule's embedding.


class Condition(NamedTuple):
    """What each sequence is to be about, as a list of vectors."""

    vectors: Tensor  # (B, N, condition_width)
    mask: Tensor  # (B, N), False at padding


class CrossAttention(nn.Module):
    """Attention with queries from the tokens, and keys and values from the condition. Nothing in a
    condition lies in the future, so only its padding is masked."""

    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.n_head = config.n_head
        self.dropout = config.dropout
        self.q_attn = Linear(config.n_embd, config.n_embd)
        self.c_attn = Linear(config.n_embd, 2 * config.n_embd)
        self.c_proj = Linear(config.n_embd, config.n_embd)

    def forward(self, x: Tensor, condition: Condition, cache: Cache | None) -> Tensor:
        def keys_and_values() -> tuple[Tensor, Tensor]:
            k, v = self.c_attn(condition.vectors).chunk(2, dim=2)
            return split_heads(k, self.n_head), split_heads(v, self.n_head)

        # The condition is the same for every new token, so generation computes these only once.
        k, v = keys_and_values() if cache is None else cache.once(self, keys_and_values)
        q = split_heads(self.q_attn(x), self.n_head)
        mask = condition.mask[:, None, None, :]  # the same for every head and every token
        dropout = self.dropout if self.training else 0.0
        return self.c_proj(join_heads(attention(q, k, v, mask, dropout)))


def prepare_condition(model: GPT, condition: Condition | None) -> Condition | None:
    """Bring a condition to the model's width. Attention chooses among vectors, so a condition that
    is only one vector is best expanded into several, the slots."""
    config = model.config
    if condition is None and config.condition_width:
        raise ValueError(f"this model needs a condition, of width {config.condition_width}")
    if condition is None or not config.projects_condition:
        return condition
    slots = model.condition_proj(condition.vectors).unflatten(2, (config.slots, -1))
    mask = condition.mask.repeat_interleave(config.slots, dim=1)
    return Condition(slots.flatten(1, 2), mask)  # (B, N * slots, C)
