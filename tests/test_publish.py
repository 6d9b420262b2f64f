"""Publishing, with the Hub's real client and a stand-in for the Hub on loopback."""

import hashlib
import json
import shutil

import pytest
import torch
from helpers import run_training, write, write_rows

import checkpoint
import eval_revisions
import publish
from errors import UserError
from scoring.results import Results

pytest_plugins = ["hub"]
pytest.importorskip("huggingface_hub")


@pytest.fixture
def run(corpus, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # where results.json is looked for
    return run_training(corpus, tmp_path / "run", steps=4, eval_every=2, encoder=str(corpus))


def test_transformers_loads_a_tag_and_scoring_finds_them_all(hub, run, corpus, tmp_path):
    transformers = pytest.importorskip("transformers")
    publish.main([str(run), "owner/model"])
    repo = hub.repos["owner/model"]
    assert repo.private and list(repo.refs) == ["main", "2", "4"]
    assert repo.refs["main"] == repo.refs["4"] and set(repo.files()) == {
        "README.md", "curve.png", "config.json", "flatgpt.json", "model.safetensors",
        "generation_config.json", "tokenizer.json", "tokenizer_config.json",
    }  # fmt: skip

    (tmp_path / "got").mkdir()
    for name, content in repo.files("2").items():
        (tmp_path / "got" / name).write_bytes(content)
    ids = transformers.AutoTokenizer.from_pretrained(tmp_path / "got")("Hi").input_ids
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "got")
    ours = checkpoint.load(run / "step-000002").model
    torch.testing.assert_close(theirs(torch.tensor([ids])).logits, ours(torch.tensor([[72, 105]])))

    eval_revisions.main([str(run), "owner/model", "--data", str(corpus)])
    local, remote = (
        {step: record["loss"] for step, record in curve.items()}
        for _, _, curve in Results(tmp_path / "results.json").curves()
    )
    assert remote == pytest.approx(local)


def test_only_later_steps_and_a_changed_card_are_sent(hub, run, corpus, tmp_path):
    def commits_of_a_call():
        before = len(repo.commits)
        publish.main([str(run), "owner/model"])
        return len(repo.commits) - before

    publish.main([str(run), "owner/model"])
    repo = hub.repos["owner/model"]
    del repo.refs["4"]  # as if it had broken off between the commit and its tag
    assert commits_of_a_call() == 0 and repo.refs["4"] == repo.refs["main"]
    run_training(corpus, run, steps=6)
    assert commits_of_a_call() == 1 and list(repo.refs) == ["main", "2", "4", "6"]

    eval_revisions.main([str(run), "--data", str(corpus), "--allow-changed-code"])
    assert commits_of_a_call() == 0  # such scores are not the model's
    eval_revisions.main([str(run), "--data", str(corpus)])
    assert commits_of_a_call() == 1
    [(_, _, curve)] = Results(tmp_path / "results.json").curves()
    card = repo.files()["README.md"].decode()
    assert f"| {curve['6']['loss']:.4f} ± {curve['6']['stderr']:.4f} |" in card
    assert "| --n-embd | 16 |" in card

    assert json.loads(repo.files()["flatgpt.json"])["notes"]["encoder"] == corpus.name
    for files in repo.commits.values():
        assert not [name for name in files if str(tmp_path.parent).encode() in files[name]]


def test_the_card_has_the_accuracy_of_multiple_choice(hub, run, corpus, tmp_path):
    rows = [{"ctx": "a", "endings": ["b", "c"], "label": label} for label in (0, 1)]
    for data in corpus, write_rows(tmp_path / "a.jsonl", rows):
        eval_revisions.main([str(run), "--data", str(data)])
    publish.main([str(run), "owner/model"])
    card = hub.repos["owner/model"].files()["README.md"].decode()
    header, _, *scores = (
        line.split(" | ") for line in card.split("## Scores\n\n")[1].split("\n")[:4]
    )
    assert [row[header.index("acc")] for row in scores] == ["", "50.00% ± 50.00%"]


def test_a_refusal_is_one_line_and_the_next_call_goes_on(hub, run):
    hub.refuse_once = {"/commit/main": 403}
    with pytest.raises(UserError, match="cannot publish to owner/model.*403.*may write there"):
        publish.main([str(run), "owner/model"])
    publish.main([str(run), "owner/model"])
    assert list(hub.repos["owner/model"].refs) == ["main", "2", "4"]


@pytest.mark.parametrize("name", ["config.json", "flatgpt.json", "adapter_config.json"])
def test_another_model_is_left_as_it_is(name, hub, run):
    hub.commit("owner/model", {"README.md": b"mine", name: b'{"run": "another"}'})
    hub.repos["owner/model"].private = True
    with pytest.raises(UserError, match="holds another model"):
        publish.main([str(run), "owner/model", "--public"])
    assert len(hub.repos["owner/model"].commits) == 1 and hub.repos["owner/model"].private


