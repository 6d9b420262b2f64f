"""What the user sees of a run, and their hold on it: the plan, the progress, samples, and Ctrl-C.

A signal only sets a flag. The loop looks at it between micro-batches, so a run stops within
seconds, never in the middle of an update or a save, and at the same place on every rank.
"""

import shlex
import signal
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypeVar

import torch

import checkpoint
from batches import Batcher
from config import Sampling, Settings
from core.console import StatusLine, count, duration, is_first_rank, say, warn
from data import Data, Joined, sample_lengths, shuffled
from devices import Machine, choose_machine, parameter_counts
from errors import command, how_to_install
from generate import next_tokens
from model import GPT

T = TypeVar("T")
SAMPLE_SHARE = 0.02  # of the training time, that samples may take
PLOT_PAUSE = 20  # seconds between two drawings of loss.png, at least


def announce(
    plan: Settings,
    data: Data,
    model: GPT,
    optimizer: torch.optim.Optimizer,
    machine: Machine,
    batcher: Batcher,
) -> None:
    p, train = plan, Joined(data.train)
    length = sample_lengths(train).mean()
    total, active = parameter_counts(model)
    experts = f", {p.experts} experts, {active:,} active" if p.experts else ""
    rates = dict.fromkeys(
        f"{group.get('rule', type(optimizer).__name__)} {group['lr']:.3g}"
        for group in optimizer.param_groups
        if group["params"]
    )
    how = [machine.device.type, machine.precision]
    if machine.world > 1:
        how.append(f"{machine.world} ranks" + ", sharded" * p.shard)
    if model.compiled:
        how.append("compiled")
    say(
        f"model    {total:,} parameters{experts}: depth {p.n_layer}, width {p.n_embd}, "
        f"heads {p.n_head}, context {p.context}, vocabulary {len(data.tokenizer):,}\n"
        f"data     {count(len(train) * length)} tokens in {len(train):,} sequences, "
        f"and {count(len(data.val) * sample_lengths(data.val).mean())} to validate on\n"
        f"length   {p.steps:,} steps of {p.batch_size} sequences: "
        f"{count(p.steps * p.batch_size * length)} tokens, "
        f"{p.steps * p.batch_size / len(train):,.3g} passes over the data\n"
        f"rates    {', '.join(rates)}; {p.warmup_steps} steps of warm-up, then {p.schedule}\n"
        f"machine  {', '.join(how)}, micro-batch {batcher.sequences(round(length))}\n"
        f"folder   {p.out}"
    )
    # Four passes are about as good as new text; 20 tokens a parameter make a good model.
    offered = 4 * len(train) * length / active
    if offered < 1 and not (p.origin or data.notes.get("recipe") or data.condition_width):
        warn(
            f"four passes over this corpus give {offered:.2g} tokens a parameter, and 20 are "
            "usual; give more text, as with --data fineweb, or choose a smaller model"
        )


