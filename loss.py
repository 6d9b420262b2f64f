"""The targets of a batch, and a cross-entropy that never holds all the logits.

For GPT-2 the logits of a token are 65 times the size of its hidden vector, and autograd would keep
several copies. But the gradient of cross-entropy is known in closed form, softmax minus one-hot,
so each chunk of logits can be made, turned into its gradient and dropped before the next.

That is a shortcut (see shortcuts.py). The loss is defined by `GPT.cross_entropy` in model.py, so
edit it there.

Shapes: B sequences, T tokens in each, M targets, C the model's width, V the vocabulary's size.
"""

import functools
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

_compile = functools.cache(torch.compile)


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


def round_up(n: int, multiple: int) -> int:
    return n + -n % multiple


def chunk_size(vocab_size: int, device: torch.device) -> int:
    """How many targets get their logits at once: many keep a GPU busy, and few suit a CPU."""
    elements = 2**28 if device.type == "cuda" else 2**20
    return min(max(512, elements // vocab_size // 512 * 512), 8192)


def cross_entropy(
    x: Tensor, weight: Tensor, ids: Tensor, smoothing: float = 0.0, compiled: bool = False
) -> Tensor:
    """F.cross_entropy(x @ weight.T, ids, reduction="sum", label_smoothing=smoothing), in chunks.
    A negative id is no target."""
    device = x.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype
    loss_and_gradient = _compile(_loss_and_gradient) if compiled else _loss_and_gradient
    n_pad = round_up(len(x), 32) - len(x)  # fewer shapes mean fewer kernels to compile
    ids = F.pad(ids, (0, n_pad), value=-1)
    x = F.pad(x, (0, 0, 0, n_pad)) * (ids >= 0)[:, None]  # rows without a target get no gradient
    with torch.autocast(device, enabled=False):
        return _Chunked.apply(x, weight, ids, smoothing, dtype, loss_and_gradient)


def _loss_and_gradient(
    logits: Tensor, ids: Tensor, vocab_size: int, smoothing: float
) -> tuple[Tensor, Tensor]:
    """Each target's loss, and the gradient of their sum, which overwrites the logits."""
    log_p = logits.float()
    log_p[:, vocab_size:] = -torch.inf  # columns that were added for speed
    torch.log_softmax(log_p, dim=1, out=log_p)
    # Smoothing moves a share of the right token's weight evenly onto all tokens.
    losses = -(1 - smoothing) * log_p.gather(1, ids[:, None])[:, 0]
    if smoothing:
        losses -= smoothing * log_p[:, :vocab_size].mean(dim=1)
    gradient = log_p.exp_()  # the softmax, from which 1 is subtracted at the right token
    if torch.compiler.is_compiling():  # this form fuses, so that `log_p` is never stored
        columns = torch.arange(logits.shape[1], device=ids.device)
        gradient -= (1 - smoothing) * (columns == ids[:, None])
    else:
        gradient.scatter_add_(1, ids[:, None], torch.full_like(gradient[:, :1], smoothing - 1))
    if smoothing:
        gradient -= smoothing / vocab_size
    return losses, logits.copy_(gradient)


class _Chunked(torch.autograd.Function):
    """`forward` computes the gradients along with the loss, and `backward` only scales them."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        ids: Tensor,
        smoothing: float,
        dtype: torch.dtype,
        loss_and_gradient: Any,
    ) -> Tensor:
        V = len(weight)
        loss = torch.zeros((), device=x.device)
        weight = weight.to(dtype)
        if not x.is_cpu:  # a GPU's kernels are much faster on multiples of 64
            weight = F.pad(weight, (0, 0, 0, round_up(V, 64) - V))
        grad_x = torch.empty_like(x)
        grad_weight = torch.zeros_like(weight, dtype=x.dtype if dtype == torch.float16 else dtype)
        size = chunk_size(V, x.device)
        for start in range(0, len(x), size):
            part = slice(start, start + size)
            chunk = x[part].to(dtype)
            logits = chunk @ weight.T
            losses, grad_logits = loss_and_gradient(logits, ids[part].clamp(min=0), V, smoothing)
            loss += (losses * (ids[part] >= 0)).sum()
            grad_x[part] = grad_logits @ weight
            if dtype == grad_weight.dtype:
                grad_weight.addmm_(grad_logits.T, chunk)
            else:  # a sum over targets can overflow float16, and a mean cannot
                grad_weight.add_(grad_logits.T @ (chunk / len(chunk)), alpha=len(chunk))
            del logits, grad_logits  # free them before the next chunk's are made
        ctx.save_for_backward(grad_x, grad_weight[:V])
        return loss

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        # `scale` is the incoming gradient, such as 1 / the number of targets. Applied before the
        # products above, it would flush small float16 gradients to zero.
        grad_x, grad_weight = ctx.saved_tensors
        grad_weight = grad_weight.to(grad_x.dtype)
        return grad_x * scale, grad_weight * scale, None, None, None, None
