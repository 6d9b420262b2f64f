"""What bench.py times: each kind of work, as flatgpt does it and as its peer does.

Our side calls what the commands call, but trains with AdamW, as the peer does. The peer's side is
the library at its best: fused attention, GELU and AdamW, our precision, and compiled when we are.
Only our side changes how the C library keeps freed memory (see devices.py), since that is part of
flatgpt. Weights and tokens are random, which costs the same arithmetic and needs no download.
"""

import json
import os
import platform
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import islice, product
from pathlib import Path
from typing import Any

import numpy as np
import torch

import plan
from batches import Batcher
from config import PRESETS, Flags, Reading, Settings, flag, make_settings
from core import scores
from curriculum import Order
from data import Data, Dataset, Example, Listed, Stream, Windows
from devices import Machine, can_compile, choose_machine, cores, fitting_micro_batch
from errors import UserError, need
from generate import Sampling, next_tokens
from ingest import corpora, folders, sources
from ingest.store import Corpus
from model import GPT, GPTConfig
from runs import Metrics, read_metrics
from tokenizer import Tokenizer
from train import train

PROMPT = list(range(16))
_SIZES = ("n_layer", "n_head", "n_embd", "n_inner")
_SHAPES = [name for name, preset in PRESETS.items() if "n_embd" in preset]


@dataclass(frozen=True)
class Job(Flags):
    preset: str = flag("gpt2_94m", "the model that is trained", choices=_SHAPES)
    model: str = flag("gpt2_124m", "the one for finetune, generate and score", choices=_SHAPES)
    batch_size: int = flag(4, "sequences in a step (default: 4; 64 on CUDA)", least=1)
    micro_batch: int = flag(0, "sequences that the peer computes at once (0: all; 16 on CUDA)")
    steps: int = flag(2, "timed steps (default: 2; 20 on CUDA)", least=1)
    new_tokens: int = flag(128, "tokens to generate", least=1)
    tokenizer: str = flag("bpe:8192", "what prepares the corpus")
    data: str = flag("stdlib", "a folder of text to prepare, or for `padding` any rows")
    device: str = flag("auto", "cuda, mps or cpu")
    precision: str = flag("auto", "as in train.py", choices=["auto", "fp32", "bf16", "fp16"])
    compile: bool = flag(False, "compile for training (default: on CUDA)")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.new_tokens > (room := _shape(self.model).context - len(PROMPT)):
            raise UserError(f"--new-tokens must be at most {room} with --model {self.model}")


def forward_flops(config: GPTConfig) -> float:
    """For a token: a multiplication and an addition for each weight, and attention over half of
    its sequence. Training takes three times as many."""
    C = config.n_embd
    block = 4 * C * C + 2 * C * config.n_inner + C * config.context
    return 2 * (config.n_layer * block + C * config.vocab_size)


def matmul_rate(machine: Machine) -> float:
    """Operations a second in large matrix products."""
    n = 16384 if machine.device.type == "cuda" else 2048
    matrix = torch.randn(n, n).to(machine.device, machine.dtype)
    return 2 * n**3 / median_seconds(lambda: matrix @ matrix, machine.device, 7)


def median_seconds(work: Callable[[], object], device: torch.device, times: int = 1) -> float:
    """After one run to warm up."""
    marks = []
    for _ in range(1 + times):
        work()
        if device.type != "cpu":
            torch.accelerator.synchronize()
        marks.append(time.perf_counter())
    return statistics.median(np.diff(marks))


def make_job(machine: Machine, **flags: Any) -> Job:
    if machine.device.type == "cuda":
        flags = dict(batch_size=64, micro_batch=16, steps=20) | flags
        flags.setdefault("compile", can_compile(machine))
    return replace(Job(**flags), device=str(machine.device), precision=machine.precision)


