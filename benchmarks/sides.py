"""What bench.py times: each kind of work, as flatgpt does it and as its peer does.

Our side calls what the commands call, but trains with AdamW, as the peer does; only the small step
keeps Muon, whose many operations matter there. The peer's side is the library at its best:
fused attention, GELU and AdamW, our precision, and compiled when we are.
Only our side changes how the C library keeps freed memory (see devices.py), since that is part of
flatgpt. Weights and tokens are random, which costs the same arithmetic and needs no download.

A side takes the job, the model's shape and the machine, and returns tokens a second.
"""

import os
import platform
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import islice, product
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils._python_dispatch import TorchDispatchMode

import plan
from batches import Batcher
from config import PRESETS, SHAPE, Reading, Settings, make_settings
from data import Data, Example, Listed, Sampler
from devices import Machine, choose_machine, peak_memory
from errors import UserError, need
from formats.run_files import read_metrics
from formats.store import Corpus
from generate import Sampling, next_tokens
from ingest import dividing, folders
from ingest.tokenizers import make_tokenizer
from model import GPT, GPTConfig
from support.console import Skipped
from support.flags import Flags, flag
from support.workers import cores
from tokenizer import Tokenizer
from train import train
from training import validation

PROMPT = list(range(16))
# The work `step`: a model so small that a GPU waits for Python. It is nanoGPT's for Shakespeare.
SMALL = GPTConfig(vocab_size=257, context=256, n_layer=6, n_head=6, n_embd=384, n_inner=1536)
_SHAPES = [name for name, preset in PRESETS.items() if "n_embd" in preset]


@dataclass(frozen=True)
class Job(Flags):
    rounds: int = flag(3, "turns of each side", least=1, group="the job")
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
    cuda_graphs: bool = flag(False, "our side trains and generates with --cuda-graphs")


def median_seconds(work: Callable[[], object], machine: Machine, times: int = 1) -> Any:
    """After one run to warm up."""
    marks = []
    for _ in range(1 + times):
        work()
        if machine.device.type != "cpu":
            torch.accelerator.synchronize()
        marks.append(time.perf_counter())
    return np.median(np.diff(marks))


# Models and tokens.


def shape(preset: str) -> GPTConfig:
    settings = make_settings(preset=preset, out=os.devnull)  # which holds no run to resume
    name = settings.preset_tokenizer
    vocab_size = {"gpt2": 50257, "bytes": 257}.get(name) or int(name.removeprefix("bpe:"))
    return replace(plan.model_config(settings), vocab_size=vocab_size)


def pair_tokenizer(vocab_size: int) -> Tokenizer:
    """A tokenizer of any size without a download: bytes, and pairs of them."""
    singles = [bytes([byte]) for byte in range(256)]
    return Tokenizer.from_merges(list(islice(product(singles, singles), vocab_size - 257)))


def _our_model(config: GPTConfig, machine: Machine) -> GPT:
    model = GPT(config)
    for parameter in model.parameters():  # a new model has zeros, which some chips multiply faster
        parameter.data += 0.01 * torch.randn_like(parameter)
    return model.to(machine.device)


def _peer_model(config: GPTConfig, machine: Machine) -> Any:
    transformers = need("transformers", "bench")
    described = transformers.GPT2Config(
        vocab_size=config.vocab_size, n_positions=config.context, n_layer=config.n_layer,
        n_head=config.n_head, n_embd=config.n_embd, n_inner=config.n_inner,
        activation_function="gelu_pytorch_tanh",  # the fused kernel; its default spells GELU out
        attn_implementation="sdpa",
        resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0, bos_token_id=None, eos_token_id=None,
    )  # fmt: skip
    return transformers.GPT2LMHeadModel(described).to(machine.device)


def _windows(config: GPTConfig, n: int) -> list[Example]:
    return list(map(Example.of, np.random.randint(config.vocab_size, size=(n, config.context + 1))))


def _peer_micro_batches(job: Job, config: GPTConfig, machine: Machine) -> tuple[torch.Tensor, ...]:
    ids = torch.randint(config.vocab_size, (job.batch_size, config.context), device=machine.device)
    return ids.split(job.micro_batch)


