"""Pieces of music: read, tokenized whole, and split.

A prepared folder has a row of tokens for each piece, and a line for it in pieces.jsonl. Pieces are
split between training, validation and test there, before anything is cut or transposed.
"""

import hashlib
import json
from collections.abc import Collection, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, NotRequired

import numpy as np

from config import Flags, flag
from core.console import Skipped, StatusLine, say, warn
from core.files import write_text
from data import Notes
from errors import UserError
from ingest import sources, tables
from ingest.folders import make_folder
from ingest.store import Writer
from ingest.tables import fields_of
from recipes.common import Rejects, in_workers
from recipes.music import files, midi, versions
from recipes.music.midi import Facts

PIECES = "pieces.jsonl"
MIDI_SUFFIXES = (".mid", ".midi", ".kar", ".rmi")


@dataclass(frozen=True)
class Options(Flags):
    midi_root: str = flag(
        "", "the folder that a table's locations start from (default: its own)", group="options"
    )
    velocities: int = flag(8, "levels of loudness (0: none, for music without dynamics)", most=127)


class MusicNotes(Notes):
    remi: dict[str, Any]  # MidiTok's description of the tokens
    known: NotRequired[list[str]]  # what a caption can ask of a model
    header: NotRequired[bool]  # False: its excerpts had none
    by_sentence: NotRequired[bool]  # True: its captions were encoded a sentence at a time


class Entry(NamedTuple):
    name: str
    path: Path
    abc: str = ""
    row: dict[str, Any] | None = None  # MidiCaps' line


def is_manifest(source: Path) -> bool:
    return source.is_file() and source.suffix.lower() not in (*MIDI_SUFFIXES, ".abc")


def _has_our_fields(names: Collection[str]) -> bool:
    return "caption" in names and "location" in names


def _entries(source: Path, options: Options, skipped: Skipped) -> Iterator[Entry]:
    if not source.exists():
        raise UserError(f"{source}: no such file or folder")
    if is_manifest(source):
        for where, row in tables.rows(source, "utf-8", _has_our_fields):
            names, row = tables.lowered(row), fields_of(row)
            caption, location = row.get("caption", ""), row.get("location", "")
            if not (
                _has_our_fields(names) and isinstance(caption, str) and isinstance(location, str)
            ):
                raise UserError(f"{where} needs the fields caption and location")
            if caption.strip() and location:
                root = Path(options.midi_root or source.parent)
                yield Entry(row["location"], root / row["location"].replace("\\", "/"), row=row)
            else:
                skipped.add("rows without a caption or a location", where)
        return
    for path in sources.walk(source, skipped) if source.is_dir() else [source]:
        if path.suffix.lower() in MIDI_SUFFIXES:
            yield Entry(str(path), path)
        elif path.suffix.lower() != ".abc":
            skipped.add("files that are not MIDI or ABC", path)
        # The notes are ASCII; only titles differ between encodings.
        elif tunes := files.abc_tunes(path.read_text(encoding="utf-8-sig", errors="replace")):
            yield from (Entry(f"{path} tune {n}", path, tune) for n, tune in enumerate(tunes, 1))
        else:
            skipped.add("ABC files without a tune", path)


def _tokenize(description: str, entry: Entry) -> tuple[np.ndarray, Facts, versions.Sketch]:
    if not entry.path.is_file():
        raise ValueError("is missing; see --midi-root")
    codec, score = midi.open_codec(description), files.read_score(entry.path, entry.abc)
    ids, row = codec.encode(score), entry.row or {}
    facts = codec.heard_in(ids, midi.facts_of(score))
    # What a caption was written from, or the score itself says, beats what we can hear.
    written = midi.written_key(score)
    of_the_score = written and (files.abc_key(entry.abc) or written)
    if key := midi.parse_key(str(row.get("key"))) or of_the_score:
        facts = facts._replace(tonic=key[0], minor=key[1])
    if isinstance(tempo := tables.nested(row.get("tempo")), int | float) and 0 < tempo < 1000:
        facts = facts._replace(tempo=round(tempo))
    facts = facts._replace(metre=row.get("time_signature") or facts.metre)
    return ids, facts, versions.sketch(score)


def prepare_music(paths: Sequence[Path], out: Path, options: Options) -> None:
    def write(folder: Path, key: str) -> None:
        description, skipped = midi.describe_remi(options.velocities), Rejects(folder)
        codec = midi.open_codec(description)
        entries = (entry for path in paths for entry in _entries(path, options, skipped))
        pieces: dict[bytes, dict[str, Any]] = {}  # by the hash of their tokens and caption
        sketches: dict[bytes, versions.Sketch] = {}
        with closing(Writer(folder, codec.tokenizer)) as writer, StatusLine() as status:
            for entry, result in in_workers(partial(_tokenize, description), entries, 64):
                if isinstance(result, ValueError):
                    skipped.add(f"pieces (each {result})", entry.name)
                    continue
                (ids, facts, sketch), row = result, entry.row or {}
                caption = row.get("caption", "").encode(errors="replace")
                content = hashlib.sha256(ids.tobytes() + caption).digest()
                if content in pieces:
                    skipped.add("duplicates", entry.name)
                else:
                    writer.add_row(ids, 1, None, entry.name)
                    pieces[content] = dict(name=entry.name, caption=row.get("caption"), facts=facts)
                    sketches[content] = sketch
                if str(row.get("test_set")).lower() in ("true", "1"):
                    pieces[content]["split"] = "test"
                status.show(f"{len(pieces):,} pieces")
            skipped.report()
            _warn_of_metres([piece["facts"] for piece in pieces.values()])
            order = sorted(pieces)  # hashes are in as good as random order
            tunes = versions.tunes([sketches[content] for content in order])
            _split([[pieces[order[number]] for number in tune] for tune in tunes])
            lines = "".join(json.dumps(piece) + "\n" for piece in pieces.values())
            write_text(folder / PIECES, lines)
            writer.finish(key=key, notes={"recipe": "music", "remi": codec.description})
        say(f"prepared {len(pieces):,} pieces in {out}; what was left out is listed in skipped.tsv")

    entries = (entry for path in paths for entry in _entries(path, options, Skipped()))
    read = sorted(filter(Path.is_file, {*paths, *(entry.path for entry in entries)}))
    make_folder(out, [list(map(sources.stamp, read))], options, write)


def _warn_of_metres(pieces: Sequence[Facts]) -> None:
    if n := sum(facts.metre in ("1/4", "1/2") for facts in pieces):
        warn(
            f"{n:,} of {len(pieces):,} pieces have one beat to a bar, as in 1/4 time, and are "
            "captioned so. That mostly means that their files were saved without the real metre"
        )


def _split(tunes: list[list[dict[str, Any]]]) -> None:
    """A tenth of the tunes to test, unless some are marked, and a twentieth to validate on.

    All versions of a tune go together: transposed, one in training would be the one in the test.
    """
    marked = [any("split" in piece for piece in tune) for tune in tunes]
    free = marked.count(False)
    n_test = 0 if any(marked) else max(1, min(free // 10, 2000))
    n_val = max(1, min(free // 20, 1000))
    if free <= n_test + n_val:
        raise UserError(
            f"found {len(tunes)} different tunes, too few to train, validate and test on"
        )
    splits = iter(["test"] * n_test + ["val"] * n_val)
    for tune, is_marked in zip(tunes, marked, strict=True):
        split = "test" if is_marked else next(splits, "train")
        for piece in tune:
            piece["split"] = split
