"""sweep.py trains each arm once for each seed, and pairs them."""

import json
import shutil

import numpy as np
import pytest
import torch
import torch._dynamo
from helpers import arguments, column, last_model, run_training, small_flags, stop_at, write_rows

import eval_revisions
import sweep
from errors import UserError
from formats.run_files import read_run, run_name
from scoring.results import Results


def test_the_default_is_nine_arms(corpus, tmp_path):
    flags = small_flags(corpus, tmp_path, steps=1, n_layer=1, difficulty="entropy", max_tokens=400)
    sweep.main([*arguments(flags), "--seeds", "1"])
    names = [arm["name"] for arm in json.loads((tmp_path / "sweep.json").read_text())["arms"]]
    assert len(names) == 9 and names[0] == "noop"
    for name in names[1:]:
        settings = read_run(tmp_path / name / "seed-0")["settings"]
        assert name == f"{settings['curriculum']}-{settings['difficulty']}"


def test_flags_vary_together_or_in_every_combination(corpus, tmp_path):
    words = [*arguments(small_flags(corpus, tmp_path, steps=1)), "--seeds", "1", "--vary"]
    sweep.main([*words, "experts+betas=0+.5 .6,4+.7 .8", "--vary", "shard=false,true"])
    runs = [read_run(run)["settings"] for run in sorted(tmp_path.glob("*/seed-0"))]
    assert [(s["experts"], s["betas"], s["shard"]) for s in runs] == [
        (*pair, shard) for pair in [(0, [0.5, 0.6]), (4, [0.7, 0.8])] for shard in (False, True)
    ]
    for wrong in "seed=1,2", "experts+n-inner=0,8":
        with pytest.raises(UserError, match="--vary"):
            sweep.main([*words, wrong])
    for wrong in "lr", "colour=red":
        with pytest.raises(SystemExit, match="2"):
            sweep.main([*words, wrong])
    with pytest.raises(UserError, match="the same --val"):
        sweep.main([*words, "max-tokens=500,900"])


def test_intervals_are_students():
    assert sweep.interval(np.array([1, 2, 3])) == pytest.approx(2.4841, abs=1e-3)
    assert sweep.interval(np.array([-1, 1] * 10 + [0])) == pytest.approx(2.086 / 21**0.5, rel=0.005)
    assert sweep.interval(np.ones(1)) is None


def test_a_sweep_resumes_pairs_its_seeds_and_drops_its_weights(
    corpus, tmp_path, capsys, monkeypatch
):
    pytest.importorskip("matplotlib")
    words = [*arguments(small_flags(corpus, tmp_path)), "--vary", "optimizer=adamw,muon"]
    words += ["--seeds", "2", "--drop-weights"]
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        stop_at(patch, 3)
        sweep.main(words)
    sweep.main(words)
    table, err = capsys.readouterr()
    assert "at step 3" in err and not list(tmp_path.rglob("step-*"))
    adamw, muon = (
        [tmp_path / f"optimizer={o}" / f"seed-{s}" for s in (0, 1)] for o in ("adamw", "muon")
    )
    assert column(adamw[0], "loss")[0] == column(muon[0], "loss")[0] != column(muon[1], "loss")[0]
    gaps = [
        column(m, "val_loss")[-1] - column(a, "val_loss")[-1]
        for a, m in zip(adamw, muon, strict=True)
    ]
    arm = json.loads((tmp_path / "sweep.json").read_text())["arms"][1]
    assert arm["difference"] == pytest.approx(sum(gaps) / 2)
    assert arm["interval"] == pytest.approx(12.706 * abs(gaps[0] - gaps[1]) / 2)
    assert f"{arm['difference']:+.4f}" in table and (tmp_path / "sweep.png").exists()

    stop_at(monkeypatch, 0)  # nothing is left to train
    sweep.main(words)
    assert capsys.readouterr().out == table
    with pytest.raises(UserError, match="other flags"):
        sweep.main([*words, "--lr", "0.1"])


def test_arms_are_equally_long_and_one_that_diverges_is_left_out(corpus, tmp_path):
    flags = small_flags(corpus, tmp_path, tokens_per_parameter=0.1)
    del flags["steps"]
    sweep.main([*arguments(flags), "--seeds", "1", "--vary", "experts+lr=0+1e-3,0+1e30,4+1e-3"])
    found = json.loads((tmp_path / "sweep.json").read_text())
    assert [arm["steps"] for arm in found["arms"]] == [9, 9]
    assert found["diverged"] == ["experts=0,lr=1e30"]


def test_a_flag_that_is_dropped_halfway_is_refused(corpus, tmp_path):
    words = ["--vary", "clip=1,2", "--seeds", "1", *arguments(small_flags(corpus, tmp_path))]
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit):
        stop_at(patch, 3)
        sweep.main([*words, "--lr", "1e-5"])
    with pytest.raises(UserError, match="other flags"):
        sweep.main(words)


