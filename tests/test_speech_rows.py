"""The rows that teach a speech model to read its list."""

import random
import re
from collections import Counter

import numpy as np
import pytest
from helpers import BYTES

from recipes.speech.audio import Codebook, Features
from recipes.speech.manifests import Utterance
from recipes.speech.rows import Rows, Tasks
from recipes.speech.tasks import Prompter
from recipes.speech.tokens import entities_in
from recipes.speech.wer import normalise

ALPHABET = " abcdefghijklmnopqrstuvwxyz"
RARE = ["".join(random.Random(n).choices(ALPHABET[1:], k=7)) for n in range(99)]
TEXT = "so we met ada king by the river and all of us went home to tea"
LABELLED = TEXT.replace("ada king", "<|entity:PER|>ada king<|entity|>")
HEARD = "so we mat ada king by the riv er and all us went home to tea "


class Folder:
    """One utterance, whose audio tokens spell what a CTC head heard."""

    centres = np.eye(len(ALPHABET), dtype=np.float32)
    notes = {"codebook": Codebook(Features(ctc=True), centres[0], centres).to_json()}

    def __init__(self, **labels):
        audio = np.array([ALPHABET.index(letter) for letter in HEARD])
        self.utterance = Utterance("", TEXT, audio=audio, letters=HEARD, **labels)

    def numbers(self, split):
        return [0]

    def __getitem__(self, number):
        return self.utterance


def rows_of(folder, context=384, **flags):
    common = set(TEXT.split()) - {"ada"}
    notes = dict(audio_tokens=len(ALPHABET), common_words=common, list_first=True)
    return Rows(
        Prompter(BYTES, notes, RARE), Tasks(**{"blur": 0} | flags), context, folder, "train"
    )


def read(example, rows):
    """A row's list, and each utterance as (what was heard, its transcript)."""
    decode = rows.prompter.tokenizer.decode
    *texts, _ = decode(example.ids[example.is_target]).split("<|endoftranscript|>")
    *prompts, _ = decode(example.ids[~example.is_target]).split("<|startoftranscript|>")
    heard = ["".join(ALPHABET[int(id)] for id in re.findall(r"audio:(\d+)", p)) for p in prompts]
    listed = re.findall(r"(?:start|sep)ofprompt\|>(\w+)", "".join(prompts))
    return listed, list(zip(heard, texts, strict=True))


def draw(folder, n, **flags):
    rows = rows_of(folder, **flags)
    return [read(example, rows) for example in rows.examples(np.zeros(n, int), np.arange(n))]


def test_a_span_has_the_words_of_its_sound_and_whole_entities():
    folder, seen = Folder(labelled=LABELLED), set()
    for _, spoken in draw(folder, 60, task_weights=(0, 0, 1)):
        for heard, text in spoken:
            plain, entities = normalise(text), entities_in(text)
            right = heard.replace("mat", "met").replace("riv er", "river").replace("all", "all of")
            assert right == plain + " " and len(heard) <= 24
            assert entities == [("ada king", "PER")] * bool({"ada", "king"} & set(plain.split()))
            seen.add(plain)
    assert len(seen) > 25 and set(" ".join(seen).split()) == set(TEXT.split())


def test_only_the_list_can_tell_a_respelled_word_and_entities_follow_it():
    folder, counts = Folder(rare=["ada"], labelled=LABELLED), Counter()
    for listed, spoken in draw(folder, 1000, span=0, without_true_words=0.2):
        [text] = {text for _, text in spoken}  # one spelling in a row
        name = normalise(text).split()[3]
        assert normalise(text) == TEXT.replace("ada", name) and (name == "ada" or name in listed)
        assert entities_in(text) in ([], [(f"{name} king", "PER")])
        counts.update(lists=bool(listed), new=name != "ada", both=bool(listed) and "<" in text)
    assert counts["new"] / counts["lists"] == pytest.approx(0.8 * 0.5, abs=0.07)
    assert counts["both"] / 1000 == pytest.approx(1 / 5 * 3 / 4, abs=0.03)


def test_the_tasks_are_mixed_by_their_weights():
    folder = Folder(rare=["ada"], labelled=LABELLED)
    rows = draw(folder, 1500, context=160, span=0, task_weights=(2, 1, 1), list_size=2)
    kinds = Counter("marked" if "<" in said[0][1] else bool(listed) for listed, said in rows)
    shares = [kinds[kind] / 1500 for kind in (False, True, "marked")]
    assert shares == pytest.approx([0.5, 0.25, 0.25], abs=0.04)


def test_in_a_tight_row_the_list_is_shortened_and_never_the_transcript():
    rows = rows_of(Folder(rare=["ada"]), 150, span=0, task_weights=(0, 1, 0), respell=0)
    examples = rows.examples(np.zeros(50, int), np.arange(50))
    assert max(map(len, examples)) <= 150
    assert all(read(example, rows)[1] == [(HEARD, TEXT)] for example in examples)
    assert all(read(example, rows)[0] for example in examples)


@pytest.mark.parametrize("loss_on", ["transcript", "all"])
def test_audio_is_blurred_and_a_target_only_if_asked(loss_on):
    rows = rows_of(Folder(), span=0, blur=0.25, loss_on=loss_on)
    swapped = []
    for example in rows.examples(np.zeros(20, int), np.arange(20)):
        is_audio = np.isin(example.ids, rows.prompter.audio_ids)
        assert set(example.is_target[is_audio]) == {loss_on == "all"}
        true = rows.prompter.audio_ids[rows.folder[0].audio]
        swapped += list(example.ids[is_audio].reshape(-1, len(true)) != true)
    assert np.mean(swapped) == pytest.approx(0.25, abs=0.04)


def test_decoys_begin_like_a_spoken_word_and_are_not_written():
    decoys = 0
    for listed, spoken in draw(Folder(), 100, respell=0, task_weights=(0, 1, 0)):
        written = " ".join(text for _, text in spoken)
        assert not any(word[-5:] in written for word in RARE)
        decoys += any(word.startswith("ri") and word not in written for word in listed)
    assert decoys > 15


def test_a_drill_has_no_audio_and_reorders_its_list():
    rows = rows_of(Folder())
    drills = [read(rows.drill(np.random.default_rng(n)), rows) for n in range(200)]
    assert all(not heard and sorted(text.split()) == sorted(w) for w, [(heard, text)] in drills)
    assert np.mean([text.split() == listed for listed, [(_, text)] in drills]) < 0.2
    assert np.mean([word in RARE for listed, _ in drills for word in listed]) < 0.1


def test_training_reaches_every_size_of_list_and_every_position():
    rows = rows_of(Folder(rare=["ada"]))
    examples = rows.examples(np.zeros(600, int), np.arange(600))
    assert {len(read(example, rows)[0]) for example in examples} == set(range(26))
    written_at = {at for example in examples for at in np.flatnonzero(example.is_target)}
    assert written_at >= set(range(12, 385)) and max(written_at) == 384
