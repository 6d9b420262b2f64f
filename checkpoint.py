"""Save and load a model. A checkpoint is a `transformers` folder, so there is no export step.

Wherever a model is named, the name is a checkpoint, a run (its best checkpoint) or a Hub id.
"""

import re
import zipfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

from config import Notes
from errors import UserError, need, summary
from hf import hub, layouts, probe
from hf.vocabulary import has_tokenizer, load_tokenizer, save_tokenizer, within
from model import GPT, GPTConfig
from speedups.install import use_fast_kernels
from support.console import warn
from support.files import FORMAT, read_json, read_versioned, write_json
from tokenizer import Tokenizer

WEIGHTS = "pytorch_model.bin"
INFO = "flatgpt.json"  # the step's metrics, notes on how to use the model, and its probe
T = TypeVar("T")


@dataclass(frozen=True)
class Checkpoint:
    model: GPT
    tokenizer: Tokenizer
    notes: Notes
    folder: Path


class Saver:
    """Saves a model's weights as often as asked. Once made, it may be used by another thread."""

    def __init__(self, config: GPTConfig, tokenizer: Tokenizer) -> None:
        self.model, self.tokenizer = GPT(config).eval(), tokenizer  # as loading will make it
        is_gpt2 = probe.is_gpt2(self.model)
        self.described = layouts.config_to_json(config, tokenizer.start, tokenizer.end, is_gpt2)
        for weight in self.model.parameters():  # only its code is needed from here on
            weight.data = torch.zeros(()).expand_as(weight)

    def save(self, folder: Path, weights: Mapping[str, Tensor], **info: Any) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        write_json(folder / "config.json", self.described)
        save_tensors({f"transformer.{name}": t for name, t in weights.items()}, folder / WEIGHTS)
        save_tokenizer(self.tokenizer, folder, info.get("notes"), self.model.config.context)
        self.model.load_state_dict(weights, assign=True)
        write_json(folder / INFO, {"format": FORMAT, **info, "probe": probe.answer(self.model)})


def load(name: str | Path, cache: Path | None = None) -> Checkpoint:
    """A model on the CPU, ready to evaluate. Hub files go to the folder `cache`, if given."""
    name = str(name)
    if not hub.is_hub_id(name):
        return _read_local(name, lambda folder: _load(folder, str(folder)))
    config_of(name, cache)  # refuse another architecture before fetching its gigabytes
    return _load(hub.download_weights(name, cache), name, cache)


def _load(folder: Path, name: str, cache_dir: Path | None = None) -> Checkpoint:
    model, tokenizer = load_model(folder, name), tokenizer_of(name, cache_dir)
    tokenizer = within(tokenizer, model.config.vocab_size)
    if len(tokenizer) > model.config.vocab_size:
        raise UserError(
            f"{name} has {len(tokenizer)} tokens but only {model.config.vocab_size} embeddings"
        )
    return Checkpoint(model, tokenizer, _info(folder).get("notes", {}), folder)


def load_model(folder: Path, name: str = "") -> GPT:
    name = name or str(folder)
    described = read_json(folder / "config.json")
    config = layouts.config_from_json(described, name)
    stored = {key: t for file in weight_files(folder) for key, t in load_tensors(file).items()}
    if not all(isinstance(tensor, Tensor) for tensor in stored.values()):
        raise UserError(f"{name} holds other things than weights in its weights file")
    weights = layouts.rename_weights(stored, name, layouts.is_extended(described))
    if "h.0.crossattention.q_attn.weight" in weights and not config.condition_width:
        config = replace(config, condition_width=config.n_embd)
    model = GPT(config)
    layouts.check_weights(weights, model.state_dict(), f"{name} ({described.get('model_type')})")
    model.load_state_dict(weights)
    expected = _info(folder).get("probe")
    if not expected and not layouts.is_extended(described):
        expected = probe.gpt2_answer(config, weights)
    if expected and not probe.agree(expected, probe.answer(model.eval())):
        warn(
            f"{name} answers a fixed input otherwise than when it was saved: the model's code has "
            "changed, so what follows is not that model's own result"
        )
    return use_fast_kernels(model).eval()


def config_of(name: str, cache_dir: Path | None = None) -> GPTConfig:
    def read(folder: Path) -> GPTConfig:
        return layouts.config_from_json(read_json(folder / "config.json"), name)

    if hub.is_hub_id(name):
        return read(hub.download_config(name, cache_dir))
    return _read_local(name, read)


