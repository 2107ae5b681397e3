"""A rank's share of each global batch, cut into micro-batches and read one step ahead."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import torch

from jobs.contract.train import TrainJob
from jobs.train.data.chat_rows import IGNORED
from jobs.train.data.sequences import Sequences
from jobs.train.world import World

MicroBatches = list[tuple[torch.Tensor, ...]]
"""The input ids and the labels of each micro-batch, and its positions if attention stops at borders."""


def stops_at_borders(job: TrainJob) -> bool:
    return job.recipe.document_masking or bool(job.corpus.shard_rows)


def as_rows(sequence: np.ndarray, eod_id: int | None = None) -> Sequence[np.ndarray]:
    """The ids and the labels, and for chats or with `eod_id` the positions."""
    if sequence.ndim == 2:
        return list(sequence)
    ids, labels = sequence[:-1], sequence[1:]
    if eod_id is None:
        return ids, labels
    places = np.arange(len(ids))
    starts = np.where(np.roll(ids, 1) == eod_id, places, 0)
    return ids, labels, places - np.maximum.accumulate(starts)


class Batches:
    """Every rank gets micro-batches of the same number and shape, as sharding and compiled code need.

    Where that doesn't divide the global batch, rows with no labels fill the gaps.
    """

    def __init__(self, sequences: Sequences, job: TrainJob, world: World, limit: int | None = None) -> None:
        recipe, self._eod_id = job.recipe, job.corpus.eod_id if stops_at_borders(job) else None
        self._sequences, self._recipe, self._world, self._limit = sequences, recipe, world, limit
        most = -(-recipe.global_batch_size // world.data_size)
        self._count = -(-most // recipe.micro_batch_size)
        self._rows = -(-most // self._count)
        self._reader = ThreadPoolExecutor(1)
        self._ahead: dict[int, Future[torch.Tensor]] = {}

    def __getitem__(self, index: int) -> MicroBatches:
        reading = self._ahead.get(index) or self._reader.submit(self._read, index)
        self._ahead = {index + 1: self._reader.submit(self._read, index + 1)}
        parts = reading.result().to(self._world.device, non_blocking=True)
        return list(zip(*(part.split(self._rows) for part in parts), strict=True))

    def _read(self, index: int) -> torch.Tensor:
        size, world = self._recipe.global_batch_size, self._world
        stop = (index + 1) * size if self._limit is None else min((index + 1) * size, self._limit)
        shape = (2 if self._eod_id is None else 3, self._count * self._rows, self._recipe.model.context)
        batch = torch.empty(shape, dtype=torch.int64)
        # Through NumPy, which starts no threads for a small copy.
        parts = batch.numpy()
        parts[0], parts[1], parts[2:] = 0, IGNORED, np.arange(shape[2])
        for row, number in enumerate(range(index * size + world.data_rank, stop, world.data_size)):
            parts[:, row] = as_rows(self._sequences[number], self._eod_id)
        if world.device.type != "cuda":
            return batch
        # A new thread starts on GPU 0, where pinning would open a context for every rank.
        with torch.cuda.device(world.device):
            return batch.pin_memory()
