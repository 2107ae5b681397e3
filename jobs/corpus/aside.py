"""Large outputs are written under a hidden name and renamed, so that a partial one never looks finished."""

import glob
import os
import uuid
from collections.abc import Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from jobs.contract.placement import ensure_newest

_SYNC_BYTES = 16 << 20


@contextmanager
def written_aside(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` if the block ends well, and is removed otherwise."""
    path.parent.mkdir(parents=True, exist_ok=True)
    ensure_newest()
    for left_by_a_kill in path.parent.glob(f".{glob.escape(path.name)}.*.part"):
        left_by_a_kill.unlink(missing_ok=True)
    aside = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.part")
    try:
        with aside.open("w+b") as file:
            yield file
            make_durable(file)
        ensure_newest()
        aside.replace(path)
    finally:
        aside.unlink(missing_ok=True)


class GrowingFile:
    """Has the disk work while more is being made, so that little is left for `make_durable` to wait for."""

    def __init__(self, file: BinaryIO, thread: Executor) -> None:
        self._file = file
        self._thread = thread
        self._syncing: Future[None] | None = None
        self._unsynced = 0

    def write(self, content: memoryview) -> None:
        self._unsynced += self._file.write(content)
        if self._unsynced >= _SYNC_BYTES and (self._syncing is None or self._syncing.done()):
            self.wait()
            self._syncing, self._unsynced = self._thread.submit(self._sync), 0

    def wait(self) -> None:
        """Raises what the last sync met. The kernel reports a failed write only once."""
        if self._syncing:
            self._syncing.result()

    def _sync(self) -> None:
        os.fsync(self._file.fileno())
        if hasattr(os, "posix_fadvise"):
            os.posix_fadvise(self._file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


@contextmanager
def growing(file: BinaryIO) -> Iterator[GrowingFile]:
    with ThreadPoolExecutor(1) as thread:
        output = GrowingFile(file, thread)
        yield output
        output.wait()


def make_durable(file: BinaryIO) -> None:
    """Network disks report that they are full only here."""
    file.flush()
    os.fsync(file.fileno())
