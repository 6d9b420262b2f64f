"""The text or the questions that revisions are scored on, in each revision's own tokens.

`given` and `held_out_by` say what is scored, as a `Text`. `test_set` makes a model's windows of it.
"""

import functools
import io
import os
import random
from collections.abc import Collection, Sequence
from contextlib import redirect_stderr, suppress
from dataclasses import dataclass, replace
from itertools import groupby, pairwise
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import checkpoint
from config import Reading, make_settings
from data import Dataset, Example, Joined, Listed, Stream, Windows, fixed_sample, permute
from errors import UserError
from formats.run_files import read_run, run_around
from formats.store import META, Corpus
from formats.vocabulary import LibraryTokenizer
from ingest import dividing, prepare, rows, sources, tables, textfiles
from ingest.conversations import as_text
from ingest.corpora import open_sources
from ingest.marks import HELD_OUT
from ingest.reading import fingerprint, open_splits, parts_of
from ingest.sources import Source
from model import GPTConfig
from support.console import Skipped, warn
from support.files import absolute, digest, digest_files
from support.flags import flag, flag_values
from tokenizer import END_OF_TEXT, Tokenizer

BYTES = Tokenizer.from_merges()
PASSAGE = 4096  # bytes: about one full window of GPT-2
BYTES_A_TOKEN = 4  # about GPT-2's, in English
NO_TARGET = "there is no target to score; raise --context or --max-tokens"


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
    context: int = flag(0, "the most tokens in a window (0: all; in others' models, 2048)")
    stride: int = flag(0, "start a window every N tokens, so that they overlap (0: the context)")
    start_token: bool = flag(True, "open each row, and the text, with the start token")
    end_token: bool = flag(True, "score the end token of each row and document")


class Question(NamedTuple):
    prompt: str
    endings: list[str]
    label: int  # the right ending's index


@dataclass(eq=False)
class Text:
    fingerprint: str
    reading: Any  # how to read `sources`; without those, the settings of the run that held it out
    sources: Sequence[Source] = ()
    sample_bytes: int = 0  # if not 0, a sample is drawn as text
    rows_alone: bool = False  # whether each document is scored without those before it
    questions: Sequence[Question] = ()  # of a multiple-choice test


class Parts(NamedTuple):
    """A text in some tokenizer's ids, before it meets a context."""

    streams: list[Stream]  # each is cut into windows
    rows: Dataset  # each is one window
    all_completions: bool


class TestSet(NamedTuple):
    """A text as one model is scored on it."""

    windows: Dataset
    all_completions: bool = False  # whether every window is a prompt with its completion
    byte_scale: float = 1  # the text's bytes for each byte that its tokens spell
    endings: Any = None  # for each window of a multiple-choice test, the number of its ending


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


def held_out_for(model: str, models: list[str], choice: Choice) -> tuple[str, Text]:
    """Without --data: what the results call the text of one of the `models`, and that text. A run
    is scored on its own validation text, and any other model on that of the first run."""
    runs = list(filter(is_of_a_run, models))
    if runs == models:
        return "validation", held_out_by(model)
    run = runs[0] if runs and model not in runs else model
    return f"{run}#val", held_out_by(run, choice.max_tokens)


def is_trained_on(text: Text, model: str) -> bool:
    """Whether a run trained on some of --data."""

    def contents(given: Sequence[Source]) -> set[object]:
        files = {(os.path.realpath(p), s in HELD_OUT) for x in given for p, s in x.files.items()}
        return files | {absolute(source.name) for source in given}

    with suppress(UserError), redirect_stderr(io.StringIO()):  # it may be no run
        parts = parts_of(held_out_by(model).reading)
        return any(contents(part.train) & contents(text.sources) for part in parts)
    return False


def given(choice: Choice) -> Text:
    """--data."""
    name, split = sources.parse(choice.data[0])
    if len(choice.data) == 1 and split == "val" and is_of_a_run(name):
        if choice.first_tokens:
            raise UserError("for a part of a run's text, give --max-tokens, not --first-tokens")
        return held_out_by(name, choice.max_tokens)
    limit = choice.first_tokens and choice.first_tokens + 1  # the first token is no target
    flags: dict[str, Any] = flag_values(choice, Reading) | {"max_tokens": limit}
    reading = Reading(**flags)
    files = [] if choice.text_field else filter(Path.is_file, map(Path, choice.data))
    of_rows = (path for path in files if prepare.holds_rows(path, reading))
    if any(tables.holds(path, reading, _is_question) for path in of_rows):
        return _multiple_choice(choice, reading)
    found = dividing.to_score(choice.data, reading, skipped := Skipped())
    skipped.report()
    text = Text(digest([list(map(_content, found)), flags]), reading, found)
    text.rows_alone = not choice.stream and any(_has_text_rows(s, reading) for s in found)
    if choice.max_tokens and not _holds_ids(text):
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


def _first_kind(source: Source, reading: Reading) -> type:
    return type(next(prepare.read(source, reading, Skipped(), set()), None))


def _holds_ids(text: Text) -> bool:
    return any(
        sources.is_tokenized(source.name) or _first_kind(source, text.reading) is rows.Row
        for source in text.sources
    )


