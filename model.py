"""GPT-2 (Radford et al. 2019): predict each token from the ones before it.

    logits = model(x)      # for ids x, a score for each token that could come next
    losses = model(x, y)   # y, the targets, are the tokens that did come next: y[t] = x[t + 1]
    losses.mean            # their mean cross-entropy, which training makes smaller

This file is the definition: what it says is what is trained, scored and sampled. Parameters have
the names and layout of the released weights, so a state dict of this model is one of
`transformers`' GPT-2. On a first reading, skip whatever is marked "Optional".

Shapes: B sequences, T tokens in a sequence, C the model's width, H heads, V tokens in the
vocabulary, M targets, N vectors in a condition.
"""

import zlib
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from cache import Cache
from loss import Losses, Targets
from loss import cross_entropy as chunked_cross_entropy
from moe import BALANCE_WEIGHT, Z_WEIGHT, ExpertLinear, MixtureOfExperts, routing_losses


@dataclass(frozen=True)
class GPTConfig:
    vocab_size: int = 50257
    context: int = 1024
    n_layer: int = 12
    n_head: int = 12
    n_embd: int = 768
    n_inner: int = 3072  # the MLP's width; it does not follow n_embd by itself
    dropout: float = 0.0
    # Optional.
    experts: int = 0  # 0: one plain MLP in each block
    experts_per_token: int = 2
    condition_width: int = 0  # 0: no cross-attention
    slots: int = 1  # how many vectors each vector of a condition is expanded into

    @property
    def projects_condition(self) -> bool:
        return self.condition_width > 0 and (self.condition_width, self.slots) != (self.n_embd, 1)


class Linear(nn.Module):
    """x @ weight + bias. GPT-2 stores the weight (in, out), the transpose of nn.Linear's."""

    def __init__(self, n_in: int, n_out: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(n_in, n_out))  # filled by `initialise`
        self.bias = nn.Parameter(torch.zeros(n_out))

    def forward(self, x: Tensor) -> Tensor:
        y = torch.addmm(self.bias, x.reshape(-1, x.shape[-1]), self.weight)
        return y.view(*x.shape[:-1], len(self.bias))


def split_heads(x: Tensor, n_head: int) -> Tensor:
    return x.unflatten(2, (n_head, -1)).transpose(1, 2)  # (B, T, C) -> (B, H, T, C/H)


def join_heads(x: Tensor) -> Tensor:
    return x.transpose(1, 2).flatten(2)  # (B, H, T, C/H) -> (B, T, C)


def attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout: float) -> Tensor:
    """softmax(q @ k.mT / sqrt(C/H)) @ v, over the keys that `mask` allows. Without a mask it is
    causal: each token sees itself and the tokens before it."""
    causal = mask is None
    if q.is_cpu:  # there the 32-bit kernel is the faster one, by a third of a small model's step
        with torch.autocast("cpu", enabled=False):
            q, k, v = q.float(), k.float(), v.float()
            return F.scaled_dot_product_attention(q, k, v, mask, dropout, is_causal=causal)
    return F.scaled_dot_product_attention(q, k, v, mask, dropout, is_causal=causal)


class SelfAttention(nn.Module):
    """Each token takes a mean of the values so far, weighted by how its query fits their keys."""

    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.n_head = config.n_head
        self.dropout = config.dropout
        self.c_attn = Linear(config.n_embd, 3 * config.n_embd)  # queries, keys and values at once
        self.c_proj = Linear(config.n_embd, config.n_embd)

    def forward(self, x: Tensor, positions: Tensor, cache: Cache | None) -> Tensor:
        """`positions` is unused here. It is for rotary positions: see docs/changing.md."""
        q, k, v = (split_heads(part, self.n_head) for part in self.c_attn(x).chunk(3, dim=2))
        mask = None
        if cache is not None:  # Optional: in generation, the keys and values of earlier tokens.
            k, v, mask = cache.extend(self, k, v)
        dropout = self.dropout if self.training else 0.0
        return self.c_proj(join_heads(attention(q, k, v, mask, dropout)))


class MLP(nn.Module):
    """The feed-forward layer: Linear, GELU, Linear, on each token separately."""

    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.c_fc = Linear(config.n_embd, config.n_inner)
        self.c_proj = Linear(config.n_inner, config.n_embd)

    def forward(self, x: Tensor) -> Tensor:
        return self.c_proj(F.gelu(self.c_fc(x), approximate="tanh"))


class Condition(NamedTuple):
    """Optional: something other than text to write about, such as a caption's word vectors."""

    vectors: Tensor  # (B, N, width)
    mask: Tensor  # (B, N), False at padding


class CrossAttention(nn.Module):
    """Optional: queries from the tokens, and keys and values from a condition."""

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


class Block(nn.Module):
    """Pre-norm: each layer reads a normalised copy of the residual stream `x`, and adds to `x`."""

    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        C = config.n_embd
        self.drop = nn.Dropout(config.dropout)
        self.ln_1 = nn.LayerNorm(C)
        self.attn = SelfAttention(config)
        if config.condition_width:  # Optional.
            self.ln_cross_attn = nn.LayerNorm(C)
            self.crossattention = CrossAttention(config)
        self.ln_2 = nn.LayerNorm(C)
        self.mlp: nn.Module = MLP(config)
        if config.experts:  # Optional.
            self.mlp = MixtureOfExperts(C, config.n_inner, config.experts, config.experts_per_token)

    def forward(
        self, x: Tensor, positions: Tensor, condition: Condition | None, cache: Cache | None
    ) -> tuple[Tensor, Tensor | None]:
        """The new residual stream (B, T, C) and, with experts, the router's logits."""
        x = x + self.drop(self.attn(self.ln_1(x), positions, cache))
        if condition is not None:  # Optional.
            x = x + self.drop(self.crossattention(self.ln_cross_attn(x), condition, cache))
        if isinstance(self.mlp, MixtureOfExperts):  # Optional.
            y, router_logits = self.mlp(self.ln_2(x))
            return x + self.drop(y), router_logits
        return x + self.drop(self.mlp(self.ln_2(x))), None


