import json
import os

import numpy as np
import pytest
import torch
from helpers import CPU, arguments, column, finish, flat, start

import checkpoint
from core.console import Skipped
from core.vocabulary import load_tokenizer
from errors import UserError
from ingest.store import Corpus
from recipes import common
from recipes.molecules import __main__ as molecules
from recipes.molecules import chemistry, decoding
from recipes.molecules.corpus import Options, read_molecules

pytest.importorskip("rdkit")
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
    data = str(prepared(folder))
    flags = TINY | dict(
        data=data, val=data, out=folder / "run", steps=120, eval_every=60, best="exact"
    )
    molecules.train(arguments(flags))
    return folder


@pytest.mark.parametrize("text", ["", "CC junk", "C C O", "C1CC", "CCO\n", "Cé", "C" * 1001])
def test_what_is_not_wholly_a_molecule_is_invalid(text):
    assert molecules.judge([text], ["CC"]) == {"validity": 0, "exact": 0, "tanimoto": 0}


def test_spellings_of_one_molecule_are_equal_and_tanimoto_is_rdkits():
    from rdkit import Chem, DataStructs

    assert molecules.judge(["OCC"], ["CCO"]) == {"validity": 1, "exact": 1, "tanimoto": 1}
    pair = ["CC(=O)Oc1ccccc1C(=O)O", "CC(=O)Nc1ccc(O)cc1"]
    bits = [chemistry._morgan().GetFingerprint(Chem.MolFromSmiles(smiles)) for smiles in pair]
    assert chemistry.tanimoto(*pair) == pytest.approx(DataStructs.TanimotoSimilarity(*bits))


@pytest.mark.parametrize(
    "name, content",
    [
        ("a.smi", "OCC ethanol\n# a comment\nCCN\tamine, small\n"),
        ("a.SMI", "SMILES Name\nOCC a\nCCN b"),
        ("a.csv", "SMILES\nOCC\nCCN\n"),
        ("a.csv", '\ufeffid,Smiles,name\r\n1,OCC,"a, b"\r\n,,\r\n2," CCN ",c\r\n'),
        ("a.csv", "My molecules;;\n\nname;canonical_smiles;mass\na;OCC;46,07\nb;CCN;45,08\n"),
        ("a.smi", "ID SMILES\na OCC\nb CCN"),
        ("a.smi", "OCC a\nCCN from_smiles"),
        ("a.csv", 'Library SMILES,,\nid,note,smiles\n#1,"has\nH, C, N",OCC\n#2,,CCN\n'),
        ("a.tsv", "name\tsmiles\nethyl alcohol\tOCC\nb\tCCN\n"),
    ],
)
def test_files_as_people_save_them(name, content, tmp_path):
    (tmp_path / name).write_bytes(content.encode())
    skipped = Skipped()
    assert read_molecules([tmp_path / name], Options(), skipped) == ({"CCO": 0, "CCN": 1}, 2)
    assert not skipped.counts


@pytest.mark.parametrize(
    "header, message", [("a,b", "no column SMILES"), ("smiles,iso_smiles", "--column")]
)
def test_an_unclear_column_is_asked_for(header, message, tmp_path):
    (tmp_path / "a.csv").write_text(f"{header}\nCC,CCO\n")
    with pytest.raises(UserError, match=message):
        read_molecules([tmp_path / "a.csv"], Options(), Skipped())


def test_a_limit_samples_the_whole_file(tmp_path):
    (tmp_path / "sorted.smi").write_text("\n".join("C" * n for n in range(1, 101)))
    found, n_rows = read_molecules([tmp_path / "sorted.smi"], Options(limit=20), Skipped())
    assert (len(found), n_rows) == (20, 100) and 30 < np.mean(list(found.values())) < 70
    assert all(len(smiles) == row + 1 for smiles, row in found.items())
    assert read_molecules([tmp_path / "sorted.smi"], Options(limit=20), Skipped(), 1)[0] != found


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
    model = transformers.RobertaModel(
        transformers.RobertaConfig(vocab_size=30, pad_token_id=0, **sizes)
    )
    for part in model, tokenizer:
        part.save_pretrained(tmp_path / "encoder")
    found = stored(prepared(tmp_path, "--encoder", tmp_path / "encoder"))
    model.save_pretrained(tmp_path / "mute")
    with pytest.raises(UserError, match="no tokenizer files"):
        chemistry.Embedder(str(tmp_path / "mute"), CPU)
    alone = model.eval()(torch.tensor([tokenizer("CCO").input_ids]))[0].mean(dim=1)
    assert found["CCO"] == pytest.approx(alone.detach().numpy(), abs=2e-3)


