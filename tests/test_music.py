"""The music recipe: captions, scores, and its commands from end to end."""

import json
import re
import shutil

import numpy as np
import pytest
import torch
from helpers import CPU, ROOT, arguments, column, write_midi, write_rows
from test_midi import write_song

import checkpoint
from errors import UserError
from recipes.common import Prepared
from recipes.encoders import FrozenEncoder
from recipes.music import __main__ as music
from recipes.music import captions, files, midi
from recipes.music.corpus import PIECES
from recipes.music.excerpts import Excerpts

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
    return str(folder / "data")


def test_varied_music_matches_its_varied_caption(data, codec):
    excerpts = Excerpts(data, "train", 256, None)
    excerpts.split = "test"  # for its wordings: it has too few pieces of its own
    drawn = excerpts.openings(100, 8)
    assert all(all(music.judge(codec.decode(ids), facts).values()) for ids, _, facts in drawn)
    assert len({facts.tonic for *_, facts in drawn}) == 12
    assert len({captions.tempo_bin(facts.tempo) for *_, facts in drawn}) == 9
    assert len({tuple(facts.programs) for *_, facts in drawn}) > 5
    for _, caption, facts in drawn:
        said, pace = caption.lower().replace("-", " "), captions.tempo_bin(facts.tempo)
        for words in (
            [f"{tonic} major" for tonic in captions.TONICS[facts.tonic]],
            ["3/4", "waltz time"],
            [str(facts.tempo), captions.MARKINGS[pace], *captions.PACES[pace]],
            *map(captions.instrument_names, facts.programs),
        ):
            assert any(word.lower() in said for word in words), (caption, words)


@pytest.mark.parametrize("split, thirds", [("train", {3, 4}), ("val", {4})])
def test_the_header_names_the_key_and_the_players_of_its_excerpt(data, codec, split, thirds):
    """All the pieces are in a major key, and only training plays some in minor."""
    excerpts, random, seen = Excerpts(data, split, 256, None), np.random.default_rng(0), set()
    for index in random.integers(len(excerpts), size=50):
        ids, caption, _ = excerpts.draw(index, random, sparse=True)
        bar = ids.tolist().index(codec.bar)
        heard = midi.facts_of(codec.decode(ids[bar:]))
        root, third, fifth, *programs = (int(codec.names[id].split("_")[1]) for id in ids[1:bar])
        assert (root % 12, third - root, fifth - root) == (heard.tonic, 4 - heard.minor, 7)
        assert programs == heard.programs and (not heard.minor or "minor" in caption)
        seen.add(third - root)
    assert seen == thirds


def test_a_passage_that_leans_to_the_relative_key_is_said_to_be_in_it(codec):
    c_major = midi.Facts(100, 0, False, "4/4", [0])
    for pitches, key in ([60, 64, 67, 69], (0, False)), ([60, 64, 69, 69, 64, 60, 67], (9, True)):
        ids = np.array([codec.ids[f"Pitch_{pitch}"] for pitch in [60, 67, *pitches * 4]])
        assert codec.in_its_own_key(ids, c_major)[1:3] == key


def test_held_out_wordings_state_every_fact_in_words_that_training_lacks():
    def shape(text):
        return re.sub(r"\W+", " ", text.lower())

    facts, random = midi.Facts(100, 4, True, "6/8", [42]), np.random.default_rng(0)
    trained = {shape(captions.write_caption(facts, captions.TOPICS, random)) for _ in range(2000)}
    words = {word for caption in trained for word in caption.split()}
    held_out = [w for split in ("val", "test") for w in captions.HELD_OUT[split]]
    assert len(set(held_out)) == 24
    for wording in held_out:
        assert all(f"{{{name}}}" in wording for name in ("key", "metre", "instruments"))
        assert re.search("{(pace|bpm|marking)}", wording)
        assert " / " in wording or set(shape(captions.fill(wording, facts, random)).split()) - words


@pytest.mark.parametrize(
    "caption, unknown",
    [
        ("A moderate tune in 3/4 for the Fiddle, at 105 bpm.", []),
        ("Very fast, in E minor and 7/8, for banjo.", ["Very fast", "minor", "7/8", "banjo"]),
        ("In common time at 200 beats per minute.", ["common time", "200 beats per minute"]),
        ("Violins and banjos in D dorian, at 400 bpm.", ["banjos", "dorian", "400 bpm"]),
    ],
)
def test_terms_that_training_never_had_are_found(caption, unknown):
    known = {t for n in (100, 250) for t in captions.terms(midi.Facts(n, 0, False, "3/4", [40]))}
    assert captions.unknown_terms(caption, known) == unknown


