import gzip
import json
import os
import shutil
import tracemalloc

import numpy as np
import pytest
from helpers import finish, flat, prose, run_training, small_settings, start, write_rows
from test_data import BYTES, documents, opened

import plan
import prepare
import readers
import sources
import store
from config import Reading
from errors import UserError
from report import Skipped
from tokenizer import Tokenizer

CLEAN = '{"text": "één\\ntwee"}\n{"text": "drie"}\n'


@pytest.mark.parametrize(
    "name, content",
    [
        ("a.jsonl", CLEAN.encode()),
        ("a.JSONL", b"\xef\xbb\xbf" + CLEAN.replace("\n", "\r\n\r\n").encode()),
        ("a.jsonl.GZ", gzip.compress(CLEAN.encode())),
        ("a.json", CLEAN.replace('"text"', '"Text"').rstrip().encode()),
        ("a.jsonl", b'{"text": ""}\n{"text": null}\n  \n' + CLEAN.encode()),
    ],
    ids=["clean", "windows", "gzip", "capitals", "empty rows"],
)
def test_jsonl_as_people_save_it(name, content, tmp_path):
    (tmp_path / name).write_bytes(content)
    assert documents(opened(tmp_path / name)) == ["één\ntwee", "drie"]


@pytest.mark.parametrize(
    "saved, encoding", [("utf-8-sig", "utf-8"), ("utf-16",) * 2, ("cp1252",) * 2]
)
def test_text_as_people_save_it(saved, encoding, tmp_path):
    (tmp_path / "a.TXT").write_bytes("één\r\ntwee".encode(saved))
    assert documents(opened(tmp_path / "a.TXT", encoding=encoding)) == ["één\ntwee"]


def test_a_literal_end_token_and_half_a_surrogate_stay_text(tmp_path):
    corpus = opened(write_rows(tmp_path / "a.jsonl", [{"text": "<|endoftext|>\ud83d"}]))
    assert corpus.text.parts[0].tolist() == [256, *"<|endoftext|>\ufffd".encode(), 256]


