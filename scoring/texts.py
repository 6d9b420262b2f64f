"""The text that revisions are scored on, in each revision's own tokens."""

import functools
import io
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import redirect_stderr, suppress
from dataclasses import dataclass, replace
from itertools import groupby, pairwise
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np

import checkpoint
from config import Reading, make_settings
from data import Dataset, Example, Joined, Stream, Windows, fixed_sample, shuffled
from errors import UserError
from formats.run_files import read_run, run_around
from ingest import dividing, prepare, rows, sources, textfiles
from ingest.corpora import open_sources
from ingest.marks import HELD_OUT
from ingest.sources import Source
from ingest.store import META, Corpus, Rows, find_gaps
from scoring.results import Record
from support.console import Skipped
from support.files import absolute, digest, digest_files
from support.flags import flag, flag_values
from tokenizer import END_OF_TEXT, Tokenizer
from training.reading import fingerprint, open_splits, parts_of

BYTES = Tokenizer.from_merges()
PASSAGE = 4096  # bytes: about one full window of GPT-2
BYTES_A_TOKEN = 4  # about GPT-2's, in English


@dataclass(frozen=True)
class Choice(Reading):
    """Which text is scored, and in what windows."""

    data: tuple[str, ...] = flag(
        (), "what to score on, or RUN#val (default: a run's validation data)", group="text"
    )
    name: str = flag("", "what the results call this text (default: --data)")
    max_tokens: int = flag(0, "score a seeded sample, of 4 bytes for each of these (0: all)")
    seed: int = flag(0, "picks that sample")
    first_tokens: int = flag(0, "score only the first N targets of --data (0: all)")
    stream: bool = flag(False, "join a table's rows of text, so that each sees the ones before it")
    context: int = flag(0, "the most tokens in a window (0: the context; not GPT-2: up to 2048)")
    stride: int = flag(0, "start a window every N tokens, so that they overlap (0: the context)")
    start_token: bool = flag(True, "open each row, and the text, with the start token")
    end_token: bool = flag(True, "score the end token of each row and document")


@dataclass(eq=False)
class Text:
    fingerprint: str
    reading: Any  # how to read `sources`; without those, the settings of the run that held it out
    sources: Sequence[Source] = ()
    sample_bytes: int = 0  # if not 0, a sample is drawn as text
    rows_alone: bool = False  # whether each document is scored without those before it


def is_of_a_run(model: str) -> bool:
    with suppress(UserError):
        return bool(run_around(model))
    return False


def held_out_by(model: str, sample_tokens: int = 0) -> Text:
    """A run's validation text. For other models to share a sample of it, give the sample's size."""
    try:
        run = run_around(model)
    except UserError as error:
        raise UserError(f"{error}; give --data") from error
    settings = make_settings(out=str(run))
    return Text(read_run(run)["data"]["fingerprint"], settings, (), BYTES_A_TOKEN * sample_tokens)


def is_trained_on(text: Text, model: str) -> bool:
    """Whether a run trained on some of --data."""

    def contents(given: Sequence[Source]) -> set[object]:
        files = {(os.path.realpath(p), s in HELD_OUT) for x in given for p, s in x.files.items()}
        return files | {absolute(source.name) for source in given}

    with suppress(UserError), redirect_stderr(io.StringIO()):  # it may be no run
        parts = parts_of(held_out_by(model).reading) if text.sources else []
        return any(contents(part.train) & contents(text.sources) for part in parts)
    return False


def given(choice: Choice, stored: Sequence[Record]) -> Text:
    """--data, as the stored records know it."""
    name, split = sources.parse(choice.data[0])
    if len(choice.data) == 1 and split == "val" and is_of_a_run(name):
        if choice.first_tokens:
            raise UserError("for a part of a run's text, give --max-tokens, not --first-tokens")
        return held_out_by(name, choice.max_tokens)
    limit = choice.first_tokens and choice.first_tokens + 1  # the first token is no target
    flags: dict[str, Any] = flag_values(choice, Reading) | {"max_tokens": limit}
    reading = Reading(**flags)
    found = dividing.to_score(choice.data, reading, skipped := Skipped())
    skipped.report()
    contents = list(map(_content, found))
    text = Text(digest([contents, flags]), reading, found)
    text.rows_alone = not choice.stream and any(_has_text_rows(s, reading) for s in found)

    known = {record["protocol"]["data"] for record in stored}
    if known and text.fingerprint not in known:
        from formats import migrate

        earlier = migrate.text_fingerprint(contents, flags, [source.name for source in found])
        if earlier in known and all(_is_plain_text(source, reading) for source in found):
            text.fingerprint = earlier
    if choice.max_tokens and not any(_holds_ids(source, reading) for source in found):
        text.sample_bytes = BYTES_A_TOKEN * choice.max_tokens
    return text


