"""From sources to a prepared folder, on all cores, in memory that does not grow with the corpus.

A source is read as documents: each a `Text`, or a `Row` of rows.py. One thread cuts texts into
pieces and gathers all into jobs, a pool encodes those (tiktoken releases Python's lock), and the
results are written in the order read. Only a few jobs are under way at any time.
"""

import hashlib
import re
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from itertools import chain, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from config import Reading
from data import tokenize
from devices import cores
from errors import UserError
from formats.splitting import hash_of
from formats.store import CUT_SHORT, Writer
from ingest import textfiles
from ingest.sources import Source, describe, is_file
from ingest.textfiles import Bookmark, NotText, OtherFields, Text, Unusable
from support.console import Skipped, StatusLine, count, say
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


def write_corpus(
    sources: Sequence[Source],
    folder: Path,
    tokenizer: Tokenizer,
    reading: Reading,
    skipped: Skipped,
    **notes: Any,
) -> None:
    def encode(job: list[Any]) -> list[tuple[Any, Any]]:
        return [(item, item.encode(tokenizer)) for item in job]

    names, seen = [source.name for source in sources], set[int]()
    with closing(Writer(folder, tokenizer)) as writer, StatusLine() as status:
        place = writer.place or {"source": 0, "bookmark": None, "before": 0}
        if writer.place:
            say(f"going on from {count(writer.n_tokens)} tokens")
        began, first = time.monotonic(), writer.n_tokens
        for number in range(place["source"], len(names)):
            if number != place["source"]:
                place = {"source": number, "bookmark": None, "before": writer.n_tokens}
            limit = place["before"] + (reading.max_tokens or 2**62)
            documents = read(sources[number], reading, skipped, seen, place["bookmark"])
            pieces = _in_pieces(documents, tokenizer, opened=writer.counts["tokens"] > 0)
            for job in _in_order(encode, _jobs(pieces)):
                if not _write(writer, job, limit, place):
                    break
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


class _Piece(NamedTuple):
    """Of a document of text. It is small enough to be tokenized at once."""

    text: str
    size: int
    tokenizer: Tokenizer
    opens: bool  # a start token comes before it
    ends: tuple[int, int] | None  # if it is the last: the document's length and hash

    def encode(self, _: Tokenizer) -> np.ndarray:
        ids = tokenize(self.text, self.tokenizer, bool(self.ends))
        return np.append(self.tokenizer.start, ids) if self.opens else ids


def _in_pieces(documents: Iterable[Any], tokenizer: Tokenizer, opened: bool) -> Iterator[Any]:
    """Where one token both ends a document and starts the next, only the first needs a start."""
    for document in documents:
        if not isinstance(document, Text):
            yield document
            continue
        own = tokenizer if document.is_code else tokenizer.reading_ends
        opens, length = not opened or tokenizer.start != tokenizer.end, 0
        texts: Iterator[Any] = chain(own.pieces(document.blocks), [None])
        for text, following in pairwise(texts):
            length += len(text)
            ends = (length, document.hash) if following is None else None
            yield _Piece(text, len(text), own, opens, ends)
            opens, opened = False, True


def _jobs(items: Iterable[Any]) -> Iterator[list[Any]]:
    job, size = [], 0
    for item in items:
        job.append(item)
        size += item.size
        if size >= JOB_SIZE:
            yield job
            job, size = [], 0
    yield job


def _write(writer: Writer, job: list[tuple[Any, Any]], limit: int, place: dict[str, Any]) -> bool:
    """Write as much of a job as stays within `limit` tokens, and say whether there is room left."""
    begun = writer.n_tokens  # the length of a document that is cut short counts from here
    for item, encoded in job:
        if not (room := limit - writer.n_tokens):
            return False
        if isinstance(item, Bookmark):
            writer.commit(place | {"bookmark": item.state})
        elif not isinstance(item, _Piece):
            ids, targets = encoded
            if len(ids) > room:
                return False
            writer.add_row(ids, targets, item.condition, item.where, item.hash)
            writer.completions += item.has_text
            writer.chat |= item.is_chat
        elif len(encoded) >= room:  # the last document is cut short, and closed like any other
            writer.add_text(np.append(encoded[: room - 1], writer.tokenizer.end))
            writer.end_document(limit - begun, CUT_SHORT)
        else:
            writer.add_text(encoded)
            if item.ends:
                writer.end_document(*item.ends)
                begun = writer.n_tokens
    return writer.n_tokens < limit


def _in_order(work: Callable[[Any], Any], jobs: Iterable[Any]) -> Iterator[Any]:
    """Like a pool's `map`, which would read all the jobs into memory first."""
    threads = cores()
    pending: deque[Future[Any]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for job in jobs:
            pending.append(pool.submit(work, job))
            if len(pending) > 2 * threads:
                yield pending.popleft().result()
        yield from map(Future.result, pending)
