import random
import textwrap
from dataclasses import replace
from itertools import combinations, pairwise

import numpy as np
import pytest
import torch
from helpers import (
    BYTES,
    CPU,
    flat,
    opened,
    prose,
    random_model,
    small_settings,
    write_rows,
)

import data
import plan
from batches import MICRO_BATCH_COST, Batcher, collate
from data import Example, Stream, Windows, endless_shuffle, fixed_sample, permute
from devices import Machine, parameter_counts
from errors import UserError


@pytest.mark.parametrize("n", [1, 2, 7, 64, 65, 1000])
def test_every_epoch_is_a_new_permutation(n):
    epochs = endless_shuffle(np.arange(3 * n), n, [5]).reshape(3, n)
    assert (np.sort(epochs) == np.arange(n)).all()
    assert n < 7 or (epochs[0] != epochs[1]).any()


def test_shuffle_is_even_and_needs_no_memory():
    firsts = [permute(np.array([0]), 10, [seed])[0] for seed in range(1000)]
    assert np.bincount(firsts).min() > 70
    assert abs(np.corrcoef(np.arange(5000), permute(np.arange(5000), 10**15, [0]))[0, 1]) < 0.05


def test_shards_give_each_window_once():
    stream = Stream(np.split(np.arange(120), [100, 117, 120]))  # of 100, 17, 3 and 0 tokens
    windows = [example.ids.tolist() for example in flat(Windows(stream, 7))]
    assert windows == [list(range(start, start + 8)) for start in range(0, 113, 7)]


@pytest.mark.parametrize("stride", [0, 1, 3, 8])
@pytest.mark.parametrize("n", [2, 8, 9, 10, 17, 30])
def test_evaluation_scores_every_token_after_the_first_once(n, stride):
    examples = flat(Windows(Stream([np.arange(n)]), 8, stride, tail=True))
    assert [id for e in examples for id in e.ids[e.is_target]] == list(range(1, n))
    assert all(len(e) <= 8 and e.is_target.any() for e in examples)


def test_a_corpus_shorter_than_a_window_gives_the_minimum(tmp_path):
    (tmp_path / "a.txt").write_text("too short")
    with pytest.raises(UserError, match="at least 17"):
        plan.load_data(small_settings(tmp_path / "a.txt"))


def test_validation_ignores_the_seed(corpus):
    one, other = (flat(plan.load_data(small_settings(corpus, seed=s)).val) for s in (0, 1))
    assert [e.ids.tolist() for e in one] == [e.ids.tolist() for e in other]


@pytest.mark.parametrize("sizes", [(50, 60), (3, 400, 500, 600), (1,) * 3])
def test_a_few_documents_still_split(sizes, tmp_path):
    rows = [{"text": letter * size} for letter, size in zip("abcd", sizes, strict=False)]
    train, val = opened(write_rows(tmp_path / "a.jsonl", rows)).split()
    assert len(train.text) >= len(val.text) > 1


def test_a_token_file_gives_its_last_tenth(tmp_path):
    np.array([*b"a" * 901, *b"b" * 100], "<u2").tofile(tmp_path / "a.bin")
    train, val = opened(tmp_path / "a.bin").split()
    targets = [id for e in flat(val.dataset(16, tail=True)) for id in e.ids[e.is_target]]
    assert BYTES.decode(targets) == "b" * 100 and len(train.text) == 901


def test_only_the_completion_and_its_end_are_targets(tmp_path, capsys):
    rows = [("ab", "c"), ("p" * 8, "lost"), ("p" * 7, "cut")]
    path = write_rows(tmp_path / "a.jsonl", [{"prompt": p, "completion": c} for p, c in rows])
    first, second = flat(opened(path).dataset(8))
    assert first.ids.tolist() == [256, 97, 98, 99, 256]
    assert first.is_target.tolist() == [False, False, False, True, True]
    assert BYTES.decode(second.ids[second.is_target]) == "c"
    assert "left out 1 of 3" in (err := capsys.readouterr().err) and "cut 1 of 3" in err


def test_an_end_token_equal_to_the_padding_is_a_target():
    batch = collate([Example.of([5, 6, 0]), Example.of([5, 6, 7, 8, 0], first_target=3)], CPU)
    assert batch.targets.ids.tolist() == [6, 0, 8, 0]
    assert batch.targets.positions.tolist() == [0, 1, 6, 7]


def test_micro_batches_have_few_shapes_and_are_cut_only_where_that_pays():
    rng, shapes, passes = random.Random(0), set(), 0
    for _ in range(200):
        examples = [Example.of(range(rng.randint(2, 301))) for _ in range(16)]
        batches = Batcher(16, 300, CPU).micro_batches(examples)
        assert sum(len(b.targets.ids) for b in batches) == sum(map(len, examples))
        shapes |= {b.ids.shape for b in batches}
        passes += len(batches)
        assert len(list(Batcher(16, 300, torch.device("cuda")).groups(examples))) == 1
    assert len(shapes) < 70 and max(T for _, T in shapes) == 300 and passes < 4 * 200


