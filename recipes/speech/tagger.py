"""Entity labels for transcripts that have none, from a Hub model that tags names in text."""

from devices import Machine
from errors import need
from recipes.encoders import load_pretrained
from recipes.speech.manifests import ENTITY_TYPES
from recipes.speech.wer import Entity


class Tagger:
    def __init__(self, name: str, machine: Machine) -> None:
        tokenizer = load_pretrained("AutoTokenizer", name, "speech")
        model = load_pretrained("AutoModelForTokenClassification", name, "speech")
        self.known = set(tokenizer.get_vocab())
        self.tag = need("transformers", "speech").pipeline(
            "ner", model, tokenizer=tokenizer, aggregation_strategy="first", device=machine.device
        )

    def entities(self, text: str) -> list[Entity]:
        """Taggers go by capitals, which a transcript has lost. So a word gets one back if the
        tagger's vocabulary lacks it in lower case, as it lacks `john`."""
        words = [w if w.split("'")[0] in self.known else w[0].upper() + w[1:] for w in text.split()]
        cased, found = " ".join(words), []
        for span in self.tag(cased):
            first, last = (cased.count(" ", 0, span[edge]) for edge in ("start", "end"))
            if span["entity_group"] in ENTITY_TYPES:  # in whole words: `john's`, not `john`
                found.append((" ".join(text.split()[first : last + 1]), span["entity_group"]))
        return found
