"""Copying the token shards to a node's own disk, once for all of its processes and later attempts."""

import fcntl
import os
import shutil
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

import numpy as np

from jobs.contract.atomic import write_atomically
from jobs.contract.errors import Mistake, TransientError
from jobs.contract.events import emit
from jobs.contract.failures import Cause
from jobs.contract.fingerprints import fingerprint
from jobs.contract.placement import Placement
from jobs.contract.shards import SUMS
from jobs.contract.train import TrainJob
from jobs.data.block_sums import COPY_STAMP, Checked
from jobs.train.checkpoints.store import checksum

J = TypeVar("J", bound=TrainJob)
_CHUNK = 1 << 24
_SIGN_OF_LIFE_SECONDS = 30


def with_local_shards(job: J) -> J:
    """The job, reading from checked copies on `job.local_disk`. Their paths are the same on every node."""
    if not (job.local_disk and job.corpus.prefixes):
        return job
    disk = Path(job.local_disk.replace("{node}", Placement().node))
    folder = disk / f"pretrain-flows-{os.getuid()}" / job.corpus.fingerprint
    if job.corpus.parts:
        # A mixture keeps its fingerprint when it gains a corpus.
        folder = folder.with_name(fingerprint(job.corpus.parts))
    prefixes = [str(folder / f"{number:05d}") for number in range(len(job.corpus.prefixes))]
    local = job.corpus.model_copy(update={"prefixes": prefixes})
    with _one_at_a_time(folder.parent):
        _keep_in_use(folder)
        sources = dict(zip(local.paths(), job.corpus.paths(), strict=True))
        sums = {
            copy + SUMS: source + SUMS for copy, source in sources.items() if Path(source + SUMS).exists()
        }
        _bring({Path(copy): Path(source) for copy, source in (sources | sums).items()})
    return job.model_copy(update={"corpus": local, "shared_prefixes": job.corpus.prefixes})


@contextmanager
def _one_at_a_time(home: Path) -> Iterator[None]:
    try:
        home.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock = (home / ".lock").open("a")
    except OSError as error:
        raise Mistake(
            f"local_disk: {Placement().node} can't write to {home} ({error.strerror}). "
            "Name a folder that you may write to on every node."
        ) from error
    with lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _keep_in_use(folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    # Never closed: it holds until this process ends.
    fcntl.flock(os.open(folder, os.O_RDONLY), fcntl.LOCK_SH)


def _bring(sources: dict[Path, Path]) -> None:
    """`sources` is by the copy's path."""
    if not (lacking := {copy: source for copy, source in sources.items() if not _is_current(copy, source)}):
        return
    for copy in lacking:
        copy.unlink(missing_ok=True)
    size = sum(source.stat().st_size for source in lacking.values())
    _make_room(next(iter(lacking)).parent, size)
    emit("note", text=f"Copying {size / 1e9:,.1f} GB of tokens to the nodes' own disks.")
    told = time.monotonic()
    for copy, source in lacking.items():
        for _ in _copy(source, copy):
            if time.monotonic() - told > _SIGN_OF_LIFE_SECONDS:
                emit("phase", name="starting")
                told = time.monotonic()


def _copy(source: Path, copy: Path) -> Iterator[None]:
    """Yields as it goes. Only a copy that reads back the same gets its stamp."""
    size = crc = 0
    original = Checked(np.memmap(source, np.uint8, "r"), str(source)) if source.stat().st_size else b""
    with copy.open("wb") as written:
        for start in range(0, len(original), _CHUNK):
            chunk = bytes(original[start : start + _CHUNK])
            size, crc = size + written.write(chunk), zlib.crc32(chunk, crc)
            yield
        written.flush()
        os.fsync(written.fileno())
        if hasattr(os, "posix_fadvise"):
            # Or the check would read the page cache, and not the disk.
            os.posix_fadvise(written.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    if checksum(copy) != (size, crc):
        raise TransientError(f"The disk of {Placement().node} gave {copy} back changed.", Cause.DISK_ERROR)
    write_atomically(_stamp_path(copy), _stamp(copy, source))


def _stamp_path(copy: Path) -> Path:
    return copy.with_name(copy.name + COPY_STAMP)


def _stamp(copy: Path, source: Path) -> bytes:
    """The folder is named for the tokens, so a source that was made again with the same ones still fits."""
    return f"{source.stat().st_size} {copy.stat().st_size} {copy.stat().st_mtime_ns}".encode()


def _is_current(copy: Path, source: Path) -> bool:
    with suppress(FileNotFoundError):
        return _stamp_path(copy).read_bytes() == _stamp(copy, source)
    return False


def _make_room(folder: Path, size: int) -> None:
    """Other corpora go, oldest first, unless a job is reading them."""
    others = [other for other in folder.parent.iterdir() if other.is_dir() and other != folder]
    for other in sorted(others, key=lambda other: other.stat().st_mtime):
        if shutil.disk_usage(folder).free < size and not _is_in_use(other):
            shutil.rmtree(other)
    if (free := shutil.disk_usage(folder).free) < size:
        raise Mistake(
            f"local_disk: the tokens need {size / 1e9:,.1f} GB more in {folder} on {Placement().node}, which "
            f"has {free / 1e9:,.1f} GB free. Free some space, or leave local_disk out.",
            Cause.DISK_FULL,
        )


def _is_in_use(folder: Path) -> bool:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    finally:
        os.close(descriptor)
    return False
