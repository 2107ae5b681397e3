"""Keeping a run's account true where its stages don't: while they run, and after they were stopped."""

import time
from contextlib import suppress

from pydantic import ValidationError

from blocks.cluster import Connection
from blocks.settings import ClusterSettings
from jobs.contract.errors import PretrainError
from tasks.lineage.training_state import training_ledger
from tasks.reporting.report import Display, Report
from tasks.reporting.state import RunState, StageState
from tasks.runs.comparing import with_members
from tasks.runs.html import write_report
from tasks.runs.stored import StoredDisplay, ViewsDisplay
from tasks.runtime.context import Context
from tasks.runtime.executor import LookUpExecutor
from tasks.runtime.run import Run
from tasks.settings import RunSettings
from tasks.train.history import summarize

_FIRST_SECONDS, _REFRESH_SECONDS = 60, 300


def sum_up_training(run: Run) -> None:
    """The train stage does so only when it begins an attempt, or succeeds."""
    trained = run.report.state.stages.get("train", StageState())
    if trained.status in ("cancelled", "failed") and trained.ledgers:
        with suppress(PretrainError):
            summarize(Context(run, "train", run.report.of("train"), LookUpExecutor()), training_ledger(run))


def publish_report(run: Run, state: RunState) -> None:
    if run.settings.sweep.vary:
        state = with_members(Connection(run.scheduler, run.files, run.nodes), state.model_copy())
    page = write_report(run.files, state, run.scheduler)
    own = run.report.state
    own.report, own.node_hours, own.gpu_hours = page.path, state.node_hours, state.gpu_hours
    run.report.page(page)


def refresh_report(cluster: ClusterSettings, connection: Connection, run_dir: str, state: RunState) -> None:
    """Bring the views and the report of a run that has no flow up to this state."""
    report = Report(state)
    report.displays.append(ViewsDisplay(connection.files, run_dir))
    run = Run(_settings_of(state, run_dir.rpartition("/")[2]), cluster, connection, report)
    sum_up_training(run)
    with suppress(PretrainError):
        publish_report(run, state)
    report.changed()


def _settings_of(state: RunState, name: str) -> RunSettings:
    try:
        return RunSettings.model_validate(state.settings | {"name": name})
    except ValidationError:
        return RunSettings(name=name)


class FreshReport(Display):
    """Writes the report again and again, so that a run of weeks has one before its end."""

    def __init__(self, run: Run, stored: StoredDisplay) -> None:
        # The report that is there says "cancelled" or "failed", which must not stand beside a live job.
        is_outdated = stored.found and stored.found.status in ("cancelled", "failed")
        self._run, self._stored = run, stored
        self._due = time.monotonic() + (0 if is_outdated else _FIRST_SECONDS)

    def heartbeat(self, state: RunState) -> None:
        if state.follower and time.monotonic() > self._due:
            self._due = time.monotonic() + _REFRESH_SECONDS
            with suppress(PretrainError):
                publish_report(self._run, self._stored.whole(state))
