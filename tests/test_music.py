import json

import numpy as np
import pytest
import torch
from helpers import CPU, arguments, column, random_model, write_rows

import checkpoint
from errors import UserError
from recipes import captions, composer, midi, music
from recipes.music_data import Excerpts

mido, symusic = pytest.importorskip("mido"), pytest.importorskip("symusic")
pytest.importorskip("miditok")
MAJOR = [0, 4, 7, 0, 2, 4, 5, 7, 9, 11, 12, 7]


def write_midi(path, tonic=60, bars=4, bpm=100, metre=(3, 4), channels=(0,), seed=0):
    """A scale-like tune of quarter notes, written by another library than the one that reads it."""
    file = mido.MidiFile(ticks_per_beat=96)
    file.add_track().extend([
        mido.MetaMessage("set_tempo", tempo=mido.bpm2tempo(bpm)),
        mido.MetaMessage("time_signature", numerator=metre[0], denominator=metre[1]),
    ])  # fmt: skip
    for channel in channels:
        track = file.add_track()
        track.append(mido.Message("program_change", channel=channel, program=40 + channel))
        for beat in range(bars * 3):
            note = dict(channel=channel, note=tonic + MAJOR[(beat + seed) % 12])
            track += [mido.Message("note_on", **note), mido.Message("note_off", time=96, **note)]
    path.parent.mkdir(exist_ok=True)
    file.save(path)
    return path


def notes(score):
    beat = score.ticks_per_quarter
    return sorted(
        (t.is_drum, 0 if t.is_drum else t.program, n.time / beat, n.pitch)
        for t in score.tracks
        for n in t.notes
    )


@pytest.fixture(scope="module")
def codec():
    return midi.open_codec(midi.describe_remi(8))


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


def test_tracks_drums_tempo_and_metre_survive_the_tokens(codec, tmp_path):
    score = midi.read_score(write_midi(tmp_path / "a.mid", tonic=62, channels=(0, 1, 9)))
    again = codec.decode(codec.encode(score))
    assert notes(again) == notes(score)
    assert midi.facts_of(again) == (100, 2, False, "3/4", [-1, 40, 41])
    moved = codec.decode(codec.scale_tempo(codec.transpose(codec.encode(score), 3), 100, 59))
    assert midi.facts_of(moved)[:3] == (55, 5, False)
    assert [n for n in notes(moved) if n[0]] == [n for n in notes(score) if n[0]]  # the drums stay
    assert codec.transpose(codec.encode(score), 60) is None


def test_random_ids_are_a_readable_file_or_a_counted_failure(codec, tmp_path):
    random, readable = np.random.default_rng(0), 0
    for trial in range(60):
        ids = random.integers(len(codec.tokenizer), size=200).tolist()
        if trial % 2:  # random, but within the grammar
            ids = [codec.bar]
            while len(ids) < 200:
                ids.append(random.choice(np.flatnonzero(codec.follows[ids[-1]])))
        score = codec.decode(ids)
        sums = music.judge([score], [midi.Facts(120, 0, False, "4/4", [0])])
        if score is not None:
            (tmp_path / "a.mid").write_bytes(score.dumps_midi())
            assert any(message.type == "note_on" for message in mido.MidiFile(tmp_path / "a.mid"))
        readable += sums["readable"]
    assert 20 < readable < 60


def test_junk_is_listed_and_captions_stay_with_their_files(codec, tmp_path):
    root = tmp_path / "midi"
    good = {f"{n}.mid": write_midi(root / f"{n}.mid", 50 + n, seed=n + 1) for n in range(3)}
    good["drums.mid"] = write_midi(root / "drums.mid", channels=(9,), seed=7)
    good["long.mid"] = write_midi(root / "long.mid", bars=300)
    (root / "empty.mid").touch()
    (root / "cut.mid").write_bytes(good["0.mid"].read_bytes()[:60])
    write_midi(root / "silent.mid", bars=0)
    names = [f"{name}.mid" for name in ("empty", 0, "cut", 1, "silent", "gone", 2, "drums", "long")]
    rows = [
        {"location": n, "caption": f"This is {n}", "test_set": n == "1.mid", "key": "F# minor"}
        for n in names
    ]
    manifest = write_rows(tmp_path / "c.jsonl", rows)
    words = [str(word) for word in (manifest, "--midi-root", root, "--out", tmp_path / "data")]
    music.prepare(words)
    listed = (tmp_path / "data" / "skipped.tsv").read_text()
    for reason in "is empty)\tempty", "parsed)\tcut", "no notes)\tsilent", "--midi-root)\tgone":
        assert reason in listed

    heard = {}
    for split in "train", "val", "test":
        excerpts = Excerpts(tmp_path / "data", split, 64, None)
        for index in range(len(excerpts)):
            ids, caption, facts = excerpts.draw(index, np.random.default_rng(0))
            assert len(ids) <= 65 and ids[1] == codec.bar and facts[:3] == (100, 6, True)
            assert midi.facts_of(codec.decode(ids)).tempo == 100
            heard.setdefault((split, caption[8:]), []).extend(
                n[3] for n in notes(codec.decode(ids))
            )
    assert len(heard) == 5 and ("test", "1.mid") in heard
    for (_, name), pitches in heard.items():
        assert pitches == [note[3] for note in notes(midi.read_score(good[name]))]

    music.prepare(words)  # nothing has changed
    write_midi(root / "gone.mid")
    with pytest.raises(UserError, match="holds other data"):
        music.prepare(words)


