"""Reading MIDI and ABC files, and their tokens."""

import json
import time
from functools import partial

import numpy as np
import pytest
import torch
from helpers import random_model, write_midi, write_rows

from errors import UserError
from generate import Sampling
from ingest.textfiles import Unusable
from recipes.music import __main__ as music
from recipes.music import composer, corpus, files, midi
from recipes.music.excerpts import Excerpts

mido, symusic = pytest.importorskip("mido"), pytest.importorskip("symusic")
pytest.importorskip("miditok")


def write_song(path, parts):
    """A track of quarter notes for each program's pitches. Program -1 is the drum kit."""
    score = symusic.Score(96)
    for program, pitches in parts.items():
        track = symusic.Track(program=max(program, 0), is_drum=program < 0)
        track.notes = [symusic.Note(96 * n, 96, pitch, 64) for n, pitch in enumerate(pitches)]
        score.tracks.append(track)
    score.dump_midi(path)
    return path


def notes(score):
    beat = score.ticks_per_quarter
    return sorted(
        (t.is_drum, 0 if t.is_drum else t.program, n.time / beat, n.pitch)
        for t in score.tracks
        for n in t.notes
    )


def test_tracks_drums_tempo_and_metre_survive_the_tokens(codec, tmp_path):
    score = files.read_score(write_midi(tmp_path / "a.mid", tonic=62, channels=(0, 1, 9)))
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
        sums = music.judge(score, midi.Facts(120, 0, False, "4/4", [0]))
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
    for reason in "parsed\tempty", "parsed\tcut", "without notes\tsilent", "--midi-root)\tgone":
        assert reason in listed

    heard = {}
    for split in "train", "val", "test":
        excerpts = Excerpts(str(tmp_path / "data"), split, 64, None)
        for index in range(len(excerpts)):
            ids, caption, facts = excerpts.draw(index, np.random.default_rng(0))
            assert len(ids) <= 65 and facts[:3] == (100, 6, True)
            ids = ids[1 + len(codec.header(facts)) :]
            assert ids[0] == codec.bar
            assert midi.facts_of(codec.decode(ids)).tempo == 100
            heard.setdefault((split, caption[8:]), []).extend(
                n[3] for n in notes(codec.decode(ids))
            )
    assert len(heard) == 5 and ("test", "1.mid") in heard
    for (_, name), pitches in heard.items():
        assert pitches == [note[3] for note in notes(files.read_score(good[name]))]

    music.prepare(words)  # nothing has changed
    write_midi(root / "gone.mid")
    with pytest.raises(UserError, match="holds other data"):
        music.prepare(words)


@pytest.mark.parametrize("limit", ["MAX_BYTES", "MAX_NOTES", "MAX_BEATS"])
def test_a_piece_past_a_limit_is_refused(limit, tmp_path, monkeypatch):
    path = write_midi(tmp_path / "a.mid")
    assert files.read_score(path).note_num() > 3
    monkeypatch.setattr(files, limit, 3)
    with pytest.raises(Unusable, match=" 3 (bytes|notes|beats)"):
        files.read_score(path)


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


def changing(tmp_path, metres, tempos):
    """24 quarter notes under these (beat, ...) changes, as the tokens and the facts have them."""
    score = symusic.Score(write_midi(tmp_path / "a.mid", bars=8))
    score.time_signatures = [symusic.TimeSignature(int(96 * beat), *m) for beat, *m in metres]
    score.tempos = [symusic.Tempo(96 * beat, bpm) for beat, bpm in tempos]
    score.dump_midi(tmp_path / "a.mid")
    return files.read_score(tmp_path / "a.mid")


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


def test_a_piece_with_no_bar_that_can_be_written_is_left_out(tmp_path):
    with pytest.raises(Unusable, match="cannot spell"):
        changing(tmp_path, [(0, 11, 8)], [])


