"""Molecules by way of RDKit: reading SMILES files, telling molecules apart, and embedding them.

SMILES spells a molecule as a walk through its atoms, so one molecule has many spellings (CCO, OCC).
Everything here works on RDKit's canonical spelling.
"""

import csv
import re
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch

import sources
from errors import UserError, need
from recipes.encoders import FrozenEncoder

MORGAN = "morgan"
USER_VECTORS = "vectors"
MORGAN_WIDTH = 2048
MAX_SMILES = 1000  # characters


@cache
def rdkit() -> Any:
    need("rdkit.rdBase", "molecules").DisableLog("rdApp.*")
    return need("rdkit.Chem", "molecules")


@cache
def _morgan() -> Any:
    generators = need("rdkit.Chem.rdFingerprintGenerator", "molecules")
    return generators.GetMorganGenerator(radius=2, fpSize=MORGAN_WIDTH, includeChirality=True)


def _parse(smiles: str) -> Any:
    # RDKit takes "" for a molecule without atoms, and whatever follows a space for a name.
    return (
        rdkit().MolFromSmiles(smiles) if re.fullmatch(f"[!-~]{{1,{MAX_SMILES}}}", smiles) else None
    )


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
    lines = sources.lines(path, encoding)
    opening = list(islice(lines, 20))  # a title may stand above the header
    number, separator, index = _find_column(path, [line for _, line in opening], column)
    for where, line in chain(opening[number:], lines):
        cells = _cells(line, separator)
        if any(cells) and not line.startswith("#"):
            yield where, cells[index] if index < len(cells) else ""


def _cells(line: str, separator: str) -> list[str]:
    if separator == " ":
        return line.split()
    try:
        return [
            cell.strip()
            for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))
        ]
    except csv.Error:  # a cell far too long to be a molecule
        return ["?"]


def _find_column(path: Path, lines: Sequence[str], column: str) -> tuple[int, str, int]:
    """The first line of data, the separator, and which cell holds the SMILES."""
    is_list = re.search(r"\.(smi|smiles|txt)(\.gz)?$", path.name.lower())
    wanted = re.escape(column) if column else r"(\w+[ _-]?)?smiles"
    for number, line in enumerate(lines):
        for separator in ",\t;|" + " " * bool(is_list):
            cells = _cells(line, separator)
            found = [i for i, cell in enumerate(cells) if re.fullmatch(wanted, cell, re.IGNORECASE)]
            if len(found) > 1:
                names = " and ".join(cells[index] for index in found)
                raise UserError(f"{path} has the columns {names}; pick one with --column")
            if found:
                return number + 1, separator if len(cells) > 1 or not is_list else " ", found[0]
    if is_list and not column:
        return 0, " ", 0
    raise UserError(f"{path} has no column {column or 'SMILES'}; --column names another")


def draw(molecules: Sequence[str], legends: Sequence[str], per_row: int, path: Path) -> None:
    """A grid of structures, with a blank for each one that is not valid."""
    grid = need("rdkit.Chem.Draw", "molecules").MolsToGridImage(
        [_parse(smiles) for smiles in molecules], per_row, (260, 190), list(legends)
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    grid.save(path, format="PNG")
