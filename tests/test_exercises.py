"""Every solution in docs/exercises.md runs, as it stands on the page, and is right.

The test of exercise N is named test_N_..., and its `solution` holds what that block defined.
"""

import math
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from bpe import learn_merges
from examples import plain
from tokenizer import Tokenizer

PAGE = (Path(__file__).parent.parent / "docs/exercises.md").read_text("utf-8")
BLOCKS = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)


@pytest.fixture
def solution(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    number = int(request.function.__name__.split("_")[1])
    names = {}
    exec(compile(BLOCKS[number - 1], f"solution {number}", "exec"), names)
    return SimpleNamespace(**names)


def with_large_weights(module):
    """The initial weights are so small that attention is nearly uniform, which hides mistakes."""
    for weight in module.parameters():
        torch.nn.init.normal_(weight, std=0.3)
    return module.double()


def test_every_exercise_has_one_solution_and_a_test():
    headings = re.findall(r"^## (\d+)\. ", PAGE, re.MULTILINE)
    tested = re.findall(r"\btest_(\d+)_", " ".join(globals()))
    assert headings == tested == [str(number + 1) for number in range(len(BLOCKS))]
    for exercise in re.split(r"^## ", PAGE, flags=re.MULTILINE)[1:]:
        assert re.search(r"What to expect.*<details>.*```python.*</details>", exercise, re.DOTALL)


def test_1_the_formula_counts_the_parameters_and_predicts_the_loss(solution):
    assert solution.total == 124_439_808  # as in the released GPT-2
    model = plain.GPT(V=11, context=7, C=6, H=2, layers=3)
    assert solution.count_parameters(11, 7, 6, 3) == sum(w.numel() for w in model.parameters())
    assert solution.loss.item() == pytest.approx(solution.predicted, abs=0.08)  # ln V is further


def test_2_merges_and_ids_are_the_tokenizers(solution):
    for text, n_merges in (solution.text, 6), (" aaaaa banana bandana abab" * 2, 12):
        merges = learn_merges([text], n_merges)
        assert solution.learn(text, n_merges) == merges
        for other in text, "slowest aaaa nabana lower":
            assert solution.encode(other, merges) == Tokenizer.from_merges(merges).encode(other)


def test_3_only_the_causal_model_has_no_leak_and_cannot_predict_noise(solution):
    ids = torch.randint(8, (1000, 9))
    for name, model in solution.models.items():
        assert f"| {name} | `{re.search(rf'.{name}.: lambda scores: (.*),', PAGE)[1]}` |" in PAGE
        loss = plain.cross_entropy(model(ids[:, :-1]), ids[:, 1:])
        assert (solution.leaks[name] == 0) == (loss > math.log(8) - 0.02) == (name == "c")
    causal = plain.GPT(V=8, context=8, C=32, H=2, layers=1)
    causal.load_state_dict(solution.models["c"].state_dict())
    assert_close(solution.models["c"](ids[:, :-1]), causal(ids[:, :-1]))


def test_4_accumulated_gradients_are_the_whole_batchs(solution):
    model, inputs, targets = solution.model, solution.inputs, solution.targets
    loss = F.cross_entropy(model(inputs).transpose(1, 2), targets)
    whole = torch.cat([g.flatten() for g in torch.autograd.grad(loss, list(model.parameters()))])
    for micro_batch in 1, 2, 3, 4:
        assert_close(solution.gradient(model, inputs, targets, micro_batch), whole)
    naive = solution.gradient(model, inputs, targets, 2, mean_of_means=True)
    assert (naive - whole).norm() > whole.norm()


def test_5_the_cache_changes_no_logit_and_no_sample(solution):
    model = with_large_weights(plain.GPT(V=50, context=16, C=16, H=2, layers=3))
    ids = torch.randint(50, (3, 16))
    cache = [{} for _ in model.h]
    pieces = [solution.forward(model, piece, cache) for piece in ids.split([4, 1, 9, 2], dim=1)]
    assert_close(torch.cat(pieces, dim=1), model(ids))
    assert solution.samples[0] == solution.samples[1]


def test_6_lora_starts_at_the_base_learns_and_merges(solution):
    base, adapted, ids = solution.base, solution.adapted, solution.new[0]
    inputs = ids[:, :-1]
    assert_close(solution.add_adapters(base, rank=3)(inputs), base(inputs))
    assert solution.loss_of(adapted, ids) < solution.loss_of(base, ids) / 2

    merged = plain.GPT(V=256, context=16, C=32, H=2, layers=2)
    merged.load_state_dict(solution.merged.state_dict())
    assert_close(merged(inputs), adapted(inputs), atol=1e-3, rtol=0)
    for name, weight in base.named_parameters():
        change = merged.get_parameter(name) - weight
        if re.search(r"\.c_\w+\.weight", name):
            assert torch.linalg.matrix_rank(change, atol=1e-4) == 2
        else:
            assert not change.any()


def test_7_the_experts_equal_a_loop_over_tokens_and_get_balanced(solution):
    moe = with_large_weights(solution.MixtureOfExperts(C=8, E=4, K=2))
    x = torch.randn(2, 5, 8).double()
    outputs = []
    for token in x.flatten(0, 1):
        odds = moe.router(token).exp()
        best = odds.argsort()[-2:]
        outputs.append(sum(odds[e] * moe.experts[e](token) for e in best) / odds[best].sum())
    expected, actual = torch.stack(outputs).view_as(x), moe(x)
    assert_close(actual, expected)
    assert_close(*(torch.autograd.grad(y.sum(), moe.router.weight) for y in (actual, expected)))

    unbalanced, balanced = solution.loads.values()
    assert balanced.sum().item() == pytest.approx(1)
    assert balanced.min() > 0.02 and balanced.std() < 0.8 * unbalanced.std()