def test_arms_are_scored_on_the_same_text_or_refused(corpus, tmp_path):
    found = swept(corpus, tmp_path / "text", "--vary", "context=32,16", val_tokens=60)
    assert found["metric"] == "val_bits_per_byte"
    for run in (tmp_path / "text").glob("*/seed-0"):
        eval_revisions.main([str(run), "--out", str(run / "all.json")])
        [(_, _, curve)] = Results(run / "all.json").curves()
        assert column(run, "val_loss")[-1] == pytest.approx(curve["2"]["loss"])
    rows = [{"prompt": f"{n:20}", "completion": "a", "title": f"b{n} c"} for n in range(30)]
    rows += [{"prompt": str(n), "completion": "a", "title": "d"} for n in range(30)]
    table = write_rows(tmp_path / "rows.jsonl", rows)
    for varied in "context=32,16", "text-field=title,prompt":
        with pytest.raises(UserError, match="scored on different text"):
            swept(table, tmp_path / "rows", "--vary", varied, val_tokens=60)


def test_a_sweep_of_branches(corpus, tmp_path):
    parent = run_training(corpus, tmp_path / "parent", steps=4, schedule="constant")
    words = ["--steps", "6", "--seeds", "2", "--vary", "schedule=constant,linear"]
    sweep.main(["--branch", str(parent), "--out", str(tmp_path / "sweep"), *words])
    runs = sorted((tmp_path / "sweep").glob("*/seed-*"))
    assert all(column(run, "loss")[:4] == column(parent, "loss") for run in runs)
    assert len({column(run, "loss")[5] for run in runs}) == 4
    run_training(corpus, parent, steps=6, schedule="constant")
    assert column(runs[0], "loss") == column(parent, "loss")


def test_every_shape_of_a_sweep_is_compiled(corpus, tmp_path, monkeypatch):
    widths, compile = set(), torch.compile

    def backend(graph, inputs):
        widths.update(x.shape[-1] for x in inputs if torch.is_tensor(x) and x.ndim == 3)
        return graph

    monkeypatch.setattr(torch, "compile", lambda f, **options: compile(f, backend=backend))
    monkeypatch.setattr(torch._dynamo.config, "recompile_limit", 1)
    flags = small_flags(corpus, tmp_path, steps=1, n_layer=1, compile=True)
    sweep.main([*arguments(flags), "--seeds", "1", "--vary", "n-embd=8,12"])
    torch.compiler.reset()
    assert widths == {8, 12}


def swept(corpus, out, *words, **flags):
    sweep.main([*arguments(small_flags(corpus, out, steps=2, **flags)), "--seeds", "1", *words])
    return json.loads((out / "sweep.json").read_text())


def test_muons_rate_follows_a_varied_lr_unless_it_is_given(corpus, tmp_path, capsys):
    def rates(out, **flags):
        swept(corpus, tmp_path / out, "--vary", "lr=0.003,0.012", **flags)
        runs = sorted((tmp_path / out).glob("*/seed-0"))
        return [read_run(run)["settings"]["muon_lr"] for run in runs]

    plain = read_run(run_training(corpus, tmp_path / "plain", steps=1))["settings"]
    ratio = plain["muon_lr"] / plain["lr"]
    assert rates("default") == pytest.approx([0.003 * ratio, 0.012 * ratio])
    assert f"0.012  {0.012 * ratio:7.3g}" in capsys.readouterr().out
    assert rates("base", lr=0.002) == pytest.approx([0.03, 0.12])
    assert rates("given", muon_lr=0.5) == [0.5, 0.5]
    with pytest.raises(UserError, match="--muon-lr has no effect"):
        swept(corpus, tmp_path / "adamw", "--vary", "muon-lr=0.1,0.2", optimizer="adamw")


@pytest.mark.parametrize("best, choose", [("val_loss", np.argmin), ("val_top5", np.argmax)])
def test_the_best_arm_is_named_and_one_number_is_an_axis(
    best, choose, corpus, tmp_path, monkeypatch
):
    pytest.importorskip("matplotlib")
    drawn = []
    monkeypatch.setattr("training.plots.save", lambda axes, path: drawn.append(axes))
    found = swept(corpus, tmp_path, "--vary", "n-embd=32,8,16", best=best)
    runs = [tmp_path / f"n-embd={width}" / "seed-0" for width in (8, 16, 32)]
    scores = [column(run, best)[-1] for run in runs]
    assert drawn[-1].lines[-1].get_xydata().T.tolist() == [[8, 16, 32], scores]
    assert run_name(runs[choose(scores)]) == f"{found['best']}/seed-0"
    text, size = (tmp_path / "sweep.txt").read_text(), last_model(runs[0]).parameters()
    assert f"best: {found['best']}" in text
    assert [f"{sum(map(torch.numel, size)):,}", "256"] == text.splitlines()[2].split()[-3:-1]


def test_a_stored_sweep_keeps_its_arms_and_a_new_one_has_no_commas(corpus, tmp_path):
    words = ["--vary", "lr+n-embd=0.01+16,0.02+8"]
    new, old = tmp_path / "new", tmp_path / "old"
    swept(corpus, new, *words, preset="shakespeare")
    assert [run.parent.name.count(",") for run in new.glob("*/seed-0")] == [0, 0]

    (old / "lr=0.01,n-embd=16" / "seed-0").mkdir(parents=True)  # as the last release began it
    swept(corpus, old, *words, preset="shakespeare")
    shutil.rmtree(old / "lr=0.02,n-embd=8")
    swept(corpus, old, *words, preset="shakespeare")
    for name in "lr=0.01,n-embd=16", "lr=0.02,n-embd=8":
        settings = read_run(old / name / "seed-0")["settings"]
        assert (settings["muon_lr"], settings["n_inner"]) == (0.045, 192)
