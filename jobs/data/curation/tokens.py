"""English words as word tokenizers count them, which Gopher's ratios are tuned to.

Punctuation at a word's edge, a hyphen or slash between two words and an ending such as 's are each a word of
their own. An address and an initial's dot stay whole.
"""

import numpy as np

from jobs.data.curation.characters import DIGIT, LETTER, PUNCTUATION, SPACE, SYMBOL, Characters
from jobs.data.curation.words import spans

_DOT, _APOSTROPHE, _HYPHEN, _SLASH, _COLON = b".'-/:"
_CURLY_APOSTROPHE = 0x2019
_DASHES = (0x2013, 0x2014, 0x2026)
"""And the ellipsis."""


def _table(members: bytes, beyond_ascii: bool) -> np.ndarray:
    return np.array([byte in members or (beyond_ascii and byte >= 0x80) for byte in range(256)])


_OPENERS = _table(b"!\"#$%&'()*+,:;<=>?[]_`{}", beyond_ascii=True)
_CLOSERS = _table(b"!\"#&'()*,.:;<>?[]_`{}", beyond_ascii=True)
_JOINERS = _table(b"-~:<>=/,", beyond_ascii=False)


def token_spans(text: Characters) -> tuple[np.ndarray, np.ndarray]:
    """Where each word starts and stops."""
    inside, cuts = text.kinds != SPACE, np.zeros(len(text.kinds), bool)
    at = np.flatnonzero((text.kinds == PUNCTUATION) | (text.kinds == SYMBOL))
    byte, before, after = text.bytes[at], text.kinds[at - 1], text.kinds[at + 1]
    is_initial = (byte == _DOT) & (before == LETTER) & (text.kinds[at - 2] == SPACE)
    alone = _unbroken(_OPENERS[byte], before == SPACE, at)
    alone |= _unbroken((_CLOSERS[byte] & ~is_initial)[::-1], (after == SPACE)[::-1], -at[::-1])[::-1]
    joins = _JOINERS[byte] & ((before == LETTER) | (before == DIGIT))
    joins &= (after == LETTER) | ((byte == _HYPHEN) & (before == DIGIT) & (after == DIGIT))
    joins[joins] = ~_in_address(text, at[joins], at[(byte == _COLON) & (text.bytes[at + 1] == _SLASH)])
    cuts[at[alone | joins | ((byte == _APOSTROPHE) & (before == LETTER) & (after == LETTER))]] = True
    cuts[at[alone | joins] + 1] = True
    # Never inside a character, or inside a row of dots.
    cuts[at[((byte & 0xC0) == 0x80) | ((byte == _DOT) & (text.bytes[at - 1] == _DOT))]] = False
    wide = np.isin(text.points, _DASHES) | (text.kinds[text.leads] == SYMBOL)
    cuts[text.leads[wide | (text.points == _CURLY_APOSTROPHE)]] = True
    cuts[(text.leads + text.widths)[wide]] = True
    return spans(inside, cuts)


def _unbroken(members: np.ndarray, anchored: np.ndarray, places: np.ndarray) -> np.ndarray:
    """Which members are reached from an anchored one, through members in neighbouring places."""
    begins = np.ones(len(places), bool)
    begins[1:] = (np.diff(places) != 1) | ~members[:-1]
    firsts = np.flatnonzero(begins)
    return members & np.repeat(anchored[firsts], np.diff(firsts, append=len(places)))


def _in_address(text: Characters, places: np.ndarray, schemes: np.ndarray) -> np.ndarray:
    """Whether the colon of a scheme comes before each place, with no space between."""
    if not len(schemes):
        return np.zeros(len(places), bool)
    gaps = np.flatnonzero((text.kinds[1:] == SPACE) & (text.kinds[:-1] != SPACE))
    last = schemes.searchsorted(places) - 1
    return (last >= 0) & (places <= gaps[gaps.searchsorted(schemes)][last])
