"""Saving in the background, and resuming from the newest checkpoint that is whole."""

import time
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp

from jobs.contract.atomic import write_atomically
from jobs.contract.errors import Mistake
from jobs.contract.train import REFERENCE_FILE, Checkpoint, TrainJob
from jobs.training import store
from jobs.training.learner import Learner
from jobs.training.resuming import diverged, starting_point
from jobs.training.sealing import seal
from jobs.training.world import World


class Checkpoints:
    """Every rank makes the same calls."""

    def __init__(self, job: TrainJob, world: World, learner: Learner, probe: torch.Tensor) -> None:
        self.longest_save = 0.0
        self._job, self._world, self._learner, self._probe = job, world, learner, probe
        self._finisher = ThreadPoolExecutor(1)
        self._saving: Future[Checkpoint] | None = None

    def resume(self) -> Checkpoint:
        """Load the run's newest checkpoint, or else its fork's. Returns where training stands."""
        standing = starting_point(self._job, self._world)
        if standing.path:
            self._load(standing)
        return standing

    def save(self, standing: Checkpoint) -> None:
        """Returns once the state is copied to the host's memory."""
        if self._saving:
            self._saving.result()
        began = time.monotonic()
        folder = self._world.from_leader(store.unfinished_folder(self._job.checkpoints))
        logits = self._learner.probe(self._probe)
        if not all(self._world.gather(bool(logits.isfinite().all()))):
            raise self.diverged(standing.step)
        # Copying ahead would have each rank's writer thread open a CUDA context on GPU 0.
        writer = dcp.FileSystemWriter(folder, per_thread_copy_ahead=0)
        written = dcp.async_save(
            self._learner.state(), storage_writer=writer, process_group=self._world.side_group
        )
        draft = standing.model_copy(deep=True)
        self._saving = self._finisher.submit(self._finish, written, folder, draft, logits, began)

    def wait(self) -> Checkpoint:
        """The checkpoint that `save` began."""
        assert self._saving
        return self._saving.result()

    def raise_if_failed(self) -> None:
        if self._saving and self._saving.done():
            self._saving.result()

    def diverged(self, step: int) -> Mistake:
        """The error for numbers that aren't finite, once the last good checkpoint is safe."""
        if self._saving:
            self._saving.result()
        return diverged(self._job, step)

    def _finish(
        self, written: Future[object], folder: Path, draft: Checkpoint, logits: torch.Tensor, began: float
    ) -> Checkpoint:
        written.result()
        if self._world.leads:
            self._describe(folder, logits)
        checkpoint = seal(folder, draft, self._job, self._world)
        self.longest_save = max(self.longest_save, time.monotonic() - began)
        return checkpoint

    def _describe(self, folder: Path, logits: torch.Tensor) -> None:
        reference = {"input_ids": self._probe, "logits": logits}
        facts: dict[str, str] = {"precision": self._job.settings.precision}
        write_atomically(folder / REFERENCE_FILE, safetensors.torch.save(reference, facts))
        write_atomically(folder / "config.json", self._learner.config.to_json_string().encode())

    def _load(self, checkpoint: Checkpoint) -> None:
        state = self._learner.state()
        reader = dcp.FileSystemReader(checkpoint.path)
        stored = {name: each.size for name, each in reader.read_metadata().state_dict_metadata.items()}
        if stored != {name: tensor.shape for name, tensor in state.items()}:
            raise Mistake(f"{checkpoint.path} holds a model of another shape or vocabulary than train.model.")
        dcp.load(state, storage_reader=reader, process_group=self._world.side_group)
