"""Keeping secrets out of what is shown or stored, in the forms that programs print them in."""

import json
import re
import shlex
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote, quote_plus

_MARK = "[secret]"
_SHORTEST_PART = 8
"""A shorter secret is redacted only where it stands alone, since `1` is in every other number."""


class Redactor:
    def __init__(self) -> None:
        self._forms: frozenset[str] = frozenset()
        self._long: list[str] = []
        self._short: re.Pattern[str] | None = None

    def add(self, secret: str) -> None:
        self._forms |= set(filter(None, _forms(secret)))
        self._long = sorted((f for f in self._forms if len(f) >= _SHORTEST_PART), key=len, reverse=True)
        if short := "|".join(re.escape(form) for form in self._forms if len(form) < _SHORTEST_PART):
            self._short = re.compile(rf"(?<![^\W_])(?<!\d[.,])({short})(?![^\W_])(?![.,]\d)")

    def __call__(self, text: str) -> str:
        text = self.before_parsing(text)
        return self._short.sub(_MARK, text) if self._short else text

    def before_parsing(self, text: str) -> str:
        """Redact only the secrets that are too long to be mistaken for a tool's own words or numbers."""
        for form in self._long:
            text = text.replace(form, _MARK)
        return text

    def within(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self.within(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.within(item) for item in value]
        return self(value) if isinstance(value, str) else value


def _forms(secret: str) -> Iterator[str]:
    """Logs are read by the line, so each line of a secret counts, apart from those of mere punctuation."""
    lines = [line.strip() for line in secret.splitlines() if re.search(r"\w", line)]
    for text in {secret, *lines}:
        raw = text.encode(errors="backslashreplace")
        printed = {text, repr(text)[1:-1], ascii(text)[1:-1], repr(raw)[2:-1]}
        # A message that shows a secret may itself travel as an event's JSON.
        yield from (
            json.dumps(each, ensure_ascii=escape)[1:-1] for each in printed for escape in (True, False)
        )
        yield from (*printed, shlex.quote(text), quote(raw), quote(raw, safe=""), quote_plus(raw))
