"""How gradients become updates: AdamW, Muon, and the learning rate's schedule.

AdamW (Loshchilov and Hutter 2019) gives every number its own step size. Muon (Jordan et al. 2024)
treats a matrix as a whole: it sets the singular values of the update to about 1, so that rare
directions are learnt as fast as common ones. Muon takes the matrices inside the blocks; the
embeddings, routers, biases and norms always go to AdamW.
"""

import math
import operator
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from model import Linear
from moe import ExpertLinear

MUON_MOMENTUM = 0.9


def lr_factor(step: int, steps: int, warmup: int, schedule: str, floor: float = 0.0) -> float:
    """The share of the peak learning rate that update `step` uses, counting from 0. Never 0."""
    if step < warmup:
        return (step + 1) / warmup
    done = (step - warmup) / (steps - warmup)
    height = {
        "constant": 1.0,
        "linear": 1 - done,
        "cosine": (1 + math.cos(math.pi * done)) / 2,
        "wsd": min(1.0, (1 - done) / 0.2),  # warm-up, stable, and a decay over the last fifth
    }[schedule]
    return floor + (1 - floor) * height


def orthogonalise(matrices: Tensor) -> Tensor:
    """Each matrix of a stack with its singular values set to about 1, by Newton-Schulz iteration.

    Each round applies the polynomial a s + b s^3 + c s^5 to every singular value s. A large `a`
    makes small values grow fast: five rounds bring all but the tiniest to between 0.7 and 1.2.
    """
    if matrices.shape[1] > matrices.shape[2]:  # the Gram matrix of the short side is smaller
        return orthogonalise(matrices.mT).mT
    a, b, c = 3.4445, -4.7750, 2.0315
    x = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-7)  # now every s is at most 1
    for _ in range(5):
        gram = x @ x.mT  # baddbmm makes the next line a * x + (b * gram + c * gram @ gram) @ x
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


class Optimizer(torch.optim.Optimizer):
    """Both rules in one optimizer, so that the scaler skips a step for all weights or none."""

    def __init__(
        self,
        model: nn.Module,
        lr: float,
        muon_lr: float | None = None,  # None: AdamW for everything
        betas: tuple[float, float] = (0.9, 0.95),
        weight_decay: float = 0.1,
        muon_dtype: torch.dtype = torch.float32,
        share_out: Callable[..., list[Tensor]] = operator.call,  # lets ranks split Muon's work
    ) -> None:
        self.betas = betas
        self.muon_dtype = muon_dtype
        self.share_out = share_out
        self.widening: dict[Tensor, float] = {}  # Muon's matrices, each with its outputs / inputs
        matrices, vectors = [], []  # AdamW's
        for name, weight in model.named_parameters():
            layer = model.get_submodule(name.rpartition(".")[0])
            for_muon = muon_lr is not None and name.startswith("h.") and "router" not in name
            if weight.ndim < 2 or name.endswith("bias"):
                vectors.append(weight)
            elif for_muon and isinstance(layer, Linear | ExpertLinear):  # stored (in, out)
                self.widening[weight] = weight.shape[-1] / weight.shape[-2]
            elif for_muon and weight.ndim == 2 and not isinstance(layer, nn.Embedding):  # (out, in)
                self.widening[weight] = weight.shape[0] / weight.shape[1]
            else:
                matrices.append(weight)
        groups: list[dict[str, Any]] = [
            dict(rule="Muon", params=list(self.widening), lr=muon_lr or 0, decay=weight_decay),
            dict(rule="AdamW", params=matrices, lr=lr, decay=weight_decay),
            dict(rule="AdamW", params=vectors, lr=lr, decay=0.0),
        ]
        super().__init__(groups, defaults={})
        for weight in model.parameters():
            self.state[weight]["momentum"] = torch.zeros_like(weight)
        for weight in matrices + vectors:
            self.state[weight]["square"] = torch.zeros_like(weight)
            self.state[weight]["count"] = torch.zeros((), device=weight.device)

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            weights = [weight for weight in group["params"] if weight.grad is not None]
            update = self._muon if group["rule"] == "Muon" else self._adamw
            update(weights, group["lr"], group["decay"])

    def _adamw(self, weights: list[Tensor], lr: float, decay: float) -> None:
        """weight -= lr * (mean(grad) / sqrt(mean(grad^2)) + decay * weight), with moving means."""
        momenta, squares, counts = (
            [self.state[weight][key] for weight in weights]
            for key in ("momentum", "square", "count")
        )
        grads: list[Any] = [weight.grad for weight in weights]
        beta1, beta2 = self.betas
        adamw(  # torch's fused kernel does the formula in one pass over memory
            weights, grads, momenta, squares, [], counts,
            lr=lr, beta1=beta1, beta2=beta2, eps=1e-8, weight_decay=decay,
            fused=True, amsgrad=False, maximize=False,
        )  # fmt: skip

    def _muon(self, weights: list[Tensor], lr: float, decay: float) -> None:
        by_shape = defaultdict(list)  # matrices of one shape are orthogonalised together
        for weight in weights:
            by_shape[weight.shape].append(weight)
        for alike in by_shape.values():
            directions = [self._nesterov(weight) for weight in alike]
            updates = self.share_out(self._orthogonalised, directions)
            for weight, update in zip(alike, updates, strict=True):
                # More outputs than inputs spread an orthogonal update thinner. Make up for that.
                size = lr * max(1, self.widening[weight]) ** 0.5
                weight.mul_(1 - lr * decay).sub_(update.float(), alpha=size)

    def _nesterov(self, weight: Tensor) -> Tensor:
        """Move the momentum towards the gradient, and look one such move further ahead."""
        assert weight.grad is not None
        momentum = self.state[weight]["momentum"].lerp_(weight.grad, 1 - MUON_MOMENTUM)
        return momentum.lerp(weight.grad, 1 - MUON_MOMENTUM)

    def _orthogonalised(self, directions: list[Tensor]) -> list[Tensor]:
        stack = torch.stack(directions).to(self.muon_dtype)
        return list(orthogonalise(stack.flatten(0, -3)).reshape(stack.shape))  # experts have 3 axes
