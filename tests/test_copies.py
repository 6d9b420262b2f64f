"""Held-out text is never trained on, whatever its copies are called, nor by a run's parent."""

import json
import random
import shutil

import numpy as np
import pytest
from helpers import (
    BYTES,
    assert_same_run,
    flat,
    interrupted_at,
    prepare,
    run_training,
    small_settings,
    words,
    write,
    write_rows,
)

import plan
from bpe import learn_merges
from data import Joined
from errors import UserError
from formats import copies
from tokenizer import Tokenizer

END = "<|endoftext|>"


def text_of(dataset, tokenizer=BYTES):
    return "".join(tokenizer.decode(example.ids[1:]) for example in flat(dataset))


def sides(data, out="unused", **flags):
    loaded = plan.load_data(small_settings(data, out, **flags))
    return [text_of(side, loaded.tokenizer) for side in (Joined(loaded.train), loaded.val)]


def shared(one, other, length=40):
    """How many stretches of the one are also in the other."""
    found = {other[n : n + length] for n in range(len(other))}
    pieces = one.split(END)
    return sum(p[n : n + length] in found for p in pieces for n in range(len(p) - length))


def notes(n, size=120, first=0):
    return {f"{number:03}.txt": words(size, number) for number in range(first, first + n)}


@pytest.mark.parametrize("seed", range(12))
def test_planted_copies_are_cut_and_little_else(seed, tmp_path, monkeypatch):
    rng = random.Random(seed)
    monkeypatch.setattr(copies, "CHUNK", rng.choice([2**12, 2**18]))
    held = [words(400, 1000 + n) for n in range(6)]
    own = [words(rng.randint(100, 2000), n) for n in range(12)]
    files = {f"own{n}.txt": text for n, text in enumerate(own)}
    for number in rng.sample(range(12), 4):
        start, length = rng.randint(0, 900), rng.randint(300, 1200)
        place = rng.randint(0, len(own[number]))
        copy = rng.choice(held)[start : start + length]
        files[f"own{number}.txt"] = own[number][:place] + copy + own[number][place:]
    files |= {"val.txt": "\n".join(held[:3]), "test.txt": "\n".join(held[3:])}
    files |= {"train.jsonl": json.dumps({"text": held[seed % 6]})}
    tokenizer = ["bytes", "bpe:500"][seed % 2]
    data = write(tmp_path / "in", files)
    if seed % 3 == 0:
        data, tokenizer = prepare(data, tmp_path / "prepared"), "bytes"
    trained, val = sides(data, tokenizer=tokenizer)
    assert val.replace(END, "") == files["val.txt"]
    assert not shared("\n".join(held), trained)
    assert len(trained.replace(END, "")) > sum(map(len, own)) - 4 * 200


@pytest.mark.parametrize("kind", ["export", "joined", "drafts", "versions", "repeated", "weights"])
def test_the_automatic_split_has_no_copy_in_training(kind, tmp_path, capsys):
    files, flags = notes(60), {}
    texts, data = list(files.values()), tmp_path / "in"
    if kind == "export":
        files["all.jsonl"] = "".join(json.dumps({"text": text}) + "\n" for text in texts)
    if kind == "joined":
        files["all.txt"] = "\n".join(texts)
    if kind == "drafts":
        files = {"v1.txt": "".join(texts[:20]), "v2.txt": "".join(texts)}
    if kind == "versions":
        files = {f"{v}-{name}": f"{files[name]} v{v}" for name in files for v in range(8)}
    if kind == "repeated":
        files = {"a.txt": "\n".join(random.Random(0).sample(texts * 8, 480))}
    write(data, files)
    if kind == "weights":
        data, flags = [data, write(tmp_path / "half", notes(30))], {"weights": [1, 1]}
    trained, val = sides(data, **flags)
    assert shared(val, trained) < 0.05 * len(val)
    assert "copies of held-out text" in capsys.readouterr().err
    assert shared(*sides(data, keep_copies=True, **flags)[::-1]) > 0.05 * len(val)


