"""What every recipe does alike: its five verbs, its files, and work on all cores."""

import csv
import json
import os
import shlex
import signal
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

import checkpoint
from checkpoint import Checkpoint
from config import Parser, Presets, Settings, flag_name
from core.console import Skipped, say
from data import Notes
from devices import Machine, choose_machine, cores
from errors import UserError, command
from ingest.store import META, read_meta
from plan import read_settings

Verb = Callable[[Sequence[str]], None]
T = TypeVar("T")
U = TypeVar("U")


def run_verb(description: str | None, argv: Sequence[str] | None, *verbs: Verb) -> None:
    """Hand the command line to the verb that it begins with."""
    words, named = sys.argv[1:] if argv is None else argv, {v.__name__: v for v in verbs}
    parser = Parser(description, epilog="Each verb has a --help of its own.")
    parser.add_argument("verb", choices=list(named))
    named[parser.parse_args(words[:1]).verb](words[1:])


def spelled(recipe: str, verb: str) -> str:
    return f"{command(f'recipes.{recipe}')} {verb}"


def demonstrate(recipe: str, verb: Verb, *words: object) -> None:
    """One step of a demo, shown as the command that would do it."""
    say(f"\n$ {spelled(recipe, verb.__name__)} {shlex.join(map(str, words))}")
    verb([str(word) for word in words])


def demo_parser(description: str | None, recipe: str) -> Parser:
    parser, out = Parser(description, epilog="Other flags go to `train`."), f"runs/{recipe}-demo"
    parser.add_argument("--out", type=Path, default=Path(out), help=f"(default: {out})")
    return parser


def prepare_parser(description: str | None, sources: str, options: Any) -> Parser:
    parser = Parser(description)
    parser.add_argument("sources", nargs="+", metavar="SOURCE", help=sources)
    parser.add_argument("--out", type=Path, required=True, help="the folder to make")
    parser.add_flags(options)
    return parser


def parse_training(
    description: str | None,
    argv: Sequence[str],
    presets: Presets,
    recipe: str,
    kind: Any = Settings,
) -> Any:
    """The settings of train.py, or of a subclass, whose --data names prepared folders."""
    presets = {name: {"out": f"runs/{recipe}", **preset} for name, preset in presets.items()}
    settings = read_settings(description, argv, presets, kind)
    if settings.data == Settings.data:
        raise UserError(f"give --data, a folder from: {spelled(recipe, 'prepare')}")
    for source in settings.data + settings.val:
        prepared_notes(Path(source), recipe)
    return settings


def refuse_flags(settings: Settings, *names: str) -> None:
    """For the flags of train.py that a recipe has no use for: better an error than no effect."""
    for name in filter(vars(settings).get, names):
        raise UserError(f"{flag_name(name)} does not apply to this recipe; leave it out")


def prepared_notes(folder: Path, recipe: str) -> Notes:
    notes: Notes = read_meta(folder).get("notes", {}) if (folder / META).exists() else {}
    if notes.get("recipe") != recipe:
        raise UserError(f"{folder} is not a folder from: {spelled(recipe, 'prepare')}")
    return notes


def encoder_name(name: str) -> str:
    """A folder's absolute path, so that a checkpoint finds it from anywhere; else the name."""
    return os.path.abspath(name) if os.path.isfile(os.path.join(name, "config.json")) else name


def model_parser(description: str | None, optional: bool = False) -> Parser:
    parser = Parser(description)
    add, nargs = parser.add_argument, "?" if optional else None
    add("model", nargs=nargs, metavar="MODEL", help="a run, a checkpoint or a Hub id")
    add("--device", default="auto", help="cuda, mps or cpu")
    add(
        "--allow-changed-code",
        action="store_true",
        help="use the weights although the model's code has changed",
    )
    return parser


def load_model(args: Any) -> tuple[Checkpoint, Machine]:
    machine = choose_machine(args.device, "fp32")
    loaded = checkpoint.load(args.model, allow_changed_code=args.allow_changed_code)
    loaded.model.to(machine.device)
    return loaded, machine


def pooled(machine: Machine, sums: Mapping[str, float], n: int) -> dict[str, float]:
    """Means over all ranks, from each rank's sums over its own `n` items."""
    *totals, everyone = machine.sum([*sums.values(), n]).tolist()
    return {name: total / everyone for name, total in zip(sums, totals, strict=True)}


def print_scores(scores: Mapping[str, Any]) -> None:
    print(json.dumps({k: round(v, 4) if isinstance(v, float) else v for k, v in scores.items()}))


def chunks(items: Iterable[T], size: int) -> Iterator[list[T]]:
    iterator = iter(items)
    while chunk := list(islice(iterator, size)):
        yield chunk


def by_length(
    work: Callable[[list[T]], Iterable[U]], items: Sequence[T], size: int, length: Any = len
) -> list[U]:
    """Each item's result. `work` gets `size` items of like length, so that little is padding."""
    order, found = sorted(range(len(items)), key=lambda n: length(items[n])), dict[int, U]()
    for batch in chunks(order, size):
        found.update(zip(batch, work([items[n] for n in batch]), strict=True))
    return [found[n] for n in range(len(items))]


def in_workers(work: Callable[[T], Any], items: Iterable[T], size: int) -> Iterator[tuple[T, Any]]:
    """Each item with its result or its error, from all cores, `size` items to a process at a time.

    Parsers written in C++ can take their whole process down. Then the items under way are tried
    one by one, so that only the guilty one is lost. A `size` of 0 does the work in this process.
    """
    attempt = partial(_attempt, work)
    if not size:
        yield from ((item, attempt(item)) for item in items)
        return
    workers = cores()
    pool = ProcessPoolExecutor(workers, initializer=_keep_quiet)

    def run(chunk: list[T]) -> list[Any]:
        nonlocal pool
        try:
            return list(pool.map(attempt, chunk, chunksize=1 + size // 8))
        except BrokenProcessPool:
            pool = ProcessPoolExecutor(workers, initializer=_keep_quiet)
            if len(chunk) == 1:
                return [ValueError("crashes the parser")]
            return [run([item])[0] for item in chunk]

    try:
        for chunk in chunks(items, size * workers):
            yield from zip(chunk, run(chunk), strict=True)
    finally:
        pool.shutdown(cancel_futures=True)


def _keep_quiet() -> None:
    """Only the parent speaks: it answers Ctrl-C, once, and counts what a parser could not read."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    for output in 1, 2:
        os.dup2(os.open(os.devnull, os.O_WRONLY), output)


def _attempt(work: Callable[[T], Any], item: T) -> Any:
    try:
        return work(item)
    except UserError:
        raise
    except Exception as error:  # one odd file in 100,000 must not end the job
        return ValueError(str(error) if type(error) is ValueError else "trips up the parser")


class Rejects(Skipped):
    """Counts what `prepare` leaves out, and lists it in the prepared folder's skipped.tsv."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        folder.mkdir(parents=True, exist_ok=True)
        self.path = folder / "skipped.tsv"
        self.path.write_text("reason\twhere\n", encoding="utf-8")

    def add(self, reason: str, name: object) -> None:
        super().add(reason, name)
        with self.path.open("a", encoding="utf-8", errors="replace", newline="") as file:
            csv.writer(file, delimiter="\t", lineterminator="\n").writerow([reason, name])
