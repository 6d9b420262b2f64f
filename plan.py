"""Derive whatever the settings leave open: the model, the tokenizer, the length, the rates.

What a run computes follows from the model and the corpus alone. The hardware decides only how it
is computed: the micro-batch, the precision and compiling.
"""

import math
import os
import re
from collections.abc import Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import torch

import checkpoint
from batches import Batcher
from config import (
    PRESETS,
    SHAPE,
    Parser,
    Presets,
    Settings,
    flag_name,
    flag_values,
    given_flags,
    make_settings,
)
from core.console import warn
from core.files import checkpoints
from core.trials import check_forward
from data import Data, Joined, sample_lengths
from devices import Machine, can_compile, choose_machine, fitting_tokens, parameter_counts
from errors import OUT_OF_MEMORY, UserError
from ingest import corpora, sources
from model import GPT, GPTConfig

# Repeated text is almost as good as new for about four passes (Muennighoff et al. 2023).
MAX_PASSES = 4
# Settings that may differ between nodes, since each has its own paths and its own cards.
_OF_NODE = {"branch", "data", "val", "tokenizer", "init", "encoder", "out", "device", "micro_batch"}


def read_settings(
    description: str | None,
    argv: Sequence[str] | None,
    presets: Presets = PRESETS,
    kind: Any = Settings,
) -> Any:
    """The settings that a command line asks for."""
    parser = Parser(description, usage="%(prog)s [FLAGS]")
    parser.add_flags(kind, presets)
    settings = make_settings(presets, kind, **given_flags(parser.parse_args(argv), kind))
    join_ranks(settings)  # a wrong --device fails here, before any long work
    return with_shape(settings)


def join_ranks(settings: Settings) -> Machine:
    """This process's machine, among any others that torchrun has started."""
    machine = choose_machine(settings.device, settings.precision)
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        return machine
    from core import parallel

    return parallel.join(machine)


def _derive(settings: Settings, **values: Any) -> Settings:
    """With these values, wherever a setting is still open."""
    return replace(settings, **{n: v for n, v in values.items() if getattr(settings, n) is None})


def with_shape(settings: Settings) -> Settings:
    """With what must be known before there is any data: the model's shape, and the downloads."""
    if None in (getattr(settings, name) for name in SHAPE):
        config = model_config(settings)
        settings = _derive(settings, **{name: getattr(config, name, None) for name in SHAPE})
    is_open = not settings.fineweb_shards or (
        "fineweb_shards" in settings.derived and not settings.resumed_steps
    )
    if is_open and any(map(sources.is_fineweb, settings.data)):
        from ingest import shards

        with torch.device("meta"):  # shapes without memory
            active = parameter_counts(GPT(model_config(settings)))[1]
        budget = settings.tokens_per_parameter * active
        step_tokens = _batch_size(settings, budget, settings.context) * settings.context
        needed, had = shards.needed(settings, budget, step_tokens), settings.fineweb_shards or 0
        if 0 < had < needed and checkpoints(Path(settings.out)):
            raise UserError(
                f"that length needs {needed} of FineWeb's shards, and {settings.out} has {had}; "
                f"go on with --branch {settings.out} and a new --out"
            )
        settings = replace(settings, fineweb_shards=max(needed, had))
    return settings


def model_config(settings: Settings) -> GPTConfig:
    """That of the weights that the run starts from, or else GPT-2's, under the settings."""
    config = GPTConfig(n_inner=4 * (settings.n_embd or GPTConfig.n_embd))
    if settings.origin:
        config = checkpoint.config_of(settings.origin)
    asked = {f.name: getattr(settings, f.name, None) for f in fields(GPTConfig)}
    config = replace(config, **{name: value for name, value in asked.items() if value is not None})
    if config.n_embd % config.n_head:
        raise UserError(f"--n-embd {config.n_embd} must be a multiple of --n-head {config.n_head}")
    if 0 < config.experts < config.experts_per_token:
        raise UserError(f"--experts-per-token cannot be more than --experts {config.experts}")
    return config


def load_data(settings: Settings) -> Data:
    """The settings' sources as datasets, in the tokens and the context that the model will have."""
    return corpora.open_data(with_shape(settings))


def build_model(settings: Settings, data: Data) -> GPT:
    """The model that a run starts from, on the CPU: new, or with the weights of --init."""
    sizes = {"vocab_size": len(data.tokenizer), "condition_width": data.condition_width}
    if settings.max_context and data.context:
        sizes["context"] = data.context
    model = GPT(replace(model_config(settings), **sizes), settings.seed)
    check_forward(model.config)
    model.activation_checkpointing = settings.activation_checkpointing
    if settings.positions == "sinusoids":
        model.wpe.weight.data = model.wpe.weight.data.std() * _sinusoids(model.config)
    if settings.init and settings.origin == settings.init:
        from hf.finetune import take_weights

        take_weights(model, data.tokenizer, settings.init)
    return model


