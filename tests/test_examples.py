"""The fast code equals examples/plain.py, and the tour shows what it says to look for."""

import re
import shutil

import numpy as np
import pytest
import torch
from helpers import (
    BYTES,
    CPU,
    ROOT,
    column,
    random_model,
    run_training,
    save,
    small_settings,
)

import checkpoint
import plan
from batches import collate
from data import Example, Sampler
from examples import plain, waves
from generate import Sampling, next_tokens

BLOCKS = re.findall(r"```python\n(.*?)```", (ROOT / "docs/tour.md").read_text("utf-8"), re.DOTALL)


def plain_copy(model):
    copy = plain.GPT(V=257, context=16, C=16, H=2, layers=2)
    copy.load_state_dict(model.state_dict())
    return copy


def test_logits_loss_and_samples_are_the_plain_ones():
    model, ids = random_model(n_inner=64), torch.randint(257, (3, 10))
    logits = plain_copy(model)(ids[:, :-1])
    torch.testing.assert_close(model(ids[:, :-1]), logits)
    ours = model(*collate(list(map(Example.of, ids.tolist())), CPU)).mean
    torch.testing.assert_close(ours, plain.cross_entropy(logits, ids[:, 1:]))
    greedy = sum(next_tokens(model, BYTES, [[1, 2]], Sampling(20, temperature=0)), [1, 2])
    assert plain.sample(plain_copy(model), [1, 2], 20, temperature=1e-6) == greedy


def test_train_py_reaches_the_plain_loops_model(corpus, tmp_path):
    start = random_model(n_inner=64)
    save(tmp_path / "start", start)
    flags = dict(init=str(tmp_path / "start"), lr=0.01, steps=8, warmup_steps=3, micro_batch=3)
    flags["optimizer"] = "adamw"
    run = run_training(corpus, tmp_path / "run", **flags)
    assert max(column(run, "grad_norm")) > 1  # so the clipping is compared too

    order, copy = Sampler(plan.load_data(small_settings(corpus)).train, 8), plain_copy(start)
    batches = [np.stack([example.ids for example in order.examples(step)]) for step in range(8)]
    plain.train(copy, torch.tensor(np.stack(batches)), torch.tensor(batches[0]), 0.01, warmup=3)
    trained = checkpoint.load(run).model
    # Not the weights: the keys' bias does nothing, so AdamW only scales up its rounding.
    ids = torch.tensor(batches[0][:, :-1])
    torch.testing.assert_close(trained(ids), copy(ids), atol=1e-4, rtol=0)
    assert (start(ids) - copy(ids)).abs().max() > 0.1


def test_plain_py_learns_a_file(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.txt").write_text("the cat sat on the mat\n" * 20)
    plain.main([str(tmp_path / "a.txt")], steps=100, B=8, T=16)
    assert capsys.readouterr().out.count("the cat sat on the mat\n") > 10
    [path] = (tmp_path / "runs").iterdir()
    saved = plain.GPT(V=256, context=16, C=128, H=4, layers=2)
    saved.load_state_dict(torch.load(path, map_location="cpu"))
    assert bytes(plain.sample(saved, b"the cat", 7, temperature=1e-6)) == b"the cat sat on"


def test_plain_py_never_trains_on_the_last_tenth(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.txt").write_text("ab" * 45 + "xy" * 5)
    plain.main(["a.txt"], steps=20, B=8, T=9)
    loss, val_loss = re.findall(r"loss (\S+)  val_loss (\S+)", capsys.readouterr().out)[-1]
    assert float(loss) < 1 and float(val_loss) > 4


@pytest.mark.parametrize("size", [0, 649])
def test_plain_py_says_how_long_a_text_must_be(tmp_path, size):
    (tmp_path / "a.txt").write_text("a" * size)
    with pytest.raises(SystemExit, match=f"has {size} bytes and needs 650"):
        plain.main([str(tmp_path / "a.txt")])


def test_the_new_kind_of_data_is_learnt(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    waves.main()
    assert column(tmp_path / "runs/waves", "exact")[-1] > 0.7  # a guess gets 1 in 12


@pytest.fixture
def printed(tmp_path, monkeypatch, capsys):
    """Runs the tour's one experiment that has some text in it, and gives its lines."""
    monkeypatch.chdir(tmp_path)
    assert len(BLOCKS) == 6  # each has a test below

    def printed(text):
        [block] = [block for block in BLOCKS if text in block]
        capsys.readouterr()
        exec(block, {})
        return capsys.readouterr().out.splitlines()

    return printed


def test_the_tours_words_grow_into_tokens(printed):
    shutil.copy(ROOT / "model.py", ".")
    none, few, many = map(eval, printed("learn_merges"))
    assert len(none) > len(few) > len(many) and {" return", " self", "config"} <= set(many)
    assert " zebra" not in many


def test_the_tours_batch_has_one_target_for_the_answer(printed):
    assert printed("collate")[2:] == ["tensor([11, 12, 13, 14, 22])", "tensor([0, 1, 2, 3, 5])"]


def test_the_tours_model_sees_no_future_and_knows_self(printed):
    text = "class A:\n    def __init__(self, a):\n        import os, re, sys\n"
    with open("a.py", "w") as file:
        file.write(text * 50)
    run_training("a.py", "runs/tour", context=32, n_embd=32, steps=60)
    changes = [float(line.split()[-1]) for line in printed("import re, sys")]
    assert not any(changes[:7]) and all(changes[7:9]) and any(changes[9:])
    losses = [float(line[3:].split()[0]) for line in printed("zebra):")]
    assert max(losses[17:20]) < 1 < 3 < losses[22]  # "elf", and "z"


def test_the_tours_copying_takes_two_layers(printed):
    one, two = (float(line.split()[-1]) for line in printed('"twice"') if "losses:" in line)
    assert two < 0.2 and one > 1


def test_the_tours_cache_is_timed_at_each_length(printed):
    timed = [line.partition(":")[0] for line in printed("perf_counter")]
    assert timed == [
        f"token {n}, {way}" for n in (10, 100, 1000) for way in ("all again", "cached")
    ]
