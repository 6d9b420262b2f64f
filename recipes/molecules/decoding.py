"""From embeddings to SMILES: one guess, or a search among several, and how near they come."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from errors import UserError
from generate import Sampling, generate, generation_batch
from model import GPT
from recipes.beams import beam_search
from recipes.molecules.chemistry import Embed, canonical, tanimoto
from recipes.work import chunks, progress
from tokenizer import Tokenizer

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
