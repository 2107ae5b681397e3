"""Where jobs stand: from squeue, then sacct for those it has forgotten, then Slurm's words in their logs."""

import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache

from blocks.cluster import FileInfo, Files
from blocks.job import JobRef, State, Status
from blocks.slurm import parse
from blocks.slurm.commands import Commands
from blocks.slurm.nodes import NodeRow, node_rows
from blocks.slurm.options import slurm_log
from blocks.slurm.parse import Row
from blocks.slurm.waiting import Waiting

GROUPS_FILE = "groups.json"
"""Each element's nodes, for a job whose elements share one allocation."""
_TAIL_BYTES = 8192

_Rows = dict[tuple[str, str], dict[int | None, Row]]


class Poller:
    """A poll is at most one squeue, one sacct and one sinfo, however many jobs and elements it covers."""

    def __init__(self, commands: Commands, files: Files) -> None:
        self._commands, self._files = commands, files
        self._waiting = Waiting()
        self._ended: dict[tuple[str, int], Status] = {}

    def poll(self, jobs: Sequence[JobRef]) -> dict[str, dict[int, Status]]:
        rows = self._queue(jobs) if jobs else {}
        if forgotten := [job for job in jobs if self._is_partly_unknown(job, rows)]:
            for row in self._accounted(forgotten):
                rows.setdefault((row.job_id, row.name), {}).setdefault(row.index, row)
        nodes = cache(lambda: node_rows(self._commands))
        # By name too, because Slurm gives out an id again after it has wrapped or lost its state.
        return {job.id: self._statuses(job, rows.get((job.id, job.name), {}), nodes) for job in jobs}

    def _queue(self, jobs: Sequence[JobRef]) -> _Rows:
        columns = ",".join(f"{column}:|" for column in parse.SQUEUE_COLUMNS.split())
        ids = ",".join(job.id for job in jobs)
        lines = self._commands.rows(
            *(
                "squeue",
                "--noheader",
                "--all",
                "--array",
                "--states=all",
                f"--jobs={ids}",
                f"--Format={columns}",
            ),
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
            *("env", "SLURM_BITSTR_LEN=0", "sacct", "--noheader", "--parsable2", "--allocations"),
            *(f"--jobs={','.join(job.id for job in jobs)}", f"--format={parse.SACCT_COLUMNS}"),
        )
        # The controller has forgotten these, so a record that says otherwise is behind.
        return [row for row in parse.accounting_rows(lines) if row.ended]

    def _statuses(
        self, job: JobRef, rows: dict[int | None, Row], nodes: Callable[[], list[NodeRow]]
    ) -> dict[int, Status]:
        folder = _Folder(self._files, job.folder)
        groups = folder.groups() if len(job.elements) > 1 and (None in rows or not rows) else {}
        statuses = {}
        for index, element in enumerate(job.elements):
            if not (status := self._ended.get((job.folder, element))):
                row = rows.get(None) or rows.get(index)
                told = self._told(row, nodes)
                if element in groups:
                    status = folder.step_status(told, element, groups[element])
                else:
                    status = folder.status(told, element, index, has_siblings=bool(rows))
                if status.state not in (State.WAITING, State.RUNNING, State.GONE, State.CANNOT_START):
                    self._ended[job.folder, element] = status
            statuses[element] = status
        return statuses

    def _told(self, row: Row | None, nodes: Callable[[], list[NodeRow]]) -> Status:
        if row is None:
            return Status(State.GONE)
        return self._waiting.status(row, nodes) if row.state == "PENDING" else parse.status_of(row)


class _Folder:
    """What a job's files add to Slurm's word."""

    def __init__(self, files: Files, path: str) -> None:
        self._files, self._path = files, path
        self._listing: Callable[[], dict[str, FileInfo]] = cache(lambda: files.list(path))

    def groups(self) -> dict[int, tuple[str, ...]]:
        stored = json.loads(self._files.read(f"{self._path}/{GROUPS_FILE}") or "{}")
        return {int(element): tuple(nodes) for element, nodes in stored.items()}

    def status(self, told: Status, element: int, index: int, has_siblings: bool = False) -> Status:
        if told.state is not State.GONE and not told.exit_code:
            return told
        log = slurm_log("", index).lstrip("/")
        if told.state is State.GONE and has_siblings and log not in self._listing():
            # Slurm keeps no record at all of an array element that is cancelled while it waits.
            return Status(State.CANCELLED)
        text = self._tail(log)
        if told.state is State.GONE and not text and self._exit_code(element) == 0:
            return told
        # A step that runs out of memory, or loses a node, leaves its job merely FAILED.
        text += self._tail(f"{element}.log")
        if state := parse.state_in_log(text):
            return Status(state, nodes=told.nodes)
        return replace(told, reason=parse.advice_in_log(text))

    def step_status(self, allocation: Status, element: int, nodes: tuple[str, ...]) -> Status:
        if allocation.state is State.WAITING:
            return allocation
        if (code := self._exit_code(element)) is not None:
            text = self._tail(f"{element}.log") if code else ""
            if state := parse.state_in_log(text):
                return Status(state, nodes=nodes)
            return Status(State.EXITED, parse.advice_in_log(text), nodes, code)
        # The allocation's own exit code says nothing of an element that left none.
        told = Status(State.GONE) if allocation.state is State.EXITED else allocation
        return replace(self.status(told, element, 0), nodes=nodes)

    def _exit_code(self, element: int) -> int | None:
        name = f"{element}.exit"
        text = (name in self._listing() and self._files.read(f"{self._path}/{name}")) or b""
        return int(text) if text.strip().isdigit() else None

    def _tail(self, name: str) -> str:
        info = self._listing().get(name)
        if not info or not info.size:
            return ""
        content = self._files.read(f"{self._path}/{name}", max(0, info.size - _TAIL_BYTES), 2 * _TAIL_BYTES)
        return (content or b"").decode(errors="replace") + "\n"
