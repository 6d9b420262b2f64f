"""Nothing that is held out, or private, is trained on."""

import json
import os
import shutil
import subprocess

import numpy as np
import pytest
from helpers import (
    BYTES,
    assert_same_run,
    flat,
    opened,
    prepare,
    prose,
    run_training,
    saved,
    small_settings,
    words,
    write,
    write_rows,
)

import checkpoint
import eval_revisions
import plan
from bpe import learn_merges
from errors import UserError
from scoring.results import Results


def content(name, text):
    if name.endswith(".jsonl"):
        return json.dumps({"text": text})
    if name.endswith(".json"):
        return json.dumps([{"text": text}])
    return f"text\n{text}" if name.endswith((".csv", ".tsv")) else text


def texts(datasets):
    found = [BYTES.decode(e.ids[1:]) for dataset in datasets for e in flat(dataset)]
    return "".join(found)


def sides(data, **flags):
    """All the text that is trained on, and all that is validated on."""
    loaded = plan.load_data(small_settings(data, **flags))
    return texts(loaded.train), texts([loaded.val])


# Before a name: + is trained on, unless the automatic split takes it; ? is validated on; - neither.
LAYOUTS = [
    "+corpus.txt -test.txt",
    "+a.txt +b.txt +c.txt +d.txt +e.txt -Test.TXT ?valid.txt",
    "+train.en +train.de -test.en ?dev.en",
    "+corpus.jsonl ?valid.jsonl -test.jsonl -alpaca_test.json",
    "+wiki.train.raw ?wiki.valid.raw -wiki.test.raw +README.md",
    "+Stories-train.txt ?Stories-valid.txt",
    "+train/a.txt ?validation/a.txt -test/a.txt",
    "+train-clean-100/1/a.txt ?dev-clean/1/a.txt -test-other/1/a.txt",
    "+train.tsv ?dev.tsv -test.tsv +validated.tsv +other.tsv +notes.txt +more/rows.csv",
    "+train-00000-of-00001.jsonl -test-00000-of-00001.jsonl",
    "+train/a.py ?val/a.py -test/a.py",
    "+night-train.txt +driving-test.txt +test-drive.txt +contest.txt",
    "+train.py +eval.py +test_x.py +tests/a.py +test/b.py +dev/tool.py +dev.yml",
    "+a.py +b.py -requirements/dev.txt",
    "+corpus.txt -corpus_test.txt ?corpus.valid.txt -TestSet.jsonl -test_split/a.txt",
    "+train_5k.txt -test_1k.txt +dog_training_tips.csv +cat_tips.csv +medical_eval_train.jsonl",
    "+train_5000.txt -test_small.txt +contest.txt +medieval.txt +test_utils.py",
    "+train.en -newstest2014.en ?newsdev2013.en",
    "+eng.train -eng.testa -eng.testb",
    "+cooking_qa.jsonl +web_dev_qa.jsonl +unit_test_qa.jsonl",
    "+sft_train_50k.jsonl -sft_test_small.jsonl",
    "+wiki.train.jsonl ?wiki.valid.txt",
    "+prepare.py +corpus.txt ?corpus.valid.txt",
    "+SquadTrain.jsonl -SquadTest.jsonl",
    "+train.jsonl ?dev_v2.jsonl +prepare.py",
    "+training.md +blood-test-2024.md +the-train.txt +the-test-of-time.txt",
    "+train_big.txt -test_tiny.txt +driving.txt",
    "+training-log.txt +dev-diary.txt",
    "+train/pos/a.txt +train/neg/b.txt -test/pos/c.txt",
]


