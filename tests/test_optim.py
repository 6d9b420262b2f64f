import copy

import pytest
import torch
from helpers import random_model

from optim import MUON_MOMENTUM, Optimizer, lr_factor, newton_schulz


def step_both(ours, theirs, step_ours, step_theirs):
    torch.manual_seed(0)
    for _ in range(3):
        for a, b in zip(ours.parameters(), theirs.parameters(), strict=True):
            a.grad = torch.randn_like(a)
            b.grad = a.grad.clone()
        step_ours()
        step_theirs()


def test_adamw_equals_torchs_and_decays_only_matrices(device):
    ours = random_model(experts=2).to(device)
    theirs = copy.deepcopy(ours)
    decayed = {n: "bias" not in n and "ln_" not in n for n, _ in theirs.named_parameters()}
    reference = torch.optim.AdamW(
        [{"params": [p], "weight_decay": 0.5 * decayed[n]} for n, p in theirs.named_parameters()],
        lr=0.05,
        betas=(0.9, 0.95),
    )
    optimizer = Optimizer(ours, lr=0.05, weight_decay=0.5)
    step_both(ours, theirs, optimizer.step, reference.step)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def test_muon_moves_as_torchs_does():
    ours = random_model()
    theirs, before = copy.deepcopy(ours), copy.deepcopy(ours)
    names = [n for n, p in ours.named_parameters() if n.startswith("h.") and p.ndim == 2]
    turned = {n: theirs.get_parameter(n).detach().T.clone() for n in names}  # torch's are (out, in)
    reference = torch.optim.Muon(list(turned.values()), lr=0.02, momentum=MUON_MOMENTUM)

    def step_reference():
        for name, weight in turned.items():
            weight.grad = theirs.get_parameter(name).grad.T
        reference.step()

    optimizer = Optimizer(ours, lr=0.01, muon_lr=0.02)
    step_both(ours, theirs, optimizer.step, step_reference)
    for name in names:
        moved = ours.get_parameter(name) - before.get_parameter(name)
        expected = turned[name].T - before.get_parameter(name)
        assert (moved - expected).norm() < 0.05 * expected.norm()  # torch's iterates in bfloat16


@pytest.mark.parametrize("shape", [(3, 8, 20), (3, 20, 8), (3, 8, 12)])
def test_newton_schulz_keeps_directions_and_levels_their_sizes(shape):
    matrices = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    u, _, vt = torch.linalg.svd(matrices, full_matrices=False)
    inner = u.mT @ newton_schulz(matrices) @ vt.mT
    sizes = inner.diagonal(dim1=1, dim2=2)
    assert sizes.min() > 0.65 and sizes.max() < 1.25
    torch.testing.assert_close(inner, sizes.diag_embed(), atol=1e-4, rtol=0)
    assert not newton_schulz(torch.zeros(shape)).any()


@pytest.mark.parametrize(
    "schedule, at_35, at_100",
    [("linear", 0.775, 0.19), ("cosine", 0.8682, 0.122), ("constant", 1, 1), ("wsd", 1, 0.55)],
)
def test_schedules(schedule, at_35, at_100):
    factors = [lr_factor(step, 110, 10, schedule, floor=0.1) for step in (0, 9, 10, 35, 100)]
    assert factors == pytest.approx([0.1, 1, 1, at_35, at_100], abs=1e-4)
    for warmup in 0, 5, 9:
        assert all(0 < lr_factor(step, 5, warmup, schedule) <= 1 for step in range(5))


@pytest.mark.parametrize("shape", [(32, 32), (32, 128), (128, 32)])
def test_newton_schulz_applies_its_polynomial_to_a_gradient_of_few_directions(shape):
    torch.manual_seed(0)
    matrix = torch.randn(shape[0], 3) @ torch.randn(3, shape[1]) + 0.003 * torch.randn(shape)
    u, s, vt = torch.linalg.svd(matrix.double() / matrix.norm(), full_matrices=False)
    for _ in range(5):
        s = 3.4445 * s - 4.7750 * s**3 + 2.0315 * s**5
    assert (newton_schulz(matrix[None])[0] - u * s @ vt).norm() < 1e-3 * s.norm()
