"""Opening and closing a run: its connection, its stored state, and what happens when the flow is stopped."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from blocks.cluster import Connection
from blocks.settings import ClusterSettings
from jobs.contract.errors import Cancelled, PretrainError
from tasks.reporting.html import write_report
from tasks.reporting.report import Report
from tasks.reporting.stored import StoredDisplay
from tasks.runtime.control import cancel_run
from tasks.runtime.execution import OTHER_REQUEST
from tasks.runtime.retrying import in_flow, reconnecting
from tasks.runtime.run import Run
from tasks.runtime.stage import Stage
from tasks.runtime.state import Follower, RunState, StageState
from tasks.settings import STAGES, RunSettings

_open: dict[str, Connection] = {}


@contextmanager
def connected(cluster: ClusterSettings) -> Iterator[Connection]:
    """Nested uses share one connection, so that a login asks for its password or code once."""
    key = repr([getattr(cluster, name) for name in type(cluster).model_fields])
    if key in _open:
        yield _open[key]
        return
    connection = _open[key] = reconnecting(cluster.connect)
    try:
        yield connection
    finally:
        _open.pop(key, None)
        connection.close()


def new_report(settings: RunSettings) -> Report:
    """A report to whoever is looking: the console if there is one, and Prefect inside a flow."""
    stages = {name: StageState(status="pending" if name in settings.stages else "skipped") for name in STAGES}
    state = RunState(name=settings.name, stages=stages, settings=settings.shown())
    report = Report(state)
    if in_flow():
        from tasks.reporting.prefect_display import PrefectDisplay

        report.displays.append(PrefectDisplay(settings.name))
    return report


def check_stages(run: Run, stages: Sequence[Stage[Any, Any]]) -> None:
    for stage in stages:
        stage.check(run)


@contextmanager
def open_run(
    settings: RunSettings,
    cluster: ClusterSettings,
    stages: Sequence[Stage[Any, Any]] = (),
    report: Report | None = None,
) -> Iterator[Run]:
    """`stages` are checked first, so a run that they refuse is left exactly as it was."""
    cluster = cluster.relative_to(Path.cwd())
    report = report or new_report(settings)
    with connected(cluster) as connection:
        run = Run(settings, cluster, connection, report)
        run.secrets()
        stored = reconnecting(lambda: _admit(run, stages))
        report.displays.append(stored)
        report.state.follower = Follower()
        report.changed()
        refused = False
        try:
            yield run
            report.state.status = "done"
        except BaseException as error:
            refused = getattr(error, "cause", "") == OTHER_REQUEST
            _record_failure(run, connection, error, tell=not refused)
            raise
        finally:
            _close(run, stored, refused)


def _admit(run: Run, stages: Sequence[Stage[Any, Any]]) -> StoredDisplay:
    check_stages(run, stages)
    run.attempts.markers.forget_cancel(before=run.report.began)
    run.attempts.raise_if_cancelled()
    return StoredDisplay(run.files, run.dir, list(run.settings.stages))


def _close(run: Run, stored: StoredDisplay, refused: bool) -> None:
    report = run.report
    report.state.follower = None
    report.displays.remove(stored)
    if refused:
        # The run itself is still going, under another flow's settings.
        stored.restore()
    else:
        with suppress(PretrainError):
            report.state.report = reconnecting(lambda: write_report(run.files, stored.whole(report.state)))
        stored.changed(report.state)
    report.changed()


def _record_failure(run: Run, connection: Connection, error: BaseException, tell: bool) -> None:
    state = run.report.state
    if isinstance(error, Exception):
        state.status = "cancelled" if isinstance(error, Cancelled) else "failed"
        state.error = run.report.redact(str(error))
        if tell:
            run.notify(f"{state.name}: {state.status}", state.error)
    elif isinstance(error, KeyboardInterrupt) and run.cluster.simulated:
        # The mock's jobs use this machine's cores, so Ctrl-C means them too. A real cluster's carry on.
        cancel_run(run.cluster, connection, run.dir)
        state.mark_cancelled()
