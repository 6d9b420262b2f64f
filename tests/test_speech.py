"""The speech recipe: its tasks, and its commands from end to end."""

import json
import random
import shutil
from collections import Counter
from itertools import pairwise

import numpy as np
import pytest
from helpers import (
    BYTES,
    CPU,
    PITCHES,
    arguments,
    column,
    random_model,
    save,
    source,
    tiny_wav2vec2,
    write_rows,
    write_tones,
)

import checkpoint
from config import Reading
from devices import Machine
from errors import UserError
from recipes.speech import __main__ as speech
from recipes.speech import corpus, decoding, listening, voices
from recipes.speech.decoding import Transcriber, pieces
from recipes.speech.manifests import Utterance, read_utterances
from recipes.speech.tasks import Prompter, rare_and_common, read_words
from recipes.speech.tokens import entities_in, load_tagger
from support.console import Skipped

TINY = dict(n_layer=1, n_head=2, n_embd=32, context=48, batch_size=8, device="cpu", eval_every=0)
SOUND = np.arange(3)


@pytest.fixture
def codec_rows(tmp_path):
    rows = [
        {
            "text": f"Hi, N{n}!",
            "audio_tokens": [n % 7, 1, 2],
            "b_words": [f"n{n}"],
            "entities": [{"text": f"N{n}", "type": "PER"}],
        }
        for n in range(40)
    ]
    rows.append({"text": "far too long " * 20, "audio_tokens": [1]})
    speech.prepare(
        [str(write_rows(tmp_path / "rows.jsonl", rows)), "--out", str(tmp_path / "data")]
    )
    return tmp_path / "data"


def transcriber_of(context=16, favours=False, **notes):
    notes = (
        dict(codebook=None, audio_tokens=5, common_words=[], list_size=25, list_first=True) | notes
    )
    prompter = Prompter(BYTES, notes)
    model = random_model(vocab_size=len(prompter.tokenizer), context=context)
    return Transcriber(model, prompter, favours=favours)


def test_the_three_tasks_are_spelled_as_documented():
    prompter = transcriber_of().prompter
    said = Utterance(text="hi ada", labelled="hi <|entity:PER|>ada<|entity|>", audio=np.array([3]))
    listed = "<|startofprompt|>ada<|sepofprompt|>bo<|endofprompt|>"
    for given, marked, prompt, text in [
        ([], False, "<|audio:3|>", "hi ada"),
        (["ada", "bo"], False, f"{listed}<|audio:3|>", "hi ada"),
        ([], True, "<|audio:3|><|detectentities|>", "hi <|entity:PER|>ada<|entity|>"),
    ]:
        row = prompter.turn(said._replace(listed=given), marked)
        decode = prompter.tokenizer.decode
        assert decode(row.ids[~row.is_target]) == f"<|endoftext|>{prompt}<|startoftranscript|>"
        assert decode(row.ids[row.is_target]) == f"{text}<|endoftranscript|>"


def test_no_audio_token_is_ever_written():
    transcriber = transcriber_of(audio_tokens=500)
    transcriber.model.wte.weight.data[257:757] *= 3  # left alone, it would write nothing else
    utterances = [Utterance(audio=np.arange(n), listed=["long"] * 99) for n in range(1, 9)]
    texts = transcriber.transcribe(utterances)
    assert all(texts) and "<|" not in "".join(texts)


def test_pieces_fit_and_keep_every_word_whole():
    def cut(letters):
        found = pieces(Utterance(audio=np.array(list(letters)), letters=letters), 12)
        return ["".join(piece.audio) for piece in found]

    rng = random.Random(0)
    for _ in range(200):
        said = ["x" * rng.randint(1, 10) for _ in range(rng.randint(0, 30))]
        found = cut("".join(word + " " * rng.choice([1, 1, 1, 30]) for word in said))
        assert " ".join(found).split() == said and all(0 < len(piece) <= 12 for piece in found)
    assert cut("x" * 20) == ["x" * 10] * 2
    assert cut("xxxx xxx    xxxx xx") == ["xxxx xxx    ", "xxxx xx"]  # at the longer pause


