"""The node's log, which its agent writes for all of its processes."""

import io
import os
import sys
import time
from contextlib import suppress
from typing import Any

_MOST_HELD_BYTES = 16 << 20
_DRAIN_SECONDS, _RETRY_SECONDS = 10.0, 0.2


class BackloggedLog(io.BufferedIOBase):
    """Keeps what the disk refuses and writes it later, so a full disk ends no agent and loses no event."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor, self._backlog = descriptor, bytearray()

    def install(self) -> None:
        """Make it this process's standard output and standard error."""
        stream: Any = self
        sys.stdout = sys.stderr = io.TextIOWrapper(stream, "utf-8", "backslashreplace", line_buffering=True)

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._descriptor

    def write(self, content: Any) -> int:
        self._backlog += content
        # The oldest lines go, since the newest say why the job ends.
        del self._backlog[:-_MOST_HELD_BYTES]
        return len(content)

    def flush(self) -> None:
        with suppress(OSError):
            while self._backlog:
                del self._backlog[: os.write(self._descriptor, bytes(self._backlog[: 1 << 16]))]

    def drain(self) -> None:
        """Before the process ends, wait a little for the disk to take the rest."""
        end = time.monotonic() + _DRAIN_SECONDS
        self.flush()
        while self._backlog and time.monotonic() < end:
            time.sleep(_RETRY_SECONDS)
            self.flush()
