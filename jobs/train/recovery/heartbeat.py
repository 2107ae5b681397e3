"""Each agent watches the next, so that a lost node is noticed at the same cost in a job of any size."""

import random
import socket
import time
from contextlib import suppress
from ipaddress import ip_address
from typing import NoReturn

from jobs.contract.errors import DISK_FULL_ERRORS
from jobs.contract.failures import Cause
from jobs.contract.placement import Placement
from jobs.contract.rounds import Participant
from jobs.train.recovery import snapshot_server
from jobs.train.recovery.rendezvous_store import RendezvousStore

SILENT_PINGS = 15
"""Of a second each. They are counted, since a clock would also run while the whole job is suspended."""
_REFUSED_PINGS, _WITNESSES = 2, 5
_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.1, 1.0
_LOOK_SECONDS_A_NODE = 0.01


def own_address(placement: Placement) -> tuple[str, str]:
    """Return where the others find this node, and what it listens on: its end of the route to the
    first node.
    """
    family, kind, _, _, first = socket.getaddrinfo(placement.master_addr, 9, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        # A datagram socket sends nothing as it connects.
        probe.connect(first)
        own = str(probe.getsockname()[0])
    # On Debian a host's own name stands for a loopback address, and elsewhere for the real one.
    is_own_name = ip_address(own).is_loopback and placement.master_addr != first[0]
    return (placement.master_addr, "") if is_own_name else (own, own)


class Ring:
    def __init__(self, store: RendezvousStore, own: str, key: bytes, outlives_nodes: bool) -> None:
        self._store, self._own, self._key, self._outlives_nodes = store, own, key, outlives_nodes
        # Until one has answered, silence may be a firewall's, which a job with no spares can live with.
        self._may_accuse = outlives_nodes
        self._misses: dict[str, int] = {}
        self._heard_of_full_disk = False
        self.full_disk: OSError | None = None
        """Set once the disk has stayed too full to record a lost node. The agent must then end."""

    def watch(self) -> NoReturn:
        while True:
            time.sleep(_PAUSE_SECONDS)
            try:
                if self._own in (participants := self._store.present()) and len(participants) > 1:
                    self._follow(
                        self._store.participant(
                            participants[(participants.index(self._own) + 1) % len(participants)]
                        ),
                        len(participants),
                    )
            except OSError as error:
                if error.errno in DISK_FULL_ERRORS:
                    self.full_disk = error

    def _follow(self, participant: Participant, nodes: int) -> None:
        seconds = _LOOK_SECONDS_A_NODE * nodes
        until = time.monotonic() + max(0.5, seconds)
        # The agents of a large job read the store less often, so quicker pings would gain nothing.
        pause = min(max(_PAUSE_SECONDS, seconds / 2), _LONGEST_PAUSE_SECONDS)
        while time.monotonic() < until:
            if (
                (cause := self._ping(participant))
                and self._may_accuse
                and self._own not in self._store.lost()
            ):
                # The agents behind one that gave up on a full disk may have done so too, unheard.
                self._store.lose(participant.id, Cause.DISK_FULL if self._heard_of_full_disk else cause)
                return
            time.sleep(_PAUSE_SECONDS if self._misses else pause)

    def _ping(self, participant: Participant) -> Cause:
        """The cause of its loss, once there is no doubt."""
        began, is_refused = time.monotonic(), False
        try:
            cause = snapshot_server.ping(participant, self._key, timeout=1)
        except OSError as error:
            cause, is_refused = Cause.NODE_FAILED, isinstance(error, ConnectionRefusedError)
        if cause in (Cause.NONE, Cause.DISK_FULL):
            self._may_accuse, self._misses, self._heard_of_full_disk = True, {}, bool(cause)
            return cause
        misses = self._misses[participant.id] = self._misses.get(participant.id, 0) + 1
        # Where a lost node ends the job, the scheduler is given the time to say so first.
        if is_refused and self._outlives_nodes:
            return cause if misses >= _REFUSED_PINGS else Cause.NONE
        time.sleep(max(0.0, began + 1 - time.monotonic()))
        return cause if misses >= SILENT_PINGS and not self._is_cut_off(participant) else Cause.NONE

    def _is_cut_off(self, silent: Participant) -> bool:
        """A node that reaches nobody would take a healthy one with it."""
        others = [name for name in self._store.present() if name not in (self._own, silent.id)]
        for name in random.sample(others, min(len(others), _WITNESSES)):
            with suppress(OSError):
                snapshot_server.ping(self._store.participant(name), self._key, timeout=1)
                return False
        return bool(others)