@pytest.mark.parametrize(
    "metres, bars, cut",
    [
        ([(0, 4, 4), (8, 2, 8), (9, 3, 4)], "4/4 4/4 1/4 3/4 3/4 3/4 3/4 3/4", (0, 0)),
        ([(0, 8, 4)], "4/4 4/4 4/4 4/4 4/4 4/4", (0, 0)),
        ([(0, 12, 16)], "3/4 3/4 3/4 3/4 3/4 3/4 3/4 3/4", (0, 0)),
        ([(0, 4, 4), (8, 11, 8), (13.5, 4, 4)], "4/4 4/4 4/4 4/4 4/4", (8, 13.5)),
        ([(0, 11, 8), (11, 4, 4)], "4/4 4/4 4/4 4/4", (0, 11)),
        ([(0, 4, 4), (12, 11, 8)], "4/4 4/4 4/4", (12, 24)),
        ([(0, 4, 4), (10, 3, 4)], "4/4 4/4 3/4 3/4 3/4 3/4 3/4", (8, 10)),
    ],
)
def test_the_bars_that_can_be_written_are_kept(metres, bars, cut, codec, tmp_path):
    start, stop = cut
    whole = [note[2:] for note in notes(changing(tmp_path, [(0, 4, 4)], []))]
    expected = [(beat, pitch) for beat, pitch in whole if beat < start]
    expected += [(beat - stop + start, pitch) for beat, pitch in whole if beat >= stop]
    ids = codec.encode(changing(tmp_path, metres, []))
    assert [codec.names[id][8:] for id in ids[codec.kinds[ids] == "TimeSig"]] == bars.split()
    assert [note[2:] for note in notes(codec.decode(ids))] == expected


def test_a_tempo_that_is_set_in_a_cut_bar_holds_after_it(codec, tmp_path):
    score = changing(tmp_path, [(0, 4, 4), (8, 11, 8), (19, 4, 4)], [(0, 60), (9, 90), (12, 180)])
    again = codec.decode(codec.encode(score))
    assert [(t.time / again.tpq, round(t.qpm)) for t in again.tempos] == [(0, 60), (8, 180)]


@pytest.mark.parametrize("ending", ['["Coda" cBAG|]', '["last time"[ce]BAG|]'])
def test_an_abc_tune_with_a_named_ending_is_listed(ending, tmp_path):
    bodies = [f"|:CDEF|[1 GABc:|{ending}", '["C"CEG]DEF|', 'CDEG|% ["Coda" |', "|:C4|[1 E4:|[2 D4|"]
    tunes = [f"X:1\nM:4/4\nL:1/4\nK:C\n{body}\n" for body in bodies]
    (tmp_path / "a.abc").write_text("\n".join(tunes))
    music.prepare([str(tmp_path / "a.abc"), "--out", str(tmp_path / "data")])
    [_, listed] = (tmp_path / "data" / "skipped.tsv").read_text().splitlines()
    assert "named ending" in listed and listed.endswith("tune 1")


def test_a_file_is_rewritten_only_for_a_pedal_or_a_borrowed_program(tmp_path, monkeypatch):
    path = write_midi(tmp_path / "a.mid", channels=(0, 1))
    monkeypatch.delattr(mido.MidiFile, "save")
    assert files.read_score(path).note_num() == 24


def test_a_velocity_past_127_is_clipped(tmp_path):
    path = write_midi(tmp_path / "a.mid")
    path.write_bytes(path.read_bytes().replace(b"\x90\x3c\x40", b"\x90\x3c\xc8", 1))
    assert files.read_score(path).tracks[0].notes[0].velocity == 127


def test_a_restated_metre_and_one_after_the_last_note_shift_nothing(codec, tmp_path):
    score = changing(tmp_path, [(0, 4, 4), (5, 4, 4), (8, 3, 4), (24, 11, 8)], [])
    assert [note[2] for note in notes(codec.decode(codec.encode(score)))] == list(range(24))


@pytest.mark.parametrize("own_track", [False, True])
@pytest.mark.parametrize("channel, ends", [(0, [2, 4, 4, 6, 7, 10]), (9, [1, 2, 3, 6, 7, 10])])
def test_the_pedal_holds_a_note_until_it_is_lifted_or_struck_again(
    own_track, channel, ends, tmp_path
):
    def track(events):
        return mido.merge_tracks(
            [[mido.Message(kind, channel=channel, time=96 * t, **more)] for t, kind, more in events]
        )

    played = [(0, 1, 60), (1, 2, 64), (2, 3, 60), (3, 6, 67), (6, 7, 72), (9, 10, 48)]
    keys = [(start, "note_on", dict(note=pitch)) for start, _, pitch in played]
    keys = [(end, "note_off", dict(note=pitch)) for _, end, pitch in played] + keys
    moves = [(0, 127), (4, 20), (7, 127), (8, 0), (9, 64), (12, 100)]  # the last is never lifted
    pedal = [(beat, "control_change", dict(control=64, value=value)) for beat, value in moves]
    reset = 0, "control_change", dict(control=64, value=0)
    tracks = [track([reset, *keys]), track(pedal)] if own_track else [track(keys + pedal)]
    mido.MidiFile(ticks_per_beat=96, tracks=tracks).save(tmp_path / "a.mid")
    [heard] = [t for t in files.read_score(tmp_path / "a.mid").tracks if len(t.notes)]
    assert [note.end / 96 for note in heard.notes] == ends


