"""GPT-2 (Radford et al. 2019): predict each token from the ones before it.

Parameters have the names and layout of the released weights, so a state dict of this model is a
state dict of `transformers`' GPT-2. On a first reading, skip whatever mentions the KV cache, the
condition or experts: what remains is the whole of plain GPT-2. In a loop of your own:

    loss = model(x, Targets.of(y)).objective() / y.numel()

Shapes: B sequences, T tokens in a sequence, C the model's width, H heads, V tokens in the
vocabulary, N vectors in a condition.
"""

from __future__ import annotations

import zlib
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from cache import Cache
from loss import Targets, cross_entropy
from moe import ExpertLinear, MixtureOfExperts, Routing, routing_losses


@dataclass(frozen=True)
class GPTConfig:
    vocab_size: int = 50257
    context: int = 1024
    n_layer: int = 12
    n_head: int = 12
    n_embd: int = 768
    n_inner: int = 3072  # the MLP's width; it does not follow n_embd by itself
    dropout: float = 0.0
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
        self.weight = nn.Parameter(torch.empty(n_in, n_out))  # filled by GPT._initialise
        self.bias = nn.Parameter(torch.zeros(n_out))
        self.addmm = torch.addmm  # an attribute, so that speedups/ can put a faster one here

    def forward(self, x: Tensor) -> Tensor:
        y = self.addmm(self.bias, x.reshape(-1, x.shape[-1]), self.weight)
        return y.view(*x.shape[:-1], y.shape[1])


def _split_heads(x: Tensor, n_head: int) -> Tensor:
    return x.unflatten(2, (n_head, -1)).transpose(1, 2)  # (B, T, C) -> (B, H, T, C/H)


def _join_heads(x: Tensor) -> Tensor:
    return x.transpose(1, 2).flatten(2)  # (B, H, T, C/H) -> (B, T, C)


class SelfAttention(nn.Module):
    """Causal multi-head attention: each token attends to itself and the tokens before it."""

    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.n_head, self.dropout = config.n_head, config.dropout
        self.c_attn = Linear(config.n_embd, 3 * config.n_embd)  # queries, keys and values at once
        self.c_proj = Linear(config.n_embd, config.n_embd)
        self.attend = F.scaled_dot_product_attention  # softmax(q @ k.mT / sqrt(C/H)) @ v

    def forward(self, x: Tensor, cache: Cache | None) -> Tensor:
        q, k, v = (_split_heads(part, self.n_head) for part in self.c_attn(x).chunk(3, dim=2))
        mask = None
        if cache is not None:
            k, v, mask = cache.extend(self, k, v)
        y = self.attend(q, k, v, mask, self.dropout * self.training, is_causal=mask is None)
        return self.c_proj(_join_heads(y))


class MLP(nn.Module):
    """The feed-forward layer: Linear, GELU, Linear, on each token separately."""

    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.c_fc = Linear(config.n_embd, config.n_inner)
        self.c_proj = Linear(config.n_inner, config.n_embd)

    def forward(self, x: Tensor) -> Tensor:
        return self.c_proj(F.gelu(self.c_fc(x), approximate="tanh"))


class Block(nn.Module):
    """Pre-norm: each layer reads a normalised copy of the residual stream `x`, and adds to `x`."""

    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        C = config.n_embd
        self.drop = nn.Dropout(config.dropout)
        self.ln_1, self.attn = nn.LayerNorm(C), SelfAttention(config)
        if config.condition_width:
            self.ln_cross_attn, self.crossattention = nn.LayerNorm(C), CrossAttention(config)
        self.ln_2 = nn.LayerNorm(C)
        self.mlp: nn.Module = MLP(config)
        if config.experts:
            self.mlp = MixtureOfExperts(C, config.n_inner, config.experts, config.experts_per_token)

    def forward(
        self, x: Tensor, condition: Condition | None, cache: Cache | None
    ) -> tuple[Tensor, Tensor | None]:
        """The new residual stream (B, T, C) and, with experts, the router's logits."""
        x = x + self.drop(self.attn(self.ln_1(x), cache))
        if condition is not None:
            x = x + self.drop(self.crossattention(self.ln_cross_attn(x), condition, cache))
        if isinstance(self.mlp, MixtureOfExperts):
            y, router_logits = self.mlp(self.ln_2(x))
            return x + self.drop(y), router_logits
        return x + self.drop(self.mlp(self.ln_2(x))), None


