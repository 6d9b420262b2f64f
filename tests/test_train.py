import json
import math
import os
import re
import shutil
import sys
from dataclasses import replace

import pytest
import torch
from helpers import (
    CPU,
    arguments,
    assert_same_run,
    column,
    finish,
    last_weights,
    run_training,
    small_flags,
    small_settings,
    start,
    trainer_for,
    uneven_rows,
)

import checkpoint
import devices
import plan
import train
import watch
from config import Settings, make_settings
from data import Example, Listed
from devices import Machine
from errors import UserError
from flags import flag_name, flag_values
from model import GPT
from runs import RESUME
from train import Trainer


def stop_at(monkeypatch, steps_done):
    """Act as if Ctrl-C came when this much was done."""
    training = watch.Watch.training

    def interrupted(self, done, tokens):
        self._signal = 2 if done >= steps_done else 0
        training(self, done, tokens)

    monkeypatch.setattr(watch.Watch, "training", interrupted)


def interrupted_at(steps_done, data, out, **flags):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit, match="130"):
        stop_at(patch, steps_done)
        run_training(data, out, **flags)


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_the_loss_falls(optimizer, precision, corpus, tmp_path, device):
    flags = dict(optimizer=optimizer, precision=precision, device=device.type, compile=False)
    run = run_training(corpus, tmp_path, steps=40, lr=0.025, **flags)
    assert column(run, "loss")[0] == pytest.approx(math.log(257), abs=0.3)
    assert column(run, "val_loss")[-1] < 2.8


@pytest.mark.parametrize("experts", [0, 4])
def test_micro_batches_give_the_whole_batchs_gradient(experts, tmp_path):
    found = []
    for micro_batch in 8, 3, 1:
        settings = small_settings(
            uneven_rows(tmp_path / "a.jsonl"), micro_batch=micro_batch, experts=experts
        )
        trainer = trainer_for(settings)
        sums = trainer.accumulate(trainer.load(0), 0)
        found.append((sums, [p.grad for p in trainer.model.parameters()]))
    torch.testing.assert_close(found[0], found[1])
    torch.testing.assert_close(found[0], found[2])
    if not experts:  # and that gradient is plain cross-entropy's, as a mean over the targets
        trainer.model.zero_grad()
        losses = []
        for example in trainer.order.examples(0):
            ids = torch.tensor(example.ids)
            each = torch.nn.functional.cross_entropy(
                trainer.model(ids[None, :-1])[0], ids[1:], reduction="none"
            )
            losses.append(each[example.is_target[1:]])
        torch.cat(losses).mean().backward()
        torch.testing.assert_close(found[0][1], [p.grad for p in trainer.model.parameters()])


def test_a_step_without_targets_is_finite(corpus):
    settings = small_settings(corpus)
    data = replace(
        plan.load_data(settings), train=[Listed([Example.of([1, 2, 3], first_target=9)])]
    )
    trainer = trainer_for(settings, data)
    row = trainer.step(trainer.restore(None))
    assert (row["loss"], row["grad_norm"]) == (0, 0)


def test_validation_is_free_of_dropout_and_smoothing(corpus):
    trainer = trainer_for(small_settings(corpus, dropout=0.5, label_smoothing=0.3))
    plain = trainer_for(small_settings(corpus))
    assert trainer.validate(0, None) == trainer.validate(0, None) == plain.validate(0, None)
    assert trainer.model.training


def test_fp16_skips_an_overflow_and_remembers_the_scale(corpus, tmp_path):
    trainer = trainer_for(small_settings(corpus), machine=Machine(CPU, "fp16"))
    trainer.scaler = torch.amp.GradScaler("cpu", init_scale=64)
    exact = trainer_for(small_settings(corpus))
    row, expected = trainer.step(trainer.restore(None)), exact.step(exact.restore(None))
    assert row["grad_norm"] == pytest.approx(expected["grad_norm"], rel=0.01)
    before = {name: p.clone() for name, p in trainer.model.state_dict().items()}
    trainer.model.ln_f.bias.register_hook(lambda grad: grad + math.inf)
    trainer.step(row)
    torch.testing.assert_close(trainer.model.state_dict(), before, rtol=0, atol=0)
    assert trainer.scaler.get_scale() == 32

    run = run_training(corpus, tmp_path, precision="fp16", steps=2)
    state = torch.load(run / "step-000002" / RESUME)
    state["scaler"]["scale"] = 8.0
    torch.save(state, run / "step-000002" / RESUME)
    run_training(corpus, tmp_path, precision="fp16", steps=3)
    assert torch.load(run / "step-000003" / RESUME)["scaler"]["scale"] == 8


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_nan_stops_the_run_and_spares_the_checkpoints(precision, corpus, tmp_path, monkeypatch):
    step = Trainer.step

    def poisoned(self, row):
        if row["step"] == 4:
            self.model.ln_f.bias.data[0] = math.nan
        return step(self, row)

    monkeypatch.setattr(Trainer, "step", poisoned)
    with pytest.raises(UserError, match="not finite at step [5-7]"):
        run_training(corpus, tmp_path, steps=50, save_every=2, keep=1, precision=precision)
    assert list(checkpoint.checkpoints(tmp_path)) == [2, 4]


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
        raise watch.Stopped(15)

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="143"):
        patch.setattr(watch.Watch, "scoring", stop)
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
    monkeypatch.setattr(Trainer, "validate", lambda _, step, __: {"val_loss": losses[step]})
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


