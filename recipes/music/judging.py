"""Whether pieces are as their captions say, by what can be read off their notes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from recipes.common import mean
from recipes.music import midi, versions
from recipes.music.captions import tempo_bin
from recipes.music.midi import Codec, Facts

SCORES = ["readable", "tempo", "tempo_within_one", "key", "key_or_relative", "metre", "instruments"]


def judge(score: Any, want: Facts) -> dict[str, float]:
    """Tokens that spelled no music (None) count as 0 in each score."""
    if score is None:
        return dict.fromkeys(SCORES, 0)
    got = midi.facts_of(score)
    bins_apart = abs(tempo_bin(got.tempo) - tempo_bin(want.tempo))
    return dict(
        readable=True,
        tempo=bins_apart == 0,
        tempo_within_one=bins_apart <= 1,
        key=got.tonic == want.tonic and got.minor == want.minor,
        key_or_relative=got.sharps == want.sharps,
        metre=got.metre == want.metre,
        instruments=got.programs == want.programs,
    )


def shares(
    codec: Codec, pieces: Sequence[np.ndarray], wanted: Sequence[Facts]
) -> dict[str, float | None]:
    """Each score as a share, and the key's also over the major and the minor captions apart."""
    scores = list(map(codec.decode, pieces))
    judged = list(map(judge, scores, wanted))
    found = {name: mean([item[name] for item in judged]) for name in SCORES}
    for mode in "major", "minor":
        pairs = zip(judged, wanted, strict=True)
        found[f"key_{mode}"] = mean([item["key"] for item, want in pairs if want.mode == mode])
    endings = [
        last_bass(score) == want.tonic
        for ids, score, want in zip(pieces, scores, wanted, strict=True)
        if score and ids[-1] == codec.end
    ]
    found["repeated"] = repeated_notes(scores)
    found["ended"] = len(endings) / len(pieces)
    found["on_tonic"] = mean(endings)
    return found


def repeated_notes(scores: Sequence[Any]) -> float:
    """The share of a piece's notes, in each track's top line, that repeat the pitch before them;
    averaged over the pieces. One note, struck for ever, would be in a key but no music."""
    each = []
    for score in filter(None, scores):
        lines = [versions.top_line(track) for track in score.tracks if not track.is_drum]
        if steps := [step for line in lines for step in np.diff(line)]:
            each.append(steps.count(0) / len(steps))
    return mean(each) or 0.0


def last_bass(score: Any) -> int | None:
    """The pitch class of the lowest note that sounds once the last one has begun."""
    notes = [note for track in score.tracks if not track.is_drum for note in track.notes]
    last = max((note.time for note in notes), default=0)
    return min(note.pitch for note in notes if note.end > last) % 12 if notes else None


def report(
    codec: Codec, written: Sequence[np.ndarray], ceiling: dict[str, Any], wanted: Sequence[Facts]
) -> dict[str, Any]:
    """The model's scores, between the real pieces' `shares` and those against other captions."""
    own = shares(codec, written, wanted)
    shuffled = [wanted[i] for i in np.random.default_rng(0).permutation(len(wanted))]
    floor = shares(codec, written, shuffled)
    found = {"minor_captions": sum(f.minor for f in wanted), "readable": own.pop("readable")}
    for name in own:
        found[name] = own[name]
        if name in ("repeated", "ended", "on_tonic"):  # no caption asks for these
            found[f"{name}_real"] = ceiling[name]
        else:
            found |= {f"{name}_ceiling": ceiling[name], f"{name}_floor": floor[name]}
    return found
