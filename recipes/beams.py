"""Beam search: follow the few likeliest continuations, so that a late token can undo an early one.

Shapes: B prompts, K beams for each, V tokens in the vocabulary.
"""

from collections.abc import Sequence
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from batches import pad_conditions
from generate import Predictor
from model import GPT
from recipes.work import chunks


@torch.no_grad()
def beam_search(
    model: GPT,
    prompts: Sequence[list[int]],
    K: int,
    max_tokens: int,
    end: int,
    allowed: Tensor,
    conditions: Sequence[np.ndarray] = (),
) -> list[list[list[int]]]:
    """For each prompt, the K continuations found, the likeliest first: in `allowed` (V,) tokens,
    and without their `end`. They stop at the end of the context. One beam is greedy decoding."""
    device = model.head.device
    B = len(prompts)
    V = len(allowed)
    owners = torch.arange(B, device=device).repeat_interleave(K)
    predict = Predictor(model, prompts, max_tokens, end, conditions)
    logits = predict(prompts)[owners]

    # A prompt is read once, and copied for its beams. At first only one of them counts.
    cache = predict.cache
    cache.layers = {layer: (k[owners], v[owners]) for layer, (k, v) in cache.layers.items()}
    cache.padding = cache.padding[owners]
    predict.conditions = [one for one in conditions for _ in range(K)]
    predict.condition = pad_conditions(predict.conditions, device)
    beams = [prompt for prompt in prompts for _ in range(K)]
    scores = torch.full((B, K), -torch.inf, device=device)
    scores[:, 0] = 0
    done = torch.zeros(B * K, 1, dtype=torch.bool, device=device)
    ending = torch.full((V,), -torch.inf, device=device)  # the log_p of a beam that can only end
    ending[end] = 0
    for _ in range(max_tokens):
        done |= done.new_tensor([[len(beam) >= model.config.context] for beam in beams])
        log_p = logits[:, :V].masked_fill(~allowed, -torch.inf).log_softmax(dim=1)
        log_p = torch.where(done, ending, log_p)
        # Of every beam with every token, (B, K * V), the best K survive.
        scores, best = (scores.view(-1, 1) + log_p).view(B, K * V).topk(K)
        parents = owners * K + best.flatten() // V
        tokens = best.flatten() % V
        done = done[parents] | (tokens == end)[:, None]
        survivors = zip(parents.tolist(), tokens.tolist(), done.flatten().tolist(), strict=True)
        beams = [beams[b] if ended else [*beams[b], token] for b, token, ended in survivors]
        if done.all():
            break
        for kept in chain(*cache.layers.values()):  # a survivor takes its parent's keys and values
            kept[:, :, predict.T : cache.length] = kept[parents, :, predict.T : cache.length]
        cache.padding = cache.padding[parents] + done  # an ended beam keeps its position
        logits = predict(beams)
    return [
        [beam[len(prompt) :] for beam in own]
        for prompt, own in zip(prompts, chunks(beams, K), strict=True)
    ]
