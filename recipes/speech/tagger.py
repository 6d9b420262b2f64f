"""Entity labels for transcripts that have none, from a Hub model that tags names in text."""

from collections.abc import Callable

from devices import Machine
from errors import need
from recipes.encoders import load_pretrained
from recipes.speech.tokens import CLOSE, ENTITY_TYPES, wrap


def load_tagger(name: str, machine: Machine) -> Callable[[str], str | None]:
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
