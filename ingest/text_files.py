"""A file's text, in blocks or in lines, whatever compresses it and whichever system saved it."""

import importlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from errors import UserError, need, summary

MAX_LINE = 2**26  # characters
_COMPRESSIONS = {".gz": "gzip", ".xz": "lzma", ".bz2": "bz2", ".zst": "pyzstd", ".zstd": "pyzstd"}


class NotText(UserError):
    """The file is whole, but no text in the given encoding."""


def plain_name(path: Path) -> Path:
    """In lower case, and without the suffix of a compression."""
    name = Path(path.as_posix().lower())
    return name.with_suffix("") if name.suffix in _COMPRESSIONS else name


def suffix(path: Path) -> str:
    return plain_name(path).suffix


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


def _why_not_text(path: Path, encoding: str) -> str:
    if suffix(path) in (".xls", ".xlsx", ".ods"):
        return f"{path} is a spreadsheet; save it as CSV"
    with open_file(path) as file:
        start = file.read(4096)
    in_utf16 = start[:2] in (b"\xff\xfe", b"\xfe\xff")
    if not in_utf16 and (b"\0\0" in start or start.startswith(b"%PDF")):
        return f"{path} is a binary file; unpack it if it is an archive, or save it as plain text"
    return (
        f"{path} is not {encoding} text; save it as UTF-8 or, where the command has "
        "--encoding, name one such as utf-16 or cp1252"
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
