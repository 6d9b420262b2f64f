"""A run's folder: its settings, its log and its checkpoints, kept so that any crash can be resumed.

A checkpoint is written under another name and renamed when whole. The log may run ahead of the
newest checkpoint, and is cut back to it on resuming. Only the first rank touches the folder.
"""

import json
import math
import secrets
import shutil
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from dataclasses import dataclass, replace
from itertools import takewhile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import checkpoint
from config import Plan, flag_name
from data import Data
from devices import Machine
from errors import UserError
from hf import probe
from model import GPT, GPTConfig
from support import code, continuing
from support.console import say, warn
from support.files import (
    FORMAT,
    OtherFormat,
    check_writable,
    digest,
    locked,
    publish,
    read_json,
    read_versioned,
    write_json,
    write_text,
)
from support.trackers import open_tracker

Metrics = dict[str, Any]  # one step's numbers: a line of metrics.jsonl

RESUME = "resume.pt"
_OF_TRAINING = ("step", "tokens", "loss", "lr", "grad_norm", "seconds")
_OF_NODE = {"branch", "data", "val", "tokenizer", "init", "encoder", "out", "device", "micro_batch"}
_LOWER_IS_BETTER = ("loss", "perplexity", "bits_per_byte", "wer", "cer")


@dataclass
class Saved:
    metrics: Metrics
    weights: dict[str, Tensor]
    state: dict[str, Any]


@contextmanager
def open_run(plan: Plan, data: Data, model: GPT, machine: Machine) -> Iterator["Run"]:
    machine.check_same({
        "the data": data.fingerprint,
        "the tokenizer": data.tokenizer.fingerprint,
        "the model's shape": model.config,
        "the weights of --init": plan.init and next(model.parameters())[0].tolist(),
        **{flag_name(name): getattr(plan, name) for name in sorted(plan.given() - _OF_NODE)},
        "--precision": machine.precision,
    })  # fmt: skip
    probe.check_training_loss(model)
    with ExitStack() as stack:
        run = Run(plan, data, model.config, machine)
        refusal = f"another process is training in {run.folder}; stop it, or choose another --out"

        def enter() -> tuple[Plan, Saved | None]:
            sources = [Path(source).resolve() for source in plan.data]
            if run.folder.is_file() or run.folder.resolve() in sources:
                raise UserError(f"--out {run.folder} must be a folder of the run's own")
            check_writable(run.folder / "run.json")
            stack.enter_context(locked(run.folder / ".lock", refusal))
            # Whatever ends the run waits for a write to end.
            stack.callback(lambda: run._writing and run._writing.exception())
            saved = run._begin()
            step = saved.metrics["step"] if saved else 0
            run._track = stack.enter_context(open_tracker(run.plan, run._id, step))
            return run.plan, saved

        run.plan, run._saved = machine.from_main(enter)
        yield run


