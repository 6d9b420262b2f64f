"""Small models, small corpora, and ways to run the commands."""

import json
import os
import random
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import torch

import checkpoint
import plan
from config import make_settings
from devices import Machine
from flags import flag_name
from model import GPT, GPTConfig
from runs import read_metrics
from train import Trainer, train
from watch import Watch

ROOT = Path(__file__).parent.parent
CPU = torch.device("cpu")
SMALL = dict(
    tokenizer="bytes", n_layer=2, n_head=2, n_embd=16, context=16, batch_size=8, steps=6,
    log_every=1, val_tokens=128, device="cpu",
)  # fmt: skip
WORDS = ["the", "a", "cat", "dog", "sat", "ran", "on", "under", "café", "mat.", "don't", "42\n"]


def prose(words, seed=0):
    return " ".join(random.Random(seed).choices(WORDS, k=words))


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path


def uneven_rows(path, n=30):
    """Prompts and completions whose lengths, and numbers of targets, differ widely."""
    rng = random.Random(0)
    rows = [
        {
            "prompt": prose(9, i)[: rng.randint(0, 5)],
            "completion": prose(9, -i)[: rng.randint(1, 9)],
        }
        for i in range(n)
    ]
    return write_rows(path, rows)


def random_model(seed=0, **shape):
    """No weight is left at 0 or 1, where a mistake could hide."""
    shape = dict(vocab_size=257, context=16, n_layer=2, n_head=2, n_embd=16, n_inner=24) | shape
    model = GPT(GPTConfig(**shape))
    generator = torch.Generator().manual_seed(seed)
    for parameter in model.parameters():
        parameter.data += 0.2 * torch.randn(parameter.shape, generator=generator)
    return model.eval()


def small_flags(data, out, **flags):
    small = SMALL
    if "init" in flags:
        small = {k: v for k, v in SMALL.items() if not k.startswith(("n_", "tokenizer", "context"))}
    if "epochs" in flags:
        small = {k: v for k, v in small.items() if k != "steps"}
    data = data if isinstance(data, list) else [data]
    return small | dict(data=[str(source) for source in data], out=str(out)) | flags


def small_settings(data, out="unused", **flags):
    return make_settings(**small_flags(data, out, **flags))


def run_training(data, out, **flags):
    settings = small_settings(data, out, **flags)
    return train(settings, plan.load_data(settings))


def trainer_for(settings, data=None, machine=None):
    data, machine = data or plan.load_data(settings), machine or Machine(CPU)
    model = plan.build_model(settings, data)
    torch.manual_seed(0)
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    settings = plan.complete(settings, data, model, machine)
    return Trainer(model, data, settings, machine, Watch(settings.steps, machine))


def arguments(flags):
    words = []
    for name, value in flags.items():
        values = [] if value is True else value if isinstance(value, list) else [value]
        words += [flag_name(name), *map(str, values)]
    return words


def start(script, *words, ranks=1, env=None):
    torchrun = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"]
    return subprocess.Popen(
        [sys.executable, *(torchrun if ranks > 1 else []), script, *map(str, words)],
        cwd=ROOT,
        env=os.environ | {"OMP_NUM_THREADS": "1"} | (env or {}),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        encoding="utf-8",
    )


def finish(process, status=0):
    out, err = process.communicate(timeout=600)
    assert process.returncode == status, err
    return out, err


def start_training(data, out, ranks=1, **flags):
    return start("train.py", *arguments(small_flags(data, out, **flags)), ranks=ranks)


def wait_for(condition, process):
    deadline = time.monotonic() + 300
    while not condition():
        assert process.poll() is None, process.communicate()[1]
        assert time.monotonic() < deadline
        time.sleep(0.001)


def last_weights(run):
    return checkpoint.load(list(checkpoint.checkpoints(run).values())[-1]).model.state_dict()


def column(run, name):
    return [row[name] for row in read_metrics(run) if name in row]


def assert_same_run(one, other, tolerance=0.0):
    torch.testing.assert_close(last_weights(one), last_weights(other), rtol=0, atol=tolerance)
    assert column(one, "step") == column(other, "step")
    # Adam and Muon hide a gradient of the wrong size; its logged norm does not.
    for name in "loss", "grad_norm", "val_loss", "tokens":
        torch.testing.assert_close(column(one, name), column(other, name), rtol=tolerance, atol=0)


def flat(dataset):
    return dataset.examples(np.arange(len(dataset)))
