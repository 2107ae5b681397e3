"""Check that a job reads the files that the flow saw, since its outputs go under their fingerprint."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from jobs.contract.errors import Mistake
from jobs.contract.failures import Cause
from jobs.contract.shards import Input


@contextmanager
def inputs_unchanged(inputs: list[Input]) -> Iterator[Callable[[], None]]:
    """Check the files before and after the block, which can also check them before it publishes."""
    # A file with no plan may be a pipe, which can be opened only once.
    before = [(file, _look(file)) for file in inputs if file.size is not None]
    for file, found in before:
        _compare(file, found)

    def check() -> None:
        for file, found in before:
            if _marks(_look(file)) != _marks(found):
                raise changed(file.path, "changed while the job was reading it")

    try:
        yield check
    except Mistake:
        # A file that is being written explains a bad record better than its line does.
        check()
        raise
    check()


def changed(path: str, how: str) -> Mistake:
    return Mistake(
        f"{path} {how}, so nothing was made of it. Run again to take it as it is now.", Cause.SOURCE_CHANGED
    )


def _look(file: Input) -> os.stat_result:
    try:
        # Opening makes NFS ask the server, where a plain stat may answer from its cache.
        with open(file.path, "rb") as stream:
            return os.fstat(stream.fileno())
    except FileNotFoundError as error:
        raise Mistake(f"{file.path} doesn't exist, or this node can't see it.") from error


def _marks(found: os.stat_result) -> tuple[int, int, int]:
    return found.st_ino, found.st_size, found.st_mtime_ns


def _compare(file: Input, found: os.stat_result) -> None:
    """The times are the disk's own, so no machine's clock matters. SFTP tells only whole seconds."""
    # A float may round up to the next second.
    seconds = {str(found.st_mtime_ns // 10**9), str(int(found.st_mtime))}
    if found.st_size != file.size:
        raise changed(
            file.path, f"has {found.st_size:,} bytes, and had {file.size:,} when the job was planned"
        )
    if file.version and file.version not in seconds:
        when = time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(found.st_mtime))
        raise changed(file.path, f"has changed since the job was planned (it is now of {when})")
