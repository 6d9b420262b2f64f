"""The targets of a batch, and a way to compute their loss that never holds all the logits.

For GPT-2 the logits of a token are 65 times the size of its hidden vector, and autograd would keep
several copies of them until the backward pass. So the targets are cut into chunks, and each chunk's
logits are dropped before the next are made. With x the last vectors and y their targets:

    for chunk, targets in zip(x.detach().split(size), y.split(size)):
        loss(chunk, targets).backward()    # only as far as the chunk, and the output layer
    x.backward(the chunks' gradients)      # through all the blocks, once

`_accumulate` is that loop, but keeps the gradients until the caller's own `backward` asks for them.

The loss itself is `GPT.cross_entropy` in model.py. This file only calls it, so edit it there.

Shapes: B sequences, T tokens in each, M targets, C the model's width, V the vocabulary's size.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

# Each chunk's mean loss is multiplied by this before autograd sees it. In float16, much less would
# round small gradients to 0, and more would overflow on GPT-2's activations, which reach 200.
CHUNK_SCALE = 256


class Targets(NamedTuple):
    """What a batch should predict. Prompts and padding have no entry, and so cost nothing here."""

    ids: Tensor  # (M,) the right next tokens
    positions: Tensor  # (M,) where each is predicted, as sequence * T + column
    lengths: Tensor  # (B,) each sequence's length without its padding

    @staticmethod
    def of(y: Tensor) -> "Targets":
        """From the next tokens (B, T). A negative one is no target."""
        B, T = y.shape
        positions = (y.flatten() >= 0).nonzero()[:, 0]
        return Targets(y.flatten()[positions], positions, y.new_full([B], T))

    def select(self, x: Tensor) -> Tensor:
        return x.flatten(0, 1).index_select(0, self.positions)  # (B, T, C) -> (M, C)


class Losses(NamedTuple):
    """Means over a batch's targets."""

    mean: Tensor  # what training minimises
    logged: dict[str, Tensor]  # what the log shows; "loss" is the cross-entropy
    n_targets: int


def in_chunks(model: Any, x: Tensor, y: Tensor, smoothing: float) -> Tensor:
    """`model.cross_entropy(x, y, smoothing)`, for vectors x (M, C) and their targets y (M,)."""
    mean_loss = model.cross_entropy
    if model.compiled and not torch.compiler.is_compiling():  # else it is part of a larger graph
        mean_loss = torch.compile(mean_loss)
    size = chunk_size(len(model.head), x.device) if model.chunked_loss else len(y)
    # A hook on a weight's gradient would run once for each chunk, so it rules chunks out.
    if len(y) <= size or any(weight._backward_hooks for weight in model.parameters()):
        return mean_loss(x, y, smoothing)
    return _accumulate(lambda x, y: mean_loss(x, y, smoothing), x, y, model.parameters(), size)


def _accumulate(
    mean_loss: Callable[[Tensor, Tensor], Tensor],
    x: Tensor,
    y: Tensor,
    weights: Iterable[Tensor],
    size: int,
) -> Tensor:
    """Gradient accumulation, as in train.py: each chunk counts by its share of the targets."""
    weights = [weight for weight in weights if weight.requires_grad]
    loss = torch.zeros((), device=x.device)
    x_gradients = []
    gradients: dict[Tensor, Tensor] = {}  # of the weights that the loss uses, such as the head
    for chunk, targets in zip(x.detach().split(size), y.split(size), strict=True):
        share = len(targets) / max(1, len(y))
        mean = mean_loss(chunk.requires_grad_(), targets)
        loss += share * mean.detach()
        if not mean.requires_grad:  # under torch.no_grad
            continue
        of_chunk, *of_weights = torch.autograd.grad(
            CHUNK_SCALE * mean, [chunk, *weights], allow_unused=True
        )
        x_gradients.append(share * of_chunk)
        for weight, gradient in zip(weights, of_weights, strict=True):
            if weight in gradients and gradient is not None:
                gradients[weight].add_(gradient, alpha=share)
            elif gradient is not None:
                gradients[weight] = share * gradient
        del of_weights  # free them before the next chunk's logits are made
    if not x_gradients:
        return loss
    return _Attach.apply(loss, [torch.cat(x_gradients), *gradients.values()], x, *gradients.keys())


class _Attach(torch.autograd.Function):
    """Tell autograd that `loss` depends on the `inputs`, by gradients that are known already."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, gradients: list[Tensor], *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(*gradients)
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, incoming: Tensor) -> tuple[Tensor | None, ...]:
        scale = incoming / CHUNK_SCALE
        return None, None, *(scale * gradient for gradient in ctx.saved_tensors)


def chunk_size(vocab_size: int, device: torch.device) -> int:
    """How many targets get their logits at once: many keep a GPU busy, and few suit a CPU."""
    n_logits = 2**20
    if device.type == "cuda":  # a logit takes up to 14 bytes, so this is a seventh of the memory
        n_logits = int(0.01 * torch.cuda.get_device_properties(device).total_memory)
    return max(512, n_logits // vocab_size // 512 * 512)


def round_up(n: int, multiple: int) -> int:
    return n + -n % multiple


def dot_products(x: Tensor, weight: Tensor) -> Tensor:
    """x @ weight.T. In 16 bits a GPU is several times faster on a multiple of 64 rows, which
    GPT-2's 50,257 is not, so there the product is made with a few more rows of zeros."""
    if not (x.is_cuda and torch.is_autocast_enabled("cuda")):
        return x @ weight.T
    V = len(weight)
    return (x @ F.pad(weight, (0, 0, 0, round_up(V, 64) - V)).T)[..., :V]


def cross_entropy(
    x: Tensor, weight: Tensor, ids: Tensor, smoothing: float = 0.0, compiled: bool = False
) -> Tensor:
    """For a model of your own: the sum of the cross-entropies of x @ weight.T, in chunks. A
    negative id is no target."""

    def mean_loss(x: Tensor, y: Tensor) -> Tensor:
        logits = dot_products(x, weight).float()
        total = F.cross_entropy(
            logits, y, ignore_index=-1, reduction="sum", label_smoothing=smoothing
        )
        return total / max(1, len(y))

    function = torch.compile(mean_loss) if compiled else mean_loss
    size = chunk_size(len(weight), x.device)
    return len(ids) * _accumulate(function, x, ids.clamp(min=-1), [weight], size)
