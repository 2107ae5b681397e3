"""How much memory a job may still take. Slurm and Kubernetes allow it less than the node has."""

from pathlib import Path

import psutil

_CGROUPS = Path("/sys/fs/cgroup")


def available_memory() -> int:
    taken = psutil.Process().memory_info().rss
    return max(0, min([psutil.virtual_memory().available, *(limit - taken for limit in _cgroup_limits())]))


def _cgroup_limits() -> list[int]:
    """Those of this process's control group and the ones above it, in either version of cgroups."""
    limits = []
    for line in _read(Path("/proc/self/cgroup")).splitlines():
        group = Path(line.split(":", 2)[2].lstrip("/"))
        for level in (group, *group.parents):
            limits.append(_read(_CGROUPS / level / "memory.max"))
            limits.append(_read(_CGROUPS / "memory" / level / "memory.limit_in_bytes"))
    return [int(limit) for limit in limits if limit.isdigit()]


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
