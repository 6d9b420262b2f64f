"""results.json: a record for each model, evaluation set and revision, and its table."""

import hashlib
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from core.console import columns
from core.files import check_format, read_json, write_text
from errors import UserError
from model import GPT

Record = dict[str, Any]
Curve = dict[str, Record]  # by revision


def natural_order(revisions: Iterable[str]) -> list[str]:
    """Numbers compare as numbers: 2 before 10, step900 before step1000, 2.9.0 before 2.14.0."""

    def key(revision: str) -> list[Any]:
        parts = re.split(r"(\d+)", revision)
        return [revision == "main", [int(p) if i % 2 else p for i, p in enumerate(parts)], revision]

    return sorted(revisions, key=key)


class Results:
    """An entry may also be a plain list of losses, as older scripts wrote. Those are kept."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.models = read_json(path) if path.exists() else {}
        try:
            for _, _, curve in self.curves():
                for record in curve.values():
                    if "losses" not in record:
                        check_format(record, path)
        except (AttributeError, TypeError, ValueError) as error:
            raise UserError(f"{path} is not a file of results; choose another --out") from error

    def curves(self) -> Iterator[tuple[str, str, Curve]]:
        for model, sets in self.models.items():
            for name, entries in sets.items():
                curve = {r: _as_record(entries[r]) for r in natural_order(entries) if entries[r]}
                yield model, name, curve

    def get(self, model: str, name: str, revision: str) -> Record:
        entry = self.models.get(model, {}).get(name, {}).get(revision)
        return _as_record(entry) if entry else {}

    def find(self, model: str, name: str, revision: str, identity: dict[str, Any]) -> Record:
        """The record of just these files under just this protocol, current or set aside."""
        current = self.get(model, name, revision)
        known = [current, *current.get("earlier", [])]
        return next((record for record in known if identity.items() <= record.items()), {})

    def put(self, model: str, name: str, revision: str, record: Record) -> None:
        """A record of another protocol is set aside in `earlier`: a quick look costs no results."""
        before = dict(self.get(model, name, revision))
        if record == before:
            return
        known = [*before.pop("earlier", []), before]
        if earlier := [r for r in known if r and r.get("protocol") != record["protocol"]]:
            record = record | {"earlier": earlier}
        self.models.setdefault(model, {}).setdefault(name, {})[revision] = record
        write_text(self.path, json.dumps(self.models, ensure_ascii=False) + "\n")

    def twin(self, model: str, name: str, revision: str) -> str | None:
        """An earlier revision with the same weights."""
        weights = self.get(model, name, revision)["weights"]
        entries = self.models[model][name]
        first = natural_order(
            r for r in entries if self.get(model, name, r).get("weights") == weights
        )[0]
        return None if first == revision else first

    def records(self) -> Iterator[Record]:
        """All that say how they were scored, current or set aside."""
        for _, _, curve in self.curves():
            for current in curve.values():
                yield from (r for r in [current, *current.get("earlier", [])] if "protocol" in r)

    def passages(self, protocol: dict[str, Any]) -> int | None:
        """How many passages an earlier call drew for this sample."""
        sample = {key: protocol[key] for key in ("data", "max_tokens", "seed")}
        alike = (r for r in self.records() if sample.items() <= r["protocol"].items())
        return next((record["passages"] for record in alike), None)


def _as_record(entry: Any) -> Record:
    return entry if isinstance(entry, dict) else {"loss": float(np.mean(entry)), "losses": entry}


def change(before: Record, after: Record) -> tuple[float, float | None] | None:
    """The change in loss and its paired error; None unless both saw the very same tokens."""
    if any(before[key] != after[key] for key in ("protocol", "tokenizer", "block_tokens")):
        return None
    differences = np.array(after["block_losses"]) - before["block_losses"]
    error = standard_error(differences, np.array(after["block_tokens"]))
    return after["loss"] - before["loss"], error


def _with_error(text: str, error: float | None) -> str:
    return text if error is None else f"{text} ± {error:.4f}"


def _verdict(before: Record, after: Record) -> tuple[str, str] | None:
    if not (paired := change(before, after)):
        return None
    difference, error = paired
    clear = error is not None and abs(difference) > 2 * error
    word = "worse" if difference > 0 else "better"
    return _with_error(f"{difference:+.4f}", error), word if clear else ""


def table(curve: Curve) -> str:
    rows, before = [], None
    for revision, record in curve.items():
        row = {"revision": revision, "loss": _with_error(f"{record['loss']:.4f}", record["stderr"])}
        row["change"], row[""] = (_verdict(before, record) if before else None) or ("", "")
        row["perplexity"] = f"{record['perplexity']:.5g}"
        row["bits/byte"] = f"{record['bits_per_byte']:.4f}"
        row |= {
            key: f"{record[key]:.2%}" for key in ("top1", "top5", "exact_match") if key in record
        }
        rows.append(row | {"tokens": f"{record['tokens']:,}"})
        before = record
    return columns(rows)


def comparison(first: Curve, other: Curve) -> str:
    """Another model minus the first: at each revision that both have, and at the last of each.
    It gives no verdict, since two runs also differ by their seeds."""
    pairs = [(r, r) for r in other if r in first] + [(list(first)[-1], list(other)[-1])]
    rows = []
    for one, two in dict.fromkeys(pairs):
        before, after = first[one], other[two]
        by_bytes = f"{after['bits_per_byte'] - before['bits_per_byte']:+.4f}"
        loss, _ = _verdict(before, after) or ("not paired: other tokens or text", "")
        by_bytes *= before["protocol"] == after["protocol"]
        revisions = two if one == two else f"{two} - {one}"
        rows.append({"revision": revisions, "loss": loss, "bits/byte": by_bytes})
    return columns(rows)


def hash_weights(model: GPT) -> str:
    """Of the numbers themselves, so that it does not matter how a file spelled them."""
    content = hashlib.sha256()
    for tensor in model.state_dict().values():
        content.update(tensor.numpy().data)
    return content.hexdigest()


def standard_error(losses: np.ndarray, tokens: np.ndarray) -> float | None:
    """The error of sum(losses) / sum(tokens), from how much the blocks disagree.

    Neighbouring tokens are far from independent; long blocks nearly are. Given the blocks'
    differences between two models, this is the paired error, in which the text's own ups and downs
    have cancelled.
    """
    n = len(losses)
    if n < 2:
        return None
    residuals = losses - tokens * losses.sum() / tokens.sum()
    return float(np.sqrt(n / (n - 1) * (residuals**2).sum()) / tokens.sum())