def test_boilerplate_stays(tmp_path, capsys):
    licence = words(150, 999)
    documents = {name: licence + text for name, text in notes(30, 300).items()}
    for files in documents, {"one.txt": "\n".join(documents.values())}:
        folder = write(tmp_path / str(len(files)), files)
        assert sides(folder) == sides(folder, keep_copies=True)
    assert "copies" not in capsys.readouterr().err.replace(str(tmp_path), "")


def test_a_row_or_a_short_document_is_a_copy_only_as_a_whole(tmp_path):
    def rows(answers):
        return [{"prompt": words(60), "completion": answer} for answer in answers]

    write_rows(tmp_path / "val.jsonl", rows(["<a>"]))
    write_rows(tmp_path / "test.jsonl", [*rows(["<b>"]), {"text": "Buy milk."}])
    write_rows(tmp_path / "train.jsonl", rows(["<a>", "<b>", "<c>"] * 9))
    write(tmp_path, {"1.txt": "Buy milk.\n", "2.txt": "Buy milk. And tea.", "3.txt": words(900)})
    trained, _ = sides(tmp_path, context=512)
    assert [trained.count(word) for word in ("<a>", "<b>", "<c>", "Buy milk.")] == [0, 0, 9, 1]


def test_token_files_are_trained_on_as_they_are(tmp_path):
    ids = np.array([*words(200).encode()], "<u2").tobytes()
    trained, val = sides(write(tmp_path, {"train.bin": ids, "val.bin": ids}))
    assert val.startswith(trained)


def test_folders_of_token_files_are_marked_by_their_names(tmp_path):
    texts = {"train/a.bin": "a" * 99, "val/a.bin": "b" * 20}
    write(tmp_path, {name: np.array([*t.encode()], "<u2").tobytes() for name, t in texts.items()})
    assert [*map(set, sides([tmp_path / "train", tmp_path / "val"]))] == [{"a"}, {"b"}]


def test_if_little_is_left_both_files_are_named(tmp_path):
    write(tmp_path, {"train.txt": words(900) + "More.", "val.txt": words(900)})
    with pytest.raises(UserError, match=r"train\.txt is a copy .*val\.txt; .*--keep-copies"):
        sides(tmp_path)


def test_a_test_file_that_cannot_be_read_stops_nothing(tmp_path, capsys):
    write(tmp_path / "in", {"train.txt": words(900), "test.jsonl": '{"prompt": "No answer"}'})
    assert sides(tmp_path / "in") == sides(prepare(tmp_path / "in", tmp_path / "prepared"))
    assert "cannot look for copies of" in capsys.readouterr().err


def test_a_learnt_tokenizer_sees_no_copy(tmp_path):
    train, val = words(900), words(300, 1).upper()
    write(tmp_path, {"train.txt": train, "val.txt": val, "input.txt": val + "\n"})
    tokenizer = plan.load_data(small_settings(tmp_path, tokenizer="bpe:400")).tokenizer
    assert tokenizer == Tokenizer.from_merges(learn_merges([train], 400 - 257))


def test_a_run_resumes_on_the_text_that_it_had(tmp_path):
    data = write(tmp_path / "in", notes(20) | {"test.txt": words(120, 3), "train.txt": "A line."})
    whole = run_training(data, tmp_path / "whole")
    interrupted_at(3, data, tmp_path / "run")
    assert_same_run(run_training(data, tmp_path / "run"), whole)

    uncut = run_training(data, tmp_path / "uncut", keep_copies=True)
    described = json.loads((uncut / "run.json").read_text())
    assert described["data"] != json.loads((whole / "run.json").read_text())["data"]
    del described["settings"]["keep_copies"]  # as the last release stored it
    write(uncut, {"run.json": json.dumps(described)})
    run_training(data, uncut, steps=7)


@pytest.fixture
def parent(tmp_path):
    """A run on notes, a book and a table; and the text that it was trained on."""
    data = write(tmp_path / "in", notes(100) | {"book.txt": words(5000, 500)})
    write_rows(data / "rows.jsonl", [{"text": words(20, 600 + n)} for n in range(100)])
    return run_training(data, tmp_path / "parent"), sides(data)[0]


