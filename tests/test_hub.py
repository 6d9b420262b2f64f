"""Other people's models: their layouts, and the Hub's client."""

import hashlib
import json
import shutil
import tempfile

import pytest
import torch
from helpers import BYTES, IDS, finish, prose, random_model, saved, start

import checkpoint
import eval_revisions
import sample
from errors import UserError
from formats.vocabulary import save_tokenizer
from hf import hub as client
from scoring.results import Results

pytest_plugins = ["hub"]


def test_gpt2s_vocabulary_is_fetched_once_and_within_a_time(hub, tmp_path, monkeypatch):
    save_tokenizer(BYTES, tmp_path)  # stands in for GPT-2's files, and so do its hashes
    vocab = json.loads((tmp_path / "tokenizer.json").read_text("utf-8"))["model"]["vocab"]
    files = {"vocab.json": json.dumps(vocab).encode(), "merges.txt": b"#version: 0.2\n"}
    hashes = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
    monkeypatch.setattr(client, "GPT2_SHA256", hashes)

    def refused(reason):
        with pytest.raises(UserError, match=f"{reason}.*--tokenizer bpe"):
            client.gpt2_tokenizer()

    hub.commit("openai-community/gpt2", {"vocab.json": b"<html>"})
    refused("another file")
    with monkeypatch.context() as patch:
        patch.setattr(client, "TIMEOUT", 0.1)
        patch.setattr(client, "PAUSES", [0])
        patch.setattr(hub, "delay", 0.3)
        refused("timed out")
    hub.set_offline(True)
    refused("OFFLINE")

    hub.set_offline(False)
    hub.commit("openai-community/gpt2", files)
    hub.skip_sleeping()
    hub.refuse_once, hub.limited_for, hub.breaks = {"merges.txt/content": 503}, 200, 1
    assert client.gpt2_tokenizer().tokens == BYTES.tokens and not hub.refuse_once
    assert hub.tokens == {"Bearer hf_test"}
    hub.set_offline(True)
    assert client.gpt2_tokenizer().tokens == BYTES.tokens


@pytest.fixture
def add_revision(hub, tmp_path):
    def add(name, seed, without="nothing", **replaced):
        saved(tmp_path / "model", seed)
        files = {f.name: f.read_bytes() for f in tmp_path.glob("model/*") if without not in f.name}
        hub.commit("owner/model", files | {"modeling.py": b"raise SystemExit"} | replaced, name)

    return add


@pytest.fixture
def evaluate(hub, tmp_path, capsys, monkeypatch):
    pytest.importorskip("huggingface_hub")
    (tmp_path / "text.txt").write_text(prose(50), encoding="utf-8")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))

    def evaluate(*models):
        """The one curve in the results file, and what the command said."""
        hub.requests.clear()
        words = "--data", str(tmp_path / "text.txt"), "--out", str(tmp_path / "results.json")
        status = 0
        try:
            eval_revisions.main([*models, *words])
        except SystemExit as stop:
            status = stop.code
        said = capsys.readouterr().err
        assert status == ("error: " in said)
        [(_, _, curve)] = Results(tmp_path / "results.json").curves()
        return curve, said

    return evaluate


def test_every_whole_revision_is_scored_once_and_none_is_kept(
    hub, add_revision, evaluate, tmp_path
):
    for seed, name in enumerate(["main", "step100", "10", "2"]):
        add_revision(name, seed)
    add_revision("9", 4, **{checkpoint.WEIGHTS: b"damaged"})
    add_revision("0", 5, without="tokenizer")
    first, said = evaluate("owner/unknown", "owner/model")
    assert list(first) == ["0", "2", "10", "step100"]
    assert len({record["loss"] for record in first.values()}) == 4
    assert "cannot list the revisions of owner/unknown" in said and "404" in said
    assert "cannot score owner/model@9" in said and "using those of owner/model\n" in said
    assert "main is none of its tags" in said
    assert not [request for request in hub.requests if ".py" in request]
    assert list(tmp_path.rglob(checkpoint.WEIGHTS)) == [tmp_path / "model" / checkpoint.WEIGHTS]

    add_revision("2", 6)
    del hub.repos["owner/model"].refs["9"]
    second, said = evaluate("owner/model", "owner/model@mistyped")
    assert [name for name in second if second[name] != first[name]] == ["2"]
    assert sum(r.startswith("GET") and r.endswith(".bin/content") for r in hub.requests) == 1
    assert "cannot score owner/model@mistyped" in said


def test_a_limit_on_requests_is_waited_out(hub, add_revision, evaluate):
    add_revision("main", 0)
    hub.skip_sleeping()
    hub.refuse_once = {"refs": 500, "config.json": 429, ".bin/content": 502}
    assert list(evaluate("owner/model")[0]) == ["main"] and not hub.refuse_once

    # Now main is cached, which must not stand in for a listing that is refused.
    add_revision("1", 1)
    hub.refuse_once = {"refs": 401}
    assert "error: cannot list the revisions" in evaluate("owner/model")[1]
    hub.limited_for = 300
    assert "1" in evaluate("owner/model")[0]


def test_what_the_cache_knows_of_a_commit_is_not_asked_again(hub, add_revision):
    add_revision("main", 0)
    checkpoint.load("owner/model")
    hub.requests.clear()
    checkpoint.load("owner/model")
    assert hub.requests and all("/main/" in request for request in hub.requests)
    assert not [request for request in hub.requests if "merges.txt" in request]


