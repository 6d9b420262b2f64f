"""Choosing the device and the precision, compiling, and running out of memory."""

import re
import shutil
import sys
from types import SimpleNamespace

import pytest
import torch
from helpers import (
    BYTES,
    CPU,
    IDS,
    arguments,
    assert_same_run,
    column,
    finish,
    random_model,
    run_training,
    small_flags,
    small_settings,
    start,
    uneven_rows,
    write,
)
from torch.utils._python_dispatch import TorchDispatchMode

import checkpoint
import devices
import plan
from batches import Batcher
from data import Example, Sampler
from devices import Machine
from errors import UserError
from generate import Sampling, generate
from model import GPT, GPTConfig
from training import parallel
from training.setup import bytes_per_token, fitting_tokens, speed_up
from training.validation import Validation


@pytest.mark.skipif(not shutil.which("c++"), reason="torch.compile needs a compiler")
@pytest.mark.skipif(" " in torch.__file__, reason="torch.compile cannot link from such a path")
def test_compiled_trains_as_eager_does(tmp_path, device):
    flags = dict(
        experts=3, n_layer=1, steps=3, optimizer="adamw", device=device.type, precision="fp32"
    )
    (tmp_path / "a.txt").write_text("the cat sat on the mat. " * 40)
    runs = [
        run_training(tmp_path / "a.txt", tmp_path / str(c), compile=c, **flags)
        for c in (False, True)
    ]
    assert_same_run(*runs, tolerance=1e-3)


def test_a_missing_compiler_names_the_flag(corpus, tmp_path):
    words = arguments(small_flags(corpus, tmp_path / "run", compile=True, n_layer=1))
    env = {"CXX": "no-such-compiler", "TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    _, err = finish(start("train.py", *words, env=env), status=1)
    assert "give --no-compile" in err.splitlines()[-1] and "Traceback" not in err


def test_out_of_memory_halves_a_micro_batch_that_we_chose(corpus, tmp_path, monkeypatch, capsys):
    whole, forward, rows = run_training(corpus, tmp_path / "whole"), GPT.losses, []

    def short_of_memory(model, ids, *others, **named):
        rows.extend(ids)
        if len(rows) > 24 and len(ids) > 2:  # from the fourth step on
            forward(model, ids, *others, **named).mean.backward()  # which leaves gradients behind
            torch.empty(2**60, dtype=torch.uint8)
        return forward(model, ids, *others, **named)

    with monkeypatch.context() as patch:
        patch.setattr(GPT, "losses", short_of_memory)
        halved = run_training(corpus, tmp_path / "halved")
        with pytest.raises(UserError, match="out of memory with --micro-batch 8"):
            run_training(corpus, tmp_path / "given", micro_batch=8)
    assert_same_run(halved, whole, 5e-5)
    assert re.findall(r"going on with (\d+) tokens", capsys.readouterr().err) == ["64", "32"]


@pytest.mark.parametrize(
    "owner, method, n_logged, saved",
    [
        (Sampler, "examples", 4, [3, 4]),
        (Validation, "metrics", 2, [3]),
        (Validation, "metrics", 5, [3, 6]),
        (parallel, "orthogonalise_together", 4, [3]),  # in the middle of an update
    ],
)
def test_out_of_memory_loses_no_finished_step(owner, method, n_logged, saved, corpus, tmp_path):
    flags = dict(micro_batch=4, eval_every=3)
    run, original = tmp_path / "run", getattr(owner, method)

    def short_of_memory(*given):
        if len(column(run, "step")) == n_logged:
            torch.empty(2**60, dtype=torch.uint8)
        return original(*given)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(UserError, match="out of memory"):
        patch.setattr(owner, method, short_of_memory)
        run_training(corpus, run, **flags)
    assert list(checkpoint.checkpoints(run)) == saved
    whole = run_training(corpus, tmp_path / "whole", **flags)
    assert_same_run(run_training(corpus, run, **flags), whole)
    for name in "step-000003", "step-000006":
        assert checkpoint.score_of(run / name) == checkpoint.score_of(whole / name)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no cuda device")
def test_a_cuda_card_that_is_mostly_taken_still_trains(corpus, tmp_path, capsys):
    flags = dict(n_embd=256, context=256, batch_size=512, steps=2, device="cuda", compile=False)
    torch.cuda.set_per_process_memory_fraction(5e8 / torch.cuda.mem_get_info()[1])
    try:
        assert column(run_training(corpus, tmp_path, **flags), "step") == [1, 2]
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert "out of memory; going on with" in capsys.readouterr().err


@pytest.mark.parametrize("checkpointing", [False, True])
def test_the_memory_estimate_covers_what_the_backward_pass_keeps(checkpointing):
    model, kept = random_model(n_layer=60, n_inner=64).train(), {}
    model.activation_checkpointing, model.chunked_loss = checkpointing, True

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        model.transform(torch.zeros(4, 16, dtype=int))
    weights = {p.untyped_storage().data_ptr() for p in model.parameters()}
    real = sum(t.untyped_storage().nbytes() for at, t in kept.items() if at not in weights) / 64
    assert real < bytes_per_token(model, Machine(CPU)) < 2 * real


@pytest.fixture
def one_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "init", lambda: None)
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
    monkeypatch.setattr(torch, "ones", lambda size, device: torch.zeros(size))


