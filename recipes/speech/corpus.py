"""Recordings and their transcripts, from utterances to a prepared folder.

The folder has a row of audio tokens for each utterance, and a line for it in utterances.jsonl.
"""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from itertools import chain, compress
from pathlib import Path
from typing import Any

import numpy as np

import checkpoint
from config import Reading
from data import Notes, permute
from devices import Machine, choose_machine
from errors import UserError
from formats.run_files import read_run, run_around
from formats.splitting import held_out
from formats.store import Writer
from ingest import sources
from ingest.folders import make_folder
from recipes.common import Prepared, Preparing, Rejects, encoder_name, write_lines
from recipes.speech import earlier
from recipes.speech.audio import MFCC, Codebook
from recipes.speech.listening import choose_features, listen
from recipes.speech.manifests import LISTS, MAX_AUDIO_TOKEN, Utterance, read_utterances, with_sounds
from recipes.speech.tokens import (
    DETECT,
    END,
    START,
    START_LIST,
    audio_names,
    ids_by_name,
    load_tagger,
)
from support.console import Skipped, say
from support.files import read_json, write_json
from support.flags import flag
from tokenizer import Tokenizer

UTTERANCES = "utterances.jsonl"
KMEANS_VECTORS = 40_000
MAX_SECONDS = 120  # of a recording to train on
COMMIT_SECONDS = 20  # the most work that an interruption loses, once the codebook is there
BYTES = Tokenizer.from_merges()  # in a prepared folder, the audio tokens follow these