def test_scores_are_logged_and_choose_the_checkpoint(trained, capsys):
    exact = column(trained / "run", "exact")
    assert len(exact) == 2 and exact[-1] == 1
    best = checkpoint.load(trained / "run").folder
    assert json.loads((best / checkpoint.INFO).read_text())["badness"] == -1
    assert checkpoint.load(trained / "run").notes["encoder"] == "morgan"
    molecules.score([str(trained / "run" / "step-000120"), "--data", str(trained / "in.smi")])
    perfect = {"validity": 1, "exact": 1, "tanimoto": 1, "token_accuracy": 1}
    assert json.loads(capsys.readouterr().out) == {"molecules": 8, **perfect}
    molecules.score([str(trained / "run"), "--data", str(trained / "data")])
    assert "trained on all of" in capsys.readouterr().err


def test_generate_interpolates_samples_and_draws(trained, tmp_path, capsys):
    def generated(*words):
        molecules.generate([str(trained / "run"), *map(str, words)])
        return [line.split("\t") for line in capsys.readouterr().out.splitlines()]

    lines = generated(
        "--smiles", "OCC", "c1ccccc1", "--interpolate", 1, "--picture", tmp_path / "a.png"
    )
    assert [line[0] for line in lines] == ["CCO", "50% of the way", "c1ccccc1"]
    assert (lines[0][1], lines[2][1]) == ("CCO", "c1ccccc1") and (
        tmp_path / "a.png"
    ).stat().st_size > 999
    np.save(tmp_path / "v.npy", chemistry.fingerprint("CCCl"))
    lines = generated("--vectors", tmp_path / "v.npy", "--neighbours", 3)
    assert lines[0] == ["row 1", "CCCl", "valid"] and len(lines) == 4
    with pytest.raises(UserError, match="not a valid molecule"):
        generated("--smiles", "C(")


@pytest.mark.parametrize("n, nearest", [(4, "NCC"), (5, "CCN")])
def test_search_keeps_the_candidate_nearest_the_embedding(monkeypatch, n, nearest):
    def decode(model, tokenizer, embeddings, temperature=0):
        return ["CCN"] * len(embeddings) if temperature else ["CCO", "CCCC"]

    beams = ["C(", "NCC" if n == 4 else "NCCC", "CCCN", "CC"]
    monkeypatch.setattr(decoding, "decode", decode)
    monkeypatch.setattr(decoding, "likeliest", lambda *given: [beams[: given[-1]]])
    monkeypatch.setattr(decoding, "generation_batch", lambda _: 3)  # so the fifth is a sample
    embed = chemistry.Embedder("morgan", CPU)
    assert molecules.search(None, None, embed(["CCO", "CCN"]), embed, n) == ["CCO", nearest]


def test_molecules_searched_together_get_their_own_beams(trained):
    loaded, embeddings = checkpoint.load(trained / "run"), chemistry.Embedder("morgan", CPU)
    embeddings, given = embeddings(["CCO", "CCCl", "c1ccccc1"]), (loaded.model, loaded.tokenizer)
    alone = [decoding.likeliest(*given, [embedding], 3)[0] for embedding in embeddings]
    assert decoding.likeliest(*given, embeddings, 3) == alone
    assert [texts[0] for texts in alone] == ["CCO", "CCCl", "c1ccccc1"]


def test_two_ranks_log_the_scores_of_one(trained, tmp_path):
    flags = TINY | dict(data=trained / "data", init=trained / "run", steps=2)  # one held-out row
    finish(
        start(
            "-m",
            "recipes.molecules",
            "train",
            *arguments(flags),
            "--out",
            tmp_path / "two",
            ranks=2,
        )
    )
    molecules.train([*arguments(flags), "--out", str(tmp_path / "one")])
    for name in "tanimoto", "val_loss":
        assert column(tmp_path / "two", name) == pytest.approx(
            column(tmp_path / "one", name), rel=1e-3
        )


def crash_on_two(number):
    return os._exit(1) if number == 2 else 10 * number


def test_an_item_that_kills_its_worker_is_the_only_one_lost():
    results = dict(common.in_workers(crash_on_two, range(5), 2))
    assert str(results.pop(2)) == "crashes the parser" and results == {0: 0, 1: 10, 3: 30, 4: 40}
