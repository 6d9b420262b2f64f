"""Users' files, as they are really saved."""

import gzip
import os
import shutil

import numpy as np
import pytest
from helpers import (
    documents,
    flat,
    opened,
    prepare,
    run_training,
    write_rows,
)

from config import Reading
from errors import UserError
from ingest import folders, survey, textfiles
from support.console import Skipped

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


def test_a_text_may_have_end_tokens_and_half_a_surrogate(tmp_path):
    corpus = opened(
        write_rows(tmp_path / "a.jsonl", [{"text": "<|endoftext|>\ud83d<|endoftext|>"}])
    )
    assert np.concatenate(corpus.text.parts).tolist() == [256, 256, *"\ufffd".encode(), 256]


@pytest.mark.parametrize(
    "name, content, message",
    [
        ("a.txt", "é".encode("cp1252"), "a.txt is not utf-8.*--encoding"),
        ("a.txt", "text".encode("utf-16-le"), "--encoding"),
        ("a.txt", b"", "found no text"),
        ("a.jsonl", b'{"text": "a"}\n\n{"text": ', "line 3 is not JSON"),
        ("a.jsonl", b'{"body": "a"}', "line 1 has the fields body.*--rename"),
        ("a.jsonl", b'{"prompt": "a"}', "needs text, or prompt and completion"),
        ("a.jsonl", b'{"text": 3}', "should be a string"),
        ("a.json", b'[{"text": "a"},\n{]', "line 2 is not JSON"),
        ("a.json", b"[1]", "row 1 should be an object"),
        ("a.jsonl", b'{"n": 1}', "has the fields n, but needs .* input_ids; "),
        ("a.jsonl", b'{"input_ids": [1, 2], "labels": [2, -100]}', "labels should repeat"),
        ("a.jsonl", b'{"messages": [{"role": "bob", "content": ""}]}', "the role bob"),
        ("a.csv", b"prompt,completion\na,b,c\n", "line 2 has more cells"),
        ("a.csv", b'prompt,completion\n\na,"b\nc,d\n', "line 3 is not CSV"),
        ("a.pt", b"PK\3\4\0\0\0", "is a binary file"),
        ("a.xlsx", b"PK\3\4\0\0\0", "save it as CSV"),
        ("a.txt.xz", b"junk" * 9, "is damaged"),
        ("a.jsonl", b'{"input_ids": [1, 257]}', "line 1 has the id 257"),
        ("a.jsonl", b'{"input_ids": [1, 2.5]}', "list of token ids"),
        ("a.jsonl.gz", gzip.compress(CLEAN.encode())[:-9], "is damaged"),
        ("a.jsonl", b'{"text": "%s"}' % (b"x" * 200), "line 1 is over 100 characters"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_named_and_leaves_nothing(name, content, message, tmp_path, monkeypatch):
    monkeypatch.setattr(textfiles, "MAX_LINE", 100)
    monkeypatch.setattr("csv.field_size_limit", lambda size: None)  # it would outlast this test
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=message):
        folders.main([str(tmp_path / name), "--out", str(tmp_path / "out"), "--tokenizer", "bytes"])
    assert os.listdir(tmp_path) == [name]


def test_a_folder_passes_over_junk_and_counts_it(tmp_path, capsys):
    files = {
        "a.py": b"one\n", "sub/b.PY": b"two", "sub/copy.py": b"one\r\n", "notes.md": b"three",
        ".cache/config": b"x", "env/pyvenv.cfg": b"x", "env/lib.py": b"y", "image.py": b"\x89PNG\0",
    }  # fmt: skip
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content)
    assert documents(opened(tmp_path, include=("*.py",))) == ["one\n", "two"]
    err = capsys.readouterr().err
    for reason in "exact duplicates", "hidden", "virtual", "binary", "files outside":
        assert f"1 {reason}" in err


def test_a_table_that_goes_bad_is_not_read_in_part(tmp_path):
    (tmp_path / "a.jsonl").write_bytes(b'{"text": "a whole row"}\n' * 700 + b'{"text": "\xe9"}')
    with pytest.raises(UserError, match="a.jsonl is not utf-8"):
        opened(tmp_path)


def test_a_folder_ignores_our_outputs(corpus, tmp_path):
    folder = shutil.copytree(corpus, tmp_path / "code")
    before = opened(folder)
    run_training(folder, folder / "runs" / "a")
    (folder / "results.json").write_text("{}")
    assert opened(folder).fingerprint == before.fingerprint
    with pytest.raises(UserError, match="new or an empty folder"):
        prepare(folder, folder)
    with pytest.raises(UserError, match="not a table with the field body"):
        opened(folder / "00.txt", text_field="body")


def test_stdlib_has_no_tests():
    paths = [path.as_posix() for path in survey.find("stdlib", Reading(), Skipped()).files]
    assert any(path.endswith("/json/decoder.py") for path in paths)
    assert not [p for p in paths if "/test/" in p or "/site-packages/" in p or "idle_test" in p]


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
        assert documents(opened(tmp_path / name, text_field="body")) == ["a", "b", "c"]
        with pytest.raises(UserError, match="has the splits"):
            opened(f"{tmp_path / name}#dev", text_field="body")
    (tmp_path / "bad.parquet").write_bytes(b"junk")
    with pytest.raises(UserError, match="cannot read .*bad.parquet"):
        opened(tmp_path / "bad.parquet")
