"""Megatron's indexed data sets: tokens in `PREFIX.bin`, and where each document lies in `PREFIX.idx`.

The index is a header and three arrays: each sequence's length (int32), its offset in bytes (int64),
and the sequence at which each document begins (int64, with a last entry for the end).
"""

import os
import struct
from bisect import bisect_right
from collections.abc import Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np

from jobs.contract.atomic import make_durable, output_file
from jobs.contract.errors import Mistake
from jobs.contract.failures import Cause
from jobs.contract.shards import SUMS, token_bytes
from jobs.data.block_sums import Checked, Summer, damage_of, summing

LEARNED, STARTS_CHAT, STARTS_ROW = 1, 2, 4
"""The flags in the `.mask` of chats."""
_MAGIC = b"MMIDIDX\x00\x00"
_HEADER = struct.Struct("<9sQBQQ")
_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_CODES = {np.dtype(name): code for code, name in _DTYPES.items()}
_ENTRIES_AT_ONCE = 1 << 18
_SYNC_BYTES = 16 << 20


def token_dtype(vocab_size: int) -> np.dtype:
    return np.dtype({2: "<u2", 4: "<i4"}[token_bytes(vocab_size)])


@dataclass(frozen=True)
class Index:
    dtype: np.dtype
    documents: int
    tokens: int


def read_index(prefix: str) -> Index:
    """What a pair of files holds. Raises `Mistake` unless both are whole and belong together."""
    try:
        with open(f"{prefix}.idx", "rb") as file:
            index = _parse_index(file)
        size = os.path.getsize(f"{prefix}.bin")
    except FileNotFoundError as error:
        raise Mistake(f"{error.filename} is missing.") from error
    if size != (expected := index.tokens * index.dtype.itemsize):
        raise Mistake(
            f"{prefix}.bin has {size:,} bytes, and its .idx describes {expected:,}. "
            "One of them is cut short, or they don't belong together."
        )
    return index


def _parse_index(file: BinaryIO) -> Index:
    magic, version, code, sequences, boundaries = _HEADER.unpack(file.read(_HEADER.size).ljust(_HEADER.size))
    if magic != _MAGIC or version != 1 or code not in _DTYPES:
        raise Mistake(f"{file.name} is not a Megatron index of tokens.")
    if os.fstat(file.fileno()).st_size < _HEADER.size + 12 * sequences + 8 * boundaries:
        raise Mistake(f"{file.name} is cut short. Copy or make it again.")
    dtype = np.dtype(_DTYPES[code])
    if not sequences:
        return Index(dtype, 0, 0)
    (last_length,) = struct.unpack("<i", os.pread(file.fileno(), 4, _HEADER.size + 4 * sequences - 4))
    (last_offset,) = struct.unpack("<q", os.pread(file.fileno(), 8, _HEADER.size + 12 * sequences - 8))
    return Index(dtype, boundaries - 1, last_offset // dtype.itemsize + last_length)


def read_tokens(prefix: str) -> np.memmap:
    """All the tokens of a `.bin`, mapped read-only."""
    index = read_index(prefix)
    if not index.tokens:
        raise Mistake(f"{prefix}.bin holds no tokens.")
    return np.memmap(f"{prefix}.bin", dtype=index.dtype, mode="r")


def checked_tokens(prefix: str) -> Checked:
    try:
        return Checked(read_tokens(prefix), f"{prefix}.bin")
    except Mistake as error:
        # Only tokens that we made have sums, and only those can be made again.
        if error.cause != Cause.DAMAGED_OUTPUT and Path(f"{prefix}.bin{SUMS}").exists():
            raise damage_of(f"{prefix}.bin", str(error)) from error
        raise


class _GrowingFile:
    """Has the disk work while more is being made, so that little is left for `make_durable` to wait for."""

    def __init__(self, file: BinaryIO, thread: Executor) -> None:
        self._file = file
        self._thread = thread
        self._syncing: Future[None] | None = None
        self._unsynced = 0

    def write(self, content: memoryview) -> None:
        self._unsynced += self._file.write(content)
        if self._unsynced >= _SYNC_BYTES and (self._syncing is None or self._syncing.done()):
            self.wait()
            self._syncing, self._unsynced = self._thread.submit(self._sync), 0

    def wait(self) -> None:
        """Raises what the last sync met. The kernel reports a failed write only once."""
        if self._syncing:
            self._syncing.result()

    def _sync(self) -> None:
        os.fsync(self._file.fileno())
        if hasattr(os, "posix_fadvise"):
            os.posix_fadvise(self._file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


class IndexedWriter:
    """Writes one sequence a document, and keeps nothing in memory."""

    def __init__(self, tokens: _GrowingFile, index: BinaryIO, dtype: np.dtype, summer: Summer | None) -> None:
        self._summer = summer
        self._tokens = tokens
        self._index = index
        self._dtype = dtype
        self._documents = 0
        index.seek(_HEADER.size)

    def add(self, tokens: np.ndarray, lengths: np.ndarray) -> None:
        """Append documents that lie end to end in `tokens`, each with its end-of-document token."""
        self._tokens.write(content := np.ascontiguousarray(tokens, self._dtype).data)
        if self._summer:
            self._summer.add(content)
        self._index.write(np.ascontiguousarray(lengths, "<i4").data)
        self._documents += len(lengths)

    def _finish(self) -> None:
        index, count = self._index, self._documents
        index.flush()
        offset = 0
        for first in range(0, count, _ENTRIES_AT_ONCE):
            stored = os.pread(
                index.fileno(), 4 * min(_ENTRIES_AT_ONCE, count - first), _HEADER.size + 4 * first
            )
            sizes = np.frombuffer(stored, "<i4").astype("<i8") * self._dtype.itemsize
            ends = offset + np.cumsum(sizes)
            index.write((ends - sizes).data)
            offset = int(ends[-1])
        for first in range(0, count + 1, _ENTRIES_AT_ONCE):
            index.write(np.arange(first, min(first + _ENTRIES_AT_ONCE, count + 1), dtype="<i8").data)
        index.seek(0)
        index.write(_HEADER.pack(_MAGIC, 1, _CODES[self._dtype], count, count + 1))


@contextmanager
def write_indexed(prefix: str, vocab_size: int, with_sums: bool = False) -> Iterator[IndexedWriter]:
    """Give a writer of a `.bin` and an `.idx`. Both appear when the block ends well, the `.idx` last."""
    index_path = Path(f"{prefix}.idx")
    sums = summing(f"{prefix}.bin") if with_sums else nullcontext()
    with output_file(index_path) as index, output_file(Path(f"{prefix}.bin")) as tokens, sums as summer:
        with ThreadPoolExecutor(1) as thread:
            output = _GrowingFile(tokens, thread)
            writer = IndexedWriter(output, index, token_dtype(vocab_size), summer)
            yield writer
            writer._finish()
            output.wait()
        make_durable(index)
        make_durable(tokens)
        # An older index must never stand beside the new tokens.
        index_path.unlink(missing_ok=True)


def document_starts(prefix: str, start: int, stop: int) -> dict[int, int]:
    """By its number, the first token of each document that has one in this range of our own files."""
    index = read_index(prefix)
    offsets = np.memmap(f"{prefix}.idx", "<i8", "r", _HEADER.size + 4 * index.documents, index.documents)
    # Not numpy's search, which would copy the whole array, since it isn't aligned.
    first, last = (bisect_right(offsets, token * index.dtype.itemsize) - 1 for token in (start, stop - 1))
    return {number: int(offsets[number]) // index.dtype.itemsize for number in range(first, last + 1)}
