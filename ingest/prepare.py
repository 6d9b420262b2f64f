"""From sources to a prepared folder, on all cores, in memory that does not grow with the corpus.

A source is read as documents: each a `Text`, or a `Row` of rows.py. One thread reads and gathers
them into jobs, a pool encodes those (tiktoken releases Python's lock), and the results are written
in the order read. Only a few jobs are under way at any time.
"""

import hashlib
import re
import time
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from config import Reading
from data import tokenize
from errors import UserError
from formats.splitting import hash_of
from formats.store import CUT_SHORT, Entry, Writer
from ingest import textfiles
from ingest.sources import Source, describe, is_file
from ingest.textfiles import Bookmark, NotText, OtherFields, Text, Unusable
from support.console import Skipped, StatusLine, count, say
from support.workers import cores, in_order
from tokenizer import END_OF_TEXT, Tokenizer

JOB_SIZE = 2**18  # characters, or numbers
_END_OF_LINE = re.compile(rf"{re.escape(END_OF_TEXT)}[ \t]*\n")


def read(
    source: Source, reading: Reading, skipped: Skipped, seen: set[int], bookmark: Any = None
) -> Iterator[Any]:
    """The source's documents. `seen` holds the hashes of text files that were already read."""
    to_skip = 0 if bookmark else reading.skip_documents
    if source.name.startswith("hf:"):
        from ingest import rows

        items = rows.read_hub(source.name, reading, skipped, bookmark)
    else:
        items = _read_files(source, reading, skipped, seen)
    for item in items:
        if not to_skip:
            yield item
        elif not isinstance(item, Bookmark):
            to_skip -= 1


def _read_files(
    source: Source, reading: Reading, skipped: Skipped, seen: set[int]
) -> Iterator[Any]:
    named = is_file(source.name)  # what is named must be read; a folder may hold junk
    for path, split in source.files.items():
        is_begun = False  # then it is too late to skip it
        try:
            for document in _read_file(path, split, reading, named, skipped, seen):
                is_begun = True
                yield document
        except Unusable as reason:
            skipped.add(str(reason), path)
        except UserError as error:
            if named or is_begun:
                raise
            is_json = textfiles.suffix(path) == ".json"
            if isinstance(error, NotText) and textfiles.is_binary(path):
                skipped.add("binary files", path)
            elif isinstance(error, NotText):
                skipped.add(f"files that are not in {reading.encoding} (convert them to it)", path)
            elif isinstance(error, OtherFields) or (is_json and not textfiles.is_table(path)):
                skipped.add("tables without our fields (see --rename)", path)
            else:
                raise UserError(f"{error}; --include picks a folder's files") from error


def holds_rows(path: Path, reading: Reading) -> bool:
    """A table does, and so do JSON lines with our fields, under any name."""
    if textfiles.suffix(path) == ".json" or textfiles.is_table(path):
        return True
    if not reading.text_field and not textfiles.opens_with_rows(path, reading.encoding):
        return False
    from ingest import rows

    return rows.has_our_rows(path, reading)


def _read_file(
    path: Path, split: str, reading: Reading, named: bool, skipped: Skipped, seen: set[int]
) -> Iterator[Any]:
    if holds_rows(path, reading):
        from ingest import rows

        yield from rows.read_table(path, split, reading, skipped)
        return
    text, has_ends = _scan(path, reading)
    if reading.text_field not in ("", "text"):
        if named:
            raise UserError(f"{path} is not a table with the field {reading.text_field}")
        raise Unusable("files that have no --text-field")
    if not text.size or text.hash in seen:
        raise Unusable("exact duplicates" if text.size else "empty files")
    seen.add(text.hash)
    separators = [re.escape(reading.separator.replace("\\n", "\n"))] if reading.separator else []
    if has_ends and not text.is_code:
        separators.append(_END_OF_LINE.pattern)
    yield from _separated(path, text, "|".join(separators)) if separators else [text]


def _scan(path: Path, reading: Reading) -> tuple[Text, bool]:
    """The file as one document, and whether any of its lines ends in the end token. Of a text that
    goes on far beyond --max-tokens, only the opening and the size count."""
    content, length, has_ends, before = hashlib.sha256(), 0, False, ""
    for block in textfiles.blocks(path, reading.encoding):
        content.update(block.encode())
        length += len(block)
        has_ends |= bool(_END_OF_LINE.search(before + block))
        before = block[-99:]
        if reading.max_tokens and length > 2**22 + 64 * reading.max_tokens:
            content.update(b"%d" % path.stat().st_size)
            break
    blocks = textfiles.blocks(path, reading.encoding)
    text = Text(blocks, hash_of(content.digest()), length, textfiles.is_code(path))
    return text, has_ends or before.rstrip().endswith(END_OF_TEXT)


