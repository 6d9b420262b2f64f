"""Molecules by way of RDKit: reading SMILES files, telling molecules apart, and embedding them.

SMILES spells a molecule as a walk through its atoms, so one molecule has many spellings (CCO, OCC).
Everything here works on RDKit's canonical spelling.
"""

import csv
import functools
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch

from errors import UserError, need
from ingest import readers
from recipes.encoders import FrozenEncoder

MORGAN = "morgan"
USER_VECTORS = "vectors"
MORGAN_WIDTH = 2048
MAX_SMILES = 1000  # characters


@functools.cache
def rdkit() -> Any:
    need("rdkit.rdBase", "molecules").DisableLog("rdApp.*")
    return need("rdkit.Chem", "molecules")


@functools.cache
def _morgan() -> Any:
    generators = need("rdkit.Chem.rdFingerprintGenerator", "molecules")
    return generators.GetMorganGenerator(radius=2, fpSize=MORGAN_WIDTH, includeChirality=True)


def _parse(smiles: str) -> Any:
    # RDKit takes "" for a molecule without atoms, and whatever follows a space for a name.
    one_word = re.fullmatch(f"[!-~]{{1,{MAX_SMILES}}}", smiles)
    return rdkit().MolFromSmiles(smiles) if one_word else None


def canonical(smiles: str) -> str | None:
    """None unless the whole text is a valid molecule. Stereo marks and charges stay."""
    molecule = _parse(smiles)
    return None if molecule is None else rdkit().MolToSmiles(molecule)


def fingerprint(smiles: str) -> np.ndarray:
    """Counts of the neighbourhoods, up to two bonds around each atom, hashed into a vector."""
    return _morgan().GetCountFingerprintAsNumPy(_parse(smiles)).astype(np.float16)


def tanimoto(one: str, other: str) -> float:
    """The share of their neighbourhoods that two molecules have in common."""
    a, b = fingerprint(one) > 0, fingerprint(other) > 0
    return float((a & b).sum() / (a | b).sum())


class Embedder:
    """Molecules to conditions (1, width): Morgan fingerprints, or a Hub encoder's mean vector."""

    def __init__(self, name: str, device: torch.device) -> None:
        if name == USER_VECTORS:
            raise UserError("this model was trained on your own vectors, so it cannot embed SMILES")
        self.encoder = None if name == MORGAN else FrozenEncoder(name, device, "molecules")
        self.width = self.encoder.width if self.encoder else MORGAN_WIDTH

    def __call__(self, molecules: Sequence[str]) -> list[np.ndarray]:
        if self.encoder is None:
            return [fingerprint(smiles)[None] for smiles in molecules]
        return [
            v.mean(axis=0, keepdims=True).astype(np.float16)
            for v in self.encoder.vectors(molecules)
        ]


def read_smiles(path: Path, encoding: str = "utf-8", column: str = "") -> Iterator[tuple[str, str]]:
    """The place and the SMILES, valid or not, of each row of a .smi, CSV or TSV file."""
    if path.suffix.lower() in (".xls", ".xlsx", ".ods"):
        raise UserError(f"{path} is a spreadsheet; save it as CSV")
    is_list = bool(re.search(r"\.(smi|smiles|txt)(\.gz)?$", path.name.lower()))
    separator, header, index = _find_column(path, encoding, column, is_list)
    for number, (where, cells) in enumerate(_records(path, encoding, separator)):
        if number > header and any(cells) and not (is_list and cells[0].startswith("#")):
            yield where, cells[index] if index < len(cells) else ""


def _records(path: Path, encoding: str, separator: str) -> Iterator[tuple[str, list[str]]]:
    where = ""

    def texts() -> Iterator[str]:
        nonlocal where
        for where, line in readers.lines(path, encoding):  # noqa: B007
            yield line

    records: Iterator[list[str]] = map(str.split, texts())
    if separator != " ":
        records = csv.reader(texts(), delimiter=separator, skipinitialspace=True)
    try:
        for cells in records:
            yield where, [cell.strip() for cell in cells]
    except csv.Error as error:
        raise UserError(f"{where} is not CSV ({error}); look for a quote left open") from error


def _find_column(path: Path, encoding: str, column: str, is_list: bool) -> tuple[str, int, int]:
    """The separator, the header's row and the column. A title may stand above the header, so of
    all that look like one, the header is the one with the most molecules right below it."""
    wanted = re.escape(column) if column else r"(\w+[ _-]?)?smiles"
    candidates = []
    for separator in " " * is_list + ",\t;|":
        rows = [cells for _, cells in islice(_records(path, encoding, separator), 30)]
        headers = [(-1, [0])] if separator == " " and not column else []  # a bare list has none
        for number, cells in enumerate(rows):
            headers.append(
                (number, [i for i, c in enumerate(cells) if re.fullmatch(wanted, c, re.I)])
            )
        for number, columns in headers:
            if columns:
                below = [row[columns[0]] for row in rows[number + 1 :] if len(row) > columns[0]]
                valid = sum(_parse(text) is not None for text in below)
                names = [rows[number][index] for index in columns[1:]]
                candidates.append((valid, number, separator, columns[0], names))
    if not candidates:
        raise UserError(f"{path} has no column {column or 'SMILES'}; --column names another")
    _, number, separator, index, others = max(candidates, key=lambda found: found[:2])
    if others:
        raise UserError(f"{path} has several SMILES columns, such as {others[0]}; give --column")
    return separator, number, index


def draw(molecules: Sequence[str], legends: Sequence[str], per_row: int, path: Path) -> None:
    """A grid of structures, with a blank for each one that is not valid."""
    if path.suffix.lower() != ".png":
        raise UserError(f"--picture {path} should end in .png")
    grid = need("rdkit.Chem.Draw", "molecules").MolsToGridImage(
        [_parse(smiles) for smiles in molecules], per_row, (260, 190), list(legends)
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    grid.save(path, format="PNG")