@dataclass(frozen=True)
class Options(Preparing):
    val: Sequence[str]
    device: str
    tokenizer: str
    clusters: int = flag(
        512, "how many audio tokens there are", group="audio tokens", least=2, most=MAX_AUDIO_TOKEN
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
    list_first: bool | None  # of a model: whether the list precedes the audio; None if unknown
    entities: bool  # of a model: whether it has learnt to mark them
    longest: int  # of a model: the most audio tokens that it heard at once in training


def speech_notes(notes: Any, tokenizer: Tokenizer) -> Any:
    """A model's own. For one that was trained elsewhere, what its tokenizer tells, which is
    nothing if that lacks the tokens of speech."""
    if "common_words" in notes:
        return earlier.with_tasks(notes)
    ids = ids_by_name(tokenizer)
    size = sum(name.startswith("<|audio:") for name in ids)
    if not {START, END, *audio_names(size or 1)} <= ids.keys():
        return {}
    has_lists = START_LIST in ids
    return dict(
        _audio_notes(None, size),
        common_words=[],
        list_size=25 if has_lists else 0,
        list_first=None if has_lists else True,
        start_token=False,
        entities=DETECT in ids,
    )


def model_notes(name: str) -> SpeechNotes:
    if notes := speech_notes(checkpoint.notes_of(name), checkpoint.tokenizer_of(name)):
        return notes
    raise UserError(
        f"{name} is no speech model: its tokenizer needs <|startoftranscript|>, "
        "<|endoftranscript|>, and <|audio:N|> for each N from 0"
    )


def shared_audio(all_notes: Sequence[SpeechNotes]) -> SpeechNotes:
    """The audio tokens that folders and models share. A codec gets the largest size seen."""
    speech = [notes for notes in all_notes if "codebook" in notes]
    codebook = speech[0]["codebook"]
    if any(notes["codebook"] != codebook for notes in speech):
        raise UserError(
            "the folders and the model differ in their audio tokens; prepare with --audio-like"
        )
    return _audio_notes(codebook, max(notes["audio_tokens"] for notes in speech))


def _audio_notes(codebook: Any, size: int) -> SpeechNotes:
    return {"recipe": "speech", "audio_tokens": size, "codebook": codebook}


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
        for u, vectors in listen(utterances, codebook.features, machine, skipped, max_seconds):
            yield u._replace(audio=codebook.tokens(vectors))
        return
    size = notes["audio_tokens"]
    for u in utterances:
        if u.path or u.audio.max() >= size:
            raise UserError(f"{u.name} needs audio_tokens of your codec, which has {size}")
        yield u


def prepare_speech(options: Options) -> None:
    machine = choose_machine(options.device)
    part = options.survey(Reading(include=LISTS, rename=options.rename), options.val)
    tokenizer = checkpoint.tokenizer_of(options.tokenizer) if options.tokenizer else None
    test = []
    for source in part.test:
        with suppress(UserError):  # a test set need not have a manifest
            test += read_utterances([source], part.reading, Skipped(), tokenizer, False)

    def read(skipped: Skipped) -> list[list[Utterance]]:
        sides = part.train, part.val
        return [read_utterances(side, part.reading, skipped, tokenizer) for side in sides]

    def write(folder: Path, key: str) -> None:
        """Goes on from whatever an interrupted call has left in `folder`."""
        skipped = Rejects(folder)
        train, held = read(skipped)
        train, held = _split(train, held, test)
        utterances = [u._replace(number=number) for number, u in enumerate(train + held)]
        tag = load_tagger(options.tagger, machine) if options.tagger else lambda text: None
        chosen = folder / "tokens.json"
        ready: list[Utterance] = []
        if not chosen.exists():
            found, ready = _choose_tokens(utterances[: len(train)], held, options, machine)
            write_json(chosen, found)
        notes: Any = read_json(chosen)
        names = audio_names(notes["audio_tokens"])
        with closing(Writer(folder, BYTES.with_tokens(names))) as writer:
            lines = writer.place or []
            done = {line["number"] for line in lines} | {u.number for u in ready}
            rest = [u for u in utterances if u.number not in done]
            committed = -math.inf
            for u in chain(ready, with_audio(rest, notes, machine, skipped, MAX_SECONDS)):
                if not len(u.audio):
                    skipped.add("recordings in which the encoder hears no speech", u.name)
                    continue
                writer.add_row(len(BYTES) + u.audio, 1, None, u.name)
                lines.append({
                    "name": u.name, "text": u.text, "rare": u.rare,
                    "labelled": tag(u.text) if u.labelled is None else u.labelled,
                    "split": "train" if u.number < len(train) else "val",
                    "number": u.number, "letters": u.letters, "sound": u.sound,
                })  # fmt: skip
                if len(lines) >= len(ready) and time.monotonic() > committed + COMMIT_SECONDS:
                    writer.commit(lines)
                    committed = time.monotonic()
            skipped.report()
            if len({line["split"] for line in lines}) < 2:
                (folder / "progress.json").unlink(missing_ok=True)  # nothing is worth keeping
                raise UserError("too few recordings could be read; fix those above, or give --val")
            write_lines(folder / UTTERANCES, lines)
            writer.finish(key=key, notes=notes)
        chosen.unlink()
        say(f"prepared {len(lines):,} utterances in {options.out}; any others are in skipped.tsv")

    # A folder is used again only if no manifest and no recording has changed.
    manifests = [[one.identity() for one in side] for side in (part.train, part.val, part.test)]
    listed = chain(*read(Skipped()), test)
    recordings = [sources.stamp(u.path) for u in listed if u.path and u.path.is_file()]
    states = [manifests, recordings, tokenizer and tokenizer.fingerprint]
    make_folder(options.out, states, options, write)


def _split(
    train: list[Utterance], held: list[Utterance], test: list[Utterance]
) -> tuple[list[Utterance], ...]:
    """Unless some are held out already, those with the lowest hashes are. No sound that is
    validated or tested on is trained on."""
    train = list(with_sounds(train))
    held = list(with_sounds(held))
    if not held:
        hashes = np.array([u.sound for u in train], np.uint64)
        held = list(compress(train, held_out(hashes, np.ones(len(train)))))
    taken = {u.sound for u in [*held, *with_sounds(test)]}
    train = [u for u in train if u.sound not in taken]
    if not train or not held:
        raise UserError("found too few different utterances to train and validate on")
    return train, held


def _choose_tokens(
    train: list[Utterance], held: list[Utterance], options: Options, machine: Machine
) -> tuple[SpeechNotes, list[Utterance]]:
    """How sound becomes tokens: as in another model, by the user's codec, or by a new codebook.
    Also the utterances that were listened to for that, with their tokens."""
    if options.audio_like:
        return shared_audio([model_notes(options.audio_like)]), []
    if not train[0].path:
        highest = max(int(u.audio.max(initial=0)) for u in train + held)
        return _audio_notes(None, options.codec_size or highest + 1), []
    features = choose_features(encoder_name(options.encoder), options.layer, options.per_second)
    shuffled = [train[number] for number in permute(np.arange(len(train)), len(train), [0])]
    wanted = max(KMEANS_VECTORS, 50 * options.clusters)
    sample = []
    for u, vectors in listen(shuffled, features, machine, unread := Skipped(), MAX_SECONDS):
        sample.append((u, vectors))
        if (wanted := wanted - len(vectors)) <= 0:
            break
    if not sample:
        unread.report()
        raise UserError("no recording could be read; paths start from the manifest's folder")
    codebook = Codebook.fit(features, np.concatenate([v for _, v in sample]), options.clusters)
    ready = [u._replace(audio=codebook.tokens(vectors)) for u, vectors in sample]
    return _audio_notes(codebook.to_json(), options.clusters), ready


class Recordings(Prepared):
    def __init__(self, folder: str) -> None:
        super().__init__(folder, "speech", UTTERANCES)
        self.lines = list(map(earlier.with_marks, self.lines))

    def __getitem__(self, number: int) -> Utterance:
        line = dict(self.lines[number])
        del line["split"]
        return Utterance(**line, audio=self.ids(number) - len(BYTES))


def unheard(utterances: list[Utterance], model: str, skipped: Skipped) -> list[Utterance]:
    """Without those that the model's run was trained on, as far as its folders are still there."""
    trained = set()
    with suppress(UserError):  # it is no run
        for name in filter(sources.is_prepared, read_run(run_around(model))["settings"]["data"]):
            lines = Recordings(name).lines
            trained |= {line.get("sound") for line in lines if line["split"] == "train"}
    found = []
    for u in with_sounds(utterances):
        if u.sound in trained:
            skipped.add("utterances that the model was trained on", u.name)
        else:
            found.append(u)
    return found
