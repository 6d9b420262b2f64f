"""The config.json and the weights that others publish, as our model needs them.

Ours is `transformers`' layout. nanoGPT's has the same names, but stores matrices (out, in).
Whatever would make a model compute something other than our GPT-2 is refused, never ignored.
"""

import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from errors import UserError, explained, need
from support.files import read_json
from tokenizer import Tokenizer

# In order of preference. An index lists the shards of a large model.
WEIGHT_FILES = [
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "adapter_model.safetensors",
    "adapter_model.bin",
]
_GPT2_ONLY: dict[str, list[Any]] = {
    "activation_function": ["gelu_new", "gelu_pytorch_tanh", "gelu_fast"],  # one tanh formula
    "layer_norm_epsilon": [1e-5],
    "scale_attn_weights": [True],
    "scale_attn_by_inverse_layer_idx": [False],
}
_SIZES = ["vocab_size", "n_layer", "n_head", "n_embd"]
_MASK_BUFFER = re.compile(r"h\.\d+\.(attn|crossattention)\.(masked_)?bias")
_PREFIXES = re.compile(r"^((_orig_mod|module|model|transformer)\.)+")
_MATRIX = re.compile(r"h\.\d+\..*(c_attn|q_attn|c_proj|c_fc)\.weight")


def config(described: dict[str, Any], name: str) -> dict[str, Any]:
    """A renamed GPT-2 passes: a type's name proves nothing, and the weights are checked next."""
    if described.get("model_type") == "flatgpt":
        return described
    context = described.get("n_positions") or described.get("block_size") or described.get("n_ctx")
    sizes = {key: described.get(key) for key in _SIZES} | {"n_positions": context}
    if not all(isinstance(size, int) and size > 0 for size in sizes.values()):
        kind = described.get("model_type", "unnamed")
        raise UserError(f"{name} is a {kind} model, or its config.json lacks GPT-2's sizes")
    for key, allowed in _GPT2_ONLY.items():
        if described.get(key, allowed[0]) not in allowed:
            raise UserError(f"{name} has {key} = {described[key]}, where GPT-2 has {allowed[0]}")
    return sizes | {
        "n_inner": described.get("n_inner") or 4 * described["n_embd"],
        "resid_pdrop": described.get("resid_pdrop", 0.0),
        "add_cross_attention": bool(described.get("add_cross_attention")),
    }


def weights(folder: Path, name: str, load_pickle: Callable[[Path], Any]) -> dict[str, Tensor]:
    found: dict[str, Tensor] = {}
    for file in weight_files(folder):
        is_safe = file.suffix == ".safetensors"
        load = need("safetensors.torch", "hub").load_file if is_safe else load_pickle
        with explained(f"{file} is damaged"):
            found |= load(file)
    if not all(isinstance(tensor, Tensor) for tensor in found.values()):
        raise UserError(f"{name} holds other things than weights in its weights file")
    found = {_PREFIXES.sub("", key): tensor for key, tensor in found.items()}
    if read_json(folder / "config.json").get("model_type") == "flatgpt":
        return found  # only we write these, and they may have any layers in any layout

    found = {key: tensor for key, tensor in found.items() if not _MASK_BUFFER.fullmatch(key)}
    head = found.pop("lm_head.weight", None)
    if head is not None and not torch.equal(found.setdefault("wte.weight", head), head):
        raise UserError(f"{name} has an lm_head.weight that is not tied to its embedding")
    # Square matrices cannot show which way they lie, so the (C, 3C) one speaks for all.
    qkv = found.get("h.0.attn.c_attn.weight")
    if qkv is not None and qkv.ndim == 2 and qkv.shape[0] == 3 * qkv.shape[1]:
        return {key: t.T if _MATRIX.fullmatch(key) else t for key, t in found.items()}
    return found


def from_nanogpt(stored: dict[str, Any], name: str) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The config and the weights in a ckpt.pt. A model without biases gets zeros for them."""
    if not {"model_args", "model"} <= stored.keys():
        raise UserError(f"{name} is not nanoGPT's ckpt.pt; name a model's folder")
    found = dict(stored["model"])
    for key, weight in stored["model"].items():
        if re.search(r"(c_\w+|ln_\w)\.weight$", key):
            found.setdefault(key.removesuffix("weight") + "bias", weight.new_zeros(len(weight)))
    return stored["model_args"], found


def weight_files(folder: Path) -> list[Path]:
    for path in filter(Path.is_file, (folder / name for name in WEIGHT_FILES)):
        if path.suffix != ".json":
            return [path]
        shards = set(read_json(path).get("weight_map", {}).values())
        return [folder / Path(shard).name for shard in sorted(shards)]
    raise UserError(f"{folder} has no weights: neither model.safetensors nor pytorch_model.bin")


def without_padding(tokenizer: Tokenizer, n_embeddings: int, name: str) -> Tokenizer:
    """People add a last token for padding, and then give it no embedding. Any other needs one."""
    last = len(tokenizer) - 1
    if last != n_embeddings or ("pad", last) not in tokenizer.roles or last == tokenizer.end:
        raise UserError(f"{name} has {len(tokenizer)} tokens but only {n_embeddings} embeddings")
    return replace(
        tokenizer,
        tokens=tokenizer.tokens[:last],
        control=tokenizer.control - {last},
        added=tokenizer.added - {last},
        roles=tuple(role for role in tokenizer.roles if role[1] != last),
    )
