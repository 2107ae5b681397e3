"""What a controller does to stay alive and alone: it keeps jobs in the queue behind its own."""

import threading
import time
import uuid
from contextlib import suppress
from dataclasses import dataclass, field, replace

from blocks.job import State
from blocks.settings import ClusterSettings
from jobs.contract.errors import PretrainError
from tasks.runs.controller import ENDED, HOLDER, STARTS, Carried, Controller, Order
from tasks.runtime import submission

_STANDBYS = 2
"""The second covers the seconds in which the first has started, and hasn't yet queued another."""
_ROOM_FOR_BOTH = 4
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
                self.controller.mark(HOLDER, self.token)
                self.tend()
                return True
            time.sleep(2 * self.cluster.poll_seconds[0])
        return False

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
            for attempt in chain:
                submission.release(controller.connection, attempt)
            while (
                self.cluster.queues_behind
                and 0 < len(chain) <= self._standbys()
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

    def _standbys(self) -> int:
        many = replace(self.order.job, elements=tuple(range(_ROOM_FOR_BOTH)))
        return _STANDBYS if self.controller.connection.scheduler.room(many) >= _ROOM_FOR_BOTH else 1
