"""Causal attention in bfloat16 on a CPU, where torch's 16-bit kernel is slower than its 32-bit one.

Plain matrix products are fast there, so attention is written out, for a block of queries at a
time. A block needs no keys beyond its own end, which saves nearly half of the work.

Shapes: G sequences times heads, T tokens, D a head's width.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

BLOCK = 256  # queries


def attend(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout: float, is_causal: bool = False
) -> Tensor:
    """F.scaled_dot_product_attention"""
    if not q.is_cpu:
        return F.scaled_dot_product_attention(q, k, v, mask, dropout, is_causal=is_causal)
    with torch.autocast("cpu", enabled=False):
        plain = is_causal and not dropout and not torch.compiler.is_compiling()
        if plain and q.dtype == k.dtype == torch.bfloat16:
            return _Causal.apply(*(x.flatten(0, 1) for x in (q, k, v))).view(q.shape)
        q, k, v = q.float(), k.float(), v.float()
        return F.scaled_dot_product_attention(q, k, v, mask, dropout, is_causal=is_causal)


def _blocks(T: int) -> list[slice]:
    return [slice(start, min(start + BLOCK, T)) for start in range(0, T, BLOCK)]


class _Causal(torch.autograd.Function):
    """q, k and v are (G, T, D). The attention weights are kept for the backward pass."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        q, k, v = (q * q.shape[2] ** -0.5).contiguous(), k.contiguous(), v.contiguous()
        future = q.new_full([min(BLOCK, q.shape[1])] * 2, -torch.inf).triu(1)
        y, kept = q.new_empty(q.shape), []
        for block in _blocks(q.shape[1]):
            scores = q[:, block] @ k[:, : block.stop].mT
            scores[:, :, block] += future[: scores.shape[1], : scores.shape[1]]
            kept.append(torch.softmax(scores, dim=2, out=scores))
            y[:, block] = kept[-1] @ v[:, : block.stop]
        ctx.save_for_backward(q, k, v, *kept)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        q, k, v, *kept = ctx.saved_tensors
        grad_q, grad_k, grad_v = q.new_empty(q.shape), q.new_zeros(q.shape), q.new_zeros(q.shape)
        for block, weights in zip(_blocks(q.shape[1]), kept, strict=True):
            seen = slice(block.stop)
            grad_weights = grad[:, block] @ v[:, seen].mT
            grad_scores = torch._softmax_backward_data(grad_weights, weights, 2, weights.dtype)
            grad_q[:, block] = grad_scores @ k[:, seen]
            grad_k[:, seen] += grad_scores.mT @ q[:, block]
            grad_v[:, seen] += weights.mT @ grad[:, block]
        return grad_q.mul_(q.shape[2] ** -0.5), grad_k, grad_v
