"""Flags, presets, and what is left open."""

import math
import os
import re
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import (
    BYTES,
    CPU,
    arguments,
    prose,
    run_training,
    saved,
)

import plan
import train
from config import PRESETS, Settings, make_settings
from data import Data, Stream, Windows
from devices import Machine, parameter_counts
from errors import UserError
from model import GPT
from support.flags import flag_name, flag_values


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
    assert all(flag_name(name) in text for name in flag_values(Settings()))
    first = text.split("what most runs need:")[1].split("\n\n")[0]
    assert len(re.findall("^  --", first, re.MULTILINE)) == 12 and "--data" in first
    assert text.index(first) < text.index("--encoding")


def test_fine_tuning_defaults_lie_over_the_preset():
    settings = make_settings(init="some/model", preset="gpt2_124m")
    assert (settings.optimizer, settings.lr) == ("adamw", 1e-4)


def test_values_given_in_python_are_kept(corpus, tmp_path):
    def planned(settings):
        data = plan.load_data(settings)
        return plan.make_plan(settings, data, plan.build_model(settings, data), Machine(CPU))

    shape = dict(data=(str(corpus),), tokenizer="bytes", n_layer=1, n_head=2, n_embd=16, context=16)
    assert (Settings().steps, Settings().lr, Settings().batch_size) == (None, None, None)
    direct = planned(Settings(**shape, steps=500, warmup_steps=0, eval_every=0))
    assert (direct.steps, direct.warmup_steps, direct.eval_every) == (500, 0, 0)
    replaced = planned(replace(make_settings(**shape), lr=0.125, batch_size=3))
    assert (replaced.lr, replaced.batch_size) == (0.125, 3)


def test_each_layer_of_settings_lies_over_the_one_before(corpus, tmp_path):
    presets = {"mine": dict(n_layer=7, lr=0.5, weight_decay=0.3, clip=2.0, seed=1)}
    saved(tmp_path / "base")
    flags = dict(init=str(tmp_path / "base"), out=str(tmp_path / "run"), data=[str(corpus)])
    new = make_settings(presets, **flags, steps=2, muon_lr=0.25, clip=3.0)
    train.train(new, plan.load_data(new))
    s = make_settings({"mine": {}}, out=flags["out"], seed=9)
    assert s.label_smoothing == 0 and s.weight_decay == 0.3  # the default; the preset
    assert (s.n_layer, s.lr) == (2, 1e-4)  # --init
    assert (s.muon_lr, s.clip, s.seed) == (0.25, 3.0, 9)  # the run; this command


def test_a_stored_run_that_is_not_named_binds_only_its_own_data(corpus, tmp_path):
    run_training(corpus, "runs/tiny", dropout=0.25)
    assert make_settings().dropout == make_settings(data=[str(corpus)]).dropout == 0.25

    (tmp_path / "other.txt").write_text(prose(2000), encoding="utf-8")
    other = make_settings(data=[str(tmp_path / "other.txt")])
    assert other == replace(make_settings(data=other.data, out="unused"), out="runs/tiny")
    assert len(plan.load_data(other).tokenizer) > 257  # the preset's, and not the run's bytes
    with pytest.raises(UserError, match="holds a different run"):
        train.train(other, plan.load_data(other))


VALUES = dict(
    n_layer=1, n_head=1, n_embd=240, n_inner=40, context=24, experts=3, experts_per_token=1,
    steps=77, epochs=0.01, tokens_per_parameter=0.3, batch_size=5, optimizer="adamw", lr=0.003,
    muon_lr=0.004, min_lr=1e-5, schedule="constant", warmup_steps=2, betas=[0.5, 0.6], clip=0.7,
    weight_decay=0.2, dropout=0.3, label_smoothing=0.4, curriculum="hybrid", difficulty="loss",
    eval_every=9, val_tokens=999, save_every=8, log_every=7, seed=6,
)  # fmt: skip


@pytest.mark.parametrize("preset", PRESETS)
def test_a_flag_that_is_given_holds_or_is_refused(preset, monkeypatch):
    monkeypatch.setattr("data.sample_lengths", lambda data: np.array([data.parts[0].context]))
    tokens, rng, n_held = Stream([np.broadcast_to(0, 10**10)]), np.random.default_rng(0), 0
    for name in VALUES:
        flags = {n: VALUES[n] for n in [name, *map(str, rng.choice(list(VALUES), 3))]}
        flags.setdefault("n_layer", 1)
        try:
            settings = plan.read_settings("", ["--preset", preset, *arguments(flags)])
        except UserError as error:
            assert any(flag_name(name) in str(error) for name in flags)
            continue
        n_held += 1
        with torch.device("meta"):
            model = GPT(plan.model_config(settings))
        windows = Windows(tokens, settings.context)
        made = plan.make_plan(settings, Data(BYTES, [windows], windows, ""), model, Machine(CPU))
        if flags.pop("epochs", None):
            assert made.steps == math.ceil(0.01 * len(windows) / made.batch_size)
        if flags.pop("tokens_per_parameter", None):
            step_tokens = made.batch_size * made.context
            assert made.steps == math.ceil(0.3 * parameter_counts(model)[1] / step_tokens)
        if "n_inner" not in flags:
            ratio = {"shakespeare": 2, "gpt2_94m": 4.2}.get(preset, 4)
            assert model.config.n_inner == round(ratio * model.config.n_embd)
        found = vars(model.config) | vars(made) | {"betas": list(made.betas)}
        assert {name: found[name] for name in flags} == flags
        assert "muon_lr" not in flags or made.optimizer == "muon"
        assert "experts_per_token" not in flags or model.config.experts
        assert "difficulty" not in flags or made.curriculum != "noop"
        assert "min_lr" not in flags or made.schedule != "constant"
    assert n_held > 10
    assert not plan.read_settings("", ["--preset", preset, "--tokens-per-parameter", "1"]).steps


def test_nanogpts_spellings_are_read_or_answered(capsys):
    settings = plan.read_settings("", ["--batch_size=3", "--n_layer", "5", "--out=a_b"])
    assert (settings.batch_size, settings.n_layer, settings.out) == (3, 5, "a_b")
    for wrong, right in ("--n_embed", "--n-embd"), ("--block_size=8", "--context"):
        with pytest.raises(SystemExit, match="2"):
            plan.read_settings("", [wrong])
        assert f"did you mean {right}?" in capsys.readouterr().err
