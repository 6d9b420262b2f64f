"""Train several settings over several seeds, and say which differences are more than noise.

Arms of one seed start from the same weights, so each is compared with the first arm seed by seed:
what the seed alone causes cancels. Every flag of train.py applies to all arms.
"""

import gc
import itertools
import math
import re
import shutil
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

import checkpoint
import plan
from config import (
    FREE,
    PRESETS,
    Parser,
    Settings,
    flag_name,
    flag_values,
    given_flags,
    make_settings,
    read_run,
)
from core.console import columns, say, warn
from core.files import FORMAT, digest, read_versioned, write_json, write_text
from curriculum import POOLS
from devices import Machine
from errors import Diverged, UserError, run_command
from runs import Metrics, changed_code, read_metrics
from scoring import curves
from train import train

Flags = dict[str, Any]

# Only the last validation is compared, so that one can be thorough.
DEFAULTS: Flags = {"val_tokens": 2**18, "eval_every": 0, "save_every": 500}
_LENGTH = {"steps", "epochs", "tokens_per_parameter", "batch_size", "context"}
# Student's t at 97.5% for 1 to 10 degrees of freedom.
_T = [12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262, 2.228]


def curriculum_arms(fixed: str) -> dict[str, Flags]:
    """The nine-arm study."""
    if fixed == "loss":
        raise UserError("the study has arms by loss already; --difficulty picks its other score")
    arms: dict[str, Flags] = {"noop": {"curriculum": "noop"}}
    for difficulty, name in itertools.product([fixed, "loss"], POOLS):
        arms[f"{name}-{difficulty}"] = {"curriculum": name, "difficulty": difficulty}
    return arms


def varied_arms(varied: Sequence[str]) -> dict[str, Flags]:
    """An arm for each combination of the values. Flags joined by + change together."""
    parser, axes = Parser(prog="train.py"), []
    parser.add_flags(Settings)
    for text in varied:
        left, _, right = text.partition("=")
        names = [name.lstrip("-").replace("-", "_") for name in left.split("+")]
        choices = [value.split("+") if len(names) > 1 else [value] for value in right.split(",")]
        if not right or any(len(values) != len(names) for values in choices):
            raise UserError(
                f"--vary {text} should look like lr=1e-3,3e-3 or n-head+n-embd=2+64,4+128"
            )
        if wrong := set(names) - (flag_values(Settings()).keys() - {"seed", "out"}):
            raise UserError(f"--vary cannot vary {flag_name(min(wrong))}")
        axes.append([list(zip(names, values, strict=True)) for values in choices])
    arms = {}
    for combination in itertools.product(*axes):
        pairs = [pair for choice in combination for pair in choice]
        words = [word for name, value in pairs for word in _words(name, value)]
        label = ",".join(f"{flag_name(name)[2:]}={value}" for name, value in pairs)
        arms[label] = given_flags(parser.parse_args(words), Settings)
    return arms


def _words(name: str, value: str) -> list[str]:
    if value.lower() in ("true", "false") and "bool" in str(Settings.__annotations__.get(name)):
        return [flag_name(name if value.lower() == "true" else f"no_{name}")]
    return [flag_name(name), *value.split()]


def _equal_terms(arms: Sequence[Settings], varied: set[str]) -> Flags:
    """Refuse a bad arm now, and give all the first one's length: each would derive its own."""
    if varied & {"data", "max_tokens", "include", "skip_documents"} and not arms[0].val:
        raise UserError("arms with different data need the same --val to be compared on")
    planned = []
    for settings in arms:
        data = plan.load_data(settings)
        model = plan.build_model(settings, data)
        planned.append(plan.make_plan(settings, data, model, Machine(torch.device("cpu"))))
    if varied & _LENGTH:
        return {}
    length = {} if planned[0].epochs else {"steps": planned[0].paced_steps}
    return {"batch_size": planned[0].batch_size, **length}


def _run_arm(flags: Flags, drop_weights: bool, machine: Machine) -> Metrics:
    """The last metrics of one run, which is trained or resumed unless it has finished before."""
    settings = make_settings(**flags)
    data, folder = plan.load_data(settings), Path(settings.out)
    recipe = digest([{k: v for k, v in flags.items() if k not in FREE}, data.fingerprint])
    finished, begun = folder / "finished.json", folder / "begun.json"

    def is_finished() -> bool:
        # Resuming would keep a flag that has since been left out, so the flags are compared too.
        record = finished if finished.exists() else begun
        binds = finished.exists() or (begun.exists() and checkpoint.checkpoints(folder))
        if binds and read_versioned(record)["recipe"] != recipe:
            raise UserError(f"{folder} was begun with other flags or data; choose another --out")
        folder.mkdir(parents=True, exist_ok=True)
        write_json(begun, {"format": FORMAT, "recipe": recipe})
        return finished.exists()

    def close() -> Metrics:
        last = read_metrics(folder)[-1]
        write_json(finished, {"format": FORMAT, "recipe": recipe, "row": last})
        for saved in checkpoint.checkpoints(folder).values() if drop_weights else []:
            shutil.rmtree(saved)
        return last | {"code": read_run(folder).get("code", [])}

    if not machine.from_main(is_finished):
        torch.compiler.reset()  # it compiles a function for only eight shapes in a process
        train(settings, data)
        gc.collect()
        torch.cuda.empty_cache()
    return machine.from_main(close)