def _has_text_rows(source: Source, reading: Reading) -> bool:
    files = {p: s for p, s in source.files.items() if prepare.holds_rows(p, reading)}
    return _first_kind(source._replace(files=files), reading) is textfiles.Text


def _is_question(names: Collection[str]) -> bool:
    return "label" in names and ("endings" in names or "choices" in names)


def _multiple_choice(choice: Choice, reading: Reading) -> Text:
    if choice.first_tokens or choice.stride or choice.stream:
        raise UserError("--first-tokens, --stride and --stream do not apply to multiple choice")
    questions = [
        _question(tables.fields_of(row), where)
        for name in choice.data
        for where, row in tables.rows(Path(name), reading, _is_question, "endings and label")
        if row
    ][choice.skip_documents :]
    if choice.max_tokens:
        random.Random(choice.seed).shuffle(questions)
        sizes = np.cumsum([len(q.prompt) + sum(map(len, q.endings)) for q in questions])
        del questions[1 + sizes.searchsorted(BYTES_A_TOKEN * choice.max_tokens) :]
    return Text(digest(questions), reading, questions=questions)


def _question(row: dict[str, Any], where: str) -> Question:
    prompt = as_text(row.get("ctx", row.get("prompt")), f"{where}: ctx or prompt")
    endings = tables.nested(row.get("endings", row.get("choices")))
    if not isinstance(endings, list) or len(endings) < 2:
        raise UserError(f"{where}: endings or choices should list two texts or more, in JSON")
    label = tables.nested(row.get("label"))
    if label not in range(len(endings)):
        raise UserError(f"{where}: label is {label!r}, and should be 0 to {len(endings) - 1}")
    return Question(prompt, [as_text(text, f"{where}: an ending") for text in endings], int(label))


def _endings(
    questions: Sequence[Question], tokenizer: Tokenizer, context: int, opens: bool
) -> TestSet:
    """Each ending as a completion of its prompt, in the tokens of lm-evaluation-harness."""
    windows, owners = [], []
    pairs = [(prompt, ending) for prompt, endings, _ in questions for ending in endings]
    encode = tokenizer.reading_ends.encode
    for number, (prompt, ending) in enumerate(pairs):
        asked = encode(prompt.rstrip())
        answer = encode(f"{prompt} {ending}")[len(asked) :] or [tokenizer.end]
        if not asked or (opens and asked[0] != tokenizer.start):
            asked.insert(0, tokenizer.start)
        ids = asked + answer
        # A window ends with the ending, so a long prompt is cut from the left. An ending that is
        # itself longer than the context takes several windows.
        for stop in range(len(ids), len(asked), -context):
            start = max(0, stop - context - 1)
            windows.append(Example.of(ids[start:stop], max(1, len(asked) - start)))
            owners.append(number)
    return TestSet(Listed(windows), endings=np.array(owners))


@functools.lru_cache(1)  # revisions seldom differ in any of these
def test_set(
    text: Text, choice: Choice, tokenizer: Tokenizer, config: GPTConfig, opens: bool
) -> TestSet:
    """With `opens`, every window begins with the start token, which is then no target."""
    if text.questions:
        opens = tokenizer.adds_start and choice.start_token
        test = _endings(text.questions, tokenizer, config.context, opens)
    else:
        test = _windows(text, choice, tokenizer, config.context - opens, opens)
    if not len(test.windows):
        raise UserError(NO_TARGET)
    for window in test.windows.examples(np.array([0, len(test.windows) - 1])):
        width = 0 if window.condition is None else window.condition.shape[1]
        if width != config.condition_width:
            raise UserError(
                f"the model takes conditions of width {config.condition_width}, "
                f"and the data's have {width}"
            )
    return test


def _windows(
    text: Text, choice: Choice, tokenizer: Tokenizer, context: int, opens: bool
) -> TestSet:
    if choice.stride > context:
        raise UserError(f"--stride {choice.stride} would skip text; at most {context} fit")
    read = _sample if text.sample_bytes else _open
    parts, scale = read(text, choice, tokenizer), 1.0
    # A tokenizer may add a space, normalise letters or know none, so that its tokens do not quite
    # spell the text. Their bytes are then scaled to those that the text has.
    if isinstance(tokenizer, LibraryTokenizer) and not (choice.first_tokens or _holds_ids(text)):
        scale = _n_bytes(read(text, choice, BYTES), BYTES) / _n_bytes(parts, tokenizer)

    def first(ids: Any) -> int:
        return int(not choice.start_token and np.asarray(ids[:1])[0] == tokenizer.start)

    streams = [Stream(s.slice(first(s.slice(0, 1)[0]), len(s))) for s in parts.streams]
    fitting, n_cut = [], 0
    for row in _all(parts.rows):
        kept = slice(first(row.ids), first(row.ids) + context + 1)
        n_cut += len(row.ids) > kept.stop
        if row.is_target[kept][1:].any():
            fitting.append(Example(row.ids[kept], row.is_target[kept], row.condition))
    if n_cut:
        warn(
            f"cut {n_cut:,} of {len(parts.rows):,} rows at the context of {context}, and left out "
            f"{len(parts.rows) - len(fitting):,} whose prompts fill it"
        )
    of_streams = [Windows(stream, context, choice.stride, tail=True) for stream in streams]
    windows: Dataset = Joined([*of_streams, Listed(fitting)])
    if choice.max_tokens and not text.sample_bytes:
        # Overlapping windows read far more tokens than they score.
        count = (lambda example: example.is_target.sum()) if choice.stride else len
        windows = fixed_sample(windows, choice.max_tokens, choice.seed, count)
    if opens:
        windows = Listed([_opened(window, tokenizer) for window in _all(windows)])
    return TestSet(windows, parts.all_completions, scale)


