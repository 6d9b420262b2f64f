"""The tokens that speech adds to a tokenizer, and marking a text's entities with them.

tasks.py shows where each token stands in a prompt.
"""

import re
from collections.abc import Callable, Iterable

from devices import Machine
from errors import need
from recipes.encoders import load_pretrained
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


def load_tagger(name: str, machine: Machine) -> Callable[[str], str | None]:
    """Entity labels for transcripts that have none, from a Hub model that tags names in text."""
    tokenizer = load_pretrained("AutoTokenizer", name, "speech")
    model = load_pretrained("AutoModelForTokenClassification", name, "speech")
    known = tokenizer.get_vocab()
    tag = need("transformers", "speech").pipeline(
        "ner", model, tokenizer=tokenizer, aggregation_strategy="first", device=machine.device
    )

    def marked(text: str) -> str:
        """Taggers go by capitals, which a transcript has lost. So a word gets one back if the
        tagger's vocabulary lacks it in lower case, as it lacks `john`."""
        words = text.split()
        cased = " ".join(w if w.split("'")[0] in known else w.capitalize() for w in words)
        for span in tag(cased):
            first, last = (cased.count(" ", 0, span[edge]) for edge in ("start", "end"))
            # In whole words, such as `john's`, and each word once.
            if span["entity_group"] in ENTITY_TYPES and CLOSE not in words[first]:
                name = " ".join(words[first : last + 1])
                words[first : last + 1] = wrap(name, span["entity_group"]).split()
        return " ".join(words)

    return marked
