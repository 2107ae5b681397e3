"""The job that waits in the queue behind one with a time limit, so that no poll comes between the two.

It has no ledger entry while its predecessor runs, since that would stop this one from saving. Its entry waits
in the predecessor's folder, for the job itself or a flow to enter once that has stopped at its limit.
"""

import hashlib
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib.resources import files as packaged

from blocks.cluster import Connection
from blocks.job import JobSpec, State, Status
from jobs.contract.errors import PretrainError
from jobs.contract.placement import AT_LIMIT
from tasks.runtime import submission
from tasks.runtime.ledger import Ledger, create_record, read_record
from tasks.runtime.markers import Markers
from tasks.runtime.work import Attempt, Outcome

_SUCCESSOR_FILE = "successor.json"


@dataclass(frozen=True)
class Successor:
    job: JobSpec
    complete: Callable[[], JobSpec]
    """Gives it with its name, code and environment."""

    @property
    def key(self) -> str:
        """Changes with the settings, so that a job that was queued under others is replaced."""
        return hashlib.sha256(repr(self.job).encode()).hexdigest()[:12]

    def is_due(self, status: Status) -> bool:
        limited = status.limited or self.job.resources.time_limit
        return status.state is State.RUNNING and bool(limited) and len(status.nodes) == self.job.nodes


@dataclass(frozen=True)
class Handover:
    connection: Connection
    markers: Markers
    ledger: Ledger
    attempt: Attempt
    """The predecessor."""

    def queue(self, stage: str, successor: Successor) -> Attempt | None:
        """None where the site refuses it. The next job is then submitted once this one has ended."""
        with suppress(PretrainError):
            if (queued := self._queued()) and queued.queued_as != successor.key:
                self._withdraw(queued)
                queued = None
            queued = queued or self._submit(stage, successor)
            self.connection.scheduler.release(queued.job)
            return queued
        return None

    def settle(self, outcome: Outcome, goes_on: Callable[[Attempt], bool]) -> None:
        """The predecessor has ended: enter the job behind it, or cancel that."""
        if not self.attempt.records or (queued := self._queued()) is None:
            return
        at_limit = AT_LIMIT in self.connection.files.list(self.attempt.job.folder)
        if at_limit and outcome.failure and outcome.failure.kind == "fault" and goes_on(queued):
            self.ledger.claim(queued.model_copy(update={"submitted": time.time()}))
        if not ((entered := self.ledger.attempt(queued.number)) and entered.job == queued.job):
            self._withdraw(queued)
            if not entered:
                self.markers.withdraw(self.ledger, queued.number)

    @property
    def _path(self) -> str:
        return f"{self.attempt.job.folder}/{_SUCCESSOR_FILE}"

    def _queued(self) -> Attempt | None:
        return read_record(self.connection.files, self._path, Attempt)

    def _submit(self, stage: str, successor: Successor) -> Attempt:
        before, number = self.attempt, self.attempt.number + 1
        job = submission.place(successor.complete(), self.ledger, number, before.records)
        gate = ("sh", "gate.sh", before.job.folder, self.ledger.entry_path(number), self.markers.cancel_path)
        script = packaged("data").joinpath("handover", "gate.sh").read_text(encoding="utf-8")
        job = replace(
            job, command=gate + job.command, inputs=job.inputs | {"gate.sh": script}, after=before.job
        )
        self.markers.announce(stage, self.ledger, number, job.name)

        def enter(held: Attempt) -> Attempt:
            return create_record(
                self.connection.files, self._path, held.model_copy(update={"queued_as": successor.key})
            )

        return submission.submit(self.connection, enter, job, number, before.records)

    def _withdraw(self, queued: Attempt) -> None:
        self.connection.scheduler.cancel(queued.job)
        self.connection.scheduler.clean_up(queued.job)
        self.connection.files.remove(self._path)
