"""The one failure type, which travels from a worker through its agent and the ledger to the report.

This module uses only the standard library, because `jobs.environment` raises errors before any package is
installed. pydantic still validates a `Failure` wherever a record holds one.
"""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, Flag, auto
from typing import Any, Literal

Kind = Literal["fault", "mistake", "cancelled"]
"""A fault is transient and is retried. A mistake stops the run with advice."""


class _Trait(Flag):
    """`Cause` has a property for each trait, which explains it."""

    RETRIED = auto()
    BLAMES_NODE = auto()
    BLAMELESS = auto()
    ECHO = auto()
    BAD_STEP = auto()
    STOPS_ALL_RANKS = auto()
    NEEDS_NEW_JOB = auto()
    CANCELLATION = auto()


_NO_TRAITS = _Trait(0)
_NODE_FAULT = _Trait.RETRIED | _Trait.BLAMES_NODE
_INTERRUPTION = _Trait.RETRIED | _Trait.BLAMELESS


class Cause(str, Enum):
    """Why something failed. The values are stored in ledgers and logs, so they never change.

    `Cause(text)` accepts any text, since a cause may come from a user's program, a cloud's API or another
    release. A cause that isn't listed keeps its text, and all its properties are false.

    It behaves as a `StrEnum`, which the Python 3.10 of NVIDIA's older containers lacks.
    """

    _traits: _Trait

    NONE = ""
    ERROR = "error"

    # A node's own hardware or software failed.
    GPU_ERROR = "gpu_error", _NODE_FAULT
    CONTAINER = "container", _NODE_FAULT
    KERNEL_CACHE = "kernel_cache", _NODE_FAULT
    MOUNT = "mount", _NODE_FAULT
    NETWORK_DEVICE = "network_device", _NODE_FAULT
    DISK_ERROR = "disk_error", _NODE_FAULT
    STRAGGLER = "straggler", _NODE_FAULT | _Trait.STOPS_ALL_RANKS

    # The job was interrupted, and nothing is wrong with it or its nodes.
    PREEMPTED = "preempted", _INTERRUPTION | _Trait.STOPS_ALL_RANKS
    GROWN = "grown", _INTERRUPTION | _Trait.STOPS_ALL_RANKS
    TIMED_OUT = "timed_out", _INTERRUPTION | _Trait.STOPS_ALL_RANKS | _Trait.NEEDS_NEW_JOB
    REPHASED = "rephased", _INTERRUPTION | _Trait.STOPS_ALL_RANKS | _Trait.NEEDS_NEW_JOB
    SUPERSEDED = "superseded", _INTERRUPTION | _Trait.NEEDS_NEW_JOB
    START_TIMED_OUT = "start_timed_out", _INTERRUPTION
    DAMAGED_CHECKPOINT = "damaged_checkpoint", _INTERRUPTION

    # The job broke off, and only further evidence can show whether a node is at fault.
    NODE_FAILED = "node_failed", _Trait.RETRIED
    HANG = "hang", _Trait.RETRIED
    KILLED = "killed", _Trait.RETRIED
    LOST = "lost", _Trait.RETRIED
    ENDED_EARLY = "ended_early", _Trait.RETRIED
    DEADLINE = "deadline", _Trait.RETRIED
    NOT_STARTED = "not_started", _Trait.RETRIED
    PEER_LOST = "peer_lost", _Trait.RETRIED | _Trait.ECHO
    NETWORK = "network", _Trait.RETRIED | _Trait.ECHO

    # Training diverged.
    NOT_FINITE = "not_finite", _Trait.BAD_STEP | _Trait.STOPS_ALL_RANKS
    LOSS_SPIKE = "loss_spike", _Trait.BAD_STEP | _Trait.STOPS_ALL_RANKS

    # Someone stopped the job.
    CANCELLED = "cancelled", _Trait.CANCELLATION
    WITHDRAWN = "withdrawn", _Trait.CANCELLATION

    # The job can't run as it was asked for.
    CANNOT_START = "cannot_start"
    DISK_FULL = "disk_full"
    DRIVER = "driver"
    ENVIRONMENT = "environment"
    IMAGE = "image"
    NO_RECORD = "no_record"
    OUT_OF_MEMORY = "out_of_memory"
    SLOW_NETWORK = "slow_network"
    UNFIT = "unfit"

    # An input or an output is missing, or isn't what it should be.
    BAD_DOWNLOAD = "bad_download"
    BAD_RECORD = "bad_record"
    CHECKPOINTS_LOST = "checkpoints_lost"
    DAMAGED = "damaged"
    DAMAGED_OUTPUT = "damaged_output"
    """An earlier stage's output is damaged, and no longer counts as done."""
    DENIED = "denied"
    MISMATCH = "mismatch"
    MISSING_INPUT = "missing_input"
    NOT_FOUND = "not_found"
    SOURCE_CHANGED = "source_changed"
    THRESHOLD = "threshold"
    TOKENIZER_CHANGED = "tokenizer_changed"

    # The request conflicts with the state of a run.
    IDENTITY_CHANGED = "identity_changed"
    MIRROR_TAKEN = "mirror_taken"
    NO_RUN = "no_run"
    OTHER_REQUEST = "other_request"
    SWEEP = "sweep"

    # The cluster can't be reached, or refuses a request.
    CONNECTION = "connection", _Trait.RETRIED
    QUEUE_FULL = "queue_full", _Trait.RETRIED
    FORBIDDEN = "forbidden"
    HOST_KEY = "host_key"
    LOGIN = "login"
    MODULES = "modules"
    NO_SLURM = "no_slurm"
    PARTITION = "partition"
    REFUSED = "refused"

    # A cluster can't be created, changed or deleted.
    THROTTLED = "throttled", _Trait.RETRIED
    AMI = "ami"
    BUSY = "busy"
    CLUSTER_FAILED = "cluster_failed"
    CREDENTIALS = "credentials"
    GCLOUD = "gcloud"
    MISSING_TOOL = "missing_tool"
    NAMESAKE = "namesake"
    NOT_OURS = "not_ours"
    NOT_PROVISIONED = "not_provisioned"
    PCLUSTER = "pcluster"
    REPAIR = "repair"
    SHAPE = "shape"
    SSM = "ssm"
    STACK = "stack"
    STORAGE = "storage"
    TIMEOUT = "timeout"
    TOOL = "tool"

    def __new__(cls, value: str, traits: _Trait = _NO_TRAITS) -> "Cause":
        member = str.__new__(cls, value)
        member._value_, member._traits = value, traits
        return member

    @classmethod
    def _missing_(cls, value: object) -> "Cause | None":
        if not isinstance(value, str):
            return None
        unlisted = str.__new__(cls, value)
        unlisted._name_, unlisted._value_, unlisted._traits = "UNLISTED", str(value), _NO_TRAITS
        return unlisted

    def __str__(self) -> str:
        return str(self._value_)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        """Pickle by value, since a cause that isn't listed has no name of its own."""
        return Cause, (self._value_,)

    @property
    def is_retried(self) -> bool:
        """Whether another try may help, as far as the cause alone tells.

        Whoever has more evidence may overrule this through a failure's `kind`. For example, training tries
        an unexplained error again on other nodes, and a cloud's tool may say that it was only throttled.
        """
        return _Trait.RETRIED in self._traits

    @property
    def blames_node(self) -> bool:
        """Whether the node that the failure names is at fault for certain, and would only fail again."""
        return _Trait.BLAMES_NODE in self._traits

    @property
    def is_blameless(self) -> bool:
        """Whether the failure is no evidence against any node, or against the job."""
        return _Trait.BLAMELESS in self._traits

    @property
    def may_be_the_jobs(self) -> bool:
        """Whether the job's own code or settings could be behind the failure, if it keeps recurring."""
        return not self.is_blameless and self not in (Cause.NODE_FAILED, Cause.STRAGGLER)

    @property
    def is_echo(self) -> bool:
        """Whether it only says that something failed elsewhere."""
        return _Trait.ECHO in self._traits

    @property
    def is_bad_step(self) -> bool:
        """Whether a step's loss was bad, so that the step is run again or its batches are skipped."""
        return _Trait.BAD_STEP in self._traits

    @property
    def stops_all_ranks(self) -> bool:
        """Whether all ranks agree to stop at the same step, so that none has to be killed."""
        return _Trait.STOPS_ALL_RANKS in self._traits

    @property
    def needs_new_job(self) -> bool:
        """Whether a restart in place can't help, although a new job can."""
        return _Trait.NEEDS_NEW_JOB in self._traits

    @property
    def kind(self) -> Kind:
        """The kind of a failure of which nothing but this cause is known."""
        if _Trait.CANCELLATION in self._traits:
            return "cancelled"
        return "fault" if self.is_retried else "mistake"


