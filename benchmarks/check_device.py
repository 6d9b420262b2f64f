"""Try all that depends on the device, without the network, and end with a table for a report.

Each check runs the commands as a user would, within a time limit, and a failure ends only that one.
"""

import importlib.util
import json
import platform
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks import sides
from checkpoint import checkpoints
from config import Parser
from core.console import say
from core.vocabulary import save_tokenizer
from devices import choose_machine
from errors import UserError, run_command, summary
from runs import read_metrics

ROOT = Path(__file__).parent.parent
TOTAL_SECONDS = 455
# For each kind of device: the model that is trained, its steps, and the sequences in a step.
SIZES = {"cuda": ("gpt2_94m", 300, 8), "mps": ("gpt2_94m", 200, 1), "cpu": ("shakespeare", 200, 4)}
SMALL = "--tokenizer bytes --n-layer 2 --n-embd 64 --context 64 --batch-size 16 --steps 40"


class Checks:
    """Each check returns a few words on what it found, or raises."""

    def __init__(self, device: str, folder: Path) -> None:
        self.device, self.kind, self.folder = device, device.partition(":")[0], folder
        self.deadline = 0.0

    def training(self) -> str:
        preset, steps, batch_size = SIZES[self.kind]
        run, tokenizer = self.folder / "run", self.folder / "tokenizer"
        tokenizer.mkdir()
        save_tokenizer(sides.pair_tokenizer(512 if self.kind == "cpu" else 50257), tokenizer)
        flags = f"--preset {preset} --steps {steps} --batch-size {batch_size} --eval-every 0"
        flags += f" --val-tokens 4096 --log-every 1 --device {self.device}"
        self.python(
            "train.py", *flags.split(), "--tokenizer", tokenizer, "--out", run,
            stop_when=lambda: len(read_metrics(run / "metrics.jsonl")) >= steps // 3,
        )  # fmt: skip
        [stopped] = checkpoints(run)
        self.python("train.py", "--out", run)
        log = read_metrics(run)
        first, last = log[0]["loss"], log[-1]["val_loss"]
        if stopped == steps or [m["step"] for m in log] != list(range(1, steps + 1)):
            raise UserError(f"the run did not go on from a stop at step {stopped}")
        if last > 0.7 * first:
            raise UserError(f"the loss went only from {first:.2f} to {last:.2f}")
        rate = log[0]["tokens"] / np.median(np.diff([m["seconds"] for m in log]))
        return (
            f"{preset}: loss {first:.2f} to {last:.2f}, resumed at {stopped}, {rate:,.0f} tokens/s"
        )

    def generation(self) -> str:
        words = "sample.py", self.folder / "run", "--temperature", 0, "--max-tokens", 12
        here, on_cpu = (
            self.python(*words, "--prompt", "import", "def main(", "--device", device)
            for device in (self.device, "cpu")
        )
        if here != on_cpu:
            raise UserError(f"it wrote {here!r}, and the CPU wrote {on_cpu!r}")
        return "the CPU's greedy text, for two prompts at once"

    def like_the_cpu(self, name: str, more: str = "") -> str:
        """Train on reversed words as this device does by default, and in fp32 on the CPU."""
        random, rows = np.random.default_rng(0), self.folder / f"{name}.jsonl"
        losses: list[float] = []
        with rows.open("w", encoding="utf-8") as file:
            for length in random.integers(1, 30, 500):
                word = "".join(random.choice(list("abc"), length))
                row: dict[str, Any] = {"prompt": word, "completion": word[::-1]}
                if name == "condition":
                    row["encoder_hidden_states"] = [[float(c == "a"), 1.0] for c in word]
                file.write(json.dumps(row) + "\n")
        for machine in f"--device {self.device}", "--device cpu --precision fp32":
            run = self.folder / f"{name}-{len(losses)}"
            flags = f"{SMALL} {more} {machine}".split()
            self.python("train.py", *flags, "--data", rows, "--out", run)
            losses.append(read_metrics(run)[-1]["val_loss"])
        found = f"loss {losses[0]:.3f}, and {losses[1]:.3f} on the CPU"
        if abs(losses[0] - losses[1]) > 0.05:
            raise UserError(found)
        return found

    def tests(self) -> str:
        _need("pytest")
        chosen = {"cuda": "cuda or gpus", "mps": "mps", "cpu": "cpu and not compiled"}[self.kind]
        printed = self.python("-m", "pytest", "-q", "--tb=line", "-m", "not hub", "-k", chosen)
        found = re.sub(r", \d+ (deselected|warning).*", "", printed.splitlines()[-1])
        if self.kind == "cuda":
            found += "; NCCL too" if torch.cuda.device_count() > 1 else "; one GPU, so not NCCL"
        return found

    def bench(self) -> str:
        _need("transformers")
        preset, _, batch_size = SIZES[self.kind]
        flags = f"--preset {preset} --model {preset} --batch-size {batch_size} --new-tokens 32"
        flags += f" --rounds 1 --no-compile --device {self.device}"
        self.python("bench.py", "train", "generate", *flags.split(), "--out", self.folder / "b")
        found = json.loads((self.folder / "b").read_text("utf-8"))
        rates = {w: [runs[0]["rate"] for runs in found[w].values()] for w in ("train", "generate")}
        ratios = [f"{work} {ours / theirs:.2f}" for work, (ours, theirs) in rates.items()]
        return f"times transformers' speed, uncompiled: {', '.join(ratios)}"

    def python(self, *words: object, stop_when: Callable[[], bool] | None = None) -> str:
        """What a command prints. It gets Ctrl-C once `stop_when` holds."""
        out, err, expected = self.folder / "out", self.folder / "err", 130 if stop_when else 0
        with out.open("w") as stdout, err.open("w") as stderr:
            command = [sys.executable, *map(str, words)]
            process = subprocess.Popen(command, cwd=ROOT, stdout=stdout, stderr=stderr)
        try:
            while process.poll() is None:
                if time.monotonic() > self.deadline:
                    raise UserError(f"{words[0]} ran out of time")
                if stop_when and stop_when():
                    process.send_signal(signal.SIGINT)
                    stop_when = None
                time.sleep(0.05)
        finally:
            process.send_signal(signal.SIGINT)  # so that it can end its own children
            with suppress(subprocess.TimeoutExpired):
                process.wait(3)
            process.kill()
        printed, said = (path.read_text("utf-8", "replace") for path in (out, err))
        if process.returncode != expected:
            say(printed + said)
            last = "".join((said.strip() or printed.strip()).splitlines()[-1:])
            raise UserError(f"exit status {process.returncode}: {last}")
        return printed


