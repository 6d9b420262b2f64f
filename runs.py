"""A run's folder: its settings, its log and its checkpoints, kept so that any crash can be resumed.

A checkpoint is written under another name and renamed when whole. The log may run ahead of the
newest checkpoint, and is cut back to it on resuming. Only the first rank touches the folder.
"""

import json
import math
import platform
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

from torch import Tensor

import checkpoint
import sources
from config import Reading, Settings
from data import Data
from devices import Machine
from errors import UserError
from files import (
    FORMAT,
    OtherFormat,
    check_writable,
    locked,
    publish,
    read_json,
    read_versioned,
    write_json,
    write_text,
)
from flags import flag_name, flag_values
from model import GPTConfig
from report import say, warn
from trackers import open_tracker

Row = dict[str, Any]

RESUME = "resume.pt"
# Settings that may change on resuming: they decide how the run is computed, not what it computes.
FREE = {
    "device", "precision", "micro_batch", "compile", "shard", "activation_checkpointing",
    "track", "keep", "eval_every", "save_every", "log_every", "out",
}  # fmt: skip
# Settings that are compared by their outcome, so that files may move and a length be respelled.
_OF_DATA = {"data", "val", "tokenizer", "add_tokens", *flag_values(Reading())}
_BY_OUTCOME = _OF_DATA | {"preset", "epochs", "tokens_per_parameter"}
_KEPT_DEFAULTS = {"warmup_steps", "lr", "muon_lr", "weight_decay", "clip", "val_tokens"}
_LOWER_IS_BETTER = ("loss", "perplexity", "bits_per_byte", "wer", "cer")


@dataclass
class Saved:
    row: Row
    weights: dict[str, Tensor]
    state: dict[str, Any]


@contextmanager
def open_run(settings: Settings, data: Data, machine: Machine) -> Iterator["Run"]:
    with ExitStack() as stack:
        run = Run(settings, data, machine)
        refusal = f"another process is training in {run.folder}; stop it, or choose another --out"

        def enter() -> tuple[Settings, Saved | None]:
            if run.folder.is_file() or run.folder.resolve() in [
                Path(s).resolve() for s in settings.data
            ]:
                raise UserError(f"--out {run.folder} must be a folder of the run's own")
            check_writable(run.folder / "run.json")
            stack.enter_context(locked(run.folder / ".lock", refusal))
            saved = run._begin()
            run._track = stack.enter_context(
                open_tracker(run.settings, saved.row["step"] if saved else 0)
            )
            return run.settings, saved

        run.settings, run._saved = machine.from_main(enter)
        yield run


