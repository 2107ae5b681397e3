"""How the agents agree on a round: the first of them decides, and the next ones step in if it doesn't."""

import os
import shutil
import time
from contextlib import suppress
from pathlib import Path

from jobs.contract.atomic import write_atomically
from jobs.contract.errors import PassingFault
from jobs.contract.events import emit
from jobs.contract.hangs import HANG_FOLDER
from jobs.contract.placement import Placement
from jobs.contract.rounds import GROW_MARKER, OVER, Alarm, InPlace, Round
from jobs.contract.train import REPLACE_MARKER
from jobs.training.agent import policy
from jobs.training.agent.board import Board
from jobs.training.agent.findings import gather

_TURN_SECONDS = 3.0
_LATE_SPARE_SECONDS = 60.0


class Rendezvous:
    """The way to one round. Each call looks once, and opens the round if it is this agent's turn."""

    def __init__(self, board: Board, settings: InPlace, own: str) -> None:
        self._board, self._settings, self._own = board, settings, own
        self._present: set[str] = set()
        self._began = self._changed = time.monotonic()

    def towards_first(self, placement: Placement) -> None:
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
        if waited < patience:
            return
        if len(seated) < min(self._settings.files):
            write_atomically(Path(self._board.attempt, OVER), b"%d\n" % os.EX_TEMPFAIL)
            raise PassingFault(f"Only {len(seated)} of its {placement.nodes} nodes started.", "node_failed")
        seats = [self._board.seat(name) for name in seated]
        self._board.open(policy.first_round(self._settings, seats, placement.master_port, time.time()))

    def towards_next(self, last: Round, alarm: Alarm) -> None:
        seated, reported = self._board.seated(), self._board.reported(last.number)
        if not reported.issuperset(seated) or self._waited(set(seated), seated) < 0:
            return
        found = gather(self._board, self._settings, last, alarm.time, reported)
        following = policy.next_round(self._settings, last, found, time.time())
        lacks_nodes = sum(name not in following.barred for name in seated) < min(self._settings.files)
        may_come = lacks_nodes and following.after and any(seat.id in found.lost for seat in last.members)
        if may_come and time.monotonic() - self._began < self._settings.replacement_seconds:
            return
        if self._board.open(following):
            self._announce(last, following)

    def _waited(self, present: set[str], order: list[str]) -> float:
        """For how long it has been this agent's turn with nobody coming or going. Below 0 until it is."""
        if present != self._present:
            self._present, self._changed = present, time.monotonic()
        place = order.index(self._own) if self._own in order else len(order)
        return time.monotonic() - self._changed - place * _TURN_SECONDS

    def _announce(self, last: Round, following: Round) -> None:
        attempt, after = Path(self._board.attempt), following.after
        if following.members:
            for marker in (GROW_MARKER, REPLACE_MARKER):
                (attempt / marker).unlink(missing_ok=True)
            with suppress(OSError):
                shutil.move(attempt / HANG_FOLDER, self._board.folder_of(last.number))
            emit("restart", round=following.number)
            return
        # A node that is lost or has failed its checks has said nothing itself.
        if after and not after.failure.node:
            emit("failure", **after.failure.model_dump() | {"time": after.noticed})
        write_atomically(attempt / OVER, b"%d\n" % exit_code(following))


def exit_code(end: Round) -> int:
    return 0 if end.after is None else os.EX_TEMPFAIL if end.after.failure.passing else 1