@pytest.mark.parametrize("how", ["folder", "glob", "prepared"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_names_mark_what_is_held_out(layout, how, tmp_path):
    roles = {word[1:]: word[0] for word in layout.split()}
    files = {name: f"({name}) " * (400 if roles[name] == "+" else 20) for name in roles}
    folder = write(tmp_path / "in", {name: content(name, text) for name, text in files.items()})
    deep = len({name.count("/") for name in roles}) == 1
    listed = [folder / name for name in roles] if deep else sorted(folder.iterdir())
    data = {"folder": folder, "glob": listed}.get(how)
    trained, val = sides(data or prepare(folder, tmp_path / "prepared"))
    for name, role in roles.items():
        is_trained, is_val = f"({name})" in trained, f"({name})" in val
        if role == "+":
            assert is_trained or is_val
            assert not is_val or "?" not in layout
        else:
            assert (is_trained, is_val) == (False, role == "?"), name


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl"])
def test_a_split_column_marks_rows(name, tmp_path):
    splits = ["train", "", "Valid", "test", "test_scaffolds"]
    rows = [{"SPLIT": split, "text": f"({split}) " * 20} for split in splits]
    lines = ["SPLIT,text", *(",".join(row.values()) for row in rows)]
    write(tmp_path, {name: "\n".join(lines if name == "a.csv" else map(json.dumps, rows))})
    for source in tmp_path, tmp_path / name:
        trained, val = sides(source)
        assert {*trained.split()} >= {"(train)", "()"} and "(Valid)" in val
        assert "test" not in trained + val and "Valid" not in trained and "train" not in val
        assert "(test_scaffolds)" in sides(f"{source}#test", val=[f"{source}#valid"])[0]


def test_a_split_column_may_be_missing_from_the_first_rows(tmp_path):
    rows = [{"text": words(9, n)} for n in range(50)] + [{"text": "(val)", "Split": "ｖａｌ"}]
    trained, val = sides(write_rows(tmp_path / "a.jsonl", rows))
    assert val == "(val)<|endoftext|>" and "(val)" not in trained


def test_what_is_named_alone_is_used_as_asked(tmp_path):
    write(tmp_path, {"test/test.txt": "(test) " * 40})
    for source in tmp_path / "test/test.txt", f"{tmp_path}#test":
        assert "(test)" in sides(source)[0]
    with pytest.raises(UserError, match="would keep 100% of the data out"):
        sides(tmp_path)


def test_val_is_not_trained_on_even_inside_data(tmp_path):
    write(tmp_path, {name: f"({name}) " * 40 for name in ("a.txt", "b.txt", "c/d.txt")})
    for data in tmp_path, sorted(tmp_path.iterdir()):
        for name, held in ("b.txt", "(b.txt)"), ("c", "(c/d.txt)"):
            trained, val = sides(data, val=[str(tmp_path / name)])
            assert held in val and held not in trained and "(a.txt)" in trained
    with pytest.raises(UserError, match="every source is held out"):
        sides(tmp_path, val=[str(tmp_path)])


def test_a_test_row_changes_no_weight_and_no_token(corpus, tmp_path):
    runs = []
    for word in "zebra ", "quokka and more ":
        folder = shutil.copytree(corpus, tmp_path / word / "data")
        rows = [{"prompt": "a", "completion": word * 50, "split": "test"}]
        write_rows(folder / "rows.jsonl", rows)
        write(folder, {"test.txt": word * 100})
        runs.append(run_training(folder, tmp_path / word / "run", tokenizer="bpe:280"))
    assert_same_run(*runs)
    assert checkpoint.tokenizer_of(str(runs[0])) == checkpoint.tokenizer_of(str(runs[1]))


def held_numbers(tmp_path, numbers, field):
    rows = [{"prompt": "", field: f"<{number:03}>"} for number in numbers]
    trained, val = sides(write_rows(tmp_path / "a.jsonl", rows))
    held = {number for number in numbers if f"<{number:03}>" in val}
    assert not any(f"<{number:03}>" in trained for number in held)
    return held


@pytest.mark.parametrize("field", ["text", "completion"])
def test_the_automatic_split_follows_content(field, tmp_path):
    held = held_numbers(tmp_path, range(100), field)
    assert 5 <= len(held) <= 10
    assert held_numbers(tmp_path, [*range(100)][::-1] * 3, field) == held
    for gone in min(held), *sorted(set(range(100)) - held)[:3]:
        assert len(held_numbers(tmp_path, [n for n in range(100) if n != gone], field) - held) <= 1
    assert len(held_numbers(tmp_path, range(9), field)) == 1


def test_at_most_2000_are_held_out(tmp_path):
    rows = [{"prompt": "", "completion": str(number)} for number in range(25_000)]
    assert len(plan.load_data(small_settings(write_rows(tmp_path / "a.jsonl", rows))).val) == 2000


@pytest.mark.parametrize("n_documents", [1, 5, 40])
def test_a_learnt_tokenizer_sees_no_held_out_text(n_documents, tmp_path):
    write(tmp_path, {f"{n}.txt": words(8000 // n_documents, n) for n in range(n_documents)})
    data = plan.load_data(small_settings(tmp_path, tokenizer="bpe:600"))
    train, _ = opened(tmp_path, data.tokenizer).split()
    parts = [data.tokenizer.decode(np.asarray(part)) for part in train.text.parts]
    trained = [text for part in parts for text in part.split("<|endoftext|>")]
    assert list(data.tokenizer.merges) == learn_merges(trained, 600 - 257)
    whole = [path.read_text() for path in sorted(tmp_path.glob("*.txt"))]
    assert list(data.tokenizer.merges) != learn_merges(whole, 600 - 257)


def test_a_word_that_occurs_once_is_no_token(tmp_path):
    write(tmp_path, {"a.txt": "Xq7#Zk " + prose(300)})
    tokenizer = plan.load_data(small_settings(tmp_path, tokenizer="bpe:999")).tokenizer
    assert len(tokenizer.encode("Xq7#Zk")) == 6


PRIVATE = ["id_rsa", "prod.env", "keys/server.KEY", "credentials.json", "a/client_secret_1.json"]
PRIVATE += ["me_accessKeys.csv", "hf_token.txt", "server.key.old", "deploy_key", "secrets/db.txt"]


def test_keys_and_credentials_stay_out_unless_named_alone(tmp_path):
    write(tmp_path, dict.fromkeys((".netrc", "id_ed25519"), "(secret) " * 40))
    folder = write(tmp_path / "in", {name: f"(secret) {name} " * 40 for name in PRIVATE})
    write(folder, {"secrets.py": "(code) " * 40, "monkey.txt": "(prose) " * 40})
    os.symlink(tmp_path / ".netrc", folder / "notes.txt")
    os.symlink(tmp_path / "id_ed25519", folder / "more.txt")
    os.symlink("loop", tmp_path / "in/a/loop")
    for data in folder, sorted(folder.iterdir()):
        read = "".join(sides(data))
        assert "(code)" in read and "(prose)" in read and "(secret)" not in read
    assert "(secret)" in sides(folder / "prod.env")[0]


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_what_git_ignores_stays_out(tmp_path):
    files = {"a.txt": "(kept) ", "data/b.txt": "(data) ", "sub/é local.py": "(local) "}
    repository = write(tmp_path / "project", {name: text * 40 for name, text in files.items()})
    write(repository, {".gitignore": "data/\n*local.py\n"})
    subprocess.run(["git", "init", "-q"], cwd=repository, check=True)
    for data in repository, tmp_path, sorted(repository.glob("[!.]*")):
        assert {*sides(data)[0].split()[:-1]} == {"(kept)"}
    assert "(data)" in sides(repository / "data")[0]
    (repository / ".git/HEAD").unlink()
    with pytest.raises(UserError, match="git cannot say"):
        sides(repository)


def test_a_prepared_folder_that_is_not_whole_is_refused(tmp_path):
    write(tmp_path / "in", {"train.txt": prose(90), "val.txt": prose(30)})
    folder = prepare(tmp_path / "in", tmp_path / "prepared")
    meta = json.loads((folder / "prepared.json").read_text())
    fewer = meta | {"counts": meta["counts"] | {"tokens": 99}}
    write(folder, {"prepared.json": json.dumps(fewer)})
    with pytest.raises(UserError, match="damaged or not whole"):
        sides(folder)
    write(folder, {"prepared.json": json.dumps(meta)})
    shutil.rmtree(folder / "val")
    with pytest.raises(UserError, match="has lost its val/"):
        sides(folder)


def test_marks_hold_beside_code_through_links_and_under_other_flags(tmp_path):
    files = {name: f"({name}) " * 40 for name in ("a.txt", "b.txt", "c.txt", "test/d.txt")}
    write(tmp_path, files | {"test/download.sh": "curl", "e.txt": prose(900)})
    trained, _ = sides(tmp_path, val=[str(tmp_path / "c.txt")], skip_documents=1)
    assert "(b.txt)" in trained and "c.txt" not in trained and "d.txt" not in trained

    rows = [{"text": f"({split}) " * 20, "split": split} for split in ("train", "val", "test")]
    trained, val = sides(write_rows(tmp_path / "test_cases.jsonl", rows))
    assert "(val)" in val and {*trained.split()[:-1]} == {"(train)"}


def test_scoring_takes_the_test_split(tmp_path):
    saved(tmp_path / "model")
    write(tmp_path / "text", {"train.txt": "a" * 90, "valid.txt": "b" * 50, "test.txt": "c" * 20})
    for name, n in ("train", 90), ("test", 21):
        write(tmp_path / "bins", {f"{name}.bin": np.full(n, 99, "<u2").tobytes()})
    for number, data in enumerate([["text"], ["text/train.txt", "text/test.txt"], ["bins"]]):
        words = [tmp_path / "model", "--out", out := tmp_path / f"{number}.json", "--data"]
        eval_revisions.main(list(map(str, [*words, *(tmp_path / name for name in data)])))
        assert [record["bytes"] for record in Results(out).stored] == [20]


def test_a_layout_holds_for_sources_of_any_depth_but_a_home_folder_marks_nothing(tmp_path):
    names = "g/train/a.txt", "g/test/b.txt", "g/README.md", "dev/work/c.txt"
    write(tmp_path, {name: f"({name}) " * 40 for name in names})
    read = "".join(sides([tmp_path / name for name in names]))
    assert [name in read for name in names] == [True, False, True, True]


def test_a_split_that_is_given_as_val_leaves_the_training_data(tmp_path):
    folder = write(tmp_path / "in", {"a.txt": words(900), "sub/b.txt": words(300, 1)})
    prepared = prepare(folder, tmp_path / "prepared")
    for data, val in (folder, f"{folder}/sub#train"), (prepared, f"{prepared}#val"):
        trained, held = sides(data, val=[val])
        assert not any(line in trained for line in held.split("\n") if len(line) > 30)
