"""Between our model and the config.json and weights that others publish.

Ours is `transformers`' layout. nanoGPT's has the same names, but stores matrices (out, in).
Whatever would make a model compute something other than our GPT-2 is refused, never ignored.
"""

import re
from collections.abc import Mapping
from dataclasses import Field, fields
from typing import Any

import torch
from torch import Tensor

from errors import UserError
from model import GPTConfig

# `transformers` does not know this type, so it refuses such a model instead of loading half of it.
EXTENDED_TYPE = "flatgpt"
_GPT2_FIELDS = ["vocab_size", "context", "n_layer", "n_head", "n_embd", "n_inner", "dropout"]
_OUR_FIELDS = ["experts", "experts_per_token", "condition_width", "slots"]
_GPT2_ONLY: dict[str, list[Any]] = {
    "activation_function": ["gelu_new", "gelu_pytorch_tanh", "gelu_fast"],  # one tanh formula
    "layer_norm_epsilon": [1e-5],
    "scale_attn_weights": [True],
    "scale_attn_by_inverse_layer_idx": [False],
}
_MASK_BUFFER = re.compile(r"h\.\d+\.(attn|crossattention)\.(masked_)?bias")
_PREFIXES = re.compile(r"^((_orig_mod|module|model|transformer)\.)+")
_MATRIX = re.compile(r"h\.\d+\..*(c_attn|q_attn|c_proj|c_fc)\.weight")


def config_to_json(config: GPTConfig, start: int, end: int, is_gpt2: bool) -> dict[str, Any]:
    """Every field of the config. `is_gpt2` says whether the model's code computes a GPT-2."""
    described: dict[str, Any] = {
        "model_type": "gpt2",
        "architectures": ["GPT2LMHeadModel"],
        "vocab_size": config.vocab_size,
        "n_positions": config.context,
        "n_ctx": config.context,  # for llama.cpp's converter
        "n_layer": config.n_layer,
        "n_head": config.n_head,
        "n_embd": config.n_embd,
        "n_inner": config.n_inner,
        "add_cross_attention": config.condition_width > 0,
        "activation_function": "gelu_new",
        "layer_norm_epsilon": 1e-5,
        "tie_word_embeddings": True,
        **dict.fromkeys(["embd_pdrop", "attn_pdrop", "resid_pdrop"], config.dropout),
        "bos_token_id": start,
        "eos_token_id": end,
    }
    added = {f.name: getattr(config, f.name) for f in _added_fields()}
    changed = any(added[f.name] != f.default for f in _added_fields())
    if changed or not is_gpt2 or config.experts or config.projects_condition:
        del described["architectures"]
        described["model_type"] = EXTENDED_TYPE
        described |= {name: getattr(config, name) for name in _OUR_FIELDS}
    # The list tells a GPTConfig without those fields that it cannot load this model.
    return described | added | ({"added_fields": list(added)} if added else {})


def _added_fields() -> list[Field[Any]]:
    """Those that somebody has added to GPTConfig."""
    return [f for f in fields(GPTConfig) if f.name not in _GPT2_FIELDS + _OUR_FIELDS]


def config_from_json(described: Mapping[str, Any], name: str) -> GPTConfig:
    """A renamed GPT-2 passes: a type's name proves nothing, and the weights are checked next."""
    context = described.get("n_positions") or described.get("block_size") or described.get("n_ctx")
    sizes = {key: described.get(key) for key in ("vocab_size", "n_layer", "n_head", "n_embd")}
    if not all(isinstance(size, int) and size > 0 for size in [context, *sizes.values()]):
        kind = described.get("model_type", "unnamed")
        raise UserError(f"{name} is a {kind} model, or its config.json lacks GPT-2's sizes")
    added, known = described.get("added_fields", []), {f.name for f in _added_fields()}
    if is_extended(described) and (unknown := sorted(set(added) - known)):
        raise UserError(
            f"{name} has {unknown[0]} = {described[unknown[0]]}, and this GPTConfig has no such "
            "field; load it with the code that trained it"
        )
    for key, allowed in _GPT2_ONLY.items():
        if key not in added and described.get(key, allowed[0]) not in allowed:
            raise UserError(f"{name} has {key} = {described[key]}, where GPT-2 has {allowed[0]}")
    width = described["n_embd"]
    values: dict[str, Any] = {
        "context": context,
        "n_inner": described.get("n_inner") or 4 * width,
        "dropout": described.get("resid_pdrop", 0.0),
        "condition_width": width if described.get("add_cross_attention") else 0,
    }
    for key in [*(_OUR_FIELDS if is_extended(described) else []), *known.intersection(added)]:
        values[key] = tuple(described[key]) if isinstance(described[key], list) else described[key]
    return GPTConfig(**sizes, **values)  # type: ignore[arg-type]


def is_extended(described: Mapping[str, Any]) -> bool:
    return described.get("model_type") == EXTENDED_TYPE


def rename_weights(stored: Mapping[str, Tensor], name: str, extended: bool) -> dict[str, Tensor]:
    if extended:  # only we write these, and they may have any layers in any layout
        return {key.removeprefix("transformer."): tensor for key, tensor in stored.items()}
    weights = {_PREFIXES.sub("", key): tensor for key, tensor in stored.items()}
    weights = {key: tensor for key, tensor in weights.items() if not _MASK_BUFFER.fullmatch(key)}
    head = weights.pop("lm_head.weight", None)
    if head is not None and not torch.equal(weights.setdefault("wte.weight", head), head):
        raise UserError(f"{name} has an lm_head.weight that is not tied to its embedding")
    # Square matrices cannot show which way they lie, so the (C, 3C) one speaks for all.
    qkv = weights.get("h.0.attn.c_attn.weight")
    if qkv is not None and qkv.ndim == 2 and qkv.shape[0] == 3 * qkv.shape[1]:
        weights = {key: t.T if _MATRIX.fullmatch(key) else t for key, t in weights.items()}
    return weights


def check_weights(weights: Mapping[str, Tensor], expected: Mapping[str, Tensor], name: str) -> None:
    for problem, keys in (
        ("weights that model.py's model does not", weights.keys() - expected.keys()),
        ("no weights for", expected.keys() - weights.keys()),
    ):
        if keys:
            more = f" and {len(keys) - 3} more" if len(keys) > 3 else ""
            raise UserError(f"{name} has {problem}: {', '.join(sorted(keys)[:3])}{more}")
    for key, tensor in expected.items():
        if weights[key].shape != tensor.shape:
            found, wanted = tuple(weights[key].shape), tuple(tensor.shape)
            raise UserError(f"{name} has {key} of shape {found}, but its config implies {wanted}")
