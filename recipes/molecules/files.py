"""Molecules as people publish them: tables, bare lists of SMILES, and SDF."""

import re
from collections.abc import Collection, Iterator
from itertools import chain, islice
from pathlib import Path

from errors import UserError
from ingest import sources, tables
from recipes.molecules.chemistry import canonical, rdkit

Found = Iterator[tuple[str, str]]  # each row's place and its SMILES, valid or not
_TOKEN = re.compile(r"\[[^\]]*\]|Br|Cl|%\d\d|@@|.")
_EXTENSION = re.compile(r" +\|[^|]*\|?")  # CXSMILES' notes, as in "CCO |&1:1|"


def read_smiles(path: Path, encoding: str, column: str) -> Found:
    wanted = re.compile(re.escape(column) or r"(\w+[ _-]?)?smiles", re.IGNORECASE)

    def usable(names: Collection[str]) -> bool:
        return any(map(wanted.fullmatch, names))

    def the_column(names: Collection[str]) -> str:
        found = list(filter(wanted.fullmatch, names))
        if len(found) != 1:
            raise UserError(
                f"{path} has {len(found)} columns named like {column or 'SMILES'}; "
                "--column names the one to read, and a list without a header should be named .smi"
            )
        return found[0]

    def from_table(rows: tables.Rows) -> Found:
        for where, row in rows:
            fields = tables.lowered(row)
            cell = _EXTENSION.sub("", str(fields[the_column(fields)] or "").strip())
            yield where, _joined(cell.split()) or cell

    def from_list() -> Found:
        lines = sources.lines(path, encoding)
        rows = ((where, _cells(line)) for where, line in lines if line.lstrip()[0] != "#")
        opening = list(islice(rows, 30))
        header = opening[0][1] if opening else []
        if column or usable(header) or kind in sources.SHEETS:
            index = header.index(the_column(header))
            del opening[0]
        else:  # the last cell comes before the second, since a name in front may have several words
            columns = {i: [canonical(_cell(cells, i)) for _, cells in opening] for i in (0, -1, 1)}
            index = min(columns, key=lambda i: columns[i].count(""))
        for where, cells in chain(opening, rows):
            yield where, _cell(cells, index)

    kind = sources.suffix(path)
    if kind in (".sdf", ".sd", ".mol"):
        return _from_sdf(path, encoding)
    if sources.has_table_suffix(path) and kind not in sources.SHEETS:
        return from_table(tables.rows(path, encoding, usable))
    header = tables.find_header(path, encoding, usable)
    if header and (header.width > 1 or kind in sources.SHEETS):
        return from_table(tables.sheet_rows(path, encoding, usable, ragged=True))
    return from_list()


def _cell(cells: list[str], index: int) -> str:
    return cells[index] if cells[index:] else ""


def _cells(line: str) -> list[str]:
    cells: list[str] = []
    for part in re.split("[\t,;]", _EXTENSION.sub("", line).replace('"', "")):
        words = part.split()
        for start, stop in (0, len(words)), (0, -1), (1, len(words)):  # alone, or beside a name
            if canonical(smiles := _joined(words[start:stop])):
                words[start:stop] = [smiles]
                break
        else:
            if sum(map(bool, map(_TOKEN.fullmatch, words[:4]))) > 2:
                words = ["".join(words)]  # a broken one must not pass for its first atom
        cells += words
    return cells


def _joined(words: list[str]) -> str:
    """Data for translation models has spaces between a SMILES's tokens. Else this gives ""."""
    fragment = any(word.count("(") != word.count(")") or word[0] in "(=#" for word in words[1:])
    is_spaced = len(words) > 1 and (fragment or all(map(_TOKEN.fullmatch, words)))
    return "".join(words) if is_spaced else ""


def _from_sdf(path: Path, encoding: str) -> Found:
    block = ""
    for where, line in chain(sources.lines(path, encoding, blank=True), [(str(path), "$$$$")]):
        if not line.startswith("$$$$"):
            block += line
        elif block.strip():
            molecule = rdkit().MolFromMolBlock(block)
            yield where, rdkit().MolToSmiles(molecule) if molecule else ""
            block = ""
