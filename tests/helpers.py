"""Small models, small corpora, and ways to run the commands."""

import argparse
import json
import os
import random
import runpy
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch

import checkpoint
import plan
from config import Reading, make_settings
from data import Sampler
from formats import checks
from ingest import corpora, dividing, folders, survey
from model import GPT, Condition, GPTConfig
from runs import read_metrics
from support.console import Skipped
from support.flags import flag_name
from tokenizer import Tokenizer
from train import train

ROOT = Path(__file__).parent.parent
_FOLDERS = [
    "support",
    "formats",
    "training",
    "hf",
    "ingest",
    "scoring",
    "benchmarks",
    "recipes",
    "examples",
]
SOURCES = [*ROOT.glob("*.py"), *(path for name in _FOLDERS for path in (ROOT / name).rglob("*.py"))]
CPU = torch.device("cpu")
BYTES = Tokenizer.from_merges()
IDS = torch.arange(12)[None]
SMALL = dict(
    tokenizer="bytes", n_layer=2, n_head=2, n_embd=16, context=16, batch_size=8, steps=6,
    log_every=1, val_tokens=128, device="cpu", precision="fp32",
)  # fmt: skip
PITCHES = {"low": 300, "mid": 900, "top": 2400}
MAJOR = [0, 4, 7, 0, 2, 4, 5, 7, 9, 11, 12, 7]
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


def arguments(flags):
    words = []
    for name, value in flags.items():
        values = [] if value is True else value if isinstance(value, list) else [value]
        words += [flag_name(name), *map(str, values)]
    return words


def start(script, *words, ranks=1, env=None):
    torchrun = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"]
    env = os.environ | {"OMP_NUM_THREADS": "1"} | (env or {})
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), env.get("PYTHONPATH")]))
    script = str(ROOT / script) if str(script).endswith(".py") else script
    return subprocess.Popen(
        [sys.executable, *(torchrun if ranks > 1 else []), script, *map(str, words)],
        env=env,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        encoding="utf-8",
    )


def finish(process, status=0, seconds=600):
    out, err = process.communicate(timeout=seconds)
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


def last_model(run):
    return checkpoint.load(list(checkpoint.checkpoints(run).values())[-1]).model


def last_weights(run):
    return last_model(run).state_dict()


def column(run, name):
    return [metrics[name] for metrics in read_metrics(run) if name in metrics]


def assert_same_run(one, other, tolerance=0.0):
    a, b = (last_model(run) for run in (one, other))
    if tolerance:
        # Some weights have no effect, such as the keys' bias, and the optimizer scales up the
        # rounding in their gradients. So compare what the models compute.
        torch.testing.assert_close(some_logits(a), some_logits(b), rtol=0, atol=20 * tolerance)
    else:
        torch.testing.assert_close(a.state_dict(), b.state_dict(), rtol=0, atol=0)
    assert column(one, "step") == column(other, "step")
    # Adam and Muon hide a gradient of the wrong size; its logged norm does not.
    for name in "loss", "grad_norm", "val_loss", "tokens":
        torch.testing.assert_close(column(one, name), column(other, name), rtol=tolerance, atol=0)


@torch.no_grad()
def some_logits(model):
    width = model.config.condition_width
    condition = Condition(torch.ones(1, 1, width), torch.ones(1, 1, dtype=torch.bool))
    return model(97 + IDS, condition=condition if width else None)


def flat(dataset):
    return dataset.examples(np.arange(len(dataset)))


def stop_at(monkeypatch, steps_done):
    """Press Ctrl-C as the step after these draws its examples."""
    examples = Sampler.examples

    def interrupted(order, step, *rank):
        if step >= steps_done:
            signal.raise_signal(signal.SIGINT)
        return examples(order, step, *rank)

    monkeypatch.setattr(Sampler, "examples", interrupted)


def interrupted_at(steps_done, data, out, **flags):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit, match="130"):
        stop_at(patch, steps_done)
        run_training(data, out, **flags)


def save(folder, model, tokenizer=BYTES):
    measured = checks.measure(model, checks.filler(model, tokenizer.end), tokenizer.end)
    checkpoint.save(folder, model, tokenizer, measured)
    return model


def saved(folder, seed=0, tokenizer=BYTES):
    return save(folder, random_model(seed, vocab_size=len(tokenizer)), tokenizer)


def initial_model(data, **flags):
    settings = small_settings(data, **flags)
    return plan.build_model(settings, plan.load_data(settings)).eval()


def opened(path, tokenizer=BYTES, **reading):
    return corpora.open_sources(source(path, **reading), tokenizer, Reading(**reading))[0]


