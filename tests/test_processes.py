"""Real processes: several ranks, signals, and being killed."""

import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from helpers import (
    ROOT,
    arguments,
    assert_same_run,
    column,
    finish,
    interrupted_at,
    run_training,
    small_flags,
    start,
    start_training,
    uneven_rows,
    wait_for,
)

import checkpoint
from errors import UserError


@pytest.mark.parametrize(
    "ranks, flags",
    [
        # Where an expert's gradient is as small as AdamW's eps, rounding counts lr / eps times.
        (2, dict(batch_size=7, experts=8, lr=0.002, curriculum="hybrid", difficulty="loss")),
        (3, dict(batch_size=2, optimizer="adamw", val_tokens=14)),  # fewer rows than ranks
    ],
)
def test_ranks_train_to_the_same_weights(ranks, flags, tmp_path):
    rows = uneven_rows(tmp_path / "a.jsonl")  # not yet prepared, so the ranks race for it
    out, err = finish(start_training(rows, tmp_path / "many", ranks, micro_batch=2, **flags))
    assert err.count("parameters") == 1 and len(out) < 40
    assert_same_run(tmp_path / "many", run_training(rows, tmp_path / "one", **flags), 5e-5)


def test_sharded_ranks_match_one_process_and_resume_either_way(tmp_path):
    rows = uneven_rows(tmp_path / "a.jsonl")
    flags = dict(batch_size=5, experts=3, eval_every=3, save_every=2, keep_state=1)
    whole = run_training(rows, tmp_path / "one", **flags)
    run = tmp_path / "many"
    interrupted_at(2, rows, run, **flags)
    sharded = dict(shard=True, activation_checkpointing=True, micro_batch=2)
    finish(start_training(rows, run, 2, **sharded, **flags))
    assert_same_run(run, whole, 5e-5)
    (run / "step-000006").rename(tmp_path / "aside")
    run_training(rows, run, **flags)
    assert_same_run(run, whole, 5e-5)


def test_sigkill_at_random_moments_changes_no_bit(corpus, tmp_path):
    flags = dict(steps=40, dropout=0.1, micro_batch=4, save_every=1, keep=2)
    run, rng = tmp_path / "killed", random.Random(0)
    for kill in range(2):
        process = start_training(corpus, run, **flags)
        reached = max(checkpoint.checkpoints(run), default=0) if run.exists() else 0
        wait_for(
            lambda r=reached: run.exists() and max([0, *checkpoint.checkpoints(run)]) > r, process
        )
        if kill % 2:  # in the middle of a save
            wait_for(lambda: any(run.glob("*.partial")), process)
        time.sleep(rng.uniform(0, 0.003 if kill % 2 else 0.05))
        process.kill()
        finish(process, status=-signal.SIGKILL)
    run_training(corpus, run, **flags)
    assert_same_run(run, run_training(corpus, tmp_path / "whole", **flags))


@pytest.mark.parametrize("ranks, number, status", [(1, signal.SIGINT, 130), (2, signal.SIGTERM, 1)])
def test_a_signal_saves_the_last_step_and_one_rank_resumes(ranks, number, status, corpus, tmp_path):
    flags = dict(
        steps=10**6, eval_every=0, schedule="constant", warmup_steps=0, optimizer="adamw", lr=1e-3
    )
    run = tmp_path / "stopped"
    process = start_training(corpus, run, ranks, **flags)
    wait_for(lambda: (run / "metrics.jsonl").exists() and len(column(run, "step")) > 2, process)
    with pytest.raises(UserError, match="another process"):
        run_training(corpus, run, **flags)
    process.send_signal(number)
    _, err = finish(process, status)
    [step] = checkpoint.checkpoints(run)
    assert f"stopped with {step} steps saved" in err and step == column(run, "step")[-1]
    interrupted_at(step + 2, corpus, run, **flags)
    interrupted_at(step + 2, corpus, tmp_path / "whole", **flags)
    assert_same_run(run, tmp_path / "whole", 5e-5)


