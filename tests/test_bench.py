"""bench.py runs each side, in turns, and compares them fairly."""

import importlib
import io
import json
import re
import subprocess
import sys
from contextlib import redirect_stdout
from dataclasses import replace

import pytest
from helpers import write_rows

import bench
from benchmarks import sides
from errors import UserError
from ingest import folders

SMALL = "--preset shakespeare --model shakespeare --tokenizer bytes --device cpu --precision fp32"
RUN = subprocess.run


def run_here(words, **options):
    """subprocess.run, but one of our commands runs in this process, to save its imports."""
    script = re.search(r"\b(bench)\.py$", str(words[1]))
    if not script:
        return RUN(words, **options)
    with redirect_stdout(io.StringIO()) as printed:
        importlib.import_module(script[1]).main(words[2:])
    return subprocess.CompletedProcess(words, 0, printed.getvalue(), "")


@pytest.fixture
def measure(corpus, tmp_path, monkeypatch):
    monkeypatch.setattr(sides, "matmul_rate", lambda machine: 1e11)  # which takes seconds

    def measure(*words):
        out = tmp_path / "bench.json"
        bench.main([*SMALL.split(), "--data", str(corpus), "--out", str(out), *words])
        return json.loads(out.read_text())

    return measure


def test_every_side_runs(measure, monkeypatch):
    pytest.importorskip("transformers")
    monkeypatch.setattr(subprocess, "run", run_here)
    works = ["train", "finetune", "generate", "score", "prepare"]
    found = measure(*works, "--rounds", "1", "--steps", "1", "--new-tokens", "4")
    for work in works:
        [ours], [theirs] = found[work].values()
        assert 1 < ours["rate"] < 1e9 and 1 < theirs["rate"] < 1e9


def test_the_small_step_dispatches_few_operations_for_each_layer(measure, monkeypatch):
    pytest.importorskip("transformers")
    monkeypatch.setattr(subprocess, "run", run_here)
    monkeypatch.setattr(sides, "SMALL", replace(sides.SMALL, context=8, n_embd=12, n_inner=48))
    [ours], [theirs] = measure("step", "--rounds", "1", "--steps", "1")["step"].values()
    assert 6 * 20 < ours["operations"] < 2 * theirs["operations"]


def test_padding_is_counted(measure, tmp_path):
    rows = [{"prompt": "", "completion": f"{n:{size}}"} for n, size in enumerate([9, 19, 20] * 30)]
    source, data = str(write_rows(tmp_path / "a.jsonl", rows)), str(tmp_path / "data")
    folders.main([source, "--tokenizer", "bytes", "--out", data])
    found = measure("padding", "--data", data, "--batch-size", "81")["padding"]
    assert found["unsorted"] == pytest.approx(1 - 17 / 21, abs=0.02)
    assert 0.1 < found["flatgpt"] < 0.35


def test_sides_take_turns_and_ratios_are_paired(measure, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(subprocess, "run", run_here)
    peer = tmp_path / "a peer.py"
    peer.write_text("""print('{"rate": 100, "memory": 2e9}')""")
    peers = ["--peer", "other", f"'{sys.executable}' '{peer}'"]
    peers += ["--peer", "idle", f"'{sys.executable}' -c 'print(\"null\")'"]
    ours = [
        run["rate"] for run in measure("prepare", "--rounds", "2", *peers)["prepare"]["flatgpt"]
    ]
    table, turns = capsys.readouterr()
    assert re.findall(r"round \d: (\w+)", turns) == ["flatgpt", "tiktoken", "other"] * 2
    assert f"({min(ours) / 100:.2f} to {max(ours) / 100:.2f})" in table.splitlines()[-1]

    rates = {"flatgpt": [10, 20, 90], "peer": [5, 40, 30]}
    runs = {side: [{"rate": rate, "memory": 1} for rate in own] for side, own in rates.items()}
    assert "2.00 (0.50 to 3.00)" in bench.table(runs, 1)


def test_a_side_that_fails_in_its_own_process_says_why(measure, capsys):
    pytest.importorskip("transformers")
    with pytest.raises(UserError, match="flatgpt ended generate with status 1"):
        measure("generate", "--new-tokens", "99")
    assert "--new-tokens must be at most 48" in capsys.readouterr().err
