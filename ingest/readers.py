"""From a source's files to documents.

A text arrives in blocks and a table one row at a time, so only a JSON array is ever held whole.
"""

import hashlib
import re
from collections import Counter
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from config import Reading
from errors import UserError, need, summary
from ingest import sources, tables, text_files
from ingest.documents import Document, Text, Unusable, from_row, has_our_fields
from ingest.text_files import NotText, suffix
from support.console import Skipped, size
from tokenizer import END_OF_TEXT

_END_ALONE = re.compile(rf"^ *{re.escape(END_OF_TEXT)} *$", re.MULTILINE)


class Bookmark(NamedTuple):
    """A place in a Hub stream from which reading can go on."""

    state: dict[str, Any]


def read(
    source: str, reading: Reading, skipped: Skipped, seen: set[bytes], bookmark: Any = None
) -> Iterator[Document | Bookmark]:
    """The source's documents. `seen` holds the hashes of text files that were already read."""
    to_skip = 0 if bookmark else reading.skip_documents
    if source.startswith("hf:"):
        numbered = enumerate(_hub_rows(source, bookmark), 1)
        items = _documents(((f"{source} row {n}", row) for n, row in numbered), reading, skipped)
    else:
        items = _read_files(source, reading, skipped, seen)
    for item in items:
        if not to_skip:
            yield item
        elif not isinstance(item, Bookmark):
            to_skip -= 1


def _documents(
    rows: tables.Rows, reading: Reading, skipped: Skipped
) -> Iterator[Document | Bookmark]:
    for where, row in rows:
        try:
            yield row if isinstance(row, Bookmark) else from_row(row, where, reading)
        except Unusable as reason:
            skipped.add(str(reason), where)


def is_table(path: Path, reading: Reading, named: bool) -> bool:
    """Some files are by their names. Others may be text, such as a repository's package.json."""
    if path.is_dir() or suffix(path) in tables.ALWAYS:
        return True
    if suffix(path) == ".json" and (named or path.suffix.lower() != ".json"):
        return True
    could_be = suffix(path) in (".json", *tables.SHEETS) or reading.names_field
    return could_be and tables.holds(path, reading.encoding, partial(has_our_fields, reading))


def _read_files(
    source: str, reading: Reading, skipped: Skipped, seen: set[bytes]
) -> Iterator[Document | Bookmark]:
    named = sources.is_file(source)  # what is named must be read; a folder may hold junk
    paths, lost = sources.find(source, reading, skipped), Counter[str]()
    for path in paths:
        try:
            if is_table(path, reading, named):
                rows = tables.rows(path, reading.encoding, partial(has_our_fields, reading))
                yield from _documents(rows, reading, skipped)
            else:
                yield from _texts(path, reading, named, skipped, seen)
        except Unusable as reason:
            skipped.add(str(reason), path)
            lost[str(reason)] += path.stat().st_size
        except UserError as error:
            hint = "" if named else "; --include picks which of a folder's files are read"
            raise UserError(f"{error}{hint}") from error
    if lost and 2 * lost.total() > (total := sum(path.stat().st_size for path in paths)):
        why = f"most of a folder ({size(lost.total())} of {size(total)}) is passed over, as "
        skipped.doubt(why + lost.most_common(1)[0][0], source)


def _texts(
    path: Path, reading: Reading, named: bool, skipped: Skipped, seen: set[bytes]
) -> Iterator[Text]:
    """A text file's documents: itself, or what lies between its separators."""
    try:
        start = next(text_files.blocks(path, reading.encoding), "")
        if reading.text_field != "text":
            if named:
                raise UserError(f"{path} is not a table with the field {reading.text_field}")
            raise Unusable("files that have no --text-field")
        content, ends = _survey(path, reading)
    except NotText:
        if named:
            raise
        raise Unusable(
            f"files that are binary or not {reading.encoding} (see --encoding)"
        ) from None
    if not start or content in seen:
        raise Unusable("exact duplicates" if start else "empty files")
    seen.add(content)
    if tables.looks_like_one(path, start):
        what = "tables are read as plain text, with their syntax, unless --text-field names a field"
        if tables.holds(path, reading.encoding, partial(has_our_fields, reading)):
            what = "rows are read as plain text, unless named .jsonl or under --text-field text"
        skipped.doubt(what, path)
    if reading.separator:
        yield from _separated(path, reading, skipped)
        return
    if ends >= 5:
        what = f"lines of {END_OF_TEXT} stay text, unless --separator '{END_OF_TEXT}' cuts at them"
        skipped.doubt(what, path)
    yield Text(text_files.blocks(path, reading.encoding))


def _survey(path: Path, reading: Reading) -> tuple[bytes, int]:
    """The text's hash, and how many of its lines spell the end token. Of a text that goes on far
    beyond --max-tokens, only the opening and the size count."""
    content, length, ends = hashlib.sha256(), 0, 0
    for block in text_files.blocks(path, reading.encoding):
        content.update(block.encode())
        length += len(block)
        ends += len(_END_ALONE.findall(block)) if END_OF_TEXT in block else 0
        if reading.max_tokens and length > 2**22 + 64 * reading.max_tokens:
            content.update(b"%d" % path.stat().st_size)
            break
    return content.digest(), ends


def _separated(path: Path, reading: Reading, skipped: Skipped) -> Iterator[Text]:
    separator, rest, found = reading.separator.replace("\\n", "\n"), "", False
    for block in text_files.blocks(path, reading.encoding):
        *whole, rest = (rest + block).split(separator)
        yield from (Text([text.strip("\n")]) for text in whole if text.strip())
        found |= bool(whole)
        if len(rest) > text_files.MAX_LINE:
            raise UserError(f"{path} has no --separator in {text_files.MAX_LINE:,} characters")
    if not found:
        skipped.doubt("--separator does not occur in", path)
    if rest.strip():
        yield Text([rest.strip("\n")])


def count_rows(source: str, reading: Reading) -> int:
    paths = [] if source.startswith("hf:") else sources.find(source, reading, Skipped())
    return sum(tables.count_rows(path, reading.encoding) for path in paths)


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
