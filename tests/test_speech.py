"""The speech recipe: its tasks, and its commands from end to end."""

import json
import random
import shutil
from collections import Counter

import numpy as np
import pytest
import torch
from helpers import (
    BYTES,
    CPU,
    PITCHES,
    arguments,
    column,
    random_model,
    save,
    tiny_wav2vec2,
    write_rows,
    write_tones,
)

import checkpoint
from devices import Machine
from errors import UserError
from recipes.speech import __main__ as speech
from recipes.speech import corpus, listening, voices
from recipes.speech.corpus import Prepared
from recipes.speech.cutting import pieces
from recipes.speech.decoding import Transcriber
from recipes.speech.manifests import Utterance
from recipes.speech.rows import OFF, Rows, Tasks
from recipes.speech.tagger import Tagger
from recipes.speech.tasks import END, Prompter

TINY = dict(n_layer=1, n_head=2, n_embd=32, context=48, batch_size=8, device="cpu", eval_every=0)
CODEC = {"codebook": None}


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


def test_the_three_tasks_are_spelled_and_mixed_as_documented(codec_rows):
    prompter = Prompter(BYTES, 7, ["hi"], [f"n{n}" for n in range(40)])
    tasks = Tasks((2, 1, 1), without_true_words=0.2, **OFF)
    dataset = Rows(Prepared(codec_rows), "train", prompter, tasks, 128)
    assert [name[-7:] for name in dataset.too_long] == ["line 41"]
    name, decode = dataset.folder[dataset.numbers[0]].text[3:], prompter.tokenizer.decode
    kinds, lists = Counter(), []
    for example in dataset.examples(np.zeros(400, int), np.arange(400)):
        task = decode(example.ids[~example.is_target][4:]).removesuffix("<|startoftranscript|>")
        written = f"<|entity:PER|>{name}<|entity|>" if task == "<|detectentities|>" else name
        assert decode(example.ids[example.is_target]) == f"hi {written}<|endoftranscript|>"
        assert decode(example.ids[2:4]) == "<|audio:1|><|audio:2|>"
        kinds[task[:17]] += 1
        if task.startswith("<|startofprompt|>"):
            lists.append(task[17:].removesuffix("<|endofprompt|>").split("<|sepofprompt|>"))
    assert [
        kinds[k] / 400 for k in ("", "<|startofprompt|>", "<|detectentities|")
    ] == pytest.approx([0.5, 0.25, 0.25], abs=0.06)
    assert all(len(set(words)) == len(words) == 25 for words in lists)
    assert 0.65 < np.mean([name in words for words in lists]) < 0.92
    assert len({words.index(name) for words in lists if name in words}) > 15

    tight = Rows(dataset.folder, "train", prompter, Tasks((0, 1, 0), loss_on="all", **OFF), 24)
    [example] = tight.examples(np.array([0]), np.array([0]))
    assert len(example) <= 24 and example.is_target[:5].tolist() == [False, True, True, True, False]
    assert decode(example.ids).endswith(f"hi {name}<|endoftranscript|>")


def test_no_audio_token_is_ever_written():
    prompter = Prompter(BYTES, 500, ["call"], [])
    model = random_model(vocab_size=len(prompter.tokenizer))
    model.wte.weight.data[257:757] *= 3  # left alone, it would write nothing else
    utterances = [Utterance("", "", audio=np.arange(n)) for n in range(1, 9)]
    texts = Transcriber(model, prompter, CODEC).transcribe(utterances, [["long"] * 99] * 8)
    assert all(texts) and "<|" not in "".join(texts)
    assert prompter.rare_words(Utterance("", "call ada")) == ["ada"]


def test_favouring_takes_the_likeliest_listed_word_and_spares_common_ones(monkeypatch):
    prompter, sound = Prompter(BYTES, 5, ["hi"], []), np.arange(3)
    model, words = random_model(vocab_size=len(prompter.tokenizer)), ["ada", "bob", "cyd", "dee"]

    def loss(word):
        ids = torch.tensor([*prompter.prompt(sound), *f"hi {word}".encode(), prompter.ids[END]])
        return -model(ids[None, :-1])[0].log_softmax(1)[range(len(ids) - 1), ids[1:]].sum().item()

    favour = Transcriber(model, prompter, CODEC).favour
    assert favour(sound, "hi zzz", words) == f"hi {min(words, key=loss)}"
    monkeypatch.setattr("recipes.speech.decoding.BONUS", -99)
    assert favour(sound, "hi zzz", words) == "hi zzz"