@pytest.mark.parametrize("limit", ["MAX_BYTES", "MAX_NOTES", "MAX_BEATS"])
def test_a_piece_past_a_limit_is_refused(limit, tmp_path, monkeypatch):
    path = write_midi(tmp_path / "a.mid")
    assert midi.read_score(path).note_num() > 3
    monkeypatch.setattr(midi, limit, 3)
    with pytest.raises(ValueError, match=" 3 (bytes|notes|beats)"):
        midi.read_score(path)


def test_abc_tunes_bring_their_key_and_metre(tmp_path):
    tunes = [
        f"X:{n}\r\nT:Caf\xe9\r\nM:6/8\r\nL:1/8\r\nK:Em\r\nEFG {note}Bc|BGF E3|\r\n"
        for n, note in enumerate("ABG")
    ]
    (tmp_path / "tunes.ABC").write_bytes("\r\n".join(tunes).encode("cp1252"))
    music.prepare([str(tmp_path / "tunes.ABC"), "--out", str(tmp_path / "data")])
    pieces = [json.loads(line) for line in (tmp_path / "data" / "pieces.jsonl").open()]
    assert [piece["facts"][1:4] for piece in pieces] == [[4, True, "6/8"]] * 3
    assert sorted(piece["split"] for piece in pieces) == ["test", "train", "val"]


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


def changing(tmp_path, metres, tempos):
    """24 quarter notes under these (beat, ...) changes, as the tokens and the facts have them."""
    score = symusic.Score(write_midi(tmp_path / "a.mid", bars=8))
    score.time_signatures = [symusic.TimeSignature(int(96 * beat), *m) for beat, *m in metres]
    score.tempos = [symusic.Tempo(96 * beat, bpm) for beat, bpm in tempos]
    score.dump_midi(tmp_path / "a.mid")
    return midi.read_score(tmp_path / "a.mid")


@pytest.mark.parametrize(
    "metres, first_note",
    [([(0, 1, 4), (1, 3, 4)], 2), ([(0, 1, 8), (0.5, 3, 4)], 2.5), ([(0, 4, 4), (0, 3, 4)], 0)],
)
def test_a_pickup_bar_is_not_the_metre(metres, first_note, codec, tmp_path):
    again = codec.decode(codec.encode(changing(tmp_path, metres, [(0, 240), (0, 70)])))
    assert (midi.facts_of(again).metre, midi.facts_of(again).tempo) == ("3/4", 70)
    assert notes(again)[0][2] == first_note and len(notes(again)) == 24


def test_an_excerpts_facts_are_its_own(codec, tmp_path):
    score = changing(tmp_path, [(0, 4, 4), (8, 3, 4)], [(0, 60), (8, 180)])
    ids, whole = codec.encode(score), midi.facts_of(score)
    bars = np.flatnonzero(ids == codec.bar)
    for bar, tempo, metre in (1, 60, "4/4"), (4, 180, "3/4"):
        heard = codec.heard_in(codec.excerpt(ids, bars[bar], bars[bar + 1]), whole)
        assert (heard.tempo, heard.metre, whole.tempo) == (tempo, metre, 180)


def test_versions_of_a_tune_stay_in_one_split(tmp_path):
    for tune in range(4):
        for version in range(3):
            write_midi(
                tmp_path / "in" / f"{tune}-{version}.mid",
                60 + version,
                bpm=90 + 9 * version,
                seed=tune,
            )
    music.prepare([str(tmp_path / "in"), "--out", str(tmp_path / "data")])
    pieces = [json.loads(line) for line in (tmp_path / "data" / "pieces.jsonl").open()]
    assert len(pieces) == 12 and len({(p["name"][-7], p["split"]) for p in pieces}) == 4


def test_bars_longer_than_the_context_are_kept(codec, monkeypatch):
    def endless_bar(model, codec, openings, conditions, sampling):
        note = [
            codec.ids[name] for name in ("Program_0", "Pitch_60", "Velocity_127", "Duration_1.0.12")
        ]
        bar = [codec.bar, codec.ids["TimeSig_4/4"], codec.downbeat, *note * 9]
        return [bar[len(openings[0]) : 16]]

    monkeypatch.setattr(composer, "_write", endless_bar)
    [piece] = composer.compose(random_model(), codec, [None], music.SAMPLING, bars=3)
    assert [note[2] for note in notes(codec.decode(piece))] == [0] * 3 + [4] * 3 + [8] * 3


def test_near_misses_count_only_where_they_should(tmp_path):
    c_major_at_100 = midi.read_score(write_midi(tmp_path / "a.mid"))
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
