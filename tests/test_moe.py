from functools import partial

import pytest
import torch
import torch.nn.functional as F
from helpers import (
    CPU,
    IDS,
    assert_same_run,
    column,
    initial_model,
    random_model,
    run_training,
    saved,
)

import moe
from batches import collate
from data import Example
from devices import parameter_counts
from formats import checks
from moe import routing_losses

HAS_KERNEL = torch.cuda.is_available() and torch.cuda.get_device_capability()[0] in (9, 10)


def one_token_at_a_time(layer, x):
    outputs = []
    for token in x.flatten(0, 1):
        top, chosen = (layer.router.weight @ token).softmax(0).topk(layer.per_token)
        total = top.sum() if layer.per_token > 1 else top.sum().detach()
        output = 0
        for p, e in zip(top, chosen, strict=True):
            hidden = F.gelu(token @ layer.c_fc.weight[e] + layer.c_fc.bias[e], approximate="tanh")
            output = output + p / total * (hidden @ layer.c_proj.weight[e] + layer.c_proj.bias[e])
        outputs.append(output)
    return torch.stack(outputs).view_as(x)


@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize("experts, per_token", [(4, 1), (4, 2), (3, 3), (40, 2)])
def test_the_layer_equals_a_loop_over_tokens(experts, per_token, grouped, device):
    layer = random_model(experts=experts, experts_per_token=per_token).h[0].mlp.to(device)
    layer.grouped = grouped
    torch.manual_seed(0)
    x = torch.randn(2, 15, 16, device=device, requires_grad=True)
    upstream = torch.randn_like(x)
    found = [
        (y, torch.autograd.grad(y, [x, *layer.parameters()], upstream))
        for y in (layer(x), one_token_at_a_time(layer, x))
    ]
    torch.testing.assert_close(*found)


def test_a_single_gate_still_teaches_the_router():
    norms = []
    for per_token in 1, 2:
        model = random_model(experts=4, experts_per_token=per_token)
        model(*collate([Example.of(range(16))], CPU)).logged["loss"].backward()
        norms.append(model.h[0].mlp.router.weight.grad.norm())
    assert 0.2 < norms[0] / norms[1] < 10


@pytest.mark.parametrize("grouped", [False, True])
def test_16_bits_give_nearly_the_same(grouped, device):
    if device.type == "mps" or (grouped and device.type == "cuda" and not HAS_KERNEL):
        pytest.skip("no grouped kernel")
    layer = random_model(experts=40).h[0].mlp.to(device)  # so that some experts get no token
    x, upstream = torch.randn(2, 2, 15, 16, generator=torch.Generator().manual_seed(0)).to(device)
    found = []
    for fast in False, True:
        layer.grouped = grouped and fast
        with torch.autocast(device.type, torch.bfloat16, enabled=fast):
            y = layer(x.requires_grad_()).float()
        found.append([y, *torch.autograd.grad(y, [x, *layer.parameters()], upstream)])
    for plain, fast in zip(*found, strict=True):
        assert 0 < (fast - plain).norm() < 0.02 * plain.norm()


def test_routing_stays_in_fp32_under_autocast():
    layer, x = random_model(experts=4).h[0].mlp, torch.randn(2, 5, 16)
    with moe.record_routing() as logits:
        with torch.autocast("cpu", torch.bfloat16):
            y = layer(x)
        torch.testing.assert_close(y.float(), layer(x), atol=0.05, rtol=0.05)
    assert torch.equal(*logits)


def test_layers_that_collapse_onto_different_experts_do_not_cancel():
    targets = collate([Example.of(range(5))], CPU).targets
    collapsed = [20 * F.one_hot(torch.full((1, 4), e), 4).float() for e in (0, 1)]
    even = [20 * torch.eye(4)[None]] * 2
    assert routing_losses(collapsed, targets, 1)["balance_loss"] == pytest.approx(4)
    routing = routing_losses(even, targets, 1)
    assert (routing["balance_loss"], routing["z_loss"]) == pytest.approx((1, 400))
    assert routing["expert_load"].tolist() == [[0.25] * 4] * 2


def test_padding_and_neighbours_change_no_loss():
    model, examples = random_model(experts=4), [Example.of(range(4)), Example.of(range(14), 9)]
    together = model(*collate(examples, CPU)).logged
    one, other = (model(*collate([example], CPU)).logged for example in examples)
    torch.testing.assert_close(
        together, {name: (3 * one[name] + 5 * other[name]) / 8 for name in one}
    )


@pytest.mark.parametrize("per_token", [1, 2])
def test_experts_copied_from_a_dense_model_start_as_it(per_token, corpus, tmp_path):
    dense = saved(tmp_path)
    sparse = initial_model(corpus, init=str(tmp_path), experts=4, experts_per_token=per_token)
    torch.testing.assert_close(sparse(IDS), dense(IDS))
    mlps, routers = sum(p.numel() for p in dense.h[0].mlp.parameters()) * 2, 2 * 16 * 4
    size = parameter_counts(dense)[0] + routers
    assert parameter_counts(sparse) == (size + 3 * mlps, size + (per_token - 1) * mlps)


def test_a_run_keeps_every_expert_in_use(corpus, tmp_path):
    run = run_training(corpus, tmp_path, experts=4, steps=60, precision="bf16")
    assert torch.tensor(column(run, "expert_load")[-10:]).mean(dim=0).min() > 0.1
    assert 0.9 < column(run, "balance_loss")[-1] < 1.5 and column(run, "z_loss")[-1] > 0


EDITS = {
    "none": lambda mlp, x, *weights: mlp(x, *weights),
    "another GELU": lambda mlp, x, w1, b1, w2, b2: F.gelu(x @ w1 + b1) @ w2 + b2,
    "a stopped gradient": lambda mlp, x, *weights: mlp(x.detach(), *weights),
    "a frozen weight": lambda mlp, x, w1, *weights: mlp(x, w1.detach(), *weights),
}


@pytest.mark.parametrize("edit", EDITS)
def test_the_grouped_kernel_serves_only_if_it_agrees_with_mix(edit, corpus, tmp_path, monkeypatch):
    monkeypatch.setattr(moe, "expert_mlp", partial(EDITS[edit], moe.expert_mlp))
    plain = run_training(corpus, tmp_path / "plain", experts=3)
    calls, grouped_mm = [], F.grouped_mm
    monkeypatch.setattr(
        F, "grouped_mm", lambda x, *a, **k: calls.append(len(x)) or grouped_mm(x, *a, **k)
    )
    monkeypatch.setattr("training.setup.has_grouped_kernel", lambda *_: True)
    assert_same_run(plain, run_training(corpus, tmp_path / "run", experts=3), 5e-5)
    assert (8 * 16 * 2 in calls) == (edit == "none")  # a whole step's rows


def test_the_grouped_kernels_rounding_never_stops_a_run(monkeypatch):
    model, grouped_mm = random_model(experts=4), F.grouped_mm
    monkeypatch.setattr(F, "grouped_mm", lambda *a, **k: 1.01 * grouped_mm(*a, **k))
    model.h[0].mlp.grouped = True
    assert checks.measure(model, checks.filler(model, 256), 256).loads and model.h[0].mlp.grouped
