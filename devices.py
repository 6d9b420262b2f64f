"""The machine that a run uses: its device, its precision, and how much fits in its memory.

`torchrun` starts one process, a rank, for each device. A `Machine` is a single rank, for which
every exchange is a no-op. core/parallel.py has the subclass that really exchanges.
"""

import ctypes
import os
import platform
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from batches import Batch
from core.console import say
from errors import UserError, summary
from loss import chunk_size
from model import GPT
from moe import ExpertLinear

PRECISIONS = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
T = TypeVar("T")


@dataclass(frozen=True)
class Machine:
    """All ranks must call each method together, from `sum` on."""

    device: torch.device
    precision: str = "fp32"
    rank: int = 0
    world: int = 1  # how many ranks there are

    @property
    def dtype(self) -> torch.dtype:
        return PRECISIONS[self.precision]

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def autocast(self) -> AbstractContextManager[Any]:
        """Matrix products in 16 bits; the weights, norms and losses stay in 32."""
        return torch.autocast(self.device.type, self.dtype, enabled=self.precision != "fp32")

    @contextmanager
    def evaluating(self, model: GPT) -> Iterator[None]:
        """No dropout, no gradients, and no compiling for shapes that will not come again."""
        training = model.training
        eager = torch.compiler.set_stance("force_eager") if model.compiled else nullcontext()
        # Autocast remembers its casts of whole weights, but would cast an expert's at every token.
        kept = {m: m.weight for m in model.modules() if isinstance(m, ExpertLinear)}
        try:
            model.eval()
            for layer, weight in kept.items():
                layer.weight = nn.Parameter(weight.detach().to(self.dtype))
            with torch.no_grad(), self.autocast(), eager:
                yield
        finally:
            model.train(training)
            for layer, weight in kept.items():
                layer.weight = weight

    def sum(self, values: Any) -> np.ndarray:
        """Of all ranks' numbers."""
        return np.array(values, np.float64)

    def gather(self, values: Any) -> np.ndarray:
        """Every rank's numbers, stacked in the order of the ranks."""
        everyone = np.zeros((self.world, *np.shape(values)))
        everyone[self.rank] = values
        return self.sum(everyone)

    def read(self, value: Any) -> Any:
        """With each tensor in it as plain numbers, its mean over the ranks. This makes the host
        wait for a GPU, which otherwise it runs ahead of."""
        if isinstance(value, dict):
            return {name: self.read(inner) for name, inner in value.items()}
        if isinstance(value, list | tuple):
            return list(map(self.read, value))
        if isinstance(value, Tensor | np.ndarray | np.generic):
            return (self.sum(self.whole(value).tolist()) / self.world).tolist()
        return value

    def from_main(self, work: Callable[[], T]) -> T:
        """Do some work on the first rank alone, and give its result or its error to all."""
        return work()

    def check_same(self, facts: dict[str, Any]) -> None:
        """Refuse to go on unless the ranks agree on each fact that is not None."""

    def wrap(self, model: GPT, shard: bool) -> nn.Module:
        """The model, such that a backward pass averages the ranks' gradients."""
        return model

    def even_out(self, batches: list[Batch], model: GPT) -> list[Batch]:
        """With empty micro-batches added, until all ranks have equally many."""
        return batches

    def share_out(self, work: Callable[..., list[Tensor]], matrices: list[Tensor]) -> list[Tensor]:
        """work(matrices), of which each rank computes a part."""
        return work(matrices)

    def whole(self, value: Any) -> Any:
        """Under --shard, a rank has only a slice of a tensor. This is all of it."""
        return value

    def slice_like(self, value: Any, weight: Tensor) -> Any:
        """The reverse: of a tensor of the weight's shape, the slice that this rank keeps."""
        return value

    def whole_model(self, model: GPT) -> GPT:
        """A model that a rank can run without the others."""
        return model


