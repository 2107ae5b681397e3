"""In Prefect's logs an explained error is one message with no traceback, and a stop is no crash."""

import logging
import re

from prefect.exceptions import TerminationSignal

from jobs.contract.errors import PretrainError

_FINISHED = re.compile(r"(Finished in state \w+)\(.*?exception:? (\w+): ")
_STOPPED = re.compile(r"(Crash detected! |Finished in state Crashed\().*(a termination signal|: .*Detached)")


def _kinds(base: type[PretrainError] = PretrainError) -> set[str]:
    return {base.__name__}.union(*map(_kinds, base.__subclasses__()))


def _without_repeats(record: logging.LogRecord) -> bool:
    """Prefect logs an error with its stack in the task, again in the flow, and in the state of each."""
    error = record.exc_info[1] if record.exc_info else None
    if isinstance(error, PretrainError):
        first = not vars(error).get("logged")
        vars(error)["logged"] = True
        record.msg, record.args, record.exc_info = "%s", (str(error),), None
        return first
    if (finished := _FINISHED.match(str(record.msg))) and finished[2] in _kinds():
        record.msg, record.args = finished[1], ()
    return True


def _without_false_alarms(record: logging.LogRecord) -> bool:
    """Prefect ends a flow with SIGTERM when it is cancelled, and then takes that for its tasks' crash."""
    if record.exc_info and isinstance(record.exc_info[1], TerminationSignal):
        return False
    if str(record.msg).startswith("Finished in state Running("):
        return False
    if stopped := _STOPPED.match(str(record.msg)):
        record.msg, record.args = "Stopped, as the flow was told to end.", ()
        record.levelno, record.levelname = logging.INFO, "INFO"
    return not (stopped and stopped[1].startswith("Finished"))


def log_errors_once() -> None:
    for name in ("prefect.task_runs", "prefect.flow_runs", "prefect.engine"):
        logging.getLogger(name).addFilter(_without_repeats)
        logging.getLogger(name).addFilter(_without_false_alarms)
