"""Train a GPT-2, on one device or, under torchrun, on many.

A step is a function of the seed and its own number. Its batch is dealt out to the ranks and cut
into micro-batches; each adds its summed loss, divided by the whole step's count of targets, to one
gradient. So neither the ranks nor the micro-batches change the result, and a checkpoint needs no
record of where the data had got to.

Read `Trainer.step` and `Trainer.accumulate` first: they are the learning. `train` puts validation,
logging and saving around them.
"""

import math
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import clip_grad_norm_

import plan
import scores
import sharding
from batches import Work, filler, make_work
from config import PRESETS, Settings, make_settings
from curriculum import Order
from data import Data, Dataset, fixed_sample
from devices import Machine, choose_machine, explain_failures, join_ranks
from errors import UserError, run_command
from finetune import inherit_shape
from flags import Parser, given_flags
from model import GPT
from optim import Optimizer, rate_factor
from report import say
from runs import Row, Saved, open_run
from sample import show_sample
from watch import Stopped, Watch


class Evaluation(NamedTuple):
    """A recipe's own scores. At each validation, every rank computes them with the whole model."""

    names: Sequence[str]
    compute: Callable[[GPT, Machine], dict[str, float]]


class Diverged(UserError):
    def __init__(self, step: int) -> None:
        super().__init__(
            f"the loss or its gradient is not finite at step {step}. Checkpoints are untouched; "
            "start anew with lower rates or, if this was fp16, resume in another --precision"
        )


def train(settings: Settings, data: Data, evaluation: Evaluation | None = None) -> Path:
    """Run or resume training to its last step, and return the run's folder."""
    machine = choose_machine(settings.device, settings.precision)
    scores.check_best(settings.best, evaluation.names if evaluation else ())
    settings = inherit_shape(settings)
    model = plan.build_model(settings, data)
    with join_ranks(machine) as machine:
        settings = plan.complete(settings, data, model, machine)
        with (
            open_run(settings, data, machine) as run,
            Watch(settings.steps, machine) as watch,
            explain_failures(
                f"try a --micro-batch below {settings.micro_batch}, or --activation-checkpointing"
            ),
        ):
            settings = run.settings
            plan.announce(settings, data, model, machine)
            trainer = Trainer(model, data, settings, machine, watch)
            row = trainer.restore(run.take_saved())

            def due(every: int) -> bool:
                return row["step"] == settings.steps or (every > 0 and row["step"] % every == 0)

            try:
                resumed_at = row["step"]
                if not resumed_at:
                    row = trainer.step(row)
                while True:  # `row` holds the metrics of the last completed step
                    if due(settings.eval_every) and "val_loss" not in row:
                        row |= trainer.validate(row["step"], evaluation)
                    if due(settings.log_every) or "val_loss" in row or row["step"] == resumed_at:
                        run.log(row)
                    if due(settings.save_every) or run.is_best(row):
                        run.save(row, *trainer.snapshot())
                    if row["step"] == settings.steps:
                        return run.folder
                    row = trainer.step(row)
            except Stopped as stop:
                if row["step"]:
                    run.save(row, *trainer.snapshot())
                say(f"stopped after step {row['step']}; the same command resumes from there")
                sys.exit(stop.exit_status)


