"""One step, and the loop around it."""

import json
import math
from dataclasses import replace
from functools import partial
from itertools import count

import pytest
import torch
from helpers import (
    CPU,
    arguments,
    column,
    finish,
    flat,
    last_model,
    last_weights,
    random_model,
    run_training,
    save,
    small_flags,
    small_settings,
    start,
    uneven_rows,
)

import checkpoint
import plan
import train
from batches import collate
from checkpoint import RESUME
from data import Example, Listed, Sampler
from errors import UserError
from model import GPT


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_the_loss_falls(optimizer, precision, corpus, tmp_path, device):
    flags = dict(optimizer=optimizer, precision=precision, device=device.type, compile=False)
    run = run_training(corpus, tmp_path, steps=40, lr=0.025, **flags)
    assert column(run, "loss")[0] == pytest.approx(math.log(257), abs=0.3)
    assert column(run, "val_loss")[-1] < 2.8


@pytest.fixture
def descending(monkeypatch, tmp_path):
    """Trains one step of plain gradient descent, so that the weights' move is the gradient."""
    monkeypatch.setattr(train, "make_optimizer", lambda m, *_: torch.optim.SGD(m.parameters(), 1))

    def descending(start, rows, **flags):
        folder = tmp_path / str(flags)
        save(folder / "start", start)
        run = run_training(rows, folder / "run", init=str(folder / "start"), steps=1, **flags)
        return run, {n: w - last_weights(run)[n] for n, w in start.state_dict().items()}

    return descending


@pytest.mark.parametrize("experts", [0, 4])
def test_micro_batches_give_the_whole_batchs_gradient(experts, descending, tmp_path):
    model, rows = random_model(experts=experts), uneven_rows(tmp_path / "a.jsonl")
    examples = Sampler(plan.load_data(small_settings(rows)).train, 8).examples(0)
    batch = collate(examples, CPU)
    losses = model(*batch)
    losses.mean.backward()
    logits = model(batch.ids).flatten(0, 1)[batch.targets.positions]
    plain = torch.nn.functional.cross_entropy(logits, batch.targets.ids).item()
    for micro_batch in 8, 3, 1:
        run, gradient = descending(model, rows, micro_batch=micro_batch, clip=0.0)
        torch.testing.assert_close(gradient, {n: w.grad for n, w in model.named_parameters()})
        assert column(run, "loss") == [pytest.approx(plain)]


@pytest.mark.parametrize("chunked", [True, False])
def test_a_step_without_targets_is_finite(chunked, corpus, tmp_path, monkeypatch):
    settings = small_settings(corpus, tmp_path, shortcuts=chunked)
    nothing = Example.of([1, 2, 3], first_target=9)
    train.train(settings, replace(plan.load_data(settings), train=[Listed([nothing])]))
    assert column(tmp_path, "loss") == column(tmp_path, "grad_norm") == [0] * 6


def test_validation_is_free_of_dropout_and_smoothing_and_changes_no_step(corpus, tmp_path):
    flags = dict(dropout=0.5, label_smoothing=0.3, val_tokens=10**6)
    often = run_training(corpus, tmp_path / "often", eval_every=1, **flags)
    once = run_training(corpus, tmp_path / "once", eval_every=0, **flags)
    assert column(often, "loss") == column(once, "loss")
    batch = collate(flat(plan.load_data(small_settings(corpus)).val), CPU)
    assert column(once, "val_loss") == [pytest.approx(last_model(once)(*batch).mean.item())]


def test_fp16_clips_the_true_gradient_skips_an_overflow_and_remembers_the_scale(
    descending, corpus, tmp_path, monkeypatch
):
    model = random_model()
    monkeypatch.setattr(torch.amp, "GradScaler", partial(torch.amp.GradScaler, init_scale=64))
    _, exact = descending(model, corpus, clip=0.01)
    _, rough = descending(model, corpus, clip=0.01, precision="fp16")
    torch.testing.assert_close(rough, exact, atol=2e-5, rtol=0)

    monkeypatch.setattr(torch.amp, "GradScaler", partial(torch.amp.GradScaler, init_scale=2**40))
    run, skipped = descending(model, corpus, precision="fp16")
    assert not any(moved.any() for moved in skipped.values())
    train.main(["--out", str(run), "--steps", "2"])
    assert torch.load(run / "step-000002" / RESUME)["scaler"]["scale"] == 2**38


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_nan_stops_the_run_and_spares_the_checkpoints(precision, corpus, tmp_path, monkeypatch):
    forward, steps = GPT.forward, count()

    def poisoned(model, *batch, **named):
        if model.training and next(steps) == 4:
            model.ln_f.bias.data[0] = math.nan
        return forward(model, *batch, **named)

    monkeypatch.setattr(GPT, "forward", poisoned)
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
    assert "loss.png" in err.splitlines()[-1] and "'.[plot]'" in err
    assert json.loads((tmp_path / "run" / "run.json").read_text())["format"] == 3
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
