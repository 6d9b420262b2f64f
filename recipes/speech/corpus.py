"""Recordings and their transcripts, from utterances to a prepared folder.

The folder has a row of audio tokens for each utterance, and a line for it in utterances.jsonl.
"""

import json
import math
import re
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path
from typing import Any, cast

import numpy as np

import checkpoint
from config import Flags, Reading, flag
from core.console import Skipped, say, warn
from core.files import read_json, write_json, write_text
from data import Notes, permute
from devices import Machine
from errors import UserError
from ingest import sources, tables
from ingest.folders import make_folder
from ingest.store import Corpus, Writer
from recipes.common import Rejects, encoder_name, prepared_notes, spelled
from recipes.speech.audio import MFCC, Codebook, read_parts
from recipes.speech.listening import choose_features, listen, tokenized
from recipes.speech.manifests import MAX_AUDIO_TOKEN, Utterance, held_out, read_utterances
from recipes.speech.tagger import Tagger
from recipes.speech.wer import normalise
from tokenizer import Tokenizer

UTTERANCES = "utterances.jsonl"
KMEANS_VECTORS = 40_000
MAX_SECONDS = 120  # of a recording to train on
COMMIT_SECONDS = 20  # the most work that an interruption loses, once the codebook is there


@dataclass(frozen=True)
class Options(Flags):
    clusters: int = flag(
        512, "how many audio tokens there are", group="options", least=2, most=MAX_AUDIO_TOKEN
    )
    per_second: int = flag(50, "audio tokens in a second", choices=[25, 50])
    encoder: str = flag(MFCC, "mfcc, or a Hub speech encoder whose hidden states are clustered")
    layer: int | None = flag(None, "that encoder's layer (default: 6; with a CTC head, the last)")
    audio_like: str = flag("", "take the audio tokens of this model, to train it further")
    codec_size: int = flag(
        0,
        "for rows with audio_tokens: the codec's size (default: the highest + 1)",
        most=MAX_AUDIO_TOKEN,
    )
    tagger: str = flag("", "a Hub model that labels entities, such as dslim/bert-base-NER")


class SpeechNotes(Notes, total=False):
    audio_tokens: int  # how many there are
    codebook: dict[str, Any] | None  # None: they come from the user's own codec
    common_words: list[str]  # of a model: those that were not rare in training
    list_size: int  # of a model: the most words that it has seen in a list
    list_first: bool  # of a model: whether the list stands before the audio
    untrained: list[str]  # of a model: the tasks that it has never been shown
    longest: int  # of a model: the most audio tokens that it heard at once in training


def with_audio(
    utterances: Sequence[Utterance],
    notes: SpeechNotes,
    machine: Machine,
    skipped: Skipped,
    max_seconds: float = math.inf,
) -> Iterator[Utterance]:
    """Each usable utterance with its audio tokens, made as `notes` says."""
    if notes["codebook"]:
        codebook = Codebook.from_json(notes["codebook"])
        for pair in listen(utterances, codebook.features, machine, skipped, max_seconds):
            yield tokenized(*pair, codebook)
        return
    for utterance in utterances:
        if utterance.path:
            raise UserError(
                f"{utterance.name} is a recording, but audio_tokens of your codec are needed"
            )
        if utterance.audio.max() >= notes["audio_tokens"]:
            raise UserError(
                f"{utterance.name} has a token beyond the codec's {notes['audio_tokens']}"
            )
        yield utterance


