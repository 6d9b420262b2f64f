"""What the user sees of a run: its plan, the progress line, the scores, samples and trackers."""

import shlex
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from operator import itemgetter
from pathlib import Path
from typing import Any

import torch

import checkpoint
from config import Settings
from data import Data, Joined, sample_lengths, shuffled
from devices import Machine, choose_machine, parameter_counts, peak_memory
from errors import UserError, command, how_to_install, need, summary
from formats.run_files import read_metrics, run_name
from generate import Sampling, generate
from model import GPT
from plan import Plan
from support.console import StatusLine, count, duration, is_first_rank, say, size, warn
from training.starting import room_needed
from training.validation import Validation

PAUSE = 20  # the least seconds between two samples, or two drawings of loss.png


def announce(
    settings: Settings,
    plan: Plan,
    data: Data,
    model: GPT,
    optimizer: torch.optim.Optimizer,
    validation: Validation,
    step: int,
) -> None:
    config, machine, train = model.config, validation.machine, Joined(data.train)
    length = data.lengths.mean()
    n_held_out = len(data.val) * sample_lengths(data.val).mean()
    n_scored = len(validation.sample) * sample_lengths(validation.sample).mean()
    total, active = parameter_counts(model)
    experts = f", {config.experts} experts, {active:,} active" if config.experts else ""
    rates = dict.fromkeys(
        f"{group.get('rule', type(optimizer).__name__)} {group['lr']:.3g}"
        for group in optimizer.param_groups
        if group["params"]
    )
    how = [machine.device.type, machine.precision]
    if machine.world > 1:
        how.append(f"{machine.world} ranks" + ", sharded" * settings.shard)
    if model.compiled:
        how.append("compiled")
    say(
        f"model    {total:,} parameters{experts}: depth {config.n_layer}, width {config.n_embd}, "
        f"heads {config.n_head}, context {config.context}, vocabulary {len(data.tokenizer):,}\n"
        f"data     {count(len(train) * length)} tokens in {len(train):,} sequences, "
        f"and {count(n_held_out)} held out, "
        f"of which a validation scores {count(n_scored)}\n"
        f"length   {plan.steps:,} steps of {plan.batch_size} sequences: "
        f"{count(plan.steps * plan.batch_size * length)} tokens, "
        f"{plan.steps * plan.batch_size / len(train):,.3g} epochs\n"
        f"lr       {', '.join(rates)}; {plan.warmup_steps} steps of warm-up, then {plan.schedule}\n"
        f"best     the {'lowest' if validation.lower_is_better else 'highest'} {plan.best}\n"
        f"machine  {', '.join(how)}, micro-batch {validation.batcher.n_sequences(round(length))}\n"
        f"folder   {settings.out}, "
        f"up to {size(room_needed(settings, plan, model, step))} of checkpoints"
    )
    # Four epochs are about as good as new text; 20 tokens a parameter make a good model.
    offered = 4 * len(train) * length / active
    if offered < 1 and not (settings.origin or data.notes.get("recipe") or data.condition_width):
        warn(
            f"four epochs of this corpus give {offered:.2g} tokens a parameter, and 20 are "
            "usual; give more text, such as --data fineweb, or choose a smaller model"
        )


