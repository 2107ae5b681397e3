"""Tells a job that waits for a disk from one that hangs, at the same cost for a job of any size."""

import math
import os
import re
import time
import uuid
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from jobs.contract.atomic import write_atomically
from jobs.contract.hangs import HANG_FOLDER
from jobs.contract.placement import ATTEMPT, Placement

_DISK_CODE = re.compile(
    r"/(batches|sequences|samples|dataloader|metrics|events|rephasing)\.py:|/checkpoints/\w+\.py:"
)
"""What reads tokens or writes logs and checkpoints."""
_SLOW_DISK_SECONDS = 2
_MOST_PROBERS = 8


def probes_disk(rank: int, world_size: int) -> bool:
    """A few ranks probe for all. They are spread over the job, since the rank that hangs may be one."""
    return rank % math.ceil(world_size / _MOST_PROBERS) == 0


def is_disk_slow() -> bool:
    """Whether the shared disk is too slow, or too full, for a rank to say that it waits for a disk."""
    began = time.monotonic()
    try:
        write_atomically(probe := _markers() / f".probe-{uuid.uuid4().hex}", b"")
        probe.unlink()
    except (KeyError, OSError):
        return True
    return time.monotonic() - began > _SLOW_DISK_SECONDS


def is_disk_awaited() -> bool:
    """Whether some rank says that it waits for a disk."""
    try:
        # The first marker settles it, so the folder is never read to its end when there are many.
        with os.scandir(_markers()) as entries:
            return any(not entry.name.startswith(".") for entry in entries)
    except (KeyError, OSError):
        return True


class DiskWait:
    """A rank's marker on the shared disk, which exists while the rank waits for a disk."""

    def __init__(self, rank: int) -> None:
        self._name, self._is_marked = str(rank), False

    def update(self, stack: Sequence[str]) -> None:
        """Create or remove the marker, as the main thread's stack requires."""
        if (waits := any(map(_DISK_CODE.search, stack))) == self._is_marked:
            return
        with suppress(KeyError, OSError):
            marker = _markers() / self._name
            if waits:
                marker.parent.mkdir(parents=True, exist_ok=True)
                marker.touch()
            else:
                marker.unlink(missing_ok=True)
            self._is_marked = waits


def _markers() -> Path:
    """Each round has its own folder, since a rank that is killed leaves its marker behind."""
    return Path(os.environ[ATTEMPT], HANG_FOLDER, f"disk-{Placement().round}")