def initialise(model: nn.Module, n_embd: int, seed: int) -> None:
    """Linear layers and embeddings. Any other layer keeps the values that it made itself."""
    # GPT-2's 0.02 at its width of 768, scaled to keep activations the same size at others.
    std = 0.02 * (768 / n_embd) ** 0.5
    for name, layer in model.named_modules():
        if not isinstance(layer, Linear | ExpertLinear | nn.Linear | nn.Embedding):
            continue
        # Seeded by name, so that two models of one seed agree wherever their shapes do.
        torch.default_generator.manual_seed(zlib.crc32(f"{seed} {name}.weight".encode()))
        nn.init.normal_(layer.weight, std=2 * std if name in ("wte", "wpe") else std)
        if name.endswith("c_proj"):  # GPT-2 only scales these down. At 0, a new block adds nothing.
            nn.init.zeros_(layer.weight)
        if isinstance(layer, nn.Linear) and layer.bias is not None:
            nn.init.zeros_(layer.bias)


class GPT(nn.Module):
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
            if config.projects_condition:  # Optional.
                self.condition_proj = Linear(config.condition_width, config.slots * config.n_embd)
            initialise(self, config.n_embd, seed)
        # Optional: a new model's last vector is still its token's embedding, so it would predict
        # that same token. Mixed signs cancel that, and the loss starts near ln(V).
        self.ln_f.weight.data[0::2] = 0.5
        self.ln_f.weight.data[1::2] = -0.5

        # Optional: ways to the same numbers in less memory or time. train.py switches them on.
        self.chunked_loss = False
        self.activation_checkpointing = False
        self.compiled = False

    def transform(
        self, ids: Tensor, condition: Condition | None = None, cache: Cache | None = None
    ) -> tuple[Tensor, list[Tensor]]:
        """From ids (B, T) to a vector (B, T, C) for each token; and any routers' logits."""
        T = ids.shape[1]
        positions = torch.arange(T, device=ids.device)[None]  # (1, T)
        if cache is not None:  # Optional: these tokens follow earlier ones.
            positions = cache.advance(T)  # (B, T)
        x = self.drop(self.wte(ids) + self.wpe(positions))

        if condition is not None and self.config.projects_condition:  # Optional.
            # Attention chooses among vectors, so a condition of only one is spread over several.
            slots = self.condition_proj(condition.vectors).unflatten(2, (self.config.slots, -1))
            mask = condition.mask.repeat_interleave(self.config.slots, dim=1)
            condition = Condition(slots.flatten(1, 2), mask)  # (B, N * slots, C)

        router_logits = []
        for block in self.h:
            if self.activation_checkpointing and self.training:  # Optional.
                # Keep only the block's input, and run the block again in the backward pass.
                x, routed = checkpoint(block, x, positions, condition, cache, use_reentrant=False)
            else:
                x, routed = block(x, positions, condition, cache)
            if routed is not None:
                router_logits.append(routed)
        return self.ln_f(x), router_logits

    @property
    def head(self) -> Tensor:
        """The output layer (V, C). Weight tying: it is the token embedding, used a second time."""
        return self.wte.weight

    def logits(self, x: Tensor) -> Tensor:
        """From vectors (..., C) to a score (..., V) for each token of the vocabulary."""
        return x @ self.head.T

    def exact_logits(self, x: Tensor) -> Tensor:
        """For scoring and sampling, always in 32 bits: the released GPT-2's logits lie near -100,
        where bfloat16 moves in steps of 0.5."""
        with torch.autocast(x.device.type, enabled=False):
            return self.logits(x.float())

    def cross_entropy(self, x: Tensor, y: Tensor, smoothing: float) -> Tensor:
        """How surprising the tokens y (M,) are, on average, to the vectors x (M, C)."""
        if self.chunked_loss:  # Optional: on only once it has been seen to equal the line below.
            total = chunked_cross_entropy(x, self.head, y, smoothing, self.compiled)
            return total / max(1, len(y))
        return F.cross_entropy(self.logits(x), y, label_smoothing=smoothing)

    def forward(
        self,
        ids: Tensor,
        targets: Targets | Tensor | None = None,
        condition: Condition | None = None,
        cache: Cache | None = None,
        label_smoothing: float = 0.0,
    ) -> Tensor | Losses:
        """The logits (B, T, V) for ids (B, T); or, given the next tokens, the losses.
        To change the logits, edit `transform` or `logits`: scoring and sampling call those."""
        x, router_logits = self.transform(ids, condition, cache)
        if targets is None:
            return self.exact_logits(x)
        if isinstance(targets, Tensor):
            targets = Targets.of(targets)

        x = targets.select(x)  # (B, T, C) -> (M, C): the positions that have a target
        loss = self.cross_entropy(x, targets.ids, label_smoothing)
        logged = {"loss": loss}
        if router_logits:  # Optional.
            logged |= routing_losses(router_logits, targets, self.config.experts_per_token)
            loss = loss + BALANCE_WEIGHT * logged["balance_loss"] + Z_WEIGHT * logged["z_loss"]
        return Losses(loss, logged, len(targets.ids))

    def compile_blocks(self, any_shape: bool = False) -> None:
        """The blocks are alike, so one compilation serves all. In place, it renames no weight."""
        for block in self.h:
            block.compile(dynamic=any_shape or None)  # None: compile again if the shape changes
        self.compiled = True
