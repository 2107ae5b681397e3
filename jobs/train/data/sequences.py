"""The splits of a corpus, and their sequences by number, from memory-mapped shards or made up."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, Protocol

import numpy as np

from jobs.contract.data import Corpus, share_of
from jobs.contract.errors import Mistake
from jobs.contract.train import Checkpoint, TrainJob
from jobs.data.block_sums import Checked
from jobs.data.indexed import checked_tokens
from jobs.train.data.chat_rows import ChatRows
from jobs.train.data.order import Blend, Place, mix
from jobs.train.data.records import Records

Part = Literal["train", "validation", "test"]
_PARTS = ("train", "validation", "test")


class TokenRange(NamedTuple):
    prefix: str
    start: int
    stop: int


def token_ranges(corpus: Corpus, split: Sequence[float], part: Part) -> list[TokenRange]:
    """Return one range for each shard, which may be empty. Every shard is cut in the same shares."""
    shares = (share_of(tokens, split, _PARTS.index(part)) for tokens in corpus.shard_tokens)
    return [
        TokenRange(prefix, own.start, own.stop) for prefix, own in zip(corpus.prefixes, shares, strict=True)
    ]


class Sequences(Protocol):
    size: int
    """How many there are before they repeat."""

    def __getitem__(self, number: int) -> np.ndarray:
        """The context and one token more, which is the last label. Of chats, `ChatRows` says."""

    def place(self, number: int) -> Place:
        """Where that lies."""


def open_sequences(job: TrainJob, part: Part) -> Sequences | None:
    """None where this part of the split is too small for one sequence."""
    if not job.corpus.prefixes:
        return _Synthetic(job, part)
    if job.corpus.shard_rows:
        shares = [share_of(rows, job.recipe.split, _PARTS.index(part)) for rows in job.corpus.shard_rows]
        return (Records if job.corpus.holds else ChatRows)(job, shares) if any(shares) else None
    ranges = token_ranges(job.corpus, job.recipe.split, part)
    sizes = [max(0, stop - start - 1) // job.recipe.model.context for _, start, stop in ranges]
    if not any(size and weight for size, weight in zip(sizes, job.settings.weights or sizes, strict=True)):
        return None
    return _Mapped(job, ranges, Blend(sizes, job.settings.weights, job.settings.seed))


def open_corpora(job: TrainJob, part: Part) -> dict[str, Sequences]:
    """A mixture's, without any that is too small. Each is shuffled by its name, whatever the others are."""
    found = {}
    for name, corpus in job.corpus.by_name().items():
        settings = job.settings.model_copy(update={"seed": mix(job.settings.seed, *name.encode())})
        found[name] = open_sequences(job.model_copy(update={"corpus": corpus, "settings": settings}), part)
    return {name: sequences for name, sequences in found.items() if sequences is not None}


def batches_skipped(job: TrainJob, start: Checkpoint, step: int) -> int:
    """Count the batches that are skipped before `step`, which comes after `start`."""
    return start.skipped_batches + sum(
        count for before, count in job.skips.items() if start.step < before <= step
    )


class WithoutSkipped:
    """The training data, numbered so that step `n` takes batch `n - 1` whatever was skipped before it."""

    def __init__(self, sequences: Sequences, job: TrainJob, start: Checkpoint) -> None:
        self.size = sequences.size
        # A copy, since training counts its steps in the original.
        self._sequences, self._job, self._start = sequences, job, start.model_copy()

    def __getitem__(self, number: int) -> np.ndarray:
        return self._sequences[self.in_first_order(number)]

    def place(self, number: int) -> Place:
        return self._sequences.place(self.in_first_order(number))

    def in_first_order(self, number: int) -> int:
        size = self._job.recipe.global_batch_size
        return number + batches_skipped(self._job, self._start, number // size + 1) * size


class _Mapped:
    def __init__(self, job: TrainJob, ranges: list[TokenRange], blend: Blend) -> None:
        self.size = blend.size
        self._ranges, self._blend = ranges, blend
        self._context, self._vocab_size = job.recipe.model.context, job.vocab_size
        self._open: dict[str, Checked] = {}

    def place(self, number: int) -> Place:
        shard, window = self._blend[number]
        prefix, first, _ = self._ranges[shard]
        return Place(prefix, start := first + window * self._context, start + self._context + 1)

    def __getitem__(self, number: int) -> np.ndarray:
        prefix, start, stop, _ = self.place(number)
        tokens = self._tokens(prefix)[start:stop].astype(np.int64)
        if tokens.min() < 0 or tokens.max() >= self._vocab_size:
            # On a GPU this would be a device-side assert, which looks like broken hardware.
            raise Mistake(
                f"{prefix}.bin has a token near position {start:,} that is outside the vocabulary of "
                f"{self._vocab_size:,}. Set data.tokenizer to the one that made the file."
            )
        return tokens

    def _tokens(self, prefix: str) -> Checked:
        if prefix not in self._open:
            # Each holds two files open, and a process may often have only 1,024.
            if len(self._open) >= 200:
                del self._open[next(iter(self._open))]
            self._open[prefix] = checked_tokens(prefix)
        return self._open[prefix]


class _Synthetic:
    size = 1 << 62

    def __init__(self, job: TrainJob, part: Part) -> None:
        self._key = (job.settings.seed, part == "train")
        self._length, self._vocab_size = job.recipe.model.context + 1, job.vocab_size

    def __getitem__(self, number: int) -> np.ndarray:
        return np.random.default_rng((*self._key, number)).integers(self._vocab_size, size=self._length)

    def place(self, number: int) -> Place:
        return Place("", 0, self._length)
