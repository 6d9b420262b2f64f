"""Beam search: follow the few likeliest continuations, so that a late token can undo an early one.

Shapes: B prompts, K beams for each, V tokens in the vocabulary.
"""

from collections.abc import Sequence
from itertools import chain

import numpy as np
import torch
from torch import Tensor

import shortcuts
from batches import pad_conditions
from generate import cached_logits, next_logits, start_cache
from model import GPT, Condition


@torch.no_grad()
def beam_search(
    model: GPT,
    prompts: Sequence[list[int]],
    K: int,
    max_tokens: int,
    end: int,
    allowed: Tensor,
    conditions: Sequence[np.ndarray] = (),
    keep: int = 1,
) -> list[list[int]]:
    """The `keep` likeliest continuations found for each prompt in turn, in `allowed` (V,) tokens
    and without their `end`. They stop at the end of the context. One beam is greedy decoding."""
    device = model.head.device
    context = model.config.context
    B = len(prompts)
    V = len(allowed)
    ids, cache = start_cache(prompts, max_tokens, device)
    T = ids.shape[1]
    cached = shortcuts.allowed(model)
    condition = pad_conditions(conditions, device)
    if cached:
        logits = cached_logits(model, ids, condition, cache)
    else:
        logits = next_logits(model, prompts, conditions)

    # A prompt is read once, and copied for its beams. At first only one of them counts.
    owners = torch.arange(B, device=device).repeat_interleave(K)
    cache.layers = {layer: (k[owners], v[owners]) for layer, (k, v) in cache.layers.items()}
    cache.padding = cache.padding[owners]
    condition = condition and Condition(condition.vectors[owners], condition.mask[owners])
    conditions = [one for one in conditions for _ in range(K)]
    logits = logits[owners]
    room = context - T + cache.padding  # (B * K, 1): the tokens that each may write
    written = ids[owners, :0]
    scores = torch.eye(1, K, device=device).log().repeat(B, 1)  # 0, -inf, -inf ...
    ending = (torch.arange(V, device=device) == end).log()  # of a beam that can only end
    for n in range(max_tokens):
        log_p = logits[:, :V].masked_fill(~allowed, -torch.inf).log_softmax(dim=1)
        log_p = torch.where((written == end).any(1, keepdim=True) | (n >= room), ending, log_p)
        # Of every beam with every token, (B, K * V), the best K survive.
        scores, best = (scores.view(-1, 1) + log_p).view(B, K * V).topk(K)
        parents = owners * K + best.flatten() // V
        tokens = best.view(-1, 1) % V
        written = torch.cat([written[parents], tokens], dim=1)
        done = tokens == end
        if done.view(B, K)[:, :keep].all():  # scores only fall, so no other beam can overtake these
            break
        if cached:  # each survivor takes over its parent's keys and values
            for kept in chain(*cache.layers.values()):
                kept[:, :, T : cache.length] = kept[parents, :, T : cache.length]
            cache.padding = cache.padding[parents] + done  # an ended beam keeps its position
            logits = cached_logits(model, tokens, condition, cache)
        else:
            whole = [(prompts[b // K] + new)[:context] for b, new in enumerate(written.tolist())]
            logits = next_logits(model, whole, conditions)
    rows = written.unflatten(0, (B, K))[:, :keep].flatten(0, 1).tolist()
    return [row[: [*row, end].index(end)] for row in rows]
