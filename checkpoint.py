"""Save and load a model. A checkpoint is a `transformers` folder, so there is no export step.

Wherever a model is named, the name is a checkpoint, a run (its best checkpoint) or a Hub id.
"""

import math
import re
import shutil
import zipfile
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

from data import Notes
from errors import Incompatible, UserError, summary
from formats import carried, checks, fingerprint
from formats.run_files import checkpoints
from formats.vocabulary import FILES, has_tokenizer, load_tokenizer, save_tokenizer
from generate import note_cache
from model import GPT, GPTConfig
from support.console import say
from support.files import (
    FORMAT,
    cache_entry,
    lock_for,
    locked,
    read_json,
    read_versioned,
    write_json,
)
from tokenizer import Tokenizer

WEIGHTS = "pytorch_model.bin"
RESUME = "resume.pt"  # in a run: what is needed besides the weights, to go on training
GENERATION = "generation_config.json"
INFO = "flatgpt.json"  # the step's metrics, how to use the model, and its code's fingerprint
# The type of a model that is not GPT-2. `transformers` loads it only by the code that it carries.
OUR_TYPE = "flatgpt"
# The fields of GPTConfig that GPT-2 has, under `transformers`' names; and those that it lacks.
_GPT2_NAMES = dict(
    vocab_size="vocab_size", context="n_positions", n_layer="n_layer", n_head="n_head",
    n_embd="n_embd", n_inner="n_inner", dropout="resid_pdrop",
)  # fmt: skip
_OUR_FIELDS = ["experts", "experts_per_token", "condition_width", "slots"]
_RESTORE = (
    "unzip the code that trained it from its run's code-*.zip; or, if the checkpoint has a "
    "model.py, score it with eval_revisions.py --trust-remote-code; or train today's model in a "
    "new --out, from scratch or with --init"
)
T = TypeVar("T")


@dataclass(frozen=True)
class Checkpoint:
    model: GPT
    tokenizer: Tokenizer
    notes: Notes
    folder: Path


