"""The words and n-grams of many documents at once, as 64-bit hashes. No word becomes a Python object.

Stored signatures depend on these hashes, so a change to them must change `VERSION` of the stage's folders.
"""

import unicodedata
from functools import cache
from typing import NamedTuple

import numpy as np

SPACE, LETTER, DIGIT, PUNCTUATION, SYMBOL, OWN_WORD, WORD_START = range(7)
"""The last two are letters of scripts without spaces: a word by itself, and one that begins a word."""
_PADDING = b" " * 8
_UNKNOWN = 255
_SYLLABIC = [(0x2E80, 0x2FDF), (0x3040, 0x31FF), (0x3400, 0xA4CF), (0xF900, 0xFAFF), (0x20000, 0x3FFFF)]
"""Han, kana, Bopomofo and Yi."""
_ALPHABETIC = [(0x0E00, 0x109F), (0x1780, 0x17FF)]
"""Thai, Lao, Tibetan, Myanmar and Khmer."""
_ODD = np.uint64(0x9E3779B97F4A7C15)
_MIXERS = np.uint64(0xBF58476D1CE4E5B9), np.uint64(0x94D049BB133111EB)
_ASCII = bytes(range(0x80))
_EXCERPT_CHARACTERS = 160
_HALF = np.uint64(32)
_FIRST_BYTES = np.array([(1 << 8 * count) - 1 for count in range(9)], np.uint64)


def _kind(point: int) -> int:
    character = chr(point)
    if character.isspace() or character in "\u200b\ufeff":
        return SPACE
    category = unicodedata.category(character)[0]
    if category in "LM":
        if any(first <= point <= last for first, last in _SYLLABIC):
            return OWN_WORD
        # Every fourth letter of the alphabet makes words of about the usual length, wherever the text begins.
        begins = point % 4 == 0 and any(first <= point <= last for first, last in _ALPHABETIC)
        return WORD_START if begins else LETTER
    if category == "N":
        return DIGIT
    return PUNCTUATION if category in "PC" or point < 0x80 else SYMBOL


_OF_ASCII = bytes(map(_kind, range(0x80))).ljust(256, bytes([LETTER]))


@cache
def _known_kinds() -> np.ndarray:
    """The kind of each code point. It is filled in as they turn up, since all of them would take a second."""
    return np.full(0x110000, _UNKNOWN, np.uint8)


class Characters:
    def __init__(self, texts: list[bytes]) -> None:
        # A line feed parts the documents, and the padding lets eight bytes be read from any place.
        self.content = bytearray(b"\n").join([b"", *texts, _PADDING])
        self.bytes = np.frombuffer(self.content, np.uint8)
        self.borders = np.cumsum([1, *(len(text) + 1 for text in texts)])
        """Where each document begins, and where one more would."""
        self.kinds = np.frombuffer(self.content.translate(_OF_ASCII), np.uint8)
        self.leads = np.flatnonzero(self.bytes >= 0xC0)
        """Where the characters beyond ASCII begin."""
        self.points, self.widths = self._decode()
        self._classify()

    def _decode(self) -> tuple[np.ndarray, np.ndarray]:
        lead = self.bytes[self.leads].astype(np.int32)
        second, third, fourth = (self.bytes[self.leads + step] & 0x3F for step in (1, 2, 3))
        two = (lead & 0x1F) << 6 | second
        three = (two & 0x3FF) << 6 | third
        four = (three & 0x7FFF) << 6 | fourth
        return np.where(lead < 0xE0, two, np.where(lead < 0xF0, three, four)), 2 + (lead >= 0xE0) + (
            lead >= 0xF0
        )

    def _classify(self) -> None:
        known = _known_kinds()
        for point in set(self.points[known[self.points] == _UNKNOWN].tolist()):
            known[point] = _kind(point)
        kinds = known[self.points]
        for step in range(4):
            is_part = self.widths > step
            self.kinds[self.leads[is_part] + step] = kinds[is_part]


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
    shifted = values >> _HALF
    values = values ^ shifted
    for mixer in _MIXERS:
        values *= mixer
        values ^= np.right_shift(values, _HALF, out=shifted)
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
    if not (kinds >= OWN_WORD).any():
        edges = np.flatnonzero(inside[1:] != inside[:-1]) + 1
        return hash_spans(text, edges[::2], edges[1::2])
    cuts = np.zeros(len(inside), bool)
    cuts[text.leads[kinds >= OWN_WORD]] = True
    cuts[(text.leads + text.widths)[kinds == OWN_WORD]] = True
    return hash_spans(text, *spans(inside, cuts))


def spans(inside: np.ndarray, cuts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return where the runs of `inside` start and stop, if each is also parted before every cut."""
    edges = np.flatnonzero((inside[1:] != inside[:-1]) | cuts[1:]) + 1
    begins = np.flatnonzero(inside[edges])
    return edges[begins], edges[begins + 1]


def hash_spans(text: Characters, starts: np.ndarray, stops: np.ndarray) -> Hashes:
    # As plain bytes, since numpy gathers numbers that aren't aligned three times as slowly.
    eights = np.ndarray(len(text.content) - 7, "V8", text.content, strides=(1,))
    lengths = stops - starts
    values = eights[starts].view("<u8") & _FIRST_BYTES.take(lengths, mode="clip")
    long = np.flatnonzero(lengths > 8)
    if len(long):
        counts = (lengths[long] - 1) >> 3
        firsts = np.cumsum(counts) - counts
        offsets = (np.arange(counts.sum()) - np.repeat(firsts - 1, counts)) << 3
        masks = _FIRST_BYTES.take(np.repeat(lengths[long], counts) - offsets, mode="clip")
        pieces = eights[np.repeat(starts[long], counts) + offsets].view("<u8") & masks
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


def excerpt(text: bytes) -> str:
    return " ".join(text[: 8 * _EXCERPT_CHARACTERS].decode(errors="ignore").split())[:_EXCERPT_CHARACTERS]
