"""Choosing the device and the precision, compiling, and running out of memory."""

import re
import shutil
import sys

import pytest
import torch
from helpers import (
    CPU,
    arguments,
    assert_same_run,
    column,
    finish,
    random_model,
    run_training,
    small_flags,
    small_settings,
    start,
)
from support import failures

import devices
import plan
import train
from devices import Machine, bytes_per_token
from errors import UserError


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
    assert err.endswith("give --no-compile\n") and "Traceback" not in err


def test_out_of_memory_halves_a_micro_batch_that_we_chose(corpus, tmp_path, monkeypatch, capsys):
    whole, step = run_training(corpus, tmp_path / "whole", save_every=2), train.train_step

    def short_of_memory(number, work, *others):
        found = step(number, work, *others)  # so the weights have moved already
        if number == 3 and len(work.micro_batches) < 4:
            torch.empty(2**60, dtype=torch.uint8)
        return found

    monkeypatch.setattr(train, "train_step", short_of_memory)
    assert_same_run(run_training(corpus, tmp_path / "halved", save_every=2), whole, 5e-5)
    assert re.findall(r"going on with --micro-batch (\d)", capsys.readouterr().err) == ["4", "2"]
    with pytest.raises(UserError, match="--micro-batch below 8"):
        run_training(corpus, tmp_path / "given", micro_batch=8)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no cuda device")
def test_a_cuda_card_that_is_mostly_taken_still_trains(corpus, tmp_path, capsys):
    flags = dict(n_embd=256, context=256, batch_size=512, steps=2, device="cuda", compile=False)
    torch.cuda.set_per_process_memory_fraction(5e8 / torch.cuda.mem_get_info()[1])
    try:
        assert column(run_training(corpus, tmp_path, **flags), "step") == [1, 2]
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert "going on with --micro-batch" in capsys.readouterr().err


@pytest.mark.parametrize("checkpointing", [False, True])
def test_the_memory_estimate_covers_what_the_backward_pass_keeps(checkpointing):
    model, kept = random_model(n_layer=60, n_inner=64).train(), {}
    model.activation_checkpointing = checkpointing

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        model.transform(torch.zeros(4, 16, dtype=int))
    weights = {p.untyped_storage().data_ptr() for p in model.parameters()}
    real = sum(t.untyped_storage().nbytes() for at, t in kept.items() if at not in weights) / 64
    assert real < bytes_per_token(model, CPU, torch.float32) < 2 * real


@pytest.mark.parametrize(
    "error, capability, advice",
    [
        (
            "The NVIDIA driver on your system is too old (found version 12040)",
            (9, 0),
            "driver.*cu126",
        ),
        ("CUDA error: no kernel image is available", (7, 0), "no kernels for the Card.*cu126"),
        ("CUDA error: no kernel image is available", (12, 0), "no kernels for the Card.*cu130"),
        ("CUDA-capable device(s) is/are busy", (9, 0), "busy"),
    ],
)
def test_a_card_that_torch_cannot_use_is_explained(error, capability, advice, monkeypatch):
    def fail(_):
        raise RuntimeError(error)

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "set_device", fail)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Card")
    with pytest.raises(UserError, match=advice):
        devices.choose_machine()


@pytest.mark.skipif(sys.platform != "linux", reason="stands in for nvidia-smi with a script")
def test_a_card_that_torch_does_not_see_is_mentioned(tmp_path, monkeypatch, capsys):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'GPU 0: Card'")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    failures.warn_of_unseen_card.cache_clear()
    devices.choose_machine("cpu")
    assert not capsys.readouterr().err
    devices.choose_machine()
    assert "warning: using the CPU" in capsys.readouterr().err


@pytest.mark.parametrize("native, precision", [(True, "bf16"), (False, "fp16")])
def test_precision_follows_the_gpu(native, precision, monkeypatch):
    def supported(including_emulation=True):
        return native or including_emulation

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(devices, "use_card", lambda _: None)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", supported)
    assert devices.choose_machine() == Machine(torch.device("cuda:0"), precision)


def test_mps_gets_fp32_and_no_compiling(corpus, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    machine, settings = devices.choose_machine(), small_settings(corpus)
    data = plan.load_data(settings)
    assert (machine.device.type, machine.precision) == ("mps", "fp32")
    assert not plan.make_plan(settings, data, plan.build_model(settings, data), machine).compile


@pytest.mark.parametrize(
    "has, rules, precision",
    [("avx512_bf16", 2, "bf16"), ("amx_bf16", 1, "fp32"), ("avx2", 2, "fp32")],
)
@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="no oneDNN")
def test_bf16_is_the_default_where_the_cpu_has_it(has, rules, precision, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {has: True})
    assert devices.choose_machine("cpu", "auto", rules).precision == precision
