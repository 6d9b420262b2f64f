"""From a source's files to documents.

Nothing here holds a whole file. A text arrives in blocks, and a table one row at a time.
"""

import gzip
import hashlib
import json
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

from config import Reading
from errors import UserError, need, summary
from ingest import sources
from ingest.documents import Document, Text, from_row
from support.console import Skipped

MAX_LINE = 64 * 2**20  # characters in one line of JSONL


class Bookmark(NamedTuple):
    """A place in a Hub stream from which reading can go on."""

    state: dict[str, Any]


def read(
    source: str, reading: Reading, skipped: Skipped, seen: set[bytes], bookmark: Any = None
) -> Iterator[Document | Bookmark]:
    """The source's documents. `seen` holds the hashes of text files that were already read."""
    to_skip = 0 if bookmark else reading.skip_documents
    for item in _read_all(source, reading, skipped, seen, bookmark):
        if not to_skip:
            yield item
        elif not isinstance(item, Bookmark):
            to_skip -= 1


def _read_all(
    source: str, reading: Reading, skipped: Skipped, seen: set[bytes], bookmark: Any
) -> Iterator[Document | Bookmark]:
    def documents(row: Any, where: str) -> Iterator[Document]:
        if document := from_row(row, where, reading.text_field):
            yield document
        else:
            skipped.add("empty rows", where)

    if source.startswith("hf:"):
        for number, row in enumerate(_hub_rows(source, bookmark), 1):
            if isinstance(row, Bookmark):
                yield row
            else:
                yield from documents(row, f"{source} row {number}")
        return
    named = sources.is_file(source)  # what is named must be read; a folder may hold junk
    for path in sources.find(source, reading, skipped):
        if sources.is_table(path, named):
            try:
                for where, row in table_rows(path, reading.encoding):
                    yield from documents(row, where)
            except UserError as error:
                hint = "" if named else "; --include picks which of a folder's files are read"
                raise UserError(f"{error}{hint}") from error
            continue
        if reading.text_field != "text":
            if named:
                raise UserError(
                    f"--text-field needs JSONL, Parquet or a datasets folder, not {path}"
                )
            skipped.add("files that have no --text-field", path)
            continue
        try:
            content = _hash_text(path, reading)
        except UserError:
            if named:
                raise
            skipped.add(f"files that are binary or not {reading.encoding} (see --encoding)", path)
            continue
        if content is None:
            skipped.add("empty files", path)
        elif content in seen:
            skipped.add("exact duplicates", path)
        else:
            seen.add(content)
            yield Text(_blocks(path, reading.encoding))


def _open_text(path: Path, encoding: str) -> IO[str]:
    """Without a byte-order mark, and with every kind of line end read as \\n."""
    encoding = "utf-8-sig" if encoding.lower() in ("utf-8", "utf8") else encoding
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    return opener(path, "rt", encoding=encoding)


def _blocks(path: Path, encoding: str, lines: bool = False) -> Iterator[str]:
    try:
        with _open_text(path, encoding) as file:
            while block := file.readline(MAX_LINE + 1) if lines else file.read(2**18):
                if "\0" in block:
                    raise UnicodeError
                yield block
    except UnicodeError:
        raise UserError(
            f"{path} is not {encoding} text; save it as UTF-8 or, where the command has "
            "--encoding, name one such as utf-16 or cp1252"
        ) from None
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise UserError(f"{path} is a damaged gzip file ({error}); fetch it again") from error


def lines(path: Path, encoding: str) -> Iterator[tuple[str, str]]:
    """Each line that is not blank, after its place in the words that an error would use."""
    for number, line in enumerate(_blocks(path, encoding, lines=True), 1):
        if len(line) > MAX_LINE:
            raise UserError(f"{path} line {number} is over {MAX_LINE:,} characters; split it")
        if not line.isspace():
            yield f"{path} line {number}", line


def _hash_text(path: Path, reading: Reading) -> bytes | None:
    """Of the text or, if it goes on far beyond --max-tokens, of its opening and its size."""
    content, length = hashlib.sha256(), 0
    for block in _blocks(path, reading.encoding):
        content.update(block.encode())
        length += len(block)
        if reading.max_tokens and length > 2**22 + 64 * reading.max_tokens:
            content.update(b"%d" % path.stat().st_size)
            break
    return content.digest() if length else None


def table_rows(path: Path, encoding: str) -> Iterator[tuple[str, Any]]:
    """The rows of JSONL, Parquet or a `datasets` folder, each after its place."""
    if not path.is_dir() and sources.suffix(path) != ".parquet":
        for where, line in lines(path, encoding):
            try:
                yield where, json.loads(line.lstrip("\ufeff"))  # joined files keep their marks
            except (ValueError, RecursionError) as error:
                reason = getattr(error, "msg", "nested too deeply")
                raise UserError(
                    f"{where} is not JSON ({reason}); JSONL has one object a line"
                ) from error
        return
    try:
        if path.is_dir():
            batches = (
                need("datasets", "data").load_from_disk(str(path)).with_format("arrow").iter(64)
            )
        else:
            table = need("pyarrow.parquet", "data").ParquetFile(path, pre_buffer=False)
            batches = table.iter_batches(64)
        for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
            yield f"{path} row {number}", row
    except (ValueError, OSError) as error:
        raise UserError(f"cannot read {path}: {summary(error)}") from error


def count_rows(source: str, reading: Reading) -> int:
    """The rows in a source's tables, without parsing them. A Hub stream counts as none."""

    def count(path: Path) -> int:
        if path.is_dir():
            return len(need("datasets", "data").load_from_disk(str(path)))
        if sources.suffix(path) == ".parquet":
            return need("pyarrow.parquet", "data").read_metadata(path).num_rows
        return sum(1 for _ in lines(path, reading.encoding))

    paths = [] if source.startswith("hf:") else sources.find(source, reading, Skipped())
    return sum(map(count, filter(sources.is_table, paths)))


def _hub_rows(source: str, bookmark: Any) -> Iterator[Any]:
    name, split = sources.parse(source)
    parts = name.removeprefix("hf:").split("/", 2)
    if len(parts) < 2:
        raise UserError(f"{source} should have the form hf:OWNER/NAME or hf:OWNER/NAME/CONFIG")
    datasets = need("datasets", "data")
    try:
        splits = datasets.load_dataset("/".join(parts[:2]), *parts[2:], streaming=True)
        stream = sources.choose_split(name, splits, split)
        if bookmark:
            stream.load_state_dict(bookmark)
        for number, row in enumerate(stream, 1):
            yield row
            if number % 1000 == 0:
                yield Bookmark(stream.state_dict())
    except UserError:
        raise
    except Exception as error:  # the network and the Hub fail in many ways; all mean the same here
        raise UserError(
            f"cannot read {source}: {summary(error)}; the same command goes on where this stopped"
        ) from error
