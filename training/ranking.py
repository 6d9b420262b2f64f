"""Build a run's sampler. For a curriculum, the ranks measure the examples' difficulty together."""

from collections.abc import Iterator
from functools import partial

import numpy as np

import curriculum
from batches import Batcher
from curriculum import POOLS, STAGES, Curriculum, MixedCurriculum
from data import Example, Joined, Mixture, Sampler
from runs import Run
from training.sharding import whole_model
from training.validation import rounds


def make_sampler(run: Run, batcher: Batcher) -> Sampler:
    plan, data = run.plan, run.data
    shuffle = data.train, plan.batch_size, plan.seed, data.opening
    if plan.curriculum == "noop":
        return Mixture(*shuffle, weights=plan.weights) if plan.weights else Sampler(*shuffle)
    kind = partial(MixedCurriculum, weights=plan.weights) if plan.weights else Curriculum
    sampler = kind(
        *shuffle,
        pools=POOLS[plan.curriculum],
        paced_steps=plan.paced_steps,
        difficulty=lambda indices: difficulty(indices, run, batcher),
        ranks_again=plan.difficulty == "loss",
    )
    return run.keep("curriculum", sampler)


def difficulty(indices: np.ndarray, run: Run, batcher: Batcher) -> np.ndarray:
    """Of the training examples at `indices`, by the measure that --difficulty names."""
    plan, machine, dataset = run.plan, run.machine, Joined(run.data.train)

    def tick(done: float) -> None:
        if run.stop_requested():
            raise InterruptedError
        run.progress.show(f"ranking the examples  {done:.0%}", done)

    def chunks(size: int = 1000) -> Iterator[tuple[np.ndarray, list[Example]]]:
        return rounds(dataset, indices, size, machine, tick)

    found = np.zeros(len(indices))
    if plan.difficulty == "rarity":
        counts = np.zeros(len(run.data.tokenizer))
        for _, examples in chunks():
            np.add.at(counts, np.concatenate([example.ids[1:] for example in examples]), 1.0)
        counts = machine.sum(counts)
        n_tokens = counts.sum()
        for places, examples in chunks():
            found[places] = [curriculum.rarity(example, counts, n_tokens) for example in examples]
    elif plan.difficulty == "entropy":
        for places, examples in chunks():
            found[places] = list(map(curriculum.entropy, examples))
    else:
        # Scoring a token costs a third of training on it, and must not outweigh the stage.
        is_costly = len(indices) > 2 * plan.paced_steps * plan.batch_size / STAGES
        model = whole_model(run.model)
        with machine.evaluating(model):
            for places, examples in chunks(batcher.max_sequences):
                scored = list(map(_first_third, examples)) if is_costly else examples
                found[places] = curriculum.loss(scored, model, batcher)
    return machine.sum(found)


def _first_third(example: Example) -> Example:
    counted = example.is_target.cumsum()
    keep = slice(max(2, np.searchsorted(counted, counted[-1] / 3) + 1))
    return Example(example.ids[keep], example.is_target[keep], example.condition)
