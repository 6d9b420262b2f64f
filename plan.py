"""Derive whatever the settings leave unset: the model, the tokenizer, the length and so on.

What a run computes follows from the model and the corpus alone. The hardware decides only how it
is computed: the micro-batch, the precision and compiling.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import torch

import checkpoint
from config import PRESETS, SHAPE, Presets, Settings, make_settings, without_effect
from data import Data, Joined
from devices import Machine, parameter_counts
from errors import UserError
from formats.run_files import checkpoints
from ingest import reading, sources
from ingest.tokenizers import choose_tokenizer
from model import GPT, GPTConfig
from optim import lr_factor
from support.console import say
from support.flags import Parser, flag_name, flag_values, given_flags
from tokenizer import Tokenizer

# Repeated text is almost as good as new for about four epochs (Muennighoff et al. 2023).
MAX_EPOCHS = 4
# Settings that may differ between nodes, since each has its own paths and its own GPUs.
_OF_NODE = {"branch", "data", "val", "tokenizer", "init", "encoder", "out", "device", "micro_batch"}


@dataclass(frozen=True)
class Plan:
    """The settings that the training loop reads, with none left unset. A field that `make_plan`
    does not derive takes the value of the setting with its name."""

    seed: int
    context: int
    batch_size: int
    weights: tuple[float, ...]
    steps: int
    paced_steps: int  # the steps before --extra-epochs
    curriculum: str
    difficulty: str
    optimizer: str
    lr: float
    muon_lr: float
    min_lr: float
    schedule: str
    warmup_steps: int
    betas: tuple[float, float]
    weight_decay: float
    clip: float
    label_smoothing: float
    val_tokens: int
    best: str
    eval_every: int
    log_every: int
    save_every: int

    def is_due(self, every: int, steps_done: int) -> bool:
        """Every so many steps, and after the last. With `every` at 0, only after the last."""
        return steps_done == self.steps or (every > 0 and steps_done % every == 0)


def read_settings(
    description: str | None,
    argv: Sequence[str] | None,
    presets: Presets = PRESETS,
    kind: Any = Settings,
) -> Any:
    """The settings that a command line asks for."""
    parser = Parser(description, usage="%(prog)s [FLAGS]")
    parser.add_flags(kind, presets)
    flags = given_flags(parser.parse_args(argv), kind)
    settings = with_shape(make_settings(presets, kind, **flags))
    if unused := without_effect(flags, settings):
        raise UserError(min(unused))
    return settings


def _unset(settings: Settings, **values: Any) -> dict[str, Any]:
    """Those of the values whose settings are unset."""
    return {name: value for name, value in values.items() if getattr(settings, name) is None}


def with_shape(settings: Settings) -> Settings:
    """With what must be known before there is any data: the model's shape, and the downloads."""
    if None in (getattr(settings, name) for name in SHAPE):
        config = model_config(settings)
        shape = {name: getattr(config, name, None) for name in SHAPE}
        settings = replace(settings, **_unset(settings, **shape))
    is_unset = not settings.fineweb_shards or (
        "fineweb_shards" in settings.derived and not settings.resumed_steps
    )
    if is_unset and any(map(sources.is_fineweb, settings.data)):
        needed, had = _shards_needed(settings), settings.fineweb_shards or 0
        if 0 < had < needed and checkpoints(Path(settings.out)):
            raise UserError(
                f"that length needs {needed} of FineWeb's shards, and {settings.out} has {had}; "
                f"go on with --branch {settings.out} and a new --out"
            )
        settings = replace(settings, fineweb_shards=max(needed, had))
    return settings


def _shards_needed(s: Settings) -> int:
    """How many of FineWeb's shards a job will read. A length in epochs needs all that there is."""
    from ingest import shards

    with torch.device("meta"):  # shapes without memory
        tokens = s.tokens_per_parameter * parameter_counts(GPT(model_config(s)))[1]
    if steps := s.resumed_steps or s.steps:
        tokens = steps * _batch_size(s, tokens, s.context) * s.context
    if s.epochs:
        tokens = math.inf
    if s.weights:
        own = [w for w, name in zip(s.weights, s.data, strict=True) if sources.is_fineweb(name)]
        tokens *= sum(own) / sum(s.weights)
    tokens = min(tokens, s.max_tokens or math.inf)
    return math.ceil(min(tokens / shards.SHARD_TOKENS, shards.FINEWEB_SHARDS))


