"""The automatic split: which tenth of a corpus to validate on, where its sources mark none.

It is made of passages. A small document is one passage, and a large one is cut into many, so that
most of it is trained on. Where the cuts fall, and which passages are held out, follows from the
text alone. So copies stay on one side, an edit moves little else, and no seed or tokenizer matters.
"""

import hashlib
import math
import re
import zlib

import numpy as np

from tokenizer import Tokenizer

# Validation takes a tenth of a corpus, but no more than is of use.
VAL_DOCUMENTS = 2000
VAL_TOKENS = 5_000_000  # text counts four characters for each
LOW_HASH = 2**64 // 10
# Where a passage may end, the best kind first: at a line's end, a word's, or a character's.
_ENDS = [re.compile(end) for end in (rb"\S(?=\n)", rb"\S(?= )", rb"(?s).(?![\x80-\xbf])")]


def hash_of(content: bytes) -> int:
    """64 bits. They decide which documents are held out."""
    return int.from_bytes(hashlib.sha256(content).digest()[:8])


def held_out(hashes: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Which passages or rows to validate on: those with the lowest hashes, up to a tenth of the
    size, and at least one. None, if one is over half of it and there is no other."""
    distinct, copies = np.unique(hashes, return_inverse=True)
    shares = np.bincount(copies, sizes) / max(1, sizes.sum())
    small = np.flatnonzero(shares <= 0.1)
    held = small[shares[small].cumsum() - shares[small] / 2 <= 0.1]
    if len(distinct) > 1000:  # a fixed bar then gives a tenth, and more text moves nothing
        held = small[distinct[small] < LOW_HASH]
    elif shares[held].sum() < 0.05:  # a few, with their copies, are nearly all there is
        held = np.append(held, np.flatnonzero((shares > 0.1) & (shares <= 0.5))[:1])
    held = held[shares[held].cumsum() * sizes.sum() <= 4 * VAL_TOKENS]
    return np.isin(copies, held[:VAL_DOCUMENTS])


def passages(
    tokens: np.ndarray, documents: np.ndarray, hashes: np.ndarray, tokenizer: Tokenizer
) -> np.ndarray:
    """For each passage: its end in the stream, its length in characters, and its hash."""
    ends, sizes = documents.T
    is_large = sizes[1:] > min(sizes.sum() // 25, 2**17)
    cut = []
    for number in np.flatnonzero(is_large):
        start, end, size = ends[number], ends[number + 1], sizes[number + 1]
        # A power of two, so that a document that grows a little keeps its cuts.
        length = 2 ** int(math.log2(np.clip(min(size / 32, 8 * size**0.5), 32, 2**14)))
        while start < end:
            ids = np.asarray(tokens[start : min(start + 4 * length, end)])
            n_tokens, text = _first_passage(ids, length, tokenizer)
            start += n_tokens
            cut.append((int(start), len(text.decode(errors="ignore")), hash_of(text)))
    whole = np.column_stack([documents[1:].astype("<u8"), hashes])[~is_large]
    found = np.concatenate([whole, np.array(cut, "<u8").reshape(-1, 3)])
    return found[found[:, 0].argsort()]


def _first_passage(ids: np.ndarray, length: int, tokenizer: Tokenizer) -> tuple[int, bytes]:
    """Its number of tokens, and its text. Of the places near `length` bytes at which it may end,
    it takes the one whose last bytes hash lowest. After an edit, the cuts soon fall as before."""
    reach = tokenizer.byte_lengths[ids].cumsum()
    needed = ids[: reach.searchsorted(2 * length) + 1].tolist()
    text = b"".join([tokenizer.tokens[id] for id in needed if id not in tokenizer.control])
    if len(text) < 2 * length:
        return len(ids), text
    kinds = ([m.end() for m in end.finditer(text, length // 2, 3 * length // 2)] for end in _ENDS)
    cut = min(next(filter(None, kinds)), key=lambda place: zlib.crc32(text[place - 16 : place]))
    return int(reach.searchsorted(cut)) + 1, text[:cut]
