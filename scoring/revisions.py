"""What eval_revisions.py is asked for, and how it finds, recognises and loads a revision.

A record in the results file says which weights were scored on what, and how. A revision counts as
done only while all of that still holds, so calling again costs only what is new or has changed.
"""

import re
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import checkpoint
from checkpoint import INFO, is_hub_id
from devices import PRECISIONS
from errors import Incompatible, UserError
from formats import vocabulary
from hf import causal, hub, layouts
from scoring import texts
from scoring.results import Record, natural_order
from scoring.texts import Text
from support.console import say
from support.files import digest_files, read_json
from support.flags import flag
from tokenizer import Tokenizer

STEP = re.compile(r"(?:step|checkpoint)-0*(\d+)")  # our folders, and those of a Trainer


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

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.first_tokens and (self.max_tokens or not self.data):
            raise UserError("--first-tokens needs --data, and no --max-tokens")


def with_siblings(models: Sequence[str]) -> list[list[str]]:
    """Checkpoints of one folder, as from out/checkpoint-*, make one curve."""
    groups: dict[object, list[str]] = {}
    for model in dict.fromkeys(models):
        is_step = STEP.fullmatch(Path(model).name) and Path(model).is_dir()
        groups.setdefault(Path(model).parent if is_step else model, []).append(model)
    return list(groups.values())


def saved_steps(given: Sequence[str]) -> dict[str, str]:
    """The checkpoints that were named, or that are inside the folder that was named, by step."""
    model = checkpoint.converted(given[0])
    folder = Path(model)
    paths = [*map(Path, given), *folder.glob("*-*")]
    found = {m[1]: str(p) for p in paths if (m := STEP.fullmatch(p.name)) and p.is_dir()}
    # A Trainer's final model lies beside its checkpoints, and mostly repeats the last.
    is_model = (folder / "config.json").is_file() or (folder / causal.ADAPTER).is_file()
    if is_model and not STEP.fullmatch(folder.name):
        last = [found[step] for step in natural_order(found)[-1:]]
        if not last or _weights_digest(last[0]) != _weights_digest(model):
            found["main"] = model
    if not found:
        raise UserError(f"{model} is not a run, a checkpoint or a Hub id (OWNER/NAME)")
    return found


def _weights_digest(folder: str) -> str:
    return digest_files(layouts.weight_files(Path(folder)))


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
    if text.rows_alone:
        protocol["rows_alone"] = True
    folder = _folder(location)
    if not (folder / INFO).exists():
        protocol["tokens"] = "with the model's own start token, end token and chat template"
    for name in "start_token", "end_token", "allow_changed_code", "trust_remote_code", "tokenizer":
        if getattr(scoring, name) != getattr(Scoring, name):  # not the default
            protocol[name] = getattr(scoring, name)
    if is_hub_id(location):
        return {"commit": folder.name, "protocol": protocol}
    described = [folder / name for name in ["config.json", causal.ADAPTER, *vocabulary.FILES]]
    described += sorted(folder.glob("*.py"))
    files = [*layouts.weight_files(folder), *filter(Path.exists, described)]
    return {"files": digest_files(files), "protocol": protocol}


def _folder(location: str) -> Path:
    return hub.download(location, [INFO]) if is_hub_id(location) else Path(location)


def load(location: str, scoring: Scoring) -> tuple[Any, Tokenizer, bool]:
    """A revision's model, with the context that it is scored in; its tokenizer; and whether every
    window opens with the start token. Llama and its like do far worse without that."""
    # Many revisions would fill the Hub's cache folder, so all but main go into a temporary one.
    keep = not is_hub_id(location) or location.endswith("@main") or hub.is_cached(location)
    with tempfile.TemporaryDirectory() as cache:
        model, tokenizer = _load(location, None if keep else Path(cache), scoring)
    longest, is_ours = model.config.context, (_folder(location) / INFO).exists()
    usual = longest if is_ours else causal.USUAL_WINDOW
    model.config = replace(model.config, context=min(scoring.context or usual, longest))
    return model, tokenizer, tokenizer.adds_start and scoring.start_token and not is_ours


def _load(location: str, cache: Path | None, scoring: Scoring) -> tuple[Any, Tokenizer]:
    """Our GPT if that can load it, and else `transformers`' model."""
    folder, trust = _folder(location), scoring.trust_remote_code
    preferred = "openai-community/gpt2" if scoring.tokenizer == "gpt2" else scoring.tokenizer
    if is_adapter := (folder / causal.ADAPTER).exists():
        base = causal.base_of(folder)
        preferred = preferred or base
    source = checkpoint.find_tokenizer(location, preferred)
    if not is_adapter and not (trust and "auto_map" in read_json(folder / "config.json")):
        try:
            loaded = checkpoint.load(location, cache, scoring.allow_changed_code, source)
            return loaded.model, loaded.tokenizer
        except UserError as error:
            # Of our own, `transformers` can do better only for a GPT-2 from before an edit.
            info = checkpoint.read_info(folder)
            is_gpt2 = info.get("measured", {}).get("is_gpt2")
            if is_gpt2 and isinstance(error, Incompatible):
                say(f"model.py has been edited, so `transformers` scores the GPT-2 in {location}")
            elif info:
                raise
    model = causal.load(location, cache, trust)
    if trust and not (folder / INFO).exists():  # its tokenizer may have code of its own too
        theirs = hub.load_pretrained("AutoTokenizer", source, "score", trust, cache_dir=cache)
        return model, vocabulary.adapt(theirs, source)
    return model, checkpoint.tokenizer_of(source)
