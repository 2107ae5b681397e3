"""A stage's logs, for people to read or follow."""

import time
from collections.abc import Iterator
from contextlib import suppress

from blocks.cluster import Connection, Unreachable
from blocks.job_logs import LogReader, job_files
from blocks.settings import ClusterSettings
from jobs.contract.errors import Mistake
from jobs.contract.events import TAG, parse_event
from jobs.contract.suggest import did_you_mean
from tasks.reporting.redaction import Redactor
from tasks.reporting.state import RunState
from tasks.runs.control import current_state
from tasks.runtime.ledger import Ledger
from tasks.runtime.work import Attempt


def stage_log(
    cluster: ClusterSettings,
    connection: Connection,
    run_dir: str,
    stage: str | None,
    follow: bool,
    redact: Redactor,
) -> Iterator[str]:
    """The lines of the stage's latest attempt, and with `follow` of all that come after it."""
    state = current_state(connection, run_dir)
    if stage and stage not in state.stages:
        known = list(state.stages)
        raise Mistake(f'--stage: "{stage}" is not one of {", ".join(known)}.{did_you_mean(stage, known)}')
    name = stage or next((name for name in reversed(state.stages) if _has_jobs(state, name)), "")
    if not (name and (state.stages[name].ledgers or (follow and state.status == "running"))):
        raise Mistake(f'Run "{state.name}" has run no {name + " " if name else ""}job yet.')
    lines = _Lines(connection, redact)
    while follow and state.status == "running" and state.stages[name].status in ("pending", "running"):
        with suppress(Unreachable):
            yield from lines.new(state.stages[name].ledgers, ended=False)
            time.sleep(max(0.5, 3 * cluster.poll_seconds[0]))
            state = current_state(connection, run_dir)
            continue
        time.sleep(cluster.poll_seconds[1])
    yield from lines.new(state.stages[name].ledgers, ended=True)


def _has_jobs(state: RunState, name: str) -> bool:
    stage = state.stages[name]
    return bool(stage.ledgers) and stage.status != "pending"


class _Lines:
    def __init__(self, connection: Connection, redact: Redactor) -> None:
        self._files, self._redact = connection.files, redact
        self._attempt: Attempt | None = None
        self._readers: dict[str, LogReader] = {}
        self._heading = ""

    def new(self, ledgers: list[str], ended: bool) -> Iterator[str]:
        latest = Ledger(self._files, ledgers[-1]).latest() if ledgers else None
        if self._attempt and latest and latest != self._attempt:
            yield from self._read(self._attempt, ended=True)
        self._attempt = latest or self._attempt
        if self._attempt:
            yield from self._read(self._attempt, ended)

    def _read(self, attempt: Attempt, ended: bool) -> Iterator[str]:
        for names in job_files(self._files.list(attempt.job.folder), "log").values():
            for path in (f"{attempt.job.folder}/{name}" for name in names):
                for line in self._readers.setdefault(path, LogReader(self._files, path)).new_lines(ended):
                    if self._heading != path:
                        self._heading = path
                        yield f"==> job {attempt.job.id}: {path} <=="
                    yield self._redact(_readable(line))


def _readable(line: str) -> str:
    if (event := parse_event(line)) is None:
        return line
    fields = (f"{k}={v:.6g}" if isinstance(v, float) else f"{k}={v}" for k, v in event.items() if k != "kind")
    return f"{line.partition(TAG)[0]}[{event['kind']}] {' '.join(fields)}"
