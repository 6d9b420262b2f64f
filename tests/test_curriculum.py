import math
import signal
import statistics
from collections import Counter
from functools import partial

import numpy as np
import pytest
import torch
from helpers import (
    assert_same_run,
    flat,
    interrupted_at,
    run_training,
    small_settings,
    uneven_rows,
)

import checkpoint
import plan
from curriculum import POOLS, Curriculum, MixedCurriculum, entropy, rarity
from data import Data, Example, Listed, Mixture, Sampler
from model import GPT
from tokenizer import Tokenizer
from train import train

TABLE = {
    "noop": "0-100 " * 10,
    "curriculum": "0-20 0-20 0-40 0-40 0-60 0-60 0-80 0-80 0-100 0-100",
    "anticurriculum": "80-100 80-100 60-100 60-100 40-100 40-100 20-100 20-100 0-100 0-100",
    "sequential": "0-20 0-20 20-40 20-40 40-60 40-60 60-80 60-80 80-100 80-100",
    "hybrid": "0-20 10-30 20-40 30-50 40-60 50-70 60-80 70-90 80-100 80-100",
}


@pytest.mark.parametrize("curriculum", TABLE)
def test_the_model_receives_each_stages_pool(curriculum, tmp_path, monkeypatch):
    # Example k has k + 1 tokens of a kind that no other has: the longer, the commoner and easier.
    examples = [
        Example.of([256] + [19 - k] * (k + 1)) for k in np.random.default_rng(0).permutation(20)
    ]
    data = Data(Tokenizer.from_merges(), [Listed(examples)], Listed(examples[:1]), "")
    forward, received = GPT.forward, []

    def recording(self, ids, *args, **options):
        if self.training:
            received.extend(ids[:, 1].tolist() if ids.shape[1] > 1 else [19] * len(ids))
        return forward(self, ids, *args, **options)

    monkeypatch.setattr(GPT, "forward", recording)
    flags = dict(
        curriculum=curriculum, steps=20, batch_size=10, extra_epochs=1.0, context=20, n_layer=1
    )
    train(small_settings("unused", tmp_path, **flags), data)
    stages = np.reshape(received, (11, 20))
    for stage, pool in zip(stages, [*TABLE[curriculum].split(), "0-100"], strict=True):
        low, high = (int(edge) // 5 for edge in pool.split("-"))
        counts = Counter(stage.tolist())
        assert sorted(counts) == list(range(low, high))
        assert max(counts.values()) - min(counts.values()) <= 1


@pytest.mark.parametrize("steps", [1, 7, 23])
def test_a_run_of_any_length_has_equal_stages(steps):
    pools = [(low, low + 10) for low in range(0, 100, 10)]  # stage n has only the example n
    sampler = Curriculum([Listed([None] * 10)], 2, pools=pools, paced_steps=steps, difficulty=abs)
    stages = [sampler.indices(step)[0] for step in range(steps)]
    lengths = np.bincount(stages, minlength=10)
    assert lengths.max() - lengths.min() <= 1 and stages == sorted(stages)


def test_scores_equal_their_definitions():
    rng = np.random.default_rng(0)
    rows = [rng.zipf(1.5, rng.integers(1, 12)).clip(max=50).tolist() for _ in range(1100)]
    examples = [Example.of([99, *row]) for row in rows]
    counts = Counter(token for row in rows for token in row)

    def normalised_entropy(row):
        shares = [n / len(row) for n in Counter(row).values()]
        return -sum(p * math.log(p, len(shares)) for p in shares) if len(shares) > 1 else 0

    medians = [statistics.median(counts.total() / counts[token] for token in row) for row in rows]
    table = np.bincount(list(counts.elements()))
    assert [rarity(e, table, counts.total()) for e in examples] == pytest.approx(medians)
    assert list(map(entropy, examples)) == pytest.approx(list(map(normalised_entropy, rows)))


def test_the_loss_ranking_is_the_models_own_and_is_renewed_each_stage(tmp_path):
    rows = uneven_rows(tmp_path / "a.jsonl")
    flags = dict(
        curriculum="hybrid", difficulty="loss", steps=20, batch_size=16, save_every=1, keep_state=1
    )
    interrupted_at(3, rows, tmp_path / "run", **flags)  # a stage is two steps
    first, second = (
        torch.load(tmp_path / f"run/step-00000{n}/resume.pt")["curriculum"]["ranking"]
        for n in (2, 3)
    )
    model, losses = checkpoint.load(tmp_path / "run/step-000002").model, []
    for example in flat(plan.load_data(small_settings(rows)).train[0]):
        ids = torch.tensor(example.ids)
        log_p = model(ids[None, :-1])[0].log_softmax(1)[range(len(example)), ids[1:]]
        losses.append(-log_p[example.is_target[1:]].mean().item())
    assert (np.diff(np.array(losses)[second]) > -1e-5).all() and (first != second).any()


def test_ctrl_c_ends_a_ranking_and_loses_nothing(tmp_path, monkeypatch):
    rows, sort = uneven_rows(tmp_path / "a.jsonl"), Curriculum.sort
    flags = dict(curriculum="hybrid", difficulty="loss", steps=10)

    def interrupted(sampler, step):
        if step == 4:
            signal.raise_signal(signal.SIGINT)
        ranking = sort(sampler, step)
        assert step < 4
        return ranking

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="130"):
        patch.setattr(Curriculum, "sort", interrupted)
        run_training(rows, tmp_path / "broken", **flags)
    run_training(rows, tmp_path / "broken", **flags)
    assert_same_run(tmp_path / "broken", run_training(rows, tmp_path / "whole", **flags))


