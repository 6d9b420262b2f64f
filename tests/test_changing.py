"""Editing the model and the loop as a researcher does: an ordinary edit gives the right result."""

import json
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import (
    BYTES,
    CPU,
    IDS,
    ROOT,
    arguments,
    assert_same_run,
    column,
    flat,
    initial_model,
    interrupted_at,
    last_model,
    random_model,
    run_training,
    save,
    saved,
    small_flags,
    small_settings,
    uneven_rows,
)
from torch import nn

import checkpoint
import eval_revisions
import loss
import model
import moe
import plan
import train
from batches import collate
from data import Sampler
from errors import UserError
from formats import carried, checks, fingerprint
from generate import Sampling, generate, next_tokens
from model import GPT, GPTConfig
from optim import Optimizer

PAGE = (ROOT / "docs/changing.md").read_text("utf-8")


def described(folder):
    return json.loads((folder / "config.json").read_text())


def edited_copy(folder, edits):
    """Runs Python in a copy of the checkout, in which each text `before` has become `after`."""
    left_out = shutil.ignore_patterns(".*", "tests", "docs", "runs", "data", "build", "*.egg-info")
    checkout = shutil.copytree(ROOT, folder / "copy", ignore=left_out)
    for before, after in edits:
        [path] = [p for p in checkout.glob("*.py") if p.read_text("utf-8").count(before) == 1]
        path.write_text(path.read_text("utf-8").replace(before, after), "utf-8")

    def run(*words):
        command = [sys.executable, "-B", *map(str, words)]
        done = subprocess.run(command, cwd=checkout, capture_output=True, text=True, timeout=300)
        assert done.returncode == 0, done.stderr
        return done.stdout, done.stderr

    run.checkout = checkout
    return run


def pages_edits(of_the_average):
    for diff in re.findall(r"```diff\n(.*?)```", PAGE, re.DOTALL):
        if bool(re.search("copy|average", diff)) == of_the_average:
            lines = diff.splitlines(keepends=True)
            yield ["".join(x[1:] for x in lines if x[0] != sign) for sign in "+-"]


@pytest.fixture(scope="module")
def edited(tmp_path_factory):
    return edited_copy(tmp_path_factory.mktemp("edited"), pages_edits(of_the_average=False))


def plain_logits(w, ids):
    """The page's model, from its weights alone, for one sequence. Rotation is a complex product."""

    def norm(x, name):
        return F.layer_norm(x, [16], w[f"{name}.weight"], w[f"{name}.bias"])

    def linear(x, name, transposed=False):
        return (
            x @ (w[f"{name}.weight"].T if transposed else w[f"{name}.weight"]) + w[f"{name}.bias"]
        )

    def rotated(x):
        angles = torch.outer(torch.arange(len(ids)), 1e4 ** -(torch.arange(4) / 4))
        z = torch.complex(x[..., :4], x[..., 4:]) * torch.exp(1j * angles)
        return torch.cat([z.real, z.imag], dim=2)

    x = w["wte.weight"][ids]
    for h in "h.0", "h.1":
        q, k, v = (
            linear(norm(x, f"{h}.ln_1"), f"{h}.attn.c_attn").view(-1, 3, 2, 8).permute(1, 2, 0, 3)
        )
        y = F.scaled_dot_product_attention(rotated(q), rotated(k), v, is_causal=True)
        x = x + linear(y.transpose(0, 1).flatten(1), f"{h}.attn.c_proj")
        gate, up = (linear(norm(x, f"{h}.ln_2"), f"{h}.mlp.{n}", True) for n in ("gate", "up"))
        x = x + linear(F.silu(gate) * up, f"{h}.mlp.c_proj", True)
    return norm(x, "ln_f") @ w["wte.weight"].T


def stored_weights(folder):
    stored = torch.load(folder / checkpoint.WEIGHTS)
    return {name.removeprefix("transformer."): weight for name, weight in stored.items()}


SCRIPT = """
import json, shutil, sys
import sample, train
words, out = json.loads(sys.argv[1]), sys.argv[2]
train.main([*words, "--out", out])
shutil.copytree(out, out + "-again")
shutil.rmtree(out + "-again/step-000006")
train.main(["--out", out + "-again"])
print("greedy")
sample.main([out + "/step-000006", "--prompt", "the", "--temperature", "0", "--max-tokens", "9"])
sample.main([out + "/step-000006", "--prompt", "the", "--temperature", "0", "--max-tokens", "9",
    "--no-shortcuts"])
"""


