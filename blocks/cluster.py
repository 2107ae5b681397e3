"""A cluster is three small protocols: a scheduler, files and nodes.

Any call may raise `Unreachable`, which says nothing of whether it took effect, or `Mistake`.
A later call reconnects by itself. Any number of threads, for any number of runs, may share a connection.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

from blocks.job import JobRef, JobSpec, Status
from jobs.contract.errors import Mistake, PretrainError, TransientError
from jobs.contract.failures import Cause


class Unreachable(TransientError):
    """The cluster or its scheduler didn't answer."""

    def __init__(self, message: str, cause: Cause = Cause.CONNECTION) -> None:
        super().__init__(message, cause)


class Scheduler(Protocol):
    """Runs jobs, and never retries one by itself."""

    def room(self, job: JobSpec) -> int:
        """How many of the job's elements one submission may hold now. At least 1."""

    def submit(self, job: JobSpec) -> str:
        """Queue the job so that it can't start before `release`, and return its id."""

    def release(self, job: JobRef) -> None:
        """Let it start. Safe to repeat, at once or after the job has ended: it never runs twice."""

    def cancel_namesakes(self, job: JobRef) -> None:
        """Cancel every other submission with this name, before raising any error of the disk's."""

    def live_jobs(self, prefix: str) -> list[JobRef]:
        """This user's held, waiting and running jobs whose names start so, even if the disk fails.

        `cancel` takes each. `elements` is empty where the scheduler doesn't know them, and `poll` then tells
        nothing: ask again to see such a job end.
        """

    def poll(self, jobs: Sequence[JobRef]) -> dict[str, dict[int, Status]]:
        """The status of every element, by job id. Raises sooner than guess that one is gone.

        It makes the same few calls to the scheduler, however many jobs and elements it covers.
        """

    def cancel(self, job: JobRef) -> None:
        """Send SIGTERM, and SIGKILL after a grace. Doesn't wait, and is safe on a job that has ended.

        It stops a job that was released even if the disk is full or failing.
        """

    def clean_up(self, job: JobRef) -> None:
        """Remove what an ended job left behind (objects, secrets), but not its logs. Safe to repeat."""


@dataclass(frozen=True)
class FileInfo:
    size: int
    modified: float
    is_folder: bool = False


class Usage(NamedTuple):
    bytes: int
    """On the disk, with all that is below it and may be read."""
    owner: str


class Files(Protocol):
    """The shared disk, by absolute POSIX paths. Writing makes any missing parent folders.

    A disk that fails raises `Unreachable`, and never passes for a missing file. A full disk or a spent quota
    is a `Mistake` with the cause "disk_full". A call costs a few round trips, however many files it covers.
    """

    workdir: str
    """The cluster's workdir. The paths in records are stored relative to it."""

    def stat(self, path: str) -> FileInfo | None: ...

    def stat_many(self, paths: Sequence[str]) -> dict[str, FileInfo]:
        """Return each path's size and time. A path that isn't there is left out."""

    def list(self, folder: str) -> dict[str, FileInfo]:
        """Return a folder's entries by name, or none if it isn't there. A link counts as what it leads to."""

    def list_many(self, folders: Sequence[str]) -> dict[str, dict[str, FileInfo]]:
        """Each folder's `list`."""

    def walk(self, folder: str) -> dict[str, FileInfo]:
        """All files and folders below, by relative path. A link back to a parent is listed, not entered."""

    def read(self, path: str, offset: int = 0, limit: int | None = None) -> bytes | None:
        """None for a file that isn't there."""

    def read_many(self, paths: Sequence[str]) -> dict[str, bytes]:
        """Small files by path, without those that aren't there."""

    def tail_many(self, paths: Sequence[str], size: int) -> dict[str, bytes]:
        """The last `size` bytes of each file that is there."""

    def sha256(self, path: str, offset: int, limit: int) -> str:
        """Hash a part of a file where the file is, so that it needn't be fetched."""

    def usage(self, paths: Sequence[str]) -> dict[str, Usage]:
        """Return the space that each path takes. A path that isn't there is left out."""

    def write(self, path: str, content: bytes, private: bool = False) -> None:
        """Replace atomically. A private file has mode 600 from its first byte."""

    def write_many(self, contents: Mapping[str, bytes]) -> None:
        """Replace small files, each atomically, in any order. After an error, some may be written."""

    def create(self, path: str, content: bytes) -> bool:
        """Write atomically unless the file exists. Of any number of rivals, one gets True."""

    def remove(self, path: str) -> None:
        """Remove a file or a whole folder, if it is there."""

    def remove_many(self, paths: Sequence[str]) -> None: ...

    def free_bytes(self, path: str) -> int:
        """The room on the disk that holds `path`, or would hold it."""


@dataclass(frozen=True)
class Node:
    name: str
    state: Literal["idle", "busy", "drained", "down"]
    gpus: int = 0
    reason: str = ""
    """Why it is drained or down, as given to `drain`."""


RESERVED = "pretrain-flows retest: it is being tested"


class Nodes(Protocol):
    def list(self, partition: str = "") -> list[Node]:
        """The nodes that jobs could use. `partition` replaces the cluster's own."""

    def drain(self, name: str, reason: str) -> None:
        """Keep new jobs off a node. Those that run there go on."""

    def resume(self, name: str) -> None: ...

    def reserve(self, names: Sequence[str]) -> None:
        """Open these nodes, drained or not, only to jobs that have them as `reserved`. Safe to repeat.

        They are listed as drained, with the reason `RESERVED` if they have no other.
        """

    def unreserve(self, names: Sequence[str]) -> None:
        """A node that was drained before, or is to be, must first be drained again or resumed."""

    def switches(self) -> dict[str, str]:
        """The switch that each node is plugged into, as far as the cluster tells."""

    def domains(self) -> dict[str, str]:
        """The NVLink domain of each node, as far as the cluster tells. Asked only of one that has any."""


@dataclass(frozen=True)
class Connection:
    scheduler: Scheduler
    files: Files
    nodes: Nodes
    close: Callable[[], None] = lambda: None


@dataclass(frozen=True)
class Finding:
    """One line of `pretrain-flows check`."""

    subject: str
    ok: bool
    detail: str = ""
    fix: str = ""


def finding_of(subject: str, error: PretrainError, usual_fix: str) -> Finding:
    """A `Mistake` says what is wrong in its first sentence, and what to do in the rest."""
    detail, *rest = (
        re.split(r"(?<=\.)\s+", str(error), maxsplit=1) if isinstance(error, Mistake) else [str(error)]
    )
    return Finding(subject, False, detail, rest[0] if rest else usual_fix)
