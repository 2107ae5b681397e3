"""Fetch one file in parallel ranges, and carry on from where any earlier try stopped."""

import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel

from jobs.contract.atomic import write_atomically
from jobs.contract.errors import Mistake
from jobs.contract.failures import Cause
from jobs.contract.placement import ensure_newest
from jobs.contract.remote import Busy
from jobs.contract.shards import SourceFile
from jobs.data.servers import RangeReply, Server

T = TypeVar("T")
_SMALLEST_RANGE, _LARGEST_RANGE = 1 << 18, 1 << 27
_FRUITLESS_TRIES = 6
_FIRST_PAUSE_SECONDS = 0.25
_LONGEST_WAIT_SECONDS = 3600
_SAVE_SECONDS = 2.0


class Changed(Mistake):
    def __init__(self, location: str) -> None:
        super().__init__(
            f"{location} changed before its download had ended, so nothing of it was kept. "
            "Run again to take the new version.",
            Cause.SOURCE_CHANGED,
        )


class _Range(BaseModel):
    start: int
    reached: int
    end: int | None


class _State(BaseModel):
    """Never ahead of what is on the disk."""

    file: SourceFile
    ranges: list[_Range]


class Transfer:
    def __init__(self, server: Server, file: SourceFile, path: Path, connections: int) -> None:
        self.partial = path.with_name(f".{path.name}.part")
        self._state_path = path.with_name(f".{path.name}.ranges")
        self._server, self._file, self._connections = server, file, connections
        self._stop = threading.Event()
        self._quiet_until = 0.0

    def fetch(self, show: Callable[[int], None]) -> SourceFile:
        """Fill `partial`, and return the file as the server described it."""
        seen, in_ranges = self._patiently(self._probe, lambda: 0)
        self._require_same(self._file, seen)
        state = (self._resumed(seen) if in_ranges else None) or self._fresh(seen, in_ranges)
        descriptor = os.open(self.partial, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            self._fill(state, descriptor, show)
        finally:
            os.close(descriptor)
        return seen

    def discard(self) -> None:
        self._state_path.unlink(missing_ok=True)
        self.partial.unlink(missing_ok=True)

    def _probe(self) -> tuple[SourceFile, bool]:
        with self._server.get(self._file, 0, 1) as answer:
            return answer.file, answer.start is not None and answer.file.size is not None

    def _require_same(self, earlier: SourceFile, now: SourceFile) -> None:
        resized = None not in (earlier.size, now.size) and earlier.size != now.size
        if resized or (earlier.version and now.version and earlier.version != now.version):
            raise Changed(self._file.location)

    def _resumed(self, seen: SourceFile) -> _State | None:
        with suppress(FileNotFoundError, ValueError):
            state = _State.model_validate_json(self._state_path.read_bytes())
            written = max(part.reached if part.reached > part.start else 0 for part in state.ranges)
            # Without a version or a hash, nothing would show that the file has changed since.
            if (
                state.file == seen
                and (seen.version or self._file.sha256)
                and self.partial.stat().st_size >= written
            ):
                return state
        return None

    def _fresh(self, seen: SourceFile, in_ranges: bool) -> _State:
        self.partial.parent.mkdir(parents=True, exist_ok=True)
        self.discard()
        if not (in_ranges and seen.size):
            return _State(file=seen, ranges=[_Range(start=0, reached=0, end=seen.size)])
        step = min(_LARGEST_RANGE, max(_SMALLEST_RANGE, -(-seen.size // self._connections)))
        ranges = [
            _Range(start=at, reached=at, end=min(at + step, seen.size)) for at in range(0, seen.size, step)
        ]
        return _State(file=seen, ranges=ranges)

    def _fill(self, state: _State, descriptor: int, show: Callable[[int], None]) -> None:
        def complete(part: _Range) -> None:
            self._patiently(lambda: self._read(state.file, part, descriptor), lambda: part.reached)

        with ThreadPoolExecutor(self._connections) as pool:
            running = {pool.submit(complete, part) for part in state.ranges if part.reached != part.end}
            try:
                while running:
                    ended, running = wait(running, _SAVE_SECONDS, FIRST_EXCEPTION)
                    self._save(state, descriptor)
                    for future in ended:
                        future.result()
                    show(sum(part.reached - part.start for part in state.ranges))
            finally:
                self._stop.set()
                pool.shutdown(wait=False, cancel_futures=True)

    def _save(self, state: _State, descriptor: int) -> None:
        snapshot = state.model_dump_json().encode()
        os.fsync(descriptor)
        ensure_newest()
        write_atomically(self._state_path, snapshot)

    def _read(self, file: SourceFile, part: _Range, descriptor: int) -> None:
        while part.reached != part.end and not self._stop.is_set():
            before = part.reached
            with self._server.get(self._file, part.reached, part.end) as answer:
                self._require_same(file, answer.file)
                self._write(answer, part, descriptor)
            if part.end is None:
                part.end = part.reached
            elif part.reached == before:
                raise Busy(f"{file.location} ended after {part.reached:,} of its {file.size:,} bytes.")

    def _write(self, answer: RangeReply, part: _Range, descriptor: int) -> None:
        position = answer.start or 0
        if position > part.reached:
            raise Busy(f"{self._file.location} sent another range than was asked for.")
        if answer.start is None and part.start == 0 and not answer.file.version:
            # It may be another file by now, so its start replaces ours too.
            part.reached = 0
            if part.end is None:
                os.ftruncate(descriptor, 0)
        for chunk in answer.chunks:
            wanted = memoryview(chunk)[
                part.reached - position : None if part.end is None else part.end - position
            ]
            position += len(chunk)
            while wanted:
                written = os.pwrite(descriptor, wanted, part.reached)
                part.reached += written
                wanted = wanted[written:]
            if self._stop.is_set() or (part.end is not None and position > part.end):
                return

    def _patiently(self, step: Callable[[], T], advance: Callable[[], int]) -> T:
        """Try again for as long as that gets further. All ranges keep a pause that the server asks for."""
        fruitless, furthest = 0, advance()
        while True:
            while (left := self._quiet_until - time.monotonic()) > 0 and not self._stop.wait(left):
                pass
            try:
                return step()
            except Busy as busy:
                fruitless = 0 if advance() > furthest else fruitless + 1
                furthest = max(furthest, advance())
                if fruitless >= _FRUITLESS_TRIES or self._stop.is_set():
                    raise
                self._quiet_until = max(
                    self._quiet_until, time.monotonic() + min(busy.wait, _LONGEST_WAIT_SECONDS)
                )
                self._stop.wait(0 if busy.wait else _FIRST_PAUSE_SECONDS * (2**fruitless - 1))
