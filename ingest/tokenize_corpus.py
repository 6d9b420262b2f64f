"""Documents to a prepared folder, on all cores, in memory that does not grow with the corpus.

One thread reads and gathers jobs, a pool encodes them (tiktoken releases Python's lock), and the
results are written in the order read. Only a few jobs are under way at any time.
"""

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from config import Reading
from devices import cores
from errors import UserError
from hf import chat
from ingest import readers
from ingest.documents import Completion, Conversation, Document, Ids, Row, Text
from ingest.readers import Bookmark
from ingest.store import Writer
from support.console import Skipped, StatusLine, count, say, size
from tokenizer import Tokenizer

JOB_SIZE = 2**18  # characters, or numbers


@dataclass
class _Job:
    text: list[str | int] = field(default_factory=list)  # pieces to encode, and control tokens
    ends: dict[int, int] = field(default_factory=dict)  # place in `text` -> its document's length
    rows: list[Row] = field(default_factory=list)
    bookmark: Bookmark | None = None
    size: int = 0


def write_corpus(
    names: Sequence[str], folder: Path, tokenizer: Tokenizer, reading: Reading, **notes: Any
) -> None:
    skipped, seen = Skipped(), set[bytes]()
    with closing(Writer(folder, tokenizer)) as writer, StatusLine() as status:
        place = writer.place or {"source": 0, "bookmark": None, "before": 0}
        if writer.place:
            say(f"going on from {count(writer.n_tokens)} tokens")
        began, first = time.monotonic(), writer.n_tokens
        for number in range(place["source"], len(names)):
            if number != place["source"]:
                place = {"source": number, "bookmark": None, "before": writer.n_tokens}
            limit = place["before"] + (reading.max_tokens or 2**62)
            documents = readers.read(names[number], reading, skipped, seen, place["bookmark"])
            jobs = _gather(documents, tokenizer, opened=writer.counts["tokens"] > 0)
            for job, (text, ends, rows) in _in_order(lambda job: _encode(job, tokenizer), jobs):
                if job.rows and not writer.width and job.rows[0].condition is not None:
                    n_rows = sum(readers.count_rows(name, reading) for name in names)
                    _announce(job.rows[0].condition, n_rows)
                if not _write(writer, job, text, ends, rows, limit):
                    break
                if job.bookmark:
                    writer.commit(place | {"bookmark": job.bookmark.state})
                rate = (writer.n_tokens - first) / (time.monotonic() - began + 1e-9)
                status.show(
                    f"{names[number]}: {count(writer.n_tokens)} tokens, {count(rate)} a second"
                )
        skipped.report()
        if writer.n_tokens < 2:
            within = f" within --max-tokens {reading.max_tokens}" * bool(reading.max_tokens)
            raise UserError(f"found no text in {' '.join(names)}{within}")
        writer.finish(sources=list(names), skipped=skipped.counts, **notes)


def _announce(condition: np.ndarray, rows: int) -> None:
    total = f", about {size(rows * condition.nbytes)} for all {rows:,}" if rows else ""
    say(f"conditions are stored in float16: {condition.nbytes:,} bytes for the first row{total}")


def _gather(
    documents: Iterable[Document | Bookmark], tokenizer: Tokenizer, opened: bool
) -> Iterator[_Job]:
    job = _Job()
    for document in documents:
        if isinstance(document, Bookmark):
            job.bookmark = document
        elif isinstance(document, Text):
            if job.rows and job.rows[-1].condition is not None:
                raise UserError(f"the row after {job.rows[-1].where} has no condition")
            if not opened or tokenizer.start != tokenizer.end:
                job.text.append(tokenizer.start)
            opened, length = True, 0
            for piece in tokenizer.pieces(document.blocks):
                if job.size >= JOB_SIZE:
                    yield job
                    job = _Job()
                job.text.append(piece)
                job.size += len(piece)
                length += len(piece)
            job.ends[len(job.text)] = length
            job.text.append(tokenizer.end)
        else:
            job.rows.append(document)
            if isinstance(document, Completion):
                job.size += len(document.prompt) + len(document.completion)
            elif isinstance(document, Conversation):
                job.size += sum(len(turn.content) for turn in document.turns)
            else:
                job.size += len(document.ids)
            job.size += 0 if document.condition is None else document.condition.size
        if job.size >= JOB_SIZE or job.bookmark:
            yield job
            job = _Job()
    yield job


def _encode(job: _Job, tokenizer: Tokenizer) -> tuple[Any, ...]:
    parts = [tokenizer.encode_piece(item) if isinstance(item, str) else [item] for item in job.text]
    stops = np.cumsum([len(part) for part in parts])
    ends = [(stops[place], length) for place, length in job.ends.items()]
    rows: list[tuple[np.ndarray, int | np.ndarray]] = []
    dtype = np.min_scalar_type(len(tokenizer))

    def encoded(text: str) -> list[np.ndarray]:  # as a list of numbers it would take 20 times more
        return [tokenizer.encode_piece(piece).astype(dtype) for piece in tokenizer.pieces([text])]

    for row in job.rows:
        if isinstance(row, Ids):
            rows.append((row.ids, row.is_target))
        elif isinstance(row, Conversation):
            example = chat.encode(row.turns, tokenizer)
            rows.append((example.ids, example.is_target))
        else:  # encoded apart, so that the prompt has the ids that it will have in generation
            prompt = [np.array([tokenizer.start], dtype), *encoded(row.prompt)]
            ids = [*prompt, *encoded(row.completion), np.array([tokenizer.end], dtype)]
            rows.append((np.concatenate(ids), sum(map(len, prompt))))
    return np.concatenate(parts) if parts else np.empty(0), ends, rows


def _write(
    writer: Writer,
    job: _Job,
    text: np.ndarray,
    ends: list[tuple[int, int]],
    rows: list[tuple[np.ndarray, int | np.ndarray]],
    limit: int,
) -> bool:
    """Write as much of a job as stays within `limit` tokens, and say whether there is room left."""
    room = limit - writer.n_tokens
    if len(text) >= room:  # the last document is cut short, and closed like any other
        ends = [end for end in ends if end[0] < room]
        last = room - (ends[-1][0] if ends else 0)
        writer.add_text(np.append(text[: room - 1], writer.tokenizer.end), [*ends, (room, last)])
        return False
    if len(text):
        writer.add_text(text, ends)
    for row, (ids, targets) in zip(job.rows, rows, strict=True):
        if writer.n_tokens + len(ids) > limit:
            return False
        writer.add_row(ids, targets, row.condition, row.where)
        writer.completions += not isinstance(row, Ids)
        writer.chat |= isinstance(row, Conversation)
    return writer.n_tokens < limit


def _in_order(work: Callable[[_Job], Any], jobs: Iterable[_Job]) -> Iterator[tuple[_Job, Any]]:
    """Like a pool's `map`, which would read all the jobs into memory first."""
    threads = cores()
    pending: deque[tuple[_Job, Future[Any]]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for job in jobs:
            pending.append((job, pool.submit(work, job)))
            if len(pending) > 2 * threads:
                done, result = pending.popleft()
                yield done, result.result()
        for done, result in pending:
            yield done, result.result()
