"""From what an ended job left behind to the kind of its ending, and from that to an error for people."""

import os
import signal
from collections.abc import Sequence
from dataclasses import dataclass, field

from blocks.job import State, Status
from jobs.contract.errors import Cancelled, Mistake, PassingFault, PretrainError
from tasks.runtime.work import Attempt, Ending, Kind, Outcome

_KILLED = {128 + signal.SIGKILL, 128 + signal.SIGTERM, -signal.SIGKILL, -signal.SIGTERM}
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


class JobFault(PassingFault):
    """A failure that the ledger has counted: `used` of the retry budget is gone, and `pause` is due."""

    used = 0
    pause = 0.0


class GaveUp(PretrainError):
    """Passing faults used up the retry budget."""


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
    if state in _BY_STATE and not (finished and (remains.stop or remains.exit_code == 0)):
        kind, what = _BY_STATE[state]
        return Ending(kind=kind, cause=state, message=f"{what} {remains.status.reason}".strip())
    if remains.reported:
        # One rank's mistake makes its peers report network faults.
        return min(remains.reported, key=lambda ending: ending.kind != "mistake")
    return _by_exit_code(remains)


def _by_exit_code(remains: Remains) -> Ending:
    code = remains.exit_code
    if code is None:
        return Ending(kind="fault", cause="lost", message="is gone, and left no exit code.")
    if code in _KILLED:
        return Ending(kind="fault", cause="killed", message="was killed by a signal.")
    if code == os.EX_TEMPFAIL:
        return Ending(kind="fault", cause="error", message="had a transient failure.")
    if code != 0:
        message = f"failed with exit code {code}. {remains.status.reason}".strip()
        return Ending(kind="mistake", cause="error", message=message)
    if remains.needs_record:
        return Ending(kind="mistake", cause="no_record", message="ended without leaving its record.")
    return Ending(kind="done")


def ending_of(error: PretrainError) -> Ending:
    """The ending of a job that the flow stops because of this error."""
    kind: Kind = "fault" if isinstance(error, PassingFault) else "mistake"
    return Ending(kind=kind, cause=error.cause, message=f"was stopped: {error}")


def error_of(attempt: Attempt, outcome: Outcome, failure: Ending, log_lines: list[str]) -> PretrainError:
    message = f"job {attempt.job.id} {failure.message}"
    if failure.kind == "cancelled":
        return Cancelled(message, failure.cause)
    if failure.kind == "fault" and not outcome.final:
        return JobFault(message, failure.cause)
    if failure.cause == State.CANNOT_START:
        message += " The job was cancelled."
    if outcome.final:
        message += "\nThat used up the retries. Run the same command to try again, or raise `retries`."
    if log_lines:
        message += f"\nThe end of {failure.log}:\n" + "\n".join(f"  {line}" for line in log_lines)
    return GaveUp(message, failure.cause) if outcome.final else Mistake(message, failure.cause)
