"""A run's markers: which attempts may be live, and whether it has been cancelled."""

import time
from collections.abc import Iterator

from blocks.cluster import Files
from jobs.contract.records import Record, fingerprint
from tasks.runtime.ledger import Ledger
from tasks.runtime.store import read_record
from tasks.runtime.work import Attempt


class _Pointer(Record):
    stage: str
    ledger: str
    number: int
    job_name: str


class _Cancel(Record):
    at: float


class Markers:
    def __init__(self, files: Files, run_dir: str) -> None:
        self._files = files
        self._folder = f"{run_dir}/live"
        self._cancel = f"{run_dir}/cancelled"

    def announce(self, stage: str, ledger: Ledger, number: int, job_name: str) -> None:
        """Goes before the submission, so that `cancel` can find every job that could be running."""
        pointer = _Pointer(stage=stage, ledger=ledger.folder, number=number, job_name=job_name)
        self._files.write(self._path(ledger, number), pointer.encode())

    def withdraw(self, ledger: Ledger, number: int) -> None:
        self._files.remove(self._path(ledger, number))

    def announced(self) -> list[tuple[str, Ledger, Attempt]]:
        """Stage, ledger and attempt of each job that was claimed and hasn't been tidied away."""
        return [(pointer.stage, ledger, attempt) for pointer, ledger, attempt in self._pointers() if attempt]

    def unclaimed(self) -> list[str]:
        """The names of jobs that may have been submitted, but aren't in a ledger."""
        return [pointer.job_name for pointer, _, attempt in self._pointers() if not attempt]

    def cancelled(self) -> bool:
        return self._files.stat(self._cancel) is not None

    def cancel(self) -> None:
        self._files.write(self._cancel, _Cancel(at=time.time()).encode())

    def forget_cancel(self, before: float) -> None:
        """Starting a run again lifts a cancel, but not one that came while the flow was starting."""
        if (cancel := read_record(self._files, self._cancel, _Cancel)) and cancel.at < before:
            self._files.remove(self._cancel)

    def _pointers(self) -> Iterator[tuple[_Pointer, Ledger, Attempt | None]]:
        for name in sorted(name for name in self._files.list(self._folder) if name.endswith(".json")):
            if pointer := read_record(self._files, f"{self._folder}/{name}", _Pointer):
                ledger = Ledger(self._files, pointer.ledger)
                yield pointer, ledger, ledger.attempt(pointer.number)

    def _path(self, ledger: Ledger, number: int) -> str:
        return f"{self._folder}/{fingerprint(ledger.folder)}-{number}.json"