def tokenizer_of(name: str, cache_dir: Path | None = None) -> Tokenizer:
    if hub.is_hub_id(name):
        return load_tokenizer(hub.download_tokenizer(name, cache_dir), name)
    if has_tokenizer(Path(name)):
        return load_tokenizer(Path(name))
    return _read_local(name, load_tokenizer)


def notes_of(name: str) -> Notes:
    info = _info(hub.download_config(name)) if hub.is_hub_id(name) else _read_local(name, _info)
    return info.get("notes", {})


def _info(folder: Path) -> dict[str, Any]:
    return read_versioned(folder / INFO) if (folder / INFO).exists() else {}


def weight_files(folder: Path) -> list[Path]:
    for file in hub.WEIGHT_FILES:
        if (folder / file).is_file():
            return list(hub.shards(folder / file))
    raise UserError(f"{folder} has no weights: neither model.safetensors nor {WEIGHTS}")


def save_tensors(value: Any, path: Path) -> None:
    try:
        with path.open("wb") as file:
            torch.save(value, file)
    except RuntimeError as error:  # torch hides a full disk behind an error of its own
        raise OSError(summary(error.__context__ or error)) from error


def load_tensors(path: Path) -> dict[str, Any]:
    """Tensors and plain values. A file that asks to run code is refused."""
    safetensors = need("safetensors.torch", "hub") if path.suffix == ".safetensors" else None
    try:
        if safetensors:
            return safetensors.load_file(path)
        if zipfile.is_zipfile(path):  # torch writes checksums, but does not read them
            with zipfile.ZipFile(path) as archive:
                if any(entry.CRC for entry in archive.infolist()) and archive.testzip():
                    raise zipfile.BadZipFile
        return dict(torch.load(path, map_location="cpu", weights_only=True))
    except Exception as error:  # each way of being damaged has an error type of its own
        reason = type(error).__name__
        raise UserError(f"{path} is damaged or holds more than tensors ({reason})") from error


def checkpoints(run: Path) -> dict[int, Path]:
    """A run's checkpoints by step, oldest first."""
    named = (re.fullmatch(r"step-(\d+)", path.name) for path in run.iterdir())
    return dict(sorted((int(match[1]), run / match[0]) for match in named if match))


def best_first(run: Path) -> list[Path]:
    """A run's checkpoints from the best validated to the worst, then the rest from the newest."""

    def badness(step: int) -> tuple[float, int]:
        try:
            value = read_json(folders[step] / INFO).get("badness")
        except (UserError, OSError):
            value = None
        return float("inf") if value is None else value, -step

    folders = checkpoints(run)
    return [folders[step] for step in sorted(folders, key=badness)]


def keeps_state(folder: Path) -> bool:
    try:
        return read_json(folder / INFO).get("keeps_state", False)
    except (UserError, OSError):
        return False


def in_run(name: str) -> Path:
    """The checkpoint that a name means, if its run is still around it."""
    folder = _local(name).resolve()
    if not (folder.parent / "run.json").is_file() or not (folder / INFO).is_file():
        raise UserError(f"{name} is not a checkpoint in its run's folder; --init takes any weights")
    return folder


def _read_local(name: str, read: Callable[[Path], T]) -> T:
    """A run that is still training may prune the checkpoint meanwhile. Then read its next best."""
    while True:
        folder = _local(name)
        try:
            found = read(folder)
            if folder.exists():
                return found
        except (UserError, OSError):
            if folder.exists():
                raise


def _local(name: str) -> Path:
    folder = Path(name)
    if (folder / "config.json").is_file():
        return folder
    refuse_nanogpts(folder)
    if not folder.is_dir():
        raise UserError(
            f"{name} is not a folder; give a run, a checkpoint or a Hub id (OWNER/NAME)"
        )
    for candidate in best_first(folder):
        # A file that was cut short has lost the index at its end.
        if zipfile.is_zipfile(candidate / WEIGHTS):
            return candidate
        if not candidate.exists():  # just pruned, for a better one
            return _local(name)
        warn(f"passing over {candidate}, which is damaged")
    raise UserError(f"{name} holds no checkpoint; give a run that has saved one")


def refuse_nanogpts(path: Path) -> None:
    if (path / "ckpt.pt").is_file() or (path.is_file() and path.name.lower().endswith("ckpt.pt")):
        raise UserError(
            f"{path} is nanoGPT's own kind of checkpoint (ckpt.pt), which has no tokenizer, and by "
            "default no biases and another GELU than GPT-2; flatgpt reads `transformers` folders"
        )
