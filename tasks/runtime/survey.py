"""One try of a job whose failures are findings, not reasons to stop."""

import time
from dataclasses import replace

from blocks.cluster import Files
from blocks.job import JobSpec, State, Status
from blocks.job_logs import job_files, read_end
from jobs.contract.errors import TransientError
from jobs.contract.failures import Cause
from tasks.runtime.context import Context
from tasks.runtime.dispatcher import Dispatcher
from tasks.runtime.packages import prepare
from tasks.runtime.work import Attempt, Ending, Observer, Survey

_LOG_BYTES = 1 << 20


class _Deadlines(Observer):
    """Ends the job once every element that is left is overdue."""

    def __init__(self, dispatcher: Dispatcher, deadline: float, start_within: float) -> None:
        self._dispatcher, self._deadline, self._start_within = dispatcher, deadline, start_within
        self._began = time.monotonic()
        self._running_since: dict[int, float] = {}

    def tick(self, statuses: dict[int, Status]) -> TransientError | None:
        if self._dispatcher.preparing():
            # The run's own data jobs may have the nodes, or its place in the queue.
            self._began = time.monotonic()
        overdue = [
            self._overdue(element, status) for element, status in statuses.items() if status.state.live
        ]
        return TransientError("it passed its deadline.", Cause.DEADLINE) if overdue and all(overdue) else None

    def _overdue(self, element: int, status: Status) -> bool:
        now = time.monotonic()
        if status.state is State.WAITING:
            return now - self._began > self._start_within
        return now - self._running_since.setdefault(element, now) > self._deadline


def take_survey(ctx: Context, job: JobSpec, folder: str, deadline: float, start_within: float) -> Survey:
    dispatcher, ledger = ctx.run.dispatcher, ctx.run.ledger(f"{folder}/ledger")
    number, attempt, outcome = ledger.head()
    if attempt is None:
        attempt, outcome = (
            dispatcher.start(ctx.report, ledger, prepare(ctx, job, ledger), number + 1, ""),
            None,
        )
    ctx.report.ledger(ledger.folder, [attempt.job.id])
    if outcome is None:
        dispatcher.release(ctx.report, ledger, attempt)
        outcome = dispatcher.follow(
            ctx.report, ledger, attempt, _Deadlines(dispatcher, deadline, start_within)
        )
    if outcome.failure:
        dispatcher.raise_if_stopping()
    logs = {e: ctx.report.redact.before_parsing(log) for e, log in _logs(ctx.run.files, attempt).items()}
    endings = {
        element: _not_started(ending) if ending.cause == Cause.DEADLINE and element not in logs else ending
        for element, ending in outcome.endings.items()
    }
    return Survey(endings, {element: logs.get(element, "") for element in endings}, attempt.job.folder)


def _logs(files: Files, attempt: Attempt) -> dict[int, str]:
    folder = attempt.job.folder
    return {
        element: "".join(read_end(files, f"{folder}/{name}", _LOG_BYTES) for name in names)
        for element, names in job_files(files.list(folder), "log").items()
    }


def _not_started(ending: Ending) -> Ending:
    return replace(ending, cause=Cause.NOT_STARTED, message="didn't start in time.")
