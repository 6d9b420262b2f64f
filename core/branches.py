"""`--branch`: a new run that goes on from another's checkpoint, with its optimizer and its log."""

from pathlib import Path
from typing import Any

import checkpoint
from config import ALWAYS, BY_OUTCOME, IN_A_BRANCH, Settings, differences, read_run, run_around
from core.console import say, warn
from core.files import write_json, write_text
from errors import UserError

_OF_TRAINING = ("step", "tokens", "loss", "lr", "grad_norm", "seconds")


def begin(plan: Settings, now: dict[str, Any]) -> dict[str, Any]:
    """The state to go on from. `now` is the branch's run.json, which gets its second warm-up."""
    run = run_around(plan.branch)
    parent = read_run(run, vars(plan))
    folder = checkpoint.read_model(plan.branch, Path, weights=True)
    state = checkpoint.read_state(folder, plan.allow_changed_code)
    step = state["metrics"]["step"]
    _check(plan, parent, now, step)

    now["second_warmup"] = parent.get("second_warmup", [0, 0])
    if (folder / checkpoint.RESUME).exists():
        state |= checkpoint.load_tensors(folder / checkpoint.RESUME)
    else:
        n_steps = max(1, min(plan.warmup_steps, (plan.steps - step) // 4))
        now["second_warmup"] = [step, step + n_steps]
        warn(
            f"{folder} has no optimizer state, so the branch warms up again for {n_steps} steps; "
            "--keep-state N keeps it in every Nth checkpoint"
        )
    if parent["data"] != now["data"]:  # its ranking and its scores are of other text
        state.pop("ranking", None)
        state["metrics"] = {name: state["metrics"][name] for name in _OF_TRAINING}

    say(f"branching from {folder}")
    write_json(Path(plan.out, "run.json"), now)  # first, so that the log is known as ours
    log = run / "metrics.jsonl"
    write_text(Path(plan.out, log.name), log.read_text("utf-8") if log.exists() else "")
    return state


def _check(plan: Settings, parent: dict[str, Any], now: dict[str, Any], step: int) -> None:
    found = differences(plan, parent, now, [ALWAYS, BY_OUTCOME, IN_A_BRANCH])
    if parent["data"]["tokenizer"] != now["data"]["tokenizer"]:
        found.append("the tokens are others")
    if found:
        raise UserError(
            "a branch may change the length, the schedule, the rates and the data, but "
            f"{'; '.join(found)}. For more, start from the weights with --init"
        )
    if plan.steps <= step:
        raise UserError(
            f"the branch begins at step {step} and would end at {plan.steps}; "
            "give a larger --steps, which counts from the parent's start"
        )
