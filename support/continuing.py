"""What run.json records of a run, and what may differ from that on resuming or in a branch."""

import json
import math
import os
import platform
from importlib.metadata import version
from pathlib import Path
from typing import Any

from config import Plan, Reading, flag_name, flag_values
from data import Data
from errors import UserError
from optim import lr_factor
from support.console import warn
from support.files import FORMAT, absolute

Description = dict[str, Any]

# Settings that may change on resuming: they decide how the run is computed, not what it computes.
FREE = {
    "device", "precision", "micro_batch", "compile", "shard", "activation_checkpointing",
    "track", "keep", "keep_state", "eval_every", "save_every", "log_every", "out",
}  # fmt: skip
# Settings that are compared by their outcome, so that files may move and a length be respelled.
_OF_DATA = {"data", "val", "tokenizer", "add_tokens", "fineweb_shards", *flag_values(Reading())}
_OF_LENGTH = {"preset", "epochs", "tokens_per_parameter"}
_FREE_IN_A_BRANCH = FREE | (_OF_DATA | _OF_LENGTH) - {"tokenizer", "preset"} | {
    "branch", "steps", "extra_epochs", "weights", "val_tokens", "best", "schedule", "warmup_steps",
    "lr", "muon_lr", "min_lr", "betas", "weight_decay", "clip", "label_smoothing", "dropout",
}  # fmt: skip


def describe(plan: Plan, data: Data) -> Description:
    settings = flag_values(plan)
    settings |= {name: list(map(absolute, settings[name])) for name in ("data", "val")}
    settings |= {
        "init": absolute(plan.init),
        "branch": plan.branch and os.path.abspath(plan.branch),
    }
    if plan.tokenizer not in ("gpt2", "bytes"):
        settings["tokenizer"] = absolute(plan.tokenizer)
    libraries = {name: version(name) for name in ("torch", "numpy", "tiktoken")}
    return {
        "format": FORMAT,
        "settings": json.loads(json.dumps(settings)),
        "flags": sorted(plan.given()),
        "rules": plan.rules,
        "data": {"fingerprint": data.fingerprint, "tokenizer": data.tokenizer.fingerprint},
        "versions": {"python": platform.python_version(), **libraries},
    }


def _differences(before: Description, now: Description, free: set[str]) -> list[str]:
    old, new = {"branch": "", "separator": ""} | before["settings"], now["settings"]
    old["init"] = absolute(old["init"])
    return [
        f"{flag_name(n)} was {old[n] if old[n] != '' else 'not given'} and is now {new[n]}"
        for n in new
        if n in old.keys() - free and old[n] != new[n]
    ]


def check_resume(before: Description, now: Description, folder: Path) -> None:
    longer = now["settings"]["steps"] > before["settings"]["steps"]
    same_data = before["data"] == now["data"]
    free = FREE | _OF_LENGTH | (_OF_DATA if same_data else set()) | ({"steps"} if longer else set())
    differences = _differences(before, now, free)
    if not same_data:
        differences.insert(0, "the data or its tokens have changed")
        if before.get("rules", 1) == 1:
            differences[0] += (
                ", or the release that began it misread these files "
                "(docs/install.md lists the corrected readings)"
            )
    if differences:
        raise UserError(
            f"{folder} holds a different run: {'; '.join(differences)}. Choose another --out, "
            f"with --init {folder} to start from its weights, or --branch to go on from them"
        )
    if longer:
        steps = now["settings"]["steps"]
        warn(f"going on to step {steps} on the new schedule, so the learning rate jumps")


def check_branch(parent: Description, now: Description, step: int) -> None:
    differences = _differences(parent, now, _FREE_IN_A_BRANCH)
    if parent["data"]["tokenizer"] != now["data"]["tokenizer"]:
        differences.append("the tokens are others")
    if differences:
        raise UserError(
            f"a branch may change the length, the schedule, the rates and the data, but "
            f"{'; '.join(differences)}. For more, start from the weights with --init"
        )
    old, new = parent["settings"], now["settings"]
    if new["steps"] <= step:
        raise UserError(
            f"the branch begins at step {step} and would end at {new['steps']}; "
            "give a larger --steps, which counts from the parent's start"
        )

    if new["epochs"] and parent["data"] != now["data"]:
        warn(f"--epochs counts from the parent's start: the branch has {new['steps'] - step} steps")

    def rate(s: dict[str, Any], step: int, name: str) -> float:
        floor = s["min_lr"] / s["lr"]
        height = lr_factor(step, s["steps"], s["warmup_steps"], s["schedule"], floor)
        return height * s[name] / old[name]

    for name in ["lr", "muon_lr"] if new["optimizer"] == "muon" else ["lr"]:
        was, becomes = rate(old, min(step, old["steps"] - 1), name), rate(new, step, name)
        if abs(was - becomes) > 0.1:
            smooth = math.ceil(new["warmup_steps"] + (step - new["warmup_steps"]) / 0.8)
            hint = f"; --schedule wsd --steps {smooth} would cool down from the peak"
            hint *= was > 0.9 and new[name] == old[name]
            warn(f"{flag_name(name)} jumps from {was:.0%} of its peak to {becomes:.0%}{hint}")
            break