@pytest.mark.parametrize("how", ["init", "branch"])
@pytest.mark.parametrize("change", ["some", "renamed", "grown", "edited", "more", "gone"])
def test_a_child_validates_only_on_what_its_parent_never_saw(how, change, parent, tmp_path):
    (run, seen), data = parent, tmp_path / "in"
    if change == "some":
        data = sorted(data.iterdir())[:20]
    if change == "renamed":
        data = write(tmp_path / "other", {f"my-{name}": text for name, text in notes(20).items()})
    if change == "grown":
        write(data, {"book.txt": words(5000, 500) + words(20_000, 501)})
        write_rows(data / "rows.jsonl", [{"text": words(20, 600 + n)} for n in range(150)])
    if change == "edited":
        write(data, {name: "Edited. " + text for name, text in notes(50).items()})
    if change == "more":
        write(data, notes(100, first=100))
    if change == "gone":
        shutil.rmtree(data)
        data = write(tmp_path / "new", notes(30, first=100))
    flags = {how: str(run), "steps": 8}
    trained, val = sides(data, tmp_path / "child", **flags)
    assert len(val) > 500 and not shared(val, seen) and not shared(val, trained)
    if change == "more":
        assert any(text in val for text in notes(100, first=100).values())

    child = run_training(data, tmp_path / "child", **flags)
    shutil.rmtree(run)
    assert text_of(plan.load_data(plan.make_settings(out=str(child))).val) == val


def test_what_a_grandparent_saw_is_not_validated_on(parent, tmp_path):
    other = write(tmp_path / "other", notes(30, first=100))
    child = run_training(other, tmp_path / "child", init=str(parent[0]))
    _, val = sides([other, tmp_path / "in/book.txt"], init=str(child))
    assert val and not shared(val, parent[1])


def test_with_nothing_unseen_a_child_asks_for_val(parent, tmp_path):
    run, seen = parent
    old = [tmp_path / "in" / name for name, text in notes(30).items() if text in seen]
    with pytest.raises(UserError, match="too little is left to validate on.*--val"):
        sides(old, init=str(run))
    with pytest.raises(UserError, match=f"was trained on .*{old[0].name}"):
        sides(old[1:], init=str(run), val=[str(old[0])])
    new = write(tmp_path, {"new.txt": words(99, 999)}) / "new.txt"
    assert sides(old, init=str(run), val=[str(new)])[1] == words(99, 999) + END


def test_a_child_on_the_same_data_has_its_parents_split(parent, tmp_path):
    assert sides(tmp_path / "in", init=str(parent[0])) == sides(tmp_path / "in")


@pytest.mark.parametrize("names", [("a.bin", "b.bin"), ("train_1.bin", "train_2.bin", "val.bin")])
def test_a_readme_and_a_new_shard_change_nothing(names, tmp_path, capsys):
    shards = {name: np.array([*words(99, name).encode()], "<u2").tobytes() for name in names}
    new = shards.pop(names[1])
    data = write(tmp_path / "in", shards)
    before = sides(data)
    interrupted_at(3, data, tmp_path / "run")
    write(data, {"README.md": words(900)})
    assert sides(data) == before
    write(data, {names[1]: new})
    run_training(data, tmp_path / "run")
    assert f"1 new files, such as {data / names[1]}" in capsys.readouterr().err


def test_a_shard_that_is_val_is_not_trained_on_also_in_a_stored_run(tmp_path):
    shards = {name: np.array([*words(99, name).encode()], "<u2").tobytes() for name in "ab"}
    data = write(tmp_path / "in", {f"{name}.bin": ids for name, ids in shards.items()})
    val = [str(data / "b.bin")]
    assert not shared(*sides(data, val=val))
    run = run_training(data, tmp_path / "run", val=val)
    record = json.loads((run / "files.json").read_text()) | {"without": val}
    record["parts"][0]["train"] = [[str(data), {str(data): "unmarked"}]]  # as it was once stored
    write(run, {"files.json": json.dumps(record)})
    run_training(data, run, val=val, steps=7)
