"""Pictures of results: loss over revisions, and over a sweep's arms."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from errors import UserError
from formats.run_files import read_metrics, run_name
from scoring.results import ACCURACIES, Curve, natural_order
from support.files import digest
from training.plots import draw_log, panels, save


def revisions(curves: Iterable[tuple[str, str, Curve]], logs: Sequence[Path], path: Path) -> None:
    """A panel for each text and score, and one for all the logs."""
    sets: dict[tuple[str, str], dict[tuple[str, str], Curve]] = {}
    for model, name, curve in curves:
        for revision, record in curve.items():
            # Two texts may have one name. Records of another protocol are not on the same line.
            protocol = record.get("protocol", {})
            lines = sets.setdefault((name, protocol.get("data")), {})
            lines.setdefault((model, digest(protocol)), {})[revision] = record
    if not sets and not logs:
        raise UserError("there are no results to plot; give a MODEL or a metrics.jsonl")
    shown = [(name, lines, key) for (name, _), lines in sets.items() for key in _keys(lines)]
    all_axes = panels(len(shown) + bool(logs))
    for axes, panel in zip(all_axes, shown, strict=False):
        _draw_curves(axes, *panel)
    # Runs may differ in their batch size, so their steps cannot be compared, and their tokens can.
    x = "tokens" if len(logs) > 1 else "step"
    for log in logs:
        if not (logged := read_metrics(log)):
            raise UserError(f"{log} is missing or is empty")
        draw_log(all_axes[-1], logged, run_name(log.parent), x)
    save(all_axes[0], path)


def _keys(lines: dict[tuple[str, str], Curve]) -> list[str]:
    """The scores that are drawn of one evaluation set."""
    records = [record for curve in lines.values() for record in curve.values()]
    if all("acc" in record for record in records):
        return ACCURACIES
    # Losses per token cannot be compared across tokenizers. Other scripts' entries have no more.
    tokenizers = {record.get("tokenizer") for record in records}
    return ["bits_per_byte" if len(tokenizers) > 1 and all(tokenizers) else "loss"]


def _step(revision: str) -> int | None:
    """As in 1000, step1000 and stage1-step1000-tokens5B."""
    number = re.search(r"step[-_]?(\d+)", revision) or re.fullmatch(r"\D*(\d+)\D*", revision)
    return int(number[1]) if number else None


def _place(axes: Any, curves: Iterable[Curve]) -> dict[str, Any]:
    """Where each revision lies on the x axis: at its step, if all have one and they rise."""
    lines = [[revision for revision in curve if revision != "main"] for curve in curves]
    names = natural_order(set().union(*lines))
    steps: dict[str, Any] = {revision: _step(revision) for revision in names}
    if None in steps.values() or any(line != sorted(line, key=steps.__getitem__) for line in lines):
        shown = range(0, len(names), 1 + len(names) // 12)
        axes.set_xticks(shown, [names[index] for index in shown], rotation=30)
        return {revision: index for index, revision in enumerate(names)}
    gaps = np.diff(sorted(set(steps.values())))
    if len(gaps) and gaps.max() >= 16 * gaps[0]:
        axes.set_xscale("symlog", linthresh=gaps[0])  # logarithmic, with room for step 0
    return steps


def _tokens(lines: dict[tuple[str, str], Curve]) -> dict[str, dict[str, Any]]:
    """For several runs, the tokens that each revision had seen; nothing, unless their logs say."""
    found = {}
    for (model, _), curve in lines.items():
        if steps := curve.keys() - {"main"}:
            logged = read_metrics(Path(model)) if Path(model).is_dir() else []
            found[model] = {str(metrics["step"]): metrics["tokens"] for metrics in logged}
            if not all(map(found[model].get, steps)):
                return {}
    return found if len(found) > 1 else {}


def _draw_curves(axes: Any, name: str, lines: dict[tuple[str, str], Curve], key: str) -> None:
    tokens = _tokens(lines)
    places = {} if tokens else _place(axes, lines.values())
    for number, ((model, _), curve) in enumerate(lines.items()):
        color, curve = f"C{number}", dict(curve)
        if main := curve.pop("main", None):  # it has no step
            label = None if curve else model
            axes.axhline(main[key], color=color, linestyle="--", label=label)
        if not curve:
            continue
        x = list(map(tokens.get(model, places).get, curve))
        y = np.array([record[key] for record in curve.values()])
        errors = y * [(r.get("stderr") or 0) / (r["loss"] or 1) for r in curve.values()]
        if key in ACCURACIES:
            errors = np.array([record[f"{key}_stderr"] or 0 for record in curve.values()])
        axes.plot(x, y, marker=".", color=color, label=model)
        axes.fill_between(x, y - errors, y + errors, color=color, alpha=0.2)
    axes.set(
        title=name, xlabel="tokens" if tokens else "revision", ylabel=f"{key} ± standard error"
    )
    axes.grid(alpha=0.3)
    axes.legend()
