"""Utterances as people list them: NeMo's manifests, Common Voice, audio folders, LibriSpeech,
LJSpeech, or rows that are tokenized already."""

import functools
import hashlib
import math
import os
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from config import Reading
from errors import UserError
from formats.splitting import hash_of
from ingest import marks, tables, textfiles
from ingest.sources import Source, is_file
from ingest.tables import fields_of, nested
from ingest.textfiles import Unusable
from recipes.speech.tokens import (
    DETECT,
    END,
    ENTITY_TYPES,
    START,
    entities_in,
    mark,
    normalise_marked,
)
from recipes.speech.wer import normalise
from support.console import Skipped
from support.files import cache_folder, digest_files
from tokenizer import Tokenizer

MAX_AUDIO_TOKEN = 2**17
_TEXTS = ("text", "sentence", "transcription", "transcript")
_PATHS = ("audio_filepath", "file_name", "path", "wav_filename", "audio")
LISTS = ("*.json*", "*.ndjson*", "*.?sv*", "*.parquet", "*.arrow", "*.trans.txt")  # no recordings
_BESIDE_SPLITS = ("validated.tsv", "invalidated.tsv", "other.tsv")
BAD_LABELS = "rows' labels (an entity must be in the text, closed, and PER, LOC or ORG)"
_NEEDS = "text, and audio_filepath or audio_tokens; or input_ids"


class Utterance(NamedTuple):
    name: str = ""
    text: str = ""
    rare: list[str] | None = None  # b_words
    labelled: str | None = None  # the text with its entities marked, if those are known
    path: Path | None = None
    offset: float = 0  # of its segment of the recording, in seconds
    duration: float = math.inf
    audio: np.ndarray = np.empty(0, np.int64)
    # For each audio token: a space for a pause, else the CTC head's letter, or a dot.
    letters: str = ""  # a codec's tokens have none
    # For each audio token: the CTC head's logits (n, alphabet) at the n moments up to the next.
    logits: Sequence[np.ndarray] = ()  # a prepared folder does not keep them
    listed: Sequence[str] = ()  # the words that the model is told to expect
    number: int = 0  # its place among those that are being prepared
    sound: int = 0  # a hash of its recording's bytes and its offset, or of its codec's tokens


def read_utterances(
    given: Sequence[Source],
    reading: Reading,
    skipped: Skipped,
    tokenizer: Tokenizer | None = None,
    need_text: bool = True,
) -> list[Utterance]:
    """From manifests, tables of audio_tokens, LibriSpeech folders or, without text, recordings.
    The `tokenizer` says what input_ids mean."""

    def is_plain(names: Collection[str]) -> bool:
        has_text = not need_text or any(name in _TEXTS for name in names)
        return has_text and any(name in (*_PATHS, "audio_tokens") for name in names)

    def usable(names: Collection[str]) -> bool:
        return is_plain(names) or "input_ids" in names

    def from_table(rows: tables.Rows, path: Path) -> Iterator[Utterance]:
        for where, row in rows:
            if not usable(tables.lowered(row)):
                raise UserError(f"{where} needs {_NEEDS}")
            given = fields_of(row)
            if isinstance(inner := given.get("audio"), dict) and "array" not in inner:  # the Hub's
                given = fields_of(given | {"audio": inner.get("bytes") or inner.get("path")})
            if textfiles.suffix(path) in textfiles.CSV_SUFFIXES:  # an empty cell is its null
                given = {name: cell for name, cell in given.items() if cell.strip()}
            try:
                if not usable(given):
                    raise Unusable("rows whose text or audio is null")
                if not is_plain(given):
                    given |= _decoded(nested(given["input_ids"]), tokenizer, where)
                yield _from_row(given, where, path.parent, skipped)
            except Unusable as reason:
                skipped.add(str(reason), where)
            except (TypeError, LookupError, AttributeError, ValueError) as error:
                raise UserError(
                    f"{where} has a field of the wrong kind: text and audio_filepath are texts, "
                    "audio is a file's bytes or path, a segment is in seconds, b_words lists "
                    "words, entities lists objects with text and type, input_ids lists ids of "
                    f"--tokenizer, and audio_tokens is a flat list of ids below {MAX_AUDIO_TOKEN}"
                ) from error

    def read(path: Path, split: str, is_named: bool) -> Iterator[Utterance]:
        if not need_text and path.suffix.lower() in (".wav", ".flac", ".ogg", ".mp3"):
            yield Utterance(str(path), path=path)
        elif path.name.endswith(".trans.txt"):
            for _, line in textfiles.lines(path, "utf-8"):
                name, _, text = line.strip().partition(" ")
                yield Utterance(name, normalise(text), path=path.with_name(f"{name}.flac"))
        elif path.name in _BESIDE_SPLITS and not is_named:
            skipped.add("Common Voice's lists of clips outside its splits", path)
        elif _is_ljspeech(path):
            yield from from_table(_ljspeech_rows(path), path)
        elif textfiles.is_table(path) and (is_named or tables.holds(path, reading, usable)):
            rows = marks.in_split(tables.rows(path, reading, usable, _NEEDS), split, skipped)
            yield from from_table(rows, path)
        else:
            skipped.add("files that are no manifests (see --rename)", path)

    found = []
    for source, files in given:
        listed_in: dict[Any, Path] = {}  # a folder's manifests may overlap
        for path, split in files.items():
            for u in read(path, split, is_file(source)):
                recording = os.path.abspath(u.path) if u.path else u.name, u.offset
                if listed_in.setdefault(recording, path) == path:
                    found.append(u)
                else:
                    skipped.add("recordings that an earlier manifest has", u.name)
        if not listed_in:
            skipped.report()
            raise UserError(
                f"{source} is not a manifest, a table, a LibriSpeech folder or, for `generate`, "
                f"a WAV or FLAC file; a manifest has a row for each recording, with {_NEEDS}"
            )
    return found


