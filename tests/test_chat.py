"""Conversations: from published files to targets, and from a tuned model to `transformers`."""

import io
import json
import random

import numpy as np
import pytest
from helpers import BYTES, ROOT, flat, opened, prose, run_training, write_rows

import checkpoint
import eval_revisions
import plan
import sample
from bpe import learn_merges
from config import make_settings
from formats import chat
from formats.chat import Turn
from formats.store import read_meta
from formats.vocabulary import save_tokenizer
from scoring.results import Results
from tokenizer import Tokenizer
from train import train

END = "<|endoftext|>"
GREEDY = ["--temperature", "0", "--max-tokens", "12"]


def messages(*turns, keys=("role", "content")):
    return [dict(zip(keys, turn, strict=True)) for turn in turns]


def spelled(example):
    """The whole text, and the targets alone."""
    return BYTES.decode(example.ids), BYTES.decode(example.ids[example.is_target])


def rows_of(path):
    return [spelled(example) for example in flat(opened(path).dataset(200))]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": messages(("user", "Add\n\n1 1"), ("assistant", "2"), ("user", "unanswered"))},
        {"Messages": messages(("User", [{"type": "text", "text": "Add\n\n1 1"}]), ("model", "2"))},
        {"conversations": messages(("human", "Add\n\n1 1"), ("gpt", "2"), keys=("from", "value"))},
        {"instruction": "Add", "input": "1 1", "output": "2", "text": "Below is an instruction"},
        {"instruction": "Add", "context": "1 1", "response": 2, "category": "sums"},
        {"instruction": "Add\n\n1 1", "input": None, "output": "2"},
    ],
    ids=["openai", "parts", "sharegpt", "alpaca", "dolly", "no input"],
)
def test_every_published_form_is_one_kind_of_row(row, tmp_path):
    expected = [(f"{END}User:\nAdd\n\n1 1\n\nAssistant:\n2{END}", f"2{END}")]
    assert rows_of(write_rows(tmp_path / "a.jsonl", [row])) == expected
    (tmp_path / "a.json").write_text(json.dumps([row], indent=4))
    assert rows_of(tmp_path / "a.json") == expected


def test_the_loss_is_on_every_answer_and_its_end_and_nothing_else(tmp_path, capsys):
    turns = messages(("system", "S"), ("user", "a"), ("assistant", "b"), ("user", "c"))
    rows = [
        {"messages": [*turns, *messages(("assistant", "d"))]},
        {"instruction": "c", "output": "d", "system": "S", "history": [["a", "b"]]},
        {"messages": [*turns, {"role": "assistant", "content": None, "tool_calls": [{}]}]},
        {"messages": [turns[1], turns[2] | {"weight": 0}, *messages(("assistant", "e"))]},
        {"messages": turns[:2]},
    ]
    whole = f"{END}System:\nS\n\nUser:\na\n\nAssistant:\nb{END}User:\nc\n\nAssistant:\nd{END}"
    one, two, weighted = rows_of(write_rows(tmp_path / "a.jsonl", rows))
    assert one == two == (whole, f"b{END}d{END}") and weighted[1] == f"e{END}"
    err = capsys.readouterr().err
    assert "1 rows with tool calls" in err and "1 rows without an answer" in err


def test_labels_are_the_mask_also_when_cut_and_scored(tmp_path):
    rng = np.random.default_rng(0)
    masks = [np.append([False, True], rng.random(n) < 0.5) for n in range(20)]
    ids = [rng.integers(256, size=len(mask)) for mask in masks]
    rows = [
        {"input_ids": row.tolist(), "labels": np.where(mask, row, -100).tolist()}
        for row, mask in zip(ids, masks, strict=True)
    ]
    path = write_rows(tmp_path / "a.jsonl", rows)
    found = [example.is_target.tolist() for example in flat(opened(path).dataset(16))]
    assert found == [mask[:17].tolist() for mask in masks]
    run = run_training(path, tmp_path / "run")
    eval_revisions.main([str(run), "--data", str(path), "--out", str(tmp_path / "r.json")])
    [(_, _, curve)] = Results(tmp_path / "r.json").curves()
    assert curve["6"]["tokens"] == sum(mask[:17].sum() for mask in masks)


def test_a_stored_folder_with_gaps_opens():
    stored = ROOT / "tests/format-2/conversations"
    assert read_meta(stored)["format"] == 2
    assert [targets for _, targets in rows_of(stored)] == [f"b{END}d{END}", f"f{END}"]


def test_apply_chat_template_gives_our_ids(tmp_path):
    transformers = pytest.importorskip("transformers")
    ours = Tokenizer.from_merges(learn_merges(["User:\n\n  a\n\n\nAssistant:\n" + prose(50)], 60))
    save_tokenizer(ours, tmp_path, {"chat": True, "start_token": True})
    theirs, rng = transformers.AutoTokenizer.from_pretrained(tmp_path), random.Random(0)
    for _ in range(100):
        roles = rng.choices(["system", "user", "assistant", "tool"], k=rng.randint(1, 5))
        turns = [Turn(r, "".join(rng.choices([*"\n  aé{:", "the"], k=4))) for r in roles]
        listed, cue = messages(*(turn[:2] for turn in turns)), rng.random() < 0.5
        ids = chat.encode(turns, ours, cue).ids.tolist()
        assert theirs.apply_chat_template(listed, add_generation_prompt=cue)["input_ids"] == ids
        text = theirs.apply_chat_template(listed, add_generation_prompt=cue, tokenize=False)
        assert theirs(text).input_ids == ids


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """It answers `again` with what it said before, so it must see the whole conversation."""
    folder = tmp_path_factory.mktemp("chat")
    rows = [
        {"messages": messages(("user", q), ("assistant", a), ("user", "?"), ("assistant", a + a))}
        for q, a in [("a", "x"), ("b", "y")] * 10
    ]
    flags = dict(context=80, n_embd=32, steps=150, val=[str(write_rows(folder / "v.jsonl", rows))])
    return run_training(
        write_rows(folder / "chat.jsonl", rows), folder / "run", keep_copies=True, **flags
    )


