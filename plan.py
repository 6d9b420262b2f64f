"""From settings to a job: the data, the model, and every number that the user left open.

What a run computes follows from the model and the corpus alone. The hardware decides only how it
is computed: the micro-batch, the precision and compiling.
"""

import math
from collections.abc import Sequence
from dataclasses import fields, replace
from importlib.util import find_spec
from itertools import islice, product
from pathlib import Path

import numpy as np
import torch

import checkpoint
import prepare
import sources
from config import Settings
from data import Data, Dataset, Joined, shuffled
from devices import Machine, explain_failures
from errors import UserError
from files import digest
from finetune import inherit_shape, origin_of, take_weights
from loss import chunk_rows
from model import GPT, GPTConfig
from report import count, say, warn
from store import Corpus
from tokenizer import Tokenizer
from vocabulary import load_tokenizer

# Repeated text is almost as good as new for about four passes (Muennighoff et al. 2023).
MAX_PASSES = 4


def choose_tokenizer(settings: Settings) -> Tokenizer:
    """--tokenizer; else that of --init; else the one that made the data; else the preset's."""
    name = settings.tokenizer
    if "tokenizer" not in settings.from_flags:
        if settings.init:
            return checkpoint.tokenizer_of(origin_of(settings)).with_tokens(settings.add_tokens)
        for source in filter(prepare.is_prepared, settings.data):
            return load_tokenizer(Path(sources.parse(source)[0])).with_tokens(settings.add_tokens)
        if any(map(prepare.is_tokenized, settings.data)):
            name = "gpt2"
    return prepare.make_tokenizer(name, settings.data, settings).with_tokens(settings.add_tokens)


def open_splits(settings: Settings, tokenizer: Tokenizer) -> tuple[list[Corpus], list[Corpus]]:
    """The corpora to train on, and those to validate on."""
    corpora = prepare.open_sources(settings.data, tokenizer, settings, apart=bool(settings.weights))
    if settings.val:
        for val, source in product(settings.val, settings.data):
            if Path(val).exists() and Path(val).resolve().is_relative_to(Path(source).resolve()):
                warn(f"--val {val} is part of --data {source}, so it is also trained on")
        reading = replace(settings, skip_documents=0)
        return corpora, prepare.open_sources(settings.val, tokenizer, reading)
    splits = [corpus.split() for corpus in corpora]
    return [train for train, _ in splits], [val for _, val in splits]


def fingerprint(train: Sequence[Corpus], val: Sequence[Corpus]) -> str:
    return digest([[corpus.fingerprint for corpus in part] for part in (train, val)])


def load_data(settings: Settings) -> Data:
    settings = inherit_shape(settings)
    tokenizer, context = choose_tokenizer(settings), settings.context
    train, val = open_splits(settings, tokenizer)
    train_sets = [corpus.dataset(context) for corpus in train]
    for corpus, dataset in zip(train, train_sets, strict=True):
        if len(corpus.rows) and not len(dataset):
            raise UserError(f"no row of {corpus.name} fits in --context {context}; raise it")
        if not len(dataset):
            raise UserError(
                f"{corpus.name} has {len(corpus.text)} tokens to train on, and --context {context} "
                f"needs at least {context + 1}; give more text or a smaller --context"
            )
    val_set = Joined([corpus.dataset(context, tail=True) for corpus in val])
    if not len(val_set):
        raise UserError("there is nothing to validate on; give more data, or --val")
    widths = {corpus.rows.conditions.shape[1] for corpus in train + val}
    if len(widths) > 1:
        raise UserError(f"the sources' conditions differ in width ({sorted(widths)}; 0 is none)")
    encoders = {corpus.notes.get("encoder") for corpus in train + val} | {settings.encoder}
    if len(named := sorted(filter(None, encoders))) > 1:
        raise UserError(f"the conditions come from different encoders: {' and '.join(named)}")
    # Rows always open with the start token, so prompts must too. Windows of text seldom do.
    notes = train[0].notes | {"start_token": any(len(corpus.rows) for corpus in train)}
    if conditions := [corpus.rows for corpus in train if len(corpus.rows.conditions)]:
        notes["one_vector"] = all(
            len(rows.conditions) == len(rows.index) - 1 for rows in conditions
        )
    if named:
        notes["encoder"] = named[0]
    return Data(tokenizer, train_sets, val_set, fingerprint(train, val), widths.pop(), notes)


