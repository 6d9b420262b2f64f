"""Other people's models: their layouts, and the Hub's client."""

import hashlib
import json
import os
import shutil
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
from helpers import (
    BYTES,
    IDS,
    finish,
    prose,
    random_model,
    saved,
    start,
)

import checkpoint
import eval_revisions
import sample
from core.vocabulary import save_tokenizer
from errors import UserError
from hf import download, gpt2_vocabulary
from scoring.results import Results


class FakeHub(BaseHTTPRequestHandler):
    """Serves `server.refs`, which maps each revision of owner/model to a folder."""

    def do_GET(self):
        refs, path = self.server.refs, self.path.split("?")[0]
        commits = {
            hashlib.sha1(str(folder).encode()).hexdigest(): folder for folder in refs.values()
        }
        commit_of = {folder: commit for commit, folder in commits.items()}
        self.server.requests.append(f"{self.command} {path}")
        if "private" not in path and self.server.limited.pop(path.split("/")[-1], None):
            return self.answer(429)
        if "gpt2/resolve" in path:
            return self.answer(200, self.server.gpt2) if self.server.gpt2 else time.sleep(1)
        if "/owner/model/" not in path:
            return self.answer(403)
        if path.endswith("/refs"):
            listed = [{"name": n, "ref": n, "targetCommit": commit_of[f]} for n, f in refs.items()]
            body = {"branches": listed[:2], "tags": listed[2:], "converts": []}
            return self.answer(200, json.dumps(body).encode())
        revision, name = path.split("/")[-2:]
        if not (folder := (refs | commits).get(revision)):
            return self.answer(404, **{"X-Error-Code": "RevisionNotFound"})
        headers = {"X-Repo-Commit": commit_of[folder]}
        if not (folder / name).exists():
            return self.answer(404, **headers, **{"X-Error-Code": "EntryNotFound"})
        content = (folder / name).read_bytes()
        self.answer(200, content, ETag=hashlib.sha1(content).hexdigest(), **headers)

    do_HEAD = do_GET

    def answer(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), FakeHub) as server:
        server.requests, server.refs, server.limited = [], {}, {}
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def test_gpt2s_vocabulary_is_fetched_once_and_within_a_time(server, tmp_path, monkeypatch):
    monkeypatch.setenv("FLATGPT_CACHE", str(tmp_path))
    monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
    monkeypatch.delenv("TIKTOKEN_CACHE_DIR", raising=False)
    monkeypatch.setattr(download, "TIMEOUT", 0.2)
    monkeypatch.setattr(gpt2_vocabulary, "_GPT2_SHA256", {"a": hashlib.sha256(b"it").hexdigest()})
    monkeypatch.setattr(gpt2_vocabulary, "load_tokenizer", lambda f, _: (f / "a").read_bytes())
    for offline, server.gpt2, reason in [
        ("1", b"it", "OFFLINE"),
        ("", b"", "timed out"),
        ("", b"x", "another"),
    ]:
        monkeypatch.setenv("HF_HUB_OFFLINE", offline)
        with pytest.raises(UserError, match=f"{reason}.*--tokenizer bpe"):
            gpt2_vocabulary.gpt2_tokenizer()
    server.gpt2, server.limited = b"it", {"a": True}
    assert gpt2_vocabulary.gpt2_tokenizer() == b"it" and not server.limited
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert gpt2_vocabulary.gpt2_tokenizer() == b"it"


def test_the_real_client_against_a_hub_on_loopback(server, tmp_path):
    pytest.importorskip("huggingface_hub")
    server.limited = dict.fromkeys(["refs", "config.json", checkpoint.WEIGHTS], True)
    server.refs = {name: tmp_path / name for name in ["main", "step100", "10", "2", "9", "0"]}
    for seed, folder in enumerate([*server.refs.values(), tmp_path / "moved"]):
        saved(folder, seed)
        (folder / "modeling.py").write_text("raise SystemExit")
    os.truncate(tmp_path / "9" / checkpoint.WEIGHTS, 50)
    for file in (tmp_path / "0").glob("tokenizer*"):
        file.unlink()
    (tmp_path / "text.txt").write_text(prose(50), encoding="utf-8")
    (tmp_path / "temp").mkdir()
    env = {
        "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
        "HF_HOME": str(tmp_path / "home"),
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "TMPDIR": str(tmp_path / "temp"),
    }

    def evaluate(*models, status=1, **more):
        server.requests.clear()
        words = "--data", tmp_path / "text.txt", "--out", tmp_path / "results.json"
        _, err = finish(start("eval_revisions.py", *models, *words, env=env | more), status)
        assert "Traceback" not in err
        [(_, _, curve)] = Results(tmp_path / "results.json").curves()
        return curve, err

    first, err = evaluate("owner/private", "owner/model")
    assert list(first) == ["0", "2", "10", "step100"]
    assert len({record["loss"] for record in first.values()}) == 4
    assert "cannot list the revisions of owner/private" in err and "403" in err
    assert "cannot score owner/model@9" in err and "using those of owner/model@main" in err
    assert not [request for request in server.requests if request.endswith(".py")]
    assert not list(tmp_path.glob(f"[ht][oe]m[ep]/**/{checkpoint.WEIGHTS}"))

    server.refs["2"] = tmp_path / "moved"
    del server.refs["9"]
    second, err = evaluate("owner/model", "owner/model@mistyped")
    assert [name for name in second if second[name] != first[name]] == ["2"]
    assert sum(r.startswith("GET") and r.endswith(".bin") for r in server.requests) == 1
    assert "cannot find owner/model@mistyped" in err
    assert "main is none of its tags" in err and not server.limited

    online = evaluate("owner/model@main", status=0)[0]["main"]
    for missing in tmp_path.glob("home/**/.no_exist"):  # as if `transformers` had downloaded it
        shutil.rmtree(missing)
    (tmp_path / "results.json").unlink()
    offline, _ = evaluate("owner/model", status=0, HF_HUB_OFFLINE="1")
    assert offline == {"main": online} and not server.requests


@pytest.mark.parametrize("kind, shard_size", [("GPT2LMHeadModel", "5KB"), ("GPT2Model", "1GB")])
def test_safetensors_from_transformers(kind, shard_size, tmp_path):
    transformers = pytest.importorskip("transformers")
    model = saved(tmp_path / "ours")
    theirs = getattr(transformers, kind).from_pretrained(tmp_path / "ours")
    theirs.save_pretrained(tmp_path / "theirs", max_shard_size=shard_size)
    assert (len(checkpoint.weight_files(tmp_path / "theirs")) > 1) == (shard_size == "5KB")
    assert torch.equal(checkpoint.load_model(tmp_path / "theirs")(IDS), model(IDS))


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
        ({"n_inner": 8}, {}, "c_fc.weight of shape"),
        ({}, {"h.0.gate": torch.ones(1)}, "h.0.gate"),
        ({}, {"lm_head.weight": torch.ones(257, 16)}, "not tied"),
        ({}, {"code": Payload()}, "more than tensors"),
    ],
)
def test_what_is_not_gpt2_is_refused_by_name(config, weights, message, tmp_path):
    saved(tmp_path)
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
