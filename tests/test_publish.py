"""Publishing, with the Hub's real client and a stand-in for the Hub on loopback."""

import base64
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from helpers import finish, run_training, start

import checkpoint
import eval_revisions
from scoring.results import Results


class Hub(BaseHTTPRequestHandler):
    """One repository. `server.commits` has each commit's files, and `refs` each name's commit."""

    def do_POST(self):
        hub, path = self.server, self.path.split("?")[0]
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if path == "/api/repos/create":
            if hub.refs:
                return self.answer({"error": "it exists"}, 409)
            asked = json.loads(body)
            hub.private = asked.get("private") or asked.get("visibility") == "private"
            hub.commits["0" * 40], hub.refs["main"] = {}, "0" * 40
            return self.answer({"url": f"{hub.url}/owner/model"})
        if "/preupload/" in path:
            way = {"uploadMode": "regular", "shouldIgnore": False}
            return self.answer({"files": [file | way for file in json.loads(body)["files"]]})
        if "/commit/" in path:
            parts = [line["value"] for line in map(json.loads, body.splitlines())][1:]
            files = {part["path"]: base64.b64decode(part["content"]) for part in parts}
            commit = hashlib.sha1(b"%d" % len(hub.commits)).hexdigest()
            hub.commits[commit], hub.refs["main"] = hub.commits[hub.refs["main"]] | files, commit
            hub.sent.append(sorted(files))
            return self.answer(
                {"commitOid": commit, "commitUrl": f"{hub.url}/owner/model/commit/{commit}"}
            )
        if "/tag/" in path:
            if hub.refused_tags.pop(tag := json.loads(body)["tag"], False):
                return self.answer({"error": "refused"}, 403)
            hub.refs[tag] = path.split("/")[-1]
        if path.endswith("/settings"):
            hub.private = False
        self.answer({})

    def do_GET(self):
        hub, path = self.server, self.path.split("?")[0]
        if path.endswith("/refs"):
            refs = [{"name": n, "ref": n, "targetCommit": c} for n, c in hub.refs.items()]
            return self.answer({"branches": refs[:1], "tags": refs[1:], "converts": []})
        if path.startswith("/api/"):
            about = {"id": "owner/model", "private": hub.private, "siblings": []}
            return self.answer([] if "/tree/" in path else about)
        revision, name = path.split("/")[-2:]
        headers = {"X-Repo-Commit": (commit := hub.refs.get(revision, revision))}
        if (content := hub.commits[commit].get(name)) is None:
            return self.answer(b"", 404, **headers, **{"X-Error-Code": "EntryNotFound"})
        self.answer(content, ETag=hashlib.sha1(content).hexdigest(), **headers)

    do_HEAD, do_PUT = do_GET, do_POST

    def answer(self, body, status=200, **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path):
    pytest.importorskip("huggingface_hub")
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        hub.commits, hub.refs, hub.sent, hub.refused_tags = {}, {}, [], {}
        hub.url = f"http://127.0.0.1:{hub.server_port}"
        env = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "home"), "HF_TOKEN": "hf_test"}
        env |= {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_CACHE": str(tmp_path / "home/hub")}
        hub.run = lambda *words, status=0: finish(start(*words, env=env), status)
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        yield hub
        hub.shutdown()


LOAD = """
import torch, transformers as t
model = t.AutoModelForCausalLM.from_pretrained("owner/model", revision="2")
ids = t.AutoTokenizer.from_pretrained("owner/model", revision="2")("Hi", return_tensors="pt")
print(model(**ids).logits[0, -1, :3].tolist())
"""


def test_publish_score_the_tags_and_load_one(hub, corpus, tmp_path):
    torch, _ = pytest.importorskip("torch"), pytest.importorskip("transformers")
    run, results = (
        run_training(corpus, tmp_path / "run", steps=4, eval_every=2),
        tmp_path / "r.json",
    )
    hub.refused_tags["4"] = True  # so the first call breaks off
    assert "cannot publish" in hub.run("publish.py", run, "owner/model", status=1)[1]
    run_training(corpus, run, steps=6)
    eval_revisions.main([str(run), "--data", str(corpus), "--out", str(results)])
    words = "publish.py", run, "owner/model", "--results", results
    hub.run(*words)
    assert hub.private and list(hub.refs) == ["main", "2", "4", "6"] and len(hub.sent) == 4
    assert "up to date" in hub.run(*words)[1] and len(hub.sent) == 4

    files = hub.commits[hub.refs["6"]]
    assert hub.refs["main"] == hub.refs["6"] and set(files) == {
        "README.md", "curve.png", "config.json", "flatgpt.json", "model.safetensors",
        "tokenizer.json", "tokenizer_config.json",
    }  # fmt: skip
    assert not [name for name in files if str(tmp_path.parent).encode() in files[name]]
    local = Results(results).models[str(run)][str(corpus)]
    card = files["README.md"].decode()
    assert f"| {local['6']['loss']:.4f} |" in card and "| `--n-embd` | 16 |" in card

    hub.run("eval_revisions.py", "owner/model", "--data", corpus, "--out", results)
    remote = Results(results).models["owner/model"][str(corpus)]
    assert {r: remote[r]["loss"] for r in remote} == {
        r: pytest.approx(local[r]["loss"], rel=1e-6) for r in local
    }
    logits = checkpoint.load(run / "step-000002").model(torch.tensor([[72, 105]]))[0, -1, :3]
    assert json.loads(hub.run("-c", LOAD)[0]) == pytest.approx(logits.tolist(), abs=1e-5)

    other = run_training(corpus, tmp_path / "other", steps=8)
    assert "holds another model" in hub.run("publish.py", other, "owner/model", status=1)[1]


def test_a_public_repository_takes_asking(hub, corpus, tmp_path):
    run = run_training(corpus, tmp_path / "run", encoder=str(tmp_path / "encoder"))
    hub.commits["0" * 40], hub.refs["main"], hub.private = {}, "0" * 40, False
    assert "give --public" in hub.run("publish.py", run, "owner/model", status=1)[1]
    hub.private = True
    hub.run("publish.py", run, "owner/model", "--public")
    notes = json.loads(hub.commits[hub.refs["6"]]["flatgpt.json"])["notes"]
    assert not hub.private and notes["encoder"] == "encoder"