def _need(module: str) -> None:
    if not importlib.util.find_spec(module):
        raise ModuleNotFoundError(f"needs {module}")


def main(argv: Sequence[str] | None = None) -> None:
    parser = Parser(__doc__)
    parser.add_argument("--device", default="auto", help="cuda, mps or cpu")
    machine = choose_machine(parser.parse_args(argv).device)
    end, lines = time.monotonic() + TOTAL_SECONDS, []
    with tempfile.TemporaryDirectory() as folder:
        checks = Checks(str(machine.device), Path(folder))
        planned: list[tuple[str, int, Callable[[], str]]] = [  # with the seconds kept for each
            ("train, stop, resume", 150, checks.training),
            ("generation", 20, checks.generation),
            ("uneven rows", 45, partial(checks.like_the_cpu, "rows")),
            ("experts", 45, partial(checks.like_the_cpu, "experts", "--experts 4")),
            ("a condition", 45, partial(checks.like_the_cpu, "condition")),
            ("the device's tests", 60, checks.tests),
            ("bench.py", 50, checks.bench),
        ]
        for number, (name, _, check) in enumerate(planned):
            say(f"checking: {name}")
            began, result = time.monotonic(), "ok"
            checks.deadline = end - sum(seconds for _, seconds, _ in planned[number + 1 :])
            try:
                found = check()
            except Exception as error:  # whatever it is, the other checks can still tell something
                result = "skipped" if isinstance(error, ModuleNotFoundError) else "FAILED"
                found = summary(error).replace("|", "/")
            lines.append(f"| {name} | {result} | {time.monotonic() - began:.0f} | {found} |")
    system = f"{platform.platform(terse=True)}, Python {platform.python_version()}"
    print(f"\n{sides.describe(machine)}, {machine.precision}; {system}\n")
    print("| Check | Result | Seconds | Found |", "|---|---|---|---|", *lines, sep="\n")
    if any("| FAILED |" in line for line in lines):
        sys.exit(1)


if __name__ == "__main__":
    run_command(main)