def model_config(settings: Settings, vocab_size: int, condition_width: int = 0) -> GPTConfig:
    s = settings.derive(n_inner=4 * settings.n_embd)
    if s.n_embd % s.n_head:
        raise UserError(f"--n-embd {s.n_embd} must be a multiple of --n-head {s.n_head}")
    if 0 < s.experts < s.experts_per_token:
        raise UserError(f"--experts-per-token cannot be more than --experts {s.experts}")
    shape = {f.name: getattr(s, f.name) for f in fields(GPTConfig) if hasattr(s, f.name)}
    return GPTConfig(vocab_size=vocab_size, condition_width=condition_width, **shape)


def build_model(settings: Settings, data: Data) -> GPT:
    config = model_config(settings, len(data.tokenizer), data.condition_width)
    with explain_failures("the model's weights alone do not fit; choose a smaller one"):
        model = GPT(config, settings.seed)
    take_weights(model, data.tokenizer, settings)
    model.activation_checkpointing = settings.activation_checkpointing
    return model


def parameter_counts(model: GPT) -> tuple[int, int]:
    """All parameters, and those that one token uses."""
    config = model.config
    total = sum(p.numel() for p in model.parameters())
    if not config.experts:
        return total, total
    in_experts = sum(p.numel() for name, p in model.named_parameters() if ".mlp.c_" in name)
    return total, total - in_experts // config.experts * (config.experts - config.experts_per_token)


def lengths(dataset: Dataset) -> np.ndarray:
    """Those of a fixed sample of the examples."""
    return np.array([len(example) for example in islice(shuffled(dataset), 128)])


def _extent(dataset: Dataset) -> tuple[float, int]:
    """An example's mean length, and the number of examples."""
    return float(lengths(dataset).mean()), len(dataset)


