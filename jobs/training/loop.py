"""The torch engine's training loop."""

import gc
from collections.abc import Iterator

import numpy as np
import torch

from jobs.contract.events import emit
from jobs.contract.train import TrainedModel, TrainJob
from jobs.training.batches import Batches
from jobs.training.checkpoints.distributed import DistributedFiles
from jobs.training.checkpoints.saving import PROBE_ROWS, PROBE_TOKENS, Probe
from jobs.training.learner import Learner
from jobs.training.sequences import Sequences
from jobs.training.session import StepShares, TrainingSession
from jobs.training.stragglers import time_ranks
from jobs.training.watchdog import Watchdog
from jobs.training.world import World


def train(job: TrainJob, world: World, watchdog: Watchdog, began: float) -> TrainedModel | None:
    """Train to the end. The leading rank returns the result."""
    trained = TrainingSession(job, world, watchdog, began).run(_loop)
    rank_seconds = time_ranks(job, world) if job.rehearsal else {}
    return trained and trained.model_copy(update={"rank_seconds": rank_seconds})


def _loop(session: TrainingSession) -> None:
    job, world, standing = session.job, session.world, session.standing
    learner, batches = Learner(job, world), Batches(session.sequences, job.recipe, world)
    files = DistributedFiles(learner, world)
    if standing.path:
        files.load(standing.path)
    session.begin(_TorchTrainee(learner, job, world), files)
    if world.leads and learner.balancing and not learner.balancing.weight:
        emit(
            "note", text="Nothing balances the experts' load. Set router_aux_loss_coef in train.model.config."
        )
    _end_start_up()
    finished = False
    while not finished:
        session.before_step()
        losses, norm = learner.learn(standing.step + 1, batches[standing.step])
        # Every rank has the whole norm, so only one adds it.
        shares = StepShares(losses.language, norm * world.leads, job.recipe.tokens_per_step, losses.aux)
        finished = session.after_step(shares)


def _end_start_up() -> None:
    """The program starts with garbage collection off. What it has made by now need never be looked at."""
    if not gc.isenabled():
        gc.freeze()
        gc.enable()


class _TorchTrainee:
    losses_are_own = True

    def __init__(self, learner: Learner, job: TrainJob, world: World) -> None:
        self._learner, self._recipe, self._world = learner, job.recipe, world
        self.copies, self.first_block = world.tensor_size, learner.first_block
        self.state_bytes = 12 * learner.parameter_count

    def summed_losses(self, sequences: Sequences, count: int) -> Iterator[torch.Tensor]:
        batches = Batches(sequences, self._recipe, self._world, limit=count)
        for index in range(-(-count // self._recipe.global_batch_size)):
            yield self._learner.measure(batches[index])

    def probe(self, sequences: Sequences) -> Probe | None:
        ids = torch.from_numpy(np.stack([sequences[row][:-1][:PROBE_TOKENS] for row in range(PROBE_ROWS)]))
        logits = self._learner.probe(ids)
        return {"input_ids": ids, "logits": logits} if self._world.leads else None
