"""How much of the host's memory a job may use."""

import math
import os
from pathlib import Path, PurePosixPath

_LIMIT_FILES = {"": ("", "memory.max"), "memory": ("memory", "memory.limit_in_bytes")}
"""By its controllers' name, the folder and the file of cgroup v2 and of v1."""


def machine_memory() -> int:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def job_memory(own: Path = Path("/proc/self/cgroup"), root: Path = Path("/sys/fs/cgroup")) -> float:
    """The lowest limit of this process's cgroups, which Slurm and Kubernetes set on a parent of its own."""
    limits = [math.inf]
    for line in own.read_text().splitlines() if own.exists() else ():
        _, controllers, group = line.split(":", 2)
        if controllers in _LIMIT_FILES:
            folder, name = _LIMIT_FILES[controllers]
            place = PurePosixPath(group.lstrip("/"))
            files = (root / folder / each / name for each in (place, *place.parents))
            texts = (file.read_text().strip() for file in files if os.access(file, os.R_OK))
            limits += [int(text) for text in texts if text.isdecimal()]
    return min(limits)
