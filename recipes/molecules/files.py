"""Molecules as people publish them: tables, bare lists of SMILES, and SDF."""

import re
from collections.abc import Collection, Iterator
from functools import partial
from itertools import chain, islice
from pathlib import Path

from errors import UserError
from ingest import sources, tables
from recipes.molecules import chemistry

Found = Iterator[tuple[str, str]]  # each row's place and its SMILES, valid or not
_TOKEN = re.compile(r"\[[^\]]*\]|Br|Cl|%\d\d|@@|.")
_EXTENSION = re.compile(r" +\|[^|]*\|?")  # CXSMILES' notes, as in "CCO |&1:1|"


def read_smiles(path: Path, encoding: str = "utf-8", column: str = "") -> Found:
    if sources.suffix(path) in (".sdf", ".sd", ".mol"):
        return _from_sdf(path, encoding)
    columns = partial(_columns, column)
    if sources.has_table_suffix(path):
        return _from_table(path, encoding, column)
    header = tables.find_header(path, encoding, lambda names: bool(columns(names)))
    return (_from_table if header and header.width > 1 else _from_list)(path, encoding, column)


def _columns(column: str, names: Collection[str]) -> list[str]:
    wanted = re.escape(column) if column else r"(\w+[ _-]?)?smiles"
    return [name for name in names if re.fullmatch(wanted, name, re.IGNORECASE)]


def _the_column(column: str, names: Collection[str], path: Path) -> str:
    found = _columns(column, names)
    if not found:
        raise UserError(
            f"{path} has no column {column or 'SMILES'}; --column names another, "
            "and a list without a header should be named .smi"
        )
    if len(found) > 1:
        raise UserError(f"{path} has several SMILES columns, such as {found[1]}; give --column")
    return found[0]


def _from_table(path: Path, encoding: str, column: str) -> Found:
    def usable(names: Collection[str]) -> bool:
        return bool(_columns(column, names))

    rows = tables.rows(path, encoding, usable)
    if sources.suffix(path) in sources.SHEETS or not sources.has_table_suffix(path):
        if sources.opening(path, encoding) and not tables.find_header(path, encoding, usable):
            _the_column(column, [], path)
        rows = tables.sheet_rows(path, encoding, usable, ragged=True)
    for where, row in rows:
        fields = tables.lowered(row)
        cell = _EXTENSION.sub("", str(fields[_the_column(column, fields, path)] or "").strip())
        if sources.has_table_suffix(path) or not str(next(iter(fields.values()))).startswith("#"):
            yield where, _joined(cell.split()) or cell


def _from_list(path: Path, encoding: str, column: str) -> Found:
    """Without a header, the column is the first that holds the most molecules."""

    def rows() -> Iterator[tuple[str, list[str]]]:
        lines = sources.lines(path, encoding)
        return ((where, _cells(line)) for where, line in lines if not line.lstrip().startswith("#"))

    def valid(index: int, below: list[list[str]]) -> int:
        return sum(bool(chemistry.canonical(_cell(row, index))) for row in below)

    opening = [cells for _, cells in islice(rows(), 30)]
    # The last cell comes before the second, since a name in front may have several words.
    choices = [] if column else [(valid(index, opening), 0, index) for index in (0, -1, 1, 2)]
    for above, cells in enumerate(opening, 1):
        if _columns(column, cells):
            index = cells.index(_the_column(column, cells, path))
            choices.append((valid(index, opening[above:]), above, index))
    if not choices:
        _the_column(column, [], path)
    _, above, index = max(choices, key=lambda choice: choice[:2])
    for where, cells in islice(rows(), above, None):
        yield where, _cell(cells, index)


def _cell(cells: list[str], index: int) -> str:
    return cells[index] if cells and index < len(cells) else ""


def _cells(line: str) -> list[str]:
    cells = []
    for part in re.split("[\t,;]", _EXTENSION.sub("", line).replace('"', "")):
        words = part.split()
        for start, stop in (0, len(words)), (0, len(words) - 1), (1, len(words)):  # beside a name?
            if (smiles := _joined(words[start:stop])) and chemistry.canonical(smiles):
                cells += [*words[:start], smiles, *words[stop:]]
                break
        else:  # a broken one must not pass for its first atom
            spaced = sum(map(bool, map(_TOKEN.fullmatch, words[:4]))) > 2
            cells += ["".join(words)] if spaced else words
    return cells


def _joined(words: list[str]) -> str:
    """Data for translation models has spaces between a SMILES's tokens. Else this gives ""."""
    if len(words) < 2:
        return ""
    fragment = any(word.count("(") != word.count(")") or word[0] in "(=#" for word in words[1:])
    return "".join(words) if fragment or all(map(_TOKEN.fullmatch, words)) else ""


def _from_sdf(path: Path, encoding: str) -> Found:
    chem, block = chemistry.rdkit(), ""
    for where, line in chain(sources.lines(path, encoding, blank=True), [(str(path), "$$$$")]):
        if not line.startswith("$$$$"):
            block += line
        elif block.strip():
            molecule, block = chem.MolFromMolBlock(block), ""
            yield where, chem.MolToSmiles(molecule) if molecule else ""
