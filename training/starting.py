"""Take over a run's folder: check that it holds this run or none, and find the state to go on from.
Then keep the folder within the room that it was planned to take.

This runs on the first rank alone, which holds the folder's lock.
"""

import functools
import json
import platform
import secrets
import shutil
import sys
import zipfile
from importlib.metadata import version
from pathlib import Path
from typing import Any

import checkpoint
from config import Settings
from data import Data
from devices import parameter_counts
from errors import Incompatible, UserError
from formats.run_files import (
    ALWAYS,
    BY_OUTCOME,
    FILES,
    IN_A_BRANCH,
    LOG,
    RUN_FORMAT,
    check_same_run,
    checkpoints,
    differences,
    read_metrics,
    run_around,
    stored_run,
)
from model import GPT
from plan import Plan, with_shape
from support import files
from support.console import say, size, warn
from support.files import digest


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
            before["data"]["tokenizer"] = checkpoint.tokenizer_of(str(folder)).fingerprint
        check_same_run(settings, before, now)
        now |= {key: before[key] for key in ("id", "code", "second_warmup") if key in before}
        state = _newest(folder, settings.allow_changed_code)
        say(f"resuming {folder} at step {state['metrics']['step']}, with its settings")
        if before["format"] != RUN_FORMAT:
            say("an earlier flatgpt began this run; it goes on under today's behaviour")
        elif changed := changed_code(now["code"]):
            warn(f"{folder} was trained by other code, kept in its code-*.zip: see {changed}")
    elif settings.branch:
        state = begin(settings, now)
    if state.get("optimizer") and state.get("optimizer_class", "Optimizer") != optimizer_class:
        raise UserError(
            f"{settings.origin or folder} was trained with another class of optimizer, whose state "
            "this one cannot use; undo the edit, or start from its weights with --init"
        )
    return state


def tidy(settings: Settings, now: dict[str, Any], data: Data, step: int) -> None:
    """Make the folder ready to go on from `step`. Nothing is deleted until a run is accepted."""
    folder = Path(settings.out)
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
    source = run_around(settings.branch) if settings.branch and not checkpoints(folder) else folder
    lines = [json.dumps(line) + "\n" for line in read_metrics(source) if line["step"] < step]
    files.write_text(folder / LOG, "".join(lines))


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


# --branch: a new run that goes on from another's checkpoint, with its optimizer and its log.

_OF_TRAINING = ("step", "tokens", "loss", "lr", "grad_norm", "seconds")


def begin(settings: Settings, now: dict[str, Any]) -> dict[str, Any]:
    """The state to go on from. `now` is the branch's run.json, which gets its second warm-up."""
    run = run_around(settings.branch)
    parent = stored_run(run, type(settings), vars(settings))
    folder = checkpoint.read_model(settings.branch, Path, weights=True)
    state = checkpoint.read_state(folder, settings.allow_changed_code)
    step = state["metrics"]["step"]
    _check(settings, parent, now, step)

    now["second_warmup"] = parent.get("second_warmup", [0, 0])
    if (folder / checkpoint.RESUME).exists():
        state |= checkpoint.load_resume(folder)
    else:
        resolved = now["settings"]
        n_steps = max(1, min(resolved["warmup_steps"], (resolved["steps"] - step) // 4))
        now["second_warmup"] = [step, step + n_steps]
        warn(
            f"{folder} has no optimizer state, so the branch warms up again for {n_steps} steps; "
            "--keep-state N keeps it in every Nth checkpoint"
        )
    if parent["data"] != now["data"]:  # its ranking and its scores are of other text
        state.pop("curriculum", None)
        state["metrics"] = {name: state["metrics"][name] for name in _OF_TRAINING}

    say(f"branching from {folder}")
    return state


def _check(settings: Settings, parent: dict[str, Any], now: dict[str, Any], step: int) -> None:
    found = differences(settings, parent, now, [ALWAYS, BY_OUTCOME, IN_A_BRANCH])
    if checkpoint.tokenizer_of(settings.origin).fingerprint != now["data"]["tokenizer"]:
        found.append("the tokenizer differs")
    if found:
        raise UserError(
            "a branch may change the length, the schedule, learning rates and the data, but "
            f"{'; '.join(found)}. For more, start from the weights with --init"
        )
    if (steps := now["settings"]["steps"]) <= step:
        raise UserError(
            f"the branch begins at step {step} and would end at {steps}; "
            "give a larger --steps, which counts from the parent's start"
        )


# The room that checkpoints take, and which of them stay.


def room_needed(settings: Settings, plan: Plan, model: GPT, step: int) -> int:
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


def prune(run: Path, keep: int, is_finished: bool) -> None:
    """Keep the best checkpoint, the --keep newest (with 0, all) and those of --keep-state. Until
    the run is finished, the two newest can be resumed, so one damaged file cannot lose it."""
    saved = list(checkpoints(run).values())
    unwanted = set(saved[:-keep]) - {checkpoint.best_first(run)[0]} if keep else set()
    for folder in saved[: -1 if is_finished else -2]:
        state = folder / checkpoint.RESUME
        if (state.exists() or folder in unwanted) and not checkpoint.peek(folder, "keeps_state"):
            state.unlink(missing_ok=True)
            if folder in unwanted:
                files.delete(folder)


# A copy of the code that trained a run, so that a later edit can be noticed and undone.

ROOT = Path(__file__).parent.parent


def keep_code(run: Path, step: int) -> dict[str, Any]:
    """Copy each file of the checkout that the process has imported, the user's own too, into the
    run's folder. Returns their fingerprints."""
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
