"""Decide whatever the settings leave open: the tokenizer, the model, the length, the rates.

What a run computes follows from the model and the corpus alone. The hardware decides only how it
is computed: the micro-batch, the precision and compiling.
"""

import functools
import math
import os
import shlex
from collections.abc import Callable, Sequence
from dataclasses import fields, replace
from itertools import islice
from pathlib import Path
from typing import Any

import torch

import checkpoint
from config import PRESETS, Plan, Presets, Settings, flag_name, flag_values, make_settings
from data import Data, Joined
from devices import Machine, can_compile, choose_machine
from errors import UserError
from hf.finetune import take_weights
from hf.vocabulary import load_tokenizer, same_ids
from ingest import fineweb, prepare, sources
from ingest.corpora import open_data
from model import GPT, GPTConfig
from speedups.install import use_fast_kernels
from speedups.rate import forward_flops, matmul_rate
from support.console import say
from support.failures import explain_failures
from support.files import read_json, read_versioned
from support.flags import Parser, given_flags
from support.memory import fitting_micro_batch, parameter_counts
from support.samples import sample_lengths, shuffled
from tokenizer import Tokenizer

# Repeated text is almost as good as new for about four passes (Muennighoff et al. 2023).
MAX_PASSES = 4
_LENGTH = {"steps", "epochs", "tokens_per_parameter"}
_say_once = functools.cache(say)
_SHAPE = [f.name for f in fields(GPTConfig) if hasattr(Settings, f.name)]  # those with a flag


def read_settings(
    description: str | None,
    argv: Sequence[str] | None,
    presets: Presets = PRESETS,
    out: str = "",  # in place of the preset's folder
    own: Any = None,  # a dataclass of further flags, whose given values are returned too
) -> tuple[Settings, dict[str, Any]]:
    """The settings that a command line asks for, with those of the run that it resumes."""
    parser = Parser(description)
    parser.add_flags(Settings, presets)
    if own:
        parser.add_flags(own)
    args = parser.parse_args(argv)
    settings = make_settings(presets, **given_flags(args, Settings))
    settings = recall(settings.inherit(out=out) if out else settings)
    choose_machine(settings.device, settings.precision)  # fails before any long work
    prepare.warn_unused_reading(settings.data + settings.val, settings)
    return settings, given_flags(args, own) if own else {}


def load_data(settings: Settings) -> Data:
    """The settings' sources as datasets, in the tokens and the context that the model will have."""
    settings = inherit(settings)
    try:
        return open_data(settings, _choose_tokenizer(settings).with_tokens(settings.add_tokens))
    except UserError as error:
        if settings.rules > 1:
            raise
        raise UserError(
            f"{error}. If the release that began this run accepted that data, it misread it; "
            f"--init {settings.out} with another --out starts from the run's weights"
        ) from error


def _choose_tokenizer(settings: Settings) -> Tokenizer:
    """--tokenizer; else that of --init; else the one that made the data; else the preset's."""
    name, origin = settings.tokenizer, origin_of(settings)
    if settings.branch or (settings.init and "tokenizer" not in settings.given()):
        return checkpoint.tokenizer_of(origin)
    if "tokenizer" not in settings.given():
        for source in filter(prepare.is_prepared, settings.data):
            return load_tokenizer(Path(sources.parse(source)[0]))
        if any(map(prepare.is_tokenized, settings.data)):
            name = "gpt2"
    made = prepare.make_tokenizer(name, settings.data, settings)
    if settings.rules == 1 and made.roles and origin:  # no text spelled a special token then
        stored = checkpoint.tokenizer_of(origin)
        return stored if same_ids(stored, made.with_tokens(settings.add_tokens)) else made
    return made


def origin_of(settings: Settings) -> str:
    """Where the shape and the tokenizer come from. Once saved, a run needs no other."""
    out = Path(settings.out)
    saved = out.is_dir() and checkpoint.checkpoints(out)
    return os.path.join(".", out) if saved else settings.branch or settings.init


def _run_to_follow(settings: Settings) -> Path | None:
    """The run.json of the run that these settings resume, or branch from."""
    out, given = Path(settings.out), settings.given()
    if settings.branch and origin_of(settings) == settings.branch:
        if "out" not in given:
            raise UserError("--branch needs --out, a new folder for the branch")
        return checkpoint.in_run(settings.branch).parent / "run.json"
    if not (out / "run.json").is_file() or "settings" not in read_json(out / "run.json"):
        return None
    changed = _changed(settings, read_versioned(out / "run.json")["settings"])
    only_named = "out" in given and not given & {"data", "preset", "init"}
    began = checkpoint.checkpoints(out) or (out / "finished.json").exists() or only_named
    if not began or "preset" in changed or ("data" in changed and "out" not in given):
        return None  # this is a new run, which runs.py lets in only if the old one saved nothing
    return out / "run.json"


