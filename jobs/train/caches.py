"""Where a node keeps compiled kernels.

A container may have no writable home, and nodes that share one cache race for its files.
"""

import os
from contextlib import suppress
from pathlib import Path

from jobs.contract.atomic import PRIVATE, write_atomically
from jobs.contract.placement import Placement

_FOLDERS = {"TRITON_CACHE_DIR": "triton", "TORCHINDUCTOR_CACHE_DIR": "inductor"}
_SHARED = Path("kernels.bin")
_PLACES = ("/tmp", "/var/tmp", "/dev/shm")


def use_own_kernel_cache() -> None:
    """Call before torch is imported. A variable that the user has set is kept."""
    if unset := [name for name in _FOLDERS if not os.environ.get(name)]:
        home = _private_folder()
        os.environ.update({name: str(home / _FOLDERS[name]) for name in unset})


def share_kernels() -> None:
    """Leave what this process has compiled in the job's folder, for a spare that has compiled nothing."""
    import torch

    with suppress(OSError):
        if not _SHARED.exists() and (compiled := torch.compiler.save_cache_artifacts()):
            write_atomically(_SHARED, compiled[0], PRIVATE)


def take_shared_kernels() -> None:
    import torch

    with suppress(OSError):
        torch.compiler.load_cache_artifacts(_SHARED.read_bytes())


def _private_folder() -> Path:
    name = f"pretrain-flows-kernels-{os.getuid()}-{Placement().node}"
    for place in filter(None, (os.environ.get("TMPDIR"), *_PLACES)):
        with suppress(OSError):
            (folder := Path(place, name)).mkdir(mode=0o700, exist_ok=True)
            # Kernels are loaded as shared libraries, so the folder must be ours and allow that.
            if folder.lstat().st_uid == os.getuid() and _takes_libraries(folder):
                return folder
    # The job's own folder is always writable, though on the shared disk.
    return Path.cwd() / name


def _takes_libraries(folder: Path) -> bool:
    return not os.statvfs(folder).f_flag & (os.ST_RDONLY | getattr(os, "ST_NOEXEC", 0))