@pytest.mark.parametrize("seed", range(5))
def test_no_other_cut_is_a_tenth_cheaper(seed):
    rng, batcher = random.Random(seed), Batcher(6, 500, CPU)
    examples = [Example.of(range(n)) for n in sorted(rng.sample(range(2, 500), 8), reverse=True)]

    def cost(groups):
        return sum(MICRO_BATCH_COST["cpu"] + batcher.collate(group).ids.numel() for group in groups)

    cuts = [[0, *cut, 8] for n in range(8) for cut in combinations(range(1, 8), n)]
    ways = [[examples[a:b] for a, b in pairwise(cut)] for cut in cuts]
    chosen = [[examples[i] for i in group] for group in batcher.groups(examples)]
    assert cost(chosen) <= 1.1 * min(cost(way) for way in ways if max(map(len, way)) <= 6)


@pytest.mark.parametrize("shape", [{}, {"experts": 3}, {"condition_width": 2, "slots": 2}])
def test_padding_changes_neither_the_losses_nor_the_gradients(shape, device):
    model, rng = random_model(**shape).to(device), np.random.default_rng(0)
    examples = [
        Example.of(range(n), n // 2, rng.random((n, 2)) if "slots" in shape else None)
        for n in (10, 3, 6)
    ]
    found = []
    for batch in collate(examples, device), Batcher(8, 16, device).collate(examples):
        losses = model(*batch, label_smoothing=0.1)
        found.append(
            (losses.logged, torch.autograd.grad(losses.n_targets * losses.mean, model.parameters()))
        )
    assert batch.ids.shape == (4, 16)
    torch.testing.assert_close(*found, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("budget", [5, 16, 100])
def test_the_validation_sample_keeps_to_its_budget(budget):
    windows = Windows(Stream([np.arange(1000)]), 16)
    assert budget - 16 < sum(map(len, flat(fixed_sample(windows, budget)))) <= budget


@pytest.mark.parametrize("size", [65_536, 65_537, 100_258])
def test_large_ids_round_trip(size, tmp_path):
    tokenizer = replace(BYTES, tokens=BYTES.tokens + tuple(b"t%d" % i for i in range(257, size)))
    ids = [id for id in (0, 65_535, 65_536, 100_257) if id < size]
    corpus = opened(write_rows(tmp_path / "a.jsonl", [{"input_ids": ids}]), tokenizer)
    assert flat(corpus.dataset(8))[0].ids.tolist() == ids


def test_distinct_start_and_end_tokens_frame_each_document(tmp_path):
    tokenizer = replace(
        BYTES, tokens=(*BYTES.tokens, b"<s>"), start=257, control=frozenset([256, 257])
    )
    corpus = opened(write_rows(tmp_path / "a.jsonl", [{"text": "a"}, {"text": "bb"}]), tokenizer)
    train, val = (np.concatenate(part.text.parts).tolist() for part in corpus.split())
    assert (train, val) == ([257, 98, 98, 256], [257, 97, 256])


def test_length_and_batch_follow_from_model_and_corpus_alone(tmp_path):
    (tmp_path / "a.txt").write_text(prose(9000), encoding="utf-8")
    settings = replace(small_settings(tmp_path / "a.txt"), steps=None, batch_size=None)
    data = plan.load_data(settings)
    model = plan.build_model(settings, data)
    one, many = (plan.make_plan(settings, data, model, Machine(CPU, world=w)) for w in (1, 8))
    assert (one.steps, one.batch_size) == (many.steps, many.batch_size)
    tokens = settings.tokens_per_parameter * parameter_counts(model)[0]
    assert one.steps * one.batch_size * 16 == pytest.approx(tokens, rel=0.02)
    long = plan.make_plan(replace(settings, tokens_per_parameter=1e6), data, model, Machine(CPU))
    assert long.steps * long.batch_size == pytest.approx(4 * len(data.train[0]), rel=0.02)


def test_the_way_that_data_py_opens_with_gives_a_runs_batch(tmp_path):
    lines = data.__doc__.split("\n\n")[1]
    exec(textwrap.dedent(lines), names := vars(data).copy())
    text = "The first document.<|endoftext|>And the second one.<|endoftext|>"
    assert BYTES.decode(np.fromfile("tokens.bin", "<u2")) == text
    assert all(len(e) == 8 and BYTES.decode(e.ids) in text for e in names["examples"])

    rows = [{"text": part} for part in text.split("<|endoftext|>")]
    prepared = opened(write_rows(tmp_path / "a.jsonl", rows)).text
    assert BYTES.decode(np.concatenate(prepared.parts)) == "<|endoftext|>" + text
