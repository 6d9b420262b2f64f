"""Train several settings over several seeds, and say which differences are more than noise.

Arms of one seed start from the same weights, so each is compared with the first arm seed by seed:
what the seed alone causes cancels. Every flag of train.py applies to all arms.
"""

import hashlib
import math
import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain, product
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
import torch

import plan
from config import FREE, PRESETS, Settings, make_settings, without_effect
from curriculum import POOLS
from data import Data, Dataset, fixed_sample
from devices import Machine, parameter_counts
from errors import Diverged, UserError, run_command
from formats.run_files import checkpoints, read_metrics, read_run
from support.console import columns, say, warn
from support.files import FORMAT, delete, digest, read_versioned, write_json, write_text
from support.flags import Parser, given_flags
from train import join_ranks, train
from training import plots
from training.starting import changed_code
from training.validation import LOWER_IS_BETTER

Flags = dict[str, Any]
Arm = dict[str, Any]  # as sweep.json has it

# Arms are compared by their last validation, so it has to be thorough.
DEFAULTS: Flags = {"out": "runs/sweep", "val_tokens": 2**18, "save_every": 500}
ARMS = "arms.json"  # the flags that set each arm apart
# Student's t at 97.5% for 1 to 10 degrees of freedom.
_T = [12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262, 2.228]


def curriculum_arms(fixed: str) -> dict[str, Flags]:
    """A plain shuffle, and each curriculum by the `fixed` difficulty and by loss."""
    arms = {"noop": {"curriculum": "noop"}}
    for difficulty, name in product([fixed, "loss"], POOLS):
        arms[f"{name}-{difficulty}"] = {"curriculum": name, "difficulty": difficulty}
    return arms


def varied_arms(varied: Sequence[str], parser: Parser) -> dict[str, Flags]:
    """An arm for each combination of the values. Flags joined by + change together."""
    arms = {}
    for combination in product(*map(_choices, varied)):
        pairs = list(chain(*combination))
        words = []
        for name, value in pairs:
            switch = {"true": [f"--{name}"], "false": [f"--no-{name}"]}
            words += switch.get(value.lower(), [f"--{name}", *value.split()])
        arms[",".join(map("=".join, pairs))] = given_flags(parser.parse_args(words), Settings)
    return arms


def _choices(text: str) -> list[list[tuple[str, str]]]:
    """a+b=1+2,3+4 as [[(a, 1), (b, 2)], [(a, 3), (b, 4)]]."""
    left, _, right = text.partition("=")
    names = left.lstrip("-").replace("_", "-").split("+")
    if {"seed", "out"} & set(names):
        raise UserError("--vary cannot vary --seed or --out")
    try:
        return [
            list(zip(names, values.split("+", len(names) - 1), strict=True))
            for values in right.split(",")
        ]
    except ValueError:
        raise UserError(f"--vary {text} should look like n-head+n-embd=2+64,4+128") from None


def scale_muon(arms: dict[str, Flags], base: Settings) -> None:
    """--lr is AdamW's rate, and Muon trains the blocks. So where --lr is varied, keep the two in
    the ratio that they have without --vary."""
    lr = base.lr or plan.default_lr(replace(plan.with_shape(base), optimizer="muon"))
    for arm in arms.values():
        if "lr" in arm and arm.get("optimizer", base.optimizer) == "muon":
            arm.setdefault("muon_lr", base.muon_lr * (arm["lr"] / lr))


def settings_of(flags: Flags, is_earlier: bool) -> Settings:
    """One run's settings, with what a stored sweep hands down."""
    settings = make_settings(**flags)
    if stored := read_run(Path(settings.out)):  # even without weights, it keeps its split
        kept = {name: stored["settings"][name] for name in ("migrated", "keep_copies")}
        settings = replace(settings, **kept)
    if is_earlier and not (settings.origin or "n_inner" in flags):  # it did not follow --n-embd
        settings = replace(settings, n_inner=PRESETS[settings.preset].get("n_inner"))
    return settings


def make_comparable(
    arms: dict[str, Settings], varied: set[str]
) -> tuple[Flags, str, dict[str, int]]:
    """Flags for all arms, so that they run equally long and are scored on the same text; the score
    to compare; and each arm's number of parameters. A bad arm is refused now."""
    plans, sizes = [], {}
    loaded, samples, cuts = [], set(), set()
    for name, settings in arms.items():
        data = plan.load_data(settings)
        model = plan.build_model(settings, data)
        planned = plan.make_plan(settings, data, model, Machine(torch.device("cpu")))
        plans.append(planned)
        sizes[name] = parameter_counts(model)[0]
        loaded.append(data)
        samples.add(_text(fixed_sample(data.val, planned.val_tokens), data))
        cuts.add((data.tokenizer.fingerprint, planned.context))

    baseline, *_ = arms.values()
    flags: Flags = {}
    if "eval_every" in baseline.derived:  # enough for a curve
        flags["eval_every"] = math.ceil(max(p.paced_steps for p in plans) / 5)
    if not varied & {"steps", "epochs", "tokens_per_parameter", "batch_size", "context"}:
        flags["batch_size"] = plans[0].batch_size  # each would derive its own
        if not baseline.epochs:
            flags["steps"] = plans[0].paced_steps
    if len(samples) > 1:
        if len({_text(data.val, data) for data in loaded}) > 1:
            raise UserError(
                "the arms would be scored on different text; give all the same --val, with the "
                "same fields, and contexts that hold its longest row"
            )
        flags["val_tokens"] = 2**40  # windows cut it differently, so only all of it is the same
    # Losses per token cannot be compared across tokenizers.
    return flags, "val_bits_per_byte" if len(cuts) > 1 else baseline.best, sizes


