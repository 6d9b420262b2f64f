"""Make a model ready to train: switch on what speeds it up, and see that it can be loaded again."""

from typing import Any

import torch
from torch.nn.utils.parametrize import type_before_parametrizations

import shortcuts
from config import Settings
from data import Data, Joined, sample_lengths
from devices import Machine, can_compile
from errors import UserError
from model import GPT
from moe import MixtureOfExperts


def speed_up(model: GPT, settings: Settings, data: Data, machine: Machine) -> None:
    """Other ways to the same numbers: shortcuts, activation checkpointing and compiling."""
    model.shortcuts = settings.shortcuts
    choose_shortcuts(model)
    model.activation_checkpointing = settings.activation_checkpointing
    model.compiled = can_compile(machine) if settings.compile is None else settings.compile
    if model.compiled:
        lengths_vary = len(set(sample_lengths(Joined(data.train)))) > 1
        for block in model.h:  # they are alike, so one compilation serves all
            block.compile(dynamic=lengths_vary or None)  # None: compile again if the shape changes
        # Unless the user asked for it, code that fails to compile runs as it is.
        torch._dynamo.config.suppress_errors = not settings.compile
        # The compiler would cut a graph wherever DDP has gradients to send. Ours are single blocks,
        # between which DDP sends anyway.
        torch._dynamo.config.optimize_ddp = False


def choose_shortcuts(model: GPT) -> None:
    model.chunked_loss = shortcuts.allowed(model)
    for layer in model.modules():
        if isinstance(layer, MixtureOfExperts):
            layer.fast = model.chunked_loss


def check_loadable(model: GPT, weights_only: bool = False) -> None:
    """A checkpoint is loaded into `GPT(config)`, so this model must not have been changed since it
    was built. --shortcuts vouches for a change that leaves the weights' names and shapes alone."""
    weights_only = weights_only or bool(model.shortcuts)
    ours, loaded = (_layout(one, weights_only) for one in (model, GPT(model.config)))
    if changed := [name for name in ours | loaded if ours.get(name) != loaded.get(name)]:
        raise UserError(
            f"{changed[0]} was changed after the model was built, so a checkpoint would not load, "
            "or would load without the change. Make the edit in model.py, in the __init__ or the "
            "forward of a layer. If it alters no result, as with a hook that only logs, give "
            "--shortcuts"
        )


def _layout(model: GPT, weights_only: bool) -> dict[str, Any]:
    """Each weight's shape; and each layer's class, hooks and plain attributes."""
    found: dict[str, Any] = {name: x.shape for name, x in model.state_dict().items()}
    for name, layer in [] if weights_only else model.named_modules(prefix="model"):
        attributes = {
            key: value
            for key, value in vars(layer).items()
            if isinstance(value, int | float | str) and not hasattr(type(layer), key)
        }
        kind = type_before_parametrizations(layer)  # each parametrized layer has its own class
        found[name] = kind, shortcuts.patches(layer), attributes | {"training": None}
    return found
