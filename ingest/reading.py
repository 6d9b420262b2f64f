"""From the settings to the `Data` of a run.

A run remembers which files it read, and what it held out, in its folder's files.json. So a new file
in a folder stops neither resuming nor scoring. The data's fingerprint still refuses a file that has
been edited or removed. Paths can be private, so no checkpoint holds this list.
"""

import math
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from config import Settings
from data import Data, Joined, Stream
from errors import UserError
from formats.copies import kept_spans
from formats.run_files import FILES, run_around
from formats.store import Corpus
from ingest.corpora import open_sources, reading_unused
from ingest.sources import Files, Part, Source, describe, is_prepared, token_files
from support.console import Skipped, count, say, warn
from support.files import FORMAT, absolute, digest, once, read_versioned
from tokenizer import Tokenizer


def open_data(settings: Settings, parts: Sequence[Part], tokenizer: Tokenizer) -> Data:
    """The parts as datasets, checked, with what the checkpoints should say about them."""
    parent = _parent(settings)
    train, val, held = _open(parts, tokenizer, parent)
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
    notes: Any = train[0].notes.copy()
    notes["start_token"] = any(len(corpus.rows) for corpus in train)
    for name in "chat", "moves_space":
        notes[name] = any(corpus.notes.get(name) for corpus in train)
    if conditions := [corpus.rows for corpus in train if len(corpus.rows.conditions)]:
        notes["one_vector"] = all(
            len(rows.conditions) == len(rows.index) - 1 for rows in conditions
        )
    if named:
        notes["encoder"] = named[0]
    whole = fingerprint(train, val)
    inherited = parent.seen if parent else _stored(settings).get("inherited", {})
    files = _record(settings, parts) | {"held": held, "inherited": inherited}
    return Data(tokenizer, train_sets, val_set, whole, widths.pop(), notes, (), context, files)


def open_splits(parts: Sequence[Part], tokenizer: Tokenizer) -> tuple[list[Corpus], list[Corpus]]:
    """The corpora to train on, and those to validate on."""
    return _open(parts, tokenizer)[:2]


def _open(
    parts: Sequence[Part], tokenizer: Tokenizer, parent: Any = None
) -> tuple[list[Corpus], list[Corpus], dict[str, Any]]:
    """The same, and what each corpus that was split holds out."""
    first = parts[0]  # all have the same test data and flags
    owners, train, val, held = [], [], [], {}
    is_restricted = False  # by what the parent has read
    for part in parts:
        for corpus in open_sources(part.train, tokenizer, part.reading):
            if not part.val:
                key = "+".join([corpus.fingerprint, *sorted(part.reading.migrated)])
                hashes = (parent or part).held.get(key)
                if parent and key not in parent.held and not corpus.val:
                    hashes = parent.unseen(corpus, part)
                    is_restricted |= hashes is not None
                corpus, half = corpus.split(part.reading.migrated, hashes)
                val.append(half)
                held[key] = half.held
            owners.append(part)
            train.append(corpus)
        if part is first or part.val != first.val:  # all parts may share one --val
            val += open_sources(part.val, tokenizer, part.reading.for_validation())
            if parent and not part.keep_copies:
                parent.check_unseen(part.val)

    if is_restricted:
        if parent.fingerprint:  # it did not record its split: on the same data, it is the usual one
            usual = _open(parts, tokenizer)
            if fingerprint(*usual[:2]) == parent.fingerprint:
                return usual
        n_train, n_val = (sum(map(Corpus.n_tokens, side)) for side in (train, val))
        if n_val < min(n_train / 100, 10_000) or n_val <= len(val):
            raise UserError(
                f"{parent.run} has been trained on nearly all of this data, so too little is left "
                "to validate on; give other text as --val"
            )
    if not first.keep_copies and not all(corpus.is_bin for corpus in train):
        others = [*val, *(other for c in train for other in (c.val, c.test) if other)]
        with reading_unused(first.unused, first.reading) as reading:
            others += open_sources(first.unused, tokenizer, reading)
        train = [_cut(*pair, others, tokenizer) for pair in zip(train, owners, strict=True)]
    return train, val, held


