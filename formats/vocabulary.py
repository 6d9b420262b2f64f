"""Tokenizers on disk, in the files that `transformers` reads and writes."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from data import Notes
from errors import UserError, summary
from support.files import read_json, write_json, write_text
from tokenizer import END_OF_TEXT, Tokenizer

FILES = [
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
]
_ROLES = ["bos", "eos", "unk", "pad", "sep", "cls", "mask"]
_OPTIONS = ["single_word", "lstrip", "rstrip"]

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
class TokenizerWithOptions(Tokenizer):
    """Some added tokens, such as RoBERTa's <mask>, have options: "lstrip" swallows the whitespace
    before the token, "rstrip" that after it, and a "single_word" is not found inside a word."""

    options: frozenset[tuple[int, str]] = frozenset()  # as in (50264, "lstrip")

    def split_at_added(self, piece: str) -> list[str]:
        parts = super().split_at_added(piece)
        for n in range(1, len(parts), 2):
            if (self.added_ids[parts[n]], "lstrip") in self.options:
                parts[n - 1] = parts[n - 1].rstrip()
            if (self.added_ids[parts[n]], "rstrip") in self.options:
                parts[n + 1] = parts[n + 1].lstrip()
        return parts

    def pattern_of(self, token: str) -> str:
        is_word = (self.added_ids[token], "single_word") in self.options
        return rf"(?<!\w){re.escape(token)}(?!\w)" if is_word else re.escape(token)

    def describe(self) -> list[object]:
        return [*super().describe(), *sorted(self.options)]


def has_tokenizer(folder: Path) -> bool:
    return (folder / "tokenizer.json").is_file() or (folder / "merges.txt").is_file()


def save_tokenizer(
    tokenizer: Tokenizer, folder: Path, notes: Notes | None = None, context: int = 0
) -> None:
    """A model's tokenizer also gets what its `notes` say of prompts, and its context."""
    notes, special = notes or {}, tokenizer.control | {id for _, id in tokenizer.roles}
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
            | {name: (id, name) in getattr(tokenizer, "options", ()) for name in _OPTIONS}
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
    if notes.get("chat"):  # the template has the start token, which must not come twice
        from hf import chat

        config["chat_template"] = chat.TEMPLATE
    elif notes.get("start_token"):
        description["post_processor"] = _opening_with(start, tokenizer.start)
    write_text(folder / "tokenizer.json", json.dumps(description, ensure_ascii=False))
    write_json(folder / "tokenizer_config.json", config)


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
    """Read a byte-level BPE of GPT-2's or RoBERTa's kind. Errors call it `name`."""
    name = name or str(folder)
    if not has_tokenizer(folder):
        raise UserError(f"{name} has no byte-level BPE: no tokenizer.json, and no merges.txt")

    def optional(file: str) -> dict[str, Any]:
        return read_json(folder / file) if (folder / file).is_file() else {}

    config = optional("special_tokens_map.json") | optional("tokenizer_config.json")
    if description := optional("tokenizer.json"):
        _check_kind(name, description)
        vocab, merges = description["model"]["vocab"], description["model"]["merges"]
        added = {token["content"]: token["id"] for token in description.get("added_tokens", [])}
        config["special"] = [
            t["content"] for t in description.get("added_tokens", []) if t.get("special")
        ]
        config["add_prefix_space"] = description["pre_tokenizer"].get("add_prefix_space", False)
    else:
        vocab = read_json(folder / "vocab.json")
        merges = _merge_lines((folder / "merges.txt").read_text(encoding="utf-8-sig"))
        added = optional("added_tokens.json")
    added |= {t["content"]: int(id) for id, t in config.get("added_tokens_decoder", {}).items()}
    tokenizer = _assemble(name, vocab, merges, added, config)
    listed = [
        *description.get("added_tokens", []),
        *config.get("added_tokens_decoder", {}).values(),
    ]
    options = frozenset(
        (id, option)
        for token in listed
        for option in _OPTIONS
        if token.get(option) and (id := added[token["content"]]) in tokenizer.added
    )
    if not options:
        return tokenizer
    values = {f.name: getattr(tokenizer, f.name) for f in fields(tokenizer)}
    return TokenizerWithOptions(**values, options=options)


def _merge_lines(text: str) -> list[str]:
    return [line for line in text.split("\n") if line and not line.startswith("#version")]


def _check_kind(name: str, description: dict[str, Any]) -> None:
    model = description.get("model") or {}
    splitter = description.get("pre_tokenizer") or {}
    if model.get("type", "BPE") != "BPE" or "merges" not in model:
        other = "WordPiece" if isinstance(model.get("vocab"), dict) else "Unigram"
        kind = f"a {model.get('type', other)} tokenizer"
    elif splitter.get("type") != "ByteLevel" or not splitter.get("use_regex", True):
        kind = f"a BPE that splits words by a {splitter.get('type')} rule of its own"
    elif description.get("normalizer"):
        kind = f"a BPE with a {description['normalizer'].get('type')} normalizer"
    else:
        return
    raise UserError(f"{name} is {kind}; flatgpt reads byte-level BPE of GPT-2's or RoBERTa's kind")


def _assemble(
    name: str,
    vocab: dict[str, int],
    merges: Sequence[str | list[str]],
    added: dict[str, int],
    config: dict[str, Any],
) -> Tokenizer:
    ids = vocab | added
    if END_OF_TEXT in ids:
        roles = {"bos": END_OF_TEXT, "eos": END_OF_TEXT}
    else:
        roles = {"bos": "<s>", "eos": "</s>", "unk": "<unk>", "pad": "<pad>", "mask": "<mask>"}
    for role in _ROLES:
        if token := config.get(f"{role}_token"):
            roles[role] = token["content"] if isinstance(token, dict) else token
    # Text never spells a start or an end token. Other special ones it does, as in `transformers`.
    ends = [roles["bos"], roles["eos"]]
    control = {ids[t] for t in config.get("control_tokens", ends) if t in ids}
    others = [("other", t) for t in config.get("special", []) if t not in roles.values()]
    special = tuple((role, ids[t]) for role, t in [*roles.items(), *others] if t in ids)
    literal = control | set(added.values()) | {id for _, id in special}
    try:
        by_id = {id: t.encode() if id in literal else _unspell(t) for t, id in ids.items()}
        tokens = tuple(by_id[id] for id in range(len(by_id)))
        pairs = [merge.split(" ") if isinstance(merge, str) else merge for merge in merges]
        end = ids[roles["eos"]]
        tokenizer = Tokenizer(
            tokens,
            tuple((_unspell(left), _unspell(right)) for left, right in pairs),
            start=ids.get(roles["bos"], end),
            end=end,
            control=frozenset(control),
            added=frozenset(literal - control),
            prefix_space=bool(config.get("add_prefix_space")),
            roles=special,
        )
        tokenizer.encode("a")  # fails unless every byte and every merge has an id
    except (KeyError, ValueError) as error:
        raise UserError(
            f"{name} is not a whole byte-level BPE with an end token (stopped at {summary(error)})"
        ) from error
    return tokenizer
