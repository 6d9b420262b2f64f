"""Each kernel gives the numbers of the plain code that it replaces."""

import pytest
import torch
import torch.nn.functional as F
from helpers import IDS, random_model

import moe
from devices import Machine
from speedups import attention, experts, matmul
from speedups.install import use_fast_kernels


def with_gradients(function, *inputs):
    y = function(*inputs)
    upstream = torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).to(y)
    return [y, *torch.autograd.grad(y, inputs, upstream)]


def assert_near(found, expected, error):
    for one, other in zip(found, expected, strict=True):
        assert (one.float() - other).norm() <= error * other.norm()


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="no oneDNN")
@pytest.mark.parametrize("rows", [(), (1, 1), (3, 7)])
@pytest.mark.parametrize("head", [False, True])
def test_onednns_product_equals_the_plain_one(rows, head, monkeypatch):
    monkeypatch.setattr(matmul, "SLOW_MKL", True)
    monkeypatch.setattr(matmul, "_LARGE", 0)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 4)
    torch.manual_seed(0)
    x, grad = torch.randn(*rows, 6, requires_grad=True), torch.randn(*rows, 10)
    weight = (torch.randn(10, 6).T if head else torch.randn(6, 10)).requires_grad_()
    bias = [] if head else [torch.randn(10, requires_grad=True)]
    ours, plain = (
        (y, *torch.autograd.grad(y, [x, weight, *bias], grad))
        for y in (matmul.linear(x, weight, *bias), x @ weight + sum(bias))
    )
    assert "flatgpt_product" in ours[0].grad_fn.next_functions[0][0].name()
    torch.testing.assert_close(ours, plain)


@pytest.mark.parametrize("T", [3, 8, 21])
def test_attention_in_blocks_equals_torchs(T, monkeypatch):
    monkeypatch.setattr(attention, "BLOCK", 8)
    torch.manual_seed(0)
    qkv = [torch.randn(2, T, 3, 4).transpose(1, 2).requires_grad_() for _ in range(3)]
    found = with_gradients(
        lambda *qkv: attention.attend(*(x.bfloat16() for x in qkv), None, 0.0, True), *qkv
    )
    assert found[0].dtype == torch.bfloat16
    plain = with_gradients(lambda *qkv: F.scaled_dot_product_attention(*qkv, is_causal=True), *qkv)
    assert_near(found, plain, 0.02)


@pytest.mark.parametrize("sizes", [[70, 0, 5, 33], [0, 0, 3, 0], [32, 32, 32, 1]])
@pytest.mark.parametrize("way", ["fp32", "bf16", "grouped_mm"])
def test_grouped_products_equal_the_loop(sizes, way, device, monkeypatch):
    if way == "grouped_mm" and device.type == "cpu":
        monkeypatch.setattr(experts, "has_grouped_mm", lambda *_: True)
    torch.manual_seed(0)
    own = torch.arange(4).repeat_interleave(torch.tensor(sizes)).to(device)
    shapes = (len(own), 8), (4, 8, 16), (4, 16)
    inputs = [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]

    def fast(*inputs):
        with Machine(device, "fp32" if way == "fp32" else "bf16").autocast():
            return experts.grouped(*inputs, own)

    plain = with_gradients(lambda *inputs: moe.grouped(*inputs, own), *inputs)
    assert_near(with_gradients(fast, *inputs), plain, 1e-5 if way == "fp32" else 0.02)


def test_16_bit_generation_casts_once_and_keeps_logits_that_lie_far_from_zero(device):
    model, ids = use_fast_kernels(random_model()).to(device), IDS.to(device)
    model.wte.weight.data[:, 0] += 4
    model.ln_f.bias.data[0] = -25  # as in GPT-2, every logit is near -100
    exact = model(ids)
    with Machine(device, "bf16").evaluating(model):
        found = model(ids)
        with torch.profiler.profile(record_shapes=True) as profile:
            model(ids)
    assert exact.mean() < -50 and (found.log_softmax(2) - exact.log_softmax(2)).abs().mean() < 0.05
    cast = [e.input_shapes[0] for e in profile.events() if e.name == "aten::_to_copy"]
    assert cast and not [shape for shape in cast if len(shape) == 2 and shape[0] > 12]
    assert torch.equal(model(ids), exact)
