"""Score the documents that remain in a shard."""

import heapq
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import xxhash
from pydantic import TypeAdapter

from jobs.contract import program
from jobs.contract.atomic import output_file
from jobs.contract.curation import shard_file
from jobs.contract.errors import Mistake
from jobs.contract.placement import Placement
from jobs.contract.quality import Scored, ScoredText, ScoreRequest
from jobs.data.curation.applying import curated, kept_documents
from jobs.data.curation.quality.scorers import scorer_of
from jobs.data.curation.words import excerpt
from jobs.data.documents import Reader
from jobs.data.heap import keep_freed_memory
from jobs.data.input_checks import inputs_unchanged
from jobs.data.progress import ByteProgress
from jobs.data.rows import small_batches
from jobs.data.threads import in_order

SCORE = np.dtype("<f4")
SAMPLES = TypeAdapter(list[ScoredText])
_SAMPLED = 256
"""The starts of this many texts are stored, so that any cut has examples near it."""
_BATCH_BYTES, _MOST_THREADS = 1 << 19, 8


def score_shard(request: ScoreRequest) -> Scored:
    """Score the shard that this array element stands for."""
    keep_freed_memory()
    element, scorer = Placement().element, scorer_of(request.classifier, request.label)
    shard, samples, parts = request.shards[element], list[tuple[int, int, str]](), list[np.ndarray]()
    threads, count = min(Placement().cpus, _MOST_THREADS) if request.classifier.kind == "trained" else 1, 0
    with inputs_unchanged(shard.inputs):
        for texts, own in in_order(lambda texts: (texts, scorer(texts)), _texts(request, element), threads):
            parts.append(own.astype(SCORE))
            _sample(samples, texts, count)
            count += len(texts)
    # Adding 0 leaves no -0.0, whose bits would sort below those of 0.0.
    scores, numbers = (
        np.concatenate([np.empty(0, SCORE), *parts]) + SCORE.type(0),
        np.flatnonzero(kept_documents(shard.drops)),
    )
    if not np.isfinite(scores).all():
        raise Mistake("data.curate.quality: the classifier gave a score that is no number.")
    shown = [
        ScoredText(score=scores[n], shard=element, document=numbers[n], text=text) for _, n, text in samples
    ]
    contents = {"scores": scores.tobytes(), "samples": SAMPLES.dump_json(shown)}
    paths = {ending: shard_file(request.folder, element, ending) for ending in contents}
    for ending, path in paths.items():
        with output_file(Path(path)) as file:
            file.write(contents[ending])
    extremes = {"lowest": scores.min(), "highest": scores.max()} if count else {}
    return Scored(
        documents=count, file_sizes={path: os.path.getsize(path) for path in paths.values()}, **extremes
    )


def _texts(request: ScoreRequest, element: int) -> Iterator[list[bytes]]:
    reader = Reader((shard := request.shards[element]).inputs, request.reading)
    progress = ByteProgress(reader.size)
    for batch in curated(reader.batches(), shard.drops, request.rewriting):
        yield from (each.texts for each in small_batches(batch, _BATCH_BYTES))
        progress.update(reader.position)


def _sample(samples: list[tuple[int, int, str]], texts: list[bytes], first: int) -> None:
    """Keep in the heap those with the highest hashes, each with its number among the scored."""
    for number, text in enumerate(texts, first):
        key = xxhash.xxh3_64_intdigest(text)
        if len(samples) < _SAMPLED:
            heapq.heappush(samples, (key, number, excerpt(text)))
        elif key > samples[0][0]:
            heapq.heapreplace(samples, (key, number, excerpt(text)))


if __name__ == "__main__":
    program.main(ScoreRequest, score_shard)
