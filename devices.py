"""The machine that a process computes on: its device, its precision, and its place among others.

`torchrun` starts one process, a rank, for each device. A `Machine` is a rank on its own, for which
a sum over all ranks is just its own number. training/parallel.py has the subclass for several.
"""

import ctypes
import os
import platform
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
from torch import nn

from errors import UserError, summary
from model import GPT, GPTConfig
from moe import ExpertLinear
from support.console import say

PRECISIONS = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
T = TypeVar("T")


@dataclass(frozen=True)
class Machine:
    """All ranks must call each method together, from `sum` on."""

    device: torch.device
    precision: str = "fp32"
    rank: int = 0
    world: int = 1  # how many ranks there are
    group: Any = None  # with several, torch.distributed's process group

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
        """An all-reduce: every rank gets the sum of all ranks' numbers."""
        return np.array(values, np.float64)

    def gather(self, values: Any) -> np.ndarray:
        """An all-gather: every rank's numbers, stacked in the order of the ranks."""
        everyone = np.zeros((self.world, *np.shape(values)))
        everyone[self.rank] = values
        return self.sum(everyone)

    def from_main(self, work: Callable[[], T]) -> T:
        """Do some work on the first rank alone, and broadcast its result or its error."""
        return work()

    def check_same(self, facts: dict[str, Any]) -> None:
        """Refuse to go on unless the ranks agree on each fact that is not None."""


def choose_machine(device_name: str = "auto", precision: str = "auto") -> Machine:
    """One process on one device. Under torchrun, that device is the rank's own."""
    counts = {"cuda": torch.cuda.device_count(), "mps": int(torch.backends.mps.is_available())}
    if device_name.lower().startswith(("auto", "cuda")) and (counts["cuda"] or _has_nvidia_gpu()):
        _try_cuda(torch.cuda.init)
    if device_name == "auto":
        device_name = next((kind for kind, number in counts.items() if number), "cpu")
    kind, _, number = device_name.lower().partition(":")
    if kind not in ("cuda", "mps", "cpu") or not (number or "0").isdecimal():
        raise UserError(f"--device {device_name} is unknown; give cuda, cuda:N, mps or cpu")

    if kind == "cpu":
        device = torch.device("cpu")
        _keep_freed_memory()
    elif number and int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > 1:
        raise UserError(f"--device {device_name} would put all ranks on one GPU; give {kind}")
    else:
        device = torch.device(kind, int(number or os.environ.get("LOCAL_RANK", "0")))
        if device.index >= counts[kind]:
            raise UserError(
                f"there is no {device}: torch sees {counts[kind]} such devices; "
                "use fewer ranks, or --device cpu"
            )
    if kind == "cuda":
        torch.cuda.set_device(device)
        # A GPU that is too old for this build of torch fails only when it runs its first kernel.
        _try_cuda(lambda: torch.ones(1, device=device).item())
    return Machine(device, _fastest_precision(kind) if precision == "auto" else precision)


def _try_cuda(work: Callable[[], object]) -> None:
    """Stop if there is an NVIDIA GPU that torch cannot use, and not train on the CPU in silence."""
    try:
        work()
    except (AssertionError, RuntimeError) as error:
        cause = summary(error) if torch.version.cuda else "this torch was built for the CPU only"
        raise UserError(
            f"there is an NVIDIA GPU, but torch cannot use it: {cause}. Install the build of torch "
            "that suits the GPU and its driver (see docs/install.md), or give --device cpu"
        ) from error


def _has_nvidia_gpu() -> bool:
    """By the driver's own program. A GPU that the user has hidden does not count."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") or not shutil.which("nvidia-smi"):
        return False
    return subprocess.run(["nvidia-smi", "-L"], capture_output=True).stdout.startswith(b"GPU")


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


def has_grouped_kernel(config: GPTConfig, machine: Machine) -> bool:
    """For experts: Hopper and Blackwell GPUs have one, in bfloat16, for sizes that 8 divides."""
    fits = config.experts > 0 and config.n_embd % 8 == config.n_inner % 8 == 0
    in_bf16 = (machine.device.type, machine.precision) == ("cuda", "bf16")
    return fits and in_bf16 and torch.cuda.get_device_capability()[0] in (9, 10)


def peak_memory(machine: Machine) -> int:
    """In bytes; 0 for a CPU under Windows, which Python cannot ask."""
    if machine.device.type == "cuda":
        return torch.cuda.max_memory_allocated()
    if machine.device.type == "mps":
        return torch.mps.driver_allocated_memory()  # MPS keeps no peak, but seldom gives any back
    if sys.platform == "win32":
        return 0
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def parameter_counts(model: GPT) -> tuple[int, int]:
    """All parameters, and those that one token uses."""
    total = sum(weight.numel() for weight in model.parameters())
    layers = [layer for layer in model.modules() if isinstance(layer, ExpertLinear)]
    one_expert = sum(w.shape[1:].numel() for layer in layers for w in layer.parameters())
    return total, total - one_expert * (model.config.experts - model.config.experts_per_token)
