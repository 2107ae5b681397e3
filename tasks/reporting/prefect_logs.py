"""An error that has been explained is one message in Prefect's logs, and no traceback."""

import logging
import re

from jobs.contract.errors import PretrainError

_FINISHED = re.compile(r"(Finished in state \w+)\(.*?exception:? (\w+): ")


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


def log_errors_once() -> None:
    for name in ("prefect.task_runs", "prefect.flow_runs"):
        logging.getLogger(name).addFilter(_without_repeats)
