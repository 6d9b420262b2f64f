"""Flags, presets, and what is left open."""

import math
import os
import re
from dataclasses import replace

import pytest
from helpers import (
    CPU,
    prose,
    run_training,
    saved,
)

import plan
import train
from config import Settings, make_settings
from devices import Machine
from errors import UserError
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
