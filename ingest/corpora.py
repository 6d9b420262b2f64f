"""From the sources that the settings name to the `Data` of a run: tokenized, split and checked.

What is not yet tokens goes into the cache folder, once. Its entries are named by what they depend
on: a changed file or tokenizer is another entry. `data.py --out` makes a folder to keep instead.
"""

import sysconfig
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path

import checkpoint
from bpe import learn_merges
from config import Reading, Settings, flag_values
from core.console import Skipped, say, warn
from core.files import absolute, cache_entry, digest, lock_for, locked
from core.vocabulary import load_tokenizer, save_tokenizer
from data import Data, Joined
from errors import UserError
from ingest import prepare, sources
from ingest.sources import Text, is_prepared, is_tokenized
from ingest.store import Corpus, fill_folder
from tokenizer import Tokenizer

BPE_SAMPLE = 20_000_000  # characters that a tokenizer learns from


def choose_tokenizer(settings: Settings) -> Tokenizer:
    """A stored run keeps its own. A new one takes --tokenizer; else that of --init; else the one
    that made the data; else the preset's."""
    prepared = [sources.parse(source)[0] for source in settings.data if is_prepared(source)]
    if settings.origin != settings.init or (settings.init and not settings.tokenizer):
        tokenizer = checkpoint.tokenizer_of(settings.origin)
    elif prepared and not settings.tokenizer:
        tokenizer = load_tokenizer(Path(prepared[0]))
    else:
        usual = "gpt2" if any(map(is_tokenized, settings.data)) else settings.preset_tokenizer
        tokenizer = make_tokenizer(settings.tokenizer or usual, settings.data, settings)
    return tokenizer.with_tokens(settings.add_tokens)


def make_tokenizer(name: str, names: Sequence[str], reading: Reading) -> Tokenizer:
    """The tokenizer that `--tokenizer` names; `bpe:N` is learnt from the sources `names`."""
    if name == "gpt2":
        from hf.download import gpt2_tokenizer

        return gpt2_tokenizer()
    if name == "bytes":
        return Tokenizer.from_merges()
    if not name.startswith("bpe:"):
        if "/" not in name and not Path(name).exists():
            raise UserError(f"--tokenizer {name} is not gpt2, bytes, bpe:N, a folder or a Hub id")
        return checkpoint.tokenizer_of(name)
    n_merges = merges_wanted(name)
    if tokenized := [source for source in names if is_tokenized(source)]:
        raise UserError(f"{tokenized[0]} is tokenized already; leave out --tokenizer {name}")

    def learn(folder: Path) -> None:
        say(f"learning the tokenizer {name} from {_describe(names)}")
        tokenizer = Tokenizer.from_merges(learn_merges(_sample(names, reading), n_merges))
        if 0 < len(tokenizer.merges) < n_merges:
            warn(f"the text has only enough pairs for {len(tokenizer)} tokens")
        folder.mkdir(parents=True, exist_ok=True)
        save_tokenizer(tokenizer, folder)

    return load_tokenizer(_cached(names, reading, name, learn))


def merges_wanted(name: str) -> int:
    size = name.removeprefix("bpe:")
    if not size.isdecimal() or int(size) < 257:
        raise UserError(f"--tokenizer {name}: the size must be 257 (the bytes and an end) or more")
    return int(size) - 257


def _sample(names: Sequence[str], reading: Reading) -> Iterator[str]:
    """The opening of each source, in pieces that end between words."""
    cutter = Tokenizer.from_merges()
    for name in names:
        room = min(BPE_SAMPLE // len(names), 4 * reading.max_tokens or BPE_SAMPLE)
        for piece in (p for blocks in _texts(name, reading) for p in cutter.pieces(blocks)):
            yield piece
            room -= len(piece)
            if room <= 0:
                break


def _texts(name: str, reading: Reading) -> Iterator[Iterable[str]]:
    for document in prepare.read(name, reading, Skipped(), set()):
        if isinstance(document, Text):
            yield document.blocks
        elif not isinstance(document, sources.Bookmark):
            yield from ([text] for text in document.texts())


def _cached(
    names: Sequence[str], reading: Reading, how: str, write: Callable[[Path], None]
) -> Path:
    """The cache's folder for these sources as they are now, made by `write` if need be. Of several
    ranks one does the work, and the rest wait."""
    library = sysconfig.get_path("stdlib") if "stdlib" in names else ""
    folder = cache_entry(
        sources=[*map(absolute, names), library, reading.include],
        state=[sources.identity(name, reading) for name in names],
        how=[how, flag_values(reading, Reading), reading.migrated],
    )
    with locked(lock_for(folder)):
        if not folder.exists():
            fill_folder(folder.with_suffix(".partial"), folder, write)
    return folder


def open_sources(
    names: Sequence[str], tokenizer: Tokenizer, reading: Reading, apart: bool = False
) -> list[Corpus]:
    """The corpora of some sources. Unless wanted `apart`, all that needs preparing becomes one."""
    if apart:
        return [open_sources([name], tokenizer, reading)[0] for name in names]
    corpora = [_open_tokenized(name, tokenizer, reading) for name in names if is_tokenized(name)]
    if raw := [name for name in names if not is_tokenized(name)]:

        def write(draft: Path) -> None:
            say(f"preparing {_describe(raw)} in {draft.with_suffix('')}")
            prepare.write_corpus(raw, draft, tokenizer, reading)

        folder = _cached(raw, reading, tokenizer.fingerprint, write)
        corpora.append(Corpus.open(folder, tokenizer, _describe(raw)))
    return corpora


def _open_tokenized(source: str, tokenizer: Tokenizer, reading: Reading) -> Corpus:
    if reading.skip_documents:
        raise UserError(f"--skip-documents cannot apply to {source}, which is tokenized already")
    name, split = sources.parse(source)
    if is_prepared(source):
        corpus = Corpus.open(Path(name), tokenizer)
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


def open_splits(settings: Settings, tokenizer: Tokenizer) -> tuple[list[Corpus], list[Corpus]]:
    """The corpora to train on, and those to validate on."""
    raw = [name for name in settings.data if not is_tokenized(name)]
    own_val = {name: split for name in raw if (split := sources.held_out(name, settings))}
    apart = bool(settings.weights or (own_val and not settings.val))
    corpora = open_sources(settings.data, tokenizer, settings, apart)
    reading = Reading(**flag_values(settings, Reading), migrated=settings.migrated)
    reading = replace(reading, skip_documents=0)
    if settings.val:
        for val, source in product(settings.val, settings.data):
            if Path(val).exists() and Path(val).resolve().is_relative_to(Path(source).resolve()):
                warn(f"--val {val} is part of --data {source}, so it is also trained on")
        return corpora, open_sources(settings.val, tokenizer, reading)
    for number, name in enumerate(settings.data):
        if name in own_val:
            [val_corpus] = open_sources([own_val[name]], tokenizer, reading)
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
