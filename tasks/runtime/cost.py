"""When a run's own jobs had their nodes, and what that cost."""

import re
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from blocks.cluster import Files, Scheduler
from blocks.job import Status
from jobs.contract.errors import PretrainError
from tasks.reporting.state import RunState
from tasks.runtime.ledger import Ledger, read_whole
from tasks.runtime.work import Attempt, Outcome

_ALSO_ASIDE = ("convert", "evaluate", "export")
"""Their jobs also run beside training and by command, which enters no ledger in the run's state."""


@dataclass(frozen=True)
class Span:
    """One attempt, from when it had nodes. One that never had any has no length."""

    stage: str
    job: str
    submitted: float
    start: float
    end: float
    kind: str
    message: str
    nodes: int
    gpus: int


class Cost(NamedTuple):
    node_hours: float
    gpu_hours: float


def cost_of(spans: Sequence[Span]) -> Cost:
    return Cost(
        sum(span.nodes * (span.end - span.start) for span in spans) / 3600,
        sum(span.gpus * (span.end - span.start) for span in spans) / 3600,
    )


def enter_cost(state: RunState, spans: Sequence[Span]) -> None:
    """The cost of a sweep includes that of its runs."""
    own = cost_of(spans)
    state.node_hours = round(own.node_hours + sum(run.get("node_hours", 0) for run in state.runs), 4)
    state.gpu_hours = round(own.gpu_hours + sum(run.get("gpu_hours", 0) for run in state.runs), 4)


def spans_of(files: Files, state: RunState, scheduler: Scheduler | None = None) -> list[Span]:
    """Return the run's jobs, oldest first. Without a scheduler, one that has no outcome costs nothing yet."""
    return _spans(files, list(_own_attempts(files, state)), scheduler)


def spans_in(files: Files, ledger: Ledger, scheduler: Scheduler) -> list[Span]:
    return _spans(files, [("", attempt, outcome) for attempt, outcome in ledger.history()], scheduler)


def _spans(
    files: Files, attempts: list[tuple[str, Attempt, Outcome | None]], scheduler: Scheduler | None
) -> list[Span]:
    polled = {}
    if scheduler and (unended := [attempt.job for _, attempt, outcome in attempts if not outcome]):
        with suppress(PretrainError):
            polled = scheduler.poll(unended)
    spans = [
        _entered(stage, attempt, outcome)
        if outcome
        else _unentered(files, stage, attempt, list(polled.get(attempt.job.id, {}).values()))
        for stage, attempt, outcome in attempts
    ]
    return sorted(spans, key=lambda span: span.start)


def _entered(stage: str, attempt: Attempt, outcome: Outcome) -> Span:
    failure = outcome.failure if attempt.records else None
    nodes = {node for ending in outcome.endings.values() for node in ending.nodes}
    start = outcome.started or (attempt.submitted if nodes else outcome.ended)
    kind, message = (failure.kind, failure.message[:200]) if failure else ("done", "")
    end, gpus = max(start, outcome.ended), attempt.gpus * len(attempt.job.elements)
    return Span(stage, attempt.job.id, attempt.submitted, start, end, kind, message, len(nodes), gpus)


def _unentered(files: Files, stage: str, attempt: Attempt, statuses: list[Status]) -> Span:
    is_live = not statuses or any(status.state.live for status in statuses)
    end = time.time() if is_live else max(s.ended for s in statuses) or _last_write(files, attempt)
    nodes = {node for status in statuses for node in status.nodes}
    start = min((s.started for s in statuses if s.started), default=attempt.submitted if nodes else end)
    kind, gpus = "live" if is_live else "ended", attempt.gpus * len(attempt.job.elements)
    return Span(stage, attempt.job.id, attempt.submitted, start, max(start, end), kind, "", len(nodes), gpus)


def _last_write(files: Files, attempt: Attempt) -> float:
    return max((info.modified for info in files.list(attempt.job.folder).values()), default=attempt.submitted)


def _own_attempts(files: Files, state: RunState) -> Iterator[tuple[str, Attempt, Outcome | None]]:
    """Yield the run's attempts, in a fixed number of round trips.

    Data that another run prepared is left out.
    """
    stages = _ledgers(files, state)
    entries = {
        f"{folder}/{name}": stages[folder]
        for folder, names in (files.list_many(list(stages)) if stages else {}).items()
        for name in names
        if re.fullmatch(r"\d+\.json", name)
    }
    ends = {path: path.removesuffix("json") + "outcome.json" for path in entries}
    outcomes = read_whole(files, list(ends.values()), Outcome)
    followed = {job for stage in state.stages.values() for job in (*stage.jobs, *stage.earlier_jobs)}
    for path, attempt in read_whole(files, list(entries), Attempt).items():
        if path.startswith(f"{state.run_dir}/") or attempt.job.id in followed:
            yield entries[path], attempt, outcomes.get(ends[path])


def _ledgers(files: Files, state: RunState) -> dict[str, str]:
    """The stage of each."""
    listed = files.list_many([f"{state.run_dir}/{stage}" for stage in _ALSO_ASIDE])
    aside = {
        f"{folder}/{name}/ledger": folder.rpartition("/")[2]
        for folder, names in listed.items()
        for name, info in names.items()
        if info.is_folder
    }
    return aside | {folder: name for name, stage in state.stages.items() for folder in stage.ledgers}
