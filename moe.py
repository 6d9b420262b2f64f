"""A mixture of experts: many MLPs, of which a router picks a few for each token.

The model gains parameters without gaining work. Left alone, a router sends everything to its early
favourites, so two auxiliary losses are added: the load-balancing loss of the Switch Transformer
(Fedus et al. 2021) and the z-loss of ST-MoE (Zoph et al. 2022). Experts have no capacity limit, so
no token is dropped and no token's result depends on its neighbours in the batch.

Shapes: B sequences, T tokens in each, C the model's width, E experts, K experts a token, L layers.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from loss import Targets

BALANCE_WEIGHT = 0.01
Z_WEIGHT = 0.001


class ExpertLinear(nn.Module):
    """A linear layer for each expert, in one tensor, so that an idle one has a gradient: zero."""

    def __init__(self, experts: int, n_in: int, n_out: int) -> None:
        super().__init__()
        self.bias = nn.Parameter(torch.zeros(experts, n_out))
        self.weight = nn.Parameter(torch.empty(experts, n_in, n_out))

    def forward(self, groups: Sequence[Tensor]) -> list[Tensor]:
        """For each expert e: groups[e] @ weight[e] + bias[e]."""
        experts = zip(groups, self.weight, self.bias, strict=True)
        return [torch.addmm(bias, group, weight) for group, weight, bias in experts]


class MixtureOfExperts(nn.Module):
    def __init__(self, width: int, inner: int, experts: int, per_token: int) -> None:
        super().__init__()
        self.experts, self.per_token = experts, per_token
        self.router = nn.Linear(width, experts, bias=False)
        self.c_fc = ExpertLinear(experts, width, inner)
        self.c_proj = ExpertLinear(experts, inner, width)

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
        tokens = order // self.per_token  # the token of each sorted pair
        sizes = chosen.flatten().bincount(minlength=self.experts).tolist()
        groups = x.index_select(0, tokens).split(sizes)  # one group of tokens for each expert
        outputs = self.c_proj([F.gelu(hidden, approximate="tanh") for hidden in self.c_fc(groups)])
        weighted = torch.cat(outputs) * gates.flatten().index_select(0, order)[:, None]
        return torch.zeros_like(x).index_add_(0, tokens, weighted)  # each token sums its K outputs


class Routing(NamedTuple):
    """The losses are means over layers and, like the cross-entropy, sums over targets."""

    balance_loss: Tensor  # 1 a target when the load is even, E/K when K experts take it all
    z_loss: Tensor  # grows with the size of the router's logits
    expert_load: Tensor  # (L, E) how many tokens each expert was given

    def penalty(self) -> Tensor:
        return BALANCE_WEIGHT * self.balance_loss + Z_WEIGHT * self.z_loss


def routing_losses(router_logits: list[Tensor], targets: Targets, per_token: int) -> Routing:
    """Each sequence is balanced on its own, so it does not matter which share a micro-batch."""
    logits = torch.stack(router_logits)  # (L, B, T, E)
    _, B, T, E = logits.shape
    real = torch.arange(T, device=logits.device) < targets.lengths[:, None]  # (B, T)

    def mean(values: Tensor) -> Tensor:  # over a sequence's real tokens: (L, B, T, n) -> (L, B, n)
        return (values * real[:, :, None]).sum(dim=2) / targets.lengths.clamp(min=1)[:, None]

    probabilities = logits.softmax(dim=3)
    chosen = torch.zeros_like(logits).scatter_(3, probabilities.topk(per_token).indices, 1.0)
    # The share of tokens an expert gets has no gradient; its mean probability does. Their product
    # pushes the probability down where the share is high.
    balance = E * (mean(chosen) / per_token * mean(probabilities)).sum(dim=2)  # (L, B)
    z = mean(logits.logsumexp(dim=3, keepdim=True) ** 2)[:, :, 0]  # (L, B)
    sequence_of_target = targets.positions // T
    return Routing(
        balance.mean(dim=0).index_select(0, sequence_of_target).sum(),
        z.mean(dim=0).index_select(0, sequence_of_target).sum(),
        (chosen * real[:, :, None]).sum(dim=(1, 2)),
    )