def _our_training(job: Job, machine: Machine) -> dict[str, float]:
    config = _shape(job.preset)
    log = _train(job, config, _windows(config, job.batch_size * (job.steps + 1)))
    seconds = statistics.median(np.diff([metrics["seconds"] for metrics in log]))
    rate = job.batch_size * config.context / seconds
    return {"rate": rate, "flops_per_token": 3 * forward_flops(config)}


def _train(job: Job, config: GPTConfig, dataset: Dataset) -> list[Metrics]:
    """`train` itself, timed by its own log. The first step warms up."""
    data = Data(pair_tokenizer(config.vocab_size), [dataset], dataset, "random")
    flags = {key: getattr(job, key) for key in ("batch_size", "compile", "precision", "device")}
    flags |= {key: getattr(config, key) for key in (*_SIZES, "context")}
    flags |= dict(steps=job.steps + 1, log_every=1, eval_every=0, val_tokens=config.context)
    with tempfile.TemporaryDirectory() as out:
        return read_metrics(train(make_settings(optimizer="adamw", out=out, **flags), data))


def _peer_training(job: Job, machine: Machine) -> dict[str, float]:
    config = _shape(job.preset)
    model = _peer(config, machine).train()
    optimizer = torch.optim.AdamW(model.parameters(), 6e-4, (0.9, 0.95), fused=True)
    scaler = torch.amp.GradScaler(machine.device.type, enabled=machine.precision == "fp16")
    forward = torch.compile(model) if job.compile else model
    ids = torch.randint(config.vocab_size, (job.batch_size, config.context), device=machine.device)

    def step() -> None:
        for part in ids.split(job.micro_batch or job.batch_size):
            with machine.autocast():
                loss = forward(part, labels=part, use_cache=False).loss * len(part) / len(ids)
            scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()

    return {"rate": ids.numel() / median_seconds(step, machine.device, job.steps)}


