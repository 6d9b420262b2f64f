"""What every recipe does alike: its five verbs, their flags, and its prepared folders."""

import csv
import json
import os
import re
import shlex
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

import checkpoint
from checkpoint import Checkpoint
from config import RENAME, Presets, Reading, Settings
from devices import Machine, choose_machine
from errors import UserError, command
from formats.store import Corpus, read_meta
from formats.vocabulary import load_tokenizer
from ingest import tables
from ingest.dividing import divide, joined
from ingest.sources import Part, is_prepared
from model import GPT
from plan import read_settings
from support.console import Skipped, say
from support.files import write_text
from support.flags import Flags, Parser, flag, flag_name
from train import Evaluation, join_ranks

Verb = Callable[[Sequence[str]], None]
Judged = Sequence[Mapping[str, float]]  # for each item, its scores
T = TypeVar("T")
# A recipe finds its lists by an --include of its own, so what that skips is not worth reporting.
NOT_INCLUDED = "files outside --include"


def run_verb(description: str | None, argv: Sequence[str] | None, *verbs: Verb) -> None:
    """Hand the command line to the verb that it begins with."""
    words = sys.argv[1:] if argv is None else argv
    named = {verb.__name__: verb for verb in verbs}
    parser = Parser(description, epilog="Each verb has a --help of its own.")
    parser.add_argument("verb", choices=named)
    named[parser.parse_args(words[:1]).verb](words[1:])


def spelled(recipe: str, verb: str) -> str:
    return f"{command(f'recipes.{recipe}')} {verb}"


def demonstrate(recipe: str, verb: Verb, *words: object) -> None:
    """One step of a demo, shown as the command that would do it."""
    argv = list(map(str, words))
    say(f"\n$ {spelled(recipe, verb.__name__)} {shlex.join(argv)}")
    verb(argv)


def demo_parser(verb: Verb, out: str) -> Parser:
    parser = Parser(verb.__doc__, epilog="Other flags go to `train`.")
    parser.add_argument("--out", type=Path, default=out, help="(default: %(default)s)")
    return parser


def parse(parser: Parser, argv: Sequence[str], kind: type[T]) -> T:
    """The command line as a dataclass. Fields that are not its flags are the parser's arguments."""
    parser.add_flags(kind)
    return kind(**vars(parser.parse_args(argv)))


@dataclass(frozen=True, kw_only=True)
class Tables(Flags):
    """The flags of every verb that reads the user's tables."""

    rename: tuple[str, ...] = flag((), RENAME)


@dataclass(frozen=True)
class Preparing(Tables):
    """A recipe adds its flags. Those are what a prepared folder must match, to be used again."""

    sources: Sequence[str]
    out: Path

    def survey(self, reading: Reading, val: Sequence[str] = ()) -> Part:
        """The files to train on, to validate on and to test on."""
        part = joined(divide(self.sources, val, reading, skipped := Skipped()))
        del skipped.counts[NOT_INCLUDED]
        skipped.report()
        return part


def prepare_parser(verb: Verb, sources: str) -> Parser:
    parser = Parser(verb.__doc__)
    parser.add_argument("sources", nargs="+", metavar="SOURCE", help=sources)
    parser.add_argument("--out", type=Path, required=True, help="the folder to make")
    return parser


def parse_training(
    verb: Verb,
    argv: Sequence[str],
    presets: Presets,
    recipe: str,
    refused: Sequence[str] = (),  # flags of train.py that would have no effect
    kind: Any = Settings,
) -> Any:
    """The settings of train.py, or of a subclass, whose --data names prepared folders."""
    settings = read_settings(verb.__doc__, argv, presets, kind)
    join_ranks(settings)  # a wrong --device fails here, before any long work
    for name in filter(vars(settings).get, refused):
        raise UserError(f"{flag_name(name)} does not apply to this recipe; leave it out")
    for source in settings.data + settings.val:
        prepared_notes(source, recipe)
    return settings


