"""What a run tells its user and the trackers."""

import sys

import pytest
from helpers import (
    CPU,
    column,
    run_training,
)

from devices import Machine
from support import progress


def test_a_run_of_days_says_so_within_its_first_step(monkeypatch, capsys):
    now = [0.0]
    monkeypatch.setattr(progress.time, "monotonic", lambda: now[0])
    watcher = progress.Watch(10_000, Machine(CPU).gather)
    for part in range(3):
        watcher.training(part / 16, 16384)
        now[0] += 5
    err = capsys.readouterr().err
    assert "about 9.3 days" in err and "--preset tiny" in err and "205 tokens/s" in err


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
