"""What happens between an engine's steps: metrics, validation, saves, and the decision to stop."""

import math
import time
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from jobs.contract.errors import Mistake, PassingFault
from jobs.contract.events import emit
from jobs.contract.train import Checkpoint, TrainJob
from jobs.training.megatron.forward import SplitModel
from jobs.training.megatron.samples import Samples
from jobs.training.megatron.saves import Saves, Writer
from jobs.training.metrics import Metrics, peak_tflops
from jobs.training.pacing import Pacing, Votes
from jobs.training.resuming import diverged
from jobs.training.sequences import open_sequences
from jobs.training.watchdog import Watchdog
from jobs.training.world import World

_LOSSES_AVERAGED = 10


class Session:
    """One attempt, on one rank. The engine calls `begin`, and then the two hooks around each step."""

    def __init__(
        self, job: TrainJob, world: World, watchdog: Watchdog, standing: Checkpoint, began: float
    ) -> None:
        self.job, self.standing = job, standing
        self.result: Checkpoint | None = None
        self.metrics: Metrics | None = None
        self._world, self._watchdog, self._began = world, watchdog, began
        if (sequences := open_sequences(job, "train")) is None:
            raise Mistake(
                "The training data is shorter than one sequence. Give more, or lower train.model.context."
            )
        self._sequences, self._held_out = sequences, open_sequences(job, "validation")

    def fit_to(self, transformer_engine: bool) -> None:
        """Refuse what can't be done without Transformer Engine, and say what is done differently."""
        if transformer_engine:
            return
        if self.job.settings.precision == "fp8":
            raise Mistake("train.precision: fp8 needs Transformer Engine. Install it, or choose bf16.")
        if self._world.leads:
            without = ", and sequences aren't split" if self.job.settings.sequence_parallel else ""
            emit("note", text=f"Transformer Engine isn't installed, so the layers are far slower{without}.")

    def samples(self, consumed: int = 0, masked: bool = False) -> Samples:
        """The training data, numbered so that this attempt's first sample is number `consumed`."""
        batches = self.standing.step + self.standing.skipped_batches
        return Samples(self._sequences, batches * self.job.recipe.global_batch_size - consumed, masked)

    def begin(self, step: int, chunks: Sequence[Any], writer: Writer) -> None:
        """The engine has built its model, and stands at `step`."""
        job, world, standing = self.job, self._world, self.standing
        # Megatron starts afresh, with only a warning, when it can't make sense of a folder.
        if step != standing.step:
            raise Mistake(f"{standing.path} holds step {standing.step}, but the engine loaded step {step}.")
        parameters = job.recipe.model.parameters(job.vocab_size)
        self._model, self._saves = SplitModel(chunks, job.recipe), Saves(job, world, writer)
        # Only now, so that the engine's own SIGTERM handlers are replaced.
        self._pacing = Pacing(job, self._began, standing.seconds, 14 * parameters)
        if world.leads:
            peak = job.settings.gpu_tflops or (peak_tflops(torch.cuda.get_device_name()) if job.gpus else 0)
            self.metrics = Metrics(
                job, step, peak * 1e12 * world.size / job.recipe.model.flops_per_token(parameters)
            )

    def before_step(self, parameter_groups: Iterable[dict[str, Any]]) -> None:
        """Set the optimizer by the recipe. An engine would take these from the checkpoint, even in a fork."""
        optimizer = self.job.recipe.optimizer
        for group in parameter_groups:
            # NeMo puts `pre_` before the name of the factor that spares biases and norms.
            decays = group["wd_mult" if "wd_mult" in group else "pre_wd_mult"]
            group["lr"] = optimizer.rate(self.standing.step + 1)
            group["weight_decay"] = optimizer.weight_decay * decays
            group["betas"], group["eps"] = (optimizer.beta1, optimizer.beta2), optimizer.epsilon
        self._step_began = time.monotonic()

    def after_step(self, loss: Any, grad_norm: Any) -> bool:
        """Whether training has reached its end. The last rank's numbers count: only its stage has a loss."""
        recipe, votes = self.job.recipe, self._count(loss, grad_norm)
        step = self.standing.step
        last = step >= recipe.max_steps or votes.out_of_time
        cut_short = not last and (votes.terminated or votes.near_limit)
        # The grace before a kill is for saving alone.
        if (last or votes.save or step % recipe.validate_every == 0) and not (cut_short or votes.terminated):
            self._validate()
        if last or cut_short or votes.save:
            self._save()
        if last:
            self.result = self._saves.wait()
        elif cut_short:
            self._saves.wait()
            if votes.terminated:
                raise PassingFault(f"It was told to stop, and saved step {step}.", "preempted")
            raise PassingFault(f"It came near its time limit, and saved step {step}.", "timed_out")
        elif votes.save:
            self._watchdog.expect("stepping")
        return last

    def _count(self, loss: Any, grad_norm: Any) -> Votes:
        standing, step = self.standing, self.standing.step + 1
        is_last = self._world.rank == self._world.size - 1
        numbers = [float(loss), float(grad_norm or 0)] if is_last else [0.0, 0.0]
        shared = torch.tensor([*numbers, *self._pacing.vote(step, self._saves.longest)], device="cuda")
        dist.all_reduce(shared)
        loss, grad_norm, *votes = shared.tolist()
        self._require_finite(loss + grad_norm, step)
        standing.step, standing.validation_loss = step, None
        standing.recent_losses = [*standing.recent_losses[1 - _LOSSES_AVERAGED :], loss]
        if standing.first_loss is None:
            standing.first_loss = loss
        if self.metrics:
            self.metrics.step(step, loss, grad_norm, time.monotonic() - self._step_began)
        self._watchdog.beat()
        self._saves.raise_if_failed()
        return Votes(*map(bool, votes))

    def _validate(self) -> None:
        if self._held_out is None:
            return
        recipe, samples = self.job.recipe, Samples(self._held_out)
        count = min(self._held_out.size, recipe.validation_batches * recipe.global_batch_size)
        total = torch.zeros((), device="cuda")
        for first in range(0, count, recipe.global_batch_size):
            self._watchdog.expect("validating")
            total += self._model.summed_loss(samples, first, count)
        dist.all_reduce(total)
        loss = self.standing.validation_loss = total.item() / count / recipe.model.context
        self._require_finite(loss, self.standing.step)
        if self.metrics:
            self.metrics.validation(self.standing.step, loss)

    def _save(self) -> None:
        self._watchdog.expect("saving")
        self._saves.wait()
        reference = self._model.probe(Samples(self._sequences))
        sums = self._world.gather(reference["logits"].sum().item() if reference else 0.0)
        self._require_finite(sum(sums), self.standing.step)
        self.standing.seconds = self._pacing.seconds
        self._saves.begin(self.standing, reference)
        self._pacing.saved()

    def _require_finite(self, number: float, step: int) -> None:
        if not math.isfinite(number):
            self._watchdog.expect("saving")
            self._saves.wait()
            raise diverged(self.job, step)
