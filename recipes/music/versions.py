"""Which pieces are versions of one tune: in another key, tempo or format, or after a new intro.

A phrase is a run of intervals in a track's top line. Each piece keeps the few phrases whose hashes
are least, so two pieces that share much of their music keep many of the same (Broder's MinHash).
"""

import zlib
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeVar

import numpy as np

OPENING = 39  # intervals
PHRASE = 12  # intervals
TRACKS = 3  # the melody is not always the first
KEPT = 32  # phrases of a track
SHARED = 10  # kept phrases that make two pieces one tune
COMMON = 100  # a phrase that more pieces have is a scale or a pattern, and shows nothing
Name = TypeVar("Name", bytes, int)


class Sketch(NamedTuple):
    opening: bytes  # each track's first intervals, which also serve a tune too plain for phrases
    phrases: list[int]  # their hashes


def sketch(score: Any) -> Sketch:
    tracks = sorted((t for t in score.tracks if len(t.notes)), key=lambda track: track.is_drum)
    lines = [np.diff(top_line(track)).astype(np.int8).tobytes() for track in tracks]
    phrases = {phrase for line in lines[:TRACKS] for phrase in _least_phrases(line)}
    # Unrelated songs share a pulse or a bass line, so all tracks count, from where they move.
    opening = b"|".join(line.lstrip(b"\0")[:OPENING] for line in lines)
    return Sketch(opening, list(phrases))


def top_line(track: Any) -> np.ndarray:
    """Of the notes that begin together, the highest one's pitch."""
    notes = track.notes.numpy()
    order = np.lexsort((notes["pitch"], notes["time"]))
    return notes["pitch"][order][np.diff(notes["time"][order], append=np.inf) > 0]


def _least_phrases(line: bytes) -> list[int]:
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
        for other, n in shared.items():
            if n >= SHARED and piece not in versions[other]:
                # The smaller group moves, so no piece moves more than log2(pieces) times.
                small, large = sorted([versions[piece], versions[other]], key=len)
                large |= small
                versions |= dict.fromkeys(small, large)
        for phrase in phrases:
            holders[phrase].append(piece)
    return [sorted(tune) for tune in {id(tune): tune for tune in versions.values()}.values()]
