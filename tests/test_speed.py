"""What makes a step fast, as far as that can be shown without a clock."""

from collections import Counter

import numpy as np
import pytest
import torch
from helpers import CPU, random_model, small_settings, trainer_for, uneven_rows
from torch.overrides import TorchFunctionMode

from batches import collate
from data import Example
from devices import Machine
from kernels import matmul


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
    trainer.advance()
    assert len(trainer.upcoming.micro_batches) == 8  # the next step is loaded already
    with Reads() as reads:
        trainer.advance()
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
    for _ in range(3):
        trainer.advance()
        trainer.validator.metrics(0)
    assert len(graphs) == 2


def test_new_lengths_compile_nothing_new(graphs):
    model = random_model(context=64, condition_width=5).train()
    model.compile_blocks(any_shape=True)

    def step(rows, tokens, vectors):
        example = Example.of(range(tokens), condition=np.ones((vectors, 5)))
        model(*collate([example] * rows, CPU)).objective().backward()

    step(3, 10, 7)
    step(4, 20, 6)  # the loss learns here that its number of targets varies
    assert len(graphs) == 3
    for rows, tokens, vectors in np.random.default_rng(0).integers(3, 60, (10, 3)).tolist():
        step(rows, tokens, vectors)
    assert len(graphs) == 3


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="no oneDNN")
@pytest.mark.parametrize("rows", [(), (1, 1), (3, 7)])
@pytest.mark.parametrize("head", [False, True])
def test_onednns_product_equals_the_plain_one(rows, head, monkeypatch):
    monkeypatch.setattr(matmul, "SLOW_MKL", True)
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


def test_autocast_casts_a_weight_once_for_all_generated_tokens():
    layer, x = random_model().h[0].mlp.c_fc, torch.zeros(1, 1, 16, dtype=torch.bfloat16)
    with torch.profiler.profile() as profile, torch.no_grad(), Machine(CPU, "bf16").autocast():
        for _ in range(5):
            layer(x)
    assert [event.name for event in profile.events()].count("aten::_to_copy") == 2  # and its bias
