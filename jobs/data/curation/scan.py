"""Read a shard once: filter its documents, look for benchmarks in them, and sign those that remain.

NNNNN.removed      the numbers of the documents that are filtered or contaminated
NNNNN.signatures   a row for every document, so that any can be read by its number
NNNNN.keys         Parquet: each remaining document's number under the key of its digest and of each band
"""

import os
from collections.abc import Iterator

from jobs.data.rows import DocumentBatch

# No linear algebra is done here, and starting OpenBLAS's threads costs more than loading numpy.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

from collections import Counter, defaultdict
from contextlib import ExitStack, closing
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from jobs.contract import program
from jobs.contract.atomic import output_file
from jobs.contract.curation import EXAMPLES_A_RULE, Example, Scanned, ScanRequest, shard_file
from jobs.contract.filters import build_filters
from jobs.contract.placement import Placement
from jobs.data.curation import minhash
from jobs.data.curation.benchmarks import Overlaps
from jobs.data.curation.words import excerpt, folded, ngrams, words
from jobs.data.documents import NUMBER, Reader
from jobs.data.input_checks import inputs_unchanged
from jobs.data.progress import ByteProgress
from jobs.data.threads import in_order

_MOST_THREADS = 8
"""Beyond these, the GIL leaves little to gain, and memory still grows."""
_KEYS_SORTED_AT_ONCE = 1 << 19
_KEYS_A_GROUP = 1 << 12
_KEYS = pa.schema([("key", pa.int64()), ("document", pa.uint32())])
_BATCH_BYTES = 1 << 19
_BATCH_DOCUMENTS = 2048
_PIECE_BYTES = 4 << 20
_OVERLAP_BYTES = 4096


class ScannedBatch(NamedTuple):
    texts: list[bytes]
    removed: dict[int, tuple[str, str]]
    """By place, the reason and the rule."""
    signatures: np.ndarray
    keys: np.ndarray
    places: np.ndarray
    """Of each key's document."""


class BatchScanner:
    def __init__(self, request: ScanRequest) -> None:
        self._settings = request.settings
        self._filters = build_filters(request.settings.filters, request.filter_files)
        self._overlaps = Overlaps(request.benchmarks) if request.benchmarks else None

    def __call__(self, texts: list[bytes]) -> ScannedBatch:
        removed = {place: ("filtered", rule) for place, rule in enumerate(self._filters(texts)) if rule}
        left = np.array([place for place in range(len(texts)) if place not in removed], np.int64)
        signatures = np.zeros(len(texts), minhash.signature_type(self._settings))
        signatures[left], signed, shared = self._sign([texts[place] for place in left.tolist()])
        removed |= {int(left[number]): ("contaminated", name) for number, name in shared.items()}
        remains = np.full(len(left), self._settings.dedup != "none")
        remains[list(shared)] = False
        keys, places = signatures["digest"][left[remains], 0], left[remains]
        if self._settings.dedup == "near":
            banded, bands = left[remains & signed], self._settings.minhash.bands
            keys = np.append(keys, minhash.band_keys(signatures["hashes"][banded], bands))
            places = np.append(places, np.repeat(banded, bands))
        return ScannedBatch(texts, removed, signatures, keys.view(np.int64), places)

    def _sign(self, texts: list[bytes]) -> tuple[np.ndarray, np.ndarray, dict[int, str]]:
        """The signatures, which of them have n-grams, and the benchmarks that documents overlap."""
        settings, shared = self._settings, dict[int, str]()
        signatures, signed = (
            np.zeros(len(texts), minhash.signature_type(settings)),
            np.zeros(len(texts), bool),
        )
        minima = None
        for piece in _pieces_of(texts) if texts and (self._overlaps or settings.dedup != "none") else ():
            text = folded(piece)
            shared |= self._overlaps(text) if self._overlaps else {}
            if settings.dedup != "none":
                own = words(text)
                signatures["digest"] += np.frombuffer(b"".join(minhash.digests(own)), "<u8").reshape(-1, 2)
            if settings.dedup == "near":
                found = minhash.minima(ngrams(own, settings.minhash.ngram), settings.minhash.hashes)
                minima = found if minima is None else np.minimum(minima, found)
        if minima is not None:
            signatures["hashes"], signed = minhash.shortened(minima)
        return signatures, signed, shared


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


def scan_shard(request: ScanRequest) -> Scanned:
    """Scan the shard that this array element stands for."""
    placement = Placement()
    inputs, threads = request.shards[placement.element], min(placement.cpus, _MOST_THREADS)
    reader, record = Reader(inputs, request.reading, cores=threads), Scanned()
    progress, rules = ByteProgress(reader.size), defaultdict[str, Counter[str]](Counter)
    paths = [shard_file(request.folder, placement.element, end) for end in ("removed", "signatures", "keys")]
    with ExitStack() as stack:
        removed, signatures, keys_file = (stack.enter_context(output_file(Path(path))) for path in paths)
        stack.enter_context(inputs_unchanged(inputs))
        keys = stack.enter_context(closing(KeyWriter(keys_file)))
        for scanned in in_order(BatchScanner(request), _small_batches(reader.batches()), threads):
            removed.write(
                (np.array(sorted(scanned.removed), np.int64) + record.documents).astype(NUMBER).data
            )
            signatures.write(b"" if request.settings.dedup == "none" else scanned.signatures.tobytes())
            keys.add(scanned.keys, scanned.places + record.documents)
            for place, (reason, rule) in sorted(scanned.removed.items()):
                rules[reason][rule] += 1
                if rules[reason][rule] <= EXAMPLES_A_RULE:
                    text = excerpt(scanned.texts[place])
                    record.examples.append(
                        Example(reason=reason, rule=rule, document=record.documents + place, text=text)
                    )
            record.documents += len(scanned.texts)
            progress.update(reader.position)
    record.keys, record.irregular = keys.count, reader.irregular
    record.rules = {reason: dict(counts) for reason, counts in rules.items()}
    record.file_sizes = {path: os.path.getsize(path) for path in paths}
    return record


def _small_batches(batches: Iterator[DocumentBatch]) -> Iterator[list[bytes]]:
    """A document that needs to be cut into pieces comes alone."""
    texts: list[bytes] = []
    size = 0
    for text in (text for batch in batches for text in batch.texts):
        if texts and (size + len(text) > _BATCH_BYTES or len(texts) == _BATCH_DOCUMENTS):
            yield texts
            texts, size = [], 0
        texts.append(text)
        size += len(text)
    if texts:
        yield texts


def _pieces_of(batch: list[bytes]) -> Iterator[list[bytes]]:
    """The batch itself, or its one long document in pieces that overlap, so that no n-gram is lost."""
    if len(text := batch[0]) <= _PIECE_BYTES:
        yield batch
        return
    for start in range(0, len(text), _PIECE_BYTES):
        yield [text[start : start + _PIECE_BYTES + _OVERLAP_BYTES].decode(errors="ignore").encode()]


if __name__ == "__main__":
    program.main(ScanRequest, scan_shard)
