"""Progress in bytes, from which the flow shows MB/s and the time left."""

import os
import sys
import time

from jobs.contract.events import emit
from jobs.contract.placement import RECORDS
from jobs.contract.settings import format_duration

_SECONDS_APART = 1.0


def note(text: str) -> None:
    if RECORDS in os.environ:
        emit("note", text=text)
    else:
        print(text, file=sys.stderr)


class ByteProgress:
    def __init__(self, total: int) -> None:
        self._total = total
        self._began = self._shown = time.monotonic()

    def update(self, read: int, unpacked: int = 0) -> None:
        """`read` counts towards the total. If it is compressed, progress is told in `unpacked` bytes."""
        now = time.monotonic()
        if now - self._shown < _SECONDS_APART or not read:
            return
        self._shown = now
        done = unpacked or read
        total = self._total * done // read
        if RECORDS in os.environ:
            emit("progress", done=done, total=total, unit="bytes")
        elif sys.stderr.isatty():
            speed = done / (now - self._began)
            left = format_duration(max(0, total - done) / speed)
            print(f"{speed / 1e6:,.0f} MB/s, {left} left\033[K", end="\r", file=sys.stderr, flush=True)
