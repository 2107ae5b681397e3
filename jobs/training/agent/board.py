"""The agents' rendezvous, in files that are written once.

torch's own rendezvous keeps its state on one node, or under a file lock that a frozen node holds for ever.
"""

import os
import secrets
from pathlib import Path

from jobs.contract.atomic import PRIVATE, create_exclusively, write_atomically
from jobs.contract.records import R
from jobs.contract.rounds import ROUNDS_FOLDER, Alarm, Report, Round, Seat, round_path

_LOST = ".lost"


class Board:
    """Each look begins with a listing, which makes NFS forget that a file was missing."""

    def __init__(self, attempt: str) -> None:
        self.attempt, self._folder = attempt, Path(attempt, ROUNDS_FOLDER)
        (self._folder / "seats").mkdir(parents=True, exist_ok=True)

    def key(self) -> bytes:
        """What the job's processes show each other. Only its owner can read it."""
        if not (path := self._folder / "key").exists():
            create_exclusively(path, secrets.token_bytes(32), PRIVATE)
        return path.read_bytes()

    def sit(self, seat: Seat) -> None:
        write_atomically(self._folder / "seats" / f"{seat.id}.json", seat.encode())

    def seat(self, name: str) -> Seat:
        return _read(Seat, self._folder / "seats" / f"{name}.json")

    def seated(self) -> list[str]:
        """The seats that aren't lost, in order."""
        return sorted(_stems(self._folder / "seats", ".json") - self.lost())

    def lost(self) -> set[str]:
        return _stems(self._folder, _LOST)

    def lose(self, name: str, cause: str) -> None:
        create_exclusively(self._folder / f"{name}{_LOST}", cause.encode())

    def why_lost(self, name: str) -> str:
        return (self._folder / f"{name}{_LOST}").read_text()

    def newest(self) -> int:
        """The number of the newest round, or -1."""
        return max(map(int, _stems(self._folder, ".json")), default=-1)

    def round(self, number: int) -> Round:
        return _read(Round, Path(round_path(self.attempt, number)))

    def open(self, following: Round) -> bool:
        """False if another agent was first."""
        return create_exclusively(Path(round_path(self.attempt, following.number)), following.encode())

    def alarm(self, number: int) -> Alarm | None:
        is_raised = f"{number:04d}" in _stems(self._folder, ".alarm")
        return _read(Alarm, self._folder / f"{number:04d}.alarm") if is_raised else None

    def raise_alarm(self, number: int, alarm: Alarm) -> None:
        create_exclusively(self._folder / f"{number:04d}.alarm", alarm.encode())

    def folder_of(self, number: int) -> Path:
        return self._folder / f"{number:04d}"

    def hand_in(self, number: int, name: str, report: Report) -> None:
        write_atomically(self.folder_of(number) / f"{name}.json", report.encode())

    def reported(self, number: int) -> set[str]:
        return _stems(self.folder_of(number), ".json")

    def report(self, number: int, name: str) -> Report:
        return _read(Report, self.folder_of(number) / f"{name}.json")


def _stems(folder: Path, suffix: str) -> set[str]:
    return {name.removesuffix(suffix) for name in os.listdir(folder) if name.endswith(suffix)}


def _read(kind: type[R], path: Path) -> R:
    return kind.decode(path.read_bytes(), str(path))
