"""Choosing the device and the precision, compiling, and running out of memory."""

import shutil

import pytest
import torch
from helpers import (
    arguments,
    assert_same_run,
    finish,
    run_training,
    small_flags,
    small_settings,
    start,
)

import devices
import plan
from devices import Machine
from errors import UserError
from model import GPT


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


def test_out_of_memory_names_the_micro_batch(corpus, tmp_path, monkeypatch):
    monkeypatch.setattr(GPT, "forward", lambda *_, **__: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(UserError, match="--micro-batch below 8"):
        run_training(corpus, tmp_path)


@pytest.mark.parametrize("native, precision", [(True, "bf16"), (False, "fp16")])
def test_precision_follows_the_gpu(native, precision, monkeypatch):
    def supported(including_emulation=True):
        return native or including_emulation

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", supported)
    assert devices.choose_machine() == Machine(torch.device("cuda:0"), precision)


def test_mps_gets_fp32_and_no_compiling(corpus, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    machine, settings = devices.choose_machine(), small_settings(corpus)
    data = plan.load_data(settings)
    assert (machine.device.type, machine.precision) == ("mps", "fp32")
    assert not plan.make_plan(settings, data, plan.build_model(settings, data), machine).compile