class Trainer:
    def __init__(
        self, model: GPT, data: Data, settings: Settings, machine: Machine, watch: Watch
    ) -> None:
        self.model, self.data, self.settings = model, data, settings
        self.machine, self.watch = machine, watch
        self.order = Order(data.train, settings)
        self.val = fixed_sample(data.val, settings.val_tokens)
        if not len(self.val):
            raise UserError(f"--val-tokens {settings.val_tokens} holds no target; raise it")
        self.upcoming: Work | None = None
        self.bad_steps = 0
        # Small float16 gradients round to zero. The scaler multiplies the loss to lift them; when
        # that overflows, it skips the step and halves its factor. Disabled, it does nothing.
        self.scaler = torch.amp.GradScaler(machine.device.type, enabled=machine.precision == "fp16")

        model.to(machine.device).train()
        if machine.device.type == "cuda":  # TF32: float32 products on tensor cores, in fewer bits
            torch.backends.cuda.matmul.allow_tf32 = machine.precision == "fp32"
        self.ddp = None
        if machine.world > 1 and settings.shard:
            sharding.shard(model, machine.device)
        elif machine.world > 1:
            self.ddp = DistributedDataParallel(model)
            # DDP regroups the gradients after its first pass, which reorders its additions. Get
            # that over with, or the first step after resuming would round differently.
            self.ddp(*filler(data.condition_width, machine.device)).objective().backward()
        if settings.compile:
            lengths = plan.lengths(self.order.dataset)
            model.compile_blocks(any_shape=bool(lengths.min() < lengths.max()))
        self.optimizer = Optimizer(model, settings, machine.dtype)

    def step(self, before: Row) -> Row:
        """One update. Takes the metrics of the step before, and returns this step's."""
        step, began = before["step"], time.perf_counter()
        if self.order.needs_ranking(step):
            self.order.make_ranking(step, self.example_losses)
        work = self.upcoming or self.load(step)

        self.optimizer.zero_grad()
        sums = self.accumulate(work, step)
        self.scaler.unscale_(self.optimizer)  # clipping needs the gradient's true size
        norm = clip_grad_norm_(self.model.parameters(), self.settings.clip or math.inf)
        factor = rate_factor(step, self.settings)
        self.scaler.step(self.optimizer, factor)  # optimizer.step(factor), unless fp16 overflowed
        self.scaler.update()

        # A GPU is still busy with all of that. Load the next step meanwhile, then ask for results.
        self.upcoming = None if self.order.needs_ranking(step + 1) else self.load(step + 1)
        row = {
            "step": step + 1,
            "tokens": before["tokens"] + work.tokens,
            **scores.step_means(sums, work.targets, self.machine),
            "lr": factor * self.settings.lr,
            "grad_norm": sharding.gather(norm).item(),
            "seconds": before["seconds"] + time.perf_counter() - began,
        }
        self.check_finite(row)
        self.watch.loss = row["loss"]
        return row

    def accumulate(self, work: Work, step: int) -> dict[str, Tensor]:
        """Leave the gradient of the step's mean loss in the parameters; return this rank's sums."""
        machine, forward = self.machine, self.ddp or self.model
        dropout_seed = np.random.SeedSequence([self.settings.seed, step, machine.rank])
        torch.manual_seed(int(dropout_seed.generate_state(1)[0]))
        sums: dict[str, Any] = {}
        for number, batch in enumerate(work.batches):
            self.watch.training(step + number / len(work.batches), work.tokens)
            # DDP exchanges gradients in every backward pass unless told not to. Once is enough.
            last = number == len(work.batches) - 1
            with self.ddp.no_sync() if self.ddp and not last else nullcontext():
                with machine.autocast():
                    losses = forward(*batch, label_smoothing=self.settings.label_smoothing)
                # The exchange takes the mean over the ranks, and we want their sum.
                self.scaler.scale(losses.objective() * (machine.world / work.targets)).backward()
            for name, value in losses.named().items():
                sums[name] = sums.get(name, 0) + value.detach()
        return sums

    def load(self, step: int) -> Work:
        examples = self.order.examples(step, self.machine.rank, self.machine.world)
        return make_work(
            examples, self.settings.micro_batch, self.data.condition_width, self.machine
        )

    def check_finite(self, row: Row) -> None:
        """An overflow now and then in float16 is the scaler's business. More is the end."""
        self.bad_steps = 0 if math.isfinite(row["loss"]) else self.bad_steps + 1
        no_scale_left = not math.isfinite(row["grad_norm"]) and self.scaler.get_scale() <= 1
        if self.bad_steps >= 3 or no_scale_left:
            raise Diverged(row["step"])

    def validate(self, step: int, evaluation: Evaluation | None) -> dict[str, float]:
        model = sharding.unsharded(self.model, self.machine.device)
        means = scores.means(self.score(model, self.val, blocks=1))
        if not math.isfinite(means["loss"]):
            raise Diverged(step)
        found = {f"val_{name}": value for name, value in means.items()}
        if evaluation:
            with self.machine.evaluating(model):
                found |= evaluation.compute(model, self.machine)
        say(f"step {step}  " + "  ".join(f"{name} {value:.4g}" for name, value in found.items()))
        return found

    def example_losses(self, dataset: Dataset) -> np.ndarray:
        model = sharding.unsharded(self.model, self.machine.device)
        sums = self.score(model, dataset, blocks=len(dataset))
        return sums[:, scores.LOSS] / sums[:, scores.TOKENS].clip(min=1)

    def score(self, model: GPT, dataset: Dataset, blocks: int) -> np.ndarray:
        tokenizer, rows, tick = self.data.tokenizer, self.settings.micro_batch, self.watch.scoring
        return scores.block_sums(model, tokenizer, dataset, self.machine, rows, blocks, tick)

    def snapshot(self) -> tuple[Any, dict[str, Tensor], dict[str, Any]]:
        """The model's config, its weights, and what else resuming needs."""
        state = {
            "optimizer": sharding.gather_all(self.optimizer.tensors()),
            "scaler": self.scaler.state_dict(),
            "ranking": torch.from_numpy(self.order.ranking),
            "ranked_stage": self.order.ranked_stage,
        }
        return self.model.config, sharding.gather_all(self.model.state_dict()), state

    def restore(self, saved: Saved | None) -> Row:
        if saved is None:
            return {"step": 0, "tokens": 0, "seconds": 0.0}
        sharding.fill(self.model.state_dict(), saved.weights)
        sharding.fill(self.optimizer.tensors(), saved.state["optimizer"])
        if saved.state["scaler"]:  # empty unless the run was in float16
            self.scaler.load_state_dict(saved.state["scaler"])
        self.order.ranking = saved.state["ranking"].numpy()
        self.order.ranked_stage = saved.state["ranked_stage"]
        return saved.row


def main(argv: Sequence[str] | None = None) -> None:
    parser = Parser(__doc__)
    parser.add_flags(Settings, PRESETS)
    settings = make_settings(**given_flags(parser.parse_args(argv), Settings))
    machine = choose_machine(settings.device, settings.precision)  # fails before any long work
    data = plan.load_data(settings)
    show_sample(train(settings, data), data.val, machine.device)


if __name__ == "__main__":
    run_command(main)
