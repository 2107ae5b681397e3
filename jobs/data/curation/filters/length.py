"""The filter that keeps documents by their length in characters."""

import re
import sys
from collections.abc import Mapping

from jobs.contract.filters import Filter, register_filter


def _check_bounds(name: re.Match[str]) -> None:
    if not _allowed_lengths(name):
        raise ValueError(f"{name[0]} keeps nothing: the least length comes first")


@register_filter(
    "length:MIN-MAX", re.compile(r"length:(\d{0,12})-(\d{0,12})"), hint="in characters", check=_check_bounds
)
def length(name: re.Match[str], files: Mapping[str, str]) -> Filter:
    allowed = _allowed_lengths(name)
    return lambda documents: ["" if _characters(each.text) in allowed else name[0] for each in documents]


def _allowed_lengths(name: re.Match[str]) -> range:
    return range(int(name[1] or 0), int(name[2]) + 1 if name[2] else sys.maxsize)


def _characters(text: bytes) -> int:
    return len(text) if text.isascii() else len(text.decode())
