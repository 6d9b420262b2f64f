"""results.json: a record for each model, evaluation set and revision, and its tables."""

import hashlib
import json
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from errors import UserError
from support.console import columns
from support.files import check_format, read_json, write_text

Record = dict[str, Any]
Curve = dict[str, Record]  # by revision
Difference = tuple[float, float | None]  # a change in loss, and its standard error
Compare = Callable[[Record, Record], Difference | None]
ACCURACIES = ["acc", "acc_norm"]  # of a multiple-choice test


def natural_order(revisions: Iterable[str]) -> list[str]:
    """Numbers compare as numbers: 2 before 10, step900 before step1000, 2.9.0 before 2.14.0."""

    def key(revision: str) -> tuple[bool, str]:
        return revision == "main", re.sub(r"\d+", lambda number: number[0].zfill(20), revision)

    return sorted(revisions, key=key)


class Results:
    """An entry may also be a plain list of losses, as other scripts write. Those are kept."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.models = read_json(path) if path.exists() else {}
        try:
            # Each record that the file had, current or set aside.
            self.stored = [
                record
                for _, _, curve in self.curves()
                for current in curve.values()
                for record in _unfold(current)
                if "losses" not in record and "protocol" in check_format(record, path)
            ]
        except (AttributeError, TypeError, ValueError) as error:
            raise UserError(f"{path} is not a file of results; choose another --out") from error

    def curves(self) -> Iterator[tuple[str, str, Curve]]:
        for model, sets in self.models.items():
            for name, entries in sets.items():
                curve = {r: _as_record(entries[r]) for r in natural_order(entries) if entries[r]}
                yield model, name, curve

    def find(self, identity: Record) -> Record | None:
        """A record of these weights under this protocol, under whatever name."""
        if "allow_changed_code" in identity["protocol"]:  # nothing tells one edit from another
            return None
        return next((record for record in self.stored if identity.items() <= record.items()), None)

    def put(self, model: str, name: str, revision: str, record: Record) -> None:
        """A record of another protocol is set aside in `earlier`: a quick look costs no results."""
        entries = self.models.setdefault(model, {}).setdefault(name, {})
        known = _unfold(_as_record(entries[revision])) if entries.get(revision) else []
        if known[:1] == [record]:
            return
        if earlier := [other for other in known if other.get("protocol") != record["protocol"]]:
            record = record | {"earlier": earlier}
        entries[revision] = record
        write_text(self.path, json.dumps(self.models, ensure_ascii=False) + "\n")


def _as_record(entry: Any) -> Record:
    return entry if isinstance(entry, dict) else {"loss": np.mean(entry), "losses": entry}


def _unfold(record: Record) -> list[Record]:
    current = dict(record)
    return [current, *current.pop("earlier", [])]


def hash_weights(model: nn.Module) -> str:
    """Of the numbers themselves, so that it does not matter how a file spelled them."""
    content = hashlib.sha256()
    for tensor in model.state_dict().values():
        content.update(tensor.contiguous().numpy().data)
    return content.hexdigest()


def _with_error(text: str, error: float | None, style: str = ".4f") -> str:
    return text if error is None else f"{text} ± {error:{style}}"


def _change(difference: Difference | None) -> tuple[str, str]:
    """In words, with a verdict if it is beyond twice its error."""
    if not difference:
        return "", ""
    change, error = difference
    verdict = ""
    if error is not None and abs(change) > 2 * error:
        verdict = "worse" if change > 0 else "better"
    return _with_error(f"{change:+.4f}", error), verdict


def cells(record: Record) -> dict[str, str]:
    """A record's scores, as a table shows them."""
    row = {
        "loss": _with_error(f"{record['loss']:.4f}", record["stderr"]),
        "perplexity": f"{record['perplexity']:.5g}",
        "bits/byte": f"{record['bits_per_byte']:.4f}",
    }
    for name in "top1", "top5", "exact_match", *ACCURACIES:
        if name in record:
            row[name] = _with_error(f"{record[name]:.2%}", record.get(f"{name}_stderr"), ".2%")
    return row | {"tokens": f"{record['tokens']:,}"}


def table(curve: Curve, compare: Compare) -> str:
    rows: list[dict[str, str]] = []
    before: Record = {}
    for revision, record in curve.items():
        change, verdict = _change(compare(before, record))
        # "loss" is here only to hold its place.
        rows.append(
            {"revision": revision, "loss": "", "change": change, "": verdict} | cells(record)
        )
        before = record
    return columns(rows)


def summary(curves: dict[str, Curve]) -> str:
    """The last revision of each model."""
    rows, texts, contexts = [], set(), set()
    for model, curve in curves.items():
        *_, (revision, record) = curve.items()
        row = {"model": model, "revision": revision, "context": str(record["context"])}
        rows.append(row | cells(record))
        texts.add((record["protocol"]["data"], record["bytes"]))
        contexts.add(record["context"])
    text = columns(rows)
    if len(texts) > 1:
        text += "\nThese were not scored on the same text, so the scores cannot be compared."
    elif len(contexts) > 1:
        text += f"\nA longer window helps. For equal ones, give --context {min(contexts)}."
    return text


def comparison(first: Curve, other: Curve, compare: Compare) -> str:
    """Another model minus the first, if they saw the same tokens: at each revision that both have,
    and at the last of each. It gives no verdict, since two runs also differ by their seeds."""
    pairs = [(r, r) for r in other if r in first] + [(list(first)[-1], list(other)[-1])]
    rows = []
    for one, two in dict.fromkeys(pairs):
        if change := _change(compare(first[one], other[two]))[0]:
            rows.append(
                {"revision": two if one == two else f"{two} - {one}", "change in loss": change}
            )
    if not rows:
        return ""
    return (
        f"{columns(rows)}\n± is one standard error. It covers the choice of text, not the seed; "
        "sweep.py measures that."
    )