_FIELDS_BY_EVENT_KEY = {"node": "seen_on", "time": "seen_at"} | {
    name: name for name in ("cause", "message", "culprit", "unexplained", "step", "batches")
}


@dataclass(frozen=True, kw_only=True)
class Failure:
    """Why a process, a round or an element of a job failed. Each layer adds the evidence that it has."""

    kind: Kind
    cause: Cause
    message: str = ""
    exit_code: int | None = None
    nodes: tuple[str, ...] = ()
    """The nodes that the job ran on."""
    log: str = ""
    """The path of the log that best explains the failure."""
    seen_on: str = ""
    """The node that reported the failure, which need not be the one at fault."""
    seen_at: float = 0
    """The Unix time of the report, or 0 if it isn't known."""
    culprit: str = ""
    """The node that the evidence names."""
    unexplained: bool = False
    """Whether this is an error of no known kind, which may be the user's or a node's."""
    step: int = 0
    """The bad training step, or else the last one. After a restart in place, the snapshot's step or 0."""
    batches: int = 0
    """How many batches, from a bad `step` on, may have caused the failure."""
    skips_under: str = ""
    """The identity of the run that now skips those batches."""
    cleared: tuple[str, ...] = ()
    """The nodes that were suspected until the failure followed the job to other nodes."""
    findings: str = ""
    """What the attempts so far have shown, for the error that ends the run."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "cause", Cause(self.cause))

    @classmethod
    def of(cls, cause: Cause, message: str, culprit: str = "") -> "Failure":
        """Return a failure of the kind that is usual for its cause."""
        return cls(kind=cause.kind, cause=cause, message=message, culprit=culprit)

    @classmethod
    def from_event(cls, event: Mapping[str, Any]) -> "Failure":
        """Return the failure that a `failure` event reports."""
        return cls(**fields_of_event(event))

    def to_event(self) -> dict[str, Any]:
        """Return the fields of a `failure` event. The files of a job's rounds hold a failure in this form."""
        return {
            "cause": str(self.cause),
            "message": self.message,
            "passing": self.is_transient,
            "node": self.seen_on,
            "time": self.seen_at,
            "culprit": self.culprit,
            "unexplained": self.unexplained,
        }

    @property
    def is_transient(self) -> bool:
        return self.kind == "fault"

    @property
    def is_abort(self) -> bool:
        """Whether the message says that a process was ended by SIGABRT."""
        return "SIGABRT" in self.message


