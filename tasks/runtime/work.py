"""How a stage describes its work to the runtime, and what it hears back."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, Generic, Literal

from blocks.job import JobRef, JobSpec, Status
from jobs.contract.errors import PretrainError
from jobs.contract.events import Event, parse_event
from jobs.contract.failures import Cause, Failure
from jobs.contract.paths import PathField, StoredPath
from jobs.contract.records import R, Record


@dataclass(frozen=True, kw_only=True)
class Success:
    """The ending of an element that did its work. It shares the fields that are read of any ending."""

    kind: Literal["done"] = "done"
    cause: Cause = Cause.NONE
    message: str = ""
    exit_code: int | None = None
    nodes: tuple[str, ...] = ()
    log: str = ""
    culprit: str = ""


Ending = Success | Failure
"""How one element of an attempt ended."""


class Attempt(Record):
    """A ledger entry: the one submission that may run as this attempt."""

    number: int
    records: StoredPath
    """Where its records go, which also tells it from other work in the same ledger. Empty for a survey."""
    job: JobRef
    submitted: float
    gpus: int = 0
    """For each element, over all its nodes."""
    queued_as: str = ""
    """Set for a job that was queued behind the attempt before it: stands for its settings."""


class Outcome(Record):
    """How an attempt ended, as the ledger keeps it."""

    endings: dict[int, Annotated[Ending, PathField("log")]]
    started: float | None = None
    """By the scheduler, or else when it was first seen running."""
    ended: float
    progressed: bool = False
    """It got something done that lasts, so it doesn't use up the retry budget."""
    final: bool = False
    """The flow gave up here, so the next one starts with a whole budget."""
    restarts: list[Annotated[Failure, PathField("log")]] = []
    """The failures that the job got over by itself."""

    @property
    def failure(self) -> Failure | None:
        """The ending that decides what happens next, if any went wrong."""
        by_kind = {each.kind: each for each in reversed(self.endings.values()) if isinstance(each, Failure)}
        return by_kind.get("mistake") or by_kind.get("cancelled") or by_kind.get("fault")

    def is_done(self, element: int) -> bool:
        return element in self.endings and self.endings[element].kind == "done"

    @property
    def fruitless_fault(self) -> bool:
        fault = None if self.progressed else self.failure
        return bool(
            fault and fault.kind == "fault" and fault.cause != Cause.START_TIMED_OUT and not fault.skips_under
        )


class Observer:
    """Follows an attempt. A flow that attaches to one is told the end of its log again."""

    def begin(self, attempt: Attempt) -> None:
        """An attempt was submitted or attached to."""

    def translate(self, line: str) -> Event | None:
        """The event that a log line stands for."""
        return parse_event(line)

    def event(self, element: int, event: Event) -> None:
        """Called for each event. The runtime itself shows `progress` and `note`."""

    def tick(self, statuses: dict[int, Status]) -> PretrainError | None:
        """Called after each poll that succeeded. To end the job, return why: raising never ends it."""

    def review(self, failure: Failure) -> Failure:
        """The ending to enter for an element that went wrong, given what only the stage knows."""
        return failure

    def progressed(self) -> bool:
        """Whether the attempt got something done that lasts, short of a record."""
        return False

    def restarts(self) -> list[Failure]:
        """The failures that the job got over by itself."""
        return []


@dataclass(frozen=True)
class Work(Generic[R]):
    """A job, and where its results go. Each of the job's elements ends by publishing one record."""

    job: JobSpec
    folder: str
    """Named for the work's fingerprint. The runtime keeps `records/` and `ledger/` in it."""
    returns: type[R]
    preview: Callable[[int], R]
    """An element's record with placeholders, for a dry run."""
    inputs: Callable[[int], Sequence[str]] = lambda element: ()
    """What an element reads. An earlier stage's output that has gone missing is made again first."""
    intermediate: bool = False
    """Its outputs may be removed, and are then made again only when later work needs them."""
    ledger: str = ""
    """In place of `folder/ledger`, for differing requests that must never run at once."""
    observer: Observer = field(default_factory=Observer)
    narrow: Callable[[Sequence[int]], JobSpec] | None = None
    """The job for some of the elements, where that needs to be told less than `job`."""
    successor: JobSpec | None = None
    """The job that goes on where `job` stops at its time limit, to keep in the queue behind it."""

    def of(self, elements: Sequence[int]) -> "Work[R]":
        return replace(self, job=replace(self.job, elements=tuple(elements)))

    def job_for(self, elements: Sequence[int]) -> JobSpec:
        return self.narrow(elements) if self.narrow else self.of(elements).job

    @property
    def ledger_folder(self) -> str:
        return self.ledger or f"{self.folder}/ledger"

    @property
    def records_folder(self) -> str:
        return f"{self.folder}/records"

    def record_path(self, element: int) -> str:
        return f"{self.records_folder}/{element}.json"


@dataclass(frozen=True)
class Packages:
    """What a stage's jobs import, by the names in `data/requirements/jobs.toml`."""

    groups: tuple[str, ...] = ()
    extras: dict[str, str] = field(default_factory=dict)
    """Each with a module that shows whether it is installed."""
    apart: bool = False
    """Its image comes with packages of its own, which the other stages' would break."""


@dataclass(frozen=True)
class Survey:
    """One try of a job whose failures are findings: each element's ending, and the end of its log."""

    endings: dict[int, Ending]
    logs: dict[int, str]
    folder: str = ""
    """Where the whole logs are."""
