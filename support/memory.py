"""Estimates of memory: how large a model is, and how many sequences fit beside it."""

import math

import torch

from loss import chunk_size
from model import GPT
from moe import ExpertLinear


def parameter_counts(model: GPT) -> tuple[int, int]:
    """All parameters, and those that one token uses."""
    config, total = model.config, sum(p.numel() for p in model.parameters())
    layers = [layer for layer in model.modules() if isinstance(layer, ExpertLinear)]
    one_expert = sum(p[0].numel() for layer in layers for p in layer.parameters())
    return total, total - one_expert * (config.experts - config.experts_per_token)


def fitting_micro_batch(
    model: GPT, device: torch.device, dtype: torch.dtype, shards: int = 1, length: float = 0
) -> int:
    """How many sequences a rank should compute at once. A GPU must fit the longest there can be."""
    config, per_token = model.config, bytes_per_token(model, device, dtype)
    if device.type != "cuda":  # more would use more memory, and be no faster
        tokens = min(4096, 2e8 * dtype.itemsize / per_token)
        return max(1, int(tokens / max(length or config.context, config.context / 4)))
    # Weights, gradients and AdamW's two means, 4 bytes each; then 16-bit copies and DDP's buckets.
    fixed = 22 * parameter_counts(model)[0] / shards
    loss_chunk = 14 * chunk_size(config.vocab_size, device) * config.vocab_size
    free = 0.8 * torch.cuda.get_device_properties(device).total_memory - fixed - loss_chunk
    return 2 ** int(math.log2(max(1, free / per_token / config.context)))


def bytes_per_token(model: GPT, device: torch.device, dtype: torch.dtype) -> float:
    """About how much the forward pass keeps for the backward pass."""
    config = model.config
    widths = 2 * config.n_inner + (18 if config.condition_width else 12) * config.n_embd
    if config.experts:
        widths += config.experts_per_token * (2 * config.n_inner + 4 * config.n_embd)
    if config.dropout and device.type != "cuda":  # then attention is spelled out in full
        widths += 3 * config.n_head * config.context
    elif device.type == "cpu" and dtype == torch.bfloat16:  # speedups/attention.py keeps a half
        widths += config.n_head * config.context // 2
    if model.activation_checkpointing:  # a block, its gradients, and each block's float32 input
        return 2 * widths * dtype.itemsize + 4 * config.n_layer * config.n_embd
    return config.n_layer * widths * dtype.itemsize


def generation_batch(model: GPT) -> int:
    """How many sequences to generate at once, so that their KV caches stay small."""
    return max(1, min(256, 2**15 // model.config.context))
