"""The order of the data, as a function of the seed and a sequence's number.

Nothing is built ahead or stored, so start-up time and memory don't grow with the corpus, and any number
of ranks can start at any step.
"""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

_WORD = (1 << 64) - 1
_ROUNDS = 6


class Place(NamedTuple):
    """The tokens of a shard that a sequence is made of."""

    prefix: str
    start: int
    stop: int
    corpus: str = ""


def mix(*numbers: int) -> int:
    """A 64-bit hash, by SplitMix64's finalizer. Checkpoints depend on it, so it can never change."""
    state = 0
    for number in numbers:
        state = (state + number + 0x9E3779B97F4A7C15) & _WORD
        state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9 & _WORD
        state = (state ^ state >> 27) * 0x94D049BB133111EB & _WORD
        state ^= state >> 31
    return state


def shuffled(index: int, size: int, key: int) -> int:
    """Return where a shuffle of `range(size)` puts `index`.

    A Feistel network repeats until it lands inside.
    """
    half = ((size - 1).bit_length() + 1) // 2
    mask = (1 << half) - 1
    while True:
        left, right = index >> half, index & mask
        for turn in range(_ROUNDS):
            left, right = right, left ^ mix(key + turn + (right << 8)) & mask
        index = left << half | right
        if index < size:
            return index


class Blend:
    """Draws from shards by weight. A shard's windows are all used before any comes up in a further pass.

    A cycle is as long as the shards together, and each shard has its exact quota of every cycle. So the
    number of a shard's earlier draws follows from the cycle's number, with no count to keep.
    """

    def __init__(self, sizes: Sequence[int], weights: Sequence[float], seed: int) -> None:
        self.size = sum(sizes)
        self._sizes, self._seed = sizes, seed
        shares = [weight if size else 0 for weight, size in zip(weights or sizes, sizes, strict=True)]
        running = list(accumulate(shares, initial=0))
        self._starts = [round(self.size * (upto / running[-1])) for upto in running]

    def __getitem__(self, number: int) -> tuple[int, int]:
        """The shard, and the window in it."""
        cycle, place = divmod(number, self.size)
        slot = shuffled(place, self.size, mix(self._seed, cycle))
        shard = bisect_right(self._starts, slot) - 1
        start, stop = self._starts[shard : shard + 2]
        epoch, draw = divmod(cycle * (stop - start) + slot - start, self._sizes[shard])
        return shard, shuffled(draw, self._sizes[shard], mix(self._seed, epoch, shard))
