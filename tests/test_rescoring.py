"""Choosing a transcript by the model, the CTC head and the list."""

import itertools

import numpy as np
import pytest
import torch
from helpers import BYTES, random_model

from recipes.speech import decoding
from recipes.speech.decoding import Transcriber
from recipes.speech.listening import BLANK
from recipes.speech.manifests import Utterance
from recipes.speech.tasks import END, Prompter

ALPHABET = f"abcdefghijklmnopqrstuvwxyz {BLANK}"


def heard(letters, sure=12.0, or_else="", **more):
    """A clip with a moment for each letter and a blank after it. `or_else` is nearly as likely."""
    logits = np.zeros((len(letters), 2, len(ALPHABET)), np.float32)
    for score, text in (sure - 0.1, or_else), (sure, letters):
        for at, letter in enumerate(text):
            logits[at, 0, ALPHABET.index(letter)] = score
    logits[:, 1, -1] = sure
    return Utterance(audio=np.zeros(len(letters), int), letters=letters, logits=[*logits], **more)


@pytest.fixture
def transcriber(monkeypatch):
    """Its model finds all letters about equally likely, and its search finds the given beams."""

    def make(*beams, longest=40, **options):
        codebook = {"features": {"encoder": "a head", "ctc": True}}
        notes = dict(codebook=codebook, audio_tokens=1, common_words=["never"], list_size=25)
        notes |= dict(list_first=True, longest=longest)
        prompter = Prompter(BYTES, notes)
        model = random_model(vocab_size=len(prompter.tokenizer), context=96)
        model.wte.weight.data *= 0.2
        found = list(map(prompter.tokenizer.encode, beams))
        monkeypatch.setattr(decoding, "alphabet", lambda encoder: ALPHABET)
        monkeypatch.setattr(decoding, "beam_search", lambda _, p, *__: [found] * len(p))
        options = dict(favours=True, ctc_weight=0.7) | options
        return Transcriber(model, prompter, len(beams), **options)

    return make


def test_the_heads_score_is_the_sum_over_every_alignment(monkeypatch):
    alphabet, logits = f"a{BLANK}e ", np.random.default_rng(0).normal(size=(5, 4))
    p = torch.tensor(logits).softmax(dim=1).numpy()
    monkeypatch.setattr(decoding, "alphabet", lambda encoder: alphabet)
    totals = {}
    for path in itertools.product(range(4), repeat=5):
        text = "".join(alphabet[id] for id, _ in itertools.groupby(path)).replace(BLANK, "")
        totals[text] = totals.get(text, 0) + p[range(5), path].prod()
    for letters, texts, spelled in [
        ("ae", ["", "aa", "a é", "a7e", "aaaa"], ["", "aa", "a e", "ae", "too long"]),
        ("a ", ["a", "e a"], ["a ", "e a "]),
    ]:
        clip = Utterance(letters=letters, logits=[logits[:2], logits[2:]])
        found = np.exp(decoding.head_log_p(clip, "a head", texts))
        assert found == pytest.approx([totals.get(text, 0) for text in spelled])


def test_a_sure_head_overrules_every_beam(transcriber):
    clip = heard("the cat sat ")
    assert transcriber("the cot sat", "the cut sit").transcribe([clip]) == ["the cat sat"]
    alone = transcriber("the cot sat", "the cut sit", ctc_weight=0)
    assert alone.transcribe([clip]) == ["the cot sat"]


@pytest.mark.parametrize("other", ["the cut sat", "the cat sit", "the cat mat", "she cat sat"])
def test_where_the_head_is_in_doubt_the_model_decides(transcriber, other):
    own = transcriber(other, ctc_weight=0.1)
    clip = heard("the cat sat", sure=900.0, or_else=other)

    def loss(text):
        ids = [*own.prompter.prompt(clip, False), *text.encode(), own.prompter.ids[END]]
        logits = own.model(torch.tensor([ids[:-1]]))[0]
        return torch.nn.functional.cross_entropy(logits, torch.tensor(ids[1:]), reduction="sum")

    own.model.wte.weight.data *= 5
    assert own.transcribe([clip]) == [min(other, "the cat sat", key=loss)]


def test_each_piece_is_judged_by_its_own_moments(transcriber):
    found = transcriber("big cot", longest=9).transcribe([heard("big cat bog cut ")])
    assert found == ["big cat bog cut"]


@pytest.mark.parametrize(
    "letters, text", [("dh ax k ae t", "the cat"), ("it is at gate five", "it is at gate 5")]
)
def test_a_head_that_writes_otherwise_than_the_model_has_no_say(transcriber, letters, text):
    assert transcriber(text).transcribe([heard(letters)]) == [text]


def test_listed_words_replace_what_sounds_like_them_and_nothing_else(transcriber):
    clip = heard(
        "filip met love lace ", sure=8.0, listed=["philip", "lovelace", "meteor", "babbage"]
    )
    beam = "filip met love lace"
    assert transcriber(beam).transcribe([clip]) == ["philip met lovelace"]
    assert transcriber(beam, favours=False).transcribe([clip]) == [beam]


def test_a_word_of_a_long_list_needs_more_evidence(transcriber):
    others = ["".join(letters) for letters in itertools.product("qwxyz", repeat=4)]
    clips = [heard("filip met", sure=8.0, listed=["philip", *others[:n]]) for n in (24, 625)]
    assert transcriber("filip met").transcribe(clips) == ["philip met", "filip met"]


def test_a_common_listed_word_does_not_override_clear_speech(transcriber):
    clip = heard("we ever lost", sure=8.0, listed=["never"])
    assert transcriber("we ever lost").transcribe([clip]) == ["we ever lost"]


@pytest.mark.parametrize("ctc_weight", [0, 0.7])
def test_a_list_that_derails_the_search_does_no_harm(transcriber, monkeypatch, ctc_weight):
    own = transcriber("he turned", ctc_weight=ctc_weight)

    def search(_, prompts, *__):
        return [
            [list(b"whit whit whit d we" if ord("2") in ids else b"he turned")] for ids in prompts
        ]

    monkeypatch.setattr(decoding, "beam_search", search)
    assert own.transcribe([heard("he turned", listed=["2024"])]) == ["he turned"]


def test_without_a_head_the_list_still_counts(transcriber):
    clip = Utterance(audio=np.zeros(3, int), listed=["babbage", "ada"])
    assert transcriber("babbige").transcribe([clip]) == ["babbage"]


def test_respelling_keeps_the_marks_of_entities():
    marked = "to <|entity:LOC|>{}<|entity|> now".format
    found = set(decoding.respellings(marked("new yorc"), ["newark", "entity"]))
    assert found == {marked("newark yorc"), marked("newark")}


def test_a_text_that_outgrows_the_context_is_never_chosen(transcriber):
    clip = Utterance(audio=np.zeros(80, int), listed=["a" * 20])
    assert transcriber("a" * 12).transcribe([clip]) == ["a" * 12]
    assert transcriber("a" * 12).transcribe([clip._replace(audio=clip.audio[:9])]) == clip.listed
