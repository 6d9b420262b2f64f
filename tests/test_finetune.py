"""--init: starting from another model's weights."""

import shutil

import pytest
import torch
from helpers import (
    IDS,
    column,
    initial_model,
    last_model,
    random_model,
    run_training,
    save,
    saved,
    write_rows,
)

import sample
from errors import UserError


def test_added_tokens_leave_old_logits_and_are_improbable(corpus, tmp_path):
    model = random_model()
    model.wte.weight.data[:, 0], model.ln_f.bias.data[0] = -10, 10  # logits near -100, as GPT-2's
    save(tmp_path, model)
    logits = initial_model(corpus, init=str(tmp_path), add_tokens=["<a>", "<b>"], context=12)(IDS)
    torch.testing.assert_close(logits[..., :257], model(IDS))
    assert logits.softmax(2)[..., 257:].max() < 1 / 257


@pytest.mark.parametrize(
    "flags, message",
    [
        (dict(n_layer=3), "--n-layer is 3"),
        (dict(context=17), "--context"),
        (dict(tokenizer="bpe:260"), "another tokenizer"),
    ],
)
def test_init_refuses_what_its_weights_cannot_do(flags, message, corpus, tmp_path):
    saved(tmp_path)
    with pytest.raises(UserError, match=message):
        initial_model(corpus, init=str(tmp_path), **flags)


def test_a_fine_tuned_model_answers_and_stops(corpus, tmp_path, capsys):
    base = run_training(corpus, tmp_path / "base", n_embd=32)
    pairs = [{"prompt": f"{q}<?>", "completion": a} for q, a in [("a", "yes"), ("b", "no")] * 10]
    flags = dict(init=str(base), add_tokens=["<?>"], steps=80, lr=0.01, keep_copies=True)
    flags["val"] = [str(write_rows(tmp_path / "again.jsonl", pairs))]
    run = run_training(write_rows(tmp_path / "qa.jsonl", pairs), tmp_path / "qa", **flags)
    shutil.rmtree(base)  # the run no longer needs it
    run_training(tmp_path / "qa.jsonl", run, **flags | dict(steps=82))
    sample.main([str(run), "--prompt", "a<?>", "b<?>", "--temperature", "0"])
    assert capsys.readouterr().out == f"a<?>yes\n{sample.SEPARATOR}\nb<?>no\n"


def test_a_shorter_context_shortens_the_windows_and_keeps_the_positions(corpus, tmp_path):
    base = saved(tmp_path / "base")
    flags = dict(init=str(tmp_path / "base"), context=4, weight_decay=0.0)
    run = run_training(corpus, tmp_path / "run", steps=2, **flags)
    run_training(corpus, run, steps=3, **flags)
    assert column(run, "tokens")[-1] == 3 * 8 * 4
    positions = last_model(run).wpe.weight
    assert positions[4:].equal(base.wpe.weight[4:]) and not positions.equal(base.wpe.weight)
