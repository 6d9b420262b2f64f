"""What earlier releases stored must open in every later one. These folders are never made anew.

format-1/ holds two prepared corpora (text with completions; rows with conditions), a run on each
(Muon with a curriculum; AdamW with experts), their results.json, and a run on part of a token file;
and for each recipe a prepared folder and a run on it. t5/ is the music runs' encoder.

format-2/ holds runs on files (text with a learnt tokenizer; conversations), a branch, a run of each
recipe, results.json, and in written.json what the speech and music models wrote at the time.

format-3/ holds runs on files (notes; one document, with dropout; completions, with experts and
Muon; a curriculum by loss, saved in the middle of a stage), a prepared corpus, results.json, and
for conditions and for each recipe a prepared folder and a run on it.

format-4/ holds runs on notes, on completions (with experts) and on a prepared corpus, each with its
files.json; results.json; and two runs of edited models.
"""

import importlib
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import (
    ROOT,
    assert_same_run,
    column,
    documents,
    flat,
    opened,
    prose,
    write_rows,
)

import checkpoint
import eval_revisions
import model
import train
from errors import UserError
from formats import migrate
from formats.run_files import read_metrics
from formats.store import Corpus
from formats.vocabulary import load_tokenizer

LIBRARIES = {"molecules": "rdkit", "music": "miditok", "speech": "soundfile"}
STORED = ROOT / "tests"


@pytest.fixture
def enter(tmp_path, monkeypatch):
    def enter(version):
        folder = shutil.copytree(STORED / f"format-{version}", tmp_path / "copy")
        for name in "t5", "molecules-data", "music-data":
            if not (folder / name).exists():
                shutil.copytree(STORED / "format-1" / name, folder / name)
        monkeypatch.chdir(folder)

    return enter


def command(run):
    """The `main` of whatever trained a run, and the words before its flags."""
    if (name := run.partition("-")[0]) not in LIBRARIES:
        return train.main, []
    pytest.importorskip(LIBRARIES[name])
    return importlib.import_module(f"recipes.{name}.__main__").main, ["train"]


def drop_the_validation_where_its_curriculum_ends():
    """Format 2's run did not validate there, so its stored log has nothing to compare that with."""
    log = read_metrics(Path("run"))
    [ending] = [metrics for metrics in log if metrics["step"] == 3]
    assert ending.pop("val_loss") > 0
    write_rows(Path("run/metrics.jsonl"), log)


def test_the_corpora_open_whole(enter):
    enter(1)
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


@pytest.mark.parametrize(
    "version, run, as_it_was",  # else today's behaviour differs, in a curriculum or a recipe's rows
    [
        *[(1, run, True) for run in ("experts", "capped", "molecules")],
        *[(1, run, False) for run in ("run", "music", "speech")],
        *[(2, run, True) for run in ("run", "experts", "branch", "molecules")],
        *[(2, run, False) for run in ("music", "speech", "speech-unpacked")],
        *[(3, run, True) for run in ("run", "book", "experts", "curriculum", "condition")],
        *[(3, run, True) for run in LIBRARIES],
        *[(4, run, True) for run in ("run", "experts", "prepared")],
    ],
)
def test_a_run_goes_on_with_its_optimizer_and_its_data(version, run, as_it_was, enter, capsys):
    enter(version)
    (main, verb), stored = command(run), STORED / f"format-{version}" / run
    first, last = checkpoint.checkpoints(Path(run))
    shutil.rmtree(f"{run}/step-{last:06}")
    unstored = ["--list-size", "2"] * ((version, run) == (1, "speech"))
    main([*verb, "--out", run, "--precision", "fp32", *unstored])
    err = capsys.readouterr().err
    assert f"resuming {run} at step {first}" in err
    assert err.count("under today's behaviour") == (version < 3)
    if (version, run) == (2, "run"):
        drop_the_validation_where_its_curriculum_ends()
    assert column(Path(run), "lr") == column(stored, "lr")
    if as_it_was:
        assert_same_run(Path(run), stored, 1e-4)
    main([*verb, "--out", run, "--steps", str(last + 1)])  # and again, now in today's format
    err = capsys.readouterr().err
    assert f"at step {last}" in err and "today's behaviour" not in err


def test_the_command_that_began_a_run_resumes_it(enter, capsys):
    enter(2)
    shape = "--n-layer 1 --n-head 2 --n-embd 8 --n-inner 8 --batch-size 4 --context 16"
    own = "--tokenizer bpe:264 --curriculum hybrid --difficulty loss --extra-epochs 0.1 --steps 3"
    shutil.rmtree("run/step-000005")
    train.main(f"--data notes --out run {shape} {own}".split())
    drop_the_validation_where_its_curriculum_ends()
    assert_same_run(Path("run"), STORED / "format-2/run", 1e-4)


