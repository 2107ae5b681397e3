"""Telling a disk that is away from a file that is missing, and from what the user must fix."""

import errno
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

from blocks.cluster import Unreachable
from jobs.contract.errors import Mistake, PretrainError
from jobs.contract.failures import Cause

T = TypeVar("T")
ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP)
"""The only errors that mean that a path leads to no file."""
_FULL = (errno.ENOSPC, errno.EDQUOT)
# Network file systems have dozens of errors for an outage, so it is the lasting ones that are listed.
_LASTING = {
    errno.ENOENT: ("No such file or directory",),
    errno.ENOTDIR: ("Not a directory",),
    errno.ELOOP: ("Too many levels of symbolic links", "Symbolic link loop"),
    errno.ENOSPC: ("No space left on device",),
    errno.EDQUOT: ("Disk quota exceeded", "Quota exceeded"),
    errno.EACCES: ("Permission denied",),
    errno.EPERM: ("Operation not permitted",),
    errno.EROFS: ("Read-only file system",),
    errno.EEXIST: ("File exists",),
    errno.EISDIR: ("Is a directory",),
    errno.EFBIG: ("File too large",),
    errno.EMLINK: ("Too many links",),
    errno.ENAMETOOLONG: ("File name too long", "Filename too long"),
    errno.EINVAL: ("Invalid argument",),
    errno.ENOSYS: ("Function not implemented",),
    errno.EOPNOTSUPP: ("Operation not supported", "Not supported"),
}
"""With their words in glibc and in musl, since a shell's tools give no numbers."""


def error_number(words: str) -> int | None:
    """The lasting error that a tool's message names, if any."""
    return next((number for number, spellings in _LASTING.items() if words in spellings), None)


def disk_error(action: str, subject: str, number: int | None, words: str) -> PretrainError:
    message = f"Can't {action} {subject}: {words}."
    if number in _FULL:
        return Mistake(f"{message} Free some space there, and run the same command again.", Cause.DISK_FULL)
    if number in (errno.EACCES, errno.EPERM):
        return Mistake(message, Cause.DENIED)
    return Mistake(message) if number in _LASTING else Unreachable(message)


def where_allowed(
    many: Callable[[Sequence[str]], dict[str, T]], paths: Sequence[str]
) -> tuple[dict[str, T], list[str]]:
    """What a `*_many` operation gives for the paths that this user may reach, and the other paths."""
    try:
        return many(paths), []
    except Mistake as error:
        if error.cause != Cause.DENIED:
            raise
    if len(paths) == 1:
        return {}, [*paths]
    first, second = (
        where_allowed(many, half) for half in (paths[: len(paths) // 2], paths[len(paths) // 2 :])
    )
    return first[0] | second[0], first[1] + second[1]


@contextmanager
def explained(action: str, subject: str) -> Iterator[None]:
    """Turns an OSError into `Unreachable` or `Mistake`."""
    try:
        yield
    except OSError as error:
        raise disk_error(action, subject, error.errno, error.strerror or str(error)) from error


@contextmanager
def unless_absent() -> Iterator[None]:
    """Leaves the block quietly if its file isn't there."""
    try:
        yield
    except OSError as error:
        if error.errno not in ABSENT:
            raise