def _content(source: Source) -> object:
    if sources.is_prepared(source.name):
        path, split = sources.parse(source.name)
        return [digest_files(sorted(Path(path).rglob(META))), split]
    if sources.is_fineweb(source.name):
        return source.name
    if source.name.startswith("hf:") or sources.is_tokenized(source.name):
        return source.identity()  # it is too large to read for a hash
    return digest_files(source.paths())


def _holds_ids(source: Source, reading: Reading) -> bool:
    if sources.is_tokenized(source.name):
        return True
    return type(next(prepare.read(source, reading, Skipped(), set()), None)) is rows.Row


def _has_text_rows(source: Source, reading: Reading) -> bool:
    tables = {p: s for p, s in source.files.items() if prepare.holds_rows(p, reading)}
    first = next(prepare.read(source._replace(files=tables), reading, Skipped(), set()), None)
    return type(first) is textfiles.Text


def _is_plain_text(source: Source, reading: Reading) -> bool:
    """Only that has been read alike by every release, so that its earlier scores still hold."""
    if source.name.startswith("hf:") or sources.is_tokenized(source.name):
        return sources.is_tokenized(source.name)
    skipped = Skipped()
    if not all(type(d) is textfiles.Text for d in prepare.read(source, reading, skipped, set())):
        return False
    texts = (textfiles.opening(path, reading.encoding) for path in source.paths())
    is_whole = not any(re.search("rows of the|--rename", reason) for reason in skipped.counts)
    return is_whole and not any(END_OF_TEXT in text for text in texts)


@functools.lru_cache(1)  # revisions seldom differ in any of these
def examples(
    text: Text, choice: Choice, tokenizer: Tokenizer, context: int, condition_width: int
) -> tuple[Dataset, bool]:
    """What is scored, and whether all of it is completions of prompts."""
    corpora = _sampled(text, choice, tokenizer) or _open(text, choice, tokenizer)
    if wrong := {corpus.rows.conditions.shape[1] for corpus in corpora} - {condition_width}:
        raise UserError(
            f"the model takes conditions of width {condition_width}, "
            f"and the data's have {min(wrong)}"
        )
    if not choice.start_token:
        corpora = [_without_start(corpus, tokenizer.start) for corpus in corpora]
    dataset: Dataset = Joined([c.dataset(context, choice.stride, tail=True) for c in corpora])
    if choice.max_tokens and not text.sample_bytes:
        # Overlapping windows read far more tokens than they score.
        count = (lambda example: example.is_target.sum()) if choice.stride else len
        dataset = fixed_sample(dataset, choice.max_tokens, choice.seed, count)
    return dataset, all(corpus.all_completions for corpus in corpora)


def _open(text: Text, choice: Choice, tokenizer: Tokenizer) -> list[Corpus]:
    """The whole text, in these tokens."""
    if not text.sources:
        return _held_out(text, tokenizer)
    reading = text.reading
    if choice.max_tokens and any(name.startswith("hf:") for name, _ in text.sources):
        reading = replace(reading, max_tokens=8 * choice.max_tokens)  # a stream has no end
    corpora = open_sources(text.sources, tokenizer, reading)
    return [part for corpus in corpora for part in _apart(corpus)] if text.rows_alone else corpora


def _apart(corpus: Corpus) -> Iterator[Corpus]:
    """A corpus for each document, which opens with its start token; and one for the other rows."""
    for start, end in pairwise(np.asarray(corpus.documents)[:, 0]):
        tokens = Stream(corpus.text.slice(max(0, start - corpus.shared_end), end))
        yield Corpus(corpus.name, "", tokens)
    yield replace(corpus, text=Stream([]))