def _choose_tokens(
    train: Sequence[Utterance], others: Sequence[Utterance], options: Options, machine: Machine
) -> tuple[SpeechNotes, list[Utterance]]:
    """How sound becomes tokens: as in another model, by the user's codec, or by a new codebook.
    Also the utterances that were listened to for that, with their tokens."""
    if options.audio_like:
        notes = speech_notes(checkpoint.notes_of(options.audio_like), options.audio_like)
        return {"audio_tokens": notes["audio_tokens"], "codebook": notes["codebook"]}, []
    if train[0].path is None:
        highest = max(int(utterance.audio.max(initial=0)) for utterance in [*train, *others])
        return {"audio_tokens": options.codec_size or highest + 1, "codebook": None}, []
    features = choose_features(encoder_name(options.encoder), options.layer, options.per_second)
    shuffled = [train[i] for i in permute(np.arange(len(train)), len(train), [0])]
    sample, wanted, unreadable = [], max(KMEANS_VECTORS, 50 * options.clusters), Skipped()
    for utterance, heard in listen(shuffled, features, machine, unreadable, MAX_SECONDS):
        sample.append((utterance, heard))
        if (wanted := wanted - len(heard.vectors)) <= 0:
            break
    if not sample:
        unreadable.report()
        raise UserError("no recording could be read; paths start from the manifest's folder")
    vectors = np.concatenate([heard.vectors for _, heard in sample])
    codebook = Codebook.fit(features, vectors, options.clusters)
    done = [tokenized(*pair, codebook) for pair in sample]
    return {"audio_tokens": options.clusters, "codebook": codebook.to_json()}, done


def speech_notes(notes: Notes, name: str) -> SpeechNotes:
    if notes.get("recipe") != "speech" or "common_words" not in notes:
        raise UserError(f"{name} is not a model from: {spelled('speech', 'train')}")
    if "list_first" not in notes:
        from core import migrate

        return migrate.speech_notes(notes)
    return cast(SpeechNotes, notes)


def audio_names(n: int) -> list[str]:
    return [f"<|audio:{number}|>" for number in range(n)]


def prepare_speech(
    names: Sequence[str], val: Sequence[str], out: Path, options: Options, machine: Machine
) -> None:
    def read(part: Sequence[str], skipped: Skipped) -> list[Utterance]:
        return [utterance for name in part for utterance in read_utterances(name, skipped)]

    def write(folder: Path, key: str) -> None:
        skipped = Rejects(folder)
        train, held = _split(read(names, skipped), read(val, skipped))
        n_lines = _write(folder, train, held, options, machine, skipped, key)
        say(f"prepared {n_lines:,} utterances in {out}; skipped.tsv lists what was left out")

    files = [[sources.identity(name, Reading()) for name in part] for part in (names, val)]
    val = val or [split for name in names if (split := held_out(name))]
    paths = {path for path, _ in _clips(read([*names, *val], Skipped()))}
    recordings = sorted(filter(Path.is_file, paths))
    make_folder(out, [files, list(map(sources.stamp, recordings))], options, write)


