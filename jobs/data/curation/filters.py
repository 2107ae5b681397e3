"""The filters that a run file names."""

import sys
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import PurePath
from threading import Lock
from types import ModuleType

import numpy as np

from jobs.contract.curate_settings import GOPHER_FILTERS, LENGTH_FILTER, OWN_FILTER
from jobs.contract.errors import Mistake
from jobs.data.curation.gopher import Prose, Rules

_JUDGED_BYTES = 2 << 20
"""Gopher's rules read this much of a document, which is far more than the words that they allow."""
Filter = Callable[[list[bytes]], list[str]]
"""For each text, the rule that removes it, or nothing."""


class Filters:
    def __init__(self, names: list[str], files: dict[str, str]) -> None:
        single = [each for name in names for each in (GOPHER_FILTERS[1:] if name == "gopher" else [name])]
        self._filters = [_named(name, files) for name in single]

    def __call__(self, texts: list[bytes]) -> list[str]:
        """Each filter sees only what those before it have kept."""
        rules = [""] * len(texts)
        for apply in self._filters:
            if left := [number for number, rule in enumerate(rules) if not rule]:
                for number, rule in zip(left, apply([texts[n] for n in left]), strict=True):
                    rules[number] = rule
        return rules


def _named(name: str, files: dict[str, str]) -> Filter:
    if length := LENGTH_FILTER.fullmatch(name):
        allowed = range(int(length[1] or 0), int(length[2]) + 1 if length[2] else sys.maxsize)
        return lambda texts: ["" if _characters(text) in allowed else name for text in texts]
    if own := OWN_FILTER.fullmatch(name):
        return _OwnFilter(own[1], files[own[1]], own[2])
    return partial(_gopher, Prose.quality if name == "gopher_quality" else Prose.repetition)


def _characters(text: bytes) -> int:
    return len(text) if text.isascii() else len(text.decode())


def _gopher(rules_of: Callable[[Prose], Rules], texts: list[bytes]) -> list[str]:
    judged = [
        t if len(t) <= _JUDGED_BYTES else t[:_JUDGED_BYTES].decode(errors="ignore").encode() for t in texts
    ]
    rules = list(rules_of(Prose(judged)))
    names = [*(f"gopher: {name}" for name, _ in rules), ""]
    first = np.argmax([*(broken for _, broken in rules), np.ones(len(texts), bool)], axis=0)
    return [names[number] for number in first.tolist()]


class _OwnFilter:
    def __init__(self, path: str, source: str, function: str) -> None:
        self._path, self._name = path, f"{PurePath(path).name}:{function}"
        # A user's function needn't be written for threads.
        self._lock = Lock()
        module = sys.modules[f"filter_{len(sys.modules)}"] = ModuleType(f"filter_{len(sys.modules)}")
        try:
            exec(compile(source, path, "exec"), module.__dict__)
            self._keeps = getattr(module, function)
        except Exception as error:
            raise self._failed(error, "can't be loaded") from error

    def __call__(self, texts: list[bytes]) -> list[str]:
        with self._lock:
            return ["" if self._judge(text.decode()) else self._name for text in texts]

    def _judge(self, text: str) -> bool:
        try:
            answer = self._keeps(text)
        except Exception as error:
            raise self._failed(error, f"failed on the text {text[:60]!r}") from error
        # A forgotten `return`, or a function that cleans the text, would otherwise go unnoticed.
        if not isinstance(answer, bool | np.bool_):
            raise Mistake(f"The filter {self._name} must return True or False, and gave {answer!r:.60}.")
        return bool(answer)

    def _failed(self, error: Exception, how: str) -> Mistake:
        lines = [
            frame.lineno
            for frame in traceback.extract_tb(error.__traceback__)
            if frame.filename == self._path
        ]
        where = f" in line {lines[-1]}" if lines else ""
        return Mistake(f"The filter {self._name} {how}{where}: {type(error).__name__}: {error}")
