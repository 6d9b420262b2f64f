"""What a run saves, and that it goes on from there as if it had never stopped."""

import json
import os
import re
import shutil
import signal
import tracemalloc

import pytest
import torch
from helpers import (
    IDS,
    assert_same_run,
    column,
    interrupted_at,
    run_training,
    small_settings,
    stop_at,
    uneven_rows,
    write_rows,
)
from scoring.validation import Validator
from support import progress

import checkpoint
import plan
import train
from config import PRESETS
from errors import UserError
from runs import RESUME, cut_log


@pytest.mark.parametrize("steps_done", [2, 3, 3.5, 4])
def test_resuming_around_an_epochs_end_is_exact(steps_done, tmp_path):
    rows = uneven_rows(tmp_path / "a.jsonl", 26)  # 24 to train on: an epoch is three steps
    flags = dict(dropout=0.2, micro_batch=2, eval_every=2)
    interrupted_at(steps_done, rows, tmp_path / "broken", **flags)
    assert max(checkpoint.checkpoints(tmp_path / "broken")) == int(steps_done)
    run_training(rows, tmp_path / "broken", **flags)
    assert_same_run(tmp_path / "broken", run_training(rows, tmp_path / "whole", **flags))


def test_a_validation_that_was_interrupted_is_made_up(corpus, tmp_path, monkeypatch):
    def stop(*_):
        raise progress.Stopped(15)

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="143"):
        patch.setattr(progress.Watch, "scoring", stop)
        run_training(corpus, tmp_path / "broken", eval_every=0)
    run_training(corpus, tmp_path / "broken", eval_every=0)
    assert_same_run(tmp_path / "broken", run_training(corpus, tmp_path / "whole", eval_every=0))


@pytest.mark.parametrize("file", ["pytorch_model.bin", RESUME, "flatgpt.json", "tokenizer.json"])
def test_a_truncated_checkpoint_gives_way_to_the_one_before(file, corpus, tmp_path, capsys):
    whole = run_training(corpus, tmp_path / "whole", save_every=2)
    broken = shutil.copytree(whole, tmp_path / "broken")
    os.truncate(broken / "step-000006" / file, 100)
    run_training(corpus, broken, save_every=2)
    assert re.search("warning: cannot resume from .*6.*\n.*at step 4", capsys.readouterr().err)
    assert_same_run(broken, whole)


def test_a_full_disk_loses_nothing(corpus, tmp_path, monkeypatch):
    save = checkpoint.save_tensors

    def full(value, path):
        save(value, type(path)("/dev/full") if "000004" in str(path) else path)

    if not os.path.exists("/dev/full"):
        pytest.skip("no /dev/full")
    with monkeypatch.context() as patch, pytest.raises(UserError, match="cannot save.*No space"):
        patch.setattr(checkpoint, "save_tensors", full)
        run_training(corpus, tmp_path / "broken", save_every=2)
    run_training(corpus, tmp_path / "broken", save_every=2)
    assert_same_run(tmp_path / "broken", run_training(corpus, tmp_path / "whole", save_every=2))


def test_what_is_saved_and_what_is_kept(corpus, tmp_path, monkeypatch):
    run = run_training(corpus, tmp_path / "last", steps=7, save_every=100, eval_every=100)
    assert list(checkpoint.checkpoints(run)) == [7]
    run = run_training(corpus, tmp_path / "all", save_every=1)
    assert len(checkpoint.checkpoints(run)) == 6
    assert sorted(p.parent.name for p in run.glob(f"*/{RESUME}")) == ["step-000005", "step-000006"]

    losses = {1: 3.0, 2: 2.0, 3: 4.0, 4: 5.0}
    monkeypatch.setattr(Validator, "metrics", lambda _, step: {"val_loss": losses[step]})
    run = run_training(corpus, tmp_path / "best", steps=4, eval_every=1, save_every=0, keep=1)
    assert list(checkpoint.checkpoints(run)) == [2, 4]
    assert checkpoint.load(run).folder.name == "step-000002"


def test_what_may_change_on_resuming(corpus, tmp_path, capsys):
    data = shutil.copytree(corpus, tmp_path / "data")
    run = run_training(data, tmp_path / "run")
    before = (run / "run.json").read_text()
    for change, message in [
        (dict(lr=0.5), "--lr was .* and is now 0.5"),
        (dict(steps=5), "--steps was 6"),
        (dict(seed=1), "--seed"),
        (dict(tokenizer="bpe:260"), "--tokenizer was bytes"),
    ]:
        with pytest.raises(UserError, match=message):
            run_training(data, run, **change)
    assert (run / "run.json").read_text() == before

    moved = data.rename(tmp_path / "moved")
    run_training(moved, run, steps=44, micro_batch=3, precision="bf16", keep=3, log_every=11)
    assert "rate jumps" in capsys.readouterr().err
    assert column(run, "step")[:7] == [1, 2, 3, 4, 5, 6, 10] and column(run, "step")[-1] == 44
    (moved / "new.txt").write_text("more")
    with pytest.raises(UserError, match="data or its tokens have changed"):
        run_training(moved, run, steps=44)


