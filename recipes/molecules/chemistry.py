"""Molecules by way of RDKit: telling them apart, embedding them and drawing them.

SMILES spells a molecule as a walk through its atoms, so one molecule has many spellings (CCO, OCC).
Everything here works on RDKit's canonical spelling.
"""

import functools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from errors import UserError, need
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


def draw(molecules: Sequence[str], legends: Sequence[str], per_row: int, path: Path) -> None:
    """A grid of structures, with a blank for each one that is not valid."""
    if path.suffix.lower() != ".png":
        raise UserError(f"--picture {path} should end in .png")
    grid = need("rdkit.Chem.Draw", "molecules").MolsToGridImage(
        [_parse(smiles) for smiles in molecules], per_row, (260, 190), list(legends)
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    grid.save(path, format="PNG")
