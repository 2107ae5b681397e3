"""What happens between any engine's steps: metrics, validation, saves, and the decision to stop."""

import math
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol

import torch
import torch.distributed as dist

from jobs.contract.errors import Mistake, PassingFault
from jobs.contract.events import emit
from jobs.contract.train import TrainedModel, TrainJob
from jobs.training.checkpoints import store
from jobs.training.checkpoints.resuming import starting_point
from jobs.training.checkpoints.saving import Probe, Saves, Writer
from jobs.training.metrics import Metrics, peak_tflops
from jobs.training.pacing import Pacing, Votes, has_ended
from jobs.training.sequences import Sequences, open_sequences
from jobs.training.watchdog import Watchdog
from jobs.training.world import World


class Trainee(Protocol):
    """An engine's model, as the session uses it between steps. Every rank makes the same calls."""

    state_bytes: int
    """About what a checkpoint takes."""
    copies: int
    """How many times the sum of the ranks' losses counts each token."""

    def summed_losses(self, sequences: Sequences, count: int) -> Iterator[torch.Tensor]:
        """This rank's share of the loss of each global batch, over the first `count` sequences."""

    def probe(self, sequences: Sequences) -> Probe | None:
        """One rank returns it."""


class StepShares(NamedTuple):
    """A rank's shares of a step's numbers, which add up over the ranks."""

    loss: torch.Tensor
    grad_norm: torch.Tensor
    tokens: int
    """What the summed losses are to be divided by."""
    aux_loss: torch.Tensor | None = None


