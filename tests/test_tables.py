"""Files as they are published: tables of every kind, compressions, splits and separators."""

import importlib
import json
import re

import numpy as np
import pytest
from helpers import (
    BYTES,
    documents,
    flat,
    opened,
    prepare,
    prose,
    run_training,
    write,
    write_rows,
)

import checkpoint
from errors import UserError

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
    "table",
    [
        "id,type,body\n1,text,hello there\n2,image,a cat\n",
        "id,type,body\na,text,hello\nb,image,cat\n",
        "id;body\n1;We take audio, text, and video.\n2;Red, green, blue.\n",
    ],
)
def test_a_row_is_never_taken_for_the_header(table, tmp_path, capsys):
    with pytest.raises(UserError, match="has the fields id, .*body, but needs text.*--rename"):
        opened(write(tmp_path, {"a.csv": table}) / "a.csv")
    write(tmp_path, {"b.csv": "kind,text\ntext,hello\nimage,cat"})
    assert documents(opened(tmp_path)) == ["hello", "cat"]
    assert "skipped 1 tables without our fields (see --rename)" in capsys.readouterr().err
    rows = ["audio, text, video", "red, green, blue"]
    joined = f"text\n{rows[0]}\n\ufefftext\n{rows[1]}"
    assert documents(opened(write(tmp_path, {"a.tsv": joined}) / "a.tsv")) == rows


@pytest.mark.parametrize(
    "value", [{"test": ROWS, "train": ROWS}, {"body": "a", "comments": [{"text": "b"}]}]
)
def test_a_list_inside_a_row_is_not_taken_for_the_rows(value, tmp_path):
    with pytest.raises(UserError, match="has the fields"):
        opened(write(tmp_path, {"a.json": json.dumps(value)}) / "a.json")


def test_other_json_is_skipped_and_our_rows_are_rows_under_any_name(tmp_path, capsys):
    chat = {"name": "B", "messages": [{"id": 1, "from": "A", "from_id": "user1", "text": "Hi"}]}
    others = {"package.json": json.dumps({"name": "x", "files": ["a"]}, indent=2)}
    others |= {"chat.json": json.dumps(chat, indent=1), "flat.json": json.dumps(chat)}
    others |= {"tsconfig.json": "{\n  // a comment\n}", "numbers.json": "[1, 2]"}
    folder = write(tmp_path / "repo", others | {"texts.json": json.dumps(["é", "b"])})
    assert documents(opened(folder)) == ["é", "b"]
    assert "skipped 5 tables without our fields" in capsys.readouterr().err
    for name in others:
        with pytest.raises(UserError, match=name):
            opened(folder / name)
    lines = '{"id": 1, "text": "a"}\n{"id": 2, "text": "b"}\n'
    assert documents(opened(write(tmp_path / "wiki", {"AA/wiki_00": lines}))) == ["a", "b"]


@pytest.mark.parametrize("name", TABLES)
def test_rename_gives_any_table_our_fields(name, tmp_path):
    theirs = re.sub("(?i)completion", "Answer", re.sub("(?i)prompt", "question", TABLES[name]))
    path = write(tmp_path, {name: theirs}) / name
    with pytest.raises(UserError, match="question, Answer.*--rename OLD=NEW"):
        opened(path)
    rename = "QUESTION=prompt", "answer=completion"
    assert pairs(opened(path, rename=rename)) == pairs(opened(tmp_path, rename=rename)) == PAIRS
    with pytest.raises(UserError, match="takes OLD=NEW"):
        opened(path, rename=("question",))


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


