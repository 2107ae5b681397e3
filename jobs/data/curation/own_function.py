"""A function of the user's own, which is given a text."""

import sys
import traceback
from pathlib import PurePath
from threading import Lock
from types import ModuleType
from typing import Any

from jobs.contract.errors import Mistake


class OwnFunction:
    def __init__(self, role: str, path: str, source: str, function: str) -> None:
        """`role` is what errors call it, such as "filter"."""
        self.name, self._role, self._path = f"{PurePath(path).name}:{function}", role, path
        # A user's function needn't be written for threads.
        self._lock = Lock()
        module = sys.modules[f"filter_{len(sys.modules)}"] = ModuleType(f"filter_{len(sys.modules)}")
        try:
            exec(compile(source, path, "exec"), module.__dict__)
            self._function = getattr(module, function)
        except Exception as error:
            raise self._failed(error, "can't be loaded") from error

    def __call__(self, text: bytes, gives: Any, meant: str) -> Any:
        """Its answer must be of the type `gives`, which `meant` puts in words."""
        try:
            with self._lock:
                answer = self._function(text.decode())
        except Exception as error:
            # Whole words, so that redaction still knows an address or a key in them.
            start = " ".join(text[:2000].decode(errors="ignore").split()[:12])
            raise self._failed(error, f"failed on the text {start!r}") from error
        # A forgotten `return` would otherwise go unnoticed.
        if not isinstance(answer, gives):
            shown = "text" if isinstance(answer, str) else f"{answer!r:.60}"
            raise Mistake(f"The {self._role} {self.name} must return {meant}, and gave {shown}.")
        return answer

    def _failed(self, error: Exception, how: str) -> Mistake:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == self._path]
        where = f" in line {lines[-1]}" if lines else ""
        return Mistake(f"The {self._role} {self.name} {how}{where}: {type(error).__name__}: {error}")
