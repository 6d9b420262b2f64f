"""Transcribe a recording of any length: cut it at pauses, search for each piece's text, and choose
among the texts by the model, the encoder's CTC head, and the user's list.

    score = (1 - w) * log p(text | model) + w * log p(text | head)
            + BONUS * letters of listed words - WORD_COST * words

The model has learnt spellings, but reads the sound as a few tokens. The head has all of the sound,
and spells by ear. Adding their scores is joint decoding (Watanabe et al. 2017).
"""

import re
import unicodedata
from collections import Counter
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from functools import partial
from itertools import islice

import numpy as np
import regex
import torch
import torch.nn.functional as F

from batches import predictions
from devices import Machine
from generate import generation_batch
from model import GPT
from recipes.beams import beam_search
from recipes.speech import wer
from recipes.speech.listening import BLANK, alphabet
from recipes.speech.manifests import Utterance
from recipes.speech.tasks import Prompter
from recipes.speech.tokens import END, entities_in
from recipes.speech.wer import normalise
from recipes.work import by_length
from support.console import Skipped, warn
from training.validation import scoring_batcher

BONUS = 2.5  # nats: about the surprise in a letter of a name, which a list has already paid for
WORD_COST = 2.0  # nats: by ear, "tomorrow" is as likely to be "to morrow"


@dataclass
class Transcriber:
    model: GPT
    prompter: Prompter
    beams: int = 1
    favours: bool = False  # whether listed words get the bonus
    ctc_weight: float = 0.0

    def __post_init__(self) -> None:
        self.notes = self.prompter.notes
        self.context = self.model.config.context
        features = (self.notes["codebook"] or {}).get("features", {})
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
        words = closest(clip.listed, draft.split(), self.prompter.common)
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
            prompts = [prompter.prompt(u, marked) for u in batch]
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
        """The best of the beams and the head's transcript, and then of its respellings, until none
        is better."""
        by_head = self.ctc_weight > 0 and head_can_judge(clip, self.ctc, normalise(drafts[0]))
        favoured = clip.listed if self.favours else []
        if not by_head and not favoured:
            return beams[0]
        prompt = self.prompter.prompt(clip._replace(listed=()), marked)  # or a list counts twice
        heard = clip.letters.split() if by_head else []
        texts = [*beams, *drafts, " ".join(heard) or drafts[0]]
        common = self.prompter.common
        found: dict[str, float] = {}
        while new := [text for text in dict.fromkeys(texts) if text not in found]:
            plain = list(map(normalise, new))
            scores = self._log_p(prompt, new)
            if by_head:
                scores *= 1 - self.ctc_weight
                scores += self.ctc_weight * head_log_p(clip, self.ctc, plain)
            scores += [word_score(text, favoured, list_size, common) for text in plain]
            found.update(zip(new, scores, strict=True))
            best = max(found, key=found.__getitem__)
            texts = list(respellings(best, [*favoured, *heard]))
        return best

    def _log_p(self, prompt: list[int], texts: Sequence[str]) -> np.ndarray:
        """By the model. A text that does not fit the context is impossible."""
        examples = [self.prompter.example(prompt, text) for text in texts]
        log_p = np.where([len(example) <= self.context for example in examples], 0, -np.inf)
        fitting = np.flatnonzero(log_p == 0)
        machine = Machine(self.model.head.device)
        batcher = scoring_batcher(self.model, machine, 32)
        with machine.evaluating(self.model):
            predicted = predictions(self.model, [examples[n] for n in fitting], batcher)
            for logits, targets, owners in predicted:
                losses = F.cross_entropy(logits, targets, reduction="none").cpu().numpy()
                np.subtract.at(log_p, fitting[owners], losses)
        return log_p


