"""Make a model ready to train: switch on what speeds it up."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from config import Settings
from data import Data, Joined, sample_lengths
from devices import Machine, can_compile, has_grouped_kernel, parameter_counts
from errors import UserError
from formats import checks
from generate import agree, probing
from model import GPT
from moe import MixtureOfExperts
from plan import Plan

# Compiling takes about half a minute, in which a large GPU does this many operations.
WORTH_COMPILING = 1e16
NOT_LOADABLE = (
    "something was changed after the model was built, so a checkpoint would not load, or would "
    "load without the change. Make the edit in model.py, in the __init__ or the forward of a layer"
)


def speed_up(model: GPT, settings: Settings, plan: Plan, data: Data, machine: Machine) -> None:
    """Other ways to the same numbers: shortcuts, activation checkpointing and compiling."""
    lengths = sample_lengths(Joined(data.train))
    lengths_vary = len(set(lengths)) > 1
    if settings.cuda_graphs and (
        lengths_vary or model.config.experts or settings.shard or settings.compile is False
    ):
        raise UserError(
            "--cuda-graphs replays one compiled graph of a fixed shape, so it goes with neither "
            "rows of uneven length, --experts, --shard nor --no-compile; leave it out"
        )
    model.shortcuts = settings.shortcuts
    model.chunked_loss = settings.shortcuts and not settings.cuda_graphs  # a graph has no loop
    model.activation_checkpointing = settings.activation_checkpointing
    if settings.shortcuts and has_grouped_kernel(model.config, machine):
        choose_grouped(model, checks.held_out(model, data))

    # Training costs six operations for each parameter and token. Uneven rows gain nothing.
    operations = 6 * parameter_counts(model)[1] * plan.steps * plan.batch_size * lengths.mean()
    is_asked = settings.compile or settings.cuda_graphs
    is_worth_it = settings.compile is None and not lengths_vary and operations > WORTH_COMPILING
    model.compiled = bool(is_asked or (is_worth_it and can_compile(machine)))
    if model.compiled:
        # Unless the user asked for it, code that fails to compile runs as it is.
        torch._dynamo.config.suppress_errors = not is_asked
        # The compiler would cut a graph wherever DDP has gradients to send. Ours are single blocks,
        # between which DDP sends anyway.
        torch._dynamo.config.optimize_ddp = False
    if model.compiled and not settings.cuda_graphs:
        for block in model.h:  # they are alike, so one compilation serves all
            block.compile(dynamic=lengths_vary or None)  # None: compile again if the shape changes


def as_one_graph(model: GPT) -> nn.Module:
    """--cuda-graphs: the model and its loss compiled as a whole, and replayed with one launch."""

    def keep_gradients(*_: Any) -> None:
        """The last micro-batch's lie in the graph's memory, which this one will overwrite."""
        for weight in model.parameters():
            if weight.grad is not None:
                weight.grad = weight.grad.clone()
        torch.compiler.cudagraph_mark_step_begin()

    compiled: Any = torch.compile(model, mode="reduce-overhead", dynamic=False)
    compiled.register_forward_pre_hook(keep_gradients)
    return compiled


def choose_grouped(model: GPT, text: checks.Text) -> None:
    """Let `mix_grouped` serve each layer in which it gives the output and the gradients of `mix`,
    on that layer's real input. An edit of `mix` therefore always runs."""
    inputs: dict[Any, Any] = {}
    with probing(model):
        with ExitStack() as hooks:
            for layer in model.modules():
                if isinstance(layer, MixtureOfExperts):
                    hooks.enter_context(layer.register_forward_pre_hook(inputs.__setitem__))
            model.transform(*text)
        for layer, [x] in inputs.items():
            plain, grouped = (_results(layer.train(), x, grouped) for grouped in (False, True))
            layer.grouped = all(map(agree, plain, grouped))


@torch.enable_grad()
def _results(layer: MixtureOfExperts, x: Tensor, grouped: bool) -> list[Tensor]:
    layer.grouped = grouped
    y = layer(x.requires_grad_())
    return [y, *torch.autograd.grad(y.square().sum(), x)]
