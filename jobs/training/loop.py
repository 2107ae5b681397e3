"""The training loop."""

import math
import time

import numpy as np
import torch
import torch.distributed as dist

from jobs.contract.errors import Mistake, PassingFault
from jobs.contract.events import emit
from jobs.contract.train import Checkpoint, TrainedModel, TrainJob
from jobs.training.batches import Batches
from jobs.training.checkpoints import Checkpoints
from jobs.training.learner import Learner
from jobs.training.metrics import Metrics, peak_tflops
from jobs.training.pacing import Pacing, Votes
from jobs.training.sequences import open_sequences
from jobs.training.stragglers import time_ranks
from jobs.training.watchdog import Watchdog
from jobs.training.world import World

_LOSSES_AVERAGED = 10
_PROBE_ROWS, _PROBE_TOKENS = 2, 16


class Training:
    """One attempt, on one rank."""

    def __init__(self, job: TrainJob, world: World, watchdog: Watchdog, began: float) -> None:
        self._job, self._world, self._watchdog = job, world, watchdog
        if (sequences := open_sequences(job, "train")) is None:
            raise Mistake(
                f"No shard has the {job.recipe.model.context + 1} tokens of one training sequence. "
                "Give more data, or lower train.model.context."
            )
        self._batches = Batches(sequences, job.recipe, world)
        self._held_out = open_sequences(job, "validation")
        self._will_compile = bool(job.settings.compile)
        self._learner = Learner(job, world)
        probe = np.stack([sequences[row][:-1][:_PROBE_TOKENS] for row in range(_PROBE_ROWS)])
        self._checkpoints = Checkpoints(job, world, self._learner, torch.from_numpy(probe))
        self._standing = self._checkpoints.resume()
        self._metrics = Metrics(job, self._standing.step, self._peak_rate()) if world.leads else None
        self._pacing = Pacing(job, began, self._standing.seconds, 12 * self._learner.parameter_count)
        if self._metrics and self._held_out is None:
            emit("note", text="There is no validation loss: its share of train.split is under one sequence.")

    def run(self) -> TrainedModel | None:
        """Train to the end. The leading rank returns the result."""
        job, standing = self._job, self._standing
        try:
            ended = standing.step >= job.recipe.max_steps or 0 < job.settings.max_time <= standing.seconds
            trained = TrainedModel.at(standing if ended else self._train(), job.recipe)
            if job.rehearsal:
                trained.rank_seconds = time_ranks(job, self._world)
            if self._metrics and not ended:
                trained.tokens_per_second = job.recipe.tokens_per_step / self._metrics.typical_seconds
        finally:
            if self._metrics:
                self._metrics.close()
        return trained if self._world.leads else None

    def _train(self) -> Checkpoint:
        recipe, standing = self._job.recipe, self._standing
        while True:
            votes = self._step()
            finished = standing.step >= recipe.max_steps or votes.out_of_time
            interrupted = not finished and (votes.terminated or votes.near_limit)
            saving = finished or interrupted or votes.save
            # The grace before a kill is for saving alone.
            if (saving or standing.step % recipe.validate_every == 0) and not (
                interrupted or votes.terminated
            ):
                standing.validation_loss = self._validate()
            if saving:
                self._save()
            if finished:
                return self._checkpoints.wait()
            if interrupted:
                saved = f"and saved step {self._checkpoints.wait().step}."
                if votes.terminated:
                    raise PassingFault(f"It was told to stop, {saved}", "preempted")
                raise PassingFault(f"It came near its time limit, {saved}", "timed_out")
            if saving:
                self._watchdog.expect("stepping")

    def _step(self) -> Votes:
        standing, began = self._standing, time.monotonic()
        step = standing.step + 1
        summed, norm = self._learner.learn(step, self._batches[standing.step + standing.skipped_batches])
        # The votes travel with the loss, so that a step waits for the device and the others only once.
        votes = torch.tensor(self._pacing.vote(step, self._checkpoints.longest_save), dtype=summed.dtype)
        shared = torch.cat([summed[None], votes.to(summed.device, non_blocking=True)])
        dist.all_reduce(shared)
        total, *counts = shared.tolist()
        loss, grad_norm = total / self._world.tensor_size / self._job.recipe.tokens_per_step, norm.item()
        if not math.isfinite(loss + grad_norm):
            self._watchdog.expect("saving")
            raise self._checkpoints.diverged(step)
        standing.step, standing.validation_loss = step, None
        standing.first_loss = loss if standing.first_loss is None else standing.first_loss
        standing.recent_losses = [*standing.recent_losses, loss][-_LOSSES_AVERAGED:]
        if self._metrics:
            self._metrics.step(step, loss, grad_norm, time.monotonic() - began)
        self._watchdog.beat()
        self._checkpoints.raise_if_failed()
        return Votes(*(count > 0 for count in counts))

    def _validate(self) -> float | None:
        """The loss on the same held-out sequences each time."""
        if self._held_out is None:
            return None
        recipe, world = self._job.recipe, self._world
        count = min(self._held_out.size, recipe.validation_batches * recipe.global_batch_size)
        batches = Batches(self._held_out, recipe, world, limit=count)
        total = torch.zeros((), device=world.device)
        for index in range(-(-count // recipe.global_batch_size)):
            # The first batch compiles the model again, without its backward pass.
            self._watchdog.expect("starting" if self._will_compile else "validating")
            total += self._learner.measure(batches[index])
            self._will_compile = False
        dist.all_reduce(total)
        loss = total.item() / world.tensor_size / count / recipe.model.context
        if not math.isfinite(loss):
            raise self._checkpoints.diverged(self._standing.step)
        if self._metrics:
            self._metrics.validation(self._standing.step, loss)
        return loss

    def _save(self) -> None:
        self._watchdog.expect("saving")
        self._standing.seconds = self._pacing.seconds
        self._checkpoints.save(self._standing)
        self._pacing.saved()

    def _peak_rate(self) -> float:
        """The tokens a second that would be an MFU of 1, or 0 where that isn't known."""
        job = self._job
        peak = job.settings.gpu_tflops or (peak_tflops(torch.cuda.get_device_name()) if job.gpus else 0)
        return (
            peak * 1e12 * self._world.size / job.recipe.model.flops_per_token(self._learner.parameter_count)
        )
