"""Text to token ids and back, by byte-level BPE.

Every byte is a token, so any text can be written; merges join frequent runs of bytes into longer
tokens. tiktoken applies the merges. Two kinds of token stand outside them: control tokens such as
<|endoftext|>, which no text can produce, and added tokens, which are one id wherever they appear.
"""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import tiktoken

from bpe import WORD, Pair
from errors import UserError

END_OF_TEXT = "<|endoftext|>"
PIECE = 16_384  # characters given to tiktoken at once; a million spaces would overflow its stack
# The last place where a word of `bpe.WORD` is sure to end, so that a cut there changes no id.
_LAST_WORD_END = re.compile(r".*(?:\S(?=[ \n])|[^\W_](?=[,.，。]))", re.DOTALL)


@dataclass(frozen=True, repr=False)
class Tokenizer:
    tokens: tuple[bytes, ...]  # the bytes that each id stands for
    merges: tuple[Pair, ...]  # earlier merges are applied first
    start: int  # opens a document
    end: int  # closes it; in GPT-2 the same token
    control: frozenset[int]
    added: frozenset[int] = frozenset()
    prefix_space: bool = False  # some of RoBERTa's kind put a space before every text
    roles: tuple[tuple[str, int], ...] = field(default=(), compare=False)  # as in ("pad", 50257)
    # Of added tokens: (id, "lstrip") swallows the whitespace before it, "rstrip" that after it, and
    # a "single_word" is not found inside a word.
    manners: frozenset[tuple[int, str]] = frozenset()

    @staticmethod
    def from_merges(merges: Sequence[Pair] = ()) -> Tokenizer:
        """The 256 bytes, a token for each merge, and <|endoftext|>."""
        tokens = [bytes([byte]) for byte in range(256)] + [left + right for left, right in merges]
        end = len(tokens)
        return Tokenizer((*tokens, END_OF_TEXT.encode()), tuple(merges), end, end, frozenset([end]))

    def __len__(self) -> int:
        return len(self.tokens)

    def encode(self, text: str) -> list[int]:
        return [id for piece in self.pieces([text]) for id in self.encode_piece(piece).tolist()]

    def encode_after(self, before: str, text: str) -> np.ndarray:
        """A completion's ids. It is encoded apart, so that its prompt has the ids that it has in
        generation. An array, since a list of numbers would take many times the memory."""
        dtype = np.min_scalar_type(len(self))
        pieces = [self.encode_piece(piece).astype(dtype) for piece in self.pieces([text])]
        return np.concatenate([np.empty(0, dtype), *pieces])

    def decode(self, ids: Iterable[int]) -> str:
        return b"".join(self.tokens[id] for id in ids).decode(errors="replace")

    def with_tokens(self, texts: Iterable[str]) -> Tokenizer:
        """This tokenizer with each text as an added token. All earlier ids stay what they were."""
        # A text that is a token already keeps that id. This holds only for visible ASCII: files
        # spell other bytes in a code (see core/vocabulary.py), but added tokens as they are.
        ids = {
            token: id
            for id, token in enumerate(self.tokens)
            if id in self.added or re.fullmatch(rb"[!-~]+", token)
        }
        tokens, added = list(self.tokens), set(self.added)
        for text in texts:
            id = ids.setdefault(text.encode(), len(tokens))
            if not text or id in self.control:
                raise UserError(f"{text!r} cannot be an added token; leave it out of --add-tokens")
            if id == len(tokens):
                tokens.append(text.encode())
            added.add(id)
        return replace(self, tokens=tuple(tokens), added=frozenset(added))

    def pieces(self, blocks: Iterable[str]) -> Iterator[str]:
        """Recut one text, which may arrive in blocks, into pieces that can be encoded apart."""
        text = ""
        for number, block in enumerate(blocks):
            if number == 0 and self.prefix_space and block and not block.startswith(" "):
                text = " "
            text, start = text + block, 0
            while len(text) - start > 2 * PIECE:
                cut = self._cut(text, start)
                yield text[start:cut]
                start = cut
            text = text[start:]
        if text:
            yield text

    def encode_piece(self, piece: str) -> np.ndarray:
        if not self.added:
            return self._merge(piece)
        ids: list[int] = []
        parts = self._added_pattern.split(piece)  # text, added token, text, ...
        added = [None, *(self.added_ids[token] for token in parts[1::2]), None]
        for text, before, after in zip(parts[::2], added, added[1:], strict=False):
            if (before, "rstrip") in self.manners:
                text = text.lstrip()
            if (after, "lstrip") in self.manners:
                text = text.rstrip()
            if text:
                ids += self._merge(text).tolist()
            if after is not None:
                ids.append(after)
        return np.array(ids, np.int32)

    @cached_property
    def added_ids(self) -> dict[str, int]:
        return {self.tokens[id].decode(): id for id in self.added}

    @cached_property
    def byte_lengths(self) -> np.ndarray:
        """How much text each id stands for. Control tokens stand for none."""
        return np.array([0 if i in self.control else len(t) for i, t in enumerate(self.tokens)])

    @cached_property
    def fingerprint(self) -> str:
        tokens, merges = [t.hex() for t in self.tokens], [(a + b).hex() for a, b in self.merges]
        whole = [tokens, merges, self.start, self.end, sorted(self.added), self.prefix_space]
        whole += sorted(self.manners)
        return hashlib.sha256(json.dumps(whole).encode()).hexdigest()[:16]

    def _cut(self, text: str, start: int) -> int:
        word_end = _LAST_WORD_END.match(text, start, start + PIECE)
        cut = word_end.end() if word_end else start + PIECE
        if self.added:
            for token in [*self._added_pattern.finditer(text, start, start + 2 * PIECE)][::-1]:
                if token.start() < cut <= token.end():  # it may care what stands next to it
                    word_end = _LAST_WORD_END.match(text, start, token.start())
                    if not word_end:
                        return token.end()
                    cut = word_end.end()
        return cut

    def _merge(self, text: str) -> np.ndarray:
        encoding, id_of_rank = self.encoding
        return id_of_rank[encoding.encode_to_numpy(text, disallowed_special=())]

    @cached_property
    def encoding(self) -> tuple[tiktoken.Encoding, np.ndarray]:
        """tiktoken numbers tokens in the order of their merges; a vocabulary's ids need not be."""
        ranked = [bytes([byte]) for byte in range(256)] + [a + b for a, b in self.merges]
        ranks = {token: rank for rank, token in enumerate(dict.fromkeys(ranked))}
        ids = {self.tokens[id]: id for id in reversed(range(len(self)))}  # of equals, the lowest id
        unused = {END_OF_TEXT: len(ranks)}  # with none, tiktoken finds "" at every character
        encoding = tiktoken.Encoding("", pat_str=WORD, mergeable_ranks=ranks, special_tokens=unused)
        return encoding, np.array([ids[token] for token in ranks], dtype=np.int32)

    @cached_property
    def _added_pattern(self) -> re.Pattern[str]:
        patterns = []
        for token in sorted(self.added_ids, key=len, reverse=True):
            is_word = (self.added_ids[token], "single_word") in self.manners
            patterns.append(rf"(?<!\w){re.escape(token)}(?!\w)" if is_word else re.escape(token))
        return re.compile(f"({'|'.join(patterns)})")
