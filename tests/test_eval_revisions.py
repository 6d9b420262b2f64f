"""eval_revisions.py on local models; tests/test_hub.py has those on the Hub."""

import json
import math
import os
import random
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import (
    BYTES,
    IDS,
    ROOT,
    column,
    finish,
    initial_model,
    prose,
    random_model,
    run_training,
    save,
    saved,
    start,
    wait_for,
    write,
    write_rows,
)

import checkpoint
import eval_revisions
import model as model_py
from bpe import learn_merges
from errors import UserError
from eval_revisions import standard_error
from formats.vocabulary import save_tokenizer
from generate import Sampling, generate
from scoring.results import Results, natural_order
from tokenizer import Tokenizer


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text(prose(200), encoding="utf-8")
    return tmp_path / "text.txt"


@pytest.fixture
def evaluate(tmp_path):
    def evaluate(*words):
        """The curves in the results file after this call."""
        eval_revisions.main([*map(str, words), "--out", str(tmp_path / "results.json")])
        return [curve for _, _, curve in Results(tmp_path / "results.json").curves()]

    return evaluate


@pytest.fixture
def figures(monkeypatch):
    """Those that have been saved."""
    kind, saved = pytest.importorskip("matplotlib.figure").Figure, []
    savefig = kind.savefig
    monkeypatch.setattr(kind, "savefig", lambda f, *a, **k: saved.append(f) or savefig(f, *a, **k))
    return saved


def scored(capsys):
    """The steps that the command says it has scored."""
    return "".join(re.findall(r"step-0*(\d+): loss", capsys.readouterr().err))


def test_natural_order():
    ordered = ["0", "2.9.0", "2.14.0", "17", "step900", "step1000", "main"]
    assert natural_order(sorted(ordered)) == ordered


@pytest.mark.parametrize("context, stride", [(16, 16), (10, 3)])
def test_scores_equal_one_token_at_a_time(context, stride, text, tmp_path, evaluate):
    model = saved(tmp_path / "model")
    [curve] = evaluate(tmp_path / "model", "--data", text, "--context", context, "--stride", stride)
    ids, losses, places = [256, *text.read_bytes(), 256], [], []
    for target in range(1, len(ids)):
        first = max(0, math.ceil((target - context) / stride)) * stride
        log_p = model(torch.tensor([ids[first:target]]))[0, -1].log_softmax(0)
        losses.append(-log_p[ids[target]].item())
        places.append(log_p.argsort(descending=True).tolist().index(ids[target]))
    expected = {
        "loss": np.mean(losses),
        "perplexity": np.exp(np.mean(losses)),
        "bits_per_byte": np.sum(losses) / np.log(2) / len(text.read_bytes()),
        "top1": np.mean(np.array(places) < 1),
        "top5": np.mean(np.array(places) < 5),
        "tokens": len(ids) - 1,
    }
    assert {key: curve["main"][key] for key in expected} == pytest.approx(expected, rel=1e-5)
    assert expected["top5"] > 0


def test_a_tie_is_not_a_right_answer(text, tmp_path, evaluate):
    model = random_model()
    model.wte.weight.data.zero_()
    save(tmp_path / "model", model)
    [curve] = evaluate(tmp_path / "model", "--data", text)
    assert (curve["main"]["top5"], curve["main"]["perplexity"]) == pytest.approx((0, 257))


def test_the_standard_error_of_equal_blocks_is_the_textbooks():
    means = np.random.default_rng(0).normal(3, 0.5, 40)
    assert standard_error(10 * means, np.full(40, 10)) == pytest.approx(means.std(ddof=1) / 40**0.5)


def test_exact_match_is_what_greedy_decoding_writes(tmp_path, evaluate):
    model = random_model()
    model.wte.weight.data[128:] = 0  # so that it writes ASCII
    save(tmp_path / "model", model)
    written = generate(model, BYTES, [[256, *b"ab"], [256, *b"c"]], Sampling(4, temperature=0))
    pairs = [("ab", BYTES.decode(written[0])), ("c", BYTES.decode(written[1])), ("c", "no")]
    rows = write_rows(tmp_path / "qa.jsonl", [{"prompt": p, "completion": c} for p, c in pairs])
    [curve] = evaluate(tmp_path / "model", "--data", rows)
    assert curve["main"]["exact_match"] == pytest.approx(2 / 3)


