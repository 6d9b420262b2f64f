"""The music recipe: captions, scores, and its commands from end to end."""

import json

import numpy as np
import pytest
import torch
from helpers import CPU, arguments, column, write_midi

import checkpoint
from errors import UserError
from recipes import common
from recipes.music import __main__ as music
from recipes.music import captions, files, midi
from recipes.music.corpus import Excerpts

mido, symusic = pytest.importorskip("mido"), pytest.importorskip("symusic")
pytest.importorskip("miditok")


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    """A T5 with random weights, and dropout that would show if it were on."""
    transformers, folder = pytest.importorskip("transformers"), tmp_path_factory.mktemp("t5")
    torch.manual_seed(0)
    sizes = dict(d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2, dropout_rate=0.5)
    transformers.T5Model(transformers.T5Config(vocab_size=384, **sizes)).save_pretrained(folder)
    transformers.ByT5Tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("music")
    for number in range(12):
        write_midi(folder / "in" / f"{number}.mid", bpm=[120, 100][number % 2], bars=8, seed=number)
    music.prepare([str(folder / "in"), "--out", str(folder / "data")])
    return folder / "data"


def test_varied_music_matches_its_varied_caption(data, codec):
    drawn = Excerpts(data, "train", 256, None).openings(100, 8)
    sums = music.judge([codec.decode(ids) for ids, *_ in drawn], [facts for *_, facts in drawn])
    assert sums == dict.fromkeys(music.SCORES, 100)
    assert len({facts.tonic for *_, facts in drawn}) == 12
    assert len({captions.tempo_bin(facts.tempo) for *_, facts in drawn}) == 9
    for _, caption, facts in drawn:
        assert (
            f"{captions.NOTES[facts.tonic]} major." in caption
            and "3/4" in caption
            and "violin" in caption
        )
        assert (
            str(facts.tempo) in caption
            or captions.TEMPO_WORDS[captions.tempo_bin(facts.tempo)] in caption
        )


def test_near_misses_count_only_where_they_should(tmp_path):
    c_major_at_100 = files.read_score(write_midi(tmp_path / "a.mid"))
    sums = music.judge([c_major_at_100], [midi.Facts(110, 9, True, "6/8", [0])])
    assert [name for name in sums if sums[name]] == [
        "readable",
        "tempo_within_one",
        "key_or_relative",
    ]


def test_half_the_captions_lose_a_fifth_to_a_half_of_their_sentences():
    caption, random = " ".join(f"S{n} is 1.5." for n in range(10)), np.random.default_rng(0)
    kept = [captions.sentences(captions.drop_sentences(caption, random)) for _ in range(1000)]
    lengths = [len(parts) for parts in kept]
    assert set(lengths) == {5, 6, 7, 8, 10} and 450 < lengths.count(10) < 550
    assert all(parts == sorted(parts) for parts in kept)


def test_the_caption_encoder_is_repeatable_and_its_memory_bounded(encoder, monkeypatch):
    monkeypatch.setattr(captions.CaptionEncoder, "MEMORY", 3)
    encode = captions.CaptionEncoder(str(encoder), CPU)
    [first] = encode(["One. Two."])
    for number in range(9):
        encode([f"Number {number}."])
    assert len(encode._known) <= 4 and np.array_equal(encode(["Other.", "One. Two."])[1], first)


def test_a_flag_for_reading_text_gets_a_warning(data, capsys):
    common.parse_training("", ["--data", str(data), "--include", "*.mid"], {"cpu": {}}, "music")
    assert "warning: --include does nothing" in capsys.readouterr().err


def test_train_generate_and_score(data, encoder, tmp_path, capsys):
    flags = dict(n_layer=1, n_head=2, n_embd=32, context=64, batch_size=8, steps=100, experts=2)
    flags |= dict(data=data, out=tmp_path / "run", encoder=encoder, best="metre", eval_every=0)
    music.train(arguments(flags))
    assert column(tmp_path / "run", "metre") == [1]
    loaded = checkpoint.load(tmp_path / "run")
    assert loaded.notes["remi"]["tokenization"] == "REMI" and loaded.notes["encoder"] == str(
        encoder
    )

    out = tmp_path / "a tune.mid"
    music.generate(
        [str(tmp_path / "run"), "--caption", "A waltz.", "--out", str(out), "--bars", "6"]
    )
    played = [
        message for message in mido.MidiFile(out) if message.type == "note_on" and message.velocity
    ]
    assert len(played) > 12 and out.with_suffix(".png").exists()  # more than one context holds
    capsys.readouterr()
    music.score([str(tmp_path / "run"), "--data", str(data), "--limit", "6"])
    found = json.loads(capsys.readouterr().out)
    assert (found["captions"], found["metre"], found["tempo_ceiling"]) == (
        6,
        1,
        1,
    ) and "key_floor" in found
    with pytest.raises(UserError, match="--tokenizer does not apply"):
        music.train([*arguments(flags), "--tokenizer", "gpt2"])
