"""Train a GPT-2, on one device or, under torchrun, on many.

Which examples a step draws depends only on the seed and the step's number, so a checkpoint needs no
record of where the data had got to. The batch is dealt out to the ranks (the processes, one for
each device) and cut into micro-batches. Each adds its summed loss, divided by the whole step's
count of targets, to one gradient. So ranks and micro-batches change only rounding and dropout.

This file has three parts: one step, the loop around it, and the setting up. A branch is a run that
sets out from another's checkpoint; `rules` number the defaults that a run began with.
"""

from __future__ import annotations

from errors import run_command

# isort: split
import math
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel as DDP

from batches import Batcher, Work, blank
from config import Plan, Settings
from curriculum import Order
from data import Data
from devices import Machine, choose_machine, join_ranks
from model import GPT
from optim import Optimizer, lr_factor
from plan import build_model, inherit, load_data, make_plan, peak_speed, read_settings, speed_up
from runs import Metrics, Run, Saved, open_run
from sample import show_sample
from scoring import scores
from scoring.validation import Evaluation, Validator
from support import parallel
from support.announce import announce
from support.failures import explain_training, halving_the_micro_batch
from support.key_bias import freeze_key_bias
from support.progress import Stopped, Watch


def train_step(
    step: int,  # counting from 0
    work: Work,  # this rank's micro-batches
    model: GPT | DDP,  # with several ranks, DDP wraps the GPT and averages its gradients
    optimizer: Optimizer,
    scaler: torch.amp.GradScaler,  # does nothing unless the precision is fp16
    plan: Plan,  # the settings
    machine: Machine,  # the device, the precision, this `rank`, and how many the `world` has
    show_progress: Callable[[float, dict[str, Tensor]], None],
) -> tuple[dict[str, Tensor], Tensor]:
    """Update the weights once. Returns this rank's summed losses, and the gradient's norm."""
    dropout_seed = np.random.SeedSequence([plan.seed, step, machine.rank]).generate_state(1)[0]
    torch.manual_seed(int(dropout_seed))
    device, dtype = machine.device.type, machine.dtype
    sums: dict[str, Any] = {}

    optimizer.zero_grad()
    for number, batch in enumerate(work.micro_batches):  # gradient accumulation
        show_progress(step + number / len(work.micro_batches), sums)
        # DDP exchanges gradients in every backward pass unless told not to. The last is enough.
        last = number == len(work.micro_batches) - 1
        with model.no_sync() if isinstance(model, DDP) and not last else nullcontext():
            # Autocast runs the matrix products in 16 bits. Weights and gradients stay in 32.
            with torch.autocast(device, dtype) if dtype != torch.float32 else nullcontext():
                losses = model(
                    batch.ids, batch.targets, batch.condition, label_smoothing=plan.label_smoothing
                )
            # Its share of the step's mean loss. DDP will divide by the number of ranks: undo that.
            loss = losses.objective() * (machine.world / work.n_targets)
            scaler.scale(loss).backward()  # scaled up, or small fp16 gradients would round to 0
        for name, value in dict(losses.named(), targets=batch.targets.real.sum()).items():
            sums[name] = sums.get(name, 0) + value.detach()  # only for the log

    scaler.unscale_(optimizer)  # clipping needs the gradient's true size
    grad_norm = torch.nn.utils.clip_grad_norm_(model.parameters(), plan.clip or math.inf)
    factor = lr_factor(step, plan.steps, plan.warmup_steps, plan.schedule, plan.min_lr / plan.lr)
    for group in optimizer.param_groups:  # the learning rates of Muon and of AdamW
        group["lr"] = factor * group["peak_lr"] * plan.warming_again(step)  # 1, except in a branch
    scaler.step(optimizer)  # optimizer.step(), unless an fp16 gradient overflowed
    scaler.update()  # halves the scale after an overflow, and doubles it after many good steps
    return sums, grad_norm


# The loop.


