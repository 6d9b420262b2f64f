"""The recipes' inputs as they are published."""

import gzip
import json
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from helpers import PITCHES, source, write, write_midi, write_rows, write_tones

import plan
from config import Reading, make_settings
from errors import UserError
from ingest.textfiles import Unusable
from recipes.common import Rejects
from recipes.molecules.__main__ import main as molecules_main
from recipes.molecules.chemistry import canonical
from recipes.molecules.corpus import Files, read_molecules
from recipes.music import __main__ as music
from recipes.music import files
from recipes.music.__main__ import main as music_main
from recipes.speech import audio, manifests, wer
from recipes.speech.__main__ import main as speech_main
from recipes.speech.corpus import Recordings
from support.console import Skipped

MOLECULES = ["CCO", "CC(=O)O", "ClCCl", "C[C@H](N)CO"]
SPACED = ["C C O", "C C ( = O ) O", "Cl C C l", "C [C@H] ( N ) C O"]
LISTS = {
    "spaced.txt": "\n".join(SPACED),
    "spaced with names.smi": "\r\n".join(f"{s} name{n}" for n, s in enumerate(SPACED)),
    "spaced.csv": "id;SMILES\n" + "\n".join(f"{n};{s}" for n, s in enumerate(SPACED)),
    "id first.txt": "\n\n".join(f"{n}\t{s}" for n, s in enumerate(MOLECULES)),
    "CID-SMILES": "\n".join(f"Z{n} {s}" for n, s in enumerate(MOLECULES)),
    "names first.txt": "\n".join(f"{'vitamin C ' * n}a {s}" for n, s in enumerate(MOLECULES)),
    "commas.txt": "# a title\n" + "\n".join(f'"{n}","{s}"' for n, s in enumerate(MOLECULES)),
    "real.cxsmiles": "smiles\tid\n" + "\n".join(f"{s} |&1:1,3|\tZ" for s in MOLECULES),
    "bare.cxsmiles": "\n".join(f"{s} |r| name" for s in MOLECULES),
    "rows.jsonl": "\n".join(json.dumps({"SMILES": s}) for s in MOLECULES),
}


def molecules_in(path, content, **flags):
    pytest.importorskip("rdkit")
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    found, _ = read_molecules(source(path), Files(**flags), None, skipped := Skipped())
    return found, skipped.counts.total()


@pytest.mark.parametrize("name", LISTS)
def test_molecules_in_every_form(name, tmp_path):
    assert molecules_in(tmp_path / name, LISTS[name]) == (MOLECULES, 0)


def test_a_compressed_sdf(tmp_path):
    chem = pytest.importorskip("rdkit.Chem")
    blocks = [chem.MolToMolBlock(chem.MolFromSmiles(s)) + "$$$$\n" for s in MOLECULES]
    blocks.insert(1, "a broken\n\n\nrecord\n$$$$\n")
    sdf = gzip.compress("".join(blocks).replace("\n", "\r\n").encode())
    assert molecules_in(tmp_path / "a.SDF.gz", sdf) == (MOLECULES, 1)
    with pytest.raises(UserError, match="is damaged"):
        molecules_in(tmp_path / "a.SDF.gz", sdf[:-20])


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
        ("a.txt", "name\tsmiles\nethyl alcohol\tOCC\nb\tCCN\n"),
    ],
)
def test_files_as_people_save_them(name, content, tmp_path):
    assert molecules_in(tmp_path / name, content) == (["CCO", "CCN"], 0)


@pytest.mark.parametrize("name", ["a.csv", "a.smi"])
@pytest.mark.parametrize("header", ["a,b", "smiles,iso_smiles"])
def test_an_unclear_column_is_asked_for(name, header, tmp_path):
    content = f"{header}\nCC,CCO\n"
    assert molecules_in(tmp_path / name, content, column=header.split(",")[1]) == (["CCO"], 0)
    if (name, header) != ("a.smi", "a,b"):  # which is a bare list
        with pytest.raises(UserError, match="--column"):
            molecules_in(tmp_path / name, content)


def test_a_long_molecule_is_left_out_and_a_broken_one_is_not_its_first_atom(tmp_path):
    content = "CCO\n" + "C" * 1001 + "\nC C ( O\nN 7\n"
    assert molecules_in(tmp_path / "a.smi", content) == (["CCO", "N"], 2)


