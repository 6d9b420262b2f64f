"""Files as they are published: tables of every kind, compressions, splits and separators."""

import importlib
import json

import numpy as np
import pytest
from helpers import BYTES, documents, flat, opened, prose, run_training, small_settings

import checkpoint
import eval_revisions
from config import Reading
from errors import UserError
from ingest import folders
from ingest.corpora import open_splits
from scoring.results import Results

PAIRS = [("a, b", ' "c"'), ("é", "d\n\ne")]
ROWS = [{"prompt": prompt, "completion": completion} for prompt, completion in PAIRS]
CSV = 'prompt,completion\n"a, b"," ""c"""\né,"d\n\ne"\n'
TABLES = {
    "clean.csv": CSV,
    "excel.CSV": '\ufeffsep=;\r\nPrompt;COMPLETION;\r\na, b;" ""c""";\r\n;;\r\né;"d\r\n\r\ne";\r\n',
    "title.csv": "Prompt, and what follows it\n\n" + CSV,
    "spaced.csv": 'prompt, completion\n"a, b", " ""c"""\né, "d\n\ne"',
    "tabs.tsv": 'id\tprompt\tcompletion\n1\ta, b\t" ""c"""\n\n2\té\t"d\n\ne"\n',
    "array.json": json.dumps(ROWS),
    "indented.json": json.dumps(ROWS, indent=2).replace("\n", "\r\n"),
    "array.jsonl": json.dumps(ROWS, indent=2),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}, indent=1),
    "lines.json": "\n".join(map(json.dumps, ROWS)),
}


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


def pairs(corpus):
    assert not len(corpus.text)
    examples = flat(corpus.rows)
    return [
        tuple(BYTES.decode(e.ids[1:-1][e.is_target[1:-1] == t]) for t in (0, 1)) for e in examples
    ]


@pytest.mark.parametrize("name", TABLES)
def test_a_table_is_rows_whether_named_or_in_a_folder(name, tmp_path):
    write(tmp_path, {name: TABLES[name]})
    assert pairs(opened(tmp_path / name)) == pairs(opened(tmp_path)) == PAIRS


def test_a_tsv_that_quotes_nothing(tmp_path):
    write(tmp_path, {"a.tsv": 'id\ttext\n1\t"Go on\n2\t"No," he said.\n3\tthen"\n'})
    assert documents(opened(tmp_path / "a.tsv")) == ['"Go on', '"No," he said.', 'then"']


@pytest.mark.parametrize(
    "sheet",
    [
        "id,type,body\n1,text,hello there\n2,image,a cat\n",
        "id,type,body\na,text,hello\nb,image,cat\n",
        "id;body\n1;We take audio, text, and video.\n2;Red, green, blue.\n",
    ],
)
def test_a_row_is_never_taken_for_the_header(sheet, tmp_path, capsys):
    assert documents(opened(write(tmp_path, {"a.csv": sheet}))) == [sheet]
    assert "read as plain text" in capsys.readouterr().err
    write(tmp_path, {"b.csv": "kind,text\ntext,hello\nimage,cat"})
    assert documents(opened(tmp_path / "b.csv")) == ["hello", "cat"]
    rows = ["audio, text, video", "red, green, blue"]
    joined = f"text\n{rows[0]}\n\ufefftext\n{rows[1]}"
    assert documents(opened(write(tmp_path, {"a.tsv": joined}) / "a.tsv")) == rows


@pytest.mark.parametrize(
    "value", [{"test": ROWS, "train": ROWS}, {"body": "a", "comments": [{"text": "b"}]}]
)
def test_a_list_inside_a_row_is_not_taken_for_the_rows(value, tmp_path):
    with pytest.raises(UserError, match="has the fields"):
        opened(write(tmp_path, {"a.json": json.dumps(value)}) / "a.json")


def test_other_json_stays_text_and_what_looks_like_rows_gets_a_warning(tmp_path, capsys):
    package = json.dumps({"name": "x", "files": ["a"], "text": "no row"}, indent=2)
    assert documents(opened(write(tmp_path / "repo", {"package.json": package}))) == [package]
    assert "warning" not in capsys.readouterr().err
    lines = '{"id": 1, "text": "a"}\n{"id": 2, "text": "b"}\n'
    wiki = write(tmp_path / "wiki", {"AA/wiki_00": lines})
    assert documents(opened(wiki)) == [lines] and "--text-field" in capsys.readouterr().err
    settings = small_settings(wiki, text_field="text", val=[str(wiki)])
    assert documents(open_splits(settings, BYTES)[0][0]) == ["a", "b"]
    folders.main([str(wiki), "--text-field", "text", "--tokenizer=bytes", f"--out={tmp_path}/out"])
    assert documents(opened(tmp_path / "out")) == ["a", "b"]


