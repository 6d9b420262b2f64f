"""`--data fineweb`, against a stand-in for the Hub on loopback."""

import numpy as np
import pytest
from helpers import column, finish, run_training, small_settings, start_training, write

import eval_revisions
import plan
from benchmarks.sides import pair_tokenizer
from config import make_settings
from errors import UserError
from formats.vocabulary import save_tokenizer

pytest_plugins = ["hub"]
REPO = "datasets/kjj0/fineweb10B-gpt2"
NAMES = ["fineweb_val_000000.bin", "fineweb_train_000001.bin", "fineweb_train_000002.bin"]
TOKENS = 100_000


def shard(name):
    header, number = np.zeros(256, "<i4"), int(name[-10:-4])
    header[:3] = 20240520, 1, TOKENS
    return header.tobytes() + np.random.default_rng(number).integers(9, 99, TOKENS, "<u2").tobytes()


@pytest.fixture(scope="module")
def flags(tmp_path_factory):
    """Of a small run whose tokenizer passes for GPT-2's."""
    pytest.importorskip("huggingface_hub")
    folder = tmp_path_factory.mktemp("tokenizer")
    save_tokenizer(pair_tokenizer(50257), folder)
    return dict(tokenizer=str(folder), steps=1, n_embd=4, batch_size=2, val_tokens=16)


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
    assert plan.with_shape(make_settings(**flags)).fineweb_shards == shards


def test_two_ranks_download_once_and_the_run_goes_on_offline(hub, flags, tmp_path):
    hub.commit(REPO, {name: shard(name) for name in NAMES})
    finish(start_training("fineweb", tmp_path / "run", ranks=2, fineweb_shards=2, **flags))
    assert [request.split("/")[-2] for request in hub.requests if "GET /cdn" in request] == NAMES
    assert hub.tokens == {"Bearer hf_test"}
    hub.set_offline(True)
    run = run_training("fineweb", tmp_path / "run", **flags | dict(steps=2))
    assert column(run, "step") == [1, 2]
    for text in [], ["--data", "fineweb#val"]:
        words = [*text, "--revisions", "2", "--max-tokens", "99", "--out", str(tmp_path / "r")]
        eval_revisions.main([str(run), *words])


def cached_shards(tmp_path):
    return {path.name: path.read_bytes() for path in tmp_path.glob("cache/fineweb/*.bin")}


@pytest.mark.parametrize(
    "fault, value",
    [
        *[("refuse_once", {NAMES[1]: status}) for status in (500, 502, 504)],
        *[("refuse_once", {f"{NAMES[1]}/content": status}) for status in (429, 500, 503)],
        ("limited_for", 200),
        ("breaks", 8),
    ],
)
def test_a_download_outlasts_the_hubs_faults(fault, value, hub, flags, tmp_path):
    hub.commit(REPO, {name: shard(name) for name in NAMES})
    hub.skip_sleeping()
    setattr(hub, fault, value)
    plan.load_data(small_settings("fineweb", tmp_path / "run", **flags))
    assert cached_shards(tmp_path) == {name: shard(name) for name in NAMES[:2]}
    assert not hub.refuse_once


def test_a_shard_that_is_in_the_cache_is_not_fetched_again(hub, flags, tmp_path, capsys):
    hub.commit(REPO, {name: shard(name) for name in NAMES})
    write(tmp_path / "cache/fineweb", {NAMES[0]: shard(NAMES[0])})
    settings = small_settings("fineweb", tmp_path / "run", **flags)
    hub.refuse_once = {f"{NAMES[1]}/content": 403}
    with pytest.raises(UserError, match="403.*the same command goes on"):
        plan.load_data(settings)
    assert "downloading 1 of kjj0/fineweb10B-gpt2's shards, about 200 MB" in capsys.readouterr().err
    plan.load_data(settings)
    assert cached_shards(tmp_path) == {name: shard(name) for name in NAMES[:2]}
    assert not [request for request in hub.requests if NAMES[0] in request]


def test_a_local_path_wins_and_other_tokens_are_refused_first(hub, corpus, tmp_path, monkeypatch):
    with pytest.raises(UserError, match="GPT-2's tokens"):
        run_training("fineweb", tmp_path / "run")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "fineweb").symlink_to(corpus)
    run_training("fineweb", tmp_path / "run")
    assert not hub.requests


def test_a_corpus_that_is_far_too_small_gets_a_warning(corpus, tmp_path, capsys):
    for width, warned in (16, False), (64, True):
        run_training(corpus, tmp_path / str(width), n_embd=width, steps=1)
        assert ("--data fineweb" in capsys.readouterr().err) == warned


def test_a_run_outgrows_its_shards_only_in_a_branch(hub, flags, tmp_path):
    hub.commit(REPO, {name: shard(name) for name in NAMES})
    run = str(run_training("fineweb", tmp_path / "run", **flags))
    with pytest.raises(UserError, match="needs 2 of FineWeb's shards.*--branch"):
        plan.load_data(make_settings(out=run, steps=4_000_000))
    branch = make_settings(branch=run, out=str(tmp_path / "branch"), steps=4_000_000)
    assert len(plan.load_data(branch).train[0]) == 2 * TOKENS // 16 - 1
