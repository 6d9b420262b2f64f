"""From the sources that the settings name to the `Data` of a run: tokenized, split and checked.

What is not yet tokens goes into the cache folder, once. Its entries are named by what they depend
on: a changed file or tokenizer is another entry. `data.py --out` makes a folder to keep instead.
"""

import math
import sysconfig
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from bpe import learn_merges
from config import Reading, Settings
from data import Data, Joined
from errors import UserError
from formats.vocabulary import load_tokenizer, save_tokenizer
from ingest import prepare, sources
from ingest.sources import Part, is_prepared, is_tokenized
from ingest.store import (
    FORMAT,
    LOW_HASH,
    VAL_DOCUMENTS,
    Corpus,
    fill_folder,
    held_out,
    report_skipped,
)
from ingest.textfiles import Bookmark, Text
from support.console import Skipped, say, warn
from support.files import absolute, cache_entry, digest, lock_for, locked
from support.flags import flag_values
from tokenizer import Tokenizer

BPE_SAMPLE = 20_000_000  # characters that a tokenizer learns from


def parts_of(settings: Settings) -> list[Part]:
    return sources.divide(settings.data, settings.val, settings.reading, bool(settings.weights))


def learn_tokenizer(name: str, parts: Sequence[Part]) -> Tokenizer:
    """`--tokenizer bpe:N`, learnt from the text that is trained on."""
    n_merges, names = merges_wanted(name), [source for part in parts for source in part.train]
    if tokenized := [source for source in names if is_tokenized(source)]:
        raise UserError(f"{tokenized[0]} is tokenized already; leave out --tokenizer {name}")

    def learn(folder: Path) -> None:
        say(f"learning the tokenizer {name} from {_describe(names)}")
        tokenizer = Tokenizer.from_merges(learn_merges(_sample(parts), n_merges))
        if 0 < len(tokenizer.merges) < n_merges:
            warn(f"the text has only enough repeated pairs for {len(tokenizer)} tokens")
        folder.mkdir(parents=True, exist_ok=True)
        save_tokenizer(tokenizer, folder)

    division = [(len(part.train), bool(part.val)) for part in parts]
    return load_tokenizer(_cached(names, parts[0].reading, [name, division], learn))


def merges_wanted(name: str) -> int:
    size = name.removeprefix("bpe:")
    if not size.isdecimal() or int(size) < 257:
        raise UserError(f"--tokenizer {name}: the size must be 257 (the bytes and an end) or more")
    return int(size) - 257


def _sample(parts: Sequence[Part]) -> Iterator[str]:
    """The opening of each source, less what is held out, in pieces that end between words."""
    cutter, share = Tokenizer.from_merges(), BPE_SAMPLE // sum(len(part.train) for part in parts)
    for part in parts:
        trained = _trained_characters(part)
        for name in part.train:
            room = min(share, 2 * part.reading.max_tokens or share)
            for document in _documents([name], part.reading):
                own = min(room, trained(document))
                for piece in _pieces(document, cutter):
                    if own <= 0:
                        break
                    yield piece[:own]
                    room, own = room - len(piece[:own]), own - len(piece)
                if room <= 0:
                    break


def _pieces(document: Any, cutter: Tokenizer) -> Iterator[str]:
    if isinstance(document, Text):
        yield from cutter.pieces(document.blocks)
    else:
        for text in document.texts():
            yield from cutter.pieces([text])


def _trained_characters(part: Part) -> Callable[[Any], int]:
    """For each document, how much of it is sure to be trained on."""
    if part.val:
        return lambda document: BPE_SAMPLE
    first = islice(_documents(part.train, part.reading), VAL_DOCUMENTS)
    found = [(isinstance(document, Text), document.hash, document.size) for document in first]
    if len(found) == VAL_DOCUMENTS:  # among so many, only low hashes are held out
        return lambda document: BPE_SAMPLE * (document.hash >= LOW_HASH)
    is_text, hashes, sizes = np.array(found, np.uint64).reshape(-1, 3).T
    sizes, texts = sizes.astype(int), is_text > 0
    is_held = np.zeros(len(found), bool)
    is_held[texts] = held_out(hashes[texts], sizes[texts])
    is_held[~texts] = held_out(hashes[~texts], np.ones(sum(~texts)))
    trained = np.where(is_held, 0, BPE_SAMPLE)
    if not is_held[texts].any():  # the dominant text gives its tail
        trained[texts] = 0.8 * sizes[texts] * (sizes[texts] == sizes[texts].max(initial=0))
    by_hash = dict(zip(hashes.tolist(), trained.tolist(), strict=True))
    return lambda document: by_hash.get(document.hash, 0)