def test_a_public_repository_takes_asking_once(hub, run):
    hub.commit("owner/model", {})
    with pytest.raises(UserError, match="give --public"):
        publish.main([str(run), "owner/model"])
    publish.main([str(run), "owner/new", "--public"])
    publish.main([str(run), "owner/new"])
    assert not hub.repos["owner/new"].private


def test_the_owners_card_and_tags_stay(hub, run, corpus):
    mine = b"---\r\nlicense: mit\r\n---\r\nBy hand.\r\n"
    commit = hub.commit("owner/model", {"README.md": mine})
    repo = hub.repos["owner/model"]
    repo.refs["2026"] = commit
    publish.main([str(run), "owner/model", "--public"])
    assert "model.safetensors" in repo.files() and repo.refs["2026"] == commit
    hub.commit("owner/model", repo.files() | {"README.md": repo.files()["README.md"] + b"Thanks."})
    publish.main([str(run_training(corpus, run, steps=6)), "owner/model"])
    card = repo.files()["README.md"]
    assert card.startswith(mine) and card.endswith(b"Thanks.")
    assert (
        b"is step 6" in card
        and b"is step 4" not in card
        and b"is step 2" in repo.files("2")["README.md"]
    )


def test_another_publisher_or_copy_changes_nothing(hub, run, corpus, tmp_path, monkeypatch):
    copy = shutil.copytree(run, tmp_path / "copy")
    export = publish.export

    def meanwhile(*args):
        monkeypatch.setattr(publish, "export", export)
        publish.main([str(run_training(corpus, run, steps=6)), "owner/model"])
        export(*args)

    monkeypatch.setattr(publish, "export", meanwhile)
    with pytest.raises(UserError, match="committed there meanwhile"):
        publish.main([str(copy), "owner/model"])
    for steps in 4, 9:  # behind, and then diverged
        with pytest.raises(UserError, match="step 6 from another copy"):
            publish.main([str(run_training(corpus, copy, steps=steps)), "owner/model"])
    assert hub.repos["owner/model"].refs["main"] == hub.repos["owner/model"].refs["6"]


def test_passing_refusals_are_waited_out(hub, run, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    first = hub.commit("owner/model", {})
    tagged = hashlib.sha1(b"owner/model 1").hexdigest()
    hub.refuse_once = {"/repos/create": 403, "/commit/main": 503, f"/tag/{tagged}": 429}
    publish.main([str(run), "owner/model", "--public"])
    assert not hub.refuse_once and hub.repos["owner/model"].refs["2"] == tagged != first


def test_the_card_has_no_folders_name_and_no_markdown_of_a_files(hub, run, tmp_path):
    folder = write(tmp_path / "Acme Merger board", {"![a](b)*q3*.txt": "some text"})
    eval_revisions.main([str(run), "--data", str(*folder.iterdir())])
    publish.main([str(run), "owner/model"])
    card = hub.repos["owner/model"].files()["README.md"].decode()
    assert "Merger" not in card and r"| !\[a\](b)\*q3\*.txt |" in card


def test_a_refusal_over_a_tag_makes_nothing_public(hub, run):
    commit = hub.commit("owner/model", {})
    repo = hub.repos["owner/model"]
    repo.private, repo.refs["4"] = True, commit
    with pytest.raises(UserError, match="has a tag 4"):
        publish.main([str(run), "owner/model", "--public"])
    assert repo.private and len(repo.commits) == 1


def test_the_owners_config_and_chat_template_stay(hub, run, corpus):
    publish.main([str(run), "owner/model"])
    repo = hub.repos["owner/model"]
    edits = {
        name: json.dumps(json.loads(repo.files()[name]) | {"chat_template": "mine"}).encode()
        for name in ("config.json", "tokenizer_config.json", "generation_config.json")
    }
    hub.commit("owner/model", repo.files() | edits)
    publish.main([str(run_training(corpus, run, steps=6)), "owner/model"])
    assert edits.items() < repo.files("6").items()
    assert repo.files("6")["model.safetensors"] != repo.files("4")["model.safetensors"]


def test_a_relative_path_stays_private_from_another_folder(hub, run, corpus, monkeypatch):
    shutil.copytree(run / "step-000004", "secret-client/tokens")
    other = run_training(corpus, run.with_name("other"), tokenizer="secret-client/tokens")
    monkeypatch.chdir(other)
    publish.main([".", "owner/model"])
    assert not any(b"secret" in content for content in hub.repos["owner/model"].files().values())
