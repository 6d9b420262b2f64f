"""Write text with a model: pick a token from its prediction, append it, and predict again.

Shapes: B sequences, V tokens in the vocabulary.
"""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from batches import pad_conditions, padded
from cache import Cache
from config import Sampling
from model import GPT
from tokenizer import Tokenizer

# Changes the logits (B, V) before each choice, given what each sequence has written so far.
Steer = Callable[[Tensor, list[list[int]]], Tensor]


def choose(logits: Tensor, sampling: Sampling, random: torch.Generator) -> Tensor:
    """One token (B,) for each sequence, from its logits (B, V)."""
    if sampling.temperature == 0:
        return logits.argmax(dim=1)
    logits = logits.cpu().double()  # on the CPU, a seed means the same whatever the device
    logits = (logits - logits.amax(dim=1, keepdim=True)) / sampling.temperature
    if 0 < sampling.top_k < logits.shape[1]:
        logits[logits < logits.topk(sampling.top_k).values[:, -1:]] = -math.inf
    p = logits.softmax(dim=1)
    if sampling.top_p < 1:
        descending, tokens = p.sort(dim=1, descending=True)
        descending[:, 1:] *= descending.cumsum(dim=1)[:, :-1] < sampling.top_p  # the first stays
        p.scatter_(1, tokens, descending)
    return torch.multinomial(p, 1, generator=random)[:, 0]


@torch.no_grad()
def next_tokens(
    model: GPT,
    tokenizer: Tokenizer,
    prompts: Sequence[Sequence[int]],
    sampling: Sampling,
    conditions: Sequence[np.ndarray] = (),
    steer: Steer | None = None,
) -> Iterator[list[int]]:
    """One more token for every prompt, up to `max_tokens` times. The caller decides the end."""
    device, context = model.wte.weight.device, model.config.context
    condition = pad_conditions(conditions, device, padded) if len(conditions) else None
    random = torch.Generator().manual_seed(sampling.seed)
    written: list[list[int]] = [[] for _ in prompts]
    cache = None
    for n_written in range(sampling.max_tokens):
        if cache is None or cache.length == cache.capacity:
            # Begin from the last `context` tokens. Past the context that happens for every token:
            # the window moves, so all positions change, and with them every cached key.
            whole = [[*prompt, *new] for prompt, new in zip(prompts, written, strict=True)]
            windows = [sequence[-context:] for sequence in whole]
            longest = max(map(len, windows))
            T, room = padded(longest), min(context - longest, sampling.max_tokens - n_written)
            cache = Cache(T + room, torch.tensor([T - len(w) for w in windows], device=device))
            ids = torch.tensor([[0] * (T - len(w)) + w for w in windows], device=device)
        x, _ = model.transform(ids, condition, cache)
        logits = model.logits(x[:, -1])[:, : len(tokenizer)].float()
        tokens = choose(steer(logits, written) if steer else logits, sampling, random)
        ids = tokens[:, None].to(device)
        for new, token in zip(written, tokens.tolist(), strict=True):
            new.append(token)
        yield [new[-1] for new in written]


def generate(
    model: GPT,
    tokenizer: Tokenizer,
    prompts: Sequence[Sequence[int]],
    sampling: Sampling,
    conditions: Sequence[np.ndarray] = (),
    steer: Steer | None = None,
) -> list[list[int]]:
    """Each prompt's continuation as ids, up to but without its first end token."""
    written: list[list[int]] = [[] for _ in prompts]
    going = set(range(len(prompts)))
    for tokens in next_tokens(model, tokenizer, prompts, sampling, conditions, steer):
        going = {b for b in going if tokens[b] != tokenizer.end}
        if not going:
            break
        for b in going:
            written[b].append(tokens[b])
    return written
