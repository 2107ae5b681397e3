"""Large outputs are written under a hidden name and renamed, so that a partial one never looks finished."""

import glob
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from jobs.contract.placement import ensure_newest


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


def start_flush(file: BinaryIO) -> None:
    """Have the disk work while more is being made, so that little is left for `make_durable` to wait for."""
    if hasattr(os, "posix_fadvise"):
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def make_durable(file: BinaryIO) -> None:
    """Network disks report that they are full only here."""
    file.flush()
    os.fsync(file.fileno())