class Run:
    def __init__(self, plan: Plan, data: Data, config: GPTConfig, machine: Machine) -> None:
        self.plan, self.data, self.config, self.machine = plan, data, config, machine
        self.folder = Path(plan.out)
        self._saved: Saved | None = None
        self._track: Any = None
        self._id = secrets.token_hex(8)  # tells this run from any other that was in its folder
        self._writing: Future[None] | None = None
        self._saver: checkpoint.Saver | None = None
        self._logged = 0  # the last step in the log

    def resume(self, restore: Callable[[Saved], None]) -> None:
        """Hand over the newest checkpoint, if there is one, and then free its memory."""
        if self._saved:
            restore(self._saved)
        self._saved = None

    def log(self, metrics: Metrics) -> None:
        if self._writing and self._writing.done():  # so that a failure ends the run soon
            self._finish_writing()
        if self.machine.is_main and metrics["step"] > self._logged:
            self._logged = metrics["step"]
            with (self.folder / "metrics.jsonl").open("a", encoding="utf-8") as log:
                log.write(json.dumps(_finite(metrics)) + "\n")
            self._track(metrics)

    def is_best(self, metrics: Metrics) -> bool:
        def compare() -> bool:
            self._finish_writing()
            ranked = checkpoint.best_first(self.folder)
            best = read_versioned(ranked[0] / checkpoint.INFO)["badness"] if ranked else None
            return best is None or self._badness(metrics) < best

        return self.plan.best in metrics and self.machine.from_main(compare)

    def save(self, saved: Saved, wait: bool = False) -> None:
        """The first rank writes a copy in the background, while training goes on."""
        self.log(saved.metrics)  # every checkpoint has its line in the log
        wait = wait or saved.metrics["step"] == self.plan.steps

        def begin() -> None:
            self._finish_writing()
            self._saver = self._saver or checkpoint.Saver(self.config, self.data.tokenizer)
            live = self.machine.device.type == "cpu" and not wait  # else it is a copy already
            writer = ThreadPoolExecutor(1)
            self._writing = writer.submit(self._write, deepcopy(saved) if live else saved)
            writer.shutdown(wait=False)  # a thread that stayed would slow torch's own by a third
            if wait:
                self._finish_writing()

        self.machine.from_main(begin)

    def _finish_writing(self) -> None:
        writing, self._writing = self._writing, None
        if writing:
            writing.result()  # raises whatever it raised

    def _write(self, saved: Saved) -> None:
        metrics, step = saved.metrics, saved.metrics["step"]
        folder, draft = self.folder / f"step-{step:06d}", self.folder / f"step-{step:06d}.partial"
        badness = self._badness(metrics) if self.plan.best in metrics else None
        info = {"metrics": _finite(metrics), "badness": badness, "notes": self.data.notes}
        every, nth = self.plan.save_every, self.plan.keep_state
        if nth == 1 or (nth and every and step % (nth * every) == 0):
            info["keeps_state"] = True
        if not all(tensor.isfinite().all() for tensor in saved.weights.values()):
            raise UserError(f"the weights are not finite at step {step}; lower the rates")
        try:
            if folder.exists():  # resumed from here; only its validation can be new
                write_json(folder / checkpoint.INFO, read_json(folder / checkpoint.INFO) | info)
            else:
                assert self._saver
                self._saver.save(draft, saved.weights, **info)
                checkpoint.save_tensors({"format": FORMAT, **saved.state}, draft / RESUME)
                publish(draft, folder)
        except (OSError, UserError) as error:
            shutil.rmtree(draft, ignore_errors=True)
            raise UserError(
                f"cannot save {folder} ({error}); once there is room, the same command resumes"
            ) from error
        self._prune(finished=step == self.plan.steps and badness is not None)

    def _badness(self, metrics: Metrics) -> float:
        score = metrics[self.plan.best]
        return score if self.plan.best.endswith(_LOWER_IS_BETTER) else -score

    def _prune(self, finished: bool) -> None:
        """Until the end the two newest stay, so that one damaged file cannot lose the run."""
        folders = list(checkpoint.checkpoints(self.folder).values())
        for folder in folders[:-2]:
            if (folder / RESUME).exists() and not checkpoint.keeps_state(folder):
                (folder / RESUME).unlink()
        if keep := self.plan.keep:
            best = checkpoint.best_first(self.folder)[0]
            for folder in folders[: -keep if finished else -max(keep, 2)]:
                if folder != best and not checkpoint.keeps_state(folder):
                    # Renamed first, so that a half-deleted one is never read.
                    shutil.rmtree(folder.rename(folder.with_name(folder.name + ".partial")))

    def _begin(self) -> Saved | None:
        description = self.folder / "run.json"
        ours = description.exists() and "settings" in read_json(description)
        if not ours and (
            description.exists()
            or (self.folder / "metrics.jsonl").exists()
            or checkpoint.checkpoints(self.folder)
        ):
            raise UserError(f"{self.folder} holds another program's run; choose another --out")
        for draft in self.folder.glob("step-*.partial"):
            shutil.rmtree(draft)
        saved, versions, now = None, [], continuing.describe(self.plan, self.data)
        if checkpoint.checkpoints(self.folder):
            before = read_versioned(description)
            continuing.check_resume(before, now, self.folder)
            self.plan = replace(self.plan, second_warmup=range(*before.get("second_warmup", [0])))
            versions = before.get("code", [])
            self._id = run_id(self.folder)
            if files := code.changed(versions):
                warn(
                    f"{self.folder} was trained by other code, kept in its code-*.zip: see {files}"
                )
            saved = self._newest()
            say(f"resuming {self.folder} at step {saved.metrics['step']}")
        elif self.plan.branch:
            saved = self._branch(now)
        if warmup := self.plan.second_warmup:
            now["second_warmup"] = [warmup.start, warmup.stop]
        step = saved.metrics["step"] if saved else 0
        if step < self.plan.steps and (not versions or code.changed(versions[-1:])):
            versions = [*(v for v in versions if v["step"] < step), code.record(self.folder, step)]
        write_json(description, now | {"id": self._id, "code": versions})
        cut_log(self.folder / "metrics.jsonl", step)  # the loop logs the checkpoint's step again
        return saved

    def _branch(self, now: dict[str, Any]) -> Saved:
        """A new branch begins with another run's checkpoint, and its log up to there."""
        folder = checkpoint.in_run(self.plan.branch)
        parent = read_versioned(folder.parent / "run.json")
        metrics = read_versioned(folder / checkpoint.INFO)["metrics"]
        step, plan, same_data = metrics["step"], self.plan, parent["data"] == now["data"]
        continuing.check_branch(parent, now, step)
        state = dict(optimizer={}, scaler={}, ranking=torch.empty(0).long(), ranked_stage=-1)
        warmup = range(*parent.get("second_warmup", [0]))
        if (folder / RESUME).exists():
            found = checkpoint.load_tensors(folder / RESUME)
            state |= {n: found[n] for n in (state if same_data else ["optimizer", "scaler"])}
        else:
            warmup = range(step, step + max(1, min(plan.warmup_steps, (plan.steps - step) // 4)))
            warn(
                f"{folder} has no optimizer state, so the branch warms up again for "
                f"{len(warmup)} steps; --keep-state N keeps it in every Nth checkpoint"
            )
        self.plan = replace(plan, second_warmup=warmup)
        if not same_data:  # its scores are of other text
            metrics = {n: value for n, value in metrics.items() if n in _OF_TRAINING}
        say(f"branching from {folder}")
        write_json(self.folder / "run.json", now)  # first, so that the log is known as ours
        earlier = [json.dumps(m) + "\n" for m in read_metrics(folder.parent) if m["step"] < step]
        write_text(self.folder / "metrics.jsonl", "".join(earlier))
        return Saved(metrics, checkpoint.load(folder).model.state_dict(), state)

    def _newest(self) -> Saved:
        damaged: list[Path] = []
        for folder in reversed(checkpoint.checkpoints(self.folder).values()):
            try:
                state = checkpoint.load_tensors(folder / RESUME)
                loaded = checkpoint.load(folder)
                metrics = read_versioned(folder / checkpoint.INFO)["metrics"]
            except OtherFormat:
                raise
            except (UserError, OSError) as error:
                warn(f"cannot resume from {folder}: {error}")
                damaged.append(folder)
                if len(damaged) < 2:
                    continue
                break
            for bad in damaged:  # out of the way of the new one, but not deleted
                bad.rename(f"{bad}.damaged-{secrets.token_hex(4)}")
            return Saved(metrics, loaded.model.state_dict(), state)
        raise UserError(
            f"no checkpoint in {self.folder} can be resumed; "
            "choose another --out, with --init to start from weights that are whole"
        )


def run_id(run: Path) -> str:
    return read_versioned(run / "run.json").get("id") or digest(str(run.absolute()))


def read_metrics(run: Path) -> list[Metrics]:
    return [metrics for metrics, _ in _log_lines(run / "metrics.jsonl" if run.is_dir() else run)]


def cut_log(path: Path, step: int) -> None:
    """Keep the lines before `step`."""
    earlier = takewhile(lambda line: line[0]["step"] < step, _log_lines(path)) if step else []
    size = max((end for _, end in earlier), default=0)
    with path.open("ab") as log:
        log.truncate(size)


def _log_lines(path: Path) -> Iterator[tuple[Metrics, int]]:
    """Each line's metrics, and where it ends. A crash can leave part of a last line."""
    if not path.exists():
        return
    with path.open("rb") as log:
        try:
            for line in log:
                if line.endswith(b"\n") and (text := line.decode("utf-8-sig").strip()):
                    yield json.loads(text), log.tell()
        except ValueError as error:
            raise UserError(f"{path} has a line that is not JSON; remove that line") from error


def _finite(metrics: Metrics) -> Metrics:
    """JSON has no infinity."""
    return {
        k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in metrics.items()
    }
