"""A file's text, in blocks or in lines, whatever compresses it and whichever system saved it."""

import importlib
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

from errors import UserError, need, summary
from formats.splitting import hash_of

TABLES = (".jsonl", ".ndjson", ".parquet")
CSV_SUFFIXES = (".csv", ".tsv")
MAX_LINE = 2**26  # characters
_COMPRESSIONS = {".gz": "gzip", ".xz": "lzma", ".bz2": "bz2", ".zst": "pyzstd", ".zstd": "pyzstd"}
_CODE = re.compile(
    r"\.(py[ix]?|ipynb|[cm]?[jt]sx?|[ch](pp|xx)?|cc|cu|go|rs|java|kt|scala|swift|rb|php|lua|r|jl|hs"
    r"|sh|bat|sql|html|css|ya?ml|toml|ini|cfg|cmake|mk)"
)
WRAPPERS = ("data", "rows", "records", "examples", "instances")  # as in {"data": [...]}
_ROWS = re.compile(  # objects: in an array, perhaps a wrapped one; or one on each line
    rf'\s*(\{{[^\[\]]*?"({"|".join(WRAPPERS)}|train|test)"\s*:\s*)?\[[\s\[]*\{{|\s*\{{\s*".*(\}}\s*\n\s*\{{|\s*\Z)'
)


class Text(NamedTuple):
    """A document of plain text. A long one need not be in memory at once."""

    blocks: Iterable[str]
    hash: int
    size: int  # in characters
    is_code: bool = False  # there, <|endoftext|> is text that the program mentions

    @staticmethod
    def of(text: str, is_code: bool = False) -> "Text":
        return Text([text], hash_of(text.strip().encode()), len(text), is_code)


class Bookmark(NamedTuple):
    """A place in a Hub stream from which reading can go on."""

    state: dict[str, Any]


class Unusable(Exception):
    """A row or a file to skip. The message is the reason, in the plural."""


class NotText(UserError):
    """The file is whole, but no text in the given encoding."""


class OtherFields(UserError):
    """A table lacks the fields that are needed."""

    def __init__(self, where: object, names: Iterable[str], needs: str, advice: str = "") -> None:
        names = [name.strip()[:40] for name in names][:20]
        super().__init__(
            f"{where} has the fields {', '.join(names) or '(none)'}, but needs {needs}; "
            f"{advice}say which is which with --rename OLD=NEW ..."
        )


def suffix(path: Path) -> str:
    """In lower case, and apart from that of a compression."""
    stem, last = os.path.splitext(path.name.lower())
    return os.path.splitext(stem)[1] if last in _COMPRESSIONS else last


def is_code(path: Path) -> bool:
    return bool(_CODE.fullmatch(suffix(path)))


def is_table(path: Path, encoding: str = "utf-8") -> bool:
    """By its name; but a .json file may hold no rows, such as a repository's package.json."""
    if suffix(path) == ".json" and path.is_file():
        return opens_with_rows(path, encoding)
    return suffix(path) in TABLES + CSV_SUFFIXES or is_dataset(path)


def opens_with_rows(path: Path, encoding: str) -> bool:
    return bool(_ROWS.match(opening(path, encoding)))


def is_dataset(path: Path) -> bool:
    """A folder from `datasets`' save_to_disk."""
    return all(os.path.isfile(f"{path}/{name}.json") for name in ("state", "dataset_info"))


def open_file(path: Path, encoding: str | None = None) -> IO:
    """As bytes; or as text, without a byte-order mark and with every line end read as \\n."""
    name = _COMPRESSIONS.get(path.suffix.lower(), "io")
    library = need(name, "data") if name == "pyzstd" else importlib.import_module(name)
    if encoding and encoding.lower() in ("utf-8", "utf8"):
        encoding = "utf-8-sig"
    return library.open(path, "rt" if encoding else "rb", encoding=encoding)


def blocks(path: Path, encoding: str, by_line: bool = False) -> Iterator[str]:
    with open_file(path, encoding) as file:
        try:
            while block := file.readline(MAX_LINE + 1) if by_line else file.read(2**18):
                if "\0" in block:
                    raise UnicodeError
                yield block
        except UnicodeError:
            raise NotText(_why_not_text(path, encoding)) from None
        except Exception as error:  # each library has error types of its own
            raise UserError(f"{path} is damaged ({summary(error)}); fetch it again") from error


def is_binary(path: Path) -> bool:
    """Else it may be text in another encoding. Of those, only UTF-16 has zero bytes."""
    with open_file(path) as file:
        start = file.read(4096)
    in_utf16 = start[:2] in (b"\xff\xfe", b"\xfe\xff") or not start[1::2].strip(b"\0")
    return start.startswith(b"%PDF") or (b"\0" in start and not in_utf16)


def _why_not_text(path: Path, encoding: str) -> str:
    if suffix(path) in (".xls", ".xlsx", ".ods"):
        return f"{path} is a spreadsheet; save it as CSV"
    if is_binary(path):
        return f"{path} is a binary file; unpack it if it is an archive, or save it as plain text"
    return (
        f"{path} is not {encoding} text; convert it to UTF-8. If all the files have one other "
        "encoding, such as utf-16 or cp1252, and the command has --encoding, you can name it there"
    )


def opening(path: Path, encoding: str) -> str:
    """Enough of a file to tell its kind. Nothing if it is not text."""
    try:
        return next(blocks(path, encoding), "")
    except NotText:
        return ""


def lines(path: Path, encoding: str, blank: bool = False) -> Iterator[tuple[str, str]]:
    """Each line after its place, in the words that an error would use. `blank` ones too?"""
    for number, line in enumerate(blocks(path, encoding, by_line=True), 1):
        if len(line) > MAX_LINE:
            raise UserError(f"{path} line {number} is over {MAX_LINE:,} characters; split it")
        if blank or not line.isspace():
            yield f"{path} line {number}", line
