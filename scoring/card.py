"""A model card: a run's settings, curve and scores, with nothing of the machine that it ran on."""

import os
import re
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import checkpoint
from config import FREE, Settings
from devices import parameter_counts
from formats.run_files import read_metrics, read_run
from scoring import plots
from scoring.results import Results, hash_weights
from support.console import count
from support.files import read_json
from support.flags import flag_name, flag_values

BEGIN = "<!-- flatgpt writes from here; text outside these markers is left alone -->"
END = "<!-- flatgpt writes up to here -->"


def without_paths(value: Any, key: str = "") -> Any:
    """Anything from JSON, with only the last name of each path. --tokenizer is stored as it was
    typed, and from another folder a relative path cannot be told from a Hub id, so cut it too."""
    if isinstance(value, dict):
        return {key: without_paths(inner, key) for key, inner in value.items()}
    if isinstance(value, list):
        return list(map(without_paths, value))
    if not isinstance(value, str):
        return value
    is_path = key == "tokenizer" or os.path.isabs(value) or os.path.exists(value)
    return Path(value).name if is_path else value


def write(folder: Path, last: Path, repo: str, results: Results, readme: str) -> None:
    """README.md and curve.png, for a run up to its checkpoint `last`. Of the `readme` that the
    repository has, only what lies between our markers is replaced."""
    run = last.parent
    loaded = checkpoint.load(last, allow_changed_code=True)  # it is only counted and hashed
    metrics = checkpoint.peek(last, "metrics")
    header = curve = ""
    usage = f"flatgpt loads it by the name `{repo}`."
    described = read_json(last / "config.json")
    trust = ", trust_remote_code=True" * ("auto_map" in described)
    if trust or described["model_type"] == "gpt2":
        header = "library_name: transformers\npipeline_tag: text-generation\n"
        if not loaded.model.config.condition_width and "recipe" not in loaded.notes:
            prompt = [{"role": "user", "content": "Hello!"}] if loaded.notes.get("chat") else "Once"
            usage = (
                "```python\nfrom transformers import pipeline\n\n"
                f"print(pipeline('text-generation', {repo!r}{trust})({prompt!r}))\n```"
            )
    if find_spec("matplotlib"):
        plots.draw_run(run, folder / "curve.png")
        curve = "![Training and validation loss](curve.png)"
    parts = [
        BEGIN,
        f"A model of {parameter_counts(loaded.model)[0]:,} parameters, trained with flatgpt on "
        f"{count(metrics['tokens'])} tokens. "
        f"Each tag is a step of the run, and `main` is step {metrics['step']}.",
        usage,
        curve,
        _table("Training", _validations(run, metrics["step"])),
        _table("Scores", _scores(results, hash_weights(loaded.model))),
        _table("Settings", _settings(run)),
        END,
    ]
    ours = "\n\n".join(filter(None, parts))
    readme = readme or f"---\n{header}tags:\n- flatgpt\n---\n\n# {Path(repo).name}\n"
    # The innermost pair, so that a marker which the owner has deleted costs none of their text.
    marked = re.search(f"{BEGIN}((?!{BEGIN}).)*?{END}", readme, re.DOTALL)
    text = readme.replace(marked[0], ours) if marked else f"{readme}\n{ours}\n"
    (folder / "README.md").write_bytes(text.encode())


def _validations(run: Path, last_step: int) -> list[dict[str, Any]]:
    """About twenty, counted from the last."""
    validated = [m for m in read_metrics(run) if "val_loss" in m and m["step"] <= last_step]
    return [
        {
            "Step": m["step"],
            "Tokens": count(m["tokens"]),
            "Validation loss": f"{m['val_loss']:.4f}",
            "Bits per byte": f"{m['val_bits_per_byte']:.4f}",
            "Top-1": f"{m['val_top1']:.4f}",
        }
        for m in reversed(validated[:: -1 - len(validated) // 20])
    ]


def _scores(results: Results, weights: str) -> list[dict[str, Any]]:
    """Of these very weights and their own code, under whatever name they were scored."""
    by_text = {
        name: record
        for _, name, curve in results.curves()
        for record in curve.values()
        if record.get("weights") == weights and "allow_changed_code" not in record["protocol"]
    }
    return [
        {
            "Text": name if re.fullmatch(r"hf:\S+", name) else Path(name).name,
            "Tokens": f"{record['tokens']:,}",
            "Loss": f"{record['loss']:.4f}",
            "Perplexity": f"{record['perplexity']:.4f}",
            "Bits per byte": f"{record['bits_per_byte']:.4f}",
        }
        for name, record in by_text.items()
    ]


def _settings(run: Path) -> list[dict[str, Any]]:
    return [
        {
            "Flag": flag_name(name),
            "Value": " ".join(map(str, value)) if isinstance(value, list) else value,
        }
        for name, value in without_paths(read_run(run)["settings"]).items()
        if name in flag_values(Settings()).keys() - FREE and (value or name == "seed")
    ]


def _table(title: str, rows: Sequence[dict[str, Any]]) -> str:
    if not rows:
        return ""
    text = f"## {title}\n"
    for line in [rows[0], ["---"] * len(rows[0]), *map(dict.values, rows)]:
        # Names are text, never Markdown.
        cells = [re.sub(r"[\\`*_\[\]<>|&~$@:]", r"\\\g<0>", " ".join(str(c).split())) for c in line]
        text += f"\n| {' | '.join(cells)} |"
    return text