def test_the_pages_five_edits_give_plain_torchs_numbers(edited, tmp_path):
    rows, run = uneven_rows(tmp_path / "rows.jsonl"), tmp_path / "run"
    flags = small_flags(rows, "", lr=0.3, warmup_steps=2, save_every=1, micro_batch=3, clip=0.0)
    flags["keep_state"] = 1
    del flags["out"]
    words = [*arguments(flags), "--swiglu"]
    in_chunks = "import loss; loss.chunk_size = lambda *_: 5"
    out, err = edited("-c", in_chunks + SCRIPT, json.dumps(words), run)
    assert "lr       SGD 0.3;" in err and "carry its code" in err and "KV cache" not in err
    again = tmp_path / "run-again"
    last = stored_weights(run / "step-000006")
    torch.testing.assert_close(stored_weights(again / "step-000006"), last, rtol=0, atol=0)

    # The last step, by hand. The momentum before it shows in how far the weights had just moved.
    w = {name: x.requires_grad_() for name, x in stored_weights(run / "step-000005").items()}
    optimizer = torch.optim.SGD(w.values(), lr=0.3 / 4, momentum=0.9)  # the schedule's last
    before = stored_weights(run / "step-000004")
    for name, weight in w.items():
        optimizer.state[weight]["momentum_buffer"] = (before[name] - weight.detach()) / (0.3 / 2)
    examples = Sampler(plan.load_data(small_settings(rows)).train, 8).examples(5)
    logits = torch.cat(
        [plain_logits(w, torch.tensor(e.ids[:-1]))[e.is_target[1:]] for e in examples]
    )
    y = torch.tensor(np.concatenate([e.ids[e.is_target] for e in examples]))
    cross_entropy, z = F.cross_entropy(logits, y), logits.logsumexp(dim=1).square().mean()
    (cross_entropy + 1e-2 * z).backward()
    norms = [
        torch.cat([x.grad.flatten() for n, x in w.items() if n.startswith(h)]).norm().item()
        for h in ("h.0.", "h.1.")
    ]
    optimizer.step()
    torch.testing.assert_close(last, w, atol=1e-5, rtol=1e-4)

    torchrun = "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"
    shutil.rmtree(again / "step-000006")
    edited(*torchrun, "train.py", "--out", again, "--micro-batch", 1)
    torch.testing.assert_close(stored_weights(again / "step-000006"), w, atol=1e-5, rtol=1e-4)
    for folder in run, again:
        assert column(folder, "loss")[-1] == pytest.approx(
            (cross_entropy + 1e-2 * z).item(), rel=1e-5
        )
        assert column(folder, "norms")[-1] == pytest.approx(norms, rel=1e-4)

    ids = [256, *b"the"]
    while len(ids) < 13 and (token := plain_logits(last, torch.tensor(ids))[-1].argmax()) != 256:
        ids.append(int(token))
    assert out.endswith("greedy\n" + 2 * f"{BYTES.decode(ids[1:])}\n")
    with pytest.raises(UserError, match="swiglu = True"):  # this code is not that code
        checkpoint.load(run)


def test_the_pages_sweep_runs_and_notices_a_later_edit(edited, corpus, tmp_path):
    _, *words = shlex.split(re.search(r"python sweep.py.*", PAGE)[0])
    words += arguments(small_flags(corpus, tmp_path, steps=2, seeds=2))
    assert re.search(r"swiglu=true .* ± ", edited(*words)[0])
    path = edited.checkout / "optim.py"
    before = path.read_text("utf-8")
    path.write_text(before + "# an edit\n", "utf-8")
    assert "changed since these runs were trained: optim.py\n" in edited(*words)[0]
    shutil.unpack_archive(tmp_path / "swiglu=true/seed-0/code-000000.zip", tmp_path / "then")
    assert (tmp_path / "then/optim.py").read_text("utf-8") == before


def test_the_pages_average_is_validated_saved_and_resumed(corpus, tmp_path):
    edited = edited_copy(tmp_path, pages_edits(of_the_average=True))
    flags = small_flags(corpus, "", save_every=1, keep_state=1, val_tokens=10**6)
    del flags["out"]
    out, err = edited("-c", SCRIPT, json.dumps(arguments(flags)), run := tmp_path / "run")
    assert "not GPT-2" not in err

    plain = run_training(corpus, tmp_path / "plain", save_every=1)
    average = initial_model(corpus)
    for folder in checkpoint.checkpoints(plain).values():
        for name, weight in stored_weights(folder).items():
            average.state_dict()[name].lerp_(weight, 0.05)
    batch = collate(flat(plan.load_data(small_settings(corpus)).val), CPU)
    for folder in run, tmp_path / "run-again":
        torch.testing.assert_close(stored_weights(folder / "step-000006"), average.state_dict())
        assert column(folder, "loss") == pytest.approx(column(plain, "loss"))
        assert column(folder, "val_loss") == [pytest.approx(average(*batch).mean.item())]


def test_a_skipped_step_and_pythons_random_numbers_resume_exactly(corpus, tmp_path):
    skip = "        if step in (2, 5):\n            continue\n"
    update = "        for group, peak_lr in zip("
    noise = "random.random() * np.random.rand() * losses.mean).backward"
    edited = edited_copy(tmp_path, [(update, skip + update), ("losses.mean).backward", noise)])
    words = arguments(small_flags(corpus, run := tmp_path / "run", save_every=4))
    edited("train.py", *words)
    assert column(run, "step") == [1, 2, 4, 5] and list(checkpoint.checkpoints(run)) == [4, 5]
    again = shutil.copytree(run, tmp_path / "again", ignore=shutil.ignore_patterns("*-000005"))
    edited("train.py", "--out", again)
    torch.testing.assert_close(*(stored_weights(r / "step-000005") for r in (run, again)))


