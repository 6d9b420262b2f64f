"""Every expert's linear layer on its own group of tokens, though the groups' sizes always change.

Shapes: P (token, expert) pairs sorted by expert, E experts, K inputs, N outputs.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from moe import grouped as plain
from speedups import matmul

STEP = 32  # a CPU builds a kernel for each size of product, so groups grow to multiples of this


def grouped(x: Tensor, weight: Tensor, bias: Tensor, experts: Tensor) -> Tensor:
    """As moe.grouped: x (P, K), weight (E, K, N), bias (E, N), and each pair's expert (P,)."""
    device = x.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype
    if has_grouped_mm(x.device, dtype) and weight.shape[1] % 8 == weight.shape[2] % 8 == 0:
        # The sizes stay on the device, so the host need not wait to learn them.
        own = experts[:, None] == torch.arange(len(weight), device=x.device)
        ends = own.sum(dim=0).cumsum(dim=0).int()
        return F.grouped_mm(x.to(dtype), weight.to(dtype), offs=ends) + own.to(dtype) @ bias
    if not torch.is_grad_enabled() and len(x) < STEP:  # generation, where few experts have work
        return plain(x, weight, bias, experts)
    sizes = experts.bincount(minlength=len(weight)).tolist()
    return _Grouped.apply(x.to(dtype), weight.to(dtype), bias.to(dtype), sizes)


def has_grouped_mm(device: torch.device, dtype: torch.dtype) -> bool:
    on_cuda = device.type == "cuda" and dtype == torch.bfloat16 and not torch.version.hip
    return on_cuda and torch.cuda.get_device_capability(device) >= (8, 0)


def _windows(sizes: list[int]) -> list[tuple[slice, slice, slice]]:
    """For each group: its rows; a rounder number of rows around them; and its place in those."""
    found, start, total = [], 0, sum(sizes)
    for size in sizes:
        wide = min(size + -size % STEP, total)
        first = min(start, total - wide)
        within = slice(start - first, start - first + size)
        found.append((slice(start, start + size), slice(first, first + wide), within))
        start += size
    return found


class _Grouped(torch.autograd.Function):
    """The extra rows are the neighbours', whose results are dropped."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, sizes: list[int]) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.windows, y = _windows(sizes), x.new_empty(len(x), weight.shape[2])
        for expert, (rows, wide, within) in enumerate(ctx.windows):
            torch.add(matmul.linear(x[wide], weight[expert])[within], bias[expert], out=y[rows])
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        x, weight = ctx.saved_tensors
        grad_x, grad_weight, grad_bias = torch.empty_like(x), torch.empty_like(weight), []
        for expert, (rows, wide, within) in enumerate(ctx.windows):
            grad_x[rows] = matmul.linear(grad[wide], weight[expert].T)[within]
            own = torch.zeros_like(x[wide])
            own[within] = x[rows]
            grad_weight[expert] = matmul.linear(own.T, grad[wide])
            grad_bias.append(grad[rows].sum(dim=0))
        return grad_x, grad_weight, torch.stack(grad_bias), None
