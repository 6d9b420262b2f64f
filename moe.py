"""A mixture of experts: a block has many MLPs, and a router picks a few of them for each token.

    output = the sum, over the token's K chosen experts e, of gate[e] * expert[e](token)

So the model gains parameters, while each token costs only K small MLPs. Experts have no capacity
limit here: no token is dropped, and no token's result depends on the others in its batch.

An expert that is chosen improves, and so is chosen more, until the rest are never used. Training
therefore adds two auxiliary losses to the cross-entropy: see `routing_losses`.

Shapes: B sequences, T tokens in each, N = B * T, C the model's width, E experts, K experts for each
token, L layers.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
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
    fast = False  # whether `mix_fast` may stand in for `mix`; train.py switches it on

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
        # This calls `mix`, below, and records the router's logits for `routing_losses`.
        return _run_experts(self, x, gates, chosen, router_logits)

    def experts(self) -> Iterator[tuple[Tensor, ...]]:
        """Each expert's weights and biases."""
        fc, proj = self.c_fc, self.c_proj
        return zip(fc.weight, fc.bias, proj.weight, proj.bias, strict=True)

    def mix(self, x: Tensor, gates: Tensor, chosen: Tensor) -> Tensor:
        """Run each expert on the tokens (N, C) that chose it, and add up the gated outputs."""
        y = torch.zeros_like(x)
        for e, weights in enumerate(self.experts()):
            tokens, k = torch.where(chosen == e)  # the tokens whose kth choice is this expert
            output = expert_mlp(x[tokens], *weights)
            y.index_add_(0, tokens, gates[tokens, k, None] * output)
        return y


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
        "balance_loss": (balance * shares).sum(dim=1).mean(),  # 1 if even, E/K if K take it all
        "z_loss": (z * shares).sum(dim=1).mean(),
        "expert_load": (load * shares[:, None]).sum(dim=1),  # (L, E), only for the log
    }


# That was the whole idea. The rest hands the routers' logits to the loss, and makes `mix` faster.

_recorded: ContextVar[list[Tensor]] = ContextVar("router_logits")


@contextmanager
def record_routing() -> Iterator[list[Tensor]]:
    """A list, to which each layer of experts that runs meanwhile adds its router's logits."""
    before = _recorded.set([])
    try:
        yield _recorded.get()
    finally:
        _recorded.reset(before)


def _run_experts(
    layer: MixtureOfExperts, x: Tensor, gates: Tensor, chosen: Tensor, router_logits: Tensor
) -> Tensor:
    if torch.compiler.is_compiling():  # an expert's number of tokens changes at every call
        return torch.compiler.disable(_run_experts)(layer, x, gates, chosen, router_logits)
    _recorded.get([]).append(router_logits)
    if layer.fast:
        return mix_fast(layer, x.flatten(0, 1), gates, chosen).view_as(x)
    return layer.mix(x.flatten(0, 1), gates, chosen).view_as(x)


def mix_fast(layer: MixtureOfExperts, x: Tensor, gates: Tensor, chosen: Tensor) -> Tensor:
    """`mix`, with one gather in place of E. Sorted by expert, each expert's tokens lie together."""
    experts, order = chosen.flatten().sort(stable=True)  # (N * K,)
    x = x.index_select(0, order // layer.per_token)
    run = _in_one_kernel if _has_grouped_kernel(layer, x) else _one_after_another
    outputs = run(layer, x, experts).index_select(0, order.argsort())  # back in the tokens' order
    outputs = outputs.unflatten(0, gates.shape)  # (N, K, C)
    return (outputs * gates[:, :, None].to(outputs.dtype)).sum(dim=1)


def _one_after_another(layer: MixtureOfExperts, x: Tensor, experts: Tensor) -> Tensor:
    sizes = experts.bincount(minlength=layer.router.out_features).tolist()
    outputs = []
    for group, weights in zip(x.split(sizes), layer.experts(), strict=True):
        n = len(group)
        if torch.is_autocast_enabled(x.device.type):  # in 16 bits, each new size needs a new kernel
            group = F.pad(group, (0, 0, 0, round_up(n, 32) - n))
        outputs.append(expert_mlp(group, *weights)[:n])
    return torch.cat(outputs)


def _in_one_kernel(layer: MixtureOfExperts, x: Tensor, experts: Tensor) -> Tensor:
    """A grouped matrix product. The groups' sizes stay on the GPU, which saves a CPU-GPU sync."""
    fc, proj = layer.c_fc, layer.c_proj
    one_hot = experts[:, None] == torch.arange(len(fc.weight), device=x.device)
    ends = one_hot.sum(dim=0).cumsum(dim=0).int()
    one_hot = one_hot.bfloat16()  # multiplied by the biases, it picks each row's own
    hidden = F.grouped_mm(x.bfloat16(), fc.weight.bfloat16(), offs=ends) + one_hot @ fc.bias
    hidden = F.gelu(hidden, approximate="tanh")
    return F.grouped_mm(hidden, proj.weight.bfloat16(), offs=ends) + one_hot @ proj.bias


def _has_grouped_kernel(layer: MixtureOfExperts, x: Tensor) -> bool:
    """torch has one for Hopper and Blackwell GPUs, in bfloat16, for sizes that 8 divides."""
    if not x.is_cuda or torch.cuda.get_device_capability()[0] not in (9, 10):
        return False
    _, C, inner = layer.c_fc.weight.shape
    in_bf16 = torch.get_autocast_dtype("cuda") == torch.bfloat16
    return torch.is_autocast_enabled("cuda") and in_bf16 and C % 8 == inner % 8 == 0
