"""The commands on this machine's best device, beside the CPU. `make check-device` runs these, and
every other test that needs a GPU."""

import random

import pytest
import torch
from helpers import column, run_training, write_rows

import sample
import train
from benchmarks import sides
from devices import can_compile, choose_machine
from formats.vocabulary import save_tokenizer

# For each kind of device: the model that is trained, its steps, and the sequences in a step.
JOBS = {"cuda": ("gpt2_94m", 300, 8), "mps": ("gpt2_94m", 200, 1), "cpu": ("shakespeare", 45, 4)}
AS_BY_DEFAULT = dict(device="auto", precision="auto")


def greedy_text(run, capsys, *more):
    capsys.readouterr()
    words = ["--prompt", "import", "def", "--temperature", "0", "--max-tokens", "40"]
    sample.main([str(run), *words, *more])
    return capsys.readouterr().out


def test_a_preset_trains_resumes_and_writes_the_cpus_text(tmp_path, capsys):
    machine = choose_machine()
    preset, steps, batch_size = JOBS[machine.device.type]
    save_tokenizer(sides.pair_tokenizer(sides.shape(preset).vocab_size), tmp_path)
    run = tmp_path / "run"
    words = f"--preset {preset} --batch-size {batch_size} --max-tokens 1000000 --eval-every 0"
    words += " --val-tokens 4096 --log-every 1"
    words = [*words.split(), "--tokenizer", str(tmp_path), "--out", str(run)]
    train.main([*words, "--steps", str(steps // 3)])
    train.main([*words, "--steps", str(steps), *["--compile"] * can_compile(machine)])
    assert column(run, "step") == list(range(1, steps + 1))
    assert column(run, "val_loss")[-1] < 0.7 * column(run, "loss")[0]
    assert greedy_text(run, capsys) == greedy_text(run, capsys, "--device", "cpu")


@pytest.mark.parametrize("kind", ["uneven rows", "experts", "a condition"])
def test_reversing_words_is_learnt_as_in_fp32_on_the_cpu(kind, tmp_path):
    rng = random.Random(0)
    rows = []
    for _ in range(500):
        word = "".join(rng.choices("abc", k=rng.randint(1, 29)))
        rows.append({"prompt": word, "completion": word[::-1]})
        if kind == "a condition":
            rows[-1]["encoder_hidden_states"] = [[float(c == "a"), 1.0] for c in word]
    data = write_rows(tmp_path / "rows.jsonl", rows)
    flags = dict(n_embd=64, context=64, batch_size=16, steps=20, val_tokens=4096)
    flags["experts"] = 4 * (kind == "experts")
    here = run_training(data, tmp_path / "here", **flags, **AS_BY_DEFAULT)
    on_cpu = run_training(data, tmp_path / "cpu", **flags)
    assert column(here, "val_loss")[-1] == pytest.approx(column(on_cpu, "val_loss")[-1], abs=0.05)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no cuda device")
@pytest.mark.parametrize("micro_batch", [8, 4])
def test_cuda_graphs_change_no_result(micro_batch, corpus, tmp_path, capsys):
    flags = dict(n_embd=64, steps=12, eval_every=5, micro_batch=micro_batch, optimizer="adamw")
    flags["device"] = "cuda"
    plain = run_training(corpus, tmp_path / "plain", **flags)
    replayed = run_training(corpus, tmp_path / "replayed", **flags, cuda_graphs=True)
    for name in "loss", "grad_norm", "val_loss":
        assert column(replayed, name) == pytest.approx(column(plain, name), rel=1e-3)
    texts = [greedy_text(plain, capsys, flag) for flag in ("--cuda-graphs", "--no-cuda-graphs")]
    assert texts[0] == texts[1]
