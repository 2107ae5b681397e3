"""Turns what an engine has written into a checkpoint, in the background."""

import os
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from itertools import count, takewhile
from pathlib import Path
from typing import Protocol

import safetensors.torch
import torch
import torch.distributed as dist

from jobs.contract.atomic import write_atomically
from jobs.contract.events import emit
from jobs.contract.retention import EVALUATION
from jobs.contract.train import REFERENCE_FILE, Checkpoint, TrainJob, checkpoint_folder, pin_path
from jobs.train.checkpoints import store
from jobs.train.world import World

Probe = dict[str, torch.Tensor]
"""Some `input_ids` and the `logits` that the model gave for them, which conversion must give again."""
PROBE_ROWS, PROBE_TOKENS = 2, 16


class Written(Protocol):
    def __call__(self, pending: Future[object] | None = None) -> None:
        """Says that all ranks have written their files, or will have once `pending` is done."""


class Writer(Protocol):
    """An engine's way to save. Every rank makes the same calls."""

    def write(self, folder: Path, written: Written) -> None:
        """Begin to save into `folder`, and call `written`, now or later."""

    def flush(self) -> None:
        """Return once every `written` has been called."""


class Saves:
    """Every rank makes the same calls."""

    def __init__(self, job: TrainJob, world: World, writer: Writer) -> None:
        self.longest = 0.0
        self._job, self._world, self._writer = job, world, writer
        self._finisher = ThreadPoolExecutor(1)
        self._last: Future[Checkpoint] | None = None

    def begin(self, standing: Checkpoint, probe: Probe | None) -> None:
        """Begin a save. One rank gives the `probe`. The save before this one must have been waited for."""
        began, draft = time.monotonic(), standing.model_copy(deep=True)
        folder = self._world.from_leader(store.unfinished_folder(self._job.checkpoints))

        def finish(pending: Future[object] | None) -> Checkpoint:
            if pending:
                pending.result()
            self._keep_probe(folder, probe)
            checkpoint = self._seal(folder, draft)
            self.longest = max(self.longest, time.monotonic() - began)
            return checkpoint

        def written(pending: Future[object] | None = None) -> None:
            self._last = self._finisher.submit(finish, pending)

        self._writer.write(folder, written)

    def wait(self) -> Checkpoint | None:
        """The last checkpoint of this attempt."""
        self._writer.flush()
        return self._last.result() if self._last else None

    def raise_if_failed(self) -> None:
        if self._last and self._last.done():
            self._last.result()

    def _keep_probe(self, folder: Path, probe: Probe | None) -> None:
        if probe:
            precision = {"precision": "fp32" if self._job.settings.precision == "fp32" else "bf16"}
            write_atomically(folder / REFERENCE_FILE, safetensors.torch.save(probe, precision))
        dist.barrier(self._world.side_group)

    def _seal(self, folder: Path, draft: Checkpoint) -> Checkpoint:
        """Sum the files, commit the folder and prune older ones."""
        world = self._world
        # Only one rank lists the folder, which has a file for every rank.
        listed = [path for path in folder.rglob("*") if path.is_file()] if world.leads else []
        places = world.from_leader({path.parent for path in listed})
        # Each rank sums the shards that it wrote, which are still in its node's page cache.
        mine = [path for place in places for path in _shards_of(world.rank, place)]
        gathered = world.gather({path: store.checksum(path) for path in mine})
        if world.leads:
            sums = {path: value for each in gathered for path, value in each.items()}
            sums |= {path: store.checksum(path) for path in listed if path not in sums}
            draft.files = {str(path.relative_to(folder)): value for path, value in sums.items()}
            draft = self._commit(folder, draft)
        # No rank may end the job before the commit.
        return world.from_leader(draft)

    def _commit(self, folder: Path, draft: Checkpoint) -> Checkpoint:
        job = self._job
        if job.evaluate_every and draft.step % job.evaluate_every == 0:
            Path(pin_path(checkpoint_folder(job.checkpoints, draft.step), EVALUATION)).touch()
        saved = store.commit(folder, draft)
        emit("checkpoint", step=saved.step)
        store.prune(job.checkpoints, job.settings.keep_checkpoints, job.milestones)
        if job.fork_pin:
            with suppress(OSError):
                os.unlink(job.fork_pin)
        return saved


def _shards_of(rank: int, folder: Path) -> Iterator[Path]:
    return takewhile(Path.exists, (folder / f"__{rank}_{number}.distcp" for number in count()))