def choose_machine(device_name: str = "auto", precision: str = "auto") -> Machine:
    """One process on one device. Under torchrun, that device is the rank's own."""
    counts = {"cuda": torch.cuda.device_count(), "mps": int(torch.backends.mps.is_available())}
    if device_name == "auto":
        device_name = next((kind for kind, number in counts.items() if number), "cpu")
    kind, _, number = device_name.lower().partition(":")
    if kind not in ("cuda", "mps", "cpu") or not (number or "0").isdecimal():
        raise UserError(f"--device {device_name} is unknown; give cuda, cuda:N, mps or cpu")

    if kind == "cpu":
        device = torch.device("cpu")
        _keep_freed_memory()
    elif number and int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > 1:
        raise UserError(f"--device {device_name} would put all ranks on one card; give {kind}")
    else:
        device = torch.device(kind, int(number or os.environ.get("LOCAL_RANK", "0")))
        if device.index >= counts[kind]:
            raise UserError(
                f"there is no {device}: torch sees {counts[kind]} such devices; "
                "use fewer ranks, or --device cpu"
            )
    if kind == "cuda":
        torch.cuda.set_device(device)
    return Machine(device, _fastest_precision(kind) if precision == "auto" else precision)


def _fastest_precision(kind: str) -> str:
    """Where bfloat16 is not native, it is many times slower than float32."""
    if kind == "cuda":
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    has = torch.cpu.get_capabilities()
    native = torch.backends.mkldnn.is_available() and (
        has.get("avx512_bf16") or has.get("amx_bf16")
    )
    return "bf16" if kind == "cpu" and native else "fp32"


def _keep_freed_memory() -> None:
    """glibc hands large blocks back to the system, which zeroes them again at the next step."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4  # from malloc.h
        ctypes.CDLL(None).mallopt(trim_threshold, 2**31 - 1)
        ctypes.CDLL(None).mallopt(mmap_max, 0)


def can_compile(machine: Machine) -> bool:
    """Compiling pays on a GPU that Triton supports. Triton needs a C compiler and Python.h."""
    if machine.device.type != "cuda" or torch.cuda.get_device_capability(machine.device) < (8, 0):
        return False
    try:
        torch.compile(lambda x: x.sin() + 1)(torch.zeros(2, device=machine.device))
    except Exception as error:  # each missing part fails in a way of its own
        say(f"compiling does not work here, so this goes on without it: {summary(error)}")
        return False
    return True


def cores() -> int:
    """Those that this process may use, which in a container or a cluster job is not all."""
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def parameter_counts(model: GPT) -> tuple[int, int]:
    """All parameters, and those that one token uses."""
    total = sum(weight.numel() for weight in model.parameters())
    layers = [layer for layer in model.modules() if isinstance(layer, ExpertLinear)]
    one_expert = sum(w.shape[1:].numel() for layer in layers for w in layer.parameters())
    return total, total - one_expert * (model.config.experts - model.config.experts_per_token)


def fitting_tokens(model: GPT, machine: Machine, shards: int = 1) -> int:
    """How many tokens a rank should compute at once. At least a whole context."""
    config, device = model.config, machine.device
    per_token = bytes_per_token(model, machine)
    if device.type != "cuda":  # more would use more memory, and be no faster
        return max(config.context, int(min(4096, 2e8 * machine.dtype.itemsize / per_token)))
    # Weights, gradients and AdamW's two means, 4 bytes each; then 16-bit copies and DDP's buckets.
    fixed = 22 * parameter_counts(model)[0] / shards
    # A chunk's logits as they are made, and in 32 bits; and a byte each to spare.
    per_logit = machine.dtype.itemsize + 5
    loss_chunk = per_logit * chunk_size(config.vocab_size, device) * config.vocab_size
    free = 0.8 * torch.cuda.get_device_properties(device).total_memory - fixed - loss_chunk
    return max(config.context, int(free / per_token))


def bytes_per_token(model: GPT, machine: Machine) -> float:
    """About how much the forward pass keeps for the backward pass."""
    config, itemsize = model.config, machine.dtype.itemsize
    widths = 2 * config.n_inner + (18 if config.condition_width else 12) * config.n_embd
    if config.experts:
        widths += config.experts_per_token * (2 * config.n_inner + 4 * config.n_embd)
    if config.dropout and machine.device.type != "cuda":  # then attention is spelled out in full
        widths += 3 * config.n_head * config.context
    logits = 12 * config.vocab_size if model.training and not model.chunked_loss else 0
    if model.activation_checkpointing:  # a block, its gradients, and each block's float32 input
        return logits + 2 * widths * itemsize + 4 * config.n_layer * config.n_embd
    return logits + config.n_layer * widths * itemsize
