"""Learn a byte-pair encoding (Sennrich et al. 2016): keep merging the commonest adjacent pair.

Two things make this quick. Merges never cross a word's edge, so each distinct word is handled once,
with its count. And a merge changes only the words that contain its pair, so only those are redone.
"""

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterable
from itertools import pairwise

import regex  # comes with tiktoken; unlike `re`, it knows Unicode's classes

Pair = tuple[bytes, bytes]

# GPT-2's words: a contraction; letters, digits or signs with the space before them; or whitespace.
# A line break and the indentation after it are one word, so code's indentation becomes one token.
WORD = r"'(?:[sdmt]|ll|ve|re)| ?\p{L}++| ?\p{N}++| ?[^\s\p{L}\p{N}]++|\s++$|\s+(?!\S)|\s"
LONGEST_WORD = 100  # longer ones are noise, and slow to redo


def learn_merges(texts: Iterable[str], n_merges: int, pattern: str = WORD) -> list[Pair]:
    """The merges in the order learnt; fewer than asked for if no other pair occurs twice."""
    counts: Counter[str] = Counter()
    for text in texts:
        counts.update(regex.findall(pattern, text))
    words = {w: [bytes([b]) for b in w.encode()] for w in counts if len(w) <= LONGEST_WORD}

    frequency: Counter[Pair] = Counter()
    found_in: dict[Pair, set[str]] = defaultdict(set)
    for word, tokens in words.items():
        for pair in pairwise(tokens):
            frequency[pair] += counts[word]
            found_in[pair].add(word)

    # A heap cannot lower an entry, so a changed pair is pushed again and stale entries are skipped.
    heap = [(-count, pair) for pair, count in frequency.items()]
    heapq.heapify(heap)
    merges: list[Pair] = []
    while heap and len(merges) < n_merges:
        negative_count, best = heapq.heappop(heap)
        if -negative_count != frequency[best]:
            continue
        if frequency[best] < 2:  # it would shorten nothing else, and might spell out a password
            break
        merges.append(best)
        change: Counter[Pair] = Counter()
        for word in found_in.pop(best):
            for pair in pairwise(words[word]):
                change[pair] -= counts[word]
            words[word] = _merge(words[word], best)
            for pair in pairwise(words[word]):
                change[pair] += counts[word]
                found_in[pair].add(word)
        for pair, difference in change.items():
            frequency[pair] += difference
            if difference and frequency[pair]:
                heapq.heappush(heap, (-frequency[pair], pair))
    return merges


def _merge(tokens: list[bytes], pair: Pair) -> list[bytes]:
    merged: list[bytes] = []
    for token in tokens:
        if merged and (merged[-1], token) == pair:
            merged[-1] += token
        else:
            merged.append(token)
    return merged