def _changed(settings: Settings, old: dict[str, Any]) -> set[str]:
    return {n for n in settings.given() & old.keys() if _as_stored(settings, n) != old[n]}


def recall(settings: Settings) -> Settings:
    """On resuming or branching, whatever the user does not give is as in the run's run.json."""
    if not (path := _run_to_follow(settings)):
        return settings
    before, given = read_versioned(path), settings.given()
    old, flags = before["settings"], set(before["flags"])
    changed = _changed(settings, old)
    # What was derived from the hardware is derived again, and so is a length that is given anew.
    anew = {"out", "steps"} | ({"micro_batch", "compile"} - flags)
    if new_length := "steps" in given or bool(changed & _LENGTH):
        anew |= _LENGTH
    if settings.branch and "data" in changed and len(settings.data) != len(old["data"]):
        anew.add("weights")
    kept = {n: old[n] for n in (flag_values(settings).keys() & old.keys()) - anew}
    if recalled := sorted(flags & kept.keys() - given):
        _say_once(f"as in {path}: {' '.join(_spelled(n, old[n]) for n in recalled)}")
    return replace(
        settings.inherit(**kept),
        from_flags=settings.from_flags | (flags & kept.keys()) - _LENGTH,
        resumed_steps=0 if new_length else old["steps"],
        rules=before.get("rules", 1),
    )


def _spelled(name: str, value: Any) -> str:
    if isinstance(value, bool):
        return flag_name(name if value else f"no_{name}")
    return shlex.join([flag_name(name), *map(str, value if isinstance(value, list) else [value])])


def _as_stored(settings: Settings, name: str) -> Any:
    value = getattr(settings, name)
    return list(map(sources.absolute, value)) if name == "data" else value


def inherit(settings: Settings) -> Settings:
    """The settings with what they take from the run that they go on from, and from --init."""
    settings = recall(settings)
    if settings.init:
        settings = _shaped_by_init(settings)
    if any(map(fineweb.is_named, settings.data)) and not settings.fineweb_shards:
        settings = settings.derive(fineweb_shards=fineweb.shards_for(_fineweb_tokens(settings)))
    return settings


def _fineweb_tokens(s: Settings) -> float:
    """How many the job will draw. Passes over the data need all that --max-tokens allows."""
    with torch.device("meta"):  # shapes without memory
        tokens = s.tokens_per_parameter * parameter_counts(GPT(model_config(s, 50257)))[1]
    if steps := s.resumed_steps or (s.steps if "steps" in s.given() or not s.epochs else 0):
        tokens = steps * _batch_size(s, tokens, s.context) * s.context
    elif s.epochs:
        tokens = math.inf
    if s.weights:
        own = [w for w, name in zip(s.weights, s.data, strict=True) if fineweb.is_named(name)]
        tokens *= sum(own) / sum(s.weights)
    return min(tokens, s.max_tokens or math.inf)


def _shaped_by_init(settings: Settings) -> Settings:
    """Its model decides its own shape, but may get a shorter context, and experts."""
    origin = checkpoint.config_of(origin_of(settings))
    settings = settings.inherit(**{n: getattr(origin, n) for n in _SHAPE if n != "dropout"})
    fixed = ["n_layer", "n_head", "n_embd", "n_inner", "context"]
    if origin.experts:
        fixed.append("experts")
    if origin.condition_width:
        fixed.append("slots")
    for name in fixed:
        asked, has = getattr(settings, name), getattr(origin, name)
        if asked > has or (asked < has and name != "context"):
            raise UserError(
                f"{flag_name(name)} is {asked}, but {settings.init} has {has}; leave it out"
            )
    return settings


def model_config(settings: Settings, vocab_size: int, condition_width: int = 0) -> GPTConfig:
    s = settings.derive(n_inner=4 * settings.n_embd)
    if s.n_embd % s.n_head:
        raise UserError(f"--n-embd {s.n_embd} must be a multiple of --n-head {s.n_head}")
    if 0 < s.experts < s.experts_per_token:
        raise UserError(f"--experts-per-token cannot be more than --experts {s.experts}")
    base = checkpoint.config_of(origin_of(s)) if s.init else GPTConfig()
    shape = {name: getattr(s, name) for name in _SHAPE}
    return replace(base, vocab_size=vocab_size, condition_width=condition_width, **shape)


def build_model(settings: Settings, data: Data) -> GPT:
    """The model that a run starts from: new, or with the weights of --init."""
    config = model_config(settings, len(data.tokenizer), data.condition_width)
    with explain_failures("the model's weights alone do not fit; choose a smaller one"):
        model = GPT(config, settings.seed)
    if settings.positions == "sinusoids":
        model.wpe.weight.data = model.wpe.weight.data.std() * _sinusoids(config)
    if settings.init and origin_of(settings) == settings.init:
        origin = checkpoint.load(settings.init)
        take_weights(model, data.tokenizer, origin.model, origin.tokenizer)
    model.activation_checkpointing = settings.activation_checkpointing
    return use_fast_kernels(model)


