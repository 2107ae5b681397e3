"""The filter that calls a function of the user's own."""

import re
import sys
import traceback
from collections.abc import Mapping
from pathlib import PurePath
from threading import Lock
from types import ModuleType

from jobs.contract.errors import Mistake
from jobs.contract.filters import OWN_FILTER, Filter, register_filter


@register_filter(
    "FILE.py:FUNCTION",
    OWN_FILTER,
    hint="of this machine, which is given a text and returns whether to keep it",
)
def user_function(name: re.Match[str], files: Mapping[str, str]) -> Filter:
    path, function = name.groups()
    return _UserFunction(path, files[path], function)


class _UserFunction:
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
        import numpy as np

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