def test_another_programs_run_is_left_alone(corpus, tmp_path):
    (tmp_path / "metrics.jsonl").write_text("mine")
    with pytest.raises(UserError, match="another program's run"):
        run_training(corpus, tmp_path)
    assert (tmp_path / "metrics.jsonl").read_text() == "mine"


def test_a_missing_key_is_an_error(corpus, tmp_path):
    path = run_training(corpus, tmp_path, steps=1) / "step-000001" / checkpoint.WEIGHTS
    torch.save({k: v for k, v in torch.load(path).items() if "ln_f.bias" not in k}, path)
    with pytest.raises(UserError, match="no weights for: ln_f.bias"):
        checkpoint.load(tmp_path)


@pytest.mark.parametrize("file", ["pytorch_model.bin", RESUME])
def test_a_page_of_zeros_inside_a_checkpoint_is_noticed(file, corpus, tmp_path, capsys):
    flags = dict(save_every=2, n_embd=64)
    whole = run_training(corpus, tmp_path / "whole", **flags)
    broken = shutil.copytree(whole, tmp_path / "broken")
    with (broken / "step-000006" / file).open("r+b") as handle:
        handle.seek(40_000)
        handle.write(bytes(4096))
    run_training(corpus, broken, **flags)
    assert "at step 4" in capsys.readouterr().err
    assert_same_run(broken, whole)
    [aside] = broken.glob("step-000006.damaged-*")
    assert (aside / file).is_file()


@pytest.mark.parametrize("length", [{"steps": 6}, {"epochs": 0.15}])
def test_out_alone_resumes_whatever_the_defaults_have_become(length, corpus, tmp_path, monkeypatch):
    flags = dict(curriculum="hybrid", extra_epochs=0.05, tokenizer="bpe:270", seed=3, **length)
    whole = run_training(corpus, tmp_path / "whole", **flags)
    interrupted_at(3, corpus, tmp_path / "run", **flags)
    changed = dict(n_inner=7, schedule="cosine", weight_decay=0.5, tokens_per_parameter=9.0)
    monkeypatch.setitem(PRESETS, "tiny", PRESETS["tiny"] | changed)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit):
        stop_at(patch, 5)
        train.main(["--out", str(tmp_path / "run")])
    run_training(corpus, tmp_path / "run", **flags)  # and so does the first command
    assert_same_run(tmp_path / "run", whole)
    with pytest.raises(UserError, match="holds a different run"):
        train.main(
            ["--out", str(tmp_path / "run"), "--preset", "shakespeare", "--data", str(corpus)]
        )


def test_a_run_that_saved_nothing_binds_no_later_command(corpus, tmp_path, capsys):
    interrupted_at(0, corpus, tmp_path, dropout=0.5)
    assert "no checkpoint" in capsys.readouterr().err
    run_training(corpus, tmp_path)
    assert json.loads((tmp_path / "run.json").read_text())["settings"]["dropout"] == 0

    interrupted_at(0, corpus, tmp_path / "named", dropout=0.5)  # unless it is only named
    train.main(["--out", str(tmp_path / "named"), "--micro-batch", "2"])
    assert (
        "--dropout 0.5" in capsys.readouterr().err and column(tmp_path / "named", "step")[-1] == 6
    )


def test_a_long_log_is_cut_without_holding_it(tmp_path):
    path = write_rows(tmp_path / "metrics.jsonl", [{"step": n} for n in range(1, 30_000)])
    tracemalloc.start()
    cut_log(path, 29_000)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert column(path, "step") == list(range(1, 29_000)) and peak < 100_000


def test_ctrl_c_ends_a_recipes_evaluation_and_saves(corpus, tmp_path):
    def compute(model, machine):
        os.kill(os.getpid(), signal.SIGINT)
        model(IDS)
        pytest.fail("the evaluation went on")

    settings = small_settings(corpus, tmp_path)
    with pytest.raises(SystemExit, match="130"):
        train.train(settings, plan.load_data(settings), train.Evaluation([], compute))
    assert list(checkpoint.checkpoints(tmp_path)) == [6]