@pytest.mark.skipif(not os.path.exists("/proc/self/task"), reason="finds the ranks in /proc")
def test_a_rank_that_dies_ends_the_job_and_loses_nothing(corpus, tmp_path):
    flags = dict(steps=10**6, eval_every=0, save_every=2, keep=2, optimizer="adamw", lr=1e-3)
    flags |= dict(schedule="constant", warmup_steps=0)
    run = tmp_path / "run"
    process = start_training(corpus, run, 2, **flags)
    wait_for(lambda: run.exists() and checkpoint.checkpoints(run), process)
    ranks = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
    os.kill(int(ranks[-1]), signal.SIGKILL)
    _, err = finish(process, status=1)
    assert "[rank0]: Traceback" not in err
    step = max(checkpoint.checkpoints(run)) + 1
    for folder in run, tmp_path / "whole":
        interrupted_at(step, corpus, folder, **flags)
    assert_same_run(run, tmp_path / "whole", 1e-3)


DIES_ONCE = """
import os, signal, data, train

def examples(sampler, step, rank, world, examples=data.Sampler.examples):
    if (step, rank, os.environ["TORCHELASTIC_RESTART_COUNT"]) == (3, 1, "0"):
        os.kill(os.getpid(), signal.SIGKILL)
    return examples(sampler, step, rank, world)

data.Sampler.examples = examples
train.run_command(train.main)
"""


def test_torchrun_restarts_a_job_whose_rank_has_died(corpus, tmp_path):
    (tmp_path / "dies.py").write_text(DIES_ONCE)
    words = arguments(small_flags(corpus, tmp_path / "run", save_every=2))
    _, err = finish(start("--max-restarts=1", tmp_path / "dies.py", *words, ranks=2))
    assert "at step 2, with its settings" in err
    assert_same_run(tmp_path / "run", run_training(corpus, tmp_path / "one", save_every=2), 5e-5)


@pytest.mark.parametrize("nohup, status", [([], 129), (["nohup"], 143)])
def test_a_closed_terminal_saves_the_run_and_nohup_goes_on(nohup, status, corpus, tmp_path):
    terminal, inside = pytest.importorskip("pty").openpty()
    run = tmp_path / "run"
    words = arguments(small_flags(corpus, run, steps=10**6, eval_every=0))
    command = [*nohup, sys.executable, ROOT / "train.py", *words]
    process = subprocess.Popen(command, preexec_fn=lambda: os.login_tty(inside))
    os.close(inside)
    wait_for(lambda: (run / "metrics.jsonl").exists() and len(column(run, "step")) > 2, process)
    os.close(terminal)
    if nohup:
        reached = len(column(run, "step"))
        wait_for(lambda: len(column(run, "step")) > reached + 5, process)
        process.terminate()
    assert process.wait(300) == status
    assert list(checkpoint.checkpoints(run)) == column(run, "step")[-1:]


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("sharded", [{}, {"shard": True}])
def test_two_gpus_match_one(sharded, corpus, tmp_path):
    flags = dict(device="cuda", precision="fp32", optimizer="adamw")
    finish(start_training(corpus, tmp_path / "two", 2, **sharded, **flags))
    assert_same_run(tmp_path / "two", run_training(corpus, tmp_path / "one", **flags), 5e-3)


def test_a_run_outlives_the_reader_of_its_log(corpus, tmp_path):
    process = start_training(corpus, tmp_path)
    process.stderr.close()
    assert process.wait(120) == 0 and list(checkpoint.checkpoints(tmp_path)) == [6]
    process.stdout.close()


def test_sharded_ranks_in_bf16_match_one_process(tmp_path):
    rows, flags = uneven_rows(tmp_path / "a.jsonl"), dict(experts=3, precision="bf16", steps=3)
    finish(start_training(rows, tmp_path / "two", ranks=2, shard=True, **flags))
    one = run_training(rows, tmp_path / "one", **flags)
    assert column(tmp_path / "two", "loss") == pytest.approx(column(one, "loss"), abs=0.02)
