"""The life of a run's attempts: start one, follow it to its end, and enter how it ended."""

import time
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from blocks.cluster import Connection, Unreachable
from blocks.job import JobSpec
from blocks.settings import ClusterSettings
from jobs.contract.errors import Cancelled
from tasks.reporting.report import Report
from tasks.runtime import submission
from tasks.runtime.failures import ending_of
from tasks.runtime.ledger import Ledger
from tasks.runtime.live import Markers
from tasks.runtime.state import HEARTBEAT_SECONDS
from tasks.runtime.watch import Watch
from tasks.runtime.work import Attempt, Observer, Outcome

T = TypeVar("T")
_DISK_LAG_SECONDS = 10.0


class Attempts:
    def __init__(
        self, cluster: ClusterSettings, connection: Connection, report: Report, retries: int
    ) -> None:
        self.markers = Markers(connection.files, report.state.run_dir)
        self._cluster, self._connection, self._report, self._retries = cluster, connection, report, retries
        self._witnessed: set[str] = set()
        self._heartbeat = time.monotonic()

    def start(self, ledger: Ledger, job: JobSpec, number: int, records: str) -> Attempt:
        self.raise_if_cancelled()
        job = submission.place(job, ledger, number, records)
        self.markers.announce(self._report.stage, ledger, number, job.name)
        attempt = submission.submit(self._connection, ledger, job, number, records)
        self._witnessed.add(attempt.job.folder)
        return attempt

    def witnessed(self, attempt: Attempt) -> bool:
        """Whether this flow started it or saw it live, rather than found it ended."""
        return attempt.job.folder in self._witnessed

    def is_live(self, attempt: Attempt) -> bool:
        statuses = self._connection.scheduler.poll([attempt.job])[attempt.job.id]
        return any(status.state.live for status in statuses.values())

    def follow(self, ledger: Ledger, attempt: Attempt, observer: Observer) -> Outcome:
        """Release the attempt if nobody has, wait for its end, and enter its outcome."""
        self._patiently(
            lambda: self.markers.announce(self._report.stage, ledger, attempt.number, attempt.job.name)
        )
        self._patiently(lambda: submission.release(self._connection, attempt))
        observer.begin(attempt)
        lag = 0.0 if self._cluster.simulated else _DISK_LAG_SECONDS
        watch = Watch(self._connection, attempt, observer, self._report, lag)
        began = time.monotonic()
        while (outcome := self._patiently(lambda: self._poll(watch))) is None:
            self._sleep(self._interval(time.monotonic() - began))
        if watch.seen_live:
            self._witnessed.add(attempt.job.folder)
        ended = outcome
        return self._patiently(lambda: self._close(ledger, attempt, ended))

    def tidy(self, ledger: Ledger, attempt: Attempt) -> None:
        submission.tidy(self._connection, attempt)
        self.markers.withdraw(ledger, attempt.number)

    def back_off(self, faults: int, since: float) -> None:
        if faults:
            delay = min(300.0, 5 * self._cluster.poll_seconds[0] * 3 ** min(faults - 1, 10))
            self.pause(min(delay, since + delay - time.time()))

    def pause(self, seconds: float) -> None:
        end = time.monotonic() + seconds
        while (left := end - time.monotonic()) > 0:
            with suppress(Unreachable):
                self.raise_if_cancelled()
            self._sleep(min(left, 5 * self._cluster.poll_seconds[0]))

    def raise_if_cancelled(self) -> None:
        if self.markers.cancelled():
            raise Cancelled("The run was cancelled.")

    def _poll(self, watch: Watch) -> Outcome | None:
        if self.markers.cancelled():
            watch.request_stop(ending_of(Cancelled("")))
        return watch.poll()

    def _close(self, ledger: Ledger, attempt: Attempt, outcome: Outcome) -> Outcome:
        if outcome.fruitless_fault and attempt.records:
            outcome.final = ledger.fruitless_faults(attempt.number - 1) >= self._retries
        entered = ledger.close(attempt, outcome)
        self.tidy(ledger, attempt)
        return entered

    def _interval(self, elapsed: float) -> float:
        """A twentieth of the job's age: quick for short jobs, and light on the scheduler for long ones."""
        shortest, longest = self._cluster.poll_seconds
        return min(longest, max(shortest, elapsed / 20))

    def _sleep(self, seconds: float) -> None:
        time.sleep(seconds)
        if time.monotonic() - self._heartbeat > HEARTBEAT_SECONDS:
            self._heartbeat = time.monotonic()
            self._report.changed()

    def _patiently(self, step: Callable[[], T]) -> T:
        """A failed poll never means that a job is gone, so keep asking for as long as it takes."""
        began = None
        while True:
            try:
                result = step()
            except Unreachable as error:
                if began is None:
                    began = time.monotonic()
                    self._report.note(f"{error} The job is left as it is, and the flow keeps trying.")
                time.sleep(self._interval(5 * (time.monotonic() - began)))
                continue
            if began is not None:
                self._report.note("The cluster answers again.")
            return result
