import json
import random
from collections import Counter
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import pytest
import regex
import torch
from helpers import ROOT, opened, prepare, prose, random_model, run_training, save, write_rows

import checkpoint
import eval_revisions
import sample
import tokenizer as tokenizer_module
from bpe import WORD, learn_merges
from errors import UserError
from formats.vocabulary import load_tokenizer, save_tokenizer
from hf.hub import gpt2_tokenizer
from scoring.results import Results
from tokenizer import Tokenizer

CODE = (ROOT / "model.py").read_text(encoding="utf-8")
AWKWARD = "Don't  <|endoftext|>\n\n\tcafé é😊中，文。 किताब \r\n  x=1.5,y\x1c \u00a0 "


@pytest.fixture(scope="module")
def learnt():
    return Tokenizer.from_merges(learn_merges([CODE, AWKWARD * 9], 300))


def random_texts(n):
    rng = random.Random(0)
    alphabet = [*AWKWARD, "the", "self", "'s", "    ", "<tag>"]
    return ["".join(rng.choices(alphabet, k=rng.randint(0, 80))) for _ in range(n)]


def test_merges_equal_a_recount_after_every_merge():
    text = prose(300) + " aaaa aaa abab"
    words = [[bytes([b]) for b in word.encode()] for word in regex.findall(WORD, text)]
    expected = []
    while counts := Counter(pair for word in words for pair in pairwise(word)):
        if max(counts.values()) < 2:
            break
        expected.append(min(counts, key=lambda pair: (-counts[pair], pair)))
        for word in words:
            i = 0
            while i < len(word) - 1:
                if (word[i], word[i + 1]) == expected[-1]:
                    word[i : i + 2] = [word[i] + word[i + 1]]
                i += 1
    assert learn_merges([text], 1000) == expected


def test_any_text_comes_back_and_never_makes_the_end_token(learnt):
    assert len(learnt) == 557
    for text in [AWKWARD, *random_texts(200)]:
        assert learnt.decode(learnt.encode(text)) == text
        assert learnt.end not in learnt.encode(text)


def test_indentation_is_cheap(learnt):
    assert len(learnt.encode("\n        self")) == 2


@pytest.mark.parametrize(
    "kind", ["bytes", "bpe", "added", pytest.param("gpt2", marks=pytest.mark.hub)]
)
def test_transformers_gives_our_ids(kind, learnt, tmp_path):
    transformers = pytest.importorskip("transformers")
    ours = {
        "bytes": Tokenizer.from_merges,
        "bpe": lambda: learnt,
        "added": lambda: learnt.with_tokens(["<tag>", "<tag><tag>", "self", " the", "中，"]),
        "gpt2": gpt2_tokenizer,
    }[kind]()
    save_tokenizer(ours, tmp_path)
    assert load_tokenizer(tmp_path) == ours
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert (len(theirs), theirs.eos_token_id) == (len(ours), ours.end)
    for text in [CODE, AWKWARD, *random_texts(100)]:
        assert theirs(text, split_special_tokens=True).input_ids == ours.encode(text)
    assert theirs("Hi" + theirs.eos_token).input_ids == [*ours.encode("Hi"), ours.end]


@pytest.mark.hub
def test_gpt2s_known_ids():
    assert gpt2_tokenizer().encode("Hello world, it's") == [15496, 995, 11, 340, 338]


def test_cutting_into_pieces_changes_no_id(learnt, monkeypatch):
    tokenizer = learnt.with_tokens(["cat dog sat"])
    text = CODE + prose(3000) + AWKWARD * 50
    whole = tokenizer.encode_piece(text).tolist()
    monkeypatch.setattr(tokenizer_module, "PIECE", 101)
    pieces = list(tokenizer.pieces(text[i : i + 777] for i in range(0, len(text), 777)))
    assert len(pieces) > 200
    assert [id for piece in pieces for id in tokenizer.encode_piece(piece)] == whole


@pytest.mark.parametrize("character", " \ne")
def test_a_million_of_one_character(character, learnt):
    assert learnt.decode(learnt.encode(character * 10**6)) == character * 10**6


def test_added_tokens_keep_all_earlier_ids(learnt):
    grown = learnt.with_tokens(["<a>", "<b>"]).with_tokens(["<b>", "<c>"])
    assert grown.tokens[:557] == learnt.tokens
    assert grown.encode("<c>x<a><b>") == [559, ord("x"), 557, 558]
    with pytest.raises(UserError, match="cannot be an added token"):
        learnt.with_tokens(["<|endoftext|>"])


