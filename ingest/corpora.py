"""From sources to corpora of tokens.

What is not yet tokens goes into the cache folder, once. Its entries are named by what they depend
on: a changed file or tokenizer is another entry. `data.py --out` makes a folder to keep instead.
"""

import sysconfig
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from config import Reading
from errors import UserError
from formats.store import FORMAT, Corpus, fill_folder, report_skipped
from ingest import sources
from ingest.sources import Source, describe, is_prepared, is_tokenized
from support.console import Skipped, say, warn
from support.files import absolute, cache_entry, digest, lock_for, locked
from support.flags import flag_values
from tokenizer import Tokenizer


def cached(
    given: Sequence[Source], reading: Reading, how: object, write: Callable[[Path], None]
) -> Path:
    """The cache's folder for these sources as they are now, made by `write` if need be. Of several
    ranks one does the work, and the rest wait."""
    names = [absolute(source.name) for source in given]
    library = sysconfig.get_path("stdlib") if "stdlib" in names else ""
    folder = cache_entry(
        sources=[*names, library, reading.include],
        state=[[*source.identity(), *source.files.values()] for source in given],
        how=[FORMAT, how, flag_values(reading, Reading)],
    )
    with locked(lock_for(folder)):
        if not folder.exists():
            fill_folder(folder.with_suffix(".partial"), folder, write)
    return folder


def open_sources(given: Sequence[Source], tokenizer: Tokenizer, reading: Reading) -> list[Corpus]:
    """The corpora of some sources. All that needs preparing becomes one."""
    tokenized = [source for source in given if is_tokenized(source.name)]
    corpora = [_open_tokenized(source, tokenizer, reading) for source in tokenized]
    if raw := [source for source in given if source not in tokenized]:
        from ingest import prepare

        def write(draft: Path) -> None:
            say(f"preparing {describe(raw)} in {draft.with_suffix('')}")
            prepare.write_corpus(raw, draft, tokenizer, reading, Skipped())

        folder = cached(raw, reading, tokenizer.fingerprint, write)
        corpora.append(Corpus.open(folder, tokenizer, describe(raw)))
        report_skipped(folder)
    return corpora


@contextmanager
def reading_unused(given: Sequence[Source], reading: Reading) -> Iterator[Reading]:
    """How to read test data, which need not be readable: its answers may be withheld."""
    try:
        yield replace(reading.for_validation(), max_tokens=0)
    except UserError as error:
        warn(f"cannot look for copies of {describe(given)}: {error}")


def _open_tokenized(source: Source, tokenizer: Tokenizer, reading: Reading) -> Corpus:
    name, split = sources.parse(source.name)
    if reading.skip_documents:
        raise UserError(f"--skip-documents cannot apply to {name}, which is tokenized already")
    if is_prepared(name):
        corpus = Corpus.open(Path(name), tokenizer)
        if "recipe" in corpus.notes and any(Path(name).glob("*.jsonl")):  # which holds its splits
            raise UserError(f"{name} is for the {corpus.notes['recipe']} recipe's own commands")
        report_skipped(Path(name))
        if split:
            train, val = corpus.split()
            part = sources.choose_split(name, {"train": train, "val": val}, split)
            corpus = replace(part, val=None, fingerprint=digest([part.fingerprint, split]))
    else:
        from ingest import shards

        corpus = shards.open_source(source, tokenizer, reading)
    return corpus.capped(reading.max_tokens)
