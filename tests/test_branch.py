"""A branch goes on from another run's checkpoint as that run would have."""

import shutil

import pytest
from helpers import (
    arguments,
    assert_same_run,
    column,
    finish,
    prose,
    run_training,
    start,
    stop_at,
)

import checkpoint
import train
from checkpoint import RESUME
from errors import UserError

FLAGS = dict(schedule="wsd", warmup_steps=4, save_every=2, eval_every=2, dropout=0.1, seed=3)


@pytest.fixture(scope="module")
def parent(corpus, tmp_path_factory):
    out = tmp_path_factory.mktemp("parent") / "run"
    return run_training(corpus, out, steps=24, keep_state=3, tokenizer="bpe:270", **FLAGS)


def branch(parent, step, out, **flags):
    train.main(arguments(dict(branch=parent / f"step-{step:06}", out=out, **flags)))
    return out


def with_state(run):
    return [step for step, at in checkpoint.checkpoints(run).items() if (at / RESUME).exists()]


def test_every_nth_checkpoint_keeps_its_state_and_outlives_pruning(parent, corpus, tmp_path):
    assert with_state(parent) == [6, 12, 18, 24]
    assert with_state(run_training(corpus, tmp_path, steps=10, keep_state=2, keep=1, **FLAGS)) == [
        4,
        8,
        10,
    ]


def test_unchanged_it_equals_its_parent_bit_for_bit(parent, tmp_path, capsys):
    assert_same_run(branch(parent, 6, tmp_path), parent)
    assert "warning" not in capsys.readouterr().err.replace("warning: this corpus", "")


def test_under_two_ranks(parent, tmp_path):
    words = "--branch", parent / "step-000018", "--out", tmp_path, "--dropout", 0
    finish(start("train.py", *words, ranks=2))
    assert_same_run(tmp_path, branch(parent, 18, tmp_path / "one", dropout=0), 1e-3)


def test_a_cool_down_equals_a_run_that_was_that_short(parent, corpus, tmp_path, capsys):
    short = run_training(corpus, tmp_path / "short", steps=15, tokenizer="bpe:270", **FLAGS)
    assert_same_run(branch(parent, 12, tmp_path / "cooled", steps=15), short)


def test_without_state_it_warms_up_again_also_across_a_stop(parent, tmp_path, capsys):
    whole = branch(parent, 2 + 6, tmp_path / "whole")
    assert "no optimizer state, so the branch warms up again for 4" in capsys.readouterr().err
    shares = [a / b for a, b in zip(column(whole, "lr"), column(parent, "lr"), strict=True)]
    assert shares == [1] * 8 + [0.25, 0.5, pytest.approx(0.75)] + [1] * 13

    copy = shutil.copytree(parent, tmp_path / "copy")
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit):
        stop_at(patch, 9)
        branch(copy, 8, tmp_path / "stopped")
    shutil.rmtree(copy)  # once it has saved, it needs no parent
    assert_same_run(branch(copy, 8, tmp_path / "stopped"), whole)


def test_other_data_keeps_the_tokenizer_and_is_validated_anew(parent, tmp_path):
    (tmp_path / "new.txt").write_text(prose(500).upper(), encoding="utf-8")
    run = branch(parent, 12, tmp_path / "run", data=tmp_path / "new.txt", lr=0.001)
    assert checkpoint.load(run).tokenizer == checkpoint.load(parent).tokenizer
    assert column(run, "step") == column(parent, "step") and column(run, "lr")[12] == 0.001
    assert column(run, "val_loss")[5] > column(parent, "val_loss")[5] + 1


@pytest.mark.parametrize(
    "flags, message",
    [
        (dict(n_layer=3), "--n-layer was 2"),
        (dict(optimizer="adamw"), "--optimizer was muon"),
        (dict(batch_size=4), "--batch-size was 8"),
        (dict(add_tokens="<x>"), "the tokenizer differs"),
        (dict(steps=12), "give a larger --steps"),
    ],
)
def test_what_a_branch_cannot_do(flags, message, parent, tmp_path):
    with pytest.raises(UserError, match=message):
        branch(parent, 12, tmp_path, **flags)


def test_it_needs_a_folder_of_its_own_and_a_parent_run(parent, tmp_path):
    with pytest.raises(UserError, match="--branch was not given"):
        branch(parent, 12, parent)
    with pytest.raises(UserError, match="needs --out"):
        train.main(["--branch", str(parent)])
    shutil.copytree(parent / "step-000012", tmp_path / "step-000012")
    with pytest.raises(UserError, match="or a checkpoint in its run's folder"):
        branch(tmp_path, 12, tmp_path / "out")
