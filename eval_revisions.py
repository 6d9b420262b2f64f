"""Score every revision of some models on the same text, and keep the results up to date.

A record in the results file says which weights were scored on what, and how. A revision counts as
done only while all of that still holds, so calling again costs only what is new or has changed.
"""

import math
import re
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import checkpoint
from checkpoint import is_hub_id
from config import Parser, flag, given_flags
from core import scores, vocabulary
from core.console import StatusLine, say, warn
from core.files import FORMAT, check_writable, digest_files, lock_for, locked, read_json
from devices import PRECISIONS, Machine, choose_machine
from errors import UserError, run_command
from hf import causal, hub, layouts
from scoring import curves, plots, texts
from scoring.results import (
    Curve,
    Record,
    Results,
    comparison,
    hash_weights,
    natural_order,
    standard_error,
    summary,
    table,
)
from scoring.texts import Text
from tokenizer import Tokenizer

BLOCKS = 256  # sums kept in a record; errors and paired differences come from them
STEP = re.compile(r"(?:step|checkpoint)-0*(\d+)")  # our folders, and those of a Trainer
TOKENIZER_FILES = ["tokenizer.json", "merges.txt", "tokenizer.model", "tokenizer_config.json"]


@dataclass(frozen=True)
class Scoring(texts.Choice):
    revisions: tuple[str, ...] = flag((), "score only these", group="revisions")
    every: int = flag(1, "score every Nth revision, and the last", least=1)
    allow_changed_code: bool = flag(False, "use the weights although the model's code has changed")
    trust_remote_code: bool = flag(False, "run the code that comes with a model")
    tokenizer: str = flag("", "gpt2, a folder or a Hub id, for checkpoints that have none")
    out: Path = flag(Path("results.json"), "the file of results", group="results")
    plot: Path | None = flag(None, "draw all its curves into this file, as in curves.png")
    device: str = flag("auto", "cuda, mps or cpu", group="machine")
    precision: str = flag("fp32", "16 bits are faster and less exact", choices=list(PRECISIONS))
    micro_batch: int = flag(0, "windows computed at once (0: as many as fit)")


def with_siblings(models: Sequence[str]) -> list[list[str]]:
    """Checkpoints of one folder, as from out/checkpoint-*, make one curve."""
    groups: dict[object, list[str]] = {}
    for model in dict.fromkeys(models):
        is_step = STEP.fullmatch(Path(model).name) and Path(model).is_dir()
        groups.setdefault(Path(model).parent if is_step else model, []).append(model)
    return list(groups.values())


def find_revisions(given: Sequence[str], scoring: Scoring) -> tuple[str, dict[str, str]]:
    """The model's name in the results, and where each chosen revision is, in natural order."""
    model, folder = given[0], Path(given[0])
    name = (folder.parent if len(given) > 1 else folder).as_posix()
    if is_hub_id(model):
        name, revision = hub.parse(model)
        listed = [revision] if "@" in model else scoring.revisions or hub.revisions(name)
        found = {revision: f"{name}@{revision}" for revision in listed}
    else:
        paths = [*map(Path, given), *folder.glob("*-*")]
        found = {m[1]: str(p) for p in paths if (m := STEP.fullmatch(p.name)) and p.is_dir()}
        # A Trainer's final model lies beside its checkpoints, and mostly repeats the last.
        if (folder / "config.json").is_file() and not STEP.fullmatch(folder.name):
            last = [found[step] for step in natural_order(found)[-1:]]
            if not last or _weights_digest(last[0]) != _weights_digest(model):
                found["main"] = model
    if not found:
        raise UserError(f"{model} is not a run, a checkpoint or a Hub id (OWNER/NAME)")
    if unknown := scoring.revisions - found.keys():
        raise UserError(f"{model} has no revision {min(unknown)}; it has {', '.join(found)}")
    ordered = natural_order(scoring.revisions or found)
    return name, {r: found[r] for r in [*ordered[:: scoring.every], ordered[-1]]}


def _weights_digest(folder: str) -> str:
    return digest_files(layouts.weight_files(Path(folder)))


def find_tokenizer(location: str, scoring: Scoring) -> str:
    """The revision's own; or else --tokenizer; or else that of `main` or the folder around."""

    def has_one(name: str) -> bool:
        if is_hub_id(name):
            return hub.has_any(name, TOKENIZER_FILES)
        return any(Path(name, file).exists() for file in TOKENIZER_FILES)

    if has_one(location):
        return location
    if scoring.tokenizer:
        return {"gpt2": "openai-community/gpt2"}.get(scoring.tokenizer, scoring.tokenizer)
    around = (
        hub.parse(location)[0] if is_hub_id(location) else str(Path(location).absolute().parent)
    )
    if not has_one(around):
        raise UserError("it has no tokenizer files; give --tokenizer")
    say(f"{location} has no tokenizer files; using those of {around}")
    return around