def interval(differences: Sequence[float]) -> float | None:
    """Half the width of the 95% interval for the mean of paired differences."""
    n = len(differences)
    if n < 2:
        return None
    t = _T[n - 2] if n - 2 < len(_T) else 1.96 + 2.6 / (n - 1)
    return t * statistics.stdev(differences) / math.sqrt(n)


def compare(finals: dict[str, list[Metrics]], metric: str) -> list[dict[str, Any]]:
    baseline, arms = [run[metric] for run in next(iter(finals.values()))], []
    for name, runs in finals.items():
        values = [run[metric] for run in runs]
        differences = [value - base for value, base in zip(values, baseline, strict=True)]
        arms.append({
            "name": name,
            "values": values,
            "mean": statistics.mean(values),
            "difference": statistics.mean(differences),
            "interval": interval(differences),
            "steps": runs[0]["step"],
            "seconds": statistics.mean(run["seconds"] for run in runs),
        })  # fmt: skip
    return arms


def table(arms: Sequence[dict[str, Any]], metric: str) -> str:
    rows = []
    for arm in arms:
        difference, verdict = f"{arm['difference']:+.4f}", ""
        if arm["interval"] is not None:
            difference += f" ± {arm['interval']:.4f}"
            clear = abs(arm["difference"]) > arm["interval"]
            verdict = (
                ("higher" if arm["difference"] > 0 else "lower") if clear else "no clear difference"
            )
        if arm is arms[0]:
            difference, verdict = "", "baseline"
        rows.append({
            "arm": arm["name"], metric: f"{arm['mean']:.4f}", "difference (95%)": difference,
            "": verdict, "steps": str(arm["steps"]), "seconds": f"{arm['seconds']:.0f}",
        })  # fmt: skip
    return columns(rows)


def main(argv: Sequence[str] | None = None) -> None:
    parser = Parser(__doc__, usage="%(prog)s [FLAGS]")
    add = parser.add_argument
    add("--seeds", type=int, default=3, metavar="N", help="how many, from --seed on (default: 3)")
    add(
        "--vary", action="append", metavar="FLAG=A,B",
        help="compare these values, not the nine curricula; A+B=1+2,3+4 moves two flags together",
    )  # fmt: skip
    add("--drop-weights", action="store_true", help="delete each run's checkpoints when it is done")
    parser.add_flags(Settings, PRESETS)
    args = parser.parse_args(argv)
    if args.seeds < 1:
        raise UserError("--seeds must be at least 1")
    common = DEFAULTS | given_flags(args, Settings)
    out = Path(common.setdefault("out", "runs/sweep"))
    base = make_settings(**common)
    machine = plan.join_ranks(base)
    arms = varied_arms(args.vary) if args.vary else curriculum_arms(base.difficulty)

    def flags_of(arm: str, seed: int) -> Flags:
        folder = out / re.sub(r"[^\w=,.+-]", "_", arm) / f"seed-{seed}"
        return common | arms[arm] | {"seed": seed, "out": str(folder)}

    settings = [make_settings(**flags_of(name, base.seed)) for name in arms]
    common |= _equal_terms(settings, varied={name for flags in arms.values() for name in flags})
    # Losses per token cannot be compared across tokenizers.
    own_tokens = len({(s.tokenizer or s.preset_tokenizer, s.init, s.data) for s in settings}) > 1
    metric = "val_bits_per_byte" if own_tokens else base.best

    finals: dict[str, list[Metrics]] = {name: [] for name in arms}
    seeds = list(range(base.seed, base.seed + args.seeds))
    for number, (seed, name) in enumerate(itertools.product(seeds, arms), 1):
        say(f"\nrun {number} of {len(seeds) * len(arms)}: {name}, seed {seed}")
        try:
            if name in finals:
                finals[name].append(_run_arm(flags_of(name, seed), args.drop_weights, machine))
        except Diverged:
            warn(f"{name} diverged with seed {seed}, and is left out")
            del finals[name]
    if not finals:
        raise UserError("every arm diverged; lower the rates")
    if machine.is_main:
        diverged = [name for name in arms if name not in finals]
        summary = compare(finals, metric)
        found = {"metric": metric, "seeds": seeds, "arms": summary, "diverged": diverged}
        write_json(out / "sweep.json", {"format": FORMAT, **found})
        text = "\n".join([table(summary, metric), *(f"{name}: diverged" for name in diverged)])
        if files := changed_code(
            [v for runs in finals.values() for run in runs for v in run["code"]]
        ):
            warn("these runs were not all trained by the present code; for that, give a new --out")
            text += f"\nchanged since these runs were trained: {files}"
        write_text(out / "sweep.txt", text + "\n")
        print(text)
        try:
            curves.sweep(summary, metric, out / "sweep.png")
        except UserError as error:
            warn(f"no plot: {error}; then give the same command again")


if __name__ == "__main__":
    run_command(main)
