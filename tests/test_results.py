"""Whether a run worked: what it is compared with, and what it hands over."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import (
    BYTES,
    arguments,
    column,
    flat,
    initial_model,
    interrupted_at,
    prose,
    run_training,
    saved,
    small_flags,
    small_settings,
    uneven_rows,
    write,
    write_rows,
)

import checkpoint
import eval_revisions
import plan
import sample
import sweep
from batches import collate
from bpe import learn_merges
from formats.run_files import read_metrics
from formats.vocabulary import save_tokenizer
from generate import Sampling, generate
from scoring.results import Results
from tokenizer import Tokenizer


def scores(*words):
    """The last record of each model."""
    Path("results.json").unlink(missing_ok=True)
    eval_revisions.main(list(map(str, words)))
    return [[*curve.values()][-1] for _, _, curve in Results(Path("results.json")).curves()]


def loss_of(model, *sequences):
    ids = [torch.tensor(sequence) for sequence in sequences]
    each = [F.cross_entropy(model(x[None, :-1])[0], x[1:], reduction="none") for x in ids]
    return pytest.approx(torch.cat(each).mean().item(), abs=1e-5)


@pytest.mark.parametrize("kind", ["text", "rows"])
@pytest.mark.parametrize("sampled", [[], ["--max-tokens", 20]])
def test_any_model_is_scored_on_a_runs_held_out_text(kind, sampled, corpus, tmp_path, capsys):
    data = corpus if kind == "text" else uneven_rows(tmp_path / "rows.jsonl", 200)
    run, other = run_training(data, tmp_path / "run"), tmp_path / "other"
    saved(other, tokenizer=Tokenizer.from_merges(learn_merges([prose(300)], 20)))
    ours, theirs = scores(run, other, *sampled)
    assert ours["bytes"] == theirs["bytes"] and "bits/byte" in capsys.readouterr().out
    [named] = scores(other, "--data", f"{run}#val", *sampled)
    assert named["loss"] == theirs["loss"] and "warning" not in capsys.readouterr().err


def test_a_comparison_says_when_texts_or_windows_differ(corpus, tmp_path, capsys):
    one = run_training(corpus, tmp_path / "one", context=8)
    two = run_training(uneven_rows(tmp_path / "rows.jsonl"), tmp_path / "two")
    saved(tmp_path / "other")
    scores(one, two)
    assert "not scored on the same text" in capsys.readouterr().out
    scores(one, tmp_path / "other")
    assert "give --context 8" in capsys.readouterr().out
    eval_revisions.main([str(two), str(tmp_path / "other")])
    names = {name for _, name, _ in Results(Path("results.json")).curves()}
    assert names == {f"{one}#val", f"{two}#val"}


def test_scoring_on_the_training_text_says_so(corpus, tmp_path, capsys):
    run = run_training(corpus, tmp_path / "run")
    write(tmp_path, {"new.txt": prose(50, 99)})
    for data, warns in (corpus, True), (min(corpus.iterdir()), True), (tmp_path / "new.txt", False):
        scores(run, "--data", data)
        assert ("was trained on some of this text" in capsys.readouterr().err) == warns


def test_rows_are_scored_alone_unless_they_are_a_stream(tmp_path):
    model, texts = saved(tmp_path / "model"), ["a cat", "a dog", "a very much longer row of text"]
    path = write_rows(tmp_path / "a.jsonl", [{"text": text} for text in texts])
    one, two, long = ([256, *text.encode(), 256] for text in texts)
    [alone] = scores(tmp_path / "model", "--data", path)
    assert alone["loss"] == loss_of(model, one, two, long[:17], long[16:])
    stream = one + two[1:] + long[1:]
    [joined] = scores(tmp_path / "model", "--data", path, "--stream")
    assert joined["loss"] == loss_of(model, stream[:17], stream[16:33], stream[32:])


def test_the_first_tokens_of_a_token_file_are_scored_as_llm_c_does(tmp_path):
    model, ids = saved(tmp_path / "model"), np.random.default_rng(0).integers(257, size=99)
    ids.astype("<u2").tofile(tmp_path / "val.bin")
    [record] = scores(tmp_path / "model", "--data", tmp_path / "val.bin", "--first-tokens", 32)
    assert record["tokens"] == 32 and record["loss"] == loss_of(model, ids[:17], ids[16:33])


def test_fine_tuning_starts_its_curve_before_the_first_step(corpus, tmp_path, capsys):
    base = run_training(corpus, tmp_path / "base", steps=40)
    flags = dict(init=str(base), lr=0.5, val_tokens=10**6)  # it only gets worse
    interrupted_at(2, corpus, tmp_path / "run", **flags)
    run = run_training(corpus, tmp_path / "run", **flags)
    first, *others = read_metrics(run)
    batch = collate(flat(plan.load_data(small_settings(corpus)).val), torch.device("cpu"))
    assert first["val_loss"] == pytest.approx(checkpoint.load(base).model(*batch).mean.item())
    assert column(run, "step") == [*range(7)] and first["val_loss"] < others[-1]["val_loss"]
    assert 0 not in checkpoint.checkpoints(run)
    before, last = (f"{metrics['val_loss']:.4f}" for metrics in (first, others[-1]))
    line = (
        f"done: val_loss {before} before training, lowest {last} at step 6, last {last}; 768 tokens"
    )
    assert re.search(f"{line} in .* tokens/s; peak memory", capsys.readouterr().err)


def test_curves_of_several_runs_are_drawn_over_tokens(corpus, tmp_path, monkeypatch):
    figures = []
    kind = pytest.importorskip("matplotlib.figure").Figure
    monkeypatch.setattr(kind, "savefig", lambda figure, *_, **__: figures.append(figure))
    runs = [run_training(corpus, tmp_path / str(n), batch_size=n) for n in (4, 8)]
    scores(*runs, *(run / "metrics.jsonl" for run in runs), "--plot", "a.png")
    for axes in figures[-1].axes:
        assert axes.get_xlabel() == "tokens"
        assert {line.get_xdata()[-1] for line in axes.lines} == {6 * 4 * 16, 6 * 8 * 16}


def test_a_sweep_validates_along_the_way_and_where_a_curriculum_ends(corpus, tmp_path):
    flags = small_flags(corpus, tmp_path, steps=11, extra_epochs=0.3, seeds=1)
    flags.pop("eval_every", None)
    sweep.main([*arguments(flags), "--vary", "curriculum=hybrid"])
    log = read_metrics(tmp_path / "curriculum=hybrid/seed-0")
    assert [m["step"] for m in log if "val_loss" in m][:5] == [3, 6, 9, 11, 12]


def test_a_checkpoint_works_in_transformers_with_no_arguments(corpus, tmp_path):
    transformers = pytest.importorskip("transformers")
    folder = str(checkpoint.load(run_training(corpus, tmp_path)).folder)
    [written] = transformers.pipeline("text-generation", folder)("The ")
    assert written["generated_text"].startswith("The ")

    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, padding_side="left")
    batch = model.generate(**tokenizer(["The c", "a"], padding=True, return_tensors="pt"))
    [ours] = generate(checkpoint.load(folder).model, BYTES, [[*b"a"]], Sampling(11, temperature=0))
    assert batch[1, 5:].tolist() == ours
    assert transformers.AutoTokenizer.from_pretrained(folder).padding_side == "right"


def test_init_takes_a_tokenizer_for_a_model_that_has_none(corpus, tmp_path):
    before = saved(tmp_path / "model")
    for path in (tmp_path / "model").glob("tokenizer*"):
        path.unlink()
    (tmp_path / "tokens").mkdir()
    save_tokenizer(BYTES, tmp_path / "tokens")
    flags = dict(init=str(tmp_path / "model"), tokenizer=str(tmp_path / "tokens"))
    assert torch.equal(initial_model(corpus, **flags).wte.weight, before.wte.weight)


@pytest.mark.parametrize("penalty", [0.5, 1.3, 5.0])
def test_the_repetition_penalty_is_that_of_transformers(penalty, tmp_path):
    model = saved(tmp_path)
    theirs = pytest.importorskip("transformers").AutoModelForCausalLM.from_pretrained(tmp_path)
    expected = theirs.generate(torch.tensor([[5, 6, 5]]), repetition_penalty=penalty)[0, 3:]
    sampling = Sampling(13, temperature=0, repetition_penalty=penalty)
    assert generate(model, BYTES, [[5, 6, 5]], sampling) == [expected.tolist()]
    assert generate(model, BYTES, [[5, 6, 5]], Sampling(13, temperature=0)) != [expected.tolist()]


def test_a_stop_text_may_spell_a_line_break(tmp_path, capsys):
    text = write(tmp_path, {"a.txt": "ab\n" * 400}) / "a.txt"
    run = run_training(text, tmp_path / "run", steps=60)
    write(Path(), {"prompts.txt": "a"})
    sample.main([str(run), "--prompts", "prompts.txt", "--temperature", "0", "--stop", "\\n"])
    assert json.loads(capsys.readouterr().out)["answer"] == "b"
