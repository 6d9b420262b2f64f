"""Utterances as people list them: NeMo's manifests, Common Voice, audio folders, LibriSpeech."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from config import Reading
from core.console import Skipped
from errors import UserError
from ingest import sources, tables
from ingest.conversations import NULL
from ingest.tables import fields_of, nested
from recipes.speech.audio import WHOLE, Segment
from recipes.speech.wer import Entity, normalise

ENTITY_TYPES = ["PER", "LOC", "ORG"]
MAX_AUDIO_TOKEN = 2**17
_TEXTS = ("text", "sentence", "transcription", "transcript")
_PATHS = ("audio_filepath", "file_name", "path", "wav_filename", "audio")
_TABLES = Reading(include=("*.json*", "*.ndjson*", "*.?sv*", "*.parquet"))  # and not the recordings


@dataclass(frozen=True)
class Utterance:
    name: str
    text: str
    rare: list[str] | None = None  # b_words
    entities: list[Entity] | None = None  # None: not labelled
    path: Path | None = None
    audio: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))
    segment: Segment = WHOLE
    letters: str = ""  # for each audio token, as in listening.Heard; a codec's have none
    number: int = 0  # its place among those that are being prepared


def read_utterances(source: str, skipped: Skipped, need_text: bool = True) -> Iterator[Utterance]:
    """From a manifest, a table of audio_tokens, or a LibriSpeech folder."""
    root = Path(sources.parse(source)[0])
    if root.is_dir() and (transcripts := sorted(root.rglob("*.trans.txt"))):
        for path in transcripts:
            for _, line in sources.lines(path, "utf-8"):
                name, _, text = line.strip().partition(" ")
                yield Utterance(name, normalise(text), path=path.with_name(f"{name}.flac"))
        return

    def usable(names: Collection[str]) -> bool:
        has_text = not need_text or any(name in names for name in _TEXTS)
        return has_text and any(name in names for name in (*_PATHS, "audio_tokens"))

    def is_manifest(path: Path) -> bool:
        surely = path == root or path.is_dir() or sources.suffix(path) in sources.TABLES
        return sources.has_table_suffix(path) and (surely or tables.holds(path, "utf-8", usable))

    if not (paths := list(filter(is_manifest, _tables(source)))):
        kind = "does not hold transcripts: it is not" if need_text else "is not a WAV or FLAC file,"
        raise UserError(f"{source} {kind} a manifest, a table or a LibriSpeech folder")
    listed_in: dict[Any, Path] = {}  # a folder's manifests may overlap
    for path in paths:
        for where, row in tables.rows(path, "utf-8", usable):
            if not usable(tables.lowered(row)):
                raise UserError(f"{where} needs text, and audio_filepath or audio_tokens")
            given = fields_of(row)
            if sources.suffix(path) in sources.SHEETS:  # an empty cell is its null
                given = {name: cell for name, cell in given.items() if cell.strip()}
            if not usable(given):
                skipped.add(NULL, where)
                continue
            utterance = _from_row(given, where, path.parent, skipped)
            if listed_in.setdefault((utterance.path or where, utterance.segment), path) == path:
                yield utterance
            else:
                skipped.add("recordings that an earlier manifest has", where)


def _tables(source: str) -> list[Path]:
    saved = [path for path in sources.find(source, Reading(), Skipped()) if path.is_dir()]
    return saved or sources.find(source, _TABLES, Skipped())


def held_out(source: str, words: Sequence[str] = sources.VALIDATION) -> str | None:
    return sources.held_out(source, _TABLES, words)


def _from_row(row: dict[str, Any], where: str, folder: Path, skipped: Skipped) -> Utterance:
    text = next((row[name] for name in _TEXTS if name in row), "")
    path = next((row[name].strip() for name in _PATHS if isinstance(row.get(name), str)), None)
    tokens, segment = nested(row.get("audio_tokens")), _segment(row, where)
    if not isinstance(text, str) or not (path is not None or isinstance(tokens, list)):
        raise UserError(f"{where} needs text, and audio_filepath or audio_tokens")
    text, (rare, entities) = normalise(text), _labels(row, where)
    found = (kind in ENTITY_TYPES and f" {words} " in f" {text} " for words, kind in entities or [])
    if not all(found):
        # Kept with some of its labels lost, the row would teach that they are not entities.
        skipped.add("rows' entities, for one that is not in the text or not PER, LOC or ORG", where)
        entities = None
    name = f"{path}@{segment.offset:.10g}" if path and segment.offset else path or where
    utterance = Utterance(name, text, rare, entities, segment=segment)
    if tokens is None:
        path = str(path).replace("\\", "/")
        clip = folder / "clips" / path  # where Common Voice keeps them
        return replace(utterance, path=clip if clip.is_file() else folder / path)
    if (
        not tokens
        or not isinstance(tokens, list)
        or not all(type(id) is int and 0 <= id < MAX_AUDIO_TOKEN for id in tokens)
    ):
        raise UserError(
            f"{where}: audio_tokens should be a flat list of ids below {MAX_AUDIO_TOKEN}"
        )
    return replace(utterance, audio=np.array(tokens))


def _segment(row: dict[str, Any], where: str) -> Segment:
    def seconds(name: str) -> float:
        return float(str(row.get(name) or 0).replace(",", "."))  # a sheet may have decimal commas

    try:
        offset, duration = seconds("offset"), seconds("duration")
        if "offset" not in row and "start" in row and "end" in row:
            offset, duration = seconds("start"), seconds("end") - seconds("start")
        if not 0 <= offset < math.inf or math.isnan(duration):
            raise ValueError
    except ValueError:
        raise UserError(f"{where}: the segment should be in numbers of seconds") from None
    return Segment(offset, duration if duration > 0 else math.inf)


def _labels(row: dict[str, Any], where: str) -> tuple[list[str] | None, list[Entity] | None]:
    """A row's rare words and its entities. Each is None where the row does not say."""
    rare, entities = nested(row.get("b_words")), nested(row.get("entities"))
    try:
        if rare is not None:
            rare = normalise(rare if isinstance(rare, str) else " ".join(rare)).split()
        if entities is not None:
            labelled = [(normalise(e["text"]), e["type"].strip().upper()) for e in entities]
            entities = [(words, kind) for words, kind in labelled if kind != "MISC"]
    except (TypeError, KeyError, AttributeError) as error:
        raise UserError(
            f"{where}: b_words should list words, and entities objects with text and type"
        ) from error
    return rare, entities
