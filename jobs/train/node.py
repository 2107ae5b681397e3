"""Setting a node up for training: its kernel cache, its GPU driver, its open files and its NUMA binding.

The agent and the smoke test import this module, so it imports torch only inside the functions that need it.
"""

import os
import re
import resource
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from jobs.contract.atomic import PRIVATE, write_atomically
from jobs.contract.errors import Mistake, TransientError
from jobs.contract.failures import Cause
from jobs.contract.placement import Placement, driver_version

_CACHE_FOLDERS = {"TRITON_CACHE_DIR": "triton", "TORCHINDUCTOR_CACHE_DIR": "inductor"}
_SHARED_KERNELS = Path("kernels.bin")
_CACHE_PLACES = ("/tmp", "/var/tmp", "/dev/shm")
_OLDEST_DRIVERS = {"12": 525, "13": 580}
"""By CUDA's major version."""
_DRIVER_TOO_OLD = re.compile(r"driver .*(too old|insufficient)|Error 80[34]")
_ENOUGH_OPEN_FILES = 1 << 20
"""A container's hard limit may be a billion, and some programs loop over every possible descriptor."""
_SOCKETS_A_RANK = 2
"""Rank 0 holds one for torch's store and one for gloo."""
_FEWEST_THREADS = 4
"""Training, NCCL's proxy, the reader and a save all run at once."""


def use_own_kernel_cache() -> None:
    """Give this node its own cache of compiled kernels. Call it before torch is imported.

    A container may have no writable home, and nodes that share one cache race for its files. A variable that
    the user has set is kept.
    """
    if unset := [name for name in _CACHE_FOLDERS if not os.environ.get(name)]:
        home = _private_folder()
        os.environ.update({name: str(home / _CACHE_FOLDERS[name]) for name in unset})


def share_kernels() -> None:
    """Leave what this process has compiled in the job's folder, for a spare that has compiled nothing."""
    import torch

    with suppress(OSError):
        if not _SHARED_KERNELS.exists() and (compiled := torch.compiler.save_cache_artifacts()):
            write_atomically(_SHARED_KERNELS, compiled[0], PRIVATE)


def take_shared_kernels() -> None:
    import torch

    with suppress(OSError):
        torch.compiler.load_cache_artifacts(_SHARED_KERNELS.read_bytes())


def _private_folder() -> Path:
    name = f"pretrain-flows-kernels-{os.getuid()}-{Placement().node}"
    for place in filter(None, (os.environ.get("TMPDIR"), *_CACHE_PLACES)):
        with suppress(OSError):
            (folder := Path(place, name)).mkdir(mode=0o700, exist_ok=True)
            # Kernels are loaded as shared libraries, so the folder must be ours and allow that.
            if folder.lstat().st_uid == os.getuid() and _takes_libraries(folder):
                return folder
    # The job's own folder is always writable, though on the shared disk.
    return Path.cwd() / name


def _takes_libraries(folder: Path) -> bool:
    return not os.statvfs(folder).f_flag & (os.ST_RDONLY | getattr(os, "ST_NOEXEC", 0))


def require_gpus(wanted: int) -> None:
    """Raise an error that says what to do, unless this torch can use that many of the node's GPUs."""
    import torch

    if not torch.backends.cuda.is_built():
        raise Mistake(
            f"The job's torch ({torch.__version__}) has no CUDA. Give the cluster a `python` or a container "
            "that has, or set gpus_per_node to 0."
        )
    try:
        # Counting the devices needs no driver, so it would pass.
        torch.cuda.init()
    except RuntimeError as error:
        if _DRIVER_TOO_OLD.search(str(error)):
            raise _driver_too_old() from None
        raise
    if (found := torch.cuda.device_count()) < wanted:
        node = Placement().node
        raise TransientError(f"{node} shows {found} of its {wanted} GPUs.", Cause.GPU_ERROR, culprit=node)


def _driver_too_old() -> Mistake:
    import torch

    cuda = str(torch.version.cuda)
    needed = _OLDEST_DRIVERS.get(cuda.partition(".")[0])
    return Mistake(
        f"The driver of {Placement().node} ({driver_version() or 'unknown'}) doesn't suit the job's torch "
        f"{torch.__version__}, which is built for CUDA {cuda}"
        + (f" and needs {needed} or newer" if needed else "")
        + ". Have the driver upgraded, or give `python` or the container a torch for an older CUDA, such as "
        "PyPI's 2.10 for CUDA 12.",
        Cause.DRIVER,
    )


def raise_open_files_limit() -> None:
    """Raise the limit as far as the node allows. The usual 1,024 files are too few for a job of 64 nodes."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _ENOUGH_OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _ENOUGH_OPEN_FILES)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        # macOS refuses more than a limit of its own, whatever the hard limit says.
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def require_open_files(ranks: int) -> None:
    """Refuse a job whose sockets can't fit on rank 0, which would otherwise look like a network's failure."""
    limit, needed = resource.getrlimit(resource.RLIMIT_NOFILE)[0], _SOCKETS_A_RANK * ranks
    if limit != resource.RLIM_INFINITY and limit <= needed:
        raise Mistake(
            f"{ranks:,} processes need over {needed:,} open files on {Placement().node}, which allows "
            f"{limit:,}. Have the nodes' hard limit raised (ulimit -Hn), or lower train.nodes."
        )


def bind_near_gpu(addresses: Sequence[str], index: int) -> None:
    """Keep this process on its share of the cores next to its GPU, so that its memory lands there too.

    `addresses` are the PCI addresses of the node's GPUs, and `index` says which one this process uses.
    """
    if cpus := cpus_near_gpu(addresses, index, os.sched_getaffinity(0)):
        for thread in os.listdir("/proc/self/task"):
            with suppress(ProcessLookupError):
                os.sched_setaffinity(int(thread), cpus)


def cpus_near_gpu(addresses: Sequence[str], index: int, allowed: set[int], sysfs: str = "/sys") -> set[int]:
    """Whole cores, a contiguous run for each GPU of a socket. Empty where binding would do harm or can't."""
    near = [
        _read_cpu_list(Path(sysfs, "bus/pci/devices", each, "local_cpulist")) & allowed for each in addresses
    ]
    sharers = [each for each, cpus in enumerate(near) if cpus == near[index]]
    if len(near[index]) < _FEWEST_THREADS * len(sharers):
        return set()
    topology = Path(sysfs, "devices/system/cpu")
    siblings = (
        _read_cpu_list(topology / f"cpu{cpu}/topology/thread_siblings_list") | {cpu} for cpu in near[index]
    )
    cores = sorted({tuple(sorted(threads & near[index])) for threads in siblings})
    place, count = sharers.index(index), len(cores) // len(sharers)
    return {cpu for core in cores[place * count : (place + 1) * count] for cpu in core}


def _read_cpu_list(path: Path) -> set[int]:
    """The kernel's form for a set of CPUs, such as 0-23,48-71."""
    try:
        spans = [span.split("-") for span in path.read_text().strip().split(",") if span]
    except OSError:
        return set()
    return {cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1)}
