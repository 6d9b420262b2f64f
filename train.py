"""Train a GPT-2, on one device or, under torchrun, on many.

A step samples a batch, computes the gradient of its mean loss, and lets the optimizer move the
weights against that gradient. `fit` is that loop, with three additions that real runs need:

Gradient accumulation. A batch that does not fit in memory is cut into micro-batches. Each backward
pass adds to the weights' `.grad`, and the optimizer steps once, after the last.

Automatic mixed precision (AMP). Under autocast, matrix products run in 16 bits, which is several
times faster on a GPU. The weights and their gradients stay in 32.

Distributed data parallel (DDP). torchrun starts a process, called a rank, for each GPU; together
they are the world. Every rank has the whole model and a part of the batch. An all-reduce then gives
each the mean of all their gradients, so all make the same update, and their models stay equal.

Micro-batches and ranks only divide the work. Apart from rounding and dropout, a step's gradient is
the same however many there are of either.
"""

import math
import os
import random
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP

from batches import Batcher
from config import Settings
from data import Data, Sampler
from devices import Machine, choose_machine
from errors import run_command
from loss import Losses
from model import GPT
from optim import Optimizer
from plan import Plan, build_model, load_data, make_plan, make_schedule, read_settings
from runs import Run, make_sampler
from training import parallel, setup
from training.progress import show_sample
from training.setup import Memory
from training.validation import Evaluation, Validation


def fit(
    model: GPT,
    wrapped: Any,  # with several ranks, the model inside DDP; with one, the model itself
    optimizer: torch.optim.Optimizer,
    sampler: Sampler,  # which examples each step takes
    batcher: Batcher,  # cuts them into micro-batches of tensors
    schedule: Callable[[int], float],  # each step's fraction of the peak learning rate
    plan: Plan,  # the settings
    machine: Machine,  # the device, the precision, and this process's rank in the world
    run: Run,  # the folder with the log and the checkpoints
) -> None:
    """The training loop."""
    device = machine.device.type
    peak_lrs = [group["lr"] for group in optimizer.param_groups]
    # In fp16, small gradients would round to 0. The scaler multiplies the loss by a large number,
    # and divides the gradients by it afterwards. bf16 has fp32's range, so there it does nothing.
    scaler = torch.amp.GradScaler(device, enabled=machine.precision == "fp16")
    run.keep("scaler", scaler)  # checkpoints save and restore whatever is kept like this

    for step in range(run.first_step(), plan.steps):
        # 1. This rank's part of the batch, in micro-batches.
        seed_dropout(plan.seed, step, machine.rank)
        examples = sampler.examples(step, machine.rank, machine.world)
        batches = batcher.micro_batches(examples)
        # Ranks wait for each other, so one with fewer micro-batches gets empty ones as well.
        batches = parallel.even_out(batches, model, machine)
        n_targets = sum_over_ranks(sum(len(batch.targets.ids) for batch in batches), machine)
        n_tokens = sum_over_ranks(sum(map(len, examples)), machine)

        # 2. The gradient, by accumulation over the micro-batches.
        metrics: dict[str, Any] = {}  # whatever is put in here is logged
        model.zero_grad()
        for number, batch in enumerate(batches, 1):
            if run.stop_requested():  # Ctrl-C. The weights are still those of the last whole step.
                return
            # DDP all-reduces the gradients in every backward pass, unless no_sync tells it not to.
            # Once, in the last, is enough.
            skips_sync = isinstance(wrapped, DDP) and number < len(batches)
            with wrapped.no_sync() if skips_sync else nullcontext():
                with torch.autocast(device, machine.dtype, enabled=machine.precision != "fp32"):
                    ids, targets, condition = batch
                    losses = wrapped(ids, targets, condition, label_smoothing=plan.label_smoothing)
                # The step's loss is a mean over all its targets, so a micro-batch counts by its
                # share of them. DDP will divide by the number of ranks, so multiply by that.
                share = machine.world * losses.n_targets / max(1, n_targets)
                scaler.scale(share * losses.mean).backward()  # adds to each weight's .grad
            accumulate(metrics, losses, share)
            run.progress.update(step + number / len(batches), losses.mean)

        # 3. The update.
        scaler.unscale_(optimizer)  # clipping needs the gradients' true size
        # Clipping caps the gradient's norm, so that one odd batch cannot throw the model far.
        max_norm = plan.clip or math.inf
        metrics["grad_norm"] = torch.nn.utils.clip_grad_norm_(model.parameters(), max_norm)
        for group, peak_lr in zip(optimizer.param_groups, peak_lrs, strict=True):
            group["lr"] = schedule(step) * peak_lr
        scaler.step(optimizer)  # optimizer.step(), unless an fp16 gradient has overflowed
        scaler.update()  # halves the scale after an overflow, and doubles it after many good steps

        # 4. Validate, log and save, as far as each is due. A curriculum's end is validated too.
        run.count_step(step + 1, metrics, n_tokens)
        if plan.is_due(plan.eval_every, step + 1) or step + 1 == plan.paced_steps:
            run.validate()  # the loss on held-out text, without dropout or gradients
        if plan.is_due(plan.log_every, step + 1):
            run.log()
        if plan.is_due(plan.save_every, step + 1) or run.is_best():
            # A checkpoint holds model.state_dict(), the optimizer's moving averages, the scaler and
            # the step's number. No more is needed, since batches and dropout follow from the step.
            run.save()


