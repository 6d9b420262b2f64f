"""The molecules recipe: its scores, and its commands from end to end."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import arguments, column, finish, flat, start

import checkpoint
from errors import UserError
from formats.store import Corpus
from formats.vocabulary import load_tokenizer
from recipes.molecules import __main__ as molecules
from recipes.molecules import chemistry
from recipes.molecules.chemistry import judge
from recipes.work import in_workers
from support.console import Skipped

Chem = pytest.importorskip("rdkit.Chem")
FEW = ["CCO", "CCN", "c1ccccc1", "CC(=O)[O-]", "C[C@H](N)O", "C[C@@H](N)O", "CCCl", "OC=O"]
TINY = dict(n_layer=1, n_head=2, n_embd=32, context=24, batch_size=8, slots=2, device="cpu")


def prepared(folder, *flags, smiles=FEW):
    folder.mkdir(exist_ok=True)
    (folder / "in.smi").write_text("\n".join(smiles))
    molecules.prepare([str(folder / "in.smi"), "--out", str(folder / "data"), *map(str, flags)])
    return folder / "data"


def stored(data):
    tokenizer = load_tokenizer(data)
    examples = flat(Corpus.open(data, tokenizer).rows)
    return {tokenizer.decode(example.ids[1:-1]): example.condition for example in examples}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A model that has learnt the few molecules by heart."""
    folder = tmp_path_factory.mktemp("molecules")
    data = prepared(folder)
    val = [data, data]  # under ten rows would choose no best
    flags = dict(data=data, val=val, out=folder / "run", steps=120, eval_every=60, best="exact")
    molecules.train([*arguments(TINY | flags), "--keep-copies"])
    return folder


@pytest.fixture
def generated(trained, capsys):
    def lines(*words):
        molecules.generate([str(trained / "run"), *map(str, words)])
        return [line.split("\t") for line in capsys.readouterr().out.splitlines()]

    return lines


@pytest.mark.parametrize("text", ["", "CC junk", "C C O", "C1CC", "CCO\n", "Cé", "C" * 1001])
def test_what_is_not_wholly_a_molecule_is_invalid(text):
    assert judge(text, "CC") == {"validity": 0, "exact": 0, "tanimoto": 0}


def test_spellings_of_one_molecule_are_equal_and_tanimoto_is_rdkits():
    from rdkit.Chem.rdFingerprintGenerator import GetMorganGenerator
    from rdkit.DataStructs import TanimotoSimilarity

    assert judge("OCC", "CCO") == {"validity": 1, "exact": 1, "tanimoto": 1}
    pair = ["CC(=O)Oc1ccccc1C(=O)O", "CC(=O)Nc1ccc(O)cc1"]
    morgan = GetMorganGenerator(radius=2, fpSize=2048)
    bits = [morgan.GetFingerprint(Chem.MolFromSmiles(smiles)) for smiles in pair]
    assert judge(*pair)["tanimoto"] == pytest.approx(TanimotoSimilarity(*bits))


def test_a_limit_samples_the_whole_file(tmp_path):
    found = stored(prepared(tmp_path, "--limit", 20, smiles=["C" * n for n in range(1, 101)]))
    assert len(found) == 20 and 30 < np.mean(list(map(len, found))) < 70


def test_a_smiles_in_fragments_is_whole_and_a_name_in_brackets_is_no_part_of_one(tmp_path):
    lines = ["CC(=O) Nc1ccc( O)cc1", "CC (=O)O", "CCO (ethanol)"]
    assert [*stored(prepared(tmp_path, smiles=lines))] == ["CC(=O)Nc1ccc(O)cc1", "CC(=O)O", "CCO"]


def test_prepare_keeps_stereo_lists_rejects_and_aligns_your_vectors(tmp_path):
    rows = ["junk!", "OCC", "CCO", *FEW[3:6]]
    np.save(tmp_path / "v.npy", np.arange(12.0).reshape(6, 2))
    data = prepared(tmp_path, "--vectors", tmp_path / "v.npy", smiles=rows)
    found = {smiles: vector.tolist() for smiles, vector in stored(data).items()}
    assert found == {"CCO": [[2, 3]], FEW[3]: [[6, 7]], FEW[4]: [[8, 9]], FEW[5]: [[10, 11]]}
    listed = (data / "skipped.tsv").read_text()
    assert "line 1 (junk!)" in listed and "duplicates" in listed
    with pytest.raises(UserError, match="each of the 8 rows"):
        prepared(tmp_path / "other", "--vectors", tmp_path / "v.npy")


def test_a_hub_encoder_is_frozen_and_averaged_under_its_mask(tmp_path):
    transformers = pytest.importorskip("transformers")
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"cno()=[]@-1", "##c", "##o", "##n"]
    tokenizer = transformers.BertTokenizer(vocab={token: id for id, token in enumerate(vocabulary)})
    sizes = dict(hidden_size=8, num_hidden_layers=1, num_attention_heads=2, intermediate_size=8)
    config = transformers.RobertaConfig(vocab_size=30, pad_token_id=0, **sizes)
    model = transformers.RobertaModel(config)
    for part in model, tokenizer:
        part.save_pretrained(tmp_path / "encoder")
    found = stored(prepared(tmp_path, "--encoder", tmp_path / "encoder"))
    alone = model.eval()(torch.tensor([tokenizer("CCO").input_ids]))[0].mean(dim=1)
    assert found["CCO"] == pytest.approx(alone.detach().numpy(), abs=2e-3)
    model.save_pretrained(tmp_path / "mute")
    with pytest.raises(UserError, match="no tokenizer files"):
        prepared(tmp_path / "other", "--encoder", tmp_path / "mute")


