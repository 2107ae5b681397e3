"""Cancelling a run, from any machine and with no flow."""

import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from typing import cast

from blocks.cluster import Connection, Scheduler
from blocks.job import JobRef
from blocks.settings import ClusterSettings
from jobs.contract.errors import Mistake, PretrainError
from tasks.reporting.report import Display, Report, displaying_only
from tasks.reporting.state import RUN_FILE, RunState
from tasks.runs.caching_scheduler import CachingScheduler
from tasks.runs.controller import controllers
from tasks.runs.grid import stored_members
from tasks.runs.state_updates import refresh_report
from tasks.runs.stored import last_account
from tasks.runtime import submission
from tasks.runtime.dispatcher import Dispatcher
from tasks.runtime.failures import CANCELLED, WITHDRAWN
from tasks.runtime.ledger import Ledger
from tasks.runtime.markers import Markers
from tasks.runtime.work import Attempt, Observer


def cancel_run(cluster: ClusterSettings, connection: Connection, run_dir: str) -> list[str]:
    """Stop the run's flows and jobs, and wait until the jobs have ended. Returns the ids of those stopped.

    The scheduler is asked for the jobs too, so a full or failing disk and damaged files keep none alive.
    """
    scheduler = cast(Scheduler, CachingScheduler(connection.scheduler))
    dispatcher = Dispatcher(cluster, replace(connection, scheduler=scheduler), run_dir, retries=0)
    # The next flow enters whatever a failing disk doesn't take now.
    dispatcher.patience = 10 * cluster.poll_seconds[0]
    followed: list[tuple[Ledger, Attempt]] = []
    stopped: dict[str, JobRef] = {}
    dismissed: list[str] = []
    try:
        last_account(connection, run_dir)
        with suppress(PretrainError):
            dispatcher.markers.cancel()
        for controller in controllers(connection, run_dir):
            dismissed += controller.dismiss()
        for ledger, attempt in _only_ours(dispatcher):
            # One that has ended keeps its own cause.
            if dispatcher.is_live(attempt):
                stopped[attempt.job.id] = attempt.job
                why = WITHDRAWN if dispatcher.markers.is_shared(ledger) else CANCELLED
                submission.stop(connection, attempt, why)
            followed.append((ledger, attempt))
    finally:
        for job in _live_jobs(connection, dispatcher.markers, run_dir):
            scheduler.cancel(stopped.setdefault(job.id, job))
    with suppress(PretrainError):
        for controller in controllers(connection, run_dir):
            controller.clear(cluster.poll_seconds[0])
    # The controller may have been submitting one just then.
    for job in _live_jobs(connection, dispatcher.markers, run_dir) if dismissed else ():
        scheduler.cancel(stopped.setdefault(job.id, job))
    dismissed += _cancel_members(cluster, connection, run_dir)
    _await_end(cluster, connection, list(stopped.values()))
    with suppress(PretrainError):
        for ledger, attempt in followed:
            dispatcher.follow(Report(RunState(name=""), []), ledger, attempt, Observer())
        _enter_cancel(cluster, connection, run_dir, bool(stopped or dismissed))
    return list(dict.fromkeys([*stopped, *dismissed]))


def _cancel_members(cluster: ClusterSettings, connection: Connection, sweep_dir: str) -> list[str]:
    stopped = []
    for name in stored_members(connection.files, sweep_dir):
        # One that hasn't begun has no folder, and one that is done stays so.
        with suppress(Mistake), displaying_only(Display()):
            if last_account(connection, folder := f"{cluster.workdir}/{name}").status != "done":
                stopped += cancel_run(cluster, connection, folder)
    return stopped


def _only_ours(dispatcher: Dispatcher) -> Iterable[tuple[Ledger, Attempt]]:
    """The attempts that have no outcome, without those that another run still needs."""
    for _, ledger, attempt in dispatcher.markers.announced():
        if ledger.outcome(attempt.number):
            dispatcher.tidy(ledger, attempt)
        elif dispatcher.markers.needed_by_others(ledger, attempt.number):
            dispatcher.markers.withdraw(ledger, attempt.number)
        else:
            yield ledger, attempt


def _live_jobs(connection: Connection, markers: Markers, run_dir: str) -> Iterable[JobRef]:
    """Yield the run's live jobs, including those that no flow has claimed and those whose pointers
    are lost.
    """
    workdir, _, name = run_dir.rpartition("/")
    for job in connection.scheduler.live_jobs(submission.run_prefix(name)):
        if job.folder.startswith(f"{run_dir}/"):
            yield job
        elif job.folder.startswith((f"{workdir}/data/", f"{workdir}/environments/")):
            folder, _, own = job.folder.rpartition("/")
            with suppress(PretrainError):
                if not markers.needed_by_others(Ledger(connection.files, folder), int(own.partition("-")[0])):
                    yield job


def _await_end(cluster: ClusterSettings, connection: Connection, jobs: list[JobRef]) -> None:
    ids = {job.id for job in jobs}
    while ids and ids & {job.id for job in connection.scheduler.live_jobs(submission.NAME_PREFIX)}:
        time.sleep(cluster.poll_seconds[0])
    for job in jobs:
        with suppress(PretrainError):
            connection.scheduler.clean_up(job)


def _enter_cancel(cluster: ClusterSettings, connection: Connection, run_dir: str, any_job: bool) -> None:
    state = last_account(connection, run_dir)
    if any_job or state.status == "running":
        state.mark_cancelled()
        # A flow that lives writes its own report as it ends.
        if not (state.follower and state.follower.alive):
            state.follower = None
            refresh_report(cluster, connection, run_dir, state)
        connection.files.write(f"{run_dir}/{RUN_FILE}", state.encode())
