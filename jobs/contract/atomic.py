"""Atomic writes: a file or folder is made under a hidden name and renamed, so a partial one never shows.

`jobs.environment` uses this before any package is installed, so it needs the standard library only.
"""

import errno
import glob
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from jobs.contract.errors import Mistake
from jobs.contract.placement import ensure_newest

PRIVATE = 0o600
"""The `mode` of a file that holds a secret."""
_USUAL = 0o666
NO_HARD_LINKS = (errno.ENOSYS, errno.EOPNOTSUPP, errno.EPERM)
"""The errors with which a file system that has no hard links refuses one."""


def write_atomically(path: Path, content: bytes, mode: int = _USUAL) -> None:
    """Readers see the old content or the new. The file has `mode`, less the umask, from its first byte."""
    path.parent.mkdir(parents=True, exist_ok=True)
    write_in_folder(path, content, mode)


def write_in_folder(path: Path, content: bytes, mode: int = _USUAL) -> None:
    """Like `write_atomically`, but a folder that has been removed is an error and isn't made again."""
    with _staged(path, content, mode) as temporary:
        temporary.replace(path)


def create_exclusively(path: Path, content: bytes, mode: int = _USUAL) -> bool:
    """Write a file unless it exists. Of several who try at once, exactly one is told True."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with _staged(path, content, mode) as temporary:
        try:
            # A link appears with its whole content, and is exclusive on NFS too.
            os.link(temporary, path)
        except FileExistsError:
            return False
        except OSError as error:
            # O_EXCL is no substitute. Readers would see an empty file, and a bucket may tell two clients yes.
            if error.errno in NO_HARD_LINKS:
                raise no_hard_links(str(path), error.strerror or str(error)) from error
            raise
    return True


def no_hard_links(path: str, words: str) -> Mistake:
    return Mistake(
        f"Can't create {path}: its file system makes no hard links ({words}), and without them a job could "
        "be started twice. A bucket that is mounted with FUSE has none. Put `workdir` on a file system such "
        "as NFS, Lustre or Filestore."
    )


@contextmanager
def output_file(path: Path) -> Iterator[BinaryIO]:
    """A job's large output. It takes the place of `path` if the block ends well, and is removed otherwise."""
    with _output(path) as temporary, temporary.open("w+b") as file:
        yield file
        make_durable(file)


@contextmanager
def output_folder(path: Path) -> Iterator[Path]:
    """Like `output_file`, but for a folder."""
    with _output(path) as temporary:
        temporary.mkdir()
        yield temporary
        for written in filter(Path.is_file, temporary.rglob("*")):
            with written.open("rb") as file:
                os.fsync(file.fileno())


def make_durable(file: BinaryIO) -> None:
    """What was written then survives a power cut. Network disks report that they are full only here."""
    file.flush()
    os.fsync(file.fileno())


@contextmanager
def _staged(path: Path, content: bytes, mode: int) -> Iterator[Path]:
    temporary = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with open(os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            file.write(content)
            make_durable(file)
        yield temporary
    finally:
        temporary.unlink(missing_ok=True)


@contextmanager
def _output(path: Path) -> Iterator[Path]:
    """Give a temporary path to publish from, and remove what earlier attempts have left beside `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    ensure_newest()
    for left_by_a_kill in path.parent.glob(f".{glob.escape(path.name)}.????????.part"):
        _discard(left_by_a_kill)
    temporary = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.part")
    try:
        yield temporary
        ensure_newest()
        if temporary.is_dir() and path.exists():
            shutil.rmtree(path)
        temporary.replace(path)
    finally:
        _discard(temporary)


def _discard(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)
