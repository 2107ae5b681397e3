"""Turn files into batches of documents, and count or refuse bad records."""

import os
from collections.abc import Callable, Generator, Iterator
from typing import Any

import numpy as np

from jobs.contract.data import ReadingSettings
from jobs.contract.errors import Mistake
from jobs.contract.failures import Cause
from jobs.contract.origins import RECORD_BITS, Members
from jobs.contract.shards import Input, Irregularities
from jobs.data.archives import Damaged, Member, members, open_file
from jobs.data.formats import read_rows
from jobs.data.rows import DocumentBatch, Problem, takes_records

BATCH_BYTES = 2 << 20
_BATCH_DOCUMENTS = 16384
_REPORTED_PROBLEMS = 5
_NAMED_MEMBERS = 1000
"""An archive may hold millions of small files, whose names would outweigh the index."""
DROPPED = Problem("curation drops it")
"""What `as_text` gives for a record that is to be passed over."""
NUMBER = np.dtype("<u4")
"""How a drop list stores the numbers of the documents that curation removes, from 0 and in order."""


def total_size(inputs: list[Input]) -> int:
    try:
        return sum(os.path.getsize(file.path) for file in inputs)
    except FileNotFoundError as error:
        raise Mistake(f"{error.filename} doesn't exist, or this node can't see it.") from error


def values_of(record: Any) -> str:
    """All the text in it."""
    parts = record.values() if isinstance(record, dict) else record if isinstance(record, list) else ()
    return record if isinstance(record, str) else "\n".join(map(values_of, parts))


class BadRecords:
    """Lets a number of bad records pass, and stops at the next."""

    def __init__(self, allowed: int) -> None:
        self._allowed = allowed
        self.count = 0
        self.first: list[str] = []

    def add(self, place: str, problem: str) -> None:
        self.count += 1
        if self.count > self._allowed:
            so_far = f"That makes {self.count} bad records. " if self._allowed else ""
            raise Mistake(
                f"{place}: {problem}.\n{so_far}"
                "Fix the file, or raise data.max_bad_records to skip such records.",
                Cause.BAD_RECORD,
            )
        if self.count <= _REPORTED_PROBLEMS:
            self.first.append(f"{place}: {problem}")


class Reader:
    def __init__(
        self,
        inputs: list[Input],
        settings: ReadingSettings,
        as_text: Callable[[Any], str] = values_of,
        cores: int = 1,
    ) -> None:
        """`as_text` makes a document, or a `Problem`, of a whole record such as a chat's."""
        self._inputs, self._as_text, self._cores = inputs, as_text, cores
        self._settings = settings
        self._irregular = Irregularities()
        self.bad = BadRecords(settings.max_bad_records)
        self.size = total_size(inputs)
        self.position = 0
        """How many of the files' `size` bytes have been read."""
        self.members: list[Members] = []
        self._member_count = 0

    @property
    def irregular(self) -> Irregularities:
        return self._irregular.model_copy(
            update={"bad": self.bad.count, "first_bad": "".join(self.bad.first[:1])}
        )

    def batches(self) -> Generator[DocumentBatch, None, None]:
        batch, size, before = DocumentBatch([], [], []), 0, 0
        for file in self._inputs:
            with open_file(file.path) as stream:
                try:
                    for place, member in enumerate(members(stream, file.label), 1):
                        for texts, subsets, origins in self._documents(
                            member, self._enter(file, member, place)
                        ):
                            batch.texts.extend(texts)
                            batch.subsets.extend(subsets)
                            batch.origins.extend(origins)
                            size += sum(map(len, texts))
                            if size >= BATCH_BYTES or len(batch.texts) >= _BATCH_DOCUMENTS:
                                self.position = before + (stream.raw.tell() if stream.seekable() else 0)
                                yield batch
                                batch, size = DocumentBatch([], [], []), 0
                except Damaged as damage:
                    self.bad.add(f"{file.label}, line 1", str(damage))
            self.position = before = before + os.path.getsize(file.path)
        if batch.texts:
            yield batch

    def _enter(self, file: Input, member: Member, place: int) -> int:
        """Number the member, and return what its records' origins count from."""
        number, self._member_count = self._member_count, self._member_count + 1
        if member.label == file.label or len(self.members) < _NAMED_MEMBERS:
            self.members.append(Members(first=number, label=member.label))
        elif place == 1 or not self.members[-1].unnamed_from:
            self.members.append(Members(first=number, label=file.label, unnamed_from=place))
        return number << RECORD_BITS

    def _documents(self, member: Member, origin: int) -> Iterator[tuple[list[bytes], list[str], list[int]]]:
        excluded, irregular = set(self._settings.exclude_subsets), self._irregular
        unit, number, whole = "line", 0, takes_records(self._settings)
        try:
            unit, rows = read_rows(member, self._settings, self._cores)
            for number, value, subset in rows:
                origin += 1
                if type(value) is DocumentBatch:
                    value.origins.extend(range(origin, origin + len(value.texts)))
                    origin = value.origins[-1]
                    yield value if excluded.isdisjoint(value.subsets) else self._without(excluded, value)
                elif subset in excluded:
                    irregular.excluded[str(subset)] = irregular.excluded.get(subset, 0) + 1
                elif (
                    type(text := self._as_text(value) if type(value) is dict and whole else value) is str
                    and text
                ):
                    yield [self._as_utf8(text)], [subset], [origin]
                elif text is None or text == "":
                    irregular.empty += 1
                elif text is not DROPPED:
                    self.bad.add(f"{member.label}, {unit} {number}", self._describe(text))
        except Damaged as damage:
            self.bad.add(f"{member.label}, {unit} {number + 1}", str(damage))

    def _without(self, excluded: set[str], batch: DocumentBatch) -> DocumentBatch:
        for name in excluded.intersection(batch.subsets):
            self._irregular.excluded[name] = self._irregular.excluded.get(name, 0) + batch.subsets.count(name)
        return batch.only([name not in excluded for name in batch.subsets])

    def _as_utf8(self, text: str) -> bytes:
        try:
            return text.encode()
        except UnicodeEncodeError:
            self._irregular.repaired += 1
            return replace_surrogates(text).encode()

    def _describe(self, value: object) -> str:
        if isinstance(value, Problem):
            return value
        return f'"{self._settings.text_field}" is of type {type(value).__name__}, not text'


def replace_surrogates(text: str) -> str:
    """Pairs are joined, and lone ones become U+FFFD."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
