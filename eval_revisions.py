"""Score every revision of some models on the same text, and keep the results up to date.

A revision is a model as it was at one point of its training: a run's checkpoint, or a tag of a Hub
repository. Scored on the same held-out text, the revisions show how the model learnt. So we

    list      the revisions, in the order of their steps,
    score     each: the loss of every token of the text,
    sum       those losses into metrics, and
    compare   each with the one before, with a standard error that tells a change from noise.

A revision is loaded by `checkpoint.load`, or else by `transformers`. The text is cut into windows
as in data.py, so that each token after the first is a target once.
A multiple-choice question is scored in the same way, with each of its endings as the targets.

Shapes: n targets in a chunk, V tokens in the vocabulary.
"""

import math
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch.nn.functional as F

from checkpoint import is_hub_id
from data import Dataset
from devices import Machine, choose_machine
from errors import UserError, run_command
from hf import hub
from model import GPT
from scoring import curves, texts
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
from scoring.revisions import Scoring, identify, load, saved_steps, with_siblings
from scoring.texts import Question, Text
from support.console import StatusLine, say, warn
from support.files import FORMAT, check_writable, lock_for, locked
from support.flags import Parser, given_flags
from training import plots
from training.validation import count_rivals, predict, scoring_batcher

# The text is cut into this many long blocks. The spread of their losses gives the standard error.
BLOCKS = 256
TARGET = np.dtype([("id", "i4"), ("window", "i8"), ("loss", "f4"), ("rivals", "i4")])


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
    chosen = [*ordered[:: scoring.every], ordered[-1]]  # every nth, and the last
    return name, {revision: found[revision] for revision in chosen}


def score(model: GPT, windows: Dataset, machine: Machine, micro_batch: int) -> np.ndarray:
    """A table with a row for each target: its `id`; the number of its `window`; its `loss`, which
    is -ln(the probability that the model gave it); and its `rivals`, the number of other tokens
    that the model found at least as likely."""
    batcher = scoring_batcher(model.to(machine.device), machine, micro_batch)
    chunks = []
    with machine.evaluating(model), StatusLine() as status:  # no dropout, and no gradients
        progress = status.percent("scoring")
        # `predict` runs the model. It gives the logits (n, V) for n targets at a time.
        for logits, ids, window in predict(model, windows, batcher, machine, progress):
            chunk = np.empty(len(ids), TARGET)
            chunk["id"] = ids.cpu().numpy()
            chunk["window"] = window
            chunk["loss"] = F.cross_entropy(logits, ids, reduction="none").cpu().numpy()
            chunk["rivals"] = count_rivals(logits, ids)
            chunks.append(chunk)
    return np.concatenate(chunks)


def metrics(targets: np.ndarray, n_bytes: int, n_windows: int) -> Record:
    """The scores of targets that spell `n_bytes` of text, `tokenizer.byte_lengths[id]` each. Losses
    are summed first and divided last, so every token counts the same, whatever its window."""
    nats = targets["loss"].sum(dtype=float)
    loss = nats / len(targets)
    block = targets["window"] * min(BLOCKS, n_windows) // n_windows
    block_losses, block_tokens = np.bincount(block, targets["loss"]), np.bincount(block)
    return {
        "loss": loss,
        # The model is as unsure as if it had to guess among this many tokens.
        "perplexity": math.exp(min(loss, 700)),  # beyond 700, a float overflows
        # Unlike a token, a byte is the same for every model, so this compares across tokenizers.
        "bits_per_byte": nats / math.log(2) / max(n_bytes, 1),
        "top1": np.mean(targets["rivals"] < 1),
        "top5": np.mean(targets["rivals"] < 5),
        "stderr": standard_error(block_losses, block_tokens),
        "tokens": len(targets),
        "bytes": n_bytes,
        "block_losses": block_losses.round(5).tolist(),
        "block_tokens": block_tokens.tolist(),
    }


def standard_error(sums: np.ndarray, counts: np.ndarray) -> float | None:
    """How far a mean would move on other text of this kind, given each block's sum and its number
    of values. Neighbouring tokens are far from independent, so the spread of single tokens would
    promise too small an error. Long blocks are nearly independent."""
    if len(sums) < 2:
        return None
    mean = sums.sum() / counts.sum()
    residuals = sums - mean * counts  # how much harder than expected each block was
    return residuals.std(ddof=1) * len(sums) ** 0.5 / counts.sum()


