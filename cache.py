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


class Cache:
    def __init__(self, capacity: int, padding: Tensor, fixed_shape: bool = False) -> None:
        """Room for `capacity` columns, of which sequence b's first `padding[b]` are not tokens.
        With `fixed_shape`, attention is always given all columns, as a CUDA graph needs."""
        self.capacity = round_up(capacity, 64)  # fewer shapes mean fewer kernels to choose
        self.padding = padding[:, None]
        self.fixed_shape = fixed_shape
        self.length = 0
        self.layers: dict[nn.Module, KeysAndValues] = {}
        self._next = padding.new_zeros(())  # `length` again, on the device, where a graph sees it

    def advance(self, n_new: int) -> Tensor:
        """Begin a forward pass over `n_new` columns, and return their positions (B, T)."""
        self.length += n_new
        S = self.capacity if self.fixed_shape else round_up(self.length, 64)
        columns = torch.arange(S, device=self.padding.device)
        self._new = new = self._next + columns[:n_new]
        self._next += n_new
        # The causal mask is built here, as `is_causal` would put the first new token at column 0.
        causal = columns <= new[:, None]  # (T, S)
        real = (columns >= self.padding)[:, None, None, :]  # (B, 1, 1, S)
        itself = columns == new[:, None]  # padding attends to itself, or its softmax is 0 / 0
        self._mask = (causal & real) | itself
        return (new - self.padding).clamp(min=0)

    def extend(self, layer: nn.Module, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Add a layer's new keys and values (B, H, T, D); return all S, and the attention mask."""
        if layer not in self.layers:
            B, H, _, D = k.shape
            shape = (B, H, self.capacity, D)
            self.layers[layer] = k.new_zeros(shape), v.new_zeros(shape)
        keys, values = self.layers[layer]
        keys.index_copy_(2, self._new, k)
        values.index_copy_(2, self._new, v)
        S = self._mask.shape[3]
        return keys[:, :, :S], values[:, :, :S], self._mask

    def once(self, layer: nn.Module, compute: Callable[[], KeysAndValues]) -> KeysAndValues:
        """For cross-attention, whose keys and values do not grow: computed at the first call."""
        if layer not in self.layers:
            self.layers[layer] = compute()
        return self.layers[layer]