def _documents(names: Sequence[str], reading: Reading) -> Iterator[Any]:
    seen: set[int] = set()
    for name in names:
        found = prepare.read(name, reading, Skipped(), seen)
        yield from (document for document in found if not isinstance(document, Bookmark))


def _cached(
    names: Sequence[str], reading: Reading, how: object, write: Callable[[Path], None]
) -> Path:
    """The cache's folder for these sources as they are now, made by `write` if need be. Of several
    ranks one does the work, and the rest wait."""
    library = sysconfig.get_path("stdlib") if "stdlib" in names else ""
    folder = cache_entry(
        sources=[*map(absolute, names), library, reading.include, reading.without],
        state=[sources.identity(name, reading) for name in names],
        how=[FORMAT, how, flag_values(reading, Reading), reading.migrated],
    )
    with locked(lock_for(folder)):
        if not folder.exists():
            fill_folder(folder.with_suffix(".partial"), folder, write)
    return folder


def open_sources(names: Sequence[str], tokenizer: Tokenizer, reading: Reading) -> list[Corpus]:
    """The corpora of some sources. All that needs preparing becomes one."""
    corpora = [_open_tokenized(name, tokenizer, reading) for name in names if is_tokenized(name)]
    if raw := [name for name in names if not is_tokenized(name)]:

        def write(draft: Path) -> None:
            say(f"preparing {_describe(raw)} in {draft.with_suffix('')}")
            prepare.write_corpus(raw, draft, tokenizer, reading)

        folder = _cached(raw, reading, tokenizer.fingerprint, write)
        corpora.append(Corpus.open(folder, tokenizer, _describe(raw)))
        skipped = Skipped()  # a file that is skipped may have come since
        for name in raw:
            if not name.startswith("hf:"):
                sources.find(name, reading, skipped)
        report_skipped(folder, skipped)
    return corpora


def _open_tokenized(source: str, tokenizer: Tokenizer, reading: Reading) -> Corpus:
    if reading.skip_documents:
        raise UserError(f"--skip-documents cannot apply to {source}, which is tokenized already")
    name, split = sources.parse(source)
    if is_prepared(source):
        corpus = Corpus.open(Path(name), tokenizer)
        if "recipe" in corpus.notes and any(Path(name).glob("*.jsonl")):  # which holds its splits
            raise UserError(f"{name} is for the {corpus.notes['recipe']} recipe's own commands")
        report_skipped(Path(name), Skipped())
        if split:
            part = sources.choose_split(
                name, dict(zip(("train", "val"), corpus.split(), strict=True)), split
            )
            corpus = replace(part, val=None, fingerprint=digest([part.fingerprint, split]))
    else:
        from ingest import shards

        corpus = shards.open_source(source, tokenizer, reading)
    return corpus.capped(reading.max_tokens)


def _describe(names: Sequence[str]) -> str:
    return " ".join(names) if len(names) < 4 else f"{names[0]} and {len(names) - 1} more"


def open_splits(parts: Sequence[Part], tokenizer: Tokenizer) -> tuple[list[Corpus], list[Corpus]]:
    """The corpora to train on, and those to validate on."""
    train, val = [], []
    for number, (names, val_names, reading) in enumerate(parts):
        corpora = open_sources(names, tokenizer, reading)
        if not val_names:
            halves = [corpus.split("by_position" in reading.migrated) for corpus in corpora]
            corpora = [half for half, _ in halves]
            val += [half for _, half in halves]
        elif not number or val_names != parts[0].val:  # all parts may share one --val
            val += open_sources(val_names, tokenizer, reading.for_validation())
        train += corpora
    return train, val


def fingerprint(train: Sequence[Corpus], val: Sequence[Corpus]) -> str:
    return digest([[corpus.fingerprint for corpus in part] for part in (train, val)])


def open_data(settings: Settings, parts: Sequence[Part], tokenizer: Tokenizer) -> Data:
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
    return Data(tokenizer, train_sets, val_set, whole, widths.pop(), notes, context=context)
