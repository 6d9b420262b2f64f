"""Score every revision of some models on the same text, and keep the results up to date.

A record in the results file says which weights were scored on what, and how. A revision counts as
done only while all of that still holds, so calling again costs only what is new or has changed.
"""

import inspect
import math
import re
import sys
import tempfile
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import checkpoint
from config import Parser, Reading, flag, given_flags
from core import scores, vocabulary
from core.console import StatusLine, say, warn
from core.files import FORMAT, check_writable, digest, digest_files, lock_for, locked
from devices import PRECISIONS, Machine, choose_machine, fitting_micro_batch
from errors import UserError, run_command
from hf import hub, layouts
from model import GPT
from scoring import curves, plots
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
from scoring.texts import EvalText, RunValidation, Sources

BLOCKS = 256  # sums kept in a record; errors and paired differences come from them


@dataclass(frozen=True)
class Scoring(Reading):
    data: tuple[str, ...] = flag(
        (), "what to score on (default: a run's validation data)", group="text"
    )
    name: str = flag("", "what the results call this text (default: --data)")
    max_tokens: int = flag(0, "score a seeded sample of about this size (0: all)")
    seed: int = flag(0, "picks that sample")
    context: int = flag(0, "tokens in a window (0: the model's context)")
    stride: int = flag(0, "start a window every N tokens, so that they overlap (0: the context)")
    start_token: bool = flag(True, "open each row, and the text, with the start token")
    end_token: bool = flag(True, "score the end token of each row and document")
    revisions: tuple[str, ...] = flag((), "score only these", group="revisions")
    every: int = flag(1, "score every Nth revision, and the last", least=1)
    allow_changed_code: bool = flag(False, "use the weights although the model's code has changed")
    device: str = flag("auto", "cuda, mps or cpu", group="machine")
    precision: str = flag("fp32", "16 bits are faster and less exact", choices=list(PRECISIONS))
    micro_batch: int = flag(0, "windows computed at once (0: as many as fit)")


def _find_revisions(model: str, scoring: Scoring) -> tuple[str, dict[str, str]]:
    """The model's name in the results, and where each chosen revision is, in natural order."""
    if checkpoint.is_hub_id(model):
        name, revision = hub.parse(model)
        listed = [revision] if "@" in model else scoring.revisions or hub.revisions(name)
        found = {revision: f"{name}@{revision}" for revision in listed}
    else:
        folder, name = Path(model), Path(model).as_posix()
        if (folder / "config.json").is_file():
            step = re.fullmatch(r"step-0*(\d+)", folder.name)
            found = {step[1] if step else "main": model}
        elif folder.is_dir() and (steps := checkpoint.checkpoints(folder)):
            found = {str(step): str(path) for step, path in steps.items()}
        else:
            raise UserError(f"{model} is not a run, a checkpoint or a Hub id (OWNER/NAME)")
    if unknown := set(scoring.revisions) - found.keys():
        raise UserError(f"{model} has no revision {min(unknown)}; it has {', '.join(found)}")
    ordered = natural_order(set(scoring.revisions or found))
    return name, {r: found[r] for r in [*ordered[:: scoring.every], ordered[-1]]}


def _identify(location: str) -> dict[str, Any]:
    """What tells this revision from any other, found without loading or downloading it."""
    if checkpoint.is_hub_id(location):
        return {"commit": hub.commit_of(location)}
    folder = Path(location)
    described = [folder / name for name in ["config.json", *vocabulary.FILES]]
    return {"files": digest_files([*layouts.weight_files(folder), *filter(Path.exists, described)])}


def score(
    location: str, text: EvalText, scoring: Scoring, machine: Machine, cache_dir: Path | None
) -> Record:
    loaded = checkpoint.load(location, cache_dir, scoring.allow_changed_code)
    model, context = loaded.model, scoring.context or loaded.model.config.context
    if context > model.config.context:
        raise UserError(f"--context {context} is beyond the model's {model.config.context}")
    if scoring.stride > context:
        raise UserError(f"--stride {scoring.stride} would skip text; the context is {context}")
    dataset, all_completions = text.dataset(loaded, context, scoring.stride, scoring.start_token)
    weights = hash_weights(model)
    size = scoring.micro_batch or fitting_micro_batch(model, machine)
    with StatusLine() as status:
        sums = scores.block_sums(
            model.to(machine.device), loaded.tokenizer, dataset, machine, size,
            blocks=min(BLOCKS, len(dataset)),
            tick=lambda done: status.show(f"{location}  {done:.0%}", done),
            end_token=scoring.end_token,
        )  # fmt: skip
    losses, tokens, total = sums[:, scores.LOSS], sums[:, scores.TOKENS], sums.sum(axis=0)
    if not tokens.sum():
        raise UserError("no target is left to score without the start or end token")
    if not math.isfinite(losses.sum()):
        raise UserError("its loss is not finite")
    record = {
        "format": FORMAT,
        **scores.means(sums),
        "stderr": standard_error(losses, tokens),
        "tokens": int(tokens.sum()),
        "bytes": int(total[scores.BYTES]),
        "context": context,
        "passages": text.passages,
        "weights": weights,
        "tokenizer": loaded.tokenizer.fingerprint,
        "block_losses": losses.round(5).tolist(),
        "block_tokens": tokens.astype(int).tolist(),
    }
    if all_completions:
        record["exact_match"] = total[scores.EXACT] / total[scores.EXAMPLES]
    return record


