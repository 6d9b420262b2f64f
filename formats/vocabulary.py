"""Tokenizers on disk, in the files that `transformers` reads and writes.

A byte-level BPE of GPT-2's plain kind becomes a `Tokenizer` of tokenizer.py. Any other is run by
its own library, behind the same methods.
"""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from data import Notes
from errors import UserError, explained, need
from support.files import read_json, write_json, write_text
from tokenizer import END_OF_TEXT, Tokenizer

FILES = [
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "vocab.txt",
    "tokenizer.model",
    "spiece.model",
    "chat_template.jinja",
]
# Our template for conversations, as `transformers` takes it. formats/chat.py shows what it gives.
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role | capitalize }}{{ ':\\n' + m.content }}"
    "{{ eos_token if m.role == 'assistant' else '\\n\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ 'Assistant:\\n' }}{% endif %}"
)
_ROLES = ["bos", "eos", "unk", "pad", "sep", "cls", "mask"]
_OPTIONS = ["single_word", "lstrip", "rstrip"]  # of an added token; the plain kind has none
_PROBE = " It's 12345 ﬁne,\t\tCafé e\u0301 中文.\n\n  x_1=2;\r\n"

# These files spell each byte as one visible character: as itself if it is visible in Latin-1, and
# otherwise as the next free character from U+0100. That is why a space looks like Ġ.
_INVISIBLE = [*range(33), *range(127, 161), 173]
_SPELL = {byte: 256 + number for number, byte in enumerate(_INVISIBLE)}
_UNSPELL = {character: byte for byte, character in _SPELL.items()}


def _spell(token: bytes) -> str:
    return token.decode("latin-1").translate(_SPELL)


def _unspell(text: str) -> bytes:
    return text.translate(_UNSPELL).encode("latin-1")


@dataclass(frozen=True, repr=False)
class LibraryTokenizer(Tokenizer):
    """`theirs`, a tokenizer of `transformers`, encodes. Decoding still joins `tokens`."""

    theirs: Any = field(default=None, compare=False)

    def encode_piece(self, piece: str) -> np.ndarray:
        if self.reads_ends and END_OF_TEXT in piece and END_OF_TEXT.encode() not in self.tokens:
            piece = piece.replace(END_OF_TEXT, self.decode([self.end]))
        as_text = not self.reads_ends
        ids = self.theirs.encode(
            piece, add_special_tokens=False, split_special_tokens=as_text, verbose=False
        )
        return np.array(ids, np.int32)

    def encode_after(self, before: str, text: str) -> np.ndarray:
        """On its own, the text might be given a space that it does not have."""
        head, whole = self.encode(before), self.encode(before + text)
        if whole[: len(head)] != head:  # a token spans the two
            return self.encode_piece(text)
        return np.array(whole[len(head) :], np.int32)

    def _recut(self, blocks: Iterable[str]) -> Iterator[str]:
        """Its words need not be GPT-2's, so a cut is made only where it is seen to change no id."""
        held: list[str] = []
        for piece in super()._recut(blocks):
            if held:
                left, right = held[-1][-200:], piece[:200]
                apart = np.append(self.encode_piece(left), self.encode_piece(right))
                if np.array_equal(apart, self.encode_piece(left + right)):
                    yield "".join(held)
                    held = []
            held.append(piece)
        yield "".join(held)

    @cached_property
    def reading_ends(self) -> Tokenizer:
        """With a copy of theirs, which holds that choice as state while threads share it."""
        reading = replace(self, reads_ends=True, theirs=deepcopy(self.theirs))
        reading.encode("a")  # sets that state
        return reading

    def with_tokens(self, texts: Iterable[str]) -> Tokenizer:
        theirs = deepcopy(self.theirs)
        return adapt(theirs, "--tokenizer") if theirs.add_tokens(list(texts)) else self

    def describe(self) -> list[object]:
        """Its rules count by what they do to a text, since their files change between releases."""
        return [*super().describe(), self.chat_template, self.encode(_PROBE)]


