"""The one reader of tables: JSON, JSONL, CSV, TSV, Parquet and `datasets` folders.

A row is a dict, with --rename applied. Each caller says which sets of fields it can use. A CSV
file's header is a line that has those, under the separator that yields them.
"""

import csv
import json
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from itertools import count, islice
from pathlib import Path
from typing import Any, NamedTuple

from config import Reading
from errors import UserError, need, summary
from ingest import textfiles
from ingest.marks import split_of_value
from ingest.textfiles import CSV_SUFFIXES, WRAPPERS, OtherFields, suffix
from support.files import remembered

Usable = Callable[[Collection[str]], bool]  # given a row's field names, in lower case
Rows = Iterator[tuple[str, Any]]  # each after its place, in the words that an error would use

_JSON = re.compile(r"\s*([\[{\d]|(null|false)?\s*$)")
_SPLIT_KEY = re.compile(r'"split"\s*:', re.IGNORECASE)
BATCH_BYTES = 2**21  # of a `datasets` folder, whose rows may be a few ids or whole recordings
MAX_JSON = 2**30  # characters in a file that is one JSON value, and so is read whole


def lowered(row: Any) -> dict[str, Any]:
    """A row, however its fields' names were typed."""
    fields = row.items() if isinstance(row, dict) else []
    return {name.strip().lower(): value for name, value in fields}


def fields_of(row: Any) -> dict[str, Any]:
    """The fields that it really has: pandas writes NaN for a missing one."""
    fields = lowered(row).items()
    return {n: v for n, v in fields if v is not None and not (isinstance(v, float) and v != v)}


def renamed(row: Any, reading: Reading) -> Any:
    """A renamed field displaces any that had its new name."""
    if not reading.rename or not isinstance(row, dict):
        return row
    new_names = {
        old.strip(): new.strip()
        for old, _, new in (p.lower().rpartition("=") for p in reading.rename)
    }
    fields = lowered(row)
    kept = {name: value for name, value in fields.items() if name not in new_names}
    return kept | {new: fields[old] for old, new in new_names.items() if old in fields}


def nested(value: Any) -> Any:
    """A field that should hold a list. A CSV file's cell spells one in JSON."""
    if not isinstance(value, str) or not _JSON.match(value):  # prose would fail, and slowly
        return value
    try:
        return json.loads(value.strip() or "null")
    except (ValueError, RecursionError):
        return value


def rows(
    path: Path,
    reading: Reading,
    usable: Usable = bool,
    needs: str = "",
    ragged: bool = False,
) -> Rows:
    """A table whose first row is not `usable` raises OtherFields, which says what it `needs`.
    A `ragged` CSV file may have any name, and rows with more cells than its header."""

    def is_usable(names: Collection[str]) -> bool:
        return usable(lowered(renamed(dict.fromkeys(names), reading)))

    if is_arrow(path):
        found = _arrow_rows(path)
    elif suffix(path) in CSV_SUFFIXES or ragged:
        found = _csv_rows(path, reading.encoding, is_usable, needs, ragged)
    else:
        found = _json_rows(path, reading.encoding, is_usable)
    is_first = True
    for where, row in found:
        row = {"messages": row} if are_turns(row) else row
        if is_first and row and isinstance(row, dict) and not is_usable(row):
            raise OtherFields(where, row, needs)
        is_first = is_first and not row
        yield where, renamed(row, reading)


def holds(path: Path, reading: Reading, usable: Usable) -> bool:
    """Whether a file opens as a table with usable fields."""
    try:
        return isinstance(next(rows(path, reading, usable))[1], dict)
    except (UserError, StopIteration):
        return False


def splits_in(path: Path, reading: Reading) -> set[str]:
    """What a `split` column names, if there is one. What is wrong is said on reading the table."""

    def mentions_split(encoding: str) -> bool:
        return any(map(_SPLIT_KEY.search, textfiles.blocks(path, encoding, by_line=True)))

    def usable(names: Collection[str]) -> bool:
        return "split" in names or (in_any_row and not {*names} & {*WRAPPERS})

    values = set()
    with suppress(UserError):
        # A JSON row may lack a field that later ones have.
        is_json = not is_arrow(path) and suffix(path) not in CSV_SUFFIXES
        size = path.stat().st_size
        in_any_row = is_json and remembered(path, size, mentions_split, reading.encoding)
        for _, row in rows(path, reading, usable):
            values.add(split_of_value(lowered(row).get("split")))
    return values


def are_turns(value: Any) -> bool:
    first = lowered(value[0]).keys() if isinstance(value, list) and value else set()
    return {"role", "content"} <= first or {"from", "value"} <= first


