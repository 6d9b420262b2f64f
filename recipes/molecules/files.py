"""Molecules as people publish them: tables, bare lists of SMILES, SDF, and shards of ids."""

import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from config import Reading
from errors import UserError
from formats.store import check_ids
from ingest import marks, tables, textfiles
from ingest.rows import read_table
from ingest.textfiles import CSV_SUFFIXES, OtherFields
from recipes.molecules.chemistry import canonical, rdkit
from support.console import Skipped
from tokenizer import Tokenizer

HIDDEN = "encoder_hidden_states"
_TOKEN = re.compile(r"\[[^\]]*\]|Br|Cl|%\d\d|@@|.")
_EXTENSION = re.compile(r" +\|[^|]*\|?")  # CXSMILES' notes, as in "CCO |&1:1|"


class Row(NamedTuple):
    where: str
    text: str  # its SMILES, valid or not
    embedding: Any = None
    ids: Any = None

    @property
    def name(self) -> str:
        return f"{self.where} ({self.text[:60]})"


Found = Iterator[Row]


def read_ids(
    path: Path, split: str, tokenizer: Tokenizer, reading: Reading, skipped: Skipped
) -> Found:
    """Rows of input_ids with embeddings. Each gets one start and one end token, and no padding."""
    if not textfiles.is_table(path, reading.encoding):
        skipped.add("files without input_ids", path)
        return
    marks = {tokenizer.start, tokenizer.end, dict(tokenizer.roles).get("pad")}
    space = " " * tokenizer.prefix_space
    for row in read_table(path, split, reading, skipped):
        if isinstance(row, textfiles.Text) or row.has_text or row.condition is None:
            raise UserError(f"{getattr(row, 'where', path)} needs both input_ids and {HIDDEN}")
        check_ids(row.content[0], tokenizer, row.where)
        ids = [id for id in row.content[0].tolist() if id not in marks]
        whole = np.array([tokenizer.start, *ids, tokenizer.end])
        yield Row(row.where, tokenizer.decode(ids).removeprefix(space), row.condition, whole)


def read_smiles(path: Path, split: str, column: str, reading: Reading, skipped: Skipped) -> Found:
    needs = column or "SMILES, or --column (a list without a header should be named .smi)"
    wanted = re.compile(re.escape(column) or r"(\w+[ _-]?)?smiles", re.IGNORECASE)

    def usable(names: Collection[str]) -> bool:
        return any(map(wanted.fullmatch, names))

    def the_column(names: Collection[str]) -> str:
        found = list(filter(wanted.fullmatch, names))
        if not found:
            raise OtherFields(path, names, needs)
        if len(found) > 1:
            raise UserError(f"{path} has {len(found)} columns named like SMILES; give --column")
        return found[0]

    def from_table(rows: tables.Rows) -> Found:
        for where, row in marks.in_split(rows, split, skipped):
            fields = tables.lowered(row)
            cell = _EXTENSION.sub("", str(fields[the_column(fields)] or "").strip())
            yield Row(where, _joined(cell.split()) or cell, tables.nested(fields.get(HIDDEN)))

    def from_list() -> Found:
        lines = textfiles.lines(path, reading.encoding)
        rows = ((where, _cells(line)) for where, line in lines if line.lstrip()[0] != "#")
        opening = list(islice(rows, 30))
        header = opening[0][1] if opening else []
        if column or usable(header):
            index = header.index(the_column(header))
            del opening[0]
        else:  # the last cell comes before the second, since a name in front may have several words
            columns = {i: [canonical(_cell(cells, i)) for _, cells in opening] for i in (0, -1, 1)}
            index = min(columns, key=lambda i: columns[i].count(""))
        for where, cells in chain(opening, rows):
            yield Row(where, _cell(cells, index))

    kind = textfiles.suffix(path)
    if kind in (".sdf", ".sd", ".mol"):
        return _from_sdf(path, reading.encoding)
    is_table = textfiles.is_table(path, reading.encoding)
    rows = partial(tables.rows, path, reading, usable, needs, kind in CSV_SUFFIXES or not is_table)
    if is_table:
        return from_table(rows())
    with suppress(OtherFields, StopIteration):
        if len(next(rows())[1]) > 1:  # a CSV file by another name
            return from_table(rows())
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
    for where, line in chain(textfiles.lines(path, encoding, blank=True), [(str(path), "$$$$")]):
        if not line.startswith("$$$$"):
            block += line
        elif block.strip():
            molecule = rdkit().MolFromMolBlock(block)
            yield Row(where, rdkit().MolToSmiles(molecule) if molecule else "")
            block = ""
