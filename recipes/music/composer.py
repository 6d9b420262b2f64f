"""Write pieces that are longer than the context, a window at a time.

    window 1   start | header | bar 1 | bar 2 | bar 3 | bar 4 | ba
    window 2                   start | header | bar 3 | bar 4 | bar 5 | bar 6 | b

The model writes the header once. Each window opens with it, and with the last whole bars of the
window before, just as an excerpt does in training. A piece stops at its last bar, or at the end
token, which the model may write after a chord on the tonic.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from generate import Sampling, generate, generation_batch
from model import GPT
from recipes.encoders import FrozenEncoder
from recipes.music.captions import sentences
from recipes.music.midi import Codec, codec_of
from recipes.work import chunks, progress

# A window does not show how long its piece is, so without a minimum the first cadence could end it.
MIN_BARS = 8
# A quarter of the places where a model would end are on the tonic. They make up for the others.
ENDING_ODDS = 4


class Composer(NamedTuple):
    model: GPT
    encoder: FrozenEncoder
    notes: Any  # of the model: `remi` describes its tokens, and `known` what a caption can ask for
    sampling: Sampling
    bars: int
    may_end: bool = False  # before that many bars

    def compose(self, captions: Sequence[str]) -> list[np.ndarray]:
        """The tokens of a piece for each caption."""
        model, encoder, notes, sampling, bars, may_end = self
        codec = codec_of(notes)
        pieces = []
        for some in chunks(progress(captions, len(captions), "composed"), generation_batch(model)):
            heads = [[codec.tokenizer.start]] * len(some)
            if "known" in notes:
                conditions = encoder.vectors(some)
                heads = _with_headers(model, codec, heads, conditions, sampling)
            else:  # a stored model from before headers, which read a sentence at a time
                conditions = [np.concatenate(encoder.vectors(sentences(text))) for text in some]
            pieces += write_bars(model, codec, heads, conditions, sampling, bars, may_end)
        return pieces


def _only(allowed: np.ndarray, logits: Tensor) -> Tensor:
    return logits.where(torch.from_numpy(allowed).to(logits.device), -torch.inf)


def _with_headers(
    model: GPT,
    codec: Codec,
    starts: Sequence[list[int]],
    conditions: Sequence[np.ndarray],
    sampling: Sampling,
) -> list[list[int]]:
    """Three pitches, and then programs up to the first bar."""

    def steer(logits: Tensor, written: list[list[int]]) -> Tensor:
        n = len(written[0])
        kinds = ["Pitch"] if n < 3 else ["Program"] if n == 3 else ["Program", "Bar"]
        return _only(np.isin(codec.kinds, kinds), logits)

    sampling = replace(sampling, max_tokens=min(20, model.config.context // 2))
    found = generate(model, codec.tokenizer, starts, sampling, conditions, steer)
    return [starts[0] + ids[: [*ids, codec.bar].index(codec.bar)] for ids in found]


def write_bars(
    model: GPT,
    codec: Codec,
    heads: Sequence[list[int]],  # the start token and the header
    conditions: Sequence[np.ndarray],
    sampling: Sampling,
    bars: int,
    may_end: bool = False,
) -> list[np.ndarray]:
    """The tokens of a piece for each condition. One that ended by itself has the end token last."""
    room = model.config.context + 1
    programs = np.flatnonzero(codec.kinds == "Program")
    metres = np.flatnonzero(codec.kinds == "TimeSig")
    named = np.array([np.isin(programs, head) for head in heads])
    may_play = named | ~named.any(axis=1, keepdims=True)

    def steer(logits: Tensor, written: list[list[int]]) -> Tensor:
        """The rows are those of the pieces that are still `going`, below."""
        # Only the header's instruments play. They share the others' probability, or a model that
        # wanted a note from another would write a rest.
        own = _only(may_play[going], logits[:, programs])
        logits[:, programs] = own.log_softmax(dim=1) + logits[:, programs].logsumexp(1, True)
        logits[:, codec.end] += np.log(ENDING_ODDS)
        previous = [ids[-1] if ids else codec.bar for ids in written]
        allowed = codec.follows[previous]
        for row, n in enumerate(going):
            if first_metre := pieces[n][1:2] or written[row][:1]:  # every bar restates it
                allowed[row, metres] &= metres == first_metre
            bar = begun[n] + written[row].count(codec.bar)
            if bar > bars or previous[row] == codec.end:  # the window stops here
                allowed[row] = False
                allowed[row, codec.end] = True
            elif may_end and bar >= MIN_BARS and codec.kinds[previous[row]] == "Duration":
                allowed[row, codec.end] = _is_on_tonic(codec, heads[n], written[row])
        return _only(allowed, logits)

    pieces = [[codec.bar] for _ in heads]  # each stops on what comes next: a `Bar`, or the end
    begun = [1] * len(heads)  # the number of bars in each
    while going := [n for n, p in enumerate(pieces) if p[-1] != codec.end and begun[n] <= bars]:
        prompts = [
            heads[n] + _opening(codec, pieces[n], (room - len(heads[n])) // 2) for n in going
        ]
        most = room - max(map(len, prompts))
        sampling = replace(sampling, max_tokens=most, seed=sampling.seed + 1)
        own = [conditions[n] for n in going]
        windows = generate(model, codec.tokenizer, prompts, sampling, own, steer)
        for n, written in zip(going, windows, strict=True):
            pieces[n] += _kept(codec, written, most)
            begun[n] = pieces[n].count(codec.bar)
    return [codec.first_bars(np.array(piece), bars) for piece in pieces]


def _is_on_tonic(codec: Codec, head: list[int], written: list[int]) -> bool:
    """Whether the last chord's lowest note is the header's first, in any octave. A small model
    learns the rhythm of an ending but not its pitch, so this is a rule. Drums may end anywhere."""
    chord = takewhile(lambda id: codec.kinds[id] != "Position", reversed(written))
    pitches = [id for id in chord if codec.kinds[id] == "Pitch"]
    return not pitches or (min(pitches) - head[1]) % 12 == 0


def _kept(codec: Codec, written: list[int], most: int) -> list[int]:
    """What stays of a window that had room for `most` tokens, up to the next `Bar` or the end."""
    if len(written) < most:  # an end token that follows a `Bar` is dropped with that bar
        return [*written, codec.end]
    if codec.bar in written:  # the unfinished bar will be written again
        return written[: np.flatnonzero(codec.kinds[written] == "Bar")[-1] + 1]
    # One bar has filled the window, and keeps its whole notes.
    stop = np.flatnonzero(np.isin(codec.kinds[written], ["Duration", "TimeSig"]))[-1] + 1
    return [*written[:stop], codec.bar]


def _opening(codec: Codec, ids: list[int], room: int) -> list[int]:
    """As many of the last whole bars as fit, and the `Bar` that the piece stops on."""
    piece = np.array(ids)
    starts = np.flatnonzero(piece == codec.bar)
    first = starts[starts >= len(piece) - room][0]
    whole = codec.excerpt(piece, first, starts[-1]).tolist() if first < starts[-1] else []
    return [*whole, codec.bar]
