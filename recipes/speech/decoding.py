"""Transcribe a recording of any length: cut it at pauses, and search for each piece's text."""

from collections import Counter
from collections.abc import Container, Iterable, Iterator, Sequence
from difflib import SequenceMatcher
from functools import partial
from itertools import compress, islice

import numpy as np
import torch

from data import Listed
from devices import Machine
from generate import generation_batch
from model import GPT
from recipes.beams import beam_search
from recipes.speech import wer
from recipes.speech.corpus import SpeechNotes
from recipes.speech.cutting import pieces
from recipes.speech.manifests import Utterance
from recipes.speech.rescoring import best_of, head_can_judge, head_log_p, word_score
from recipes.speech.tasks import Prompter
from recipes.speech.tokens import END, entities_in
from recipes.speech.wer import normalise
from recipes.work import by_length
from support.console import Skipped, warn
from training.scores import score, scoring_batcher


def closest(words: Sequence[str], text: str, common: Container[str] = ()) -> list[str]:
    """First the words that are spelled most like one of the text's. Its common words count less,
    since they were probably heard rightly."""

    def likeness(word: str) -> float:
        pairs = ((SequenceMatcher(None, word, w), 0.7 if w in common else 1) for w in text.split())
        return max((m.ratio() * weight for m, weight in pairs if m.quick_ratio() > 0.4), default=0)

    return sorted(words, key=likeness, reverse=True)


