"""The tokens that speech adds to a tokenizer. tasks.py shows where each one stands."""

import re

from recipes.speech.wer import Entity, normalise
from tokenizer import Tokenizer

START = "<|startoftranscript|>"
END = "<|endoftranscript|>"
START_LIST = "<|startofprompt|>"
SEPARATOR = "<|sepofprompt|>"
END_LIST = "<|endofprompt|>"
DETECT = "<|detectentities|>"
CLOSE = "<|entity|>"
ENTITY_TYPES = ["PER", "LOC", "ORG"]
MARKS = [*(f"<|entity:{kind}|>" for kind in ENTITY_TYPES), CLOSE]
TOKENS = [START, END, START_LIST, SEPARATOR, END_LIST, DETECT, *MARKS]
_SPAN = re.compile(r"<\|entity:(\w+)\|>([^<]*<\|entity\|>(?:'\w+)?)")  # with any possessive


def audio_names(n: int) -> list[str]:
    return [f"<|audio:{number}|>" for number in range(n)]


def ids_by_name(tokenizer: Tokenizer) -> dict[str, int]:
    """Control tokens are among them, since a model may use END as its end token."""
    return {token.decode("latin-1"): id for id, token in enumerate(tokenizer.tokens)}


def entities_in(text: str) -> list[Entity]:
    """Those that are marked in it. `normalise` gives the text without its marks."""
    return [(normalise(words), kind) for kind, words in _SPAN.findall(text)]
