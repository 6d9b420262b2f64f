"""How much arithmetic a model needs, and how much a device can do."""

import statistics
import time
from collections.abc import Callable

import numpy as np
import torch

from model import GPTConfig
from speedups.matmul import linear


def forward_flops(config: GPTConfig, length: float = 0, targets: float = 1) -> float:
    """For a token: a multiplication and an addition for each weight that it uses, and attention
    over half of its sequence. Only a share of the tokens, the `targets`, need logits. Training
    takes three times as many."""
    C, mlps = config.n_embd, config.experts_per_token if config.experts else 1
    block = (6 if config.condition_width else 4) * C * C + mlps * 2 * C * config.n_inner
    blocks = config.n_layer * (block + C * (length or config.context))
    return 2 * (blocks + targets * C * config.vocab_size)


def matmul_rate(device: torch.device, dtype: torch.dtype, quick: bool = False) -> float:
    """Operations a second in large matrix products, by the quickest kernel that we know."""
    n = (8192 if device.type == "cuda" else 2048) // (2 if quick else 1)
    matrix = torch.randn(n, n, generator=torch.Generator()).to(device, dtype)
    times = 10 if device.type == "cuda" else 1
    seconds = median_seconds(
        lambda: [linear(matrix, matrix).shape for _ in range(times)], device, 7
    )
    return 2 * times * n**3 / seconds


def median_seconds(work: Callable[[], object], device: torch.device, times: int = 1) -> float:
    """After one run to warm up."""
    marks = []
    for _ in range(1 + times):
        work()
        if device.type != "cpu":
            torch.accelerator.synchronize()
        marks.append(time.perf_counter())
    return statistics.median(np.diff(marks))
