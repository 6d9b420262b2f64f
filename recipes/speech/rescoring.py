"""Choose among transcripts by the model, the encoder's CTC head, and the user's list.

    score = (1 - w) * log p(text | model) + w * log p(text | head)
            + BONUS * letters of listed words - WORD_COST * words

The model has learnt spellings, but reads the sound as a few tokens. The head has all of the sound,
and spells by ear. Adding their scores is joint decoding (Watanabe et al. 2017).
"""

import unicodedata
from collections.abc import Callable, Collection, Iterator, Sequence
from difflib import SequenceMatcher, get_close_matches

import numpy as np
import regex
import torch
import torch.nn.functional as F

from recipes.speech.listening import BLANK, alphabet
from recipes.speech.manifests import Utterance

BONUS = 2.5  # nats: about the surprise in a letter of a name, which a list has already paid for
WORD_COST = 2.0  # nats: by ear, "tomorrow" is as likely to be "to morrow"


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


def word_score(
    text: str, listed: Collection[str], list_size: int, common: Collection[str]
) -> float:
    """A common word is no surprise to the model, so it counts as one letter. And the longer the
    user's list, the less likely any one of its words is to be spoken."""
    words = text.split()
    letters = sum(1 if word in common else len(word) for word in words if word in listed)
    return BONUS * (25 / max(list_size, 25)) ** 0.25 * letters - WORD_COST * len(words)


def respellings(text: str, words: Sequence[str]) -> Iterator[str]:
    """The text with one of the words in place of one or two of its own that look like it."""
    for pattern in r"[^ <]+", r"[^ <]+ [^ <]+":  # the marks of entities stay
        for own in regex.finditer(rf"(?<=^|[ >]){pattern}(?=$|[ <])", text, overlapped=True):
            for word in get_close_matches(own[0].replace(" ", ""), words, cutoff=0.5):
                yield text[: own.start()] + word + text[own.end() :]


def best_of(
    texts: Sequence[str], words: Sequence[str], scores: Callable[[list[str]], np.ndarray]
) -> str:
    """The best of the texts, and then of its respellings, until none is better."""
    found: dict[str, float] = {}
    while new := [text for text in dict.fromkeys(texts) if text not in found]:
        found.update(zip(new, scores(new), strict=True))
        best = max(found, key=found.__getitem__)
        texts = list(respellings(best, words))
    return best