def model_config(settings: Settings) -> GPTConfig:
    """That of the weights that the run starts from, or else GPT-2's, under the settings."""
    config = GPTConfig(n_inner=4 * (settings.n_embd or GPTConfig.n_embd))
    asked = {f.name: getattr(settings, f.name, None) for f in fields(GPTConfig)}
    if settings.origin:
        config = checkpoint.config_of(settings.origin)
        # A smaller --context shortens the windows. The model keeps all its positions.
        asked["context"] = max(config.context, settings.context or 0)
    config = replace(config, **{name: value for name, value in asked.items() if value is not None})
    if config.n_embd % config.n_head:
        raise UserError(f"--n-embd {config.n_embd} must be a multiple of --n-head {config.n_head}")
    if 0 < config.experts < config.experts_per_token:
        raise UserError(f"--experts-per-token cannot be more than --experts {config.experts}")
    return config


def load_data(settings: Settings) -> Data:
    """The settings' sources as datasets, in the tokens and the context that the model will have."""
    settings = with_shape(settings)
    parts = reading.parts_of(settings)
    return reading.open_data(settings, parts, choose_tokenizer(settings, parts))


def build_model(settings: Settings, data: Data) -> GPT:
    """The model that a run starts from, on the CPU: new, or with the weights of --init."""
    sizes = {"vocab_size": len(data.tokenizer), "condition_width": data.condition_width}
    if settings.max_context and data.context:
        sizes["context"] = data.context
    model = GPT(replace(model_config(settings), **sizes), settings.seed)
    if settings.positions == "sinusoids":
        model.wpe.weight.data = model.wpe.weight.data.std() * _sinusoids(model.config)
    if settings.init and settings.origin == settings.init:
        _take_weights(model, data.tokenizer, settings.init, settings.tokenizer)
    return model


@torch.no_grad()
def _take_weights(model: GPT, tokenizer: Tokenizer, init: str, named: str) -> None:
    """--init: start from another model's predictions, with its weights grown where the new job
    needs more. The code may have been edited since they were saved."""
    config, old_weights = checkpoint.read_model(
        init, lambda folder: checkpoint.read_weights(folder, init), weights=True
    )
    _check_shape(model.config, config, init)
    # A model without tokenizer files is taken to have those that --tokenizer has `named`.
    is_named = named and checkpoint.find_tokenizer(init, preferred=named) != init
    old_tokens = (tokenizer if is_named else checkpoint.tokenizer_of(init)).tokens
    known = min(config.vocab_size, len(old_tokens))
    if tokenizer.tokens[:known] != old_tokens[:known]:
        raise UserError(f"{init} has another tokenizer; leave out --tokenizer")

    weights = model.state_dict()
    for name in weights.keys() & old_weights.keys():
        new, old = weights[name], old_weights[name]
        by_token = new.shape[:1] == (len(tokenizer),) and old.shape[:1] == (config.vocab_size,)
        if by_token and name != "wpe.weight":
            # A new token gets the mean embedding, and so the mean logit: unlikely. All zeros
            # would get a logit of 0, far above GPT-2's own, which lie near -100.
            new.copy_(old[:known].mean(dim=0))
            new[:known] = old[:known]
        elif new.shape[new.ndim - old.ndim :] == old.shape:
            new.copy_(old)  # a dense MLP is broadcast into every expert
        else:
            raise UserError(f"{init} has {name} in another shape than this model")
    if unfilled := sorted(weights.keys() - old_weights.keys()):
        say(f"{init} has none of these, which start as in a new model: {', '.join(unfilled)}")
    if unused := sorted(old_weights.keys() - weights.keys()):
        say(f"this model has no use for these weights of {init}: {', '.join(unused)}")


def _check_shape(asked: GPTConfig, has: GPTConfig, init: str) -> None:
    """A model may gain experts and cross-attention. The rest is as it was."""
    fixed = ["n_layer", "n_head", "n_embd", "n_inner", "context"]
    if has.experts:
        fixed.append("experts")
    if has.condition_width:
        fixed.append("slots")
    for name in fixed:
        new, old = getattr(asked, name), getattr(has, name)
        if new != old:
            raise UserError(f"{flag_name(name)} is {new}, but {init} has {old}; leave it out")
    if has.condition_width not in (0, asked.condition_width):
        raise UserError(
            f"{init} takes conditions of width {has.condition_width}, "
            f"and the data's is {asked.condition_width}"
        )


