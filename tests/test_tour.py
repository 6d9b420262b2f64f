"""The tour's code is run as printed, and the fast paths are held equal to its plain ones."""

import copy
import re
import shutil

import numpy as np
import pytest
import torch
from helpers import CPU, ROOT, column, random_model, run_training, small_settings, trainer_for

from batches import collate
from data import Example

BLOCKS = re.findall(r"```python\n(.*?)```", (ROOT / "docs/tour.md").read_text("utf-8"), re.DOTALL)
PLAIN = {}
exec("".join(BLOCKS[:3]), PLAIN)


def test_attention_is_the_plain_one():
    layer, x = random_model().h[0].attn, torch.randn(3, 9, 16)
    mixed = x @ layer.c_attn.weight + layer.c_attn.bias
    q, k, v = mixed.view(3, 9, 3, 2, 8).permute(2, 0, 3, 1, 4)
    gathered = PLAIN["attention"](q, k, v).transpose(1, 2).reshape(3, 9, 16)
    torch.testing.assert_close(layer(x, None), layer.c_proj(gathered))


def test_the_loss_is_the_plain_one():
    model, ids = random_model(), torch.randint(257, (3, 10))
    ours = model(*collate([Example.of(row) for row in ids.tolist()], CPU)).cross_entropy / 27
    torch.testing.assert_close(ours, PLAIN["cross_entropy"](model(ids[:, :-1]), ids[:, 1:]))


def test_the_loop_is_the_plain_one(corpus):
    flags = dict(optimizer="adamw", lr=0.01, schedule="constant", warmup_steps=0, micro_batch=3)
    trainer = trainer_for(small_settings(corpus, **flags))
    plain, row = copy.deepcopy(trainer.model), trainer.restore(None)
    batches = [np.stack([e.ids for e in trainer.order.examples(step)]) for step in range(5)]
    PLAIN["train_plainly"](plain, map(torch.tensor, batches), lr=0.01)
    for _ in batches:
        row = trainer.step(row)
        assert row["grad_norm"] > 1  # so the clipping is compared too
    for model in plain, trainer.model:
        for block in model.h:
            block.attn.c_attn.bias.data[16:32] = 0  # the keys' bias does nothing; see optim.py
    torch.testing.assert_close(trainer.model.state_dict(), plain.state_dict(), atol=1e-4, rtol=0)


@pytest.mark.parametrize("number", range(3, len(BLOCKS) - 1))
def test_the_experiments_run(number, corpus, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    shutil.copy(ROOT / "model.py", tmp_path)
    run_training(corpus, "runs/tour", context=32, steps=2)
    capsys.readouterr()
    exec(BLOCKS[number], {})
    assert len(capsys.readouterr().out.splitlines()) >= 3


def test_the_new_kind_of_data_is_learnt(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(BLOCKS[-1], {})
    assert column(tmp_path / "runs/waves", "exact")[-1] > 0.7  # a guess gets 1 in 12