class Transcriber:
    def __init__(
        self,
        model: GPT,
        prompter: Prompter,
        notes: SpeechNotes,
        beams: int = 1,
        favours: bool = False,
        ctc_weight: float = 0.0,
    ) -> None:
        self.model = model
        self.prompter = prompter
        self.notes = notes
        self.beams = beams
        self.favours = favours
        self.ctc_weight = ctc_weight
        self.context = model.config.context
        features = (notes["codebook"] or {}).get("features", {})
        self.ctc = features["encoder"] if features.get("ctc") else ""  # the model with that head
        self.letters_per_token = 1.2 if self.ctc else 25 / features.get("per_second", 50)  # at most

    def usable(self, utterances: Iterable[Utterance], skipped: Skipped) -> Iterator[Utterance]:
        """A recording is cut to fit. A codec's tokens show no pauses to cut at."""
        for u in utterances:
            if u.letters or len(u.audio) + 3 < self.context:
                yield u
            else:
                skipped.add(f"utterances that fill the context of {self.context}", u.name)

    def transcribe(self, utterances: Sequence[Utterance], marked: bool = False) -> list[str]:
        """Each one's text, with the marks of entities if `marked`."""
        longest = self.notes.get("longest", self.context * 3 // 4)
        cut = [pieces(u, longest) for u in utterances]
        clips = [clip for own in cut for clip in own]
        # A draft without the list, which an odd word in that cannot lead astray.
        drafts = self._decode([clip._replace(listed=()) for clip in clips], marked)
        plain = [normalise(beams[0]) for beams in drafts]
        short = list(map(self._shortened, clips, plain))
        prompted = drafts
        reads_list = self.prompter.list_first or not marked  # else it never trained on both
        if reads_list and any(clip.listed for clip in clips):
            kept = list(map(self._kept, short, plain))
            if lost := sum(len(a.listed) > len(b.listed) for a, b in zip(short, kept, strict=True)):
                warn(f"{lost:,} prompts lack listed words, for want of room in the context")
            prompted = self._decode(kept, marked)
        sizes = [len(clip.listed) for clip in clips]
        texts = map(partial(self._choose, marked), short, sizes, drafts, prompted)
        return [" ".join(" ".join(islice(texts, len(own))).split()) for own in cut]

    def measure(self, utterances: Sequence[Utterance]) -> Counter[str]:
        """Errors of words, and from decoding again what has labels, of entities."""
        counts = self.word_errors(utterances, self.transcribe(utterances))
        labelled = [u for u in utterances if u.labelled is not None and self.notes["entities"]]
        for u, text in zip(labelled, self.transcribe(labelled, marked=True), strict=True):
            counts.update(wer.count_entities(entities_in(u.labelled or ""), entities_in(text)))
        return counts

    def word_errors(self, utterances: Sequence[Utterance], texts: Sequence[str]) -> Counter[str]:
        counts: Counter[str] = Counter()
        for u, text in zip(utterances, texts, strict=True):
            counts += wer.count_errors(u.text, normalise(text), self.prompter.rare_words(u))
        return counts

    def _shortened(self, clip: Utterance, draft: str) -> Utterance:
        """Of a list that is too long, keep the words that are closest to the draft."""
        if self._kept(clip, draft).listed == list(clip.listed):
            return clip
        words = closest(clip.listed, draft, self.prompter.common)
        return clip._replace(listed=words[: self.notes["list_size"]])

    def _kept(self, clip: Utterance, draft: str) -> Utterance:
        """With the first words: no more than it trained on, and with room left for a transcript
        that is a quarter longer than the draft. A draft may ramble, so the audio bounds that too.
        Three tokens mark the task, and eight are to spare."""
        n = len(clip.audio)
        n_text = min(1.25 * len(self.prompter.tokenizer.encode(draft)), n * self.letters_per_token)
        room = self.context - n - round(n_text) - 11
        listed = self.prompter.fitting(clip.listed[: self.notes["list_size"]], room)
        return clip._replace(listed=listed)

    def _decode(self, clips: Sequence[Utterance], marked: bool) -> list[list[str]]:
        """Each clip's beams, the likeliest first."""
        prompter = self.prompter
        head = self.model.head  # which may lack the tokens of tasks that the model never learnt
        allowed = torch.tensor(prompter.writable(marked)[: len(head)], device=head.device)
        lengths: list[int] = []  # of each prompt with its transcript

        def write(batch: list[Utterance]) -> Iterator[list[str]]:
            prompts = [prompter.prompt(u, u.listed, marked) for u in batch]
            # An untrained model rambles; no real transcript is twice as long as its audio.
            most = 2 * len(batch[-1].audio) + 64
            found = beam_search(self.model, prompts, self.beams, most, prompter.ids[END], allowed)
            for prompt, beams in zip(prompts, found, strict=True):
                lengths.append(len(prompt + beams[0]))
                yield list(map(prompter.tokenizer.decode, beams))

        size = max(1, min(32, generation_batch(self.model)) // self.beams)
        texts = by_length(write, clips, size, lambda clip: len(clip.audio))
        if cut := lengths.count(self.context):
            warn(f"{cut:,} transcripts stop at the end of the context of {self.context}")
        return texts

    def _choose(
        self, marked: bool, clip: Utterance, list_size: int, drafts: list[str], beams: list[str]
    ) -> str:
        """The best by rescoring.py of the beams, the head's transcript, and their respellings."""
        by_head = self.ctc_weight > 0 and head_can_judge(clip, self.ctc, normalise(drafts[0]))
        favoured = clip.listed if self.favours else []
        if not by_head and not favoured:
            return beams[0]
        prompt = self.prompter.prompt(clip, (), marked)  # no list, or it would count twice

        def scores(texts: list[str]) -> np.ndarray:
            plain = list(map(normalise, texts))
            log_p = self._log_p(prompt, texts)
            if by_head:
                log_p *= 1 - self.ctc_weight
                log_p += self.ctc_weight * head_log_p(clip, self.ctc, plain)
            common = self.prompter.common
            return log_p + [word_score(text, favoured, list_size, common) for text in plain]

        heard = clip.letters.split() if by_head else []
        texts = [*beams, *drafts, " ".join(heard) or drafts[0]]
        return best_of(texts, list(dict.fromkeys([*favoured, *heard])), scores)

    def _log_p(self, prompt: list[int], texts: Sequence[str]) -> np.ndarray:
        """By the model. A text that does not fit the context is impossible."""
        examples = [self.prompter.example(prompt, text) for text in texts]
        fits = np.array([len(example) <= self.context for example in examples])
        log_p = np.full(len(texts), -np.inf)
        if fits.any():
            machine = Machine(self.model.head.device)
            batcher = scoring_batcher(self.model, machine, 32)
            fitting = Listed(list(compress(examples, fits)))
            tokenizer = self.prompter.tokenizer
            log_p[fits] = -score(self.model, tokenizer, fitting, machine, batcher).sums["loss"]
        return log_p