def test_every_run_counts_what_is_passed_over(tmp_path, capsys):
    files = {"a.txt": prose(300), "logo.png": b"\x89PNG\0\0", "b.txt": "é".encode("cp1252")}
    folder = write(tmp_path / "in", files | {"c.txt": "c".encode("utf-16"), "d.jsonl": "{}"})
    prepare(folder, tmp_path / "prepared")
    for number, source in enumerate([tmp_path / "prepared", folder, folder]):
        capsys.readouterr()
        run_training(source, tmp_path / f"run{number}", steps=1)
        err = capsys.readouterr().err
        assert "1 binary files" in err and "2 files that are not in utf-8 (convert them" in err
        assert "1 empty rows" in err and ("1 files that are named like" in err) == (number == 2)
        write(folder, {"test.txt": "later"} if number else {})


def test_a_separator_or_the_end_token_at_a_lines_end_cuts_documents(tmp_path):
    stories = [prose(9000, n).strip() for n in range(9)]  # several blocks of a file
    for between in "\r\n<|endoftext|>\r\n", "<|endoftext|> \n":
        write(tmp_path, {"a.txt": between.join(stories) + "<|endoftext|>"})
        assert documents(opened(tmp_path)) == stories
    write(tmp_path, {"a.txt": "a\nb\n\n\nc"})
    assert documents(opened(tmp_path, separator="\\n\\n")) == ["a\nb", "c"]
    write(tmp_path, {"a.txt": "it is <|endoftext|>, see", "b.py": "# then <|endoftext|>\nx = 1"})
    corpus = opened(tmp_path)
    ids = [256, *b"it is ", 256, *b", see", 256, *b"# then <|endoftext|>\nx = 1", 256]
    assert np.concatenate(corpus.text.parts).tolist() == ids and len(corpus.documents) == 1 + 2


def test_the_end_token_is_read_in_a_row_but_not_in_a_turn(tmp_path):
    end = "<|endoftext|>"
    rows = [{"prompt": f"a{end}b", "completion": f"c{end}d"}]
    rows += [{"messages": [turn("user", end), turn("assistant", f"{end}!")]}]
    completion, conversation = flat(opened(write_rows(tmp_path / "a.jsonl", rows)).rows)
    assert completion.ids.tolist() == [256, 97, 256, 98, 99, 256, 100, 256]
    assert conversation.ids.tolist().count(256) == 2


@pytest.mark.parametrize(
    "table, header",
    [
        ("Post ID,Post Type,Body\n0,image,A cat\n1,text,A dog\n", "Post ID, Post Type, Body"),
        ("Post ID,Post Type,Body\n\n1,text,A dog\n\n0,link,A cat\n", "Post ID, Post Type, Body"),
        ("My posts\nPost ID,Body\n1,text\n2,A cat\n", "Post ID, Body"),
        ("posts\nBought nails, glue, and string\ntext\nIt fell, sadly\n", "posts"),
    ],
)
def test_the_error_names_the_true_header(table, header, tmp_path):
    with pytest.raises(UserError, match=f"has the fields {header}, but"):
        opened(write(tmp_path, {"a.csv": table}) / "a.csv")


def test_a_folder_in_two_encodings_is_told_to_convert(tmp_path, capsys):
    write(tmp_path, {"two.srt": "¿Qué?".encode("cp1252")})
    with pytest.raises(UserError, match="--encoding"):
        opened(tmp_path)
    capsys.readouterr()
    assert documents(opened(write(tmp_path, {"one.srt": "¿Dónde?"}))) == ["¿Dónde?"]
    assert "convert" in (err := capsys.readouterr().err) and "--encoding" not in err


@pytest.mark.parametrize("bits, highest", [(32, 256), (64, 256), (32, 200_000), (64, 200_000)])
def test_wide_ids_are_refused_by_name(bits, highest, tmp_path):
    np.random.default_rng(0).integers(highest, size=99).astype(f"<i{bits // 8}").tofile(
        tmp_path / "a.bin"
    )
    with pytest.raises(UserError, match=f"holds {bits}-bit ids"):
        opened(tmp_path / "a.bin")
    np.random.default_rng(0).integers(3, size=99, dtype="<u2").tofile(tmp_path / "a.bin")
    assert len(opened(tmp_path / "a.bin").text) == 99


