"""Measure flatgpt beside `transformers` on this machine, without the network.

Every measurement is a process of its own, so that it starts cold and has a peak memory of its own.
The sides take turns, so that a machine that slows down slows them all. What each side does is in
benchmarks/sides.py; this file runs them and compares.
"""

import argparse
import json
import shlex
import statistics
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from benchmarks import sides
from benchmarks.sides import SIDES, Job
from config import Parser, given_flags
from core.console import columns, say, size
from core.files import FORMAT, check_writable, write_json
from devices import choose_machine
from errors import UserError, need, run_command

Result = dict[str, Any]
USUAL = ["train", "generate", "score", "prepare"]


def _measure(command: Sequence[str], job: Job, work: str, side: str) -> Result | None:
    """Run one side once. It is given the job as JSON, and prints its result as JSON."""
    request = json.dumps({"work": work, "side": side, **asdict(job)})
    done = subprocess.run([*command, request], capture_output=True, text=True)
    if done.returncode:
        last = (done.stderr.strip() or "it was killed, perhaps for its memory").splitlines()[-1]
        remedy = "; try a smaller --batch-size or --micro-batch" * ("memory" in last)
        raise UserError(f"{side} failed at {work}: {last.removeprefix('error: ')}{remedy}")
    try:
        return json.loads(done.stdout.splitlines()[-1])
    except (IndexError, ValueError):
        raise UserError(f"{side} should print its result as a last line of JSON") from None


def _compare(
    work: str, job: Job, rounds: int, peers: dict[str, list[str]]
) -> dict[str, list[Result]]:
    commands = dict.fromkeys(SIDES[work], [sys.executable, __file__, "--side"]) | peers
    results: dict[str, list[Result]] = {}
    for number in range(1, rounds + 1):
        for side, command in commands.items():
            if result := _measure(command, job, work, side):  # a peer may not do this work
                say(f"{work}, round {number}: {side} {result['rate']:,.1f} a second")
                results.setdefault(side, []).append(result)
    return results


def table(results: dict[str, list[Result]], matmul_rate: float) -> str:
    """Medians over the rounds, with the least and the most. A ratio is taken within each round."""

    def spread(values: Sequence[float], style: str) -> str:
        middle, least, most = statistics.median(values), min(values), max(values)
        return f"{middle:{style}} ({least:{style}} to {most:{style}})"

    ours, rows = results["flatgpt"], []
    for side, runs in results.items():
        rates = [run["rate"] for run in runs]
        ratios = [own["rate"] / theirs for own, theirs in zip(ours, rates, strict=False)]
        row = {
            "": side,
            "tokens/s": spread(rates, ",.1f" if min(rates) < 1000 else ",.0f"),
            "flatgpt's is": "" if runs is ours else spread(ratios, ".2f"),
            "peak memory": size(statistics.median(run["memory"] for run in runs)),
        }
        if flops := ours[0].get("flops_per_token"):
            row["of the matmul rate"] = f"{statistics.median(rates) * flops / matmul_rate:.0%}"
        rows.append(row)
    return columns(rows)


def main(argv: Sequence[str] | None = None) -> None:
    parser = Parser(__doc__)
    add = parser.add_argument
    usual = f"{', '.join(USUAL)} (the default)"
    add("works", nargs="*", metavar="WORK", help=f"{usual}, finetune, padding")
    add("--rounds", type=int, default=3, metavar="N", help="turns of each side (default: 3)")
    add("--peer", nargs=2, action="append", metavar=("NAME", "COMMAND"), help="one more side")
    add("--out", type=Path, metavar="FILE", help="also write every measurement there, as JSON")
    add("--side", help=argparse.SUPPRESS)  # how this file calls itself for each measurement
    parser.add_flags(Job)
    args = parser.parse_args(argv)
    if args.side:
        return sides.run(args.side)
    if unknown := set(args.works) - {*SIDES, "padding"}:
        raise UserError(f"{min(unknown)} is not one of {', '.join(SIDES)}, padding")
    if args.rounds < 1:
        raise UserError("--rounds must be at least 1")
    if args.out:
        check_writable(args.out)
    works, flags = args.works or USUAL, given_flags(args, Job)
    if any("transformers" in SIDES.get(work, ()) for work in works):
        need("transformers", "bench")
    machine = choose_machine(flags.get("device", "auto"), flags.get("precision", "auto"))
    job = sides.make_job(machine, **flags)
    peers = {name: shlex.split(command) for name, command in args.peer or []}

    hardware, matmul_rate = sides.describe(machine), sides.matmul_rate(machine)
    print(f"{hardware}, {job.precision}{', compiled' * job.compile}")
    print(f"matrix products: {matmul_rate / 1e9:,.0f} GFLOP/s")
    found: Result = {"format": FORMAT, "hardware": hardware, "matmul": matmul_rate, **asdict(job)}
    for work in works:
        if work == "padding":
            found[work] = shares = sides.padding(job)
            text = columns([{"": side, "share": f"{share:.1%}"} for side, share in shares.items()])
        else:
            found[work] = results = _compare(work, job, args.rounds, peers)
            text = table(results, matmul_rate)
        print(f"\n{work}\n{text}", flush=True)
        if args.out:
            write_json(args.out, found)


if __name__ == "__main__":
    run_command(main)
