"""Gopher's rules of quality and repetition (Rae et al. 2021, appendix A), for many documents at once.

They were made for English prose, so a document that is known to be in another language is spared some.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from jobs.contract.filters import Document
from jobs.contract.languages import WITHOUT_SPACES
from jobs.data.curation.words import (
    DIGIT,
    LETTER,
    OWN_WORD,
    PUNCTUATION,
    SPACE,
    SYMBOL,
    Characters,
    hash_spans,
    scrambled,
    spans,
    words,
)

Rules = Iterator[tuple[str, np.ndarray]]
"""Each rule's name, and which documents break it."""

_STOP_WORDS = words(Characters([b"the be to of and that have with"])).values
_TOP_NGRAMS = {2: 0.20, 3: 0.18, 4: 0.16}
_REPEATED_NGRAMS = {5: 0.15, 6: 0.14, 7: 0.13, 8: 0.12, 9: 0.11, 10: 0.10}
_ONLY_FOR_ENGLISH = ("mean word length", "stop words")
_ALSO_WITHOUT_SPACES = (
    "bullet lines",
    "lines that end in an ellipsis",
    "repeated paragraphs",
    "repeated lines",
)
"""The others count words."""
_BULLET, _ELLIPSIS = "•".encode(), "…".encode()
_LINE_FEED = ord("\n")
_JUDGED_BYTES = 2 << 20
"""The rules read this much of a document, which is far more than the words that they allow."""
_DOT, _APOSTROPHE, _HYPHEN, _SLASH, _COLON = b".'-/:"
_CURLY_APOSTROPHE = 0x2019
_DASHES = (0x2013, 0x2014, 0x2026)
"""And the ellipsis."""


class _Repeats(NamedTuple):
    """The n-grams that a document has more than once, with equal ones together and in their order."""

    places: np.ndarray
    is_first: np.ndarray


