"""`--data fineweb`, against a stand-in for the Hub on loopback."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from helpers import column, finish, run_training, start_training

import eval_revisions
import plan
from benchmarks.sides import pair_tokenizer
from config import make_settings
from core.vocabulary import save_tokenizer
from errors import UserError
from ingest import fineweb

TOKENS = 100_000


def shard(name):
    header, number = np.zeros(256, "<i4"), int(name[-10:-4])
    header[:3] = 20240520, 1, TOKENS
    return header.tobytes() + np.random.default_rng(number).integers(9, 99, TOKENS, "<u2").tobytes()


class Shards(BaseHTTPRequestHandler):
    def do_GET(self):
        name = self.path.removeprefix("/datasets/kjj0/fineweb10B-gpt2/resolve/main/")
        skip = int(self.headers.get("Range", "=0-").split("=")[1][:-1]) * self.server.ranges
        self.server.requests.append((name, skip))
        body = self.server.instead or shard(name)[skip:]
        self.send_response(206 if skip else 200)
        self.send_header("Content-Length", len(body))
        self.end_headers()
        self.wfile.write(body[: self.server.cut])

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Shards) as server:
        server.requests, server.cut, server.instead, server.ranges = [], None, b"", True
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("FLATGPT_CACHE", str(tmp_path / "cache"))
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        save_tokenizer(pair_tokenizer(50257), tmp_path)
        server.flags = dict(tokenizer=str(tmp_path), steps=2, n_embd=4)
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    "flags, shards",
    [
        (dict(), 19),  # 20 tokens for each of 93.9M parameters
        (dict(steps=1000, batch_size=512), 6),
        (dict(steps=10), 1),
        (dict(max_tokens=250_000_000), 3),
        (dict(epochs=1), 103),
        (dict(data=["fineweb", "stdlib"], weights=[1, 1]), 10),
    ],
)
def test_a_job_gets_the_shards_that_it_needs(flags, shards, tmp_path):
    flags = dict(preset="gpt2_94m", data=["fineweb"], out=str(tmp_path)) | flags
    assert plan.inherit(make_settings(**flags)).fineweb_shards == shards


def test_two_ranks_download_once_and_the_run_goes_on_offline(server, tmp_path, monkeypatch):
    flags = server.flags | dict(fineweb_shards=2)
    _, err = finish(start_training("fineweb", tmp_path / "run", ranks=2, **flags))
    names = ["fineweb_val_000000.bin", "fineweb_train_000001.bin", "fineweb_train_000002.bin"]
    assert server.requests == [(name, 0) for name in names]
    assert "downloading 3 of kjj0/fineweb10B-gpt2's shards, about 600 MB" in err
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    run = run_training("fineweb", tmp_path / "run", **server.flags | dict(steps=3))
    assert column(run, "step") == [1, 2, 3]
    for text in [], ["--data", "fineweb#val"]:
        eval_revisions.main([str(run), *text, "--max-tokens", "99", "--out", str(tmp_path / "r")])


@pytest.mark.parametrize("ranges", [True, False])
def test_a_download_goes_on_where_it_broke_off(ranges, server, tmp_path):
    server.cut, server.ranges = 150_000, ranges
    with pytest.raises(UserError, match="the same command goes on"):
        fineweb._fetch(["fineweb_train_000007.bin"])
    server.cut = None
    [path] = fineweb._fetch(["fineweb_train_000007.bin"])
    assert path.read_bytes() == shard(path.name) and (server.requests[1][1] > 60_000) == ranges


def test_what_is_no_shard_is_not_kept(server, tmp_path):
    server.instead = b"<html>Sign in</html>"
    with pytest.raises(UserError, match="not a whole shard"):
        run_training("fineweb", tmp_path / "run", **server.flags)
    assert not list(tmp_path.glob("cache/fineweb/*.bin*"))


def test_a_local_path_wins_and_other_tokens_are_refused_first(
    server, corpus, tmp_path, monkeypatch
):
    with pytest.raises(UserError, match="GPT-2's tokens"):
        run_training("fineweb", tmp_path / "run")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "fineweb").symlink_to(corpus)
    run_training("fineweb", tmp_path / "run")
    assert not server.requests


def test_a_corpus_that_is_far_too_small_gets_a_warning(corpus, tmp_path, capsys):
    for width, warned in (16, False), (64, True):
        run_training(corpus, tmp_path / str(width), n_embd=width, steps=1)
        assert ("--data fineweb" in capsys.readouterr().err) == warned
