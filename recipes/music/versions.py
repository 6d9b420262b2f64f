"""Which pieces are versions of one tune: in another key, tempo or format, or after a new intro.

A phrase is a run of intervals in a track's top line. Each piece keeps the few phrases whose hashes
are least, so two pieces that share much of their music keep many of the same (Broder's MinHash).
"""

import zlib
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeVar

import numpy as np

PHRASE = 12  # intervals
TRACKS = 3  # the melody is not always the first
KEPT = 32  # phrases of a track
SHARED = 10  # kept phrases that make two pieces one tune
COMMON = 100  # a phrase that more pieces have is a scale or a pattern, and shows nothing
Name = TypeVar("Name", bytes, int)


class Sketch(NamedTuple):
    opening: bytes  # the first 39 intervals, which also serve a tune too plain for phrases
    phrases: list[int]  # their hashes


def sketch(score: Any) -> Sketch:
    tracks = sorted((t for t in score.tracks if len(t.notes)), key=lambda track: track.is_drum)
    phrases = {phrase for track in tracks[:TRACKS] for phrase in _least_phrases(top_line(track))}
    opening = np.diff(_in_order(tracks[0])[0][:40]).tobytes()
    return Sketch(opening, list(phrases))


def top_line(track: Any) -> np.ndarray:
    """Of the notes that begin together, the highest one's pitch."""
    pitches, times = _in_order(track)
    return pitches[np.diff(times, append=np.inf) > 0]


def _in_order(track: Any) -> tuple[np.ndarray, np.ndarray]:
    notes = track.notes.numpy()
    order = np.lexsort((notes["pitch"], notes["time"]))
    return notes["pitch"][order], notes["time"][order]


def _least_phrases(pitches: np.ndarray) -> list[int]:
    line = np.diff(pitches).astype(np.int8).tobytes()
    phrases = {line[at : at + PHRASE] for at in range(len(line) - PHRASE + 1)}
    hashes = sorted(zlib.crc32(phrase) for phrase in phrases if len(set(phrase)) > 3)
    return hashes[:KEPT] if len(hashes) > PHRASE else []  # else it is a loop, and no tune


def tunes(sketches: Mapping[Name, Sketch]) -> list[list[Name]]:
    """The pieces' names, grouped and in order. A version of a version is in the same group."""
    versions: dict[Name, set[Name]] = {}  # of each piece, itself included
    openings: dict[bytes, Name] = {}
    holders: dict[int, list[Name]] = defaultdict(list)
    for piece, (opening, phrases) in sorted(sketches.items()):
        shared = Counter(o for p in phrases if len(holders[p]) < COMMON for o in holders[p])
        shared[openings.setdefault(opening, piece)] = SHARED
        versions[piece] = {piece}
        tune = {piece}.union(*(versions[other] for other, n in shared.items() if n >= SHARED))
        versions |= dict.fromkeys(tune, tune)
        for phrase in phrases:
            holders[phrase].append(piece)
    return [sorted(tune) for piece, tune in versions.items() if piece == min(tune)]
