"""Two ways from text to ids. `tokenizers` defines them, and gigatoken is used where it agrees."""

import itertools
import random
import re
import unicodedata
from dataclasses import dataclass
from typing import Any

import numpy as np
import orjson
from tokenizers import Tokenizer

_PIECE = 100_000
_CUT = re.compile(r"(?<=\w) (?=\w)")
_CUT_CONTEXT = 200
_SAMPLE_BYTES = 2048
_AWKWARD_TEXTS = [
    "Hello, world! It's 2024; we'll pay $1,234.56 (or 1234567).",
    "  two spaces\tand a tab \n\n\n    indented\r\nDON'T   ",
    "naïve cafe\u0301 ǅ Ⅷ ① ﬁ ß İ Привет",
    "你好，世界 こんにちは 한국어 مرحبا हिन्दी ไทย 👩‍👩‍👧 \u2028\u00a0\u0085\x00\x1f",  # noqa: RUF001
    " ",
    "\n",
]


@dataclass(frozen=True)
class Encoded:
    ids: np.ndarray
    """The documents' ids, end to end."""
    lengths: np.ndarray
    rerouted: int = 0


class Unsuitable(Exception):
    """gigatoken can't stand in for `tokenizers` here. The message says why."""


def _joined(rows: list[np.ndarray], rerouted: int = 0) -> Encoded:
    return Encoded(np.concatenate(rows), np.array([len(row) for row in rows]), rerouted)


