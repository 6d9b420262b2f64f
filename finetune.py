"""`--init`: begin with another model's shape and weights, grown where the new job needs more."""

import os
from pathlib import Path

import torch

import checkpoint
from config import Settings
from errors import UserError
from flags import flag_name
from model import GPT
from tokenizer import Tokenizer


def origin_of(settings: Settings) -> str:
    """Where the shape and the tokenizer come from. Once saved, a run needs no --init."""
    out = Path(settings.out)
    return os.path.join(".", out) if out.is_dir() and checkpoint.checkpoints(out) else settings.init


def inherit_shape(settings: Settings) -> Settings:
    """Under --init the model decides its own shape. It may get a shorter context, and experts."""
    if not settings.init:
        return settings
    origin = checkpoint.config_of(origin_of(settings))
    fixed = ["n_layer", "n_head", "n_embd", "n_inner"]
    fixed += ["experts"] * (origin.experts > 0) + ["slots"] * (origin.condition_width > 0)
    inherited = [*fixed, "context", "experts_per_token"]
    settings = settings.inherit(**{name: getattr(origin, name) for name in inherited})
    for name in [*fixed, "context"]:
        asked, has = getattr(settings, name), getattr(origin, name)
        if asked > has or (asked < has and name != "context"):
            raise UserError(
                f"{flag_name(name)} is {asked}, but {settings.init} has {has}; leave it out"
            )
    return settings


@torch.no_grad()
def take_weights(model: GPT, tokenizer: Tokenizer, settings: Settings) -> None:
    """Start from another model's predictions. What it lacks keeps its no-op initial values."""
    if not settings.init or origin_of(settings) != settings.init:
        return
    origin = checkpoint.load(settings.init)
    known = len(origin.tokenizer)
    if tokenizer.tokens[:known] != origin.tokenizer.tokens:
        raise UserError("the model of --init has another tokenizer; leave out --tokenizer")
    old_width, width = origin.model.config.condition_width, model.config.condition_width
    if old_width not in (0, width):
        raise UserError(
            f"the model of --init takes conditions of width {old_width}, and the data's is {width}"
        )
    weights = dict(model.named_parameters())
    for name, old in origin.model.state_dict().items():
        if name == "wte.weight":
            # A new token gets the mean embedding, and so the mean logit: unlikely. A zero row
            # would get a logit of 0, far above GPT-2's own, which lie near -100.
            weights[name].copy_(old[:known].mean(dim=0))
            weights[name][:known] = old[:known]
        elif name == "wpe.weight":
            weights[name].copy_(old[: model.config.context])
        else:
            weights[name].copy_(old)  # a dense MLP is broadcast into every expert
