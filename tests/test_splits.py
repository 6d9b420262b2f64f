"""No guess drops the user's text or picks their validation set."""

import json
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import (
    BYTES,
    ROOT,
    assert_same_run,
    flat,
    interrupted_at,
    opened,
    run_training,
    small_settings,
    words,
    write,
    write_rows,
)

import eval_revisions
import plan
from config import Reading, make_settings
from errors import UserError
from ingest import dividing
from ingest.tokenizers import make_tokenizer
from support.console import Skipped


def divided(data, val=()):
    """The names of the files that are trained on, and of those that are validated on."""
    data = data if isinstance(data, list) else [data]
    parts = dividing.divide(list(map(str, data)), list(map(str, val)), Reading(), Skipped())
    part = dividing.joined(parts)
    return [{path.name for source in side for path in source.files} for side in part[:2]]


def lines(corpus, tokenizer=BYTES):
    text = tokenizer.decode(np.concatenate(corpus.text.parts))
    return set(text.replace("<|endoftext|>", "\n").split("\n")) - {""}


# 1. A data set's layout is believed.


@pytest.mark.parametrize("seed", range(8))
def test_beside_a_training_mark_a_word_anywhere_marks_a_file_of_any_size(seed, tmp_path):
    rng = random.Random(seed)
    mark = rng.choice(["train.en", "train_5000.txt", "train/a.txt", "TRAINING.txt"])
    forms = ["{}_small.txt", "my-{}-part.txt", "wmt{}2014.en", "x.{}.y.en"]
    test, val = (rng.choice(forms).format(word) for word in ("test", "dev"))
    names = mark, test, val, "festival.txt", "test_it.py"
    sizes = {name: rng.choice([1, 30, 3000]) for name in (mark, test, val)}
    write(tmp_path, {name: "x" * 9 * sizes.get(name, 0) + "." for name in names})
    for data in tmp_path, sorted(tmp_path.iterdir()):
        trained, validated = divided(data)
        assert trained == {Path(mark).name, "festival.txt", "test_it.py"}
        assert validated == {val}


@pytest.mark.parametrize("seed", range(4))
def test_where_a_row_says_train_no_other_value_is_trained_on(seed, tmp_path):
    rng = random.Random(seed)
    values = ["Train", "", None, "holdout", "testa", "2"]
    rows = [{"prompt": "", "completion": f"<{v}>", "split": v} for v in rng.sample(values * 2, 12)]
    write_rows(tmp_path / "a.jsonl", rows[:3])
    write_rows(tmp_path / "b.jsonl", rows[3:])

    def read(source):
        return {BYTES.decode(e.ids[1:-1]) for e in flat(opened(source).rows)}

    assert read(tmp_path) == {"<Train>", "<>", "<None>"}
    assert read(f"{tmp_path}#holdout") == {"<holdout>"}
    without = write_rows(tmp_path / "c.jsonl", [row for row in rows if row["split"] != "Train"])
    assert len(read(without)) == 5


def test_a_table_beside_a_training_table_is_trained_on(tmp_path):
    names = "train.jsonl", "more.jsonl", "val.jsonl"
    train, more, val = (write_rows(tmp_path / name, [{"text": name}]) for name in names)
    for data in tmp_path, [train, more, val]:
        assert divided(data) == [{train.name, more.name}, {val.name}]


def test_a_small_training_folder_makes_no_data_set_of_notes(tmp_path):
    write(tmp_path, {"training/a.md": "x" * 50, "b.md": "x" * 150, "dev/c.md": "x" * 800})
    with pytest.raises(UserError, match="would keep 80% of the data out"):
        divided(tmp_path)
    assert divided(write(tmp_path, {"training/a.md": "x" * 200}))[1] == {"c.md"}


# 2. Without a training mark, a name decides little.


@pytest.mark.parametrize("seed", range(12))
def test_a_name_alone_holds_out_neither_a_scrap_nor_over_a_third(seed, tmp_path, capsys):
    rng = random.Random(seed)
    share = rng.choice([[0.001, 0.009], [0.011, 0.1, 0.32], [0.35, 0.93]][seed % 3])
    name = rng.choice(["dev.md", "work/dev.md", "dev/a.md", "valid.txt"])
    notes = {f"{n}.md": "x" * 1000 for n in range(20)} | {"work/b.md": "", "web_dev_qa.csv": ""}
    write(tmp_path, notes | {name: "y" * round(20_000 * share / (1 - share))})
    all_notes, held = {Path(note).name for note in notes}, Path(name).name
    for data in [tmp_path], sorted(tmp_path.iterdir()):
        scored = dividing.to_score(list(map(str, data)), Reading(), Skipped())
        assert any(path.name == held for s in scored for path in s.files) == (share > 0.01)
        if share < 1 / 3:
            assert divided(data) == [all_notes, {held} if share > 0.01 else set()]
            continue
        with pytest.raises(UserError, match="give --val (.*); .* as '\\1#train'") as refusal:
            divided(data)
        spelled = str(refusal.value).split("'")[-2]
        assert divided(data, [spelled.removesuffix("#train")]) == [all_notes, {held}]
        assert divided([*data, spelled]) == [all_notes | {held}, set()]


