"""From what an ended job left behind to the kind of its ending, and from that to an error for people."""

import math
import os
import signal
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from blocks.job import State, Status
from jobs.contract.echoes import ECHOES, WATCHDOG_WORDS, find_echoes, is_abort
from jobs.contract.errors import DISK_FULL_EXIT, Cancelled, Mistake, PretrainError, TransientError
from jobs.contract.events import Event
from jobs.contract.rounds import Failure
from jobs.contract.symptoms import DISK_IS_FULL, symptom_of
from tasks.runtime.work import Attempt, Ending, Kind, Outcome

_KILLED = {128 + signal.SIGKILL, 128 + signal.SIGTERM, -signal.SIGKILL, -signal.SIGTERM}
_CRASHED = {128 + number: number.name for number in (signal.SIGABRT, signal.SIGBUS, signal.SIGSEGV)}
_BY_STATE: dict[State, tuple[Kind, str]] = {
    State.NODE_FAILED: ("fault", "lost a node."),
    State.PREEMPTED: ("fault", "was preempted."),
    State.TIMED_OUT: ("fault", "reached its time limit."),
    State.START_TIMED_OUT: ("fault", "didn't start:"),
    State.OUT_OF_MEMORY: ("mistake", "ran out of memory. Raise `memory` in the stage's `resources`."),
    State.CANCELLED: ("cancelled", "was cancelled."),
    State.CANNOT_START: ("mistake", "can never start:"),
}
CANCELLED = Ending(kind="cancelled", cause="cancelled", message="was cancelled.")
WITHDRAWN = Ending(kind="cancelled", cause="withdrawn", message="was cancelled.")
"""Of shared work that no run seemed to need. One that does starts it again."""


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
    stop: Ending | None = None
    exit_codes: Sequence[int] = ()
    reported: Sequence[Ending] = field(default_factory=list)
    """From the failure events in its logs."""
    log: str = ""
    has_restarted: bool = False
    """It got over a failure by itself, and has said why it ends."""
    last_words: Callable[[], list[str]] = list
    """Reads the end of the log of the node that failed first."""

    @property
    def exit_code(self) -> int | None:
        """Its first failure, if any. A process that was killed for a peer's failure comes second."""
        codes = self.exit_codes or [code for code in [self.status.exit_code] if code is not None]
        return min(codes, key=lambda code: (code == 0, code in _KILLED), default=None)


def judge(remains: Remains) -> Ending:
    ending = _judge(remains)
    facts = {"exit_code": remains.exit_code, "nodes": remains.status.nodes, "log": ending.log or remains.log}
    return ending.model_copy(update=facts)


def _judge(remains: Remains) -> Ending:
    if remains.has_record:
        return Ending(kind="done")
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
        kind, what = _BY_STATE[state]
        reason, node = remains.status.reason, remains.status.first_failed
        ending = Ending(kind=kind, cause=state, message=f"{what} {reason}".strip(), culprit=node)
        if state is State.CANNOT_START and node:
            return _by_words(ending.model_copy(update={"unexplained": True}), reason.splitlines())
        return ending
    return _explained(remains)


def _explained(remains: Remains) -> Ending:
    """The first cause, made more exact by the end of the log where it is vague."""
    first = _first_cause(remains)
    is_vague = first.cause == "killed" or (first.unexplained and not first.seen_at)
    ending = _by_words(first, remains.last_words()) if is_vague and remains.needs_record else first
    if ending.cause not in ECHOES or first.cause in ECHOES:
        return ending
    # The abort was a waiting peer's, so the failure that it waited for may have been reported after it.
    others = [each for each in remains.reported if each.cause not in ECHOES and not is_abort(each.message)]
    return _first_cause(replace(remains, reported=others)) if others else ending


def _is_outlived(remains: Remains) -> bool:
    """A scheduler's last word may be of a node or a process that the job lost hours before."""
    is_loss = remains.status.state in (State.OUT_OF_MEMORY, State.NODE_FAILED)
    causes = {ending.cause for ending in remains.reported} - set(ECHOES)
    return is_loss and remains.has_restarted and bool(causes) and not causes & {"killed", "node_failed"}


def _first_cause(remains: Remains) -> Ending:
    """One node's failure makes its peers report that they have lost touch, or worse."""
    first, left_first = _first_reported(remains.reported), remains.status.first_failed
    went_quietly = left_first and all(each.seen_on not in ("", left_first) for each in remains.reported)
    if first is None or (first.cause in ECHOES and (went_quietly or remains.exit_code == DISK_FULL_EXIT)):
        return _by_exit_code(remains)
    return first


