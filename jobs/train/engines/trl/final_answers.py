"""The built-in reward: 1 for the right final answer, and otherwise 0."""

import re
from contextlib import suppress
from fractions import Fraction
from typing import Any

from jobs.data.chat.preferences import RIGHT_ANSWER_FIELDS

_MARKED = re.compile(
    r"\\boxed\{((?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*)\}|<answer>(.{0,500}?)</answer>|####([^\n]*)"
    r"|\banswer(?: is:?|:)([^\n]*)",
    re.IGNORECASE | re.DOTALL,
)
_NUMBER = re.compile(r"(?:(?<![\w)])-)?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?(?:/\d+)?")
_FRACTION = re.compile(r"\\[dt]?frac\{(\d+)\}\{(\d+)\}")


def is_right(completion: str, columns: dict[str, Any]) -> bool:
    written = next(columns[name] for name in RIGHT_ANSWER_FIELDS if columns.get(name) not in (None, ""))
    expected, found = _final(str(written)), _final(completion.rpartition("</think>")[2])
    if (number := _number(expected)) is None:
        return _plain(found) == _plain(expected)
    return any(_number(each) == number for each in _NUMBER.findall(found)[-1:])


def _final(text: str) -> str:
    """What its last mark of a final answer holds, or else all of it."""
    marked = ["".join(groups) for groups in _MARKED.findall(text)]
    return _FRACTION.sub(r"\1/\2", _final(marked[-1]) if marked else text).strip()


def _number(text: str) -> Fraction | None:
    with suppress(ValueError, ZeroDivisionError):
        if _NUMBER.fullmatch(plain := text.strip("$%. ")):
            return Fraction(plain.replace(",", ""))
    return None


def _plain(text: str) -> str:
    return "".join(text.split()).strip("$*.").casefold()
