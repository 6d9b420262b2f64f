"""From sources to corpora of tokens.

What is not yet tokens goes into the cache folder, once. Its entries are named by what they depend
on: a changed file or tokenizer is another entry. `data.py --out` makes a folder to keep instead.
"""

import sysconfig
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from config import Reading
from errors import UserError
from ingest import prepare, sources, survey
from ingest.sources import Source, describe, is_prepared, is_tokenized
from ingest.store import FORMAT, Corpus, fill_folder, report_skipped
from support.console import Skipped, say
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
        sources=[*names, library, reading.include, reading.without],
        state=[[*source.identity(), *source.files.values()] for source in given],
        how=[FORMAT, how, flag_values(reading, Reading), reading.migrated],
    )
    with locked(lock_for(folder)):
        if not folder.exists():
            fill_folder(folder.with_suffix(".partial"), folder, write)
    return folder


def open_sources(given: Sequence[Source], tokenizer: Tokenizer, reading: Reading) -> list[Corpus]:
    """The corpora of some sources. All that needs preparing becomes one."""
    tokenized = [source.name for source in given if is_tokenized(source.name)]
    corpora = [_open_tokenized(name, tokenizer, reading) for name in tokenized]
    if raw := [source for source in given if source.name not in tokenized]:

        def write(draft: Path) -> None:
            say(f"preparing {describe(raw)} in {draft.with_suffix('')}")
            prepare.write_corpus(raw, draft, tokenizer, reading, Skipped())

        folder = cached(raw, reading, tokenizer.fingerprint, write)
        corpora.append(Corpus.open(folder, tokenizer, describe(raw)))
        report_skipped(folder)
    return corpora


def _open_tokenized(source: str, tokenizer: Tokenizer, reading: Reading) -> Corpus:
    if reading.skip_documents:
        raise UserError(f"--skip-documents cannot apply to {source}, which is tokenized already")
    name, split = sources.parse(source)
    if is_prepared(source):
        corpus = Corpus.open(Path(name), tokenizer)
        if "recipe" in corpus.notes and any(Path(name).glob("*.jsonl")):  # which holds its splits
            raise UserError(f"{name} is for the {corpus.notes['recipe']} recipe's own commands")
        report_skipped(Path(name))
        if split:
            part = survey.choose_split(
                name, dict(zip(("train", "val"), corpus.split(), strict=True)), split
            )
            corpus = replace(part, val=None, fingerprint=digest([part.fingerprint, split]))
    else:
        from ingest import shards

        corpus = shards.open_source(source, tokenizer, reading)
    return corpus.capped(reading.max_tokens)
