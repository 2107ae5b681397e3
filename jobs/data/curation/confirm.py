"""Compare a shard's candidate pairs on their whole signatures, and write its drop list, NNNNN.drops."""

import os

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

from collections.abc import Iterator
from contextlib import closing

import numpy as np

from jobs.contract import program
from jobs.contract.curation import EXAMPLES_A_RULE, Confirmed, ConfirmRequest, Example, shard_file
from jobs.contract.placement import Placement
from jobs.data.curation.applying import write_drops
from jobs.data.curation.match import database, listed, pairs_query
from jobs.data.curation.minhash import signature_type
from jobs.data.curation.record_parts import part_count, text_of_records
from jobs.data.curation.redaction import Redactor
from jobs.data.documents import NUMBER, Reader

_KEPT, _REMOVED, _NEAR, _EXACT = range(4)
_PAIRS_AT_ONCE = 1 << 16
_DOCUMENT = (1 << 32) - 1
_SEARCHED_BYTES = 6 << 20
"""Examples come from this much of a shard's text."""


def confirm_shard(request: ConfirmRequest) -> Confirmed:
    """Decide on the shard that this array element stands for."""
    element, scans = Placement().element, request.match.scans
    signatures = [shard_file(scan.folder, n, "signatures") for scan in scans for n in range(scan.shards)]
    shard, kind = len(signatures) - scans[-1].shards + element, signature_type(request.settings)
    verdicts = np.zeros(request.documents[element], np.uint8)
    verdicts[np.fromfile(shard_file(scans[-1].folder, element, "removed"), NUMBER)] = _REMOVED
    originals: dict[tuple[int, int], int] = {}
    for ids, firsts in _pairs(request, shard):
        own, theirs = _rows(signatures, ids, kind), _rows(signatures, firsts, kind)
        found = np.where(_are_near(own["hashes"] == theirs["hashes"], request), _NEAR, _KEPT)
        found[(own["digest"] == theirs["digest"]).all(axis=1)] = _EXACT
        np.maximum.at(verdicts, ids & _DOCUMENT, found.astype(np.uint8))
        for verdict in (_NEAR, _EXACT):
            for place in sorted(np.flatnonzero(found == verdict), key=ids.__getitem__)[: 4 * EXAMPLES_A_RULE]:
                originals.setdefault((verdict, int(ids[place] & _DOCUMENT)), int(firsts[place]))
    path, redactions = (
        shard_file(request.folder, element, "drops"),
        shard_file(scans[-1].folder, element, "redactions"),
    )
    return Confirmed(
        drops=write_drops(path, verdicts == _KEPT, redactions, request.settings.redacted_kinds),
        dropped=np.count_nonzero(verdicts),
        exact=int((verdicts == _EXACT).sum()),
        near=int((verdicts == _NEAR).sum()),
        examples=_examples(
            request, element, {n: (v, first) for (v, n), first in originals.items() if verdicts[n] == v}
        ),
    )


def _are_near(agree: np.ndarray, request: ConfirmRequest) -> np.ndarray:
    """A record's parts take turns in its signature, and each must be alike."""
    count = part_count(request.reading.format)
    parts = [agree[:, first::count] for first in range(count)]
    least = request.settings.minhash.similarity
    return np.all([part.sum(axis=1) >= least * part.shape[1] for part in parts], axis=0) & bool(
        agree.shape[1]
    )


def _pairs(request: ConfirmRequest, shard: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the candidate pairs in the order of the earlier document, whose signatures lie in many files."""
    if not request.match.ranges:
        return
    files = listed([shard_file(request.match.folder, n, "pairs") for n in range(request.match.ranges)])
    stored = (
        f"SELECT DISTINCT id, first FROM read_parquet({files}, hive_partitioning = false) "
        f"WHERE id BETWEEN {shard << 32} AND {(shard << 32) + _DOCUMENT}"
    )
    query = pairs_query(request.match, 0, range(shard, shard + 1)) if request.match.is_small else stored
    with database(request.folder, Placement().element, Placement().cpus) as db:
        db.execute(f"{query} ORDER BY first, id")
        while pairs := db.fetchmany(_PAIRS_AT_ONCE):
            ids, firsts = np.array(pairs, np.int64).T
            yield ids, firsts


def _rows(paths: list[str], ids: np.ndarray, kind: np.dtype) -> np.ndarray:
    """Read one by one. A mapped file would count as memory, and a disk's error would be a bus error."""
    wanted, places = np.unique(ids, return_inverse=True)
    content = bytearray()
    for some in np.split(wanted, np.flatnonzero(np.diff(wanted >> 32)) + 1):
        with open(paths[some[0] >> 32], "rb", buffering=0) as file:
            for offset in ((some & _DOCUMENT) * kind.itemsize).tolist():
                content += os.pread(file.fileno(), kind.itemsize, offset)
    return np.frombuffer(content, kind)[places]


def _examples(request: ConfirmRequest, element: int, known: dict[int, tuple[int, int]]) -> list[Example]:
    """`known` has the verdict and the original of some documents."""
    wanted = [
        n for v in (_EXACT, _NEAR) for n in sorted(n for n in known if known[n][0] == v)[:EXAMPLES_A_RULE]
    ]
    examples: list[Example] = []
    first = size = 0
    reader = Reader(request.shards[element], request.reading, text_of_records(request.reading.format))
    redactor = Redactor(request.settings.redact, request.filter_files)
    with closing(reader.batches()) as batches, redactor.in_errors():
        while len(examples) < len(wanted) and size < _SEARCHED_BYTES and (batch := next(batches, None)):
            for number in (n for n in wanted if first <= n < first + len(batch.texts)):
                (verdict, original), text = known[number], redactor.example(batch.texts[number - first])
                reason = "exact" if verdict == _EXACT else "near"
                examples.append(
                    Example(reason=reason, document=number, text=text, original=divmod(original, 1 << 32))
                )
            first, size = first + len(batch.texts), size + sum(map(len, batch.texts))
    return examples


if __name__ == "__main__":
    program.main(ConfirmRequest, confirm_shard)
