"""Molecules by way of RDKit: telling them apart, embedding them and drawing them.

SMILES spells a molecule as a walk through its atoms, so one molecule has many spellings (CCO, OCC).
Everything here works on RDKit's canonical spelling.
"""

import functools
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from devices import choose_machine
from errors import UserError, need
from recipes.encoders import FrozenEncoder

MORGAN = "morgan"
USER_VECTORS = "vectors"
Embed = Callable[[Sequence[str]], list[np.ndarray]]  # molecules to conditions (1, width)


@functools.cache
def rdkit() -> Any:
    need("rdkit.rdBase", "molecules").DisableLog("rdApp.*")
    return need("rdkit.Chem", "molecules")


@functools.cache
def _morgan() -> Any:
    generators = need("rdkit.Chem.rdFingerprintGenerator", "molecules")
    return generators.GetMorganGenerator(radius=2, fpSize=2048, includeChirality=True)


def _parse(smiles: str) -> Any:
    # RDKit takes "" for a molecule without atoms, and whatever follows a space for a name.
    return re.fullmatch("[!-~]{1,1000}", smiles) and rdkit().MolFromSmiles(smiles)


def canonical(smiles: str) -> str:
    """Empty, unless the whole text is a valid molecule. Stereo marks and charges stay."""
    molecule = _parse(smiles)
    if molecule and ":" in smiles:  # atom maps only number the atoms, for a reaction
        for atom in molecule.GetAtoms():
            atom.SetAtomMapNum(0)
        molecule = _parse(rdkit().MolToSmiles(molecule))  # they may have made a false stereocentre
    return rdkit().MolToSmiles(molecule) if molecule else ""


def fingerprint(smiles: str) -> np.ndarray:
    """Counts of the neighbourhoods, up to two bonds around each atom, hashed into a vector."""
    return _morgan().GetCountFingerprintAsNumPy(_parse(smiles)).astype(np.float16)


def tanimoto(one: str, other: str) -> float:
    """The share of their neighbourhoods that two molecules have in common."""
    a = fingerprint(one) > 0
    b = fingerprint(other) > 0
    return float((a & b).sum() / (a | b).sum())


_encoder = functools.cache(FrozenEncoder)


def embed(encoder: str, device: str, molecules: Sequence[str]) -> list[np.ndarray]:
    """Morgan fingerprints, or the mean of a Hub encoder's vectors."""
    if encoder == MORGAN:
        return [fingerprint(smiles)[None] for smiles in molecules]
    if encoder == USER_VECTORS:
        raise UserError("this model does not say how to embed SMILES; give --vectors or --encoder")
    each = _encoder(encoder, choose_machine(device).device, "molecules").vectors(molecules)
    return [vectors.mean(axis=0, keepdims=True).astype(np.float16) for vectors in each]


def draw(legends: Sequence[str], molecules: Sequence[str], path: Path) -> None:
    """A grid of structures, with a blank for each one that is not valid."""
    if path.suffix.lower() != ".png":
        raise UserError(f"--picture {path} should end in .png")
    grid = need("rdkit.Chem.Draw", "molecules").MolsToGridImage(
        list(map(_parse, molecules)), min(len(molecules), 5), (260, 190), legends
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    grid.save(path)
