"""Starting and stopping a job so that it runs once, whichever flow dies at whichever step."""

import re
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from pydantic import TypeAdapter, ValidationError

from blocks.cluster import Connection
from blocks.job import JobRef, JobSpec, Private
from jobs.contract import placement
from jobs.contract.errors import PretrainError
from jobs.contract.failures import Failure
from jobs.contract.fingerprints import fingerprint
from tasks.runtime.ledger import RELEASED, Ledger, write_record
from tasks.runtime.work import Attempt

STOP_MARKER = "stop.json"
NAME_PREFIX = "pf-"
_FAILURE = TypeAdapter(Failure)


def run_prefix(run_name: str) -> str:
    return NAME_PREFIX + _label(run_name, 20)


def job_name(run_name: str, stage: str, ledger: Ledger) -> str:
    return run_prefix(run_name) + _label(stage, 9) + fingerprint(ledger.folder)[:8]


def _label(name: str, length: int) -> str:
    word = re.sub(r"[^a-z0-9]+", "-", name.lower())[:length].strip("-")
    return word and f"{word}-"


def place(job: JobSpec, ledger: Ledger, number: int, records: str, token: str = "") -> JobSpec:
    """The job as attempt `number`. Its folder is its own, so a rival can't overwrite its inputs."""
    folder = f"{ledger.folder}/{number:04d}-{token or uuid.uuid4().hex[:6]}"
    env = {placement.ATTEMPT: folder, placement.SUCCESSOR: ledger.entry_path(number + 1)}
    if records:
        env[placement.RECORDS] = records
    return replace(job, name=f"{job.name}-{number}", folder=folder, env=job.env | env)


def submit(
    connection: Connection, claim: Callable[[Attempt], Attempt], job: JobSpec, number: int, records: str
) -> Attempt:
    """Queue a placed job held and claim the attempt for it. Returns the claim that won, still held."""
    inputs = {name: text.encode() if isinstance(text, str) else text for name, text in job.inputs.items()}
    inputs = {f"{job.folder}/{name}": text for name, text in ({".keep": b""} | inputs).items()}
    connection.files.write_many(
        {path: text for path, text in inputs.items() if not isinstance(text, Private)}
    )
    for path in (path for path, text in inputs.items() if isinstance(text, Private)):
        connection.files.write(path, inputs[path], private=True)
    held = JobRef(
        id=connection.scheduler.submit(job), name=job.name, folder=job.folder, elements=job.elements
    )
    gpus = job.gpus * job.node_count(job.elements[0])
    winner = claim(Attempt(number=number, records=records, job=held, submitted=time.time(), gpus=gpus))
    if winner.job.folder != held.folder:
        connection.scheduler.cancel(held)
        connection.scheduler.clean_up(held)
        connection.files.remove(held.folder)
    return winner


def release(connection: Connection, attempt: Attempt) -> None:
    """Let the claimed job start, unless that is known to be done: someone may have held it since."""
    markers = connection.files.list(attempt.job.folder)
    if RELEASED in markers or STOP_MARKER in markers:
        return
    connection.scheduler.release(attempt.job)
    connection.scheduler.cancel_namesakes(attempt.job)
    write_record(connection.files, f"{attempt.job.folder}/{RELEASED}", attempt)


def stop(connection: Connection, attempt: Attempt, why: Failure) -> None:
    """End the job. The marker goes first, so that nobody takes the job for lost and retries it."""
    # A full disk must not keep the job alive.
    with suppress(PretrainError):
        connection.files.create(f"{attempt.job.folder}/{STOP_MARKER}", _FAILURE.dump_json(why))
    connection.scheduler.cancel(attempt.job)


def reason_in(stop_marker: bytes | None) -> Failure | None:
    """Return why a job was stopped, given its marker's content, or None if that is missing or damaged."""
    try:
        return _FAILURE.validate_json(stop_marker or b"")
    except ValidationError:
        return None


def tidy(connection: Connection, attempt: Attempt) -> None:
    # A submission that reported failure may have reached the queue only after the release.
    connection.scheduler.cancel_namesakes(attempt.job)
    connection.scheduler.clean_up(attempt.job)