@pytest.fixture
def asked(monkeypatch):
    """The prompts that reach the search, which always finds the same transcript."""
    seen = []

    def search(_, prompts, *__):
        seen.extend(prompts)
        return [[list(b"babige luvlace lives")]]

    monkeypatch.setattr(decoding, "beam_search", search)
    return seen


@pytest.mark.parametrize(
    "context, notes, given, kept",
    [
        (128, dict(list_size=2), "bob lovelace cyd babbage", "lovelace babbage"),
        (32, dict(common_words=["lives"]), "wolfeschlegel olives babbage", "babbage olives"),
    ],
)
def test_a_long_list_loses_the_words_least_like_the_draft(asked, context, notes, given, kept):
    transcriber = transcriber_of(context, **notes)
    transcriber.transcribe([Utterance(audio=SOUND, listed=given.split())])
    listed = kept.replace(" ", "<|sepofprompt|>")
    assert f"ofprompt|>{listed}<|endof" in transcriber.prompter.tokenizer.decode(asked[-1])


def test_words_and_files_of_them_mix(tmp_path):
    (tmp_path / "a.txt").write_text("Ada,Bob\n")
    assert read_words("Cyd", str(tmp_path / "a.txt"), "ada") == ["cyd", "ada", "bob"]
    with pytest.raises(FileNotFoundError):
        read_words("ada", "mistyped.txt")


def test_without_labels_all_but_the_commonest_words_are_rare():
    often = " ".join(f"w{n}" for n in range(5000))
    said = [Utterance(text=text) for text in ("zed", often, often, "ada")]
    assert rare_and_common(said, "")[0] == ["ada", "zed"]
    assert rare_and_common([*said, Utterance(text="bo cy", rare=["bo"])], "")[0] == ["bo"]


def test_an_interrupted_prepare_goes_on_to_the_same_folder(tmp_path, monkeypatch, capsys):
    tiny_wav2vec2(tmp_path / "encoder", "Wav2Vec2ForCTC")
    rows = [{"audio_filepath": f"{n}.wav", "text": "a b"} for n in range(30)]
    for n in range(1, 30):
        write_tones(tmp_path / f"{n}.wav", random.Random(n).choices(list(PITCHES), k=9), seed=n)
    flags = dict(encoder=tmp_path / "encoder", clusters=2, device="cpu")
    argv = [str(write_rows(tmp_path / "a.jsonl", rows)), *arguments(flags), "--out"]
    monkeypatch.setattr(corpus, "KMEANS_VECTORS", 1)
    monkeypatch.setattr(corpus, "COMMIT_SECONDS", 0)
    speech.prepare([*argv, str(tmp_path / "whole")])
    hear, heard = listening.Encoder.hear, []

    def hear_until_ctrl_c(encoder, clip):
        heard.append(clip)
        if len(heard) == 21:
            raise KeyboardInterrupt
        return hear(encoder, clip)

    monkeypatch.setattr(listening.Encoder, "hear", hear_until_ctrl_c)
    with pytest.raises(KeyboardInterrupt):
        speech.prepare([*argv, str(tmp_path / "broken")])
    speech.prepare([*argv, str(tmp_path / "broken")])
    assert len(heard) == 29 + 1  # only the recording under way was heard twice
    whole, broken = (
        {path.name: path.read_bytes() for path in (tmp_path / name).iterdir()}
        for name in ("whole", "broken")
    )
    assert whole == broken and b"0.wav" in whole["skipped.tsv"]

    run = dict(data=tmp_path / "whole", out=tmp_path / "run", steps=2, context=128)
    speech.train(arguments(TINY | run))
    speech.score([str(tmp_path / "run"), "--data", str(tmp_path / "whole")])
    lines = map(json.loads, whole["utterances.jsonl"].splitlines())
    letters = [line["letters"] for line in lines if line["split"] == "val"]
    expected = 100 * pytest.importorskip("jiwer").wer(["a b"] * len(letters), letters)
    assert json.loads(capsys.readouterr().out)["ctc_wer"] == pytest.approx(expected, abs=1e-3)


@pytest.mark.hub
def test_a_tagger_finds_names_that_have_lost_their_capitals():
    found = load_tagger("dslim/bert-base-NER", Machine(CPU))("we met mary's son in france")
    assert found == "we met <|entity:PER|>mary's<|entity|> son in <|entity:LOC|>france<|entity|>"


