"""One step, and the loop around it."""

import json
import math
from dataclasses import replace

import pytest
import torch
from helpers import (
    CPU,
    arguments,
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
import plan
from data import Example, Listed
from devices import Machine
from errors import UserError
from runs import RESUME
from train import Trainer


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
            uneven_rows(tmp_path / "a.jsonl"), micro_batch=micro_batch, experts=experts, clip=0.0
        )
        trainer = trainer_for(settings)
        trainer.optimizer.step = lambda: None  # so that the gradients stay those of these weights
        trainer.advance()
        found.append(
            (torch.tensor(trainer.measure()["loss"]), [p.grad for p in trainer.model.parameters()])
        )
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
    trainer.advance()
    assert (trainer.measure()["loss"], trainer.measure()["grad_norm"]) == (0, 0)


def test_validation_is_free_of_dropout_and_smoothing(corpus):
    trainer = trainer_for(small_settings(corpus, dropout=0.5, label_smoothing=0.3))
    plain = trainer_for(small_settings(corpus))
    assert (
        trainer.validator.metrics(0) == trainer.validator.metrics(0) == plain.validator.metrics(0)
    )
    assert trainer.model.training


def test_fp16_skips_an_overflow_and_remembers_the_scale(corpus, tmp_path):
    trainer = trainer_for(small_settings(corpus), machine=Machine(CPU, "fp16"))
    trainer.scaler = torch.amp.GradScaler("cpu", init_scale=64)
    exact = trainer_for(small_settings(corpus))
    trainer.advance()
    exact.advance()
    assert trainer.measure()["grad_norm"] == pytest.approx(exact.measure()["grad_norm"], rel=0.01)
    before = {name: p.clone() for name, p in trainer.model.state_dict().items()}
    trainer.model.ln_f.bias.register_hook(lambda grad: grad + math.inf)
    trainer.advance()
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
    advance = Trainer.advance

    def poisoned(self):
        if self.step == 4:
            self.model.ln_f.bias.data[0] = math.nan
        advance(self)

    monkeypatch.setattr(Trainer, "advance", poisoned)
    with pytest.raises(UserError, match="not finite at step [5-7]"):
        run_training(corpus, tmp_path, steps=50, save_every=2, keep=1, precision=precision)
    assert list(checkpoint.checkpoints(tmp_path)) == [2, 4]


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


def test_sinusoids_look_alike_from_every_position_and_change_nothing_else(corpus):
    data = plan.load_data(small_settings(corpus))
    usual, waves = (
        plan.build_model(small_settings(corpus, positions=kind), data).state_dict()
        for kind in ("random", "sinusoids")
    )
    noise, wpe = usual.pop("wpe.weight"), waves.pop("wpe.weight")
    likeness = wpe @ wpe.T
    torch.testing.assert_close(likeness[1:, 1:], likeness[:-1, :-1])
    assert likeness[0].argmax() == 0 and 0.98 < wpe.norm() / noise.norm() < 1.02
    torch.testing.assert_close(usual, waves)
