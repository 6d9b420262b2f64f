"""Utterances as people list them: NeMo's manifests, Common Voice, audio folders, LibriSpeech."""

import math
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from config import Reading
from core.console import Skipped
from errors import UserError
from ingest import sources, tables
from ingest.tables import fields_of, nested
from recipes.speech.wer import Entity, normalise

ENTITY_TYPES = ["PER", "LOC", "ORG"]
MAX_AUDIO_TOKEN = 2**17
_TEXTS = ("text", "sentence", "transcription", "transcript")
_PATHS = ("audio_filepath", "file_name", "path", "wav_filename", "audio")
_TABLES = Reading(include=("*.json*", "*.ndjson*", "*.?sv*", "*.parquet"))  # and not the recordings


class Utterance(NamedTuple):
    name: str = ""
    text: str = ""
    rare: list[str] | None = None  # b_words
    entities: list[Entity] | None = None  # None: not labelled
    path: Path | None = None
    offset: float = 0  # of its segment of the recording, in seconds
    duration: float = math.inf
    audio: np.ndarray = np.empty(0, np.int64)
    # For each audio token: a space for a pause, else the CTC head's letter, or a dot.
    letters: str = ""  # a codec's tokens have none
    listed: Sequence[str] = ()  # the words that the model is told to expect
    number: int = 0  # its place among those that are being prepared


def read_utterances(
    names: Sequence[str], skipped: Skipped, need_text: bool = True
) -> list[Utterance]:
    """From manifests, tables of audio_tokens, LibriSpeech folders or, without text, recordings."""
    found = []
    for source in names:
        root = Path(sources.parse(source)[0])
        if not need_text and root.suffix.lower() in (".wav", ".flac", ".ogg", ".mp3"):
            found.append(Utterance(source, path=root))
        elif transcripts := sorted(root.rglob("*.trans.txt")):
            for path in transcripts:
                for _, line in sources.lines(path, "utf-8"):
                    name, _, text = line.strip().partition(" ")
                    flac = path.with_name(f"{name}.flac")
                    found.append(Utterance(name, normalise(text), path=flac))
        else:
            found += _from_tables(source, skipped, need_text)
    return found


def held_out(source: str, words: Sequence[str] = sources.VALIDATION) -> str | None:
    return sources.held_out(source, _TABLES, words)


def _from_tables(source: str, skipped: Skipped, need_text: bool) -> Iterator[Utterance]:
    def usable(names: Collection[str]) -> bool:
        has_text = not need_text or any(name in _TEXTS for name in names)
        return has_text and any(name in (*_PATHS, "audio_tokens") for name in names)

    def is_manifest(path: Path) -> bool:
        surely = sources.is_file(source) or sources.suffix(path) in sources.TABLES
        return sources.has_table_suffix(path) and (surely or tables.holds(path, "utf-8", usable))

    saved = list(filter(Path.is_dir, sources.find(source, Reading(), Skipped())))  # by `datasets`
    if not (paths := saved or list(filter(is_manifest, sources.find(source, _TABLES, Skipped())))):
        raise UserError(
            f"{source} is not a manifest, a table, a LibriSpeech folder or, for `generate`, "
            "a WAV or FLAC file"
        )
    listed_in: dict[Any, Path] = {}  # a folder's manifests may overlap
    for path in paths:
        for where, row in tables.rows(path, "utf-8", usable):
            if not usable(tables.lowered(row)):
                raise UserError(f"{where} needs text, and audio_filepath or audio_tokens")
            given = fields_of(row)
            if sources.suffix(path) in sources.SHEETS:  # an empty cell is its null
                given = {name: cell for name, cell in given.items() if cell.strip()}
            if not usable(given):
                skipped.add("rows whose text or audio is null", where)
                continue
            try:
                u = _from_row(given, where, path.parent, skipped)
            except (TypeError, KeyError, AttributeError, ValueError) as error:
                raise UserError(
                    f"{where} has a field of the wrong kind: text and audio_filepath are texts, "
                    "a segment is in seconds, b_words lists words, entities lists objects with "
                    f"text and type, and audio_tokens is a flat list of ids below {MAX_AUDIO_TOKEN}"
                ) from error
            if listed_in.setdefault((u.path or where, u.offset, u.duration), path) == path:
                yield u
            else:
                skipped.add("recordings that an earlier manifest has", where)


def _from_row(row: dict[str, Any], where: str, folder: Path, skipped: Skipped) -> Utterance:
    def seconds(name: str) -> float:
        return float(str(row.get(name) or 0).replace(",", "."))  # a sheet may have decimal commas

    text = normalise(next((row[name] for name in _TEXTS if name in row), ""))
    if (rare := nested(row.get("b_words"))) is not None:
        rare = normalise(rare if isinstance(rare, str) else " ".join(rare)).split()
    if entities := nested(row.get("entities")):
        labelled = [(normalise(e["text"]), e["type"].strip().upper()) for e in entities]
        entities = [(words, kind) for words, kind in labelled if kind != "MISC"]
        if not all(
            kind in ENTITY_TYPES and f" {words} " in f" {text} " for words, kind in entities
        ):
            # Kept with some of its labels lost, the row would teach that they are not entities.
            skipped.add("rows' entities, for one not in the text or not PER, LOC or ORG", where)
            entities = None
    offset = seconds("offset")
    duration = seconds("duration")
    if "offset" not in row and "start" in row and "end" in row:
        offset = seconds("start")
        duration = seconds("end") - offset
    path = next((row[name].strip() for name in _PATHS if isinstance(row.get(name), str)), None)
    name = f"{path}@{offset:.10g}" if path and offset else path or where

    if (tokens := nested(row.get("audio_tokens"))) is not None:
        if not tokens or not all(type(id) is int and 0 <= id < MAX_AUDIO_TOKEN for id in tokens):
            raise ValueError
        return Utterance(name, text, rare, entities, audio=np.array(tokens))
    if path is None or not 0 <= offset < math.inf:
        raise ValueError
    path = path.replace("\\", "/")
    clip = folder / "clips" / path  # where Common Voice keeps them
    file = clip if clip.is_file() else folder / path
    return Utterance(
        name, text, rare, entities, file, offset, duration if duration > 0 else math.inf
    )
