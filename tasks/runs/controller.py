"""A run's controller, as anyone sees it: the order that it carries out, and the jobs that it lives in.

controller/0001/order.json     one `--detach`: what to run, and how to start another job of it
                0001.json ...  a ledger of those jobs. One runs, and the later ones wait behind it
                holder         the process that drives the run. Any other leaves when it sees that
                following      it has opened the run
                ended          it is no longer wanted, and why, if that was an error
"""

import time
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from pydantic import SecretStr

from blocks.cluster import Connection
from blocks.job import JobRef, JobSpec, Status
from jobs.contract.errors import PretrainError
from jobs.contract.failures import Cause, Failure
from jobs.contract.records import Record
from tasks.runtime import submission
from tasks.runtime.ledger import Ledger
from tasks.runtime.work import Attempt, Outcome

CARRIED = "PF_CARRIED"
"""The job's one secret variable, which holds `Carried`."""
ORDER, HOLDER, FOLLOWING, ENDED, STARTS = "order.json", "holder", "following", "ended", "starts"


class Order(Record):
    run_dir: str
    request: str
    """The path of the run's `Request`."""
    cluster: dict[str, Any]
    """The cluster file's keys, from where the controller runs."""
    job: JobSpec


class Carried(Record):
    """What the controller needs of the user's machine, and what may be stored nowhere."""

    secrets: dict[str, str] = {}
    """By place."""
    variables: dict[str, str] = {}
    addresses: dict[str, Any] = {}
    """The keys of `data` that hold a password or a signature."""


class Job(NamedTuple):
    attempt: Attempt
    status: Status


@dataclass(frozen=True)
class Controller:
    connection: Connection
    folder: str

    @property
    def ledger(self) -> Ledger:
        return Ledger(self.connection.files, self.folder)

    def has(self, marker: str) -> bool:
        return self.connection.files.stat(f"{self.folder}/{marker}") is not None

    def text(self, marker: str) -> str:
        return (self.connection.files.read(f"{self.folder}/{marker}") or b"").decode(errors="replace").strip()

    def mark(self, marker: str, text: str = "") -> None:
        self.connection.files.write(f"{self.folder}/{marker}", text.encode())

    def order(self) -> Order | None:
        path = f"{self.folder}/{ORDER}"
        return Order.if_whole(self.connection.files.read(path), path)

    def jobs(self) -> list[Job]:
        """Return the controller's jobs whose end hasn't been entered, oldest first."""
        attempts = [attempt for attempt, outcome in self.ledger.history() if not outcome]
        polled = self.connection.scheduler.poll([attempt.job for attempt in attempts]) if attempts else {}
        return [Job(attempt, polled[attempt.job.id][0]) for attempt in attempts]

    def live_jobs(self) -> list[Job]:
        return [job for job in self.jobs() if job.status.state.live]

    def submit(self, order: Order, carried: Carried, after: JobRef | None = None) -> Attempt:
        """Another job, still held."""
        number, secrets = self.ledger.head().number + 1, {CARRIED: SecretStr(carried.model_dump_json())}
        name = submission.job_name(order.run_dir.rpartition("/")[2], "control", self.ledger)
        job = submission.place(
            replace(order.job, name=name, secrets=secrets, after=after), self.ledger, number, ""
        )
        return submission.submit(self.connection, self.ledger.claim, job, number, "")

    def close(self, job: Job) -> None:
        """Remove what a job that has ended left behind."""
        submission.tidy(self.connection, job.attempt)
        ending = Failure(kind="fault", cause=Cause(job.status.state), nodes=job.status.nodes)
        self.ledger.close(job.attempt, Outcome(endings={0: ending}, ended=time.time()))

    def dismiss(self, error: str = "", but: str = "") -> list[str]:
        """Cancel its jobs, `but` for the one in that folder, without waiting. Returns the live ones' ids."""
        # A full disk must not keep it alive.
        with suppress(PretrainError):
            self.connection.files.create(f"{self.folder}/{ENDED}", error.encode())
        live = [job.attempt.job for job in self.live_jobs() if job.attempt.job.folder != but]
        # Newest first, or each would start as the one before it ends.
        for job in reversed(live):
            self.connection.scheduler.cancel(job)
        return [job.id for job in live]

    def clear(self, pause: float, but: str = "") -> None:
        """Wait for the end of a dismissed controller, and remove its secrets and objects."""
        # Again and again, since it may have been submitting a job just then.
        while self.dismiss(but=but):
            time.sleep(pause)
        scheduler, files = self.connection.scheduler, self.connection.files
        for job in self.jobs():
            if job.attempt.job.folder != but:
                with suppress(PretrainError):
                    self.close(job)
        # One that died as it submitted a job left that held, and in no entry.
        for held in scheduler.live_jobs(submission.NAME_PREFIX):
            if held.folder.startswith(f"{self.folder}/") and held.folder != but:
                scheduler.cancel(held)
                scheduler.clean_up(held)
        entered = {attempt.job.folder for attempt in self.ledger.attempts()}
        folders = {
            f"{self.folder}/{name}" for name, info in files.list(self.folder).items() if info.is_folder
        }
        files.remove_many(sorted(folders - entered))


def controllers(connection: Connection, run_dir: str) -> list[Controller]:
    """Return one controller for each order, oldest first."""
    numbers = sorted(filter(str.isdecimal, connection.files.list(f"{run_dir}/controller")), key=int)
    return [Controller(connection, f"{run_dir}/controller/{number}") for number in numbers]


def on_duty(connection: Connection, run_dir: str) -> tuple[Controller, Job] | None:
    """The run's controller, and the job that it runs in or waits for."""
    every = controllers(connection, run_dir)
    ended = connection.files.stat_many([f"{each.folder}/{ENDED}" for each in every]) if every else {}
    for controller in reversed(every):
        if f"{controller.folder}/{ENDED}" not in ended and (live := controller.live_jobs()):
            return controller, live[0]
    return None