def update(
    model: str, text: EvalText, scoring: Scoring, results: Results, machine: Machine
) -> tuple[Curve, bool]:
    """Score what is new of one model and print its table. Also says if all revisions were whole."""
    name, revisions = _find_revisions(model, scoring)
    protocol = {
        "data": text.fingerprint,
        "max_tokens": scoring.max_tokens,
        "seed": scoring.seed if scoring.max_tokens else None,
        "context": scoring.context or None,
        "stride": scoring.stride or None,
        "precision": scoring.precision,
    }
    if scoring.stride and scoring.max_tokens:
        protocol["max_tokens_counts"] = "targets"
    protocol |= {n: False for n in ("start_token", "end_token") if not getattr(scoring, n)}
    text.passages = text.passages or results.passages(protocol)
    if scoring.allow_changed_code:  # such scores must never pass for those of the weights' own code
        protocol["code"] = digest(Path(inspect.getfile(GPT)).read_text("utf-8"))
    set_name = scoring.name or " ".join(scoring.data) or "validation"
    current: Curve = {}
    pruned = 0
    for revision, location in revisions.items():
        # Many revisions would fill the Hub's cache folder, so each is deleted once it is scored.
        try:
            keep_files = (
                revision == "main" or not checkpoint.is_hub_id(model) or hub.is_cached(location)
            )
            identity = _identify(location) | {"protocol": protocol}
            record = results.find(name, set_name, revision, identity)
            if not record:
                if results.get(name, set_name, revision):
                    say(f"{location}: the files, text or protocol changed; scoring again")
                with nullcontext() if keep_files else tempfile.TemporaryDirectory() as cache_dir:
                    record = score(
                        location, text, scoring, machine, Path(cache_dir) if cache_dir else None
                    )
                record |= identity
                say(f"{location}: loss {record['loss']:.4f}")
        except (UserError, OSError) as error:
            if checkpoint.is_hub_id(model) or Path(location).exists():
                say(f"error: cannot score {location}: {error}")
            else:
                say(f"{location} has been pruned meanwhile")
                pruned += 1
            continue
        results.put(name, set_name, revision, record)
        current[revision] = record
        if twin := results.twin(name, set_name, revision):
            warn(f"{name}: revisions {twin} and {revision} have identical weights")
    if pruned == len(revisions):  # a run is training, and has newer ones by now
        return update(model, text, scoring, results, machine)
    if current:
        print(f"{name} on {set_name}\n{table(current)}\n", flush=True)
    return current, len(current) + pruned == len(revisions)


def main(argv: Sequence[str] | None = None) -> None:
    parser = Parser(__doc__)
    parser.add_argument(
        "models", nargs="*", metavar="MODEL",
        help="runs, checkpoints, Hub ids (ID@REVISION for one), or a metrics.jsonl to plot",
    )  # fmt: skip
    parser.add_argument(
        "--out", type=Path, default=Path("results.json"), help="(default: results.json)"
    )
    parser.add_argument(
        "--plot", type=Path, metavar="FILE", help="draw all curves, as in curves.png"
    )
    parser.add_flags(Scoring)
    args = parser.parse_args(argv)
    scoring = Scoring(**given_flags(args, Scoring))
    logs = [Path(model) for model in args.models if model.lower().endswith(".jsonl")]
    models = [model for model in args.models if Path(model) not in logs]
    if not args.plot and (logs or not models):
        parser.error("give a MODEL, and its text with --data; a metrics.jsonl goes with --plot")
    if args.plot:
        plots.check(args.plot)
    if models:
        check_writable(args.out)
    machine, failed = choose_machine(scoring.device, scoring.precision), []
    with locked(lock_for(args.out), f"another process is writing {args.out}; choose another --out"):
        results, found = Results(args.out), {}
        shared = Sources(scoring.data, scoring, scoring.seed, results) if scoring.data else None
        for model in models:
            try:
                text = shared or RunValidation(model, scoring.max_tokens, scoring.seed)
                found[model], whole = update(model, text, scoring, results, machine)
                if not whole:
                    failed.append(model)
            except UserError as error:
                say(f"error: {error}")
                failed.append(model)
    scored = [model for model in found if found[model]]
    for model in scored[1:]:
        print(f"{model} minus {scored[0]}\n{comparison(found[scored[0]], found[model])}\n")
    if len(scored) > 1:
        print(
            "The error is the text's alone. Another seed often moves a loss by more: see sweep.py"
        )
    if args.plot and (results.models or logs or not failed):
        curves.revisions(results, logs, args.plot)
    if failed:
        sys.exit(1)


if __name__ == "__main__":
    run_command(main)
