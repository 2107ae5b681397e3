"""Turns what an engine has written into a checkpoint, in the background."""

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Protocol

import safetensors.torch
import torch.distributed as dist

from jobs.contract.atomic import write_atomically
from jobs.contract.train import REFERENCE_FILE, Checkpoint, TrainJob
from jobs.training import store
from jobs.training.megatron.samples import Batch
from jobs.training.sealing import seal
from jobs.training.world import World


class Writer(Protocol):
    """An engine's way to save. Every rank makes the same calls."""

    def write(self, folder: Path, written: Callable[[], None]) -> None:
        """Begin to save into `folder`, and call `written`, now or later, once all ranks have done so."""

    def flush(self) -> None:
        """Return once every `written` has been called."""


class Saves:
    def __init__(self, job: TrainJob, world: World, writer: Writer) -> None:
        self.longest = 0.0
        self._job, self._world, self._writer = job, world, writer
        self._finisher = ThreadPoolExecutor(1)
        self._last: Future[Checkpoint] | None = None

    def begin(self, standing: Checkpoint, reference: Batch | None) -> None:
        """One rank gives the `reference`. The save before this one must have been waited for."""
        began, draft = time.monotonic(), standing.model_copy(deep=True)
        folder = self._world.from_leader(store.unfinished_folder(self._job.checkpoints))

        def written() -> None:
            self._last = self._finisher.submit(self._finish, folder, draft, reference, began)

        self._writer.write(folder, written)

    def wait(self) -> Checkpoint | None:
        """The last checkpoint of this attempt."""
        self._writer.flush()
        return self._last.result() if self._last else None

    def raise_if_failed(self) -> None:
        if self._last and self._last.done():
            self._last.result()

    def _finish(self, folder: Path, draft: Checkpoint, reference: Batch | None, began: float) -> Checkpoint:
        if reference:
            precision = {"precision": "fp32" if self._job.settings.precision == "fp32" else "bf16"}
            write_atomically(folder / REFERENCE_FILE, safetensors.torch.save(reference, precision))
        dist.barrier(self._world.side_group)
        checkpoint = seal(folder, draft, self._job, self._world)
        self.longest = max(self.longest, time.monotonic() - began)
        return checkpoint