def _text(dataset: Dataset, data: Data) -> bytes:
    """A hash of what the targets spell."""
    content, tokenizer = hashlib.sha256(), data.tokenizer
    for index in range(len(dataset)):
        [example] = dataset.examples(np.array([index]))
        ids = example.ids[example.is_target]
        content.update(b"".join(tokenizer.tokens[id] for id in ids if id not in tokenizer.control))
    return content.digest()


def finish_run(settings: Settings, flags: Flags, drop_weights: bool, machine: Machine) -> None:
    """Train or resume one run, unless it has finished before.

    Resuming would keep a flag that has since been left out, and a finished run may have no weights
    to resume from. So its flags and data are noted in begun.json, which becomes finished.json.
    """
    data = plan.load_data(settings)
    recipe = digest([{k: v for k, v in flags.items() if k not in FREE}, data.fingerprint])
    folder = Path(settings.out)
    begun, finished = folder / "begun.json", folder / "finished.json"

    def is_finished() -> bool:
        for note in [begun, finished] if checkpoints(folder) else [finished]:
            if note.exists() and read_versioned(note)["recipe"] != recipe:
                raise UserError(f"{folder} has other flags or data; choose another --out")
        folder.mkdir(parents=True, exist_ok=True)
        write_json(begun, {"format": FORMAT, "recipe": recipe})
        return finished.exists()

    if not machine.from_main(is_finished):
        torch.compiler.reset()  # it compiles a function for only eight shapes in a process
        train(settings, data)
    if machine.is_main:
        begun.replace(finished)
        if drop_weights:
            for saved in checkpoints(folder).values():
                delete(saved)


def interval(differences: np.ndarray) -> float | None:
    """Half the width of the 95% interval for the mean of paired differences."""
    n = len(differences)
    if n < 2:
        return None
    t = _T[n - 2] if n < 12 else 1.96 + 2.6 / (n - 1)
    return t * differences.std(ddof=1) / n**0.5


def compare(runs: dict[str, list[Path]], metric: str, sizes: dict[str, int]) -> list[Arm]:
    arms: list[Arm] = []
    for name, folders in runs.items():
        finals = [read_metrics(folder)[-1] for folder in folders]
        values = [final[metric] for final in finals]
        differences = np.subtract(values, arms[0]["values"] if arms else values)
        settings = read_run(folders[0])["settings"]
        arms.append({
            "name": name,
            "values": values,
            "mean": np.mean(values),
            "difference": differences.mean(),
            "interval": interval(differences),
            "lr": settings["lr"],
            "muon_lr": settings["muon_lr"] if settings["optimizer"] == "muon" else None,
            "parameters": sizes[name],
            "tokens": finals[0]["tokens"],
            "steps": finals[0]["step"],
            "seconds": np.mean([final["seconds"] for final in finals]),
        })  # fmt: skip
    return arms


def table(arms: Sequence[Arm], metric: str) -> str:
    rows = []
    for arm in arms:
        difference = f"{arm['difference']:+.4f}"
        verdict = ""
        if arm is arms[0]:
            difference = ""
            verdict = "baseline"
        elif arm["interval"] is not None:
            difference += f" ± {arm['interval']:.4f}"
            verdict = "no clear difference"
            if abs(arm["difference"]) > arm["interval"]:
                verdict = "higher" if arm["difference"] > 0 else "lower"
        rows.append({
            "arm": arm["name"],
            metric: f"{arm['mean']:.4f}",
            "difference (95%)": difference,
            "": verdict,
            "lr": f"{arm['lr']:.3g}",
            "muon-lr": f"{arm['muon_lr']:.3g}" if arm["muon_lr"] else "",
            "parameters": f"{arm['parameters']:,}",
            "tokens": f"{arm['tokens']:,}",
            "seconds": f"{arm['seconds']:.0f}",
        })  # fmt: skip
    return columns(rows)


