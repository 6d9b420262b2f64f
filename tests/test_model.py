import pytest
import torch
import torch.nn.functional as F
from helpers import CPU, random_model, save

import loss
import plan
from batches import collate
from cache import Cache
from config import make_settings
from data import Data, Example
from devices import parameter_counts
from model import GPT, GPTConfig
from tokenizer import Tokenizer


@pytest.mark.parametrize("chunked", [False, True])
def test_logits_and_gradients_equal_transformers(chunked, tmp_path, device, monkeypatch):
    monkeypatch.setattr(loss, "chunk_size", lambda *_: 7)
    transformers = pytest.importorskip("transformers")
    ours = random_model()
    save(tmp_path, ours)
    theirs, report = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, output_loading_info=True
    )
    assert not any(report.values())
    ids = torch.randint(257, (3, 16), generator=torch.Generator().manual_seed(0))
    expected = theirs(ids, labels=ids)
    expected.loss.backward()

    ours.to(device).chunked_loss = chunked
    torch.testing.assert_close(ours(ids.to(device)).cpu(), expected.logits, atol=1e-4, rtol=1e-4)
    mean = ours(*collate([Example.of(row) for row in ids.tolist()], device)).mean
    mean.backward()
    assert mean.item() == pytest.approx(expected.loss.item(), rel=1e-5)
    for name, parameter in theirs.transformer.named_parameters():
        torch.testing.assert_close(ours.get_parameter(name).grad.cpu(), parameter.grad)


@pytest.mark.parametrize(
    "preset, parameters",
    [("gpt2_94m", 93_870_976), ("gpt2_124m", 124_439_808), ("gpt2_250m", 254_053_376)],
)
def test_preset_sizes(preset, parameters):
    tokenizer = Tokenizer((b"",) * 50257, (), 0, 0, frozenset())
    with torch.device("meta"):
        model = plan.build_model(make_settings(preset=preset), Data(tokenizer, [], [], ""))
    assert parameter_counts(model) == (parameters, parameters)


def test_cache_fed_in_pieces_gives_the_plain_logits(device):
    model, ids = random_model().to(device), torch.randint(257, (2, 12), device=device)
    cache = Cache(12, torch.zeros(2, dtype=torch.long, device=device))
    with torch.no_grad():
        pieces = [model(piece, cache=cache) for piece in ids.split([5, 1, 3, 3], dim=1)]
        torch.testing.assert_close(torch.cat(pieces, dim=1), model(ids), atol=1e-4, rtol=1e-4)


def test_left_padding_changes_nothing(device):
    model, ids = random_model().to(device), torch.randint(257, (2, 9), device=device)
    cache = Cache(9, torch.tensor([0, 4], device=device))
    with torch.no_grad():
        logits = torch.cat([model(piece, cache=cache) for piece in ids.split([7, 2], dim=1)], 1)
        torch.testing.assert_close(logits[1:, 4:], model(ids[1:, 4:]), atol=1e-4, rtol=1e-4)


def test_activation_checkpointing_keeps_the_gradients_under_dropout():
    gradients = []
    for recompute in False, True:
        model = random_model(dropout=0.3, experts=3).train()
        model.activation_checkpointing = recompute
        torch.manual_seed(0)
        model(*collate([Example.of(range(12))], CPU)).mean.backward()
        gradients.append([p.grad for p in model.parameters()])
    torch.testing.assert_close(*gradients)


def test_models_of_one_seed_share_weights_where_shapes_agree():
    shape = dict(vocab_size=50, context=8, n_head=2, n_embd=8)
    dense = GPT(GPTConfig(n_layer=1, n_inner=32, **shape), seed=1).state_dict()
    other = GPT(GPTConfig(n_layer=2, n_inner=16, experts=4, **shape), seed=1).state_dict()
    reseeded = GPT(GPTConfig(n_layer=1, n_inner=32, **shape), seed=2).state_dict()
    for name in "wte.weight", "h.0.attn.c_attn.weight":
        assert torch.equal(dense[name], other[name])
        assert not torch.equal(dense[name], reseeded[name])


