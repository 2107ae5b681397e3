"""The ledger, which makes each attempt happen once.

    0001.json            the attempt: created exclusively, and naming the one job that may run
    0001-<token>/        that job's folder: its inputs, logs, exit codes and markers
    0001.outcome.json    how it ended
    excluded/            nodes to keep off

Every file is written once and never changed, so any number of flows can share a ledger without a lock.
"""

import re
from urllib.parse import quote

from blocks.cluster import Files
from jobs.contract.records import Record
from tasks.runtime.store import create_record, read_record
from tasks.runtime.work import Attempt, Outcome


class _Exclusion(Record):
    node: str
    reason: str


class Ledger:
    def __init__(self, files: Files, folder: str) -> None:
        self.folder = folder
        self._files = files

    def entry_path(self, number: int) -> str:
        return f"{self.folder}/{number:04d}.json"

    def attempts(self) -> list[Attempt]:
        return [attempt for number in self._numbers() if (attempt := self.attempt(number))]

    def attempt(self, number: int) -> Attempt | None:
        return read_record(self._files, self.entry_path(number), Attempt)

    def latest(self) -> Attempt | None:
        numbers = self._numbers()
        return self.attempt(numbers[-1]) if numbers else None

    def claim(self, attempt: Attempt) -> Attempt:
        """Enter the attempt, and return the entry that won: this one or a rival's."""
        return create_record(self._files, self.entry_path(attempt.number), attempt)

    def outcome(self, attempt: Attempt) -> Outcome | None:
        return read_record(self._files, self._outcome_path(attempt), Outcome)

    def close(self, attempt: Attempt, outcome: Outcome) -> Outcome:
        """Enter the outcome, and return the one that was entered first."""
        return create_record(self._files, self._outcome_path(attempt), outcome)

    def fruitless_faults(self, last: int) -> int:
        """How much of the retry budget the attempts up to number `last` have used."""
        for used, number in enumerate(range(last, 0, -1)):
            attempt = self.attempt(number)
            outcome = attempt and self.outcome(attempt)
            if not (outcome and outcome.fruitless_fault) or outcome.final:
                return used
        return last

    def excluded(self) -> dict[str, str]:
        """Why each excluded node is."""
        folder = f"{self.folder}/excluded"
        names = sorted(name for name in self._files.list(folder) if name.endswith(".json"))
        found = (read_record(self._files, f"{folder}/{name}", _Exclusion) for name in names)
        return {exclusion.node: exclusion.reason for exclusion in found if exclusion}

    def exclude(self, node: str, reason: str) -> None:
        self._files.create(self._exclusion_path(node), _Exclusion(node=node, reason=reason).encode())

    def readmit(self, node: str) -> None:
        self._files.remove(self._exclusion_path(node))

    def _exclusion_path(self, node: str) -> str:
        return f"{self.folder}/excluded/{quote(node, safe='')}.json"

    def _outcome_path(self, attempt: Attempt) -> str:
        return f"{self.folder}/{attempt.number:04d}.outcome.json"

    def _numbers(self) -> list[int]:
        matches = (re.fullmatch(r"(\d+)\.json", name) for name in self._files.list(self.folder))
        return sorted(int(match[1]) for match in matches if match)
