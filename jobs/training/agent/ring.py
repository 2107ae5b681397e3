"""Each agent watches the next, so that a lost node is noticed at the same cost in a job of any size."""

import socket
import time
from contextlib import suppress
from typing import NoReturn

from jobs.contract.placement import Placement
from jobs.contract.rounds import Seat
from jobs.training.agent import vault
from jobs.training.agent.board import Board

SILENT_PINGS = 15
"""Of a second each. They are counted, since a clock would also run while the whole job is suspended."""
_REFUSED_PINGS = 2
_PAUSE_SECONDS = 0.1
_LOOK_SECONDS_A_NODE = 0.01


def own_address(placement: Placement) -> str:
    """The one on the network by which this node reaches the job's first, since not all names resolve."""
    family, kind, _, _, first = socket.getaddrinfo(placement.master_addr, 9, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        # A datagram socket sends nothing as it connects.
        probe.connect(first)
        return str(probe.getsockname()[0])


class Ring:
    def __init__(self, board: Board, own: str, key: bytes, outlives_nodes: bool) -> None:
        self._board, self._own, self._key, self._outlives_nodes = board, own, key, outlives_nodes
        # Until one has answered, silence may be a firewall's, which a job with no spares can live with.
        self._may_accuse = outlives_nodes
        self._misses: dict[str, int] = {}

    def watch(self) -> NoReturn:
        while True:
            time.sleep(_PAUSE_SECONDS)
            with suppress(OSError):
                if self._own in (seats := self._board.seated()) and len(seats) > 1:
                    seat = self._board.seat(seats[(seats.index(self._own) + 1) % len(seats)])
                    self._follow(seat, time.monotonic() + max(0.5, _LOOK_SECONDS_A_NODE * len(seats)))

    def _follow(self, seat: Seat, until: float) -> None:
        while time.monotonic() < until:
            if (cause := self._ping(seat)) and self._may_accuse and self._own not in self._board.lost():
                self._board.lose(seat.id, cause)
                return
            time.sleep(_PAUSE_SECONDS)

    def _ping(self, seat: Seat) -> str:
        """The cause of its loss, once there is no doubt."""
        began, is_refused = time.monotonic(), False
        try:
            cause = "" if vault.ping(seat, self._key, timeout=1) else "hang"
        except OSError as error:
            cause, is_refused = "node_failed", isinstance(error, ConnectionRefusedError)
        if not cause:
            self._may_accuse, self._misses = True, {}
            return ""
        misses = self._misses[seat.id] = self._misses.get(seat.id, 0) + 1
        # Where a lost node ends the job, the scheduler is given the time to say so first.
        if is_refused and self._outlives_nodes:
            return cause if misses >= _REFUSED_PINGS else ""
        time.sleep(max(0.0, began + 1 - time.monotonic()))
        return cause if misses >= SILENT_PINGS else ""
