"""A mixture of experts: a block has many MLPs, and a router picks a few of them for each token.

    output = the sum, over the token's K chosen experts e, of gate[e] * expert[e](token)

So the model gains parameters, while each token costs only K small MLPs. Experts have no capacity
limit here: no token is dropped, and no token's result depends on the others in its batch.

An expert that is chosen improves, and so is chosen more, until the rest are never used. Training
therefore adds two auxiliary losses to the cross-entropy: see `routing_losses`.

Shapes: B sequences, T tokens in each, N = B * T, C the model's width, E experts, K experts for each
token, L layers.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from loss import Targets, round_up

BALANCE_WEIGHT = 0.01
Z_WEIGHT = 0.001


class ExpertLinear(nn.Module):
    """A linear layer for each expert. They share one tensor, so that an expert that gets no token
    still has a gradient (of zeros), as every weight must when several GPUs average theirs."""

    def __init__(self, experts: int, n_in: int, n_out: int) -> None:
        super().__init__()
        self.bias = nn.Parameter(torch.zeros(experts, n_out))
        self.weight = nn.Parameter(torch.empty(experts, n_in, n_out))


def expert_mlp(x: Tensor, w1: Tensor, b1: Tensor, w2: Tensor, b2: Tensor) -> Tensor:
    """One expert: GPT-2's MLP, with the given weights and biases."""
    hidden = F.gelu(torch.addmm(b1, x, w1), approximate="tanh")  # addmm is b1 + x @ w1
    return torch.addmm(b2, hidden, w2)