def _first_reported(reported: Sequence[Ending]) -> Ending | None:
    def order(judged: tuple[Ending, bool]) -> tuple[bool, bool, float]:
        ending, is_echo = judged
        is_specific = not is_echo and (ending.kind == "mistake" or ending.culprit)
        return is_echo, not is_specific, ending.seen_at or math.inf

    failures = [
        Failure(cause=each.cause, message=each.message, time=each.seen_at, unexplained=each.unexplained)
        for each in reported
    ]
    return min(zip(reported, find_echoes(failures), strict=True), key=order)[0] if reported else None


def _by_words(ending: Ending, lines: list[str]) -> Ending:
    """For a failure that our own code couldn't explain, since it came before Python or beneath it."""
    found = [(symptom, line) for line in lines if (symptom := symptom_of(line))]
    if not found:
        return ending
    symptom, line = min(found, key=lambda each: each[0].blame == "peer")
    if symptom.blame == "user" and ending.kind == "mistake":
        return ending.model_copy(update={"unexplained": False})
    # NCCL aborts a process that has lost a peer.
    was_waiting = is_abort(ending.message) and any(WATCHDOG_WORDS.search(each[:2000]) for each in lines)
    if symptom.blame == "node" or (symptom.blame == "peer" and was_waiting):
        error = symptom.error(ending.culprit, line)
        return Ending(kind="fault", cause=error.cause, message=f"failed: {error}", **error.evidence)
    return ending


def _by_exit_code(remains: Remains) -> Ending:
    code, node = remains.exit_code, remains.status.first_failed
    where = f" on {node}" if node else ""
    if code is None:
        return Ending(kind="fault", cause="lost", message="is gone, and left no exit code.")
    if code in _KILLED:
        return Ending(kind="fault", cause="killed", message=f"was killed by a signal{where}.", culprit=node)
    if code == os.EX_TEMPFAIL:
        return Ending(kind="fault", cause="error", message="had a transient failure.")
    if code == DISK_FULL_EXIT:
        return Ending(kind="mistake", cause="disk_full", message=f"failed: {DISK_IS_FULL}")
    if code != 0:
        how = f"exit code {code}" + (f" ({_CRASHED[code]})" if code in _CRASHED else "")
        message = f"failed with {how}{where}. {remains.status.reason}".strip()
        ending = Ending(kind="mistake", cause="error", message=message, culprit=node, unexplained=True)
        # A mapped file that has gone gives this signal.
        return _by_words(ending, [how]) if code == 128 + signal.SIGBUS and remains.needs_record else ending
    if remains.needs_record:
        return Ending(kind="mistake", cause="no_record", message="ended without leaving its record.")
    return Ending(kind="done")


def reported_ending(event: Event, log: str) -> Ending:
    evidence = {key: event[key] for key in ("culprit", "unexplained", "step", "batches") if event.get(key)}
    return Ending(
        kind="fault" if event["passing"] else "mistake",
        cause=event["cause"],
        message=f"failed: {event['message']}",
        log=log,
        seen_on=event.get("node") or "",
        seen_at=event.get("time") or 0,
        **evidence,
    )


def ending_of(error: PretrainError) -> Ending:
    """The ending of a job that the flow stops because of this error."""
    kind: Kind = "fault" if isinstance(error, TransientError) else "mistake"
    return Ending(kind=kind, cause=error.cause, message=f"was stopped: {error}")


def error_of(attempt: Attempt, outcome: Outcome, failure: Ending, log_lines: list[str]) -> PretrainError:
    message = f"job {attempt.job.id} {failure.message}"
    if failure.kind == "cancelled":
        return Cancelled(message, failure.cause)
    if failure.kind == "fault" and not outcome.final:
        return JobFault(message, failure.cause)
    if failure.cause == State.CANNOT_START:
        message += " The job was cancelled."
    if failure.findings:
        message += f"\n{failure.findings}"
    if outcome.final:
        message += "\nThat used up the retries. Run the same command to try again, or raise `retries`."
    if log_lines:
        message += f"\nThe end of {failure.log}:\n" + "\n".join(f"  {line}" for line in log_lines)
    return GaveUp(message, failure.cause) if outcome.final else Mistake(message, failure.cause)
