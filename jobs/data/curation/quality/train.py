"""Train a classifier to tell the user's good examples from a sample of the corpus, as DCLM does."""

import heapq
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from scipy import optimize, sparse, special

from jobs.contract import program
from jobs.contract.atomic import output_file
from jobs.contract.errors import Mistake
from jobs.contract.quality import Classifier, TrainClassifierRequest
from jobs.contract.shards import Input
from jobs.data.curation.applying import curated
from jobs.data.curation.quality.linear import BITS, Features, features_of, scores_of
from jobs.data.documents import Reader, values_of
from jobs.data.heap import keep_freed_memory
from jobs.data.input_checks import inputs_unchanged
from jobs.data.rows import WHOLE_RECORD, field_of

_KEY = "data.curate.quality.good"
_PIECE_BYTES, _MOST_BYTES, _MOST_EXAMPLES = 4096, 32_000_000, 200_000
"""The last two are for each side, and keep the job under 1 GB."""
_SAMPLED_FROM_BYTES = 2_000_000_000
_LEAST_EXAMPLES, _HELD_OUT_SHARE = 10, 0.1
_PENALTY, _ITERATIONS, _TEXTS_AT_ONCE = 1e-5, 25, 256


def train_classifier(request: TrainClassifierRequest) -> Classifier:
    """Train on the good examples and the corpus, and measure on a tenth of each that is held out."""
    keep_freed_memory()
    with inputs_unchanged(
        [*request.good, *(file for each in request.shards.values() for file in each.inputs)]
    ):
        good = _sample(piece for file in request.good for piece in _good_pieces(file, request))
        if len(good) < _LEAST_EXAMPLES:
            raise Mistake(
                f"{_KEY} holds {len(good)} different examples, and needs at least {_LEAST_EXAMPLES}. "
                "Thousands give a far better classifier. In plain text, each 4 KiB is one example."
            )
        known = set(good)
        others = _sample(
            (each for each in _corpus_pieces(request) if each not in known), max(10 * len(good), 5000)
        )
    if len(others) < _LEAST_EXAMPLES:
        raise Mistake(f"{_KEY}: only {len(others)} documents of the corpus remain beside those examples.")
    held_out = [max(1, round(_HELD_OUT_SHARE * len(side))) for side in (good, others)]
    weights = fit(good[held_out[0] :], others[held_out[1] :])
    right = [_scores(weights, good[: held_out[0]]) > 0, _scores(weights, others[: held_out[1]]) <= 0]
    with output_file(Path(request.path)) as file:
        file.write(weights.data)
    return Classifier(
        path=request.path,
        file_sizes={request.path: weights.nbytes},
        accuracy=float(np.mean([each.mean() for each in right])),
        good=len(good),
        sampled=len(others),
    )


def _good_pieces(file: Input, request: TrainClassifierRequest) -> Iterator[bytes]:
    """A record gives its text field, or else all of its text, so chats serve too."""

    def as_text(record: dict[str, Any]) -> Any:
        texts = (field_of(record, name) for name in (request.reading.text_field, "text", "Text", "content"))
        return next((each for each in texts if isinstance(each, str)), None) or values_of(record)

    reading = request.reading.model_copy(update={"text_field": WHOLE_RECORD, "exclude_subsets": []})
    for batch in Reader([file], reading, as_text).batches():
        for text in batch.texts:
            yield from (_piece(text, start) for start in range(0, len(text), _PIECE_BYTES))


