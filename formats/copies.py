"""Cut out of the training text whatever is also held out, as in Lee et al. 2021.

A copy can have any name, so it is found by its content. Whole documents are compared by their
hashes. For parts of documents, every window of about 64 bytes in the held-out text is hashed, and
the training text is looked up in blocks of that size:

    held out        the cat sat on the mat        Wherever a copy begins, each block that lies
    training    |...the| cat s|at on |the ma|t..  inside it equals one of the windows.

Two or more such blocks in a row are cut, with a block on each side for the copy's ends. A stored
run resumes only if the same text is cut, so a change here needs a migration.
"""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from data import Stream
from tokenizer import Tokenizer

BLOCK_BYTES = 64
# Text that is in more different training documents, or in more places, is boilerplate and stays.
MAX_DOCUMENTS = 4
MAX_PLACES = 16
CHUNK = 2**18  # tokens in memory at once
_POWERS = np.full(CHUNK + 1, 0x9E3779B97F4A7C15, np.uint64).cumprod()  # modulo 2**64

Span = tuple[int, int]  # a start and a stop, in tokens


def _chunks(stream: Stream, block: int, step: int, tokenizer: Tokenizer) -> Iterator[tuple]:
    """A stream, in chunks of whole documents where those fit. For each chunk: where its windows
    start (one every `step` tokens) and their hashes; then its documents' edges and hashes."""
    is_blank = np.array([token.isspace() for token in tokenizer.tokens])
    offset = 0
    while offset < len(stream):
        ids = np.concatenate(stream.slice(offset, offset + CHUNK // block * block))
        ends = np.flatnonzero(ids == tokenizer.end)
        ends = ends if len(ends) else np.array([len(ids) - 1])
        ids = ids[: ends[-1] + 1]
        edges = np.append(0, ends + 1)

        # Polynomial hashes, as in Rabin-Karp. The last factor undoes the effect of the place.
        sums = np.append(np.uint64(0), ((ids + np.uint64(1)) * _POWERS[: len(ids)]).cumsum())
        starts = np.arange(0, len(ids) - block + 1, step)
        windows = (sums[starts + block] - sums[starts]) * _POWERS[CHUNK - starts]
        firsts = edges[:-1]
        stops = np.maximum(firsts, ends - is_blank[ids[ends - 1]])  # less a last line break
        documents = (sums[stops] - sums[firsts]) * _POWERS[CHUNK - firsts]
        yield offset + starts, windows, offset + edges, documents
        offset += len(ids)


def _copies(train: Stream, held: Stream, tokenizer: Tokenizer) -> Iterator[Span]:
    """They come in no order, and may overlap."""
    token_bytes = tokenizer.byte_lengths[np.concatenate(held.slice(0, CHUNK))].mean()
    block = round(BLOCK_BYTES / np.clip(token_bytes, 1, 8))

    # A key is a window's hash, with the low bits replaced by the number of the block that it starts
    # in. A copy meets each such block once, however it is aligned, so its places can be counted.
    bits = (len(held) // block).bit_length()
    parts, held_documents = [np.array([2**64 - 1], np.uint64)], []
    for starts, windows, _, documents in _chunks(held, block, 1, tokenizer):
        parts.append(windows >> bits << bits | starts.astype(np.uint64) // block)
        held_documents.append(documents[documents > 0])  # an empty one has the hash 0
    keys = np.concatenate(parts)
    keys.sort()
    whole = np.concatenate(held_documents)

    matches = defaultdict[int, list[list[int]]](list)  # by the held-out block's number
    for starts, windows, edges, documents in _chunks(train, block, block, tokenizer):
        same = np.flatnonzero(np.isin(documents, whole))
        yield from zip(edges[same], edges[same + 1], strict=True)

        hashes = windows >> bits << bits
        numbers = keys[keys.searchsorted(hashes)] - hashes  # small only if the key has that hash
        is_found = numbers < 2**bits
        starts = starts[is_found]
        first, last = edges.searchsorted([starts, starts + block - 1], "right")
        lows = np.maximum(starts - block, edges[first - 1])  # the margins stay in their documents
        highs = np.minimum(starts + 2 * block, edges[last] - 1)
        # Documents that are nearly all held-out text are its versions, and together count as one.
        n_found = block * np.bincount(first - 1, minlength=len(documents))
        documents[n_found > 0.75 * np.diff(edges)] = 0
        found = numbers[is_found], documents[first - 1], starts, lows, highs
        for number, *match in zip(*map(np.ndarray.tolist, found), strict=True):
            if len(matches[number]) <= MAX_PLACES:
                matches[number].append(match)

    rare: dict[int, Span] = {}
    for group in matches.values():
        if len(group) <= MAX_PLACES and len({match[0] for match in group}) <= MAX_DOCUMENTS:
            rare |= {start: (low, high) for _, start, low, high in group}
    yield from (rare[start] for start in rare if start - block in rare or start + block in rare)


def kept_spans(train: Stream, held: Stream, tokenizer: Tokenizer) -> list[Span]:
    """What is left of `train` without its copies of `held`."""
    kept, reached = [], 0
    for start, stop in sorted(_copies(train, held, tokenizer) if len(held) else []):
        if reached < start:
            kept.append((reached, int(start)))
        reached = max(reached, int(stop))
    return [*kept, (reached, len(train))]