def test_a_long_clip_is_listed_and_a_changed_one_noticed(tmp_path):
    rows = [{"audio_filepath": f"{n}.wav", "text": "low"} for n in range(6)]
    for number in range(6):
        write_tones(tmp_path / f"{number}.wav", ["low"], seed=number)
    pytest.importorskip("soundfile").write(tmp_path / "3.wav", np.zeros(121 * 8000), 8000)
    argv = [str(write_rows(tmp_path / "a.jsonl", rows)), "--clusters", "4", "--out"]
    speech.prepare([*argv, str(tmp_path / "data")])
    assert "over 120 seconds\t3.wav" in (tmp_path / "data" / "skipped.tsv").read_text()
    write_tones(tmp_path / "3.wav", ["low"])
    with pytest.raises(UserError, match="holds other data"):
        speech.prepare([*argv, str(tmp_path / "data")])


def test_a_tested_recording_is_not_trained_on_under_another_name(tmp_path):
    rows = [{"audio_filepath": f"{n}.wav", "text": "low"} for n in range(8)]
    for number in range(8):
        write_tones(tmp_path / f"in/{number}.wav", ["low"], seed=number % 7)  # 7 is a copy of 0
    for name, own in dict(train=rows[:4], dev=rows[4:6], test=rows[6:], all=rows).items():
        write_rows(tmp_path / f"in/{name}.jsonl", own)
    speech.prepare([str(tmp_path / "in"), "--out", str(tmp_path / "data"), "--clusters", "4"])
    lines = corpus.Recordings(str(tmp_path / "data")).lines
    assert sorted(u["name"][0] for u in lines if u["split"] == "train") == ["1", "2", "3"]
    write_rows(tmp_path / "in/test.jsonl", rows[3:4])  # so the folder would train on a tested one
    with pytest.raises(UserError, match="holds other data"):
        speech.prepare([str(tmp_path / "in"), "--out", str(tmp_path / "data"), "--clusters", "4"])


def test_from_recordings_to_transcripts_in_two_stages(tmp_path, capsys):
    rng, chapter, lines = random.Random(0), tmp_path / "libri speech" / "1" / "2", []
    for number in range(60):
        word = rng.choice(list(PITCHES))
        write_tones(chapter / f"1-2-{number}.flac", [word], seed=number, pause=0.04)
        lines.append(f"1-2-{number} {word.upper()}\n")
    (chapter / "1-2-60.flac").write_text("junk")
    (chapter / "1-2.trans.txt").write_text("".join(lines) + "1-2-60 LOW\n1-2-61 LOW\n")
    source, data, run = (str(tmp_path / name) for name in ("libri speech", "data", "run"))
    speech.prepare([source, "--out", data, "--clusters", "12"])
    listed = (tmp_path / "data" / "skipped.tsv").read_text()
    assert "parsed\t1-2-60" in listed and "missing recordings\t1-2-61" in listed
    speech.prepare([source, "--out", data, "--clusters", "12"])  # nothing has changed
    speech.train(arguments(TINY | dict(data=data, out=run, steps=120)))
    assert column(tmp_path / "run", "wer") == [0]

    clip = write_tones(tmp_path / "new.WAV", ["mid"], rate=44100, channels=2, seed=99)
    capsys.readouterr()
    speech.generate([run, str(clip)])
    assert capsys.readouterr().out == f"{clip}\tmid\n"
    soundfile, said = pytest.importorskip("soundfile"), rng.choices(list(PITCHES), k=130)
    tones = [soundfile.read(write_tones(tmp_path / "one.wav", [word]))[0] for word in said]
    soundfile.write(clip, np.concatenate([np.pad(tone, (0, 16000)) for tone in tones]), 16000)
    speech.generate([run, str(clip)])  # 143 seconds, for a model that has heard only tenths
    assert capsys.readouterr().out.split()[1:] == said
    soundfile.write(clip, np.random.default_rng(0).normal(0, 1e-4, 32000), 16000)  # only hiss
    speech.generate([run, str(clip)])
    assert capsys.readouterr().out == f"{clip}\t\n"
    speech.score([run, "--data", source])
    found = json.loads(capsys.readouterr().out)
    n_held_out = len(corpus.Recordings(data).numbers("val"))  # the rest were trained on
    assert (found["wer"], found["words"], found["b_wer"]) == (0, n_held_out, None)
    assert found["utterances"] + found["skipped"] == 62  # a recording's own file is no skip

    speech.prepare([source, "--out", data + "-other", "--clusters", "9"])
    speech.prepare([source, "--out", data + "-alike", "--audio-like", run])
    stage = ["--init", run, "--out", run + "-2", "--steps", "1", "--data"]
    with pytest.raises(UserError, match="--audio-like"):
        speech.train([*stage, data + "-other"])
    speech.train([*stage, data + "-alike"])
    assert checkpoint.load(run + "-2").tokenizer == checkpoint.load(run).tokenizer