def _corpus_pieces(request: TrainClassifierRequest) -> Iterator[bytes]:
    """One piece of each document, from anywhere in it, since the examples' pieces aren't all beginnings."""
    for shard in request.shards.values():
        with closing(Reader(shard.inputs, request.reading).batches()) as batches:
            left = _SAMPLED_FROM_BYTES // len(request.shards)
            for batch in curated(batches, shard.drops, request.rewriting):
                for text in batch.texts:
                    yield _piece(text, len(text) % -(-len(text) // _PIECE_BYTES) * _PIECE_BYTES)
                if (left := left - sum(map(len, batch.texts))) < 0:
                    break


def _piece(text: bytes, start: int) -> bytes:
    if len(text) <= _PIECE_BYTES:
        return text
    start = min(start, len(text) - _PIECE_BYTES // 2)
    return text[start : start + _PIECE_BYTES].decode(errors="ignore").encode()


def _sample(texts: Iterator[bytes], most: int = _MOST_EXAMPLES) -> list[bytes]:
    """The different texts with the highest hashes, so the order that they come in doesn't matter."""
    heap, held, size = list[int](), dict[int, bytes](), 0
    for text in texts:
        if (key := xxhash.xxh3_64_intdigest(text)) not in held:
            heapq.heappush(heap, key)
            held[key], size = text, size + len(text)
            while size > _MOST_BYTES or len(heap) > min(most, _MOST_EXAMPLES):
                size -= len(held.pop(heapq.heappop(heap)))
    return [held[key] for key in sorted(held)]


def _in_batches(texts: list[bytes]) -> Iterator[Features]:
    return (features_of(texts[at : at + _TEXTS_AT_ONCE]) for at in range(0, len(texts), _TEXTS_AT_ONCE))


def _scores(weights: np.ndarray, texts: list[bytes]) -> np.ndarray:
    return np.concatenate([scores_of(weights, each) for each in _in_batches(texts)])


def fit(good: list[bytes], others: list[bytes]) -> np.ndarray:
    """Logistic regression, in which both sides weigh the same. Returns the weights for `scores_of`."""
    matrix, used, scales = _design(list(_in_batches(good + others)))
    signs = np.repeat([1.0, -1.0], [len(good), len(others)])
    shares = np.repeat([0.5 / len(good), 0.5 / len(others)], [len(good), len(others)])

    def loss_and_gradient(point: np.ndarray) -> tuple[float, np.ndarray]:
        own, bias = point[:-1], point[-1]
        margins = signs * (matrix @ own.astype(np.float32) + bias)
        pulls = -signs * shares * special.expit(-margins)
        gradient = np.append(matrix.T @ pulls.astype(np.float32) + _PENALTY * own, pulls.sum())
        return float(shares @ np.logaddexp(0, -margins) + _PENALTY / 2 * own @ own), gradient

    options = {"maxiter": _ITERATIONS, "maxcor": 3}
    best = optimize.minimize(
        loss_and_gradient, np.zeros(len(used) + 1), jac=True, method="L-BFGS-B", options=options
    ).x
    weights = np.zeros((1 << BITS) + 1, "<f4")
    weights[used], weights[-1] = best[:-1] * scales, best[-1]
    return weights


def _design(batches: list[Features]) -> tuple[Any, np.ndarray, np.ndarray]:
    """The texts' matrix, the features that are its columns, and what each of those was multiplied by.

    A feature that occurs once or twice teaches nothing. Frequent ones are scaled down.
    """
    numbers = np.concatenate([each.numbers.reshape(-1) for each in batches])
    counts = np.concatenate([np.diff(each.borders) for each in batches])
    lengths = np.concatenate([each.lengths for each in batches])
    batches.clear()
    seen = np.bincount(numbers, minlength=1 << BITS)
    used = np.flatnonzero(seen >= min(3, seen.max()))
    scales = (np.sqrt(lengths.mean()) * np.log1p(len(numbers) / seen[used]) / 8).astype(np.float32)
    columns, scale_of = np.zeros(1 << BITS, np.int32), np.zeros(1 << BITS, np.float32)
    columns[used], scale_of[used] = np.arange(len(used)), scales
    values = scale_of[numbers] / np.repeat(lengths.astype(np.float32), 2 * counts)
    rows = np.append(0, np.cumsum(2 * counts)).astype(np.int32)
    return sparse.csr_array((values, columns[numbers], rows), (len(counts), len(used))), used, scales


if __name__ == "__main__":
    program.main(TrainClassifierRequest, train_classifier)
