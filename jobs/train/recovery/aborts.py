"""Tells a process's own SIGABRT from the one that NCCL's watchdog gives a rank that waits for a peer."""

import io
from collections.abc import Iterable
from contextlib import redirect_stdout, suppress

from jobs.contract.failures import WATCHDOG_WORDS, Cause
from jobs.contract.symptoms import symptom_of
from jobs.train import transport


class AbortEvidence:
    """What NCCL has printed on one node about its collectives."""

    def __init__(self) -> None:
        self._is_own = self._lost_touch = False

    def read(self, lines: Iterable[str]) -> None:
        for line in lines:
            is_watchdogs = bool(WATCHDOG_WORDS.search(line[:2000]))
            if (is_watchdogs or "NCCL WARN" in line) and (symptom := symptom_of(line)):
                self._is_own |= symptom.blame != "peer"
                self._lost_touch |= is_watchdogs

    def show_warnings(self) -> None:
        """Print the warnings of NCCL's log files, and count them as evidence."""
        with redirect_stdout(shown := io.StringIO()), suppress(OSError):
            transport.show_warnings()
        self.read(shown.getvalue().splitlines())
        print(shown.getvalue(), end="", flush=True)

    def cause(self, was_stalled: bool) -> Cause:
        """The cause of an abort, given whether its rank had long been waiting in one collective.

        Only `killed` is the node's own failure.
        """
        if self._is_own:
            return Cause.KILLED
        if was_stalled:
            return Cause.HANG
        return Cause.PEER_LOST if self._lost_touch else Cause.KILLED
