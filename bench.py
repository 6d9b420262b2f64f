"""Measure flatgpt beside `transformers` on this machine, without the network.

Every measurement is a process of its own, so that it starts cold and has a peak memory of its own.
The sides take turns, so that a machine that slows down slows them all. What each side does is in
benchmarks/sides.py; this file runs them and compares.
"""

import argparse
import json
import shlex
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import sides
from benchmarks.sides import SIDES, Job
from devices import can_compile, choose_machine
from errors import UserError, need, run_command
from support.console import columns, say, size
from support.files import FORMAT, check_writable, write_json
from support.flags import Parser, given_flags

Results = dict[str, list[dict[str, float]]]  # for each side and round, its rate and memory


def take_turns(work: str, job: Job, peers: dict[str, list[str]]) -> Results:
    """A side is a command, which is given the job as JSON and prints its result as JSON."""
    commands = dict.fromkeys(SIDES[work], [sys.executable, __file__, "--side"]) | peers
    results: Results = {}
    for number in range(job.rounds):
        for side, command in commands.items():
            request = json.dumps({"work": work, "side": side, **vars(job)})
            done = subprocess.run([*command, request], capture_output=True, text=True)
            try:
                done.check_returncode()
                result = json.loads(done.stdout.splitlines()[-1])
            except (subprocess.CalledProcessError, IndexError, ValueError):
                say(done.stderr)
                raise UserError(
                    f"{side} ended {work} with status {done.returncode}, and no last line of JSON"
                ) from None
            if result:  # a peer may not do this work
                say(f"{work}, round {number + 1}: {side} {result['rate']:,.1f} a second")
                results.setdefault(side, []).append(result)
    return results


def table(results: Results, matmul_rate: float) -> str:
    """Medians over the rounds, with the least and the most. A ratio is taken within each round."""

    def spread(values: Any, style: str) -> str:
        return f"{np.median(values):{style}} ({min(values):{style}} to {max(values):{style}})"

    ours = results["flatgpt"]
    rows = []
    for side, runs in results.items():
        rates = [run["rate"] for run in runs]
        ratios = np.divide([run["rate"] for run in ours], rates)
        row = {
            "": side,
            "tokens/s": spread(rates, ",.1f"),
            "flatgpt's speed-up": "" if runs is ours else spread(ratios, ".2f"),
            "peak memory": size(np.median([run["memory"] for run in runs])),
        }
        if flops := ours[0].get("flops_per_token"):
            row["of the matmul rate"] = f"{np.median(rates) * flops / matmul_rate:.0%}"
        if ours[0].get("operations"):
            row["operations a step"] = str(runs[0].get("operations", ""))
        rows.append(row)
    return columns(rows)


def main(argv: Sequence[str] | None = None) -> None:
    parser = Parser(__doc__)
    add = parser.add_argument
    add(
        "works", nargs="*", metavar="WORK", default=["train", "generate", "score", "prepare"],
        help="train, generate, score, prepare (the default), step, finetune, padding",
    )  # fmt: skip
    add("--peer", nargs=2, action="append", metavar=("NAME", "COMMAND"), help="one more side")
    add("--out", type=Path, metavar="FILE", help="also write every measurement there, as JSON")
    add("--side", help=argparse.SUPPRESS)  # how this file calls itself for each measurement
    parser.add_flags(Job)
    args = parser.parse_args(argv)
    if args.side:
        return print(json.dumps(sides.measure(**json.loads(args.side))))
    if unknown := set(args.works) - {*SIDES, "padding"}:
        raise UserError(f"{min(unknown)} is not one of {', '.join(SIDES)}, padding")
    if set(args.works) - {"prepare", "padding"}:
        need("transformers", "bench")
    if args.out:
        check_writable(args.out)
    peers = {name: shlex.split(command) for name, command in args.peer or []}
    flags = given_flags(args, Job)
    job = Job(**flags)
    machine = choose_machine(job.device, job.precision)
    if machine.device.type == "cuda":
        larger: Any = dict(batch_size=64, micro_batch=16, steps=20, compile=can_compile(machine))
        job = Job(**larger | flags)
    job = replace(
        job,
        device=str(machine.device),
        precision=machine.precision,
        micro_batch=job.micro_batch or job.batch_size,
    )

    hardware = sides.describe(machine)
    matmul_rate = sides.matmul_rate(machine)
    print(f"{hardware}, {'compiled' if job.compile else 'not compiled'}")
    print(f"matrix products: {matmul_rate / 1e9:,.0f} GFLOP/s")
    found = {"format": FORMAT, "hardware": hardware, "matmul": matmul_rate, **vars(job)}
    for work in args.works:
        if work == "padding":
            found[work] = sides.padding(job, machine)
            text = "flatgpt {flatgpt:.1%}, unsorted {unsorted:.1%}".format_map(found[work])
        else:
            found[work] = take_turns(work, job, peers)
            text = table(found[work], matmul_rate)
        print(f"\n{work}\n{text}", flush=True)
        if args.out:
            write_json(args.out, found)


if __name__ == "__main__":
    run_command(main)
