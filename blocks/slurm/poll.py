"""Where jobs stand: from squeue, then sacct for those it has forgotten, then Slurm's words in their logs."""

import json
import re
import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property

from blocks.cluster import FileInfo, Files
from blocks.job import JobRef, State, Status
from blocks.shell_files import ShellFiles
from blocks.slurm import parse
from blocks.slurm.commands import Commands
from blocks.slurm.nodes import NodeRow, node_rows
from blocks.slurm.options import slurm_log
from blocks.slurm.parse import Row
from blocks.slurm.waiting import Waiting

GROUPS_FILE = "groups.json"
"""Each element's nodes, for a job whose elements share one allocation."""
_TAIL_BYTES = 8192
_ELEMENTS_AT_ONCE = 4096
"""Whose logs' ends are fetched together, and so are in memory together."""

_FAILED_LAUNCH = re.compile(r"Prolog (error|fail)|env setup|batch job complete failure", re.IGNORECASE)
"""The reasons that Slurm gives when it drains a node on which a job couldn't begin."""
_MAY_CHANGE = (State.WAITING, State.RUNNING, State.GONE, State.CANNOT_START)

_Rows = dict[tuple[str, str], dict[int | None, Row]]
_HOST_LOST = "host-lost"
"""The note of a job that was cancelled because its batch host is gone."""


class Poller:
    """A poll is at most one squeue, one sacct and one sinfo, however many jobs and elements it covers."""

    def __init__(self, commands: Commands) -> None:
        self._commands, self._files = commands, ShellFiles(commands.shell.exchange)
        self._lock = threading.Lock()
        self._waiting = Waiting()
        self._ended: dict[tuple[str, int], Status] = {}

    def poll(self, jobs: Sequence[JobRef]) -> dict[str, dict[int, Status]]:
        with self._lock:
            return self._poll(jobs) if jobs else {}

    def _poll(self, jobs: Sequence[JobRef]) -> dict[str, dict[int, Status]]:
        rows = self._queue(jobs)
        if forgotten := [job for job in jobs if self._is_partly_unknown(job, rows)]:
            for row in self._accounted(forgotten):
                rows.setdefault((row.job_id, row.name), {}).setdefault(row.index, row)
        nodes = cache(lambda: node_rows(self._commands))
        for job in jobs:
            if len(job.elements) == 1 and (own := rows.get((job.id, job.name), {}).get(None)):
                self._end_if_headless(job, own, nodes)
        # By name too, because Slurm gives out an id again after it has wrapped or lost its state.
        return {job.id: self._statuses(job, rows.get((job.id, job.name), {}), nodes) for job in jobs}

    def _end_if_headless(self, job: JobRef, row: Row, nodes: Callable[[], list[NodeRow]]) -> None:
        """With --no-kill, a job whose batch host has left it holds its other nodes, and can never end."""
        host, held = row.batch_host, parse.expand(row.nodes)
        has_left = row.state == "RUNNING" and host and held and host not in held
        # Where batch scripts run on a front end, that is no node at all.
        if has_left and any(node.name == host for node in nodes()):
            self._files.write_many({f"{job.folder}/{_HOST_LOST}": host.encode()})
            self._commands.attempt("scancel", job.id)

    def _queue(self, jobs: Sequence[JobRef]) -> _Rows:
        columns = ",".join(f"{column}:|" for column in parse.SQUEUE_COLUMNS.split())
        ids = ",".join(job.id for job in jobs)
        lines = self._commands.rows(
            *(parse.UNIX_TIMES, "squeue", "--noheader", "--all", "--array", "--states=all"),
            *(f"--jobs={ids}", f"--Format={columns}"),
            empty_if="Invalid job id",
        )
        rows: _Rows = {}
        for row in parse.queue_rows(lines):
            rows.setdefault((row.job_id, row.name), {})[row.index] = row
        return rows

    def _is_partly_unknown(self, job: JobRef, rows: _Rows) -> bool:
        known = rows.get((job.id, job.name), {})
        return None not in known and any(
            index not in known and (job.folder, element) not in self._ended
            for index, element in enumerate(job.elements)
        )

    def _accounted(self, jobs: Sequence[JobRef]) -> list[Row]:
        lines = self._commands.optional_rows(
            *("env", "SLURM_BITSTR_LEN=0", parse.UNIX_TIMES),
            *("sacct", "--noheader", "--parsable2", "--allocations"),
            *(f"--jobs={','.join(job.id for job in jobs)}", f"--format={parse.SACCT_COLUMNS}"),
        )
        # The controller has forgotten these, so a record that says otherwise is behind.
        return [row for row in parse.accounting_rows(lines) if row.ended]

    def _statuses(
        self, job: JobRef, rows: dict[int | None, Row], nodes: Callable[[], list[NodeRow]]
    ) -> dict[int, Status]:
        folder = _Folder(self._files, job.folder)
        groups = folder.groups() if len(job.elements) > 1 and (None in rows or not rows) else {}
        # Most rows of a large array differ in their index and times alone.
        judge = cache(lambda row: self._told(row, nodes))
        statuses, looks = {}, []
        for index, element in enumerate(job.elements):
            if ended := self._ended.get((job.folder, element)):
                statuses[element] = ended
            else:
                row = rows.get(None) or rows.get(index)
                told = judge(row and replace(row, index=None, start="", end=""))
                times = parse.times_of(row) if row else (0.0, 0.0)
                looks.append(_Look(element, index, told, groups.get(element), *times))
        for start in range(0, len(looks), _ELEMENTS_AT_ONCE):
            folder.fetch(batch := looks[start : start + _ELEMENTS_AT_ONCE])
            for look in batch:
                status = folder.status(look, has_siblings=bool(rows))
                status = statuses[look.element] = replace(status, started=look.started, ended=look.ended)
                if status.state not in _MAY_CHANGE or folder.left_no_doubt(look):
                    self._ended[job.folder, look.element] = status
        return {element: statuses[element] for element in job.elements}

    def _told(self, row: Row | None, nodes: Callable[[], list[NodeRow]]) -> Status:
        if row is None:
            return Status(State.GONE)
        if row.state == "PENDING":
            return self._waiting.status(row, nodes)
        told = parse.status_of(row)
        if told.nodes and told.state in (State.CANCELLED, State.CANNOT_START):
            return _node_failure(told, nodes()) or told
        return told


