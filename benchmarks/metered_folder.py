"""A folder that takes only so many changes a second, from the processes that are forked to use it."""

import fcntl
import mmap
import os
import struct
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

_STATE = struct.Struct("dq")
"""When the folder is next free, and how many changes it has taken."""
_CHANGES = {"os.link", "os.mkdir", "os.remove", "os.rename", "os.rmdir", "os.utime"}


class MeteredFolder:
    """Changes wait in one queue, as at a file server. Reads and listings take no turn.

    Each creation, sync, rename, link, removal and `mkdir` counts as one change, whether or not it succeeds.
    """

    def __init__(self, path: Path, changes_a_second: float) -> None:
        self.path, self._seconds_a_change = path, 1 / changes_a_second
        path.mkdir()
        # A file lock, because the kernel frees it when its holder is killed.
        self._lock_file = os.open(path.with_suffix(".lock"), os.O_RDWR | os.O_CREAT)
        self._state = mmap.mmap(-1, _STATE.size)
        self._in_process = threading.Lock()

    @property
    def changes(self) -> int:
        return int(_STATE.unpack(self._state)[1])

    def meter_this_process(self) -> None:
        """From now on, this process and its forks wait their turn. It can't be undone."""
        sys.addaudithook(self._on_event)
        os.fsync = self._metered(os.fsync)

    def _on_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        is_change = event in _CHANGES or (event == "open" and arguments[2] & os.O_CREAT)
        if is_change and str(arguments[0]).startswith(f"{self.path}/"):
            self._wait_turn()

    def _metered(self, sync: Callable[[Any], None]) -> Callable[[Any], None]:
        def metered(descriptor: int) -> None:
            if os.readlink(f"/proc/self/fd/{descriptor}").startswith(f"{self.path}/"):
                # The turn stands for the sync, so that this machine's own disk plays no part.
                self._wait_turn()
            else:
                sync(descriptor)

        return metered

    def _wait_turn(self) -> None:
        with self._in_process:
            fcntl.lockf(self._lock_file, fcntl.LOCK_EX)
            free_at, changes = _STATE.unpack(self._state)
            done_at = max(free_at, time.monotonic()) + self._seconds_a_change
            _STATE.pack_into(self._state, 0, done_at, changes + 1)
            fcntl.lockf(self._lock_file, fcntl.LOCK_UN)
        time.sleep(max(0.0, done_at - time.monotonic()))