def test_a_gpu_that_torch_has_no_kernels_for_stops_the_run(one_gpu, monkeypatch):
    def kernel(size, device):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device")

    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch, "ones", kernel)
    with pytest.raises(UserError, match="no kernel image.*docs/install.md.*--device cpu"):
        devices.choose_machine()


@pytest.mark.parametrize("native, precision", [(True, "bf16"), (False, "fp16")])
def test_precision_follows_the_gpu(native, precision, one_gpu, monkeypatch):
    def supported(including_emulation=True):
        return native or including_emulation

    monkeypatch.setattr(torch.cuda, "is_bf16_supported", supported)
    assert devices.choose_machine() == Machine(torch.device("cuda:0"), precision)


def test_mps_gets_fp32_and_no_compiling(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    machine = devices.choose_machine()
    assert (machine.device.type, machine.precision) == ("mps", "fp32")
    assert not devices.can_compile(machine)


@pytest.mark.parametrize("has, precision", [("avx512_bf16", "bf16"), ("avx2", "fp32")])
@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="no oneDNN")
def test_bf16_is_the_default_where_the_cpu_has_it(has, precision, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {has: True})
    assert devices.choose_machine("cpu").precision == precision


def test_logits_far_from_zero_are_sampled_and_scored_exactly_in_16_bits(device):
    model, ids = random_model().to(device), IDS.to(device)
    model.wte.weight.data[:, 0] += 4
    model.ln_f.bias.data[0] = -25  # as in GPT-2, every logit is near -100
    exact, seen = model(ids), []
    with Machine(device, "bf16").evaluating(model):
        steer = lambda logits, written: seen.append(logits) or logits  # noqa: E731
        generate(model, BYTES, ids.tolist(), Sampling(1), steer=steer)
        pairs = (model(ids), exact), (seen[0], exact[:, -1])
    assert exact.mean() < -50
    for found, expected in pairs:
        assert (found.log_softmax(-1) - expected.log_softmax(-1)).abs().mean() < 0.05


@pytest.mark.parametrize("flag, n_graphs", [("compile", 2), ("cuda_graphs", 1)])
def test_the_blocks_and_the_loss_compile_whole_and_once(
    flag, n_graphs, corpus, tmp_path, monkeypatch
):
    graphs, compile = [], torch.compile

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    def tracing(function, mode=None, **options):
        return compile(function, backend=backend, fullgraph=True, **options)

    flags = dict(micro_batch=4, n_layer=3, eval_every=2, dropout=0.1)
    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", tracing)
    compiled = run_training(corpus, tmp_path / "compiled", **flags, **{flag: True})
    torch.compiler.reset()
    assert len(graphs) == n_graphs
    assert_same_run(compiled, run_training(corpus, tmp_path / "plain", **flags), 1e-5)


def test_accumulation_survives_a_graph_that_reuses_its_memory(corpus, tmp_path, monkeypatch):
    """As a CUDA graph does, each call here spoils the gradients that the last one gave out."""
    plain = run_training(corpus, tmp_path / "plain", micro_batch=2)
    given_out, is_first = {}, {}

    class Replayed(torch.nn.Sequential):
        def forward(self, *inputs, **named):
            for gradient in given_out.values():
                gradient.fill_(torch.nan)
            return self[0](*inputs, **named)

    def compile(model, **options):
        if not isinstance(model, GPT):
            return model
        for weight in model.parameters():  # the first gradient of a step is taken, not copied
            weight.register_hook(lambda _, w=weight: is_first.update({w: w.grad is None}))
            weight.register_post_accumulate_grad_hook(
                lambda w: given_out.update({w: w.grad} if is_first[w] else {})
            )
        return Replayed(model)

    monkeypatch.setattr(torch, "compile", compile)
    assert_same_run(plain, run_training(corpus, tmp_path / "run", micro_batch=2, cuda_graphs=True))


