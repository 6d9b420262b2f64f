"""What makes a step fast, as far as that can be shown without a clock."""

import shutil
from collections import Counter
from threading import Event, current_thread
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import BYTES, CPU, random_model, run_training, small_settings, trainer_for, uneven_rows
from torch._inductor.utils import run_and_get_code
from torch.overrides import TorchFunctionMode

import loss
from batches import collate
from checkpoint import Saver
from data import Example
from generate import Sampling, next_tokens
from train import Trainer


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
def test_the_host_waits_only_for_a_step_that_is_logged(optimizer, tmp_path):
    rows, logged = uneven_rows(tmp_path / "rows.jsonl"), []
    trainer = trainer_for(small_settings(rows, micro_batch=1, optimizer=optimizer, log_every=3))
    trainer.watch.silent = True
    for step in 1, 2, 3:
        with Reads() as reads:
            trainer.advance()
            trainer.record(SimpleNamespace(log=logged.append))
        assert reads.calls == ({"tolist": 2, "item": 1} if step == 3 else {})
    assert [metrics["step"] for metrics in logged] == [3]


def test_training_goes_on_while_a_checkpoint_is_written(corpus, tmp_path, monkeypatch):
    flags = dict(save_every=3, dropout=0.1)
    whole, save, later = run_training(corpus, tmp_path / "whole", **flags), Saver.save, Event()
    advance = Trainer.advance
    monkeypatch.setattr(Trainer, "advance", lambda t: (advance(t), t.step == 5 and later.set()))
    monkeypatch.setattr(Saver, "save", lambda *a, **k: later.wait(30) and save(*a, **k))
    slow = run_training(corpus, tmp_path / "slow", **flags)
    for file in "pytorch_model.bin", "resume.pt":
        torch.testing.assert_close(
            *(torch.load(run / "step-000003" / file) for run in (whole, slow)), rtol=0, atol=0
        )


def test_no_writing_thread_outlives_its_checkpoint(corpus, tmp_path, monkeypatch):
    threads, save = [], Saver.save
    monkeypatch.setattr(
        Saver, "save", lambda *a, **k: (threads.append(current_thread()), save(*a, **k))
    )
    run_training(corpus, tmp_path / "run", save_every=2)
    assert len(set(threads)) == len(threads) == 3


def test_generation_meets_few_shapes():
    model, shapes = random_model(context=200), set()
    attention = model.h[0].attn
    attend = attention.attend
    attention.attend = lambda q, k, *a, **n: shapes.add((q.shape, k.shape)) or attend(q, k, *a, **n)
    for length in range(1, 9):
        list(next_tokens(model, BYTES, [[1] * length], Sampling(150)))
    assert len(shapes) == 4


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


@pytest.mark.skipif(not shutil.which("c++") or " " in torch.__file__, reason="cannot compile")
def test_the_compiled_loss_is_right_without_a_scatter(device):
    logits, ids = torch.randn(16, 128, device=device), torch.arange(16, device=device)
    expected = loss._loss_and_gradient(logits.clone(), ids, 101, 0.1)
    found, [code] = run_and_get_code(torch.compile(loss._loss_and_gradient), logits, ids, 101, 0.1)
    torch.testing.assert_close(found, expected)
    assert "scatter_add" not in code