def test_a_parametrization_is_trained_or_told_where_it_belongs(corpus, tmp_path, monkeypatch):
    weight_norm = nn.utils.parametrizations.weight_norm
    after_init(monkeypatch, lambda self: weight_norm(self.h[0].mlp.c_fc, dim=1))
    layer = last_model(run_training(corpus, tmp_path)).h[0].mlp.c_fc
    assert layer.weight.isfinite().all()
    assert not torch.equal(layer.weight, initial_model(corpus).h[0].mlp.c_fc.weight)
    with pytest.raises(ValueError, match="after `initialise`"):
        model.initialise(initial_model(corpus), 0)


def test_a_renamed_variable_leaves_gpt2_and_its_cache(corpus, tmp_path):
    text = (ROOT / "model.py").read_text("utf-8")
    edited = edited_copy(tmp_path, [(text, re.sub(r"\bcausal\b(?= =|\))", "is_plain", text))])
    assert "is_causal=is_plain" in (edited.checkout / "model.py").read_text("utf-8")
    edited("train.py", *arguments(small_flags(corpus, tmp_path / "run")))
    loaded = checkpoint.load(tmp_path / "run")  # with the name restored
    assert described(loaded.folder)["model_type"] == "gpt2"
    assert checkpoint.read_info(loaded.folder)["measured"]["cache_agrees"]


@pytest.mark.parametrize("name", ["renamed", "rotary"])
def test_an_edited_run_of_format_4_goes_on_under_its_edit(name, tmp_path):
    rotary = [edit for edit in pages_edits(False) if re.search("rotate|wpe", "".join(edit))]
    edited = edited_copy(tmp_path, rotary if name == "rotary" else [])
    stored = ROOT / "tests/format-4"
    shutil.copytree(stored / "notes", edited.checkout / "notes")
    run = shutil.copytree(stored / name, tmp_path / name, ignore=shutil.ignore_patterns("*-000004"))
    edited("train.py", "--out", run)
    for key in "loss", "val_loss":
        assert column(run, key) == pytest.approx(column(stored / name, key), rel=1e-4)
    assert ("auto_map" in described(run / "step-000004")) == (name == "rotary")
    with pytest.raises(UserError, match="other code") if name == "rotary" else nullcontext():
        checkpoint.load(stored / name)


def assert_transformers_gives(folder, logits_of):
    """Through its own interface: labels, padding on either side, `generate` and `pipeline`."""
    transformers = pytest.importorskip("transformers")
    with pytest.raises(ValueError, match="trust_remote_code"):
        transformers.AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=False)
    theirs, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, trust_remote_code=True, output_loading_info=True
    )
    assert not any(report.values())
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=True)
    tokenizer.pad_token, texts = tokenizer.eos_token, ["the cat sat", "a dog"]
    rows = [torch.tensor(list(text.encode())) for text in texts]
    expected = [logits_of(ids) for ids in rows]
    mean = F.cross_entropy(torch.cat([x[:-1] for x in expected]), torch.cat([y[1:] for y in rows]))
    for side in "right", "left":
        batch = tokenizer(texts, padding=True, padding_side=side, return_tensors="pt")
        found = theirs(**batch, labels=batch.input_ids)
        torch.testing.assert_close(found.logits[batch.attention_mask.bool()], torch.cat(expected))
        torch.testing.assert_close(found.loss, mean)
    for ids, written in zip(rows, theirs.generate(**batch, max_new_tokens=4)[:, -4:], strict=True):
        for token in written:
            assert token == logits_of(ids)[-1].argmax() or ids[-1] == BYTES.end
            ids = torch.cat([ids, token[None]])
    pipeline = transformers.pipeline("text-generation", str(folder), trust_remote_code=True)
    [written] = pipeline("a dog", do_sample=False, max_new_tokens=4)
    assert written["generated_text"] == BYTES.decode(ids.tolist()).partition("<|")[0]


def test_two_edited_checkouts_are_scored_side_by_side_by_the_code_that_they_carry(
    edited, corpus, tmp_path
):
    edited("train.py", *arguments(small_flags(corpus, tmp_path / "a", swiglu=True, lr=0.3)))
    weights = stored_weights(tmp_path / "a/step-000006")
    assert_transformers_gives(tmp_path / "a/step-000006", lambda ids: plain_logits(weights, ids))

    # A file of the user's own, with a table that no checkpoint holds.
    norm = "self.ln_f = nn.LayerNorm(config.n_embd)"
    own = [
        ("import moe\n", "import moe\nimport norms\n"),
        (norm, "self.ln_f = norms.Norm(config.n_embd)"),
    ]
    other = edited_copy(tmp_path, own)
    (other.checkout / "norms.py").write_text(NORMS)
    other("train.py", *arguments(small_flags(corpus, tmp_path / "b")))

    runs = [str(tmp_path / "a"), str(tmp_path / "b")]
    with pytest.raises(SystemExit):
        eval_revisions.main([*runs, "--device", "cpu"])
    eval_revisions.main([*runs, "--device", "cpu", "--trust-remote-code"])
    results = json.loads(Path("results.json").read_text())
    for run, checkout in zip(runs, [edited, other], strict=True):
        checkout("eval_revisions.py", run, "--device", "cpu", "--out", tmp_path / "own.json")
        [ours] = json.loads((tmp_path / "own.json").read_text())[run]["validation"].values()
        [theirs] = results[run]["validation"].values()
        assert theirs["loss"] == pytest.approx(ours["loss"], rel=1e-5)


