"""Write pieces that are longer than the context, a window at a time.

    window 1   start | bar 1 | bar 2 | bar 3 | bar 4 | ba
    window 2                 start | bar 3 | bar 4 | bar 5 | bar 6 | b

Each window opens with the last whole bars of the one before, just as an excerpt does in training.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from generate import Sampling, generate
from model import GPT
from recipes.common import chunks
from recipes.music.midi import Codec
from support.console import StatusLine
from support.memory import generation_batch


def compose(
    model: GPT, codec: Codec, conditions: Sequence[np.ndarray], sampling: Sampling, bars: int
) -> list[np.ndarray]:
    """The tokens of a piece for each condition, `bars` bars long."""
    context = model.config.context
    pieces = [np.empty(0, np.int64) for _ in conditions]
    openings = dict(enumerate(pieces))  # of the pieces that are not finished
    with StatusLine() as status:
        while openings:
            status.show(f"composing {len(openings):,} of {len(pieces):,} pieces")
            for numbers in chunks(list(openings), generation_batch(model)):
                sampling = replace(sampling, seed=sampling.seed + 1)
                own = [openings.pop(n) for n in numbers]
                room = context - max(map(len, own))
                windows = _write(
                    model,
                    codec,
                    own,
                    [conditions[n] for n in numbers],
                    replace(sampling, max_tokens=room),
                )
                for n, written in zip(numbers, windows, strict=True):
                    pieces[n] = np.array([*pieces[n], *written], np.int64)
                    if (pieces[n] == codec.bar).sum() <= bars:
                        pieces[n] = _to_a_bar_line(codec, pieces[n], redo=codec.bar in written[1:])
                        openings[n] = _next_opening(codec, pieces[n], context // 2)
    return [codec.first_bars(piece, bars) for piece in pieces]


def _write(
    model: GPT,
    codec: Codec,
    openings: Sequence[np.ndarray],
    conditions: Sequence[np.ndarray],
    sampling: Sampling,
) -> list[list[int]]:
    """What follows each opening. Tokens that cannot follow the one before are ruled out."""
    prompts = [[codec.tokenizer.start, *opening.tolist()] for opening in openings]

    def steer(logits: torch.Tensor, written: list[list[int]]) -> torch.Tensor:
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
