"""Respell words at random, in list and transcript alike, so that only the list can tell how."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

from numpy.random import Generator

from recipes.common import pick
from recipes.speech.manifests import Utterance
from recipes.speech.tasks import Prompter

VOWELS = "aeiouy"


@dataclass
class Speller:
    """For one row."""

    prompter: Prompter
    share: float  # of the words, that are respelled
    random: Generator
    spellings: dict[str, str] = field(default_factory=dict)  # the words that the list must hold

    def distractors(self, n: int) -> list[str]:
        return list(map(self.changed, self.prompter.draw_list(n, self.random, Utterance())))

    def respell(self, said: Utterance) -> Utterance:
        """With its words as the list will spell them. Now and then two are joined into one."""
        if (rare := said.rare) is None:
            words = said.text.split()
            has_entities = said.labelled not in (None, said.text)
            if len(words) > 1 and not has_entities and self.random.random() < 0.05:
                at = self.random.integers(len(words) - 1)
                words[at : at + 2] = [words[at] + words[at + 1]]  # a new word, heard as two
                text = " ".join(words)
                said = said._replace(text=text, labelled=said.labelled and text)
            rare = self._worth_listing(words)
        for word in rare:
            self.spellings.setdefault(word, self.changed(word))
        spell = partial(re.sub, "[^ <>]+", lambda word: self.spellings.get(word[0], word[0]))
        return said._replace(text=spell(said.text), labelled=said.labelled and spell(said.labelled))

    def changed(self, word: str) -> str:
        """Perhaps with up to three letters changed, added, doubled or dropped, as if misheard."""
        random = self.random
        if random.random() >= self.share:
            return word
        for _ in range(random.integers(1, 2 + min(2, len(word) // 4))):
            at = random.integers(len(word))
            old = word[at]
            other = pick(pick(self.prompter.distractors, random), random)
            alike = pick(VOWELS, random) if old in VOWELS else other
            new = pick([alike, alike, old + other, old + old, ""], random)
            word = word[:at] + new + word[at + 1 :] or word
        return word

    def _worth_listing(self, words: Sequence[str]) -> list[str]:
        """Truly rare words are too few to learn from, so longer ones often count too. And there are
        decoys, which only begin like a spoken word: without them, a model takes whatever does."""
        random = self.random
        common = self.prompter.common
        found = [w for w in words if w not in common or random.random() < (len(w) - 3) / 10]
        for word in words:
            if random.random() < (len(word) - 2) / 10:
                start = word[: random.integers(1, len(word) // 2 + 2)]
                found.append(start + pick(self.prompter.distractors, random)[-5:])
        return found
