"""Tells the failures that another one set off from those that may be the first cause.

The agents and the flow both choose a job's first cause, and both rank by this module.
"""

import math
import re
from collections.abc import Sequence

from jobs.contract.rounds import Failure

ECHOES = ("peer_lost", "network")
"""The causes that only say that something failed elsewhere."""
WATCHDOG_WORDS = re.compile(
    r"watchdog (caught|thread terminated)|detected by watchdog|ncclCommWatchdog|Watchdog::run"
    r"|what\(\):.*(gloo|NCCL)",
    re.IGNORECASE,
)
"""What a process prints when it is aborted because one of its collectives failed."""
_ABORT_DELAY_SECONDS = 30
"""NCCL's watchdog aborts about 60 s after an error. Half of that allows for clocks that differ."""


def is_abort(message: str) -> bool:
    """Whether a failure's message says that a process was ended by SIGABRT."""
    return "SIGABRT" in message


def find_echoes(failures: Sequence[Failure]) -> list[bool]:
    """Says for each failure whether it only followed from one of the others."""
    hung_at = min((each.time for each in failures if each.cause == "hang"), default=math.inf)
    # A peer can report a lost connection a moment before the abort that closed it is noticed.
    aborts_follow_from = min(
        (
            each.time + _ABORT_DELAY_SECONDS * (each.cause in ECHOES)
            for each in failures
            if each.time and not is_abort(each.message)
        ),
        default=math.inf,
    )

    def is_echo(failure: Failure) -> bool:
        if failure.cause != "killed" and not failure.unexplained:
            return failure.cause in ECHOES
        return failure.time >= hung_at or (is_abort(failure.message) and failure.time > aborts_follow_from)

    return [is_echo(failure) for failure in failures]
