"""Megatron's indexed data sets: tokens in `PREFIX.bin`, and where each document lies in `PREFIX.idx`.

The index is a header and three arrays: each sequence's length (int32), its offset in bytes (int64),
and the sequence at which each document begins (int64, with a last entry for the end).
"""

import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np

from jobs.contract.errors import Mistake
from jobs.corpus.aside import GrowingFile, growing, make_durable, written_aside

_MAGIC = b"MMIDIDX\x00\x00"
_HEADER = struct.Struct("<9sQBQQ")
_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_CODES = {np.dtype(name): code for code, name in _DTYPES.items()}
_ENTRIES_AT_ONCE = 1 << 18


def token_dtype(vocab_size: int) -> np.dtype:
    """Megatron's own choice, whose threshold is a little under 2**16."""
    return np.dtype("<u2" if vocab_size < 65500 else "<i4")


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


class IndexedWriter:
    """Writes one sequence a document, and keeps nothing in memory."""

    def __init__(self, tokens: GrowingFile, index: BinaryIO, dtype: np.dtype) -> None:
        self._tokens = tokens
        self._index = index
        self._dtype = dtype
        self._documents = 0
        index.seek(_HEADER.size)

    def add(self, tokens: np.ndarray, lengths: np.ndarray) -> None:
        """Append documents that lie end to end in `tokens`, each with its end-of-document token."""
        self._tokens.write(np.ascontiguousarray(tokens, self._dtype).data)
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
def write_indexed(prefix: str, vocab_size: int) -> Iterator[IndexedWriter]:
    """Both files appear when the block ends well, the `.idx` last."""
    index_path = Path(f"{prefix}.idx")
    with written_aside(index_path) as index, written_aside(Path(f"{prefix}.bin")) as tokens:
        with growing(tokens) as output:
            writer = IndexedWriter(output, index, token_dtype(vocab_size))
            yield writer
            writer._finish()
        make_durable(index)
        make_durable(tokens)
        # An older index must never stand beside the new tokens.
        index_path.unlink(missing_ok=True)
