"""Molecules that come with their embeddings: `datasets` shards of ids, and tables of SMILES."""

import json
import os
import shutil
import signal
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from helpers import (
    BYTES,
    arguments,
    column,
    finish,
    flat,
    opened,
    start,
    wait_for,
    write,
    write_rows,
)

import plan
from config import make_settings
from errors import UserError
from formats import store
from formats.vocabulary import load_tokenizer, save_tokenizer
from recipes.molecules import __main__ as molecules
from recipes.molecules import chemistry
from tokenizer import Tokenizer

pytest.importorskip("rdkit")
datasets = pytest.importorskip("datasets")
# The first two are not spelled as RDKit would spell them.
FEW = ["OCC", "NCC", "c1ccccc1", "CC(=O)[O-]", "CCCl", "CCBr", "CCCC", "COC"]
TINY = dict(n_layer=1, n_head=2, n_embd=32, context=24, batch_size=8, slots=2, device="cpu")
HIDDEN = "encoder_hidden_states"


def vector(smiles):
    return np.random.default_rng(list(smiles.encode())).normal(size=8).astype("f2").tolist()


def with_ids(smiles, **fields):
    return {"input_ids": [256, *smiles.encode(), 256], HIDDEN: vector(smiles)} | fields


def with_smiles(smiles):
    return {"smiles": smiles, HIDDEN: vector(smiles)}


def shard(path, table):
    datasets.Dataset.from_list(list(table)).save_to_disk(path)
    return path


def prepare(*words):
    molecules.prepare([*map(str, words), "--out", "data"])


def stored(folder="data"):
    folder = Path(folder)
    tokenizer = load_tokenizer(folder)
    examples = flat(store.Corpus.open(folder, tokenizer).rows)
    assert all((e.ids[0], e.ids[-1]) == (tokenizer.start, tokenizer.end) for e in examples)
    return [(tokenizer.decode(e.ids[1:-1]), e.condition[0].tolist()) for e in examples]


def expected(smiles):
    return [(text, vector(text)) for text in smiles]


def scores(capsys, run, data, *words):
    molecules.score([str(run), "--data", str(data), *words])
    return json.loads(capsys.readouterr().out)


def test_shards_go_from_prepare_to_a_score(tmp_path, capsys):
    shards = [shard(tmp_path / f"{n}.hf", map(with_ids, FEW[n::2])) for n in range(2)]
    prepare(*shards, "--tokenizer", "bytes")
    assert stored() == expected(FEW[::2] + FEW[1::2])
    flags = dict(data="data", val=["data", "data"], out="run", steps=120, eval_every=60)
    molecules.train([*arguments(TINY | flags), "--keep-copies"])
    exact = column(Path("run"), "exact")
    assert len(exact) == 2 and exact[-1] == 1
    perfect = {"validity": 1, "exact": 1, "tanimoto": 1}
    found = scores(capsys, "run/step-000120", "data")
    assert found.items() >= (perfect | {"molecules": 2 * 8}).items()  # its --val
    shutil.rmtree("data")  # or these molecules would be known as trained on
    found = scores(capsys, "run/step-000120", shards[0], "--limit", "3")
    assert found == perfect | {"molecules": 3, "token_accuracy": 1}


def test_train_takes_shards_whose_ids_tokenizer_or_init_explains(tmp_path, capsys):
    shard(tmp_path / "in/train.hf", map(with_ids, FEW))
    shard(tmp_path / "in/val.hf", map(with_ids, FEW[:2]))
    words = arguments(TINY | dict(data=tmp_path / "in", steps=2))
    with pytest.raises(UserError, match="--tokenizer.*--init"):
        molecules.train([*words, "--out", "none"])
    molecules.train([*words, "--tokenizer", "bytes", "--out", "first"])
    assert "skipped 2 molecules that are also in the validation" in capsys.readouterr().err
    assert len(plan.load_data(make_settings(out="first")).train[0]) == 6  # as other commands see it
    molecules.train(["--out", "first", "--steps", "3"])
    shutil.rmtree(make_settings(out="first").data[0])
    molecules.train([*words, "--tokenizer", "bytes", "--out", "first", "--steps", "4"])
    assert "resuming first at step 3" in capsys.readouterr().err
    molecules.train([*words, "--init", "first", "--out", "second"])
    assert len(column(Path("second"), "exact")) == 2  # before the first step, and after the last
    assert scores(capsys, "second", tmp_path / "in")["molecules"] == 2


