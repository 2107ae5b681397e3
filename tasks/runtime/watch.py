"""Following one attempt: its state from the scheduler, and its events from its logs."""

import time
from collections import defaultdict
from collections.abc import Mapping

from blocks.cluster import Connection, FileInfo, Unreachable
from blocks.job import State, Status
from jobs.contract.errors import PretrainError
from jobs.contract.events import TAG, Event
from tasks.reporting.report import Report
from tasks.runtime.failures import Remains, ending_of, judge
from tasks.runtime.logs import LogReader, job_files
from tasks.runtime.progress import JobProgress
from tasks.runtime.submission import STOP_MARKER, stop
from tasks.runtime.work import Attempt, Ending, Observer, Outcome

_REPLAYED_BYTES = 8 << 20
_LOGS_A_POLL = 32
_STOP_AGAIN_SECONDS = 30


class Watch:
    def __init__(
        self, connection: Connection, attempt: Attempt, observer: Observer, report: Report, disk_lag: float
    ) -> None:
        self.seen_live = False
        self._connection, self._attempt, self._observer, self._report = connection, attempt, observer, report
        self._disk_lag = disk_lag
        self._progress = JobProgress(attempt.job.id, report.progress)
        self._readers: dict[str, LogReader] = {}
        self._reported: defaultdict[int, list[Ending]] = defaultdict(list)
        self._endings: dict[int, Ending] = {}
        self._nodes: dict[int, tuple[str, ...]] = {}
        self._unexplained_since: dict[int, float] = {}
        self._started: float | None = None
        self._stop_reason: Ending | None = None
        self._stopped_at = -float("inf")

    def poll(self) -> Outcome | None:
        """Look once. Returns the outcome when every element has ended."""
        job = self._attempt.job
        # The state comes before the files: whatever an ended job wrote is then in the listing.
        statuses = self._connection.scheduler.poll([job])[job.id]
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

    def request_stop(self, why: Ending) -> None:
        self._stop_reason = self._stop_reason or why

    def _note_states(self, statuses: dict[int, Status]) -> None:
        self._nodes |= {element: status.nodes for element, status in statuses.items() if status.nodes}
        self.seen_live |= any(status.state.live for status in statuses.values())
        if self._started is None and any(status.state is State.RUNNING for status in statuses.values()):
            self._started = time.time()

    def _read_stop_marker(self, listing: Mapping[str, FileInfo]) -> None:
        if STOP_MARKER in listing and self._stop_reason is None:
            marker = self._connection.files.read(f"{self._attempt.job.folder}/{STOP_MARKER}")
            self._stop_reason = Ending.model_validate_json(marker) if marker else None

    def _decide_to_stop(self, statuses: dict[int, Status]) -> None:
        if self._stop_reason:
            return
        fatal = [ending for ending in self._endings.values() if ending.kind in ("mistake", "cancelled")]
        if fatal and self._attempt.records:
            self.request_stop(fatal[0])
            return
        try:
            self._observer.tick(statuses)
        except Unreachable:
            raise
        except PretrainError as error:
            self.request_stop(ending_of(error))

    def _read_live_logs(self, listing: Mapping[str, FileInfo]) -> None:
        """Those furthest behind, so that a poll of a large array stays short."""
        behind = [
            (listing[name].size - self._reader(name, listing).offset, element, name)
            for element, names in job_files(listing, "log").items()
            if element not in self._endings
            for name in names
        ]
        for unread, element, name in sorted(behind, reverse=True)[:_LOGS_A_POLL]:
            if unread > 0:
                self._read_log(element, self._readers[name])

    def _reader(self, name: str, listing: Mapping[str, FileInfo]) -> LogReader:
        if name not in self._readers:
            offset = max(0, listing[name].size - _REPLAYED_BYTES)
            self._readers[name] = LogReader(
                self._connection.files, f"{self._attempt.job.folder}/{name}", offset
            )
        return self._readers[name]

    def _read_log(self, element: int, reader: LogReader, ended: bool = False) -> None:
        for raw in reader.new_lines(ended):
            line = self._report.redact(raw)
            if line.strip() and TAG not in line:
                self._report.log(line)
            if event := self._observer.translate(line):
                self._handle(element, event, reader.path)

    def _handle(self, element: int, event: Event, log: str) -> None:
        if event["kind"] == "progress":
            self._progress.add(element, event)
        elif event["kind"] == "note":
            self._report.note(str(event.get("text", "")))
        elif event["kind"] == "failure":
            cause, message = str(event.get("cause", "error")), f"failed: {event.get('message')}"
            ending = Ending(kind="fault" if event.get("passing") else "mistake", cause=cause, message=message)
            self._reported[element].append(ending.model_copy(update={"log": log}))
        self._observer.event(element, event)

    def _judge_ended(self, statuses: dict[int, Status], listing: Mapping[str, FileInfo]) -> None:
        ended = [e for e, status in statuses.items() if not status.state.live and e not in self._endings]
        if not ended:
            return
        files, folder = self._connection.files, self._attempt.job.folder
        records = files.list(self._attempt.records) if self._attempt.records else {}
        logs, exits = job_files(listing, "log"), job_files(listing, "exit")
        for element in ended:
            for name in logs.get(element, []):
                self._read_log(element, self._reader(name, listing), ended=True)
            has_record = f"{element}.json" in records
            codes = {} if has_record else self._exit_codes(exits.get(element, []))
            failed_logs = [name.removesuffix("exit") + "log" for name, code in codes.items() if code]
            log = next((name for name in failed_logs + logs.get(element, []) if name in listing), None)
            remains = Remains(
                statuses[element],
                needs_record=bool(self._attempt.records),
                has_record=has_record,
                stop=self._stop_reason,
                exit_codes=list(codes.values()),
                reported=self._reported[element],
                log=f"{folder}/{log}" if log else "",
            )
            self._accept(element, judge(remains))

    def _exit_codes(self, names: list[str]) -> dict[str, int]:
        contents = {name: self._connection.files.read(f"{self._attempt.job.folder}/{name}") for name in names}
        return {name: int(text) for name, text in contents.items() if text and text.strip(b" -\n").isdigit()}

    def _accept(self, element: int, ending: Ending) -> None:
        # A network file system may show another node's last files late.
        if ending.cause in ("lost", "no_record"):
            since = self._unexplained_since.setdefault(element, time.monotonic())
            if time.monotonic() - since < self._disk_lag:
                return
        self._endings[element] = ending.model_copy(update={"nodes": self._nodes.get(element, ())})

    def _outcome(self, listing: Mapping[str, FileInfo]) -> Outcome:
        endings = dict(sorted(self._endings.items()))
        progressed = self._observer.progressed() or any(ending.kind == "done" for ending in endings.values())
        outcome = Outcome(endings=endings, started=self._started, ended=time.time(), progressed=progressed)
        if not self.seen_live and listing:
            # It ended with no flow watching, so its last write tells when.
            outcome.ended = min(outcome.ended, max(info.modified for info in listing.values()))
        return outcome