def adapt(theirs: Any, name: str) -> LibraryTokenizer:
    """Any tokenizer of `transformers` as one of ours. Errors call it `name`."""
    roles = {role: getattr(theirs, f"{role}_token_id") for role in _ROLES}
    # BERT's has [CLS] and [SEP] for its ends. Failing those too, a line break ends a document.
    ends = (
        [roles[role] for role in ("bos", "eos") if roles[role] is not None]
        or [roles[role] for role in ("cls", "sep") if roles[role] is not None]
        or theirs.encode("\n", add_special_tokens=False)
    )
    if not ends or not (plain := theirs.encode("a", add_special_tokens=False)):
        raise UserError(f"{name} lacks its vocabulary or an end token; give another --tokenizer")
    added = theirs.added_tokens_decoder
    special = {id for id, token in added.items() if token.special} - {roles["unk"]} | {*ends}

    join = theirs.convert_tokens_to_string
    is_byte_level = join(["a", "Ġ"]) == "a "
    after = join(["a", "a"])[1:]

    def spelled(token: str) -> bytes:
        if is_byte_level:
            return token.translate(_UNSPELL).encode("latin-1", "replace")
        if byte := re.fullmatch(r"<0x(\w\w)>", token):  # SentencePiece's, for rare characters
            return bytes.fromhex(byte[1])
        # Between two others, a token shows the space that its ▁ or its lack of ## stands for.
        return join(["a", token, "a"])[1:].removesuffix(after).encode()

    names = theirs.convert_ids_to_tokens(range(1 + max(theirs.get_vocab().values())))
    tokens = [t.encode() if id in added else spelled(t or "") for id, t in enumerate(names)]
    template = theirs.get_chat_template() if theirs.chat_template else TEMPLATE
    return LibraryTokenizer(
        tuple(tokens),
        merges=(),
        start=ends[0],
        end=ends[-1],
        control=frozenset(special),
        added=frozenset(added.keys() - special),
        prefix_space=is_byte_level and tokens[plain[0]].startswith(b" "),
        roles=tuple((role, id) for role, id in roles.items() if id is not None),
        adds_start=theirs.encode("a")[0] == ends[0] != plain[0],
        chat_template="" if template == TEMPLATE else template,
        theirs=theirs,
    )


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).is_file() for name in FILES)


def save_tokenizer(
    tokenizer: Tokenizer, folder: Path, notes: Notes | None = None, context: int = 0
) -> None:
    """A model's tokenizer also gets what its `notes` say of prompts, and its context."""
    notes = notes or {}
    if not isinstance(tokenizer, LibraryTokenizer):
        description, names = _describe(tokenizer)
    elif tokenizer.theirs.is_fast:
        description = json.loads(tokenizer.theirs.backend_tokenizer.to_str())
        description |= dict.fromkeys(["post_processor", "truncation", "padding"])
        names = tokenizer.theirs.convert_ids_to_tokens(range(len(tokenizer)))
    else:  # it is written in Python, and has no tokenizer.json
        tokenizer.theirs.save_pretrained(folder)
        return
    start, end = names[tokenizer.start], names[tokenizer.end]
    config: dict[str, Any] = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        **dict.fromkeys(["unk_token", "pad_token"], end),
        **{f"{role}_token": names[id] for role, id in tokenizer.roles if role in _ROLES},
        "bos_token": start,
        "eos_token": end,
        "model_input_names": ["input_ids", "attention_mask"],
        "clean_up_tokenization_spaces": False,
        "control_tokens": [names[id] for id in sorted(tokenizer.control)],
    }
    if others := [names[id] for role, id in tokenizer.roles if role not in _ROLES]:
        config["additional_special_tokens"] = others
    if context:
        config["model_max_length"] = context
    if tokenizer.chat_template or notes.get("chat"):
        config["chat_template"] = tokenizer.chat_template or TEMPLATE
    if notes.get("start_token") and not notes.get("chat"):  # a template has the start token itself
        description["post_processor"] = _opening_with(start, tokenizer.start)
    write_text(folder / "tokenizer.json", json.dumps(description, ensure_ascii=False))
    write_json(folder / "tokenizer_config.json", config)


def _describe(tokenizer: Tokenizer) -> tuple[dict[str, Any], list[str]]:
    """tokenizer.json, and how that spells each token."""
    special = tokenizer.control | {id for _, id in tokenizer.roles}
    literal = tokenizer.control | tokenizer.added
    names = [t.decode() if i in literal else _spell(t) for i, t in enumerate(tokenizer.tokens)]
    vocab = {name: id for id, name in enumerate(names)}
    if len(vocab) < len(names):
        taken = next(name for id, name in enumerate(names) if vocab[name] != id)
        raise UserError(f"{taken!r} is how tokenizer files spell another token, so cannot be added")
    byte_level = {
        "type": "ByteLevel",
        "add_prefix_space": tokenizer.prefix_space,
        "trim_offsets": True,
        "use_regex": True,
    }
    description = {
        "version": "1.0",
        "added_tokens": [
            {"id": id, "content": names[id], "special": id in special, "normalized": False}
            | dict.fromkeys(_OPTIONS, False)
            for id in sorted(literal)
        ],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {
            "type": "BPE",
            "vocab": vocab,
            "merges": [[_spell(left), _spell(right)] for left, right in tokenizer.merges],
        },
    }
    return description, names


