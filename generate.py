"""Write text with a model: pick a token from its prediction, append it, and predict again.

Shapes: B sequences, T tokens in each, V tokens in the vocabulary.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from batches import pad_conditions, padded
from cache import Cache
from model import GPT, Condition
from moe import MixtureOfExperts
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
    """One token (B,) for each sequence, from its logits (B, V). In the plainest case, this is

        torch.multinomial((logits / temperature).softmax(dim=1), 1)

    Top-k first drops all but the k likeliest tokens. Top-p sorts the tokens, and drops those that
    come after their probabilities have added up to p.
    """
    if sampling.temperature == 0:
        return logits.argmax(dim=1)
    B, V = logits.shape
    logits = (logits - logits.amax(dim=1, keepdim=True)) / max(sampling.temperature, 1e-30)
    tokens = torch.arange(V, device=logits.device).expand(B, V)
    if 0 < sampling.top_k < V:
        logits, tokens = logits.topk(sampling.top_k)
    p = logits.softmax(dim=1)
    if sampling.top_p < 1:
        # Sorting is slow, so first leave out the tokens below this bar. Together they hold less
        # than 1 - top_p, so top-p would drop them anyway.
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


def cached_logits(model: GPT, new: Tensor, condition: Condition | None, cache: Cache) -> Tensor:
    """The quick way: read only the `new` tokens (B, T), since the cache holds all before them."""
    return model.exact_logits(model.transform(new, condition, cache)[:, -1])


class Predictor:
    """The logits for the next token, call after call as the prompts grow by one."""

    def __init__(
        self,
        model: GPT,
        prompts: Sequence[Sequence[int]],
        max_tokens: int,
        end: int,
        conditions: Sequence[np.ndarray],
    ) -> None:
        self.model = model
        self.end = end
        self.conditions = conditions
        self.condition = pad_conditions(conditions, model.head.device)
        self.T = padded(max(map(len, prompts)))
        room = min(max_tokens, model.config.context + 1 - min(map(len, prompts)))
        padding = torch.tensor([self.T - len(ids) for ids in prompts], device=model.head.device)
        self.cache = Cache(self.T + room, padding, fixed_shape=model.cuda_graphs)
        self.may_cache = model.shortcuts is not False and not is_patched(model)
        self._step: Callable[[Tensor], Tensor] | None = None

    def __call__(self, sequences: Sequence[list[int]]) -> Tensor:
        model, cache, context = self.model, self.cache, self.model.config.context
        longest = max(sequences, key=len)
        # The cache serves until the context is full. From then on the window moves with each token,
        # so all positions change, and with them every key and value.
        self.may_cache = self.may_cache and len(longest) <= context and cache_holds(self, longest)
        if not self.may_cache:
            return next_logits(model, [ids[-context:] for ids in sequences], self.conditions)

        step = partial(cached_logits, model, condition=self.condition, cache=cache)
        if not cache.length:
            prompts = [[0] * (self.T - len(ids)) + ids for ids in sequences]  # padded on the left
            return step(torch.tensor(prompts, device=model.head.device))
        new = torch.tensor([ids[-1:] for ids in sequences], device=model.head.device)
        self._step = self._step or (as_cuda_graph(step, new) if model.cuda_graphs else step)
        return self._step(new)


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
    predict = Predictor(model, prompts, sampling.max_tokens, tokenizer.end, conditions)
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


# That was generation. The cache assumes that tokens meet only in attention, under its mask, and an
# edit of the model may break that. So the rest of this file measures whether it still holds.

# For each model, the length up to which the cache has given the plain logits, or FAILED.
checked_length: WeakKeyDictionary[GPT, int] = WeakKeyDictionary()
FAILED = -1
_layers: WeakKeyDictionary[GPT, list[object]] = WeakKeyDictionary()


def note_cache(model: GPT, agrees: bool) -> None:
    """Take over what a run has measured on a whole context."""
    checked_length[model] = model.config.context if agrees else FAILED


def cache_holds(predictor: Predictor, ids: list[int]) -> bool:
    """Compare the cache with the plain way before it serves a longer sequence than it has been
    compared on. A model that is new here, or whose layers have changed, gets a short comparison."""
    model = predictor.model
    known = checked_length.get(model, 0)
    if known == FAILED:
        return False
    if (predictor.cache.length or _has_same_layers(model)) and len(ids) <= known:
        return True
    length = max(16, 4 * len(ids)) if len(ids) > known else 8
    condition = pad_conditions(predictor.conditions[:1], model.head.device)
    agrees = cache_agrees(model, probe_text(model, ids, predictor.end, length), condition)
    checked_length[model] = max(known, length) if agrees else FAILED
    if not agrees:
        print("the KV cache gives other logits here; sampling without it", file=sys.stderr)
    return agrees


def _has_same_layers(model: GPT) -> bool:
    """As at the last call for this model."""
    layers = model.named_modules(remove_duplicate=False)
    before = _layers.get(model)
    _layers[model] = [(id(layer), type(layer).forward) for _, layer in layers]
    return _layers[model] == before


def cache_agrees(model: GPT, ids: Tensor, condition: Condition | None) -> bool:
    """Whether ids (1, T), padded on the left and fed in two parts, end in the plain logits."""
    cache = Cache(3 + ids.shape[1], ids.new_tensor([3]))
    parts = nn.functional.pad(ids, (3, 0)).tensor_split([-1], dim=1)
    with probing(model):
        plain = model(ids, condition=condition)[:, -1]
        try:
            cached = [cached_logits(model, part, condition, cache) for part in parts]
        except Exception:  # an edit that was written with no thought of a cache can fail in any way
            return False
    return agree(plain, cached[-1])


def agree(one: Tensor, other: Tensor) -> bool:
    """Whether they differ by no more than rounding in fp32: a ten-thousandth of a usual value."""
    # They are compared a part at a time, to save memory.
    parts = zip(one.flatten().split(2**20), other.flatten().split(2**20), strict=True)
    usual = one.flatten()[-4096:].abs().nanmedian().item()
    return one.shape == other.shape and all(a.allclose(b, 1e-4, 1e-4 * usual) for a, b in parts)


def probe_text(model: GPT, ids: Sequence[int], end: int, length: int) -> Tensor:
    """These ids as a batch (1, T), cut or filled up with other tokens, with an end token midway."""
    T = min(length, model.config.context)
    filler = [(11 + 37 * n) % model.config.vocab_size for n in range(T)]
    text = [*ids, *filler][:T]
    text[T // 2] = end
    return torch.tensor([text], device=model.head.device)


@contextmanager
def probing(model: GPT) -> Iterator[None]:
    """Meanwhile the model computes in true fp32, without dropout or compiling. A weight that is
    still zero would hide the layer that it is in, so it is random instead."""
    random, device = torch.Generator().manual_seed(0), model.head.device
    training, precision = model.training, torch.backends.cuda.matmul.fp32_precision
    eager = torch.compiler.set_stance("force_eager") if model.compiled else nullcontext()
    with ExitStack() as undo:
        for layer in model.modules():
            # The grouped kernel rounds in another way, which could flip a later router's choice.
            if isinstance(layer, MixtureOfExperts) and layer.grouped:
                undo.callback(setattr, layer, "grouped", True)
                layer.grouped = False
            for name, weight in layer.named_parameters(recurse=False):
                undo.callback(setattr, layer, name, weight)
                values = weight.detach().float()
                if not values.flatten()[:1000].any():
                    values = 0.05 * torch.randn(weight.shape, generator=random).to(weight.device)
                setattr(layer, name, nn.Parameter(values, weight.requires_grad))
        undo.callback(model.train, training)
        model.eval()
        undo.callback(setattr, torch.backends.cuda.matmul, "fp32_precision", precision)
        torch.backends.cuda.matmul.fp32_precision = "ieee"
        with torch.no_grad(), torch.autocast(device.type, enabled=False), eager:
            yield


def is_patched(model: GPT) -> bool:
    """A hook, or a method that was replaced in one layer, may expect to see whole sequences."""
    hooks = [nn.modules.module._global_forward_hooks, nn.modules.module._global_forward_pre_hooks]
    for layer in model.modules():
        hooks += [layer._forward_hooks, layer._forward_pre_hooks]
        if any(callable(getattr(type(layer), name, None)) for name in vars(layer)):
            return True
    return any(hooks)


def as_cuda_graph(step: Callable[[Tensor], Tensor], new: Tensor) -> Callable[[Tensor], Tensor]:
    """One token's kernels take a GPU less time to run than Python takes to launch them. So record
    them once, and replay them with one launch. They read and write the same memory each time."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        logits = step(new)

    def replay(tokens: Tensor) -> Tensor:
        new.copy_(tokens)
        graph.replay()
        return logits.clone()

    return replay
