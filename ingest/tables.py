"""The one reader of tables: JSON, JSONL, CSV, TSV, Parquet and `datasets` folders.

A row is a dict. Each caller says which sets of fields it can use. That is how a header is found
below a title, and how data is told from other JSON.
"""

import csv
import json
import re
from collections.abc import Callable, Collection, Iterator
from itertools import islice, pairwise
from pathlib import Path
from typing import Any, NamedTuple

from errors import UserError, need, summary
from ingest import sources
from ingest.sources import SHEETS, TABLES, suffix

Usable = Callable[[Collection[str]], bool]  # given a row's field names, in lower case
Rows = Iterator[tuple[str, Any]]  # each after its place, in the words that an error would use

MAX_JSON = 2**30  # characters in a file that is one JSON value, and so is read whole
_WRAPPERS = ("data", "rows", "records", "examples", "instances")  # as in {"data": [...]}
_ARRAY = re.compile(rf'\s*(\{{[^\[\]]*?"({"|".join(_WRAPPERS)})"\s*:\s*)?\[\s*')
_NO_NAME = re.compile(r"[\d.-]+|.* .*[.!?]|.{60,}")  # a number, or a sentence


def lowered(row: Any) -> dict[str, Any]:
    """A row, however its fields' names were typed."""
    fields = row.items() if isinstance(row, dict) else []
    return {name.strip().lower(): value for name, value in fields}


def fields_of(row: Any) -> dict[str, Any]:
    """The fields that it really has."""
    return {name: value for name, value in lowered(row).items() if value is not None}


def nested(value: Any) -> Any:
    """A field that should hold a list. A sheet's cell spells one in JSON."""
    try:
        return json.loads(value.strip() or "null") if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def holds(path: Path, encoding: str, usable: Usable) -> bool:
    """Whether a file that could be mere text opens as a table with usable fields."""
    start = sources.opening(path, encoding)
    if suffix(path) in SHEETS:
        return bool(start) and find_header(path, encoding, usable) is not None
    array = _ARRAY.match(start)
    for text in start.lstrip().partition("\n")[0], start[array.end() :] if array else "":
        try:
            if usable(lowered(json.JSONDecoder().raw_decode(text)[0])):
                return True
        except (ValueError, RecursionError):  # no JSON; or a first row longer than the opening
            if text.startswith("{") and len(text) > 2**17 and suffix(path) == ".json":
                return usable([name.lower() for name in re.findall(r'"(\w+)"\s*:', text)[:5]])
    return False


def rows(path: Path, encoding: str = "utf-8", usable: Usable = bool) -> Rows:
    if path.is_dir() or suffix(path) == ".parquet":
        return _arrow_rows(path)
    return (sheet_rows if suffix(path) in SHEETS else _json_rows)(path, encoding, usable)


def _json_rows(path: Path, encoding: str, usable: Usable) -> Rows:
    values = sources.lines(path, encoding)
    if re.match(r"\s*(\[|\{\s*\n|\{.*[\[,]\s*\n)", sources.opening(path, encoding)):
        values = iter([(str(path), _whole(path, encoding))])
    for where, text in values:
        try:
            value = json.loads(text.lstrip("\ufeff"))  # joined files keep their marks
        except (ValueError, RecursionError) as error:
            reason = getattr(error, "msg", "nested too deeply")
            if where == str(path):
                where = f"{path} line {getattr(error, 'lineno', 1)}"
            raise UserError(
                f"{where} is not JSON ({reason}); give one object a line, or one array of objects"
            ) from error
        if isinstance(value, dict) and not usable(lowered(value)):
            lists = [value[name] for name in _WRAPPERS if isinstance(value.get(name), list)]
            value = lists[0] if len(lists) == 1 else value
        if isinstance(value, list):
            yield from ((f"{where} row {number}", row) for number, row in enumerate(value, 1))
        else:
            yield where, value


