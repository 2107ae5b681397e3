"""A batch of documents as one array of bytes, and the kind of character that each byte belongs to."""

import unicodedata
from functools import cache

import numpy as np

SPACE, LETTER, DIGIT, PUNCTUATION, SYMBOL, OWN_WORD, WORD_START = range(7)
"""The last two are letters of scripts without spaces: a word by itself, and one that begins a word."""
_PADDING = b" " * 8
_UNKNOWN = 255
_SYLLABIC = [(0x2E80, 0x2FDF), (0x3040, 0x31FF), (0x3400, 0xA4CF), (0xF900, 0xFAFF), (0x20000, 0x3FFFF)]
"""Han, kana, Bopomofo and Yi."""
_ALPHABETIC = [(0x0E00, 0x109F), (0x1780, 0x17FF)]
"""Thai, Lao, Tibetan, Myanmar and Khmer."""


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
    """By code point. It is filled in as they turn up, since all of them would take a second."""
    return np.full(0x110000, _UNKNOWN, np.uint8)


class Characters:
    def __init__(self, texts: list[bytes]) -> None:
        # A line feed parts the documents, and the padding lets eight bytes be read from any place.
        self.content = b"\n".join([b"", *texts, _PADDING])
        self.bytes = np.frombuffer(self.content, np.uint8)
        self.borders = np.cumsum([1, *(len(text) + 1 for text in texts)])
        """Where each document begins, and where one more would."""
        self.kinds = np.frombuffer(bytearray(self.content.translate(_OF_ASCII)), np.uint8)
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