def _sinusoids(config: GPTConfig) -> torch.Tensor:
    """(T, C), of unit variance. A step back turns each pair of waves by the same angle wherever it
    is taken, so a head that learns to look back at one position can do so at all of them."""
    T, half = config.context, math.ceil(config.n_embd / 2)
    angles = torch.arange(T)[:, None] * 2.3 / (2 * T) ** (torch.arange(half) / half)
    return 2**0.5 * torch.cat([angles.sin(), angles.cos()], dim=1)[:, : config.n_embd]


def make_plan(settings: Settings, data: Data, model: GPT, machine: Machine) -> Plan:
    """The settings with every open number filled in."""
    s, train = settings, Joined(data.train)
    length, examples = float(sample_lengths(train).mean()), len(train)
    if (longest := sample_lengths(train).max()) > s.context:
        raise UserError(f"an example has {longest} tokens to read, and --context is {s.context}")
    active = parameter_counts(model)[1]
    budget = min(s.tokens_per_parameter * active, MAX_PASSES * examples * length)  # in tokens
    batch_size = _batch_size(s, budget, length)
    step_tokens = batch_size * length
    paced_steps = s.steps or math.ceil(budget / step_tokens)
    if s.epochs and "steps" not in s.given():
        paced_steps = math.ceil(s.epochs * examples / batch_size)
    extra_steps = math.ceil(s.extra_epochs * examples / batch_size)
    steps = s.resumed_steps or paced_steps + extra_steps

    # The usual 6e-4 at GPT-2's width. Beside Muon, AdamW has no hidden matrices and can go faster.
    lr = s.lr or (6e-4 if s.optimizer == "adamw" else 4e-3) * 768 / max(s.n_embd, 128)
    betas = 0.8, 0.99 if step_tokens < 2**16 else 0.95  # small steps seldom meet a rare token
    if s.min_lr > lr:
        raise UserError(f"--min-lr {s.min_lr} is above --lr {lr:g}")

    val_tokens = s.val_tokens or max(16384, round(2 * step_tokens))
    # Validating a token costs a third of training on it. Spend at most a tenth of the run so.
    affordable = math.ceil(3 * min(val_tokens, len(data.val) * length) / step_tokens)
    s = s.derive(eval_every=max(min(steps // 10, 500), affordable, 10))
    s = s.derive(
        n_inner=model.config.n_inner, batch_size=batch_size, lr=lr, warmup_steps=steps // 20,
        val_tokens=val_tokens, save_every=s.eval_every, compile=can_compile(machine),
        betas=betas if s.optimizer == "muon" else (0.9, 0.95),
    )  # fmt: skip
    shards = machine.world if s.shard else 1
    fitting = s.micro_batch or fitting_micro_batch(
        model, machine.device, machine.dtype, shards, length
    )
    micro_batch = min(fitting, math.ceil(batch_size / machine.world))
    # These replace even what the user gave. `inherit` keeps track of whether they gave any.
    final: dict[str, Any] = dict(steps=steps, micro_batch=micro_batch)
    return Plan(**vars(replace(s.inherit(**final), **final, paced_steps=steps - extra_steps)))


def _batch_size(s: Settings, budget: float, length: float) -> int:
    """A longer job can use larger steps. This rule passes through 2,000 tokens a step for two
    million in all, and GPT-2's half a million for 2.5 billion."""
    wanted = min(budget**0.75 / 25, 2**19)
    return s.batch_size or 2 ** round(math.log2(max(4, wanted / length)))


def speed_up(model: GPT, data: Data, plan: Plan, machine: Machine) -> None:
    if machine.device.type == "cuda":  # TF32: float32 products on tensor cores, in fewer bits
        torch.backends.cuda.matmul.allow_tf32 = machine.precision == "fp32"
    if plan.compile:
        model.compile_blocks(any_shape=len(set(sample_lengths(Joined(data.train)))) > 1)


def peak_speed(model: GPT, data: Data, machine: Machine) -> Callable[[], float]:
    """The tokens a second if training went at the devices' matrix-product rate, timed on demand."""
    some = list(islice(shuffled(Joined(data.train)), 128))
    tokens, targets = sum(map(len, some)), sum(example.is_target.sum() for example in some)
    flops = 3 * forward_flops(model.config, tokens / len(some), targets / tokens)
    return functools.cache(
        lambda: machine.world * matmul_rate(machine.device, machine.dtype, quick=True) / flops
    )
