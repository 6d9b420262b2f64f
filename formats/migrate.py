"""What earlier releases stored, as today's code needs it. Nothing imports this file until it
meets a file of theirs. tests/format-* has samples of each.
"""

from pathlib import Path
from typing import Any

import numpy as np
import torch

from data import permute
from formats.fingerprint import agree
from model import GPT, Condition
from moe import record_routing
from support.files import digest


def run(described: dict[str, Any], folder: Path) -> dict[str, Any]:
    """A run.json of format 1. It had a list of the flags given, and a value for every setting."""
    settings, flags = described["settings"], described["flags"]
    settings["preset_tokenizer"] = settings["tokenizer"]
    left_open: dict[str, Any] = dict(tokenizer=None, compile=None, micro_batch=0)
    is_first = described.get("rules", 1) == 1  # a row's text then won over its conversation
    if settings["text_field"] == "text" and not is_first:
        left_open["text_field"] = ""
    settings |= {name: value for name, value in left_open.items() if name not in flags}
    settings["branch"] = settings.get("branch", "")
    if "steps" in flags:
        settings["epochs"] = 0.0
    described["id"] = described.get("id") or digest(str(folder.absolute()))

    by_rule = "eval_every", "save_every", "warmup_steps", "fineweb_shards"
    settings["derived"] = [name for name in by_rule if name not in flags and settings.get(name)]

    migrated = settings["migrated"] = {"by_position": True}
    if is_first:
        migrated["whole_shards"] = True  # token files were hashed past --max-tokens
    return described


def probe_agrees(model: GPT, stored: list[float]) -> bool:
    """A checkpoint recorded its own weights' answer to 16 tokens: at each, the highest logit and
    that of the token before."""
    config = model.config
    ids = (37 * torch.arange(min(16, config.context)) + 11) % config.vocab_size
    vectors = torch.arange(2.0 * config.condition_width).sin().view(1, 2, config.condition_width)
    condition = Condition(vectors, torch.ones(1, 2, dtype=torch.bool))
    with torch.no_grad(), torch.autocast("cpu", enabled=False), record_routing() as router_logits:
        x = model.transform(ids[None], condition if vectors.numel() else None)
        logits = model.logits(x)[0].nan_to_num()
    found = torch.stack([logits.amax(dim=1), logits[torch.arange(len(ids)), ids.roll(1)]])

    # From a router's tie on, another processor may have chosen another expert.
    tied = torch.zeros(len(ids), dtype=torch.bool)
    for routed in router_logits if config.experts > config.experts_per_token else []:
        *_, last, next_best = routed[0].topk(config.experts_per_token + 1).values.T
        tied |= last - next_best < 1e-4
    clear = tied.cumsum(dim=0) == 0
    return agree(torch.tensor(stored).view(2, -1)[:, clear], found[:, clear], 1e-4)


def same_ids(one: Any, other: Any) -> bool:
    """Whether two tokenizers differ at most in which special tokens a text can spell. Once, it
    could spell none."""
    if one.chat_template != other.chat_template:
        return False
    a, b = ((t.tokens, t.merges, t.start, t.end, t.control | t.added) for t in (one, other))
    return a == b and one.prefix_space == other.prefix_space


def _drawn(sizes: np.ndarray) -> list[int]:
    """Documents, taken in a fixed random order, that together make up to a tenth of the text."""
    room = int(sizes.sum()) // 10
    candidates = permute(np.arange(min(len(sizes), 2000)), len(sizes), [0]).tolist()
    held, size = [], 0
    for candidate in candidates:
        if size + int(sizes[candidate]) <= room:
            held.append(candidate)
            size += int(sizes[candidate])
    too_large = set(candidates) - set(held)
    if size > room // 10 or len(held) > 1000 or not too_large:
        return held
    # Only scraps fit. Add the smallest of the large documents; if there is but one, split that.
    return [*held, min(too_large, key=lambda c: (sizes[c], c))] if len(too_large) > 1 else []


def _by_hash(hashes: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Whole documents with the lowest hashes, up to a tenth by number and by size."""
    distinct, groups = np.unique(hashes, return_inverse=True)
    shares = np.bincount(groups, sizes) / max(1, sizes.sum())
    low = np.flatnonzero((distinct < 2**64 // 10) & (shares <= 0.1))
    low = low[: min(len(distinct) // 10, 2000)]
    held = low[shares[low].cumsum() <= 0.1 + 1e-9]
    if len(held) < 100 and shares[held].sum() < 0.01:  # mere scraps, or nothing
        larger = np.flatnonzero((shares >= 0.01) & (shares <= 0.5))[:1]
        if len(larger) or sizes.max(initial=0) <= sizes.sum() / 2:
            held = np.union1d(held, larger if len(larger) else np.flatnonzero(shares <= 0.5)[:1])
        else:
            held = larger
    return np.isin(groups, held)


def split(corpus: Any, by_position: bool) -> tuple[np.ndarray, np.ndarray, np.ndarray, str]:
    """The split of folders without passages, and of the runs that began before there were any: the
    documents' ends, the numbers of those held out, a mask of such rows, and the fingerprint."""
    ends, ones = np.asarray(corpus.documents)[:, 0], np.ones(len(corpus.rows), np.int8)
    sizes = np.asarray(corpus.documents)[1:, 1]
    if by_position or not corpus.hashes:
        is_held_row = np.isin(np.arange(len(ones)), _drawn(ones))
        return ends, np.array(sorted(_drawn(sizes)), int), is_held_row, corpus.fingerprint
    held = np.flatnonzero(_by_hash(np.asarray(corpus.hashes[0])[: len(sizes)], sizes))
    is_held_row = _by_hash(corpus.row_hashes(), ones)
    chosen = [held.tolist(), np.flatnonzero(is_held_row).tolist()]
    return ends, held, is_held_row, digest([corpus.fingerprint, *chosen])
