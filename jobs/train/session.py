"""What happens between any engine's steps: metrics, validation, saves, and the decision to stop."""

import math
import os
import time
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple, Protocol

import torch
import torch.distributed as dist

from jobs.contract import retention
from jobs.contract.errors import Mistake, TransientError
from jobs.contract.events import emit
from jobs.contract.failures import Cause
from jobs.contract.optimizers import TimedCooldown
from jobs.contract.placement import ATTEMPT, Placement
from jobs.contract.rounds import GROW_MARKER
from jobs.contract.spikes import LossTrend
from jobs.contract.train import TrainedModel, TrainJob
from jobs.train.by_position import mean_by_position
from jobs.train.checkpoints import store
from jobs.train.checkpoints.resuming import starting_point
from jobs.train.checkpoints.saving import Probe, Saves, Writer
from jobs.train.checkpoints.snapshots import Label, Restored, Snapshots, State
from jobs.train.data.bad_batch import tell_of_batch
from jobs.train.data.mixture import Mixture
from jobs.train.data.phase_edits import PhaseWatch, rephased
from jobs.train.data.sequences import Sequences, WithoutSkipped, open_corpora, open_sequences
from jobs.train.data.validation_set import ValidationSet
from jobs.train.metrics import Metrics, Scored, peak_tflops
from jobs.train.pacing import Pacing, Votes, has_ended
from jobs.train.recovery.failures import not_finite_error, spike_error
from jobs.train.recovery.simulated import simulate_defects
from jobs.train.recovery.stragglers import StragglerWatch
from jobs.train.recovery.watchdog import Watchdog
from jobs.train.world import World


class Trainee(Protocol):
    """An engine's model, as the session uses it between steps. Every rank makes the same calls."""

    state_bytes: int
    """About what a checkpoint takes."""
    copies: int
    """How many times the sum of the ranks' losses counts each token."""
    timed_block: torch.nn.Module | None
    """The block by which this rank is compared with the others."""
    losses_are_own: bool
    """A rank's share of a step's loss is what it computed itself."""

    def summed_losses(self, sequences: Sequences, count: int) -> Iterator[torch.Tensor]:
        """This rank's share of each global batch's `sum_by_position`, over the first `count` sequences."""

    def probe(self, sequences: Sequences) -> Probe | None:
        """Compute the reference outputs. Only one rank returns them."""


class StepShares(NamedTuple):
    """A rank's shares of a step's numbers, which add up over the ranks."""

    loss: torch.Tensor
    grad_norm: torch.Tensor
    tokens: int | torch.Tensor
    """What the summed losses are to be divided by."""
    aux_loss: torch.Tensor | None = None
    scored: Scored | None = None