def _uneven_rows(job: Job, config: GPTConfig) -> list[Example]:
    """Rows of an instruction file's lengths, half prompt and half answer. Consecutive ones are as
    alike as Trainer's length grouping makes them: it sorts 50 batches at a time."""
    rng = np.random.default_rng(0)
    lengths = np.sort(rng.lognormal(np.log(70), 0.7, 50 * job.batch_size)).reshape(50, -1)
    chosen = lengths[((np.arange(job.steps + 1) + 0.5) * 50 / (job.steps + 1)).astype(int)]
    sizes = chosen.clip(4, config.context).astype(int).flat
    return [Example.of(rng.integers(config.vocab_size, size=n), n // 2) for n in sizes]


# The sides.


def _train(job: Job, config: GPTConfig, rows: list[Example]) -> np.ndarray:
    """`train` itself, timed by its own log: the tokens and seconds of each step but the first."""
    data = Data(pair_tokenizer(config.vocab_size), [Listed(rows)], Listed(rows[:1]), "random")
    with tempfile.TemporaryDirectory() as out:
        settings = make_settings(
            out=out, optimizer="muon" if config == SMALL else "adamw", steps=job.steps + 1,
            log_every=1, eval_every=0, batch_size=job.batch_size,
            precision=job.precision, device=job.device,
            compile=job.compile or job.cuda_graphs, cuda_graphs=job.cuda_graphs,
            **{name: getattr(config, name) for name in SHAPE},
        )  # fmt: skip
        log = read_metrics(train(settings, data))
    return np.diff([[metrics[key] for metrics in log] for key in ("tokens", "seconds")])


def _our_training(job: Job, config: GPTConfig, machine: Machine) -> float:
    tokens, seconds = _train(job, config, _windows(config, job.batch_size * (job.steps + 1)))
    return tokens[0] / np.median(seconds)


def _peer_training(job: Job, config: GPTConfig, machine: Machine) -> float:
    model = _peer_model(config, machine)
    optimizer = torch.optim.AdamW(model.parameters(), 6e-4, (0.9, 0.95), fused=True)
    scaler = torch.amp.GradScaler(machine.device.type, enabled=job.precision == "fp16")
    if job.compile:
        model = torch.compile(model)
    batches = _peer_micro_batches(job, config, machine)

    def step() -> None:
        for ids in batches:
            with machine.autocast():
                loss = model(ids, labels=ids, use_cache=False).loss / len(batches)
            scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()

    return job.batch_size * config.context / median_seconds(step, machine, job.steps)


def _our_finetuning(job: Job, config: GPTConfig, machine: Machine) -> float:
    tokens, seconds = _train(job, config, _uneven_rows(job, config))  # which shuffles them
    return tokens.sum() / seconds.sum()


def _peer_finetuning(job: Job, config: GPTConfig, machine: Machine) -> float:
    transformers = need("transformers", "bench")
    need("accelerate", "bench")
    rows = _uneven_rows(job, config)

    def collate(batch: list[Example]) -> dict[str, torch.Tensor]:  # padded on the right: no mask
        ids = [torch.tensor(row.ids) for row in batch]
        labels = [torch.tensor(np.where(row.is_target, row.ids, -100)) for row in batch]
        return {"input_ids": pad_sequence(ids, True), "labels": pad_sequence(labels, True, -100)}

    marks = []
    clock = transformers.TrainerCallback()
    clock.on_step_end = lambda *_, **__: marks.append(time.perf_counter())
    with tempfile.TemporaryDirectory() as out:
        arguments = transformers.TrainingArguments(
            out, per_device_train_batch_size=job.batch_size, num_train_epochs=1, save_strategy="no",
            train_sampling_strategy="sequential", remove_unused_columns=False,
            use_cpu=job.device == "cpu", torch_compile=job.compile,
            bf16=job.precision == "bf16", fp16=job.precision == "fp16",
        )  # fmt: skip
        model = _peer_model(config, machine)
        transformers.Trainer(model, arguments, collate, rows, callbacks=[clock]).train()
    return sum(map(len, rows[job.batch_size :])) / np.ptp(marks)


def _our_generation(job: Job, config: GPTConfig, machine: Machine) -> float:
    if job.new_tokens > (room := config.context - len(PROMPT)):
        raise UserError(f"--new-tokens must be at most {room} with --model {job.model}")
    model = _our_model(config, machine)
    tokenizer = pair_tokenizer(config.vocab_size)
    model.cuda_graphs = job.cuda_graphs and machine.device.type == "cuda"
    greedy = Sampling(job.new_tokens, temperature=0)
    with machine.evaluating(model):
        return job.new_tokens / median_seconds(
            lambda: list(next_tokens(model, tokenizer, [PROMPT], greedy)), machine
        )


def _peer_generation(job: Job, config: GPTConfig, machine: Machine) -> float:
    model = _peer_model(config, machine).eval()
    ids = torch.tensor([PROMPT], device=machine.device)
    # Inference mode is the quickest, except that it makes autocast cast the weights at every call.
    with torch.inference_mode(job.precision == "fp32"), machine.autocast():
        return job.new_tokens / median_seconds(
            lambda: model.generate(ids, max_new_tokens=job.new_tokens, do_sample=False), machine
        )


def _our_scoring(job: Job, config: GPTConfig, machine: Machine) -> float:
    """As eval_revisions.py does it, with the accuracies that the peer does not compute."""
    model = _our_model(config, machine)
    tokenizer = pair_tokenizer(config.vocab_size)
    windows = Listed(_windows(config, job.batch_size))
    batcher = validation.scoring_batcher(model, machine)
    seconds = median_seconds(
        lambda: validation.validate(model, tokenizer, windows, machine, batcher), machine
    )
    return job.batch_size * config.context / seconds


def _peer_scoring(job: Job, config: GPTConfig, machine: Machine) -> float:
    model = _peer_model(config, machine).eval()
    batches = _peer_micro_batches(job, config, machine)
    with torch.inference_mode(), machine.autocast():
        seconds = median_seconds(
            lambda: [model(ids, labels=ids, use_cache=False).loss for ids in batches], machine
        )
    return job.batch_size * config.context / seconds


def _our_preparing(job: Job, config: GPTConfig, machine: Machine) -> float:
    """From files to a finished folder: finding, reading, hashing, encoding and writing."""
    [part] = dividing.divide([job.data], [], Reading(), Skipped())
    tokenizer = make_tokenizer(job.tokenizer, [part])
    with tempfile.TemporaryDirectory() as folder:
        outs = (Path(folder, name) for name in "abcd")
        seconds = median_seconds(
            lambda: folders.prepare(part, next(outs), tokenizer, Skipped()), machine, 3
        )
        return len(Corpus.open(Path(folder, "a"), tokenizer).text) / seconds


def _peer_preparing(job: Job, config: GPTConfig, machine: Machine) -> float:
    """The encoder alone, on texts that are already in memory."""
    parts = dividing.divide([job.data], [], Reading(), Skipped())
    encoding, _ = make_tokenizer(job.tokenizer, parts).encoding
    texts = [path.read_text("utf-8", "ignore") for path in parts[0].train[0].paths()]

    def encode() -> list[list[int]]:
        return encoding.encode_ordinary_batch(texts, num_threads=cores())

    return sum(map(len, encode())) / median_seconds(encode, machine, 3)


SIDES = {
    "train": {"flatgpt": _our_training, "transformers": _peer_training},
    "step": {"flatgpt": _our_training, "transformers": _peer_training},
    "finetune": {"flatgpt": _our_finetuning, "transformers": _peer_finetuning},
    "generate": {"flatgpt": _our_generation, "transformers": _peer_generation},
    "score": {"flatgpt": _our_scoring, "transformers": _peer_scoring},
    "prepare": {"flatgpt": _our_preparing, "tiktoken": _peer_preparing},
}


def measure(work: str, side: str, **flags: Any) -> dict[str, float]:
    """One side once, in this process."""
    job = Job(**flags)
    machine = Machine(torch.device(job.device), job.precision)
    if side == "flatgpt" or job.device != "cpu":  # a peer keeps its own way with memory
        machine = choose_machine(job.device, job.precision)
    config = SMALL if work == "step" else shape(job.preset if work == "train" else job.model)
    if work == "finetune":  # this makes DistilGPT-2 of GPT-2
        config = replace(config, n_layer=config.n_layer // 2)
    # A forward pass multiplies and adds once for each weight, and attends to half of a sequence.
    # Training takes three times as many operations.
    block = 4 * config.n_embd + 2 * config.n_inner + config.context
    forward = 2 * config.n_embd * (config.n_layer * block + config.vocab_size)
    return {
        "rate": SIDES[work][side](job, config, machine),
        "memory": peak_memory(machine),
        "flops_per_token": forward * {"train": 3, "step": 3, "score": 1}.get(work, 0),
        "operations": count_operations(SIDES[work][side], job, machine) if work == "step" else 0,
    }


def count_operations(side: Callable[..., float], job: Job, machine: Machine) -> int:
    """How many operations an uncompiled step dispatches, from one update to the next. Views cost
    a GPU no kernel, and so do not count."""
    counts = [0]

    class Counting(TorchDispatchMode):
        def __torch_dispatch__(
            self, operation: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            counts[-1] += not operation.is_view
            return operation(*args, **kwargs or {})

    with Counting(), register_optimizer_step_post_hook(lambda *_: counts.append(0)):
        side(replace(job, steps=1, compile=False, cuda_graphs=False), SMALL, machine)
    return counts[1]


def padding(job: Job, machine: Machine) -> dict[str, float]:
    """The share of the computed positions that is padding, in a hundred steps on --data."""
    settings = Settings(data=(job.data,), context=2048, preset_tokenizer="bpe:2048", out=os.devnull)
    sampler = Sampler(plan.load_data(settings).train, job.batch_size)
    batcher = Batcher(job.micro_batch, settings.context, machine.device)
    real = ours = unsorted = 0
    for examples in map(sampler.examples, range(100)):
        real += sum(map(len, examples))
        ours += sum(batch.ids.numel() for batch in batcher.micro_batches(examples))
        unsorted += len(examples) * max(map(len, examples))
    return {"flatgpt": 1 - real / ours, "unsorted": 1 - real / unsorted}


# The machine.


def describe(machine: Machine) -> str:
    name = f"{platform.machine()} {machine.device}, {torch.get_num_threads()} threads"
    if machine.device.type == "cuda":
        name = torch.cuda.get_device_name()
    return f"{name}, torch {torch.__version__}, {machine.precision}"


def matmul_rate(machine: Machine) -> float:
    """Operations a second in large matrix products."""
    n = 16384 if machine.device.type == "cuda" else 2048
    matrix = torch.randn(n, n).to(machine.device, machine.dtype)
    return 2 * n**3 / median_seconds(lambda: matrix @ matrix, machine, 7)