@dataclass
class Trainer:
    """All that a run works with, and how far it has come. `set_up` makes one."""

    model: GPT
    wrapped: GPT | DDP  # the same, as the step calls it
    optimizer: Optimizer
    scaler: torch.amp.GradScaler
    order: Order  # which examples each step draws
    batcher: Batcher
    validator: Validator
    plan: Plan
    machine: Machine
    watch: Watch  # the progress line, which raises `Stopped` after Ctrl-C
    step: int = 0  # how many are done
    tokens: int = 0
    seconds: float = 0.0
    metrics: Metrics = field(default_factory=dict)  # for the log; `measure` brings them up to date
    unread: tuple[dict[str, Tensor], Tensor] | None = None  # the last step's, still on the device

    def loop(self, run: Run) -> None:
        try:
            if self.step:  # resumed; the stop may have cut this step's validation short
                self.record(run)
                run.log(self.metrics)
            while self.step < self.plan.steps:
                self.advance()
                self.record(run)
        except Stopped as stop:
            if self.step:
                run.save(self.snapshot(), wait=True)
            stop.exit(self.step)

    def advance(self) -> None:
        """Take the next step. A GPU only queues it, and we go on to load the one after."""
        began = time.perf_counter()
        if self.order.needs_sorting(self.step):  # a curriculum's order, from easy to hard
            self.order.sort(self.step, self.validator.difficulties)
        work = self.load(self.step)
        self.unread = train_step(
            self.step, work, self.wrapped, self.optimizer, self.scaler, self.plan, self.machine,
            lambda done, sums: self.watch.training(done, work.n_tokens, sums),
        )  # fmt: skip
        self.step, self.tokens = self.step + 1, self.tokens + work.n_tokens
        self.seconds += time.perf_counter() - began

    def load(self, step: int) -> Work:
        """This rank's part of a step. The ranks tell each other how much they have."""
        examples = self.order.examples(step, self.machine.rank, self.machine.world)
        batches = self.batcher.micro_batches(examples)
        own = len(batches), sum(e.is_target[1:].sum() for e in examples), sum(map(len, examples))
        passes, targets, tokens = self.machine.gather(own).astype(int).T  # `own` of every rank
        while len(batches) < passes.max():  # sharded ranks exchange weights in every pass
            batches.append(self.batcher.collate([blank(self.model.config.condition_width)]))
        return Work(batches, max(1, int(targets.sum())), int(tokens.sum()))

    def measure(self) -> Metrics:
        """The last step's numbers. Reading them makes the host wait for the GPU."""
        if self.unread:
            began, (sums, grad_norm), self.unread = time.perf_counter(), self.unread, None
            self.metrics = {
                "step": self.step,
                "tokens": self.tokens,
                **scores.step_means(sums, self.machine),
                "lr": self.optimizer.param_groups[-1]["lr"],
                "grad_norm": parallel.gather(grad_norm).item(),
            }
            self.metrics["seconds"] = self.seconds = self.seconds + time.perf_counter() - began
            self.watch.check(self.metrics, may_overflow=self.scaler.get_scale() > 1)
        return self.metrics

    def record(self, run: Run) -> None:
        """Validate, log and save, as far as each is due."""

        def due(every: int) -> bool:
            return self.step == self.plan.steps or (every > 0 and self.step % every == 0)

        if due(self.plan.eval_every) and "val_loss" not in self.measure():
            self.metrics |= self.validator.metrics(self.step)
        if due(self.plan.log_every) or due(self.plan.eval_every):
            run.log(self.measure())
        if due(self.plan.save_every) or (due(self.plan.eval_every) and run.is_best(self.metrics)):
            run.save(self.snapshot())

    def snapshot(self) -> Saved:
        state = {
            "optimizer": parallel.gather_all(self.optimizer.tensors(), self.machine.is_main),
            "scaler": self.scaler.state_dict(),
            "ranking": torch.from_numpy(self.order.ranking),
            "ranked_stage": self.order.ranked_stage,
        }
        weights = parallel.gather_all(self.model.state_dict(), self.machine.is_main)
        return Saved(self.measure(), weights, state)

    def restore(self, saved: Saved) -> None:
        parallel.fill(self.model.state_dict(), saved.weights)
        if saved.state["optimizer"]:  # a branch may have to do without
            parallel.fill(self.optimizer.tensors(), saved.state["optimizer"])
        if saved.state["scaler"]:  # empty unless the run was in fp16
            self.scaler.load_state_dict(saved.state["scaler"])
        self.order.ranking = saved.state["ranking"].numpy()
        self.order.ranked_stage = saved.state["ranked_stage"]
        self.metrics = last = saved.metrics
        self.step, self.tokens, self.seconds = last["step"], last["tokens"], last["seconds"]


# The setting up.


@halving_the_micro_batch  # if it was our choice, and memory runs out
def train(settings: Settings, data: Data, evaluation: Evaluation | None = None) -> Path:
    """Run or resume training to its last step, and return the run's folder."""
    settings = inherit(settings)
    machine = choose_machine(settings.device, settings.precision, settings.rules)
    scores.check_best(settings.best, evaluation.names if evaluation else ())
    model = build_model(settings, data)
    with (
        join_ranks(machine) as machine,
        open_run(make_plan(settings, data, model, machine), data, model, machine) as run,
        Watch(run.plan.steps, machine.gather, peak_speed(model, data, machine)) as watch,
        explain_training(run.plan, machine.world),
    ):
        announce(run.plan, data, model, machine.device, machine.dtype, machine.world)
        trainer = set_up(model, data, run.plan, machine, watch, evaluation)
        run.resume(trainer.restore)
        trainer.loop(run)
    watch.warn_if_worse(trainer.metrics, model.config.vocab_size)
    return run.folder


def set_up(
    model: GPT,
    data: Data,
    plan: Plan,
    machine: Machine,
    watch: Watch,
    evaluation: Evaluation | None,
) -> Trainer:
    order = Order(
        data.train, plan.batch_size, plan.seed, plan.weights, plan.curriculum,
        plan.difficulty == "loss", plan.paced_steps, data.opening, sorts_all=plan.rules == 1,
    )  # fmt: skip
    validator = Validator(model, data, plan, machine, watch, evaluation)

    model.to(machine.device).train()
    batcher = Batcher(plan.micro_batch, plan.context, machine.device)
    wrapped = parallel.wrap(model, batcher, plan.shard) if machine.world > 1 else model
    speed_up(model, data, plan, machine)  # on a GPU, with torch.compile

    optimizer = (parallel.SharedOptimizer if machine.world > 1 else Optimizer)(
        model,
        lr=plan.lr,
        muon_lr=plan.muon_lr if plan.optimizer == "muon" else None,
        betas=plan.betas,
        weight_decay=plan.weight_decay,
        muon_dtype=torch.bfloat16 if machine.precision == "bf16" else torch.float32,
    )
    freeze_key_bias(model, optimizer)
    scaler = torch.amp.GradScaler(machine.device.type, enabled=machine.precision == "fp16")
    return Trainer(
        model, wrapped, optimizer, scaler, order, batcher, validator, plan, machine, watch
    )


def main(argv: Sequence[str] | None = None) -> None:
    settings = read_settings(__doc__, argv)[0]
    data = load_data(settings)
    show_sample(train(settings, data), data.val, settings.device)


if __name__ == "__main__":
    run_command(main)