def encoder_name(name: str) -> str:
    """A folder's absolute path, so that a checkpoint finds it from anywhere; else the name."""
    return os.path.abspath(name) if Path(name, "config.json").is_file() else name


@dataclass(frozen=True)
class Using(Flags):
    """The flags of every `generate` and `score`."""

    model: str
    device: str = flag("auto", "cuda, mps or cpu", group="using the model")
    allow_changed_code: bool = flag(False, "use the weights although the model's code has changed")
    shortcuts: bool = flag(True, "use the KV cache, if it gives this model's logits")

    def load(self) -> Checkpoint:
        loaded = checkpoint.load(self.model, allow_changed_code=self.allow_changed_code)
        say(f"using {loaded.folder}")
        loaded.model.shortcuts = self.shortcuts
        loaded.model.to(choose_machine(self.device).device)
        return loaded


def model_parser(verb: Verb, nargs: str | None = None) -> Parser:
    parser = Parser(verb.__doc__)
    parser.add_argument("model", nargs=nargs, metavar="MODEL", help="a run, a checkpoint or Hub id")
    return parser


def evaluation(
    names: Sequence[str], sample: Sequence[T], judge: Callable[[GPT, Sequence[T]], Judged]
) -> Evaluation:
    """The mean of each score over a sample, which the ranks divide. Higher is better."""

    def compute(model: GPT, machine: Machine) -> dict[str, float]:
        judged = judge(model, sample[machine.rank :: machine.world])
        totals = machine.sum([sum(item[name] for item in judged) for name in names]).tolist()
        return {name: total / len(sample) for name, total in zip(names, totals, strict=True)}

    return Evaluation(names, compute, lower_is_better=dict.fromkeys(names, False))


def mean(values: Sequence[float]) -> float | None:
    return sum(values) / len(values) if values else None


def print_scores(scores: Mapping[str, Any]) -> None:
    print(json.dumps({k: round(v, 4) if isinstance(v, float) else v for k, v in scores.items()}))


def pick(choices: Sequence[T], random: np.random.Generator) -> T:
    return choices[int(random.integers(len(choices)))]  # `random.choice` would make an array


def write_lines(path: Path, lines: Iterable[Any]) -> None:
    write_text(path, "".join(json.dumps(line) + "\n" for line in lines))


def prepared_notes(folder: str, recipe: str) -> Any:
    notes = read_meta(Path(folder)).get("notes", {}) if is_prepared(folder) else {}
    if notes.get("recipe") != recipe:
        raise UserError(f"{folder} is not a folder from: {spelled(recipe, 'prepare')}; see --data")
    return notes


class Prepared:
    """A prepared folder: rows of tokens, which stay on the disk, and a line of JSON about each."""

    def __init__(self, folder: str, recipe: str, lines: str) -> None:
        self.notes = prepared_notes(folder, recipe)
        self.corpus = Corpus.open(Path(folder), load_tokenizer(Path(folder)))
        self.lines = [line for _, line in tables.rows(Path(folder, lines), Reading())]

    def numbers(self, split: str) -> list[int]:
        return [number for number, line in enumerate(self.lines) if split in ("all", line["split"])]

    def ids(self, number: int) -> np.ndarray:
        return self.corpus.rows.examples(np.array([number]))[0].ids


class Rejects(Skipped):
    """Counts what is left out, and lists it in a folder's skipped.tsv."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        folder.mkdir(parents=True, exist_ok=True)
        self.path = folder / "skipped.tsv"
        self.path.write_text("reason\twhere\n")

    def add(self, reason: str, name: object) -> None:
        super().add(reason, name)
        # A spreadsheet would run a cell that opens with one of these as a formula.
        cell = re.sub(r"^(?=\s*[=+@-])", "'", str(name))
        with self.path.open("a", encoding="utf-8", errors="replace", newline="") as file:
            csv.writer(file, delimiter="\t", lineterminator="\n").writerow([reason, cell])