def test_a_text_model_grows_to_take_a_codecs_tokens(codec_rows, tmp_path, capsys):
    model = random_model(context=64)
    save(tmp_path / "text", model)
    speech.train(
        arguments(
            dict(
                data=codec_rows, init=tmp_path / "text", out=tmp_path / "run", steps=2, batch_size=4
            )
        )
    )
    assert len(checkpoint.load(tmp_path / "run").tokenizer) == 257 + 7 + 10
    assert column(tmp_path / "run", "entity_recall")[-1] == 0
    rows = write_rows(
        tmp_path / "more.jsonl",
        [{"text": "bye", "audio_tokens": [8]}] * 2 + [{"text": "x" * 3000, "audio_tokens": [1]}],
    )
    speech.prepare([str(rows), "--out", str(tmp_path / "more")])
    stage = dict(
        data=codec_rows,
        val=tmp_path / "more",
        init=tmp_path / "run",
        out=tmp_path / "next",
        steps=1,
    )
    speech.train(arguments(stage))
    assert checkpoint.load(tmp_path / "next").notes["audio_tokens"] == 9
    assert "more.jsonl line 3" in (tmp_path / "next" / "skipped.tsv").read_text()
    with pytest.raises(UserError, match="codec, which has 7"):
        speech.generate(
            [str(tmp_path / "run"), str(write_rows(tmp_path / "a.jsonl", [{"audio_tokens": [7]}]))]
        )


def test_a_tokenizer_is_learnt_from_the_training_transcripts(codec_rows, tmp_path):
    flags = dict(data=codec_rows, out=tmp_path / "run", steps=1, tokenizer="bpe:259")
    speech.train(arguments(TINY | flags))
    assert len(checkpoint.load(tmp_path / "run").tokenizer) == 259 + 7 + 10


@pytest.mark.parametrize("best", ["lowest b_wer", "highest entity_f1"])
def test_error_rates_are_best_low_and_entity_scores_high(best, codec_rows, tmp_path, capsys):
    flags = dict(data=codec_rows, out=tmp_path / "run", steps=1, best=best.split()[1])
    speech.train(arguments(TINY | flags))
    assert f"the {best}" in capsys.readouterr().err


def test_the_demo_tests_on_names_that_training_lacks(tmp_path, monkeypatch):
    if not shutil.which("espeak-ng"):  # a stand-in, which only makes the file that follows -w
        (tmp_path / "espeak-ng").write_text('#!/bin/sh\n: > "$5"\n')
        (tmp_path / "espeak-ng").chmod(0o755)
        monkeypatch.setenv("PATH", str(tmp_path))
    voices.speak_corpus(tmp_path, voices.made_up_names(90), 20)
    train, test = (
        read_utterances(source(tmp_path / f"{s}.jsonl"), Reading(), Skipped())
        for s in ("train", "test")
    )
    assert all(u.path.is_file() and entities_in(u.labelled) for u in train + test)
    assert {word for u in train for word in u.rare}.isdisjoint(w for u in test for w in u.rare)


def test_made_up_names_are_as_varied_as_real_ones():
    names = sum(voices.made_up_names().values(), [])
    lengths = Counter(map(len, names))
    assert all(lengths[n] > len(names) / 40 for n in range(4, 12))
    assert len({pair for name in names for pair in pairwise(name)}) > 300


def test_the_demo_names_espeak_when_it_is_missing(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "which", lambda _: None)
    with pytest.raises(UserError, match="espeak-ng"):
        voices.speak_corpus(tmp_path, voices.made_up_names(30), 1)