def _split(train: list[Utterance], held: list[Utterance]) -> tuple[list[Utterance], ...]:
    """The training and the validation split, with their utterances numbered."""
    if len(train) < (1 if held else 2):
        raise UserError(f"found {len(train)} utterances, too few to train and validate on")
    if both := _clips(train) & _clips(held):
        warn(f"{len(both):,} recordings are in --val too, so validation will flatter the model")
    if not held:
        order = permute(np.arange(len(train)), len(train), [0])
        usable = (number for number in order if _can_be_heard(train[number]))
        chosen = set(islice(usable, min(1000, 1 + len(train) // 20)))
        held = [train[number] for number in sorted(chosen)]
        train = [utterance for number, utterance in enumerate(train) if number not in chosen]
    numbered = [replace(utterance, number=n) for n, utterance in enumerate(train + held)]
    return numbered[: len(train)], numbered[len(train) :]


def _write(
    folder: Path,
    train: list[Utterance],
    held: list[Utterance],
    options: Options,
    machine: Machine,
    skipped: Skipped,
    key: str,
) -> int:
    """Go on from whatever an interrupted call left in `folder`. Returns the number of rows."""
    tagger = Tagger(options.tagger, machine) if options.tagger else None
    chosen, ready = folder / "tokens.json", list[Utterance]()
    if not chosen.exists():
        found, ready = _choose_tokens(train, held, options, machine)
        write_json(chosen, {"recipe": "speech", **found})
    notes = cast(SpeechNotes, read_json(chosen))
    with closing(Writer(folder, _storage_tokenizer(notes))) as writer:
        lines: list[dict[str, Any]] = writer.place or []
        if lines:
            say(f"going on after {len(lines):,} utterances")
        done, committed = {line["number"] for line in lines} | {u.number for u in ready}, -math.inf
        rest = [utterance for utterance in train + held if utterance.number not in done]
        for u in chain(ready, with_audio(rest, notes, machine, skipped, MAX_SECONDS)):
            if not len(u.audio):
                skipped.add("recordings in which the encoder hears no speech", u.name)
                continue
            writer.add_row(_FIRST_AUDIO_ID + u.audio, 1, None, u.name)
            entities = tagger.entities(u.text) if tagger and u.entities is None else u.entities
            split = "train" if u.number < len(train) else "val"
            line = dict(name=u.name, text=u.text, rare=u.rare, entities=entities, split=split)
            lines.append(line | {"number": u.number, "letters": u.letters})
            if len(lines) >= len(ready) and time.monotonic() > committed + COMMIT_SECONDS:
                writer.commit(lines)
                committed = time.monotonic()
        skipped.report()
        if missing := {"train", "val"} - {line["split"] for line in lines}:
            (folder / "progress.json").unlink(missing_ok=True)  # nothing is worth keeping
            raise UserError(f"no recording of the {min(missing)} split could be read")
        write_text(folder / UTTERANCES, "".join(json.dumps(line) + "\n" for line in lines))
        writer.finish(key=key, notes=notes)
    chosen.unlink()
    return len(lines)


def _can_be_heard(u: Utterance) -> bool:
    try:
        return not u.path or bool(list(read_parts(u.path, u.segment, MAX_SECONDS)))
    except ValueError:
        return False


def _clips(utterances: Iterable[Utterance]) -> set[tuple[Path, float]]:
    return {(u.path.resolve(), u.segment.offset) for u in utterances if u.path}


_FIRST_AUDIO_ID = len(Tokenizer.from_merges())


def _storage_tokenizer(notes: SpeechNotes) -> Tokenizer:
    return Tokenizer.from_merges().with_tokens(audio_names(notes["audio_tokens"]))


class Prepared:
    """A prepared folder. The audio stays on the disk until it is asked for."""

    def __init__(self, folder: Path) -> None:
        self.notes = cast(SpeechNotes, prepared_notes(folder, "speech"))
        self.corpus = Corpus.open(folder, _storage_tokenizer(self.notes))
        self.lines = [line for _, line in tables.rows(folder / UTTERANCES, "utf-8")]

    def numbers(self, split: str) -> list[int]:
        return [number for number, line in enumerate(self.lines) if split in ("all", line["split"])]

    def __getitem__(self, number: int) -> Utterance:
        line, [row] = self.lines[number], self.corpus.rows.examples(np.array([number]))
        entities = line["entities"] and [(words, kind) for words, kind in line["entities"]]
        found = Utterance(line["name"], line["text"], line["rare"], entities)
        return replace(found, audio=row.ids - _FIRST_AUDIO_ID, letters=line.get("letters", ""))


def word_lists(folders: Sequence[Prepared], rare_file: str) -> tuple[list[str], list[str]]:
    """The common words and the rare ones: those of a file, or else those of the training split."""
    lines = [folder.lines[number] for folder in folders for number in folder.numbers("train")]
    counts = Counter(word for line in lines for word in line["text"].split())
    if rare_file:
        rare = set(read_words(Path(rare_file)))
    elif any(line["rare"] is not None for line in lines):
        rare = {word for line in lines for word in line["rare"] or []}
    else:  # the benchmark's rule
        rare = counts.keys() - {word for word, _ in counts.most_common(5000)}
    return sorted(counts.keys() - rare), sorted(rare)


def read_words(path: Path) -> list[str]:
    text = " ".join(line for _, line in sources.lines(path, "utf-8"))
    return split_words(text)


def split_words(text: str) -> list[str]:
    return list(dict.fromkeys(normalise(re.sub("[,;]", " ", text)).split()))
