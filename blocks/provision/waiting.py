"""Wait for something that a cloud does in its own time."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from blocks.provision.provisioner import ProvisionReport
from jobs.contract.errors import Mistake, TransientError
from jobs.contract.failures import Cause
from jobs.contract.settings import format_duration

T = TypeVar("T")
PAUSES = (1.0, 30.0)
"""Seconds between looks, at first and at most."""


@dataclass(frozen=True)
class Pending:
    state: str


def wait(subject: str, look: Callable[[], T | Pending], report: ProvisionReport, timeout: float) -> T:
    """Look until the answer isn't `Pending`. After a transient error, it looks again."""
    started, pause = time.monotonic(), PAUSES[0]
    while True:
        try:
            found = look()
        except TransientError as fault:
            found = Pending(f"no answer ({fault})")
        if not isinstance(found, Pending):
            return found
        left = started + timeout - time.monotonic()
        if left <= 0:
            raise Mistake(
                f"Gave up waiting for {subject} after {format_duration(timeout)}: {found.state}. "
                "The same command goes on waiting.",
                Cause.TIMEOUT,
            )
        report.progress(None, f"{subject}: {found.state}")
        time.sleep(min(pause, left))
        pause = min(pause * 1.5, PAUSES[1])
