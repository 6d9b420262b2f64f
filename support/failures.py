"""Failures of torch that a user can put right, each in one line: cards, memory and compiling."""

import functools
import gc
import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar, cast

import torch

from config import Settings
from errors import OutOfMemory, UserError, summary
from support.console import warn

Training = TypeVar("Training", bound=Callable[..., Any])


def _install(cuda: str) -> str:
    return (
        f"pip install --force-reinstall torch --index-url https://download.pytorch.org/whl/{cuda}"
    )


def use_card(device: torch.device) -> None:
    """torch counts a card that it cannot run anything on, so try one."""
    try:
        torch.cuda.set_device(device)
        torch.ones(1, device=device).add_(1).item()
    except RuntimeError as error:
        built = f"this torch, which is built for CUDA {torch.version.cuda}"
        cause = f"{device} cannot be used ({summary(error)})"
        if "too old" in str(error) or "driver version is insufficient" in str(error):
            cause = (
                f"the NVIDIA driver is too old for {built}; update it, or run: {_install('cu126')}"
            )
        elif "no kernel image" in str(error):
            # The wheels for CUDA 12.6 go from Maxwell to Hopper; those for 13.0 begin at Turing.
            wheel = "cu126" if torch.cuda.get_device_capability(device) < (10, 0) else "cu130"
            name = torch.cuda.get_device_name(device)
            cause = f"there are no kernels for the {name} in {built}; run: {_install(wheel)}"
        raise UserError(f"{cause} ; or give --device cpu") from error


@functools.cache  # so that it is said once
def warn_of_unseen_card() -> None:
    """For when torch has found no GPU, and the user did not ask for the CPU."""
    if sys.platform == "darwin" and torch.backends.mps.is_built():
        warn("torch cannot use this Mac's GPU, which needs a newer macOS; using the CPU")
    elif shutil.which("nvidia-smi") and os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1"):
        listed = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True).stdout
        if listed.startswith("GPU") and not torch.version.cuda:
            warn(f"using the CPU, as this torch has no CUDA; for the GPU, run: {_install('cu130')}")
        elif listed.startswith("GPU") or "mismatch" in listed:
            card = listed.splitlines()[0]
            warn(f"using the CPU, as torch sees no GPU; nvidia-smi says: {card}")


@contextmanager
def explain_failures(memory_remedy: str, retry_with: int = 0) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        signs = "out of memory", "can't allocate memory", "bad_alloc", "ALLOC_FAILED"
        if isinstance(error, MemoryError) or any(sign in str(error) for sign in signs):
            failure = OutOfMemory(f"out of memory; {memory_remedy}")
            failure.retry_with = retry_with
            raise failure from error
        # torch.compile needs a C++ compiler and, on a CPU, a path to torch without a space in it.
        if type(error).__name__ in ("InductorError", "BackendCompilerFailed"):
            raise UserError(f"compiling failed ({summary(error)}); give --no-compile") from error
        raise


def explain_training(plan: Settings, world: int) -> Any:
    """With several ranks there is no retry: the others are waiting in the middle of the step."""
    ours = world == 1 and "micro_batch" not in plan.given()
    remedy = f"try a --micro-batch below {plan.micro_batch}, or --activation-checkpointing"
    if plan.micro_batch == 1:
        remedy = "try --activation-checkpointing, a shorter --context or a smaller model"
    return explain_failures(remedy, retry_with=plan.micro_batch // 2 if ours else 0)


def halving_the_micro_batch(train: Training) -> Training:
    """After running out of memory, train again. The step that failed may have changed some weights
    and not others, so the run goes on from its last checkpoint."""

    @functools.wraps(train)
    def retrying(settings: Settings, *arguments: Any, **named: Any) -> Any:
        while True:
            try:
                return train(settings, *arguments, **named)
            except OutOfMemory as error:
                if not error.retry_with:
                    raise
                settings = settings.inherit(micro_batch=error.retry_with)
            warn(f"out of memory; going on with --micro-batch {settings.micro_batch}")
            gc.collect()
            torch.cuda.empty_cache()

    return cast(Training, retrying)