def seed_dropout(seed: int, step: int, rank: int) -> None:
    """Like the batch, dropout depends only on the step's number, so a run resumes exactly. Each
    rank has a seed of its own, or all would drop the same activations."""
    mixed = int(np.random.SeedSequence([seed, step, rank]).generate_state(1)[0])
    torch.manual_seed(mixed)
    np.random.seed(mixed)  # these two are for any randomness that you add
    random.seed(mixed)


def sum_over_ranks(count: int, machine: Machine) -> int:
    """An all-reduce: every rank gives a number, waits for the others, and gets the sum."""
    total = torch.tensor(count)
    if machine.world > 1:
        dist.all_reduce(total, op=dist.ReduceOp.SUM, group=machine.group)
    return int(total)


def accumulate(metrics: dict[str, Any], losses: Losses, share: float) -> None:
    """Add a micro-batch's losses to the step's. They stay tensors: reading one as a number would
    make the CPU wait for the GPU, when it could be queueing the next work."""
    for name, value in losses.logged.items():
        value = torch.as_tensor(value).detach()
        part = share * value if share else torch.zeros_like(value)  # a mean of no targets is NaN
        metrics[name] = metrics.get(name, 0) + part


def join_ranks(settings: Settings) -> Machine:
    """This process's machine. Under torchrun, it first joins the others in a process group."""
    machine = choose_machine(settings.device, settings.precision)  # LOCAL_RANK picks the GPU
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        return machine
    if not dist.is_initialized():
        # torchrun has put the rank, the world's size and where to meet into the environment. There,
        # in a key-value store, the ranks find each other's addresses. NCCL then carries tensors
        # between GPUs, and gloo between CPUs.
        backend = "cpu:gloo,cuda:nccl" if machine.device.type == "cuda" else "gloo"
        timeout = timedelta(hours=24)  # the others wait while one rank tokenizes
        store, rank, world = next(dist.rendezvous("env://", timeout=timeout))
        store = parallel.without_stale_keys(store, rank, world)
        dist.init_process_group(backend, store=store, rank=rank, world_size=world, timeout=timeout)
    rank, world = dist.get_rank(), dist.get_world_size()
    return parallel.Ranks(machine.device, machine.precision, rank, world, parallel.training_group())


def distribute(model: GPT, settings: Settings, machine: Machine) -> torch.nn.Module:
    """Wrap the model, so that its backward pass also averages the gradients over the ranks."""
    runner = setup.as_one_graph(model) if settings.cuda_graphs else model
    if machine.world == 1:
        return runner
    if settings.shard:  # FSDP, for a model that is too large for DDP
        parallel.shard(model, machine)
        return model
    has_unused = parallel.has_unused_weights(model, machine)
    # DDP hooks into the backward pass. It all-reduces the gradients in buckets, each as soon as it
    # is ready, so that communication overlaps with computing the earlier layers' gradients.
    wrapped = DDP(runner, process_group=machine.group, find_unused_parameters=has_unused)
    # It rearranges its buckets after its first backward pass, which changes how sums round. Get
    # that over with now, or the first step after resuming would differ from an unbroken run's.
    parallel.warm_up(wrapped, parallel.empty_batch(model, machine))
    return wrapped


def make_optimizer(model: GPT, plan: Plan, machine: Machine) -> torch.optim.Optimizer:
    """Any of torch's own can stand here. The learning rates that it is given are the peaks."""
    return Optimizer(  # optim.py: Muon for the blocks' matrices, and AdamW for the rest
        model,
        lr=plan.lr,
        muon_lr=plan.muon_lr if plan.optimizer == "muon" else None,
        betas=plan.betas,
        weight_decay=plan.weight_decay,
        orthogonalise=lambda matrices: parallel.orthogonalise_together(matrices, machine),
    )


def build_and_fit(
    settings: Settings, data: Data, evaluation: Evaluation | None, machine: Machine, memory: Memory
) -> None:
    model = build_model(settings, data)
    plan = make_plan(settings, data, model, machine)  # derives what the user has left unset
    setup.speed_up(model, settings, plan, data, machine)  # such as torch.compile, on a GPU
    batcher = memory.make_batcher(model, plan.batch_size)
    model.to(machine.device)
    wrapped = distribute(model, settings, machine)
    optimizer = make_optimizer(model, plan, machine)
    validation = Validation(data, plan, machine, batcher, evaluation)

    # Opening the run is what resumes it. If its folder has a checkpoint, the weights are copied
    # into `model`, the moving averages into `optimizer`, and `run.first_step()` is the next step.
    with Run(settings, plan, data, machine, model, optimizer, validation).open() as run:
        sampler = make_sampler(run, batcher)  # a shuffle (data.py), or a curriculum (curriculum.py)
        schedule = make_schedule(plan, run.second_warmup)  # a warm-up, and then a decay
        with suppress(InterruptedError):  # Ctrl-C, while a curriculum was ranking its examples
            fit(model, wrapped, optimizer, sampler, batcher, schedule, plan, machine, run)
        run.finish()


def train(settings: Settings, data: Data, evaluation: Evaluation | None = None) -> Path:
    """Run or resume training to its last step, and return the run's folder."""
    machine = join_ranks(settings)
    memory = Memory(settings, data, machine)
    while True:
        try:
            build_and_fit(settings, data, evaluation, machine, memory)
            return Path(settings.out)
        except RuntimeError as error:  # out of memory: the run is saved; halve the micro-batch
            memory.halve_or_raise(error)


def main(argv: Sequence[str] | None = None) -> None:
    settings = read_settings(__doc__, argv)
    join_ranks(settings)  # a wrong --device, or a rank that is missing, shows before the long work
    data = load_data(settings)
    run = train(settings, data)
    show_sample(run, data, settings)


if __name__ == "__main__":
    run_command(main)
