"""Editing the model, as a researcher would: in a copy of the checkout, through its commands."""

import json
import re
import shlex
import shutil
import subprocess
import sys

import pytest
import torch
from helpers import (
    ROOT,
    arguments,
    column,
    last_weights,
    random_model,
    run_training,
    save,
    saved,
    small_flags,
)
from torch import nn

import checkpoint
import model
from errors import UserError
from model import GPT, GPTConfig
from optim import Optimizer

PAGE = (ROOT / "docs/changing.md").read_text("utf-8")


@pytest.fixture
def checkout(tmp_path):
    left_out = shutil.ignore_patterns(".*", "tests", "docs", "runs", "data", "build", "*.egg-info")
    return shutil.copytree(ROOT, tmp_path / "checkout", ignore=left_out)


def run(checkout, *words):
    done = subprocess.run(
        [sys.executable, "-B", *map(str, words)], cwd=checkout, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout, done.stderr


def edit(checkout, before, after):
    [path] = [p for p in checkout.glob("*.py") if before in p.read_text("utf-8")]
    path.write_text(path.read_text("utf-8").replace(before, after), "utf-8")


def described(folder):
    return json.loads((folder / "config.json").read_text())


def test_the_docs_change_is_swept_saved_and_loaded(checkout, corpus, tmp_path):
    for diff in re.findall(r"```diff\n(.*?)```", PAGE, re.DOTALL):
        lines = diff.splitlines(keepends=True)
        edit(checkout, *("".join(x[1:] for x in lines if x[0] != sign) for sign in "+-"))
    _, *words = shlex.split(re.search(r"python sweep.py.*", PAGE)[0])
    small = arguments(small_flags(corpus, tmp_path / "sweep", n_inner=24))
    table, _ = run(checkout, *words, *small)
    assert re.search(r"swiglu=true .* ± ", table)

    plain, gated = (tmp_path / f"sweep/swiglu={x}/seed-0/step-000006" for x in ("false", "true"))
    assert (described(plain)["model_type"], described(gated)["model_type"]) == ("gpt2", "flatgpt")
    _, err = run(checkout, "eval_revisions.py", gated, "--max-tokens", 128, "--out", "r.json")
    assert f"loss {column(gated.parent, 'val_loss')[-1]:.4f}" in err and "warning" not in err
    assert last_weights(plain.parent)  # the unedited code still loads GPT-2, and only that
    with pytest.raises(UserError, match="swiglu = True"):
        checkpoint.load(gated)


def test_an_edit_is_noticed_by_resuming_and_by_a_sweep(checkout, corpus, tmp_path):
    sweep = ["sweep.py", "--vary", "lr=0.01", "--seeds", 1]
    sweep += arguments(small_flags(corpus, tmp_path / "sweep"))
    table, err = run(checkout, *sweep)
    assert "code" not in err and "changed" not in table
    before = (checkout / "model.py").read_text("utf-8")
    edit(checkout, 'F.gelu(self.c_fc(x), approximate="tanh")', "F.relu(self.c_fc(x))")
    assert "changed since these runs were trained: model.py\n" in run(checkout, *sweep)[0]

    folder = tmp_path / "sweep/lr=0.01/seed-0"
    flags = small_flags(corpus, folder, steps=7, lr=0.01)
    _, err = run(checkout, "train.py", *arguments(flags))
    assert re.search("trained by other code.*model.py", err) and "answers a fixed input" in err
    assert described(folder / "step-000007")["model_type"] == "flatgpt"
    shutil.unpack_archive(folder / "code-000000.zip", tmp_path / "then")
    assert (tmp_path / "then/model.py").read_text("utf-8") == before


@pytest.mark.parametrize("recorded", [True, False])  # other programs' checkpoints have no record
def test_loading_warns_only_when_the_code_answers_otherwise(
    recorded, tmp_path, monkeypatch, capsys
):
    saved(tmp_path)
    if not recorded:
        (tmp_path / checkpoint.INFO).unlink()
    checkpoint.load(tmp_path)
    assert not capsys.readouterr().err
    monkeypatch.setattr(model.MLP, "forward", lambda self, x: self.c_proj(self.c_fc(x).relu()))
    checkpoint.load(tmp_path)
    assert "the model's code has changed" in capsys.readouterr().err


class Unusual(nn.Module):
    def __init__(self, config):
        super().__init__()
        C = config.n_embd
        self.up, self.down = nn.Linear(C, 3 * C), nn.Linear(3 * C, C)
        self.mix, self.norm = nn.Conv1d(C, C, 1), nn.RMSNorm(C)
        self.scale = nn.Parameter(torch.rand(C))

    def forward(self, x):
        return self.scale * self.norm(self.mix(self.down(self.up(x).relu()).mT).mT)


def test_an_ordinary_module_is_seeded_optimized_and_saved(tmp_path, monkeypatch):
    monkeypatch.setattr(model, "MLP", Unusual)
    config = GPTConfig(vocab_size=257, context=16, n_layer=1, n_head=2, n_embd=16)
    one, again, other = (GPT(config, seed) for seed in (1, 1, 2))
    torch.testing.assert_close(one.state_dict(), again.state_dict(), rtol=0, atol=0)
    assert not torch.equal(one.h[0].mlp.scale, other.h[0].mlp.scale)

    optimizer, layer = Optimizer(one, lr=0.1, muon_lr=0.1), one.h[0].mlp
    muon, decayed, plain = (set(group["params"]) for group in optimizer.param_groups)
    assert {layer.up.weight, layer.down.weight} < muon and layer.mix.weight in decayed
    assert {layer.up.bias, layer.norm.weight, layer.scale} < plain
    assert optimizer.widening[layer.up.weight] == 3  # nn.Linear is stored (out, in)

    changed, ids = random_model(), torch.arange(9)[None]
    save(tmp_path, changed)
    assert described(tmp_path)["model_type"] == "flatgpt"
    assert torch.equal(checkpoint.load(tmp_path).model(ids), changed(ids))


def test_an_edit_that_training_would_miss_gets_a_warning(corpus, tmp_path, monkeypatch, capsys):
    run_training(corpus, tmp_path / "before")
    assert "warning" not in capsys.readouterr().err
    monkeypatch.setattr(GPT, "logits", lambda self, x: (x @ self.head.T).tanh())
    run_training(corpus, tmp_path / "after")
    assert "not compute the loss of GPT.logits" in capsys.readouterr().err