def test_pieces_fit_and_keep_every_word_whole():
    rng = random.Random(0)
    for _ in range(200):
        words = ["x" * rng.randint(1, 10) for _ in range(rng.randint(0, 30))]
        letters = "".join(word + " " * rng.choice([1, 1, 1, 30]) for word in words)
        found = [letters[piece] for piece in pieces(letters, 12)]
        assert " ".join(found).split() == words and all(0 < len(piece) <= 12 for piece in found)
    assert pieces("x" * 20, 12) == [slice(0, 10), slice(10, 20)]
    assert pieces("xxxx xxx    xxxx xx", 12) == [slice(0, 12), slice(12, 19)]  # the longer pause


@pytest.fixture
def asked(monkeypatch):
    """The prompts that reach the search, which always finds the same transcript."""
    seen = []
    monkeypatch.setattr(
        "recipes.speech.decoding.beam_search",
        lambda _, prompts, *__: seen.extend(prompts) or [b"babige luvlace lives"],
    )
    return seen


def test_prompts_hold_what_the_model_was_trained_on(asked):
    utterance, words = Utterance("", "", audio=np.arange(3)), ["bob", "lovelace", "cyd", "babbage"]
    for packed, task in [
        (
            True,
            "lovelace<|sepofprompt|>babbage<|endofprompt|><|audio:0|><|audio:1|><|audio:2|><|det",
        ),
        (False, "<|endoftext|><|audio:0|><|audio:1|><|audio:2|><|det"),  # it never saw both at once
    ]:
        prompter = Prompter(BYTES, 5, [], [], list_first=packed)
        model = random_model(vocab_size=len(prompter.tokenizer), context=128)
        transcriber = Transcriber(model, prompter, CODEC | {"tasks": {"list_size": 2}})
        transcriber.transcribe([utterance], [words], entities=True)
        assert task in prompter.tokenizer.decode(asked[-1])


def test_a_list_that_does_not_fit_loses_the_words_least_like_the_draft(asked):
    prompter = Prompter(BYTES, 5, ["lives"], [], list_first=True)
    model = random_model(vocab_size=len(prompter.tokenizer), context=32)
    transcriber = Transcriber(model, prompter, CODEC)
    words = ["wolfeschlegel", "olives", "babbage"]
    transcriber.transcribe([Utterance("", "", audio=np.arange(3))], [words])
    assert "|>babbage<|sepofprompt|>olives<|end" in prompter.tokenizer.decode(asked[-1])


def test_words_and_files_of_them_mix(tmp_path):
    (tmp_path / "a.txt").write_text("Ada\nBob\n")
    assert speech._listed_words(["Cyd", str(tmp_path / "a.txt"), "ada"]) == ["cyd", "ada", "bob"]
    with pytest.raises(UserError, match="before --words"):
        speech._listed_words(["ada", "b.WAV"])


def test_an_interrupted_prepare_goes_on_to_the_same_folder(tmp_path, monkeypatch, capsys):
    tiny_wav2vec2(tmp_path / "encoder", "Wav2Vec2ForCTC")
    rows = [{"audio_filepath": f"{n}.wav", "text": "a b"} for n in range(30)]
    for n in range(1, 30):
        write_tones(tmp_path / f"{n}.wav", random.Random(n).choices(list(PITCHES), k=9), seed=n)
    flags = dict(encoder=tmp_path / "encoder", clusters=2, device="cpu")
    words = [str(write_rows(tmp_path / "a.jsonl", rows)), *arguments(flags), "--out"]
    monkeypatch.setattr(corpus, "KMEANS_VECTORS", 1)
    monkeypatch.setattr(corpus, "COMMIT_SECONDS", 0)
    speech.prepare([*words, str(tmp_path / "whole")])
    hear, heard = listening.Encoder.hear, []

    def hear_until_ctrl_c(encoder, clips):
        heard.extend(clips)
        if clips and len(heard) == 21:
            raise KeyboardInterrupt
        return hear(encoder, clips)

    monkeypatch.setattr(listening.Encoder, "hear", hear_until_ctrl_c)
    with pytest.raises(KeyboardInterrupt):
        speech.prepare([*words, str(tmp_path / "broken")])
    speech.prepare([*words, str(tmp_path / "broken")])
    assert "going on after 20 utterances" in capsys.readouterr().err and len(heard) == 29 + 1
    whole, broken = (
        {path.name: path.read_bytes() for path in (tmp_path / name).iterdir()}
        for name in ("whole", "broken")
    )
    assert whole == broken and b"0.wav" in whole["skipped.tsv"]

    run = dict(data=tmp_path / "whole", out=tmp_path / "run", steps=2, context=128)
    speech.train(arguments(TINY | run))
    speech.score([str(tmp_path / "run"), "--data", str(tmp_path / "whole")])
    folder = Prepared(tmp_path / "whole")
    letters = [folder[number].letters for number in folder.numbers("val")]
    expected = 100 * pytest.importorskip("jiwer").wer(["a b"] * len(letters), letters)
    assert json.loads(capsys.readouterr().out)["ctc_wer"] == pytest.approx(expected, abs=1e-3)


