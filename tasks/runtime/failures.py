"""From what an ended job left behind to the kind of its ending, and from that to an error for people."""

import math
import os
import signal
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from blocks.job import State, Status
from jobs.contract.errors import DISK_FULL_EXIT, Cancelled, Mistake, PretrainError, TransientError
from jobs.contract.events import Event
from jobs.contract.failures import WATCHDOG_WORDS, Cause, Failure, Kind, find_echoes
from jobs.contract.symptoms import DISK_IS_FULL, symptom_of
from tasks.runtime.work import Attempt, Ending, Outcome, Success

_KILLED = {128 + signal.SIGKILL, 128 + signal.SIGTERM, -signal.SIGKILL, -signal.SIGTERM}
_CRASHED = {128 + number: number.name for number in (signal.SIGABRT, signal.SIGBUS, signal.SIGSEGV)}
_BY_STATE = {
    State.NODE_FAILED: "lost a node.",
    State.PREEMPTED: "was preempted.",
    State.TIMED_OUT: "reached its time limit.",
    State.START_TIMED_OUT: "didn't start:",
    State.OUT_OF_MEMORY: "ran out of memory. Raise `memory` in the stage's `resources`.",
    State.CANCELLED: "was cancelled.",
    State.CANNOT_START: "can never start:",
}
"""The scheduler's states that are failures in themselves. Each has a `Cause` of the same value."""
CANCELLED = Failure.of(Cause.CANCELLED, "was cancelled.")
WITHDRAWN = Failure.of(Cause.WITHDRAWN, "was cancelled.")
"""The ending of shared work that no run seemed to need. A run that does need it starts it again."""


class JobFault(TransientError):
    """A failure that the ledger has counted: `used` of the retry budget is gone, and `pause` is due."""

    used = 0
    pause = 0.0


class GaveUp(PretrainError):
    """Transient failures used up the retry budget."""


@dataclass(frozen=True)
class Remains:
    """What is known of an element that the scheduler no longer runs."""

    status: Status
    needs_record: bool
    has_record: bool = False
    stop: Failure | None = None
    exit_codes: Sequence[int] = ()
    reported: Sequence[Failure] = field(default_factory=list)
    """From the failure events in its logs."""
    log: str = ""
    has_restarted: bool = False
    """It got over a failure by itself, and has said why it ends."""
    last_words: Callable[[], list[str]] = list
    """Reads the end of the log of the node that failed first."""

    @property
    def exit_code(self) -> int | None:
        """The exit code of the first failure, if any.

        A process that was killed for a peer's failure comes second.
        """
        codes = self.exit_codes or [code for code in [self.status.exit_code] if code is not None]
        return min(codes, key=lambda code: (code == 0, code in _KILLED), default=None)


def judge(remains: Remains) -> Ending:
    ending = _judge(remains)
    log = ending.log or remains.log
    return replace(ending, exit_code=remains.exit_code, nodes=remains.status.nodes, log=log)


def _judge(remains: Remains) -> Ending:
    if remains.has_record:
        return Success()
    # A survey's elements are stopped together, and those that had finished by then keep their results.
    finished = not remains.needs_record and remains.exit_codes and remains.exit_code not in _KILLED
    if remains.stop and not finished:
        return remains.stop
    state = remains.status.state
    # TIMEOUT reports exit code 0, so trust the state.
    if (
        state in _BY_STATE
        and not _is_outlived(remains)
        and not (finished and (remains.stop or remains.exit_code == 0))
    ):
        reason, node = remains.status.reason, remains.status.first_failed
        failure = Failure.of(Cause(state), f"{_BY_STATE[state]} {reason}".strip(), culprit=node)
        if state is State.CANNOT_START and node:
            return _by_words(replace(failure, unexplained=True), reason.splitlines())
        return failure
    return _explained(remains)


def _explained(remains: Remains) -> Ending:
    """Return the first cause, made more exact by the end of the log where it is vague."""
    if isinstance(first := _first_cause(remains), Success):
        return first
    is_vague = first.cause is Cause.KILLED or (first.unexplained and not first.seen_at)
    failure = _by_words(first, remains.last_words()) if is_vague and remains.needs_record else first
    if not failure.cause.is_echo or first.cause.is_echo:
        return failure
    # The abort was a waiting peer's, so the failure that it waited for may have been reported after it.
    others = [each for each in remains.reported if not each.cause.is_echo and not each.is_abort]
    return _first_cause(replace(remains, reported=others)) if others else failure


