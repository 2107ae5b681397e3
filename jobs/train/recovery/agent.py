"""The agent that runs on each node, outlives its workers, and starts them again after a failure.

It imports no torch, so that it keeps answering whatever its workers do.
"""

import io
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
from typing import Any

from jobs.contract import program
from jobs.contract.errors import DISK_FULL_ERRORS
from jobs.contract.events import emit
from jobs.contract.failures import Cause
from jobs.contract.pace import may_replace_straggler
from jobs.contract.placement import ATTEMPT, FENCE, ROUND, Placement
from jobs.contract.rounds import GROW_MARKER, Alarm, InPlace, Participant, Round, round_path
from jobs.contract.train import REPLACE_MARKER
from jobs.train.gpu_sampling import start_sampling
from jobs.train.recovery import forks
from jobs.train.recovery.hang_dumps import NODE_DUMPS
from jobs.train.recovery.heartbeat import Ring, own_address
from jobs.train.recovery.rendezvous import Rendezvous, check_node, exit_code
from jobs.train.recovery.rendezvous_store import RendezvousStore
from jobs.train.recovery.snapshot_server import SnapshotServer
from jobs.train.recovery.workers import Workers

_FLUSH_SECONDS = 15
"""How long ranks that stop by themselves get to flush their output before they are killed."""
_KILL_SECONDS = 60
_OFFER_SECONDS = 1.0
_FAREWELL_SECONDS = 3.0
"""Long enough for several pings of the agent before this one."""
_MOST_HELD_BYTES = 16 << 20
_DRAIN_SECONDS, _RETRY_SECONDS = 10.0, 0.2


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
    start_sampling(lambda: bool(workers.running))
    try:
        program.run(lambda: sys.exit(Agent(settings, workers).run()))
    finally:
        workers.dumps.collect()
        log.drain()