def test_a_table_of_smiles_keeps_its_embeddings(tmp_path, capsys):
    smiles = ["C" * a + "O" + "C" * b + "N" for a in range(1, 6) for b in range(2, 8)]
    path = write_rows(tmp_path / "embedded.jsonl", [*map(with_smiles, ["junk!", *smiles, "NCCOC"])])
    prepare(path)
    assert stored() == [(chemistry.canonical(text), vector(text)) for text in smiles]
    molecules.train(arguments(TINY | dict(data="data", out="run", steps=2)))
    assert scores(capsys, "run", path) == scores(capsys, "run", "data")  # the three held out
    others = write_rows(
        tmp_path / "others.jsonl", map(with_smiles, [*smiles, *("C" * n for n in range(1, 41))])
    )
    assert scores(capsys, "run", others)["molecules"] == 3 + 40
    with pytest.raises(UserError, match="does not say how to embed"):
        molecules.generate(["run", "--smiles", "CCO"])


def test_given_embeddings_are_not_mixed_with_others(tmp_path):
    given = write_rows(tmp_path / "a.jsonl", [with_smiles("CCO"), {"smiles": "CCN"}])
    with pytest.raises(UserError, match="line 2 has no encoder_hidden_states"):
        prepare(given)
    write_rows(given, map(with_smiles, ["CCO", "CCN"]))
    (tmp_path / "b.smi").write_text("CCC")
    with pytest.raises(UserError, match="b.smi.*no encoder_hidden_states"):
        prepare(given, tmp_path / "b.smi")
    prepare(given, tmp_path / "b.smi", "--rename", f"{HIDDEN}=unused")
    assert [len(embedding) for _, embedding in stored()] == [2048] * 3


def test_ids_lose_their_padding_and_get_a_start_and_an_end(tmp_path):
    tokenizer = BYTES.with_tokens(["<pad>"])
    save_tokenizer(replace(tokenizer, roles=(("pad", 257),)), tmp_path)
    table = [with_ids("CCO", input_ids=[*b"CCO"]), with_ids("CN", input_ids=[*b"CN", 256, 257])]
    prepare(shard(tmp_path / "a.hf", table), "--tokenizer", tmp_path)
    assert stored() == expected(["CCO", "CN"])


def test_a_row_that_spells_no_molecule_is_a_miss():
    assert molecules.judge("CCO", "C(") == {"validity": 1, "exact": 0, "tanimoto": 0}


def test_a_limit_samples_all_shards(tmp_path):
    path = shard(tmp_path / "a.hf", (with_ids("C" * n) for n in range(1, 101)))
    prepare(path, "--tokenizer", "bytes", "--limit", 20)
    assert len(stored()) == 20 and 30 < np.mean([len(text) for text, _ in stored()]) < 70


@pytest.mark.parametrize(
    "fields, message",
    [
        ({"input_ids": [67, 999]}, "row 71 has the id 999"),
        ({"input_ids": [67, -1]}, "row 71: input_ids should be"),
        ({HIDDEN: [1.0] * 7}, "row 71 has a condition of width 7"),
        ({HIDDEN: [1e9] * 8}, "row 71: encoder_hidden_states holds a NaN"),
        ({HIDDEN: None}, "row 71 needs both"),
    ],
)
def test_a_bad_row_of_a_shard_is_named(fields, message, tmp_path):
    path = shard(tmp_path / "a.hf", [*[with_ids("CC")] * 70, with_ids("CC", **fields)])
    with pytest.raises(UserError, match=message):
        prepare(path, "--tokenizer", "bytes")
    assert not os.listdir()


def test_ids_need_the_tokenizer_that_made_them(tmp_path):
    path = shard(tmp_path / "a.hf", map(with_ids, FEW))
    with pytest.raises(UserError, match="--tokenizer"):
        prepare(path)
    other = Tokenizer((*BYTES.tokens[1:256], b"\0", BYTES.tokens[256]), (), 256, 256, BYTES.control)
    save_tokenizer(other, tmp_path)
    with pytest.raises(UserError, match="spell no molecules"):
        prepare(path, "--tokenizer", tmp_path)