class TrainingSession:
    """One attempt, on one rank. An engine's loop calls `begin`, and then the two hooks around each step."""

    sequences: Sequences
    """The training data, once `run` has started the loop."""

    def __init__(self, job: TrainJob, world: World, watchdog: Watchdog, began: float) -> None:
        self.job, self.world = job, world
        self._snapshots = Snapshots.of(job, world)
        self.restored = self._snapshots.find() if self._snapshots else None
        """The snapshot to go on from, which `begin` loads."""
        self.standing = self.restored.label.standing if self.restored else starting_point(job, world)
        """Where training stands. Its `path` is the folder that the engine must load, or empty."""
        # The optimizers, and the metrics, read each step's rate from the recipe.
        job.recipe.optimizer.timed_cooldown = self.standing.timed_cooldown
        self._watchdog, self._began = watchdog, began
        self._metrics: Metrics | None = None
        self._finished = self._owes_save = False
        self._last_save = self._last_milestone = 0
        self._phases = PhaseWatch(job, self.standing.first_step)
        self._will_compile = bool(job.settings.compile)
        best = world.from_leader(retention.best(store.kept(job.checkpoints)) if world.leads else None)
        self._lowest_loss = math.inf if best is None or best.validation_loss is None else best.validation_loss

    def run(self, loop: Callable[["TrainingSession"], None]) -> TrainedModel | None:
        """Train to the end with an engine's loop. The leading rank returns the result."""
        recipe = self.job.recipe
        if not self.restored and has_ended(self.job, self.standing):
            return TrainedModel.at(self.standing, recipe).measured() if self.world.leads else None
        self._open_data()
        if self.world.from_leader(self.world.leads and self._phases.must_stop(self.standing.step)):
            raise rephased(self.standing.step)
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

    def begin(self, model: Trainee, writer: Writer, state: State = dict) -> None:
        """The engine has built its model, and loaded `standing`. `state` gives what a snapshot holds."""
        self._model, self._saves = model, Saves(self.job, self.world, writer)
        if self.world.leads:
            self._metrics = Metrics(self.job, self.standing.step, self._peak_rate())
        # Only now, so that the engine's own SIGTERM handlers are replaced.
        self._pacing = Pacing(self.job, self._began, self.standing.seconds, model.state_bytes)
        self._stragglers = StragglerWatch(self.job, self.world, model.timed_block, self._began)
        if model.timed_block is not None:
            simulate_defects(model.timed_block, lambda: self.standing.step + 1)
        if self.world.leads and not self._validation:
            emit("note", text="There is no validation loss: its share of train.split is under one sequence.")
        if self._snapshots and not (self.restored or self._snapshots.fit(model.state_bytes)):
            self._snapshots = None
        if self._snapshots:
            self._snapshots.attach(state, self.restored)
        self._first_step = self.standing.step + 1
        self._watchdog.resumed(self.standing.step)
        if self.restored:
            self._go_on_from(self.restored)

    def _go_on_from(self, restored: Restored) -> None:
        self.restored, self._owes_save = None, restored.is_save_lost
        self._last_save = restored.label.last_save
        self._pacing.saved(ago=restored.label.unsaved_seconds)
        # A lost node took copies with it, and its spare has none.
        self._take_snapshot()

    def before_step(self) -> None:
        self._step_began = time.monotonic()
        self._stragglers.before_step()

    def after_step(self, shares: StepShares) -> bool:
        """Whether training has reached its end."""
        recipe, votes = self.job.recipe, self._count(shares)
        step = self.standing.step
        if votes.cool_down:
            self._begin_timed_cooldown()
        last = has_ended(self.job, self.standing)
        cut_short = not last and (votes.terminated or votes.near_limit or votes.leave or votes.rephase)
        may_roll_back = self._follow_spike()
        # The grace before a kill is for saving alone.
        if validates := (last or step % recipe.validate_every == 0) and not (cut_short or votes.terminated):
            self._validate()
        wanted = (votes.save or self._owes_save) and not may_roll_back
        due = last or cut_short or self._is_milestone() or wanted
        grows = wanted and not (last or cut_short) and self._may_grow()
        if saves := (self._is_best() and not may_roll_back) or due:
            self.standing.only_as_best = not due
            self._save()
        if last:
            saved = self._saves.wait()
            assert saved
            self.standing, self._finished = saved, True
        elif cut_short or grows:
            self._saves.wait()
            raise self._why_cut_short(votes) if cut_short else _grown(step)
        else:
            if saves or validates:
                self._watchdog.expect("stepping")
            if votes.snapshot and not votes.copying:
                self._take_snapshot()
        return last

    def _begin_timed_cooldown(self) -> None:
        """This step's checkpoint records the cooldown, so a resume repeats it whatever its clock says.

        Only a budget cuts one short that has begun.
        """
        step, begun = self.standing.step, self.standing.timed_cooldown
        start, end = (
            begun.start if begun else step,
            step + self.world.from_leader(self._pacing.cooldown_steps),
        )
        timed = TimedCooldown(start=start, end=end, max_time=self.job.settings.max_time)
        self.standing.timed_cooldown = self.job.recipe.optimizer.timed_cooldown = timed
        if self.world.leads and end > start and not begun:
            limit = "The budget's end" if self.job.allowance else "train.max_time"
            emit("note", text=f"{limit} is near, so it cools down from step {start:,} to {end:,}.")

    def _is_milestone(self) -> bool:
        timed, step = self.standing.timed_cooldown, self.standing.step
        return self.job.must_save(step) or bool(timed and step == timed.start)

    def _may_grow(self) -> bool:
        if Placement().nodes >= self.job.settings.nodes or ATTEMPT not in os.environ:
            return False
        self._finish_saving()
        # A listing makes NFS forget that a file was missing.
        return self.world.from_leader(self.world.leads and GROW_MARKER in os.listdir(os.environ[ATTEMPT]))

    def _take_snapshot(self) -> None:
        assert self._snapshots
        began, self.standing.seconds = time.monotonic(), self._pacing.seconds
        label = Label(
            standing=self.standing,
            unsaved_seconds=self._pacing.unsaved_seconds,
            last_save=self._last_save,
            last_milestone=self._last_milestone,
        )
        self._snapshots.take(label)
        self._watchdog.snapshot_took(time.monotonic() - began)

    def _why_cut_short(self, votes: Votes) -> TransientError:
        saved = f"saved step {self.standing.step}"
        if votes.terminated:
            return TransientError(f"It was told to stop, and {saved}.", Cause.PREEMPTED)
        if votes.rephase:
            return rephased(self.standing.step)
        if votes.leave and (slow := self._stragglers.last_named):
            message = f"Rank {slow.rank} on {slow.node} computes {slow.ratio:g} times as long, so it {saved}."
            return TransientError(message, Cause.STRAGGLER, culprit=slow.node)
        return TransientError(f"It came near its time limit, and {saved}.", Cause.TIMED_OUT)

    def _follow_spike(self) -> bool:
        """Whether this step may yet be rolled back. Saving it could push out the checkpoint to go back to."""
        standing, settings = self.standing, self.job.settings
        rolls_back, high = settings.on_spike == "roll_back", standing.trend.steps_high(standing.step)
        if high < settings.spike_steps:
            return rolls_back and high > 0
        if self.world.leads:
            tell_of_batch(self.job, standing.trend.high_since)
        if rolls_back:
            self._finish_saving()
            error = spike_error(self.job, self._kept_steps(), standing) if self.world.leads else None
            if error := self.world.from_leader(error):
                raise error
        if self.world.leads:
            trend = standing.trend
            emit("spike", step=trend.high_since, loss=standing.recent_losses[-1], usual=trend.usual)
        standing.trend = LossTrend()
        return False

    def _open_data(self) -> None:
        if (sequences := open_sequences(self.job, "train")) is None:
            raise Mistake(
                f"No shard has the {self.job.recipe.model.context + 1} tokens of one training sequence. "
                "Give more data, or lower train.model.context."
            )
        self._in_first_order, self._mixture = sequences, None
        if self.job.corpus.parts:
            self._mixture = Mixture(open_corpora(self.job, "train"), self.job, self.standing)
        self._validation = ValidationSet(self.job, self.standing.first_step)
        self.sequences = WithoutSkipped(self._mixture or sequences, self.job, self.standing)

    def _count(self, shares: StepShares) -> Votes:
        step = self.standing.step + 1
        balanced = shares.aux_loss is not None
        aux = shares.aux_loss if balanced else torch.zeros_like(shares.loss)
        snapshot, copying = self._snapshots.vote(step) if self._snapshots else (False, False)
        own_votes = self._pacing.vote(step, self.standing.first_step, self._saves.longest, self.world.leads)
        own_votes = own_votes._replace(
            leave=self._stragglers.may_leave,
            rephase=self.world.leads and self._phases.must_stop(step),
            snapshot=snapshot,
            copying=copying,
        )
        # All of it travels together, so that a step waits for the device and the other ranks only once.
        (*sums, grad_norm, tokens), votes, block_seconds = _add_up(
            [shares.loss, aux, shares.grad_norm, shares.tokens * self.world.leads],
            own_votes,
            self._stragglers.share(),
        )
        loss, aux_loss = (summed / self._model.copies / max(1, tokens) for summed in sums)
        self._require_finite(
            loss + aux_loss + grad_norm, step, shares.loss if self._model.losses_are_own else None
        )
        self.standing.advance(step, loss, self.job.skips.get(step, 0))
        self.standing.mixing = self._mixture.after(self.standing) if self._mixture else None
        seconds = time.monotonic() - self._step_began
        self._stragglers.after_step(step, seconds, block_seconds)
        if self._metrics:
            self._metrics.step(
                step,
                loss,
                grad_norm,
                seconds,
                aux_loss if balanced else None,
                self._pacing.seconds,
                shares.scored,
            )
        self._watchdog.beat()
        self._watchdog.stepped(step)
        if step > self._first_step:
            self._watchdog.step_took(seconds, self.job.gpus)
        self._saves.raise_if_failed()
        return Votes(*map(bool, votes))

    def _validate(self) -> None:
        """Measure the loss on the same held-out sequences each time."""
        if not (held_out := self._validation):
            return
        sums = {name: self._summed_losses(name) for name in held_out.counts}
        losses = {name: own[0].sum().item() / held_out.labels(name) for name, own in sums.items()}
        self._require_finite(sum(losses.values()), self.standing.step)
        self.standing.validation_loss = loss = held_out.mean(losses)
        by_position = mean_by_position(sum(sums.values()), self.job.recipe.model.context)
        self.standing.validation_by_position = by_position
        if self.standing.mixing:
            self.standing.mixing.validation_losses = losses
        if self._metrics:
            self.standing.validation_bits_per_byte = held_out.bits_per_byte(loss)
            self._metrics.validation(self.standing.step, loss, losses if self._mixture else {}, by_position)

    def _summed_losses(self, corpus: str) -> torch.Tensor:
        held_out, count = self._validation, self._validation.counts[corpus]
        losses, total = self._model.summed_losses(held_out.sequences[corpus], count), torch.zeros(())
        for _ in range(0, count, self.job.recipe.global_batch_size):
            # The first batch compiles the model again, without its backward pass.
            self._watchdog.expect("starting" if self._will_compile else "validating")
            total = total + next(losses)
            self._will_compile = False
        dist.all_reduce(total)
        return total.cpu().double() / self._model.copies

    def _is_best(self) -> bool:
        """Whether this step's validation loss is the lowest so far, and is wanted."""
        if (loss := self.standing.validation_loss) is None or loss >= self._lowest_loss:
            return False
        self._lowest_loss = loss
        return self.job.settings.save_best

    def _save(self) -> None:
        self._watchdog.expect("saving")
        self._saves.wait()
        began = time.monotonic()
        probe = self._model.probe(self._in_first_order)
        sums = self.world.gather(probe["logits"].double().sum().item() if probe else 0.0)
        self._require_finite(sum(sums), self.standing.step)
        self.standing.seconds, self.standing.cooldown = (
            self._pacing.seconds,
            self.job.recipe.optimizer.cooldown,
        )
        self._saves.begin(self.standing, probe)
        self._pacing.saved(pause=time.monotonic() - began)
        self._last_save, self._owes_save = self.standing.step, False
        if self._is_milestone():
            self._last_milestone = self.standing.step

    def _require_finite(self, number: float, step: int, own: torch.Tensor | None = None) -> None:
        if not math.isfinite(number):
            self._finish_saving()
            if self.world.leads and step:
                tell_of_batch(self.job, step)
            is_origin = own is not None and not math.isfinite(own.item())
            origins = self.world.gather(Placement().node if is_origin else "")
            # Its advice reads the checkpoints' records, which one rank does for all.
            error = (
                not_finite_error(self.job, self._kept_steps(), step, set(origins) - {""})
                if self.world.leads
                else None
            )
            error = self.world.from_leader(error)
            assert error
            raise error

    def _finish_saving(self) -> None:
        """The last good checkpoint must be safe before the job ends."""
        self._watchdog.expect("saving")
        self._saves.wait()

    def _peak_rate(self) -> float:
        """The tokens a second that would be an MFU of 1, or 0 where that isn't known."""
        job = self.job
        peak = job.settings.gpu_tflops or (peak_tflops(torch.cuda.get_device_name()) if job.gpus else 0)
        flops = job.flops_per_token or job.recipe.model.flops_per_token(
            job.recipe.model.count(job.vocab_size)
        )
        return peak * 1e12 * self.world.size / flops

    def _kept_steps(self) -> list[int]:
        return [each.step for each in store.kept(self.job.checkpoints)]


def _add_up(numbers: list[Any], *others: Sequence[float]) -> list[list[float]]:
    """Each group's sums over the ranks. The first number is on the device, and the `others` aren't."""
    device = numbers[0].device
    groups = [*map(torch.as_tensor, numbers), *(torch.tensor(each) for each in others)]
    shared = torch.cat([each.float().reshape(-1).to(device, non_blocking=True) for each in groups])
    dist.all_reduce(shared)
    sums = iter(shared.tolist())
    return [list(islice(sums, len(group))) for group in (numbers, *others)]


def _grown(step: int) -> TransientError:
    return TransientError(f"It saved step {step}, to go on with more nodes.", Cause.GROWN)