def pieces_of(source, tmp_path):
    pytest.importorskip("miditok")
    music.prepare([str(source), "--out", str(tmp_path / "out")])
    return list(map(json.loads, (tmp_path / "out/pieces.jsonl").read_text().splitlines()))


@pytest.mark.parametrize(
    "metre, opening, first_note",
    [
        ("6/8", "A|", 2.5),
        ("6/8", '|:"A7"(3ABc | ', 2),
        ("6/8", "% a pickup | with a rest\nzA|:", 2.5),
        ("3/4", "P:A\n!p!A>B|\\\n", 2),
        ("6/8", "[|ABc def|", 0),
    ],
)
def test_an_abc_pickup_leaves_the_bar_lines_in_place(metre, opening, first_note, tmp_path, codec):
    tune = f"X:1\nT:A tune\nM:{metre}\nL:1/8\nK:D\n{opening}g6|a6|b6|]\n"
    score = files.read_score(tmp_path, tune)
    onsets = [note.time / score.ticks_per_quarter for note in score.tracks[0].notes]
    assert [onsets[0], *onsets[-3:]] == pytest.approx([first_note, 3, 6, 9], abs=0.02)
    names = [codec.names[id] for id in codec.encode(score)]
    assert {name for name in names if name.startswith("TimeSig")} == {f"TimeSig_{metre}"}


def test_an_abc_mode_keeps_its_tonic(tmp_path):
    keys = {"Edor": [4, True], " E Dorian": [4, True], "AMix": [9, False], "Bm": [11, True]}
    keys |= {"D clef=treble": [2, False], "F#phr": [6, True]}
    pairs = zip(keys, "DEFGAB", strict=True)
    tunes = [f"X:1\nM:4/4\nL:1/4\nK:{key}\nDEFG|ABc{last}|\n" for key, last in pairs]
    (tmp_path / "a.abc").write_text("\n".join(tunes))
    found = [piece["facts"][1:3] for piece in pieces_of(tmp_path / "a.abc", tmp_path)]
    assert found == list(keys.values())


def test_an_abc_files_header_holds_for_its_tunes(tmp_path, codec):
    text = "%abc\nM:3/4\nL:1/4\n\nX:1\nK:G\nGAB|cde|\n\nX:2\nM:2/4\nK:G\nGA|Bc|\n"
    (tmp_path / "a.abc").write_text(text)
    tunes = files.abc_tunes(tmp_path / "a.abc")
    scores = [files.read_score(tmp_path, tune) for tune in tunes]
    found = [(s.time_signatures[0].numerator, round(s.end() / s.ticks_per_quarter)) for s in scores]
    assert found == [(3, 6), (2, 4)]


def test_a_program_from_another_track_and_a_riff_wrapping(tmp_path, codec):
    mido, path = pytest.importorskip("mido"), write_midi(tmp_path / "a.mid", channels=(0, 1))
    expected, file = codec.encode(files.read_score(path)).tolist(), mido.MidiFile(path)
    file.tracks[0] += [file.tracks[1].pop(0), file.tracks[2].pop(0)]
    file.save(path)
    assert [track.program for track in files.read_score(path).tracks] == [40, 41]
    inner = b"RMIDdata" + path.stat().st_size.to_bytes(4, "little") + path.read_bytes() + b"LIST"
    path.write_bytes(b"RIFF" + len(inner).to_bytes(4, "little") + inner)
    assert codec.encode(files.read_score(path)).tolist() == expected


def test_a_sheet_is_a_manifest(tmp_path):
    for n in range(4):
        write_midi(tmp_path / f"{n}.mid", seed=n, bars=2)
    rows = "".join(f"{n}.mid;A tune, no. {n}\n" for n in range(4))
    (tmp_path / "a.csv").write_text(f"My tunes\nLocation;Caption\n{rows}0.mid;\n")
    captions = [piece["caption"] for piece in pieces_of(tmp_path / "a.csv", tmp_path)]
    assert captions == [f"A tune, no. {n}" for n in range(4)]


