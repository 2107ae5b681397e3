"""Calling a stage again after a transient failure."""

import time
from collections.abc import Callable
from typing import TypeVar

from blocks.cluster import Unreachable
from jobs.contract.errors import Mistake, TransientError
from jobs.contract.failures import Cause
from tasks.reporting.report import Report
from tasks.runtime.failures import GaveUp, JobFault

T = TypeVar("T")
_MOST_REMAKES = 3

_OUTAGE_SECONDS = 3600


def with_retries(
    call: Callable[[], T],
    report: Report,
    retries: int,
    pause: Callable[[float], None],
    patience: float = _OUTAGE_SECONDS,
) -> T:
    """A job's failures are counted by its ledger, and others here. An outage gets `patience` seconds."""
    faults, first = 0, 0.0
    while True:
        began = time.monotonic()
        try:
            return call()
        except JobFault as fault:
            faults, text, used, delay = 0, str(fault), fault.used, fault.pause
        except TransientError as fault:
            if not faults or time.monotonic() - began > _OUTAGE_SECONDS:
                faults, first = 0, time.monotonic()
            faults += 1
            outage = isinstance(fault, Unreachable) and time.monotonic() - first < patience
            # A full queue may be this run's own doing, and is waited for as a place in it would be.
            patient = outage or fault.cause == Cause.QUEUE_FULL
            if faults > retries and not patient:
                raise GaveUp(f"{fault}\nRun the same command to try again.", fault.cause) from fault
            text, used, delay = str(fault), 0 if patient else faults, min(60, 2 ** min(faults - 1, 6))
        with report.waiting_to_retry(text, used, retries, delay):
            pause(delay)


def remaking(report: Report, call: Callable[[], T], remake: Callable[[], object]) -> T:
    """If the call finds an earlier stage's output damaged, `remake` that, and call it again.

    Each time more may turn up, and a disk that spoils all that it is given must not keep this going.
    """
    for _ in range(_MOST_REMAKES):
        try:
            return call()
        except Mistake as error:
            if error.cause != Cause.DAMAGED_OUTPUT:
                raise
            report.note("Making the damaged files again.")
            remake()
    return call()