def _uneven_rows(job: Job) -> tuple[GPTConfig, list[Example]]:
    """Half of --model's layers, which makes DistilGPT-2 of GPT-2, and rows of an instruction
    file's lengths, half prompt and half answer. Consecutive ones are as alike as Trainer's length
    grouping makes them: it sorts 50 batches at a time."""
    config, rng = _shape(job.model), np.random.default_rng(0)
    lengths = np.sort(rng.lognormal(np.log(70), 0.7, 50 * job.batch_size)).reshape(50, -1)
    chosen = lengths[((np.arange(job.steps + 1) + 0.5) * 50 / (job.steps + 1)).astype(int)]
    sizes = chosen.clip(4, config.context).astype(int).flatten()
    rows = [Example.of(rng.integers(config.vocab_size, size=n), n // 2) for n in sizes]
    return replace(config, n_layer=config.n_layer // 2), rows


def _our_finetuning(job: Job, machine: Machine) -> dict[str, float]:
    config, rows = _uneven_rows(job)
    first, *_, last = _train(job, config, Listed(rows))  # which shuffles them
    return {"rate": (last["tokens"] - first["tokens"]) / (last["seconds"] - first["seconds"])}


def _peer_finetuning(job: Job, machine: Machine) -> dict[str, float]:
    transformers, (config, rows), marks = need("transformers", "bench"), _uneven_rows(job), []
    need("accelerate", "bench")

    def collate(batch: list[Example]) -> dict[str, torch.Tensor]:  # padded on the right: no mask
        pad = torch.nn.utils.rnn.pad_sequence
        ids = [torch.tensor(row.ids) for row in batch]
        labels = [torch.tensor(np.where(row.is_target, row.ids, -100)) for row in batch]
        return {"input_ids": pad(ids, True), "labels": pad(labels, True, -100)}

    clock = transformers.TrainerCallback()
    clock.on_step_end = lambda *_, **__: marks.append(time.perf_counter())
    with tempfile.TemporaryDirectory() as out:
        arguments = transformers.TrainingArguments(
            out, per_device_train_batch_size=job.batch_size, num_train_epochs=1, save_strategy="no",
            train_sampling_strategy="sequential", remove_unused_columns=False,
            use_cpu=machine.device.type == "cpu", torch_compile=job.compile,
            bf16=job.precision == "bf16", fp16=job.precision == "fp16",
        )  # fmt: skip
        model = _peer(config, machine)
        transformers.Trainer(model, arguments, collate, rows, callbacks=[clock]).train()
    return {"rate": sum(map(len, rows[job.batch_size :])) / (marks[-1] - marks[0])}


def _our_generation(job: Job, machine: Machine) -> dict[str, float]:
    config = _shape(job.model)
    model, tokenizer = _ours(config, machine), pair_tokenizer(config.vocab_size)
    greedy = Sampling(job.new_tokens, temperature=0)
    with machine.evaluating(model):
        seconds = median_seconds(
            lambda: list(next_tokens(model, tokenizer, [PROMPT], greedy)), machine.device
        )
    return {"rate": job.new_tokens / seconds}


def _peer_generation(job: Job, machine: Machine) -> dict[str, float]:
    model = _peer(_shape(job.model), machine).eval()
    ids = torch.tensor([PROMPT], device=machine.device)
    greedy = dict(max_new_tokens=job.new_tokens, do_sample=False)
    # Inference mode is the quickest, except that it makes autocast cast the weights at every call.
    with torch.inference_mode(machine.precision == "fp32"), machine.autocast():
        seconds = median_seconds(lambda: model.generate(ids, **greedy), machine.device)
    return {"rate": job.new_tokens / seconds}


def _our_scoring(job: Job, machine: Machine) -> dict[str, float]:
    """As eval_revisions.py does it, with the accuracies that the peer does not compute."""
    config = _shape(job.model)
    model, tokenizer = _ours(config, machine), pair_tokenizer(config.vocab_size)
    windows = _windows(config, job.batch_size)
    size = fitting_micro_batch(model, machine)
    seconds = median_seconds(
        lambda: scores.block_sums(model, tokenizer, windows, machine, size), machine.device
    )
    rate = job.batch_size * config.context / seconds
    return {"rate": rate, "flops_per_token": forward_flops(config)}


def _peer_scoring(job: Job, machine: Machine) -> dict[str, float]:
    config = _shape(job.model)
    model = _peer(config, machine).eval()
    ids = torch.randint(config.vocab_size, (job.batch_size, config.context), device=machine.device)

    def score() -> None:
        for part in ids.split(job.micro_batch or job.batch_size):
            model(part, labels=part, use_cache=False)

    with torch.inference_mode(), machine.autocast():
        return {"rate": ids.numel() / median_seconds(score, machine.device)}


def _our_preparing(job: Job, machine: Machine) -> dict[str, float]:
    """From files to a finished folder: finding, reading, hashing, encoding and writing."""
    tokenizer = corpora.make_tokenizer(job.tokenizer, [job.data], Reading())
    made: list[Path] = []
    with tempfile.TemporaryDirectory() as folder:

        def write() -> None:
            made.append(Path(folder, str(len(made))))
            folders.prepare([job.data], made[-1], tokenizer, Reading())

        seconds = median_seconds(write, machine.device, 3)
        return {"rate": len(Corpus.open(made[0], tokenizer).text) / seconds}


def _peer_preparing(job: Job, machine: Machine) -> dict[str, float]:
    """The encoder alone, on texts that are already in memory."""
    encoding, _ = corpora.make_tokenizer(job.tokenizer, [job.data], Reading()).encoding
    texts = [path.read_text("utf-8", "ignore") for path in sources.files(job.data, Reading())]

    def encode() -> list[list[int]]:
        return encoding.encode_ordinary_batch(texts, num_threads=cores())

    return {"rate": sum(map(len, encode())) / median_seconds(encode, machine.device, 3)}


SIDES = {
    "train": {"flatgpt": _our_training, "transformers": _peer_training},
    "finetune": {"flatgpt": _our_finetuning, "transformers": _peer_finetuning},
    "generate": {"flatgpt": _our_generation, "transformers": _peer_generation},
    "score": {"flatgpt": _our_scoring, "transformers": _peer_scoring},
    "prepare": {"flatgpt": _our_preparing, "tiktoken": _peer_preparing},
}


def padding(job: Job) -> dict[str, float]:
    """The share of the computed positions that is padding, in a hundred steps on --data."""
    settings = Settings(data=(job.data,), context=2048, preset_tokenizer="bpe:2048", out=os.devnull)
    order, real, ours, unsorted = Order(plan.load_data(settings).train, job.batch_size), 0, 0, 0
    device = choose_machine(job.device).device
    batcher = Batcher(job.micro_batch or job.batch_size, settings.context, device)
    for examples in map(order.examples, range(100)):
        real += sum(map(len, examples))
        ours += sum(batch.ids.numel() for batch in batcher.micro_batches(examples))
        unsorted += len(examples) * max(map(len, examples))
    return {"flatgpt": 1 - real / ours, "unsorted": 1 - real / unsorted}


def describe(machine: Machine) -> str:
    name = f"{platform.machine()} {machine.device.type}, {torch.get_num_threads()} threads"
    if machine.device.type == "cuda":
        name = torch.cuda.get_device_name(machine.device)
    return f"{name}, torch {torch.__version__}"


def _peak_memory(machine: Machine) -> int:
    if machine.device.type == "cuda":
        return torch.cuda.max_memory_allocated()
    if machine.device.type == "mps":
        return torch.mps.driver_allocated_memory()  # MPS keeps no peak, but seldom gives any back
    import resource  # not on Windows

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def _shape(preset: str) -> GPTConfig:
    s = make_settings(preset=preset, out=os.devnull)  # which holds no run to resume
    name = s.preset_tokenizer
    vocab_size = {"gpt2": 50257, "bytes": 257}.get(name) or 257 + corpora.merges_wanted(name)
    return replace(plan.model_config(s), vocab_size=vocab_size)


def pair_tokenizer(vocab_size: int) -> Tokenizer:
    """A tokenizer of any size without a download: bytes, and pairs of them."""
    singles = [bytes([byte]) for byte in range(256)]
    pairs = product(singles, singles)
    return Tokenizer.from_merges(list(islice(pairs, vocab_size - 257)))


def _windows(config: GPTConfig, n: int) -> Windows:
    ids = np.random.default_rng(0).integers(config.vocab_size, size=n * config.context + 1)
    return Windows(Stream([ids]), config.context)


def _ours(config: GPTConfig, machine: Machine) -> GPT:
    model = GPT(config)
    for parameter in model.parameters():  # a new model has zeros, which some chips multiply faster
        parameter.data += 0.01 * torch.randn_like(parameter)
    return model.to(machine.device)


def _peer(config: GPTConfig, machine: Machine) -> Any:
    transformers = need("transformers", "bench")
    shape = {key: getattr(config, key) for key in _SIZES}
    described = transformers.GPT2Config(
        vocab_size=config.vocab_size,
        n_positions=config.context,
        activation_function="gelu_pytorch_tanh",  # the fused kernel; its default spells GELU out
        attn_implementation="sdpa",
        **dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0),
        **dict.fromkeys(["bos_token_id", "eos_token_id"]),
        **shape,
    )
    return transformers.GPT2LMHeadModel(described).to(machine.device)


def run(text: str) -> None:
    """Measure one side once, in this process, and print its result."""
    request = json.loads(text)
    work, side, job = request.pop("work"), request.pop("side"), Job(**request)
    machine = Machine(torch.device(job.device), job.precision)
    if side == "flatgpt" or machine.device.type != "cpu":  # a peer keeps its own way with memory
        machine = choose_machine(job.device, job.precision)
    print(json.dumps(SIDES[work][side](job, machine) | {"memory": _peak_memory(machine)}))
