"""Speech as others publish it: tokenized rows, their models, marked transcripts and MP3 files."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import (
    BYTES,
    CPU,
    arguments,
    column,
    random_model,
    save,
    source,
    tiny_wav2vec2,
    write,
    write_rows,
)

import checkpoint
from config import Reading
from devices import Machine
from errors import UserError
from ingest.textfiles import Unusable
from recipes.speech import __main__ as speech
from recipes.speech import audio, decoding, listening, wer
from recipes.speech.corpus import Recordings
from recipes.speech.decoding import Transcriber
from recipes.speech.manifests import Utterance, read_utterances
from recipes.speech.tasks import Prompter
from support.console import Skipped

TINY = dict(n_layer=1, n_head=2, n_embd=32, context=48, batch_size=8, device="cpu", eval_every=0)
START, END = "<|startoftranscript|>", "<|endoftranscript|>"
LIST = ["<|startofprompt|>", "<|sepofprompt|>", "<|endofprompt|>"]
ENTITIES = ["<|detectentities|>", "<|entity:LOC|>", "<|entity|>"]
# The ids are in another order than the recipe would give them.
PLAIN = BYTES.with_tokens([END, START, *(f"<|audio:{n}|>" for n in reversed(range(12)))])
THEIRS = PLAIN.with_tokens(LIST + ENTITIES)
PLACES = ["paris", "lima", "oslo"]


def their_model(folder, tokenizer=THEIRS):
    save(folder, random_model(vocab_size=len(tokenizer), context=64), tokenizer)
    return str(folder)


def tokenized(path, *texts):
    return str(write_rows(path, [{"input_ids": THEIRS.encode(text)} for text in texts]))


def spoken(n):
    """The last audio token tells the place."""
    return f"<|audio:{3 + n % 8}|><|audio:{3 + n // 8}|><|audio:{n % 3}|>"


@pytest.fixture
def own_rows(tmp_path):
    rows = [
        dict(audio_tokens=[n % 8, n // 8, n % 3], text=PLACES[n % 3], b_words=[PLACES[n % 3]])
        for n in range(30)
    ]
    speech.prepare([str(write_rows(tmp_path / "own.jsonl", rows)), "--out", str(tmp_path / "own")])
    return tmp_path / "own"


@pytest.fixture
def asked(monkeypatch):
    """The prompts that reach the search, which always finds "to oslo"."""
    seen = []

    def search(_, prompts, K, *__):
        seen.extend(prompts)
        return [[list(b"to oslo")] * K] * len(prompts)

    monkeypatch.setattr(decoding, "beam_search", search)
    return seen


def test_a_tokenized_datasets_folder_goes_from_prepare_to_a_wer(own_rows, tmp_path, capsys):
    datasets = pytest.importorskip("datasets")
    theirs, folder, run = their_model(tmp_path / "theirs"), tmp_path / "rows", tmp_path / "run"

    def split(numbers):
        texts = [f"{spoken(n)}{START}{PLACES[n % 3].title()}.{END}" for n in numbers]
        return datasets.Dataset.from_dict({"input_ids": list(map(THEIRS.encode, texts))})

    datasets.DatasetDict(train=split(range(50)), test=split(range(50, 56))).save_to_disk(folder)
    prepare = [str(folder), "--out", str(tmp_path / "data")]
    with pytest.raises(UserError, match="give the --tokenizer"):
        speech.prepare(prepare)
    speech.prepare([*prepare, "--tokenizer", theirs])
    assert len(Recordings(str(tmp_path / "data")).lines) == 50
    flags = dict(data=[tmp_path / "data", own_rows], out=run, steps=120, task_weights=[1, 0, 0])
    speech.train(arguments(TINY | flags))
    capsys.readouterr()
    speech.score([str(run), "--data", str(folder), "--tokenizer", theirs])
    found = json.loads(capsys.readouterr().out)
    assert (found["wer"], found["words"]) == (0, 6)
    speech.score([theirs, "--data", str(folder), "--beams", "1"])  # the baseline
    found = json.loads(capsys.readouterr().out)
    assert found["wer"] >= 100 and found["words"] == 6


def test_what_a_tokenized_row_holds(tmp_path):
    path = tokenized(
        tmp_path / "a.jsonl",
        f"<|audio:11|><|audio:0|>{LIST[0]}ada{LIST[2]}{START}Hi,\nAda{END}{END}",
        f"<|audio:2|>{ENTITIES[0]}{START}to <|entity:LOC|>oslo<|entity|>{END}",
        f"<|audio:2|>{ENTITIES[0]}{START}nowhere{END}",
        f"<|audio:2|>{START}cut sho",
        f"{START}no audio{END}",
        f"<|audio:2|>{START}one{END}<|audio:3|>{START}two{END}",
    )
    found = read_utterances(source(path), Reading(), skipped := Skipped(), tokenizer=THEIRS)
    assert [(u.audio.tolist(), u.text, u.labelled) for u in found] == [
        ([11, 0], "hi ada", None),
        ([2], "to oslo", "to <|entity:LOC|>oslo<|entity|>"),
        ([2], "nowhere", "nowhere"),
    ]
    assert skipped.counts.total() == 3
    for ids in [len(THEIRS)], [-1], [[1]], "text":
        write_rows(tmp_path / "b.jsonl", [{"input_ids": ids}])
        with pytest.raises(UserError, match="line 1 .* input_ids"):
            read_utterances(source(tmp_path / "b.jsonl"), Reading(), Skipped(), tokenizer=THEIRS)


def test_any_gpt2_with_the_tokens_transcribes_as_transformers_does(tmp_path, capsys):
    transformers = pytest.importorskip("transformers")
    end = PLAIN.added_ids[END]  # which is also this tokenizer's end token
    tokenizer = replace(PLAIN, end=end, control=PLAIN.control | {end}, added=PLAIN.added - {end})
    theirs = their_model(tmp_path / "theirs", tokenizer)
    (tmp_path / "theirs/flatgpt.json").unlink()
    rows = tokenized(tmp_path / "a.jsonl", f"{spoken(5)}{START}oslo{END}")
    speech.generate([theirs, rows, "--beams", "1"])
    prompt = torch.tensor([PLAIN.encode(spoken(5) + START)])
    unwritable = [id for id in range(256, len(PLAIN)) if id != end]
    model = transformers.AutoModelForCausalLM.from_pretrained(theirs)
    written = model.generate(prompt, suppress_tokens=unwritable)[0, 4:].tolist()
    expected = " ".join(PLAIN.decode(id for id in written if id != end).split())
    assert expected and capsys.readouterr().out == f"{rows} line 1\t{expected}\n"
    with pytest.raises(UserError, match="no tokens for a list"):
        speech.generate([theirs, rows, "--words", "oslo"])
    with pytest.raises(UserError, match="--entities"):
        speech.generate([theirs, rows, "--entities"])
    with pytest.raises(UserError, match="startoftranscript"):
        speech.generate([their_model(tmp_path / "text", BYTES), rows])


def test_another_model_is_told_where_its_list_stands(asked, tmp_path, capsys):
    theirs = their_model(tmp_path / "theirs")
    rows = tokenized(tmp_path / "a.jsonl", f"<|audio:2|>{START}to lima{END}")
    with pytest.raises(UserError, match="--no-list-first"):
        speech.generate([theirs, rows, "--words", "ada"])
    with pytest.raises(UserError, match="--no-list-first"):
        speech.score([theirs, "--data", rows, "--list-size", "1"])
    listed = f"{LIST[0]}ada{LIST[2]}"
    for flags, prompt in [
        (["--no-list-first"], f"<|audio:2|>{listed}"),
        (["--list-first", "--start-token"], f"<|endoftext|>{listed}<|audio:2|>"),
    ]:
        speech.generate([theirs, rows, "--words", "ada", *flags])
        assert THEIRS.decode(asked[-1]) == prompt + START
    (tmp_path / "rare.txt").write_text("lima")
    capsys.readouterr()
    speech.score([theirs, "--data", rows, "--rare-words", str(tmp_path / "rare.txt")])
    found = json.loads(capsys.readouterr().out)
    assert (found["u_wer"], found["b_wer"]) == (0, 100)


def test_init_keeps_a_list_after_the_audio_and_one_utterance_a_row(own_rows, tmp_path, monkeypatch):
    flags = dict(data=own_rows, steps=1, batch_size=4, device="cpu")
    first = arguments(flags | dict(init=their_model(tmp_path / "theirs"), out=tmp_path / "run"))
    with pytest.raises(UserError, match="--no-list-first"):
        speech.train(first)
    speech.train([*first, "--no-list-first", "--loss-on", "all"])
    assert checkpoint.load(tmp_path / "run").notes["audio_tokens"] == 12

    given = []
    monkeypatch.setattr(speech.loop, "train", lambda settings, data, _: given.append(data))
    speech.train(arguments(flags | dict(init=tmp_path / "run", out=tmp_path / "next")))
    [data] = given
    rows = [data.tokenizer.decode(row.ids) for row in data.train[0].examples(np.arange(20))]
    assert all(row.startswith("<|audio:") and row.count(START) == 1 for row in rows)
    assert any(LIST[2] + START in row for row in rows)


@pytest.mark.parametrize("named", ["", "metadata.csv"])
def test_ljspeechs_layout_is_read_and_another_table_is_asked_for_its_header(named, tmp_path):
    lines = ['a|"In 1465, he|"In fourteen sixty-five, he|a remark', "b|Text", "c|Said so.|", "d|"]
    write(tmp_path, {"metadata.csv": "\ufeff" + "\r\n".join(lines)})
    with pytest.raises(UserError, match="no header"):
        read_utterances(source(tmp_path / "metadata.csv"), Reading(), Skipped())

    write(tmp_path, {f"wavs/{name}.wav": "" for name in "abcd"})
    found = read_utterances(source(tmp_path / named), Reading(), Skipped())
    assert [u.text for u in found] == ["in fourteen sixty five he", "text", "said so"]
    assert [u.path for u in found] == [tmp_path / f"wavs/{name}.wav" for name in "abc"]

    write(tmp_path, {"metadata.csv": "file_name|text|speaker\nwavs/a.wav|Hello|ada\n"})
    [found] = read_utterances(source(tmp_path / named), Reading(), Skipped())
    assert found.text == "hello"


def test_marks_in_a_transcript_are_its_entities(tmp_path):
    texts = [f"go to <|entity:LOC|>{place}<|entity|> now" for place in PLACES]
    texts += ["<|entity:PER|>Ada Lovelace<|entity|>'s notes", "see <|entity:PER|>ada", "go now"]
    texts += ["Will you call <|entity:per|>Will<|entity|>?", "in <|entity:MISC|>Thai<|entity|>"]
    texts += ["on <|entity:DATE|>Monday<|entity|>"]
    rows = [dict(audio_tokens=[n, 1], text=text) for n, text in enumerate(texts)]
    speech.prepare([str(write_rows(tmp_path / "marked.jsonl", rows)), "--out", f"{tmp_path}/data"])
    assert {line["text"]: line["labelled"] for line in Recordings(f"{tmp_path}/data").lines} == {
        **{f"go to {place} now": text for place, text in zip(PLACES, texts, strict=False)},
        "ada lovelace's notes": "<|entity:PER|>ada lovelace's<|entity|> notes",
        "will you call will": "will you call <|entity:PER|>will<|entity|>",
        "in thai": "in thai",
        "on monday": None,
        "see ada": None,
        "go now": None,
    }
    assert "marked.jsonl line 5" in (tmp_path / "data/skipped.tsv").read_text()
    assert wer.normalise(texts[0]) == "go to paris now"


def test_a_list_takes_the_room_that_the_draft_leaves(asked, capsys):
    notes = dict(codebook=None, audio_tokens=1, common_words=[], list_size=25, list_first=True)
    prompter = Prompter(BYTES, notes)
    model = random_model(vocab_size=len(prompter.tokenizer), context=2048)
    listed = [f"word{n}" for n in range(25)]
    for n_audio, fits in (1400, True), (2000, False):
        said = Utterance(audio=np.zeros(n_audio, int), listed=listed)
        Transcriber(model, prompter).transcribe([said])
        assert (prompter.tokenizer.decode(asked[-1]).count("word") == 25) == fits
        assert ("listed words" in capsys.readouterr().err) != fits


def test_validation_logs_b_wer_with_a_list(own_rows, tmp_path, monkeypatch):
    def search(_, prompts, *__):
        """It copies the list, and so writes nothing without one."""
        return [[[id for id in prompt if id < 256]] for prompt in prompts]

    monkeypatch.setattr(decoding, "beam_search", search)
    speech.train(arguments(TINY | dict(data=own_rows, out=tmp_path / "run", steps=1, list_size=1)))
    assert column(tmp_path / "run", "b_wer") == [100]
    assert column(tmp_path / "run", "listed_b_wer") == [0]


def test_a_model_without_labels_refuses_to_mark_entities(own_rows, tmp_path):
    speech.train(arguments(TINY | dict(data=own_rows, out=tmp_path / "run", steps=1)))
    with pytest.raises(UserError, match="leave out --entities"):
        speech.generate([str(tmp_path / "run"), str(tmp_path / "own.jsonl"), "--entities"])


@pytest.mark.parametrize("kind", ["an adapter", "SEW"])
def test_a_ctc_head_at_another_rate_than_the_hidden_states_is_refused(kind, tmp_path):
    tiny_wav2vec2(tmp_path, "Wav2Vec2ForCTC", add_adapter=True, num_adapter_layers=1)
    if kind == "SEW":
        transformers = pytest.importorskip("transformers")
        sizes = dict(hidden_size=16, num_hidden_layers=2, num_attention_heads=2, vocab_size=4)
        config = transformers.SEWConfig(conv_dim=[4] * 13, intermediate_size=8, **sizes)
        transformers.SEWForCTC(config).save_pretrained(tmp_path)
    encoder = listening.Encoder(listening.choose_features(str(tmp_path), None, 50), Machine(CPU))
    with pytest.raises(UserError, match="another --encoder"):
        encoder.hear(np.random.default_rng(0).normal(size=16000).astype(np.float32))


@pytest.mark.parametrize("has_header", [True, False])
def test_an_mp3_of_variable_rate_is_read_to_its_end(has_header, tmp_path):
    soundfile, path = pytest.importorskip("soundfile"), tmp_path / "a.mp3"
    noise = np.random.default_rng(0).uniform(-0.5, 0.5, 5 * audio.RATE)
    samples = np.append(noise, 0.3 * np.sin(0.1 * np.arange(30 * audio.RATE)))
    soundfile.write(path, samples, audio.RATE, bitrate_mode="VARIABLE", compression_level=0.3)
    if not has_header:  # which is the first frame
        sound = path.read_bytes()
        path.write_bytes(sound[sound.index(sound[:2], sound.index(b"Xing") + 150) :])
        assert soundfile.info(path).duration < 20

    def heard(**segment):
        return np.concatenate(list(audio.read_parts(Utterance(path=path, **segment))))

    assert len(heard()) / audio.RATE == pytest.approx(35, abs=0.2)
    late = heard(offset=31, duration=2)
    assert len(late) == 2 * audio.RATE and late.std() == pytest.approx(0.3 / 2**0.5, abs=0.02)
    for offset in 34, 40:
        with pytest.raises(Unusable, match="end before their segment"):
            heard(offset=offset, duration=3)


def test_a_row_that_only_loses_its_labels_is_no_failure(asked, tmp_path, capsys):
    row = dict(audio_tokens=[1], text="to <|entity:DATE|>oslo<|entity|>")
    theirs, rows = their_model(tmp_path / "theirs"), str(write_rows(tmp_path / "a.jsonl", [row]))
    speech.generate([theirs, rows])
    assert capsys.readouterr().out.endswith("to oslo\n")
    speech.score([theirs, "--data", rows, "--list-size", "5", "--list-first"])
    printed = capsys.readouterr()
    found = json.loads(printed.out)
    assert (found["utterances"], found["skipped"], found["wer"]) == (1, 0, 0)
    assert "the lists are empty" in printed.err
