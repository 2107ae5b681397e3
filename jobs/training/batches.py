"""A rank's share of each global batch, cut into micro-batches and read one step ahead."""

from concurrent.futures import Future, ThreadPoolExecutor

import torch

from jobs.contract.recipe import Recipe
from jobs.training.loss import IGNORED
from jobs.training.sequences import Sequences
from jobs.training.world import World

MicroBatches = list[tuple[torch.Tensor, torch.Tensor]]
"""The input ids and the labels of each micro-batch."""


class Batches:
    """Every rank gets micro-batches of the same number and shape, as sharding and compiled code need.

    Where that doesn't divide the global batch, rows with no labels fill the gaps.
    """

    def __init__(self, sequences: Sequences, recipe: Recipe, world: World, limit: int | None = None) -> None:
        self._sequences, self._recipe, self._world, self._limit = sequences, recipe, world, limit
        most = -(-recipe.global_batch_size // world.data_size)
        self._count = -(-most // recipe.micro_batch_size)
        self._rows = -(-most // self._count)
        self._reader = ThreadPoolExecutor(1)
        self._ahead: dict[int, Future[torch.Tensor]] = {}

    def __getitem__(self, index: int) -> MicroBatches:
        reading = self._ahead.get(index) or self._reader.submit(self._read, index)
        self._ahead = {index + 1: self._reader.submit(self._read, index + 1)}
        inputs, labels = reading.result().to(self._world.device, non_blocking=True)
        return list(zip(inputs.split(self._rows), labels.split(self._rows), strict=True))

    def _read(self, index: int) -> torch.Tensor:
        size, world = self._recipe.global_batch_size, self._world
        stop = (index + 1) * size if self._limit is None else min((index + 1) * size, self._limit)
        batch = torch.empty((2, self._count * self._rows, self._recipe.model.context), dtype=torch.int64)
        # Through NumPy, which starts no threads for a small copy.
        inputs, labels = batch.numpy()
        inputs[:], labels[:] = 0, IGNORED
        for row, number in enumerate(range(index * size + world.data_rank, stop, world.data_size)):
            tokens = self._sequences[number]
            inputs[row], labels[row] = tokens[:-1], tokens[1:]
        if world.device.type != "cuda":
            return batch
        # A new thread starts on GPU 0, where pinning would open a context for every rank.
        with torch.cuda.device(world.device):
            return batch.pin_memory()