def _opening_with(token: str, id: int) -> dict[str, Any]:
    start = {"SpecialToken": {"id": token, "type_id": 0}}
    first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    return {
        "type": "TemplateProcessing",
        "single": [start, first],
        "pair": [start, first, second],
        "special_tokens": {token: {"id": token, "ids": [id], "tokens": [token]}},
    }


def load_tokenizer(folder: Path, name: str = "") -> Tokenizer:
    """The tokenizer in a folder, of any kind. Errors call it `name`."""
    name = name or str(folder)
    if not has_tokenizer(folder):
        raise UserError(f"{name} has no tokenizer files")
    # A BPE without a token for every byte, or without an end token, is not of the plain kind.
    with suppress(KeyError, ValueError, FileNotFoundError):
        if tokenizer := _read_plain(folder):
            return tokenizer
    library = need("transformers", "score")
    with explained(f"cannot read the tokenizer of {name}"):
        theirs = library.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    return adapt(theirs, name)


def _read_plain(folder: Path) -> Tokenizer | None:
    """None, unless the files describe nothing but a byte-level BPE with GPT-2's words."""

    def optional(file: str) -> dict[str, Any]:
        return read_json(folder / file) if (folder / file).is_file() else {}

    config = optional("special_tokens_map.json") | optional("tokenizer_config.json")
    described = optional("tokenizer.json")
    listed = described.get("added_tokens", [])
    listed += [t | {"id": int(id)} for id, t in config.get("added_tokens_decoder", {}).items()]
    if described:
        model, splitter = described["model"], described["pre_tokenizer"] or {}
        vocab, merges = model["vocab"], model["merges"]
        is_plain = splitter["type"] == "ByteLevel" and splitter.get("use_regex", True)
    else:
        lines = (folder / "merges.txt").read_text(encoding="utf-8-sig").split("\n")
        merges = [line for line in lines if line and not line.startswith("#version")]
        vocab, splitter = read_json(folder / "vocab.json"), config
        is_plain = config.get("tokenizer_class", "GPT2").startswith(("GPT2", "Roberta"))
    added = optional("added_tokens.json") | {token["content"]: token["id"] for token in listed}
    ids = vocab | added

    if END_OF_TEXT in ids:
        roles = {"bos": END_OF_TEXT, "eos": END_OF_TEXT}
    else:
        roles = {"bos": "<s>", "eos": "</s>", "unk": "<unk>", "pad": "<pad>", "mask": "<mask>"}
    for role in _ROLES:
        if token := config.get(f"{role}_token"):
            roles[role] = token["content"] if isinstance(token, dict) else token
    ends = [roles["bos"], roles["eos"]]
    has_options = any(t.get(o) for t in listed for o in _OPTIONS if t["content"] not in ends)
    has_template = config.get("chat_template", TEMPLATE) != TEMPLATE
    if (jinja := folder / "chat_template.jinja").exists():
        has_template = jinja.read_text(encoding="utf-8") != TEMPLATE
    if not is_plain or described.get("normalizer") or has_options or has_template:
        return None

    control = {ids[t] for t in config.get("control_tokens", ends) if t in ids}
    others = {token["content"] for token in listed if token.get("special")} - {*roles.values()}
    named = [*roles.items(), *(("other", token) for token in sorted(others))]
    special = tuple((role, ids[token]) for role, token in named if token in ids)
    literal = control | set(added.values()) | {id for _, id in special}
    by_id = {id: t.encode() if id in literal else _unspell(t) for t, id in ids.items()}
    pairs = [merge.split(" ") if isinstance(merge, str) else merge for merge in merges]
    opening = (described.get("post_processor") or {}).get("single", [{}])[0]
    end = ids[roles["eos"]]
    tokenizer = Tokenizer(
        tuple(by_id[id] for id in range(len(by_id))),
        tuple((_unspell(left), _unspell(right)) for left, right in pairs),
        start=ids.get(roles["bos"], end),
        end=end,
        control=frozenset(control),
        added=frozenset(literal - control),
        prefix_space=bool(splitter.get("add_prefix_space")),
        roles=special,
        adds_start="SpecialToken" in opening or bool(config.get("add_bos_token")),
    )
    tokenizer.encode("a")  # fails unless every byte and every merge has an id
    return tokenizer