def _sinusoids(config: GPTConfig) -> torch.Tensor:
    """(T, C), of unit variance. A step back turns each pair of waves by the same angle wherever it
    is taken, so a head that learns to look back at one position can do so at all of them."""
    T, half = config.context, math.ceil(config.n_embd / 2)
    angles = torch.arange(T)[:, None] * 2.3 / (2 * T) ** (torch.arange(half) / half)
    return 2**0.5 * torch.cat([angles.sin(), angles.cos()], dim=1)[:, : config.n_embd]


def make_plan(settings: Settings, data: Data, model: GPT, machine: Machine) -> Plan:
    """All ranks get the first one's, since only that one need have the run's folder."""
    settings = with_shape(settings)
    asked = {flag_name(n): v for n, v in flag_values(settings).items() if n not in _OF_NODE}
    machine.check_same({
        "the data": data.fingerprint,
        "the tokenizer": data.tokenizer.fingerprint,
        "the model's shape": model.config,
        "the weights of --init": settings.init and model.head[0].tolist(),
        **asked,
        "--precision": machine.precision,
    })  # fmt: skip
    s, train = settings, Joined(data.train)
    context = s.context if s.origin else model.config.context
    lengths = data.lengths
    if lengths.max() > context:
        raise UserError(f"an example has {lengths.max()} tokens, and --context is {context}")

    # The length. `budget` and `length` count tokens.
    length = float(lengths.mean())
    budget = s.tokens_per_parameter * parameter_counts(model)[1]
    budget = min(budget, MAX_EPOCHS * len(train) * length)
    batch_size = _batch_size(s, budget, length)
    step_tokens = batch_size * length
    paced_steps = s.steps or math.ceil(budget / step_tokens)
    if s.epochs:
        paced_steps = math.ceil(s.epochs * len(train) / batch_size)
    extra_steps = math.ceil(s.extra_epochs * len(train) / batch_size)
    steps = s.resumed_steps or paced_steps + extra_steps
    values: dict[str, Any] = vars(s) | dict(
        context=context, batch_size=batch_size, steps=steps, paced_steps=steps - extra_steps
    )

    # The optimizer. Small steps seldom meet a rare token, so they need a longer memory.
    betas = 0.9, 0.95
    if s.optimizer == "muon":
        betas = 0.8, 0.99 if step_tokens < 2**16 else 0.95
    values |= _unset(s, lr=default_lr(s), betas=betas, warmup_steps=steps // 20)
    if s.min_lr > values["lr"]:
        raise UserError(f"--min-lr {s.min_lr} is above --lr {values['lr']:g}")

    # Validating a token costs a third of training on it. Spend at most a tenth of the run so.
    values |= _unset(s, val_tokens=max(16384, round(2 * step_tokens)))
    affordable = math.ceil(3 * min(values["val_tokens"], len(data.val) * length) / step_tokens)
    values |= _unset(s, eval_every=max(min(steps // 10, 500), affordable, 10))
    values |= _unset(s, save_every=values["eval_every"])
    return machine.from_main(lambda: Plan(**{f.name: values[f.name] for f in fields(Plan)}))


def default_lr(s: Settings) -> float:
    """AdamW's is the usual 6e-4 at GPT-2's width, and more for a narrower model. Beside Muon it has
    no hidden matrices, and can go faster."""
    narrowness = 768 / max(s.n_embd, 128)
    return (4e-3 if s.optimizer == "muon" else 6e-4) * narrowness


def _batch_size(s: Settings, budget: float, length: float) -> int:
    """A longer job can use larger steps. This rule passes through 2,000 tokens a step for two
    million in all, and GPT-2's half a million for 2.5 billion."""
    wanted = min(budget**0.75 / 25, 2**19)
    return s.batch_size or 2 ** round(math.log2(max(4, wanted / length)))


def make_schedule(plan: Plan, second_warmup: range) -> Callable[[int], float]:
    """For each step, the fraction of the peak learning rates. A branch that has lost its optimizer
    state warms up a second time, while it builds a new one."""

    def schedule(step: int) -> float:
        floor = plan.min_lr / plan.lr
        factor = lr_factor(step, plan.steps, plan.warmup_steps, plan.schedule, floor)
        if step in second_warmup:
            factor *= (step + 1 - second_warmup.start) / len(second_warmup)
        return factor

    return schedule