@pytest.mark.parametrize(
    "name, content, message",
    [
        ("a.txt", "é".encode("cp1252"), "a.txt is not utf-8.*--encoding"),
        ("a.txt", "text".encode("utf-16-le"), "--encoding"),
        ("a.txt", b"", "found no text"),
        ("a.jsonl", b'{"text": "a"}\n\n{"text": ', "line 3 is not JSON"),
        ("a.jsonl", b'{"body": "a"}', "line 1 has the fields body.*--text-field"),
        ("a.jsonl", b'{"prompt": "a"}', "needs text, or prompt and completion"),
        ("a.jsonl", b'{"text": 3}', "should be a string"),
        ("a.json", b'[{"text": "a"}]', "is a JSON array"),
        ("a.jsonl", b'{"input_ids": [1, 257]}', "line 1 has the id 257"),
        ("a.jsonl", b'{"input_ids": [1, 2.5]}', "list of token ids"),
        ("a.jsonl.gz", gzip.compress(CLEAN.encode())[:-9], "damaged gzip"),
        ("a.jsonl", b'{"text": "%s"}' % (b"x" * 200), "line 1 is over 100 characters"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_named_and_leaves_nothing(name, content, message, tmp_path, monkeypatch):
    monkeypatch.setattr(readers, "MAX_LINE", 100)
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=message):
        prepare.main([str(tmp_path / name), "--out", str(tmp_path / "out"), "--tokenizer", "bytes"])
    assert os.listdir(tmp_path) == [name]


def test_a_folder_passes_over_junk_and_counts_it(tmp_path, capsys):
    files = {
        "a.py": b"one\n", "sub/b.PY": b"two", "sub/copy.py": b"one\r\n", "notes.md": b"three",
        ".git/config": b"x", "env/pyvenv.cfg": b"x", "env/lib.py": b"y", "image.py": b"\x89PNG\0",
    }  # fmt: skip
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content)
    assert documents(opened(tmp_path, include=("*.py",))) == ["one\n", "two"]
    err = capsys.readouterr().err
    for reason in "exact duplicates", "hidden", "virtual", "files that are binary", "files outside":
        assert f"1 {reason}" in err


def test_a_folder_of_code_ignores_our_outputs_and_the_names_of_its_tables(corpus, tmp_path):
    folder = shutil.copytree(corpus, tmp_path / "code")
    for name in "train", "test":
        write_rows(folder / f"{name}.jsonl", [{"text": name}])
    before = opened(folder)
    assert len(documents(before)) == 22
    run_training(folder, folder / "runs" / "a")
    (folder / "results.json").write_text("{}")
    assert opened(folder).fingerprint == before.fingerprint
    with pytest.raises(UserError, match="new or an empty folder"):
        prepare.prepare([str(folder)], folder, BYTES, Reading())
    with pytest.raises(UserError, match="--text-field needs JSONL"):
        opened(folder / "00.txt", text_field="body")


def test_stdlib_has_no_tests():
    paths = [path.as_posix() for path in sources.find("stdlib", Reading(), Skipped())]
    assert any(path.endswith("/json/decoder.py") for path in paths)
    assert not [p for p in paths if "/test/" in p or "/site-packages/" in p or "idle_test" in p]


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
    prepare.main(list(map(str, words)))  # the same again is no error
    settings = small_settings(out)
    data = plan.load_data(type(settings)(data=(str(out),), context=16))
    assert len(data.tokenizer) == 270
    assert data.tokenizer.decode(flat(data.val)[0].ids[1:-1]) == "the cat"
    with pytest.raises(UserError, match="another tokenizer"):
        opened(out, Tokenizer.from_merges([(b"x", bytes([n])) for n in range(13)]))
    with pytest.raises(UserError, match="holds other data"):
        prepare.main([str(corpus), "--out", str(out), "--tokenizer", "bytes"])
    (out / "tokens.bin").write_bytes(b"cut")
    with pytest.raises(UserError, match="damaged"):
        opened(out, data.tokenizer)


def test_a_full_disk_leaves_no_half_corpus(corpus, tmp_path, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(store.Writer, "add_text", full)
    with pytest.raises(UserError, match="No space"):
        prepare.prepare([str(corpus)], tmp_path / "out", BYTES, Reading())
    assert not os.listdir(tmp_path)


def test_memory_is_flat_in_a_files_size(tmp_path, monkeypatch):
    monkeypatch.setattr("tokenize_corpus.cores", lambda: 1)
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
    prepare.prepare([str(path)], tmp_path / "out", BYTES, Reading())
    assert len(opened(tmp_path / "out", max_tokens=9).text) == 9


def test_input_ids_lose_what_the_mask_hides(tmp_path):
    rows = [{"input_ids": [0, 0, 5, 6, 0], "attention_mask": [0, 0, 1, 1, 1]}]
    [example] = flat(opened(write_rows(tmp_path / "a.jsonl", rows)).dataset(8))
    assert example.ids.tolist() == [5, 6, 0] and example.is_target.tolist() == [False, True, True]


def test_parquet_and_datasets_folders(tmp_path):
    datasets = pytest.importorskip("datasets")
    train, test = (
        datasets.Dataset.from_dict({"body": texts}) for texts in (["a", "b", "c"], ["d"])
    )
    datasets.DatasetDict(train=train, test=test).save_to_disk(tmp_path / "saved")
    train.to_parquet(tmp_path / "tables" / "train-0.parquet")
    test.to_parquet(tmp_path / "tables" / "test-0.parquet")
    for name in "saved", "tables":
        assert documents(opened(f"{tmp_path / name}#train", text_field="body")) == ["a", "b", "c"]
        assert documents(opened(f"{tmp_path / name}#test", text_field="body")) == ["d"]
        with pytest.raises(UserError, match="has the splits"):
            opened(tmp_path / name, text_field="body")
    (tmp_path / "bad.parquet").write_bytes(b"junk")
    with pytest.raises(UserError, match="cannot read .*bad.parquet"):
        opened(tmp_path / "bad.parquet")


def test_an_interrupted_stream_goes_on_where_it_stopped(tmp_path, monkeypatch):
    """`datasets` streams a folder named OWNER/NAME just as it streams the Hub's repository."""
    datasets = pytest.importorskip("datasets")
    texts = [f"document {number}" for number in range(3500)]
    for shard in 0, 1:
        part = datasets.Dataset.from_dict({"text": texts[1750 * shard : 1750 * (shard + 1)]})
        part.to_parquet(tmp_path / "owner" / "name" / f"train-{shard}.parquet")
    monkeypatch.chdir(tmp_path)
    commit, from_row, seen = store.Writer.commit, readers.from_row, []

    def interrupt(writer, place):
        if writer.counts["documents"] > 2500:
            raise KeyboardInterrupt
        commit(writer, place)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(store.Writer, "commit", interrupt)
        opened("hf:owner/name", skip_documents=5)
    monkeypatch.setattr(readers, "from_row", lambda *a: seen.append(a) or from_row(*a))
    assert documents(opened("hf:owner/name", skip_documents=5)) == texts[5:]
    assert len(seen) == 1500
    assert len(opened("hf:owner/name", max_tokens=100).text) == 100


def test_token_files_are_read_in_place(tmp_path):
    def llmc(name, ids):
        header = np.zeros(256, "<i4")
        header[:3] = 20240520, 1, len(ids)
        (tmp_path / name).write_bytes(header.tobytes() + np.array(ids, "<u2").tobytes())

    llmc("web_train_000001.bin", range(100))
    llmc("web_train_000002.bin", [])
    np.arange(100, 120, dtype="<u2").tofile(tmp_path / "web_train_000003.bin")
    llmc("web_val_000000.bin", [7, 8, 9])
    (tmp_path / "readme.md").write_text(json.dumps("not data"))
    train, val = opened(tmp_path).split()
    assert np.concatenate(train.text.parts).tolist() == list(range(120))
    assert np.concatenate(val.text.parts).tolist() == [7, 8, 9]
    assert not train.text.parts[0].flags.owndata
    llmc("web_val_000000.bin", [7, 50256])
    with pytest.raises(UserError, match="has the id 50256"):
        opened(tmp_path)