def _separated(path: Path, text: Text, separator: str) -> Iterator[Text]:
    rest = ""
    for block in chain(text.blocks, ["\n"]):
        *whole, rest = re.split(separator, rest + block)
        yield from (Text.of(part.strip("\n"), text.is_code) for part in whole if part.strip())
        if len(rest) > textfiles.MAX_LINE:
            raise UserError(f"{path} has no separator in {textfiles.MAX_LINE:,} characters")
    if rest.strip():
        yield Text.of(rest.strip("\n"), text.is_code)


@dataclass
class _Job:
    text: list[Any] = field(default_factory=list)  # start tokens, and pieces with their tokenizers
    ends: dict[int, tuple[int, int]] = field(default_factory=dict)  # by last piece: length, hash
    rows: list[Any] = field(default_factory=list)
    bookmark: Bookmark | None = None
    size: int = 0


def write_corpus(
    sources: Sequence[Source],
    folder: Path,
    tokenizer: Tokenizer,
    reading: Reading,
    skipped: Skipped,
    **notes: Any,
) -> None:
    names, seen = [source.name for source in sources], set[int]()
    pool = ThreadPoolExecutor(cores())
    with pool, closing(Writer(folder, tokenizer)) as writer, StatusLine() as status:
        place = writer.place or {"source": 0, "bookmark": None, "before": 0}
        if writer.place:
            say(f"going on from {count(writer.n_tokens)} tokens")
        began, first = time.monotonic(), writer.n_tokens
        for number in range(place["source"], len(names)):
            if number != place["source"]:
                place = {"source": number, "bookmark": None, "before": writer.n_tokens}
            limit = place["before"] + (reading.max_tokens or 2**62)
            documents = read(sources[number], reading, skipped, seen, place["bookmark"])
            jobs = _gather(documents, tokenizer, opened=writer.counts["tokens"] > 0)
            for job, encoded in in_order(lambda job: pool.submit(_encode, tokenizer, job), jobs):
                if not _write(writer, job, limit, *encoded.result()):
                    break
                if job.bookmark:
                    writer.commit(place | {"bookmark": job.bookmark.state})
                rate = (writer.n_tokens - first) / (time.monotonic() - began + 1e-9)
                status.show(
                    f"{names[number]}: {count(writer.n_tokens)} tokens, {count(rate)} a second"
                )
        if writer.n_tokens < 2:
            skipped.report()
            within = f" within --max-tokens {reading.max_tokens}" * bool(reading.max_tokens)
            is_encoded = any("not in" in reason for reason in skipped.counts)
            advice = "; if they all have one encoding, name it with --encoding" * is_encoded
            raise UserError(f"found no text in {describe(sources)}{within}{advice}")
        writer.finish(sources=names, skipped=skipped.counts, names=skipped.names, **notes)


def _gather(documents: Iterable[Any], tokenizer: Tokenizer, opened: bool) -> Iterator[_Job]:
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
            own = tokenizer if document.is_code else tokenizer.reading_ends
            for piece in own.pieces(document.blocks):
                if job.size >= JOB_SIZE:
                    yield job
                    job = _Job()
                job.text.append((piece, own))
                job.size += len(piece)
                length += len(piece)
            if not length:  # an empty document still gets its end token
                job.text.append(("", own))
            job.ends[len(job.text) - 1] = length, document.hash
        else:
            job.rows.append(document)
            job.size += document.size
        if job.size >= JOB_SIZE or job.bookmark:
            yield job
            job = _Job()
    yield job


def _encode(tokenizer: Tokenizer, job: _Job) -> tuple[Any, ...]:
    parts = [
        tokenize(item[0], item[1], place in job.ends) if isinstance(item, tuple) else [item]
        for place, item in enumerate(job.text)
    ]
    stops = np.cumsum([len(part) for part in parts])
    ends = [(stops[place], *document) for place, document in job.ends.items()]
    encoded = [row.encode(tokenizer) for row in job.rows]
    return np.concatenate(parts) if parts else np.empty(0), ends, encoded


def _write(
    writer: Writer,
    job: _Job,
    limit: int,
    text: np.ndarray,
    ends: list[tuple[int, int, int]],
    encoded: list[tuple[np.ndarray, int | np.ndarray]],
) -> bool:
    """Write as much of a job as stays within `limit` tokens, and say whether there is room left."""
    room = limit - writer.n_tokens
    if len(text) >= room:  # the last document is cut short, and closed like any other
        ends = [end for end in ends if end[0] < room]
        last = room - (ends[-1][0] if ends else 0)
        ids = np.append(text[: room - 1], writer.tokenizer.end)
        writer.add_text(ids, [*ends, (room, last, CUT_SHORT)])
        return False
    if len(text):
        writer.add_text(text, ends)
    stops = np.cumsum([len(ids) for ids, _ in encoded])
    rows = job.rows[: stops.searchsorted(limit - writer.n_tokens, "right")]
    pairs = zip(rows, encoded, strict=False)
    writer.add_rows([Entry(*tokens, row.condition, row.where, row.hash) for row, tokens in pairs])
    writer.completions += sum(row.has_text for row in rows)
    writer.chat |= any(row.is_chat for row in rows)
    return len(rows) == len(job.rows) and writer.n_tokens < limit
