"""From the sources that the settings name to the `Data` of a run: split, checked, and noted."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path

from config import Settings
from data import Data, Joined
from errors import UserError
from ingest import prepare, sources
from ingest.store import Corpus
from support.console import warn
from support.files import digest
from tokenizer import Tokenizer


def open_splits(settings: Settings, tokenizer: Tokenizer) -> tuple[list[Corpus], list[Corpus]]:
    """The corpora to train on, and those to validate on."""
    raw = [name for name in settings.data if not prepare.is_tokenized(name)]
    own_val = {name: split for name in raw if (split := sources.held_out(name, settings))}
    apart = bool(settings.weights or (own_val and not settings.val))
    corpora = prepare.open_sources(settings.data, tokenizer, settings, apart)
    reading = replace(settings, skip_documents=0, fineweb_shards=None)
    if settings.val:
        for val, source in product(settings.val, settings.data):
            if Path(val).exists() and Path(val).resolve().is_relative_to(Path(source).resolve()):
                warn(f"--val {val} is part of --data {source}, so it is also trained on")
        return corpora, prepare.open_sources(settings.val, tokenizer, reading)
    for number, name in enumerate(settings.data):
        if name in own_val:
            [val_corpus] = prepare.open_sources([own_val[name]], tokenizer, reading)
            corpora[number] = replace(corpora[number], val=val_corpus)
    splits = [corpus.split() for corpus in corpora]
    return [train for train, _ in splits], [val for _, val in splits]


def fingerprint(train: Sequence[Corpus], val: Sequence[Corpus]) -> str:
    return digest([[corpus.fingerprint for corpus in part] for part in (train, val)])


def open_data(settings: Settings, tokenizer: Tokenizer) -> Data:
    context = settings.context
    train, val = open_splits(settings, tokenizer)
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
    if conditions := [corpus.rows for corpus in train if len(corpus.rows.conditions)]:
        notes["one_vector"] = all(
            len(rows.conditions) == len(rows.index) - 1 for rows in conditions
        )
    if named:
        notes["encoder"] = named[0]
    return Data(tokenizer, train_sets, val_set, fingerprint(train, val), widths.pop(), notes)
