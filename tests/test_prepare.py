"""Prepared corpora and token files."""

import json
import os
import tracemalloc

import numpy as np
import pytest
from helpers import (
    documents,
    finish,
    flat,
    opened,
    prepare,
    prose,
    small_settings,
    start,
    write_rows,
)

import plan
from errors import UserError
from formats import store
from ingest import folders, rows
from tokenizer import Tokenizer


def test_changes_are_noticed_and_nothing_else_is_redone(tmp_path, capsys):
    (tmp_path / "a.txt").write_text("one")
    first = opened(tmp_path)
    capsys.readouterr()
    assert opened(tmp_path).fingerprint == first.fingerprint
    assert "preparing" not in capsys.readouterr().err
    (tmp_path / "a.txt").write_text("two")
    assert documents(opened(tmp_path)) == ["two"]


def test_a_prepared_folder_brings_its_tokenizer_and_refuses_another(corpus, tmp_path):
    (tmp_path / "val.txt").write_text("the cat")
    out = tmp_path / "with space"
    words = [corpus, "--out", out, "--tokenizer", "bpe:270", "--val", tmp_path / "val.txt"]
    printed, _ = finish(start("data.py", *words, env={"LC_ALL": "C"}))
    assert "in 20 documents" in printed
    folders.main(list(map(str, words)))  # the same again is no error
    settings = small_settings(out)
    data = plan.load_data(type(settings)(data=(str(out),), context=16))
    assert len(data.tokenizer) == 270
    assert data.tokenizer.decode(flat(data.val)[0].ids[1:-1]) == "the cat"
    with pytest.raises(UserError, match="another tokenizer"):
        opened(out, Tokenizer.from_merges([(b"x", bytes([n])) for n in range(13)]))
    with pytest.raises(UserError, match="holds other data"):
        folders.main([str(corpus), "--out", str(out), "--tokenizer", "bytes"])
    (out / "tokens.bin").write_bytes(b"cut")
    with pytest.raises(UserError, match="damaged"):
        opened(out, data.tokenizer)


def test_a_full_disk_leaves_no_half_corpus(corpus, tmp_path, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(store.Writer, "add_text", full)
    with pytest.raises(UserError, match="No space"):
        prepare(corpus, tmp_path / "out")
    assert not os.listdir(tmp_path)


def test_memory_is_flat_in_a_files_size(tmp_path, monkeypatch):
    monkeypatch.setattr("support.workers.cores", lambda: 1)
    peaks = []
    for copies in 20, 200:
        (tmp_path / "a.txt").write_text(prose(20_000) * copies, encoding="utf-8")
        tracemalloc.start()
        opened(tmp_path / "a.txt")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.5 * peaks[0]


def test_max_tokens_and_skip_documents(tmp_path):
    path = write_rows(tmp_path / "a.jsonl", [{"text": letter * 4} for letter in "abcd"])
    assert documents(opened(path, max_tokens=9)) == ["aaaa", "bb"]
    assert documents(opened(path, skip_documents=3)) == ["dddd"]
    prepare(path, tmp_path / "out")
    assert len(opened(tmp_path / "out", max_tokens=9).text) == 9


def test_an_interrupted_stream_goes_on_where_it_stopped(tmp_path, monkeypatch):
    """`datasets` streams a folder named OWNER/NAME just as it streams the Hub's repository."""
    datasets = pytest.importorskip("datasets")
    texts = [f"document {number}" for number in range(3500)]
    for shard in 0, 1:
        part = datasets.Dataset.from_dict({"text": texts[1750 * shard : 1750 * (shard + 1)]})
        part.to_parquet(tmp_path / "owner" / "name" / f"train-{shard}.parquet")
    monkeypatch.chdir(tmp_path)
    commit, from_row, seen = store.Writer.commit, rows.from_row, []

    def interrupt(writer, place):
        if writer.counts["documents"] > 2500:
            raise KeyboardInterrupt
        commit(writer, place)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(store.Writer, "commit", interrupt)
        opened("hf:owner/name", skip_documents=5)
    monkeypatch.setattr(rows, "from_row", lambda *a: seen.append(a) or from_row(*a))
    assert documents(opened("hf:owner/name", skip_documents=5)) == texts[5:]
    assert len(seen) == 1500
    assert len(opened("hf:owner/name", max_tokens=100).text) == 100


@pytest.mark.parametrize("split", ["val", "Dev"])
def test_token_files_are_read_in_place(tmp_path, split):
    def llmc(name, ids):
        header = np.zeros(256, "<i4")
        header[:3] = 20240520, 1, len(ids)
        (tmp_path / name).write_bytes(header.tobytes() + np.array(ids, "<u2").tobytes())

    llmc("web_train_000001.bin", range(100))
    llmc("web_train_000002.bin", [])
    np.arange(100, 120, dtype="<u2").tofile(tmp_path / "web_train_000003.bin")
    llmc(f"web_{split}_000000.bin", [7, 8, 9])
    (tmp_path / "readme.md").write_text(json.dumps("not data"))
    train, val = opened(tmp_path).split()
    assert np.concatenate(train.text.parts).tolist() == list(range(120))
    assert np.concatenate(val.text.parts).tolist() == [7, 8, 9]
    llmc(f"web_{split}_000000.bin", [7, 50256])
    with pytest.raises(UserError, match="has the id 50256"):
        opened(tmp_path)
