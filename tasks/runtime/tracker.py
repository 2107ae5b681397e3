"""Making sense of one attempt: its state from the scheduler's polls, and its events from its logs."""

import re
import time
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from blocks.cluster import Connection, FileInfo
from blocks.job import State, Status
from blocks.job_logs import LogReader, job_files, read_end
from jobs.contract.events import TAG, Event
from jobs.contract.failures import Cause, Failure
from jobs.contract.placement import AT_LIMIT
from jobs.contract.rounds import OVER
from tasks.reporting.progress import JobProgress
from tasks.reporting.report import Report
from tasks.runtime.failures import CANCELLED, Remains, failure_of, judge, reported_failure
from tasks.runtime.submission import STOP_MARKER, reason_in, stop
from tasks.runtime.work import Attempt, Ending, Observer, Outcome

_REPLAYED_BYTES = 8 << 20
_LOGS_A_POLL = 32
_STOP_AGAIN_SECONDS = 30
_LAST_BYTES, _LAST_LINES = 1 << 18, 80
_SLURMS_OWN = re.compile(r"srun: |slurmstepd\S*: error: +(\*\*\*|mpi/)")


class Tracker:
    def __init__(
        self,
        connection: Connection,
        attempt: Attempt,
        observer: Observer,
        report: Report,
        disk_lag: float,
        replayed_bytes: int = _REPLAYED_BYTES,
    ) -> None:
        self._replayed_bytes = replayed_bytes
        self._seen_live = False
        self._connection, self._attempt, self._observer, self._report = connection, attempt, observer, report
        self._disk_lag = disk_lag
        self._progress = JobProgress(attempt.job.id, report.progress)
        self._readers: dict[str, LogReader] = {}
        self._read_at: dict[str, float] = {}
        self._notes: set[str] = set()
        self._reported: defaultdict[int, list[Failure]] = defaultdict(list)
        self._endings: dict[int, Ending] = {}
        self._nodes: dict[int, tuple[str, ...]] = {}
        self._unexplained_since: dict[int, float] = {}
        self._started: float | None = None
        self._ended = 0.0
        self._round = 0
        self._stop_reason: Failure | None = None
        self._stopped_at = -float("inf")

    def update(self, statuses: dict[int, Status]) -> Outcome | None:
        """Take in a poll. Returns the outcome when every element has ended."""
        job = self._attempt.job
        # The state comes before the files: whatever an ended job wrote is then in the listing.
        listing = self._connection.files.list(job.folder)
        self._note_states(statuses)
        self._read_live_logs(listing)
        self._read_stop_marker(listing)
        self._judge_ended(statuses, listing)
        self._progress.update(statuses)
        if len(self._endings) == len(job.elements):
            if any(status.state is State.CANNOT_START for status in statuses.values()):
                self._connection.scheduler.cancel(job)
            return self._outcome(listing)
        self._decide_to_stop(statuses)
        # Again and again, since the flow that left the marker may have died before it could cancel.
        if self._stop_reason and time.monotonic() - self._stopped_at > _STOP_AGAIN_SECONDS:
            stop(self._connection, self._attempt, self._stop_reason)
            self._stopped_at = time.monotonic()
        return None

    def request_stop(self, why: Failure) -> None:
        self._stop_reason = self._stop_reason or why

    def _note_states(self, statuses: dict[int, Status]) -> None:
        self._nodes |= {element: status.nodes for element, status in statuses.items() if status.nodes}
        self._seen_live |= any(status.state.live for status in statuses.values())
        if starts := [status.started for status in statuses.values() if status.started]:
            self._started = min(*starts, self._started or starts[0])
        elif self._started is None and any(status.state is State.RUNNING for status in statuses.values()):
            self._started = time.time()
        self._ended = max((status.ended for status in statuses.values()), default=0.0)

    def _read_stop_marker(self, listing: Mapping[str, FileInfo]) -> None:
        if STOP_MARKER in listing and self._stop_reason is None:
            marker = self._connection.files.read(f"{self._attempt.job.folder}/{STOP_MARKER}")
            self._stop_reason = reason_in(marker) or CANCELLED

    def _decide_to_stop(self, statuses: dict[int, Status]) -> None:
        if self._stop_reason:
            return
        fatal = [
            each for each in self._endings.values() if isinstance(each, Failure) and not each.is_transient
        ]
        if fatal and self._attempt.records:
            self.request_stop(fatal[0])
        elif error := self._observer.tick(statuses):
            self.request_stop(failure_of(error))

    def _read_live_logs(self, listing: Mapping[str, FileInfo]) -> None:
        """Read only some logs, to keep a poll short: each element's first and last ranks, and the rest in
        turn.
        """
        behind = [
            (name not in (names[0], names[-1]), self._read_at.get(name, 0), element, name)
            for element, names in job_files(listing, "log").items()
            if element not in self._endings
            for name in names
            if listing[name].size > self._reader(name, listing).offset
        ]
        for _, _, element, name in sorted(behind)[:_LOGS_A_POLL]:
            self._read_at[name] = time.monotonic()
            self._read_log(element, self._readers[name])

    def _reader(self, name: str, listing: Mapping[str, FileInfo]) -> LogReader:
        if name not in self._readers:
            offset = max(0, listing[name].size - self._replayed_bytes)
            self._readers[name] = LogReader(
                self._connection.files, f"{self._attempt.job.folder}/{name}", offset
            )
        return self._readers[name]

    def _read_log(self, element: int, reader: LogReader, ended: bool = False) -> None:
        for line in reader.new_lines(ended):
            if line.strip() and TAG not in line:
                self._report.log(line)
            if event := self._observer.translate(line):
                self._handle(element, event, reader.path)

    def _handle(self, element: int, event: Event, log: str) -> None:
        if (number := event.get("round") or 0) > self._round:
            # The job has got over what it reported before.
            self._round, self._reported = number, defaultdict(list)
        if event["kind"] == "progress":
            self._progress.add(element, event)
        elif event["kind"] == "note" and (text := str(event.get("text", ""))) not in self._notes:
            # Each element of an array may say the same thing.
            self._notes.add(text)
            self._report.note(text)
        elif event["kind"] == "failure" and number == self._round:
            self._reported[element].append(reported_failure(event, log))
        self._observer.event(element, event)

    def _judge_ended(self, statuses: dict[int, Status], listing: Mapping[str, FileInfo]) -> None:
        ended = [e for e, status in statuses.items() if not status.state.live and e not in self._endings]
        if not ended:
            return
        folder = self._attempt.job.folder
        # After a stop at the time limit, a record is that of the job which has gone on since.
        recorded = self._recorded(ended) if self._attempt.records and AT_LIMIT not in listing else set()
        logs, exits = job_files(listing, "log"), job_files(listing, "exit")
        for element in ended:
            has_record = element in recorded
            # What the many finished elements of a large array printed isn't worth a round trip each.
            for name in logs.get(element, []) if not has_record or len(ended) <= _LOGS_A_POLL else ():
                self._read_log(element, self._reader(name, listing), ended=True)
            codes = {} if has_record else self._exit_codes(exits.get(element, []))
            failed_logs = [name.removesuffix("exit") + "log" for name, code in codes.items() if code]
            status = statuses[element]
            first = [
                f"{element}.{rank}.log" for rank, n in enumerate(status.nodes) if n == status.first_failed
            ]
            log = next(
                (name for name in first + failed_logs + logs.get(element, []) if name in listing), None
            )
            remains = Remains(
                status,
                needs_record=bool(self._attempt.records),
                has_record=has_record,
                stop=self._stop_reason,
                exit_codes=list(codes.values()),
                reported=self._reported[element],
                has_restarted=self._round > 0 and OVER in listing,
                log=f"{folder}/{log}" if log else "",
                last_words=partial(self._last_words, f"{folder}/{log}") if log else list,
            )
            self._accept(element, judge(remains))

    def _last_words(self, log: str) -> list[str]:
        # Redacted first, since a line that is cut may hold a part of a secret.
        lines = self._report.redact(read_end(self._connection.files, log, _LAST_BYTES)).splitlines()
        return [line for line in lines if TAG not in line and not _SLURMS_OWN.match(line)][-_LAST_LINES:]

    def _recorded(self, elements: list[int]) -> set[int]:
        files, folder = self._connection.files, self._attempt.records
        if len(files.stat_many([f"{folder}/{element}.json" for element in elements])) == len(elements):
            return set(elements)
        # A listing makes NFS forget that a file was missing.
        listed = files.list(folder)
        return {element for element in elements if f"{element}.json" in listed}

    def _exit_codes(self, names: list[str]) -> dict[str, int]:
        contents = {name: self._connection.files.read(f"{self._attempt.job.folder}/{name}") for name in names}
        return {name: int(text) for name, text in contents.items() if text and text.strip(b" -\n").isdigit()}

    def _accept(self, element: int, ending: Ending) -> None:
        # A network file system may show another node's last files late.
        if ending.cause in (Cause.LOST, Cause.NO_RECORD):
            since = self._unexplained_since.setdefault(element, time.monotonic())
            if time.monotonic() - since < self._disk_lag:
                return
        nodes, message = self._nodes.get(element, ()), self._report.redact(ending.message)
        ending = replace(ending, nodes=nodes, message=message)
        if isinstance(ending, Failure) and ending.kind != "cancelled":
            ending = self._observer.review(ending)
        self._endings[element] = ending

    def _outcome(self, listing: Mapping[str, FileInfo]) -> Outcome:
        endings = dict(sorted(self._endings.items()))
        progressed = self._observer.progressed() or any(ending.kind == "done" for ending in endings.values())
        outcome = Outcome(endings=endings, started=self._started, ended=time.time(), progressed=progressed)
        outcome.restarts = self._observer.restarts()
        if self._ended:
            outcome.ended = min(outcome.ended, self._ended)
        elif not self._seen_live and listing:
            # It ended with no flow watching, so its last write tells when.
            outcome.ended = min(outcome.ended, max(info.modified for info in listing.values()))
        return outcome