def test_a_downloaded_model_works_offline(hub, add_revision, evaluate, tmp_path):
    add_revision("main", 0)
    words = "--data", tmp_path / "text.txt", "--out", tmp_path / "results.json"
    finish(start("eval_revisions.py", "owner/model", *words))  # with the client not yet imported
    [(_, _, online)] = Results(tmp_path / "results.json").curves()
    for noted in tmp_path.rglob(".no_exist"):  # as if `transformers` had downloaded it
        shutil.rmtree(noted)
    (tmp_path / "results.json").unlink()
    hub.set_offline(True)
    assert evaluate("owner/model")[0] == online and not hub.requests
    with pytest.raises(UserError, match="the Hub did not give it"):
        checkpoint.load("owner/model@other")


def test_offline_every_cached_revision_is_scored(hub, add_revision, evaluate):
    for step in 1, 2, 3:
        add_revision(str(step), step)
    for step in 1, 2:
        checkpoint.load(f"owner/model@{step}")
    hub.set_offline(True)
    assert list(evaluate("owner/model")[0]) == ["1", "2"]


@pytest.mark.parametrize("kind, shard_size", [("GPT2LMHeadModel", "5KB"), ("GPT2Model", "1GB")])
def test_safetensors_from_transformers(kind, shard_size, hub, tmp_path):
    transformers = pytest.importorskip("transformers")
    model = saved(tmp_path / "ours")
    theirs = getattr(transformers, kind).from_pretrained(tmp_path / "ours")
    theirs.save_pretrained(tmp_path / "theirs", max_shard_size=shard_size)
    save_tokenizer(BYTES, tmp_path / "theirs")
    files = {file.name: file.read_bytes() for file in tmp_path.glob("theirs/*")}
    assert ("model.safetensors.index.json" in files) == (shard_size == "5KB")
    hub.commit("owner/model", files)
    for name in tmp_path / "theirs", "owner/model":
        assert torch.equal(checkpoint.load(name).model(IDS), model(IDS))


def test_nanogpts_layout_is_known_by_its_shapes(tmp_path):
    model = random_model(n_inner=64)
    weights = {
        f"model.transformer.{name}": weight.T.contiguous()
        if ".c_" in name and weight.ndim == 2
        else weight
        for name, weight in model.state_dict().items()
    }
    weights["model.lm_head.weight"] = model.wte.weight.detach()
    weights["model.transformer.h.0.attn.bias"] = torch.ones(1, 1, 16, 16)
    torch.save(weights, tmp_path / checkpoint.WEIGHTS)
    config = dict(
        model_type="gpt_optimized", block_size=16, vocab_size=257, n_layer=2, n_head=2, n_embd=16
    )
    (tmp_path / "config.json").write_text(json.dumps(config))
    save_tokenizer(BYTES, tmp_path)
    assert torch.equal(checkpoint.load(tmp_path).model(IDS), model(IDS))


class Payload:
    def __reduce__(self):
        return pytest.fail, ("a pickle was executed",)


@pytest.mark.parametrize(
    "config, weights, message",
    [
        ({"model_type": "llama", "n_layer": None}, {}, "is a llama model"),
        ({"activation_function": "relu"}, {}, "activation_function = relu"),
        ({"scale_attn_by_inverse_layer_idx": True}, {}, "scale_attn_by_inverse_layer_idx"),
        ({"n_inner": 8}, {}, "does not fit.*c_fc.weight"),
        ({}, {"h.0.gate": torch.ones(1)}, "h.0.gate"),
        ({}, {"lm_head.weight": torch.ones(257, 16)}, "not tied"),
        ({}, {"code": Payload()}, "more than tensors"),
    ],
)
def test_what_is_not_gpt2_is_refused_by_name(config, weights, message, tmp_path):
    saved(tmp_path)
    (tmp_path / checkpoint.INFO).unlink()  # so it is somebody else's
    path = tmp_path / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | config))
    torch.save(torch.load(tmp_path / checkpoint.WEIGHTS) | weights, tmp_path / checkpoint.WEIGHTS)
    with pytest.raises(UserError, match=message):
        checkpoint.load(tmp_path)


@pytest.mark.hub
@pytest.mark.parametrize("name", ["openai-community/gpt2", "distilbert/distilgpt2"])
def test_pretrained_models_equal_transformers(name, tmp_path, capsys):
    transformers = pytest.importorskip("transformers")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(name)
    their_tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    text = "The capital of France is a city that"
    ids = torch.tensor([their_tokenizer(text).input_ids])
    with torch.no_grad():
        torch.testing.assert_close(
            checkpoint.load(name).model(ids), theirs(ids).logits, atol=1e-4, rtol=1e-5
        )
        framed = torch.nn.functional.pad(ids, (1, 1), value=50256)
        loss = theirs(framed, labels=framed).loss.item()

    sample.main([name, "--prompt", text, "--max-tokens", "10", "--temperature", "0"])
    greedy = theirs.generate(ids, max_new_tokens=10, do_sample=False)[0]
    assert capsys.readouterr().out == their_tokenizer.decode(greedy) + "\n"

    (tmp_path / "text.txt").write_text(text)
    eval_revisions.main(
        [f"{name}@main", "--data", str(tmp_path / "text.txt"), "--out", str(tmp_path / "r.json")]
    )
    [(_, _, curve)] = Results(tmp_path / "r.json").curves()
    assert curve["main"]["loss"] == pytest.approx(loss, abs=1e-4)
