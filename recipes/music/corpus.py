"""Pieces of music: read, tokenized whole, and split.

A prepared folder has a row of tokens for each piece, and a line for it in pieces.jsonl. Pieces are
split between training, validation and test there, before anything is cut or transposed.
"""

from __future__ import annotations

import hashlib
import json
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from networkx.utils import UnionFind  # comes with torch

from config import Reading
from errors import UserError
from formats.splitting import hash_of, held_out
from formats.store import Writer
from ingest import marks, sources, tables
from ingest.folders import make_folder
from ingest.textfiles import Unusable
from recipes.common import Preparing, Rejects, write_lines
from recipes.music import files, midi
from recipes.music.midi import Facts
from recipes.work import in_workers, progress
from support.console import Skipped, say
from support.flags import flag

PIECES = "pieces.jsonl"
MIDI_SUFFIXES = (".mid", ".midi", ".kar", ".rmi")


@dataclass(frozen=True)
class Options(Preparing):
    midi_root: str = flag(
        "", "the folder that a table's locations start from (default: its own)", group="pieces"
    )
    velocities: int = flag(8, "levels of loudness (0: none, for music without dynamics)", most=127)


class Entry(NamedTuple):
    name: str
    path: Path = Path()
    abc: str = ""
    row: Mapping[str, Any] = {}  # MidiCaps' line
    split: str = ""  # val or test, if its source marks it so
    flaw: str = ""  # why it is left out


def _entries(options: Options) -> Iterator[Entry]:
    part = options.survey(Reading(rename=options.rename))
    for marked, side in ("", part.train), ("val", part.val), ("test", part.test):
        for name, paths in side:
            for path, split in paths.items():
                for entry in _from_file(path, split, sources.is_file(name), options):
                    yield entry._replace(split=entry.split or marked)


def _from_file(path: Path, split: str, is_named: bool, options: Options) -> Iterable[Entry]:
    suffix = path.suffix.lower()
    if suffix in MIDI_SUFFIXES:
        return [Entry(str(path), path)]
    if suffix == ".abc" and (texts := files.abc_tunes(path)):
        return [Entry(f"{path} tune {n}", path, text) for n, text in enumerate(texts, 1)]
    if is_named and suffix != ".abc":
        return _from_table(path, split, options)
    flaw = "files that hold no MIDI and no ABC tune (a table of captions must be named)"
    return [Entry(str(path), flaw=flaw)]


def _from_table(path: Path, split: str, options: Options) -> Iterator[Entry]:
    root = Path(options.midi_root or path.parent)
    usable = {"caption", "location"}.issubset
    rows = tables.rows(path, Reading(rename=options.rename), usable, "caption and location")
    for where, row in marks.in_split(rows, split, Skipped()):
        match tables.fields_of(row):
            case {"caption": str(text), "location": str(name)} as fields if text.strip() and name:
                is_test = str(fields.get("test_set")).lower() in ("true", "1")
                file = root / name.replace("\\", "/")
                yield Entry(name, file, row=fields, split="test" if is_test else "")
            case _:
                yield Entry(where, flaw="rows without a caption or a location")


def _tokenize(description: str, entry: Entry) -> tuple[np.ndarray, Facts, Sketch]:
    if not entry.path.is_file():
        raise Unusable(entry.flaw or "missing files (see --midi-root)")
    codec = midi.open_codec(description)
    score = files.read_score(entry.path, entry.abc)
    ids = codec.encode(score)
    facts = codec.heard_in(ids, midi.facts_of(score))
    # What a caption was written from, or the score itself says, beats what we can hear.
    written = midi.written_key(score)
    of_the_score = written and (files.abc_key(entry.abc) or written)
    if key := midi.parse_key(str(entry.row.get("key"))) or of_the_score:
        facts = facts.in_key(*key)
    if isinstance(tempo := tables.nested(entry.row.get("tempo")), int | float) and 0 < tempo < 1000:
        facts = facts._replace(tempo=round(tempo))
    facts = facts._replace(metre=entry.row.get("time_signature") or facts.metre)
    return ids, facts, sketch(score)


