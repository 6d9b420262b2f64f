"""Score every revision of some models on the same text, and keep the results up to date.

A record in the results file says which weights were scored on what, and how. A revision counts as
done only while all of that still holds, so calling again costs only what is new or has changed.
"""

import math
import re
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import checkpoint
from checkpoint import is_hub_id
from config import Parser, flag, given_flags
from core import scores, vocabulary
from core.console import StatusLine, say, warn
from core.files import FORMAT, check_writable, checkpoints, digest_files, lock_for, locked
from devices import PRECISIONS, Machine, choose_machine, fitting_micro_batch
from errors import UserError, run_command
from hf import hub, layouts
from scoring import curves, plots, texts
from scoring.results import (
    Curve,
    Record,
    Results,
    comparison,
    hash_weights,
    natural_order,
    standard_error,
    table,
)
from scoring.texts import Text

BLOCKS = 256  # sums kept in a record; errors and paired differences come from them


@dataclass(frozen=True)
class Scoring(texts.Choice):
    revisions: tuple[str, ...] = flag((), "score only these", group="revisions")
    every: int = flag(1, "score every Nth revision, and the last", least=1)
    allow_changed_code: bool = flag(False, "use the weights although the model's code has changed")
    out: Path = flag(Path("results.json"), "the file of results", group="results")
    plot: Path | None = flag(None, "draw all its curves into this file, as in curves.png")
    device: str = flag("auto", "cuda, mps or cpu", group="machine")
    precision: str = flag("fp32", "16 bits are faster and less exact", choices=list(PRECISIONS))
    micro_batch: int = flag(0, "windows computed at once (0: as many as fit)")


def find_revisions(model: str, scoring: Scoring) -> tuple[str, dict[str, str]]:
    """The model's name in the results, and where each chosen revision is, in natural order."""
    folder = Path(model)
    name = folder.as_posix()
    if is_hub_id(model):
        name, revision = hub.parse(model)
        listed = [revision] if "@" in model else scoring.revisions or hub.revisions(name)
        found = {revision: f"{name}@{revision}" for revision in listed}
    elif (folder / "config.json").is_file():
        step = re.fullmatch(r"step-0*(\d+)", folder.name)
        found = {step[1] if step else "main": model}
    else:
        found = {str(step): str(path) for step, path in checkpoints(folder).items()}
    if not found:
        raise UserError(f"{model} is not a run, a checkpoint or a Hub id (OWNER/NAME)")
    if unknown := scoring.revisions - found.keys():
        raise UserError(f"{model} has no revision {min(unknown)}; it has {', '.join(found)}")
    ordered = natural_order(scoring.revisions or found)
    return name, {r: found[r] for r in [*ordered[:: scoring.every], ordered[-1]]}


def identify(location: str, text: Text, scoring: Scoring) -> Record:
    """All that decides a revision's scores, found without loading or downloading its weights."""
    protocol: dict[str, Any] = {
        "data": text.fingerprint,
        "max_tokens": scoring.max_tokens,
        "seed": scoring.seed if scoring.max_tokens else None,
        "context": scoring.context or None,
        "stride": scoring.stride or None,
        "precision": scoring.precision,
    }
    if scoring.stride and scoring.max_tokens:
        protocol["max_tokens_counts"] = "targets"
    for name in "start_token", "end_token", "allow_changed_code":
        if getattr(scoring, name) != getattr(Scoring, name):  # not the default
            protocol[name] = getattr(scoring, name)
    if is_hub_id(location):
        return {"commit": hub.download_config(location).name, "protocol": protocol}
    described = [Path(location, name) for name in ["config.json", *vocabulary.FILES]]
    files = [*layouts.weight_files(Path(location)), *filter(Path.exists, described)]
    return {"files": digest_files(files), "protocol": protocol}


