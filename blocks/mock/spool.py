"""The mock scheduler's state, on disk under `<workdir>/.mock`, so that it outlives any flow.

    jobs/<id>/    order.json (what to run), status.json, `alive` (locked by the job's supervisor),
                  and the markers `<name>.name`, `started` and `cancel`
    nodes/        <name>.lock, held while a job has the node, and <name>.json once it is drained or broken
    struck/       the training faults that have happened

The kernel frees a lock when its holder dies, so none goes stale.
"""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal, TypeVar

from pydantic import BaseModel, ValidationError

from blocks.disk_errors import unless_absent
from blocks.job import Status
from jobs.contract.atomic import write_atomically

M = TypeVar("M", bound=BaseModel)


class Strike(BaseModel):
    key: str
    """The same for as long as the cluster file keeps this fault."""
    kind: str
    node: str
    at_step: int


class Order(BaseModel):
    """A job, with all that the supervisor needs to know of the cluster."""

    name: str
    folder: str
    argv: list[str]
    env: dict[str, str | None]
    elements: list[int]
    nodes: int
    pinned: dict[int, list[str]]
    candidates: list[str]
    tasks_per_node: int
    mpi: bool
    max_parallel: int
    time_limit: float
    strikes: list[Strike]
    fault_keys: list[str]
    gpus: int
    reserved: list[str] = []
    service: bool = False
    outlives_nodes: bool = False
    after: str = ""
    """The id of the job that it waits for."""


class Snapshot(BaseModel):
    statuses: dict[int, Status]
    processes: dict[int, float] = {}
    """The start time of each running process, by id."""


class NodeMark(BaseModel):
    state: Literal["drained", "down", "degraded"]
    reason: str = ""
    fault_key: str = ""


def load(model: type[M], path: Path) -> M | None:
    """None if the file is missing or damaged."""
    with unless_absent(), suppress(ValidationError):
        return model.model_validate_json(path.read_bytes())
    return None


def exists(path: Path) -> bool:
    """Raises for a disk that fails, which `Path.exists` stops doing in Python 3.14."""
    with unless_absent():
        return bool(path.stat())
    return False


def try_lock(path: Path) -> int | None:
    """A descriptor that holds the lock until it is closed, or None if another has it."""
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        return None
    return descriptor


def is_locked(path: Path) -> bool:
    with unless_absent(), path.open("rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        # Closing isn't enough: a process that another thread is starting has a copy of the descriptor.
        fcntl.flock(file, fcntl.LOCK_UN)
    return False


class Spool:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.jobs, self.nodes, self.struck = root / "jobs", root / "nodes", root / "struck"

    def make(self) -> None:
        for folder in (self.jobs, self.nodes, self.struck):
            folder.mkdir(parents=True, exist_ok=True)

    @contextmanager
    def queue_lock(self) -> Iterator[None]:
        """Held to look at a lock or take one, so that a look is never mistaken for a job."""
        self.make()
        with (self.root / "queue.lock").open("a") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield

    def node_lock(self, node: str) -> Path:
        return self.nodes / f"{node}.lock"

    def marks(self, node: str, fault_keys: list[str]) -> list[NodeMark]:
        """Damage ends when its fault is taken out of the cluster file."""
        paths = {state: self.nodes / f"{node}.{state}.json" for state in ("down", "drained", "degraded")}
        marks = (
            load(NodeMark, path) or NodeMark.model_validate({"state": state, "reason": f"{path} is damaged"})
            for state, path in paths.items()
            if exists(path)
        )
        return [mark for mark in marks if not mark.fault_key or mark.fault_key in fault_keys]

    def out_of_service(self, node: str, fault_keys: list[str]) -> NodeMark | None:
        return next((mark for mark in self.marks(node, fault_keys) if mark.state != "degraded"), None)

    def is_down(self, node: str, fault_keys: list[str]) -> bool:
        # Asked of every busy node many times a second, so one look at the disk settles the usual case.
        marked = (self.nodes / f"{node}.down.json").exists()
        return marked and any(mark.state == "down" for mark in self.marks(node, fault_keys))

    def mark(self, node: str, mark: NodeMark) -> None:
        write_atomically(self.nodes / f"{node}.{mark.state}.json", mark.model_dump_json().encode())

    def return_to_service(self, node: str) -> None:
        for state in ("down", "drained"):
            (self.nodes / f"{node}.{state}.json").unlink(missing_ok=True)
