"""A node's workers as its agent sees them: how they are started, what they print, and why they end."""

import io
import os
import select
import signal
import sys
import time
from collections.abc import Iterable
from contextlib import redirect_stdout, suppress
from dataclasses import replace
from multiprocessing.connection import Connection

from jobs.contract.errors import TransientError
from jobs.contract.events import Event, emit, parse_event
from jobs.contract.failures import WATCHDOG_WORDS, Cause, Failure
from jobs.contract.placement import Placement
from jobs.contract.rounds import Report
from jobs.contract.symptoms import symptom_of
from jobs.train import transport
from jobs.train.recovery.forks import READY, Start
from jobs.train.recovery.hang_dumps import NodeDumps

_CHUNK = 1 << 16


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


class Workers:
    def __init__(self, forks: Connection, output: int) -> None:
        """`output` is the pipe into which they all print."""
        self._forks, self._output, self._unfinished = forks, output, b""
        self.is_ready, self._waiting = False, list[Start]()
        self._codes: dict[int, int | None] = {}
        self._count = 0
        self.report = Report()
        self.has_straggler = False
        self.dumps, self._evidence, self._ranks = NodeDumps(), AbortEvidence(), list[str]()

    @property
    def running(self) -> bool:
        return len(self._codes) < self._count

    def start(self, start: Start) -> None:
        self._waiting, self._codes, self._count = [start], {}, len(start.variables)
        self.report, self.has_straggler = Report(), False
        self._evidence, self._ranks = AbortEvidence(), [each.get("RANK", "") for each in start.variables]

    def send(self, number: signal.Signals) -> None:
        if self._waiting:
            self._waiting, self._count = [], 0
        elif self.running:
            self._forks.send(number)

    def follow(self, seconds: float) -> None:
        """Pass their output on, and note their exits. Returns after one, or after that long."""
        end = time.monotonic() + seconds
        # The log may hold lines that the disk refused before.
        sys.stdout.flush()
        while True:
            if self.is_ready and self._waiting:
                self._forks.send(self._waiting.pop())
            left = max(0.0, end - time.monotonic())
            ready = select.select([self._output, self._forks.fileno()], [], [], left)[0]
            # The output first, in which a worker says why it ends.
            if self._output in ready:
                self._read()
            elif ready:
                return self._hear()
            if not left:
                return None

    def wait(self, seconds: float) -> None:
        end = time.monotonic() + seconds
        while self.running and (left := end - time.monotonic()) > 0:
            self.follow(left)

    def _read(self) -> None:
        if not (chunk := os.read(self._output, _CHUNK)):
            raise _forks_lost()
        whole, newline, self._unfinished = (self._unfinished + chunk).rpartition(b"\n")
        if len(self._unfinished) > _CHUNK:
            whole, newline, self._unfinished = whole + newline + self._unfinished, b"\n", b""
        sys.stdout.buffer.write(whole + newline)
        sys.stdout.buffer.flush()
        self._evidence.read(lines := whole.decode(errors="replace").splitlines())
        for event in filter(None, map(parse_event, lines)):
            self._note(event)

    def _note(self, event: Event) -> None:
        if (kind := event["kind"]) == "step":
            self.report.step = event["step"]
        elif kind == "checkpoint":
            self.report.saved = event["step"]
        elif kind == "phase" and event["name"] == "saving":
            self.report.began_save = True
        elif kind == "straggler":
            self.has_straggler = event["pays"]
        elif kind == "failure":
            failure = Failure.from_event(event)
            self.report.failures.append(self._with_cause_of_abort(failure, was_stalled=False))

    def _hear(self) -> None:
        try:
            message = self._forks.recv()
        except (EOFError, OSError):
            raise _forks_lost() from None
        if message == READY:
            self.is_ready = True
            return
        self._codes[message.worker] = message.code
        self.report.finished = not self.running and all(code == 0 for code in self._codes.values())
        if message.code:
            self._evidence.show_warnings()
            # Its peers on the node may have said that they lost touch with it.
            if message.code < 0 or not self.report.failures:
                was_stalled = self.dumps.is_stalled(self._ranks[message.worker])
                failure = self._with_cause_of_abort(
                    _failure_of_exit(message.worker, message.code), was_stalled
                )
                self.report.failures.append(failure)
                emit("failure", **failure.to_event())

    def _with_cause_of_abort(self, failure: Failure, was_stalled: bool) -> Failure:
        """A process that was aborted while it waited for a peer is no evidence against its node."""
        if failure.cause != Cause.KILLED or not failure.is_abort:
            return failure
        cause = self._evidence.cause(was_stalled)
        return failure if cause == Cause.KILLED else replace(failure, cause=cause, culprit="")


def _failure_of_exit(worker: int, code: int) -> Failure:
    """Return the failure of a worker that ended without reporting one. A negative `code` is a signal."""
    node = Placement().node
    if code > 0:
        failure = Failure.of(Cause.ERROR, f"Process {worker} of {node} ended with exit code {code}.", node)
    else:
        cause = Cause.HANG if code == -signal.SIGALRM else Cause.KILLED
        failure = failure_of_signal(worker, signal.Signals(-code), cause)
    return replace(failure, seen_on=node, seen_at=time.time(), unexplained=code > 0)


def failure_of_signal(worker: int, number: signal.Signals, cause: Cause) -> Failure:
    """Return the failure of a worker that a signal ended. Its node is the culprit only if it was killed."""
    node = Placement().node
    hint = " The node may be short of memory." if number == signal.SIGKILL else ""
    message = f"Process {worker} of {node} was ended by {number.name}.{hint}"
    return Failure.of(cause, message, culprit=node if cause is Cause.KILLED else "")


def _forks_lost() -> TransientError:
    node = Placement().node
    return TransientError(
        f"The process that starts the workers of {node} was killed.", Cause.KILLED, culprit=node
    )
