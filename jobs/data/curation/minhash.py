"""Documents' signatures, by one-permutation MinHash: each n-gram is hashed once, and falls into one bin."""

import numpy as np
import xxhash

from jobs.contract.curate_settings import CurateSettings
from jobs.data.curation.words import Hashes, scrambled

_EMPTY = np.uint64(2**64 - 1)
_STAND_IN = np.uint64(2**63)
"""Set in the value of a bin that no n-gram fell into, so that one which did is less."""
_GRAM_BITS = np.uint64(2**64 - 2**16)
_HASHES_AT_ONCE = 1 << 15
_HALF, _LOW = np.uint64(32), np.uint64(2**32 - 1)


def signature_type(settings: CurateSettings) -> np.dtype:
    """16 bits of each minimum are kept, which agree by chance once in 65,536."""
    return np.dtype(
        [("digest", "<u8", 2), ("hashes", "<u2", settings.minhash.hashes * (settings.dedup == "near"))]
    )


def digests(words: Hashes) -> list[bytes]:
    """The same for documents with the same words."""
    content, ends = words.values.data, words.borders.tolist()
    return [xxhash.xxh3_128_digest(content[ends[n] : ends[n + 1]]) for n in range(len(ends) - 1)]


def minima(grams: Hashes, bins: int) -> np.ndarray:
    """The least hash in each bin of each document. Those of a document's pieces combine by their minimum."""
    found = np.full((len(grams.counts), bins), _EMPTY)
    places = grams.values & _LOW
    places *= np.uint64(bins)
    places >>= _HALF
    places += np.repeat(np.arange(0, found.size, bins, dtype=np.uint64), grams.counts)
    np.minimum.at(found.reshape(-1), places.view(np.int64), grams.values >> np.uint64(1))
    _densify(found, grams)
    return found


def _densify(found: np.ndarray, grams: Hashes) -> None:
    """Empty bins would make short texts alike, so each gets an ordinary MinHash of all the n-grams.

    Borrowing from a full bin is cheaper, but then two n-grams in one bin can decide a whole signature.
    """
    is_empty = (found == _EMPTY) & (grams.counts > 0)[:, None]
    gaps = is_empty.sum(axis=1)
    if not len(documents := np.flatnonzero(gaps)):
        return
    values = scrambled(grams.values[np.repeat(gaps > 0, grams.counts)] & _GRAM_BITS)
    multipliers = scrambled(np.nonzero(is_empty)[1].astype(np.uint64) + np.uint64(1)) | np.uint64(1)
    least, first_gram, first_gap = [], 0, 0
    for last_gram, last_gap in zip(
        *(np.cumsum(e[documents]).tolist() for e in (grams.counts, gaps)), strict=True
    ):
        own = values[first_gram:last_gram]
        # A long text that repeats a few n-grams would otherwise take all memory.
        own = np.unique(own) if len(own) > _HASHES_AT_ONCE // (last_gap - first_gap) else own
        least.append(np.minimum.reduce(multipliers[first_gap:last_gap, None] * own, 1))
        first_gram, first_gap = last_gram, last_gap
    found[is_empty] = np.concatenate(least) >> np.uint64(2) | _STAND_IN


def shortened(found: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The signatures, and which documents have one at all."""
    return scrambled(found).astype(np.uint16), found[:, 0] != _EMPTY


def band_keys(hashes: np.ndarray, bands: int) -> np.ndarray:
    """A key for each band of each signature."""
    rows = hashes.reshape(len(hashes), bands, hashes.shape[1] // bands)
    keys = np.tile(scrambled(np.arange(1, bands + 1, dtype=np.uint64)), (len(hashes), 1))
    for row in range(rows.shape[2]):
        keys = scrambled(keys + rows[:, :, row])
    return keys
