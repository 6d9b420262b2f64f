import json

import numpy as np
import pytest
import torch
from helpers import (
    BYTES,
    CPU,
    IDS,
    assert_same_run,
    flat,
    initial_model,
    interrupted_at,
    opened,
    random_model,
    run_training,
    save,
    saved,
    write_rows,
)

import checkpoint
import sample
from batches import collate, pad_conditions
from cache import Cache
from data import Example, Sampler
from errors import UserError
from formats.vocabulary import save_tokenizer
from model import Condition


def random_condition(lengths, width):
    vectors = torch.randn(
        len(lengths), max(lengths), width, generator=torch.Generator().manual_seed(0)
    )
    return Condition(vectors, torch.arange(max(lengths)) < torch.tensor(lengths)[:, None])


def word_rows(path, width=3):
    """The condition alone says which word a row holds."""
    words = ["red", "green", "blue"]
    rows = [
        {"text": words[i % 3], "encoder_hidden_states": np.eye(width)[i % 3].tolist()}
        for i in range(30)
    ]
    return write_rows(path, rows)


def test_cross_attention_equals_transformers_and_checkpoints_go_both_ways(tmp_path):
    transformers = pytest.importorskip("transformers")
    ours, condition = random_model(condition_width=16), random_condition([5, 2], 16)
    save(tmp_path / "ours", ours)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "ours")
    ids = torch.arange(20).view(2, 10)
    expected = theirs(
        ids,
        encoder_hidden_states=condition.vectors,
        encoder_attention_mask=condition.mask.long(),
        labels=ids,
    )
    expected.loss.backward()
    torch.testing.assert_close(ours(ids, condition=condition), expected.logits)
    batch = collate([Example.of(row) for row in ids.tolist()], CPU)
    ours(batch.ids, batch.targets, condition).mean.backward()
    for name, parameter in theirs.transformer.named_parameters():
        torch.testing.assert_close(ours.get_parameter(name).grad, parameter.grad)

    theirs.save_pretrained(tmp_path / "theirs")
    path = tmp_path / "theirs" / "config.json"
    renamed = json.loads(path.read_text()) | {
        "model_type": "zinc_decoder",
        "add_cross_attention": False,
    }
    path.write_text(json.dumps(renamed))
    save_tokenizer(BYTES, tmp_path / "theirs")
    loaded = checkpoint.load(tmp_path / "theirs").model
    torch.testing.assert_close(loaded.state_dict(), ours.state_dict())


@pytest.mark.parametrize("width, slots", [(16, 1), (7, 1), (7, 3)])
def test_padding_is_unseen_and_the_cache_changes_nothing(width, slots, device):
    model = random_model(condition_width=width, slots=slots, dropout=0.5).to(device)
    ids = torch.arange(27, device=device).view(3, 9)
    vectors, mask = (tensor.to(device) for tensor in random_condition([4, 2, 0], width))
    with torch.no_grad():
        logits = model(ids, condition=Condition(vectors, mask))
        assert logits.isfinite().all()
        alone = model(ids[1:2], condition=Condition(vectors[1:2, :2], mask[1:2, :2]))
        torch.testing.assert_close(logits[1:2], alone, atol=1e-4, rtol=1e-4)
        assert not torch.allclose(model(ids, condition=Condition(-vectors, mask)), logits)

        cache = Cache(9, torch.zeros(3, dtype=torch.long, device=device))
        pieces = [
            model(p, condition=Condition(vectors, mask), cache=cache)
            for p in ids.split([4, 1, 4], 1)
        ]
        torch.testing.assert_close(torch.cat(pieces, 1), logits, atol=1e-4, rtol=1e-4)


def test_cross_attention_added_to_a_trained_model_starts_as_a_no_op(tmp_path):
    plain = saved(tmp_path / "plain")
    grown = initial_model(word_rows(tmp_path / "a.jsonl"), init=str(tmp_path / "plain"), slots=2)
    assert torch.equal(grown(IDS, condition=random_condition([2], 3)), plain(IDS))


def test_train_and_sample_take_conditions_with_no_recipe(tmp_path, capsys):
    rows = word_rows(tmp_path / "a.jsonl")
    val = [str(word_rows(tmp_path / "b.jsonl"))]
    run = run_training(
        rows, tmp_path / "run", slots=2, steps=80, encoder="one-hot", val=val, keep_copies=True
    )
    loaded = checkpoint.load(run)
    assert loaded.notes["encoder"] == "one-hot"
    assert json.loads((loaded.folder / "config.json").read_text())["model_type"] != "gpt2"

    def written(array):
        np.save(tmp_path / "c.npy", array)
        sample.main([str(run), "--condition", str(tmp_path / "c.npy"), "--temperature", "0"])
        return capsys.readouterr().out.split()[::2]

    assert written(np.eye(3)[1]) == ["green"]
    assert written(np.eye(3)[[2, 0], None]) == written(np.eye(3)[[2, 0]]) == ["blue", "red"]
    with pytest.raises(UserError, match="width 4; the model needs 3"):
        written(np.ones(4))
    with pytest.raises(UserError, match="condition 2 holds a NaN"):
        written([[[0, 0, 0]], [[0, np.nan, 0]]])
    with pytest.raises(UserError, match="needs --condition"):
        sample.main([str(run)])


def test_a_conditioned_run_resumes_exactly(tmp_path):
    rows, flags = word_rows(tmp_path / "a.jsonl"), dict(dropout=0.2, slots=2, micro_batch=3)
    interrupted_at(3, rows, tmp_path / "broken", **flags)
    run_training(rows, tmp_path / "broken", **flags)
    assert_same_run(tmp_path / "broken", run_training(rows, tmp_path / "whole", **flags))


@pytest.mark.parametrize(
    "value, message",
    [
        ([1, 2, 3], "width 3"),
        ([1, float("nan")], "NaN"),
        ([1, 1e6], "65504"),
        ([[1, 2], [3]], "matrix"),
        ("ab", "matrix"),
    ],
)
def test_a_bad_condition_is_refused_with_its_row(value, message, tmp_path):
    rows = [{"text": "a", "encoder_hidden_states": condition} for condition in ([1, 2], value)]
    with pytest.raises(UserError, match=f"line 2.*{message}"):
        opened(write_rows(tmp_path / "a.jsonl", rows))


def test_a_row_without_its_condition_is_refused(tmp_path):
    rows = [{"text": "a", "encoder_hidden_states": condition} for condition in ([1, 2], None)]
    with pytest.raises(UserError, match="after .*line 1 has no condition"):
        opened(write_rows(tmp_path / "a.jsonl", rows))


def test_shards_of_matrices_are_stored_in_fp16_and_shuffled_together(tmp_path):
    datasets = pytest.importorskip("datasets")
    for shard in range(3):
        numbers = range(20 * shard, 20 * shard + 20)
        columns = {
            "input_ids": [[n, 1] for n in numbers],
            "encoder_hidden_states": [np.full((1 + n % 3, 2), n + 0.1).tolist() for n in numbers],
        }
        datasets.Dataset.from_dict(columns).save_to_disk(tmp_path / f"shard-{shard}")
    dataset = opened(tmp_path).dataset(8)
    for n, example in enumerate(flat(dataset)):
        assert np.array_equal(example.condition, np.full((1 + n % 3, 2), n + 0.1, np.float16))
    first_step = Sampler([dataset], batch_size=15).examples(0)
    assert {example.ids[0] // 20 for example in first_step} == {0, 1, 2}
    padded = pad_conditions([example.condition for example in flat(dataset)[:3]], CPU)
    assert padded.mask.sum(dim=1).tolist() == [1, 2, 3]