@pytest.mark.hub
def test_a_tagger_finds_names_that_have_lost_their_capitals():
    found = Tagger("dslim/bert-base-NER", Machine(CPU)).entities("we met mary's son in france")
    assert found == [("mary's", "PER"), ("france", "LOC")]


def test_a_long_clip_is_listed_and_a_changed_one_noticed(tmp_path):
    rows = [{"audio_filepath": f"{n}.wav", "text": "low"} for n in range(6)]
    for number in range(6):
        write_tones(tmp_path / f"{number}.wav", ["low"], seed=number)
    pytest.importorskip("soundfile").write(tmp_path / "3.wav", np.zeros(121 * 8000), 8000)
    words = [str(write_rows(tmp_path / "a.jsonl", rows)), "--clusters", "4", "--out"]
    speech.prepare([*words, str(tmp_path / "data")])
    assert "over 120 seconds)\t3.wav" in (tmp_path / "data" / "skipped.tsv").read_text()
    write_tones(tmp_path / "3.wav", ["low"])
    with pytest.raises(UserError, match="holds other data"):
        speech.prepare([*words, str(tmp_path / "data")])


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
    assert "as audio)\t1-2-60" in listed and "is missing)\t1-2-61" in listed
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
    speech.generate([run, str(clip), "--entities"])
    out, err = capsys.readouterr()
    assert out == f"{clip}\t\n" and "not trained on the entities task" in err
    speech.score([run, "--data", source])
    found = json.loads(capsys.readouterr().out)
    assert (found["wer"], found["words"], found["b_wer"]) == (0, 60, None)

    speech.prepare([source, "--out", data + "-other", "--clusters", "9"])
    speech.prepare([source, "--out", data + "-alike", "--audio-like", run])
    stage = ["--init", run, "--out", run + "-2", "--steps", "1", "--data"]
    with pytest.raises(UserError, match="--audio-like"):
        speech.train([*stage, data + "-other"])
    speech.train([*stage, data + "-alike"])
    assert "the entities task is not trained" in capsys.readouterr().err
    assert checkpoint.load(run + "-2").tokenizer == checkpoint.load(run).tokenizer


def test_a_text_model_grows_to_take_a_codecs_tokens(codec_rows, tmp_path, capsys):
    model = random_model(context=2048)  # then fewer rows are decoded at once
    save(tmp_path / "text", model)
    speech.train(
        arguments(dict(data=codec_rows, init=tmp_path / "text", out=tmp_path / "run", steps=2))
    )
    assert len(checkpoint.load(tmp_path / "run").tokenizer) == 257 + 7 + 10
    assert column(tmp_path / "run", "entity_recall")[-1] == 0
    rows = write_rows(
        tmp_path / "more.jsonl",
        [{"text": "bye", "audio_tokens": [8]}] * 20 + [{"text": "x" * 3000, "audio_tokens": [1]}],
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
    assert "more.jsonl line 21" in (tmp_path / "next" / "skipped.tsv").read_text()
    with pytest.raises(UserError, match="beyond the codec's 7"):
        speech.generate(
            [str(tmp_path / "run"), str(write_rows(tmp_path / "a.jsonl", [{"audio_tokens": [7]}]))]
        )


def test_the_demo_names_espeak_when_it_is_missing(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "which", lambda _: None)
    with pytest.raises(UserError, match="espeak-ng"):
        voices.speak_corpus(tmp_path, voices.made_up_names(30), 1)
