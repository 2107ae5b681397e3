"""Looking at a run, and cancelling it, from any machine and with no flow."""

from blocks.cluster import Connection
from blocks.job import JobRef, State
from blocks.settings import ClusterSettings
from jobs.contract.errors import Cancelled, Mistake
from jobs.contract.suggest import did_you_mean
from tasks.reporting.report import Report
from tasks.runtime import submission
from tasks.runtime.attempts import Attempts
from tasks.runtime.failures import ending_of
from tasks.runtime.live import Markers
from tasks.runtime.state import RUN_FILE, RunState, StageState
from tasks.runtime.store import read_record
from tasks.runtime.work import Observer
from tasks.settings import STAGES

_NO_FLOW = "No flow is following this run. Run the same `pretrain` command to carry on."


def stored_state(connection: Connection, run_dir: str) -> RunState:
    if state := read_record(connection.files, f"{run_dir}/{RUN_FILE}", RunState):
        return state
    workdir, _, name = run_dir.rpartition("/")
    if connection.files.list(f"{run_dir}/live"):
        return RunState(name=name, run_dir=run_dir, stages={stage: StageState() for stage in STAGES})
    others = [
        other for other in connection.files.list(workdir) if not other.startswith(".") and other != "data"
    ]
    raise Mistake(f'There is no run "{name}" in {workdir}.{did_you_mean(name, others)}')


def current_state(connection: Connection, run_dir: str) -> RunState:
    """The stored state, corrected by the scheduler: the flow that wrote it may have died since."""
    state = stored_state(connection, run_dir)
    followed = state.follower is not None and state.follower.alive
    announced = Markers(connection.files, run_dir).announced()
    polled = connection.scheduler.poll([attempt.job for _, _, attempt in announced]) if announced else {}
    live = False
    for name, _, attempt in announced:
        statuses = [status for status in polled[attempt.job.id].values() if status.state.live]
        live |= bool(statuses)
        if statuses and (stage := state.stages.get(name)):
            stage.status = "running"
            stage.jobs += [] if attempt.job.id in stage.jobs else [attempt.job.id]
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
    """Stop the run's flows and jobs, and wait until the jobs have ended. Returns the ids of those stopped."""
    state = stored_state(connection, run_dir)
    report = Report(state, displays=[])
    attempts = Attempts(cluster, connection, report, retries=0)
    attempts.markers.cancel()
    for name in attempts.markers.unclaimed():
        # Its flow died between submitting and claiming, and left it held.
        connection.scheduler.cancel_namesakes(JobRef(id="", name=name, folder="", elements=()))
    stopped = []
    for stage, ledger, attempt in attempts.markers.announced():
        if ledger.outcome(attempt):
            attempts.tidy(ledger, attempt)
            continue
        if attempts.is_live(attempt):
            stopped.append(attempt.job.id)
        submission.stop(connection, attempt, ending_of(Cancelled("")))
        report.stage = stage
        attempts.follow(ledger, attempt, Observer())
    state = read_record(connection.files, f"{run_dir}/{RUN_FILE}", RunState) or state
    if stopped or state.status == "running":
        state.mark_cancelled()
        connection.files.write(f"{run_dir}/{RUN_FILE}", state.encode())
    return stopped