class MixtureOfExperts(nn.Module):
    grouped = False  # whether `mix_grouped` has been found to agree with `mix`, and so may serve

    def __init__(self, config: Any) -> None:
        """`config` is model.py's GPTConfig."""
        super().__init__()
        self.per_token = config.experts_per_token
        self.router = nn.Linear(config.n_embd, config.experts, bias=False)
        self.c_fc = ExpertLinear(config.experts, config.n_embd, config.n_inner)
        self.c_proj = ExpertLinear(config.experts, config.n_inner, config.n_embd)

    def forward(self, x: Tensor) -> Tensor:
        """From (B, T, C) to (B, T, C), like the MLP that it replaces."""
        # The router scores the experts, in 32 bits because rounding would flip close choices.
        with torch.autocast(x.device.type, enabled=False):
            router_logits = self.router(x.float())  # (B, T, E)
        probabilities = router_logits.flatten(0, 1).softmax(dim=1)  # (N, E)
        top, chosen = probabilities.topk(self.per_token)  # (N, K)
        # The choice itself has no gradient. The router learns through the gates, which weight the
        # chosen experts and sum to 1. A single gate divided by itself would be a constant; with the
        # divisor detached it is still 1, but has a gradient.
        gates = top / (top.sum(dim=1, keepdim=True) if self.per_token > 1 else top.detach())
        uncompiled(record)(router_logits)  # for `routing_losses`
        mix = self.mix_grouped if self.grouped else self.mix
        return uncompiled(mix)(x.flatten(0, 1), gates, chosen).view_as(x)

    def mix(self, x: Tensor, gates: Tensor, chosen: Tensor) -> Tensor:
        """Run each expert on the tokens (N, C) that chose it, and add up the gated outputs:

            for e in range(E):
                tokens, k = torch.where(chosen == e)    # those whose kth choice is this expert
                y[tokens] += gates[tokens, k, None] * expert_mlp(x[tokens], *weights[e])

        One sort does all that searching at once. It has a row for each token and each of its
        choices, and afterwards each expert's rows lie together.
        """
        experts, order = chosen.flatten().sort(stable=True)  # (N * K,)
        rows = x.index_select(0, order // self.per_token)
        groups = rows.split(experts.bincount(minlength=len(self.c_fc.weight)).tolist())
        fc, proj = self.c_fc, self.c_proj
        outputs = []
        for group, *weights in zip(groups, fc.weight, fc.bias, proj.weight, proj.bias, strict=True):
            outputs.append(expert_mlp(padded_in_16_bits(group), *weights)[: len(group)])
        return gated_sum(torch.cat(outputs), order, gates)

    def mix_grouped(self, x: Tensor, gates: Tensor, chosen: Tensor) -> Tensor:
        """`mix` with no loop, for the GPUs that have a kernel for a grouped matrix product. The
        groups' sizes stay on the GPU, which saves a CPU-GPU sync."""
        experts, order = chosen.flatten().sort(stable=True)
        rows = x.index_select(0, order // self.per_token)
        one_hot = experts[:, None] == torch.arange(len(self.c_fc.weight), device=x.device)
        ends = one_hot.sum(dim=0).cumsum(dim=0).int()

        def linear(rows: Tensor, layer: ExpertLinear) -> Tensor:
            bias = one_hot.to(layer.bias.dtype) @ layer.bias  # each row's own, in autocast's type
            return F.grouped_mm(rows.to(bias.dtype), layer.weight.to(bias.dtype), offs=ends) + bias

        hidden = F.gelu(linear(rows, self.c_fc), approximate="tanh")
        return gated_sum(linear(hidden, self.c_proj), order, gates)


def gated_sum(outputs: Tensor, order: Tensor, gates: Tensor) -> Tensor:
    """Put the experts' outputs (N * K, C) back in the tokens' order, and sum each token's K."""
    outputs = outputs.index_select(0, order.argsort()).unflatten(0, gates.shape)  # (N, K, C)
    return (outputs * gates[:, :, None].to(outputs.dtype)).sum(dim=1)


def routing_losses(
    router_logits: list[Tensor], targets: Targets, per_token: int
) -> dict[str, Tensor]:
    """The load-balancing loss of the Switch Transformer (Fedus et al. 2021), which spreads tokens
    evenly over the experts, and the z-loss of ST-MoE (Zoph et al. 2022), which keeps the router's
    logits small. Each sequence is balanced on its own, so that the batching makes no difference."""
    logits = torch.stack(router_logits)  # (L, B, T, E)
    _, B, T, E = logits.shape
    is_real = torch.arange(T, device=logits.device) < targets.lengths[:, None]  # (B, T): no padding

    def mean(values: Tensor) -> Tensor:  # over a sequence's real tokens: (L, B, T, n) -> (L, B, n)
        return (values * is_real[:, :, None]).sum(dim=2) / targets.lengths.clamp(min=1)[:, None]

    probabilities = logits.softmax(dim=3)
    is_chosen = torch.zeros_like(logits).scatter_(3, probabilities.topk(per_token).indices, 1.0)
    load = mean(is_chosen) / per_token  # (L, B, E): each expert's share of a sequence's choices
    # The load is a count, and has no gradient. An expert's mean probability has one, so their
    # product pushes the probability down where the load is high.
    balance = E * (load * mean(probabilities)).sum(dim=2)  # (L, B)
    z = mean(logits.logsumexp(dim=3, keepdim=True) ** 2)[:, :, 0]  # (L, B)

    # As in the cross-entropy, a sequence counts by its share of the batch's targets.
    sequence_of_target = targets.positions // T
    counts = (sequence_of_target == torch.arange(B, device=logits.device)[:, None]).sum(dim=1)
    shares = counts / max(1, len(targets.ids))  # (B,)
    return {
        # This is 1 if the load is even, and E / K if all tokens pick the same K experts.
        "balance_loss": (balance * shares).sum(dim=1).mean(),
        "z_loss": (z * shares).sum(dim=1).mean(),
        "expert_load": (load * shares[:, None]).sum(dim=1),  # (L, E), only for the log
    }


# That was the whole idea. The rest hands the routers' logits to the loss, and spares `mix` the cost
# of its groups' sizes, which are new at every call.

_recordings: list[list[Tensor]] = []


@contextmanager
def record_routing() -> Iterator[list[Tensor]]:
    """A list, to which each layer of experts that runs meanwhile adds its router's logits."""
    _recordings.append([])
    try:
        yield _recordings[-1]
    finally:
        _recordings.pop()


def record(router_logits: Tensor) -> None:
    if _recordings:
        _recordings[-1].append(router_logits)


def uncompiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """A compiled block would be compiled anew for each size, so it calls this part as it is."""
    return torch.compiler.disable(function) if torch.compiler.is_compiling() else function


def padded_in_16_bits(rows: Tensor) -> Tensor:
    """In 16 bits, each new size needs a new kernel. So add rows of zeros, to one of a few sizes."""
    if len(rows) < 32 or not torch.is_autocast_enabled(rows.device.type):
        return rows
    return F.pad(rows, (0, 0, 0, round_up(len(rows), 32) - len(rows)))