NORMS = """
import torch

class Norm(torch.nn.RMSNorm):
    def __init__(self, width):
        super().__init__(width)
        self.register_buffer("scale", torch.linspace(1, 2, width), persistent=False)

    def forward(self, x):
        return self.scale * super().forward(x)
"""


def test_experts_load_in_transformers(tmp_path):
    experts = save(tmp_path, random_model(experts=3))
    assert_transformers_gives(tmp_path, lambda ids: experts(ids[None])[0])
    transformers = pytest.importorskip("transformers")
    auto = partial(transformers.AutoModelForCausalLM.from_pretrained, trust_remote_code=True)
    torch.testing.assert_close(auto(tmp_path, dtype=torch.bfloat16)(IDS).logits, experts(IDS))

    arguments = transformers.TrainingArguments(
        "unused", per_device_train_batch_size=1, gradient_accumulation_steps=2, max_steps=1,
        save_strategy="no", use_cpu=True,
    )  # fmt: skip
    rows = [{"input_ids": IDS[0], "labels": IDS[0]}] * 2
    loss = transformers.Trainer(auto(tmp_path), arguments, train_dataset=rows).train().training_loss
    assert loss == pytest.approx(experts(IDS[:, :-1], IDS[:, 1:]).logged["loss"].item())


def test_a_projected_condition_loads_in_transformers(tmp_path):
    ours = save(tmp_path, random_model(condition_width=3, slots=2))
    auto = pytest.importorskip("transformers").AutoModelForCausalLM
    vectors, mask = torch.randn(1, 4, 3), torch.tensor([[1, 1, 1, 0]])
    found = auto.from_pretrained(tmp_path, trust_remote_code=True)(
        IDS, encoder_hidden_states=vectors, encoder_attention_mask=mask
    )
    torch.testing.assert_close(
        found.logits, ours(IDS, condition=model.Condition(vectors, mask > 0))
    )


def test_a_flag_that_is_off_leaves_gpt2(corpus, tmp_path):
    edited = edited_copy(tmp_path, [e for e in pages_edits(False) if "swiglu" in e[1].lower()])
    edited("train.py", *arguments(small_flags(corpus, tmp_path / "run")))
    assert described(checkpoint.load(tmp_path / "run").folder)["model_type"] == "gpt2"


def ignored_target(patch):
    def cross_entropy(self, x, y, smoothing):
        return F.cross_entropy(self.logits(x), y, ignore_index=32, reduction="sum") / len(y)

    patch.setattr(GPT, "cross_entropy", cross_entropy)


def class_weights(patch):
    def cross_entropy(self, x, y, smoothing):
        weight = 1.0 + (torch.arange(257) > 100)
        return F.cross_entropy(self.logits(x), y, weight, reduction="sum") / len(y)

    patch.setattr(GPT, "cross_entropy", cross_entropy)


def document_mask(patch):
    transform, attention, seen = GPT.transform, model.attention, {}

    def noting(self, ids, *others):
        seen["documents"] = (ids == 256).cumsum(1)
        return transform(self, ids, *others)

    def masked(q, k, v, mask, dropout):
        same = seen["documents"][:, None, :, None] == seen["documents"][:, None, None, :]
        return attention(q, k, v, same.tril(), dropout)

    patch.setattr(GPT, "transform", noting)
    patch.setattr(model, "attention", masked)


def mix_positions(layer, inputs, output):
    return output + F.pad(output, (0, 0, 1, -1))


def built_in_hook(patch):
    after_init(patch, lambda self: self.h[0].mlp.register_forward_hook(mix_positions))


def patched_torch_layer(patch):
    forward = nn.LayerNorm.forward
    patch.setattr(nn.LayerNorm, "forward", lambda self, x: mix_positions(0, 0, forward(self, x)))


def soft_cap(patch):
    patch.setattr(GPT, "logits", lambda self, x: 30 * torch.tanh(x @ self.head.T / 30))


def after_init(patch, change):
    init = GPT.__init__
    patch.setattr(GPT, "__init__", lambda self, *a: (init(self, *a), change(self))[0])


def untied_head(patch):
    def add_head(self):  # it starts as a copy, so only the gradients can tell
        self.lm_head = nn.Parameter(self.wte.weight.detach().clone())

    after_init(patch, add_head)
    patch.setattr(GPT, "logits", lambda self, x: x @ self.lm_head.T)