def gradients(function, x, weight, scale=1.0):
    x, weight = x.clone().requires_grad_(), weight.clone().requires_grad_()
    value = function(x, weight)
    (value * scale).backward()
    return value.detach(), x.grad, weight.grad


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_chunked_loss_equals_plain_cross_entropy(smoothing, monkeypatch, device):
    monkeypatch.setattr(loss, "chunk_size", lambda *_: 7)
    torch.manual_seed(0)
    x, weight = torch.randn(30, 8, device=device), torch.randn(101, 8, device=device)
    ids = torch.randint(101, (30,), device=device)

    def plain(x, weight):
        return F.cross_entropy(x @ weight.T, ids, reduction="sum", label_smoothing=smoothing)

    torch.testing.assert_close(
        gradients(lambda x, w: loss.cross_entropy(x, w, ids, smoothing), x, weight, 0.3),
        gradients(plain, x, weight, 0.3),
    )


@pytest.mark.parametrize("dtype, error", [(torch.float16, 2e-3), (torch.bfloat16, 2e-2)])
def test_chunked_loss_in_16_bits_keeps_tiny_gradients(dtype, error, device):
    """101 tokens are padded to 128 here, and the padding must take no probability."""
    torch.manual_seed(0)
    x, weight = torch.randn(30, 8, device=device), 0.1 * torch.randn(101, 8, device=device)
    ids = torch.randint(101, (30,), device=device)
    exact = gradients(lambda x, w: loss.cross_entropy(x, w, ids, 0.1), x, weight, 1e-9)
    with torch.autocast(device.type, dtype):
        rough = gradients(lambda x, w: loss.cross_entropy(x, w, ids, 0.1), x, weight, 1e-9)
    for found, expected in zip(rough, exact, strict=True):
        assert 0 < (found - expected).norm() / expected.norm() < error


def test_training_never_holds_all_the_logits():
    model = random_model(vocab_size=8000, context=128)
    model.chunked_loss = True
    batch = collate([Example.of(range(129))] * 32, CPU)
    with torch.profiler.profile(profile_memory=True) as profile:
        model(*batch).logged["loss"].backward()
    all_logits = 32 * 128 * 8000 * 4
    assert 0 < max(event.self_cpu_memory_usage for event in profile.events()) <= all_logits / 8


@pytest.mark.parametrize("width", [128, 1024])
def test_a_new_model_starts_near_a_blind_guess(width):
    model = GPT(GPTConfig(vocab_size=2048, context=64, n_layer=1, n_head=2, n_embd=width))
    x, y = torch.randint(2048, (2, 8, 64), generator=torch.Generator().manual_seed(0))
    assert model(x, loss.Targets.of(y)).mean.item() == pytest.approx(7.62, abs=0.25)


def test_the_fp16_loss_does_not_overflow_on_gpt2s_large_activations(device):
    x, weight = torch.zeros(512, 8, device=device), torch.zeros(101, 8, device=device)
    x[:, 0], ids = 200, torch.zeros(512, dtype=torch.long, device=device)
    exact = gradients(lambda x, w: loss.cross_entropy(x, w, ids), x, weight, 1 / 512)
    with torch.autocast(device.type, torch.float16):
        rough = gradients(lambda x, w: loss.cross_entropy(x, w, ids), x, weight, 1 / 512)
    torch.testing.assert_close(rough, exact, rtol=1e-2, atol=1e-3)


@pytest.mark.parametrize("chunked", [False, True])
def test_a_plain_tensor_of_targets_gives_torchs_mean(chunked, monkeypatch):
    monkeypatch.setattr(loss, "chunk_size", lambda *_: 7)
    model = random_model()
    model.chunked_loss = chunked
    x, y = torch.randint(257, (2, 3, 9), generator=torch.Generator().manual_seed(0))
    y[0, :4] = -100
    expected = F.cross_entropy(model(x).flatten(0, 1), y.flatten())
    torch.testing.assert_close(model(x, y).mean, expected)
    torch.testing.assert_close(model(x, loss.Targets.of(y)).mean, expected)


def test_at_first_only_the_zero_projections_get_a_gradient_in_a_block():
    model = GPT(GPTConfig(vocab_size=50, context=8, n_layer=1, n_head=2, n_embd=8, n_inner=8))
    model(torch.arange(8)[None], torch.arange(1, 9)[None]).mean.backward()
    moved = {name for name, weight in model.h[0].named_parameters() if weight.grad.any()}
    assert {name.split(".")[1] for name in moved} == {"c_proj"}
