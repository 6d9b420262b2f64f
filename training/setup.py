"""Fit a model to its machine: switch on what speeds it up, and size its micro-batches."""

import gc
import math
import re
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from batches import Batcher
from config import Settings
from data import Data
from devices import Machine, can_compile, has_grouped_kernel, parameter_counts
from errors import OUT_OF_MEMORY, UserError
from formats import checks
from generate import probing
from loss import chunk_size
from model import GPT
from moe import MixtureOfExperts
from plan import Plan
from support.console import warn

# Compiling takes about half a minute, in which a GPU does roughly this many operations.
WORTH_COMPILING = 5e15
NOT_LOADABLE = (
    "something was changed after the model was built, so a checkpoint would not load, or would "
    "load without the change. Make the edit in model.py, in the __init__ or the forward of a layer"
)


def speed_up(model: GPT, settings: Settings, plan: Plan, data: Data, machine: Machine) -> None:
    """Other ways to the same numbers: shortcuts, activation checkpointing and compiling."""
    lengths = data.lengths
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
            layer.grouped = all(
                (a - b).norm() <= 1e-5 * a.norm() for a, b in zip(plain, grouped, strict=True)
            )


@torch.enable_grad()
def _results(layer: MixtureOfExperts, x: Tensor, grouped: bool) -> list[Tensor]:
    layer.grouped = grouped
    y = layer(x.requires_grad_())
    inputs = [x, *(weight for weight in layer.parameters() if weight.requires_grad)]
    return [y, *torch.autograd.grad(y.square().sum(), inputs, materialize_grads=True)]


# How large a micro-batch can be: an estimate, and halving it if memory runs out even so.


class Memory:
    """Remembers how much turned out to be too much, from one attempt at a run to the next."""

    def __init__(self, settings: Settings, data: Data, machine: Machine) -> None:
        self.settings = settings
        self.machine = machine
        self.length = round(data.lengths.mean())  # of a typical example
        self.batcher = Batcher(1, self.length, machine.device)

    def make_batcher(self, model: GPT, batch_size: int) -> Batcher:
        """--micro-batch sequences at once, or else as many as fit."""
        gc.collect()  # frees the model of an earlier attempt, or of a sweep's earlier run
        torch.cuda.empty_cache()
        settings, machine, max_tokens = self.settings, self.machine, self.batcher.max_tokens
        own = math.ceil(batch_size / machine.world)
        if not settings.micro_batch:
            shards = machine.world if settings.shard else 1
            max_tokens = min(max_tokens, fitting_tokens(model, machine, shards))
        max_sequences = min(settings.micro_batch or own, own)
        self.batcher = Batcher(max_sequences, model.config.context, machine.device, max_tokens)
        return self.batcher

    def halve_or_raise(self, error: RuntimeError) -> None:
        """Halve the micro-batch if memory ran out, and its size was our choice. With several ranks
        that is too late, since the others are waiting for this one in the middle of a step."""
        if not re.search(OUT_OF_MEMORY, str(error)):
            raise error
        size = self.batcher.n_sequences(self.length)
        if self.settings.micro_batch or self.machine.world > 1 or size == 1:
            raise UserError(
                f"out of memory with --micro-batch {size}; try a smaller one, "
                "--activation-checkpointing, or a shorter --context"
            ) from error
        self.batcher.max_tokens = size * self.batcher.padded_length(self.length) // 2
        warn(f"out of memory; going on with {self.batcher.max_tokens:,} tokens in a micro-batch")


def fitting_tokens(model: GPT, machine: Machine, shards: int = 1) -> int:
    """How many tokens a rank should compute at once. At least a whole context."""
    config, device = model.config, machine.device
    per_token = bytes_per_token(model, machine)
    if device.type != "cuda":  # more would use more memory, and be no faster
        return max(config.context, int(min(4096, 2e8 * machine.dtype.itemsize / per_token)))
    # Weights, gradients and AdamW's two means, 4 bytes each; then 16-bit copies and DDP's buckets.
    fixed = 22 * parameter_counts(model)[0] / shards
    # A chunk's logits as they are made; then in 32 bits their log-softmax, and two gradients. The
    # head's copies and gradients take as much for each weight.
    loss_chunk = 14 * (chunk_size(config.vocab_size, device) + config.n_embd) * config.vocab_size
    free = 0.8 * torch.cuda.get_device_properties(device).total_memory - fixed - loss_chunk
    return max(config.context, int(free / per_token))


def bytes_per_token(model: GPT, machine: Machine) -> float:
    """About how much the forward pass keeps for the backward pass."""
    config, itemsize = model.config, machine.dtype.itemsize
    widths = 2 * config.n_inner + (18 if config.condition_width else 12) * config.n_embd
    if config.experts:
        widths += config.experts_per_token * (2 * config.n_inner + 4 * config.n_embd)
    if config.dropout and machine.device.type != "cuda":  # then attention is spelled out in full
        widths += 3 * config.n_head * config.context
    logits = 12 * config.vocab_size if model.training and not model.chunked_loss else 0
    if model.activation_checkpointing:  # a block, its gradients, and each block's float32 input
        return logits + 2 * widths * itemsize + 4 * config.n_layer * config.n_embd
    return logits + config.n_layer * widths * itemsize