@pytest.mark.parametrize(
    "rows, steps, compiles", [(False, 6, False), (False, 10**12, True), (True, 10**12, False)]
)
def test_only_a_long_job_of_whole_windows_is_compiled_unasked(
    rows, steps, compiles, corpus, tmp_path, monkeypatch
):
    monkeypatch.setattr("training.setup.can_compile", lambda machine: True)
    settings = small_settings(uneven_rows(tmp_path / "rows.jsonl") if rows else corpus, steps=steps)
    data, machine = plan.load_data(settings), Machine(CPU)
    model = plan.build_model(settings, data)
    speed_up(model, settings, plan.make_plan(settings, data, model, machine), data, machine)
    assert model.compiled == compiles


def test_a_compiler_that_nobody_asked_for_may_fail(monkeypatch, capsys):
    def compile(function):
        raise RuntimeError("Python.h: No such file or directory")

    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    monkeypatch.setattr(torch, "compile", compile)
    assert not devices.can_compile(Machine(torch.device("cuda")))
    assert "goes on without it: Python.h" in capsys.readouterr().err


def test_a_small_card_is_filled_by_tokens(monkeypatch):
    card = SimpleNamespace(total_memory=8 * 2**30)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: card)
    with torch.device("meta"):
        model = GPT(GPTConfig())
    model.chunked_loss, machine = True, Machine(torch.device("cuda"), "bf16")
    tokens = fitting_tokens(model, machine)
    assert 4 * 1024 <= tokens < 8 * 1024
    examples = [Example.of(range(31))] * 250 + [Example.of(range(1025))] * 6
    groups = list(Batcher(256, 1024, machine.device, tokens).groups(examples))
    assert all(len(group) * len(examples[group[0]]) <= tokens for group in groups)
    assert max(map(len, groups)) >= 128


def test_generation_casts_no_experts_weights_again():
    model, casts = random_model(experts=4), []
    before = {name: weight.clone() for name, weight in model.state_dict().items()}

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            if operation is torch.ops.aten._to_copy.default:
                casts.append(args[0].numel())
            return operation(*args, **(kwargs or {}))

    with Machine(CPU, "bf16").evaluating(model):
        model(torch.tensor([[1]]))
        with Watch():
            model(torch.tensor([[2]]))
    assert max(casts) < model.h[0].mlp.c_fc.weight[0].numel()
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_fp32_on_a_card_is_not_tf32(one_gpu):
    assert devices.choose_machine("cuda", "fp32").dtype == torch.float32
    assert torch.get_float32_matmul_precision() == "highest"


@pytest.mark.parametrize(
    "card, has", [((7, 5), False), ((8, 6), False), ((9, 0), True), ((12, 0), False)]
)
def test_experts_are_one_kernel_only_where_the_card_has_it(card, has, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: card)
    machine = Machine(torch.device("cuda"), "bf16")
    assert devices.has_grouped_kernel(GPTConfig(experts=2), machine) == has


@pytest.mark.skipif(torch.cuda.is_available() or sys.platform == "win32", reason="pretends a GPU")
def test_a_gpu_that_torch_cannot_use_stops_the_run(tmp_path, monkeypatch):
    write(tmp_path, {"nvidia-smi": "#!/bin/sh\necho 'GPU 0: GeForce'"})
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.version, "cuda", None)
    with pytest.raises(UserError, match="built for the CPU only.*install.md.*--device cpu"):
        devices.choose_machine()
    assert devices.choose_machine("cpu").device == CPU
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert devices.choose_machine().device.type != "cuda"

    def init():
        raise RuntimeError("The NVIDIA driver on your system is too old")

    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "init", init)
    with pytest.raises(UserError, match="driver on your system is too old.*--device cpu"):
        devices.choose_machine("cuda")


def test_a_clock_that_seldom_ticks_stops_no_run(corpus, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("time.monotonic", lambda: 1.0)
    monkeypatch.setattr("support.console.StatusLine.is_due", lambda self: True)
    run_training(corpus, tmp_path)
    assert "tokens/s" in capsys.readouterr().err


def test_the_plan_names_the_micro_batch_that_runs(corpus, tmp_path, monkeypatch, capsys):
    losses, sizes = GPT.losses, set()
    monkeypatch.setattr("training.setup.fitting_tokens", lambda *_: 199 * 16)
    monkeypatch.setattr(GPT, "losses", lambda m, x, *a: sizes.add(len(x)) or losses(m, x, *a))
    run_training(corpus, tmp_path, batch_size=512, steps=1)
    assert f"micro-batch {max(sizes)}\n" in capsys.readouterr().err
