"""Write text with a model: pick a token from its prediction, append it, and predict again.

Shapes: B sequences, T tokens in each, V tokens in the vocabulary.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

import shortcuts
from batches import pad_conditions, padded
from cache import Cache
from model import GPT
from tokenizer import Tokenizer

# Changes the logits (B, V) before each choice, given what each sequence has written so far.
Steer = Callable[[Tensor, list[list[int]]], Tensor]


@dataclass(frozen=True)
class Sampling:
    max_tokens: int = 200
    temperature: float = 0.8  # divides the logits: 1 follows the model, and 0 takes the likeliest
    top_k: int = 0  # if not 0, choose only among this many likeliest tokens
    top_p: float = 1.0  # choose only among the fewest tokens that have this much probability
    seed: int = 0
    repetition_penalty: float = 1.0  # above 1, a token that has occurred becomes less likely


def choose(logits: Tensor, sampling: Sampling, random: torch.Generator) -> Tensor:
    """One token (B,) for each sequence, from its logits (B, V)."""
    if sampling.temperature == 0:
        return logits.argmax(dim=1)
    B, V = logits.shape
    logits = (logits - logits.amax(dim=1, keepdim=True)) / max(sampling.temperature, 1e-30)
    tokens = torch.arange(V, device=logits.device).expand(B, V)
    if 0 < sampling.top_k < V:
        logits, tokens = logits.topk(sampling.top_k)
    p = logits.softmax(dim=1)
    if sampling.top_p < 1:
        # Sort only the tokens above this bar. All V could lie below it, and still hold only half
        # of the 1 - top_p that is cut off anyway.
        n = (p > (1 - sampling.top_p) / (2 * V)).sum(dim=1).max()
        p, order = p.topk(int(n))
        tokens = tokens.gather(1, order)
        p[:, 1:] *= p.cumsum(dim=1)[:, :-1] < sampling.top_p  # the first always stays
    # Lay the probabilities end to end, and take the one that a random point falls on. The point is
    # drawn on the CPU, so that a seed means the same whatever the device.
    ends = p.cumsum(dim=1) * (p > 0)  # no rounding in the sum may revive a token that was cut
    point = (1 - torch.rand(B, 1, generator=random)).to(p.device) * ends.amax(dim=1, keepdim=True)
    return tokens.gather(1, (ends >= point).byte().argmax(dim=1, keepdim=True))[:, 0]


def penalise(logits: Tensor, sequences: Sequence[list[int]], penalty: float) -> None:
    """Small models fall into loops. So lower the logits (B, V) of the tokens that each sequence has
    already (Keskar et al. 2019): a positive one is divided, and a negative one multiplied."""
    for row, ids in zip(logits, sequences, strict=True):
        row[ids] = torch.where(row[ids] > 0, row[ids] / penalty, row[ids] * penalty)


def next_logits(
    model: GPT, sequences: Sequence[list[int]], conditions: Sequence[np.ndarray]
) -> Tensor:
    """The plain way, without a KV cache: read each whole sequence, for its last logits (B, V)."""
    device, found = model.head.device, []
    size = max(1, 2**26 // (model.config.context * model.config.vocab_size))  # to fit in memory
    for start in range(0, len(sequences), size):
        some = sequences[start : start + size]
        ids = pad_sequence(list(map(torch.tensor, some)), batch_first=True).to(device)
        logits = model(ids, condition=pad_conditions(conditions[start : start + size], device))
        found.append(logits[range(len(some)), [len(sequence) - 1 for sequence in some]])
    return torch.cat(found)


class Predictor:
    """The same logits, call after call as the prompts grow by a token, from a KV cache."""

    def __init__(
        self,
        model: GPT,
        prompts: Sequence[Sequence[int]],
        max_tokens: int,
        conditions: Sequence[np.ndarray],
    ) -> None:
        self.model = model
        self.conditions = conditions
        self.condition = pad_conditions(conditions, model.head.device)
        self.may_cache = shortcuts.allowed(model)
        self.T = padded(max(map(len, prompts)))
        room = min(max_tokens, model.config.context + 1 - min(map(len, prompts)))
        padding = torch.tensor([self.T - len(ids) for ids in prompts], device=model.head.device)
        self.cache = Cache(self.T + room, padding)

    def __call__(self, sequences: Sequence[list[int]]) -> Tensor:
        model = self.model
        context = model.config.context
        # The cache serves until the context is full. From then on the window moves with each token,
        # so all positions change, and with them every key and value.
        if not self.may_cache or max(map(len, sequences)) > context:
            return next_logits(model, [ids[-context:] for ids in sequences], self.conditions)
        if self.cache.length:
            new = [ids[-1:] for ids in sequences]  # the cache holds all before these
        else:
            new = [[0] * (self.T - len(ids)) + ids for ids in sequences]  # padded on the left
        x = model.transform(torch.tensor(new, device=model.head.device), self.condition, self.cache)
        return model.exact_logits(x[:, -1])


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
    predict = Predictor(model, prompts, sampling.max_tokens, conditions)
    random = torch.Generator().manual_seed(sampling.seed)
    sequences = [list(prompt) for prompt in prompts]
    written: list[list[int]] = [[] for _ in prompts]
    for _ in range(sampling.max_tokens):
        # A model may have more rows than there are tokens.
        logits = predict(sequences)[:, : len(tokenizer)]
        if sampling.repetition_penalty != 1:
            penalise(logits, sequences, sampling.repetition_penalty)
        tokens = choose(steer(logits, written) if steer else logits, sampling, random).tolist()
        for sequence, new, token in zip(sequences, written, tokens, strict=True):
            sequence.append(token)
            new.append(token)
        yield tokens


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


def generation_batch(model: GPT) -> int:
    """How many sequences to generate at once, so that their KV caches stay small."""
    return max(1, min(256, 2**15 // model.config.context))