class Agent:
    def __init__(self, settings: InPlace, workers: Workers) -> None:
        self._settings, self._workers, self._placement = settings, workers, Placement()
        self._store = RendezvousStore(os.environ[ATTEMPT])
        # The shared disk gets about as many looks a second from a job of any size.
        self._pause = max(0.04, self._placement.nodes / 500)
        self._terminated = self._told_workers = self._is_ready = False
        self._offered = 0.0
        signal.signal(signal.SIGTERM, self._on_termination)
        self._join()

    def run(self) -> int:
        """Returns the exit code."""
        try:
            return self._run_rounds()
        except OSError as error:
            # Otherwise its silence would be taken for its node's failure once the disk has room again.
            if error.errno in DISK_FULL_ERRORS:
                self._server.farewell = Cause.DISK_FULL
                time.sleep(_FAREWELL_SECONDS)
            raise

    def _run_rounds(self) -> int:
        first = Rendezvous(self._store, self._settings, self._own.id)
        current = self._await_round(0, lambda: first.towards_first(self._placement))
        while current and current.members:
            current = self._take_part(current)
        if current:
            return self._store.close(exit_code(current))
        self._store.lose(self._own.id, Cause.PREEMPTED)
        report = self._workers.report
        return 0 if report.finished else os.EX_TEMPFAIL if report.failures else 128 + signal.SIGTERM

    def _join(self) -> None:
        here, key = self._placement, self._store.key()
        address, bound = own_address(here)
        self._server = SnapshotServer(bound, key)
        # The loss of a batch host ends the job in any case, so it is the first to stand by.
        is_last = here.node == here.batch_host and here.nodes > max(self._settings.files)
        name = f"{here.nodes if is_last else here.node_rank:05d}-{secrets.token_hex(3)}"
        port, first_round = self._server.server_address[1], self._store.newest() + 1
        self._own = Participant(id=name, node=here.node, address=address, port=port, first_round=first_round)
        self._store.join(self._own)
        self._ring = Ring(self._store, name, key, self._settings.outlives_nodes)
        threading.Thread(target=self._ring.watch, daemon=True).start()

    def _follow_workers(self) -> None:
        if self._ring.full_disk:
            raise self._ring.full_disk
        self._workers.follow(self._pause)

    def _await_round(self, number: int, decide: Callable[[], None]) -> Round | None:
        """None once the agent is told to stop."""
        while (newest := self._store.newest()) < number:
            if self._terminated:
                return None
            if self._workers.is_ready and not self._is_ready:
                self._is_ready = True
                self._store.get_ready(self._own.id)
            decide()
            self._follow_workers()
        return self._store.round(newest)

    def _take_part(self, current: Round) -> Round | None:
        """Take part in a round as a member or a spare, and return the round after it."""
        os.environ[ROUND] = str(current.number)
        self._server.keep_only(current.snapshot, current.number)
        is_member = self._own in current.members
        self._workers.start(self._start(current) if is_member else forks.Start("", []))
        if (alarm := self._await_alarm(current)) is None:
            return None
        self._end_workers(alarm)
        report = self._workers.report
        report.hang_dumps = self._workers.dumps.collect()
        if alarm.cause and not alarm.cause.stops_all_ranks and not (self._terminated or report.flaw):
            check_node(self._settings, report)
        report.leaving, report.parts, report.free_port = self._terminated, self._server.parts(), _free_port()
        self._store.hand_in(current.number, self._own.id, report)
        rendezvous = Rendezvous(self._store, self._settings, self._own.id)
        return self._await_round(current.number + 1, lambda: rendezvous.towards_next(current, alarm))

    def _await_alarm(self, current: Round) -> Alarm | None:
        """None for a spare that is told to stop."""
        is_member, leads = self._own in current.members, self._own == current.members[0]
        while not (alarm := self._store.alarm(current.number)):
            if self._terminated and not is_member:
                return None
            self._pass_on_termination()
            self._follow_workers()
            if (cause := self._cause_for_alarm(current, leads)) is not None:
                self._store.raise_alarm(current.number, Alarm(time=time.time(), cause=cause))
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
        lost = self._store.lost()
        return (
            Cause.NODE_FAILED
            if lost and any(participant.id in lost for participant in current.members)
            else None
        )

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
        fit = set(self._store.present()).difference(current.barred, current.suspects)
        idle = len(fit.difference(participant.id for participant in current.members))
        if any(size < each <= size + idle for each in sizes):
            self._offer(GROW_MARKER)
        if is_slow and idle and may_replace_straggler(current.stragglers, time.time()):
            self._offer(REPLACE_MARKER)

    def _offer(self, marker: str) -> None:
        # An offer that the disk refuses is made again a second later.
        with suppress(OSError):
            Path(self._store.attempt, marker).touch()

    def _start(self, current: Round) -> forks.Start:
        settings, size, node_rank = self._settings, len(current.members), current.members.index(self._own)
        first, count = current.members[0], settings.workers
        shared = {
            FENCE: round_path(self._store.attempt, current.number + 1),
            ROUND: current.number,
            NODE_DUMPS: self._workers.dumps.folder,
            "PF_ROUNDS_FROM_DISK": current.from_disk,
            "PF_NODES": size,
            "PF_NODE_RANK": node_rank,
            "PF_NODELIST": ",".join(participant.node for participant in current.members),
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


class BackloggedLog(io.BufferedIOBase):
    """Keeps what the disk refuses and writes it later, so a full disk ends no agent and loses no event."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor, self._backlog = descriptor, bytearray()

    def install(self) -> None:
        """Make it this process's standard output and standard error."""
        stream: Any = self
        sys.stdout = sys.stderr = io.TextIOWrapper(stream, "utf-8", "backslashreplace", line_buffering=True)

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._descriptor

    def write(self, content: Any) -> int:
        self._backlog += content
        # The oldest lines go, since the newest say why the job ends.
        del self._backlog[:-_MOST_HELD_BYTES]
        return len(content)

    def flush(self) -> None:
        with suppress(OSError):
            while self._backlog:
                del self._backlog[: os.write(self._descriptor, bytes(self._backlog[: 1 << 16]))]

    def drain(self) -> None:
        """Before the process ends, wait a little for the disk to take the rest."""
        end = time.monotonic() + _DRAIN_SECONDS
        self.flush()
        while self._backlog and time.monotonic() < end:
            time.sleep(_RETRY_SECONDS)
            self.flush()