def _is_outlived(remains: Remains) -> bool:
    """A scheduler's last word may be of a node or a process that the job lost hours before."""
    is_loss = remains.status.state in (State.OUT_OF_MEMORY, State.NODE_FAILED)
    causes = {failure.cause for failure in remains.reported if not failure.cause.is_echo}
    return (
        is_loss and remains.has_restarted and bool(causes) and not causes & {Cause.KILLED, Cause.NODE_FAILED}
    )


def _first_cause(remains: Remains) -> Ending:
    """Find the failure that came first. Its peers only report that they have lost touch, or worse."""
    first, left_first = _first_reported(remains.reported), remains.status.first_failed
    went_quietly = left_first and all(each.seen_on not in ("", left_first) for each in remains.reported)
    if first is None or (first.cause.is_echo and (went_quietly or remains.exit_code == DISK_FULL_EXIT)):
        return _by_exit_code(remains)
    return first


def _first_reported(reported: Sequence[Failure]) -> Failure | None:
    """Return the earliest specific failure. Those that another one set off come last."""

    def order(judged: tuple[Failure, bool]) -> tuple[bool, bool, float]:
        failure, is_echo = judged
        is_specific = not is_echo and (failure.kind == "mistake" or failure.culprit)
        return is_echo, not is_specific, failure.seen_at or math.inf

    return min(zip(reported, find_echoes(reported), strict=True), key=order)[0] if reported else None


def _by_words(failure: Failure, lines: list[str]) -> Failure:
    """Explain a failure by the log's words. Our own code can't, if it came before Python or beneath it."""
    found = [(symptom, line) for line in lines if (symptom := symptom_of(line))]
    if not found:
        return failure
    symptom, line = min(found, key=lambda each: each[0].cause.is_echo)
    if symptom.blame == "user" and failure.kind == "mistake":
        return replace(failure, unexplained=False)
    # NCCL aborts a process that has lost a peer.
    was_waiting = failure.is_abort and any(WATCHDOG_WORDS.search(each[:2000]) for each in lines)
    if symptom.cause.blames_node or (symptom.cause.is_echo and was_waiting):
        error = symptom.error(failure.culprit, line)
        return Failure.of(error.cause, f"failed: {error}", culprit=str(error.evidence["culprit"]))
    return failure


def _by_exit_code(remains: Remains) -> Ending:
    code, node = remains.exit_code, remains.status.first_failed
    where = f" on {node}" if node else ""
    if code is None:
        return Failure.of(Cause.LOST, "is gone, and left no exit code.")
    if code in _KILLED:
        return Failure.of(Cause.KILLED, f"was killed by a signal{where}.", culprit=node)
    if code == os.EX_TEMPFAIL:
        return Failure(kind="fault", cause=Cause.ERROR, message="had a transient failure.")
    if code == DISK_FULL_EXIT:
        return Failure.of(Cause.DISK_FULL, f"failed: {DISK_IS_FULL}")
    if code != 0:
        how = f"exit code {code}" + (f" ({_CRASHED[code]})" if code in _CRASHED else "")
        message = f"failed with {how}{where}. {remains.status.reason}".strip()
        failure = replace(Failure.of(Cause.ERROR, message, culprit=node), unexplained=True)
        # A mapped file that has gone gives this signal.
        return _by_words(failure, [how]) if code == 128 + signal.SIGBUS and remains.needs_record else failure
    if remains.needs_record:
        return Failure.of(Cause.NO_RECORD, "ended without leaving its record.")
    return Success()


def reported_failure(event: Event, log: str) -> Failure:
    """Return the failure that an event in `log` reports, worded to follow "job 123"."""
    return replace(Failure.from_event(event), message=f"failed: {event['message']}", log=log)


def failure_of(error: PretrainError) -> Failure:
    """Return the failure of a job that the flow stops because of this error."""
    kind: Kind = "fault" if isinstance(error, TransientError) else "mistake"
    return Failure(kind=kind, cause=error.cause, message=f"was stopped: {error}")


def error_of(attempt: Attempt, outcome: Outcome, failure: Failure, log_lines: list[str]) -> PretrainError:
    message = f"job {attempt.job.id} {failure.message}"
    if failure.kind == "cancelled":
        return Cancelled(message, failure.cause)
    if failure.kind == "fault" and not outcome.final:
        return JobFault(message, failure.cause)
    if failure.cause == Cause.CANNOT_START:
        message += " The job was cancelled."
    if failure.findings:
        message += f"\n{failure.findings}"
    if outcome.final:
        message += "\nThat used up the retries. Run the same command to try again, or raise `retries`."
    if log_lines:
        message += f"\nThe end of {failure.log}:\n" + "\n".join(f"  {line}" for line in log_lines)
    return GaveUp(message, failure.cause) if outcome.final else Mistake(message, failure.cause)
