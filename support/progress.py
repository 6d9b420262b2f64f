"""The user's hold on a running job: a progress line, and Ctrl-C.

A signal only sets a flag. The loop looks at it between micro-batches, so a run stops within
seconds, never in the middle of an update or a save, and at the same place on every rank.
"""

import math
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

from torch import Tensor
from torch.nn import Module

from errors import Diverged
from support.console import StatusLine, count, duration, is_first_rank, say, warn


class Stopped(Exception):
    """Ctrl-C or SIGTERM has reached one of the ranks."""

    def __init__(self, signal_number: int) -> None:
        self.signal_number = signal_number

    def exit(self, step: int) -> NoReturn:
        if step:
            say(f"stopped after step {step}; the same command resumes from there")
        else:
            say("stopped before the first step was done, so there is no checkpoint")
        sys.exit(128 + self.signal_number)


class Watch(StatusLine):
    """All ranks must call `training` and `scoring` equally often; either may raise `Stopped`."""

    def __init__(
        self, steps: int, gather: Callable[[int], Any], peak: Callable[[], float] | None = None
    ) -> None:
        super().__init__(silent=not is_first_rank())
        self.pause = max(self.pause, 0.5)  # showing a loss makes the host wait for a GPU
        self.peak = peak  # the most tokens a second that the devices' arithmetic allows
        self.steps, self.gather = steps, gather  # `gather` gives every rank's value of a number
        self._sums: dict[str, Tensor] = {}  # of the latest step that has any
        self._signal = 0
        self._handlers: dict[int, Any] = {}
        self._first_call: float | None = None  # steps done at the first call
        self._timed_from: tuple[float, float] | None = None  # (time, steps done)
        self._warned = False
        self._first_sums: dict[str, Tensor] = {}
        self._task_began = 0.0
        self._bad_steps = 0

    def __enter__(self) -> "Watch":
        if threading.current_thread() is threading.main_thread():
            self._handlers = {
                n: signal.signal(n, self._note) for n in (signal.SIGINT, signal.SIGTERM)
            }
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)
        super().__exit__()

    def training(self, done: float, step_tokens: int, sums: dict[str, Tensor]) -> None:
        """`done` counts parts of steps, so that the line moves even when a step takes minutes.
        The step fills `sums` as it goes."""
        self.stop_if_asked()
        known = sums or self._sums
        self._sums = sums
        if self._first_call is None:
            self._first_call, self._first_sums = done, sums
        elif self._timed_from is None:  # the first pass also compiles and allocates
            self._timed_from = time.monotonic(), done
        if not self.is_due():
            return
        parts = [f"step {int(done)}/{self.steps}"]
        if known:
            parts.append(f"loss {_mean_loss(known):.3f}")
        if self._timed_from is None or done == self._timed_from[1]:
            parts.append("warming up")
        else:
            elapsed = time.monotonic() - self._timed_from[0] + 1e-9
            speed = (done - self._timed_from[1]) / elapsed
            left = (self.steps - done) / speed
            parts.append(f"{count(speed * step_tokens)} tokens/s")
            if self.peak:
                parts.append(f"({speed * step_tokens / self.peak():.0%} of peak)")
            parts.append(f"{duration(left)} left")
            if left > 12 * 3600 and elapsed > 2 and not self._warned:
                self._warned = True
                warn(
                    f"this will take about {duration(left)} here, where --preset tiny takes "
                    "minutes. Once a step is done, Ctrl-C saves the run, to be resumed later"
                )
        self.show("  ".join(parts), done / self.steps)

    def check(self, metrics: dict[str, Any], may_overflow: bool) -> None:
        """An overflow now and then in fp16 is the scaler's business. More ends the run."""
        self._bad_steps = 0 if math.isfinite(metrics["loss"]) else self._bad_steps + 1
        if self._bad_steps >= 3 or not (may_overflow or math.isfinite(metrics["grad_norm"])):
            raise Diverged(metrics["step"])

    def warn_if_worse(self, last: dict[str, Any], vocab_size: int) -> None:
        start = math.log(vocab_size)  # also for a run that blew up before it was resumed
        if self._first_sums:
            start = min(start, _mean_loss(self._first_sums))
        if min(last["loss"] or math.inf, last["val_loss"]) > 1.25 * start + 1:
            warn(
                f"the loss ended at {last['val_loss']:.3g}, far above its start at {start:.3g}; "
                "train anew with a lower --lr and --muon-lr"
            )

    def scoring(self, done: float, task: str = "scoring") -> None:
        self.stop_if_asked()
        if not done:
            self._task_began = time.monotonic()
        else:
            left = (time.monotonic() - self._task_began) * (1 - done) / done
            self.show(f"{task}  {done:.0%}  {duration(left)} left", done)

    def ranking(self, done: float) -> None:
        self.scoring(done, "ranking the examples")

    @contextmanager
    def stoppable(self, layer: Module) -> Iterator[None]:
        """For others' code, which never looks at the flag: look whenever it runs `layer`.

        A rank that stops here makes one exchange. The others must meet it with `stop_if_asked`,
        before each exchange of their own.
        """
        with layer.register_forward_pre_hook(
            lambda *_: self.stop_if_asked() if self._signal else None
        ):
            yield
        self.stop_if_asked()

    def _note(self, number: int, _: object) -> None:
        self._signal = number

    def stop_if_asked(self) -> None:
        if number := int(self.gather(self._signal).max()):
            raise Stopped(number)


def _mean_loss(sums: dict[str, Tensor]) -> float:
    return (sums["loss"] / sums["targets"].clamp(min=1)).item()
