"""A run's markers: which attempts may be live, and whether it has been cancelled."""

from blocks.cluster import Files
from jobs.contract.records import Record, fingerprint
from tasks.runtime.ledger import Ledger
from tasks.runtime.store import read_record
from tasks.runtime.work import Attempt


class _Pointer(Record):
    stage: str
    ledger: str
    number: int


class Markers:
    def __init__(self, files: Files, run_dir: str) -> None:
        self._files = files
        self._folder = f"{run_dir}/live"
        self._cancel = f"{run_dir}/cancelled"

    def announce(self, stage: str, ledger: Ledger, number: int) -> None:
        """Goes before the submission, so that `cancel` can find every job that could be running."""
        pointer = _Pointer(stage=stage, ledger=ledger.folder, number=number)
        self._files.write(self._path(ledger, number), pointer.encode())

    def withdraw(self, ledger: Ledger, number: int) -> None:
        self._files.remove(self._path(ledger, number))

    def announced(self) -> list[tuple[str, Ledger, Attempt]]:
        """Stage, ledger and attempt of each job that was claimed and hasn't been tidied away."""
        found = []
        for name in sorted(name for name in self._files.list(self._folder) if name.endswith(".json")):
            if pointer := read_record(self._files, f"{self._folder}/{name}", _Pointer):
                ledger = Ledger(self._files, pointer.ledger)
                if attempt := ledger.attempt(pointer.number):
                    found.append((pointer.stage, ledger, attempt))
        return found

    def cancelled(self) -> bool:
        return self._files.stat(self._cancel) is not None

    def set_cancelled(self, cancelled: bool) -> None:
        if cancelled:
            self._files.write(self._cancel, b"")
        else:
            self._files.remove(self._cancel)

    def _path(self, ledger: Ledger, number: int) -> str:
        return f"{self._folder}/{fingerprint(ledger.folder)}-{number}.json"
