"""A sum for each 4 KiB of a file, in `FILE.sums`, by which training verifies what it reads.

The sum of a block's 64-bit words is as fast as memory, and shows any flipped bit, zeroed stretch or block in
the wrong place. A file that is found damaged gets empty sums, so that its record no longer counts.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import numpy as np

from jobs.contract.atomic import output_file, write_atomically
from jobs.contract.errors import Mistake, TransientError
from jobs.contract.failures import Cause
from jobs.contract.shards import SUMMED_BLOCK, SUMS, sums_size

COPY_STAMP = ".checked"
"""The ending of the file that vouches for a copy on a node's own disk."""
_BYTES_AT_ONCE = 16 << 20


def _sums(content: np.ndarray, first_block: int) -> np.ndarray:
    if short := -len(content) % SUMMED_BLOCK:
        content = np.concatenate([content, np.zeros(short, np.uint8)])
    sums = content.view("<u8").reshape(-1, SUMMED_BLOCK // 8).sum(axis=1)
    # With its number, a block of zeros doesn't pass for whole where its sum was zeroed too.
    return np.asarray(sums + np.arange(first_block + 1, first_block + 1 + len(sums), dtype="<u8"), "<u8")


class Summer:
    """Is given all that is written to the file, in order."""

    def __init__(self, sums: BinaryIO) -> None:
        self._sums, self._rest = sums, np.empty(0, np.uint8)

    def add(self, content: bytes | memoryview) -> None:
        pending = np.concatenate([self._rest, np.frombuffer(content, np.uint8)])
        whole = len(pending) - len(pending) % SUMMED_BLOCK
        self._rest = pending[whole:]
        self._write(pending[:whole])

    def finish(self) -> None:
        self._write(self._rest)

    def _write(self, content: np.ndarray) -> None:
        self._sums.write(_sums(content, self._sums.tell() // 8).data)


@contextmanager
def summing(path: str) -> Iterator[Summer]:
    with output_file(Path(path + SUMS)) as sums:
        yield (summer := Summer(sums))
        summer.finish()


class Checked:
    """A mapped file whose slices are verified. Users' own files and release 0.1.0's have no sums to go by."""

    def __init__(self, mapped: np.ndarray, path: str) -> None:
        self._values, self._path, self._sums = np.asarray(mapped), path, None
        self._bytes = self._values.view(np.uint8)
        with suppress(FileNotFoundError):
            if Path(path + SUMS).stat().st_size != sums_size(mapped.nbytes):
                raise self._damage(0)
            self._sums = np.asarray(np.memmap(path + SUMS, "<u8", "r"))

    def __len__(self) -> int:
        return len(self._values)

    def __getitem__(self, part: slice) -> np.ndarray:
        start, stop, _ = part.indices(len(self))
        if self._sums is not None:
            self._verify(start * self._values.itemsize, stop * self._values.itemsize)
        return self._values[part]

    def _verify(self, start: int, stop: int) -> None:
        assert self._sums is not None
        for offset in range(start - start % SUMMED_BLOCK, stop, _BYTES_AT_ONCE):
            end = min(offset + _BYTES_AT_ONCE, stop + -stop % SUMMED_BLOCK)
            found = _sums(self._bytes[offset:end], first := offset // SUMMED_BLOCK)
            if found.tobytes() != self._sums[first : first + len(found)].tobytes():
                raise self._damage(offset)

    def _damage(self, offset: int) -> Exception:
        return damage_of(self._path, f"{self._path} isn't as it was written, from byte {offset:,} on.")


def damage_of(path: str, text: str) -> Exception:
    """Mark the file of tokens so that it is made or copied again, and return the error that says so."""
    if (stamp := Path(path + COPY_STAMP)).exists():
        stamp.unlink(missing_ok=True)
        return TransientError(f"{text} It will be copied again.", Cause.DISK_ERROR)
    with suppress(OSError):
        write_atomically(Path(path + SUMS), b"")
    return Mistake(f"{text} None of that was used, and it will be tokenized again.", Cause.DAMAGED_OUTPUT)