@pytest.mark.parametrize("size", [3, 300])
def test_the_shells_star_gives_what_the_folder_gives(size, tmp_path):
    notes = {f"{n}.md": words(90, n) for n in range(40)} | {"short.md": "Milk."}
    write(tmp_path, notes | {"work/a.md": words(90, 99), "work/dev.md": words(size, 98)})
    whole, listed = (
        plan.load_data(small_settings(data)) for data in (tmp_path, sorted(tmp_path.iterdir()))
    )
    assert whole.fingerprint == listed.fingerprint and len(whole.val) > 50


# 3. The automatic split holds out about a tenth.


@pytest.mark.parametrize("seed", range(10))
def test_a_tenth_is_held_out_and_every_large_document_is_mostly_trained_on(seed, tmp_path):
    rng = random.Random(seed)
    sizes = [int(10 ** rng.uniform(2.5, 4.3)) for _ in range([1, 2, 5, 12, 60][seed % 5])]
    books = [words(size, 100 * seed + n) for n, size in enumerate(sizes)]
    whole = opened(write(tmp_path, {f"{n}.txt": book for n, book in enumerate(books)}))
    train, val = whole.split()
    assert len(train.text) + len(val.text) == len(whole.text) + 1  # each opens with the start token
    assert 0.07 < len(val.text) / len(whole.text) < 0.13
    trained = BYTES.decode(np.concatenate(train.text.parts))
    for book in (book for book in books if len(book) > len(whole.text) / 20):
        assert np.mean([line in trained for line in book.split("\n")]) > 0.6


@pytest.mark.parametrize("seed", range(3))
def test_passages_are_spread_and_neither_an_edit_nor_a_tokenizer_moves_them(seed, tmp_path):
    book = [line for line in words(60_000, seed).split("\n") if len(line) > 20]

    def held(book, tokenizer=BYTES):
        write(tmp_path, {"book.txt": "\n".join(book)})
        return lines(opened(tmp_path, tokenizer).split()[1], tokenizer)

    before = held(book)
    assert len({5 * number // len(book) for number, line in enumerate(book) if line in before}) >= 4
    parts = dividing.divide([str(tmp_path)], [], Reading(), Skipped())
    assert held(book, make_tokenizer("bpe:400", parts)) == before
    after = held(["A new preface.", *book[:900], "A new line.", *book[910:]])
    assert len(after - before) < 0.25 * len(before)


def test_text_without_lines_or_spaces_is_cut_between_characters(tmp_path):
    text = "".join(map(chr, random.Random(0).choices(range(0x4E00, 0x9000), k=9000)))
    _, val = opened(write(tmp_path, {"a.txt": text})).split()
    [held] = lines(val)
    assert 700 < len(held) < 1100 and set(held) <= set(text)


# 4. A run remembers what it read.


@pytest.mark.parametrize("star", [False, True])
def test_a_new_file_stops_neither_resuming_nor_scoring(star, tmp_path, capsys):
    notes = write(tmp_path / "notes", {f"{n}.md": words(90, n) for n in range(9)})

    def data():
        return sorted(notes.iterdir()) if star else notes

    whole, run = run_training(data(), tmp_path / "whole"), tmp_path / "run"
    interrupted_at(3, data(), run)
    write(notes, {"new.md": words(900, 10), "test.md": words(9000, 11)})
    assert_same_run(run_training(data(), run), whole)
    assert "does not read 1 new files" in (err := capsys.readouterr().err) and "--branch" in err
    eval_revisions.main([str(run)])
    assert not any(b".md" in path.read_bytes() for path in run.glob("step-*/*.json"))

    (notes / "test.md").unlink()
    branch = run_training(data(), tmp_path / "branch", branch=str(run), steps=8)
    assert "new.md" in (branch / "files.json").read_text()
    for change in lambda path: path.write_text("An edit."), Path.unlink:
        change(notes / "0.md")
        with pytest.raises(UserError, match="the data or its tokens have changed"):
            run_training(data(), run, steps=7)


@pytest.mark.parametrize(
    "version, run",
    [
        (2, "run"),
        (3, "run"),
        (3, "book"),
        (3, "experts"),
        (4, "run"),
        (4, "experts"),
        (4, "prepared"),
    ],
)
def test_init_on_the_same_data_keeps_the_runs_split(version, run, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / f"tests/format-{version}", tmp_path / "copy"))
    stored = json.loads(Path(run, "run.json").read_text())
    settings = make_settings(init=run, data=stored["settings"]["data"], out="tuned")
    assert plan.load_data(settings).fingerprint == stored["data"]["fingerprint"]