def test_a_conversation_from_standard_input_and_in_pipeline(tuned, monkeypatch, capsys):
    monkeypatch.setattr("sys.stdin", io.StringIO("\ufeffb\r\n\n?\n"))
    sample.main([str(tuned), "--chat", *GREEDY])
    out, err = capsys.readouterr()
    folder = checkpoint.load(tuned).folder
    assert out == "y\nyy\n" and f"using {folder}" in err
    sample.main([str(tuned), "--prompt", "a", *GREEDY])
    assert capsys.readouterr().out == "x\n"
    pipeline = pytest.importorskip("transformers").pipeline("text-generation", str(folder))
    asked = messages(("user", "b"), ("assistant", "y"), ("user", "?"))
    [answer] = pipeline(asked, do_sample=False, max_new_tokens=12)
    assert answer["generated_text"][-1] == {"role": "assistant", "content": "yy"}


def test_a_chat_starts_over_and_takes_a_turn_of_several_lines(tuned, monkeypatch):
    asked = []
    monkeypatch.setattr(sample.Writer, "write", lambda _, p, c: asked.append([*p[0]]) or [["x"]])
    monkeypatch.setattr("sys.stdin", io.StringIO("a\n/new\nb\\\n\\\r\nc\nd"))
    sample.main([str(tuned), "--chat"])
    said = [[turn.content for turn in turns] for turns in asked]
    assert said == [["a"], ["b\n\nc"], ["b\n\nc", "x", "d"]]


def test_a_long_conversation_forgets_its_oldest_turns(tuned, monkeypatch, capsys):
    monkeypatch.setattr("sys.stdin", io.StringIO("a" * 40 + "\nb\n"))
    sample.main([str(tuned), "--chat", *GREEDY])
    out, err = capsys.readouterr()
    assert out.endswith("\ny\n") and "warning" not in err


@pytest.mark.parametrize(
    "name, content",
    [
        ("a.txt", "\ufeffa\r\n\r\nb"),
        ("a.jsonl", '{"prompt": "a"}\n{"instruction": "b", "output": "wrong"}'),
        ("a.CSV", "id;Prompt\n1;a\n2;b\n"),
    ],
)
def test_a_file_of_prompts_is_answered_in_order(name, content, tuned, tmp_path, capsys):
    (tmp_path / name).write_bytes(content.encode())
    sample.main([str(tuned), "--prompts", str(tmp_path / name), *GREEDY])
    lines = capsys.readouterr().out.splitlines()
    assert [json.loads(line)["answer"] for line in lines] == ["x", "y"]


@pytest.mark.parametrize("kind", ["rows", "text"])
def test_the_saved_tokenizer_opens_a_prompt_as_the_model_needs(kind, corpus, tmp_path):
    transformers = pytest.importorskip("transformers")
    rows = write_rows(tmp_path / "a.jsonl", [{"prompt": p, "completion": "b"} for p in "abc"])
    folder = checkpoint.load(
        run_training(rows if kind == "rows" else corpus, tmp_path / "r")
    ).folder
    theirs, start = transformers.AutoTokenizer.from_pretrained(folder), [256] * (kind == "rows")
    padded = theirs(["Hi", "H"], padding=True)
    assert dict(padded).keys() == {"input_ids", "attention_mask"}
    assert padded.input_ids == [[*start, 72, 105], [*start, 72, 256]]
    assert len(theirs("x" * 99, truncation=True).input_ids) == 16
    assert json.loads((folder / "config.json").read_text())["n_ctx"] == 16


def test_a_space_that_ends_a_prompt_is_sampled_as_it_was_learnt(tmp_path, capsys):
    rows = [{"prompt": f"{n}: ", "completion": "yes"} for n in range(20)]
    flags = dict(tokenizer="bpe:260", steps=60)
    run = run_training(write_rows(tmp_path / "a.jsonl", rows), tmp_path / "run", **flags)
    for prompt in "3: ", "3:":
        capsys.readouterr()
        sample.main([str(run), "--prompt", prompt, *GREEDY])
        assert capsys.readouterr().out == "3: yes\n"
    asked = write_rows(tmp_path / "b.jsonl", [{"question": "3: "}])
    sample.main([str(run), "--prompts", str(asked), "--rename", "question=prompt", *GREEDY])
    assert json.loads(capsys.readouterr().out)["answer"] == "yes"


def test_a_new_models_context_grows_to_fit_its_rows(tmp_path):
    def context(out, longest, **flags):
        rows = [{"prompt": str(n), "completion": "a" * longest} for n in range(9)]
        data = [str(write_rows(tmp_path / "a.jsonl", rows))]
        shape = dict(n_layer=1, n_head=1, n_embd=4, tokenizer="bytes", steps=1)
        settings = make_settings(**shape | flags, data=data, out=str(tmp_path / out))
        return checkpoint.config_of(str(train(settings, plan.load_data(settings)))).context

    assert context("short", 9) == 128 and context("given", 300, context=128) == 128
    assert context("grown", 300) == context("grown", 300, steps=2) == 320
    assert context("huge", 3000) == 1024
