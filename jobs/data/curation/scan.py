"""Read a shard once: filter its documents, look for benchmarks in them, and sign those that remain.

NNNNN.removed      the numbers of the documents that are filtered or contaminated
NNNNN.signatures   a row for every document, so that any can be read by its number
NNNNN.keys         Parquet: each remaining document's number under the key of its digest and of each band
NNNNN.redactions   what `redaction.py` says, if anything is to be redacted
"""

import os

# No linear algebra is done here, and starting OpenBLAS's threads costs more than loading numpy.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

from collections.abc import Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jobs.contract import program
from jobs.contract.atomic import output_file
from jobs.contract.curation import EXAMPLES_A_RULE, Example, Scanned, ScanRequest, shard_file
from jobs.contract.placement import Placement
from jobs.data.curation import minhash
from jobs.data.curation.keys import KeyWriter
from jobs.data.curation.record_parts import text_of_records
from jobs.data.curation.redaction import Redactor
from jobs.data.curation.screening import Screened, Screening
from jobs.data.curation.signing import Signer
from jobs.data.documents import NUMBER, Reader
from jobs.data.heap import keep_freed_memory
from jobs.data.input_checks import inputs_unchanged
from jobs.data.progress import ByteProgress
from jobs.data.rows import DocumentBatch, small_batches
from jobs.data.threads import in_order

_MOST_THREADS = 8
"""Beyond these, the GIL leaves little to gain, and memory still grows."""
_BATCH_BYTES = 1 << 19


class ScannedBatch(NamedTuple):
    screened: Screened
    signatures: np.ndarray
    keys: np.ndarray
    places: np.ndarray
    """Of each key's document."""
    redactions: np.ndarray


class BatchScanner:
    def __init__(self, request: ScanRequest, redactor: Redactor) -> None:
        self._settings, self._redactor = request.settings, redactor
        self._screening, self._signer = Screening(request), Signer(request)

    def __call__(self, batch: DocumentBatch) -> ScannedBatch:
        screened = self._screening(batch)
        texts, removed, redactions = screened.texts, screened.removed, self._redactions(screened)
        left = np.array([place for place in range(len(texts)) if place not in removed], np.int64)
        signatures = np.zeros(len(texts), self._signer.signature_type)
        signatures[left], has_hashes, shared = self._signer([texts[place] for place in left.tolist()])
        removed |= {int(left[number]): ("contaminated", name) for number, name in shared.items()}
        remains = np.full(len(left), self._settings.dedup != "none")
        remains[list(shared)] = False
        keys, places = signatures["digest"][left[remains], 0], left[remains]
        if self._settings.dedup == "near":
            banded, bands = left[remains & has_hashes], self._settings.minhash.bands
            keys = np.append(keys, minhash.band_keys(signatures["hashes"][banded], bands))
            places = np.append(places, np.repeat(banded, bands))
        return ScannedBatch(screened, signatures, keys.view(np.int64), places, redactions)

    def _redactions(self, screened: Screened) -> np.ndarray:
        """A document that a user's function leaves empty is removed."""
        rows, kinds = [], self._redactor.kinds
        for place, text in enumerate(screened.texts if kinds else ()):
            if place not in screened.removed:
                left, counts = self._redactor(text)
                if any(counts):
                    rows.append([place, *counts])
                if any(counts) and not left.strip():
                    screened.removed[place] = ("filtered", f"emptied by {kinds[0]}")
        return np.array(rows, NUMBER).reshape(-1, 1 + len(kinds))


def scan_shard(request: ScanRequest) -> Scanned:
    """Scan the shard that this array element stands for."""
    keep_freed_memory()
    placement, redactor = Placement(), Redactor(request.settings.redact, request.filter_files)
    inputs, threads = request.shards[placement.element], min(placement.cpus, _MOST_THREADS)
    reader, record = (
        Reader(inputs, request.reading, text_of_records(request.reading.format), threads),
        Scanned(),
    )
    endings = ["removed", "signatures", "keys", *["redactions"] * bool(redactor.kinds)]
    paths = {ending: shard_file(request.folder, placement.element, ending) for ending in endings}
    with ExitStack() as stack, redactor.in_errors():
        files = {ending: stack.enter_context(output_file(Path(path))) for ending, path in paths.items()}
        stack.enter_context(inputs_unchanged(inputs))
        keys = stack.enter_context(closing(KeyWriter(files["keys"])))
        for scanned in in_order(BatchScanner(request, redactor), _batches(reader), threads):
            removed = np.array(sorted(scanned.screened.removed), NUMBER)
            files["removed"].write((removed + record.documents).data)
            files["signatures"].write(
                b"" if request.settings.dedup == "none" else scanned.signatures.tobytes()
            )
            keys.add(scanned.keys, scanned.places + record.documents)
            if len(scanned.redactions):
                scanned.redactions[:, 0] += record.documents
                files["redactions"].write(scanned.redactions.tobytes())
            _count(record, scanned.screened, redactor)
    record.keys, record.irregular = keys.count, reader.irregular
    record.file_sizes = {path: os.path.getsize(path) for path in paths.values()}
    return record


def _batches(reader: Reader) -> Iterator[DocumentBatch]:
    progress = ByteProgress(reader.size)
    for batch in reader.batches():
        yield from small_batches(batch, _BATCH_BYTES)
        progress.update(reader.position)


def _count(record: Scanned, batch: Screened, redactor: Redactor) -> None:
    for place, (reason, rule) in sorted(batch.removed.items()):
        counts = record.rules.setdefault(reason, {})
        counts[rule] = counts.get(rule, 0) + 1
        if counts[rule] <= EXAMPLES_A_RULE:
            text, number = redactor.example(batch.texts[place]), record.documents + place
            record.examples.append(Example(reason=reason, rule=rule, document=number, text=text))
    for (language, is_removed), count in batch.languages.items():
        seen, removed = record.languages.get(language, (0, 0))
        record.languages[language] = (seen + count, removed + count * is_removed)
    record.documents, record.addressed = (
        record.documents + len(batch.texts),
        record.addressed + batch.addressed,
    )


if __name__ == "__main__":
    program.main(ScanRequest, scan_shard)
