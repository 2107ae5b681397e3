"""One try of a job whose failures are findings, not reasons to stop."""

import time
from typing import TYPE_CHECKING

from blocks.job import JobSpec, State, Status
from jobs.contract.errors import PassingFault
from tasks.runtime.logs import job_files, read_end
from tasks.runtime.work import Attempt, Ending, Observer, Survey

if TYPE_CHECKING:
    from tasks.runtime.run import Run

_LOG_BYTES = 1 << 20


class _Deadlines(Observer):
    """Ends the job once every element that is left is overdue."""

    def __init__(self, deadline: float, start_within: float) -> None:
        self._deadline, self._start_within = deadline, start_within
        self._began = time.monotonic()
        self._running_since: dict[int, float] = {}

    def tick(self, statuses: dict[int, Status]) -> None:
        overdue = [
            self._overdue(element, status) for element, status in statuses.items() if status.state.live
        ]
        if overdue and all(overdue):
            raise PassingFault("it passed its deadline.", "deadline")

    def _overdue(self, element: int, status: Status) -> bool:
        now = time.monotonic()
        if status.state is State.WAITING:
            return now - self._began > self._start_within
        return now - self._running_since.setdefault(element, now) > self._deadline


def take_survey(run: "Run", job: JobSpec, folder: str, deadline: float, start_within: float) -> Survey:
    ledger = run.ledger(f"{folder}/ledger")
    attempt = ledger.latest() or run.attempts.start(ledger, run.prepare(job, ledger), 1, records="")
    outcome = ledger.outcome(attempt)
    run.count(ledger, attempt)
    outcome = outcome or run.attempts.follow(ledger, attempt, _Deadlines(deadline, start_within))
    if outcome.failure:
        run.attempts.raise_if_cancelled()
    logs = _logs(run, attempt)
    endings = {
        element: _not_started(ending) if ending.cause == "deadline" and element not in logs else ending
        for element, ending in outcome.endings.items()
    }
    return Survey(endings, {element: logs.get(element, "") for element in endings}, attempt.job.folder)


def _logs(run: "Run", attempt: Attempt) -> dict[int, str]:
    folder = attempt.job.folder
    return {
        element: run.report.redact(
            "".join(read_end(run.files, f"{folder}/{name}", _LOG_BYTES) for name in names)
        )
        for element, names in job_files(run.files.list(folder), "log").items()
    }


def _not_started(ending: Ending) -> Ending:
    return ending.model_copy(update={"cause": "not_started", "message": "didn't start in time."})