class GPT(nn.Module):
    def __init__(self, config: GPTConfig, seed: int = 0) -> None:
        super().__init__()
        self.config = config
        self.activation_checkpointing = False
        self.compiled = False
        self.matmul = torch.matmul  # the output layer's, replaceable as Linear's is
        # The weights depend on `seed` alone, and the caller's random numbers are left as they were.
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(zlib.crc32(f"{seed}".encode()))
            self.wte = nn.Embedding(config.vocab_size, config.n_embd)  # also the output layer
            self.wpe = nn.Embedding(config.context, config.n_embd)  # one vector for each position
            self.drop = nn.Dropout(config.dropout)
            self.h = nn.ModuleList(Block(config) for _ in range(config.n_layer))
            self.ln_f = nn.LayerNorm(config.n_embd)
            if config.projects_condition:
                self.condition_proj = Linear(config.condition_width, config.slots * config.n_embd)
            self._initialise(seed)

    def forward(
        self,
        ids: Tensor,
        targets: Targets | None = None,
        condition: Condition | None = None,
        cache: Cache | None = None,
        label_smoothing: float = 0.0,
    ) -> Tensor | Losses:
        """Logits (B, T, V) for ids (B, T). Given targets, the losses, and no logits are kept."""
        x, router_logits = self.transform(ids, condition, cache)
        if targets is None:
            return self.logits(x)
        x = targets.select(x)  # only the positions that have a target
        loss = cross_entropy(x, self.head, targets.ids, label_smoothing, self.compiled, self.matmul)
        if not router_logits:
            return Losses(loss)
        return Losses(loss, routing_losses(router_logits, targets, self.config.experts_per_token))

    def transform(
        self, ids: Tensor, condition: Condition | None = None, cache: Cache | None = None
    ) -> tuple[Tensor, list[Tensor]]:
        """All but the output layer: a vector (B, T, C) for each token, and any router logits."""
        T = ids.shape[1]
        positions = torch.arange(T, device=ids.device) if cache is None else cache.advance(T)
        x = self.drop(self.wte(ids) + self.wpe(positions))
        if condition is not None and self.config.projects_condition:
            condition = self._project(condition)
        router_logits = []
        for block in self.h:
            if self.activation_checkpointing and self.training:
                # Keep only the block's input, and run the block again in the backward pass.
                x, routed = checkpoint(block, x, condition, cache, use_reentrant=False)
            else:
                x, routed = block(x, condition, cache)
            if routed is not None:
                router_logits.append(routed)
        return self.ln_f(x), router_logits

    @property
    def head(self) -> Tensor:
        """The output layer (V, C). Weight tying: it is the token embedding, used a second time."""
        return self.wte.weight

    def logits(self, x: Tensor) -> Tensor:
        """For scoring and sampling. Training computes the same product in loss.py, in chunks."""
        return self.matmul(x, self.head.T)

    def compile_blocks(self, any_shape: bool = False) -> None:
        """The blocks are alike, so one compilation serves all. In place, it renames no weight."""
        for block in self.h:
            block.compile(dynamic=any_shape or None)  # None: compile again if the shape changes
        self.compiled = True

    def _initialise(self, seed: int) -> None:
        """Linear layers and embeddings. Any other layer keeps the values that it made itself."""
        # GPT-2's 0.02 at its width of 768, scaled to keep activations the same size at others.
        std = 0.02 * (768 / self.config.n_embd) ** 0.5
        for name, layer in self.named_modules():
            if not isinstance(layer, Linear | ExpertLinear | nn.Linear | nn.Embedding):
                continue
            # Seeded by name, so that two models of one seed agree wherever their shapes do.
            torch.default_generator.manual_seed(zlib.crc32(f"{seed} {name}.weight".encode()))
            nn.init.normal_(layer.weight, std=2 * std if name in ("wte", "wpe") else std)
            if name.endswith("c_proj"):  # GPT-2 scales these down. At 0, a new block adds nothing
                nn.init.zeros_(layer.weight)
            if isinstance(layer, nn.Linear) and layer.bias is not None:
                nn.init.zeros_(layer.bias)
        # A new model's last vector is still its token's embedding, so through the tied head it
        # would predict that same token. Mixed signs cancel that, and the loss starts near ln(V).
        self.ln_f.weight.data[0::2], self.ln_f.weight.data[1::2] = 0.5, -0.5

    def _project(self, condition: Condition) -> Condition:
        """(B, N, width) -> (B, N * slots, C). Attention chooses among vectors, so a condition of
        only one, such as an embedding, is first spread over several."""
        slots = self.condition_proj(condition.vectors).unflatten(2, (self.config.slots, -1))
        mask = condition.mask.repeat_interleave(self.config.slots, dim=1)
        return Condition(slots.flatten(1, 2), mask)


class Losses(NamedTuple):
    """Sums over targets, not means: only the caller knows how many targets its whole step has."""

    cross_entropy: Tensor
    routing: Routing | None = None  # only with experts

    def objective(self) -> Tensor:
        """What training minimises."""
        return self.cross_entropy + self.routing.penalty() if self.routing else self.cross_entropy

    def named(self) -> dict[str, Tensor]:
        return {"loss": self.cross_entropy, **(self.routing._asdict() if self.routing else {})}


class Condition(NamedTuple):
    """What cross-attention reads: a caption's word vectors, say, or one embedding."""

    vectors: Tensor  # (B, N, width)
    mask: Tensor  # (B, N), False at padding


class CrossAttention(nn.Module):
    """Attention whose queries come from the tokens, and its keys and values from the condition."""

    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.n_head, self.dropout = config.n_head, config.dropout
        self.q_attn = Linear(config.n_embd, config.n_embd)
        self.c_attn = Linear(config.n_embd, 2 * config.n_embd)
        self.c_proj = Linear(config.n_embd, config.n_embd)
        self.attend = F.scaled_dot_product_attention

    def forward(self, x: Tensor, condition: Condition, cache: Cache | None) -> Tensor:
        def keys_and_values() -> tuple[Tensor, Tensor]:
            k, v = self.c_attn(condition.vectors).chunk(2, dim=2)
            return _split_heads(k, self.n_head), _split_heads(v, self.n_head)

        # The condition is the same for every new token, so generation computes these only once.
        k, v = keys_and_values() if cache is None else cache.once(self, keys_and_values)
        q = _split_heads(self.q_attn(x), self.n_head)
        mask = condition.mask[:, None, None, :]  # the same for every head and every token
        return self.c_proj(_join_heads(self.attend(q, k, v, mask, self.dropout * self.training)))