def test_robertas_kind_keeps_its_ids_and_its_start_and_end(tmp_path):
    tokenizers = pytest.importorskip("tokenizers")
    theirs = tokenizers.ByteLevelBPETokenizer()
    theirs.train_from_iterator(
        [CODE], 400, special_tokens=["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
    )
    theirs.save_model(str(tmp_path))
    (tmp_path / "added_tokens.json").write_text(json.dumps({"[Cl]": 400}))
    ours = load_tokenizer(tmp_path)
    assert (ours.start, ours.end) == (0, 2)
    assert ours.encode(CODE + "[Cl]") == [*theirs.encode(CODE).ids, 400]
    assert 2 not in ours.encode("</s>")
    save_tokenizer(ours, tmp_path)
    assert load_tokenizer(tmp_path) == ours


def with_special_tokens(folder, embeddings, **tokens):
    """A model whose tokenizer `transformers` has given more special tokens, and saved."""
    model = random_model(vocab_size=embeddings)
    save(folder, model)
    theirs = pytest.importorskip("transformers").AutoTokenizer.from_pretrained(folder)
    theirs.add_special_tokens(tokens)
    theirs.save_pretrained(folder)
    config = json.loads((folder / "tokenizer_config.json").read_text())
    config.pop("control_tokens")
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return theirs


def test_special_tokens_stay_whole_and_keep_their_roles(corpus, tmp_path):
    more = dict(sep_token="<|sep|>", pad_token="<|pad|>", additional_special_tokens=["<x>"])
    theirs, text = with_special_tokens(tmp_path / "base", 260, **more), "Hi<|sep|><x><|pad|>"
    ours = checkpoint.load(tmp_path / "base").tokenizer
    assert ours.encode(text) == theirs(text).input_ids and len(ours.encode(text)) == 5
    tuned = checkpoint.load(run_training(corpus, tmp_path / "run", init=str(tmp_path / "base")))
    again = type(theirs).from_pretrained(tuned.folder)
    assert (again.sep_token, again.pad_token) == ("<|sep|>", "<|pad|>")
    assert again.decode(ours.encode(text), skip_special_tokens=True) == "Hi"

    # A folder that was prepared when no text could spell such a token still fits this model.
    earlier = replace(ours, control=ours.control | ours.added, added=frozenset())
    prepare(corpus, tmp_path / "data", earlier)
    assert len(opened(tmp_path / "data", ours).text)


def test_a_pad_token_needs_no_embedding_but_any_other_does(tmp_path):
    with_special_tokens(tmp_path / "pad", 257, pad_token="[PAD]")
    assert checkpoint.load(tmp_path / "pad").tokenizer == Tokenizer.from_merges()
    with_special_tokens(tmp_path / "sep", 257, sep_token="[SEP]")
    with pytest.raises(UserError, match="258 tokens but only 257"):
        checkpoint.load(tmp_path / "sep")


def of_kind(kind, folder):
    """A tokenizer that is not GPT-2's plain kind, saved as `transformers` saves it."""
    tokenizers, transformers = map(pytest.importorskip, ["tokenizers", "transformers"])
    backend = getattr(tokenizers, kind)()
    backend.train_from_iterator([prose(300)], 300, special_tokens=["[UNK]", "<unk>", "<s>", "</s>"])
    if kind == "ByteLevelBPETokenizer":  # as Pythia's and SmolLM2's
        rules = tokenizers.pre_tokenizers
        backend.normalizer = tokenizers.normalizers.NFC()
        backend.pre_tokenizer = rules.Sequence([rules.Digits(True), rules.ByteLevel(False)])
    roles = dict(unk_token="[UNK]", bos_token="<s>", eos_token="</s>")
    theirs = transformers.PreTrainedTokenizerFast(tokenizer_object=backend._tokenizer, **roles)
    theirs.save_pretrained(folder)
    return theirs


KINDS = ["BertWordPieceTokenizer", "SentencePieceBPETokenizer", "ByteLevelBPETokenizer"]


@pytest.mark.parametrize("kind", KINDS)
def test_any_tokenizer_trains_with_its_own_ids(kind, corpus, tmp_path, monkeypatch):
    theirs = of_kind(kind, tmp_path / "theirs")
    flags = dict(tokenizer=str(tmp_path / "theirs"), add_tokens=["<tag>"])
    loaded = checkpoint.load(run_training(corpus, tmp_path / "run", **flags))
    ours, again = loaded.tokenizer, type(theirs).from_pretrained(loaded.folder)
    assert ours == load_tokenizer(tmp_path / "theirs").with_tokens(["<tag>"])
    theirs.add_tokens(["<tag>"])
    monkeypatch.setattr(tokenizer_module, "PIECE", 101)
    text = prose(999) + "<tag> </s>"
    assert ours.reading_ends.encode(text) == theirs.encode(text) == again.encode(text)
    assert len(list(ours.pieces([text]))) > 9 and ours.end not in ours.encode(text)
    assert ours.decode(ours.encode("the cat sat")).strip() == "the cat sat"


def test_other_rules_over_one_vocabulary_are_another_tokenizer(tmp_path):
    theirs = of_kind("ByteLevelBPETokenizer", tmp_path / "one")
    theirs.backend_tokenizer.normalizer = pytest.importorskip("tokenizers").normalizers.Lowercase()
    theirs.save_pretrained(tmp_path / "other")
    one, other = (load_tokenizer(tmp_path / name) for name in ("one", "other"))
    assert one.tokens == other.tokens and one.fingerprint != other.fingerprint


def test_a_damaged_tokenizer_is_named(tmp_path):
    pytest.importorskip("transformers")
    (tmp_path / "tokenizer.json").write_text('{"model": {"type": "WordPiece"}}')
    with pytest.raises(UserError, match="cannot read the tokenizer of"):
        load_tokenizer(tmp_path)


@pytest.mark.parametrize("sampled", [[], ["--max-tokens", "9"]])
@pytest.mark.parametrize(
    "row", [{"text": "<BOS>ab cd<EOS>"}, {"prompt": "<BOS>", "completion": "ab cd<EOS>"}]
)
def test_a_models_own_ends_are_read_and_never_doubled(row, sampled, tmp_path):
    theirs = with_special_tokens(tmp_path / "model", 259, bos_token="<BOS>", eos_token="<EOS>")
    loaded, ids = checkpoint.load(tmp_path / "model"), theirs.encode("<BOS>ab cd<EOS>")
    rows = write_rows(tmp_path / "a.jsonl", [row] * 9)
    eval_revisions.main([str(tmp_path / "model"), "--data", str(rows), *sampled])
    [record] = Results(Path("results.json")).stored
    expected = loaded.model(torch.tensor([ids[:-1]]), torch.tensor([ids[1:]])).mean.item()
    assert record["loss"] == pytest.approx(expected, rel=1e-5)
    writer = sample.Writer(loaded, sample.Asking(), [])
    assert writer.ids("<BOS>ab") == writer.ids("ab") == ids[:3]
    assert loaded.tokenizer.encode("<BOS>") == list(b"<BOS>")  # as in source code


def test_added_tokens_strip_and_stand_alone_as_in_transformers(tmp_path, monkeypatch):
    transformers = pytest.importorskip("transformers")
    save_tokenizer(Tokenizer.from_merges(), tmp_path)
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    manners = {"<l>": "lstrip", "<r>": "rstrip", "cat": "single_word"}
    theirs.add_tokens([transformers.AddedToken(t, **{m: True}) for t, m in manners.items()])
    theirs.save_pretrained(tmp_path / "theirs")
    ours = load_tokenizer(tmp_path / "theirs")
    save_tokenizer(ours, tmp_path)
    assert load_tokenizer(tmp_path) == ours
    monkeypatch.setattr(tokenizer_module, "PIECE", 64)
    rng = random.Random(0)
    for _ in range(200):
        text = "".join(rng.choices([*manners, " ", "\n ", "a ", "é", "_", "b. "], k=99))
        assert ours.encode(text) == theirs.encode(text, add_special_tokens=False)


def test_what_was_stored_under_another_hash_of_its_tokenizer_goes_on(corpus, tmp_path):
    """Earlier releases emulated RoBERTa's options, and so hashed its tokenizer otherwise."""
    of_kind("ByteLevelBPETokenizer", tmp_path / "theirs")
    tokenizer = load_tokenizer(tmp_path / "theirs")
    prepare(corpus, tmp_path / "data", tokenizer)
    run = run_training(tmp_path / "data", tmp_path / "run", tokenizer=str(tmp_path / "theirs"))
    for path in run / "run.json", *(tmp_path / "data").rglob("prepared.json"):
        path.write_text(path.read_text().replace(tokenizer.fingerprint, "another"))
    run_training(tmp_path / "data", run, tokenizer=str(tmp_path / "theirs"), steps=7)
    assert max(checkpoint.checkpoints(run)) == 7