def compare(before: Record, after: Record) -> Difference | None:
    """The change in loss and its standard error, if both were scored on the same tokens. The test
    is paired: a hard block is hard for both, so subtracting block by block cancels most noise."""
    same_tokens = all(before.get(key) == after[key] for key in ("tokenizer", "block_tokens"))
    if not same_tokens or before["protocol"]["data"] != after["protocol"]["data"]:
        return None
    by_block = np.subtract(after["block_losses"], before["block_losses"])
    error = standard_error(by_block, np.array(after["block_tokens"]))
    return after["loss"] - before["loss"], error


def accuracies(questions: Sequence[Question], nats: Iterator[float]) -> Record:
    """Multiple choice, given the summed loss of each ending in turn. The model's answer is the
    ending with the lowest loss. That favours short ones, so `acc_norm` takes the loss for each
    character instead."""
    is_right: dict[str, list[bool]] = {"acc": [], "acc_norm": []}
    for _, endings, label in questions:
        losses = np.array([next(nats) for _ in endings])
        characters = [len(ending) or 1e-9 for ending in endings]
        is_right["acc"].append(losses.argmin() == label)
        is_right["acc_norm"].append((losses / characters).argmin() == label)
    record: Record = {"questions": len(questions)}
    for name, answers in is_right.items():
        record[name] = np.mean(answers)
        record[f"{name}_stderr"] = standard_error(np.array(answers), np.ones(len(answers)))
    return record


def exact_match(targets: np.ndarray, is_end: np.ndarray, n_windows: int) -> float:
    """The fraction of completions that greedy decoding would reproduce. The end token need not be
    right, but a completion that was cut before it cannot match."""
    whole = set(targets["window"][is_end])
    wrong = set(targets["window"][~is_end & (targets["rivals"] > 0)])
    return len(whole - wrong) / n_windows


# That was the idea. The rest keeps each revision's result as a record, so it is scored only once.


def make_record(location: str, text: Text, scoring: Scoring, machine: Machine) -> Record:
    model, tokenizer, opens = load(location, scoring)
    record: Record = {
        "format": FORMAT,
        "context": model.config.context,
        "weights": hash_weights(model),
        "tokenizer": tokenizer.fingerprint,
    }
    test = texts.test_set(text, scoring, tokenizer, model.config, opens)
    targets = score(model, test.windows, machine, scoring.micro_batch)
    if not np.isfinite(targets["loss"]).all():
        raise UserError("its loss is not finite")
    if text.questions:
        ending = test.endings[targets["window"]]
        record |= accuracies(text.questions, iter(np.bincount(ending, targets["loss"])))
        is_right = [n == q.label for q in text.questions for n in range(len(q.endings))]
        targets = targets[np.take(is_right, ending)]  # the other scores are the right endings'
    lengths = tokenizer.byte_lengths[targets["id"]]
    is_end = lengths == 0  # it spells no text
    if test.all_completions:
        record["exact_match"] = exact_match(targets, is_end, len(test.windows))
    if not scoring.end_token:
        targets = targets[~is_end]
    if not len(targets):
        raise UserError(texts.NO_TARGET)
    record |= metrics(targets, round(lengths.sum() * test.byte_scale), len(test.windows))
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
            record = (
                results.find(identity) or make_record(location, text, scoring, machine) | identity
            )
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
        data = texts.given(scoring) if scoring.data else None
        for given in with_siblings(models):
            model = given[0]
            try:
                if data:
                    name, text = " ".join(scoring.data), data
                else:
                    name, text = texts.held_out_for(model, models, scoring)
                if text.sources and texts.is_trained_on(text, model):
                    warn(
                        f"{model} was trained on some of this text, which flatters it; "
                        f"its held-out text is --data '{model}#val'"
                    )
                named = replace(scoring, name=scoring.name or name)
                scored |= update(given, text, named, results, machine, failed)
            except UserError as error:
                say(f"error: {error}")
                failed += given
    if len(scored) > 1:
        print(summary(scored))
        first, *others = scored
        for model in others:
            if paired := comparison(scored[first], scored[model], compare):
                print(f"\n{model} minus {first}\n{paired}")
    if scoring.plot:
        drawn = results.curves() if models or not logs else []
        curves.revisions(drawn, list(map(Path, logs)), scoring.plot)
        say(f"drew {scoring.plot}")
    if failed:
        sys.exit(1)


if __name__ == "__main__":
    run_command(main)