def _whole(path: Path, encoding: str) -> str:
    parts = list(islice(sources.blocks(path, encoding), MAX_JSON // 2**18 + 1))
    if sum(map(len, parts)) > MAX_JSON:
        raise UserError(f"{path} is one JSON value of over {MAX_JSON:,} characters; use JSONL")
    return "".join(parts)


def sheet_rows(path: Path, encoding: str, usable: Usable, ragged: bool = False) -> Rows:
    """`ragged` rows may have more cells than the header. In text, those show a broken cell."""
    next(sources.blocks(path, encoding), "")  # fails unless it is text
    if not (header := find_header(path, encoding, usable)):
        first = next(sources.lines(path, encoding), ("", ""))[1].strip()[:100]
        raise UserError(f"{path} has no header with the columns needed; it opens with {first!r}")
    names = header.names
    for where, cells in _records(path, encoding, header):
        if not ragged and "".join(cells[len(names) :]).strip():
            raise UserError(
                f"{where} has more cells than the header's {len(names)}; "
                f"a cell that holds {header.separator!r} needs quotes around it"
            )
        repeated = [cell.lstrip("\ufeff") for cell in cells] == names  # as in joined files
        if "".join(cells).strip() and not repeated:
            yield where, dict.fromkeys(names) | dict(zip(names, cells, strict=False))


class Header(NamedTuple):
    names: list[str]
    line: int
    separator: str
    spaced: bool  # a space follows each separator

    @property
    def width(self) -> int:
        return sum(map(bool, self.names))


def find_header(path: Path, encoding: str, usable: Usable) -> Header | None:
    """The first line, or one that looks like names and has only titles above it."""
    opening = sources.opening(path, encoding).split("\n", 31)[:31]
    lines = [(n, line[:10_000]) for n, line in enumerate(opening, 1) if line.strip(" \t,;|")]
    best = None
    for (number, line), (_, below) in pairwise([*lines, (0, "")]):
        found, other_header = [], False
        for mark in ",;\t|" if suffix(path) == ".csv" else "\t,;|":
            cells, next_cells = (_cells(text, mark) for text in (line, below))
            names = [cell.strip().lower() for cell in cells if cell.strip()]
            like_names = not any(_NO_NAME.fullmatch(name) for name in names)
            if usable(names) and (like_names or number == lines[0][0]):
                found.append(Header(cells, number, mark, f"{mark} " in line))
            fits = len(cells) == len(next_cells) and len(names) > 1
            other_header |= fits and like_names and " " not in "".join(names)
        own = max(found, key=lambda header: header.width, default=None)
        # A title such as "My SMILES" passes for a header, but gives way to one right below it.
        if own and (not best or ((best.width == 1 or best.spaced) and not own.spaced)):
            best = own
        elif best or other_header:
            break
    return best


def _cells(line: str, separator: str) -> list[str]:
    return next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])


def _records(path: Path, encoding: str, header: Header) -> Iterator[tuple[str, list[str]]]:
    places: list[str] = []  # of the record's lines

    def texts() -> Iterator[str]:
        for where, line in islice(sources.lines(path, encoding, blank=True), header.line, None):
            places.append(where)
            yield line

    csv.field_size_limit(sources.MAX_LINE)
    records: Iterator[list[str]] = csv.reader(
        texts(), delimiter=header.separator, skipinitialspace=header.spaced, strict=True
    )
    # Many TSVs, Common Voice's among them, quote nothing, so a cell may open with a lone quote.
    if header.separator == "\t" and header.width > 1 and _has_whole_lines(path, encoding, header):
        records = (list(map(_unquoted, line.rstrip("\n").split("\t"))) for line in texts())
    try:
        for cells in records:
            yield places[0], cells
            places.clear()
    except csv.Error as error:
        raise UserError(f"{places[0]} is not CSV ({error}); look for a quote left open") from error


def _has_whole_lines(path: Path, encoding: str, header: Header) -> bool:
    below = islice(sources.lines(path, encoding, blank=True), header.line, None)
    return all(line.count("\t") == len(header.names) - 1 for _, line in below if line.strip())


def _unquoted(cell: str) -> str:
    return cell[1:-1].replace('""', '"') if re.fullmatch(r'"([^"]|"")*+"', cell) else cell


def _arrow_rows(path: Path) -> Rows:
    try:
        if path.is_dir():
            saved = need("datasets", "data").load_from_disk(str(path))
            batches = saved.with_format("arrow").iter(64)
        else:
            table = need("pyarrow.parquet", "data").ParquetFile(path, pre_buffer=False)
            batches = table.iter_batches(64)
        for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
            yield f"{path} row {number}", row
    except (ValueError, OSError) as error:
        raise UserError(f"cannot read {path}: {summary(error)}") from error


def count_rows(path: Path, encoding: str) -> int:
    """Without parsing them; 0 where that cannot be done."""
    if path.is_dir():
        return len(need("datasets", "data").load_from_disk(str(path)))
    if suffix(path) == ".parquet":
        return need("pyarrow.parquet", "data").read_metadata(path).num_rows
    return sum(1 for _ in sources.lines(path, encoding)) if suffix(path) in TABLES else 0
