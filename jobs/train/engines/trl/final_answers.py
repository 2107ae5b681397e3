"""The built-in reward: 1 for the right final answer, and otherwise 0."""

import re
from contextlib import suppress
from fractions import Fraction
from typing import Any

from jobs.data.chat.preferences import RIGHT_ANSWER_FIELDS

_MARKS = [
    re.compile(r"\\boxed\{((?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})+)\}"),
    re.compile(r"<answer>(.{1,500}?)</answer>", re.DOTALL),
    # On the last line alone, since anywhere else it is a heading.
    re.compile(r"####([^\n]+)\Z"),
]
"""The surest first. Each holds the answer and nothing else."""
_SAID = re.compile(r"\banswer(?: is\b:?|\**:)[\s*]*([^\n]+)", re.IGNORECASE)
_NUMBER = re.compile(r"(?<![\w.^{])-?(?:\d{1,3}(?:,\d{3})+(?:\.\d+)?(?!\d)|\d*\.\d+|\d+)(?:/\d+)?")
_WITH_A_UNIT = re.compile(rf"(?:[a-z] ?= ?)?({_NUMBER.pattern})(?: [^\W\d_]{{2,}})*", re.IGNORECASE)
_FRACTION = re.compile(r"\\[dt]?frac\{(\d+)\}\{(\d+)\}")
_TEXT = re.compile(r"\\(?:text|textbf|mathrm)\{([^{}]*)\}")


def is_right(completion: str, columns: dict[str, Any]) -> bool:
    """A list in the record holds answers that are all right."""
    written = next(columns[name] for name in RIGHT_ANSWER_FIELDS if columns.get(name) not in (None, ""))
    text = _tidy(completion.rpartition("</think>")[2])
    return any(_gives(text, each) for each in (written if isinstance(written, list) else [written]))


def _gives(text: str, answer: Any) -> bool:
    whole = str(Fraction(str(answer))) if isinstance(answer, float) else _tidy(str(answer))
    expected, marked, said = _marked(whole) or whole, _marked(text), _SAID.findall(text)[-1:]
    if (number := _number(expected)) is None:
        return _plain(marked or "".join(said) or text) == _plain(expected)
    if marked:
        return _number(marked) == number
    found = _NUMBER.findall("".join(said))[:1] or _NUMBER.findall(text)[-1:]
    return any(_number(each) == number for each in found)


def _tidy(text: str) -> str:
    """Without the LaTeX that only dresses a number."""
    text = _TEXT.sub(r"\1", _FRACTION.sub(r"\1/\2", text.replace("{,}", ",")))
    return re.sub(r"\\?[$%]", "", text).strip()


def _marked(text: str) -> str:
    return next((str(found[-1]).strip() for mark in _MARKS if (found := mark.findall(text))), "")


def _number(text: str) -> Fraction | None:
    with suppress(ValueError, ZeroDivisionError):
        if found := _WITH_A_UNIT.fullmatch(" ".join(text.strip("* ").removesuffix(".").split())):
            return Fraction(found[1].replace(",", ""))
    return None


def _plain(text: str) -> str:
    return "".join(text.split()).strip("*.").casefold()
