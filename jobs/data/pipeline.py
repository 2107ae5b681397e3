"""One shard, from its files to `.bin` and `.idx`: reading, encoding and writing go on at once."""

import ctypes
import gc
import itertools
import os
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import psutil

from jobs.contract.data import ReadingSettings
from jobs.contract.errors import Mistake
from jobs.contract.shards import Counts, ShardRequest, TokenizedShard
from jobs.data.curation.applying import curated
from jobs.data.digest import new_digest
from jobs.data.documents import Reader
from jobs.data.encoders import Encoded, FastEncoder, ReferenceEncoder, Unsuitable
from jobs.data.indexed import IndexedWriter, token_dtype, write_indexed
from jobs.data.input_checks import inputs_unchanged
from jobs.data.origins import keeping_origins
from jobs.data.progress import ByteProgress, note
from jobs.data.rows import DocumentBatch
from jobs.data.vocabulary import Vocabulary

_FIRST_CHECK = 16
_BATCHES_BETWEEN_CHECKS = 4
_CACHE_BYTES_PER_CORE = 120_000_000
_LONG_DOCUMENT = 500
_MOST_SUBSETS = 200
_MOST_BATCHES = 32


def tokenize_shard(
    shard: ShardRequest, vocabulary: Vocabulary, reading: ReadingSettings, cores: int
) -> TokenizedShard:
    # Both libraries size their thread pools from this, when they first use them.
    os.environ["RAYON_NUM_THREADS"] = str(cores)
    reference = ReferenceEncoder(vocabulary.tokenizer, reading.match_special_tokens)
    try:
        fast = FastEncoder(vocabulary.definition, reading.match_special_tokens, reference)
        return _Pass(fast, vocabulary, cores).run(shard, reading)
    except Unsuitable as reason:
        note(f"Using tokenizers, which is much slower: {reason}.")
    # From the start: what gigatoken made before its error was found can't be trusted.
    return _Pass(reference, vocabulary, cores).run(shard, reading)


@dataclass(frozen=True)
class _Finished:
    """A batch as it is stored."""

    tokens: np.ndarray
    lengths: np.ndarray
    sizes: list[int]
    subsets: list[str]
    rerouted: int


