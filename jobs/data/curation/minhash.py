"""Documents' signatures, by one-permutation MinHash: each n-gram is hashed once, and falls into one bin."""

import numpy as np
import xxhash

from jobs.contract.curate_settings import CurateSettings
from jobs.data.curation.words import Hashes, scrambled

_EMPTY = np.uint64(2**64 - 1)
_STAND_IN = np.uint64(2**63)
"""Set in the value of a bin that no n-gram fell into, so that one which did is less."""
_GRAM_BITS = np.uint64(48)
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
    found, owners = np.full((len(grams.counts), bins), _EMPTY), grams.owners()
    places = ((grams.values & _LOW) * np.uint64(bins) >> _HALF).view(np.int64)
    np.minimum.at(found.reshape(-1), places + owners * bins, grams.values >> np.uint64(1))
    is_empty = (found == _EMPTY) & (grams.counts > 0)[:, None]
    if (has_gaps := is_empty.any(axis=1)[owners]).any():
        _densify(found, is_empty, _distinct(grams.values[has_gaps], owners[has_gaps], len(found)))
    return found


def _distinct(values: np.ndarray, owners: np.ndarray, documents: int) -> Hashes:
    """Each document's n-grams once, or a long text that repeats a few would take all memory."""
    keys = np.sort(owners.view(np.uint64) << _GRAM_BITS | values >> np.uint64(64) - _GRAM_BITS)
    keys = keys[np.append(True, keys[1:] != keys[:-1])]
    borders = keys.searchsorted(np.arange(documents + 1, dtype=np.uint64) << _GRAM_BITS)
    return Hashes(scrambled(keys << np.uint64(64) - _GRAM_BITS), borders)


def _densify(found: np.ndarray, is_empty: np.ndarray, grams: Hashes) -> None:
    """Empty bins would make short texts alike, so each gets an ordinary MinHash of all the n-grams.

    Borrowing from a full bin is cheaper, but then two n-grams in one bin can decide a whole signature.
    """
    multipliers = scrambled(np.arange(1, found.shape[1] + 1, dtype=np.uint64)) | np.uint64(1)
    gaps = np.argwhere(is_empty)
    for some in np.array_split(gaps, min(len(gaps), grams.counts[gaps[:, 0]].sum() // _HASHES_AT_ONCE + 1)):
        documents, bins = some.T
        counts = grams.counts[documents]
        firsts = np.cumsum(counts) - counts
        values = grams.values[np.repeat(grams.borders[documents] - firsts, counts) + np.arange(counts.sum())]
        least = np.minimum.reduceat(values * np.repeat(multipliers[bins], counts), firsts)
        found[documents, bins] = least >> np.uint64(2) | _STAND_IN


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