def source(path, **reading):
    found = survey.find(str(path), Reading(**reading), skipped := Skipped())
    skipped.report()
    return [found]


def documents(corpus):
    text = BYTES.decode(np.concatenate(corpus.text.parts))
    assert text.startswith("<|endoftext|>") and text.endswith("<|endoftext|>")
    return text.split("<|endoftext|>")[1:-1]


def write_tones(path, words, rate=16000, channels=1, volume=0.5, seed=0, pause=0):
    """Each word is a tenth of a second of its own pitch. Each end has up to `pause` seconds."""
    time, rng = np.arange(rate // 10) / rate, np.random.default_rng(seed)
    tones = [np.sin(2 * np.pi * PITCHES[word] * rng.uniform(0.97, 1.03) * time) for word in words]
    samples = volume * np.concatenate([tone * np.hanning(len(time)) for tone in tones])
    samples = np.pad(samples, rng.integers(1 + int(pause * rate), size=2))
    path.parent.mkdir(parents=True, exist_ok=True)
    pytest.importorskip("soundfile").write(path, np.tile(samples[:, None], channels), rate)
    return path


def tiny_wav2vec2(folder, kind="Wav2Vec2Model", **more):
    """A random speech encoder, saved there. Its CTC head, if it has one, knows two letters."""
    transformers = pytest.importorskip("transformers")
    sizes = dict(hidden_size=16, num_hidden_layers=2, num_attention_heads=2, intermediate_size=8)
    torch.manual_seed(0)
    config = transformers.Wav2Vec2Config(conv_dim=[4] * 7, vocab_size=4, **sizes, **more)
    model = getattr(transformers, kind)(config).eval()
    if hasattr(model, "lm_head"):  # so that every letter gets its turn
        logits = model(torch.randn(1, 16000)).logits[0].detach()
        model.lm_head.weight.data /= logits.std(dim=0)[:, None]
        model.lm_head.bias.data = -logits.mean(dim=0) / logits.std(dim=0)
    model.save_pretrained(folder)
    transformers.Wav2Vec2FeatureExtractor().save_pretrained(folder)
    (folder / "vocab.json").write_text(json.dumps({"<pad>": 0, "|": 1, "A": 2, "B": 3}))
    transformers.Wav2Vec2CTCTokenizer(str(folder / "vocab.json")).save_pretrained(folder)
    return model


def write_midi(path, tonic=60, bars=4, bpm=100, metre=(3, 4), channels=(0,), seed=0):
    """A scale-like tune of quarter notes, written by another library than the one that reads it."""
    mido = pytest.importorskip("mido")
    file = mido.MidiFile(ticks_per_beat=96)
    file.add_track().extend([
        mido.MetaMessage("set_tempo", tempo=mido.bpm2tempo(bpm)),
        mido.MetaMessage("time_signature", numerator=metre[0], denominator=metre[1]),
    ])  # fmt: skip
    for channel in channels:
        track = file.add_track()
        track.append(mido.Message("program_change", channel=channel, program=40 + channel))
        for beat in range(bars * 3):
            note = dict(channel=channel, note=tonic + MAJOR[(beat + seed) % 12])
            track += [mido.Message("note_on", **note), mido.Message("note_off", time=96, **note)]
    path.parent.mkdir(exist_ok=True)
    file.save(path)
    return path


class Parsed(Exception):
    """Carries the parser that a command has built."""


def parser_of(command):
    parse = argparse.ArgumentParser.parse_known_args

    def stop(parser, words=None, namespace=None):
        if {action.dest for action in parser._actions} in ({"help", "command"}, {"help", "verb"}):
            return parse(parser, words, namespace)
        if len(parser._actions) == 1:  # a name in the list of commands
            return parse(parser, words, namespace)
        raise Parsed(parser)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(Parsed) as stopped:
        patch.setattr(argparse.ArgumentParser, "parse_known_args", stop)
        patch.setattr(sys, "path", list(sys.path))
        patch.setattr(sys, "argv", ["flatgpt", *command.split()])
        runpy.run_path(ROOT / "__main__.py")["main"]()
    return stopped.value.args[0]


def prepare(source, out, tokenizer=BYTES):
    [part] = dividing.divide([str(source)], [], Reading(), skipped := Skipped())
    folders.prepare(part, out, tokenizer, skipped)
    return out


def words(n, seed=0):
    """Text in which no passage repeats, with a line break after about every twelfth word."""
    rng = random.Random(seed)
    made_up = ("".join(rng.choices("abcdefghij", k=rng.randint(2, 7))) for _ in range(n))
    return "".join(word + rng.choice(11 * " " + "\n") for word in made_up)


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder
