"""What a controller does to stay alive and alone: it keeps jobs in the queue behind its own."""

import threading
import time
import uuid
from contextlib import suppress
from dataclasses import dataclass, field, replace

from blocks.cluster import Unreachable
from blocks.job import State
from blocks.settings import ClusterSettings
from jobs.contract.errors import Mistake, PretrainError
from tasks.runs.controller import ENDED, HOLDER, STARTS, Carried, Controller, Order
from tasks.runtime import submission
from tasks.runtime.work import Attempt

_STANDBYS = 2
"""The second covers the seconds in which the first has started, and hasn't yet queued another."""
_ROOM_FOR_ONE, _ROOM_FOR_BOTH = 2, 4
_TEND_SECONDS = 60


@dataclass(frozen=True)
class Keeper:
    controller: Controller
    cluster: ClusterSettings
    order: Order
    carried: Carried
    job_folder: str
    """Of the job that this process runs in."""
    token: str = field(default_factory=lambda: uuid.uuid4().hex)
    ending: threading.Event = field(default_factory=threading.Event)

    def take_over(self) -> bool:
        """Wait until the jobs before this one have ended. False if the controller is no longer wanted."""
        while not self.controller.has(ENDED):
            first = next((job for job in self.controller.jobs() if job.status.state is State.RUNNING), None)
            if first is None or first.attempt.job.folder >= self.job_folder:
                if not self.controller.has(HOLDER):
                    self._prove_that_it_can_submit()
                self.controller.mark(HOLDER, self.token)
                self.tend()
                return True
            time.sleep(2 * self.cluster.poll_seconds[0])
        return False

    def _prove_that_it_can_submit(self) -> None:
        """At the first start, while someone waits to hear. Some sites' compute nodes may submit no job."""
        try:
            with suppress(Unreachable):
                self._queue_standbys([job.attempt for job in self.controller.live_jobs()])
        except Mistake as error:
            raise Mistake(
                f"The controller can't submit a job from where it runs: {error}\n"
                "Set controller.place to login."
            ) from error

    def guard(self) -> bool:
        """Returns once this process must leave: True if it was replaced, and False if dismissed."""
        tended = time.monotonic()
        while True:
            time.sleep(max(0.5, self.cluster.poll_seconds[0]))
            with suppress(PretrainError):
                if self.controller.text(HOLDER) not in (self.token, ""):
                    return True
                if self.controller.has(ENDED):
                    return False
                if time.monotonic() - tended > _TEND_SECONDS:
                    tended = time.monotonic()
                    self.controller.connection.files.remove(f"{self.controller.folder}/{STARTS}")
                    self.tend()

    def tend(self) -> None:
        """Tidy up after the jobs that have ended, and queue as many as are missing."""
        controller, jobs = self.controller, self.controller.jobs()
        for job in jobs:
            if not job.status.state.live and job.attempt.job.folder != self.job_folder:
                controller.close(job)
        chain = [job.attempt for job in jobs if job.status.state.live]
        # A site's limit on jobs may refuse them, and the run's own jobs come first.
        with suppress(PretrainError):
            self._queue_standbys(chain)

    def _queue_standbys(self, chain: list[Attempt]) -> None:
        controller = self.controller
        for attempt in chain:
            submission.release(controller.connection, attempt)
        while (
            self.cluster.queues_behind
            and chain
            and self._has_room(len(chain) - 1)
            and not controller.has(ENDED)
        ):
            chain.append(controller.submit(self.order, self.carried, after=chain[-1].job))
            submission.release(controller.connection, chain[-1])

    def end(self, error: str = "") -> None:
        """Leave nothing behind. On Kubernetes that ends this process too."""
        controller = self.controller
        controller.dismiss(error, but=self.job_folder)
        controller.clear(self.cluster.poll_seconds[0], but=self.job_folder)
        for attempt in controller.ledger.attempts():
            if attempt.job.folder == self.job_folder:
                controller.connection.scheduler.clean_up(attempt.job)

    def _has_room(self, standbys: int) -> bool:
        """For one more. Under a site's limit on jobs, it must leave a place for the run's own."""
        if standbys >= _STANDBYS:
            return False
        wanted = _ROOM_FOR_BOTH if standbys else _ROOM_FOR_ONE
        return (
            self.controller.connection.scheduler.room(replace(self.order.job, elements=tuple(range(wanted))))
            >= wanted
        )
