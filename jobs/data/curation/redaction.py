"""Rewrite texts as `data.curate.redact` says, and keep count of that for each document.

A scan's NNNNN.redactions has a row for each document that changes: its number, and a count for each kind.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial

import numpy as np

from jobs.contract.curate_settings import REDACTED_KINDS
from jobs.contract.errors import Mistake
from jobs.contract.filters import OWN_FUNCTION
from jobs.data.curation.own_function import OwnFunction
from jobs.data.curation.words import excerpt
from jobs.data.documents import NUMBER


class Redactor:
    def __init__(self, entries: Sequence[str], files: Mapping[str, str]) -> None:
        named = filter(None, map(OWN_FUNCTION.fullmatch, entries))
        self._own = [OwnFunction("function", each[1], files[each[1]], each[2]) for each in named]
        built_in = [kind for kind in REDACTED_KINDS if kind in entries]
        self._built_in = list(map(_replacer, built_in))
        self.kinds = [*(each.name for each in self._own), *built_in]

    def __call__(self, text: bytes) -> tuple[bytes, list[int]]:
        """The new text, and a count for each of `kinds`. A user's function counts 1 for any change."""
        counts = []
        for function in self._own:
            before, text = text, function(text, str, "the new text").encode(errors="replace")
            counts.append(int(text != before))
        for replace in self._built_in:
            text, count = replace(text)
            counts.append(count)
        return text, counts

    def example(self, text: bytes) -> str:
        """The start of a text, as a report may show it."""
        return excerpt(self(text)[0])

    @contextmanager
    def in_errors(self) -> Iterator[None]:
        """An error of a user's function quotes the text, and ends up in the report."""
        try:
            yield
        except Mistake as error:
            words = str(error).encode(errors="replace")
            for replace in self._built_in:
                words = replace(words)[0]
            error.args = (words.decode(),)
            raise


def _replacer(kind: str) -> Callable[[bytes], tuple[bytes, int]]:
    # Only here, since compiling its patterns would slow the start of every job that reads text.
    from jobs.data.curation.personal_data import replaced

    return partial(replaced, kind=kind)


def read_redactions(path: str, kinds: int) -> np.ndarray:
    return np.fromfile(path, NUMBER).reshape(-1, 1 + kinds)
