"""Which tokenizer a run gets: that of a model, of prepared data, or a new one."""

import io
from collections.abc import Iterator, Sequence
from contextlib import redirect_stderr
from dataclasses import replace
from itertools import chain
from pathlib import Path

import numpy as np

import checkpoint
from bpe import learn_merges
from config import Settings
from data import shuffled
from errors import UserError
from formats.vocabulary import load_tokenizer, save_tokenizer
from ingest import sources
from ingest.corpora import cached
from ingest.reading import open_splits
from ingest.sources import Part, describe, is_prepared, is_tokenized
from support.console import say, warn
from tokenizer import Tokenizer

BPE_SAMPLE = 20_000_000  # characters that a tokenizer learns from


def choose_tokenizer(settings: Settings, parts: Sequence[Part]) -> Tokenizer:
    """A stored run keeps its own. A new one takes --tokenizer; else that of --init; else the one
    that made the data; else the preset's."""
    prepared = [sources.parse(source)[0] for source in settings.data if is_prepared(source)]
    if settings.origin != settings.init or (settings.init and not settings.tokenizer):
        tokenizer = checkpoint.tokenizer_of(settings.origin)
    elif prepared and not settings.tokenizer:
        tokenizer = load_tokenizer(Path(prepared[0]))
    else:
        usual = "gpt2" if any(map(is_tokenized, settings.data)) else settings.preset_tokenizer
        tokenizer = make_tokenizer(settings.tokenizer or usual, parts)
    return tokenizer.with_tokens(settings.add_tokens)


def make_tokenizer(name: str, parts: Sequence[Part]) -> Tokenizer:
    """The tokenizer that `--tokenizer` names; `bpe:N` is learnt from what is trained on."""
    if name == "gpt2":
        from hf.hub import gpt2_tokenizer

        return gpt2_tokenizer()
    if name == "bytes":
        return Tokenizer.from_merges()
    if name.startswith("bpe:"):
        return learn_tokenizer(name, parts)
    if "/" not in name and not Path(name).exists():
        raise UserError(f"--tokenizer {name} is not gpt2, bytes, bpe:N, a folder or a Hub id")
    return checkpoint.tokenizer_of(name)


def learn_tokenizer(name: str, parts: Sequence[Part]) -> Tokenizer:
    """`--tokenizer bpe:N`, learnt from the text that is trained on."""
    n_merges, train = merges_wanted(name), [source for part in parts for source in part.train]
    if tokenized := [source.name for source in train if is_tokenized(source.name)]:
        raise UserError(f"{tokenized[0]} is tokenized already; leave out --tokenizer {name}")

    def learn(folder: Path) -> None:
        say(f"learning the tokenizer {name} from {describe(train)}")
        size = sum(path.stat().st_size for source in train for path in source.paths())
        share = BPE_SAMPLE if size <= BPE_SAMPLE else BPE_SAMPLE // len(train)
        tokenizer = Tokenizer.from_merges(learn_merges(_sample(parts, share), n_merges))
        if 0 < len(tokenizer.merges) < n_merges:
            warn(f"the text has only enough repeated pairs for {len(tokenizer)} tokens")
        folder.mkdir(parents=True, exist_ok=True)
        save_tokenizer(tokenizer, folder)

    held = [source for part in parts for source in (*part.val, *part.unused)]
    how = [name, [(len(part.train), len(part.val), part.keep_copies) for part in parts]]
    return load_tokenizer(cached([*train, *held], parts[0].reading, how, learn))


def merges_wanted(name: str) -> int:
    size = name.removeprefix("bpe:")
    if not size.isdecimal() or int(size) < 257:
        raise UserError(f"--tokenizer {name}: the size must be 257 (the bytes and an end) or more")
    return int(size) - 257


def _sample(parts: Sequence[Part], share: int) -> Iterator[str]:
    """The first `share` bytes of each source, less what is held out and its copies. The split is
    the same for every tokenizer, so this makes it in one that has only the bytes."""
    raw, reading = Tokenizer.from_merges(), parts[0].reading
    reading = replace(reading, max_tokens=min(share, 2 * reading.max_tokens or share))
    with redirect_stderr(io.StringIO()):  # what is skipped is said when the run reads it
        corpora, _ = open_splits([part._replace(reading=reading) for part in parts], raw)
    for corpus in corpora:
        if corpus.has_ids:
            raise UserError("the data holds input_ids; give the --tokenizer that made them")
        rows = (row.ids for row in shuffled(corpus.rows))
        for ids in chain(map(np.asarray, corpus.text.parts), rows):
            for document in np.split(ids, np.flatnonzero(ids == raw.end)):
                text = document[document != raw.end].astype(np.uint8).tobytes()
                yield from raw.pieces([text.decode(errors="ignore")])
