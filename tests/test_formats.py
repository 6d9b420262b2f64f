"""What format version 1 stored must open in every later version.

format-1/ is never made anew. It holds two prepared corpora (text with completions; rows with
conditions), a run on each (Muon with a curriculum; AdamW with experts), and their results.json;
and for each recipe a prepared folder and a run on it. t5/ is the music run's encoder.
"""

import importlib
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT, assert_same_run, flat, prose

import checkpoint
import eval_revisions
import train
from core.vocabulary import load_tokenizer
from errors import UserError
from ingest.store import Corpus

STORED = ROOT / "tests" / "format-1"
SHAPE = "--n-layer 1 --n-head 2 --n-embd 8 --n-inner 8 --context 16 --batch-size 4 --steps 4"
COMMON = f"{SHAPE} --eval-every 2 --log-every 1 --device cpu"
COMMANDS = {
    "run": f"--data corpus --out run {COMMON} --curriculum hybrid --difficulty loss",
    "experts": f"--data conditions --out experts {COMMON} --experts 3 --slots 2 --optimizer adamw",
}
RECIPES = {  # the library that each needs, and its own flags
    "molecules": ("rdkit", "--context 16 --slots 1"),
    "music": ("miditok", "--context 48 --encoder t5"),
    "speech": ("soundfile", "--context 32 --list-size 2"),
}


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "copy"))


def test_the_corpora_open_whole():
    tokenizer = load_tokenizer(Path("corpus"))
    corpus = Corpus.open(Path("corpus"), tokenizer)
    text = tokenizer.decode(np.concatenate(corpus.text.parts))
    assert text.split("<|endoftext|>") == ["", *(prose(25, n) for n in range(12)), ""]
    assert len(corpus.rows) == 12 and tokenizer.encode("<|x|>") == [265]

    rows = flat(Corpus.open(Path("conditions"), load_tokenizer(Path("conditions"))).rows)
    assert len(rows) == 12
    for n, row in enumerate(rows):
        assert bytes(row.ids[1:-1].tolist()).decode() == prose(2, n)
        assert row.condition.tolist() == [[n / 8, 1 - n / 8, n % 2]]


@pytest.mark.parametrize("run", COMMANDS)
def test_a_run_resumes_to_the_weights_that_it_reached_then(run, capsys):
    shutil.rmtree(f"{run}/step-000004")
    train.main(COMMANDS[run].split())
    assert f"resuming {run} at step 2" in capsys.readouterr().err
    assert_same_run(Path(run), STORED / run, 1e-4)


def test_out_alone_resumes_a_run_whose_data_has_moved():
    shutil.rmtree("run/step-000004")
    train.main(["--out", "run", "--data", "corpus"])
    assert_same_run(Path("run"), STORED / "run", 1e-4)


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipes_run_resumes_on_its_prepared_folder_and_is_scored(name, capsys):
    library, flags = RECIPES[name]
    pytest.importorskip(library)
    recipe = importlib.import_module(f"recipes.{name}.__main__")
    recipe.main(f"score {name} --data {name}-data --device cpu".split())
    scored = json.loads(capsys.readouterr().out)
    assert scored[{"music": "pieces", "speech": "utterances"}.get(name, name)] == 1
    shutil.rmtree(f"{name}/step-000004")
    recipe.main(f"train --data {name}-data --out {name} {COMMON} --n-embd 4 {flags}".split())
    assert f"resuming {name} at step 2" in capsys.readouterr().err
    one_vector = ["h.0.crossattention.q_attn.weight"] * (name == "molecules")  # nothing to choose
    assert_same_run(Path(name), STORED / name, 1e-4, idle=one_vector)
    recipe.main(f"train --out {name} --steps 5".split())
    assert f"resuming {name} at step 4" in capsys.readouterr().err


def test_checkpoints_score_as_recorded_and_results_are_reused(capsys):
    eval_revisions.main([*COMMANDS, "--device", "cpu", "--out", "anew.json"])
    stored, anew = (json.loads(Path(name).read_text()) for name in ("results.json", "anew.json"))
    for run in COMMANDS:
        assert list(stored[run]["validation"]) == ["2", "4"]
        for step, record in stored[run]["validation"].items():
            assert anew[run]["validation"][step]["loss"] == pytest.approx(record["loss"], rel=1e-5)
    capsys.readouterr()
    eval_revisions.main([*COMMANDS, "--device", "cpu"])
    assert "loss" not in capsys.readouterr().err
    assert json.loads(Path("results.json").read_text()) == stored


@pytest.mark.parametrize(
    "pattern, use",
    [
        ("corpus/prepared.json", lambda: train.main(COMMANDS["run"].split())),
        ("run/run.json", lambda: train.main(COMMANDS["run"].split())),
        ("run/step-000004/flatgpt.json", lambda: train.main(COMMANDS["run"].split())),
        ("run/*/flatgpt.json", lambda: checkpoint.load("run")),
        ("results.json", lambda: eval_revisions.main(["run"])),
    ],
)
def test_a_newer_format_is_refused_and_left_as_it_is(pattern, use):
    for path in Path().glob(pattern):
        path.write_text(path.read_text().replace('"format": 1', '"format": 2'))

    def contents():
        return {p: p.read_bytes() for p in Path().rglob("*.json*")}

    before = contents()
    with pytest.raises(UserError, match="has format 2"):
        use()
    assert contents() == before