def _sinusoids(config: GPTConfig) -> torch.Tensor:
    """(T, C), of unit variance. A step back turns each pair of waves by the same angle wherever it
    is taken, so a head that learns to look back at one position can do so at all of them."""
    T, half = config.context, math.ceil(config.n_embd / 2)
    angles = torch.arange(T)[:, None] * 2.3 / (2 * T) ** (torch.arange(half) / half)
    return 2**0.5 * torch.cat([angles.sin(), angles.cos()], dim=1)[:, : config.n_embd]


def make_plan(settings: Settings, data: Data, model: GPT, machine: Machine) -> Settings:
    """The settings with every open number filled in. All ranks get the first one's."""
    asked = {flag_name(n): v for n, v in flag_values(settings).items() if n not in _OF_NODE}
    machine.check_same({
        "the data": data.fingerprint,
        "the tokenizer": data.tokenizer.fingerprint,
        "the model's shape": model.config,
        "the weights of --init": settings.init and model.head[0].tolist(),
        **asked,
        "--precision": machine.precision,
    })  # fmt: skip
    s, train = replace(with_shape(settings), context=model.config.context), Joined(data.train)
    lengths = sample_lengths(train)
    if lengths.max() > s.context:
        raise UserError(f"an example has {lengths.max()} tokens, and --context is {s.context}")

    # The length. `budget` and `length` count tokens.
    length = float(lengths.mean())
    budget = s.tokens_per_parameter * parameter_counts(model)[1]
    budget = min(budget, MAX_PASSES * len(train) * length)
    batch_size = _batch_size(s, budget, length)
    step_tokens = batch_size * length
    paced_steps = s.steps or math.ceil(budget / step_tokens)
    if s.epochs:
        paced_steps = math.ceil(s.epochs * len(train) / batch_size)
    extra_steps = math.ceil(s.extra_epochs * len(train) / batch_size)
    steps = s.resumed_steps or paced_steps + extra_steps
    s = replace(s, batch_size=batch_size, steps=steps, paced_steps=steps - extra_steps)

    # The rates. AdamW's is the usual 6e-4 at GPT-2's width. Beside Muon it has no hidden matrices
    # and can go faster. Small steps seldom meet a rare token, and so need a longer memory.
    narrowness = 768 / max(s.n_embd, 128)
    if s.optimizer == "muon":
        s = _derive(s, lr=4e-3 * narrowness, betas=(0.8, 0.99 if step_tokens < 2**16 else 0.95))
    s = _derive(s, lr=6e-4 * narrowness, betas=(0.9, 0.95), warmup_steps=steps // 20)
    if s.min_lr > s.lr:
        raise UserError(f"--min-lr {s.min_lr} is above --lr {s.lr:g}")

    # Validating a token costs a third of training on it. Spend at most a tenth of the run so.
    s = _derive(s, val_tokens=max(16384, round(2 * step_tokens)))
    affordable = math.ceil(3 * min(s.val_tokens, len(data.val) * length) / step_tokens)
    s = _derive(s, eval_every=max(min(steps // 10, 500), affordable, 10))
    return machine.from_main(lambda: _derive(s, save_every=s.eval_every))


def _batch_size(s: Settings, budget: float, length: float) -> int:
    """A longer job can use larger steps. This rule passes through 2,000 tokens a step for two
    million in all, and GPT-2's half a million for 2.5 billion."""
    wanted = min(budget**0.75 / 25, 2**19)
    return s.batch_size or 2 ** round(math.log2(max(4, wanted / length)))


def make_batcher(model: GPT, plan: Settings, data: Data, machine: Machine) -> Batcher:
    """How this machine computes a step: in what micro-batches, and compiled or not."""
    if can_compile(machine) if plan.compile is None else plan.compile:
        model.compile_blocks(any_shape=len(set(sample_lengths(Joined(data.train)))) > 1)
        torch._dynamo.config.suppress_errors = not plan.compile  # then a block runs as it is
    own = math.ceil(plan.batch_size / machine.world)
    batcher = Batcher(min(plan.micro_batch or own, own), plan.context, machine.device)
    if not plan.micro_batch:
        fitting = fitting_tokens(model, machine, shards=machine.world if plan.shard else 1)
        batcher.tokens = min(fitting, own * plan.context)
    return batcher


def halve_micro_batch(
    error: RuntimeError, batcher: Batcher, plan: Settings, machine: Machine
) -> None:
    """If memory ran out, and the size was our choice. Other ranks would be waiting in mid-step."""
    if not re.search(OUT_OF_MEMORY, str(error)):
        raise error
    if plan.micro_batch or machine.world > 1 or batcher.tokens <= 8:
        size = batcher.sequences(plan.context)
        raise UserError(
            f"out of memory with --micro-batch {size}; try a smaller one, "
            "--activation-checkpointing, or a shorter --context"
        ) from error
    batcher.tokens //= 2
    warn(f"out of memory; going on with {batcher.tokens:,} tokens in a micro-batch")
