"""Which tokenizer a run gets: that of a model, of prepared data, or a new one."""

from collections.abc import Sequence
from pathlib import Path

import checkpoint
from config import Settings
from errors import UserError
from formats.vocabulary import load_tokenizer
from ingest import sources
from ingest.corpora import learn_tokenizer
from ingest.sources import Part, is_prepared, is_tokenized
from tokenizer import Tokenizer


def choose_tokenizer(settings: Settings, parts: Sequence[Part]) -> Tokenizer:
    """A stored run keeps its own. A new one takes --tokenizer; else that of --init; else the one
    that made the data; else the preset's."""
    prepared = [sources.parse(source)[0] for source in settings.data if is_prepared(source)]
    if settings.origin != settings.init or (settings.init and not settings.tokenizer):
        tokenizer = checkpoint.tokenizer_of(settings.origin)
    elif prepared and not settings.tokenizer:
        tokenizer = load_tokenizer(Path(prepared[0]))
    else:
        usual = "gpt2" if any(map(is_tokenized, settings.data)) else settings.preset_tokenizer
        tokenizer = make_tokenizer(settings.tokenizer or usual, parts)
    return tokenizer.with_tokens(settings.add_tokens)


def make_tokenizer(name: str, parts: Sequence[Part]) -> Tokenizer:
    """The tokenizer that `--tokenizer` names; `bpe:N` is learnt from what is trained on."""
    if name == "gpt2":
        from hf.download import gpt2_tokenizer

        return gpt2_tokenizer()
    if name == "bytes":
        return Tokenizer.from_merges()
    if name.startswith("bpe:"):
        return learn_tokenizer(name, parts)
    if "/" not in name and not Path(name).exists():
        raise UserError(f"--tokenizer {name} is not gpt2, bytes, bpe:N, a folder or a Hub id")
    return checkpoint.tokenizer_of(name)