def shared_layer(patch):
    after_init(patch, lambda self: self.h.__setitem__(1, self.h[0]))


def sliding_window(patch):
    def attention(q, k, v, mask, dropout):  # written with no thought of a cache
        near = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool).tril().triu(-10)
        return F.scaled_dot_product_attention(q, k, v, near)

    patch.setattr(model, "attention", attention)


def token_shift(patch):
    forward = model.MLP.forward
    patch.setattr(model.MLP, "forward", lambda self, x: forward(self, x + F.pad(x, (0, 0, 1, -1))))


def relu(patch):
    patch.setattr(model.MLP, "forward", lambda self, x: self.c_proj(self.c_fc(x).relu()))


def exact_gelu(patch):
    patch.setattr(model.MLP, "forward", lambda self, x: self.c_proj(F.gelu(self.c_fc(x))))


def gradient_hook(patch):
    after_init(patch, lambda self: self.wte.weight.register_hook(lambda gradient: gradient / 10))


LOSS_EDITS = [ignored_target, class_weights, gradient_hook]
MODEL_EDITS = [soft_cap, untied_head, shared_layer, sliding_window, token_shift, document_mask]


@pytest.mark.parametrize("edit", [*LOSS_EDITS, *MODEL_EDITS, built_in_hook, patched_torch_layer])
def test_an_edit_trains_resumes_and_samples_as_it_is_written(edit, corpus, tmp_path, monkeypatch):
    edit(monkeypatch)
    monkeypatch.setattr(loss, "chunk_size", lambda *_: 20)
    start = save(tmp_path / "start", random_model())
    monkeypatch.setattr(train, "make_optimizer", lambda m, p, _: torch.optim.SGD(m.parameters(), 1))
    flags = dict(
        init=str(tmp_path / "start"), steps=2, schedule="constant", clip=0.0, micro_batch=3
    )
    interrupted_at(1, corpus, tmp_path / "run", **flags)
    trained = last_model(run_training(corpus, tmp_path / "run", **flags))

    order = Sampler(plan.load_data(small_settings(corpus)).train, 8)
    for step in 0, 1:
        ids = torch.tensor(np.stack([example.ids for example in order.examples(step)]))
        start.zero_grad()
        y = ids[:, 1:].flatten()
        losses = F.cross_entropy(start(ids[:, :-1]).flatten(0, 1), y, reduction="none")
        weights = {ignored_target: y != 32, class_weights: 1 + (y > 100)}.get(edit, 1)
        (weights * losses).mean().backward()
        torch.optim.SGD(start.parameters(), 1).step()
    torch.testing.assert_close(trained.state_dict(), start.state_dict(), atol=1e-4, rtol=1e-4)

    prompts = [[1], [5, 256, 3]]
    written = list(next_tokens(trained, BYTES, prompts, Sampling(13, temperature=0)))
    for row, ids in enumerate(prompts):
        for tokens in written:
            ids = [*ids, trained(torch.tensor([ids]))[0, -1].argmax().item()]
            assert tokens[row] == ids[-1]
    config = described(tmp_path / "run/step-000002")
    assert config["model_type"] == ("gpt2" if edit in LOSS_EDITS else "flatgpt")
    # No file defines a patched model, so code is carried only where it gives the same logits.
    assert ("auto_map" in config) == (edit in [patched_torch_layer, shared_layer])
    measured = checkpoint.read_info(tmp_path / "run/step-000002")["measured"]
    assert measured["cache_agrees"] == (edit in [*LOSS_EDITS, soft_cap, untied_head])


def unnormalised_gates(patch):
    forward = moe.MixtureOfExperts.forward

    def scaled(self, x):
        top = self.router(x).softmax(dim=2).topk(self.per_token).values
        return forward(self, x) * top.sum(dim=2, keepdim=True)

    patch.setattr(moe.MixtureOfExperts, "forward", scaled)


def only_at_its_width(patch):
    forward = model.MLP.forward
    patch.setattr(model.MLP, "forward", lambda m, x: forward(m, x * (1 + (x.shape[2] == 20))))


@pytest.mark.parametrize(
    "edit, shape",
    [
        (document_mask, {}),
        (document_mask, dict(experts=4)),
        (unnormalised_gates, dict(experts=4)),
        (only_at_its_width, dict(n_embd=20)),
    ],
)
def test_a_subtle_edit_that_was_undone_is_noticed(edit, shape, tmp_path, monkeypatch):
    edit(monkeypatch)
    save(tmp_path, random_model(**shape))
    checkpoint.load(tmp_path)
    monkeypatch.undo()
    with pytest.raises(UserError, match="--allow-changed-code"):
        checkpoint.load(tmp_path)


def test_a_mask_that_shows_the_future_is_named(corpus, tmp_path, monkeypatch, capsys):
    run_training(corpus, tmp_path / "usual", steps=1)
    assert "must predict" not in capsys.readouterr().err
    monkeypatch.setattr(
        model, "attention", lambda q, k, v, *_: F.scaled_dot_product_attention(q, k, v)
    )
    run_training(corpus, tmp_path / "run", steps=1)
    assert "sees tokens that it must predict" in capsys.readouterr().err