def _all(dataset: Dataset) -> list[Example]:
    return dataset.examples(np.arange(len(dataset)))


def _n_bytes(parts: Parts, tokenizer: Tokenizer) -> int:
    """What all the targets spell."""
    arrays = [np.asarray(part) for stream in parts.streams for part in stream.parts]
    arrays += [row.ids[row.is_target] for row in _all(parts.rows)]
    return max(1, sum(tokenizer.byte_lengths[ids].sum() for ids in arrays))


def _opened(window: Example, tokenizer: Tokenizer) -> Example:
    ids, is_target = window.ids, window.is_target
    if ids[0] != tokenizer.start:
        ids, is_target = np.append(tokenizer.start, ids), np.append(False, is_target)
    return Example(ids, is_target & ((ids != tokenizer.start) | (ids == tokenizer.end)))


def _open(text: Text, choice: Choice, tokenizer: Tokenizer) -> Parts:
    """The whole text."""
    reading, own = text.reading, tokenizer
    if choice.max_tokens and any(name.startswith("hf:") for name, _ in text.sources):
        reading = replace(reading, max_tokens=8 * choice.max_tokens)  # a stream has no end
    if text.sources:
        corpora = open_sources(text.sources, tokenizer, reading)
    else:
        corpora, own = _held_out(text, tokenizer)
    streams = [corpus.text for corpus in corpora if len(corpus.text) > 1]
    if text.rows_alone:  # a stream for each document, which opens with its start token
        streams = [
            Stream(corpus.text.slice(max(0, start - corpus.shared_end), end))
            for corpus in corpora
            for start, end in pairwise(np.asarray(corpus.documents)[:, 0])
        ]
    examples: Dataset = Joined([corpus.rows for corpus in corpora])
    if own != tokenizer:
        wholes = (Example.of(np.concatenate(stream.parts)) for stream in streams)
        streams = [Stream([_retokenize(whole, own, tokenizer).ids]) for whole in wholes]
        examples = Listed([_retokenize(row, own, tokenizer) for row in _all(examples)])
    return Parts(streams, examples, all(corpus.all_completions for corpus in corpora))


def _held_out(text: Text, tokenizer: Tokenizer) -> tuple[list[Corpus], Tokenizer]:
    """What a run validated on, and the tokenizer that this is in. Only the run's own tokens tell
    whether it is still the same text."""
    own, parts = checkpoint.tokenizer_of(text.reading.resumed), parts_of(text.reading)
    train, val = open_splits(parts, own)
    if fingerprint(train, val) != text.fingerprint:
        raise UserError("the run's data has changed since it was trained; give --data")
    has_chat = any(corpus.notes.get("chat") for corpus in val)
    if has_chat and tokenizer.chat_template != own.chat_template and tokenizer is not BYTES:
        return open_splits(parts, tokenizer)[1], tokenizer  # only the files have the turns
    return val, own


def _sample(text: Text, choice: Choice, tokenizer: Tokenizer) -> Parts:
    """Passages and rows that are chosen as bytes, so that every tokenizer is given the same."""
    raw = _open(text, choice, BYTES)
    size = max(1, min(PASSAGE, text.sample_bytes // 2))
    passages = Joined([Windows(stream, size, tail=True) for stream in raw.streams])
    units = Joined([passages, raw.rows])
    n_fitting = max(1, len(fixed_sample(units, text.sample_bytes, choice.seed)))
    if n_fitting >= len(units):
        return _open(text, choice, tokenizer)
    chosen = permute(np.arange(n_fitting), len(units), [choice.seed])  # the places of that sample
    is_row = chosen >= len(passages)
    streams = [
        Stream([_retokenize(unit, BYTES, tokenizer).ids])
        for unit in passages.examples(chosen[~is_row])
    ]
    whole = _open(text, choice, tokenizer) if is_row.any() else raw
    of_rows = whole.rows.examples(chosen[is_row] - len(passages))
    return Parts(streams, Listed(of_rows), raw.all_completions)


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
            passage = other.without_start(other.without_end(passage) if counts else passage)
            reader = other if END_OF_TEXT in passage else other.reading_ends  # it was text here
            encoded, before = reader.encode_after(before, passage).tolist(), before + passage
        ids += encoded
        is_target += [counts] * len(encoded)
    return Example(np.array(ids), np.array(is_target), unit.condition)
