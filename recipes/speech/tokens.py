"""The tokens that speech adds to a tokenizer. tasks.py shows where each one stands."""

import re
from collections.abc import Iterable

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


def wrap(words: str, kind: str) -> str:
    return f"<|entity:{kind}|>{words}{CLOSE}"


def normalise_marked(written: str) -> str:
    """As `normalise` gives it, but with each entity's marks still in their places. CoNLL's fourth
    type, MISC, counts as no entity."""
    first, *rest = _SPAN.split(written)
    parts = [normalise(first)]
    for kind, words, after in zip(rest[::3], rest[1::3], rest[2::3], strict=True):
        name = normalise(words)
        parts += [name if kind.upper() == "MISC" else wrap(name, kind.upper()), normalise(after)]
    return " ".join(filter(None, parts))


def mark(text: str, entities: Iterable[Entity]) -> str:
    """For entities that are given without their places: mark each one's first free occurrence."""
    text = f" {text} "
    for name, kind in sorted(entities, key=lambda entity: -len(entity[0])):
        taken = name.replace(" ", "\t")  # so that no shorter name is found inside it
        text = text.replace(f" {name} ", f" {wrap(taken, kind)} ", 1)
    return " ".join(text.split())
