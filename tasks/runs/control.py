"""Looking at a run, and cancelling it, from any machine and with no flow."""

import time
from collections.abc import Iterable
from contextlib import suppress

from blocks.cluster import Connection
from blocks.job import JobRef, State
from blocks.settings import ClusterSettings
from jobs.contract.errors import Mistake, PretrainError
from jobs.contract.suggest import did_you_mean
from tasks.reporting.report import Report
from tasks.reporting.state import RUN_FILE, RunState, StageState
from tasks.runs.stored import stored_state
from tasks.runtime import submission
from tasks.runtime.dispatcher import Dispatcher
from tasks.runtime.failures import CANCELLED, WITHDRAWN
from tasks.runtime.ledger import Ledger
from tasks.runtime.markers import Markers
from tasks.runtime.work import Attempt, Observer
from tasks.settings import STAGES

_NO_FLOW = "No flow is following this run. Run the same `pretrain` command to carry on."


def _last_account(connection: Connection, run_dir: str) -> RunState:
    if state := stored_state(connection.files, run_dir):
        return state
    workdir, _, name = run_dir.rpartition("/")
    if connection.files.list(run_dir).keys() - {"cancelled"}:
        return RunState(name=name, run_dir=run_dir, stages={stage: StageState() for stage in STAGES})
    others = [
        other for other in connection.files.list(workdir) if not other.startswith(".") and other != "data"
    ]
    raise Mistake(f'There is no run "{name}" in {workdir}.{did_you_mean(name, others)}', "no_run")


def current_state(connection: Connection, run_dir: str) -> RunState:
    """The stored state, corrected by the scheduler: the flow that wrote it may have died since."""
    state = _last_account(connection, run_dir)
    followed = state.follower is not None and state.follower.alive
    announced = Markers(connection.files, run_dir).announced()
    polled = connection.scheduler.poll([attempt.job for _, _, attempt in announced]) if announced else {}
    live = False
    for name, ledger, attempt in announced:
        statuses = [status for status in polled[attempt.job.id].values() if status.state.live]
        live |= bool(statuses)
        if statuses and (stage := state.stages.get(name)):
            stage.status = "running"
            stage.jobs += [] if attempt.job.id in stage.jobs else [attempt.job.id]
            stage.ledgers += [] if ledger.folder in stage.ledgers else [ledger.folder]
            if all(status.state is State.WAITING for status in statuses):
                stage.headlines[f"Job {attempt.job.id} is waiting"] = statuses[0].reason or "to start"
    if live:
        state.status, state.error = "running", "" if followed else _NO_FLOW
    elif state.status == "running" and not followed:
        state.status, state.error = "failed", _NO_FLOW
        for stage in state.stages.values():
            stage.status = "pending" if stage.status == "running" else stage.status
    return state


def cancel_run(cluster: ClusterSettings, connection: Connection, run_dir: str) -> list[str]:
    """Stop the run's flows and jobs, and wait until the jobs have ended. Returns the ids of those stopped.

    The scheduler is asked for the jobs too, so a full or failing disk and damaged files keep none alive.
    """
    dispatcher, scheduler = Dispatcher(cluster, connection, run_dir, retries=0), connection.scheduler
    # The next flow enters whatever a failing disk doesn't take now.
    dispatcher.patience = 10 * cluster.poll_seconds[0]
    followed: list[tuple[Ledger, Attempt]] = []
    stopped: dict[str, JobRef] = {}
    try:
        _last_account(connection, run_dir)
        with suppress(PretrainError):
            dispatcher.markers.cancel()
        for ledger, attempt in _only_ours(dispatcher):
            if dispatcher.is_live(attempt):
                stopped[attempt.job.id] = attempt.job
            submission.stop(
                connection, attempt, WITHDRAWN if dispatcher.markers.is_shared(ledger) else CANCELLED
            )
            followed.append((ledger, attempt))
    finally:
        for job in _live_jobs(connection, dispatcher.markers, run_dir):
            scheduler.cancel(stopped.setdefault(job.id, job))
    _await_end(cluster, connection, list(stopped.values()))
    with suppress(PretrainError):
        _enter_cancel(connection, dispatcher, run_dir, followed, bool(stopped))
    return list(stopped)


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
    """Also those whose flow died before it could claim them, and those whose pointers are lost."""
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


def _enter_cancel(
    connection: Connection,
    dispatcher: Dispatcher,
    run_dir: str,
    followed: list[tuple[Ledger, Attempt]],
    any_job: bool,
) -> None:
    for ledger, attempt in followed:
        dispatcher.follow(Report(RunState(name=""), []), ledger, attempt, Observer())
    state = _last_account(connection, run_dir)
    if any_job or state.status == "running":
        state.mark_cancelled()
        connection.files.write(f"{run_dir}/{RUN_FILE}", state.encode())
