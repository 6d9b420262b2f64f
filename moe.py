"""A mixture of experts: many MLPs, of which a router picks a few for each token.

The model gains parameters without gaining work. Left alone, a router sends everything to its early
favourites, so two auxiliary losses are added: the load-balancing loss of the Switch Transformer
(Fedus et al. 2021) and the z-loss of ST-MoE (Zoph et al. 2022). Experts have no capacity limit, so
no token is dropped and no token's result depends on its neighbours in the batch.

Shapes: B sequences, T tokens in each, C the model's width, E experts, K experts a token, L layers.
"""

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


def has_grouped_kernel() -> bool:
    """On other cards, F.grouped_mm waits for the host, and then loops."""
    return torch.cuda.get_device_capability()[0] in (9, 10)


def _gelu(x: Tensor) -> Tensor:
    return F.gelu(x, approximate="tanh")


class MixtureOfExperts(nn.Module):
    def __init__(self, width: int, inner: int, experts: int, per_token: int) -> None:
        super().__init__()
        self.per_token = per_token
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
        mlps = torch.compiler.disable(self._mlps) if torch.compiler.is_compiling() else self._mlps
        # Sort the (token, expert) pairs by expert, so that each expert runs once, on its own.
        experts, order = chosen.flatten().sort(stable=True)
        outputs = mlps(x.flatten(0, 1).index_select(0, order // self.per_token), experts)
        outputs = outputs.index_select(0, order.argsort()).unflatten(0, gates.shape)  # (B*T, K, C)
        return (outputs * gates[:, :, None].to(outputs.dtype)).sum(dim=1).view_as(x), router_logits

    def _mlps(self, x: Tensor, experts: Tensor) -> Tensor:
        """Each x[i] through the MLP of experts[i], for `experts` in ascending order."""
        fc, proj = self.c_fc, self.c_proj
        in_16_bits = torch.is_autocast_enabled(x.device.type)
        in_bf16 = in_16_bits and torch.get_autocast_dtype("cuda") == torch.bfloat16
        aligned = fc.weight.shape[1] % 8 == fc.weight.shape[2] % 8 == 0
        if x.is_cuda and in_bf16 and aligned and has_grouped_kernel():
            # These cards do all the groups in one kernel, and the host need not learn their sizes.
            own = experts[:, None] == torch.arange(len(fc.weight), device=x.device)
            ends, own = own.sum(dim=0).cumsum(dim=0).int(), own.bfloat16()
            x = _gelu(F.grouped_mm(x.bfloat16(), fc.weight.bfloat16(), offs=ends) + own @ fc.bias)
            return F.grouped_mm(x, proj.weight.bfloat16(), offs=ends) + own @ proj.bias

        groups = x.split(experts.bincount(minlength=len(fc.weight)).tolist())
        outputs = []
        for group, w1, b1, w2, b2 in zip(
            groups, fc.weight, fc.bias, proj.weight, proj.bias, strict=True
        ):
            n = len(group)
            if n > 8 and in_16_bits:  # a CPU builds a kernel for each size, so let few sizes occur
                group = F.pad(group, (0, 0, 0, -n % 32))
            if n or torch.is_grad_enabled():  # in generation most experts are idle
                outputs.append(torch.addmm(b2, _gelu(torch.addmm(b1, group, w1)), w2)[:n])
        return torch.cat(outputs)


def routing_losses(
    router_logits: list[Tensor], targets: Targets, per_token: int
) -> dict[str, Tensor]:
    """Each sequence is balanced on its own, so it does not matter which share a micro-batch. As in
    the cross-entropy, a sequence then counts by its number of targets."""
    logits = torch.stack(router_logits)  # (L, B, T, E)
    _, B, T, E = logits.shape
    real = torch.arange(T, device=logits.device) < targets.lengths[:, None]  # (B, T)

    def mean(values: Tensor) -> Tensor:  # over a sequence's real tokens: (L, B, T, n) -> (L, B, n)
        return (values * real[:, :, None]).sum(dim=2) / targets.lengths.clamp(min=1)[:, None]

    probabilities = logits.softmax(dim=3)
    chosen = torch.zeros_like(logits).scatter_(3, probabilities.topk(per_token).indices, 1.0)
    load = mean(chosen) / per_token  # (L, B, E): each expert's share of a sequence's tokens
    # The load has no gradient; an expert's mean probability does. Their product pushes the
    # probability down where the load is high.
    balance = E * (load * mean(probabilities)).sum(dim=2)  # (L, B)
    z = mean(logits.logsumexp(dim=3, keepdim=True) ** 2)[:, :, 0]  # (L, B)

    owners = targets.positions // T
    counts = (owners == torch.arange(B, device=owners.device)[:, None]).sum(dim=1)  # (B,)
    shares = counts / max(1, len(owners))
    return {
        "balance_loss": (balance * shares).sum(dim=1).mean(),  # 1 if even, E/K if K take it all
        "z_loss": (z * shares).sum(dim=1).mean(),  # grows with the size of the router's logits
        "expert_load": (load * shares[:, None]).sum(dim=1),  # (L, E)
    }
