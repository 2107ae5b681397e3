"""The torch engine's training loop."""

import gc
from collections.abc import Iterator

import numpy as np
import torch

from jobs.contract.train import TrainedModel, TrainJob
from jobs.train.checkpoints.saving import PROBE_ROWS, PROBE_TOKENS, Probe
from jobs.train.data.batches import Batches, as_rows, stops_at_borders
from jobs.train.data.sequences import Sequences
from jobs.train.engines.torch.checkpoint_files import DistributedFiles
from jobs.train.engines.torch.learner import Learner
from jobs.train.model.config_keys import require_known_keys
from jobs.train.model.first_weights import require_same_logits, weights_to_start_from
from jobs.train.node import share_kernels, take_shared_kernels
from jobs.train.profiling import profiled
from jobs.train.recovery.stragglers import time_ranks
from jobs.train.recovery.watchdog import Watchdog
from jobs.train.session import StepShares, TrainingSession
from jobs.train.world import World


def train(job: TrainJob, world: World, watchdog: Watchdog, began: float) -> TrainedModel | None:
    """Train to the end. The leading rank returns the result."""
    trained = TrainingSession(job, world, watchdog, began).run(_loop)
    rank_seconds = time_ranks(job, world) if job.rehearsal else {}
    return trained and trained.model_copy(update={"rank_seconds": rank_seconds})


def _loop(session: TrainingSession) -> None:
    job, world, standing = session.job, session.world, session.standing
    has_state = standing.path or session.restored
    weights = weights_to_start_from(job, bool(has_state))
    if not has_state:
        require_known_keys(job.recipe.model)
    if shares_kernels := bool(job.settings.compile and job.settings.spares):
        take_shared_kernels()
    learner, batches = Learner(job, world, weights), Batches(session.sequences, job, world)
    files = DistributedFiles(learner, world, job.settings.lora, job.trained_rows)
    if standing.path and not session.restored:
        files.load(standing.path)
    elif weights:
        require_same_logits(job, weights, learner.probe)
    if stops_at_borders(job) and job.recipe.model.config and not job.recipe.model.is_llama_like:
        learner.require_borders()
    session.begin(_TorchTrainee(learner, job, world), files, learner.state)
    _end_start_up()
    finished, first = False, standing.step + 1
    with profiled(job, world.leads, standing.step) as next_step:
        while not finished:
            session.before_step()
            tokens = learner.labelled_tokens(batch := batches[standing.step])
            losses, norm = learner.learn(standing.step + 1, batch, tokens)
            # Every rank has the whole norm, so only one adds it.
            finished = session.after_step(StepShares(losses.language, norm * world.leads, tokens, losses.aux))
            next_step()
            if shares_kernels and world.leads and standing.step == first:
                share_kernels()


def _end_start_up() -> None:
    """The program starts with garbage collection off. What it has made by now need never be looked at."""
    if not gc.isenabled():
        gc.freeze()
        gc.enable()


class _TorchTrainee:
    losses_are_own = True

    def __init__(self, learner: Learner, job: TrainJob, world: World) -> None:
        self._learner, self._job, self._world = learner, job, world
        self.copies, self.timed_block = world.tensor_size, learner.last_block
        self.state_bytes = 12 * learner.parameter_count

    def summed_losses(self, sequences: Sequences, count: int) -> Iterator[torch.Tensor]:
        batches = Batches(sequences, self._job, self._world, limit=count)
        for index in range(-(-count // self._job.recipe.global_batch_size)):
            yield self._learner.measure(batches[index])

    def probe(self, sequences: Sequences) -> Probe | None:
        rows = [as_rows(sequences[row])[0][:PROBE_TOKENS] for row in range(PROBE_ROWS)]
        ids = torch.from_numpy(np.stack(rows))
        logits = self._learner.probe(ids)
        return {"input_ids": ids, "logits": logits} if self._world.leads else None
