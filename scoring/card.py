"""A model card: a run's settings, curve and scores, with nothing of the machine that it ran on."""

import os
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import checkpoint
from config import FREE, Settings, flag_name, flag_values, read_run
from core.console import count
from core.files import read_json, read_versioned, write_text
from runs import Metrics, read_metrics
from scoring import plots
from scoring.results import Results, hash_weights


def without_paths(value: Any) -> Any:
    """Anything from JSON, with only the last name of each absolute path."""
    if isinstance(value, dict):
        return {key: without_paths(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [without_paths(inner) for inner in value]
    return Path(value).name or value if isinstance(value, str) and os.path.isabs(value) else value


def write(folder: Path, last: Path, repo: str, results: Results) -> None:
    """README.md and curve.png, for a run up to its checkpoint `last`."""
    loaded, described = checkpoint.load(last, allow_changed_code=True), read_run(last.parent)
    metrics = read_versioned(last / checkpoint.INFO)["metrics"]
    logged = [m for m in read_metrics(last.parent) if m["step"] <= metrics["step"]]
    is_gpt2 = read_json(last / "config.json")["model_type"] == "gpt2"
    header = "library_name: transformers\npipeline_tag: text-generation\n" * is_gpt2
    parameters = sum(weight.numel() for weight in loaded.model.parameters())
    parts = [
        f"---\n{header}tags:\n- flatgpt\n---",
        f"# {repo.partition('/')[2]}",
        f"A model of {parameters:,} parameters, trained with flatgpt on {count(metrics['tokens'])} "
        f"tokens. Each tag is a step of the run, and `main` is step {metrics['step']}.",
        _usage(repo, is_gpt2 and not loaded.model.config.condition_width, loaded.notes),
        "## Training",
        _curve(folder, last.parent),
        _validations(logged),
        _scores(results, hash_weights(loaded.model)),
        "## Settings",
        _settings(without_paths(described["settings"])),
    ]
    write_text(folder / "README.md", "\n\n".join(filter(None, parts)) + "\n")


def _usage(repo: str, plain: bool, notes: Any) -> str:
    if not plain or notes.get("recipe"):
        return f"flatgpt loads it by the name `{repo}`."
    prompt = '[{"role": "user", "content": "Hello!"}]' if notes.get("chat") else '"Once"'
    return (
        "```python\nfrom transformers import pipeline\n\n"
        f'print(pipeline("text-generation", "{repo}")({prompt}))\n```'
    )


def _curve(folder: Path, run: Path) -> str:
    if not find_spec("matplotlib"):
        return ""
    plots.draw_run(run, folder / "curve.png")
    return "![Training and validation loss](curve.png)"


def _validations(logged: Sequence[Metrics]) -> str:
    validated = [m for m in logged if m.get("val_loss") is not None]
    shown = validated[:: -1 - len(validated) // 20][::-1]
    keys = ["val_loss", "val_bits_per_byte", "val_top1"]
    rows = [[m["step"], count(m["tokens"]), *(f"{m[key]:.4f}" for key in keys)] for m in shown]
    return _table(["Step", "Tokens", "Validation loss", "Bits per byte", "Top-1"], rows)


def _scores(results: Results, weights: str) -> str:
    """Of these very weights, under whatever name they were scored."""
    rows = {}
    for _, name, curve in results.curves():
        for record in (r for r in curve.values() if r.get("weights") == weights):
            text = " ".join(w if w.startswith("hf:") else Path(w).name for w in name.split())
            figures = [f"{record[key]:.4f}" for key in ("loss", "perplexity", "bits_per_byte")]
            rows[name] = [text, f"{record['tokens']:,}", *figures]
    table = _table(["Text", "Tokens", "Loss", "Perplexity", "Bits per byte"], list(rows.values()))
    return table and f"## Scores\n\n{table}"


def _settings(settings: dict[str, Any]) -> str:
    rows = [
        [f"`{flag_name(name)}`", " ".join(map(str, value)) if isinstance(value, list) else value]
        for name, value in settings.items()
        if name in flag_values(Settings()).keys() - FREE and (value or name == "seed")
    ]
    return _table(["Flag", "Value"], rows)


def _table(header: Sequence[str], rows: Sequence[Sequence[Any]]) -> str:
    lines = [header, ["---"] * len(header), *rows] if rows else []
    cells = (
        [str(cell).replace("|", "\\|").replace("<", "&lt;") for cell in line] for line in lines
    )
    return "\n".join(f"| {' | '.join(line)} |" for line in cells)