@pytest.mark.parametrize(
    "suffix, name", dict(gz="gzip", xz="lzma", bz2="bz2", ZST="pyzstd").items()
)
def test_every_compression_and_a_file_cut_short(suffix, name, tmp_path):
    pytest.importorskip(name)
    compress = importlib.import_module(name).compress
    joined = compress(b'{"text": "b"}\n') + compress(b'{"text": "c"}\n')
    files = {"a.txt": compress(b"a"), "b.jsonl": joined, "c.csv": compress(b"text\nd")}
    write(tmp_path, {f"{file}.{suffix}": content for file, content in files.items()})
    assert documents(opened(tmp_path)) == ["a", "b", "c", "d"]
    write(tmp_path, {f"d.txt.{suffix}": compress(prose(999).encode())[:-30]})
    with pytest.raises(UserError, match="is damaged"):
        opened(tmp_path)


def test_a_folder_that_is_mostly_passed_over_gets_a_warning(tmp_path, capsys):
    opened(write(tmp_path, {"README": "some text", "logo.png": b"\0"}))
    assert "warning" not in capsys.readouterr().err
    opened(write(tmp_path, {"shards.tar": b"\0" * 2000}))
    assert "(2 kB of 2.01 kB) is passed over, as files that are binary" in capsys.readouterr().err


@pytest.mark.parametrize(
    "pattern",
    ["{}.txt", "wiki.{}.raw", "Stories-{}.TXT", "{}/part_0.txt", "{}-00-of-01.txt"]
    + ["{}_data.txt", "train_test_split/{}.txt"],
)
def test_text_files_name_splits(pattern, tmp_path):
    texts = {split: f"{split} " * 20 for split in ("train", "valid", "test")}
    folder = write(tmp_path / "in", {pattern.format(s): text for s, text in texts.items()})
    write(folder, {"README.md": "about"})
    folders.prepare([str(folder)], tmp_path / "out", BYTES, Reading())
    for source in folder, tmp_path / "out":
        [trained], [val] = open_splits(small_settings(source), BYTES)
        assert (documents(trained), documents(val)) == ([texts["train"]], [texts["valid"]])
    run = run_training(folder, tmp_path / "run")
    eval_revisions.main([str(run), "--data", str(folder), "--out", str(tmp_path / "r.json")])
    [(_, _, curve)] = Results(tmp_path / "r.json").curves()
    assert curve["6"]["bytes"] == len(texts["test"])


def test_code_and_notes_name_no_splits(tmp_path):
    names = ["train.py", "test.py", "test/a.py", "train-journey.txt", "test-results.txt"]
    assert len(documents(opened(write(tmp_path, {name: name for name in names})))) == 5


def test_what_may_be_a_split_but_is_read_gets_a_warning(tmp_path, capsys):
    opened(write(tmp_path, {"train.en": "a", "test.en": "b"}))
    assert "may be held out are read too" in capsys.readouterr().err


def test_a_separator_cuts_documents_and_its_lack_gets_a_warning(tmp_path, capsys):
    stories = [prose(9000, n).strip() for n in range(9)]  # several blocks of a file
    write(tmp_path, {"a.txt": "\n<|endoftext|>\n".join([*stories, ""]).replace("\n", "\r\n")})
    assert len(opened(tmp_path).documents) == 2 and "--separator" in capsys.readouterr().err
    assert documents(opened(tmp_path, separator="<|endoftext|>")) == stories
    write(tmp_path, {"a.txt": "a\nb\n\n\nc"})
    assert documents(opened(tmp_path, separator="\\n\\n")) == ["a\nb", "c"]
    assert "warning" not in capsys.readouterr().err
    opened(tmp_path, separator="---")
    assert "--separator does not occur" in capsys.readouterr().err


@pytest.mark.parametrize("bits, highest", [(32, 256), (64, 256), (32, 200_000), (64, 200_000)])
def test_wide_ids_are_refused_by_name(bits, highest, tmp_path):
    np.random.default_rng(0).integers(highest, size=99).astype(f"<i{bits // 8}").tofile(
        tmp_path / "a.bin"
    )
    with pytest.raises(UserError, match=f"holds {bits}-bit ids"):
        opened(tmp_path / "a.bin")
    np.random.default_rng(0).integers(3, size=99, dtype="<u2").tofile(tmp_path / "a.bin")
    assert len(opened(tmp_path / "a.bin").text) == 99


def test_nanogpts_checkpoint_is_named(tmp_path):
    for name in write(tmp_path, {"ckpt.pt": "x"}), tmp_path / "ckpt.pt":
        with pytest.raises(UserError, match="nanoGPT's ckpt.pt"):
            checkpoint.load(name)


def test_rows_with_null_are_counted(tmp_path, capsys):
    rows = [{"prompt": None, "completion": "a"}, {"prompt": "a", "completion": None}, *ROWS]
    assert pairs(opened(write(tmp_path, {"a.json": json.dumps(rows)}))) == PAIRS
    assert "passed over 2 rows with null" in capsys.readouterr().err