def test_the_pedal_outlasts_a_change_of_program(tmp_path):
    on, off = (partial(mido.Message, kind, time=96) for kind in ("note_on", "note_off"))
    pedal = partial(mido.Message, "control_change", control=64)
    change = mido.Message("program_change", program=4)
    track = [pedal(value=127), on(note=60), off(note=60), change, on(note=62), off(note=62)]
    track += [pedal(time=96), on(note=64), off(note=64)]
    mido.MidiFile(ticks_per_beat=96, tracks=[mido.MidiTrack(track)]).save(tmp_path / "a.mid")
    score = files.read_score(tmp_path / "a.mid")
    found = sorted((n.pitch, t.program, n.end / 96) for t in score.tracks for n in t.notes)
    assert found == [(60, 0, 5), (62, 4, 5), (64, 4, 7)]


@pytest.mark.parametrize(
    "body, beats",
    [
        ('C D E F|\n"G"\nG4|', [0, 1, 2, 3, 4]),
        ('|:"C"C3\nc:|"C"C4|', [0, 3, 4, 7, 8]),
        ('V:1\n"C"c4|\nV:2\n"G"C4|', [0, 0]),
        ('"C"C4|C4|\nM:6/4\n"G"G6|', [0, 4, 8]),
        ("C2 D2-|D2 E2|", [0, 2, 6]),
        ("G-|G2 E2|C4|", [3, 6, 8]),
    ],
)
def test_abc_notes_fall_where_they_are_written(body, beats, tmp_path):
    score = files.read_score(tmp_path, f"X:1\nM:4/4\nL:1/4\nK:C\n{body}\n")
    assert [round(note[2]) for note in notes(score)] == beats


def test_abc_chord_symbols_are_not_played(tmp_path):
    tune = 'X:1\nT:A "tune"\nM:4/4\nL:1/4\nQ:"Slowly" 1/4=70\nK:G\n{}D|{}G B d B|{}A F D F|\n'
    with_chords = files.read_score(tmp_path, tune.format('"D7"', '"G""Em"', '"^loud"'))
    assert notes(with_chords) == notes(files.read_score(tmp_path, tune.format("", "", "")))
    assert with_chords.note_num() == 9 and midi.facts_of(with_chords).tempo == 70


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


@pytest.mark.parametrize("bass", [[0], [0, 0, 7, 5], [0, 4, 7, 9, 10, 9, 7, 4]])
def test_songs_that_share_only_a_pulse_or_a_bass_line_are_not_one_tune(bass, tmp_path):
    random, rows = np.random.default_rng(0), []
    for n in range(12):
        low = np.resize(bass, 64) + 36 + n if n < 6 else random.integers(36, 50, 64)
        write_song(tmp_path / f"{n}.mid", {33: low, 0: random.integers(55, 70, 64)})
        rows.append({"location": f"{n}.mid", "caption": "A song.", "test_set": n == 0})
    music.prepare([str(write_rows(tmp_path / "c.json", rows)), "--out", str(tmp_path / "data")])
    pieces = map(json.loads, (tmp_path / "data" / "pieces.jsonl").read_text().splitlines())
    assert [piece["name"] for piece in pieces if piece["split"] == "test"] == ["0.mid"]


def test_a_large_group_of_versions_is_found_in_linear_time():
    began = time.process_time()
    groups = corpus.tunes({n: corpus.Sketch(b"same", []) for n in range(20_000)})
    assert groups == [set(range(20_000))] and time.process_time() - began < 2


def test_a_version_of_two_tunes_joins_them():
    phrases = [range(10), range(10, 20), range(50, 60), range(20), range(10, 20)]
    sketches = {n: corpus.Sketch(bytes([n]), list(own)) for n, own in enumerate(phrases)}
    assert corpus.tunes(sketches) == [{0, 1, 3, 4}, {2}]


def test_versions_of_a_tune_are_grouped_whatever_their_introductions():
    rng = np.random.default_rng(0)

    def sketch(*parts):
        score, track = symusic.Score(), symusic.Track()
        track.notes = [symusic.Note(99 * n, 99, p, 64) for n, p in enumerate(np.concatenate(parts))]
        score.tracks.append(track)
        return corpus.sketch(score)

    tunes = rng.integers(50, 70, (30, 80))
    intros = [sketch(rng.integers(50, 70, 9 + n), tune + 3) for n, tune in enumerate(tunes)]
    sketches = dict(enumerate([*map(sketch, tunes), *intros]))
    assert corpus.tunes(sketches) == [{n, 30 + n} for n in range(30)]


