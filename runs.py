"""A run's folder: its settings, its log and its checkpoints, kept so that any crash can be resumed.

A checkpoint is written under another name and renamed when whole. The log may run ahead of the
newest checkpoint, and is cut back to it on resuming. Only the first rank touches the folder.
"""

import functools
import json
import math
import platform
import secrets
import shutil
import sys
import zipfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

import checkpoint
from checkpoint import RESUME
from config import ALWAYS, BY_OUTCOME, RUN_FORMAT, Settings, differences, read_run
from core import files
from core.console import say, warn
from core.files import FORMAT, absolute, checkpoints, digest
from curriculum import Order
from data import Data
from devices import Machine
from errors import Diverged, Incompatible, UserError
from model import GPT
from optim import Optimizer

Metrics = dict[str, Any]  # one step's numbers: a line of metrics.jsonl

LOG = "metrics.jsonl"
ROOT = Path(__file__).parent
_LOWER_IS_BETTER = ("loss", "perplexity", "bits_per_byte", "wer", "cer")


@dataclass
class Run:
    """All ranks must call each method together. The folder is ours from `restore` to the end of
    the `with` block."""

    plan: Settings
    data: Data
    machine: Machine
    # What a checkpoint holds the state of.
    model: GPT
    optimizer: torch.optim.Optimizer
    scaler: torch.amp.GradScaler
    order: Order

    def __post_init__(self) -> None:
        self.folder = Path(self.plan.out)
        self._held = ExitStack()  # the lock, and any tracker
        self._track: Callable[[Metrics], None] = lambda metrics: None
        self._second_warmup = range(0)
        self._logged = 0  # the last step in the log

    def __enter__(self) -> "Run":
        return self

    def __exit__(self, *error: Any) -> None:
        self._held.__exit__(*error)

    def restore(self) -> Metrics:
        """Take up the newest checkpoint, if there is one. Returns its step's metrics."""
        if self.plan.shard and not isinstance(self.optimizer, Optimizer):
            raise UserError("--shard takes only the optimizer of optim.py; leave it out")
        state, self._second_warmup = self.machine.from_main(self._begin)
        if not state:
            return {"step": 0, "tokens": 0, "seconds": 0.0}
        for name, weight in self.model.state_dict().items():
            weight.copy_(self.machine.slice_like(state["weights"][name], weight))
        if state.get("optimizer"):  # a branch may have to do without
            self._restore_optimizer(state["optimizer"])
        if state.get("scaler"):  # empty unless the run was in fp16
            self.scaler.load_state_dict(state["scaler"])
        if "ranking" in state:
            self.order.ranking = state["ranking"].numpy()
            self.order.ranked_stage = state["ranked_stage"]
        self.log(state["metrics"])
        return state["metrics"]

    def warming_again(self, step: int) -> float:
        """A factor for the learning rates: 1, except while a branch rebuilds a lost optimizer."""
        steps = self._second_warmup
        return (step + 1 - steps.start) / len(steps) if step in steps else 1.0

    def log(self, metrics: Metrics) -> None:
        # An overflow in fp16 is the scaler's business, until halving the scale no longer helps.
        overflowed = not math.isfinite(metrics["grad_norm"] or 0) and self.scaler.get_scale() <= 1
        if overflowed or not math.isfinite(metrics.get("val_loss", 0)):
            raise Diverged(metrics["step"])
        if self.machine.is_main and metrics["step"] > self._logged:
            self._logged = metrics["step"]
            with (self.folder / LOG).open("a", encoding="utf-8") as log:
                log.write(json.dumps(_finite(metrics)) + "\n")
            self._track(metrics)

    def is_best(self, metrics: Metrics) -> bool:
        def beats_all() -> bool:
            others = map(checkpoint.badness, checkpoints(self.folder).values())
            return self._badness(metrics) < min(others, default=math.inf)

        return self._can_judge(metrics) and self.machine.from_main(beats_all)

    def save(self, metrics: Metrics) -> None:
        if not metrics["step"]:
            return
        metrics = self.machine.read(metrics)
        self.log(metrics)  # every checkpoint has its line in the log
        weights = self._fetch(self.model.state_dict())
        of_optimizer = {
            f"{name}.{key}": value
            for name, weight in self.model.named_parameters()
            for key, value in self.optimizer.state.get(weight, {}).items()
        }
        state = {
            "format": FORMAT,
            "optimizer": self._fetch(of_optimizer),
            "optimizer_class": type(self.optimizer).__name__,
            "scaler": self.scaler.state_dict(),
            "ranking": torch.from_numpy(self.order.ranking),
            "ranked_stage": self.order.ranked_stage,
        }
        if not self.machine.from_main(lambda: all(w.isfinite().all() for w in weights.values())):
            raise Diverged(metrics["step"])
        self.machine.from_main(lambda: self._write(metrics, weights, state))

    def _fetch(self, values: dict[str, Any]) -> dict[str, Any]:
        """Whole, and on the first rank's CPU; one at a time, so that no device holds them all."""
        fetched = {}
        for name, value in values.items():
            value = self.machine.whole(value)
            if self.machine.is_main:
                fetched[name] = value.cpu() if torch.is_tensor(value) else value
        return fetched

    def _restore_optimizer(self, stored: dict[str, Any]) -> None:
        """Ours is kept by the weights' names. torch numbers them, through the groups in turn."""
        weights = [weight for group in self.optimizer.param_groups for weight in group["params"]]
        numbers = {weight: number for number, weight in enumerate(weights)}
        state: dict[int, dict[str, Any]] = {}
        for dotted, value in stored.items():
            name, _, key = dotted.rpartition(".")
            weight = self.model.get_parameter(name)
            if weight in numbers:
                state.setdefault(numbers[weight], {})[key] = self.machine.slice_like(value, weight)
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": state})

    def _can_judge(self, metrics: Metrics) -> bool:
        """The best on a few rows is luck. Without one, a run's folder means its last checkpoint."""
        has_few_rows = self.data.notes.get("start_token") and len(self.data.val) < 10
        return self.plan.best in metrics and not has_few_rows

    def _badness(self, metrics: Metrics) -> float:
        score = metrics[self.plan.best]
        return score if self.plan.best.endswith(_LOWER_IS_BETTER) else -score

    # The rest runs on the first rank alone.

    def _write(self, metrics: Metrics, weights: dict[str, Any], state: dict[str, Any]) -> None:
        plan, step = self.plan, metrics["step"]
        folder = self.folder / f"step-{step:06d}"
        draft = folder.with_suffix(".partial")
        if folder.exists():  # stopped again before any further step
            return
        kept_every = plan.keep_state * plan.save_every
        info = {
            "metrics": _finite(metrics),
            "badness": self._badness(metrics) if self._can_judge(metrics) else None,
            "notes": self.data.notes,
            "keeps_state": plan.keep_state == 1 or (kept_every > 0 and step % kept_every == 0),
        }
        try:
            checkpoint.save(draft, self.model.config, weights, self.data.tokenizer, **info)
            checkpoint.save_tensors(state, draft / RESUME)
            files.flush(draft)
            draft.rename(folder)
        except (OSError, UserError) as error:
            shutil.rmtree(draft, ignore_errors=True)
            raise UserError(
                f"cannot save {folder} ({error}); once there is room, the same command resumes"
            ) from error

        # Prune. Until the end the two newest stay, so that one damaged file cannot lose the run.
        best = checkpoint.best_first(self.folder)[0]
        keep = plan.keep if step == plan.steps else max(plan.keep, 2)
        for age, folder in enumerate(reversed(checkpoints(self.folder).values())):
            if checkpoint.peek(folder, "keeps_state"):
                continue
            if plan.keep and age >= keep and folder != best:
                files.delete(folder)
            elif age >= (1 if step == plan.steps else 2):
                (folder / RESUME).unlink(missing_ok=True)

    def _begin(self) -> tuple[dict[str, Any], range]:
        """The state to go on from, if any; and the steps of a second warm-up."""
        plan, folder = self.plan, self.folder
        if folder.is_file() or folder.resolve() in [Path(name).resolve() for name in plan.data]:
            raise UserError(f"--out {folder} must be a folder of the run's own")
        files.check_writable(folder / "run.json")
        refusal = f"another process is training in {folder}; stop it, or choose another --out"
        self._held.enter_context(files.locked(folder / ".lock", refusal))
        before, now, state = read_run(folder, vars(plan)), self._describe(), {}
        theirs = (folder / "run.json").exists() or (folder / LOG).exists() or checkpoints(folder)
        if theirs and not before:
            raise UserError(
                f"{folder} holds a run without our run.json; choose another --out and, to go on "
                f"from its weights, give --init {folder}"
            )

        if checkpoints(folder):
            self._check_same_run(before, now)
            now |= {key: before[key] for key in ("id", "code", "second_warmup") if key in before}
            state = self._newest()
            say(f"resuming {folder} at step {state['metrics']['step']}, with its settings")
            if before["format"] != RUN_FORMAT:
                say("an earlier flatgpt began this run; it goes on under today's behaviour")
            elif changed := changed_code(now["code"]):
                warn(f"{folder} was trained by other code, kept in its code-*.zip: see {changed}")
        elif plan.branch:
            from core import branches

            state = branches.begin(plan, now)
        trained_with = state.get("optimizer_class", "Optimizer")
        if state.get("optimizer") and trained_with != type(self.optimizer).__name__:
            raise UserError(
                f"{plan.origin} was trained with another class of optimizer, whose state this one "
                "cannot use; undo the edit, or start from its weights with --init"
            )

        # The run is accepted. Only now may anything be deleted.
        step = state["metrics"]["step"] if state else 0
        files.evict_outdated()
        for draft in folder.glob("step-*.partial"):
            shutil.rmtree(draft)
        if step < plan.steps and (not now["code"] or changed_code(now["code"][-1:])):
            now["code"] = [v for v in now["code"] if v["step"] < step] + [keep_code(folder, step)]
        files.write_json(folder / "run.json", now)
        kept = max((end for m, end in _log_lines(folder / LOG) if m["step"] < step), default=0)
        with (folder / LOG).open("ab") as log:
            log.truncate(kept)  # `restore` logs the checkpoint's own step again
        if plan.track != "none":
            from core.trackers import open_tracker

            self._track = self._held.enter_context(open_tracker(plan, now["id"], step))
        return state, range(*now["second_warmup"])

    def _describe(self) -> dict[str, Any]:
        """run.json, for a new run."""
        settings = json.loads(json.dumps(vars(self.plan)))
        del settings["resumed"]
        for name in "data", "val":
            settings[name] = list(map(absolute, settings[name]))
        for name in "init", "branch":
            settings[name] = absolute(settings[name])
        libraries = {name: version(name) for name in ("torch", "numpy", "tiktoken")}
        return {
            "format": RUN_FORMAT,
            "settings": settings,
            "data": {
                "fingerprint": self.data.fingerprint,
                "tokenizer": self.data.tokenizer.fingerprint,
            },
            "versions": {"python": platform.python_version(), **libraries},
            "id": secrets.token_hex(8),  # tells this run from any other that was in its folder
            "code": [],
            "second_warmup": [0, 0],
        }

    def _check_same_run(self, before: dict[str, Any], now: dict[str, Any]) -> None:
        found = differences(self.plan, before, now, [ALWAYS, BY_OUTCOME])
        if self.plan.steps < (passed := max(checkpoints(self.folder))):
            found.append(f"it has passed step {self.plan.steps}, and is at {passed}")
        if before["data"] != now["data"]:
            found.insert(0, "the data or its tokens have changed")
        if found:
            raise UserError(
                f"{self.folder} holds a different run: {'; '.join(found)}. Choose another --out, "
                f"with --init {self.folder} to start from its weights, or --branch to go on"
            )

    def _newest(self) -> dict[str, Any]:
        damaged: list[Path] = []
        for folder in list(checkpoints(self.folder).values())[:-3:-1]:
            try:
                state = checkpoint.load_tensors(folder / RESUME)
                state |= checkpoint.read_state(folder, self.plan.allow_changed_code)
            except Incompatible:
                raise
            except (UserError, OSError) as error:
                warn(f"cannot resume from {folder}: {error}")
                damaged.append(folder)
                continue
            for bad in damaged:  # out of the way of the new one, but not deleted
                bad.rename(f"{bad}.damaged-{secrets.token_hex(4)}")
            return state
        raise UserError(
            f"no checkpoint in {self.folder} can be resumed; "
            "choose another --out, with --init to start from weights that are whole"
        )