def test_an_instrument_is_known_by_any_words_of_its_name():
    known = captions.terms(midi.Facts(200, 0, False, "12/8", [33, 27, 4]))
    caption = "Fast, in 2/8, for electric bass, guitar, piano and harp."
    assert captions.unknown_terms(caption, known) == ["Fast", "2/8", "harp"]


def test_an_excerpt_closes_with_what_follows_it(data, codec):
    excerpts, random = Excerpts(data, "val", 64, None), np.random.default_rng(0)
    last = [excerpts.draw(index, random).ids[-1] for index in range(len(excerpts))]
    assert last == [codec.bar] * (len(last) - 1) + [codec.end] and len(last) > 1


def test_the_last_excerpt_keeps_the_key_of_its_piece(data, codec):
    excerpts = Excerpts(data, "val", 256, None)
    excerpts.vary = lambda ids, facts, *_: (ids, facts)
    excerpts.lines[excerpts.pieces[0]]["facts"][1] = 6  # the notes are in C major
    assert excerpts.draw(0, np.random.default_rng(0)).facts.tonic == 6


def test_songs_of_many_tracks_go_from_a_table_to_a_score(encoder, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(music, "TRAINING_SAMPLE", 2)
    # Each bar is the last by a chance of one in 17, so a piece needs the whole limit of 200.
    random, rows = np.random.default_rng(0), []
    for n in range(12):
        bass = [*[43] * 36, *[36] * 4]  # only the last of ten bars is on the tonic
        parts = {33: bass, 0: random.choice([60, 64, 67], 40), 48: [72] * 40, -1: [36, 38] * 20}
        path = write_song(tmp_path / f"{n}.mid", parts)
        score = symusic.Score(path)
        metres = (0, 4, 4), (96 * 8, 2, 8), (96 * 12, 4, 4)
        score.time_signatures = [
            symusic.TimeSignature(*metre) for metre in metres[: 1 + 2 * (n == 5)]
        ]
        score.dump_midi(path)
        row = dict(location=path.name, caption="A pop song. Electric bass, piano and drums play.")
        row |= dict(genre=["pop"], key="C major", time_signature="4/4", tempo=120, test_set=n < 3)
        rows.append(row)
    data, run = str(tmp_path / "data"), str(tmp_path / "run")
    table = write_rows(tmp_path / "train.json", rows)
    music.prepare([str(table), "--midi-root", str(tmp_path), "--out", data, "--velocities", "0"])
    assert "prepared 12 pieces" in capsys.readouterr().err
    flags = dict(n_layer=1, n_head=2, n_embd=32, context=128, batch_size=8, steps=150, eval_every=0)
    music.train(arguments(flags | dict(data=data, out=run, encoder=encoder)))
    capsys.readouterr()
    music.score([run, "--data", data, "--temperature", "0.5"])
    found = json.loads(capsys.readouterr().out)
    assert (found["pieces"], found["instruments"], found["metre"]) == (3, 1, 1)
    assert (found["ended_real"], found["ended"]) == (1, 1)

    monkeypatch.setattr(music, "MAX_BARS", 4)
    music.generate([run, "--caption", "Electric bass.", "--out", str(tmp_path / "a.mid")])
    said = capsys.readouterr().err
    assert "had not ended after 4 bars" in said and "like this" not in said


def test_a_model_that_has_not_learnt_to_end_writes_sixteen_bars(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/format-1/t5", tmp_path / "t5").parent)
    composer = music._load(music.Composing(str(ROOT / "tests/format-3/music"), device="cpu"))
    [ids] = composer.compose(["A tune."])
    assert (ids == midi.codec_of(composer.notes).bar).sum() == 16


def test_rare_kinds_of_music_are_repeated_in_training_alone(data, tmp_path):
    folder = shutil.copytree(data, tmp_path / "data")
    pieces = list(map(json.loads, (folder / "pieces.jsonl").read_text().splitlines()))
    for piece, metre in zip(pieces, ["6/8", *["2/4"] * 2, *["4/4"] * 9], strict=True):
        piece["facts"][3] = metre
    for split, expected in ("train", 3 + 2 * 2 + 9), ("val", 12):
        write_rows(folder / "pieces.jsonl", [piece | {"split": split} for piece in pieces])
        assert len(Excerpts(str(folder), split, 256, None)) == expected


def test_repeated_notes_are_counted_in_the_top_line():
    score, track = symusic.Score(), symusic.Track()
    for beat, pitch in enumerate([72, 72, 74, 76, 77]):
        track.notes.extend([symusic.Note(480 * beat, 480, p, 64) for p in (48, pitch)])
    score.tracks.append(track)
    assert music.repeated_notes([score, None]) == 0.25


@pytest.mark.parametrize(
    "tonic, minor, key", [(0, False, "C"), (10, False, "Bb"), (6, True, "F#m")]
)
def test_a_piece_is_saved_with_its_key_signature(tmp_path, tonic, minor, key):
    score = files.read_score(write_midi(tmp_path / "a.mid"))
    midi.sign_key(score, midi.Facts(100, tonic, minor, "3/4", [40]))
    (tmp_path / "b.mid").write_bytes(score.dumps_midi())
    assert [m.key for m in mido.MidiFile(tmp_path / "b.mid") if m.type == "key_signature"] == [key]


def test_near_misses_count_only_where_they_should(tmp_path):
    c_major_at_100 = files.read_score(write_midi(tmp_path / "a.mid"))
    sums = music.judge(c_major_at_100, midi.Facts(110, 9, True, "6/8", [0]))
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


def test_a_captions_vectors_do_not_depend_on_its_batch(encoder):
    encode = FrozenEncoder(str(encoder), CPU, "music").vectors
    [alone], [_, padded] = encode(["One. Two."]), encode(["Another, far longer.", "One. Two."])
    np.testing.assert_allclose(padded, alone, atol=1e-5)


def test_a_parsers_own_complaints_are_not_shown(tmp_path, capfd):
    for number in range(12):
        write_midi(tmp_path / "in" / f"{number}.mid", bars=8, seed=number)
    (tmp_path / "in" / "odd.abc").write_text("X:1\nM:4/4\nK:C\nA>B2 ^ |A|\n")
    music.prepare([str(tmp_path / "in"), "--out", str(tmp_path / "data")])
    shown = "".join(capfd.readouterr())
    assert "prepared 13 pieces" in shown and "line-char" not in shown


def test_train_generate_and_score(data, encoder, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(music, "TRAINING_SAMPLE", 4)
    flags = dict(n_layer=1, n_head=2, n_embd=32, context=64, batch_size=8, steps=80, experts=2)
    flags |= dict(data=data, out=tmp_path / "run", encoder=encoder, best="metre", eval_every=0)
    music.train(arguments(flags))
    assert column(tmp_path / "run", "metre") == [1]
    loaded = checkpoint.load(tmp_path / "run")
    assert loaded.notes["remi"]["tokenization"] == "REMI" and loaded.notes["encoder"] == str(
        encoder
    )

    out = tmp_path / "a tune.mid"
    music.generate(
        [str(tmp_path / "run"), "--caption", "A waltz in 7/8.", "--out", str(out), "--bars", "6"]
    )
    played = [
        message for message in mido.MidiFile(out) if message.type == "note_on" and message.velocity
    ]
    assert len(played) > 12 and out.with_suffix(".png").exists()  # more than one context holds
    said = capsys.readouterr().err
    assert "no music like this: 7/8" in said and re.search(r"out as: .* m..or, 3/4, \d+ BPM", said)
    music.score(
        [
            str(tmp_path / "run"),
            "--data",
            str(data),
            "--limit",
            "6",
            "--bars",
            "4",
            "--save",
            str(tmp_path / "saved"),
        ]
    )
    assert len(list(tmp_path.glob("saved/*.mid"))) == 6
    found = json.loads(capsys.readouterr().out)
    assert (found["ended_real"], found["ended"]) == (0, 0)  # both are cut after four bars
    assert (found["captions"], found["metre"], found["tempo_ceiling"]) == (
        6,
        1,
        1,
    ) and "key_floor" in found

    # Other tokens for the same pieces change neither the split nor what the model has written.
    plain = str(tmp_path / "plain")
    music.prepare([f"{data}/../in", "--out", plain, "--velocities", "0"])
    splits = [[line["split"] for line in Prepared(f, "music", PIECES).lines] for f in (data, plain)]
    assert splits[0] == splits[1]
    music.score([str(tmp_path / "run"), "--data", plain, "--limit", "6", "--bars", "4"])
    assert json.loads(capsys.readouterr().out) == found
    with pytest.raises(UserError, match="--tokenizer does not apply"):
        music.train([*arguments(flags), "--tokenizer", "gpt2"])