@pytest.mark.skipif(not shutil.which("c++"), reason="torch.compile needs a compiler")
@pytest.mark.skipif(" " in torch.__file__, reason="torch.compile cannot link from such a path")
def test_compiled_trains_as_eager_does(tmp_path, device):
    flags = dict(
        experts=3, n_layer=1, steps=3, optimizer="adamw", device=device.type, precision="fp32"
    )
    (tmp_path / "a.txt").write_text("the cat sat on the mat. " * 40)
    runs = [
        run_training(tmp_path / "a.txt", tmp_path / str(c), compile=c, **flags)
        for c in (False, True)
    ]
    assert_same_run(*runs, tolerance=1e-3)


def test_a_missing_compiler_names_the_flag(corpus, tmp_path):
    words = arguments(small_flags(corpus, tmp_path / "run", compile=True, n_layer=1))
    env = {"CXX": "no-such-compiler", "TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    _, err = finish(start("train.py", *words, env=env), status=1)
    assert err.endswith("give --no-compile\n") and "Traceback" not in err


def test_out_of_memory_names_the_micro_batch(corpus, tmp_path, monkeypatch):
    monkeypatch.setattr(GPT, "forward", lambda *_, **__: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(UserError, match="--micro-batch below 8"):
        run_training(corpus, tmp_path)


@pytest.mark.parametrize("native, precision", [(True, "bf16"), (False, "fp16")])
def test_precision_follows_the_gpu(native, precision, monkeypatch):
    def supported(including_emulation=True):
        return native or including_emulation

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", supported)
    assert devices.choose_machine() == Machine(torch.device("cuda:0"), precision)


def test_mps_gets_fp32_and_no_compiling(corpus, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    machine, settings = devices.choose_machine(), small_settings(corpus)
    data = plan.load_data(settings)
    assert (machine.device.type, machine.precision) == ("mps", "fp32")
    assert not plan.complete(settings, data, plan.build_model(settings, data), machine).compile


def test_a_run_of_days_says_so_within_its_first_step(monkeypatch, capsys):
    now = [0.0]
    monkeypatch.setattr(watch.time, "monotonic", lambda: now[0])
    watcher = watch.Watch(10_000, Machine(CPU))
    for part in range(3):
        watcher.training(part / 16, 16384)
        now[0] += 5
    err = capsys.readouterr().err
    assert "about 9.3 days" in err and "--preset tiny" in err and "205 tokens/s" in err


@pytest.mark.parametrize(
    "flags, message",
    [
        (dict(steps=0), "--steps must be"),
        (dict(lr=math.nan), "--lr must be"),
        (dict(dropout=1.0), "--dropout must be below 1"),
        (dict(n_head=3), "multiple of --n-head"),
        (dict(weights=[1, 2]), "one number for each"),
        (dict(device="tpu"), "--device tpu"),
        (dict(preset="huge"), "choose from tiny"),
        (dict(encoding="klingon"), "--encoding"),
        (dict(val=["missing.txt"]), "missing.txt: no such file"),
        (dict(best="nothing"), "--best nothing is not among val_loss"),
    ],
)
def test_mistakes_name_their_flag(flags, message, corpus, tmp_path):
    with pytest.raises(UserError, match=message):
        run_training(corpus, tmp_path, **flags)
    assert not os.listdir(tmp_path)


def test_help_has_every_flag(capsys):
    with pytest.raises(SystemExit):
        train.main(["--help"])
    text = capsys.readouterr().out
    assert all(flag_name(name) in text for name in flag_values(Settings())) and "optimizer:" in text


def test_fine_tuning_defaults_lie_over_the_preset():
    settings = make_settings(init="some/model", preset="gpt2_124m")
    assert (settings.optimizer, settings.lr) == ("adamw", 1e-4)


def test_the_core_runs_without_any_extra(corpus, tmp_path):
    """Any import of an extra's library fails in this process, as if it were not installed."""
    extras = ["transformers", "huggingface_hub", "safetensors", "datasets", "pyarrow", "matplotlib"]
    (tmp_path / "sitecustomize.py").write_text(
        f"import sys; sys.modules.update(dict.fromkeys({extras}))"
    )
    env = {"PYTHONPATH": str(tmp_path)}
    words = arguments(small_flags(corpus, tmp_path / "run", tokenizer="bpe:280"))
    out, err = finish(start("train.py", *words, env=env))
    assert out.strip() and "parameters" in err and "sample.py" in err and "\r" not in err
    assert json.loads((tmp_path / "run" / "run.json").read_text())["format"] == 1
    assert last_weights(tmp_path / "run")["wte.weight"].shape == (280, 16)
    _, err = finish(start("sample.py", "owner/name", env=env), status=1)
    assert err.count("\n") == 1 and "pip install '.[hub]'" in err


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