def pieces(utterance: Utterance, most: int) -> list[Utterance]:
    """Its speech, cut at pauses into pieces of at most `most` tokens. A codec's stays whole."""
    letters = utterance.letters

    def halve(start: int, stop: int) -> list[Utterance]:
        if stop - start <= most:
            fields = "audio", "letters", "logits"
            return [utterance._replace(**{n: getattr(utterance, n)[start:stop] for n in fields})]
        pauses = [found.span() for found in re.compile(" +").finditer(letters, start, stop)]
        # A long pause is good, and so is one that is far from both ends.
        worth = {end: (end - at) * min(at - start, stop - end) for at, end in pauses}
        cut = max(worth, key=worth.__getitem__) if any(worth.values()) else (start + stop) // 2
        return halve(start, cut) + halve(cut, stop)

    if letters.isspace() or not len(utterance.audio):
        return []
    if len(letters) <= most:
        return [utterance]
    phrases = re.finditer(r" ?\S(?: {0,7}\S)* ?", letters)  # longer pauses are left out
    return [piece for phrase in phrases for piece in halve(*phrase.span())]


def _spelled(text: str, encoder: str) -> list[int]:
    """In its head's letters, if need be without an accent. -1 is a letter that the head lacks."""
    known = alphabet(encoder)
    return [known.find(c if c in known else unicodedata.normalize("NFD", c)[0]) for c in text]


def head_can_judge(clip: Utterance, encoder: str, text: str) -> bool:
    """Not if the two write differently: in phonemes, say, or one with digits and one without."""
    if not clip.logits or -1 in _spelled(text, encoder):
        return False
    return SequenceMatcher(None, clip.letters.strip(), text, autojunk=False).ratio() > 0.6


def head_log_p(clip: Utterance, encoder: str, texts: Sequence[str]) -> np.ndarray:
    """Of each text: the sum over all ways to spread its letters over the clip's moments."""
    ending = " " if clip.letters.endswith(" ") else ""
    ids = [[id for id in _spelled(text + ending, encoder) if id >= 0] for text in texts]
    log_p = torch.from_numpy(np.concatenate(clip.logits)).log_softmax(dim=1)
    losses = F.ctc_loss(
        log_p[:, None].expand(-1, len(texts), -1),
        torch.tensor(sum(ids, []), dtype=torch.long),
        input_lengths=torch.full([len(texts)], len(log_p)),
        target_lengths=torch.tensor(list(map(len, ids))),
        blank=alphabet(encoder).index(BLANK),
        reduction="none",
    )
    return -losses.numpy()


def word_score(text: str, listed: Container[str], list_size: int, common: Container[str]) -> float:
    """A common word is no surprise to the model, so it counts as one letter. And the longer the
    user's list, the less likely any one of its words is to be spoken."""
    words = text.split()
    letters = sum(1 if word in common else len(word) for word in words if word in listed)
    return BONUS * (25 / max(list_size, 25)) ** 0.25 * letters - WORD_COST * len(words)


def closest(
    words: Iterable[str], spoken: Sequence[str], common: Container[str] = (), least: float = 0
) -> list[str]:
    """First the words that are spelled most like a spoken one, down to a likeness of `least`. A
    common spoken word counts less, since it was probably heard rightly."""

    def likeness(word: str) -> float:
        pairs = ((SequenceMatcher(None, word, w), 0.7 if w in common else 1) for w in spoken)
        return max((m.ratio() * weight for m, weight in pairs if m.quick_ratio() > 0.4), default=0)

    found = Counter({word: likeness(word) for word in words})
    return [word for word, alike in found.most_common() if alike >= least]


def respellings(text: str, words: Sequence[str]) -> Iterator[str]:
    """The text with one of the words in place of one or two of its own that look like it."""
    for pattern in r"[^ <]+", r"[^ <]+ [^ <]+":  # the marks of entities stay
        for own in regex.finditer(rf"(?<=^|[ >]){pattern}(?=$|[ <])", text, overlapped=True):
            for word in closest(words, [own[0].replace(" ", "")], least=0.5)[:3]:
                yield text[: own.start()] + word + text[own.end() :]
