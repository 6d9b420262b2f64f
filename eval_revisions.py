"""Score every revision of some models on the same text, and keep the results up to date.

A revision is a model as it was at one point of its training: a run's checkpoint, or a tag of a Hub
repository. Scored on the same held-out text, the revisions show how the model learnt. So we

    list      the revisions, in the order of their steps,
    load      each in turn,
    score     it: the mean cross-entropy of its predictions, and
    compare   it with the one before, with a standard error that tells a change from noise.

The text is cut into windows as in data.py, and the losses of all their targets are summed. Then

    loss = sum / tokens       perplexity = exp(loss)       bits per byte = sum / ln(2) / bytes

Only bits per byte can be compared between models with different tokenizers.
"""

import math
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch.nn.functional as F

import checkpoint
from checkpoint import is_hub_id
from data import Dataset
from devices import Machine, choose_machine
from errors import UserError, run_command
from hf import causal, hub
from scoring import curves, plots, texts
from scoring.results import (
    Curve,
    Difference,
    Record,
    Results,
    comparison,
    hash_weights,
    natural_order,
    summary,
    table,
)
from scoring.revisions import Scoring, identify, saved_steps, with_siblings
from scoring.texts import Text
from support.console import StatusLine, say, warn
from support.files import FORMAT, check_writable, lock_for, locked, read_json
from support.flags import Parser, given_flags
from tokenizer import Tokenizer
from training.scores import Totals, predict, scoring_batcher

# The text is cut into this many long blocks. The spread of their losses gives the standard error.
BLOCKS = 256


def list_revisions(given: Sequence[str], scoring: Scoring) -> tuple[str, dict[str, str]]:
    """The model's name, and where each revision is. `given` is one model, or several checkpoints
    of one. The order is by number, since by the alphabet step 1000 would come before step 200."""
    model, folder = given[0], Path(given[0])
    if is_hub_id(model):
        name, revision = hub.parse(model)
        listed = [revision] if "@" in model else scoring.revisions or hub.revisions(name)
        found = {revision: f"{name}@{revision}" for revision in listed}
    else:
        name = (folder.parent if len(given) > 1 else folder).as_posix()
        found = saved_steps(given)
    if unknown := scoring.revisions - found.keys():
        raise UserError(f"{model} has no revision {min(unknown)}; it has {', '.join(found)}")
    ordered = natural_order(scoring.revisions or found)
    return name, {r: found[r] for r in [*ordered[:: scoring.every], ordered[-1]]}


def load(location: str, cache: Path | None, scoring: Scoring) -> tuple[Any, Tokenizer]:
    """A revision's model and tokenizer: our GPT if that can load it, else `transformers`' model."""
    preferred = "openai-community/gpt2" if scoring.tokenizer == "gpt2" else scoring.tokenizer
    tokenizer = checkpoint.find_tokenizer(location, preferred)
    folder = hub.download_config(location) if is_hub_id(location) else Path(location)
    if not (scoring.trust_remote_code and "auto_map" in read_json(folder / "config.json")):
        try:
            loaded = checkpoint.load(location, cache, scoring.allow_changed_code, tokenizer)
            return loaded.model, loaded.tokenizer
        except UserError as error:
            if (folder / checkpoint.INFO).exists():  # it is ours, so nobody else can do better
                raise
            say(f"scoring through `transformers`, since {error}")
    return causal.load(location, tokenizer, cache, scoring.trust_remote_code)


def score(
    model: Any, tokenizer: Tokenizer, windows: Dataset, scoring: Scoring, machine: Machine
) -> Totals:
    """The loss of each target, -log(the probability that the model gave it), summed by window.
    The mean comes last, so that every token counts the same, whatever its window or its batch."""
    totals = Totals(len(windows), tokenizer, scoring.end_token)
    batcher = scoring_batcher(model.to(machine.device), machine, scoring.micro_batch)
    with machine.evaluating(model), StatusLine() as status:  # no dropout, and no gradients
        # `predict` runs the model, and gives its logits (n, V) for n targets at a time.
        chunks = predict(model, windows, batcher, machine, status.percent("scoring"))
        for logits, targets, window_numbers in chunks:
            losses = F.cross_entropy(logits, targets, reduction="none")
            totals.add(losses, logits, targets, window_numbers)  # it also counts right guesses
    return totals


def standard_error(losses: np.ndarray, tokens: np.ndarray) -> float | None:
    """How far the mean loss would move on other text of this kind, given each block's total loss
    and its number of tokens. Neighbouring tokens are far from independent, so the spread of single
    tokens would promise too small an error. Long blocks are nearly independent."""
    if len(losses) < 2:
        return None
    mean = losses.sum() / tokens.sum()
    residuals = losses - mean * tokens  # how much harder than expected each block was
    return residuals.std(ddof=1) * len(losses) ** 0.5 / tokens.sum()