def read_metrics(run: Path) -> list[Metrics]:
    return [metrics for metrics, _ in _log_lines(run / LOG if run.is_dir() else run)]


def _log_lines(path: Path) -> Iterator[tuple[Metrics, int]]:
    """Each line's metrics, and where it ends. A crash can leave part of a last line."""
    if not path.exists():
        return
    with path.open("rb") as log:
        try:
            for line in log:
                if line.endswith(b"\n") and line.strip():
                    yield json.loads(line), log.tell()
        except ValueError as error:
            raise UserError(f"{path} has a line that is not JSON; remove that line") from error


def _finite(metrics: Metrics) -> Metrics:
    """JSON has no infinity and no NaN, so they become null."""
    return json.loads(json.dumps(metrics), parse_constant=lambda _: None)


def keep_code(run: Path, step: int) -> dict[str, Any]:
    """Copy each file of this folder that the process has imported, the user's own too, into the
    run's folder, so that a later edit can be noticed and undone. Returns their fingerprints."""
    fingerprints = {}
    with zipfile.ZipFile(run / f"code-{step:06d}.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for module in list(sys.modules.values()):
            path = Path(getattr(module, "__dict__", {}).get("__file__") or "")
            name = path.as_posix().removeprefix(ROOT.as_posix() + "/")
            is_ours = path.is_relative_to(ROOT) and "site-packages" not in name
            if is_ours and name not in fingerprints:
                archive.writestr(name, _source(name))
                fingerprints[name] = digest(_source(name))
    return {"step": step, "files": fingerprints}


def changed_code(kept: list[dict[str, Any]]) -> str:
    """The files that are no longer as they were kept, in words; "" if there are none."""
    pairs = [pair for one in kept for pair in one["files"].items()]
    names = sorted({name for name, then in pairs if digest(_source(name)) != then})
    return ", ".join(names[:5]) + " and more" * (len(names) > 5)


@functools.cache  # an edit made while a sweep runs does not reach the process that runs it
def _source(name: str) -> str:
    return (ROOT / name).read_text("utf-8", "replace") if (ROOT / name).is_file() else ""