@pytest.mark.parametrize("line", ["from support import flags", "import math, bpe"])
def test_code_that_could_not_be_imported_elsewhere_is_not_carried(line, monkeypatch):
    monkeypatch.setitem(carried.SOURCES, "model", f"{carried.SOURCES['model']}\n{line}\n")
    experts = random_model(experts=2)
    assert not checks.measure(experts, checks.filler(experts, 256), 256).is_carried


def test_an_edit_of_the_plain_experts_is_trained(corpus, tmp_path, monkeypatch):
    usual = run_training(corpus, tmp_path / "usual", experts=3)
    assert_same_run(
        usual, run_training(corpus, tmp_path / "plain", experts=3, shortcuts=False), 5e-5
    )
    assert last_model(usual).h[0].mlp.c_proj.weight.any()
    monkeypatch.setattr(moe.MixtureOfExperts, "mix", lambda self, x, gates, chosen: 0 * x)
    run = run_training(corpus, tmp_path / "edited", experts=3)
    assert not last_model(run).h[0].mlp.c_proj.weight.any()


@pytest.mark.parametrize("seed", range(6))
def test_the_unedited_model_measures_as_what_it_is_and_is_left_as_it_was(seed):
    random = np.random.default_rng(seed)
    heads, experts = int(random.integers(1, 5)), int(random.choice([0, 0, 2, 8]))
    config = GPTConfig(
        vocab_size=int(random.choice([2, 257, 5000])), context=int(random.choice([1, 2, 9, 300])),
        n_layer=int(random.integers(1, 13)), n_embd=heads * int(random.integers(1, 40)),
        n_head=heads,
        n_inner=7, dropout=0.5, experts=experts, condition_width=int(random.choice([0, 0, 3])),
    )  # fmt: skip
    new, state = GPT(config, seed), torch.get_rng_state()
    measured = checks.measure(new, checks.filler(new, 1), 1)
    is_gpt2 = not (config.experts or config.condition_width)
    assert measured == (True, True, True, is_gpt2, not is_gpt2, False)
    torch.testing.assert_close(new.state_dict(), GPT(config, seed).state_dict(), rtol=0, atol=0)
    assert fingerprint.of_code(config) == fingerprint.of_code(replace(config, dropout=0.0)) != []
    assert torch.equal(state, torch.get_rng_state()) and new.training


