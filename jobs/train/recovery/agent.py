"""A node's agent. It imports no torch, so that it answers whatever its workers do."""

import os
import secrets
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import Pipe
from pathlib import Path

from jobs.contract import program
from jobs.contract.errors import DISK_FULL_ERRORS
from jobs.contract.events import emit
from jobs.contract.failures import Cause
from jobs.contract.pace import may_replace_straggler
from jobs.contract.placement import ATTEMPT, FENCE, ROUND, Placement
from jobs.contract.rounds import GROW_MARKER, Alarm, InPlace, Participant, Round, round_path
from jobs.contract.train import REPLACE_MARKER
from jobs.train.recovery import forks
from jobs.train.recovery.findings import check_node
from jobs.train.recovery.hang_dumps import NODE_DUMPS
from jobs.train.recovery.heartbeat import Ring, own_address
from jobs.train.recovery.node_log import BackloggedLog
from jobs.train.recovery.rendezvous import Rendezvous, exit_code
from jobs.train.recovery.rendezvous_store import RendezvousStore
from jobs.train.recovery.snapshot_server import SnapshotServer
from jobs.train.recovery.workers import Workers

_FLUSH_SECONDS = 15
"""How long ranks that stop by themselves get to flush their output before they are killed."""
_KILL_SECONDS = 60
_OFFER_SECONDS = 1.0
_FAREWELL_SECONDS = 3.0
"""Long enough for several pings of the agent before this one."""


def stand_by(settings: InPlace, warm_up: Callable[[], None]) -> None:
    """Be the node's agent until the job ends. Returns only in a worker, with its variables set."""
    (ours, theirs), (output, into) = Pipe(), os.pipe()
    sys.stdout.flush()
    # Before the agent has threads, and memory that every worker would keep alive.
    if not os.fork():
        for stream in (1, 2):
            os.dup2(into, stream)
        ours.close()
        os.close(output)
        return forks.serve(theirs, warm_up, settings.gpus)
    theirs.close()
    os.close(into)
    (log := BackloggedLog(1)).install()
    workers = Workers(ours, output)
    try:
        program.run(lambda: sys.exit(Agent(settings, workers).run()))
    finally:
        workers.dumps.collect()
        log.drain()


