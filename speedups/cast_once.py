"""16-bit weights for generation, which reads every weight for every token and does little else.

Autocast would cast the output layer anew for each token, and on a CPU, oneDNN would also rearrange
every matrix each time. Here both happen at a matrix's first use.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from model import GPT, Linear

Product = Callable[[Tensor], Tensor]


@contextmanager
def cast_once(model: GPT, dtype: torch.dtype) -> Iterator[None]:
    """The weights must not change inside. Wherever autocast is off, the model is as before."""
    products: dict[Any, Product] = {}
    matmul = model.matmul
    on_cpu = model.head.is_cpu and dtype == torch.bfloat16 and has_native_bf16()
    layers = {m: m.addmm for m in model.modules() if isinstance(m, Linear) and on_cpu}

    def logits(x: Tensor, weight: Tensor) -> Tensor:
        if not torch.is_autocast_enabled(x.device.type):
            return matmul(x, weight)
        if "head" not in products:
            # GPT-2's logits lie near -100, where bfloat16 moves in steps of 0.5. Their mean is
            # kept apart, in float32.
            mean = weight.mean(dim=1, keepdim=True)
            rest = _packed(weight - mean) if on_cpu else _cast(weight - mean, dtype)
            products["head"] = lambda x: rest(x) + (x * mean.T).sum(dim=-1, keepdim=True)
        return products["head"](x)

    def addmm(bias: Tensor, x: Tensor, weight: Tensor) -> Tensor:
        if not torch.is_autocast_enabled("cpu") or (len(x) > 256 and weight not in products):
            return torch.addmm(bias, x, weight)  # many tokens share the cost of rearranging
        if weight not in products:
            products[weight] = _packed(weight)
        return products[weight](x) + bias

    try:
        model.matmul = logits  # type: ignore[assignment]
        for layer in layers:
            layer.addmm = addmm  # type: ignore[assignment]
        yield
    finally:
        model.matmul = matmul
        for layer, own in layers.items():
            layer.addmm = own


def has_native_bf16() -> bool:
    """Of the CPU. Without it, bfloat16 is many times slower than float32."""
    has = torch.cpu.get_capabilities()
    return torch.backends.mkldnn.is_available() and bool(
        has.get("avx512_bf16") or has.get("amx_bf16")
    )


def _cast(weight: Tensor, dtype: torch.dtype) -> Product:
    cast = weight.to(dtype)
    return lambda x: x @ cast


def _packed(weight: Tensor) -> Product:
    packed = torch.ops.mkldnn._reorder_linear_weight(weight.bfloat16().T, 1)
    return lambda x: torch.ops.mkldnn._linear_pointwise(x.bfloat16(), packed, None, "none", [], "")
