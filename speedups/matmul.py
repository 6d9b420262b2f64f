"""A faster float32 matrix product for AMD's processors.

On x86, torch leaves float32 products to Intel's MKL, which gives AMD's processors slower kernels,
and a single vector a single thread. oneDNN, which torch also carries, does not. Everywhere else,
and for small products, this is torch's own product.

Shapes: M vectors, K inputs, N outputs.
"""

import math
from typing import Any

import torch
from torch import Tensor

SLOW_MKL = (
    torch.backends.mkl.is_available()
    and torch.backends.mkldnn.is_available()
    and "AMD" in torch.cpu.get_capabilities().get("cpu_name", "")
)
_LARGE = 2**18  # weights, or 64 times as many multiplications: below that, oneDNN only costs time


def addmm(bias: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    return linear(x, weight, bias)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x @ weight + bias"""
    flat = x.reshape(x.shape[:-1].numel(), x.shape[-1])
    plain = x.is_cpu and x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    if SLOW_MKL and plain and x.numel() and weight.numel() * max(1, len(flat) // 64) >= _LARGE:
        y = _product(flat, weight, bias)
    else:  # F.linear would need weight.T, which autocast would cast anew at every call
        y = flat @ weight if bias is None else torch.addmm(bias, flat, weight)
    return y.view(*x.shape[:-1], weight.shape[1])


@torch.library.custom_op("flatgpt::product", mutates_args=())
def _product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """(M, K) @ (K, N) + (N,)"""
    if len(x) > 1 or not weight.is_contiguous():
        return torch.ops.mkldnn._linear_pointwise(x, weight.T, bias, "none", [], "")
    # One vector, as in generation, only waits for memory. Each thread reads a part of the weights.
    parts = math.gcd(torch.get_num_threads(), len(weight))
    y = (x.reshape(parts, 1, -1) @ weight.unflatten(0, (parts, -1))).sum(dim=0)
    return y if bias is None else y + bias


def _keep(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
    x, weight = ctx.saved_tensors
    grad_bias = grad.sum(dim=0) if ctx.needs_input_grad[2] else None
    return _product(grad, weight.T, None), _product(x.T, grad, None), grad_bias


_product.register_autograd(_backward, setup_context=_keep)
_product.register_fake(lambda x, weight, bias: x.new_empty(x.shape[0], weight.shape[1]))
