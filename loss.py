"""Cross-entropy that never holds all the logits.

For GPT-2 the logits of a token are 65 times the size of its hidden vector, and autograd would keep
several copies. But the gradient of cross-entropy is known in closed form, softmax minus one-hot,
so each chunk of logits can be made, turned into its gradient and dropped before the next.

Shapes: B sequences, T tokens in each, M targets, C the model's width, V the vocabulary's size.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

Matmul = Callable[[Tensor, Tensor], Tensor]
_compile = functools.cache(torch.compile)


class Targets(NamedTuple):
    """What a batch should predict. Prompts and padding have no entry, and so cost nothing here."""

    ids: Tensor  # (M,) the right next tokens
    positions: Tensor  # (M,) where each is predicted, as sequence * T + column
    lengths: Tensor  # (B,) each sequence's length without its padding

    @staticmethod
    def of(y: Tensor) -> "Targets":
        """From next tokens (B, T) without padding. A negative id, such as -100, is no target."""
        positions = (y.flatten() >= 0).nonzero()[:, 0]
        return Targets(y.flatten()[positions], positions, torch.full_like(y[:, 0], y.shape[1]))

    def select(self, x: Tensor) -> Tensor:
        return x.flatten(0, 1).index_select(0, self.positions)  # (B, T, C) -> (M, C)


def chunk_size(vocab_size: int, device: torch.device) -> int:
    """How many targets get their logits at once: many keep a GPU busy, and few suit a CPU.

    Never so many that a sum over them could overflow float16, where no scaler would help.
    """
    elements = 2**28 if device.type == "cuda" else 2**20
    return min(max(512, elements // vocab_size // 512 * 512), 8192)


def cross_entropy(
    x: Tensor,
    weight: Tensor,
    ids: Tensor,
    smoothing: float = 0.0,
    compiled: bool = False,
    matmul: Matmul = torch.matmul,
) -> Tensor:
    """F.cross_entropy(x @ weight.T, ids, reduction="sum", label_smoothing=smoothing), in chunks."""
    device = x.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype
    loss_and_gradient = _compile(_loss_and_gradient) if compiled else _loss_and_gradient
    with torch.autocast(device, enabled=False):
        return _ChunkedCrossEntropy.apply(
            x, weight, ids, smoothing, dtype, loss_and_gradient, matmul
        )


def _loss_and_gradient(
    logits: Tensor, ids: Tensor, vocab_size: int, smoothing: float
) -> tuple[Tensor, Tensor]:
    """The summed loss of a chunk, and its gradient with respect to the logits."""
    padding = logits.shape[1] - vocab_size  # in 16 bits, the vocabulary is padded for speed
    log_p = logits[:, :vocab_size].float()
    torch.log_softmax(log_p, dim=1, out=log_p)  # in place, as is the gradient below
    # Smoothing moves a share of the right token's weight evenly onto all tokens.
    loss = -(1 - smoothing) * log_p.gather(1, ids[:, None]).sum()
    if smoothing:
        loss -= smoothing / vocab_size * log_p.sum()
    gradient = log_p.exp_()  # the softmax; the next line subtracts 1 at the right token
    gradient.scatter_add_(1, ids[:, None], torch.full_like(gradient[:, :1], smoothing - 1))
    if smoothing:
        gradient -= smoothing / vocab_size
    gradient = gradient.to(logits.dtype)
    return loss, F.pad(gradient, (0, padding)) if padding else gradient


class _ChunkedCrossEntropy(torch.autograd.Function):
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
        matmul: Matmul,
    ) -> Tensor:
        V = len(weight)
        loss = torch.zeros((), device=x.device)
        grad_x, grad_weight = torch.empty_like(x), torch.zeros_like(weight)
        if dtype != weight.dtype:  # 16-bit kernels are much faster on multiples of 64
            weight = F.pad(weight.to(dtype), (0, 0, 0, -V % 64))
        size = chunk_size(V, x.device)
        for start in range(0, len(x), size):
            part = slice(start, start + size)
            chunk = x[part].to(dtype)
            logits = matmul(chunk, weight.T)
            chunk_loss, grad_logits = loss_and_gradient(logits, ids[part], V, smoothing)
            loss += chunk_loss
            grad_x[part] = matmul(grad_logits, weight)
            if dtype == grad_weight.dtype:
                grad_weight.addmm_(grad_logits.T, chunk)
            else:
                grad_weight += (grad_logits.T @ chunk)[:V]
            del logits, grad_logits  # or they would outlive the making of the next chunk's
        ctx.save_for_backward(grad_x, grad_weight)
        return loss

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        # `scale` is the incoming gradient, such as 1 / the number of targets. Applied before the
        # products above, it would flush small float16 gradients to zero.
        grad_x, grad_weight = ctx.saved_tensors
        return grad_x.mul_(scale), grad_weight.mul_(scale), None, None, None, None, None
