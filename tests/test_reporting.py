"""What a run tells its user and the trackers."""

import shutil
import sys

import pytest
import torch
from helpers import (
    CPU,
    column,
    run_training,
    small_settings,
    trainer_for,
)
from support import progress
from support.announce import announce

import runs
from devices import Machine


def test_a_run_of_days_says_so_within_its_first_step(monkeypatch, capsys):
    now = [0.0]
    monkeypatch.setattr(progress.time, "monotonic", lambda: now[0])
    watcher = progress.Watch(10_000, Machine(CPU).gather, peak=lambda: 410)
    for part in range(3):
        sums = {"loss": torch.tensor(9.0), "targets": torch.tensor(2)} if part else {}
        watcher.training(part / 16, 16384, sums)
        now[0] += 5
    err = capsys.readouterr().err
    assert "about 9.3 days" in err and "--preset tiny" in err and "205 tokens/s" in err
    assert "step 0/10000  loss 4.500" in err and "50% of peak" in err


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


def test_a_new_run_in_an_old_folder_gets_new_curves(corpus, tmp_path, monkeypatch):
    ids, open_tracker = [], runs.open_tracker
    monkeypatch.setattr(runs, "open_tracker", lambda *a: ids.append(a[1]) or open_tracker(*a))
    run_training(corpus, tmp_path / "run")
    shutil.rmtree(run_training(corpus, tmp_path / "run", steps=7))
    run_training(corpus, tmp_path / "run")
    assert ids[0] == ids[1] != ids[2]


@pytest.mark.parametrize("lr, warned", [(0.01, False), (100.0, True)])
def test_a_run_that_ends_far_above_its_start_says_so(lr, warned, corpus, tmp_path, capsys):
    run_training(corpus, tmp_path, lr=lr)
    assert ("far above its start" in capsys.readouterr().err) == warned


def test_the_plan_says_when_each_gpu_gets_little(corpus, capsys):
    trainer = trainer_for(small_settings(corpus, batch_size=16))
    announce(
        trainer.plan, trainer.validator.data, trainer.model, torch.device("cuda"), torch.bfloat16, 8
    )
    err = capsys.readouterr().err
    assert "each with 2 of a step's sequences" in err and "only 32 tokens a step" in err