def test_a_run_is_scored_on_its_own_validation_data(corpus, tmp_path, evaluate, capsys):
    run = run_training(corpus, tmp_path / "run", steps=7, eval_every=1, val_tokens=10**6)
    [curve] = evaluate(run, "--every", 4)
    assert list(curve) == ["1", "5", "7"]
    logged = column(run, "val_loss")
    assert [r["loss"] for r in curve.values()] == pytest.approx([logged[0], logged[4], logged[6]])
    before, after = curve["5"], curve["7"]
    by_block = np.subtract(after["block_losses"], before["block_losses"])
    error = standard_error(by_block, np.array(after["block_tokens"]))
    assert error < after["stderr"] / 2
    assert f"{after['loss'] - before['loss']:+.4f} ± {error:.4f}  better" in capsys.readouterr().out
    with pytest.raises(SystemExit):
        evaluate(run, "--revisions", 8)
    assert "has no revision 8" in capsys.readouterr().err


def test_only_what_is_new_or_changed_is_scored(text, tmp_path, evaluate, capsys):
    def newly_scored(*words):
        evaluate(tmp_path / "run", "--data", text, *words)
        return scored(capsys)

    saved(tmp_path / "run" / "step-000001", 1)
    assert newly_scored() == "1"
    saved(tmp_path / "run" / "step-000002", 2)
    os.utime(text)
    assert newly_scored() == "2"
    saved(tmp_path / "run" / "step-000001", 3)
    assert newly_scored() == "1"
    saved(tmp_path / "run" / "step-000001", 2)
    evaluate(tmp_path / "run", "--data", text)
    assert "1 and 2 have identical weights" in capsys.readouterr().err
    assert newly_scored("--stride", 4) == "12"
    assert newly_scored() == ""  # set aside, not lost
    text.write_text("other text")
    assert (newly_scored("--stride", 4), newly_scored("--stride", 4)) == ("12", "")


def test_scores_of_changed_code_take_asking_and_are_never_reused(
    text, tmp_path, evaluate, capsys, monkeypatch
):
    forward = model_py.MLP.forward
    monkeypatch.setattr(model_py.MLP, "forward", lambda self, x: forward(self, 4 * x))
    saved(tmp_path / "step-1")  # it is not GPT-2, which `transformers` could score

    def loss(*words):
        return evaluate(tmp_path / "step-1", "--data", text, *words)[0]["1"]["loss"]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(model_py.MLP, "forward", lambda self, x: forward(self, 2 * x))
        with pytest.raises(SystemExit, match="1"):
            loss()
        assert "--allow-changed-code" in capsys.readouterr().err
        first = loss("--allow-changed-code")
        patch.setattr(model_py.MLP, "forward", lambda self, x: forward(self, 3 * x))
        second = loss("--allow-changed-code")
    assert len({first, second, loss()}) == 3
    assert loss() == loss("--allow-changed-code")


def test_a_gpt2_keeps_its_score_after_model_py_is_edited(text, tmp_path, evaluate, monkeypatch):
    pytest.importorskip("transformers")
    saved(tmp_path / "model")
    [before] = evaluate(tmp_path / "model", "--data", text)
    (tmp_path / "results.json").unlink()
    forward = model_py.MLP.forward
    monkeypatch.setattr(model_py.MLP, "forward", lambda self, x: forward(self, 2 * x))
    [after] = evaluate(tmp_path / "model", "--data", text)
    assert eval_revisions.compare(before["main"], after["main"])[0] == pytest.approx(0, abs=1e-5)


