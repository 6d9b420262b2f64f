"""Recordings and their transcripts, from utterances to a prepared folder.

The folder has a row of audio tokens for each utterance, and a line for it in utterances.jsonl.
"""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, cast

import numpy as np

import checkpoint
from config import Notes, Reading, check_flags, flag, flag_values
from data import permute
from errors import UserError, need
from ingest import sources, tables, text_files
from ingest.folders import make_folder
from ingest.store import Corpus, Writer
from recipes.common import Rejects, encoder_name, in_workers, prepared_notes, spelled
from recipes.speech.audio import MFCC, Codebook, Features, read_clip
from recipes.speech.manifests import MAX_AUDIO_TOKEN, Utterance, held_out, read_utterances
from recipes.speech.wer import normalise
from support.console import Skipped, StatusLine, say, warn
from support.files import digest, write_text
from support.flags import warn_unused
from tokenizer import Tokenizer

UTTERANCES = "utterances.jsonl"
KMEANS_VECTORS = 100_000


@dataclass(frozen=True)
class Options:
    clusters: int = flag(
        512, "how many audio tokens there are", group="options", least=2, most=MAX_AUDIO_TOKEN
    )
    per_second: int = flag(50, "audio tokens in a second", choices=[25, 50])
    encoder: str = flag(MFCC, "mfcc, or a Hub speech encoder whose hidden states are clustered")
    layer: int = flag(6, "that encoder's layer")
    audio_like: str = flag("", "take the audio tokens of this model, to train it further")
    codec_size: int = flag(
        0,
        "for rows with audio_tokens: the codec's size (default: the highest + 1)",
        most=MAX_AUDIO_TOKEN,
    )

    def __post_init__(self) -> None:
        check_flags(self)


class SpeechNotes(Notes, total=False):
    audio_tokens: int  # how many there are
    codebook: dict[str, Any] | None  # None: they come from the user's own codec
    common_words: list[str]  # of a model: those that were not rare in training
    tasks: dict[str, Any]  # of a model: the recipe's own flags, for resuming


def with_audio(
    utterances: Iterable[Utterance], notes: SpeechNotes, skipped: Skipped
) -> Iterator[Utterance]:
    """Each usable utterance with its audio tokens, made as `notes` says."""
    if not notes["codebook"]:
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
        return
    codebook = Codebook.from_json(notes["codebook"])
    for utterance, vectors in _vectors(utterances, codebook.features, skipped):
        yield replace(utterance, audio=codebook.tokens(vectors))


def _vectors(
    utterances: Iterable[Utterance], features: Features, skipped: Skipped
) -> Iterator[tuple[Utterance, np.ndarray]]:
    need("soundfile", "speech")
    # A Hub encoder uses all cores by itself.
    results = in_workers(
        partial(_features, features), utterances, 256 if features.encoder == MFCC else 0
    )
    with StatusLine() as status:
        for number, (utterance, result) in enumerate(results, 1):
            status.show(f"listened to {number:,} recordings")
            if isinstance(result, ValueError):
                skipped.add(f"recordings (each {result})", utterance.name)
            else:
                yield utterance, result


def _features(features: Features, utterance: Utterance) -> np.ndarray:
    if utterance.path is None:
        raise UserError(f"{utterance.name} has audio_tokens, but recordings are needed")
    return features.of(utterance.path, utterance.segment)


def _audio_notes(
    train: Sequence[Utterance], others: Sequence[Utterance], options: Options
) -> SpeechNotes:
    """How sound becomes tokens: as in another model, by the user's codec, or by a new codebook."""
    if options.audio_like:
        notes = speech_notes(checkpoint.notes_of(options.audio_like), options.audio_like)
        return {"audio_tokens": notes["audio_tokens"], "codebook": notes["codebook"]}
    given = [n for n, value in flag_values(options).items() if value != getattr(Options, n)]
    if train[0].path is None:
        warn_unused(given, "for rows with audio_tokens", "clusters", "per_second", "encoder")
        highest = max(int(utterance.audio.max(initial=0)) for utterance in [*train, *others])
        return {"audio_tokens": options.codec_size or highest + 1, "codebook": None}
    warn_unused(given, "for recordings", "codec_size")
    features = Features(encoder_name(options.encoder), options.layer, options.per_second)
    shuffled = (train[i] for i in permute(np.arange(len(train)), len(train), [0]))
    sample, wanted, unreadable = [], max(KMEANS_VECTORS, 50 * options.clusters), Skipped()
    for _, vectors in _vectors(shuffled, features, unreadable):
        sample.append(vectors)
        if (wanted := wanted - len(vectors)) <= 0:
            break
    if not sample:
        unreadable.report()
        raise UserError("no recording could be read; paths start from the manifest's folder")
    codebook = Codebook.fit(features, np.concatenate(sample), options.clusters)
    return {"audio_tokens": options.clusters, "codebook": codebook.to_json()}


def speech_notes(notes: Notes, name: str) -> SpeechNotes:
    if notes.get("recipe") != "speech" or "common_words" not in notes:
        raise UserError(f"{name} is not a model from: {spelled('speech', 'train')}")
    return cast(SpeechNotes, notes)


def audio_names(n: int) -> list[str]:
    return [f"<|audio:{number}|>" for number in range(n)]


def prepare_speech(names: Sequence[str], val: Sequence[str], out: Path, options: Options) -> None:
    def read(part: Sequence[str], skipped: Skipped) -> list[Utterance]:
        return [utterance for name in part for utterance in read_utterances(name, skipped)]

    def write(folder: Path) -> None:
        skipped = Rejects(folder)
        train, held = read(names, skipped), read(val, skipped)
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
        notes: SpeechNotes = {"recipe": "speech", **_audio_notes(train, held, options)}
        lines: list[str] = []
        with closing(Writer(folder, _storage_tokenizer(notes))) as writer:
            for split, utterances in ("train", train), ("val", held):
                before = len(lines)
                for u in with_audio(utterances, notes, skipped):
                    writer.add_row(_FIRST_AUDIO_ID + u.audio, 1, None, u.name)
                    line = {"name": u.name, "text": u.text, "rare": u.rare, "entities": u.entities}
                    lines.append(json.dumps(line | {"split": split}) + "\n")
                if len(lines) == before:
                    skipped.report()
                    raise UserError(f"no recording of the {split} split could be read")
            skipped.report()
            write_text(folder / UTTERANCES, "".join(lines))
            writer.finish(key=key, notes=notes)
        say(f"prepared {len(lines):,} utterances in {out}; skipped.tsv lists what was left out")

    files = [[sources.identity(name, Reading()) for name in part] for part in (names, val)]
    val = val or [split for name in names if (split := held_out(name))]
    paths = {path for path, _ in _clips(read([*names, *val], Skipped()))}
    recordings = sorted(filter(Path.is_file, paths))
    key = digest([files, list(map(sources.stamp, recordings)), flag_values(options)])
    make_folder(out, key, write)


def _can_be_heard(utterance: Utterance) -> bool:
    try:
        return utterance.path is None or len(read_clip(utterance.path, utterance.segment)) > 0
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
        return Utterance(
            line["name"], line["text"], line["rare"], entities, audio=row.ids - _FIRST_AUDIO_ID
        )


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
    text = " ".join(line for _, line in text_files.lines(path, "utf-8"))
    return split_words(text)


def split_words(text: str) -> list[str]:
    return list(dict.fromkeys(normalise(re.sub("[,;]", " ", text)).split()))
