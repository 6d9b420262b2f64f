"""Train a GPT-2, on one device or, under torchrun, on many.

A step draws a batch, computes the gradient of its mean loss, and lets the optimizer move the
weights against it. Which examples it draws depends only on the seed and the step's number, so a
checkpoint needs no record of where the data had got to.

A batch has token ids, and for each the target to predict: the token that follows it. Padding and
prompts are no targets.

The batch is dealt out to the ranks (the processes, one for each device), and each cuts its part
into micro-batches that fit in memory. A micro-batch's mean loss counts by its share of the whole
step's targets. So ranks and micro-batches change only rounding and dropout.
"""

import math
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel as DDP

from batches import Batch
from config import Settings
from core.scores import Evaluation, Validation
from core.trials import chunked_loss_agrees
from core.watch import Progress, announce, show_sample
from curriculum import Order
from data import Data
from devices import Machine
from errors import run_command
from model import GPT
from optim import Optimizer, lr_factor
from plan import (
    build_model,
    halve_micro_batch,
    join_ranks,
    load_data,
    make_batcher,
    make_plan,
    read_settings,
)
from runs import Run


def make_optimizer(model: GPT, plan: Settings, machine: Machine) -> torch.optim.Optimizer:
    """Any of torch's own can stand here. The learning rates that it is given are the peaks."""
    return Optimizer(  # optim.py: Muon for the blocks' matrices, and AdamW for the rest
        model,
        lr=plan.lr,
        muon_lr=plan.muon_lr if plan.optimizer == "muon" else None,
        betas=plan.betas,
        weight_decay=plan.weight_decay,
        muon_dtype=torch.bfloat16 if machine.precision == "bf16" else torch.float32,
        share_out=machine.share_out,
    )


def compute_gradients(
    model: nn.Module,  # the GPT; with several ranks inside DDP, which averages their gradients
    batches: list[Batch],  # this rank's micro-batches
    scaler: torch.amp.GradScaler,
    plan: Settings,
    machine: Machine,
    progress: Progress,
) -> dict[str, Tensor]:
    """Leave the gradient of the step's mean loss in each weight's `.grad`. Returns the losses."""
    n_targets = machine.sum(sum(len(batch.targets.ids) for batch in batches))  # of all ranks
    logged: dict[str, Any] = defaultdict(float)
    model.zero_grad()
    for batch in progress.over(batches):  # the gradients of the passes add up
        # DDP exchanges gradients in every backward pass unless told not to. The last is enough.
        holds_back = isinstance(model, DDP) and batch is not batches[-1]
        with model.no_sync() if holds_back else nullcontext():  # type: ignore[operator]
            with machine.autocast():  # mixed precision: matrix products in 16 bits, if it has them
                losses = model(
                    batch.ids, batch.targets, batch.condition, label_smoothing=plan.label_smoothing
                )
            loss = losses.mean  # over this micro-batch's targets
            # Its share of the step. DDP will divide by the number of ranks, so multiply by that.
            share = machine.world * losses.n_targets / max(1, int(n_targets))
            scaler.scale(share * loss).backward()  # adds to each weight's .grad
        progress.loss = loss.detach()
        for name, value in losses.logged.items():  # a mean over no targets is NaN, and counts 0
            value = torch.as_tensor(value).detach()
            logged[name] += share * value if share else torch.zeros_like(value)
    return logged


