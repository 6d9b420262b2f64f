"""Take over a run's folder: check that it holds this run or none, and find the state to go on from.

This runs on the first rank alone, which holds the folder's lock.
"""

import json
import platform
import secrets
import shutil
from importlib.metadata import version
from pathlib import Path
from typing import Any

import checkpoint
from config import Settings
from data import Data
from devices import parameter_counts
from errors import Incompatible, UserError
from formats.run_files import FILES, LOG, RUN_FORMAT, checkpoints, log_lines
from model import GPT
from plan import Plan, with_shape
from support import files
from support.console import say, size, warn
from training.resuming import check_same_run, stored_run
from training.snapshot import changed_code, keep_code


def describe(settings: Settings, plan: Plan, data: Data) -> dict[str, Any]:
    """run.json, for a new run."""
    resolved = json.loads(json.dumps(vars(with_shape(settings)) | vars(plan)))
    del resolved["resumed"]
    for name in "data", "val":
        resolved[name] = list(map(files.absolute, resolved[name]))
    for name in "init", "branch":
        resolved[name] = files.absolute(resolved[name])
    libraries = {name: version(name) for name in ("torch", "numpy", "tiktoken")}
    return {
        "format": RUN_FORMAT,
        "settings": resolved,
        "data": {"fingerprint": data.fingerprint, "tokenizer": data.tokenizer.fingerprint},
        "versions": {"python": platform.python_version(), **libraries},
        "id": secrets.token_hex(8),  # tells this run from any other that was in its folder
        "has_files": bool(data.files),
        "code": [],
        "second_warmup": [0, 0],
    }


def find_state(settings: Settings, now: dict[str, Any], optimizer_class: str) -> dict[str, Any]:
    """The newest checkpoint's state, or that of --branch, or nothing. `now` is this command's
    run.json, and gets what the stored run hands down."""
    folder, state = Path(settings.out), {}
    before = stored_run(folder, type(settings), vars(settings))
    is_used = (folder / "run.json").exists() or (folder / LOG).exists() or checkpoints(folder)
    if is_used and not before:
        raise UserError(
            f"{folder} holds a run without our run.json; choose another --out and, to go on "
            f"from its weights, give --init {folder}"
        )
    if checkpoints(folder):
        if before["data"] != now["data"]:  # a release may hash the same tokenizer in another way
            before["data"]["tokenizer"] = checkpoint.tokenizer_of(settings.origin).fingerprint
        check_same_run(settings, before, now)
        now |= {key: before[key] for key in ("id", "code", "second_warmup") if key in before}
        state = _newest(folder, settings.allow_changed_code)
        say(f"resuming {folder} at step {state['metrics']['step']}, with its settings")
        if before["format"] != RUN_FORMAT:
            say("an earlier flatgpt began this run; it goes on under today's behaviour")
        elif changed := changed_code(now["code"]):
            warn(f"{folder} was trained by other code, kept in its code-*.zip: see {changed}")
    elif settings.branch:
        from training import branches

        state = branches.begin(settings, now)
    if state.get("optimizer") and state.get("optimizer_class", "Optimizer") != optimizer_class:
        raise UserError(
            f"{settings.origin or folder} was trained with another class of optimizer, whose state "
            "this one cannot use; undo the edit, or start from its weights with --init"
        )
    return state


def room_needed(settings: Settings, plan: Plan, model: GPT, step: int = 0) -> int:
    """The most bytes that the checkpoints will take at once, going on from `step`."""
    saved = {*checkpoints(Path(settings.out)), plan.steps}
    for every in filter(None, [plan.save_every, plan.eval_every]):  # each validation may be a best
        saved.update(range(step - step % every + every, plan.steps, every))
    spared = sum(keeps_state(settings, plan, number) for number in saved - {plan.steps})
    # Pruning comes after saving, so there is one more than the newest ones and the best.
    n_models = min(len(saved), max(settings.keep or len(saved), 2) + 2 + spared)
    n_states = min(len(saved), 3 + spared)
    weights = 4 * parameter_counts(model)[0]  # the optimizer has up to two numbers for each
    tokenizer = 100 * model.config.vocab_size
    return n_models * (weights + tokenizer) + n_states * 2 * weights


def keeps_state(settings: Settings, plan: Plan, step: int) -> bool:
    """Whether --keep-state spares this step's checkpoint, with its optimizer's state."""
    every = settings.keep_state * plan.save_every
    return settings.keep_state == 1 or (every > 0 and step % every == 0)


def check_room(settings: Settings, plan: Plan, model: GPT, step: int) -> None:
    folder, needed = Path(settings.out), room_needed(settings, plan, model, step)
    used = sum(path.stat().st_size for path in folder.glob("step-*/*"))
    room = shutil.disk_usage(folder).free + used
    if needed > room and step < plan.steps:
        raise UserError(
            f"the checkpoints will take up to {size(needed)}, and {folder} has room for "
            f"{size(room)}; keep fewer with --keep N, or choose an --out on another disk"
        )


def tidy(folder: Path, now: dict[str, Any], data: Data, step: int) -> None:
    """Make the folder ready to go on from `step`. Nothing is deleted until a run is accepted."""
    files.evict_outdated()
    for draft in folder.glob("step-*.partial"):
        shutil.rmtree(draft)
    if step < now["settings"]["steps"] and (not now["code"] or changed_code(now["code"][-1:])):
        earlier = [kept for kept in now["code"] if kept["step"] < step]
        now["code"] = [*earlier, keep_code(folder, step)]
    files.write_json(folder / "run.json", now)
    if data.files:
        files.write_json(folder / FILES, data.files)
    # The log may have run ahead of the checkpoint. The checkpoint's own step is logged again.
    n_bytes = max((end for m, end in log_lines(folder / LOG) if m["step"] < step), default=0)
    with (folder / LOG).open("ab") as log:
        log.truncate(n_bytes)


def _newest(run: Path, allow_changed_code: bool) -> dict[str, Any]:
    damaged: list[Path] = []
    for folder in list(checkpoints(run).values())[:-3:-1]:  # only the last two have their state
        try:
            state = checkpoint.load_resume(folder)
            state |= checkpoint.read_state(folder, allow_changed_code)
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
        f"no checkpoint in {run} can be resumed; "
        "choose another --out, with --init to start from weights that are whole"
    )
