"""Put the kernels in the places that the model leaves for them."""

from functools import partial

from model import GPT, CrossAttention, Linear, SelfAttention
from moe import MixtureOfExperts
from speedups import attention, experts, matmul


def use_fast_kernels(model: GPT) -> GPT:
    """Each looks at its input, and leaves to torch whatever it cannot do faster."""
    for layer in model.modules():
        put = partial(setattr, layer)
        if isinstance(layer, SelfAttention | CrossAttention):
            put("attend", attention.attend)
        elif isinstance(layer, MixtureOfExperts):
            put("grouped", experts.grouped)
        elif isinstance(layer, Linear) and matmul.SLOW_MKL:
            put("addmm", matmul.addmm)
        elif isinstance(layer, GPT) and matmul.SLOW_MKL:
            put("matmul", matmul.linear)
    return model