def fields_of_event(event: Mapping[str, Any]) -> dict[str, Any]:
    """Return a `failure` event's values under the names that `Failure` has for them."""
    fields = {name: event[key] for key, name in _FIELDS_BY_EVENT_KEY.items() if event.get(key) is not None}
    return fields | {"kind": "fault" if event.get("passing", True) else "mistake"}


WATCHDOG_WORDS = re.compile(
    r"watchdog (caught|thread terminated)|detected by watchdog|ncclCommWatchdog|Watchdog::run"
    r"|what\(\):.*(gloo|NCCL)",
    re.IGNORECASE,
)
"""What a process prints when it is aborted because one of its collectives failed."""
_ABORT_DELAY_SECONDS = 30
"""NCCL's watchdog aborts about 60 s after an error. Half of that allows for clocks that differ."""


def find_echoes(failures: Sequence[Failure]) -> list[bool]:
    """Say for each failure whether it only followed from one of the others.

    The agents and the flow both choose a job's first cause, and both leave out what this function finds.
    """
    hung_at = min((each.seen_at for each in failures if each.cause is Cause.HANG), default=math.inf)
    # A peer can report a lost connection a moment before the abort that closed it is noticed.
    aborts_follow_from = min(
        (
            each.seen_at + _ABORT_DELAY_SECONDS * each.cause.is_echo
            for each in failures
            if each.seen_at and not each.is_abort
        ),
        default=math.inf,
    )

    def is_echo(failure: Failure) -> bool:
        if failure.cause is not Cause.KILLED and not failure.unexplained:
            return failure.cause.is_echo
        return failure.seen_at >= hung_at or (failure.is_abort and failure.seen_at > aborts_follow_from)

    return [is_echo(failure) for failure in failures]
