"""How the agents agree on a round: the first of them decides, and the next ones step in if it doesn't."""

import os
import time
from contextlib import suppress
from pathlib import Path

from jobs.contract.errors import TransientError
from jobs.contract.events import emit
from jobs.contract.failures import Cause
from jobs.contract.placement import Placement
from jobs.contract.rounds import GROW_MARKER, Alarm, InPlace, Round
from jobs.contract.train import REPLACE_MARKER
from jobs.train.recovery import policy
from jobs.train.recovery.findings import gather
from jobs.train.recovery.rendezvous_store import RendezvousStore

_TURN_SECONDS = 3.0
_LATE_SPARE_SECONDS, _WARM_UP_SECONDS = 60.0, 3600.0
_REPORT_SECONDS, _LONGEST_LOOK_SECONDS = 170.0, 10.0
"""More than it may take to end the workers and check a node."""


class Rendezvous:
    """The way to one round. Each call looks once, and opens the round if it is this agent's turn.

    A look lists a file for each node, so the later an agent's turn is, the more rarely it looks.
    """

    def __init__(self, board: RendezvousStore, settings: InPlace, own: str) -> None:
        self._board, self._settings, self._own = board, settings, own
        self._present: set[str] = set()
        self._began = self._changed = self._looked = self._listed = time.monotonic()
        self._watched = 0.0

    def towards_first(self, placement: Placement) -> None:
        if not self._is_time_to_look(sorted(self._present - self._board.lost())):
            return
        seated, wanted = self._board.seated(), max(self._settings.files)
        waited = self._waited(set(seated), seated)
        if len(seated) >= placement.nodes:
            patience = 0.0
        elif len(seated) >= wanted:
            patience = _LATE_SPARE_SECONDS
        elif self._settings.outlives_nodes:
            patience = self._settings.start_seconds
        else:
            return
        # A node that still copies its tokens would use up the others' allowance for starting.
        if waited < patience or (waited < _WARM_UP_SECONDS and not self._board.ready().issuperset(seated)):
            return
        if len(seated) < min(self._settings.files):
            self._board.close(os.EX_TEMPFAIL)
            raise TransientError(
                f"Only {len(seated)} of its {placement.nodes} nodes started.", Cause.NODE_FAILED
            )
        seats = [self._board.seat(name) for name in seated]
        self._board.open(policy.first_round(self._settings, seats, placement.master_port, time.time()))

    def towards_next(self, last: Round, alarm: Alarm) -> None:
        self._count_watching()
        if not self._is_time_to_look(seated := self._board.seated()):
            return
        reported = self._board.reported(last.number)
        self._give_up_on(set(seated) - reported, self._settings.save_seconds * (not alarm.cause))
        if not reported.issuperset(seated) or self._waited(set(seated), seated) < 0:
            return
        found = gather(self._board, self._settings, last, alarm.time, reported)
        following = policy.next_round(self._settings, last, found, time.time())
        lacks_nodes = sum(name not in following.barred for name in seated) < min(self._settings.files)
        may_come = lacks_nodes and following.after and any(seat.id in found.lost for seat in last.members)
        if may_come and time.monotonic() - self._began < self._settings.replacement_seconds:
            return
        if self._board.open(following):
            self._announce(following)

    def _is_time_to_look(self, order: list[str]) -> bool:
        if time.monotonic() - self._listed < self._delay(order):
            return False
        self._listed = time.monotonic()
        return True

    def _count_watching(self) -> None:
        """Time in which this agent's own disk didn't answer is not held against the others."""
        before, self._looked = self._looked, time.monotonic()
        self._watched += min(self._looked - before, _LONGEST_LOOK_SECONDS)

    def _give_up_on(self, silent: set[str], grace: float) -> None:
        """An agent whose mount hangs still answers the ring."""
        for name in silent if self._watched > grace + _REPORT_SECONDS else ():
            self._board.lose(name, Cause.HANG)

    def _waited(self, present: set[str], order: list[str]) -> float:
        """For how long it has been this agent's turn with nobody coming or going. Below 0 until it is."""
        if present != self._present:
            self._present, self._changed = present, time.monotonic()
        return time.monotonic() - self._changed - self._delay(order)

    def _delay(self, order: list[str]) -> float:
        """How long this agent leaves the decision to those before it."""
        return _TURN_SECONDS * (order.index(self._own) if self._own in order else len(order))

    def _announce(self, following: Round) -> None:
        attempt, after = Path(self._board.attempt), following.after
        if following.members:
            for marker in (GROW_MARKER, REPLACE_MARKER):
                with suppress(OSError):
                    (attempt / marker).unlink()
            emit("restart", round=following.number)
            return
        # A node that is lost or has failed its checks has said nothing itself.
        if after and not after.failure.seen_on:
            emit("failure", **after.failure.to_event() | {"time": after.noticed})


def exit_code(end: Round) -> int:
    return 0 if end.after is None else os.EX_TEMPFAIL if end.after.failure.is_transient else 1