class TrainingSession:
    """One attempt, on one rank. An engine's loop calls `begin`, and then the two hooks around each step."""

    sequences: Sequences
    """The training data, once `run` has started the loop."""

    def __init__(self, job: TrainJob, world: World, watchdog: Watchdog, began: float) -> None:
        self.job, self.world = job, world
        self.standing = starting_point(job, world)
        """Where training stands. Its `path` is the folder that the engine must load, or empty."""
        self._watchdog, self._began = watchdog, began
        self._metrics: Metrics | None = None
        self._finished = False
        self._will_compile = bool(job.settings.compile)
        best = world.from_leader(store.best(store.kept(job.checkpoints)) if world.leads else None)
        self._lowest_loss = math.inf if best is None or best.validation_loss is None else best.validation_loss

    def run(self, loop: Callable[["TrainingSession"], None]) -> TrainedModel | None:
        """Train to the end with an engine's loop. The leading rank returns the result."""
        recipe = self.job.recipe
        if has_ended(self.job, self.standing):
            return TrainedModel.at(self.standing, recipe).measured() if self.world.leads else None
        self._open_data()
        try:
            loop(self)
        finally:
            if self._metrics:
                self._metrics.close()
        if not self._finished:
            raise Mistake(
                f"The engine stopped at step {self.standing.step}, before the end. See train.overrides."
            )
        if not self._metrics:
            return None
        trained = TrainedModel.at(self.standing, recipe).measured()
        trained.tokens_per_second = recipe.tokens_per_step / self._metrics.typical_seconds
        return trained

    def begin(self, model: Trainee, writer: Writer) -> None:
        """The engine has built its model, and loaded `standing`."""
        self._model, self._saves = model, Saves(self.job, self.world, writer)
        if self.world.leads:
            self._metrics = Metrics(self.job, self.standing.step, self._peak_rate())
        # Only now, so that the engine's own SIGTERM handlers are replaced.
        self._pacing = Pacing(self.job, self._began, self.standing.seconds, model.state_bytes)
        if self.world.leads and self._held_out is None:
            emit("note", text="There is no validation loss: its share of train.split is under one sequence.")

    def before_step(self) -> None:
        self._step_began = time.monotonic()

    def after_step(self, shares: StepShares) -> bool:
        """Whether training has reached its end."""
        recipe, votes = self.job.recipe, self._count(shares)
        step = self.standing.step
        last = step >= recipe.max_steps or votes.out_of_time
        cut_short = not last and (votes.terminated or votes.near_limit)
        # The grace before a kill is for saving alone.
        if (last or step % recipe.validate_every == 0) and not (cut_short or votes.terminated):
            self._validate()
        due = last or cut_short or votes.save
        if saves := self._is_best() or due:
            self.standing.only_as_best = not due
            self._save()
        if last:
            saved = self._saves.wait()
            assert saved
            self.standing, self._finished = saved, True
        elif cut_short:
            self._saves.wait()
            if votes.terminated:
                raise PassingFault(f"It was told to stop, and saved step {step}.", "preempted")
            raise PassingFault(f"It came near its time limit, and saved step {step}.", "timed_out")
        elif saves:
            self._watchdog.expect("stepping")
        return last

    def _open_data(self) -> None:
        if (sequences := open_sequences(self.job, "train")) is None:
            raise Mistake(
                f"No shard has the {self.job.recipe.model.context + 1} tokens of one training sequence. "
                "Give more data, or lower train.model.context."
            )
        self.sequences, self._held_out = sequences, open_sequences(self.job, "validation")

    def _count(self, shares: StepShares) -> Votes:
        step = self.standing.step + 1
        balanced = shares.aux_loss is not None
        aux = shares.aux_loss if balanced else torch.zeros_like(shares.loss)
        numbers = torch.stack([shares.loss, aux, shares.grad_norm])
        # The votes travel with the loss, so that a step waits for the device and the others only once.
        votes = torch.tensor(self._pacing.vote(step, self._saves.longest), dtype=numbers.dtype)
        shared = torch.cat([numbers, votes.to(numbers.device, non_blocking=True)])
        dist.all_reduce(shared)
        *sums, grad_norm = (totals := shared.tolist())[: len(numbers)]
        loss, aux_loss = (summed / self._model.copies / shares.tokens for summed in sums)
        self._require_finite(loss + aux_loss + grad_norm, step)
        self.standing.advance(step, loss)
        if self._metrics:
            seconds = time.monotonic() - self._step_began
            self._metrics.step(step, loss, grad_norm, seconds, aux_loss if balanced else None)
        self._watchdog.beat()
        self._saves.raise_if_failed()
        return Votes(*map(bool, totals[len(numbers) :]))

    def _validate(self) -> None:
        """On the same held-out sequences each time."""
        if self._held_out is None:
            return
        recipe = self.job.recipe
        count = min(self._held_out.size, recipe.validation_batches * recipe.global_batch_size)
        losses, total = self._model.summed_losses(self._held_out, count), torch.zeros(())
        for _ in range(0, count, recipe.global_batch_size):
            # The first batch compiles the model again, without its backward pass.
            self._watchdog.expect("starting" if self._will_compile else "validating")
            total = total + next(losses)
            self._will_compile = False
        dist.all_reduce(total)
        loss = total.item() / self._model.copies / count / recipe.model.context
        self._require_finite(loss, self.standing.step)
        self.standing.validation_loss = loss
        if self._metrics:
            self._metrics.validation(self.standing.step, loss)

    def _is_best(self) -> bool:
        """Whether this step's validation loss is the lowest so far, and is wanted."""
        if (loss := self.standing.validation_loss) is None or loss >= self._lowest_loss:
            return False
        self._lowest_loss = loss
        return self.job.settings.save_best

    def _save(self) -> None:
        self._watchdog.expect("saving")
        self._saves.wait()
        probe = self._model.probe(self.sequences)
        sums = self.world.gather(probe["logits"].double().sum().item() if probe else 0.0)
        self._require_finite(sum(sums), self.standing.step)
        self.standing.seconds = self._pacing.seconds
        self._saves.begin(self.standing, probe)
        self._pacing.saved()

    def _require_finite(self, number: float, step: int) -> None:
        if not math.isfinite(number):
            # The last good checkpoint must be safe before the job ends.
            self._watchdog.expect("saving")
            self._saves.wait()
            raise _diverged(self.job, step)

    def _peak_rate(self) -> float:
        """The tokens a second that would be an MFU of 1, or 0 where that isn't known."""
        job = self.job
        peak = job.settings.gpu_tflops or (peak_tflops(torch.cuda.get_device_name()) if job.gpus else 0)
        flops = job.flops_per_token or job.recipe.model.flops_per_token(
            job.recipe.model.count(job.vocab_size)
        )
        return peak * 1e12 * self.world.size / flops


def _diverged(job: TrainJob, step: int) -> Mistake:
    kept = store.kept(job.checkpoints)
    advice = (
        f"The checkpoint of step {kept[-1].step} is kept. Fork from it under a new name, with "
        f"train.resume_from={job.name}@{kept[-1].step} and train.skip_batches={step - kept[-1].step} "
        "or a lower train.optimizer.lr."
        if kept
        else "Lower train.optimizer.lr, or raise train.optimizer.warmup_steps."
    )
    return Mistake(f"The loss or its gradient isn't finite at step {step}. {advice}", "not_finite")