@pytest.mark.parametrize("steps_done", [2, 3])  # within a stage, and between two
def test_resuming_a_loss_curriculum_is_exact(steps_done, tmp_path):
    rows = uneven_rows(tmp_path / "a.jsonl")
    flags = dict(curriculum="sequential", difficulty="loss", steps=30, extra_epochs=1.0, experts=3)
    interrupted_at(steps_done, rows, tmp_path / "broken", **flags)
    run_training(rows, tmp_path / "broken", **flags)
    assert_same_run(tmp_path / "broken", run_training(rows, tmp_path / "whole", **flags))


@pytest.mark.parametrize("weights, from_first", [((), 30), ((3.0, 1.0), 225)])
def test_sources_mix_by_size_or_by_weight(weights, from_first):
    kind = partial(Mixture, weights=weights) if weights else Sampler
    order = kind([Listed([None] * 10), Listed([None] * 90)], batch_size=20)
    counts = np.bincount(np.concatenate([order.indices(step) for step in range(15)]), minlength=100)
    assert counts[:10].sum() == from_first
    assert np.ptp(counts[:10]) <= 1 and np.ptp(counts[10:]) <= 1


@pytest.mark.parametrize("curriculum", POOLS)
@pytest.mark.parametrize("weights", [(), (3.0, 1.0)])
def test_on_a_large_corpus_no_example_is_drawn_twice(curriculum, weights):
    sources = [Listed([None] * 3000)] * 2  # an example's index is its difficulty
    kind = partial(MixedCurriculum, weights=weights) if weights else Curriculum
    order = kind(sources, 20, 1, pools=POOLS[curriculum], paced_steps=40, difficulty=abs)
    drawn = []
    for step in range(40):
        drawn += order.indices(step).tolist()
    assert len(set(drawn)) == 800
    percentiles = np.reshape(drawn, (10, 80)) / (30 if weights else 60) % 100
    assert percentiles.mean(axis=1) == pytest.approx(np.mean(POOLS[curriculum], axis=1), abs=8)


@pytest.mark.parametrize("n_examples", [30, 45, 10_000])
def test_ranking_by_loss_costs_less_than_training(n_examples, tmp_path, monkeypatch):
    rows = np.random.default_rng(0).integers(256, size=(n_examples, 17))
    examples = list(map(Example.of, rows))
    data = Data(Tokenizer.from_merges(), [Listed(examples)], Listed(examples[:1]), "")
    transform, tokens = GPT.transform, Counter()

    def counting(self, ids, *args, **options):
        tokens[self.training] += ids.numel() * (self.config.vocab_size == 257)
        return transform(self, ids, *args, **options)

    monkeypatch.setattr(GPT, "transform", counting)
    flags = dict(curriculum="sequential", difficulty="loss", steps=20, batch_size=8, context=16)
    train(small_settings("unused", tmp_path, **flags), data)
    assert tokens[True] < tokens[False] < 3 * tokens[True]  # training also runs backward


def test_an_opening_fills_whole_steps_once_and_ranks_share_it():
    rows, opening = (
        [Example.of([n, n]) for n in numbers] for numbers in (range(50), range(90, 99))
    )
    order, usual = Sampler([Listed(rows)], 4, opening=opening), Sampler([Listed(rows)], 4)

    def drawn(order, *where):
        return [example.ids[0] for example in order.examples(*where)]

    assert drawn(order, 0) + drawn(order, 1) == list(range(90, 98))
    assert [drawn(order, 1, rank, 3) for rank in range(3)] == [[94, 97], [95], [96]]
    assert all(drawn(order, step) == drawn(usual, step) for step in range(2, 30))
