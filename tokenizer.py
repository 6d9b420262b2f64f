"""Text to token ids and back, by byte-level byte-pair encoding (BPE).

Every byte is a token, so any text can be written. A list of merges, which bpe.py learns, joins
frequent pairs of tokens into longer ones. To encode, split the text into words, and within each
word keep applying the earliest merge that fits:

    " lower"  ->  _ l o w e r  ->  _ lo w e r  ->  _ low e r  ->  _ low er

tiktoken does that for us, quickly. To decode, join the bytes that the ids stand for.

Two kinds of token stand outside the merges. Control tokens, such as <|endoftext|>, are put in by
code, and `encode` never produces them. Added tokens are one id wherever their text appears.
"""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain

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
    start: int  # the control token that opens a document
    end: int  # and the one that closes it; in GPT-2 they are the same
    control: frozenset[int]
    added: frozenset[int] = frozenset()
    prefix_space: bool = False  # whether a space is put before every text
    roles: tuple[tuple[str, int], ...] = field(default=(), compare=False)  # as in ("pad", 50257)
    adds_start: bool = field(default=False, compare=False)  # whether its files say so
    chat_template: str = ""  # one that came with it, in place of ours
    reads_ends: bool = field(default=False, compare=False)  # see `reading_ends`

    @staticmethod
    def from_merges(merges: Sequence[Pair] = ()) -> Tokenizer:
        """The 256 bytes, a token for each merge, and <|endoftext|>."""
        tokens = [bytes([byte]) for byte in range(256)] + [left + right for left, right in merges]
        end = len(tokens)
        return Tokenizer((*tokens, END_OF_TEXT.encode()), tuple(merges), end, end, frozenset([end]))

    def __len__(self) -> int:
        return len(self.tokens)

    def encode(self, text: str) -> list[int]:
        return [id for piece in self._recut([text]) for id in self.encode_piece(piece).tolist()]

    def decode(self, ids: Iterable[int]) -> str:
        """A token may be part of a character. Bytes that make none become U+FFFD."""
        return b"".join(self.tokens[id] for id in ids).decode(errors="replace")

    def encode_piece(self, piece: str) -> np.ndarray:
        """The ids of one of a text's `pieces`. A short text is a single piece."""
        if not self.added and not any(name in piece for name in self.added_ids):
            return self._apply_merges(piece)
        ids: list[int] = []
        for number, part in enumerate(self._added_pattern.split(piece)):  # text, token, text ...
            if number % 2:
                ids.append(self.added_ids[part])
            elif part:
                ids += self._apply_merges(part).tolist()
        return np.array(ids, np.int32)

    def _apply_merges(self, text: str) -> np.ndarray:
        encoding, id_of_rank = self.encoding
        return id_of_rank.take(encoding.encode_to_numpy(text, disallowed_special=()))

    @cached_property
    def encoding(self) -> tuple[tiktoken.Encoding, np.ndarray]:
        """tiktoken numbers tokens by rank, the order of their merges. A vocabulary's ids need not
        be in that order, so the array gives each rank's id."""
        ranked = [bytes([byte]) for byte in range(256)] + [a + b for a, b in self.merges]
        ranks = {token: rank for rank, token in enumerate(dict.fromkeys(ranked))}
        ids = {self.tokens[id]: id for id in reversed(range(len(self)))}  # of equals, the lowest id
        unused = {END_OF_TEXT: len(ranks)}  # with none, tiktoken finds "" at every character
        encoding = tiktoken.Encoding("", pat_str=WORD, mergeable_ranks=ranks, special_tokens=unused)
        return encoding, np.array([ids[token] for token in ranks], dtype=np.int32)

    # That was encoding and decoding. The rest is for added tokens, long texts, and bookkeeping.

    def with_tokens(self, texts: Iterable[str]) -> Tokenizer:
        """This tokenizer with each text as an added token. All earlier ids stay what they were."""
        # A text that is a token already keeps that id. This holds only for visible ASCII: files
        # spell other bytes in a code (see formats/vocabulary.py), but added tokens as they are.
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

    @cached_property
    def added_ids(self) -> dict[str, int]:
        if not self.reads_ends:
            return {self.decode([id]): id for id in self.added}
        return {END_OF_TEXT: self.end} | {self.decode([id]): id for id in self.added | self.control}

    @cached_property
    def reading_ends(self) -> Tokenizer:
        """This tokenizer, for text in which a control token's name stands for that token, as in a
        data set or a prompt. In source code or a chat message, the name is only characters."""
        return replace(self, reads_ends=True)

    @cached_property
    def _added_pattern(self) -> re.Pattern[str]:
        longest_first = sorted(self.added_ids, key=len, reverse=True)
        return re.compile(f"({'|'.join(map(re.escape, longest_first))})")

    def pieces(self, blocks: Iterable[str]) -> Iterator[str]:
        """A document, which may arrive in blocks, as pieces that can be encoded apart."""
        blocks = iter(blocks)
        pieces = self._recut(chain([self.without_start(next(blocks, ""))], blocks))
        piece = next(pieces, "")
        for following in pieces:
            yield piece
            piece = following
        yield self.without_end(piece)

    def _recut(self, blocks: Iterable[str]) -> Iterator[str]:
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

    def _cut(self, text: str, start: int) -> int:
        """Where the piece that begins at `start` ends: after a word, or after an added token."""
        word_end = _LAST_WORD_END.match(text, start, start + PIECE)
        cut = word_end.end() if word_end else start + PIECE
        if self.added_ids:
            for token in self._added_pattern.finditer(text, start, start + 2 * PIECE):
                if token.start() < cut < token.end():
                    return token.end()
        return cut

    def encode_after(self, before: str, text: str) -> np.ndarray:
        """The ids of a completion that follows the prompt `before`. It is encoded on its own, so
        that the prompt keeps the ids that it has in generation."""
        if len(text) <= PIECE and not self.prefix_space:
            return self.encode_piece(text)
        dtype = np.min_scalar_type(len(self))  # a list of numbers would take many times the memory
        pieces = [self.encode_piece(piece).astype(dtype) for piece in self._recut([text])]
        return np.concatenate([np.empty(0, dtype), *pieces])

    def without_start(self, text: str) -> str:
        """Some data spells out a model's own start token, which must not come twice."""
        return text.removeprefix(self._own_name(self.start))

    def without_end(self, text: str) -> str:
        name = self._own_name(self.end)
        return text.rstrip().removesuffix(name) if name and text.rstrip().endswith(name) else text

    def _own_name(self, id: int) -> str:
        """As in "<BOS>". <|endoftext|> is nobody's own: the readers of files look after it."""
        return self.decode([id]).replace(END_OF_TEXT, "").strip()

    @cached_property
    def byte_lengths(self) -> np.ndarray:
        """How much text each id stands for. Control tokens stand for none."""
        return np.array([0 if i in self.control else len(t) for i, t in enumerate(self.tokens)])

    @cached_property
    def fingerprint(self) -> str:
        """A hash that tells whether stored tokens were made by this very tokenizer."""
        return hashlib.sha256(json.dumps(self.describe()).encode()).hexdigest()[:16]

    def describe(self) -> list[object]:
        tokens = [token.hex() for token in self.tokens]
        merges = [(left + right).hex() for left, right in self.merges]
        return [tokens, merges, self.start, self.end, sorted(self.added), self.prefix_space]
