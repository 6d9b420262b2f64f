"""Write pieces that are longer than the context, a window at a time.

    window 1   start | header | bar 1 | bar 2 | bar 3 | bar 4 | ba
    window 2                   start | header | bar 3 | bar 4 | bar 5 | bar 6 | b

The model writes the header once. Each window opens with it, and with the last whole bars of the
window before, just as an excerpt does in training.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from core.console import StatusLine
from generate import Sampling, generate, generation_batch
from model import GPT
from recipes.common import chunks
from recipes.music.midi import Codec


def compose(
    model: GPT,
    codec: Codec,
    conditions: Sequence[np.ndarray],
    sampling: Sampling,
    bars: int,
    with_header: bool = True,
) -> list[np.ndarray]:
    """The tokens of a piece for each condition, `bars` bars long."""
    context = model.config.context
    headers = (
        _headers(model, codec, conditions, sampling) if with_header else [[]] * len(conditions)
    )
    pieces = [np.array([codec.bar]) for _ in conditions]
    openings = dict(enumerate(pieces))  # of the pieces that are not finished
    with StatusLine() as status:
        while openings:
            status.show(f"composed {len(pieces) - len(openings):,} of {len(pieces):,} pieces")
            for numbers in chunks(list(openings), generation_batch(model)):
                sampling = replace(sampling, seed=sampling.seed + 1)
                own = [np.array([*headers[n], *openings.pop(n)]) for n in numbers]
                filling = replace(sampling, max_tokens=context - max(map(len, own)))
                windows = _write(model, codec, own, [conditions[n] for n in numbers], filling)
                for n, written in zip(numbers, windows, strict=True):
                    pieces[n] = np.array([*pieces[n], *written], np.int64)
                    if (pieces[n] == codec.bar).sum() <= bars:
                        pieces[n] = _to_a_bar_line(codec, pieces[n], redo=codec.bar in written)
                        half = (context - len(headers[n])) // 2
                        openings[n] = _next_opening(codec, pieces[n], half)
    return [codec.first_bars(piece, bars) for piece in pieces]


def _headers(
    model: GPT, codec: Codec, conditions: Sequence[np.ndarray], sampling: Sampling
) -> list[list[int]]:
    """Three pitches, and then programs up to the first bar."""

    def steer(logits: torch.Tensor, written: list[list[int]]) -> torch.Tensor:
        n = len(written[0])
        kinds = ["Pitch"] if n < 3 else ["Program"] if n == 3 else ["Program", "Bar"]
        allowed = torch.from_numpy(np.isin(codec.kinds, kinds)).to(logits.device)
        return logits.masked_fill(~allowed, -torch.inf)

    sampling, found = replace(sampling, max_tokens=min(20, model.config.context // 2)), []
    for some in chunks(conditions, generation_batch(model)):
        prompts = [[codec.tokenizer.start]] * len(some)
        found += generate(model, codec.tokenizer, prompts, sampling, some, steer)
    return [ids[: [*ids, codec.bar].index(codec.bar)] for ids in found]


def _write(
    model: GPT,
    codec: Codec,
    openings: Sequence[np.ndarray],
    conditions: Sequence[np.ndarray],
    sampling: Sampling,
) -> list[list[int]]:
    """What follows each opening, without tokens that cannot follow the one before."""
    prompts = [[codec.tokenizer.start, *opening.tolist()] for opening in openings]
    programs = np.flatnonzero(codec.kinds == "Program")
    named = np.array([np.isin(programs, ids[: ids.index(codec.bar)]) for ids in prompts])
    absent = torch.from_numpy(~named & named.any(axis=1, keepdims=True)).to(model.head.device)

    def steer(logits: torch.Tensor, written: list[list[int]]) -> torch.Tensor:
        # Only the header's instruments play. They share the others' probability, or a model that
        # wanted a note from another would write a rest.
        own = logits[:, programs].masked_fill(absent, -torch.inf)
        logits[:, programs] = own.log_softmax(dim=1) + logits[:, programs].logsumexp(1, True)
        previous = [(new or prompt)[-1] for prompt, new in zip(prompts, written, strict=True)]
        allowed = torch.from_numpy(codec.follows[previous]).to(logits.device)
        return logits.masked_fill(~allowed, -torch.inf)

    return generate(model, codec.tokenizer, prompts, sampling, conditions, steer)


def _to_a_bar_line(codec: Codec, piece: np.ndarray, redo: bool) -> np.ndarray:
    """Drop the unfinished bar to write it again; or, if it filled the window, keep its notes."""
    if redo:
        return piece[: np.flatnonzero(piece == codec.bar)[-1] + 1]
    whole_notes = np.flatnonzero(np.isin(codec.kinds[piece], ["Duration", "TimeSig"]))
    return np.append(piece[: whole_notes[-1] + 1], codec.bar)


def _next_opening(codec: Codec, piece: np.ndarray, room: int) -> np.ndarray:
    """As many of the last whole bars as fit, and the `Bar` that the piece ends on."""
    starts = np.flatnonzero(piece == codec.bar)
    first = starts[starts >= len(piece) - room][0]
    if first == starts[-1]:
        return piece[-1:]
    return np.append(codec.excerpt(piece, first, starts[-1]), codec.bar)
