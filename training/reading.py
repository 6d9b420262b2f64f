"""From the settings to the `Data` of a run.

A run remembers which files it read, and on which side, in its folder's files.json. So a new file in
a folder stops neither resuming nor scoring. The data's fingerprint still refuses a file that has
been edited or removed. Paths can be private, so no checkpoint holds this list.
"""

import math
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from config import Settings
from data import Data, Joined
from errors import UserError
from formats.run_files import FILES
from ingest import dividing
from ingest.corpora import open_sources
from ingest.sources import Part, Source
from ingest.store import Corpus
from ingest.survey import Survey
from support.console import Skipped, say, warn
from support.files import FORMAT, absolute, digest, read_versioned
from tokenizer import Tokenizer


def open_data(settings: Settings, parts: Sequence[Part], tokenizer: Tokenizer) -> Data:
    """The parts as datasets, checked, with what the checkpoints should say about them."""
    train, val = open_splits(parts, tokenizer)
    longest = max(int(corpus.rows.lengths().max(initial=1)) - 1 for corpus in train)
    context = settings.context
    if context < min(longest, settings.max_context):
        context = min(32 * math.ceil(longest / 32), settings.max_context)
    train_sets = [corpus.dataset(context) for corpus in train]
    for corpus, dataset in zip(train, train_sets, strict=True):
        if len(corpus.rows) and not len(dataset):
            raise UserError(f"no row of {corpus.name} fits in --context {context}; raise it")
        if not len(dataset):
            raise UserError(
                f"{corpus.name} has {len(corpus.text)} tokens to train on, and --context {context} "
                f"needs at least {context + 1}; give more text or a smaller --context"
            )
    val_set = Joined([corpus.dataset(context, tail=True) for corpus in val])
    if not len(val_set):
        raise UserError("there is nothing to validate on; give more data, or --val")
    widths = {corpus.rows.conditions.shape[1] for corpus in train + val}
    if len(widths) > 1:
        raise UserError(f"the sources' conditions differ in width ({sorted(widths)}; 0 is none)")
    encoders = {corpus.notes.get("encoder") for corpus in train + val} | {settings.encoder}
    if len(named := sorted(filter(None, encoders))) > 1:
        raise UserError(f"the conditions come from different encoders: {' and '.join(named)}")
    # Rows always open with the start token, so prompts must too. Windows of text seldom do.
    notes = train[0].notes.copy()
    notes["start_token"] = any(len(corpus.rows) for corpus in train)
    if any(corpus.notes.get("chat") for corpus in train):
        notes["chat"] = True
    notes["moves_space"] = any(corpus.notes.get("moves_space") for corpus in train)
    if conditions := [corpus.rows for corpus in train if len(corpus.rows.conditions)]:
        notes["one_vector"] = all(
            len(rows.conditions) == len(rows.index) - 1 for rows in conditions
        )
    if named:
        notes["encoder"] = named[0]
    whole = fingerprint(train, val)
    files = _record(settings, parts)
    return Data(tokenizer, train_sets, val_set, whole, widths.pop(), notes, (), context, files)


def open_splits(parts: Sequence[Part], tokenizer: Tokenizer) -> tuple[list[Corpus], list[Corpus]]:
    """The corpora to train on, and those to validate on."""
    train, val = [], []
    for number, part in enumerate(parts):
        corpora = open_sources(part.train, tokenizer, part.reading)
        if not part.val:
            halves = [corpus.split(part.reading.migrated) for corpus in corpora]
            corpora = [half for half, _ in halves]
            val += [half for _, half in halves]
        elif not number or part.val != parts[0].val:  # all parts may share one --val
            val += open_sources(part.val, tokenizer, part.reading.for_validation())
        train += corpora
    return train, val


def fingerprint(train: Sequence[Corpus], val: Sequence[Corpus]) -> str:
    return digest([[corpus.fingerprint for corpus in part] for part in (train, val)])


def parts_of(settings: Settings) -> list[Part]:
    """What to train and to validate on: what a stored run did, or else what the sources hold."""
    path = Path(settings.out, FILES)
    stored = read_versioned(path) if settings.resumed and path.exists() else None
    if stored and _still_holds(stored, settings):
        return _remembered(stored, settings)
    skipped = Skipped()
    weighted = bool(settings.weights)
    parts = dividing.divide(settings.data, settings.val, settings.reading, skipped, weighted)
    skipped.report()
    return parts


def _record(settings: Settings, parts: Sequence[Part]) -> dict[str, Any]:
    """What files.json holds."""

    def listed(side: Sequence[Source]) -> list[Any]:
        return [
            (absolute(name), {os.path.abspath(path): split for path, split in files.items()})
            for name, files in side
        ]

    return {
        "format": FORMAT,
        "data": list(map(absolute, settings.data)),
        "val": list(map(absolute, settings.val)),
        "without": parts[0].reading.without,
        "parts": [{"train": listed(part.train), "val": listed(part.val)} for part in parts],
    }


def _still_holds(stored: dict[str, Any], settings: Settings) -> bool:
    """Whether the same sources are given, perhaps with more files, as the shell's * may add."""
    data, val = (list(map(absolute, names)) for names in (settings.data, settings.val))
    before = set(stored["data"])
    are_files = all(os.path.exists(name) for name in data if name not in before)
    return val == stored["val"] and before <= set(data) and are_files


def _remembered(stored: dict[str, Any], settings: Settings) -> list[Part]:
    reading = replace(settings.reading, without=tuple(stored["without"]))

    def side(listed: list[Any]) -> list[Source]:
        if gone := [path for _, files in listed for path in files if not os.path.exists(path)]:
            warn(f"{len(gone):,} of the files of {settings.out} are missing, such as {gone[0]}")
        return [
            Source(name, {Path(p): split for p, split in files.items() if os.path.exists(p)})
            for name, files in listed
        ]

    parts = [Part(side(part["train"]), side(part["val"]), reading) for part in stored["parts"]]
    known = {path for part in parts for source in [*part.train, *part.val] for path in source.files}
    now = Survey(list(map(absolute, settings.data)), reading, Skipped()).files("train")
    if new := [path for path in now if path not in known]:
        say(
            f"{settings.out} does not read {len(new):,} new files, such as {new[0]}; "
            f"to train on them too, give --branch {settings.out} and a new --out"
        )
    return parts
