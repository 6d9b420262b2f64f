"""What a run tells its user and the trackers."""

import importlib.util
import re
import shutil
import sys

import pytest
from helpers import (
    assert_same_run,
    column,
    interrupted_at,
    run_training,
)

from formats.run_files import read_run
from training import progress


def test_the_line_moves_within_a_step(corpus, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(progress.Progress, "is_due", lambda _: True)
    run_training(corpus, tmp_path, steps=1, micro_batch=2)
    lines = re.findall(r"step 0/1  loss (\S+)  \S+ tokens/s  \d+ s left", capsys.readouterr().err)
    assert lines and all(5 < float(loss) < 6 for loss in lines)


def test_samples_and_the_plot_come_as_it_validates_and_change_nothing(
    corpus, tmp_path, monkeypatch, capsys
):
    pytest.importorskip("matplotlib")
    flags = dict(eval_every=2, dropout=0.1)
    monkeypatch.setattr(progress, "PAUSE", 1e6)
    quiet = run_training(corpus, tmp_path / "quiet", **flags)
    assert not re.search("val_loss.*\n  ", capsys.readouterr().err)
    monkeypatch.setattr(progress, "PAUSE", 0)
    monkeypatch.setattr(progress, "find_spec", importlib.util.find_spec)
    interrupted_at(3, corpus, tmp_path / "run", **flags)
    early = (tmp_path / "run/loss.png").read_bytes()
    assert_same_run(run_training(corpus, tmp_path / "run", **flags), quiet)
    assert early.startswith(b"\x89PNG") and early != (tmp_path / "run/loss.png").read_bytes()
    assert len(re.findall("val_loss.*\n  ['\"].{8}", capsys.readouterr().err)) == 3


def test_tensorboard_gets_the_logged_losses(corpus, tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    run = run_training(corpus, tmp_path, track="tensorboard")
    written = events.EventAccumulator(str(run / "tensorboard")).Reload().Scalars("loss")
    assert [event.value for event in written] == pytest.approx(column(run, "loss"))


def test_wandb_gets_a_run(corpus, tmp_path, monkeypatch):
    pytest.importorskip("wandb")
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    run = run_training(corpus, tmp_path, track="wandb")
    sys.modules["wandb"].teardown()
    assert b"val_bits_per_byte" in next(run.glob("wandb/offline-*/*.wandb")).read_bytes()


def test_a_new_run_in_an_old_folder_is_another_to_the_trackers(corpus, tmp_path):
    first, resumed = (read_run(run_training(corpus, tmp_path / "run", steps=n)) for n in (1, 2))
    shutil.rmtree(tmp_path / "run")
    anew = read_run(run_training(corpus, tmp_path / "run", steps=1))
    assert first["id"] == resumed["id"] != anew["id"]