def _json_rows(path: Path, encoding: str, usable: Usable) -> Rows:
    values, start = textfiles.lines(path, encoding), textfiles.opening(path, encoding)
    is_list_a_line = re.match(r"\s*\[.*\]\s*\n\s*\[", start)
    if re.match(r"\s*(\[|\{\s*\n|\{.*[\[,]\s*\n)", start) and not is_list_a_line:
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
        if isinstance(value, dict):
            lists = [value[name] for name in WRAPPERS if isinstance(value.get(name), list)]
            value = lists[0] if len(lists) == 1 and not usable(value) else value
        if isinstance(value, list) and not are_turns(value):
            if not is_list_a_line and all(isinstance(row, str) for row in value):
                value = [{"text": text} for text in value]
            yield from ((f"{where} row {number}", row) for number, row in enumerate(value, 1))
        else:
            yield where, value


def _whole(path: Path, encoding: str) -> str:
    parts = list(islice(textfiles.blocks(path, encoding), MAX_JSON // 2**18 + 1))
    if sum(map(len, parts)) > MAX_JSON:
        raise UserError(f"{path} is one JSON value of over {MAX_JSON:,} characters; use JSONL")
    return "".join(parts)


def _csv_rows(path: Path, encoding: str, usable: Usable, needs: str, ragged: bool) -> Rows:
    header = _find_header(path, encoding, usable, needs)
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


def _find_header(path: Path, encoding: str, usable: Usable, needs: str) -> Header:
    """The first line that has the fields, and more cells than the lines above it. A title has fewer
    cells than the header below it, but a header has as many as its rows, whatever those say."""
    opening = next(textfiles.blocks(path, encoding), "").split("\n", 30)[:30]
    marks = ",;\t|" if suffix(path) == ".csv" else "\t,;|"
    above: list[Header] = []
    lone = None
    for number, line in enumerate(opening, 1):
        cuts = [
            Header(_cells(line[:10_000], m), number, m, line.count(m) == line.count(f"{m} ") > 0)
            for m in marks
        ]
        wide = sorted((cut for cut in cuts if cut.width > 1), key=lambda cut: -cut.width)
        cuts = wide or cuts[:1]
        if not any(a[2:] == cut[2:] and a.width >= cut.width for a in above for cut in cuts):
            for cut in (cut for cut in cuts if usable(cut.names)):
                if wide or " " not in line.strip():
                    return cut
                lone = cut  # a title such as "My SMILES" gives way to a header below it
        above += cuts
    if lone:
        return lone
    first = next((cut for cut in above if cut.width > 1 and not cut.spaced), above[0])
    advice = "if that line is a row, the table has no header, so add one; or else "
    raise OtherFields(path, first.names, needs, advice)


def _cells(line: str, separator: str) -> list[str]:
    return next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])


def _records(path: Path, encoding: str, header: Header) -> Iterator[tuple[str, list[str]]]:
    places: list[str] = []  # of the record's lines

    def texts() -> Iterator[str]:
        for where, line in islice(textfiles.lines(path, encoding, blank=True), header.line, None):
            places.append(where)
            yield line

    csv.field_size_limit(textfiles.MAX_LINE)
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
    below = islice(textfiles.lines(path, encoding, blank=True), header.line, None)
    return all(line.count("\t") == len(header.names) - 1 for _, line in below if line.strip())


def _unquoted(cell: str) -> str:
    return cell[1:-1].replace('""', '"') if re.fullmatch(r'"([^"]|"")*+"', cell) else cell


def is_arrow(path: Path) -> bool:
    return path.is_dir() or suffix(path) == ".parquet"


@contextmanager
def open_arrow(path: Path) -> Iterator[tuple[int, Iterator[Any]]]:
    """The number of rows of a `datasets` folder or a Parquet file, and its batches."""
    try:
        if path.is_dir():
            saved = need("datasets", "data").load_from_disk(str(path))
            batch_size = 1 + BATCH_BYTES * len(saved) // (1 + saved.data.nbytes)
            yield len(saved), saved.with_format("arrow").iter(min(batch_size, 1024))
        else:
            table = need("pyarrow.parquet", "data").ParquetFile(path, pre_buffer=False)
            yield table.metadata.num_rows, table.iter_batches(64)
    except (ValueError, OSError) as error:
        raise UserError(f"cannot read {path}: {summary(error)}") from error


def _arrow_rows(path: Path) -> Rows:
    places = (f"{path} row {number}" for number in count(1))
    with open_arrow(path) as (_, batches):
        for batch in batches:
            for cells in zip(*map(_cells_of, batch.column_names, batch.columns), strict=True):
                yield next(places), dict(zip(batch.column_names, cells, strict=True))


def _cells_of(name: str, column: Any) -> Any:
    """Embeddings stay arrays, since making a Python object of each number would take longest."""
    if name == "encoder_hidden_states" and "list<" in str(column.type):
        return column.to_numpy(zero_copy_only=False)
    return column.to_pylist()
