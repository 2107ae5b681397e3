"""The ledger, which makes each attempt happen once.

    0001.json            the attempt: created exclusively, and naming the one job that may run
    0001-<token>/        that job's folder: its inputs, logs, exit codes and markers
    0001.outcome.json    how it ended
    excluded/            nodes to keep off

Every file is written once and never changed, so any number of flows can share a ledger without a lock.
"""

import re
from typing import NamedTuple
from urllib.parse import quote

from blocks.cluster import Files, Unreachable
from jobs.contract.records import R, Record
from tasks.runtime.work import Attempt, Outcome

RELEASED = "released"
"""In the folder of a job that was let go. It holds a copy of the job's entry."""


def write_record(files: Files, path: str, record: Record) -> None:
    files.write(path, record.encode(path, files.workdir))


def read_record(files: Files, path: str, record_type: type[R]) -> R | None:
    """None if the record is missing or damaged."""
    return record_type.if_whole(files.read(path), path, files.workdir)


def create_record(files: Files, path: str, record: R) -> R:
    """Store the record unless a rival was first, and return the one that counts."""
    if files.create(path, record.encode(path, files.workdir)):
        return record
    if (winner := files.read(path)) is None:
        raise Unreachable(f"{path} exists, but can't be read yet.")
    return record.decode(winner, path, files.workdir)


def read_whole(files: Files, paths: list[str], record_type: type[R]) -> dict[str, R]:
    """The records by path, without those that are missing or damaged."""
    contents = files.read_many(paths) if paths else {}
    found = {path: record_type.if_whole(contents.get(path), path, files.workdir) for path in paths}
    return {path: record for path, record in found.items() if record}


class Head(NamedTuple):
    """The newest attempt. Its number stays used up even if its entry is lost."""

    number: int = 0
    attempt: Attempt | None = None
    outcome: Outcome | None = None


class _Exclusion(Record):
    node: str
    reason: str


class Ledger:
    def __init__(self, files: Files, folder: str) -> None:
        self.folder = folder
        self._files = files

    def entry_path(self, number: int) -> str:
        return f"{self.folder}/{number:04d}.json"

    def head(self) -> Head:
        names = list(self._files.list(self.folder))
        number = max(_numbers(names, r"(\.outcome)?\.json"), default=0)
        if later := self._released(names, above=number):
            number = max(later.values())
        if not number:
            return Head()
        entry, outcome = self.entry_path(number), self._outcome_path(number)
        found, workdir = self._files.read_many([entry, outcome]), self._files.workdir
        attempt = Attempt.if_whole(found.get(entry), entry, workdir) or self._copy(names, number)
        return Head(number, attempt, Outcome.if_whole(found.get(outcome), outcome, workdir))

    def history(self) -> list[tuple[Attempt, Outcome | None]]:
        """Return all attempts and their outcomes, oldest first, in a fixed number of round trips."""
        numbers = sorted(_numbers(list(self._files.list(self.folder)), r"\.json"))
        attempts = read_whole(self._files, [self.entry_path(number) for number in numbers], Attempt)
        outcomes = read_whole(self._files, [self._outcome_path(number) for number in numbers], Outcome)
        return [(each, outcomes.get(self._outcome_path(each.number))) for each in attempts.values()]

    def outcomes(self) -> list[Outcome]:
        return [outcome for _, outcome in self.history() if outcome]

    def attempts(self) -> list[Attempt]:
        return [attempt for attempt, _ in self.history()]

    def attempt(self, number: int) -> Attempt | None:
        return read_record(self._files, self.entry_path(number), Attempt)

    def latest(self) -> Attempt | None:
        return self.head().attempt

    def job_folders(self) -> list[str]:
        """Return the folders of the jobs that were released, newest first."""
        released = self._released(list(self._files.list(self.folder)), above=0)
        return sorted(released, key=lambda folder: -released[folder])

    def is_claimed(self, number: int) -> bool:
        return self._files.stat(self.entry_path(number)) is not None

    def claim(self, attempt: Attempt) -> Attempt:
        """Enter the attempt, and return the entry that won: this one or a rival's."""
        return create_record(self._files, self.entry_path(attempt.number), attempt)

    def outcome(self, number: int) -> Outcome | None:
        return read_record(self._files, self._outcome_path(number), Outcome)

    def close(self, attempt: Attempt, outcome: Outcome) -> Outcome:
        """Enter the outcome, and return the one that was entered first, unless that is damaged."""
        path = self._outcome_path(attempt.number)
        if not self._files.create(path, outcome.encode(path, self._files.workdir)):
            if first := self.outcome(attempt.number):
                return first
            write_record(self._files, path, outcome)
        return outcome

    def fruitless_faults(self, last: int, most: int) -> int:
        """How much of a retry budget of `most` the attempts up to number `last` have used."""
        paths = [self._outcome_path(number) for number in range(last, max(0, last - most - 1), -1)]
        outcomes = read_whole(self._files, paths, Outcome)
        spent = [bool((o := outcomes.get(path)) and o.fruitless_fault and not o.final) for path in paths]
        return [*spent, False].index(False)

    def excluded(self) -> dict[str, str]:
        """Why each excluded node is."""
        folder = f"{self.folder}/excluded"
        paths = sorted(f"{folder}/{name}" for name in self._files.list(folder) if name.endswith(".json"))
        return {each.node: each.reason for each in read_whole(self._files, paths, _Exclusion).values()}

    def exclude(self, node: str, reason: str) -> None:
        if node not in self.excluded():
            self._files.write(self._exclusion_path(node), _Exclusion(node=node, reason=reason).encode())

    def readmit(self, node: str) -> None:
        self._files.remove(self._exclusion_path(node))

    def _released(self, names: list[str], above: int) -> dict[str, int]:
        matches = filter(None, (re.fullmatch(r"(\d+)-\w+", name) for name in names))
        folders = {f"{self.folder}/{match[0]}": int(match[1]) for match in matches if int(match[1]) > above}
        found = self._files.stat_many([f"{folder}/{RELEASED}" for folder in folders]) if folders else {}
        return {folder: number for folder, number in folders.items() if f"{folder}/{RELEASED}" in found}

    def _copy(self, names: list[str], number: int) -> Attempt | None:
        paths = [f"{self.folder}/{name}/{RELEASED}" for name in names if name.startswith(f"{number:04d}-")]
        return next(iter(read_whole(self._files, paths, Attempt).values()), None)

    def _exclusion_path(self, node: str) -> str:
        return f"{self.folder}/excluded/{quote(node, safe='')}.json"

    def _outcome_path(self, number: int) -> str:
        return f"{self.folder}/{number:04d}.outcome.json"


def _numbers(names: list[str], ending: str) -> list[int]:
    return [int(match[1]) for name in names if (match := re.fullmatch(rf"(\d+){ending}", name))]