class LoRA(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base
        self.down, self.up = nn.Linear(16, 2), nn.Linear(2, 48)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


class Reversed(GPT):
    def forward(self, *inputs, **named):
        return super().forward(*inputs, **named).flip(2)


LATER = {
    "lora": lambda m: setattr(m.h[0].attn, "c_attn", LoRA(m.h[0].attn.c_attn)),
    "buffer": lambda m: m.register_buffer("count", torch.zeros(1)),
    "hook": lambda m: m.h[0].mlp.register_forward_hook(mix_positions),
    "hook on the logits": lambda m: m.register_forward_hook(mix_positions),
    "method": lambda m: setattr(m.h[1].mlp, "forward", lambda x: x.cumsum(dim=1)),
    "shared block": lambda m: m.h.append(m.h[0]),
    "subclass": lambda m: setattr(m, "__class__", Reversed),
    "attribute": lambda m: setattr(m.h[0].attn, "n_head", 4),
}


@pytest.mark.parametrize("change", LATER)
@pytest.mark.parametrize("where", ["build_model", "distribute"])
def test_a_change_after_building_stops_before_the_first_step(
    change, where, corpus, tmp_path, monkeypatch
):
    def changing(*inputs, unchanged=getattr(train, where)):  # noqa: B008
        LATER[change](built := unchanged(*inputs))
        return built

    monkeypatch.setattr(train, where, changing)
    with pytest.raises(UserError, match="changed after the model was built.*in model.py"):
        run_training(corpus, tmp_path)
    assert not column(tmp_path, "step")


@pytest.mark.parametrize("change", LATER)
def test_a_change_after_generating_is_sampled_as_it_is_written(change):
    changed, ids = random_model(), [5, 4, 3]
    generate(changed, BYTES, [ids], Sampling(2))
    LATER[change](changed)
    for [token] in next_tokens(changed, BYTES, [ids], Sampling(10, temperature=0)):
        assert token == changed(torch.tensor([ids]))[0, -1].argmax()
        ids = [*ids, token]


def test_a_hook_that_only_watches_changes_nothing(corpus, tmp_path, monkeypatch):
    usual, build = run_training(corpus, tmp_path / "usual"), train.build_model

    def with_a_hook(*inputs):
        built = build(*inputs)
        built.ln_f.register_forward_hook(lambda *_: None)
        return built

    monkeypatch.setattr(train, "build_model", with_a_hook)
    run = run_training(corpus, tmp_path / "run")
    assert_same_run(run, usual)
    assert described(run / "step-000006")["model_type"] == "gpt2"


def test_a_hook_sees_whole_sequences_and_an_unedited_model_single_tokens(monkeypatch):
    plain, lengths, transform = random_model(), [], GPT.transform
    monkeypatch.setattr(
        GPT, "transform", lambda m, x, *a: lengths.append(x.shape[1]) or transform(m, x, *a)
    )
    list(next_tokens(plain, BYTES, [[5, 4, 3]], Sampling(4)))
    assert lengths[-3:] == [1, 1, 1]
    plain.ln_f.register_forward_hook(lambda *_: None)
    list(next_tokens(plain, BYTES, [[5, 4, 3]], Sampling(4)))
    assert lengths[-3:] == [4, 5, 6]


def test_an_edit_that_shows_only_in_long_texts_is_found_in_time(monkeypatch, capsys):
    attention = model.attention

    def windowed(q, k, v, mask, dropout):  # the window is forgotten where the cache gives a mask
        near = torch.ones(q.shape[2], q.shape[2], dtype=torch.bool).tril().triu(-30)
        return attention(q, k, v, near if mask is None else mask, dropout)

    monkeypatch.setattr(model, "attention", windowed)
    long, ids = random_model(context=64), [5]
    for _ in next_tokens(
        long,
        BYTES,
        [ids],
        Sampling(50, 0),
        steer=lambda x, written: (
            torch.testing.assert_close(x, long(torch.tensor([ids + written[0]]))[:, -1]) or x
        ),
    ):
        pass
    assert capsys.readouterr().err.count("sampling without it") == 1


def test_a_record_does_not_vouch_for_a_later_edit_that_only_breaks_the_cache(tmp_path, monkeypatch):
    before = saved(tmp_path)
    expected = generate(before, BYTES, [[5, 4, 3]], Sampling(9, 0))
    attention = model.attention
    monkeypatch.setattr(model, "attention", lambda q, k, v, mask, p: attention(q, k, v, None, p))
    assert generate(checkpoint.load(tmp_path).model, BYTES, [[5, 4, 3]], Sampling(9, 0)) == expected


def test_a_change_during_training_stops_the_run_once_its_weights_are_saved(
    corpus, tmp_path, monkeypatch
):
    zero_grad = GPT.zero_grad
    monkeypatch.setattr(GPT, "zero_grad", lambda m: LATER["attribute"](m) or zero_grad(m))
    with pytest.raises(UserError, match="changed after the model was built.*step-000002"):
        run_training(corpus, tmp_path, save_every=2)
    assert list(checkpoint.checkpoints(tmp_path)) == [2]
    assert described(tmp_path / "step-000002")["model_type"] == "flatgpt"


def test_state_that_could_not_be_loaded_again_stops_before_the_first_step(
    corpus, tmp_path, monkeypatch
):
    state = SimpleNamespace(state_dict=lambda: {"random": np.random.default_rng()})
    monkeypatch.setattr(train, "fit", lambda *built: built[-1].keep("noise", state))
    with pytest.raises(UserError, match="state_dict of noise could not be loaded"):
        run_training(corpus, tmp_path)


@pytest.mark.parametrize("lower, kept", [(True, [2, 4]), (False, [3, 4]), (None, [])])
def test_a_metric_says_which_way_is_better(lower, kept, corpus, tmp_path, capsys):
    values, way = iter([3.0, 2.0, 5.0, 4.0]), {} if lower is None else {"mse": lower}
    settings = small_settings(corpus, tmp_path, steps=4, eval_every=1, keep=1, best="mse")
    evaluation = train.Evaluation(["mse"], lambda *_: {"mse": next(values)}, way)
    with nullcontext() if way else pytest.raises(UserError, match="whether lower is better"):
        train.train(settings, plan.load_data(settings), evaluation)
        assert f"the {'lowest' if lower else 'highest'} mse" in capsys.readouterr().err
    assert list(checkpoint.checkpoints(tmp_path)) == kept


def test_cross_attention_is_never_skipped():
    with pytest.raises(ValueError, match="needs a condition"):
        random_model(condition_width=16)(IDS)


def test_a_second_backward_pass_adds_the_same_gradient(monkeypatch):
    monkeypatch.setattr(loss, "chunk_size", lambda *_: 5)
    chunked = random_model()
    chunked.chunked_loss = True
    half = chunked(IDS, IDS + 1).mean / 2
    half.backward(retain_graph=True)
    half.backward()
    plain = random_model()
    plain(IDS, IDS + 1).mean.backward()
    torch.testing.assert_close(*([w.grad for w in m.parameters()] for m in (chunked, plain)))


@pytest.mark.parametrize("recorded", [True, False])  # other programs' checkpoints have no record
@pytest.mark.parametrize("edit", [relu, exact_gelu, soft_cap, sliding_window])
def test_weights_are_refused_by_code_that_answers_otherwise(edit, recorded, tmp_path, monkeypatch):
    saved(tmp_path)
    if not recorded:
        (tmp_path / checkpoint.INFO).unlink()
    checkpoint.load(tmp_path)
    edit(monkeypatch)
    with pytest.raises(UserError, match="other code.*--allow-changed-code"):
        checkpoint.load(tmp_path)
    assert checkpoint.load(tmp_path, allow_changed_code=True)


def test_resuming_under_changed_code_takes_the_flag_each_time(corpus, tmp_path, monkeypatch):
    run = run_training(corpus, tmp_path / "run", save_every=3)
    relu(monkeypatch)
    for words in ["--out", run, "--steps", 7], ["--branch", run, "--out", tmp_path, "--steps", 7]:
        with pytest.raises(UserError, match="--allow-changed-code"):
            train.main(list(map(str, words)))
    assert list(checkpoint.checkpoints(run)) == [3, 6]  # and none was taken for damaged
    run_training(corpus, run, steps=7, allow_changed_code=True)
    monkeypatch.undo()
    with pytest.raises(UserError, match="--allow-changed-code"):
        run_training(corpus, run, steps=8)


def test_init_goes_on_from_other_code_and_names_what_it_left(corpus, tmp_path, monkeypatch, capsys):
    before = saved(tmp_path)
    untied_head(monkeypatch)
    assert torch.equal(initial_model(corpus, init=str(tmp_path)).wte.weight, before.wte.weight)
    assert "start as in a new model: lm_head\n" in capsys.readouterr().err


@pytest.mark.parametrize(
    "name",
    ["Adadelta", "Adafactor", "Adagrad", "Adam", "ASGD", "NAdam", "RAdam", "RMSprop", "Rprop"],
)
def test_torchs_optimizers_resume_bit_for_bit(name, corpus, tmp_path, monkeypatch):
    def make(model, plan, machine):
        return getattr(torch.optim, name)([{"params": list(model.parameters())[::-1]}], lr=plan.lr)

    with monkeypatch.context() as patch:
        patch.setattr(train, "make_optimizer", make)
        interrupted_at(2, corpus, tmp_path / "broken", steps=4)
        run_training(corpus, tmp_path / "broken", steps=4)
        assert_same_run(tmp_path / "broken", run_training(corpus, tmp_path / "whole", steps=4))
    with pytest.raises(UserError, match="another class of optimizer"):
        run_training(corpus, tmp_path / "broken", steps=5)


class Unusual(nn.Module):
    def __init__(self, config):
        super().__init__()
        C = config.n_embd
        self.up, self.down = nn.Linear(C, 3 * C), nn.Linear(3 * C, C)
        self.mix, self.norm = nn.Conv1d(C, C, 1), nn.RMSNorm(C)
        self.scale = nn.Parameter(torch.rand(C))

    def forward(self, x):
        return self.scale * self.norm(self.mix(self.down(self.up(x).relu()).mT).mT)


def test_an_ordinary_module_is_seeded_optimized_and_saved(tmp_path, monkeypatch):
    monkeypatch.setattr(model, "MLP", Unusual)
    config = GPTConfig(vocab_size=257, context=16, n_layer=1, n_head=2, n_embd=16)
    one, again, other = (GPT(config, seed) for seed in (1, 1, 2))
    torch.testing.assert_close(one.state_dict(), again.state_dict(), rtol=0, atol=0)
    assert not torch.equal(one.h[0].mlp.scale, other.h[0].mlp.scale)

    optimizer, layer = Optimizer(one, lr=0.1, muon_lr=0.1), one.h[0].mlp
    *shapes, decayed, plain = (set(group["params"]) for group in optimizer.param_groups)
    muon = set().union(*shapes)
    assert {layer.up.weight, layer.down.weight} < muon and layer.mix.weight in decayed
    assert {layer.up.bias, layer.norm.weight, layer.scale} < plain

    changed = saved(tmp_path)
    assert described(tmp_path)["model_type"] == "flatgpt"
    assert torch.equal(checkpoint.load(tmp_path).model(IDS), changed(IDS))


def test_an_edit_that_scoring_would_miss_is_refused(corpus, tmp_path, monkeypatch):
    saved(tmp_path / "before")
    forward = GPT.forward

    def capped(self, ids, targets=None, *others, **named):
        found = forward(self, ids, targets, *others, **named)
        return 30 * torch.tanh(found / 30) if targets is None else found

    monkeypatch.setattr(GPT, "forward", capped)
    with pytest.raises(UserError, match="move the edit"):
        run_training(corpus, tmp_path / "run")
    with pytest.raises(UserError, match="move the edit"):
        checkpoint.load(tmp_path / "before", allow_changed_code=True)


def test_a_weight_that_two_layers_share_trains_though_it_starts_at_zero(
    corpus, tmp_path, monkeypatch
):
    after_init(
        monkeypatch, lambda m: setattr(m.h[1].mlp.c_proj, "weight", m.h[0].mlp.c_proj.weight)
    )
    blocks = last_model(run_training(corpus, tmp_path)).h
    assert blocks[0].mlp.c_proj.weight is blocks[1].mlp.c_proj.weight
    assert blocks[0].mlp.c_proj.weight.any()
