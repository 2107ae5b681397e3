"""From a step to its sequences as text, and to the records that those came from. It needs no torch."""

import os
from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from jobs.contract import program
from jobs.contract.inspection import DocumentPlace, Inspected, InspectedSequence, InspectJob
from jobs.contract.origins import ORIGINS, SOURCES, ShardSources
from jobs.contract.placement import WORKDIR
from jobs.contract.train import TrainJob
from jobs.data.indexed import LEARNED, checked_tokens, document_starts, read_index
from jobs.train.checkpoints.resuming import going_on_from
from jobs.train.data.mixture import Mixture
from jobs.train.data.order import Place
from jobs.train.data.sequences import Sequences, WithoutSkipped, open_corpora, open_sequences


class _Inspector:
    def __init__(self, job: TrainJob, sequences: Sequences) -> None:
        self._job, self._sequences, folder = job, sequences, job.corpus.tokenizer_dir
        self._tokenizer = Tokenizer.from_file(f"{folder}/tokenizer.json") if folder else None
        self._shared = dict(zip(job.corpus.prefixes, job.shared_prefixes, strict=False))

    def __call__(self, number: int) -> InspectedSequence:
        corpus, place = self._job.corpus, self._sequences.place(number)
        given: Any = self._sequences[number]
        tokens = (
            checked_tokens(place.prefix)[place.start : place.stop] if corpus.shard_rows else given
        ).tolist()
        documents = _documents(self._shared.get(place.prefix, place.prefix), place)
        learnt = _learnt(place) if corpus.shard_rows else []
        text, offsets = self._decode(tokens, {*documents, *(end for span in learnt for end in span)})
        rejected = given.get("rejected_ids") if corpus.holds else None
        return InspectedSequence(
            text=text,
            tokens=tokens,
            documents=[
                DocumentPlace(corpus=place.corpus, file=file, record=record, start=offsets[first])
                for first, (file, record) in documents.items()
            ],
            learnt=[(offsets[first], offsets[last]) for first, last in learnt] if corpus.shard_rows else None,
            rejected=None if rejected is None else self._decode(rejected, set())[0],
            rejected_tokens=rejected,
        )

    def _decode(self, tokens: list[int], cuts: set[int]) -> tuple[str, dict[int, int]]:
        """The text, and where in it each of these tokens begins."""
        text, offsets = "", {0: 0}
        for first, last in pairwise(sorted(cuts | {0, len(tokens)})):
            # With the token before it, since some tokenizers drop the space in front of a first word.
            lead, whole = (self._text(tokens[max(0, first - 1) : end]) for end in (first, last))
            text += whole[len(lead) :] if whole.startswith(lead) else self._text(tokens[first:last])
            offsets[last] = len(text)
        return text, offsets

    def _text(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=False)) if self._tokenizer else ""


def _learnt(place: Place) -> list[tuple[int, int]]:
    flags = np.fromfile(f"{place.prefix}.mask", np.uint8, place.stop - place.start, offset=place.start)
    edges = np.flatnonzero(np.diff(flags & LEARNED, prepend=0, append=0)).tolist()
    return list(zip(edges[::2], edges[1::2], strict=True))


def _documents(prefix: str, place: Place) -> dict[int, tuple[str, int]]:
    """The file and the record of each, by its first token in the sequence."""
    if not (sources := _sources(prefix)):
        return {}
    origins, starts = (
        np.memmap(prefix + ORIGINS, "<u8", "r"),
        document_starts(prefix, place.start, place.stop),
    )
    return {max(0, first - place.start): sources.place_of(int(origins[n])) for n, first in starts.items()}


@lru_cache(64)
def _sources(prefix: str) -> ShardSources | None:
    """None for tokens that have no index, or a damaged one."""
    try:
        content, size = Path(prefix + SOURCES).read_bytes(), os.path.getsize(prefix + ORIGINS)
    except FileNotFoundError:
        return None
    is_whole = size == 8 * read_index(prefix).documents
    return ShardSources.if_whole(content, prefix + SOURCES, os.environ.get(WORKDIR, "")) if is_whole else None


def sequences_of(training: TrainJob, step: int, skipped: bool = False) -> Iterator[InspectedSequence]:
    """Open the data as training does at the run's start, and read one step's batch."""
    size = training.recipe.global_batch_size
    start = going_on_from(training.model_copy(update={"reached": 0}), None)
    sequences: Sequences | None = (
        Mixture(open_corpora(training, "train"), training, start)
        if training.corpus.parts
        else open_sequences(training, "train")
    )
    assert sequences is not None
    first = WithoutSkipped(sequences, training, start).in_first_order((step - 1) * size)
    numbers = (
        range(first - size * training.skipped_before(step), first) if skipped else range(first, first + size)
    )
    return map(_Inspector(training, sequences), numbers)


def inspect_step(job: InspectJob) -> Inspected:
    """Read a step's sequences."""
    return Inspected(sequences=list(sequences_of(job.training, job.step, job.skipped)))


if __name__ == "__main__":
    program.main(InspectJob, inspect_step)
