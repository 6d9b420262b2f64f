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
from recipes.speech.tasks import Prompter, unmark

ALPHABET = " abcdefghijklmnopqrstuvwxyz"
RARE = ["".join(random.Random(n).choices(ALPHABET[1:], k=7)) for n in range(99)]
TEXT = "so we met ada king by the river and all of us went home to tea"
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


def draw(folder, n=1500, **flags):
    """Each row as (what was heard, its list, its transcript, its length)."""
    prompter = Prompter(BYTES, len(ALPHABET), set(TEXT.split()) - {"ada"}, RARE)
    rows = Rows(folder, "train", prompter, Tasks(blur=0, **flags), 384)
    for example in rows.examples(np.zeros(n, int), np.arange(n)):
        parts = np.split(example.ids, [example.is_target.argmax()])
        prompt, text = map(prompter.tokenizer.decode, parts)
        heard = "".join(ALPHABET[int(id)] for id in re.findall(r"audio:(\d+)", prompt))
        listed = re.findall(r"(?:start|sep)ofprompt\|>(\w+)", prompt)
        yield heard, listed, text.removesuffix("<|endoftranscript|>"), len(example)


def test_a_span_has_the_words_of_its_sound_and_whole_entities():
    folder, seen = Folder(entities=[("ada king", "PER")]), set()
    for heard, _, text, _ in draw(folder, 300, span=24, task_weights=(0, 0, 1), drill=0):
        plain, entities = unmark(text)
        corrected = heard.replace("mat", "met").replace("riv er", "river").replace("all", "all of")
        assert corrected == plain + " " and len(heard) <= 24
        assert entities == [("ada king", "PER")] * bool({"ada", "king"} & set(plain.split()))
        seen.add(plain)
    assert len(seen) > 25 and set(" ".join(seen).split()) == set(TEXT.split())


def test_only_the_list_can_tell_a_respelled_word_and_entities_follow_it():
    folder, counts = Folder(rare=["ada"], entities=[("ada king", "PER")]), Counter()
    for _, listed, text, _ in draw(folder, span=0, drill=0, without_true_words=0.2):
        name = unmark(text)[0].split()[3]
        assert unmark(text)[0] == TEXT.replace("ada", name) and (name == "ada" or name in listed)
        assert unmark(text)[1] in ([], [(f"{name} king", "PER")])
        counts.update(
            lists=bool(listed), respelled=name != "ada", both=bool(listed) and "<" in text
        )
    assert counts["respelled"] / counts["lists"] == pytest.approx(0.8 * 0.5, abs=0.07)
    assert counts["both"] / 1500 == pytest.approx(1 / 5 * 3 / 4, abs=0.03)


def test_a_drill_has_no_audio_and_copies_from_its_list():
    drills = [row for row in draw(Folder(), drill=0.3) if not row[0]]
    assert len(drills) / 1500 == pytest.approx(0.3, abs=0.04)
    assert all(Counter(text.split()) <= Counter(listed) for _, listed, text, _ in drills)
    assert np.mean([text.split()[0] == listed[0] for _, listed, text, _ in drills]) < 0.4
    assert np.mean([word in RARE for _, listed, _, _ in drills for word in listed]) < 0.1


def test_training_reaches_every_size_of_list_and_every_position():
    rows = list(draw(Folder(), 3000))
    assert {len(listed) for _, listed, _, _ in rows} == set(range(26))
    written_at = {at for _, _, text, length in rows for at in range(length - len(text), length)}
    assert written_at >= set(range(30, 384)) and max(written_at) == 383