def train(settings: Settings, data: Data, evaluation: Evaluation | None = None) -> Path:
    """Run or resume training to its last step, and return the run's folder."""
    # Build.
    machine = join_ranks(settings)  # the device, the precision, and this `rank` of the `world`
    model = build_model(settings, data)
    plan = make_plan(settings, data, model, machine)  # the settings, with none left open
    model.chunked_loss = chunked_loss_agrees(model, plan.label_smoothing)  # a tested shortcut
    model.to(machine.device)
    batcher = make_batcher(model, plan, data, machine)  # also compiles the model, on a GPU
    wrapped = machine.wrap(model, plan.shard)  # in DDP with several ranks; else the model itself
    optimizer = make_optimizer(model, plan, machine)
    peak_rates = [group["lr"] for group in optimizer.param_groups]
    # In fp16, small gradients would round to 0. The scaler multiplies the loss by a large number,
    # and divides the gradients by it afterwards. In any other precision it does nothing.
    scaler = torch.amp.GradScaler(machine.device.type, enabled=machine.precision == "fp16")
    order = Order(  # which examples each step draws
        data.train, plan.batch_size, plan.seed, plan.weights,
        plan.curriculum, plan.difficulty == "loss", plan.paced_steps, data.opening,
    )  # fmt: skip
    validation = Validation(data, plan, machine, batcher, evaluation)
    run = Run(plan, data, machine, model, optimizer, scaler, order)  # the folder, which saves these

    def is_due(every: int, steps_done: int) -> bool:
        return steps_done == plan.steps or (every > 0 and steps_done % every == 0)

    with run, Progress(plan, data, machine) as progress:
        # Restore: from the newest checkpoint, if the folder has one.
        metrics = run.restore()
        tokens, seconds = metrics["tokens"], metrics["seconds"]
        announce(plan, data, model, optimizer, machine, batcher)

        for step in range(metrics["step"], plan.steps):
            began = time.perf_counter()
            progress.step = step
            if order.needs_sorting(step):  # a curriculum ranks examples from easy to hard
                from scoring.difficulty import rank_examples

                rank_examples(order, model, batcher, progress)

            # The gradient. This loop runs once, unless memory runs out.
            while not progress.is_stopped():
                # Seeded by the step, so that a resumed run drops the same activations.
                dropout_seed = np.random.SeedSequence([plan.seed, step, machine.rank])
                torch.manual_seed(int(dropout_seed.generate_state(1)[0]))
                examples = order.examples(step, machine.rank, machine.world)
                batches = batcher.micro_batches(examples)
                batches = machine.even_out(batches, model)  # all ranks make equally many passes
                try:
                    losses = compute_gradients(wrapped, batches, scaler, plan, machine, progress)
                    break
                except RuntimeError as error:
                    halve_micro_batch(error, batcher, plan, machine)
            if progress.is_stopped():  # Ctrl-C has set a flag. The weights are the last step's.
                run.save(metrics)
                break
            tokens += int(machine.sum(sum(map(len, examples))))
            metrics = {"step": step + 1, "tokens": tokens, **losses}  # all of this is logged

            # The update.
            scaler.unscale_(optimizer)  # the gradients get their true size
            # Clipping: one odd batch cannot throw the model far.
            metrics["grad_norm"] = nn.utils.clip_grad_norm_(
                model.parameters(), plan.clip or math.inf
            )
            floor = plan.min_lr / plan.lr
            factor = lr_factor(step, plan.steps, plan.warmup_steps, plan.schedule, floor)
            factor *= run.warming_again(step)  # 1, except in a branch that lost its optimizer
            for group, peak in zip(optimizer.param_groups, peak_rates, strict=True):
                group["lr"] = metrics["lr"] = factor * peak
            scaler.step(optimizer)  # optimizer.step(), unless an fp16 gradient has overflowed
            scaler.update()  # halves the scale after an overflow, and doubles it after many steps

            # Validate, log and save, as far as each is due.
            validates = is_due(plan.eval_every, step + 1)
            logs = validates or is_due(plan.log_every, step + 1)
            if logs:
                metrics = machine.read(metrics)  # only here does the host wait for a GPU
            seconds += time.perf_counter() - began
            metrics["seconds"] = seconds
            if validates:
                whole = machine.whole_model(model)
                metrics |= validation.scores(whole, progress)
                run.log(metrics)
                progress.report(metrics, whole)  # the scores, a sample, and loss.png
            elif logs:
                run.log(metrics)
            if is_due(plan.save_every, step + 1) or run.is_best(metrics):
                run.save(metrics)
    return run.folder


def main(argv: Sequence[str] | None = None) -> None:
    settings = read_settings(__doc__, argv)
    data = load_data(settings)
    run = train(settings, data)
    show_sample(run, data, settings.device)


if __name__ == "__main__":
    run_command(main)
