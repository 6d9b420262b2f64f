"""The KV cache (of keys and values): generate a token without recomputing the ones before it.

A token's keys and values depend on earlier tokens alone, so they never change once computed.
Prompts of unequal length are padded on the left, so that every sequence writes its next token at
the same column; a sequence's positions count from the end of its padding.

Shapes: B sequences, H heads, T new tokens, S columns so far (rounded up), D a head's width.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from loss import round_up

KeysAndValues = tuple[Tensor, Tensor]


def _rounded(n: int) -> int:
    return round_up(n, 64)  # fewer shapes mean fewer kernels to compile


class Cache:
    def __init__(self, capacity: int, padding: Tensor) -> None:
        """Room for `capacity` columns, of which sequence b's first `padding[b]` are not tokens."""
        self.capacity = capacity
        self.padding = padding[:, None]
        self.length = 0
        self.layers: dict[nn.Module, KeysAndValues] = {}
        self._mask = torch.empty(0)

    def advance(self, n_new: int) -> Tensor:
        """Begin a forward pass over `n_new` columns, and return their positions (B, T)."""
        self.length += n_new
        columns = torch.arange(_rounded(self.length), device=self.padding.device)
        new = columns[self.length - n_new : self.length]
        # The causal mask is built here, as `is_causal` would put the first new token at column 0.
        causal = columns <= new[:, None]  # (T, S)
        real = (columns >= self.padding)[:, None, None, :]  # (B, 1, 1, S)
        itself = columns == new[:, None]  # padding attends to itself, or its softmax is 0 / 0
        self._mask = causal & real | itself
        return (new - self.padding).clamp(min=0)

    def extend(self, layer: nn.Module, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Add a layer's new keys and values (B, H, T, D); return all S, and the attention mask."""
        B, H, T, D = k.shape
        if layer not in self.layers:
            shape = (B, H, _rounded(self.capacity), D)
            self.layers[layer] = k.new_zeros(shape), v.new_zeros(shape)
        keys, values = (kept[:, :, : _rounded(self.length)] for kept in self.layers[layer])
        new = slice(self.length - T, self.length)
        keys[:, :, new], values[:, :, new] = k, v
        return keys, values, self._mask

    def once(self, layer: nn.Module, compute: Callable[[], KeysAndValues]) -> KeysAndValues:
        """For cross-attention, whose keys and values do not grow: computed at the first call."""
        if layer not in self.layers:
            self.layers[layer] = compute()
        return self.layers[layer]