def save(
    folder: Path, model: GPT, tokenizer: Tokenizer, measured: checks.Measured, **info: Any
) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    config = model.config
    described = _describe(config, tokenizer)
    if measured.is_gpt2:
        described |= {"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}
    elif measured.is_carried:
        described |= {"auto_map": carried.AUTO_MAP, "network": asdict(config), "use_cache": False}
        carried.write(folder)
    write_json(folder / "config.json", described)
    save_generation_config(folder, described)
    weights = {f"transformer.{name}": tensor.cpu() for name, tensor in model.state_dict().items()}
    save_tensors(weights, folder / WEIGHTS)
    save_tokenizer(tokenizer, folder, info.get("notes"), config.context)
    info["measured"] = measured._asdict()
    info["answer"] = fingerprint.of_code(config)
    info["second_answer"] = fingerprint.of_code(config, tokenizer.end)
    info["end"] = tokenizer.end  # the token that it read, since an owner may edit the tokenizer
    write_json(folder / INFO, {"format": FORMAT, **info})


def save_generation_config(folder: Path, described: dict[str, Any]) -> None:
    """Without it, `pipeline` asks for 256 new tokens, and fails at the end of a shorter context."""
    start, end = described["bos_token_id"], described["eos_token_id"]
    tokens = {"bos_token_id": start, "eos_token_id": end, "pad_token_id": end}
    write_json(folder / GENERATION, {"max_length": described["n_positions"], **tokens})


def _describe(config: GPTConfig, tokenizer: Tokenizer) -> dict[str, Any]:
    """config.json. It has every field of the config, those that somebody has added too."""
    return {
        **{_GPT2_NAMES.get(name, name): value for name, value in asdict(config).items()},
        "model_type": OUR_TYPE,
        # A GPTConfig without these cannot load the model.
        "added_fields": [
            name for name in asdict(config) if name not in [*_GPT2_NAMES, *_OUR_FIELDS]
        ],
        "n_ctx": config.context,  # for llama.cpp's converter
        "add_cross_attention": config.condition_width > 0,
        "activation_function": "gelu_new",
        "layer_norm_epsilon": 1e-5,
        "tie_word_embeddings": True,
        "embd_pdrop": config.dropout,
        "attn_pdrop": config.dropout,
        "bos_token_id": tokenizer.start,
        "eos_token_id": tokenizer.end,
    }


def read_config(folder: Path, name: str) -> GPTConfig:
    described = read_json(folder / "config.json")
    if not is_as_we_save(folder):
        from hf import layouts

        described = layouts.config(described, name)
    known = asdict(GPTConfig())
    for field in described.get("added_fields", []):
        if field not in known and described["model_type"] == OUR_TYPE:
            raise Incompatible(
                f"{name} has {field} = {described[field]}, and this GPTConfig has no such field; "
                + _RESTORE
            )
    # Without this key there was no projection, and so a condition has the model's own width.
    described.setdefault("condition_width", described["n_embd"] * described["add_cross_attention"])
    values: dict[str, Any] = {
        f: described.get(_GPT2_NAMES.get(f, f), default) for f, default in known.items()
    }
    values |= {f: tuple(v) for f, v in values.items() if isinstance(v, list)}
    return GPTConfig(**values)


def is_as_we_save(folder: Path) -> bool:
    """Else hf/layouts.py has to read it: it is somebody else's, or as we publish it."""
    return (folder / INFO).exists() and not (folder / "model.safetensors").exists()


def load(
    name: str | Path,
    cache: Path | None = None,
    allow_changed_code: bool = False,
    tokenizer: str = "",
) -> Checkpoint:
    """A model on the CPU, ready to evaluate. Hub files go to the folder `cache`, if given.
    `tokenizer` names another folder to take that from."""

    def read(folder: Path) -> Checkpoint:
        shown = str(name if is_hub_id(str(name)) else folder)
        info = read_info(folder)
        config, weights = read_weights(folder, shown)
        with checks.Unfilled():
            model = GPT(config).eval()
        _fill(model, weights, shown)
        tokens = tokenizer_of(tokenizer or shown)
        if len(tokens) > config.vocab_size:
            from hf import layouts

            tokens = layouts.without_padding(tokens, config.vocab_size, shown)
        checks.check_forward(model, tokens.end)
        if is_same_code(model, info):
            if "measured" in info:
                note_cache(model, info["measured"]["cache_agrees"])
        elif not allow_changed_code:
            raise Incompatible(
                f"{shown} was trained by other code than today's model.py, which would give other "
                f"results with its weights: {_RESTORE}. To run today's code on them all the same, "
                "give --allow-changed-code"
            )
        return Checkpoint(model, tokens, info.get("notes", {}), folder)

    return read_model(str(name), read, cache, weights=True)


def is_same_code(model: GPT, info: dict[str, Any]) -> bool:
    """Whether the code computes what it did when these weights were saved."""
    if info.get("measured", {}).get("is_edited") and checks.computes_gpt2(model, info["end"]):
        return False  # the fingerprint cannot see that edit, and it has been undone
    if "answer" in info:
        stored = info["answer"] + info.get("second_answer", [])
        second = fingerprint.of_code(model.config, info["end"]) if "end" in info else []
        return fingerprint.agree(stored, fingerprint.of_code(model.config) + second)
    if "probe" in info:
        from formats import migrate

        return migrate.probe_agrees(model, info["probe"])
    # With no record, the weights are for GPT-2's code, whatever experts or projection they add.
    return fingerprint.is_gpt2s(GPTConfig(condition_width=768 * bool(model.config.condition_width)))


def read_weights(folder: Path, name: str) -> tuple[GPTConfig, dict[str, Tensor]]:
    config = read_config(folder, name)
    if is_as_we_save(folder):
        stored = load_tensors(folder / WEIGHTS)
        return config, {key.removeprefix("transformer."): t for key, t in stored.items()}
    from hf import layouts

    weights = layouts.weights(folder, name, load_tensors)
    if "h.0.crossattention.q_attn.weight" in weights and not config.condition_width:
        config = replace(config, condition_width=config.n_embd)  # under a config of its own
    return config, weights


def _fill(model: GPT, weights: dict[str, Tensor], name: str) -> None:
    try:
        model.load_state_dict(weights)
    except RuntimeError as error:
        raise Incompatible(
            f"{name} does not fit model.py's model ({summary(error)}); {_RESTORE}"
        ) from error


def read_state(folder: Path, allow_changed_code: bool) -> dict[str, Any]:
    """The weights and the metrics, for a run that goes on from here."""
    metrics = read_versioned(folder / INFO)["metrics"]
    return {
        "weights": load(folder, None, allow_changed_code).model.state_dict(),
        "metrics": metrics,
    }


def load_resume(folder: Path) -> dict[str, Any]:
    """The optimizer's state, and whatever else the training loop keeps."""
    state = load_tensors(folder / RESUME)
    if "ranking" in state:  # earlier releases had a curriculum's state at the top level
        state["curriculum"] = {key: state.pop(key) for key in ("ranking", "ranked_stage")}
    return state


def config_of(name: str) -> GPTConfig:
    return read_model(name, lambda folder: read_config(folder, name))


def notes_of(name: str) -> Notes:
    return read_model(name, read_info).get("notes", {})


def tokenizer_of(name: str) -> Tokenizer:
    name = find_tokenizer(name)
    if has_tokenizer(folder := _tokenizer_folder(name)):
        return load_tokenizer(folder, name)
    return read_model(name, load_tokenizer)  # a run


def find_tokenizer(name: str, preferred: str = "") -> str:
    """Where a model's tokenizer is. Revisions are often saved without one, and then take the
    `preferred` one, or else that of their `main` branch or of the folder around them."""
    if has_tokenizer(_tokenizer_folder(name)) or checkpoints(Path(name)):
        return name
    if preferred:
        return preferred
    around = name.partition("@")[0] if is_hub_id(name) else str(Path(name).absolute().parent)
    read_model(name, Path)  # a mistyped name must not fall back on anything
    if not has_tokenizer(_tokenizer_folder(around)):
        raise UserError(f"{name} has no tokenizer files; give --tokenizer")
    say(f"{name} has no tokenizer files; using those of {around}")
    return around


def _tokenizer_folder(name: str) -> Path:
    if is_hub_id(name):
        from hf import hub

        return hub.download(name, FILES)
    return Path(converted(name))


def converted(name: str) -> str:
    """nanoGPT's ckpt.pt, or its folder, as a `transformers` folder in the cache. Any other name
    stays what it is."""
    path = Path(name, "ckpt.pt") if Path(name).is_dir() else Path(name)
    if path.suffix != ".pt" or not path.is_file():
        return name
    from hf import hub, layouts

    folder = cache_entry(str(path.resolve()), path.stat().st_mtime_ns, "nanoGPT")
    with locked(lock_for(folder)):
        if not (folder / "config.json").exists():  # it is written last
            described, weights = layouts.from_nanogpt(load_tensors(path), name)
            shutil.rmtree(folder.parent.parent, ignore_errors=True)  # from its earlier steps
            folder.mkdir(parents=True)
            save_tensors(weights, folder / WEIGHTS)
            if described["vocab_size"] in (50257, 50304):  # else --tokenizer has to name it
                save_tokenizer(hub.gpt2_tokenizer(), folder)
            write_json(folder / "config.json", described)
    return str(folder)


def read_info(folder: Path) -> dict[str, Any]:
    return read_versioned(folder / INFO) if (folder / INFO).exists() else {}


def is_hub_id(name: str) -> bool:
    """OWNER/NAME[@REVISION], unless that is a path here or looks like a mistyped one."""
    if not re.fullmatch(r"\w[\w.-]*/[\w.-]+(@.+)?", name):
        return False
    return not Path(name).exists() and ("@" in name or not Path(name).parent.exists())


def read_model(
    name: str, read: Callable[[Path], T], cache: Path | None = None, weights: bool = False
) -> T:
    """`read` the folder that a name means. Of a Hub model, `weights` are fetched only if asked."""
    name = converted(name)
    if is_hub_id(name):
        from hf import hub

        folder = hub.download(name, [INFO], cache)
        if weights:
            read_config(folder, name)  # refuse another architecture before fetching its gigabytes
            hub.download_weights(name, folder, cache)
        return read(folder)
    if (Path(name) / "config.json").is_file():
        return read(Path(name))
    folders = best_first(Path(name))
    if weights:  # whichever has lost its score may have been the best
        folders.sort(key=lambda folder: peek(folder, "format") is not None)
    for folder in folders:
        try:
            if weights:
                read_versioned(folder / INFO)
            return read(folder)
        except Incompatible:
            raise
        except (UserError, OSError) as error:
            # A run that is still training may have pruned it. All have one shape and one tokenizer.
            if weights and folder.exists():
                raise UserError(f"{error}; or name another of the checkpoints in {name}") from error
    raise UserError(
        f"{name} is not a run with a whole checkpoint, a `transformers` folder, nanoGPT's ckpt.pt "
        "or a Hub id (OWNER/NAME)"
    )


def best_first(run: Path) -> list[Path]:
    """A run's checkpoints from the best validated to the worst, then the rest from the newest."""
    newest_first = list(checkpoints(run).values())[::-1]
    return sorted(newest_first, key=score_of)


def score_of(folder: Path) -> float:
    """Its score by --best, such that lower is better; infinite if it has none."""
    value = peek(folder, "badness")
    return math.inf if value is None else value


def peek(folder: Path, key: str) -> Any:
    """One entry of a checkpoint's flatgpt.json; None if that is damaged or gone."""
    try:
        return read_json(folder / INFO).get(key)
    except (UserError, OSError):
        return None


def save_tensors(value: Any, path: Path) -> None:
    try:
        with path.open("wb") as file:
            torch.save(value, file)
    except RuntimeError as error:  # torch hides a full disk behind an error of its own
        raise OSError(summary(error.__context__ or error)) from error


def load_tensors(path: Path) -> dict[str, Any]:
    """Tensors and plain values. A file that asks to run code is refused."""
    try:
        if zipfile.is_zipfile(path):  # torch writes checksums, but does not read them
            with zipfile.ZipFile(path) as archive:
                if any(entry.CRC for entry in archive.infolist()) and archive.testzip():
                    raise zipfile.BadZipFile
        return dict(torch.load(path, map_location="cpu", weights_only=True))
    except Exception as error:  # each way of being damaged has an error type of its own
        reason = type(error).__name__
        raise UserError(f"{path} is damaged or holds more than tensors ({reason})") from error
