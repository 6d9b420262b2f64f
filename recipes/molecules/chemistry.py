"""Molecules by way of RDKit: telling them apart, embedding, drawing and decoding them.

SMILES spells a molecule as a walk through its atoms, so one molecule has many spellings (CCO, OCC).
Everything here works on RDKit's canonical spelling.
"""

import functools
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from devices import choose_machine
from errors import UserError, need
from generate import Sampling, generate, generation_batch
from model import GPT
from recipes.beams import beam_search
from recipes.encoders import FrozenEncoder
from recipes.work import chunks, progress
from tokenizer import Tokenizer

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


def draw(results: Sequence[tuple[str, str]], path: Path) -> None:
    """A grid of structures over their legends."""
    if path.suffix.lower() != ".png":
        raise UserError(f"--picture {path} should end in .png")
    legends, texts = zip(*results, strict=True)
    blank = rdkit().MolFromSmiles("* |$invalid$|")  # one atom, with that word for its label
    molecules = [_parse(text) or blank for text in texts]
    grid = need("rdkit.Chem.Draw", "molecules").MolsToGridImage(
        molecules, min(len(molecules), 5), (260, 190), legends
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    grid.save(path)


# From embeddings to SMILES: one guess, or a search among several, and how near they come.

SCORES = ["validity", "exact", "tanimoto"]


def text_of(ids: Sequence[int], tokenizer: Tokenizer) -> str:
    text = tokenizer.decode(ids)
    return text.removeprefix(" ") if tokenizer.prefix_space else text


def decode(
    model: GPT,
    tokenizer: Tokenizer,
    embeddings: Sequence[np.ndarray],
    temperature: float = 0,
    seed: int = 0,
) -> list[str]:
    """The text that the model writes for each embedding. It need not be a molecule."""
    written: list[list[int]] = []
    for batch in chunks(progress(embeddings, len(embeddings), "decoded"), generation_batch(model)):
        sampling = Sampling(model.config.context, temperature, seed=seed + len(written))
        written += generate(model, tokenizer, [[tokenizer.start]] * len(batch), sampling, batch)
    return [text_of(ids, tokenizer) for ids in written]


def search(
    model: GPT, tokenizer: Tokenizer, embeddings: Sequence[np.ndarray], embed: Embed, n: int
) -> list[str]:
    """Of the greedy guess and n - 1 beams, the one whose own embedding lies nearest the target.

    This uses nothing but the embedding, so it works where the right answer is unknown.
    """
    if any(vectors.shape[1] != model.config.condition_width for vectors in embeddings):
        raise UserError(f"the model takes embeddings of width {model.config.condition_width}")
    best = decode(model, tokenizer, embeddings)
    if n == 1:
        return best

    def distances(texts: Sequence[str], target: np.ndarray) -> list[Any]:
        molecules = list(map(canonical, texts))
        vectors = iter(embed(list(filter(None, molecules))))
        target = target.astype(float)
        return [np.linalg.norm(next(vectors) - target) if m else np.inf for m in molecules]

    # Where the greedy guess has the very embedding, nothing can be nearer.
    missed = [i for i, target in enumerate(embeddings) if distances([best[i]], target)[0]]
    room = generation_batch(model)
    K = min(n - 1, room)  # the beams must all be in one batch; any further candidates are samples
    allowed = torch.ones(len(tokenizer), dtype=torch.bool, device=model.head.device)
    for some in chunks(progress(missed, len(missed), "searched"), room // K):
        prompts = [[tokenizer.start]] * len(some)
        targets = [embeddings[i] for i in some]
        found = beam_search(
            model, prompts, K, model.config.context, tokenizer.end, allowed, targets
        )
        for i, target, beams in zip(some, targets, found, strict=True):
            candidates = [best[i], *(text_of(ids, tokenizer) for ids in beams)]
            candidates += decode(model, tokenizer, [target] * (n - 1 - K), temperature=1)
            best[i] = candidates[np.argmin(distances(candidates, target))]
    return best


def judge(written: str, wanted: str) -> dict[str, float]:
    """A text that is not a molecule counts as 0 in each score."""
    if molecule := canonical(written):
        # Ids that were copied may spell their molecule in any way, or spell none.
        target = canonical(wanted)
        similarity = tanimoto(molecule, wanted) if target else 0
        return dict(validity=1, exact=molecule in (wanted, target), tanimoto=similarity)
    return dict.fromkeys(SCORES, 0)
