"""bench.py runs each side, in turns, and compares them fairly."""

import json
import re
import sys

import numpy as np
import pytest
from helpers import CPU, write_rows

import bench
from benchmarks import check_device, sides
from devices import Machine
from ingest import folders


@pytest.mark.parametrize("work", sides.SIDES)
def test_every_side_runs(work, corpus):
    pytest.importorskip("transformers")
    small = dict(preset="shakespeare", model="shakespeare", tokenizer="bytes", data=str(corpus))
    job = sides.make_job(Machine(CPU), new_tokens=4, steps=1, **small)
    for side in sides.SIDES[work].values():
        assert 0 < side(job, Machine(CPU))["rate"] < np.inf


def test_padding_is_counted(tmp_path):
    rows = [{"prompt": "", "completion": "x" * length} for length in [9, 19, 20] * 30]
    source, data = str(write_rows(tmp_path / "a.jsonl", rows)), str(tmp_path / "data")
    folders.main([source, "--tokenizer", "bytes", "--out", data])
    found = sides.padding(sides.Job(data=data, batch_size=81))
    assert found["unsorted"] == pytest.approx(1 - 17 / 21, abs=0.02)
    assert 0.1 < found["flatgpt"] < 0.35


def test_sides_take_turns_and_ratios_are_paired(corpus, tmp_path, capsys):
    peer = tmp_path / "a peer.py"
    peer.write_text("""print('{"rate": 100, "memory": 2e9}')""")
    command, out = f"'{sys.executable}' '{peer}'", tmp_path / "bench.json"
    job = ["--tokenizer", "bytes", "--data", str(corpus), "--device", "cpu", "--rounds", "2"]
    bench.main(["prepare", *job, "--peer", "other", command, "--out", str(out)])
    table, turns = capsys.readouterr()
    assert re.findall(r"round \d: (\w+)", turns) == ["flatgpt", "tiktoken", "other"] * 2
    ours = [run["rate"] for run in json.loads(out.read_text())["prepare"]["flatgpt"]]
    assert f"({min(ours) / 100:.2f} to {max(ours) / 100:.2f})" in table.splitlines()[-1]

    rates = {"flatgpt": [10, 20, 90], "peer": [5, 40, 30]}
    runs = {side: [{"rate": rate, "memory": 1} for rate in own] for side, own in rates.items()}
    assert "2.00 (0.50 to 3.00)" in bench.table(runs, 1)


def test_the_device_check_goes_on_past_a_failure(monkeypatch, capsys):
    def broken(*_):
        raise RuntimeError("no | good")

    monkeypatch.setattr(check_device.Checks, "like_the_cpu", broken)
    monkeypatch.setattr(check_device, "_need", lambda name: __import__(f"no_{name}"))
    with pytest.raises(SystemExit, match="1"):
        check_device.main(["--device", "cpu"])
    rows = [line.split(" | ") for line in capsys.readouterr().out.splitlines()[-7:]]
    assert [row[1] for row in rows] == ["ok"] * 2 + ["FAILED"] * 3 + ["skipped"] * 2
    assert "resumed at" in rows[0][3] and rows[2][3] == "no / good |"
