"""Write the keys by which a shard's documents are matched."""

from typing import BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from jobs.data.documents import NUMBER

_KEYS_SORTED_AT_ONCE = 1 << 19
_KEYS_A_GROUP = 1 << 12
_KEYS = pa.schema([("key", pa.int64()), ("document", pa.uint32())])


class KeyWriter:
    """Sorts a stretch of keys at a time, so that a reader of one range can pass over most row groups."""

    def __init__(self, file: BinaryIO) -> None:
        self._writer = pq.ParquetWriter(
            file, _KEYS, use_dictionary=False, compression="none", write_statistics=["key"]
        )
        self._keys: list[np.ndarray] = []
        self._documents: list[np.ndarray] = []
        self._held = self.count = 0

    def add(self, keys: np.ndarray, documents: np.ndarray) -> None:
        self._keys.append(keys)
        self._documents.append(documents.astype(NUMBER))
        self._held, self.count = self._held + len(keys), self.count + len(keys)
        if self._held >= _KEYS_SORTED_AT_ONCE:
            self._flush()

    def close(self) -> None:
        self._flush()
        self._writer.close()

    def _flush(self) -> None:
        if self._held:
            order = np.argsort(keys := np.concatenate(self._keys))
            # From buffers, since `pa.array` loads pandas.
            columns = [
                pa.Array.from_buffers(field.type, len(order), [None, pa.py_buffer(values[order])])
                for field, values in zip(_KEYS, (keys, np.concatenate(self._documents)), strict=True)
            ]
            self._writer.write_batch(pa.RecordBatch.from_arrays(columns, schema=_KEYS), _KEYS_A_GROUP)
        self._keys, self._documents, self._held = [], [], 0
