"""The life of a run's attempts: start one, follow it to its end, and enter how it ended."""

import math
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import TypeVar

from blocks.cluster import Connection, Unreachable
from blocks.job import JobSpec, State, Status
from blocks.settings import ClusterSettings
from jobs.contract.errors import Cancelled
from jobs.contract.train import is_checkpoint_name
from tasks.reporting.report import Report
from tasks.runtime import submission
from tasks.runtime.failures import CANCELLED, WITHDRAWN
from tasks.runtime.handover import Handover, Successor
from tasks.runtime.ledger import Ledger
from tasks.runtime.markers import Markers
from tasks.runtime.tracker import Tracker
from tasks.runtime.watcher import Watcher
from tasks.runtime.work import Attempt, Observer, Outcome

T = TypeVar("T")
_DISK_LAG_SECONDS = 10.0
_LONG_OUTAGE_SECONDS = 600


class Dispatcher:
    def __init__(
        self,
        cluster: ClusterSettings,
        connection: Connection,
        run_dir: str,
        retries: int,
        aside: bool = False,
    ) -> None:
        self.markers, self.watcher = Markers(connection.files, run_dir, aside), Watcher(connection.scheduler)
        self.halted_by: BaseException | None = None
        self.has_followed = False
        self.patience = math.inf
        """For how many seconds a cluster that doesn't answer is asked again."""
        self.alert: Callable[[str, str], object] = lambda subject, body: None
        """Tells a person who isn't looking what the run waits for."""
        self._run_dir, self._alerted = run_dir, set[str]()
        self._cluster, self._connection, self._retries = cluster, connection, retries
        self._witnessed: set[str] = set()
        self._shared_nodes: set[str] = set()
        self._shared_running: dict[str, bool] = {}
        self._gathering: list[str] = []
        """The folders of jobs that take their nodes one by one. Two at once could each get half, for ever."""

    def start(self, report: Report, ledger: Ledger, job: JobSpec, number: int, records: str) -> Attempt:
        self.raise_if_stopping()
        job = submission.place(job, ledger, number, records)
        self.markers.announce(report.stage, ledger, number, job.name)
        self._witnessed.add(job.folder)
        attempt = submission.submit(self._connection, ledger.claim, job, number, records)
        self._witnessed.add(attempt.job.folder)
        if job.nodes > 1 and not self._cluster.gang_schedules:
            self._gathering.append(attempt.job.folder)
        return attempt

    def release(self, report: Report, ledger: Ledger, attempt: Attempt) -> None:
        """Let the attempt start, if nobody has, and say that this run needs it."""
        announce = self.markers.announce
        try:
            self.patiently(report, lambda: announce(report.stage, ledger, attempt.number, attempt.job.name))
            while attempt.job.folder in self._gathering[1:]:
                report.progress(None, f"job {attempt.job.id} is held until the run's last one has its nodes")
                self.pause(report, self._cluster.poll_seconds[0])
            self.patiently(report, lambda: submission.release(self._connection, attempt))
        except BaseException:
            self._gathered(attempt)
            raise

    def follow(
        self,
        report: Report,
        ledger: Ledger,
        attempt: Attempt,
        observer: Observer,
        successor: Successor | None = None,
    ) -> Outcome:
        """Wait for a released attempt's end, and enter its outcome."""
        self.has_followed = True
        lag = 0.0 if self._cluster.simulated else _DISK_LAG_SECONDS
        tracker = Tracker(self._connection, attempt, observer, report, lag)
        handover = Handover(self._connection, self.markers, ledger, attempt)
        began, wait, unqueued = time.monotonic(), 0.0, successor if self._cluster.queues_behind else None

        def poll() -> Outcome | None:
            nonlocal unqueued
            statuses = self._awaiting_nodes(report, attempt, self.watcher.next_poll(attempt.job, wait))
            self._heed(ledger, attempt, statuses, tracker)
            if unqueued and unqueued.is_due(statuses[0]) and not (self.halted_by or self.markers.cancelled()):
                if queued := handover.queue(report.stage, unqueued):
                    report.note(
                        f"Job {queued.job.id} is queued, to go on at job {attempt.job.id}'s time limit."
                    )
                unqueued = None
            return tracker.update(statuses)

        with self.watcher.watching(attempt.job), ExitStack() as stack:
            stack.callback(self._gathered, attempt)
            observer.begin(attempt)
            while (outcome := self.patiently(report, poll)) is None:
                wait = self._interval(time.monotonic() - began)
                report.heartbeat()
        ended = outcome

        def goes_on(queued: Attempt) -> bool:
            is_wanted = successor is not None and queued.queued_as == successor.key
            return is_wanted and not (self.halted_by or self.markers.cancelled())

        self.patiently(report, lambda: handover.settle(ended, goes_on))
        return self.patiently(report, lambda: self._close(ledger, attempt, ended))

    def tidy(self, ledger: Ledger, attempt: Attempt) -> None:
        submission.tidy(self._connection, attempt)
        self.markers.withdraw(ledger, attempt.number)

    def tidy_unwatched(self) -> None:
        """A job that ended while no flow watched leaves its stage cached, and its secrets on the cluster."""
        for _, ledger, attempt in self.markers.announced():
            if not (self.is_live(attempt) or self.markers.needed_by_others(ledger, attempt.number)):
                submission.tidy(self._connection, attempt)

    def witnessed(self, attempt: Attempt) -> bool:
        """Whether this flow started it or saw it live, rather than found it ended."""
        return attempt.job.folder in self._witnessed

    def is_live(self, attempt: Attempt) -> bool:
        statuses = self._connection.scheduler.poll([attempt.job])[attempt.job.id]
        return any(status.state.live for status in statuses.values())

    def has_trained(self) -> bool:
        return any(map(is_checkpoint_name, self._connection.files.list(f"{self._run_dir}/checkpoints")))

    def preparing(self) -> bool:
        """Whether a job that prepares this run's data or packages is running."""
        return any(list(self._shared_running.values()))

    def preparing_on(self) -> set[str]:
        """The nodes that such jobs have taken, and will give back by themselves."""
        jobs = [each.job for _, ledger, each in self.markers.announced() if self.markers.is_shared(ledger)]
        polled = self._connection.scheduler.poll(jobs) if jobs else {}
        return self._shared_nodes.union(*(s.nodes for each in polled.values() for s in each.values()))

    def back_off(self, ledger: Ledger, number: int, ended: float) -> tuple[int, float]:
        """How much of the retry budget is used after this attempt, and what is left of the pause."""
        faults = ledger.fruitless_faults(number, self._retries)
        delay = min(300.0, 5 * self._cluster.poll_seconds[0] * 3 ** min(faults - 1, 10)) if faults else 0
        return faults, max(0.0, min(delay, ended + delay - time.time()))

    def pause(self, report: Report, seconds: float) -> None:
        end = time.monotonic() + seconds
        while (left := end - time.monotonic()) > 0:
            with suppress(Unreachable):
                self.raise_if_stopping()
            self.watcher.sleep(min(left, 5 * self._cluster.poll_seconds[0]))
            report.heartbeat()

    def halt(self, error: BaseException) -> None:
        """The run has failed: jobs that run are followed to their end, and no other starts."""
        self.halted_by = self.halted_by or error

    def raise_if_stopping(self) -> None:
        self.watcher.sleep(0)
        if self.markers.cancelled():
            raise Cancelled("The run was cancelled.")
        if self.halted_by:
            raise Cancelled("stopped, as the run has failed or is closed.")

    def _awaiting_nodes(
        self, report: Report, attempt: Attempt, statuses: dict[int, Status]
    ) -> dict[int, Status]:
        """A job that can't start for drained nodes keeps its place, in a run that is worth the wait."""
        lacking = next((status for status in statuses.values() if status.lacks_nodes), None)
        if not (lacking and attempt.records and (lacking.state.live or self.has_trained())):
            return statuses
        why = lacking.reason.partition("\n")[0]
        if attempt.job.folder not in self._alerted:
            self._alerted.add(attempt.job.folder)
            report.note(text := f"Job {attempt.job.id} waits: {why}")
            self.alert("waits for nodes", text)
        return {e: Status(State.WAITING, why) if each.lacks_nodes else each for e, each in statuses.items()}

    def _heed(self, ledger: Ledger, attempt: Attempt, statuses: dict[int, Status], tracker: Tracker) -> None:
        """Take note of a poll, and give the job up if the run no longer wants it."""
        live, shared = {s.state for s in statuses.values() if s.state.live}, self.markers.is_shared(ledger)
        if live:
            self._witnessed.add(attempt.job.folder)
        if State.WAITING not in live:
            self._gathered(attempt)
        if shared:
            self._shared_running[attempt.job.id] = State.RUNNING in live
            self._shared_nodes.update(*(status.nodes for status in statuses.values()))
        if self.markers.cancelled() or (self.halted_by and live == {State.WAITING}):
            if self.markers.needed_by_others(ledger, attempt.number):
                self.markers.withdraw(ledger, attempt.number)
                self.raise_if_stopping()
            tracker.request_stop(WITHDRAWN if shared else CANCELLED)

    def _gathered(self, attempt: Attempt) -> None:
        with suppress(ValueError):
            self._gathering.remove(attempt.job.folder)

    def _close(self, ledger: Ledger, attempt: Attempt, outcome: Outcome) -> Outcome:
        if outcome.fruitless_fault and attempt.records:
            outcome.final = ledger.fruitless_faults(attempt.number - 1, self._retries) >= self._retries
        entered = ledger.close(attempt, outcome)
        self.tidy(ledger, attempt)
        return entered

    def _interval(self, elapsed: float) -> float:
        """A twentieth of the job's age: quick for short jobs, and light on the scheduler for long ones."""
        shortest, longest = self._cluster.poll_seconds
        return min(longest, max(shortest, elapsed / 20))

    def patiently(self, report: Report, step: Callable[[], T]) -> T:
        """A failed poll never means that a job is gone, so keep asking for as long as it takes."""
        began, alerted = None, False
        while True:
            try:
                result = step()
            except Unreachable as error:
                if began is None:
                    began = time.monotonic()
                    report.note(f"{error} Jobs are left as they are, and the flow keeps trying.")
                if time.monotonic() - began > self.patience:
                    raise
                if time.monotonic() - began > _LONG_OUTAGE_SECONDS and not alerted:
                    alerted = True
                    self.alert("can't reach its cluster", f"{error}\nThe flow keeps trying.")
                self.watcher.sleep(self._interval(5 * (time.monotonic() - began)))
                continue
            if began is not None:
                report.note("The cluster answers again.")
            return result
