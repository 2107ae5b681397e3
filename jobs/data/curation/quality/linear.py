"""A linear classifier of hashed words and word pairs. With two labels, that is all that fastText learns."""

from typing import NamedTuple

import numpy as np

from jobs.data.curation.words import folded, words

BITS = 22
_PAIR = np.uint64(0x9E3779B97F4A7C15)
_SMOOTHING_WORDS = 16
"""Added to a text's length, or the shortest texts would have the highest and the lowest scores."""
_SCORED_BYTES = 1 << 20


class Features(NamedTuple):
    numbers: np.ndarray
    """For each word of all texts, its own feature and that of the pair which it begins."""
    borders: np.ndarray
    """Where each text's words begin, and where one more's would."""

    @property
    def lengths(self) -> np.ndarray:
        return np.diff(self.borders) + _SMOOTHING_WORDS


def features_of(texts: list[bytes]) -> Features:
    heads = [
        t if len(t) <= _SCORED_BYTES else t[:_SCORED_BYTES].decode(errors="ignore").encode() for t in texts
    ]
    own = words(folded(heads))
    following = np.roll(own.values, -1)
    following[own.borders[1:][own.counts > 0] - 1] = 0
    numbers, shift = np.empty((len(own.values), 2), np.int32), np.uint64(64 - BITS)
    numbers[:, 0], numbers[:, 1] = own.values >> shift, own.values * _PAIR + following >> shift
    return Features(numbers, own.borders)


def scores_of(weights: np.ndarray, features: Features) -> np.ndarray:
    """The log-odds that each text is a good one. The last weight is the bias."""
    found = np.append(weights[features.numbers.reshape(-1)], np.float32(0))
    sums = np.add.reduceat(found, 2 * features.borders[:-1]) * (np.diff(features.borders) > 0)
    return sums / features.lengths + weights[-1]