@pytest.mark.parametrize("version", [1, 3])
@pytest.mark.parametrize("name", LIBRARIES)
def test_a_recipes_model_is_scored_on_its_prepared_folder(name, version, enter, capsys):
    enter(version)
    command(name)[0](f"score {name} --data {name}-data --device cpu".split())
    scored = json.loads(capsys.readouterr().out)
    assert scored[{"music": "pieces", "speech": "utterances"}.get(name, name)] == 1


WRITTEN = json.loads((STORED / "format-2/written.json").read_text("utf-8"))


def test_speech_models_transcribe_as_they_did(enter, capsys):
    enter(2)
    for words, written in WRITTEN["speech"].items():
        # Only this task favoured the listed words unasked, since it cannot read a list.
        favoured = "unpacked" in words and "--entities" in words
        command("speech")[0]([*words.split(), "--favour" if favoured else "--no-favour"])
        assert capsys.readouterr().out == written


@pytest.mark.parametrize("version", [1, 2])
def test_music_models_compose_as_they_did(version, enter):
    enter(version)
    words = ["--caption", "A slow tune. It is in 3/4 time.", "--bars", "2", "--device", "cpu"]
    command("music")[0](["generate", "music/step-000004", *words])
    tracks = pytest.importorskip("symusic").Score("music.mid").tracks
    notes = [[track.program, note.time, note.pitch] for track in tracks for note in track.notes]
    assert notes == WRITTEN["music"][f"format-{version}"]


@pytest.mark.parametrize(
    "version, words",
    [
        (1, "run experts"),
        (2, "run/step-000002"),
        (3, "book"),
        (4, "run"),
        (4, "experts"),
        (4, "prepared"),
        (3, "experts/step-000002 --data notes"),
    ],
)
def test_results_are_reused_and_checkpoints_score_as_recorded(version, words, enter, capsys):
    enter(version)
    stored = json.loads(Path("results.json").read_text())
    eval_revisions.main([*words.split(), "--device", "cpu"])
    assert "loss" not in capsys.readouterr().err
    assert json.loads(Path("results.json").read_text()) == stored
    eval_revisions.main([*words.split(), "--device", "cpu", "--out", "anew.json"])
    for name, sets in json.loads(Path("anew.json").read_text()).items():
        [(text, records)] = sets.items()
        for step, record in records.items():
            assert record["loss"] == pytest.approx(stored[name][text][step]["loss"], rel=1e-5)


@pytest.mark.parametrize("run", ["run", "experts"])
def test_a_stored_answer_still_notices_an_edit(run, enter, monkeypatch):
    enter(2)
    checkpoint.load(run)
    monkeypatch.setattr(model, "attention", lambda q, k, v, mask, dropout: v)
    with pytest.raises(UserError, match="--allow-changed-code"):
        checkpoint.load(run)


def test_a_routers_tie_never_refuses_a_stored_answer(enter):
    enter(2)
    loaded = checkpoint.load("experts")
    stored = checkpoint.read_info(loaded.folder)["probe"]
    router = loaded.model.h[0].mlp.router.weight.data
    router.neg_()  # other experts, and by a clear margin
    assert not migrate.probe_agrees(loaded.model, stored)
    router.zero_()
    assert migrate.probe_agrees(loaded.model, stored)


@pytest.mark.parametrize(
    "pattern, use",
    [
        ("corpus/prepared.json", lambda: train.main(["--out", "run"])),
        ("run/run.json", lambda: train.main(["--out", "run"])),
        ("run/step-000004/flatgpt.json", lambda: train.main(["--out", "run"])),
        ("run/*/flatgpt.json", lambda: checkpoint.load("run")),
        ("results.json", lambda: eval_revisions.main(["run"])),
    ],
)
def test_a_newer_format_is_refused_and_left_as_it_is(pattern, use, enter):
    enter(1)
    for path in Path().glob(pattern):
        path.write_text(path.read_text().replace('"format": 1', '"format": 9'))

    def contents():
        return {p: p.read_bytes() for p in Path().rglob("*.json*")}

    before = contents()
    with pytest.raises(UserError, match="has format 9"):
        use()
    assert contents() == before


def test_a_stored_folder_keeps_its_split(enter):
    enter(3)
    tokenizer = load_tokenizer(Path("corpus"))
    _, val = Corpus.open(Path("corpus"), tokenizer).split()
    _, anew = opened("notes").split(["by_document"])
    assert len(documents(val)) == 1 and documents(val) == documents(anew)