def with_sounds(utterances: Iterable[Utterance]) -> Iterator[Utterance]:
    """The sound tells which utterances are the same, since a corpus of commands has few texts."""
    of_file = functools.cache(lambda p: digest_files([p]) if p and p.is_file() else p or "")
    for u in utterances:
        described = f"{of_file(u.path)} {u.offset} {u.audio.tolist()}"
        yield u._replace(sound=hash_of(described.encode()))


def _is_ljspeech(path: Path) -> bool:
    """A .csv file with no header, whose lines open with `NAME|` for a file wavs/NAME.wav."""
    opening = textfiles.opening(path, "utf-8") if path.suffix.lower() == ".csv" else ""
    names = re.findall(r"^(.*?) *\|", opening, re.MULTILINE)
    return any(os.path.isfile(path.parent / f"wavs/{name}.wav") for name in names)


def _ljspeech_rows(path: Path) -> tables.Rows:
    """Of two texts, the second is the one that has its numbers spelled out. No cell is quoted."""
    for where, line in textfiles.lines(path, "utf-8"):
        name, _, texts = line.rstrip("| \n").partition("|")
        yield where, {"path": f"wavs/{name.strip()}.wav", "text": texts.split("|")[:2][-1]}


def _decoded(ids: list[int], tokenizer: Tokenizer | None, where: str) -> dict[str, Any]:
    """The fields that a tokenized row spells. Its list is dropped: training draws its own."""
    if not tokenizer:
        raise UserError(f"{where} holds input_ids; give the --tokenizer that made them")
    if min(ids) < 0:
        raise ValueError
    prompt, _, rest = tokenizer.decode(ids).partition(START)
    text, ended, _ = rest.partition(END)
    audio = list(map(int, re.findall(r"<\|audio:(\d+)\|>", prompt)))
    if not audio or not ended or START in rest:
        raise Unusable("rows that --tokenizer does not read as audio and one whole transcript")
    return {"text": text, "audio_tokens": audio} | ({"entities": []} if DETECT in prompt else {})


def _from_row(row: dict[str, Any], where: str, folder: Path, skipped: Skipped) -> Utterance:
    written = next((row[name] for name in _TEXTS if name in row), "")
    text = normalise(written)
    if (rare := nested(row.get("b_words"))) is not None:
        rare = normalise(rare if isinstance(rare, str) else " ".join(rare)).split()
    try:
        labelled = _labelled(written, text, nested(row.get("entities")))
    except Unusable:  # kept with only some of its labels, a row would teach that the rest are none
        skipped.add(BAD_LABELS, where)
        labelled = None
    if isinstance(row.get("audio"), bytes):  # any times tell only where it was cut from
        return Utterance(where, text, rare, labelled, _unpacked(row["audio"]))
    offset, duration = _segment(row)
    path = next((row[name].strip() for name in _PATHS if isinstance(row.get(name), str)), None)
    name = f"{path}@{offset:.10g}" if path and offset else path or where

    if (tokens := nested(row.get("audio_tokens"))) is not None:
        if not tokens or not all(type(id) is int and 0 <= id < MAX_AUDIO_TOKEN for id in tokens):
            raise ValueError
        return Utterance(name, text, rare, labelled, audio=np.array(tokens))
    return Utterance(name, text, rare, labelled, _located(folder, path), offset, duration)


def _labelled(written: str, text: str, listed: Any) -> str | None:
    """By the marks in what was written, or else by a list of entities."""
    if n_marks := written.count("<|entity"):
        labelled = normalise_marked(written)
        entities = entities_in(labelled)
        if n_marks != 2 * len(entities_in(written)) or normalise(labelled) != text:
            raise Unusable
    elif listed is None:
        return None
    else:
        entities = [(normalise(e["text"]), e["type"].strip().upper()) for e in listed]
        entities = [(words, kind) for words, kind in entities if kind != "MISC"]
        labelled = mark(text, entities)
    if not all(kind in ENTITY_TYPES and f" {words} " in f" {text} " for words, kind in entities):
        raise Unusable
    return labelled


def _segment(row: dict[str, Any]) -> tuple[float, float]:
    """Its offset and its duration, in seconds."""

    def seconds(*names: str) -> float:
        given = next((row[name] for name in names if name in row), 0)
        return float(str(given or 0).replace(",", "."))  # a CSV file may have decimal commas

    offset = seconds("offset", "start", "start_time", "begin_time")
    duration = max(seconds("duration"), 0) or math.inf
    if "offset" not in row and ("end" in row or "end_time" in row):
        duration = seconds("end", "end_time") - offset
    if not (0 <= offset < math.inf and duration > 0):
        raise ValueError
    return offset, duration


def _located(folder: Path, path: Any) -> Path:
    path = path.replace("\\", "/")
    clip = folder / "clips" / path  # where Common Voice keeps them
    return clip if clip.is_file() else folder / path


def _unpacked(sound: bytes) -> Path:
    """As a file in the cache, so that a corpus need not fit in memory."""
    file = cache_folder() / "recordings" / hashlib.sha256(sound).hexdigest()
    if not file.exists() or file.stat().st_size != len(sound):
        file.parent.mkdir(exist_ok=True)
        file.write_bytes(sound)
    return file
