"""A stage's logs, for people to read or follow."""

import time
from collections import defaultdict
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
from tasks.runs.controller import controllers, on_duty
from tasks.runs.status import current_state
from tasks.runtime.ledger import Ledger
from tasks.runtime.work import Attempt

CONTROLLER = "controller"
_UNFINISHED = ("pending", "running")


def stage_log(
    cluster: ClusterSettings,
    connection: Connection,
    run_dir: str,
    stage: str | None,
    follow: bool,
    redact: Redactor,
) -> Iterator[str]:
    """The lines of the stage's latest attempt, and with `follow` of all that come after it.

    With no stage, it is the one that matters, and `follow` goes on from stage to stage until the run ends.
    """
    state = current_state(connection, run_dir)
    if stage == CONTROLLER and stage not in state.stages:
        yield from controller_log(cluster, connection, run_dir, follow, redact)
        return
    if stage and stage not in state.stages:
        known = [*state.stages, CONTROLLER]
        raise Mistake(f'--stage: "{stage}" is not one of {", ".join(known)}.{did_you_mean(stage, known)}')
    name = stage or _that_matters(state)
    if not (_ledgers(state, name) or (follow and state.status == "running")):
        raise Mistake(f'Run "{state.name}" has run no {name + " " if name else ""}job yet.')
    by_stage: defaultdict[str, _Lines] = defaultdict(lambda: _Lines(connection, redact))
    while follow and state.status == "running" and (not stage or state.stages[stage].status in _UNFINISHED):
        with suppress(Unreachable):
            if (newer := stage or _that_matters(state)) != name:
                yield from by_stage[name].new(_ledgers(state, name), ended=True)
                name = newer
            yield from by_stage[name].new(_ledgers(state, name), ended=False)
            time.sleep(max(0.5, 3 * cluster.poll_seconds[0]))
            state = current_state(connection, run_dir)
            continue
        time.sleep(cluster.poll_seconds[1])
    for last in dict.fromkeys([name, stage or _that_matters(state)]):
        yield from by_stage[last].new(_ledgers(state, last), ended=True)


def controller_log(
    cluster: ClusterSettings,
    connection: Connection,
    run_dir: str,
    follow: bool,
    redact: Redactor,
    tail: int = 0,
) -> Iterator[str]:
    """What the controller says of the run, in all of its jobs. With `tail`, from so many bytes back."""
    if not controllers(connection, run_dir):
        raise Mistake("The run has had no controller. `pretrain --detach` starts one.")
    readers: dict[str, LogReader] = {}
    is_first = True
    while True:
        with suppress(Unreachable):
            goes_on = follow and on_duty(connection, run_dir)
            attempts = [
                each for boss in controllers(connection, run_dir)[-1:] for each in boss.ledger.attempts()
            ]
            logs = connection.files.stat_many([f"{attempt.job.folder}/0.log" for attempt in attempts])
            for path, info in sorted(logs.items()):
                skipped = info.size - (tail if path == max(logs) else 0) if tail and is_first else 0
                reader = readers.setdefault(path, LogReader(connection.files, path, max(0, skipped)))
                yield from map(redact, reader.new_lines() if info.size > reader.offset else ())
            if not goes_on:
                return
            is_first = False
        time.sleep(max(0.5, 3 * cluster.poll_seconds[0]))


def _that_matters(state: RunState) -> str:
    """The stage that failed, or else the one that is running, or else the last that ran a job."""
    ranks = {"failed": 3, "running": 2, "cancelled": 2}
    having = [name for name, stage in state.stages.items() if stage.ledgers and stage.status != "pending"]
    return max(
        reversed(having),
        key=lambda name: (rank := ranks.get(state.stages[name].status, 0), bool(rank) and name == "train"),
        default="",
    )


def _ledgers(state: RunState, name: str) -> list[str]:
    return state.stages[name].ledgers if name else []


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
        elif not self._attempt and latest and not job_files(self._files.list(latest.job.folder), "log"):
            # It still waits, so the one before tells why there is another.
            before = Ledger(self._files, ledgers[-1]).attempt(latest.number - 1)
            yield from self._read(before, ended=True) if before else ()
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
    # The range of a moment that a calendar has.
    if isinstance(when := event.get("time"), float) and 0 < when < 2**33:
        event["time"] = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(when))
    fields = (f"{k}={v:.6g}" if isinstance(v, float) else f"{k}={v}" for k, v in event.items() if k != "kind")
    return f"{line.partition(TAG)[0]}[{event['kind']}] {' '.join(fields)}"