@pytest.mark.parametrize("row", [with_ids, with_smiles, lambda smiles: {"smiles": smiles}])
def test_a_molecule_on_both_sides_stays_held_out(row, tmp_path):
    shard(tmp_path / "in/train.hf", map(row, ["CCO", "CCN", "CCC", "CCCl"]))
    shard(tmp_path / "in/val.hf", map(row, ["OCC", "CCC", "CCBr"]))
    prepare(tmp_path / "in", "--tokenizer", "bytes")
    assert [text for text, _ in stored()] == ["CCN", "CCCl"]
    assert len(stored("data/val")) == 3
    assert Path("data/skipped.tsv").read_text().count("also in the validation") == 2


def test_a_test_molecule_is_not_trained_on_from_another_file(tmp_path):
    files = {"train.csv": "CCO\nCCN", "all.csv": "CCO\nCCN\nCCC\nCCCl", "test.csv": "ClCC"}
    prepare(write(tmp_path, {name: f"smiles\n{text}" for name, text in files.items()}))
    assert [text for text, _ in stored()] == ["CCO", "CCN", "CCC"]


def test_validation_files_cannot_take_every_molecule(tmp_path):
    for name in "train", "val":
        (tmp_path / f"{name}.smi").write_text("CCO\nCCN")
    with pytest.raises(UserError, match="no molecule is left"):
        prepare(tmp_path)


def test_the_size_is_said_before_the_copy(tmp_path, capsys, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    path = shard(tmp_path / "a.hf", [with_ids("CCO", **{HIDDEN: [0.5] * 768})] * 1000)
    monkeypatch.setattr(store.Writer, "add_rows", interrupt)
    with pytest.raises(KeyboardInterrupt):
        prepare(path, "--tokenizer", "bytes")
    assert "1,000 rows, about 1.58 MB" in capsys.readouterr().err and not os.listdir()


LAYOUTS = {
    "vectors": lambda n, row: row,
    "matrices": lambda n, row: row | {HIDDEN: [row[HIDDEN]] * 2},
    "padded": lambda n, row: row | {"attention_mask": [1] * (n + 2) + [0]},
    "uneven": lambda n, row: row | {HIDDEN: [row[HIDDEN]] * (1 + n % 3)},
    "labels": lambda n, row: row | {"labels": [-100, -100, *row["input_ids"][2:]]},
    "short": lambda n, row: row | {"input_ids": row["input_ids"][: n % 5]},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_arrow_tables_give_the_bytes_that_json_gives(layout, tmp_path):
    table = [LAYOUTS[layout](n, with_ids("C" * (n + 1))) for n in range(150)]
    slow = opened(write_rows(tmp_path / "a.jsonl", table))
    datasets.Dataset.from_list(table).to_parquet(tmp_path / "a.parquet")
    for path in shard(tmp_path / "a.hf", table), tmp_path / "a.parquet":
        fast = opened(path)
        assert fast.fingerprint == slow.fingerprint
        np.testing.assert_array_equal(fast.hashes[1], slow.hashes[1])


def test_float32_is_rounded_as_single_rows_are(tmp_path):
    halves = np.arange(0x7BFF, dtype=np.uint16).view("f2").astype("f4")
    ties = (halves[:-1] + halves[1:]) / 2
    table = {"input_ids": [[1, 2]] * 2, HIDDEN: [ties, -np.nextafter(ties, 0)]}
    datasets.Dataset.from_dict(table).save_to_disk(tmp_path / "a.hf")
    found = np.asarray(opened(tmp_path / "a.hf").rows.conditions)
    assert found.tobytes() == np.array(table[HIDDEN], float).astype("f2").tobytes()


STALLED = """
import pathlib, sys, time
from formats.store import Writer
from recipes.molecules.__main__ import main, run_command
sign = pathlib.Path(sys.argv[2]).with_name("stalled")
Writer.finish = lambda *_, **__: (sign.touch(), time.sleep(99))
run_command(main)
"""


@pytest.mark.skipif(os.name == "nt", reason="Windows has no such signals")
@pytest.mark.parametrize("name", ["SIGTERM", "SIGKILL"])
def test_a_copy_that_is_ended_leaves_no_draft(name, tmp_path):
    (path := tmp_path / "a.smi").write_text("CCO\nCCN")
    process = start("-c", STALLED, "prepare", path, "--out", "data")
    wait_for((tmp_path / "stalled").exists, process)
    process.send_signal(getattr(signal, name))
    if name == "SIGTERM":
        finish(process, 130)
        assert not os.listdir()
    else:  # no process can answer this one, so the next `prepare` clears up, whatever its flags
        finish(process, -9)
        prepare(path, "--fragments", 0)
        assert os.listdir() == ["data"]
