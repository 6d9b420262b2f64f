"""Flags, presets, and what is left open."""

import math
import os
import re
from dataclasses import replace

import pytest
from helpers import (
    arguments,
    run_training,
    small_flags,
    trainer_for,
)

import train
from config import Settings, flag_name, flag_values, make_settings
from errors import UserError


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


def test_values_given_in_python_are_kept(corpus, tmp_path):
    def planned(settings):
        return trainer_for(settings).plan

    shape = dict(data=(str(corpus),), tokenizer="bytes", n_layer=1, n_head=2, n_embd=16, context=16)
    assert (Settings().steps, Settings().lr, Settings().batch_size) == (None, None, None)
    direct = planned(Settings(**shape, steps=500, warmup_steps=0, eval_every=0))
    assert (direct.steps, direct.warmup_steps, direct.eval_every) == (500, 0, 0)
    replaced = planned(replace(make_settings(**shape), lr=0.125, batch_size=3))
    assert (replaced.lr, replaced.batch_size) == (0.125, 3)


@pytest.mark.parametrize(
    "flags",
    [
        dict(slots=2),
        dict(experts_per_token=1),
        dict(difficulty="loss"),
        dict(muon_lr=0.1, optimizer="adamw"),
        dict(min_lr=1e-5, schedule="constant"),
        dict(shard=True),
        dict(include="*.txt"),
        dict(),
    ],
)
def test_a_flag_that_does_nothing_gets_a_warning(flags, corpus, tmp_path, capsys):
    train.main(arguments(small_flags(corpus / "00.txt", tmp_path, steps=1, **flags)))
    warned = re.findall(r"warning: (\S+) does nothing", capsys.readouterr().err)
    assert warned == [flag_name(name) for name in list(flags)[:1]]
