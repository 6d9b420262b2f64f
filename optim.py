"""How gradients become updates: AdamW, Muon, and the learning rate's schedule.

AdamW (Loshchilov and Hutter 2019) gives every number its own step size. Muon (Jordan et al. 2024)
treats a matrix as a whole: it sets the singular values of the update to about 1, so that rare
directions are learnt as fast as common ones. Muon takes the matrices inside the blocks; the
embeddings, routers, biases and norms always go to AdamW.
"""

import math
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from config import Settings
from model import is_matrix
from sharding import gather, shard_like

MUON_MOMENTUM = 0.9


def rate_factor(step: int, settings: Settings) -> float:
    """The share of the peak learning rate that update `step` uses, counting from 0. Never 0."""
    warmup, floor = settings.warmup_steps, settings.min_lr / settings.lr
    if step < warmup:
        return (step + 1) / warmup
    done = (step - warmup) / (settings.steps - warmup)
    height = {
        "constant": 1.0,
        "linear": 1 - done,
        "cosine": (1 + math.cos(math.pi * done)) / 2,
        "wsd": min(1.0, (1 - done) / 0.2),  # warm up, stay, and decay over the last fifth
    }[settings.schedule]
    return floor + (1 - floor) * height


def orthogonalise(matrices: Tensor) -> Tensor:
    """Each matrix of a stack with its singular values set to about 1, by matrix products alone.

    Each round applies the polynomial a s + b s^3 + c s^5 to every singular value s. Its slope at 0
    is as steep as can be afforded: five rounds bring all but the tiniest to about 0.7 to 1.2.
    """
    if matrices.shape[1] > matrices.shape[2]:  # the Gram matrix of the short side is smaller
        return orthogonalise(matrices.mT).mT
    a, b, c = 3.4445, -4.7750, 2.0315
    x = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-7)  # now every s is at most 1
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


def _key_biases(named: dict[str, nn.Parameter]) -> list[tuple[Any, Tensor]]:
    """A detail to skip: each attention bias, with a mask that is 0 where it belongs to the keys.

    That part adds the same to all of a query's scores, which softmax ignores. So its gradient is
    only rounding noise, which AdamW would scale up until two equal runs drift apart.
    """
    found = []
    for name, bias in named.items():
        if name.endswith("c_attn.bias"):
            parts = "kv" if "crossattention" in name else "qkv"
            mask = torch.tensor([float(part != "k") for part in parts], device=bias.device)
            found.append((bias, shard_like(mask.repeat_interleave(len(bias) // len(parts)), bias)))
    return found


class Optimizer(torch.optim.Optimizer):
    """Both rules in one optimizer, so that the scaler skips a step for all weights or none."""

    def __init__(self, model: nn.Module, settings: Settings, dtype: torch.dtype) -> None:
        self.named = dict(model.named_parameters())
        self.betas = settings.betas
        self.muon_dtype = torch.bfloat16 if dtype == torch.bfloat16 else torch.float32
        hidden, matrices, vectors = [], [], []
        for name, parameter in self.named.items():
            if not is_matrix(name, parameter):
                vectors.append(parameter)
            elif settings.optimizer == "muon" and name.startswith("h.") and "router" not in name:
                hidden.append(parameter)
            else:
                matrices.append(parameter)
        decay = settings.weight_decay
        groups = [
            {"params": hidden, "muon": True, "peak": settings.muon_lr, "decay": decay},
            {"params": matrices, "muon": False, "peak": settings.lr, "decay": decay},
            {"params": vectors, "muon": False, "peak": settings.lr, "decay": 0.0},
        ]
        super().__init__(groups, defaults={})
        for parameter in self.named.values():
            self.state[parameter]["momentum"] = torch.zeros_like(parameter)
        for parameter in matrices + vectors:
            self.state[parameter]["square"] = torch.zeros_like(parameter)
            self.state[parameter]["count"] = torch.zeros((), device=parameter.device)
        self.key_biases = _key_biases(self.named)

    @torch.no_grad()
    def step(self, factor: float) -> None:  # type: ignore[override]
        """Update the weights, at `factor` times the peak rates."""
        for bias, not_keys in self.key_biases:
            bias.grad *= not_keys
        for group in self.param_groups:
            update = self._muon if group["muon"] else self._adamw
            update(group["params"], factor * group["peak"], group["decay"])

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
        by_shape = defaultdict(list)  # matrices of one shape are orthogonalised in one batch
        for weight in weights:
            by_shape[weight.shape].append(weight)
        for (*_, n_in, n_out), alike in by_shape.items():
            directions = torch.stack([gather(self._nesterov(weight)) for weight in alike])
            updates = orthogonalise(directions.to(self.muon_dtype).view(-1, n_in, n_out))
            size = lr * max(1, n_out / n_in) ** 0.5  # each output moves as far, whatever the shape
            for weight, update in zip(alike, updates.reshape(directions.shape), strict=True):
                weight.mul_(1 - lr * decay).sub_(shard_like(update.float(), weight), alpha=size)

    def _nesterov(self, weight: Tensor) -> Tensor:
        """Move the momentum towards the gradient, and look one such move further ahead."""
        assert weight.grad is not None
        momentum = self.state[weight]["momentum"].lerp_(weight.grad, 1 - MUON_MOMENTUM)
        return momentum.lerp(weight.grad, 1 - MUON_MOMENTUM)

    def tensors(self) -> dict[str, Tensor]:
        """The live state under its parameters' names, for a checkpoint to read or fill."""
        return {
            f"{name}.{key}": tensor
            for name, parameter in self.named.items()
            for key, tensor in self.state[parameter].items()
        }
