"""The agents' rendezvous, in files that are written once.

torch's own rendezvous keeps its state on one node, or under a file lock that a frozen node holds for ever.
"""

import os
import secrets
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from jobs.contract.atomic import PRIVATE, create_exclusively, write_atomically
from jobs.contract.failures import Cause
from jobs.contract.records import R
from jobs.contract.rounds import (
    OVER,
    ROUNDS_FOLDER,
    Alarm,
    Participant,
    Report,
    Round,
    reports_folder,
    round_path,
)

T = TypeVar("T")
_LOST, _JOINED = ".lost", ".joined"
_PARTICIPANTS = "seats"
_TRIES = 60


class RendezvousStore:
    """Each look begins with a listing, which makes NFS forget that a file was missing.

    The folder that all agents poll has no entry for a healthy node, so a look costs the same in any job.
    """

    def __init__(self, attempt: str) -> None:
        self.attempt, self._folder = attempt, Path(attempt, ROUNDS_FOLDER)
        _patiently(lambda: (self._folder / _PARTICIPANTS).mkdir(parents=True, exist_ok=True))
        self._participants: dict[str, Participant] = {}
        self._listed: tuple[set[str], set[str]] | None = None
        """The participants that had joined late when all were last listed, and that listing."""

    def key(self) -> bytes:
        """What the job's processes show each other. Only its owner can read it."""
        path = self._folder / "key"
        _patiently(lambda: path.exists() or create_exclusively(path, secrets.token_bytes(32), PRIVATE))
        return _patiently(path.read_bytes)

    def join(self, participant: Participant) -> None:
        _patiently(
            lambda: write_atomically(
                self._folder / _PARTICIPANTS / f"{participant.id}.json", participant.encode()
            )
        )
        if self.newest() >= 0:
            _patiently((self._folder / f"{participant.id}{_JOINED}").touch)

    def get_ready(self, name: str) -> None:
        _patiently(lambda: (self._folder / _PARTICIPANTS / f"{name}.ready").touch())

    def ready(self) -> set[str]:
        return _stems(self._folder / _PARTICIPANTS, ".ready")

    def close(self, exit_code: int) -> int:
        _create(Path(self.attempt, OVER), b"%d\n" % exit_code)
        return exit_code

    def participant(self, name: str) -> Participant:
        if name not in self._participants:
            self._participants[name] = _read(Participant, self._folder / _PARTICIPANTS / f"{name}.json")
        return self._participants[name]

    def present(self) -> list[str]:
        """The participants that aren't lost, in order. They are listed again only if one has joined."""
        names = _names(self._folder)
        joined, listed = _without(names, _JOINED), self._listed
        if listed is None or listed[0] != joined:
            listed = joined, _stems(self._folder / _PARTICIPANTS, ".json")
            self._listed = listed if _without(names, ".json") else None
        return sorted(listed[1] - _without(names, _LOST))

    def lost(self) -> set[str]:
        return _stems(self._folder, _LOST)

    def lose(self, name: str, cause: Cause) -> None:
        path = self._folder / f"{name}{_LOST}"
        if cause == Cause.DISK_FULL:
            # That agent has already waited for the disk as long as any would.
            create_exclusively(path, cause.encode())
        else:
            _create(path, cause.encode())

    def why_lost(self, name: str) -> Cause:
        return Cause(_patiently((self._folder / f"{name}{_LOST}").read_text))

    def newest(self) -> int:
        """The number of the newest round, or -1."""
        return max(map(int, _stems(self._folder, ".json")), default=-1)

    def round(self, number: int) -> Round:
        return _read(Round, Path(round_path(self.attempt, number)))

    def open(self, following: Round) -> bool:
        """False if another agent was first."""
        return _create(Path(round_path(self.attempt, following.number)), following.encode())

    def alarm(self, number: int) -> Alarm | None:
        is_raised = f"{number:04d}" in _stems(self._folder, ".alarm")
        return _read(Alarm, self._folder / f"{number:04d}.alarm") if is_raised else None

    def raise_alarm(self, number: int, alarm: Alarm) -> None:
        _create(self._folder / f"{number:04d}.alarm", alarm.encode())

    def folder_of(self, number: int) -> Path:
        return Path(reports_folder(self.attempt, number))

    def hand_in(self, number: int, name: str, report: Report) -> None:
        _patiently(lambda: write_atomically(self.folder_of(number) / f"{name}.json", report.encode()))

    def reported(self, number: int) -> set[str]:
        return _stems(self.folder_of(number), ".json")

    def report(self, number: int, name: str) -> Report:
        return _read(Report, self.folder_of(number) / f"{name}.json")


def _names(folder: Path) -> list[str]:
    return _patiently(lambda: os.listdir(folder))


def _without(names: list[str], suffix: str) -> set[str]:
    """The names that have this suffix, without it."""
    return {name.removesuffix(suffix) for name in names if name.endswith(suffix)}


def _stems(folder: Path, suffix: str) -> set[str]:
    return _without(_names(folder), suffix)


def _create(path: Path, content: bytes) -> bool:
    """Many agents may come to write the same file, and a look is cheaper for the disk than a write."""
    return _patiently(lambda: not path.exists() and create_exclusively(path, content))


def _read(kind: type[R], path: Path) -> R:
    return kind.decode(_patiently(path.read_bytes), str(path))


def _patiently(operation: Callable[[], T]) -> T:
    """The workers end with their agent, so a disk that is away or full for a minute must not end it."""
    for _ in range(_TRIES):
        with suppress(OSError):
            return operation()
        time.sleep(1)
    return operation()