def load(location: str, cache: Path | None, scoring: Scoring) -> tuple[Any, Tokenizer]:
    """With our GPT if that can load it, and else through `transformers`."""
    tokenizer = find_tokenizer(location, scoring)
    folder = hub.download_config(location) if is_hub_id(location) else Path(location)
    if not (scoring.trust_remote_code and "auto_map" in read_json(folder / "config.json")):
        try:
            loaded = checkpoint.load(location, cache, scoring.allow_changed_code, tokenizer)
            return loaded.model, loaded.tokenizer
        except UserError as error:
            if (folder / checkpoint.INFO).exists():  # it is ours
                raise
            say(f"{error}; trying `transformers`")
    return causal.load(location, tokenizer, cache, scoring.trust_remote_code)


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
    if text.sample_bytes:
        protocol["sample_bytes"] = text.sample_bytes
    for name in "start_token", "end_token", "allow_changed_code", "trust_remote_code", "tokenizer":
        if getattr(scoring, name) != getattr(Scoring, name):  # not the default
            protocol[name] = getattr(scoring, name)
    if is_hub_id(location):
        return {"commit": hub.download_config(location).name, "protocol": protocol}
    described = [Path(location, name) for name in ["config.json", *vocabulary.FILES]]
    described += sorted(Path(location).glob("*.py"))
    files = [*layouts.weight_files(Path(location)), *filter(Path.exists, described)]
    return {"files": digest_files(files), "protocol": protocol}


def score(location: str, text: Text, scoring: Scoring, machine: Machine) -> Record:
    # Many revisions would fill the Hub's cache folder, so all but main go into a temporary one.
    keep = not is_hub_id(location) or location.endswith("@main") or hub.is_cached(location)
    with tempfile.TemporaryDirectory() as cache:
        model, tokenizer = load(location, None if keep else Path(cache), scoring)
    context = min(scoring.context or model.config.context, model.config.context)
    model.config = replace(model.config, context=context)  # so that enough windows go at once
    if scoring.stride > context:
        raise UserError(f"--stride {scoring.stride} would skip text; the context is {context}")
    width = model.config.condition_width
    dataset, all_completions = texts.examples(text, scoring, tokenizer, context, width)
    weights, their_bytes = hash_weights(model), 0
    if isinstance(tokenizer, causal.TheirTokenizer):
        dataset, their_bytes = tokenizer.unpack(dataset)

    with StatusLine() as status:
        sums = scores.block_sums(
            model.to(machine.device), tokenizer, dataset, machine,
            batcher=scores.scoring_batcher(model, machine, scoring.micro_batch),
            blocks=min(BLOCKS, len(dataset)),
            tick=lambda done: status.show(f"{location}  {done:.0%}", done),
            end_token=scoring.end_token,
        )  # fmt: skip
    sums[0, scores.BYTES] += their_bytes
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
    given: list[str],
    text: Text,
    scoring: Scoring,
    results: Results,
    machine: Machine,
    failed: list[str],
) -> dict[str, Curve]:
    """Score what is new of one model, and print its table. A broken revision goes into `failed`."""
    name, revisions = find_revisions(given, scoring)
    set_name = scoring.name or " ".join(scoring.data) or "validation"
    curve: Curve = {}
    by_weights: dict[str, str] = {}
    for revision, location in revisions.items():
        try:
            identity = identify(location, text, scoring)
            for record in [*results.get(name, set_name, revision), *results.stored]:
                # Nothing tells one change of the code from another, so those scores never serve.
                if identity.items() <= record.items() and not scoring.allow_changed_code:
                    break
            else:
                record = score(location, text, scoring, machine) | identity
        except (UserError, OSError) as error:
            if is_hub_id(location) or Path(location).exists():
                say(f"error: cannot score {location}: {error}")
                failed.append(location)
            else:
                say(f"{location} has been pruned meanwhile")
            continue
        results.put(name, set_name, revision, record)
        curve[revision] = record
        if (twin := by_weights.setdefault(record["weights"], revision)) != revision:
            warn(f"{name}: revisions {twin} and {revision} have identical weights")
    if not curve:
        return {}
    print(f"{name} on {set_name}\n{table(curve)}\n", flush=True)
    return {given[0] if len(given) == 1 else name: curve}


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
        for given in with_siblings(models):
            try:
                text = shared or texts.held_out_by(given[0])
                scored |= update(given, text, scoring, results, machine, failed)
            except UserError as error:
                say(f"error: {error}")
                failed += given
    if len(scored) > 1:
        first, *others = scored
        for model in others:
            if paired := comparison(scored[first], scored[model]):
                print(f"{model} minus {first}\n{paired}\n")
        print(summary(scored))
    if scoring.plot:
        curves.revisions(results, list(map(Path, logs)), scoring.plot)
    if failed:
        sys.exit(1)


if __name__ == "__main__":
    run_command(main)
