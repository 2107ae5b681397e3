"""The frame of every program that runs on a node: settings in, and a record or a failure event out."""

import argparse
import errno
import gc
import os
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NoReturn, TypeVar

from pydantic import BaseModel, ValidationError

from jobs.contract.atomic import write_atomically
from jobs.contract.errors import DISK_FULL_ERRORS, DISK_FULL_EXIT, Mistake, PretrainError, TransientError
from jobs.contract.events import emit
from jobs.contract.failures import Cause
from jobs.contract.placement import AT_LIMIT, ATTEMPT, RECORDS, WORKDIR, Placement, ensure_newest
from jobs.contract.records import Record
from jobs.contract.symptoms import symptom_of

S = TypeVar("S", bound=BaseModel)
ELEMENTS_A_PART = 64


def part_name(element: int) -> str:
    """A large array's settings are a folder of parts, so that no element reads those of all."""
    return f"{element // ELEMENTS_A_PART}.json"


def main(settings_type: type[S], work: Callable[[S], Record | None]) -> None:
    """Run `work` on the JSON file that `--settings` names."""
    parser = argparse.ArgumentParser(description=work.__doc__)
    parser.add_argument("--settings", type=Path, required=True, help=f"{settings_type.__name__}, as JSON")
    path = parser.parse_args().settings
    run(lambda: work(_read_settings(settings_type, path)))


def run(work: Callable[[], Record | None]) -> None:
    """Publish what `work` returns. Of a job's several processes, all but one return None."""
    if not gc.isenabled():
        # No collection need look at what has been imported, not even the one as the interpreter ends.
        gc.freeze()
        gc.enable()
    try:
        if (record := work()) is not None:
            publish(record)
    except PretrainError as error:
        _fail(error)
    except Exception as error:
        with suppress(OSError):
            traceback.print_exc()
        _fail(_explain(error))


def publish(record: Record) -> None:
    if folder := os.environ.get(RECORDS):
        ensure_newest()
        path = f"{folder}/{Placement().element}.json"
        write_atomically(Path(path), record.encode(path, os.environ.get(WORKDIR, "")))
    else:
        print(record.model_dump_json(indent=1))


def _read_settings(settings_type: type[S], path: Path) -> S:
    try:
        if path.is_dir():
            path /= part_name(Placement().element)
        return settings_type.model_validate_json(path.read_bytes())
    except (OSError, ValidationError) as error:
        raise Mistake(f"Can't read the settings in {path}: {error}") from error


def _explain(error: Exception) -> PretrainError:
    number = getattr(error, "errno", None)
    if number in DISK_FULL_ERRORS:
        return Mistake(f"The disk is full ({error}). Free some space, and run again.", Cause.DISK_FULL)
    if number in (errno.ESTALE, errno.EIO) or isinstance(error, ConnectionError | TimeoutError):
        return TransientError(f"{type(error).__name__}: {error}", Cause.NETWORK)
    if isinstance(error, MemoryError):
        return Mistake("The job ran out of memory. Ask for more in `resources`.", Cause.OUT_OF_MEMORY)
    words, node = f"{type(error).__name__}: {error}", Placement().node
    if (symptom := symptom_of(words)) and symptom.blame == "node":
        return symptom.error(node, words)
    return Mistake(words, culprit=node, unexplained=True)


def _fail(error: PretrainError) -> NoReturn:
    is_transient = isinstance(error, TransientError)
    if is_transient and (error.cause == Cause.TIMED_OUT or 0 < Placement().deadline <= time.time()):
        with suppress(KeyError, OSError):
            Path(os.environ[ATTEMPT], AT_LIMIT).touch()
    if RECORDS not in os.environ:
        print(error, file=sys.stderr)
    elif not _report(error, is_transient):
        # An orderly exit would try to write the log again, and end with another code.
        os._exit(DISK_FULL_EXIT)
    elif error.cause == Cause.DISK_FULL:
        # Where the scheduler writes the log, the event may be lost with no error here.
        sys.exit(DISK_FULL_EXIT)
    sys.exit(os.EX_TEMPFAIL if is_transient else 1)


def _report(error: PretrainError, is_transient: bool) -> bool:
    """Returns False if the log's disk is full."""
    seen = {"node": Placement().node, "time": time.time()}
    try:
        emit("failure", passing=is_transient, cause=error.cause, message=str(error), **seen | error.evidence)
    except OSError as refusal:
        if refusal.errno not in DISK_FULL_ERRORS:
            raise
        return False
    return True
