"""Whether pieces are as their captions say, by what can be read off their notes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from recipes.music import midi, versions
from recipes.music.captions import tempo_bin
from recipes.music.midi import Facts

SCORES = ["readable", "tempo", "tempo_within_one", "key", "key_or_relative", "metre", "instruments"]


def judge(scores: Sequence[Any], wanted: Sequence[Facts]) -> dict[str, float]:
    """Sums over the pieces. Tokens that spelled no music (None) count as 0 in each."""
    sums = dict.fromkeys(SCORES, 0.0)
    for score, want in zip(scores, wanted, strict=True):
        if score is None:
            continue
        got = midi.facts_of(score)
        bins_apart = abs(tempo_bin(got.tempo) - tempo_bin(want.tempo))
        sums["readable"] += 1
        sums["tempo"] += bins_apart == 0
        sums["tempo_within_one"] += bins_apart <= 1
        sums["key"] += (got.tonic, got.minor) == (want.tonic, want.minor)
        # A minor key has the notes of the major key three semitones up.
        semitones = got.tonic + 3 * got.minor - want.tonic - 3 * want.minor
        sums["key_or_relative"] += semitones % 12 == 0
        sums["metre"] += got.metre == want.metre
        sums["instruments"] += set(got.programs) == set(want.programs)
    return sums


def shares(scores: Sequence[Any], wanted: Sequence[Facts]) -> dict[str, float | None]:
    """Each score as a share, and the key's also over the major and the minor captions apart."""
    found: dict[str, float | None] = {n: x / len(wanted) for n, x in judge(scores, wanted).items()}
    for name, minor in ("key_major", False), ("key_minor", True):
        own = [n for n, facts in enumerate(wanted) if facts.minor == minor]
        right = judge([scores[n] for n in own], [wanted[n] for n in own])["key"]
        found[name] = right / len(own) if own else None
    return found


def repeated_notes(scores: Sequence[Any]) -> float:
    """The share of a piece's notes, in each track's top line, that repeat the pitch before them;
    averaged over the pieces. One note, struck for ever, would be in a key but no music."""
    each = []
    for score in filter(None, scores):
        lines = [versions.top_line(track) for track in score.tracks if not track.is_drum]
        if steps := [step for line in lines for step in np.diff(line)]:
            each.append(steps.count(0) / len(steps))
    return sum(each) / max(len(each), 1)


def report(written: Sequence[Any], real: Sequence[Any], wanted: Sequence[Facts]) -> dict[str, Any]:
    """The model's scores, between those of the real pieces and those against other captions."""
    shuffled = [wanted[i] for i in np.random.default_rng(0).permutation(len(wanted))]
    own, ceiling, floor = shares(written, wanted), shares(real, wanted), shares(written, shuffled)
    found = {"minor_captions": sum(f.minor for f in wanted), "readable": own.pop("readable")}
    for name in own:
        found |= {name: own[name], f"{name}_ceiling": ceiling[name], f"{name}_floor": floor[name]}
    return found | {"repeated": repeated_notes(written), "repeated_real": repeated_notes(real)}
