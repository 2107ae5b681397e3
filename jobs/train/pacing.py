"""When to save and when to stop. Each rank votes, and any vote carries."""

import os
import signal
import time
from collections import deque
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from jobs.contract.atomic import create_exclusively
from jobs.contract.pace import checkpoint_interval, timed_cooldown_steps
from jobs.contract.placement import ATTEMPT, Placement
from jobs.contract.settings import parse_duration
from jobs.contract.train import Checkpoint, TrainJob

_SLOW_DISK_BYTES_A_SECOND = 100e6
_EXIT_SECONDS = 5
_STEPS_TO_TELL = 5
_PACED_STEPS = 2000
"""Enough for their mean time to include the validations and saves between them."""


def has_ended(job: TrainJob, checkpoint: Checkpoint) -> bool:
    timed = checkpoint.timed_cooldown
    return checkpoint.step >= (timed.end if timed else job.recipe.max_steps)


class Votes(NamedTuple):
    save: bool
    cool_down: bool
    """`max_time` or the budget is nearly used up, with steps still to go."""
    near_limit: bool
    terminated: bool
    leave: bool = False
    """A straggler is to be replaced."""
    rephase: bool = False
    """The phases have been edited from this step on."""
    snapshot: bool = False
    copying: bool = False
    """The last snapshot is still on its way."""


class Pacing:
    def __init__(self, job: TrainJob, began: float, earlier_seconds: float, state_bytes: int) -> None:
        """`began` is when this attempt did, by the monotonic clock."""
        self._job, self._began, self._origin = job, began, began - earlier_seconds
        self._saved = self._voted = time.monotonic()
        self._turns: list[float] = []
        self._paces: deque[float] = deque(maxlen=_PACED_STEPS)
        self.cooldown_steps = 0
        """The length of the cooldown that the last vote was for."""
        self._terminated = False
        placement = Placement()
        self._deadline, self._pause = placement.deadline, 0.0
        self._ranks = placement.nodes * job.settings.processes_per_node
        self._failures = job.failures + placement.rounds_from_disk
        # Until a save has been timed. The cap keeps a short job from stopping after its first step.
        guess = state_bytes / placement.nodes / _SLOW_DISK_BYTES_A_SECOND
        self._guessed_save = min(guess, max(0.0, self._deadline - time.time()) / 8)
        signal.signal(signal.SIGTERM, self._on_termination)

    @property
    def seconds(self) -> float:
        """The training time so far, over all attempts."""
        return time.monotonic() - self._origin

    @property
    def unsaved_seconds(self) -> float:
        return time.monotonic() - self._saved

    def saved(self, pause: float = 0, ago: float = 0) -> None:
        """`pause` is how long the save kept training waiting, if it was timed."""
        self._saved, self._pause = time.monotonic() - ago, pause or self._pause

    def vote(self, step: int, first_step: int, longest_save: float, leads: bool = False) -> Votes:
        """`first_step` is the one that the run forked from.

        Only the rank that `leads` asks for a cooldown, since all must agree on its length.
        """
        now, every = time.monotonic(), self._job.recipe.checkpoint_every
        # The first step compiles, so it says nothing of the others.
        self._paces.extend([now - self._voted] if self._turns else [])
        due = (
            step % every == 0 if isinstance(every, int) else now - self._saved >= self._interval(longest_save)
        )
        # A save under way may have to end before the last one can begin.
        needed = 2 * (self._longest_turn(now) + (longest_save or self._guessed_save)) + _EXIT_SECONDS
        near_limit = 0 < self._deadline <= time.time() + needed
        cool_down = leads and self._must_cool_down(step, first_step, longest_save)
        return Votes(due, cool_down, near_limit, self._terminated)

    def _must_cool_down(self, step: int, first_step: int, longest_save: float) -> bool:
        if not (max_time := self._job.settings.max_time):
            return False
        pace = sum(self._paces) / len(self._paces) if self._paces else 0
        if allowance := self._job.allowance:
            # A budget is a hard limit, so it gives a late cooldown no least length.
            left, taken = allowance.seconds - (time.time() - self._job_started) - longest_save, 0
        else:
            left, taken = max_time - self.seconds - longest_save, step - first_step
        if timed := self._job.recipe.optimizer.timed_cooldown:
            is_timed = allowance and len(self._paces) >= _STEPS_TO_TELL
            # At least one, or the run would end without ever reaching its last rate.
            steps = max(1, int((left + allowance.grace) / pace)) if allowance and is_timed else None
        else:
            steps = timed_cooldown_steps(max_time, left, pace, taken)
        if steps is None:
            return False
        self.cooldown_steps = steps
        return step + steps < (timed.end if timed else self._job.recipe.max_steps)

    @cached_property
    def _job_started(self) -> float:
        """The first leader writes it down, since one that follows a lost node may have joined later."""
        own = Placement().started or time.time() - (time.monotonic() - self._began)
        if ATTEMPT not in os.environ:
            return own
        create_exclusively(path := Path(os.environ[ATTEMPT], "started"), str(own).encode())
        return float(path.read_text())

    def _interval(self, longest_save: float) -> float:
        if (every := self._job.recipe.checkpoint_every) != "auto":
            return parse_duration(every)
        return checkpoint_interval(self._pause, longest_save, self._ranks, self._failures, self.seconds)

    def _longest_turn(self, now: float) -> float:
        """The longest time between votes, leaving out the first, which includes compiling."""
        self._turns = [*self._turns[:1], max([now - self._voted, *self._turns[1:]])]
        self._voted = now
        return max(self._turns[1:], default=0.0)

    def _on_termination(self, number: int, frame: object) -> None:
        self._terminated = True
