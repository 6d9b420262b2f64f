"""Pieces of music: read, tokenized whole, and split.

A prepared folder has a row of tokens for each piece, and a line for it in pieces.jsonl. Pieces are
split between training, validation and test there, before anything is cut or transposed.
"""

import hashlib
import json
from collections.abc import Collection, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from config import Reading
from errors import UserError
from ingest import marks, sources, tables
from ingest.folders import make_folder
from ingest.sources import Part
from ingest.splitting import held_out
from ingest.store import Writer
from ingest.textfiles import Unusable, hash_of
from recipes.common import Preparing, Rejects, write_lines
from recipes.music import files, midi, versions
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
    path: Path
    abc: str = ""
    row: Mapping[str, Any] = {}  # MidiCaps' line
    split: str = ""  # val or test, if its source marks it so


def _entries(part: Part, options: Options, skipped: Skipped) -> Iterator[Entry]:
    for marked, side in ("", part.train), ("val", part.val), ("test", part.test):
        for name, paths in side:
            for path, split in paths.items():
                entries = _from_file(path, split, sources.is_file(name), options, skipped)
                yield from (entry._replace(split=entry.split or marked) for entry in entries)


def _from_file(
    path: Path, split: str, is_named: bool, options: Options, skipped: Skipped
) -> Iterator[Entry]:
    if path.suffix.lower() in MIDI_SUFFIXES:
        yield Entry(str(path), path)
    elif path.suffix.lower() == ".abc" and (tunes := files.abc_tunes(path)):
        yield from (Entry(f"{path} tune {n}", path, t) for n, t in enumerate(tunes, 1))
    elif is_named and path.suffix.lower() != ".abc":
        yield from _from_table(path, split, options, skipped)
    else:
        skipped.add(
            "files that hold no MIDI and no ABC tune (a table of captions must be named)", path
        )


def _from_table(path: Path, split: str, options: Options, skipped: Skipped) -> Iterator[Entry]:
    def usable(names: Collection[str]) -> bool:
        return "caption" in names and "location" in names

    root = Path(options.midi_root or path.parent)
    rows = tables.rows(path, Reading(rename=options.rename), usable, "caption and location")
    for where, row in marks.in_split(rows, split, Skipped()):
        match tables.fields_of(row):
            case {"caption": str(text), "location": str(name)} as fields if text.strip() and name:
                is_test = str(fields.get("test_set")).lower() in ("true", "1")
                file = root / name.replace("\\", "/")
                yield Entry(name, file, row=fields, split="test" if is_test else "")
            case _:
                skipped.add("rows without a caption or a location", where)


def _tokenize(description: str, entry: Entry) -> tuple[np.ndarray, Facts, versions.Sketch]:
    if not entry.path.is_file():
        raise Unusable("missing files (see --midi-root)")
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
    return ids, facts, versions.sketch(score)


def prepare_music(options: Options) -> None:
    part = options.survey(Reading(rename=options.rename))

    def write(folder: Path, key: str) -> None:
        description = midi.describe_remi(options.velocities)
        skipped = Rejects(folder)
        entries = progress(_entries(part, options, skipped), len(listed), "read")
        tokenized = in_workers(partial(_tokenize, description), entries, 64, skipped)
        pieces: dict[bytes, dict[str, Any]] = {}  # by the hash of their tokens and caption
        sketches = {}
        with closing(Writer(folder, midi.open_codec(description).tokenizer)) as writer:
            for entry, (ids, facts, sketch) in tokenized:
                caption = entry.row.get("caption")
                content = ids.tobytes() + (caption or "").encode(errors="replace")
                hashed = hashlib.sha256(content).digest()
                if hashed in pieces:
                    skipped.add("duplicates", entry.name)
                else:
                    writer.add_row(ids, 1, None, entry.name)
                    pieces[hashed] = dict(name=entry.name, caption=caption, facts=facts)
                    sketches[hashed] = sketch
                if entry.split:
                    pieces[hashed]["split"] = entry.split
            skipped.report()
            _split(pieces, sketches)
            write_lines(folder / PIECES, pieces.values())
            notes = {"recipe": "music", "remi": json.loads(description), "ends": True}
            writer.finish(key=key, notes=notes)
        say(f"prepared {len(pieces):,} pieces in {options.out}; skipped.tsv lists the rest")

    listed = [entry.path for entry in _entries(part, options, Skipped())]
    read = sorted(filter(Path.is_file, {*map(Path, options.sources), *listed}))
    make_folder(options.out, [list(map(sources.stamp, read))], options, write)


def _split(pieces: dict[bytes, dict[str, Any]], sketches: dict[bytes, versions.Sketch]) -> None:
    """Unless some tunes are marked so, hold out a tenth to test, and then a tenth to validate on.

    All versions of a tune go together: transposed, one in training would be the one in the test.
    """
    tunes = versions.tunes(sketches)
    marked = ({pieces[hashed].get("split", "") for hashed in tune} - {""} for tune in tunes)
    sides = np.array([min(given, default="train") for given in marked], object)
    # A tune is known by its notes, so that neither its caption nor --velocities moves it.
    openings = [min(sketches[hashed].opening for hashed in tune) for tune in tunes]
    for side in "test", "val":
        if side not in sides:
            free = np.flatnonzero(sides == "train")
            hashes = np.array([hash_of(side.encode() + openings[n]) for n in free], np.uint64)
            sides[free[held_out(hashes, np.ones(len(free)))]] = side
    if len(set(sides)) < 3:
        raise UserError(f"found {len(tunes)} tunes, too few to train, validate and test on")
    for tune, side in zip(tunes, sides, strict=True):
        for hashed in tune:
            pieces[hashed]["split"] = side
