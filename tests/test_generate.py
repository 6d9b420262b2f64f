"""Choosing tokens, and sample.py."""

import json

import numpy as np
import pytest
import torch
from helpers import BYTES, random_model, save
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import model as model_py
import sample
from errors import UserError
from generate import Sampling, choose, generate, next_tokens


@pytest.mark.parametrize("experts", [0, 3])
def test_a_batch_equals_plain_forward_passes_also_past_the_context(experts, device):
    model = random_model(experts=experts).to(device)
    prompts = [[1], [2, 3, 4, 5, 6], list(range(14))]
    steps = list(next_tokens(model, BYTES, prompts, Sampling(20, temperature=0)))
    for row, ids in enumerate(prompts):
        for tokens in steps:
            ids = [*ids, model(torch.tensor([ids[-16:]], device=device))[0, -1].argmax().item()]
            assert tokens[row] == ids[-1]


@pytest.mark.parametrize(
    "options, expected",
    [
        (dict(), [0.1, 0.4, 0.2, 0.3]),
        (dict(top_k=99), [0.1, 0.4, 0.2, 0.3]),
        (dict(top_k=2), [0, 4 / 7, 0, 3 / 7]),
        (dict(top_p=0.75), [0, 4 / 9, 2 / 9, 3 / 9]),
        (dict(top_p=1e-9), [0, 1, 0, 0]),
        (dict(temperature=0.5), [1 / 30, 16 / 30, 4 / 30, 9 / 30]),
        (dict(temperature=1e-300), [0, 1, 0, 0]),
        (dict(temperature=0), [0, 1, 0, 0]),
    ],
)
def test_tokens_come_with_the_right_frequencies(options, expected):
    logits = torch.tensor([0.1, 0.4, 0.2, 0.3]).log().expand(20_000, 4)
    tokens = choose(
        logits, Sampling(**{"temperature": 1} | options), torch.Generator().manual_seed(0)
    )
    assert (tokens.bincount(minlength=4) / 20_000).tolist() == pytest.approx(expected, abs=0.015)


def test_seeds_repeat_and_rows_beyond_the_tokenizer_are_never_drawn():
    model = random_model(vocab_size=2000)
    one, again, other = (generate(model, BYTES, [[1]] * 4, Sampling(12, seed=s)) for s in (1, 1, 2))
    assert one == again != other and one[0] != one[1] and max(sum(one, [])) < 256


def test_streaming_never_shows_half_a_character():
    pieces = sample.stream("é😊中文".encode()[:-1], BYTES, [])
    assert list(filter(None, pieces)) == ["é", "😊", "中"]


@pytest.mark.parametrize(
    "text, shown", [("a EN END b", "a EN "), ("a EN", "a EN"), ("a\nEND", "a")]
)
def test_stop_strings_are_never_shown(text, shown):
    assert "".join(sample.stream(text.encode(), BYTES, ["END", "\n", ""])) == shown


def test_text_is_shown_before_later_tokens_are_computed_and_ends_at_the_end_token():
    tokens = iter([*b"ab", BYTES.end, *b"cd"])
    pieces = sample.stream(tokens, BYTES, [])
    assert next(pieces) == "a" and next(tokens) == ord("b")
    assert "".join(pieces) == "" and bytes(tokens) == b"cd"


@pytest.fixture
def model(tmp_path):
    model = random_model()
    model.wte.weight.data[128:] = 0  # so that it writes ASCII
    return save(tmp_path, model)


def test_the_command_prints_each_prompt_with_its_continuation(model, tmp_path, capsys):
    sample.main([str(tmp_path), "--prompt", "hi", "", "--max-tokens", "5", "--temperature", "0"])
    one, other = map(BYTES.decode, generate(model, BYTES, [list(b"hi"), [256]], Sampling(5, 0)))
    assert capsys.readouterr().out == f"hi{one}\n{sample.SEPARATOR}\n{other}\n"
    with pytest.raises(UserError, match="--top-p must be at most 1"):
        sample.main([str(tmp_path), "--top-p", "2"])


def test_each_row_of_a_batch_ends_at_its_own_stop(model, tmp_path, capsys):
    (tmp_path / "asked.jsonl").write_text('{"prompt": "a", "answer": 1}\n{"prompt": "b"}\n')

    def answers(*more):
        words = ["--prompts", str(tmp_path / "asked.jsonl"), "--samples", "2", "--max-tokens", "9"]
        sample.main([str(tmp_path), *words, *more])
        rows = list(map(json.loads, capsys.readouterr().out.split("\n")[:-1]))
        assert [row["prompt"] for row in rows] == list("aabb") and rows[0]["answer"] == 1
        return [row["model_answer"] for row in rows]

    whole = answers()
    assert len(set(whole)) == 4 and whole == answers() != answers("--seed", "1")
    stop = next(letter for letter in whole[0] if letter.isascii() and letter.isalnum())
    assert answers("--stop", stop, "--stop", "unseen") == [text.split(stop)[0] for text in whole]


def test_weights_of_other_code_are_used_only_when_asked(model, tmp_path, monkeypatch, capsys):
    forward = model_py.MLP.forward
    monkeypatch.setattr(model_py.MLP, "forward", lambda self, x: forward(self, 2 * x))
    words = [str(tmp_path), "--prompt", "hi", "--max-tokens", "5", "--temperature", "0"]
    with pytest.raises(UserError, match="--allow-changed-code"):
        sample.main(words)
    sample.main([*words, "--allow-changed-code"])
    [ids] = generate(model, BYTES, [list(b"hi")], Sampling(5, 0))
    assert capsys.readouterr().out == f"hi{BYTES.decode(ids)}\n"


class Graph(TorchDispatchMode):
    """A CUDA graph for a CPU: it records operations with their memory, and replays no Python."""

    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        assert "local_scalar" not in str(operation), "a graph cannot hold a CPU-GPU sync"
        # Recording changes no state.
        result = args[0] if operation._schema.is_mutable else operation(*args, **kwargs or {})
        self.operations.append((operation, args, kwargs or {}, result))
        return result

    def replay(self):
        for operation, args, kwargs, results in self.operations:
            found = operation(*args, **kwargs)
            for old, new in zip(tree_leaves(results), tree_leaves(found), strict=True):
                if old.data_ptr() != new.data_ptr():
                    old.copy_(new)


@pytest.mark.parametrize("width", [0, 3])
def test_a_replayed_step_gives_the_same_tokens(width, device, monkeypatch):
    if device.type != "cuda":
        monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
        monkeypatch.setattr(torch.cuda, "graph", lambda graph: graph)
    model = random_model(context=80, condition_width=width).to(device)
    asked = BYTES, [[1], [2, 3, 4]], Sampling(85, temperature=1), [np.eye(2, 3)] * 2 * bool(width)
    expected = list(next_tokens(model, *asked))
    model.cuda_graphs = True
    assert list(next_tokens(model, *asked)) == expected