class Prose:
    def __init__(self, texts: list[bytes]) -> None:
        self._texts, self._text = texts, Characters(texts)
        self._count = len(texts)
        self._starts, self._stops = _token_spans(self._text)
        self._words = hash_spans(self._text, self._starts, self._stops)
        self._owners = self._words.owners()
        self._lengths = self._characters(self._starts, self._stops)
        self._size = self._characters(self._text.borders[:-1], self._text.borders[1:] - 1)

    def quality(self) -> Rules:
        kinds, tokens = self._text.kinds, self._words.counts
        is_word = self._holds((kinds != SPACE) & (kinds != PUNCTUATION))
        count = self._sum(is_word)
        yield "too few words", count < 50
        yield "too many words", count > 100_000
        letters = self._sum(self._lengths * is_word)
        yield "mean word length", (letters < 3 * count) | (letters > 10 * count)
        yield (
            "hash symbols",
            np.array([b"#" in text and text.count(b"#") for text in self._texts]) > 0.1 * tokens,
        )
        ellipses = [
            text.count(b"...") + (not text.isascii() and text.count(_ELLIPSIS)) for text in self._texts
        ]
        yield "ellipses", np.array(ellipses) > 0.1 * tokens
        bullets, trailing, lines = self._line_ends()
        yield "bullet lines", bullets > 0.9 * lines
        yield "lines that end in an ellipsis", trailing > 0.3 * lines
        yield (
            "words without letters",
            self._sum(self._holds((kinds == LETTER) | (kinds >= OWN_WORD))) < 0.8 * tokens,
        )
        places = (np.flatnonzero(self._words.values == word) for word in _STOP_WORDS)
        seen = [np.diff(each.searchsorted(self._words.borders)) > 0 for each in places]
        yield "stop words", np.sum(seen, axis=0) < 2

    def repetition(self) -> Rules:
        for unit, gap in (("paragraphs", 2), ("lines", 1)):
            share, characters = self._repeated_parts(gap)
            yield f"repeated {unit}", (share > 0.3) | (characters > 0.2 * self._size)
        reach = np.cumsum(np.append(0, self._lengths))
        # Only a repeated n-gram can begin a longer one that is repeated.
        values, ends = self._words.values, self._words.borders[1:][self._owners]
        places, grams = np.arange(len(values)), values + self._owners.view(np.uint64)
        for size, most in (_TOP_NGRAMS | _REPEATED_NGRAMS).items():
            places = places[places + size <= ends[places]]
            grams[places] = keys = scrambled(grams[places]) + values[places + size - 1]
            repeats = self._repeats(places, keys)
            places = np.sort(repeats.places)
            if size in _TOP_NGRAMS:
                yield f"top {size}-gram", self._top_characters(repeats, size, reach) > most * self._size
            else:
                yield (
                    f"repeated {size}-grams",
                    self._covered_characters(repeats, size, reach) > most * self._size,
                )

    def _characters(self, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
        """Count the characters in spans that are in order and don't overlap."""
        text, lengths = self._text, stops - starts
        holders = starts.searchsorted(text.leads, "right") - 1
        inside = np.flatnonzero(holders >= 0)
        inside = inside[text.leads[inside] < stops[holders[inside]]]
        np.subtract.at(lengths, holders[inside], text.widths[inside] - 1)
        return lengths

    def _holds(self, marked: np.ndarray) -> np.ndarray:
        """Whether each word has a marked byte."""
        holds = marked[self._starts]
        # The first byte tells for nearly all, or the word has no other.
        unsure = np.flatnonzero(~holds & (self._stops - self._starts > 1))
        firsts = np.append(np.flatnonzero(marked[1:] & ~marked[:-1]) + 1, len(marked))
        holds[unsure] = firsts[firsts.searchsorted(self._starts[unsure])] < self._stops[unsure]
        return holds

    def _sum(self, values: np.ndarray, owners: np.ndarray | None = None) -> np.ndarray:
        """For each document. Without `owners`, there is a value for each word."""
        if owners is not None:
            return np.bincount(owners, values, self._count)
        sums = np.add.reduceat(np.append(values, False), self._words.borders[:-1], dtype=np.int64)
        return sums * (self._words.counts > 0)

    def _line_ends(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """How many lines begin with a bullet, how many end in an ellipsis, and how many there are."""
        text = self._text
        breaks = np.flatnonzero(text.bytes == _LINE_FEED)
        lines = np.diff(breaks.searchsorted(text.borders)) - (text.bytes[text.borders[1:] - 2] == _LINE_FEED)
        firsts = self._starts.searchsorted(breaks)
        firsts = firsts[np.diff(firsts, prepend=-1) > 0]
        heads, tails = firsts[firsts < len(self._starts)], firsts[firsts > 0] - 1
        is_bullet = self._is(b"-", self._starts[heads]) | self._is(_BULLET, self._starts[heads])
        trails = self._is(b"...", self._stops[tails] - 3) | self._is(_ELLIPSIS, self._stops[tails] - 3)
        return self._sum(is_bullet, self._owners[heads]), self._sum(trails, self._owners[tails]), lines

    def _is(self, content: bytes, places: np.ndarray) -> np.ndarray:
        return np.all([self._text.bytes[places + step] == byte for step, byte in enumerate(content)], axis=0)

    def _repeated_parts(self, gap: int) -> tuple[np.ndarray, np.ndarray]:
        """Split the text at `gap` or more line feeds, and return the share of repeated parts and
        their size.
        """
        text = self._text
        between = text.bytes == _LINE_FEED
        if gap == 2:
            between &= np.roll(between, 1) | np.roll(between, -1)
            between[text.borders - 1] = True
        between[text.borders[-1] :] = True
        edges = np.flatnonzero(between[1:] != between[:-1]) + 1
        parts = hash_spans(text, starts := edges[::2], stops := edges[1::2])
        owners = parts.owners()
        is_repeat = np.ones(len(owners), bool)
        is_repeat[np.unique(parts.values + owners.view(np.uint64), return_index=True)[1]] = False
        sizes = self._characters(starts, stops) * is_repeat
        return self._sum(is_repeat, owners) / np.maximum(parts.counts, 1), self._sum(sizes, owners)

    def _repeats(self, places: np.ndarray, keys: np.ndarray) -> _Repeats:
        # With the place in a key's low bits, one plain sort does it, which is several times quicker.
        bits = np.uint64(len(self._owners).bit_length())
        keys = np.sort(keys >> bits << bits | places.view(np.uint64))
        grams = keys >> bits
        follows = np.append(False, grams[1:] == grams[:-1])[: len(keys)]
        is_repeated = follows | np.roll(follows, -1)
        return _Repeats((keys - (grams << bits))[is_repeated].view(np.int64), ~follows[is_repeated])

    def _top_characters(self, repeats: _Repeats, size: int, reach: np.ndarray) -> np.ndarray:
        """Count the characters in all appearances of the most frequent n-gram.

        In a tie, the first n-gram counts.
        """
        firsts = np.flatnonzero(repeats.is_first)
        having = self._words.borders[:-1][self._words.counts >= size]
        places = np.concatenate([repeats.places[firsts], having])
        counts = np.concatenate([np.diff(np.append(firsts, len(repeats.places))), np.ones_like(having)])
        total, best = len(self._owners) + 1, np.zeros(self._count, np.int64)
        np.maximum.at(best, self._owners[places], counts * total + (total - 1 - places))
        count, place = best // total, np.where(best, total - 1 - best % total, 0)
        return count * (reach[np.minimum(place + size, total - 1)] - reach[place] + size - 1)

    def _covered_characters(self, repeats: _Repeats, size: int, reach: np.ndarray) -> np.ndarray:
        """Count the characters in n-grams that repeat an earlier one.

        A repeated passage counts in whole n-grams.
        """
        places = np.sort(repeats.places[~repeats.is_first])
        begins = np.where(np.diff(places, prepend=-size) >= size, places, 0)
        counted = places[(places - np.maximum.accumulate(begins)) % size == 0]
        return self._sum(reach[counted + size] - reach[counted], self._owners[counted])


def first_broken_rules(rules_of: Callable[[Prose], Rules], documents: list[Document]) -> list[str]:
    """Return for each document the name of the first rule that it breaks, or "" if it breaks none."""
    texts = [each.text.replace(b"\r\n", b"\n") if b"\r" in each.text else each.text for each in documents]
    judged = [
        t if len(t) <= _JUDGED_BYTES else t[:_JUDGED_BYTES].decode(errors="ignore").encode() for t in texts
    ]
    may_be_english = np.array([each.language in ("", "en") for each in documents])
    has_spaces = np.array([each.language not in WITHOUT_SPACES for each in documents])
    applies = dict.fromkeys(_ONLY_FOR_ENGLISH, may_be_english) | dict.fromkeys(_ALSO_WITHOUT_SPACES, np.True_)
    rules = [(name, broken & applies.get(name, has_spaces)) for name, broken in rules_of(Prose(judged))]
    names = [*(f"gopher: {name}" for name, _ in rules), ""]
    first = np.argmax([*(broken for _, broken in rules), np.ones(len(texts), bool)], axis=0)
    return [names[number] for number in first.tolist()]


def _table(members: bytes, beyond_ascii: bool) -> np.ndarray:
    return np.array([byte in members or (beyond_ascii and byte >= 0x80) for byte in range(256)])


_OPENERS = _table(b"!\"#$%&'()*+,:;<=>?[]_`{}", beyond_ascii=True)
_CLOSERS = _table(b"!\"#&'()*,.:;<>?[]_`{}", beyond_ascii=True)
_JOINERS = _table(b"-~:<>=/,", beyond_ascii=False)


def _token_spans(text: Characters) -> tuple[np.ndarray, np.ndarray]:
    """Return where each word starts and stops."""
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