class Run:
    def __init__(self, settings: Settings, data: Data, machine: Machine) -> None:
        self.settings, self.data, self.machine = settings, data, machine
        self.folder = Path(settings.out)
        self._saved: Saved | None = None
        self._track: Any = None
        self._logged = 0  # the last step in the log

    def take_saved(self) -> Saved | None:
        """What to resume from, given once so that its memory can be freed."""
        saved, self._saved = self._saved, None
        return saved

    def log(self, row: Row) -> None:
        if self.machine.is_main and row["step"] > self._logged:
            self._logged = row["step"]
            with (self.folder / "metrics.jsonl").open("a", encoding="utf-8") as log:
                log.write(json.dumps(_finite(row)) + "\n")
            self._track(row)

    def is_best(self, row: Row) -> bool:
        def compare() -> bool:
            ranked = checkpoint.best_first(self.folder)
            best = read_versioned(ranked[0] / checkpoint.INFO)["badness"] if ranked else None
            return best is None or self._badness(row) < best

        return self.settings.best in row and self.machine.from_main(compare)

    def save(
        self, row: Row, config: GPTConfig, weights: dict[str, Tensor], state: dict[str, Any]
    ) -> None:
        self.log(row)  # every checkpoint has its row in the log
        folder = self.folder / f"step-{row['step']:06d}"
        draft = folder.with_name(folder.name + ".partial")
        badness = self._badness(row) if self.settings.best in row else None
        info = {"metrics": _finite(row), "badness": badness, "notes": self.data.notes}

        def write() -> None:
            if not all(tensor.isfinite().all() for tensor in weights.values()):
                raise UserError(
                    f"the weights are not finite at step {row['step']}; lower the rates"
                )
            try:
                if folder.exists():  # resumed from here; only its validation can be new
                    write_json(folder / checkpoint.INFO, {"format": FORMAT, **info})
                else:
                    checkpoint.save(draft, config, weights, self.data.tokenizer, **info)
                    checkpoint.save_tensors({"format": FORMAT, **state}, draft / RESUME)
                    publish(draft, folder)
            except (OSError, UserError) as error:
                shutil.rmtree(draft, ignore_errors=True)
                raise UserError(
                    f"cannot save {folder} ({error}); once there is room, the same command resumes"
                ) from error
            self._prune(finished=row["step"] == self.settings.steps and badness is not None)

        self.machine.from_main(write)

    def _badness(self, row: Row) -> float:
        score = row[self.settings.best]
        return score if self.settings.best.endswith(_LOWER_IS_BETTER) else -score

    def _prune(self, finished: bool) -> None:
        """Until the end the two newest stay, so that one damaged file cannot lose the run."""
        folders = list(checkpoint.checkpoints(self.folder).values())
        for folder in folders[:-2]:
            (folder / RESUME).unlink(missing_ok=True)
        if keep := self.settings.keep:
            best = checkpoint.best_first(self.folder)[0]
            for folder in folders[: -keep if finished else -max(keep, 2)]:
                if folder != best:  # renamed first, so that a half-deleted one is never read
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
        saved = None
        if checkpoint.checkpoints(self.folder):
            self._check_same_run()
            saved = self._newest()
            say(f"resuming {self.folder} at step {saved.row['step']}")
        write_json(self.folder / "run.json", self._description())
        # The checkpoint's own row is logged again by the loop.
        step = saved.row["step"] if saved else 0
        rows = [row for row in read_metrics(self.folder) if row["step"] < step]
        write_text(self.folder / "metrics.jsonl", "".join(json.dumps(row) + "\n" for row in rows))
        return saved

    def _description(self) -> dict[str, Any]:
        settings = self.settings
        places = {
            name: tuple(map(sources.absolute, getattr(settings, name))) for name in ("data", "val")
        }
        settings = replace(settings, data=places["data"], val=places["val"])
        libraries = {name: version(name) for name in ("torch", "numpy", "tiktoken")}
        return {
            "format": FORMAT,
            "settings": json.loads(json.dumps(flag_values(settings))),
            "flags": sorted(settings.from_flags),
            "data": {
                "fingerprint": self.data.fingerprint,
                "tokenizer": self.data.tokenizer.fingerprint,
            },
            "versions": {"python": platform.python_version(), **libraries},
        }

    def _check_same_run(self) -> None:
        before = read_versioned(self.folder / "run.json")
        old = before["settings"]
        # A run keeps the defaults that it began with, even if the rules would now give others.
        kept = {name: old[name] for name in _KEPT_DEFAULTS - set(before["flags"])}
        self.settings = self.settings.inherit(**kept)
        now = self._description()
        new = now["settings"]
        changed = {name for name in old.keys() & new.keys() if old[name] != new[name]} - FREE
        if longer := new["steps"] > old["steps"]:
            changed.remove("steps")
        same_data = before["data"] == now["data"]
        changed -= _BY_OUTCOME if same_data else _BY_OUTCOME - _OF_DATA
        differences = [
            f"{flag_name(n)} was {old[n]} and is now {new[n]}" for n in new if n in changed
        ]
        if not same_data:
            differences.insert(0, "the data or its tokens have changed")
        if differences:
            raise UserError(
                f"{self.folder} holds a different run: {'; '.join(differences)}. "
                "Choose another --out, with --init to start from its weights"
            )
        if longer:
            warn(f"going on to step {new['steps']} on the new schedule, so the learning rate jumps")

    def _newest(self) -> Saved:
        damaged: list[Path] = []
        for folder in reversed(checkpoint.checkpoints(self.folder).values()):
            try:
                state = checkpoint.load_tensors(folder / RESUME)
                loaded = checkpoint.load(folder)
                row = read_versioned(folder / checkpoint.INFO)["metrics"]
            except OtherFormat:
                raise
            except (UserError, OSError) as error:
                warn(f"cannot resume from {folder}: {error}")
                damaged.append(folder)
                if len(damaged) < 2:
                    continue
                break
            for bad in damaged:  # out of the way of the new one, but not deleted
                bad.rename(tempfile.mkdtemp(prefix=f"{bad.name}.damaged-", dir=self.folder))
            return Saved(row, loaded.model.state_dict(), state)
        raise UserError(
            f"no checkpoint in {self.folder} can be resumed; "
            "choose another --out, with --init to start from weights that are whole"
        )


def read_metrics(run: Path) -> list[Row]:
    path = run / "metrics.jsonl" if run.is_dir() else run
    lines = path.read_text(encoding="utf-8-sig").split("\n") if path.exists() else []
    try:  # a crash can leave part of a row after the last line break
        return [json.loads(line) for line in lines[:-1] if line.strip()]
    except ValueError as error:
        raise UserError(f"{path} has a line that is not JSON; remove that line") from error


def _finite(row: Row) -> Row:
    """JSON has no infinity."""
    return {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in row.items()}
