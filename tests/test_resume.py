"""What a run saves, and that it goes on from there as if it had never stopped."""

import json
import os
import re
import shutil
import signal
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from helpers import (
    assert_same_run,
    column,
    interrupted_at,
    run_training,
    small_settings,
    stop_at,
    uneven_rows,
    write_rows,
)

import checkpoint
import plan
import train
from checkpoint import RESUME
from config import PRESETS
from errors import UserError
from support import files


@pytest.mark.parametrize("steps_done", [2, 3, 4])
def test_resuming_around_an_epochs_end_is_exact(steps_done, tmp_path):
    rows = uneven_rows(tmp_path / "a.jsonl", 26)  # 24 to train on: an epoch is three steps
    flags = dict(dropout=0.2, micro_batch=2, eval_every=2)
    interrupted_at(steps_done, rows, tmp_path / "broken", **flags)
    assert max(checkpoint.checkpoints(tmp_path / "broken")) == int(steps_done)
    run_training(rows, tmp_path / "broken", **flags)
    assert_same_run(tmp_path / "broken", run_training(rows, tmp_path / "whole", **flags))


@pytest.mark.parametrize("presses, error", [(1, SystemExit), (2, KeyboardInterrupt)])
def test_ctrl_c_waits_for_a_validation_and_a_second_does_not(presses, error, corpus, tmp_path):
    def compute(model, machine):
        for _ in range(presses):
            signal.raise_signal(signal.SIGINT)
        return {"score": 1.0}

    settings = small_settings(corpus, tmp_path, eval_every=2)
    with pytest.raises(error):
        train.train(settings, plan.load_data(settings), train.Evaluation(["score"], compute))
    assert list(checkpoint.checkpoints(tmp_path)) == [2] * (presses == 1)
    assert column(tmp_path, "score") == [1] * (presses == 1)


def test_a_refused_resume_keeps_the_tokens_that_the_run_can_go_on_from(
    corpus, tmp_path, monkeypatch, capsys
):
    monkeypatch.setenv("FLATGPT_CACHE", str(tmp_path / "cache"))
    notes, run = shutil.copytree(corpus, tmp_path / "notes"), tmp_path / "run"
    interrupted_at(3, notes, run)
    tokens = Path(re.search("preparing .* in (.*)", capsys.readouterr().err)[1])
    (notes / "00.txt").write_text("an edit")
    with pytest.raises(UserError, match="data or its tokens have changed"):
        run_training(notes, run)
    assert_same_run(run_training(tokens, run), run_training(corpus, tmp_path / "whole"))
    run_training(notes, tmp_path / "anew")
    assert not tokens.exists()


@pytest.mark.parametrize("file", ["pytorch_model.bin", RESUME, "flatgpt.json", "tokenizer.json"])
def test_a_truncated_checkpoint_gives_way_to_the_one_before(file, corpus, tmp_path, capsys):
    whole = run_training(corpus, tmp_path / "whole", save_every=2, keep_state=1)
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
    assert sorted(p.parent.name for p in run.glob(f"*/{RESUME}")) == ["step-000006"]

    losses = iter([3.0, 2.0, 4.0, 5.0])
    flags = dict(steps=4, eval_every=1, save_every=0, keep=1, best="my_loss")
    settings = small_settings(corpus, tmp_path / "best", **flags)
    evaluation = train.Evaluation(
        ["my_loss"], lambda *_: {"my_loss": next(losses)}, {"my_loss": True}
    )
    run = train.train(settings, plan.load_data(settings), evaluation)
    assert list(checkpoint.checkpoints(run)) == [2, 4]
    assert checkpoint.load(run).folder.name == "step-000002"


@pytest.mark.parametrize("flags", [{}, {"keep": 3}, {"keep": 1, "keep_state": 4}])
def test_the_plan_knows_how_much_disk_a_run_takes(flags, corpus, tmp_path, monkeypatch, capsys):
    flags = flags | dict(n_embd=64, steps=12, save_every=1, optimizer="adamw")
    flush, sizes = files.flush, []

    def measure(draft):
        sizes.append(sum(path.stat().st_size for path in tmp_path.glob("run/step-*/*")))
        flush(draft)

    monkeypatch.setattr(files, "flush", measure)
    run_training(corpus, tmp_path / "run", **flags)
    planned = float(re.search(r"up to (\S+) MB of checkpoints", capsys.readouterr().err)[1])
    assert 0.95 < planned * 1e6 / max(sizes) < 1.25


def test_a_run_that_the_disk_cannot_hold_stops_at_once(corpus, tmp_path, monkeypatch):
    def disk_usage(folder):
        used = sum(path.stat().st_size for path in tmp_path.glob("step-*/*"))
        return SimpleNamespace(free=6e6 - used)

    flags = dict(n_embd=64, steps=12, save_every=1)
    monkeypatch.setattr("training.starting.shutil", SimpleNamespace(disk_usage=disk_usage))
    with pytest.raises(UserError, match="has room for 6 MB.*--keep"):
        run_training(corpus, tmp_path, **flags)
    assert not checkpoint.checkpoints(tmp_path)
    interrupted_at(6, corpus, tmp_path, keep=2, **flags)
    assert max(checkpoint.checkpoints(run_training(corpus, tmp_path, keep=2, **flags))) == 12


