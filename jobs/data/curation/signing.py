"""The signatures of a batch of texts, and the benchmarks that they overlap."""

import zlib
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jobs.contract.curation import ScanRequest
from jobs.data.curation import minhash
from jobs.data.curation.benchmarks import Overlaps
from jobs.data.curation.record_parts import BETWEEN_PARTS, gist, part_count
from jobs.data.curation.words import Hashes, folded, ngrams, words

_PIECE_BYTES = 4 << 20
_OVERLAP_BYTES = 4096


class Signed(NamedTuple):
    signatures: np.ndarray
    has_hashes: np.ndarray
    """Which have enough words for a MinHash."""
    overlaps: dict[int, str]
    """By place, the name of a benchmark."""


class Signer:
    def __init__(self, request: ScanRequest) -> None:
        self._settings, self._parts = request.settings, part_count(request.reading.format)
        self._overlaps = Overlaps(request.benchmarks) if request.benchmarks else None
        self.signature_type = minhash.signature_type(request.settings)

    def __call__(self, texts: list[bytes]) -> Signed:
        dedup, shared, minima = self._settings.dedup, dict[int, str](), None
        signatures, has_hashes = np.zeros(len(texts), self.signature_type), np.zeros(len(texts), bool)
        for piece in _pieces_of(texts) if texts and (self._overlaps or dedup != "none") else ():
            text = folded(piece)
            shared |= self._overlaps(text) if self._overlaps else {}
            if dedup != "none":
                own = words(text)
                signatures["digest"] += _digests(own)
            if dedup == "near" and self._parts == 1:
                minima = self._minima(own) if minima is None else np.minimum(minima, self._minima(own))
        if minima is not None:
            signatures["hashes"], has_hashes = minhash.shortened(minima)
        elif dedup == "near" and texts:
            signatures["hashes"], has_hashes = self._hashes_by_part(texts), ~has_hashes
        return Signed(signatures, has_hashes, shared)

    def _minima(self, own: Hashes) -> np.ndarray:
        return minhash.minima(ngrams(own, self._settings.minhash.ngram), self._settings.minhash.hashes)

    def _hashes_by_part(self, texts: list[bytes]) -> np.ndarray:
        """The parts take turns in the signature, so each band has all. A short one must be the same."""
        records = [text.split(BETWEEN_PARTS.encode()) for text in texts]
        parts = (part for record in records for part in record)
        own = words(folded([part[:_PIECE_BYTES].decode(errors="ignore").encode() for part in parts]))
        hashes, is_long = minhash.shortened(self._minima(own))
        places = np.arange(hashes.shape[1])
        whole = _digests(own).view("<u2")[:, places // self._parts % 8]
        by_part = np.where(is_long[:, None], hashes, whole).reshape(len(texts), self._parts, -1)
        gists = np.array([zlib.crc32(gist(record)) & 0xFFFF for record in records], np.uint16)
        return by_part[:, places % self._parts, places] ^ gists[:, None]


def _digests(own: Hashes) -> np.ndarray:
    return np.frombuffer(b"".join(minhash.digests(own)), "<u8").reshape(-1, 2)


def _pieces_of(batch: list[bytes]) -> Iterator[list[bytes]]:
    """The batch itself, or its one long document in pieces that overlap, so that no n-gram is lost."""
    if len(text := batch[0]) <= _PIECE_BYTES:
        yield batch
        return
    for start in range(0, len(text), _PIECE_BYTES):
        yield [text[start : start + _PIECE_BYTES + _OVERLAP_BYTES].decode(errors="ignore").encode()]