class ReferenceEncoder:
    name = "tokenizers"

    def __init__(self, tokenizer: Tokenizer, match_special_tokens: bool) -> None:
        self._tokenizer = tokenizer
        self._tokenizer.encode_special_tokens = not match_special_tokens

    def encode(self, texts: list[bytes]) -> Encoded:
        return _joined(self.rows(texts))

    def rows(self, texts: list[bytes]) -> list[np.ndarray]:
        short = iter(self._rows([text.decode() for text in texts if len(text) <= _PIECE]))
        return [next(short) if len(text) <= _PIECE else self._long_row(text.decode()) for text in texts]

    def _rows(self, texts: list[str]) -> list[np.ndarray]:
        encodings = self._tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        return [np.array(encoding.ids, np.uint32) for encoding in encodings]

    def _long_row(self, text: str) -> np.ndarray:
        """`tokenizers` needs a hundred times a text's size, so cut where that changes no id."""
        cuts = [0]
        for start in range(_PIECE, len(text), _PIECE):
            places = itertools.islice(_CUT.finditer(text, start, start + _PIECE // 2), 3)
            cuts += itertools.islice((at.start() for at in places if self._can_cut(text, at.start())), 1)
        pieces = (text[start:end] for start, end in itertools.pairwise([*cuts, len(text)]))
        rows: list[np.ndarray] = []
        while some := list(itertools.islice(pieces, 8)):
            rows += self._rows(some)
        return np.concatenate(rows)

    def _can_cut(self, text: str, at: int) -> bool:
        before, after = text[at - _CUT_CONTEXT : at], text[at : at + _CUT_CONTEXT]
        whole, *halves = self._rows([before + after, before, after])
        return np.array_equal(whole, np.concatenate(halves))


class FastEncoder:
    name = "gigatoken"

    def __init__(self, definition: str, match_special_tokens: bool, reference: ReferenceEncoder) -> None:
        parsed = orjson.loads(definition)
        added = parsed.get("added_tokens") or []
        if not match_special_tokens:
            # gigatoken has no switch for this: it matches whatever tokens are listed.
            parsed["added_tokens"] = [token for token in added if not token["special"]]
        self._definition = orjson.dumps(parsed)
        self._reference = reference
        self._newcomers = Newcomers(normalized=bool(parsed.get("normalizer")))
        self._tokenizer: Any = None
        self.forget_words()
        names = [token["content"] for token in added[:100] + added[-100:]]
        self._compare([text.encode() for text in _AWKWARD_TEXTS + [f"{n} a {n} b{n}c\n{n}" for n in names]])

    def forget_words(self) -> None:
        """gigatoken remembers every word that it has seen, without bound."""
        self._tokenizer = None
        try:
            import gigatoken

            self._tokenizer = gigatoken.Tokenizer.from_json(self._definition)
        except BaseException as error:
            raise _as_unsuitable(error, "gigatoken can't load this tokenizer") from error

    def encode(self, texts: list[bytes]) -> Encoded:
        encoded = self._encode(texts)
        doubtful = self._newcomers.find(texts)
        if not doubtful:
            return encoded
        rows = np.split(encoded.ids, np.cumsum(encoded.lengths)[:-1])
        for number, row in zip(doubtful, self._reference.rows([texts[n] for n in doubtful]), strict=True):
            rows[number] = row
        return _joined(rows, len(doubtful))

    def check(self, texts: list[bytes], count: int) -> None:
        """Compare passages of `count` of the documents with what `tokenizers` makes of them."""
        chance = random.Random(len(texts))
        passages = []
        for text in chance.sample(texts, min(count, len(texts))):
            start = chance.randint(0, max(0, len(text) - _SAMPLE_BYTES))
            passages.append(text[start : start + _SAMPLE_BYTES].decode(errors="ignore").encode())
        self._compare(passages)

    def _compare(self, texts: list[bytes]) -> None:
        ours, right = self.encode(texts), self._reference.encode(texts)
        if not (np.array_equal(ours.ids, right.ids) and np.array_equal(ours.lengths, right.lengths)):
            raise Unsuitable("gigatoken's ids differ from those of tokenizers in a sample")

    def _encode(self, texts: list[bytes]) -> Encoded:
        try:
            layout = self._tokenizer.encode_batch(texts, parallel=True).layout
        except BaseException as error:
            raise _as_unsuitable(error, "gigatoken failed on this text") from error
        return Encoded(np.asarray(layout.content.data), np.diff(layout.offsets.data))


def _as_unsuitable(error: BaseException, what: str) -> BaseException:
    # A panic in Rust arrives as a BaseException of a class that can't be imported.
    if isinstance(error, KeyboardInterrupt | SystemExit | MemoryError):
        return error
    return Unsuitable(f"{what} ({(str(error).splitlines() or [type(error).__name__])[0][:200]})")


class Newcomers:
    """Finds documents with characters so new that the two libraries' Unicode tables may differ on them.

    gigatoken has Unicode 17. `tokenizers` splits by Unicode 16, and normalizes by far older tables.
    """

    def __init__(self, normalized: bool) -> None:
        self._strict = normalized or int(unicodedata.unidata_version.partition(".")[0]) > 16
        self._judged = np.zeros(0x110000, bool)
        self._new = np.zeros(0x110000, bool)

    def find(self, texts: list[bytes]) -> list[int]:
        numbers = [number for number, text in enumerate(texts) if not text.isascii()]
        content = np.frombuffer(b"".join([*(texts[number] for number in numbers), b"\0\0"]), np.uint8)
        starts = np.flatnonzero(content >= 0xC0)
        points = _code_points(content, starts)
        for point in set(points[~self._judged[points]].tolist()):
            self._new[point] = self._is_new(chr(point))
            self._judged[point] = True
        ends = np.cumsum([len(texts[number]) for number in numbers])
        found = np.searchsorted(ends, starts[self._new[points]], side="right")
        return [numbers[place] for place in sorted(set(found.tolist()))]

    def _is_new(self, character: str) -> bool:
        category = unicodedata.category(character)
        if not self._strict or category == "Cn":
            return category == "Cn"
        plain_symbol = category[0] in "SP" and not unicodedata.decomposition(character)
        return unicodedata.ucd_3_2_0.category(character) == "Cn" and not plain_symbol


def _code_points(content: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Decode the UTF-8 sequences of two to four bytes that begin at `starts`."""
    lead = content[starts].astype(np.int32)
    second, third, fourth = ((content[starts + step] & 0x3F).astype(np.int32) for step in (1, 2, 3))
    two = (lead & 0x1F) << 6 | second
    three = (two & 0x3FF) << 6 | third
    four = (three & 0x7FFF) << 6 | fourth
    return np.where(lead < 0xE0, two, np.where(lead < 0xF0, three, four))