def _node_failure(told: Status, fleet: list[NodeRow]) -> Status | None:
    """Slurm cancels a job whose Prolog fails, and can't launch one whose first node dies."""
    for node in fleet:
        died = node.name == told.first_failed and node.state == "down"
        if node.name in told.nodes and (died or _FAILED_LAUNCH.search(node.reason)):
            why = f"{node.name} is {node.state} ({node.reason})."
            return Status(State.NODE_FAILED, why, told.nodes, first_failed=node.name)
    return None


@dataclass(frozen=True)
class _Look:
    """An element, and Slurm's word on it."""

    element: int
    index: int
    told: Status
    group: tuple[str, ...] | None
    """Its nodes, if it is a step of a shared allocation."""
    started: float
    ended: float

    @property
    def log(self) -> str:
        return f"{self.element}.log"

    @property
    def slurm_log(self) -> str:
        return slurm_log("", 0 if self.group else self.index).lstrip("/")

    @property
    def needs_files(self) -> bool:
        if self.group:
            return self.told.state is not State.WAITING
        return self.told.state is State.GONE or bool(self.told.exit_code)


class _Folder:
    """What a job's files add to Slurm's word."""

    def __init__(self, files: ShellFiles, path: str) -> None:
        self._files, self._path = files, path
        self._codes: dict[int, int] = {}
        self._tails: dict[str, bytes] = {}

    def groups(self) -> dict[int, tuple[str, ...]]:
        """Return each element's nodes.

        If that file is lost, each element has the state of the whole allocation.
        """
        with suppress(ValueError):
            for content in self._files.read_many([f"{self._path}/{GROUPS_FILE}"]).values():
                return {int(element): tuple(nodes) for element, nodes in json.loads(content).items()}
        return {}

    def fetch(self, looks: Sequence[_Look]) -> None:
        """All that `status` needs for these elements, in two round trips."""
        looks = [look for look in looks if look.needs_files]
        self._codes = read_exit_codes(
            self._files,
            self._path,
            [look.element for look in looks if f"{look.element}.exit" in self._listing],
        )
        logs = (name for look in looks if not self.left_no_doubt(look) for name in self._logs_to_read(look))
        self._tails = self._files.tail_many(self._with_content(logs), _TAIL_BYTES)

    def left_no_doubt(self, look: _Look) -> bool:
        """Slurm has forgotten it, it left exit code 0, and Slurm wrote nothing of it."""
        succeeded = look.told.state is State.GONE and self._codes.get(look.element) == 0
        return succeeded and not self._with_content([look.slurm_log])

    def status(self, look: _Look, has_siblings: bool) -> Status:
        if look.told.state is State.CANCELLED and _HOST_LOST in self._listing:
            path = f"{self._path}/{_HOST_LOST}"
            host = self._files.read_many([path]).get(path, b"").decode(errors="replace").strip()
            return Status(
                State.NODE_FAILED,
                f"Its batch host, {host}, was lost.",
                (host, *look.told.nodes),
                first_failed=host,
            )
        if not look.needs_files:
            return look.told
        if look.group:
            return replace(self._step_status(look), nodes=look.group)
        if look.told.state is State.GONE and has_siblings and look.slurm_log not in self._listing:
            # Slurm keeps no record at all of an array element that is cancelled while it waits.
            return Status(State.CANCELLED)
        return self._corrected(look.told, look)

    def _step_status(self, look: _Look) -> Status:
        if (code := self._codes.get(look.element)) is not None:
            text = self._tail(look.log) if code else ""
            if state := parse.state_in_log(text):
                return Status(state)
            return Status(State.EXITED, parse.advice_in_log(text), exit_code=code)
        # The allocation's own exit code says nothing of an element that left none.
        if look.told.state in (State.EXITED, State.GONE):
            return self._corrected(Status(State.GONE), look)
        return look.told

    def _corrected(self, told: Status, look: _Look) -> Status:
        # A step that runs out of memory, or loses a node, leaves its job merely FAILED.
        text = self._tail(look.slurm_log) + self._tail(look.log)
        first = told.first_failed or parse.first_failed_in_log(text, told.nodes)
        if state := parse.state_in_log(text):
            return Status(state, nodes=told.nodes, first_failed=first)
        return replace(told, reason=parse.advice_in_log(text), first_failed=first)

    def _logs_to_read(self, look: _Look) -> list[str]:
        if look.group and look.element in self._codes:
            return [look.log] if self._codes[look.element] else []
        return [] if look.told.state.live else [look.slurm_log, look.log]

    def _with_content(self, names: Iterable[str]) -> list[str]:
        return list(
            {f"{self._path}/{name}" for name in names if (info := self._listing.get(name)) and info.size}
        )

    def _tail(self, name: str) -> str:
        content = self._tails.get(f"{self._path}/{name}")
        return content.decode(errors="replace") + "\n" if content else ""

    @cached_property
    def _listing(self) -> dict[str, FileInfo]:
        return self._files.list(self._path)


def read_exit_codes(files: Files | ShellFiles, folder: str, elements: Iterable[int]) -> dict[int, int]:
    paths = {f"{folder}/{element}.exit": element for element in elements}
    return {
        paths[path]: int(text) for path, text in files.read_many([*paths]).items() if text.strip().isdigit()
    }
