"""A run's markers: which attempts may be live, and whether it has been cancelled."""

import time
from collections.abc import Callable

from blocks.cluster import FileInfo, Files
from blocks.disk_errors import where_allowed
from jobs.contract.fingerprints import fingerprint
from jobs.contract.paths import StoredPath
from jobs.contract.records import Record
from tasks.runtime.ledger import Ledger, read_whole, write_record
from tasks.runtime.work import Attempt


class _Pointer(Record):
    stage: str
    ledger: StoredPath
    number: int
    job_name: str


class _Cancel(Record):
    at: float


class Markers:
    def __init__(self, files: Files, run_dir: str, aside: bool = False) -> None:
        """Jobs that go on `aside` from the run's stages say nothing of its state, so they are kept apart."""
        self._files, self._run_dir, self._folder = files, run_dir, "aside" if aside else "live"
        self._overlooked: FileInfo | None = None
        self.withdrawn: Callable[[], bool] = lambda: False
        """Another reason to stop, as for a cancel."""
        self.cancel_path = f"{run_dir}/cancelled"

    def announce(self, stage: str, ledger: Ledger, number: int, job_name: str) -> None:
        """Goes before the submission, so that `cancel` can find every job that could be running."""
        pointer = _Pointer(stage=stage, ledger=ledger.folder, number=number, job_name=job_name)
        write_record(self._files, _pointer_path(f"{self._run_dir}/{self._folder}", ledger, number), pointer)

    def withdraw(self, ledger: Ledger, number: int) -> None:
        self._files.remove(_pointer_path(f"{self._run_dir}/{self._folder}", ledger, number))

    def announced(self) -> list[tuple[str, Ledger, Attempt]]:
        """Stage, ledger and attempt of each job that was claimed and hasn't been tidied away."""
        folder, found = f"{self._run_dir}/{self._folder}", []
        paths = sorted(f"{folder}/{name}" for name in self._files.list(folder) if name.endswith(".json"))
        for pointer in read_whole(self._files, paths, _Pointer).values():
            ledger = Ledger(self._files, pointer.ledger)
            attempt = ledger.attempt(pointer.number) or ledger.latest()
            if attempt and attempt.number == pointer.number:
                found.append((pointer.stage, ledger, attempt))
        return found

    def is_shared(self, ledger: Ledger) -> bool:
        """Whether it guards work for all runs in the workdir, such as prepared data."""
        return not ledger.folder.startswith(f"{self._run_dir}/")

    def needed_by_others(self, ledger: Ledger, number: int) -> bool:
        """Whether another run follows this attempt, and hasn't been cancelled."""
        if not self.is_shared(ledger):
            return False
        workdir = self._run_dir.rpartition("/")[0]
        runs = {f"{workdir}/{name}" for name in self._files.list(workdir)} - {self._run_dir}
        marks = {_pointer_path(f"{run}/live", ledger, number): f"{run}/cancelled" for run in runs}
        found, _ = where_allowed(self._files.stat_many, [*marks, *marks.values()])
        return any(pointer in found and cancel not in found for pointer, cancel in marks.items())

    def cancelled(self) -> bool:
        return self.withdrawn() or self._files.stat(self.cancel_path) not in (None, self._overlooked)

    def overlook_cancel(self) -> None:
        """Obey only a later cancel, and leave the mark of an earlier one."""
        self._overlooked = self._files.stat(self.cancel_path)

    def cancel(self) -> None:
        self._files.write(self.cancel_path, _Cancel(at=time.time()).encode())

    def lift_cancel(self) -> None:
        self._files.remove(self.cancel_path)


def _pointer_path(folder: str, ledger: Ledger, number: int) -> str:
    return f"{folder}/{fingerprint(ledger.folder)}-{number}.json"
