"""From embeddings to SMILES: one guess, or a search among several, and how near they come."""

from collections.abc import Sequence

import numpy as np
import torch

from core.console import StatusLine
from generate import Sampling, generate, generation_batch
from model import GPT
from recipes.beams import beam_search
from recipes.common import chunks
from recipes.molecules import chemistry
from recipes.molecules.chemistry import Embedder
from tokenizer import Tokenizer

SCORES = ["validity", "exact", "tanimoto"]


def decode(
    model: GPT,
    tokenizer: Tokenizer,
    embeddings: Sequence[np.ndarray],
    temperature: float = 0,
    seed: int = 0,
) -> list[str]:
    """The text that the model writes for each embedding. It need not be a molecule."""
    size, written = generation_batch(model), []
    with StatusLine() as status:
        for start in range(0, len(embeddings), size):
            status.show(f"generating {start:,} of {len(embeddings):,}", start / len(embeddings))
            batch = embeddings[start : start + size]
            sampling = Sampling(model.config.context, temperature, seed=seed + start)
            written += generate(model, tokenizer, [[tokenizer.start]] * len(batch), sampling, batch)
    return _texts(written, tokenizer)


def likeliest(
    model: GPT, tokenizer: Tokenizer, embeddings: Sequence[np.ndarray], n: int
) -> list[list[str]]:
    """For each embedding, the n texts that a beam search finds, the likeliest first."""
    allowed = torch.ones(len(tokenizer), dtype=torch.bool, device=model.head.device)
    prompts, most = [[tokenizer.start]] * len(embeddings), model.config.context
    found = beam_search(model, prompts, n, most, tokenizer.end, allowed, embeddings, keep=n)
    return list(chunks(_texts(found, tokenizer), n))


def _texts(written: Sequence[list[int]], tokenizer: Tokenizer) -> list[str]:
    return [tokenizer.decode(ids).removeprefix(" " * tokenizer.prefix_space) for ids in written]


def search(
    model: GPT, tokenizer: Tokenizer, embeddings: Sequence[np.ndarray], embed: Embedder, n: int
) -> list[str]:
    """Of the greedy guess and n - 1 beams, the one whose own embedding lies nearest the target.

    This uses nothing but the embedding, so it works where the right answer is unknown.
    """

    def distances(texts: Sequence[str], target: np.ndarray) -> np.ndarray:
        molecules = [chemistry.canonical(text) for text in texts]
        valid = list(dict.fromkeys(filter(None, molecules)))
        gaps = {
            m: np.linalg.norm(e.astype(float) - target)
            for m, e in zip(valid, embed(valid), strict=True)
        }
        return np.array([gaps[molecule] if molecule else np.inf for molecule in molecules])

    best, room = decode(model, tokenizer, embeddings), generation_batch(model)
    # Where the greedy guess has the very embedding, nothing can be nearer.
    missed = [i for i, target in enumerate(embeddings) if distances([best[i]], target)[0] > 0]
    beams = min(n - 1, room)  # they must all be in one batch; any further candidates are samples
    with StatusLine() as status:
        for some in chunks(missed, room // beams):
            status.show(f"searching {some[0]:,} of {len(best):,}", some[0] / len(best))
            targets = [embeddings[i] for i in some]
            for i, found in zip(some, likeliest(model, tokenizer, targets, beams), strict=True):
                samples = decode(model, tokenizer, [embeddings[i]] * (n - 1 - beams), 1.0)
                candidates = [best[i], *found, *samples]
                best[i] = candidates[distances(candidates, embeddings[i]).argmin()]
    return best


def judge(written: Sequence[str], wanted: Sequence[str]) -> dict[str, float]:
    """Sums over the molecules. One that is not valid counts as 0 in each."""
    sums = dict.fromkeys(SCORES, 0.0)
    for text, target in zip(written, wanted, strict=True):
        if molecule := chemistry.canonical(text):
            sums["validity"] += 1
            sums["exact"] += molecule == target
            sums["tanimoto"] += chemistry.tanimoto(molecule, target)
    return sums