def score(location: str, text: Text, scoring: Scoring, machine: Machine) -> Record:
    # Many revisions would fill the Hub's cache folder, so all but main go into a temporary one.
    keep = not is_hub_id(location) or location.endswith("@main") or hub.is_cached(location)
    with tempfile.TemporaryDirectory() as cache:
        loaded = checkpoint.load(
            location, None if keep else Path(cache), scoring.allow_changed_code
        )
    model, tokenizer = loaded.model, loaded.tokenizer
    context = scoring.context or model.config.context
    if context > model.config.context:
        raise UserError(f"--context {context} is beyond the model's {model.config.context}")
    if scoring.stride > context:
        raise UserError(f"--stride {scoring.stride} would skip text; the context is {context}")
    width = model.config.condition_width
    dataset, all_completions = texts.examples(text, scoring, tokenizer, context, width)
    weights = hash_weights(model)

    with StatusLine() as status:
        sums = scores.block_sums(
            model.to(machine.device), tokenizer, dataset, machine,
            micro_batch=scoring.micro_batch or fitting_micro_batch(model, machine),
            blocks=min(BLOCKS, len(dataset)),
            tick=lambda done: status.show(f"{location}  {done:.0%}", done),
            end_token=scoring.end_token,
        )  # fmt: skip
    losses, tokens, n_bytes, _, _, examples, exact = sums.T
    if not tokens.any():
        raise UserError("there is no target to score; raise --context or --max-tokens")
    if not math.isfinite(losses.sum()):
        raise UserError("its loss is not finite")
    record = {
        "format": FORMAT,
        **scores.means(sums),
        "stderr": standard_error(losses, tokens),
        "tokens": int(tokens.sum()),
        "bytes": int(n_bytes.sum()),
        "context": context,
        "passages": text.passages,
        "weights": weights,
        "tokenizer": tokenizer.fingerprint,
        "block_losses": losses.round(5).tolist(),
        "block_tokens": tokens.astype(int).tolist(),
    }
    if all_completions:
        record["exact_match"] = exact.sum() / examples.sum()
    say(f"{location}: loss {record['loss']:.4f}")
    return record


def update(
    model: str, text: Text, scoring: Scoring, results: Results, machine: Machine, failed: list[str]
) -> Curve:
    """Score what is new of one model, and print its table. A broken revision goes into `failed`."""
    name, revisions = find_revisions(model, scoring)
    set_name = scoring.name or " ".join(scoring.data) or "validation"
    curve: Curve = {}
    by_weights: dict[str, str] = {}
    for revision, location in revisions.items():
        try:
            identity = identify(location, text, scoring)
            for record in results.get(name, set_name, revision):
                # Nothing tells one change of the code from another, so those scores never serve.
                if identity.items() <= record.items() and not scoring.allow_changed_code:
                    break
            else:
                record = score(location, text, scoring, machine) | identity
        except (UserError, OSError) as error:
            if is_hub_id(model) or Path(location).exists():
                say(f"error: cannot score {location}: {error}")
                failed.append(location)
            else:
                say(f"{location} has been pruned meanwhile")
            continue
        results.put(name, set_name, revision, record)
        curve[revision] = record
        if (twin := by_weights.setdefault(record["weights"], revision)) != revision:
            warn(f"{name}: revisions {twin} and {revision} have identical weights")
    if curve:
        print(f"{name} on {set_name}\n{table(curve)}\n", flush=True)
    return curve


def main(argv: Sequence[str] | None = None) -> None:
    parser = Parser(__doc__)
    parser.add_argument(
        "models", nargs="*", metavar="MODEL",
        help="runs, checkpoints, Hub ids (ID@REVISION for one), or a metrics.jsonl to plot",
    )  # fmt: skip
    parser.add_flags(Scoring)
    args = parser.parse_args(argv)
    scoring = Scoring(**given_flags(args, Scoring))
    logs = [model for model in args.models if model.endswith(".jsonl")]
    models = [model for model in args.models if model not in logs]
    if scoring.plot:
        plots.check(scoring.plot)
    elif logs or not models:
        parser.error("give a MODEL, and its text with --data; a metrics.jsonl goes with --plot")
    if models:
        check_writable(scoring.out)
    machine = choose_machine(scoring.device, scoring.precision)

    scored: dict[str, Curve] = {}
    failed: list[str] = []
    refusal = f"another process is writing {scoring.out}; choose another --out"
    with locked(lock_for(scoring.out), refusal):
        results = Results(scoring.out)
        shared = texts.given(scoring, results.stored) if scoring.data else None
        for model in models:
            try:
                text = shared or texts.held_out_by(model)
                if curve := update(model, text, scoring, results, machine, failed):
                    scored[model] = curve
            except UserError as error:
                say(f"error: {error}")
                failed.append(model)
    if len(scored) > 1:
        first, *others = scored
        for model in others:
            print(f"{model} minus {first}\n{comparison(scored[first], scored[model])}\n")
        print(
            "The error is the text's alone. Another seed often moves a loss by more: see sweep.py"
        )
    if scoring.plot:
        curves.revisions(results, list(map(Path, logs)), scoring.plot)
    if failed:
        sys.exit(1)


if __name__ == "__main__":
    run_command(main)
