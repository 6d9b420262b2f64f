"""Try all that depends on the device, without the network, and end with a table for a report.

Each check runs the commands as a user would, and a failure or a hang ends only that one.
"""

import json
import platform
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks import sides
from devices import Machine, can_compile, choose_machine
from errors import UserError, run_command, summary
from formats.run_files import read_metrics
from formats.vocabulary import save_tokenizer
from support.console import say
from support.files import read_json
from support.flags import Parser

ROOT = Path(__file__).parent.parent
# For each kind of device: the model that is trained, its steps, the sequences in a step, and
# words that the names of its tests have.
KINDS = {
    "cuda": ("gpt2_94m", 300, 8, "cuda or gpus"),
    "mps": ("gpt2_94m", 200, 1, "mps"),
    "cpu": ("shakespeare", 200, 4, "cpu and not compiled"),
}
HUNG = 1200  # seconds for one command; a first compilation can take minutes on a slow host
SMALL = "--tokenizer bytes --n-layer 2 --n-embd 64 --context 64 --batch-size 16 --steps 40"


def _rate(log: list[dict[str, Any]]) -> float:
    return log[0]["tokens"] / np.median(np.diff([metrics["seconds"] for metrics in log]))


class Checks:
    """Each check returns a few words on what it found, or raises."""

    def __init__(self, device: torch.device, folder: Path) -> None:
        self.device = device
        self.folder = folder
        self.preset, self.steps, self.batch_size, self.test_words = KINDS[device.type]

    def python(self, command: str, *more: object) -> str:
        """What a command prints. `more` is for words that may have spaces, as paths do."""
        done = subprocess.run(
            [sys.executable, *command.split(), *map(str, more)],
            cwd=ROOT, capture_output=True, encoding="utf-8", errors="replace",
            timeout=HUNG,
        )  # fmt: skip
        if done.returncode:
            say(done.stdout + done.stderr)
            raise UserError(f"exit status {done.returncode}: {(done.stderr or done.stdout)[-200:]}")
        return done.stdout

    def training(self) -> str:
        """A third of the steps, and then the rest from that checkpoint, compiled if it can be."""
        run = self.folder / "run"
        save_tokenizer(sides.pair_tokenizer(sides.shape(self.preset).vocab_size), self.folder)
        compiling = "--compile" * can_compile(Machine(self.device))
        for steps, more in (self.steps // 3, ""), (self.steps, compiling):
            self.python(
                f"train.py --preset {self.preset} --steps {steps} --batch-size {self.batch_size} "
                f"--eval-every 0 --val-tokens 4096 --log-every 1 --device {self.device} {more}",
                "--out", run, "--tokenizer", self.folder,
            )  # fmt: skip
        first, *_, last = log = read_metrics(run)
        found = f"loss {first['loss']:.2f} to {last['val_loss']:.2f}, {_rate(log):,.0f} tokens/s"
        if last["val_loss"] > 0.7 * first["loss"]:
            raise UserError(found)
        return f"{self.preset}: {found}"

    def generation(self) -> str:
        command = "sample.py --prompt import def --temperature 0 --max-tokens 12 --device"
        here, on_cpu = (self.python(command, d, self.folder / "run") for d in (self.device, "cpu"))
        if here != on_cpu:
            raise UserError(f"it wrote {here!r}, and the CPU wrote {on_cpu!r}")
        return "the CPU's greedy text, for two prompts at once"

    def like_the_cpu(self, more: str = "", condition: bool = False) -> str:
        """Train on reversed words as this device does by default, and in fp32 on the CPU."""
        rows = self.folder / "rows.jsonl"
        rng = random.Random(0)
        with rows.open("w", encoding="utf-8") as file:
            for _ in range(500):
                word = "".join(rng.choices("abc", k=rng.randint(1, 29)))
                row: dict[str, object] = {"prompt": word, "completion": word[::-1]}
                if condition:
                    row["encoder_hidden_states"] = [[float(c == "a"), 1.0] for c in word]
                print(json.dumps(row), file=file)

        def loss(machine: str) -> float:
            run = Path(tempfile.mkdtemp(dir=self.folder))
            self.python(f"train.py {SMALL} {more} --device {machine} --data", rows, "--out", run)
            return read_metrics(run)[-1]["val_loss"]

        here, on_cpu = loss(str(self.device)), loss("cpu --precision fp32")
        found = f"loss {here:.3f}, and {on_cpu:.3f} on the CPU"
        if abs(here - on_cpu) > 0.05:
            raise UserError(found)
        return found

    def cuda_graphs(self) -> str:
        """Training with gradient accumulation, and sampling, with the flag and without it."""
        rates, losses = [], []
        for flag in "--compile", "--cuda-graphs":
            run = Path(tempfile.mkdtemp(dir=self.folder))
            words = f"{SMALL} {flag} --micro-batch 8 --log-every 1 --device {self.device}"
            self.python(f"train.py {words} --out", run)
            log = read_metrics(run)
            rates.append(_rate(log))
            losses.append(log[-1]["val_loss"])
        command = f"sample.py --prompt def --temperature 0 --device {self.device}"
        texts = {self.python(f"{command} {flag}", run) for flag in ("", "--cuda-graphs")}
        found = f"loss {losses[1]:.3f} for {losses[0]:.3f}, {rates[1] / rates[0]:.2f} times as fast"
        if abs(losses[0] - losses[1]) > 0.05 or len(texts) > 1:
            raise UserError(f"{found}; it wrote {texts}")
        return found

    def tests(self) -> str:
        import_module("pytest")
        printed = self.python("-m pytest -q --tb=line -m", "not hub", "-k", self.test_words)
        return printed.splitlines()[-1]

    def bench(self) -> str:
        import_module("transformers")
        out = self.folder / "bench.json"
        self.python(
            f"bench.py train generate --preset {self.preset} --model {self.preset} --rounds 1 "
            f"--batch-size {self.batch_size} --new-tokens 32 --no-compile --device {self.device}",
            "--out", out,
        )  # fmt: skip
        found = "times transformers' speed, uncompiled"
        for work in "train", "generate":
            [ours], [theirs] = read_json(out)[work].values()
            found += f", {work} {ours['rate'] / theirs['rate']:.2f}"
        return found


def main(argv: Sequence[str] | None = None) -> None:
    parser = Parser(__doc__)
    parser.add_argument("--device", default="auto", help="cuda, mps or cpu")
    machine = choose_machine(parser.parse_args(argv).device)
    report = (
        f"\n{sides.describe(machine)}; {torch.cuda.device_count()} GPUs, "
        f"{platform.platform()}, Python {platform.python_version()}\n\n"
        "| Check | Result | Seconds | Found |\n|---|---|---|---|"
    )
    with tempfile.TemporaryDirectory() as folder:
        checks = Checks(machine.device, Path(folder))
        for name, check in [
            ("train, stop, resume", checks.training),
            ("generation", checks.generation),
            ("uneven rows", checks.like_the_cpu),
            ("experts", lambda: checks.like_the_cpu("--experts 4")),
            ("a condition", lambda: checks.like_the_cpu(condition=True)),
            *[("--cuda-graphs", checks.cuda_graphs)] * (machine.device.type == "cuda"),
            ("the device's tests", checks.tests),
            ("bench.py", checks.bench),
        ]:
            say(f"checking: {name}")
            began = time.monotonic()
            try:
                found = check()
                result = "ok"
            except Exception as error:  # whatever it is, the other checks can still tell something
                found = summary(error).replace("|", "/")
                result = "skipped" if isinstance(error, ModuleNotFoundError) else "FAILED"
            report += f"\n| {name} | {result} | {time.monotonic() - began:.0f} | {found} |"
    print(report)
    if "| FAILED |" in report:
        sys.exit(1)


if __name__ == "__main__":
    run_command(main)