class Agent:
    def __init__(self, settings: InPlace, workers: Workers) -> None:
        self._settings, self._workers, self._placement = settings, workers, Placement()
        self._board = RendezvousStore(os.environ[ATTEMPT])
        # The shared disk gets about as many looks a second from a job of any size.
        self._pause = max(0.04, self._placement.nodes / 500)
        self._terminated = self._told_workers = self._is_ready = False
        self._offered = 0.0
        signal.signal(signal.SIGTERM, self._on_termination)
        self._take_seat()

    def run(self) -> int:
        """Returns the exit code."""
        try:
            return self._run_rounds()
        except OSError as error:
            # Otherwise its silence would be taken for its node's failure once the disk has room again.
            if error.errno in DISK_FULL_ERRORS:
                self._vault.farewell = Cause.DISK_FULL
                time.sleep(_FAREWELL_SECONDS)
            raise

    def _run_rounds(self) -> int:
        first = Rendezvous(self._board, self._settings, self._seat.id)
        current = self._await_round(0, lambda: first.towards_first(self._placement))
        while current and current.members:
            current = self._take_part(current)
        if current:
            return self._board.close(exit_code(current))
        self._board.lose(self._seat.id, Cause.PREEMPTED)
        report = self._workers.report
        return 0 if report.finished else os.EX_TEMPFAIL if report.failures else 128 + signal.SIGTERM

    def _take_seat(self) -> None:
        here, key = self._placement, self._board.key()
        address, bound = own_address(here)
        self._vault = SnapshotServer(bound, key)
        # The loss of a batch host ends the job in any case, so it is the first to stand by.
        is_last = here.node == here.batch_host and here.nodes > max(self._settings.files)
        name = f"{here.nodes if is_last else here.node_rank:05d}-{secrets.token_hex(3)}"
        port, first_round = self._vault.server_address[1], self._board.newest() + 1
        self._seat = Participant(id=name, node=here.node, address=address, port=port, first_round=first_round)
        self._board.sit(self._seat)
        self._ring = Ring(self._board, name, key, self._settings.outlives_nodes)
        threading.Thread(target=self._ring.watch, daemon=True).start()

    def _follow_workers(self) -> None:
        if self._ring.full_disk:
            raise self._ring.full_disk
        self._workers.follow(self._pause)

    def _await_round(self, number: int, decide: Callable[[], None]) -> Round | None:
        """None once the agent is told to stop."""
        while (newest := self._board.newest()) < number:
            if self._terminated:
                return None
            if self._workers.is_ready and not self._is_ready:
                self._is_ready = True
                self._board.get_ready(self._seat.id)
            decide()
            self._follow_workers()
        return self._board.round(newest)

    def _take_part(self, current: Round) -> Round | None:
        """As a member or a spare. Returns the round after it."""
        os.environ[ROUND] = str(current.number)
        self._vault.keep_only(current.snapshot, current.number)
        is_member = self._seat in current.members
        self._workers.start(self._start(current) if is_member else forks.Start("", []))
        if (alarm := self._await_alarm(current)) is None:
            return None
        self._end_workers(alarm)
        report = self._workers.report
        report.hang_dumps = self._workers.dumps.collect()
        if alarm.cause and not alarm.cause.stops_all_ranks and not (self._terminated or report.flaw):
            check_node(self._settings, report)
        report.leaving, report.parts, report.free_port = self._terminated, self._vault.parts(), _free_port()
        self._board.hand_in(current.number, self._seat.id, report)
        rendezvous = Rendezvous(self._board, self._settings, self._seat.id)
        return self._await_round(current.number + 1, lambda: rendezvous.towards_next(current, alarm))

    def _await_alarm(self, current: Round) -> Alarm | None:
        """None for a spare that is told to stop."""
        is_member, leads = self._seat in current.members, self._seat == current.members[0]
        while not (alarm := self._board.alarm(current.number)):
            if self._terminated and not is_member:
                return None
            self._pass_on_termination()
            self._follow_workers()
            if (cause := self._cause_for_alarm(current, leads)) is not None:
                self._board.raise_alarm(current.number, Alarm(time=time.time(), cause=cause))
            elif leads:
                self._offer_spares(current)
        if leads and alarm.cause:
            emit("phase", name="starting")
        return alarm

    def _cause_for_alarm(self, current: Round, leads: bool) -> Cause | None:
        report = self._workers.report
        if report.failures:
            return report.failures[0].cause
        if leads and report.finished:
            return Cause.NONE
        if self._terminated and not self._workers.running:
            return Cause.PREEMPTED
        lost = self._board.lost()
        return Cause.NODE_FAILED if lost and any(seat.id in lost for seat in current.members) else None

    def _end_workers(self, alarm: Alarm) -> None:
        workers, began = self._workers, time.monotonic()
        grace = (
            self._settings.save_seconds if not alarm.cause else _FLUSH_SECONDS * alarm.cause.stops_all_ranks
        )
        # One that has said why it fails is about to end, and may still be logging stacks.
        grace = max(grace, bool(workers.report.failures))
        # After a SIGTERM the scheduler sets the limit, and a script may be saving.
        while workers.running and (self._terminated or time.monotonic() - began < grace):
            self._pass_on_termination()
            workers.follow(self._pause)
        workers.send(signal.SIGKILL)
        workers.wait(_KILL_SECONDS)
        if workers.running:
            workers.report.flaw = "a training process can't be killed"

    def _pass_on_termination(self) -> None:
        if self._terminated and not self._told_workers:
            self._told_workers = True
            self._workers.send(signal.SIGTERM)

    def _offer_spares(self, current: Round) -> None:
        """Let the workers end where a spare would make the job larger or faster."""
        size, sizes = len(current.members), self._settings.files
        is_slow = self._workers.has_straggler and self._settings.replace_stragglers
        if not (is_slow or size < max(sizes)) or time.monotonic() - self._offered < _OFFER_SECONDS:
            return
        self._offered = time.monotonic()
        fit = set(self._board.seated()).difference(current.barred, current.suspects)
        idle = len(fit.difference(seat.id for seat in current.members))
        if any(size < each <= size + idle for each in sizes):
            self._offer(GROW_MARKER)
        if is_slow and idle and may_replace_straggler(current.stragglers, time.time()):
            self._offer(REPLACE_MARKER)

    def _offer(self, marker: str) -> None:
        # An offer that the disk refuses is made again a second later.
        with suppress(OSError):
            Path(self._board.attempt, marker).touch()

    def _start(self, current: Round) -> forks.Start:
        settings, size, node_rank = self._settings, len(current.members), current.members.index(self._seat)
        first, count = current.members[0], settings.workers
        shared = {
            FENCE: round_path(self._board.attempt, current.number + 1),
            ROUND: current.number,
            NODE_DUMPS: self._workers.dumps.folder,
            "PF_ROUNDS_FROM_DISK": current.from_disk,
            "PF_NODES": size,
            "PF_NODE_RANK": node_rank,
            "PF_NODELIST": ",".join(seat.node for seat in current.members),
            "PF_MASTER_ADDR": first.address,
            "PF_MASTER_PORT": current.port,
        }
        if settings.are_ranks:
            shared |= {"MASTER_ADDR": first.address, "MASTER_PORT": current.port, "GROUP_RANK": node_rank}
            shared |= {"WORLD_SIZE": size * count, "LOCAL_WORLD_SIZE": count, "TORCHELASTIC_RUN_ID": "none"}
        variables = []
        for worker in range(count):
            ranks = {"RANK": node_rank * count + worker, "LOCAL_RANK": worker} if settings.are_ranks else {}
            variables.append({k: str(v) for k, v in {**shared, **ranks, "PF_LOCAL_RANK": worker}.items()})
        return forks.Start(settings.files[size], variables)

    def _on_termination(self, number: int, frame: object) -> None:
        self._terminated = True


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("", 0))
        return int(probe.getsockname()[1])
