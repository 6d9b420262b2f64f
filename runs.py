"""A run as the training loop sees it: restore it, log it and save it, so that any crash can resume.

A checkpoint is written under another name, and renamed when it is whole. Only the first rank
touches the folder, but all ranks must call each method together.
"""

import io
import json
import math
import pickle
import re
import shutil
import signal
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

import checkpoint
from batches import Batcher
from config import Settings
from curriculum import POOLS, Curriculum, MixedCurriculum
from data import Data, Mixture, Sampler
from devices import Machine
from errors import OUT_OF_MEMORY, Diverged, UserError
from formats import checks
from formats.run_files import LOG, Metrics, checkpoints, read_metrics
from generate import note_cache
from model import GPT
from optim import Optimizer
from plan import Plan
from support import files
from support.console import say
from support.signals import on_stop
from training import setup, starting
from training.parallel import slice_like, whole, whole_model
from training.progress import Progress, announce, open_tracker
from training.validation import Validation, difficulty

__all__ = ["Run", "make_sampler", "read_metrics"]
_TAKEN = "format", "metrics", "weights", "trained_weights", "optimizer", "optimizer_class"


@dataclass
class Run:
    """Use it as in `with Run(...).open() as run`."""

    settings: Settings
    plan: Plan
    data: Data
    machine: Machine
    model: GPT
    optimizer: torch.optim.Optimizer
    validation: Validation

    def __post_init__(self) -> None:
        self.folder = Path(self.settings.out)
        self.metrics: Metrics = {"step": 0, "tokens": 0, "seconds": 0.0}  # of the last whole step
        self.progress = Progress(self.plan, self.data, self.machine, self.folder)
        self._signal = 0  # the number of one that has asked this rank to stop
        self._kept: dict[str, Any] = {}
        self._validated = self.model  # whose weights are validated, and make the checkpoint
        self._logged = -1  # the last step in the log
        self._clock = 0.0  # since when training time has not been counted
        self._is_between_updates = False  # whether the weights are those of the last counted step

    # Restoring.

    @contextmanager
    def open(self) -> Iterator["Run"]:
        """Lock the folder, and restore its newest checkpoint."""
        if self.settings.shard and not isinstance(self.optimizer, Optimizer):
            raise UserError("--shard takes only the optimizer of optim.py; leave it out")
        with self.progress, on_stop(self._note_signal), ExitStack() as held:
            self._stored, self.second_warmup = self.machine.from_main(lambda: self._take_over(held))
            if self._stored:
                self._restore()
            try:
                with self.optimizer.register_step_pre_hook(self._begin_update):
                    yield self
            except Exception as error:
                # If memory has run out, save the last whole step. Several ranks cannot, since the
                # others are waiting for this one in the middle of a step.
                can_save = self._is_between_updates and self.machine.world == 1
                if can_save and re.search(OUT_OF_MEMORY, str(error)):
                    traceback.clear_frames(error.__traceback__)  # frees the failed step's tensors
                    self.model.zero_grad()
                    self.save()
                raise

    def _begin_update(self, *_: Any) -> None:
        self._is_between_updates = False

    def _take_over(self, held: ExitStack) -> tuple[dict[str, Any], range]:
        """On the first rank: the state to go on from, and the steps of any second warm-up."""
        settings, folder = self.settings, self.folder
        if folder.is_file() or folder.resolve() in [Path(name).resolve() for name in settings.data]:
            raise UserError(f"--out {folder} must be a folder of the run's own")
        files.check_writable(folder / "run.json")
        refusal = f"another process is training in {folder}; stop it, or choose another --out"
        held.enter_context(files.locked(folder / ".lock", refusal))

        described = starting.describe(settings, self.plan, self.data)
        state = starting.find_state(settings, described, type(self.optimizer).__name__)
        step = state["metrics"]["step"] if state else 0
        starting.check_room(settings, self.plan, self.model, step)
        starting.tidy(settings, described, self.data, step)
        self._best = min(map(checkpoint.score_of, checkpoints(folder).values()), default=math.inf)
        self._track = held.enter_context(open_tracker(described, step))
        return state, range(*described["second_warmup"])

    def _restore(self) -> None:
        stored = self._stored
        weights = stored.get("trained_weights") or stored["weights"]
        if weights.keys() != self.model.state_dict().keys():
            raise UserError(setup.NOT_LOADABLE)
        for name, weight in self.model.state_dict().items():
            weight.copy_(slice_like(weights[name], weight))
        if stored.get("optimizer"):  # a branch may have to do without
            self._restore_optimizer(stored["optimizer"])
        self.metrics = stored["metrics"]

    def _restore_optimizer(self, stored: dict[str, Any]) -> None:
        """Its state is stored under names like `wte.weight.exp_avg`."""
        optimizer = self.optimizer
        trained = {weight for group in optimizer.param_groups for weight in group["params"]}
        for dotted, value in stored.items():
            name, _, key = dotted.rpartition(".")
            weight = self.model.get_parameter(name)
            if weight in trained:
                optimizer.state[weight][key] = slice_like(value, weight)
        optimizer.load_state_dict(optimizer.state_dict())  # which moves each tensor to its device

    def keep(self, name: str, state: Any, validate: bool = False) -> Any:
        """Save `state`, which is anything with a `state_dict`, in every checkpoint. It is returned,
        restored if the run is resuming. With `validate`, it is a copy of the model, such as a
        moving average, that is validated and saved in place of the model that trains."""
        if name in (*_TAKEN, *self._kept):
            raise ValueError(f"a checkpoint already has something called {name}")
        torch.save(state.state_dict(), buffer := io.BytesIO())
        try:
            torch.load(io.BytesIO(buffer.getvalue()), "cpu", weights_only=True)
        except pickle.UnpicklingError as error:
            raise UserError(
                f"the state_dict of {name} could not be loaded again; "
                "give it only tensors, numbers, text, and lists and dicts of those"
            ) from error
        if self._stored.get(name):
            state.load_state_dict(self._stored[name])
        self._kept[name] = state
        if validate:
            self._check(state)
            self._validated = state
        return state

    def first_step(self) -> int:
        """The step to go on with. By now the model is final, so this checks it a last time."""
        plan, step = self.plan, self.metrics["step"]
        measured = self._check(self.model)
        announce(self.settings, plan, self.data, self.model, self.optimizer, self.validation, step)
        checks.report(measured)
        self._stored = {}
        self._clock = time.perf_counter()
        if step:
            is_due = plan.is_due(plan.eval_every, step) or step == plan.paced_steps
            if is_due and "val_loss" not in self.metrics:  # memory ran out in this validation
                self.validate()
                self.save()
            self._append_to_log()
        elif self.settings.init:  # to show what fine-tuning gains
            self.validate()
        return step

    def _check(self, model: GPT) -> checks.Measured:
        """Stop now if a checkpoint of this model could not be loaded again."""
        model = whole_model(model)
        measured = self.machine.from_main(lambda: self._measure(model))
        if not measured.loads:
            raise UserError(setup.NOT_LOADABLE)
        checks.check_forward(model, self.data.tokenizer.end)
        return measured

    def _measure(self, model: GPT) -> checks.Measured:
        measured = checks.measure(model, checks.held_out(model, self.data), self.data.tokenizer.end)
        note_cache(model, measured.cache_agrees)
        return measured

    # Stopping. A signal is only noted, and the loop looks between micro-batches. So a run stops
    # within seconds, never inside an update or a save, and at the same place on every rank.

    def _note_signal(self, number: int, _: object) -> None:
        if self._signal == number == signal.SIGINT and self.machine.world == 1:
            raise KeyboardInterrupt  # a second Ctrl-C does not wait, say for a long validation
        self._signal = number

    def stop_requested(self) -> int:
        """The number of a signal that has come to any rank, or else 0."""
        return int(self.machine.gather(self._signal).max())

    def finish(self) -> None:
        """Save the last whole step, if the loop has ended early. After Ctrl-C, also end the process
        as the signal would have."""
        if number := self.stop_requested():
            if self.metrics["step"]:
                self.save()
            say(f"stopped with {self.metrics['step']} steps saved; the same command resumes")
            sys.exit(128 + number)
        if 0 < self.metrics["step"] < self.plan.steps:  # an edit, such as early stopping
            self.validate()
            self.save()
        self.progress.conclude()

    # Logging.

    def count_step(self, step: int, metrics: Metrics, n_tokens: int) -> None:
        """Note a step's metrics. Tensors stay on the device until something needs their values."""
        tokens = self.metrics["tokens"] + n_tokens
        lr, seconds = self.optimizer.param_groups[-1]["lr"], self.metrics["seconds"]
        self.metrics = {"step": step, "tokens": tokens, **metrics, "lr": lr, "seconds": seconds}
        self._is_between_updates = True

    def validate(self) -> None:
        with self._off_the_clock():
            model = whole_model(self._validated)
            scores = self.validation.metrics(model, self.progress.percent("validating"))
            self.metrics |= scores
            self._append_to_log()
            self.progress.report(self.metrics["step"], scores, model)

    def log(self) -> None:
        with self._off_the_clock():
            self._append_to_log()

    @contextmanager
    def _off_the_clock(self) -> Iterator[None]:
        """Read the step's metrics, which is a CPU-GPU sync, and stop if the run has diverged. What
        is done inside the block does not count as training time."""
        self.metrics = metrics = json.loads(json.dumps(self.metrics, default=self._mean))
        metrics["seconds"] += time.perf_counter() - self._clock
        # An overflow in fp16 is the scaler's business, until halving the scale no longer helps.
        has_overflowed = not math.isfinite(metrics.get("grad_norm") or 0)
        if has_overflowed and self._kept["scaler"].get_scale() <= 1:
            raise Diverged(metrics["step"])
        yield
        self._clock = time.perf_counter()

    def _mean(self, tensor: Any) -> Any:
        """Over the ranks, as plain numbers. `json` calls this for whatever it cannot write."""
        return (self.machine.sum(whole(tensor).tolist()) / self.machine.world).tolist()

    def _append_to_log(self) -> None:
        metrics = self.metrics
        if not math.isfinite(metrics.get("val_loss", 0)):
            raise Diverged(metrics["step"])
        if self.machine.is_main and metrics["step"] > self._logged:
            self._logged = metrics["step"]
            with (self.folder / LOG).open("a", encoding="utf-8") as log:
                log.write(json.dumps(_finite(metrics)) + "\n")
            self._track(metrics)

    # Saving.

    def is_best(self) -> bool:
        """Whether this step has been validated, and has beaten every checkpoint so far."""
        is_validated = self.plan.best in self.metrics
        return is_validated and self.machine.from_main(lambda: self._score() < self._best)

    def _score(self) -> float:
        """This step's --best, such that lower is better. On a few rows the best would be luck, so
        then there is none, and a run's folder means its last checkpoint."""
        has_few_rows = self.data.notes.get("start_token") and len(self.data.val) < 10
        if self.plan.best not in self.metrics or has_few_rows:
            return math.inf
        return self.metrics[self.plan.best] * (1 if self.validation.lower_is_better else -1)

    def save(self) -> None:
        with self._off_the_clock():
            self._append_to_log()  # every checkpoint has its line in the log
            model = whole_model(self._validated)
            of_optimizer = {
                f"{name}.{key}": value
                for name, weight in self.model.named_parameters()
                for key, value in self.optimizer.state.get(weight, {}).items()
            }
            state = {name: kept.state_dict() for name, kept in self._kept.items()} | {
                "format": files.FORMAT,
                "optimizer": self._fetch(of_optimizer),
                "optimizer_class": type(self.optimizer).__name__,
            }
            if self._validated is not self.model:
                state["trained_weights"] = self._fetch(self.model.state_dict())
            is_finite = all(weight.isfinite().all() for weight in model.state_dict().values())
            if not self.machine.from_main(lambda: is_finite):
                raise Diverged(self.metrics["step"])
            self.machine.from_main(lambda: self._write(model, state))

    def _fetch(self, values: dict[str, Any]) -> dict[str, Any]:
        """Whole, and on the first rank's CPU; one at a time, so that no device holds them all."""
        fetched = {}
        for name, value in values.items():
            value = whole(value)
            if self.machine.is_main:
                fetched[name] = value.cpu() if torch.is_tensor(value) else value
        return fetched

    def _write(self, model: GPT, state: dict[str, Any]) -> None:
        step = self.metrics["step"]
        folder = self.folder / f"step-{step:06d}"
        draft = folder.with_suffix(".partial")
        info: dict[str, Any] = {
            "metrics": _finite(self.metrics),
            "badness": _finite(self._score()),
            "notes": self.data.notes,
            "keeps_state": starting.keeps_state(self.settings, self.plan, step),
        }
        self._best = min(self._best, self._score())
        if folder.exists():  # no step has been made since, but it may have been validated
            path = folder / checkpoint.INFO
            return files.write_json(path, files.read_json(path) | info)
        measured = self._measure(model)
        try:
            checkpoint.save(draft, model, self.data.tokenizer, measured, **info)
            checkpoint.save_tensors(state, draft / checkpoint.RESUME)
            files.flush(draft)
            draft.rename(folder)
        except (OSError, UserError) as error:
            shutil.rmtree(draft, ignore_errors=True)
            raise UserError(
                f"cannot save {folder} ({error}); once there is room, the same command resumes"
            ) from error
        if not measured.loads:
            raise UserError(f"{setup.NOT_LOADABLE}. Its weights are in {folder}")
        starting.prune(self.folder, self.settings.keep, is_finished=step == self.plan.steps)


def _finite(value: Any) -> Any:
    """JSON has no infinity and no NaN, so they become null."""
    return json.loads(json.dumps(value), parse_constant=lambda _: None)


def make_sampler(run: Run, batcher: Batcher) -> Sampler:
    """A shuffle, or a curriculum, for which the ranks measure the examples' difficulty together."""
    plan, data = run.plan, run.data
    shuffle = data.train, plan.batch_size, plan.seed, data.opening
    if plan.curriculum == "noop":
        return Mixture(*shuffle, weights=plan.weights) if plan.weights else Sampler(*shuffle)

    def tick(done: float) -> None:
        if run.stop_requested():
            raise InterruptedError
        run.progress.show(f"ranking the examples  {done:.0%}", done)

    kind = partial(MixedCurriculum, weights=plan.weights) if plan.weights else Curriculum
    sampler = kind(
        *shuffle,
        pools=POOLS[plan.curriculum],
        paced_steps=plan.paced_steps,
        difficulty=partial(difficulty, plan, data, run.model, run.machine, batcher, tick),
        ranks_again=plan.difficulty == "loss",
    )
    return run.keep("curriculum", sampler)