class Progress(StatusLine):
    def __init__(self, plan: Plan, data: Data, machine: Machine, folder: Path) -> None:
        super().__init__(silent=not machine.is_main)
        self.pause = max(self.pause, 0.5)  # showing a loss costs a CPU-GPU sync
        self.plan, self.data, self.machine, self.folder = plan, data, machine, folder
        self._step_tokens = plan.batch_size * data.lengths.mean()
        self._first: tuple[float, float] | None = None  # the time and the steps done at first
        self._sampled = time.monotonic()

    def update(self, steps_done: float, loss: torch.Tensor) -> None:
        """After each micro-batch, so that the line moves even when a step takes minutes."""
        if not self._first:  # the first one also compiles and allocates, so it is not timed
            self._first = time.perf_counter(), steps_done
        elif self.is_due():
            shown = loss.item()  # this waits for a GPU, so it comes before the clock is read
            began, first = self._first
            speed = (steps_done - first) / (time.perf_counter() - began)
            self.show(
                f"step {int(steps_done)}/{self.plan.steps}  loss {shown:.3f}  "
                f"{count(speed * self._step_tokens)} tokens/s  "
                f"{duration((self.plan.steps - steps_done) / speed)} left",
                steps_done / self.plan.steps,
            )

    def report(self, step: int, scores: dict[str, float], model: GPT) -> None:
        """After a validation: its scores, a short sample of text, and the curve so far."""
        if not self.machine.is_main:
            return
        say(f"step {step}  " + "  ".join(f"{name} {x:.4g}" for name, x in scores.items()))

        is_due = time.monotonic() > self._sampled + PAUSE
        if is_due:
            self._sampled = time.monotonic()
            if "recipe" not in self.data.notes:  # whose tokens are no text
                with self.machine.evaluating(model):
                    say(f"  {_continue(model, self.data, step, 48)!r}")
        if find_spec("matplotlib") and (is_due or step == self.plan.steps):
            from training import plots

            plots.draw_run(self.folder, self.folder / "loss.png")

    def conclude(self) -> None:
        """The whole run in one line."""
        if not self.machine.is_main:
            return
        validated = [metrics for metrics in read_metrics(self.folder) if "val_loss" in metrics]
        trained = [metrics for metrics in validated if metrics["step"]]
        if not trained:
            return
        first, best, last = validated[0], min(trained, key=itemgetter("val_loss")), trained[-1]
        before = "" if first["step"] else f"{first['val_loss']:.4f} before training, "
        memory = peak_memory(self.machine)
        peak = f"; peak memory {size(memory)}" if memory else ""
        say(
            f"done: val_loss {before}lowest {best['val_loss']:.4f} at step {best['step']}, "
            f"last {last['val_loss']:.4f}; {count(last['tokens'])} tokens in "
            f"{duration(last['seconds'])}, {count(last['tokens'] / last['seconds'])} tokens/s{peak}"
        )


def _continue(model: GPT, data: Data, seed: int, max_tokens: int) -> str:
    """The opening of something that the model has not seen, and how it goes on."""
    example, tokenizer = next(shuffled(data.val, seed)), data.tokenizer
    n_given = example.is_target.argmax() if data.notes.get("start_token") else 8
    ids = example.ids[:n_given].tolist()
    sampling = Sampling(max(1, min(max_tokens, model.config.context - len(ids))))
    conditions = [] if example.condition is None else [example.condition]
    [written] = generate(model, tokenizer, [ids], sampling, conditions)
    return tokenizer.decode(id for id in ids + written if id not in tokenizer.control)


def show_sample(run: Path, data: Data, settings: Settings) -> None:
    """After training: a sample from the best checkpoint, and what to do next."""
    if not is_first_rank():
        return
    loaded = checkpoint.load(run, allow_changed_code=True)
    model = loaded.model.to(choose_machine(settings.device).device)
    model.shortcuts = settings.shortcuts
    say(f"a sample from {loaded.folder}:")
    print(_continue(model, data, 1, 200), flush=True)
    more = "--chat" if data.notes.get("chat") else '--prompt "TEXT"'
    if data.condition_width:
        more = "--condition FILE.npy"
    say(f"next: {command('sample')} {shlex.quote(str(run))} {more}")
    if not find_spec("matplotlib"):
        say(f"to have runs draw their loss.png: {how_to_install('plot')}")


# Send what goes into metrics.jsonl to TensorBoard or Weights & Biases as well.


@contextmanager
def open_tracker(
    described: dict[str, Any], step: int
) -> Iterator[Callable[[dict[str, Any]], None]]:
    """A function that takes each step's metrics, for the run of this run.json, from `step` on."""
    settings, id = described["settings"], described["id"]
    folder = Path(settings["out"]).absolute()
    if settings["track"] == "none":
        yield lambda metrics: None
    elif settings["track"] == "tensorboard":
        library = need("torch.utils.tensorboard", "tensorboard")
        with library.SummaryWriter(folder / "tensorboard", purge_step=step) as writer:

            def write(metrics: dict[str, Any]) -> None:
                for name, value in _numbers(metrics).items():
                    writer.add_scalar(name, value, metrics["step"])

            yield write
    else:
        wandb, name = need("wandb", "wandb"), run_name(folder)
        try:
            run = wandb.init(project="flatgpt", name=name, id=id, resume="allow", dir=folder)
        except wandb.Error as error:
            raise UserError(f"--track wandb: {summary(error)}") from error
        try:  # `with run` would print a traceback for Ctrl-C
            run.config.update(settings, allow_val_change=True)
            run.define_metric("*", step_metric="step")
            yield lambda metrics: run.log(_numbers(metrics))
        finally:
            run.finish()


def _numbers(metrics: dict[str, Any]) -> dict[str, float]:
    return {name: value for name, value in metrics.items() if isinstance(value, int | float)}
