"""The words and n-grams of many documents at once, as 64-bit hashes. No word becomes a Python object.

Stored signatures depend on these hashes, so a change to them must change `VERSION` of the stage's folders.
"""

from typing import NamedTuple

import numpy as np

from jobs.data.curation.characters import OWN_WORD, PUNCTUATION, SPACE, SYMBOL, WORD_START, Characters

_ODD = np.uint64(0x9E3779B97F4A7C15)
_MIXERS = np.uint64(0xBF58476D1CE4E5B9), np.uint64(0x94D049BB133111EB)
_ASCII = bytes(range(0x80))
_HALF = np.uint64(32)
_FIRST_BYTES = np.array([(1 << 8 * count) - 1 for count in range(9)], np.uint64)


class Hashes(NamedTuple):
    values: np.ndarray
    """Those of all documents, end to end."""
    borders: np.ndarray
    """Where each document's begin, and where one more's would."""

    @property
    def counts(self) -> np.ndarray:
        return np.diff(self.borders)

    def owners(self) -> np.ndarray:
        return np.repeat(np.arange(len(self.borders) - 1), self.counts)


def scrambled(values: np.ndarray) -> np.ndarray:
    """Every bit of the result depends on all of a value's, and no two values give the same."""
    values = values ^ values >> _HALF
    for mixer in _MIXERS:
        values *= mixer
        values ^= values >> _HALF
    return values


def folded(texts: list[bytes]) -> Characters:
    return Characters(
        [text.lower() if _folds_as_ascii(text) else text.decode().casefold().encode() for text in texts]
    )


def _folds_as_ascii(text: bytes) -> bool:
    """Most text has only a few quotes and accents beyond ASCII, and folding it all is slow."""
    return text.isascii() or (rest := text.translate(None, _ASCII).decode()).casefold() == rest


def words(text: Characters, punctuation: bool = True) -> Hashes:
    """Parted by spaces. Without `punctuation`, that parts them too and is left out."""
    inside = text.kinds != SPACE
    if not punctuation:
        inside &= (text.kinds != PUNCTUATION) & (text.kinds != SYMBOL)
    kinds = text.kinds[text.leads]
    cuts = np.zeros(len(inside), bool)
    cuts[text.leads[(kinds == OWN_WORD) | (kinds == WORD_START)]] = True
    cuts[(text.leads + text.widths)[kinds == OWN_WORD]] = True
    return hash_spans(text, *spans(inside, cuts))


def spans(inside: np.ndarray, cuts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Where the runs of `inside` start and stop, if each is also parted before every cut."""
    edges = np.flatnonzero((inside[1:] != inside[:-1]) | cuts[1:]) + 1
    begins = np.flatnonzero(inside[edges])
    return edges[begins], edges[begins + 1]


def hash_spans(text: Characters, starts: np.ndarray, stops: np.ndarray) -> Hashes:
    eights = np.ndarray(len(text.content) - 7, "<u8", text.content, strides=(1,))
    lengths = stops - starts
    values = eights[starts] & _FIRST_BYTES[np.minimum(lengths, 8)]
    long = np.flatnonzero(lengths > 8)
    if len(long):
        counts = (lengths[long] - 1) >> 3
        firsts = np.cumsum(counts) - counts
        offsets = (np.arange(counts.sum()) - np.repeat(firsts - 1, counts)) << 3
        left = np.minimum(np.repeat(lengths[long], counts) - offsets, 8)
        pieces = eights[np.repeat(starts[long], counts) + offsets] & _FIRST_BYTES[left]
        values[long] += np.add.reduceat(scrambled(pieces + offsets.view(np.uint64) * _ODD), firsts)
    return Hashes(scrambled(values + _ODD), np.searchsorted(starts, text.borders))


def ngrams(words: Hashes, size: int) -> Hashes:
    hashes, fits = words.values.copy(), np.ones(len(words.values), bool)
    for step in range(1, size):
        hashes *= _ODD
        hashes[:-step] += words.values[step:]
        fits[words.borders[1:][words.counts >= step] - step] = False
    counts = np.maximum(words.counts - size + 1, 0)
    return Hashes(scrambled(hashes[fits]), np.cumsum(np.append(0, counts)))