class _Pass:
    def __init__(self, encoder: FastEncoder | ReferenceEncoder, vocabulary: Vocabulary, cores: int) -> None:
        self._encoder = encoder
        self._vocabulary = vocabulary
        self._cores = min(cores, _MOST_BATCHES)
        self._subsets: dict[str, Counts] = {}
        self._rerouted = 0
        self._bytes = 0
        self._digest = new_digest()
        self._process = psutil.Process()
        self._ceiling = self._memory() + self._cores * _CACHE_BYTES_PER_CORE

    def run(self, shard: ShardRequest, reading: ReadingSettings) -> TokenizedShard:
        # What has been loaded stays to the end, so no collection need look at it again.
        gc.freeze()
        gc.enable()
        reader = Reader(shard.inputs, reading, cores=self._cores)
        with (
            write_indexed(shard.prefix, self._vocabulary.size, shard.with_sums) as writer,
            inputs_unchanged(shard.inputs),
            keeping_origins(shard, reader) as keep_origins,
        ):
            self._pump(reader, shard, writer, keep_origins)
            if not (self._subsets or shard.may_be_empty):
                raise Mistake(f"{shard.inputs[0].label} holds no documents, so nothing was written.")
        for problem in reader.bad.first:
            note(f"Skipped {problem}.")
        return TokenizedShard(
            key=shard.key,
            prefix=shard.prefix,
            counts=Counts.total(self._subsets.values()),
            subsets=dict(sorted(self._subsets.items())),
            irregular=reader.irregular,
            encoder=self._encoder.name,
            rerouted=self._rerouted,
            format_checked=True,
            is_summed=shard.with_sums,
            digest=self._digest.hexdigest(),
        ).measured()

    def _pump(
        self,
        reader: Reader,
        shard: ShardRequest,
        writer: IndexedWriter,
        keep_origins: Callable[[list[int]], object],
    ) -> None:
        progress = ByteProgress(reader.size)
        # gigatoken has one worker for each core, and a caller that finds none free spins.
        at_once = self._cores if isinstance(self._encoder, FastEncoder) else 1
        pending: deque[Future[None]] = deque()
        with ThreadPoolExecutor(at_once) as encoding, ThreadPoolExecutor(1) as writing:
            for number, batch in enumerate(curated(reader.batches(), shard.drops, shard.rewriting)):
                keep_origins(batch.origins)
                pending.append(
                    writing.submit(self._store, encoding.submit(self._encode, batch, number), writer)
                )
                if len(pending) > at_once + 1:
                    pending.popleft().result()
                if isinstance(self._encoder, FastEncoder) and self._memory() > self._ceiling:
                    _drain(pending)
                    self._release_memory(self._encoder)
                progress.update(reader.position, self._bytes)
            _drain(pending)

    def _encode(self, batch: DocumentBatch, number: int) -> _Finished:
        if isinstance(self._encoder, FastEncoder) and number % _BATCHES_BETWEEN_CHECKS == 0:
            self._encoder.check(batch.texts, 1 if number else _FIRST_CHECK)
        encoded = self._encoder.encode(batch.texts)
        if (start := self._vocabulary.start_id) is not None:
            places = np.cumsum(encoded.lengths) - encoded.lengths
            encoded = Encoded(np.insert(encoded.ids, places, start), encoded.lengths + 1, encoded.rerouted)
        tokens = _with_ends(encoded, self._vocabulary)
        return _Finished(
            tokens, encoded.lengths + 1, list(map(len, batch.texts)), batch.subsets, encoded.rerouted
        )

    def _store(self, coming: Future[_Finished], writer: IndexedWriter) -> None:
        batch = coming.result()
        writer.add(batch.tokens, batch.lengths)
        self._digest.update(batch.tokens.data)
        self._rerouted += batch.rerouted
        self._bytes += sum(batch.sizes)
        names = {name: code for code, name in enumerate(dict.fromkeys(batch.subsets))}
        codes = np.array([names[name] for name in batch.subsets])
        sums = (
            np.bincount(codes, weights).astype(int).tolist() for weights in (None, batch.lengths, batch.sizes)
        )
        for name, documents, tokens, size in zip(names, *sums, strict=True):
            listed = name if name in self._subsets or len(self._subsets) < _MOST_SUBSETS else "(others)"
            counts = self._subsets.setdefault(listed, Counts())
            counts.documents += documents
            counts.tokens += tokens
            counts.bytes += size

    def _memory(self) -> int:
        return self._process.memory_info().rss

    def _release_memory(self, encoder: FastEncoder) -> None:
        encoder.forget_words()
        # glibc keeps what its threads have freed, unless it is asked.
        if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
            trim(0)
        # What is still held isn't the cache's, and mustn't have it emptied at every batch.
        self._ceiling = max(self._ceiling, self._memory() + self._cores * _CACHE_BYTES_PER_CORE // 2)


def _with_ends(encoded: Encoded, vocabulary: Vocabulary) -> np.ndarray:
    """The ids in their stored type, with the end token after each document."""
    ids, ends = encoded.ids.astype(token_dtype(vocabulary.size)), np.cumsum(encoded.lengths)
    if len(ids) < _LONG_DOCUMENT * len(ends):
        return np.insert(ids, ends, vocabulary.eod_id)
    # np.insert goes token by token, and this goes document by document.
    content, end = ids.data, np.array(vocabulary.eod_id, ids.dtype).tobytes()
    documents = [content[start:stop] for start, stop in itertools.pairwise([0, *ends.tolist()])]
    return np.frombuffer(end.join([*documents, b""]), ids.dtype)


def _drain(pending: deque[Future[None]]) -> None:
    while pending:
        pending.popleft().result()