def test_offset_and_duration_select_a_segment(tmp_path):
    path = write_tones(tmp_path / "a.wav", ["low", "mid", "top"] * 4)
    [whole] = audio.read_parts(manifests.Utterance(path=path))
    segments = [dict(offset=0, duration=0.3), dict(start=0.5, end=0.7), dict(offset=1)]
    segments += [dict(duration=1.19), dict(offset=1, duration=2)]
    rows = [dict(audio_filepath="a.wav", text="x") | segment for segment in segments]
    *good, bad = manifests.read_utterances(
        source(write_rows(tmp_path / "a.json", rows)), Reading(), Skipped()
    )
    for u, (start, stop) in zip(good, [(0, 3), (5, 7), (10, 12), (0, 12)], strict=True):
        [clip] = audio.read_parts(u)
        np.testing.assert_allclose(clip, whole[1600 * start : 1600 * stop], atol=1e-5)
    with pytest.raises(Unusable, match="end before their segment"):
        list(audio.read_parts(bad))


@pytest.mark.parametrize(
    "field",
    [{"text": 7}, {"offset": "soon"}, {"offset": -1}, {"b_words": [1]}, {"entities": ["ada"]}]
    + [{"audio_tokens": tokens} for tokens in ([], [[1]], [-1], [1.5], 3)],
)
def test_a_field_of_the_wrong_kind_is_refused_with_its_line(field, tmp_path):
    rows = write_rows(tmp_path / "a.jsonl", [{"audio_filepath": "a.wav", "text": "x"} | field])
    with pytest.raises(UserError, match="line 1 has a field of the wrong kind"):
        manifests.read_utterances(source(rows), Reading(), Skipped())


def test_common_voice_and_audio_folders(tmp_path):
    for n in range(9):
        write_tones(tmp_path / f"cv/clips/{n}.wav", ["low"])
    for n, name in enumerate(["train", "dev", "test", "validated"]):
        text = f'client_id\tpath\tsentence\na\t{n}.wav\t"{name}, he said\nb\t8.wav\tend"\n'
        (tmp_path / f"cv/{name}.tsv").write_text(text)
    (tmp_path / "cv/clip_durations.tsv").write_text("clip\tduration[ms]\n0.wav\t100\n")
    (tmp_path / "af").mkdir()
    (tmp_path / "af/metadata.csv").write_bytes(
        b'\xef\xbb\xbfFile_Name,Transcription\r\n0.wav,"A, b"\r\n'
    )

    def read(name):
        found = manifests.read_utterances(
            source(tmp_path / name, include=manifests.LISTS), Reading(), Skipped()
        )
        return [(u.path.relative_to(tmp_path).as_posix(), u.text) for u in found]

    expected = [("cv/clips/0.wav", "train he said"), ("cv/clips/8.wav", "end")]
    assert read("cv") == read("cv/train.tsv") == expected
    assert read("cv#dev")[0][1] == "dev he said"
    (tmp_path / "af/again.tsv").write_text("path\ttext\n0.wav\ta b\n1.wav\t")
    assert read("af") == read("af/metadata.csv") == [("af/0.wav", "a b")]


