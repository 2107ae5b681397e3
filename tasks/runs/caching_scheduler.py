"""A scheduler that keeps what it has said of a job, for whoever ends that job with no flow following it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from blocks.cluster import Scheduler
from blocks.job import JobRef, Status


class CachingScheduler:
    """A job that is cancelled may take its nodes and its start with it, as a deleted pod does."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._said: dict[tuple[str, int], Status] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._scheduler, name)

    def poll(self, jobs: Sequence[JobRef]) -> dict[str, dict[int, Status]]:
        return {
            job: {element: self._completed((job, element), status) for element, status in statuses.items()}
            for job, statuses in self._scheduler.poll(jobs).items()
        }

    def _completed(self, key: tuple[str, int], status: Status) -> Status:
        before = self._said.get(key, status)
        whole = replace(status, nodes=status.nodes or before.nodes, started=status.started or before.started)
        self._said[key] = whole
        return whole
