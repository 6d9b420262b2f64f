"""How gradients become updates: Muon, AdamW, and the learning rate's schedule.

AdamW (Loshchilov and Hutter 2019) gives every number its own step size; examples/plain.py writes it
out. Muon (Jordan et al. 2024) treats a matrix as a whole. A matrix's gradient is mostly a few
strong directions. Muon keeps the directions but sets their strengths, the singular values, to about
1, so that rare directions are learnt as fast as common ones.

Muon takes the matrices inside the blocks. Embeddings, routers, biases and norms go to AdamW.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from model import Linear
from moe import ExpertLinear

MUON_MOMENTUM = 0.9
POLYNOMIAL = 3.4445, -4.7750, 2.0315  # a, b and c of `newton_schulz`


def muon(
    weights: list[Any],  # matrices of one shape, each with its `.grad`
    momenta: list[Tensor],
    lr: float,
    weight_decay: float,
    aspect_ratio: float,  # a matrix's outputs divided by its inputs
    orthogonalise: Callable[[Tensor], Tensor],  # `newton_schulz`, perhaps split among the ranks
) -> None:
    """One step of Muon: momentum, then orthogonalisation, then the update."""
    # A `_foreach` function does the same to each tensor of a list: on a GPU, in one kernel.
    grads = [weight.grad for weight in weights]
    torch._foreach_lerp_(momenta, grads, 1 - MUON_MOMENTUM)  # m = 0.9 m + 0.1 g, a moving average
    # Nesterov's momentum looks a step ahead: the direction is 0.9 m + 0.1 g, with the new m.
    directions = torch._foreach_lerp(momenta, grads, 1 - MUON_MOMENTUM)
    updates = orthogonalise(torch.stack(directions))  # stacked, they share each matrix product
    # With more outputs than inputs, an orthogonal update is spread thinner. Make up for that.
    step_size = lr * max(1, aspect_ratio) ** 0.5
    torch._foreach_mul_(weights, 1 - lr * weight_decay)
    torch._foreach_add_(weights, updates.contiguous().unbind(), alpha=-step_size)


def newton_schulz(matrices: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """Set the singular values of each matrix to about 1, with matrix products in place of an SVD.

    Each iteration applies the polynomial a s + b s^3 + c s^5 to every singular value s. A large `a`
    makes small values grow fast: five iterations bring all but the tiniest to between 0.7 and 1.2.
    """
    if matrices.shape[-2] > matrices.shape[-1]:  # the Gram matrix of the short side is smaller
        return newton_schulz(matrices.mT, dtype).mT
    a, b, c = POLYNOMIAL
    x = matrices.to(dtype).flatten(0, -3)  # (matrices, rows, columns), also for a stack of experts
    x = x / (x.norm(dim=(1, 2), keepdim=True) + 1e-7)  # now every s is at most 1
    if dtype == torch.float32 and x.shape[2] >= 2 * x.shape[1]:
        return (_five_factors(x @ x.mT) @ x).reshape(matrices.shape)
    for _ in range(5):
        gram = x @ x.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)  # b gram + c gram @ gram
        x = torch.baddbmm(x, polynomial, x, beta=a)  # a x + polynomial @ x
    return x.reshape(matrices.shape).float()


def _five_factors(gram: Tensor) -> Tensor:
    """The same iterations in less time, for a wide x. Each multiplies x by a factor that depends
    only on its small Gram matrix, so find the product of all five first, and touch x once. The Gram
    matrix holds the squares of the singular values, for which 16 bits are too few."""
    a, b, c = POLYNOMIAL
    factors: list[Tensor] = []
    for _ in range(5):
        if factors:
            gram = factors[-1] @ gram @ factors[-1]  # what it is after the last iteration
        factors.append(torch.baddbmm(gram, gram, gram, beta=b, alpha=c))
        factors[-1].diagonal(dim1=1, dim2=2).add_(a)
    return functools.reduce(torch.matmul, factors)


def lr_factor(step: int, steps: int, warmup: int, schedule: str, floor: float = 0.0) -> float:
    """The fraction of the peak learning rate for a step, counted from 0. It rises during the
    warm-up, while the optimizer's averages settle, and then decays, so that the noise dies down."""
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


class Optimizer(torch.optim.Optimizer):
    """Both rules in one optimizer, so that the gradient scaler skips a step for both or neither."""

    def __init__(
        self,
        model: nn.Module,
        lr: float,
        muon_lr: float | None = None,  # with None, AdamW takes everything
        betas: tuple[float, float] = (0.9, 0.95),
        weight_decay: float = 0.1,
        orthogonalise: Callable[[Tensor], Tensor] = newton_schulz,
    ) -> None:
        self.betas = betas
        self.orthogonalise = orthogonalise
        muon_params = defaultdict(list)  # a parameter group for each shape of matrix
        matrices, vectors = [], []  # AdamW's, with and without weight decay
        for name, weight in model.named_parameters():
            layer = model.get_submodule(name.rpartition(".")[0])
            for_muon = muon_lr is not None and name.startswith("h.") and "router" not in name
            if weight.ndim < 2 or name.endswith("bias"):
                vectors.append(weight)
            elif for_muon and (ratio := aspect_ratio(layer, weight)):
                muon_params[weight.shape, ratio].append(weight)
            else:
                matrices.append(weight)
        groups: list[dict[str, Any]] = [
            dict(rule="Muon", params=alike, lr=muon_lr, aspect_ratio=ratio)
            for (_, ratio), alike in muon_params.items()
        ]
        groups.append(dict(rule="AdamW", params=matrices, lr=lr))
        groups.append(dict(rule="AdamW", params=vectors, lr=lr, weight_decay=0.0))
        super().__init__(groups, defaults={"weight_decay": weight_decay})
        for weight in model.parameters():
            self.state[weight]["momentum"] = torch.zeros_like(weight)
        for weight in matrices + vectors:
            self.state[weight]["square"] = torch.zeros_like(weight)
            self.state[weight]["count"] = torch.zeros((), device=weight.device)

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            weights = [weight for weight in group["params"] if weight.grad is not None]
            momenta = [self.state[weight]["momentum"] for weight in weights]
            lr, weight_decay = group["lr"], group["weight_decay"]
            if group["rule"] == "AdamW":
                self._adamw(weights, momenta, lr, weight_decay)
            elif weights:
                muon(weights, momenta, lr, weight_decay, group["aspect_ratio"], self.orthogonalise)

    def _adamw(self, weights: list[Any], momenta: list[Tensor], lr: float, decay: float) -> None:
        """weight -= lr * (mean(grad) / sqrt(mean(grad^2)) + decay * weight), with moving means."""
        grads = [weight.grad for weight in weights]
        squares = [self.state[weight]["square"] for weight in weights]
        counts = [self.state[weight]["count"] for weight in weights]
        beta1, beta2 = self.betas
        adamw(  # torch's fused kernel reads and writes each number only once
            weights, grads, momenta, squares, [], counts,
            lr=lr, beta1=beta1, beta2=beta2, eps=1e-8, weight_decay=decay,
            fused=True, amsgrad=False, maximize=False,
        )  # fmt: skip


def aspect_ratio(layer: nn.Module, weight: Tensor) -> float | None:
    """A matrix's outputs divided by its inputs; None if the weight is not a linear map."""
    if isinstance(layer, Linear | ExpertLinear):  # these store (in, out)
        return weight.shape[-1] / weight.shape[-2]
    if weight.ndim == 2 and not isinstance(layer, nn.Embedding):  # torch's layers store (out, in)
        return weight.shape[0] / weight.shape[1]
    return None