def test_rows_that_an_earlier_release_may_have_misread_are_scored_anew(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/format-2", tmp_path / "copy"))
    before = Results(Path("results.json")).stored
    eval_revisions.main(["experts/step-000002", "--data", "pairs.jsonl", "--device", "cpu"])
    assert scored(capsys)
    assert all(record in Results(Path("results.json")).stored for record in before)


def test_a_sample_is_the_same_text_for_every_tokenizer_and_call(corpus, tmp_path, evaluate):
    saved(tmp_path / "bytes")
    saved(tmp_path / "bpe", tokenizer=Tokenizer.from_merges(learn_merges([prose(99)], 20)))
    [one] = (c["main"] for c in evaluate(tmp_path / "bytes", "--data", corpus, "--max-tokens", 900))
    (tmp_path / "results.json").unlink()
    [other] = (c["main"] for c in evaluate(tmp_path / "bpe", "--data", corpus, "--max-tokens", 900))
    assert 1800 <= one["tokens"] <= 3600 and other["tokens"] < 0.6 * one["tokens"]
    assert one["bytes"] == other["bytes"]
    _, reseeded = evaluate(tmp_path / "bytes", "--data", corpus, "--max-tokens", 900, "--seed", 1)
    assert reseeded["main"]["loss"] != one["loss"]


def test_a_sampled_row_keeps_its_gaps_and_its_condition(tmp_path, evaluate):
    save(tmp_path / "model", random_model(context=64, condition_width=2))
    turns = [{"role": role, "content": "ab"} for role in ["user", "assistant"] * 2]
    row = {"messages": turns, "encoder_hidden_states": [[1, 0], [0, 2]]}
    words = tmp_path / "model", "--data", write_rows(tmp_path / "a.jsonl", [row] * 9)
    whole, part = (evaluate(*words, "--max-tokens", n)[0]["main"] for n in (0, 38))
    assert part["tokens"] == whole["tokens"] / 3 and part["loss"] == pytest.approx(whole["loss"])


def test_a_killed_evaluation_loses_nothing(text, tmp_path, evaluate, capsys):
    for step in range(1, 16):
        saved(tmp_path / "run" / f"step-{step:06}", step)
    path = tmp_path / "results.json"
    process = start("eval_revisions.py", tmp_path / "run", "--data", text, "--out", path)
    wait_for(path.exists, process)
    process.kill()
    finish(process, status=-9)
    [(_, _, before)] = Results(path).curves()
    [after] = evaluate(tmp_path / "run", "--data", text)
    assert 0 < len(before) < len(after) == 15 and before.items() <= after.items()
    assert capsys.readouterr().err.count(": loss") == 15 - len(before)


def test_other_scripts_results_are_kept_and_plotted(corpus, tmp_path, evaluate, figures):
    old = {"old/model": {"main-net": {"10": [6.0], "2": [7.31]}}}
    (tmp_path / "results.json").write_text(json.dumps(old))
    run = run_training(corpus, tmp_path / "run", eval_every=3)
    evaluate(run, run / "metrics.jsonl", "--plot", tmp_path / "curves.png")
    assert json.loads((tmp_path / "results.json").read_text())["old/model"] == old["old/model"]
    older, newer, log = figures[0].axes
    assert older.lines[0].get_xydata().tolist() == [[2, 7.31], [10, 6.0]]
    assert list(newer.lines[0].get_xdata()) == [3, 6] and newer.collections
    assert list(log.lines[0].get_ydata()) == column(run, "loss")
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")


def test_a_panel_holds_one_text_and_logs_alone_are_drawn_alone(tmp_path, evaluate, figures):
    for n in 300, 400:
        run = run_training(write(tmp_path / str(n), {"a.txt": prose(n)}), tmp_path / f"run{n}")
        evaluate(run, "--plot", tmp_path / "curves.png")
    assert [len(axes.lines) for axes in figures[-1].axes] == [1, 1]
    evaluate(run / "metrics.jsonl", "--plot", tmp_path / "curves.png")
    [log] = figures[-1].axes
    assert list(log.lines[0].get_ydata()) == column(run, "loss")


def test_other_tokenizers_are_compared_by_bytes(text, tmp_path, evaluate, figures, capsys):
    saved(tmp_path / "bytes")
    saved(tmp_path / "bpe", tokenizer=Tokenizer.from_merges(learn_merges([prose(99)], 20)))
    curves = evaluate(tmp_path / "bytes", tmp_path / "bpe", "--data", text)
    one, other = (curve["main"]["bits_per_byte"] for curve in curves)
    out = capsys.readouterr().out
    assert re.search(f"bytes +main .* {one:.4f} .*\n.*bpe +main .* {other:.4f} ", out)
    assert "minus" not in out
    evaluate("--plot", tmp_path / "curves.svg")
    assert [line.get_ydata()[0] for line in figures[0].axes[0].lines] == [one, other]


@pytest.mark.parametrize("content", ["{", '{"a": 1}', '{"a": {"b": {"1": {"format": 2}}}}'])
def test_a_file_that_is_not_ours_is_left_alone(content, text, tmp_path, evaluate):
    saved(tmp_path / "model")
    (tmp_path / "results.json").write_text(content)
    with pytest.raises(UserError, match="results.json"):
        evaluate(tmp_path / "model", "--data", text)
    assert (tmp_path / "results.json").read_text() == content


def test_a_broken_checkpoint_is_reported_and_the_rest_go_on(text, tmp_path, evaluate, capsys):
    for step in 1, 2, 3:
        saved(tmp_path / "run" / f"step-00000{step}", step)
    shutil.copy(text, tmp_path / "run" / "step-000002" / checkpoint.WEIGHTS)
    with pytest.raises(SystemExit, match="1"):
        evaluate(tmp_path / "run", "--data", text)
    assert "cannot score" in capsys.readouterr().err
    assert [list(curve) for _, _, curve in Results(tmp_path / "results.json").curves()] == [
        ["1", "3"]
    ]


def test_results_that_cannot_be_kept_are_not_computed(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(UserError, match="cannot write .*results.json"):
        eval_revisions.main(["no such run", "--out", str(tmp_path / "file" / "results.json")])


def test_max_tokens_counts_what_is_scored_when_windows_overlap(corpus, tmp_path, evaluate):
    run = run_training(corpus, tmp_path / "run")
    [curve] = evaluate(run, "--max-tokens", 200, "--stride", 4)
    assert 196 <= curve["6"]["tokens"] <= 200


@pytest.mark.parametrize("moment", ["load_tensors", "tokenizer_of", "read_info"])
def test_a_checkpoint_may_be_pruned_while_it_is_read(
    moment, corpus, tmp_path, evaluate, monkeypatch
):
    run, read, doomed = (
        run_training(corpus, tmp_path / "run", save_every=2),
        getattr(checkpoint, moment),
        [],
    )

    def pruning(*arguments):
        if doomed:
            shutil.rmtree(doomed.pop())
        return read(*arguments)

    monkeypatch.setattr(checkpoint, moment, pruning)
    doomed.append(run / "step-000002")
    assert list(evaluate(run)[0]) == ["4", "6"]
    doomed.append(run / "step-000006")
    loaded = checkpoint.load(run)
    assert loaded.folder.name == "step-000004" and "start_token" in loaded.notes


def test_two_models_get_their_paired_difference(corpus, tmp_path, capsys):
    runs = [run_training(corpus, tmp_path / str(steps), steps=steps) for steps in (2, 30)]
    eval_revisions.main([*map(str, runs), "--out", str(tmp_path / "r.json")])
    a, b = (list(curve.values())[-1] for _, _, curve in Results(tmp_path / "r.json").curves())
    printed = capsys.readouterr().out.split(f"{runs[1]} minus {runs[0]}\n")[1]
    line = printed.splitlines()[1]
    assert line.startswith("30 - 2") and f"{b['loss'] - a['loss']:+.4f} ± " in line
    assert "better" not in printed and "not the seed" in printed


@pytest.mark.parametrize("sampled", [[], ["--max-tokens", "30"]])
@pytest.mark.parametrize("start, end", [(True, False), (False, True), (False, False)])
def test_rows_without_their_start_or_end_token(start, end, sampled, tmp_path):
    model, turns = saved(tmp_path / "model"), [{"prompt": "abc", "completion": "de"}] * 9
    words = [str(tmp_path / "model"), "--data", str(write_rows(tmp_path / "a.jsonl", turns))]
    words += ["--out", str(tmp_path / "r.json"), *sampled]
    eval_revisions.main(words)  # this record must not be taken for the next one
    eval_revisions.main(words + ["--no-start-token"] * (not start) + ["--no-end-token"] * (not end))
    ids = torch.tensor([256] * start + list(b"abcde") + [256] * end)
    logits = model(ids[None, :-1])[0]
    expected = torch.nn.functional.cross_entropy(logits[-2 - end :], ids[-2 - end :]).item()
    [(_, _, curve)] = Results(tmp_path / "r.json").curves()
    assert curve["main"]["loss"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    "steps, scale", [([0, 1, 2, 4, 512, 1000, 143000], "symlog"), ([1000, 2000, 10000], "linear")]
)
@pytest.mark.parametrize("name", ["step{}", "stage1-step{}-tokens5B"])
def test_published_revisions_are_drawn_at_their_steps(name, steps, scale, tmp_path, figures):
    entries = {name.format(step): [9 - step**0.1] for step in reversed(steps)}
    (tmp_path / "r.json").write_text(json.dumps({"model": {"text": entries}}))
    eval_revisions.main(["--out", str(tmp_path / "r.json"), "--plot", str(tmp_path / "a.png")])
    [axes] = figures[0].axes
    assert list(axes.lines[0].get_xdata()) == steps and axes.get_xscale() == scale


def questions(n, words=2):
    """Some prompts are empty, some end in a space, and some are longer than the context."""
    rng = random.Random(0)
    return [
        {
            "ctx": prose(rng.choice([0, 2, 40]), i) + rng.choice(["", " "]) * (i % 2),
            "endings": [prose(rng.randint(1, words), rng.random()) for _ in range(2 + i % 3)],
            "label": rng.randrange(2),
        }
        for i in range(n)
    ]


@pytest.mark.parametrize("adds_start", [False, True])
def test_multiple_choice_is_lm_evaluation_harnesss(adds_start, tmp_path, evaluate):
    harness = pytest.importorskip("lm_eval")
    tokenizer = Tokenizer.from_merges(learn_merges([prose(99)], 20))
    saved(tmp_path / "model", tokenizer=tokenizer)
    save_tokenizer(tokenizer, tmp_path / "model", {"start_token": adds_start})
    rows = [row for row in questions(60) if row["ctx"] != " "]  # on which the harness fails
    path = write_rows(tmp_path / "a.jsonl", rows)
    [curve] = evaluate(tmp_path / "model", "--data", path)

    task = dict(
        task="rows", dataset_path="json", test_split="test", output_type="multiple_choice",
        dataset_kwargs=dict(data_files={"test": str(path)}, cache_dir=str(tmp_path / "cache")),
        doc_to_text="ctx", doc_to_choice="endings", doc_to_target="label",
        metric_list=[{"metric": "acc"}, {"metric": "acc_norm"}],
    )  # fmt: skip
    manager = pytest.importorskip("lm_eval.tasks").TaskManager(include_defaults=False)
    found = harness.simple_evaluate(
        "hf", f"pretrained={tmp_path / 'model'}", [task], device="cpu", task_manager=manager
    )
    record = curve["main"]
    for name in "acc", "acc_stderr", "acc_norm", "acc_norm_stderr":
        assert record[name] == pytest.approx(found["results"]["rows"][f"{name},none"])
    right = [row["filtered_resps"][row["doc"]["label"]][0] for row in found["samples"]["rows"]]
    assert record["loss"] * record["tokens"] == pytest.approx(-sum(right), rel=1e-5)


def test_an_ending_longer_than_the_context_is_scored_whole(tmp_path, evaluate, figures):
    rows = questions(9, words=20)
    for step in 1, 2:
        saved(tmp_path / "run" / f"step-{step}", step)
    data = write_rows(tmp_path / "a.jsonl", [row | {"ctx": "a"} for row in rows])
    [curve] = evaluate(tmp_path / "run", "--data", data, "--plot", tmp_path / "a.png")
    assert curve["1"]["tokens"] == sum(1 + len(r["endings"][r["label"]].encode()) for r in rows)
    for axes, name in zip(figures[0].axes, ["acc", "acc_norm"], strict=True):
        assert list(axes.lines[0].get_ydata()) == [record[name] for record in curve.values()]


def test_questions_in_a_csv_file_score_alike_and_a_bad_label_is_named(tmp_path, evaluate):
    saved(tmp_path / "model")
    (tmp_path / "a.csv").write_text('Prompt;Choices;Label\r\nab;"[""c"", ""de""]";1\r\n')
    row = {"ctx": "ab", "endings": ["c", "de"], "label": 1}
    evaluate(tmp_path / "model", "--data", tmp_path / "a.csv")
    one, other = evaluate(tmp_path / "model", "--data", write_rows(tmp_path / "a.jsonl", [row]))
    assert one == other
    write_rows(tmp_path / "a.jsonl", [row, row | {"label": 2}])
    with pytest.raises(UserError, match="line 2: label is 2, and should be 0 to 1"):
        evaluate(tmp_path / "model", "--data", tmp_path / "a.jsonl")


@pytest.mark.parametrize("bias", [False, True])
def test_nanogpts_checkpoint_opens_wherever_a_model_is_named(
    bias, text, corpus, tmp_path, evaluate, monkeypatch
):
    monkeypatch.setattr("hf.hub.gpt2_tokenizer", lambda: BYTES)
    model, weights = random_model(vocab_size=50304, n_inner=64), {}
    for name, tensor in model.state_dict().items():
        if name.endswith("bias") and not bias:
            tensor.zero_()
        else:
            weights[f"_orig_mod.transformer.{name}"] = tensor.t() if ".c_" in name else tensor
    weights["_orig_mod.lm_head.weight"] = model.wte.weight.data
    sizes = dict(n_layer=2, n_head=2, n_embd=16, block_size=16, vocab_size=50304, bias=bias)
    (tmp_path / "out").mkdir()
    stored = dict(model=weights, model_args=sizes, optimizer={}, best_val_loss=torch.tensor(3.0))
    torch.save(stored, path := tmp_path / "out/ckpt.pt")

    assert torch.equal(checkpoint.load(path).model(IDS), model(IDS))
    save(tmp_path / "same", model)
    theirs, ours = evaluate(tmp_path / "out", tmp_path / "same", "--data", text)
    assert theirs["main"]["loss"] == ours["main"]["loss"]
    assert torch.equal(initial_model(corpus, init=str(path)).head, model.head[:257])
    torch.save(stored | {"config": Path()}, path)  # only tensors and plain values are unpickled
    with pytest.raises(UserError, match="more than tensors"):
        checkpoint.load(path)
