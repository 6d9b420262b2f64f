"""The machine that a run uses: its device, its precision, and the other ranks.

`torchrun` starts one process, a rank, for each device. Gradients travel between ranks on the device
(NCCL on CUDA). Counts and decisions travel on the CPU (gloo), so that agreeing on them never waits
for a GPU. With one rank, every exchange here is a no-op.
"""

import ctypes
import os
import platform
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from config import RULES
from errors import UserError
from model import GPT
from speedups.cast_once import cast_once, has_native_bf16
from support.failures import use_card, warn_of_unseen_card
from support.ranks import process_group

PRECISIONS = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
T = TypeVar("T")


@dataclass(frozen=True)
class Machine:
    device: torch.device
    precision: str = "fp32"
    rank: int = 0
    world: int = 1  # how many ranks there are
    before_exchange: Callable[[], None] = field(default=lambda: None, compare=False, repr=False)

    @property
    def dtype(self) -> torch.dtype:
        return PRECISIONS[self.precision]

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def autocast(self) -> AbstractContextManager[Any]:
        """Matrix products in 16 bits; the weights, norms and losses stay in 32."""
        if self.precision == "fp32":
            return nullcontext()
        return torch.autocast(self.device.type, self.dtype)

    @contextmanager
    def evaluating(self, model: GPT) -> Iterator[None]:
        """No dropout, no gradients, and no compiling for shapes that will not come again."""
        training = model.training
        eager = torch.compiler.set_stance("force_eager") if model.compiled else nullcontext()
        cast = nullcontext() if self.precision == "fp32" else cast_once(model, self.dtype)
        try:
            model.eval()
            with torch.no_grad(), self.autocast(), eager, cast:
                yield
        finally:
            model.train(training)

    def gather(self, values: Any) -> np.ndarray:
        """Every rank's numbers, stacked in the order of the ranks."""
        everyone = np.zeros((self.world, *np.shape(values)))
        everyone[self.rank] = values
        return self.sum(everyone)

    def sum(self, values: Any) -> np.ndarray:
        total = torch.tensor(values, dtype=torch.float64)
        if self.world > 1:
            self.before_exchange()
            dist.all_reduce(total)
        return total.numpy()

    def from_main(self, work: Callable[[], T]) -> T:
        """Do some work on the first rank alone, and give its result or its error to all."""
        if self.world == 1:
            return work()
        outcome: list[Any] = [None]
        if self.is_main:
            try:
                outcome = [work()]
            except (UserError, OSError) as error:
                outcome = [UserError(str(error))]
        self.before_exchange()
        dist.broadcast_object_list(outcome, device=torch.device("cpu"))
        if isinstance(outcome[0], UserError):
            raise outcome[0]
        return outcome[0]

    def check_same(self, facts: dict[str, Any]) -> None:
        """Refuse to go on, on every rank, unless all have these same facts."""
        everyone = [facts] * self.world
        if self.world > 1:
            dist.all_gather_object(everyone, facts)
        first = everyone[0]
        for rank, own in enumerate(everyone):
            if names := [name for name in first | own if first.get(name) != own.get(name)]:
                raise UserError(
                    f"ranks 0 and {rank} differ in {', '.join(names)}; "
                    "every node needs the same command and the same files"
                )


def choose_machine(
    device_name: str = "auto", precision: str = "auto", rules: int = RULES
) -> Machine:
    """One process on one device. Under torchrun, that device is the rank's own."""
    counts = {"cuda": torch.cuda.device_count(), "mps": int(torch.backends.mps.is_available())}
    if device_name == "auto":
        device_name = next((kind for kind, number in counts.items() if number), "cpu")
        if device_name == "cpu":
            warn_of_unseen_card()
    kind, _, number = device_name.lower().partition(":")
    if kind not in ("cuda", "mps", "cpu") or not (number or "0").isdecimal():
        raise UserError(f"--device {device_name} is unknown; give cuda, cuda:N, mps or cpu")
    if number and kind != "cpu" and int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > 1:
        raise UserError(
            f"--device {device_name} would put all ranks on one card; give --device {kind}"
        )
    device = torch.device("cpu")
    if kind != "cpu":
        device = torch.device(kind, int(number or os.environ.get("LOCAL_RANK", "0")))
        if device.index >= counts[kind]:
            raise UserError(
                f"there is no {device}: torch sees {counts[kind]} such devices; "
                "use fewer ranks, or --device cpu"
            )
    if kind == "cuda":
        use_card(device)
    if kind == "cpu":
        _keep_freed_memory()
    if precision == "auto" and kind == "cuda":
        precision = "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    if precision == "auto" and kind == "cpu" and has_native_bf16() and rules > 1:
        precision = "bf16"
    return Machine(device, "fp32" if precision == "auto" else precision)


def can_compile(machine: Machine) -> bool:
    """Compiling pays on a GPU, where it needs Triton and a card that Triton supports."""
    if machine.device.type != "cuda" or not find_spec("triton"):
        return False
    return torch.cuda.get_device_capability(machine.device) >= (8, 0)


def cores() -> int:
    """Those that this process may use, which in a container or a cluster job is not all."""
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def _keep_freed_memory() -> None:
    """glibc hands large blocks back to the system, which zeroes them again at the next step."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4  # from malloc.h
        ctypes.CDLL(None).mallopt(trim_threshold, 2**31 - 1)
        ctypes.CDLL(None).mallopt(mmap_max, 0)


@contextmanager
def join_ranks(machine: Machine) -> Iterator[Machine]:
    """The machine with its place among the ranks that torchrun started, if it started any."""
    with process_group(machine.device) as (rank, world):
        yield replace(machine, rank=rank, world=world)