def test_a_damaged_nanogpt_checkpoint_is_named(tmp_path):
    for name in write(tmp_path, {"ckpt.pt": "x"}), tmp_path / "ckpt.pt":
        with pytest.raises(UserError, match="ckpt.pt is damaged"):
            checkpoint.load(name)


def test_rows_with_null_are_counted(tmp_path, capsys):
    rows = [{"prompt": None, "completion": "a"}, {"prompt": "a", "completion": None}, *ROWS]
    assert pairs(opened(write(tmp_path, {"a.json": json.dumps(rows)}))) == PAIRS
    assert "skipped 2 rows with null" in capsys.readouterr().err


def learnt(tmp_path, rows):
    """For each row, the text of its targets."""
    examples = flat(opened(write_rows(tmp_path / "a.jsonl", rows)).rows)
    return [BYTES.decode(e.ids[e.is_target]).replace("<|endoftext|>", "$") for e in examples]


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


ASKED, GOOD = turn("user", "Q"), turn("assistant", "A")
PAIR = {"prompt": "Q", "completion": "A"}


@pytest.mark.parametrize(
    "row, targets",
    [
        *[
            ({"input_ids": [*b"abcd"], mask: [0, 0, 1, 0]}, "c")
            for mask in ("completion_mask", "assistant_masks", "loss_mask")
        ],
        ({"input_ids": [*b"abc"], "labels": [97, -100, 99], "loss_mask": [1, 1, 1]}, "c"),
        ({"messages": [ASKED, turn("assistant", "no", train=False), ASKED, GOOD]}, "A$"),
        ({"messages": [ASKED, turn("assistant", "no", weight=0.0), ASKED, GOOD]}, "A$"),
        ({"messages": [ASKED, GOOD | {"reasoning_content": "R"}]}, "<think>\nR\n</think>\n\nA$"),
        ({"prompt": [ASKED, turn("assistant", "no"), ASKED], "completion": [GOOD]}, "A$"),
        ({"prompt": [ASKED], "completion": "A"}, "A$"),
        ([ASKED, GOOD], "A$"),
        (PAIR | {"label": True, "images": []}, "A$"),
        ({"prompt": "Q: ", "completion": "A"}, " A$"),
        ({"prompt": "Q", "completion": 7}, "7$"),
        ({"prompt": "Q", "completion": "A<|endoftext|>\n"}, "A$"),
        ({"instruction": "Q", "input": float("nan"), "output": "A<|endoftext|>"}, "A$"),
    ],
)
def test_a_row_means_what_its_fields_say(row, targets, tmp_path):
    assert learnt(tmp_path, [row]) == [targets]
    assert learnt(tmp_path, [row, row]) == [targets, targets]


@pytest.mark.parametrize(
    "row",
    [
        PAIR | {"label": False},
        {"prompt": [ASKED], "completion": [GOOD], "label": "False"},
        PAIR | {"image": "a.png"},
        {"messages": [ASKED, GOOD], "videos": ["a.mp4"]},
        {"messages": [ASKED | {"audio": {"id": 1}}, GOOD]},
        {"instruction": "Q", "output": float("nan")},
        {"prompt": "Q", "completion": float("nan")},
        {"prompt": "Q", "completion": ""},
        {"messages": [ASKED, turn("assistant", float("nan"))]},
    ],
)
def test_a_row_that_would_teach_something_wrong_is_counted(row, tmp_path, capsys):
    assert learnt(tmp_path, [row, PAIR]) == ["A$"]
    assert "skipped 1 rows" in capsys.readouterr().err


def test_a_huge_row_is_refused(tmp_path):
    with pytest.raises(UserError, match="is over 4,194,304 characters"):
        learnt(tmp_path, [[ASKED, turn("assistant", "a" * 5_000_000)]])
