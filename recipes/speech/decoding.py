"""Transcribe a recording of any length: cut it at pauses, and search for each piece's text."""

import re
from collections import Counter
from collections.abc import Container, Sequence
from difflib import SequenceMatcher

import numpy as np
import torch

from core.console import warn
from core.scores import LOSS, block_sums
from data import Example, Listed
from devices import Machine
from generate import generation_batch
from model import GPT
from recipes.beams import beam_search
from recipes.common import by_length
from recipes.speech import wer
from recipes.speech.corpus import SpeechNotes
from recipes.speech.cutting import pieces
from recipes.speech.manifests import Utterance
from recipes.speech.tasks import END, MARKS, TOKENS, Prompter, unmark

BONUS = 2.5  # nats for each letter of a listed word: about the surprise in a letter of a name


def closest(words: Sequence[str], text: str, common: Container[str] = ()) -> list[str]:
    """First the words that are spelled most like one of the text's. Its common words count less,
    since they were probably heard rightly."""

    def likeness(word: str) -> float:
        pairs = ((SequenceMatcher(None, word, w), 0.7 if w in common else 1) for w in text.split())
        return max((m.ratio() * weight for m, weight in pairs if m.quick_ratio() > 0.4), default=0)

    return sorted(words, key=likeness, reverse=True)


class Transcriber:
    def __init__(self, model: GPT, prompter: Prompter, notes: SpeechNotes, beams: int = 1) -> None:
        self.beams = beams
        self.model, self.prompter, self.context = model, prompter, model.config.context
        features = (notes["codebook"] or {}).get("features", {})
        self.list_size, self.ctc = notes["list_size"], features.get("ctc", False)
        self.longest = notes.get("longest", self.context * 3 // 4)
        self.letters_per_token = 1.2 if self.ctc else 25 / features.get("per_second", 50)  # at most

    def transcribe(
        self,
        utterances: Sequence[Utterance],
        lists: Sequence[Sequence[str]],
        entities: bool = False,
        favour: bool = False,
    ) -> list[str]:
        owners, clips = [], []
        for number, u in enumerate(utterances):
            for piece in pieces(u.letters, self.longest) if u.letters else [slice(None)]:
                if len(u.audio):
                    owners.append(number)
                    clips.append(u.audio[piece])
        lists = [lists[owner] for owner in owners]
        # Of a list that is too long, keep the words that are closest to a draft made without it.
        long = [n for n, words in enumerate(lists) if self._kept(clips[n], words) != list(words)]
        drafts = self._decode([clips[n] for n in long], [[]] * len(long), False)
        for n, draft in zip(long, drafts, strict=True):
            lists[n] = closest(lists[n], draft, self.prompter.common)[: self.list_size]
        only_favoured = entities and not self.prompter.list_first  # it never trained on both
        texts = self._decode(clips, [[]] * len(clips) if only_favoured else lists, entities)
        if favour or only_favoured:
            texts = list(map(self.favour, clips, texts, lists, [entities] * len(clips)))
        joined = [""] * len(utterances)
        for owner, text in zip(owners, texts, strict=True):
            joined[owner] += " " + text
        return [" ".join(text.split()) for text in joined]

    def measure(
        self, utterances: Sequence[Utterance], lists: Sequence[Sequence[str]], favour: bool = False
    ) -> Counter[str]:
        """Errors of words, and from a second pass over what has labels, of entities."""
        counts = self.word_errors(utterances, self.transcribe(utterances, lists, favour=favour))
        labelled = [n for n, u in enumerate(utterances) if u.entities is not None]
        utterances, lists = [utterances[n] for n in labelled], [lists[n] for n in labelled]
        texts = self.transcribe(utterances, lists, True, favour)
        for u, text in zip(utterances, texts, strict=True):
            counts.update(wer.count_entities(u.entities or [], unmark(text)[1]))
        return counts

    def word_errors(self, utterances: Sequence[Utterance], texts: Sequence[str]) -> Counter[str]:
        counts: Counter[str] = Counter()
        for u, text in zip(utterances, map(wer.normalise, texts), strict=True):
            counts.update(wer.count_errors(u.text, text, self.prompter.rare_words(u)))
        return counts

    def _kept(self, audio: np.ndarray, words: Sequence[str]) -> list[str]:
        """The first words: no more than it trained on, and with room left for the transcript."""
        room = self.context - round(len(audio) * self.letters_per_token) - 8
        return self.prompter.fitting(audio, words[: self.list_size], True, room)

    def _decode(
        self, clips: Sequence[np.ndarray], lists: Sequence[Sequence[str]], entities: bool
    ) -> list[str]:
        prompter, context = self.prompter, self.context
        prompts = [
            prompter.prompt(audio, self._kept(audio, words), entities)
            for audio, words in zip(clips, lists, strict=True)
        ]
        allowed, end = self._writable(entities), prompter.ids[END]

        def write(batch: list[int]) -> list[list[int]]:
            # An untrained model rambles; no real transcript is twice as long as its audio.
            most = 2 * max(len(clips[n]) for n in batch) + 64
            own = [prompts[n] for n in batch]
            return beam_search(self.model, own, self.beams, most, end, allowed)

        size = max(1, min(32, generation_batch(self.model)) // self.beams)
        written = by_length(write, range(len(clips)), size, lambda n: len(clips[n]))
        if cut := sum(len(a) + len(b) >= context for a, b in zip(prompts, written, strict=True)):
            warn(f"{cut:,} transcripts reached the end of the context of {context}, and stop there")
        return list(map(prompter.tokenizer.decode, written))

    def _writable(self, entities: bool) -> torch.Tensor:
        """Only text can be written, and the marks of entities if they were asked for."""
        prompter, ids, tokenizer = self.prompter, self.prompter.ids, self.prompter.tokenizer
        allowed = torch.ones(len(tokenizer), dtype=torch.bool, device=self.model.head.device)
        allowed[[*prompter.audio_ids, *(ids[name] for name in TOKENS), *tokenizer.control]] = False
        allowed[[ids[name] for name in [END, *MARKS * entities]]] = True
        return allowed

    def favour(
        self, audio: np.ndarray, text: str, words: Sequence[str], entities: bool = False
    ) -> str:
        """A second pass of decoding, in which listed words compete for each uncommon word's place.

        The model scores whole transcripts, and a listed word gets a bonus: spelling a name out of
        thin air has a cost for every letter, which the list has already paid.
        """
        model, prompter, tokenizer = self.model, self.prompter, self.prompter.tokenizer
        prompt, machine = prompter.prompt(audio, entities=entities), Machine(model.head.device)
        parts = re.split(r"(<\|[^|]*\|>| )", text)  # words, and what stands between them
        for place in range(0, len(parts) if words else 0, 2):
            if not parts[place] or parts[place] in prompter.common or parts[place] in words:
                continue
            rivals, examples = [], []
            for word in [parts[place], *closest(words, parts[place])[:8]]:
                said = "".join([*parts[:place], word, *parts[place + 1 :]])
                ids = [*prompt, *tokenizer.encode(said), prompter.ids[END]]
                if len(ids) <= self.context + 1:
                    rivals.append(word)
                    examples.append(Example.of(ids, first_target=len(prompt)))
            if rivals:
                sums = block_sums(model, tokenizer, Listed(examples), machine, 32, len(examples))
                bonuses = [BONUS * len(word) * (word in words) for word in rivals]
                parts[place] = rivals[np.argmin(sums[:, LOSS] - bonuses)]
        return "".join(parts)
