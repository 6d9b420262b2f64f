"""Keep the bias of attention's keys where it is.

That bias adds the same to all of a query's scores, which softmax ignores. So its gradient is only
rounding noise, which AdamW would scale up until two equal runs drift apart.
"""

from torch import Tensor, nn, tensor
from torch.optim import Optimizer

from model import CrossAttention, SelfAttention
from support.parallel import shard_like


def freeze_key_bias(model: nn.Module, optimizer: Optimizer) -> None:
    masks: dict[Tensor, Tensor] = {}  # for each c_attn's bias: 0 where it belongs to the keys
    for layer in model.modules():
        parts = {SelfAttention: "qkv", CrossAttention: "kv"}.get(type(layer))
        own = dict(layer.named_parameters()) if parts else {}
        if parts and (bias := own.get("c_attn.bias")) is not None:
            width = min(own["c_attn.weight"].shape)
            mask = tensor([float(part != "k") for part in parts], device=bias.device)
            if len(bias) == len(parts) * width:  # else the layer has been changed
                masks[bias] = shard_like(mask.repeat_interleave(width), bias)

    def zero_gradients(*_: object) -> None:
        for bias, mask in masks.items():
            if bias.grad is not None:
                bias.grad *= mask

    optimizer.register_step_pre_hook(zero_gradients)
