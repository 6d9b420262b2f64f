"""A mixture of experts: many MLPs, of which a router picks a few for each token.

The model gains parameters without gaining work. Left alone, a router sends everything to its early
favourites, so two small losses keep it honest: the balance loss of the Switch Transformer (Fedus et
al. 2021) and the z-loss of ST-MoE (Zoph et al. 2022). Experts have no capacity limit, so no token
is dropped and no token's result depends on its neighbours in the batch.

Shapes: B rows, T tokens in a row, C the model's width, E experts, K experts a token, L layers.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from loss import Targets

BALANCE_WEIGHT = 0.01
Z_WEIGHT = 0.001


def _linears(experts: int, n_in: int, n_out: int) -> nn.ParameterDict:
    """All experts' weights in one tensor, so that an idle expert still has a gradient: zero."""
    weight, bias = torch.empty(experts, n_in, n_out), torch.zeros(experts, n_out)
    return nn.ParameterDict({"weight": weight, "bias": bias})


class MixtureOfExperts(nn.Module):
    def __init__(self, width: int, inner: int, experts: int, per_token: int) -> None:
        super().__init__()
        self.experts, self.per_token = experts, per_token
        self.router = nn.Linear(width, experts, bias=False)
        self.c_fc = _linears(experts, width, inner)
        self.c_proj = _linears(experts, inner, width)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The output (B, T, C) and the router's logits (B, T, E)."""
        with torch.autocast(x.device.type, enabled=False):  # rounding would flip close choices
            router_logits = self.router(x.float())
        top, chosen = router_logits.flatten(0, 1).softmax(dim=1).topk(self.per_token)  # (B*T, K)
        # Gates sum to 1. A lone gate divided by itself is a constant, which would leave the router
        # no gradient; with the divisor detached it is still 1, and has one.
        gates = top / (top.sum(dim=1, keepdim=True) if self.per_token > 1 else top.detach())
        # The experts' groups have new sizes at every call, so they stay out of a compiled graph.
        mix = torch.compiler.disable(self._mix) if torch.compiler.is_compiling() else self._mix
        return mix(x.flatten(0, 1), chosen, gates).view_as(x), router_logits

    def _mix(self, x: Tensor, chosen: Tensor, gates: Tensor) -> Tensor:
        """Sort the (token, expert) pairs by expert, so that each expert runs once, on its own."""
        order = chosen.flatten().argsort(stable=True)
        tokens = order // self.per_token
        sizes = chosen.flatten().bincount(minlength=self.experts).tolist()
        groups = x.index_select(0, tokens).split(sizes)
        weights = [layer[name] for layer in (self.c_fc, self.c_proj) for name in ("weight", "bias")]
        outputs = [
            torch.addmm(b2, F.gelu(torch.addmm(b1, group, w1), approximate="tanh"), w2)
            for group, w1, b1, w2, b2 in zip(groups, *weights, strict=True)
        ]
        weighted = torch.cat(outputs) * gates.flatten().index_select(0, order)[:, None]
        return torch.zeros_like(x).index_add_(0, tokens, weighted)


class Routing(NamedTuple):
    """The losses are means over layers and, like the cross-entropy, sums over targets."""

    balance_loss: Tensor  # 1 a target when the load is even, E/K when K experts take it all
    z_loss: Tensor  # grows with the size of the router's logits
    expert_load: Tensor  # (L, E) how many tokens each expert was given

    def penalty(self) -> Tensor:
        return BALANCE_WEIGHT * self.balance_loss + Z_WEIGHT * self.z_loss


def routing_losses(router_logits: list[Tensor], targets: Targets, per_token: int) -> Routing:
    """Each row is balanced on its own, so it does not matter which rows share a micro-batch."""
    logits = torch.stack(router_logits)  # (L, B, T, E)
    _, B, T, E = logits.shape
    real = torch.arange(T, device=logits.device) < targets.lengths[:, None]  # (B, T)

    def row_mean(values: Tensor) -> Tensor:  # (L, B, T, n) -> (L, B, n), without the padding
        return (values * real[:, :, None]).sum(dim=2) / targets.lengths.clamp(min=1)[:, None]

    probabilities = logits.softmax(dim=3)
    chosen = torch.zeros_like(logits).scatter_(3, probabilities.topk(per_token).indices, 1.0)
    # The share of tokens an expert gets has no gradient; its mean probability does. Their product
    # pushes the probability down where the share is high.
    balance = E * (row_mean(chosen) / per_token * row_mean(probabilities)).sum(dim=2)  # (L, B)
    z = row_mean(logits.logsumexp(dim=3, keepdim=True) ** 2)[:, :, 0]  # (L, B)
    row_of_target = targets.positions // T
    return Routing(
        balance.mean(dim=0).index_select(0, row_of_target).sum(),
        z.mean(dim=0).index_select(0, row_of_target).sum(),
        (chosen * real[:, :, None]).sum(dim=(1, 2)),
    )