def test_a_save_does_not_read_all_earlier_checkpoints(corpus, tmp_path, monkeypatch):
    opened, open_file = Counter(), Path.open
    monkeypatch.setattr(
        Path, "open", lambda p, *a, **k: opened.update([p]) or open_file(p, *a, **k)
    )
    run_training(corpus, tmp_path, steps=20, save_every=1, eval_every=1)
    assert 0 < opened[tmp_path / "step-000001" / checkpoint.INFO] < 3


def test_what_may_change_on_resuming(corpus, tmp_path, capsys):
    data = shutil.copytree(corpus, tmp_path / "data")
    run = run_training(data, tmp_path / "run")
    before = (run / "run.json").read_text()
    for change, message in [
        (dict(lr=0.5), "--lr was .* and is now 0.5"),
        (dict(steps=5), "has passed step 5, and is at 6"),
        (dict(seed=1), "--seed"),
        (dict(tokenizer="bpe:260"), "--tokenizer was bytes"),
    ]:
        with pytest.raises(UserError, match=message):
            run_training(data, run, **change)
    assert (run / "run.json").read_text() == before

    moved = data.rename(tmp_path / "moved")
    run_training(moved, run, steps=44, micro_batch=3, precision="bf16", keep=3, log_every=11)
    assert column(run, "step")[:7] == [1, 2, 3, 4, 5, 6, 10] and column(run, "step")[-1] == 44
    min(moved.iterdir()).write_text("an edit")
    with pytest.raises(UserError, match="data or its tokens have changed"):
        run_training(moved, run, steps=44)


def test_another_programs_run_is_left_alone(corpus, tmp_path):
    (tmp_path / "metrics.jsonl").write_text("mine")
    with pytest.raises(UserError, match="without our run.json"):
        run_training(corpus, tmp_path)
    assert (tmp_path / "metrics.jsonl").read_text() == "mine"


def test_a_missing_key_is_an_error(corpus, tmp_path):
    path = run_training(corpus, tmp_path, steps=1) / "step-000001" / checkpoint.WEIGHTS
    torch.save({k: v for k, v in torch.load(path).items() if "ln_f.bias" not in k}, path)
    with pytest.raises(UserError, match="Missing key.*ln_f.bias"):
        checkpoint.load(tmp_path)


@pytest.mark.parametrize("file", ["pytorch_model.bin", RESUME])
def test_a_page_of_zeros_inside_a_checkpoint_is_noticed(file, corpus, tmp_path, capsys):
    flags = dict(save_every=2, keep_state=1, n_embd=64)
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
    assert "0 steps saved" in capsys.readouterr().err
    run_training(corpus, tmp_path)
    assert json.loads((tmp_path / "run.json").read_text())["settings"]["dropout"] == 0

    interrupted_at(0, corpus, tmp_path / "named", dropout=0.5)  # unless it is only named
    train.main(["--out", str(tmp_path / "named"), "--micro-batch", "2"])
    settings = json.loads((tmp_path / "named/run.json").read_text())["settings"]
    assert settings["dropout"] == 0.5 and column(tmp_path / "named", "step")[-1] == 6


def test_a_mistyped_length_is_taken_back_and_a_new_one_gets_its_intervals(corpus, tmp_path):
    def settings(run):
        return json.loads((run / "run.json").read_text())["settings"]

    run, flags = tmp_path / "run", dict(val_tokens=16)
    interrupted_at(3, corpus, run, steps=4_000_000, **flags)
    run_training(corpus, run, steps=120, **flags)
    meant = run_training(corpus, tmp_path / "meant", steps=120, **flags)
    assert settings(run) | {"out": ""} == settings(meant) | {"out": ""}
    assert column(run, "lr")[3:] == column(meant, "lr")[3:]
    interrupted_at(121, corpus, run, steps=20_000, **flags)
    assert [settings(run)[name] for name in ("save_every", "warmup_steps")] == [500, 6]
    interrupted_at(122, corpus, run, save_every=7, steps=20_000, **flags)
    interrupted_at(123, corpus, run, steps=30_000, **flags)
    assert settings(run)["save_every"] == 7


@pytest.mark.parametrize("file", ["pytorch_model.bin", "flatgpt.json"])
def test_a_damaged_best_checkpoint_is_named(file, corpus, tmp_path):
    best = checkpoint.load(run_training(corpus, tmp_path, eval_every=2)).folder
    os.truncate(best / file, 10)
    with pytest.raises(UserError, match=f"{best.name}.*name another"):
        checkpoint.load(tmp_path)


def test_the_advice_for_a_damaged_run_json_works(corpus, tmp_path):
    run = run_training(corpus, tmp_path / "run")
    os.truncate(run / "run.json", 10)
    with pytest.raises(UserError, match=f"a new --out with --init {run}"):
        run_training(corpus, run)
    run_training(corpus, tmp_path / "new", init=str(run))


@pytest.mark.parametrize("n_rows, meant", [(9, "step-000006"), (10, "step-000001")])
def test_a_few_rows_choose_no_best(n_rows, meant, tmp_path):
    def rows(name, answer):
        found = [{"prompt": str(n), "completion": answer} for n in range(n_rows)]
        return str(write_rows(tmp_path / name, found))

    losses = iter(range(6))
    flags = dict(val=[rows("b.jsonl", "b")], eval_every=1, best="my_loss")
    settings = small_settings(rows("a.jsonl", "a"), tmp_path / "run", **flags)
    evaluation = train.Evaluation(
        ["my_loss"], lambda *_: {"my_loss": next(losses)}, {"my_loss": True}
    )
    run = train.train(settings, plan.load_data(settings), evaluation)
    assert checkpoint.load(run).folder.name == meant