def short_bars(codec, end):
    """A model with this logit for the end token, and a list that grows with each forward pass."""
    model = random_model(vocab_size=len(codec.tokenizer), context=64, condition_width=4)
    logits, passes = torch.zeros(len(codec.tokenizer)), []
    for name in "TimeSig_4/4", "Position_0", "Program_0", "Pitch_60", "Duration_1.0.12":
        logits[codec.ids[name]] = 50
    logits[codec.ids["Program_0"]] = 75
    logits[codec.bar] = 100
    logits[codec.end] = end

    def exact_logits(x):
        passes.append(1)
        found = logits.repeat(*x.shape[:-1], 1)
        found[..., codec.bar] *= len(passes) % 7 == 0  # so that no bar stays empty
        return found

    model.exact_logits = exact_logits
    return model, passes


def test_composing_stops_at_the_last_bar(codec):
    model, passes = short_bars(codec, 0)
    piece = composed(codec, model, [], 2)
    assert (piece == codec.bar).sum() == 2 and len(piece) < 40
    assert len(passes) == len(piece) + 1  # the first `Bar` is given; then come one more and the end


@pytest.mark.parametrize(
    "end, may_end, tonic, bars, ended",
    [
        (200, True, 60, 8, True),
        (200, True, 72, 8, True),
        (200, True, 62, 12, False),  # the model only plays C
        (0, True, 60, 12, False),
        (200, False, 60, 12, False),
    ],
)
def test_a_piece_ends_on_its_tonic_or_at_the_limit(end, may_end, tonic, bars, ended, codec):
    head = [codec.tokenizer.start, codec.ids[f"Pitch_{tonic}"]]
    model, _ = short_bars(codec, end)
    given = [np.zeros((1, 4), np.float32)] * 2, Sampling(temperature=1), 12, may_end
    for piece in composer.write_bars(model, codec, [head] * 2, *given):
        assert (piece == codec.bar).sum() == bars and (piece == codec.end).sum() == ended
        assert codec.kinds[piece[-2]] == "Duration" or not ended


def composed(codec, model, header, bars):
    head = [codec.tokenizer.start, *header]
    given = [np.zeros((1, 4), np.float32)], Sampling(temperature=1), bars
    return composer.write_bars(model, codec, [head], *given)[0]


def test_only_the_instruments_of_the_header_play(codec):
    model = random_model(vocab_size=len(codec.tokenizer), context=64, condition_width=4)
    header = codec.header(midi.Facts(100, 0, False, "4/4", [40, 42]))
    for given in header, []:
        piece = composed(codec, model, given, 2)
        played = set(piece[codec.kinds[piece] == "Program"].tolist())
        assert played and (played <= set(header)) == bool(given)


def test_a_piece_keeps_the_metre_that_it_opens_in(codec):
    model = random_model(vocab_size=len(codec.tokenizer), context=24, condition_width=4)
    logits = torch.zeros(len(codec.tokenizer))  # any metre, and short bars
    logits[codec.bar] = 6
    model.exact_logits = lambda x: logits.repeat(*x.shape[:-1], 1)
    given = [np.zeros((1, 4), np.float32)] * 6, Sampling(temperature=1), 20
    pieces = composer.write_bars(model, codec, [[codec.tokenizer.start]] * 6, *given)
    metres = [piece[codec.kinds[piece] == "TimeSig"].tolist() for piece in pieces]
    assert all(own == own[:1] * 20 for own in metres) and len({own[0] for own in metres}) > 1


def test_bars_longer_than_the_context_are_kept(codec):
    model = random_model(vocab_size=len(codec.tokenizer), condition_width=4)
    logits = torch.zeros(len(codec.tokenizer))  # it would play one chord for ever
    logits[[codec.ids["TimeSig_4/4"], codec.ids["Position_0"]]] = 50
    for name in "Program_0", "Pitch_60", "Velocity_127", "Duration_1.0.12":
        logits[codec.ids[name]] = 100
    model.exact_logits = lambda x: logits.repeat(*x.shape[:-1], 1)
    onsets = [note[2] for note in notes(codec.decode(composed(codec, model, [], 3)))]
    assert onsets == [0] * 3 + [4] * 3 + [8] * 3