def prepare_music(options: Options) -> None:
    entries = list(_entries(options))

    def write(folder: Path, key: str) -> None:
        description = midi.describe_remi(options.velocities)
        skipped = Rejects(folder)
        shown = progress(entries, len(entries), "read")
        tokenized = in_workers(partial(_tokenize, description), shown, 8, skipped)
        pieces: dict[bytes, dict[str, Any]] = {}  # by the hash of their tokens and caption
        sketches = {}
        with closing(Writer(folder, midi.open_codec(description).tokenizer)) as writer:
            for entry, (ids, facts, sketched) in tokenized:
                caption = entry.row.get("caption")
                content = ids.tobytes() + (caption or "").encode(errors="replace")
                hashed = hashlib.sha256(content).digest()
                if hashed in pieces:
                    skipped.add("duplicates", entry.name)
                else:
                    writer.add_row(ids, 1, None, entry.name)
                    pieces[hashed] = dict(name=entry.name, caption=caption, facts=facts)
                    sketches[hashed] = sketched
                if entry.split:
                    pieces[hashed]["split"] = entry.split
            skipped.report()
            _split(pieces, sketches)
            write_lines(folder / PIECES, pieces.values())
            notes = {"recipe": "music", "remi": json.loads(description), "ends": True}
            writer.finish(key=key, notes=notes)
        say(f"prepared {len(pieces):,} pieces in {options.out}; any others are in skipped.tsv")

    paths = {*map(Path, options.sources), *(entry.path for entry in entries)}
    read = sorted(filter(Path.is_file, paths))
    make_folder(options.out, [list(map(sources.stamp, read))], options, write)


def _split(pieces: dict[bytes, dict[str, Any]], sketches: dict[bytes, Sketch]) -> None:
    """Unless some tunes are marked so, hold out a tenth to test, and then a tenth to validate on.

    All versions of a tune go together: transposed, one in training would be the one in the test.
    """
    groups = tunes(sketches)
    marked = ({pieces[hashed].get("split", "") for hashed in tune} - {""} for tune in groups)
    sides = np.array([min(given, default="train") for given in marked], object)
    # A tune is known by its notes, so that neither its caption nor --velocities moves it.
    openings = [min(sketches[hashed].opening for hashed in tune) for tune in groups]
    for side in "test", "val":
        if side not in sides:
            free = np.flatnonzero(sides == "train")
            hashes = np.array([hash_of(side.encode() + openings[n]) for n in free], np.uint64)
            sides[free[held_out(hashes, np.ones(len(free)))]] = side
    if len(set(sides)) < 3:
        raise UserError(f"found {len(groups)} tunes, too few to train, validate and test on")
    for tune, side in zip(groups, sides, strict=True):
        for hashed in tune:
            pieces[hashed]["split"] = side


# Which pieces are versions of one tune: in another key, tempo or format, or after a new intro.
# A phrase is a run of intervals in a track's top line. Each piece keeps the few phrases whose
# hashes are least, so two pieces that share much music keep many of the same (Broder's MinHash).

OPENING = 39  # intervals
PHRASE = 12  # intervals
TRACKS = 3  # the melody is not always the first
KEPT = 32  # phrases of a track
SHARED = 10  # kept phrases that make two pieces one tune
COMMON = 100  # a phrase that more pieces have is a scale or a pattern, and shows nothing


class Sketch(NamedTuple):
    opening: bytes  # each track's first intervals, which also serve a tune too plain for phrases
    phrases: list[int]  # their hashes


def sketch(score: Any) -> Sketch:
    tracks = sorted((t for t in score.tracks if len(t.notes)), key=lambda track: track.is_drum)
    lines = [np.diff(midi.top_line(track)).astype(np.int8).tobytes() for track in tracks]
    phrases = {phrase for line in lines[:TRACKS] for phrase in _least_phrases(line)}
    # Unrelated songs share a pulse or a bass line, so all tracks count, from where they move.
    opening = b"|".join(line.lstrip(b"\0")[:OPENING] for line in lines)
    return Sketch(opening, list(phrases))


def _least_phrases(line: bytes) -> list[int]:
    phrases = {line[at : at + PHRASE] for at in range(len(line) - PHRASE + 1)}
    hashes = sorted(zlib.crc32(phrase) for phrase in phrases if len(set(phrase)) > 3)
    return hashes[:KEPT] if len(hashes) > PHRASE else []  # else it is a loop, and no tune


def tunes(sketches: Mapping[Any, Sketch]) -> list[set[Any]]:
    """The pieces' names, in groups. A version of a version is in the same group."""
    groups = UnionFind(sorted(sketches))
    openings: dict[bytes, Any] = {}
    holders: dict[int, list[Any]] = defaultdict(list)  # the pieces that have each phrase
    for piece, (opening, phrases) in sorted(sketches.items()):
        shared = Counter(o for p in phrases if len(holders[p]) < COMMON for o in holders[p])
        versions = [other for other, n in shared.items() if n >= SHARED]
        groups.union(piece, openings.setdefault(opening, piece), *versions)
        for phrase in phrases:
            holders[phrase].append(piece)
    return list(groups.to_sets())
