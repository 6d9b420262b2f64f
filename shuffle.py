"""A seeded shuffle that can be read at any place, without being stored.

A cipher turns each number into another, and no two into the same one: it is a permutation. So
"which example is drawn 5,000,000th?" is answered by encrypting 5,000,000, at the same cost for ten
billion examples as for ten. The cipher here is a Feistel network, the simplest that there is.
"""

from collections.abc import Sequence

import numpy as np


def permute(places: np.ndarray, n: int, seed: Sequence[int]) -> np.ndarray:
    """What stands at `places` in this seed's shuffle of range(n)."""
    keys = np.random.SeedSequence(list(seed)).generate_state(6, np.uint64)
    half = max(3, ((n - 1).bit_length() + 1) // 2)  # the cipher works on numbers of 2 * half bits
    values = places.astype(np.uint64)
    pending = np.ones(len(values), dtype=bool)
    while pending.any():  # a value beyond n is encrypted again until it lands inside
        left, right = values[pending] >> half, values[pending] & (2**half - 1)
        for key in keys:  # each round can be undone, whatever `_scramble` does
            left, right = right, left ^ (_scramble(right ^ key) >> (64 - half))
        values[pending] = left << half | right
        pending = values >= n
    return values.astype(np.int64)


def draw(numbers: np.ndarray, n: int, seed: Sequence[int]) -> np.ndarray:
    """What stands at `numbers` in an endless sequence: range(n) shuffled anew, over and over."""
    epochs, places = np.divmod(numbers, n)
    drawn = np.empty_like(places)
    for epoch in np.unique(epochs):
        drawn[epochs == epoch] = permute(places[epochs == epoch], n, [*seed, epoch])
    return drawn


class Mix:
    """Shares an endless sequence of draws among sources by weight, again readable at any place.

    The draws go in rounds. Each source has its weight's share of a round's turns, spread evenly
    through the round, so that every batch has about the right mix.
    """

    def __init__(self, weights: Sequence[float]) -> None:
        self.turns = np.ceil(10_000 * np.array(weights) / sum(weights)).astype(np.int64)
        owners = np.repeat(np.arange(len(weights)), self.turns)
        earlier = np.concatenate([np.arange(turns) for turns in self.turns])
        by_time = np.argsort((earlier + 0.5) / self.turns[owners], kind="stable")
        self.owners, self.earlier = owners[by_time], earlier[by_time]

    def share(self, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each draw: its source, and how many draws that source has had before."""
        rounds, turns = np.divmod(numbers, len(self.owners))
        return self.owners[turns], rounds * self.turns[self.owners[turns]] + self.earlier[turns]


def _scramble(x: np.ndarray) -> np.ndarray:
    """Make the high bits depend on all bits. The odd constants are SplitMix64's."""
    x = (x ^ (x >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    return (x ^ (x >> 27)) * np.uint64(0x94D049BB133111EB)