class Progress(StatusLine):
    """All ranks must call `is_stopped` and `over` together."""

    def __init__(self, plan: Settings, data: Data, machine: Machine) -> None:
        super().__init__(silent=not machine.is_main)
        self.pause = max(self.pause, 0.5)  # showing a loss makes the host wait for a GPU
        self.plan, self.data, self.machine = plan, data, machine
        self.step = 0  # how many are done
        self.loss = torch.tensor(torch.nan)  # of the latest micro-batch
        self._step_tokens = plan.batch_size * sample_lengths(Joined(data.train)).mean()
        self._marks: list[tuple[float, float]] = []  # (time, steps done) at the first two passes
        self._signal = self._agreed = 0  # the number of the one that came here; to any rank
        self._handlers: dict[int, Any] = {}
        self._sampled = self._plotted = time.monotonic()

    def __enter__(self) -> "Progress":
        if threading.current_thread() is threading.main_thread():
            for number in signal.SIGINT, signal.SIGTERM:
                self._handlers[number] = signal.signal(number, self._set_flag)
        return self

    def __exit__(self, *error: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)
        super().__exit__()
        if not any(error) and self.is_stopped():
            saved = max(checkpoint.checkpoints(Path(self.plan.out)), default=0)
            say(f"stopped with {saved} steps saved; the same command resumes from there")
            sys.exit(128 + self._agreed)

    def _set_flag(self, number: int, _: object) -> None:
        if self._signal == number == signal.SIGINT and self.machine.world == 1:
            raise KeyboardInterrupt  # a second Ctrl-C does not wait, say for a long validation
        self._signal = number

    def is_stopped(self) -> bool:
        self._agreed = self._agreed or int(self.machine.gather(self._signal).max())
        return self._agreed > 0

    def over(self, batches: Sequence[T]) -> Iterator[T]:
        """A step's micro-batches, up to Ctrl-C. The line moves even when a step takes minutes."""
        for number, batch in enumerate(batches):
            if number and self.is_stopped():
                return
            done = self.step + number / len(batches)
            if len(self._marks) < 2:  # the first pass also compiles and allocates: leave it out
                self._marks.append((time.monotonic(), done))
            elif self.is_due():
                began, first = self._marks[1]
                speed = abs(done - first) / (time.monotonic() - began) + 1e-9
                self.show(
                    f"step {self.step}/{self.plan.steps}  loss {self.loss.item():.3f}  "
                    f"{count(speed * self._step_tokens)} tokens/s  "
                    f"{duration((self.plan.steps - done) / speed)} left",
                    done / self.plan.steps,
                )
            yield batch

    def report(self, metrics: dict[str, Any], model: GPT) -> None:
        """After a validation: its scores, a short sample of text, and the curve so far."""
        if not self.machine.is_main:
            return
        scores = list(metrics.items())[list(metrics).index("val_loss") :]
        say(f"step {metrics['step']}  " + "  ".join(f"{name} {x:.4g}" for name, x in scores))

        now = time.monotonic()
        seconds = SAMPLE_SHARE * (now - self._sampled)
        if seconds > 0.04 and "recipe" not in self.data.notes:  # else it is hardly a word
            with self.machine.evaluating(model):
                say(f"  {_continue(model, self.data, metrics['step'], 48, now + seconds)!r}")
            self._sampled = time.monotonic()
        is_last = metrics["step"] == self.plan.steps
        if find_spec("matplotlib") and (is_last or now > self._plotted + PLOT_PAUSE):
            from scoring import plots

            plots.draw_run(Path(self.plan.out), Path(self.plan.out, "loss.png"))
            self._plotted = now


def _continue(
    model: GPT, data: Data, seed: int, max_tokens: int, deadline: float = torch.inf
) -> str:
    """The opening of something that the model has not seen, and how it goes on."""
    example, tokenizer = next(shuffled(data.val, seed)), data.tokenizer
    n_given = example.is_target.argmax() if data.notes.get("start_token") else 8
    ids = example.ids[:n_given].tolist()
    sampling = Sampling(max(1, min(max_tokens, model.config.context - len(ids))))
    conditions = [] if example.condition is None else [example.condition]
    for [token] in next_tokens(model, tokenizer, [list(ids)], sampling, conditions):
        ids.append(token)
        if token == tokenizer.end or time.monotonic() > deadline:
            break
    return tokenizer.decode(id for id in ids if id not in tokenizer.control)


def show_sample(run: Path, data: Data, device: str) -> None:
    """After training: a sample from the best checkpoint, and what to do next."""
    if not is_first_rank():
        return
    loaded = checkpoint.load(run, allow_changed_code=True)
    say(f"a sample from {loaded.folder}:")
    print(_continue(loaded.model.to(choose_machine(device).device), data, 1, 200), flush=True)
    more = "--chat" if data.notes.get("chat") else '--prompt "TEXT"'
    if data.condition_width:
        more = "--condition FILE.npy"
    say(f"next: {command('sample')} {shlex.quote(str(run))} {more}")
    if not find_spec("matplotlib"):
        say(f"to have runs draw their loss.png: {how_to_install('plot')}")
