"""Where a job's time goes, and the intervals that follow from it. Pure, so that a simulation can use it."""

import math
from collections.abc import Sequence
from statistics import median

from pydantic import BaseModel

FIXED_HANG_SECONDS = 600.0
"""What `hang_timeout: auto` stands for wherever the time of a step says nothing."""
_STEPS_TO_TELL, _STEPS_ALLOWED = 3, 5
_LEAST_ON_GPUS, _LEAST_ON_CPUS = 60.0, 30.0
"""NCCL rides out a link that flaps for half a minute."""
GPU_SECONDS_A_FAILURE = 54 * 86400 * 16384 / 419
"""Llama 3's, which counts as one failure seen."""
_MOST_STRAGGLERS, _STRAGGLER_SECONDS = 2, 6 * 3600
_FIRST_SAVE, _SHORTEST, _LONGEST = 300.0, 60.0, 3600.0
_COOLDOWN_SHARE = 0.1
"""Of `train.max_time`, as wsd takes a tenth of the steps."""
_SHORTEST_COOLDOWN = 0.05
"""Of the steps taken. A cooldown that begins late, as after a slow restart, overruns the limit instead."""


class RoundTiming(BaseModel):
    """The leading rank's account of one start of the workers. Times are Unix times."""

    round: int = 0
    resumed: int = 0
    ready: float = 0
    """When it could take its first step."""
    first_step: int = 0
    first_seconds: float = 0
    """From `ready` to the end of `first_step`, which includes compiling."""
    step: int = 0
    time: float = 0
    """Up to when this account goes."""
    saves: float = 0
    validation: float = 0
    """The seconds for which each kept training waiting. Snapshots count as saves."""


def hang_allowance(step_seconds: Sequence[float], gpus: bool) -> float:
    """Return how long a step may take, given the times of the last ones."""
    if len(step_seconds) < _STEPS_TO_TELL:
        return math.inf
    return max(
        _LEAST_ON_GPUS if gpus else _LEAST_ON_CPUS,
        _STEPS_ALLOWED * median(step_seconds),
        2 * max(step_seconds),
    )


def checkpoint_interval(pause: float, write: float, ranks: int, failures: int, seconds: float) -> float:
    """Young's interval, given what a save costs and how often training has failed in `seconds`.

    `pause` is how long a save keeps training waiting, 0 until one was timed, and `write` how long it takes.
    """
    if not pause:
        return _FIRST_SAVE
    expected = GPU_SECONDS_A_FAILURE / ranks
    # A small job is expected to run for months, which must not drown the failures that it does have.
    prior = min(expected, 86400.0)
    between_failures = (prior + seconds) / (prior / expected + failures)
    return max(_SHORTEST, 2 * write, min(_LONGEST, math.sqrt(2 * pause * between_failures)))


def timed_cooldown_steps(max_time: float, seconds_left: float, step_seconds: float, taken: int) -> int | None:
    """How many steps a cooldown for `max_time` takes if it begins now, or None if it isn't time yet.

    `taken` are the run's steps so far, and `step_seconds` is 0 until a step has been timed.
    """
    shortest = int(_SHORTEST_COOLDOWN * taken)
    if not step_seconds:
        return shortest if seconds_left <= 0 else None
    if seconds_left - step_seconds > _COOLDOWN_SHARE * max_time:
        return None
    return max(shortest, int(seconds_left / step_seconds))


def snapshot_bytes(state_bytes: float, nodes: int) -> float:
    """A node's memory for snapshots: one on its way, and the last two of its own and of its neighbour's."""
    return state_bytes / nodes * (5 if nodes > 1 else 3)


def snapshots_fit(state_bytes: float, nodes: int, memory: float) -> bool:
    """Whether they and a save leave half of a node's memory to the workers and the page cache."""
    return snapshot_bytes(state_bytes, nodes) + state_bytes / nodes <= memory / 2


def may_replace_straggler(replaced: Sequence[float], now: float) -> bool:
    """Whether another node may be replaced.

    After several, a rank's share of the work is likely what is slow.
    """
    return sum(when > now - _STRAGGLER_SECONDS for when in replaced) < _MOST_STRAGGLERS
