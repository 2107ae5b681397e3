"""Keep each process on its own share of the cores next to its GPU. Its memory then lands there too."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

_FEWEST_THREADS = 4
"""Training, NCCL's proxy, the reader and a save all run at once."""


def bind_near_gpu(addresses: Sequence[str], index: int) -> None:
    """`addresses` are the PCI addresses of the node's GPUs, and `index` is this process's."""
    if cpus := cpus_near_gpu(addresses, index, os.sched_getaffinity(0)):
        for thread in os.listdir("/proc/self/task"):
            with suppress(ProcessLookupError):
                os.sched_setaffinity(int(thread), cpus)


def cpus_near_gpu(addresses: Sequence[str], index: int, allowed: set[int], sysfs: str = "/sys") -> set[int]:
    """Whole cores, a contiguous run for each GPU of a socket. Empty where binding would do harm or can't."""
    near = [_read_list(Path(sysfs, "bus/pci/devices", each, "local_cpulist")) & allowed for each in addresses]
    sharers = [each for each, cpus in enumerate(near) if cpus == near[index]]
    if len(near[index]) < _FEWEST_THREADS * len(sharers):
        return set()
    topology = Path(sysfs, "devices/system/cpu")
    siblings = (
        _read_list(topology / f"cpu{cpu}/topology/thread_siblings_list") | {cpu} for cpu in near[index]
    )
    cores = sorted({tuple(sorted(threads & near[index])) for threads in siblings})
    place, count = sharers.index(index), len(cores) // len(sharers)
    return {cpu for core in cores[place * count : (place + 1) * count] for cpu in core}


def _read_list(path: Path) -> set[int]:
    """The kernel's form for a set of CPUs, such as 0-23,48-71."""
    try:
        spans = [span.split("-") for span in path.read_text().strip().split(",") if span]
    except OSError:
        return set()
    return {cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1)}