def _cut(corpus: Corpus, part: Part, held: Sequence[Corpus], tokenizer: Tokenizer) -> Corpus:
    """The corpus without its copies of what is `held` out. A row is a copy only as a whole."""
    if corpus.is_bin:  # it is trained on as it is, so that published figures stay comparable
        return corpus
    held_rows = np.concatenate([other.row_hashes() for other in held])
    rows = corpus.rows.where(~np.isin(corpus.row_hashes(), held_rows[held_rows > 0]))

    held_text = Stream([piece for other in held for piece in other.text.parts])
    key = [(each.fingerprint, len(each.text)) for each in (corpus, *held)]
    kept = once("kept", key, lambda: kept_spans(corpus.text, held_text, tokenizer))
    text = Stream([piece for span in kept for piece in corpus.text.slice(*span)])

    left = replace(corpus, text=text, rows=rows)
    before, after = corpus.n_tokens(), left.n_tokens()
    if after == before:
        return corpus
    if after < before / 10:
        raise UserError(
            f"nearly all the training text in {_files(part.train)} is a copy of held-out text in "
            f"{_files([*part.val, *part.unused] or part.train)}; give other text as --val or, to "
            "train on it all the same, --keep-copies"
        )
    amount = f"{count(before - after)} tokens of {corpus.name} ({1 - after / before:.1%})"
    say(f"skipped {amount} that are copies of held-out text")
    return replace(left, fingerprint=digest([corpus.fingerprint, kept, after]))


def _files(sources: Sequence[Source]) -> str:
    return describe([Source(str(path)) for name, files in sources for path in files or [name]])


def _parent(settings: Settings) -> Any:
    """The run whose weights a new run starts from, if there is one."""
    if settings.resumed or not settings.origin:
        return None
    try:
        run = run_around(settings.origin)
    except UserError:
        return None
    from ingest.lineage import Parent

    return Parent.of(run)


def fingerprint(train: Sequence[Corpus], val: Sequence[Corpus]) -> str:
    return digest([[corpus.fingerprint for corpus in part] for part in (train, val)])


def parts_of(settings: Settings) -> list[Part]:
    """What to train and to validate on: what a stored run did, or else what the sources hold."""
    stored, [first, *others] = _stored(settings), settings.data + settings.val
    if not others and is_prepared(first):  # there are no files to look for
        parts = [Part([Source(first)], [], settings.reading)]
    elif stored and _still_holds(stored, settings):
        parts = _remembered(stored, settings)
    else:
        from ingest.dividing import divide

        skipped = Skipped()
        parts = divide(
            settings.data, settings.val, settings.reading, skipped, bool(settings.weights)
        )
        skipped.report()
    held = stored.get("held", {})
    return [part._replace(keep_copies=settings.keep_copies, held=held) for part in parts]


def _stored(settings: Settings) -> dict[str, Any]:
    path = Path(settings.out, FILES)
    return read_versioned(path) if settings.resumed and path.exists() else {}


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
        "unused": listed(parts[0].unused),
        "parts": [{"train": listed(part.train), "val": listed(part.val)} for part in parts],
    }


def _still_holds(stored: dict[str, Any], settings: Settings) -> bool:
    """Whether the same sources are given, perhaps with more files, as the shell's * may add."""
    data, val = (list(map(absolute, names)) for names in (settings.data, settings.val))
    before = set(stored["data"])
    are_files = all(os.path.exists(name) for name in data if name not in before)
    return val == stored["val"] and before <= set(data) and are_files


def _remembered(stored: dict[str, Any], settings: Settings) -> list[Part]:
    from ingest.survey import Survey

    reading = settings.reading

    def present(files: dict[str, str]) -> Files:
        found: Files = {}
        for path in filter(os.path.exists, files):
            if os.path.isdir(path) and (shards := token_files(path)):  # once, these were not listed
                found |= {
                    p: s for p, s in shards.items() if str(p.resolve()) not in stored["without"]
                }
            else:
                found[Path(path)] = files[path]
        return found

    def side(listed: list[Any]) -> list[Source]:
        if gone := [path for _, files in listed for path in files if not os.path.exists(path)]:
            warn(f"{len(gone):,} of the files of {settings.out} are missing, such as {gone[0]}")
        return [Source(name, present(files)) for name, files in listed]

    unused = [source for source in side(stored.get("unused", [])) if source.files]
    parts = [Part(side(p["train"]), side(p["val"]), reading, (), unused) for p in stored["parts"]]
    known = {path for part in parts for source in [*part.train, *part.val] for path in source.files}
    now = Survey(list(map(absolute, settings.data)), reading, Skipped()).files("train")
    if new := [path for path in now if path not in known]:
        say(
            f"{settings.out} does not read {len(new):,} new files, such as {new[0]}; "
            f"to train on them too, give --branch {settings.out} and a new --out"
        )
    return parts
