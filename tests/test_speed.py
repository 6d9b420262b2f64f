"""What makes a step fast, as far as that can be shown without a clock."""

import json
import sys
from collections import Counter

import numpy as np
import pytest
import torch
from helpers import CPU, random_model, small_settings, trainer_for, uneven_rows, write_rows
from torch.overrides import TorchFunctionMode

import bench
import bench_sides
import matmul
import prepare
from batches import collate
from data import Example
from devices import Machine


class Reads(TorchFunctionMode):
    """Counts the calls that would make the host wait for a GPU. Agreement among ranks is float64,
    and never on the device."""

    WAITING = {"item", "tolist", "numpy", "cpu", "nonzero", "__bool__", "__int__", "__float__"}

    def __init__(self):
        super().__init__()
        self.calls = Counter()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function.__name__ in self.WAITING and args[0].dtype != torch.float64:
            self.calls[function.__name__] += 1
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_the_host_waits_only_for_the_steps_loss_and_norm(optimizer, tmp_path):
    rows = uneven_rows(tmp_path / "rows.jsonl")
    trainer = trainer_for(small_settings(rows, micro_batch=1, optimizer=optimizer))
    row = trainer.step(trainer.restore(None))
    assert len(trainer.upcoming.batches) == 8  # the next step is loaded already
    with Reads() as reads:
        trainer.step(row)
    assert reads.calls == {"tolist": 1, "item": 1}


@pytest.fixture
def graphs(monkeypatch):
    """Compiles to a list of the graphs traced, and fails where a graph would break."""
    found, real = [], torch.compile

    def backend(graph, inputs):
        found.append(graph)
        return graph

    def compile(function, **options):
        return real(function, backend=backend, fullgraph=True, **options)

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", compile)
    monkeypatch.setattr("loss._compile", compile)
    yield found
    torch.compiler.reset()


def test_windows_compile_once_for_the_blocks_and_once_for_the_loss(corpus, graphs):
    trainer = trainer_for(small_settings(corpus, compile=True, micro_batch=4, n_layer=3))
    row = trainer.restore(None)
    for _ in range(3):
        row = trainer.step(row)
        trainer.validate(row["step"], None)
    assert len(graphs) == 2


def test_new_lengths_compile_nothing_new(graphs):
    model = random_model(context=64, condition_width=5).train()
    model.compile_blocks(any_shape=True)

    def step(rows, tokens, vectors):
        example = Example.of(range(tokens), condition=np.ones((vectors, 5)))
        model(*collate([example] * rows, CPU)).objective().backward()

    step(3, 10, 7)
    step(4, 20, 6)  # the loss learns here that its number of rows varies
    assert len(graphs) == 3
    for rows, tokens, vectors in np.random.default_rng(0).integers(3, 60, (10, 3)).tolist():
        step(rows, tokens, vectors)
    assert len(graphs) == 3


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="no oneDNN")
@pytest.mark.parametrize("rows", [(), (1, 1), (3, 7)])
@pytest.mark.parametrize("head", [False, True])
def test_onednns_product_equals_the_plain_one(rows, head, monkeypatch):
    monkeypatch.setattr(matmul, "_SLOW_MKL", True)
    monkeypatch.setattr(matmul, "_LARGE", 0)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 4)
    torch.manual_seed(0)
    x, grad = torch.randn(*rows, 6, requires_grad=True), torch.randn(*rows, 10)
    weight = (torch.randn(10, 6).T if head else torch.randn(6, 10)).requires_grad_()
    bias = [] if head else [torch.randn(10, requires_grad=True)]
    ours, plain = (
        (y, *torch.autograd.grad(y, [x, weight, *bias], grad))
        for y in (matmul.linear(x, weight, *bias), x @ weight + sum(bias))
    )
    assert "flatgpt_product" in ours[0].grad_fn.next_functions[0][0].name()
    torch.testing.assert_close(ours, plain)


@pytest.mark.parametrize("work", bench_sides.SIDES)
def test_every_side_runs(work, corpus):
    pytest.importorskip("transformers")
    small = dict(preset="shakespeare", model="shakespeare", tokenizer="bytes", data=str(corpus))
    job = bench_sides.make_job(Machine(CPU), new_tokens=4, steps=1, **small)
    for side in bench_sides.SIDES[work].values():
        assert 0 < side(job, Machine(CPU))["rate"] < np.inf


def test_autocast_casts_a_weight_once_for_all_generated_tokens():
    layer, x = random_model().h[0].mlp.c_fc, torch.zeros(1, 1, 16, dtype=torch.bfloat16)
    with torch.profiler.profile() as profile, torch.no_grad(), Machine(CPU, "bf16").autocast():
        for _ in range(5):
            layer(x)
    assert [event.name for event in profile.events()].count("aten::_to_copy") == 2  # and its bias


def test_padding_is_counted(tmp_path):
    rows = [{"prompt": "", "completion": "x" * length} for length in [9, 19, 20] * 30]
    source, data = str(write_rows(tmp_path / "a.jsonl", rows)), str(tmp_path / "data")
    prepare.main([source, "--tokenizer", "bytes", "--out", data])
    found = bench_sides.padding(bench_sides.Job(data=data, batch_size=81))
    assert found["unsorted"] == pytest.approx(1 - 17 / 21, abs=0.02)
    assert 0.02 < found["flatgpt"] < 0.1


def test_sides_take_turns_and_ratios_are_paired(corpus, tmp_path, capsys):
    peer = tmp_path / "a peer.py"
    peer.write_text("""print('{"rate": 100, "memory": 2e9}')""")
    command, out = f"'{sys.executable}' '{peer}'", tmp_path / "bench.json"
    job = ["--tokenizer", "bytes", "--data", str(corpus), "--device", "cpu", "--rounds", "1"]
    bench.main(["prepare", *job, "--peer", "other", command, "--out", str(out)])
    found = json.loads(out.read_text())["prepare"]
    assert list(found) == ["flatgpt", "tiktoken", "other"]
    assert f"{found['flatgpt'][0]['rate'] / 100:.2f}" in capsys.readouterr().out.splitlines()[-1]

    rates = {"flatgpt": [10, 20, 90], "peer": [5, 40, 30]}
    runs = {side: [{"rate": rate, "memory": 1} for rate in own] for side, own in rates.items()}
    assert "2.00 (0.50 to 3.00)" in bench.table(runs, 1)
