"""One poll of the scheduler for all of a run's jobs, whichever stages and threads follow them."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from blocks.cluster import Scheduler
from blocks.job import JobRef, Status


class Detached(BaseException):
    """The flow is ending, and leaves its jobs as they are."""


class Watcher:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._polled = threading.Condition()
        self._jobs: list[JobRef] = []
        self._latest: dict[str, dict[int, Status]] = {}
        self._detached = threading.Event()

    @contextmanager
    def watching(self, job: JobRef) -> Iterator[None]:
        with self._polled:
            self._jobs.append(job)
        try:
            yield
        finally:
            with self._polled:
                self._jobs.remove(job)

    def next_poll(self, job: JobRef, within: float) -> dict[int, Status]:
        """The job's statuses in the next poll, which whoever runs out of patience first makes for all."""
        with self._polled:
            before = self._latest
            self._polled.wait_for(lambda: self._latest is not before or self._detached.is_set(), within)
            self.sleep(0)
            if self._latest is before:
                self._latest = dict(self._scheduler.poll(list({j.id: j for j in self._jobs}.values())))
                self._polled.notify_all()
            return self._latest[job.id]

    def sleep(self, seconds: float) -> None:
        if self._detached.wait(seconds):
            raise Detached

    def detach(self) -> None:
        """Wake every thread that waits, since nothing else interrupts those."""
        self._detached.set()
        with self._polled:
            self._polled.notify_all()