def draw(arms: Sequence[Arm], metric: str, path: Path) -> None:
    """A gray dot for each seed, and the mean. Where one number is varied, the score against that
    number. Otherwise each arm's difference from the first, with its interval."""
    names = [arm["name"] for arm in arms]
    values = np.array([arm["values"] for arm in arms])  # (arms, seeds)
    flag = names[0].partition("=")[0]
    try:
        x = np.array([float(name.removeprefix(f"{flag}=")) for name in names])
    except ValueError:
        [axes] = plots.panels(1, height=1.2 + 0.4 * len(arms))
        differences, intervals = values - values[0], [arm["interval"] or 0 for arm in arms]
        axes.plot(differences, names, ".", color="gray")
        axes.errorbar(differences.mean(axis=1), names, xerr=intervals, fmt="D", capsize=4)
        axes.axvline(0, color="black", linewidth=0.8)
        axes.set_ylim(len(arms) - 0.5, -0.5)  # the baseline on top
        axes.set(xlabel=f"{metric} minus that of {names[0]}, with a 95% interval")
    else:
        [axes] = plots.panels(1)
        axes.plot(x, values, ".", color="gray")
        axes.plot(np.sort(x), values.mean(axis=1)[x.argsort()], "D-")
        axes.set(
            xlabel=flag, ylabel=metric, xscale="log" if 0 < 4 * x.min() <= x.max() else "linear"
        )
        axes.set_xticks(x, map("{:g}".format, x))
        axes.minorticks_off()
    plots.save(axes, path)


def main(argv: Sequence[str] | None = None) -> None:
    parser = Parser(__doc__, usage="%(prog)s [FLAGS]")
    add = parser.add_argument
    add("--seeds", type=int, default=3, metavar="N", help="how many, from --seed on (default: 3)")
    add(
        "--vary", action="append", metavar="FLAG=A,B",
        help="compare these values, not the curricula; A+B=1+2,3+4 moves two flags together",
    )  # fmt: skip
    add("--drop-weights", action="store_true", help="delete each run's checkpoints when it is done")
    parser.add_flags(Settings, PRESETS)
    args = parser.parse_args(argv)
    if args.seeds < 1:
        raise UserError("--seeds must be at least 1")
    given = given_flags(args, Settings)
    common = DEFAULTS | given
    base = make_settings(**common)
    machine = join_ranks(base)
    out = Path(base.out)
    arms = varied_arms(args.vary, parser) if args.vary else curriculum_arms(base.difficulty)
    # A sweep that an earlier flatgpt began has no arms.json. Its arms stay what they were.
    is_earlier = machine.from_main(lambda: any(out.glob("*/seed-*")) and not (out / ARMS).exists())
    if not is_earlier and "muon_lr" not in given:
        scale_muon(arms, base)

    def flags_of(name: str, seed: int) -> Flags:
        plain = name if is_earlier else name.replace(",", "+")  # lm_eval splits a path at commas
        folder = out / re.sub(r"[^\w=,.+-]", "_", plain) / f"seed-{seed}"
        return common | arms[name] | {"seed": seed, "out": str(folder)}

    varied = set().union(*arms.values())
    settings = {name: settings_of(flags_of(name, base.seed), is_earlier) for name in arms}
    unused = [without_effect({*given, *varied}, plan.with_shape(s)) for s in settings.values()]
    if not is_earlier and (in_every_arm := set.intersection(*unused)):
        raise UserError(min(in_every_arm))
    equal, metric, sizes = make_comparable(settings, varied)
    common |= equal
    if machine.is_main and not is_earlier:
        out.mkdir(parents=True, exist_ok=True)
        write_json(out / ARMS, {"format": FORMAT, "arms": arms})

    runs: dict[str, list[Path]] = {name: [] for name in arms}
    seeds = list(range(base.seed, base.seed + args.seeds))
    for number, (seed, name) in enumerate(product(seeds, arms), 1):
        if name in runs:
            say(f"\nrun {number} of {len(seeds) * len(arms)}: {name}, seed {seed}")
            flags = flags_of(name, seed)
            runs[name].append(Path(flags["out"]))
            try:
                finish_run(settings_of(flags, is_earlier), flags, args.drop_weights, machine)
            except Diverged:
                warn(f"{name} diverged with seed {seed}, and is left out")
                del runs[name]
    if not runs:
        raise UserError("every arm diverged; lower the learning rates")
    if machine.is_main:
        report(runs, sizes, seeds, metric, out)


def report(
    runs: dict[str, list[Path]], sizes: dict[str, int], seeds: list[int], metric: str, out: Path
) -> None:
    """`sizes` has every arm, and `runs` those that did not diverge."""
    arms, diverged = compare(runs, metric, sizes), [name for name in sizes if name not in runs]
    choose = min if LOWER_IS_BETTER[metric] else max
    best = choose(arms, key=itemgetter("mean"))["name"]
    found = dict(format=FORMAT, metric=metric, seeds=seeds, arms=arms, best=best, diverged=diverged)
    write_json(out / "sweep.json", found)
    text = f"{table(arms, metric)}\nbest: {best} (by its mean alone, which may be luck)"
    for name in diverged:
        text += f"\n{name}: diverged"
    code = [kept for run in chain(*runs.values()) for kept in read_run(run).get("code", [])]
    if files := changed_code(code):
        text += f"\nchanged since these runs were trained: {files}"
    write_text(out / "sweep.txt", text + "\n")
    print(text)
    try:
        draw(arms, metric, out / "sweep.png")
    except UserError as error:
        warn(f"no plot: {error}; then give the same command again")


if __name__ == "__main__":
    run_command(main)