def compare(before: Record, after: Record) -> Difference | None:
    """The change in loss and its standard error, if both were scored on the same tokens. The test
    is paired: a hard block is hard for both, so subtracting block by block cancels most noise."""
    same_tokens = all(before.get(key) == after[key] for key in ("tokenizer", "block_tokens"))
    if not same_tokens or before["protocol"]["data"] != after["protocol"]["data"]:
        return None
    by_block = np.subtract(after["block_losses"], before["block_losses"])
    error = standard_error(by_block, np.array(after["block_tokens"]))
    return after["loss"] - before["loss"], error


# That was the idea. The rest keeps each revision's result as a record, so it is scored only once.


def make_record(location: str, text: Text, scoring: Scoring, machine: Machine) -> Record:
    # Many revisions would fill the Hub's cache folder, so all but main go into a temporary one.
    keep = not is_hub_id(location) or location.endswith("@main") or hub.is_cached(location)
    with tempfile.TemporaryDirectory() as cache:
        model, tokenizer = load(location, None if keep else Path(cache), scoring)
    is_theirs = isinstance(tokenizer, causal.TheirTokenizer)
    longest = model.config.context
    context = min(scoring.context or (causal.USUAL_WINDOW if is_theirs else longest), longest)
    model.config = replace(model.config, context=context)  # so that enough windows go at once
    # Llama and its like were trained with the start token first, and do far worse without it.
    opens = getattr(tokenizer, "adds_start", False) and scoring.start_token
    if scoring.stride > context - opens:
        raise UserError(f"--stride {scoring.stride} would skip text; at most {context - opens} fit")
    width = model.config.condition_width
    windows, all_completions = texts.examples(text, scoring, tokenizer, context - opens, width)
    weights, their_bytes = hash_weights(model), 0
    if isinstance(tokenizer, causal.TheirTokenizer):
        windows, their_bytes = tokenizer.unpack(windows, opens)

    totals = score(model, tokenizer, windows, scoring, machine)
    if not totals.sums["tokens"].any():
        raise UserError("there is no target to score; raise --context or --max-tokens")
    totals.sums["bytes"][0] += their_bytes
    losses, tokens = totals.in_blocks("loss", BLOCKS), totals.in_blocks("tokens", BLOCKS)
    if not math.isfinite(losses.sum()):
        raise UserError("its loss is not finite")
    record = {
        "format": FORMAT,
        **totals.means(machine),
        "stderr": standard_error(losses, tokens),
        "tokens": int(tokens.sum()),
        "bytes": int(totals.sums["bytes"].sum()),
        "context": context,
        "weights": weights,
        "tokenizer": tokenizer.fingerprint,
        "block_losses": losses.round(5).tolist(),
        "block_tokens": tokens.astype(int).tolist(),
    }
    if all_completions:
        record["exact_match"] = totals.exact_match()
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
    name, revisions = list_revisions(given, scoring)
    curve: Curve = {}
    by_weights: dict[str, str] = {}
    for revision, location in revisions.items():
        try:
            identity = identify(location, text, scoring)
            record = results.find(name, scoring.name, revision, identity)
            record = record or make_record(location, text, scoring, machine) | identity
        except (UserError, OSError) as error:
            if is_hub_id(location) or Path(location).exists():
                say(f"error: cannot score {location}: {error}")
                failed.append(location)
            else:
                say(f"{location} has been pruned meanwhile")
            continue
        results.put(name, scoring.name, revision, record)
        curve[revision] = record
        if (same := by_weights.setdefault(record["weights"], revision)) != revision:
            warn(f"{name}: revisions {same} and {revision} have identical weights")
    if not curve:
        return {}
    print(f"{name} on {scoring.name}\n{table(curve, compare)}\n", flush=True)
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
        runs = list(filter(texts.is_of_a_run, models))
        sample = scoring.max_tokens if runs != models else 0  # others must get the same sample
        for given in with_siblings(models):
            try:
                owner = given[0] if given[0] in runs or not runs else runs[0]
                text = shared or texts.held_out_by(owner, sample)
                if texts.is_trained_on(text, given[0]):
                    warn(
                        f"{given[0]} was trained on some of this text, which flatters it; "
                        f"its held-out text is --data '{given[0]}#val'"
                    )
                usual = "validation" if runs == models else f"{owner}#val"
                named = replace(scoring, name=scoring.name or " ".join(scoring.data) or usual)
                scored |= update(given, text, named, results, machine, failed)
            except UserError as error:
                say(f"error: {error}")
                failed += given
    if len(scored) > 1:
        first, *others = scored
        for model in others:
            if paired := comparison(scored[first], scored[model], compare):
                print(f"{model} minus {first}\n{paired}\n")
        print(summary(scored))
    if scoring.plot:
        curves.revisions(results, list(map(Path, logs)), scoring.plot)
    if failed:
        sys.exit(1)


if __name__ == "__main__":
    run_command(main)