def test_recordings_inside_parquet(tmp_path):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    paths = [write_tones(tmp_path / f"{word}.flac", [word]) for word in ("low", "mid", "top")]
    sounds = [dict(bytes=paths[0].read_bytes(), path="top.flac"), dict(bytes=paths[1].read_bytes())]
    rows = [dict(audio=sound, text="x") for sound in [*sounds, dict(path="top.flac"), {}, None]]
    rows[0] |= dict(begin_time=0.05, end_time=61.0)  # of the meeting that it was cut from
    parquet.write_table(arrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    found = manifests.read_utterances(
        source(tmp_path / "a.parquet"), Reading(), skipped := Skipped()
    )
    assert skipped.counts == {"rows whose text or audio is null": 2}
    for u, path in zip(found, paths, strict=True):
        expected = audio.read_parts(manifests.Utterance(path=path))
        np.testing.assert_array_equal(*audio.read_parts(u), *expected)


def test_tags_are_no_words():
    text = "[noise] Well<COMMA> it <unk> {breath} [background speech] rained <PERIOD>"
    assert wer.normalise(text) == "well it rained"
    assert wer.normalise('a < b and c > d ["e", "f"]') == "a b and c d e f"


def test_a_split_column_divides_molecules(tmp_path, capsys):
    pytest.importorskip("rdkit")

    def prepared(out, tested):
        splits = ["train"] * 12 + ["val"] * 3 + ["test"] * 4
        rows = [f"{'C' * n}{tested if s == 'test' else 'O'},{s}" for n, s in enumerate(splits, 1)]
        path = write(tmp_path, {"a.csv": "\n".join(["structure,SPLIT", *rows, "=1+1,train"])})
        words = ["prepare", str(path / "a.csv"), "--out", str(tmp_path / out)]
        molecules_main([*words, "--rename", "structure=smiles"])
        return plan.load_data(make_settings(data=[str(tmp_path / out)]))

    one, other = prepared("one", "N"), prepared("other", "NNNNBr")
    assert (len(one.train[0]), len(one.val)) == (12, 3)
    assert (one.fingerprint, one.tokenizer) == (other.fingerprint, other.tokenizer)
    assert "skipped 4 rows of the split #test" in capsys.readouterr().err


def test_no_cell_of_skipped_tsv_is_a_formula(tmp_path):
    rejects = Rejects(tmp_path)
    for name in "=1+1", " @a", "-1.wav", "+b", "a=b":
        rejects.add("reason", name)
    cells = [line.split("\t")[1] for line in rejects.path.read_text().splitlines()[1:]]
    assert cells == ["'=1+1", "' @a", "'-1.wav", "'+b", "a=b"]


@pytest.mark.parametrize("layout", ["common voice", "librispeech", "column"])
def test_speech_keeps_to_its_splits(layout, tmp_path):
    def prepared(folder, seed):
        rows = {"train": [], "dev": [], "test": []}
        for number, split in enumerate(["train"] * 4 + ["dev"] * 2 + ["test"]):
            words, own = list(PITCHES)[number % 2 :][:2], seed if split == "test" else number
            where = f"{split}-clean/1" if layout == "librispeech" else "clips"
            write_tones(folder / where / f"{number}.flac", words, seed=own)
            rows[split].append((number, f"{split} {own}"))
        if layout == "librispeech":
            files = {
                f"{s}-clean/1/1.trans.txt": [f"{n} {t}" for n, t in r] for s, r in rows.items()
            }
        elif layout == "column":
            lines = [f"{n}.flac,{t},{s}" for s, r in rows.items() for n, t in r]
            files = {"all.csv": ["path,sentence,split", *lines]}
        else:
            rows["validated"] = sum(rows.values(), [])
            files = {
                f"{s}.tsv": ["path\tsentence", *(f"{n}.flac\t{t}" for n, t in r)]
                for s, r in rows.items()
            }
        write(folder, {name: "\n".join(lines) for name, lines in files.items()})
        speech_main(["prepare", str(folder), "--out", f"{folder}-out", "--clusters", "4"])
        return Recordings(f"{folder}-out")

    one, other = prepared(tmp_path / "one", 8), prepared(tmp_path / "other", 9)
    found = sorted((line["text"].split()[0], line["split"]) for line in one.lines)
    assert found == [("dev", "val")] * 2 + [("train", "train")] * 4
    assert (one.notes, one.corpus.fingerprint) == (other.notes, other.corpus.fingerprint)


def test_tunes_keep_to_their_folders(tmp_path):
    pytest.importorskip("miditok")
    random = np.random.default_rng(0)
    for number, split in enumerate(["train"] * 4 + ["valid"] * 2 + ["test"] * 3):
        notes = "".join(random.choice(list("CDEFGABcde"), 32))
        write(tmp_path / "in" / split, {f"{number}.abc": f"X:1\nM:4/4\nL:1/4\nK:C\n{notes}|\n"})
    for out, sources in ("root", [tmp_path / "in"]), ("each", (tmp_path / "in").iterdir()):
        music_main(["prepare", *map(str, sources), "--out", str(tmp_path / out)])
        lines = map(json.loads, (tmp_path / out / "pieces.jsonl").read_text().splitlines())
        found = Counter((Path(line["name"]).parent.name, line["split"]) for line in lines)
        assert found == {("train", "train"): 4, ("valid", "val"): 2, ("test", "test"): 3}


@pytest.mark.parametrize("start", ["start", "start_time", "begin_time"])
def test_a_segment_under_its_usual_names(start, tmp_path):
    row = {"path": "a.wav", "text": "a", start: 1.0, "end" if start == "start" else "end_time": 2.5}
    path = write_rows(tmp_path / "a.jsonl", [row])
    [found] = manifests.read_utterances(source(path), Reading(), Skipped())
    assert (found.offset, found.duration) == (1.0, 1.5)


def test_atom_maps_make_no_other_molecule():
    pytest.importorskip("rdkit")
    mapped = "[CH3:1][C@H:2]([CH3:4])[OH:3]", "[CH3:3][CH:1]([CH3:9])[OH:2]", "CC(C)O"
    assert {canonical(smiles) for smiles in mapped} == {"CC(C)O"}
