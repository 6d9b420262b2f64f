"""Beam search: follow the few likeliest continuations, so that a late token can undo an early one.

Shapes: B prompts, K beams for each, V tokens in the vocabulary.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from batches import pad_conditions, padded
from core.trials import cache_agrees
from generate import last_vectors, start_cache
from model import GPT, Condition


@torch.no_grad()
def beam_search(
    model: GPT,
    prompts: Sequence[Sequence[int]],
    K: int,
    max_tokens: int,
    end: int,
    allowed: Tensor,
    conditions: Sequence[np.ndarray] = (),
    keep: int = 1,
) -> list[list[int]]:
    """The `keep` likeliest continuations found for each prompt in turn, in `allowed` (V,) tokens
    and without their `end`. They stop at the end of the context. One beam is greedy decoding."""
    device, B, V = model.head.device, len(prompts), len(allowed)
    lengths = torch.tensor(list(map(len, prompts)), device=device)
    ids, cache = start_cache([list(prompt) for prompt in prompts], max_tokens, device)
    T = ids.shape[1]
    cached = cache_agrees(model, T + max_tokens)
    condition = pad_conditions(conditions, device, padded)
    if cached:
        x = model.transform(ids, condition, cache)[0][:, -1]
    else:
        x = last_vectors(model, [list(prompt) for prompt in prompts], condition)

    # A prompt is read once, and copied for its beams. At first only one of them counts.
    owners = torch.arange(B, device=device).repeat_interleave(K)
    cache.layers = {layer: (k[owners], v[owners]) for layer, (k, v) in cache.layers.items()}
    cache.padding, x, written = cache.padding[owners], x[owners], ids[owners, :0]
    condition = condition and Condition(condition.vectors[owners], condition.mask[owners])
    scores = torch.tensor([[0.0] + [-torch.inf] * (K - 1)] * B, device=device)
    ending = torch.where(torch.arange(V, device=device) == end, 0.0, -torch.inf)
    done = torch.zeros(B * K, 1, dtype=torch.bool, device=device)
    for _ in range(max_tokens):
        log_p = model.exact_logits(x)[:, :V].masked_fill(~allowed, -torch.inf).log_softmax(dim=1)
        done |= lengths[owners, None] + written.shape[1] >= model.config.context
        log_p = torch.where(done, ending, log_p)  # an ended beam keeps its score
        # Of every beam with every token, (B, K * V), the best K survive.
        scores, best = (scores.view(-1, 1) + log_p).view(B, K * V).topk(K)
        parents, tokens = owners * K + best.flatten() // V, best.view(-1, 1) % V
        written, done = torch.cat([written[parents], tokens], dim=1), tokens == end
        if done.view(B, K)[:, :keep].all():  # scores only fall, so no other beam can overtake these
            break
        if not cached:
            whole = [[*prompts[n // K], *new] for n, new in enumerate(written.tolist())]
            x = last_vectors(model, [ids[: model.config.context] for ids in whole], condition)
            continue
        # Each survivor takes over its parent's keys and values.
        for kept in (tensor for pair in cache.layers.values() for tensor in pair):
            kept[:, :, T : cache.length] = kept[parents, :, T : cache.length]
        cache.padding = cache.padding[parents] + done  # an ended beam must not outrun the context
        x = model.transform(tokens, condition, cache)[0][:, -1]
    rows = written.unflatten(0, (B, K))[:, :keep].flatten(0, 1).tolist()
    return [row[: [*row, end].index(end)] for row in rows]