def test_scores_are_logged_and_choose_the_checkpoint(trained, capsys):
    exact = column(trained / "run", "exact")
    assert len(exact) == 2 and exact[-1] == 1
    best = checkpoint.load(trained / "run")
    assert checkpoint.score_of(best.folder) == -1 and best.notes["encoder"] == "morgan"
    molecules.score([str(trained / "run" / "step-000120"), "--data", str(trained / "in.smi")])
    perfect = {"validity": 1, "exact": 1, "tanimoto": 1, "token_accuracy": 1}
    assert json.loads(capsys.readouterr().out) == {"molecules": 2 * 8, **perfect}  # its --val
    molecules.score([str(trained / "run"), "--data", str(trained / "data")])
    assert "scoring what its run held out" in capsys.readouterr().err


def test_score_leaves_out_what_was_trained_on_from_another_folder(trained, tmp_path, capsys):
    data = prepared(tmp_path, smiles=[*FEW, "CCCO", "CCCN"])
    molecules.score([str(trained / "run"), "--data", str(data)])
    assert json.loads(capsys.readouterr().out)["molecules"] == 2
    alone = shutil.copytree(trained / "run/step-000120", tmp_path / "model")
    molecules.score([str(alone), "--data", str(data)])
    said = capsys.readouterr()
    assert "cannot tell" in said.err and json.loads(said.out)["molecules"] == 1  # the held-out one


def test_a_picture_of_invalid_molecules_still_has_their_legends(tmp_path):
    chemistry.draw([("CCO", "C(("), ("CCN", "")], tmp_path / "a.png")
    picture = pytest.importorskip("PIL.Image").open(tmp_path / "a.png").convert("L")
    for cell in np.split(np.array(picture), 2, axis=1):
        assert np.median(cell) == 255 and cell.min() < 128  # dark letters on white


def test_generate_interpolates_samples_and_draws(generated, trained, tmp_path):
    picture = tmp_path / "a.png"
    lines = generated("--smiles", "OCC", "c1ccccc1", "--interpolate", 1, "--picture", picture)
    assert [line[0] for line in lines] == ["CCO", "50% of the way", "c1ccccc1"]
    assert (lines[0][1], lines[2][1]) == ("CCO", "c1ccccc1") and picture.stat().st_size > 999
    np.save(tmp_path / "v.npy", chemistry.fingerprint("CCCl"))
    lines = generated("--vectors", tmp_path / "v.npy", "--neighbours", 3)
    assert lines[0] == ["row 1", "CCCl", "valid"] and len(lines) == 4
    assert len(generated("--file", trained / "in.smi")) == len(FEW)


def test_wrong_inputs_are_refused(generated, tmp_path):
    np.save(tmp_path / "v.npy", np.ones(5))
    for words, message in [
        (["--smiles", "C("], "not a valid molecule"),
        (["--vectors", tmp_path / "v.npy"], "width 2048"),
        (["--smiles", "C", "--interpolate", 1], "exactly two"),
        (["--smiles", "C", "--search", 0], "at least 1"),
        ([], "give one of"),
    ]:
        with pytest.raises(UserError, match=message):
            generated(*words)


def test_a_search_comes_nearer_and_does_not_depend_on_the_batch(generated, monkeypatch):
    def distances(lines):
        vectors = [[chemistry.fingerprint(smiles) for smiles in line[:2]] for line in lines]
        return np.array([np.linalg.norm(wanted - found) for wanted, found in vectors])

    unseen = ["--smiles", "CCCO", "CCCCN", "ClCCCl", "Cc1ccccc1", "CC(N)O", "NC=O", "CCBr", "CO"]
    greedy = generated(*unseen)
    together = generated(*unseen, "--search", 8)
    valid = [n for n, line in enumerate(greedy) if line[2] == "valid"]
    gains = distances([greedy[n] for n in valid]) - distances(together)[valid]
    assert gains.min() >= 0 and together != greedy
    monkeypatch.setattr(chemistry, "generation_batch", lambda _: 7)  # one molecule at a time
    assert generated(*unseen, "--search", 8) == together
    assert all(distances(generated(*unseen, "--search", 12)) <= distances(together))


def test_two_ranks_log_the_scores_of_one_and_score_takes_the_held_out(trained, tmp_path, capsys):
    data = trained / "data"
    model = shutil.copytree(trained / "run/step-000120", tmp_path / "model")  # its run saw them all
    words = arguments(TINY | dict(data=data, init=model, steps=2))
    two = start("-m", "recipes.molecules", "train", *words, "--out", tmp_path / "two", ranks=2)
    molecules.train([*words, "--out", str(tmp_path / "one")])
    finish(two)
    for name in "tanimoto", "val_loss":
        expected = column(tmp_path / "one", name)
        assert column(tmp_path / "two", name) == pytest.approx(expected, rel=1e-3)
    molecules.score([str(tmp_path / "one"), "--data", str(data)])
    assert json.loads(capsys.readouterr().out)["molecules"] == 1


def crash_on_two(path):
    return os._exit(1) if path.name == "2" else 10 // int(path.name)


def test_an_item_that_fails_or_kills_its_worker_is_the_only_one_lost():
    skipped = Skipped()
    results = in_workers(crash_on_two, map(Path, "01234"), 2, skipped)
    assert [result for _, result in results] == [10, 3, 2]
    assert list(skipped.names.values()) == [["0"], ["2"]]