def _held_out(text: Text, tokenizer: Tokenizer) -> list[Corpus]:
    """What a run validated on. Only its own tokens tell whether that is still the same."""
    own = checkpoint.tokenizer_of(text.reading.resumed)
    train, val = open_splits(parts_of(text.reading), own)
    if fingerprint(train, val) != text.fingerprint:
        raise UserError("the run's data has changed since it was trained; give --data")
    if tokenizer == own:
        return val

    def translated(corpus: Corpus) -> Corpus:
        stream = []
        if len(corpus.text) > 1:  # else it has no target
            whole = Example.of(np.concatenate(corpus.text.parts))
            stream = [_retokenize(whole, own, tokenizer).ids]
        rows = corpus.rows.examples(np.arange(len(corpus.rows)))
        rows = [_retokenize(row, own, tokenizer) for row in rows]
        return replace(corpus, text=Stream(stream), rows=_as_rows(rows) if rows else corpus.rows)

    return list(map(translated, val))


def _sampled(text: Text, choice: Choice, tokenizer: Tokenizer) -> list[Corpus]:
    """A sample that is drawn as text, so that every tokenizer is given the same. Nothing, if all of
    the text is wanted or fits."""
    if not text.sample_bytes:
        return []
    raw = _open(text, choice, BYTES)
    size = max(1, min(PASSAGE, text.sample_bytes // 2))
    units = Joined([part for c in raw for part in (Windows(c.text, size, tail=True), c.rows)])
    chosen: list[Example] = []
    room = text.sample_bytes
    for unit in shuffled(units, choice.seed):
        room -= len(unit)
        if room < 0 and chosen:
            break
        chosen.append(_retokenize(unit, BYTES, tokenizer))
    if len(chosen) == len(units):
        return []
    if not any(len(corpus.text) for corpus in raw):
        return [replace(raw[0], rows=_as_rows(chosen))]
    return [
        Corpus(raw[0].name, "", Stream([example.ids]))
        if example.is_target[1]
        else Corpus(raw[0].name, "", Stream([]), rows=_as_rows([example]))
        for example in chosen
    ]


def _retokenize(unit: Example, own: Tokenizer, other: Tokenizer) -> Example:
    """An example in another tokenizer's tokens. It opens with the start token."""
    ids, is_target, before = [other.start], [False], ""
    # Cut it where targets begin or stop, and on both sides of each end token.
    kinds = zip(unit.is_target[1:], unit.ids[1:] == own.end, unit.ids[1:].tolist(), strict=True)
    for (counts, ends), run in groupby(kinds, key=itemgetter(0, 1)):
        part = [id for _, _, id in run]
        if ends:
            encoded, before = [other.end] * len(part), ""
        else:  # a passage's edge may halve a character
            spelled = b"".join(own.tokens[id] for id in part if id not in own.control)
            passage = spelled.decode(errors="ignore")
            encoded, before = other.encode_after(before, passage).tolist(), before + passage
        ids += encoded
        is_target += [counts] * len(encoded)
    if len(ids) == 1:  # it was no more than that half
        return Example.of([other.start, other.end])
    return Example(np.array(ids), np.array(is_target), unit.condition)


def _without_start(corpus: Corpus, start: int) -> Corpus:
    opens = len(corpus.text) and np.asarray(corpus.text.slice(0, 1)[0])[0] == start
    text = Stream(corpus.text.slice(int(opens), len(corpus.text)))
    return replace(corpus, text=text, rows=replace(corpus.rows, without=start))


def _as_rows(chosen: Sequence[Example]) -> Rows:
    """Rows in memory, as ingest/store.py has them in files. Each example has a target."""
    tokens: list[int] = []
    vectors: list[np.ndarray] = []
    gaps: list[int] = []
    index = [(0, 0, 0)]
    for example in chosen:
        gaps.extend(len(tokens) + find_gaps(example.is_target))
        tokens.extend(example.ids)
        if example.condition is not None:
            vectors.extend(example.condition)
        index.append((len(tokens), int(example.is_target.argmax()), len(vectors)))
    conditions = np.array(vectors) if vectors else np.empty((0, 0))
    return Rows(
        np.array(tokens), np.array(index), conditions, np.arange(len(chosen)), np.array(gaps)
    )