def complete(settings: Settings, data: Data, model: GPT, machine: Machine) -> Settings:
    """The settings with every open number filled in."""
    s, length, examples = settings, *_extent(Joined(data.train))
    budget = min(
        s.tokens_per_parameter * parameter_counts(model)[1], MAX_PASSES * examples * length
    )
    # A longer job can use larger steps. This rule passes through 2,000 tokens a step for two
    # million in all, and GPT-2's half a million for 2.5 billion.
    step_tokens = min(budget**0.75 / 25, 2**19)
    s = s.derive(batch_size=2 ** round(math.log2(max(4, step_tokens / length))))
    step_tokens = s.batch_size * length
    s = s.derive(steps=math.ceil(budget / step_tokens))
    if s.epochs:
        s = s.inherit(steps=math.ceil(s.epochs * examples / s.batch_size))
    extra_steps = math.ceil(s.extra_epochs * examples / s.batch_size)
    s = replace(s, paced_steps=s.steps, steps=s.steps + extra_steps)

    # The usual 6e-4 at GPT-2's width. Beside Muon, AdamW has no hidden matrices and can go faster.
    lr = (6e-4 if s.optimizer == "adamw" else 4e-3) * 768 / max(s.n_embd, 128)
    s = s.derive(n_inner=model.config.n_inner, lr=lr, warmup_steps=s.steps // 20)
    if "difficulty" in s.from_flags and s.curriculum == "noop" and "curriculum" not in s.from_flags:
        warn("--difficulty does nothing without a --curriculum")
    if s.min_lr > s.lr:
        raise UserError(f"--min-lr {s.min_lr} is above --lr {s.lr:g}")

    s = s.derive(val_tokens=max(16384, round(2 * step_tokens)))
    # Validating a token costs a third of training on it. Spend at most a tenth of the run so.
    affordable = math.ceil(3 * min(s.val_tokens, len(data.val) * length) / step_tokens)
    s = s.derive(eval_every=max(min(s.steps // 10, 500), affordable, 10))
    s = s.derive(save_every=s.eval_every, compile=can_compile(machine))
    rows = s.micro_batch or fitting_rows(model, machine, s.shard, length)
    return replace(s, micro_batch=min(rows, math.ceil(s.batch_size / machine.world)))


def can_compile(machine: Machine) -> bool:
    """Compiling pays on a GPU, where it needs Triton and a card that Triton supports."""
    if machine.device.type != "cuda" or not find_spec("triton"):
        return False
    return torch.cuda.get_device_capability(machine.device) >= (8, 0)


def fitting_rows(model: GPT, machine: Machine, sharded: bool = False, length: float = 0) -> int:
    """How many sequences a rank should compute at once. A GPU must fit the longest there can be."""
    config = model.config
    if machine.device.type != "cuda":  # more would use more memory, and be no faster
        tokens = min(4096, 2e8 * machine.dtype.itemsize / _bytes_per_token(model, machine))
        return max(1, int(tokens / max(length or config.context, config.context / 4)))
    # Weights, gradients and AdamW's two means, 4 bytes each; then 16-bit copies and DDP's buckets.
    fixed = 22 * parameter_counts(model)[0] / (machine.world if sharded else 1)
    loss_chunk = 14 * chunk_rows(config.vocab_size, machine.device) * config.vocab_size
    free = 0.8 * torch.cuda.get_device_properties(machine.device).total_memory - fixed - loss_chunk
    return 2 ** int(math.log2(max(1, free / _bytes_per_token(model, machine) / config.context)))


def _bytes_per_token(model: GPT, machine: Machine) -> float:
    """About how much the forward pass keeps for the backward pass."""
    config = model.config
    widths = 2 * config.n_inner + (18 if config.condition_width else 12) * config.n_embd
    if config.experts:
        widths += config.experts_per_token * (2 * config.n_inner + 4 * config.n_embd)
    if config.dropout and machine.device.type != "cuda":  # then attention is spelled out in full
        widths += 3 * config.n_head * config.context
    layers = 2 if model.activation_checkpointing else config.n_layer
    return layers * widths * machine.dtype.itemsize


def announce(settings: Settings, data: Data, model: GPT, machine: Machine) -> None:
    s, length, examples = settings, *_extent(Joined(data.train))
    total, active = parameter_counts(model)
    experts = f", {s.experts} experts, {active:,} active" if s.experts else ""
    rates = f"Muon {s.muon_lr:g}, " * (s.optimizer == "muon") + f"AdamW {s.lr:.3g}"
    ranks = f" x {machine.world} ranks{', sharded' * s.shard}" * (machine.world > 1)
    say(
        f"model    {total:,} parameters{experts}: {s.n_layer} layers, {s.n_head} heads, "
        f"width {s.n_embd}, context {s.context}, vocabulary {len(data.tokenizer):,}\n"
        f"data     {count(examples * length)} tokens in {examples:,} sequences, "
        f"and {count(math.prod(_extent(data.val)))} to validate on\n"
        f"length   {s.steps:,} steps of {s.batch_size} sequences: "
        f"{count(s.steps * s.batch_size * length)} tokens, "
        f"{s.steps * s.batch_size / examples:,.3g} passes over the data\n"
        f"rates    {rates}; {s.warmup_steps} steps of warm-up, then {s.schedule}\n"
        f"machine  {machine.device.type}{ranks}, {machine.precision}{', compiled' * s.compile}, "
        f"micro-batch {s.micro_batch}\n"
        f"folder   {s.out}"
    )
    needed = s.micro_batch * length * _bytes_per_token(model, machine)
    if machine.device.type == "cpu" and needed > 8e9:  # the system kills a process without a word
        warn(f"--micro-batch {s.micro_batch} needs about {needed / 1e9:.0f} GB; less is as fast")
