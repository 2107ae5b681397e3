"""Opening and closing a run: its connection, its stored state, and what happens when the flow is stopped."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from blocks.cluster import Connection
from blocks.connecting import connected, no_connection, reconnecting
from blocks.job import Resources
from blocks.settings import ClusterSettings
from jobs.contract.errors import Cancelled, Mistake, PretrainError
from jobs.contract.failures import Cause
from jobs.contract.settings import refuse_bare_minutes
from tasks.lineage.past import past_of, recall_past
from tasks.reporting.report import Report, in_flow
from tasks.reporting.state import Follower, RunState, StageState
from tasks.runs.control import cancel_run
from tasks.runs.state_updates import FreshReport, publish_report, sum_up_training
from tasks.runs.stored import StoredDisplay
from tasks.runtime.markers import Markers
from tasks.runtime.run import Run
from tasks.runtime.stage import Stage
from tasks.settings import RunSettings
from tasks.stages import STAGES

Stages = Sequence[Stage[Any, Any]]


class _Admission(NamedTuple):
    run_dir: str = ""
    controller: bool = False
    restarted: bool = False
    node: str = ""
    sweep: Markers | None = None
    """Of the sweep that the run is a part of."""


# It lasts for a `with` block, and reaches into the flow that this calls, whose parameters can't carry it.
_admitted: ContextVar[_Admission | None] = ContextVar("admitted", default=None)


def new_report(settings: RunSettings, planned: bool = True, title: str = "") -> Report:
    """A report to whoever is looking: the console if there is one, and Prefect inside a flow.

    In a flow of the user's own no stage is `planned`, and each gets its status when it is called.
    A `title` takes the place of the run's name in Prefect.
    """
    names = [*STAGES, *(custom.name for custom in settings.custom_stages)]
    stages = {
        n: StageState(status="pending" if planned and settings.selects(n) else "skipped") for n in names
    }
    report = Report(RunState(name=settings.name, stages=stages, settings=settings.shown()))
    if in_flow():
        from tasks.reporting.prefect_display import PrefectDisplay

        report.displays.append(PrefectDisplay(settings.name, title))
    return report


def dry_run(
    settings: RunSettings,
    cluster: ClusterSettings,
    stages: Stages,
    report: Report | None = None,
    presume_new: bool = False,
) -> Run:
    """A run that reaches no cluster. Making one refuses what the settings alone rule out.

    With `presume_new`, that includes what only a new run is refused for, even if its folder can't be seen.
    """
    report = report or Report(RunState(name=settings.name), [])
    return _checked(
        Run(settings, cluster, no_connection(), report, dry=True), stages, reconnecting, presume_new
    )


@contextmanager
def admitted(settings: RunSettings, cluster: ClusterSettings, stages: Stages) -> Iterator[Run]:
    """For a command: refuse an error without waiting for Prefect, and keep the connection for the flow.

    An earlier cancel is lifted here, so one that comes while Prefect starts still counts, by any clock.
    """
    with connected(cluster) as connection:
        run = Run(settings, cluster, connection, Report(RunState(name=settings.name), []))
        # Nothing has begun, so a cluster that doesn't answer is reported and not waited for.
        _checked(run, stages, reconnecting)
        reconnecting(run.dispatcher.markers.lift_cancel)
        with _admitting(_Admission(run.dir)):
            yield run


def as_controller(run_dir: str, restarted: bool, node: str) -> AbstractContextManager[None]:
    """A controller that is started again must obey a cancel that came meanwhile, and not lift it."""
    return _admitting(_Admission(run_dir, controller=True, restarted=restarted, node=node))


def as_part_of(sweep: Run, run_dir: str) -> AbstractContextManager[None]:
    """The sweep's cancel stops the run too, also while it is too new for `cancel` to find it."""
    return _admitting(_Admission(run_dir, sweep=sweep.dispatcher.markers))


@contextmanager
def _admitting(admission: _Admission) -> Iterator[None]:
    token = _admitted.set(admission)
    try:
        yield
    finally:
        _admitted.reset(token)


def _checked(
    run: Run, stages: Stages, retrying: Callable[[Callable[[], None]], None], presume_new: bool = False
) -> Run:
    _check_time_limits(run.settings, run.cluster)
    retrying(partial(recall_past, run, presume_new))
    run.secrets()
    # The other checks would judge a fork by values that aren't its own. Training reports a missing parent.
    unknown = past_of(run).no_parent and (run.dry or run.settings.train.mirror)
    for stage in () if unknown else stages:
        retrying(partial(stage.admit, run))
    return run


def _check_time_limits(settings: RunSettings, cluster: ClusterSettings) -> None:
    limits: dict[str, Resources] = {"the cluster's time_limit": cluster}
    limits |= {f"resources.{stage}.time_limit": each for stage, each in settings.resources.items()}
    limits |= {f"{custom.name}'s time_limit": custom.resources for custom in settings.custom_stages}
    for name, resources in limits.items():
        refuse_bare_minutes(name, resources.time_limit)


@contextmanager
def open_run(
    settings: RunSettings, cluster: ClusterSettings, stages: Stages = (), report: Report | None = None
) -> Iterator[Run]:
    """`stages` are checked first, so a run that they refuse is left exactly as it was."""
    cluster = cluster.relative_to(Path.cwd())
    report = report or new_report(settings)
    with connected(cluster) as connection:
        run = Run(settings, cluster, connection, report)
        admission = found if (found := _admitted.get()) and found.run_dir == run.dir else _Admission()
        run.restarted, run.own_node = admission.restarted, admission.node
        if admission.sweep:
            run.dispatcher.markers.withdrawn = admission.sweep.cancelled
        _checked(run, stages, run.patiently)
        if settings.notify:
            with suppress(Exception):  # It is tried again for each message.
                run.notifier()
        stored = run.patiently(
            lambda: _begin(run, lifts_cancel=bool(admission.sweep) or not admission.run_dir)
        )
        report.displays.extend([stored, FreshReport(run, stored)])
        report.state.follower = Follower(controller=admission.controller)
        report.changed()
        refused = False
        try:
            yield run
            _finish(run)
        except Exception as error:
            cause = _first_cause(run, error)
            refused = _fail(run, connection, stored, cause)
            raise cause from cause.__cause__
        except BaseException as interrupt:
            _detach(run, connection, interrupt)
            raise
        finally:
            _close(run, stored, refused)


def _begin(run: Run, lifts_cancel: bool) -> StoredDisplay:
    if lifts_cancel:
        run.dispatcher.markers.lift_cancel()
    run.dispatcher.raise_if_stopping()
    return StoredDisplay(run.files, run.dir)


def _finish(run: Run) -> None:
    for wait in run.calls:
        wait()
    with suppress(PretrainError):
        run.dispatcher.tidy_unwatched()
    state = run.report.state
    # A flow of the user's own may have caught the error.
    failed = [name for name, stage in state.stages.items() if stage.status in ("failed", "cancelled")]
    state.status, state.error = ("failed", f"{', '.join(failed)} didn't finish.") if failed else ("done", "")


def _first_cause(run: Run, error: Exception) -> BaseException:
    """A stage that was stopped for another's failure says less than that one."""
    return (isinstance(error, Cancelled) and run.dispatcher.halted_by) or error


def _fail(run: Run, connection: Connection, stored: StoredDisplay, error: BaseException) -> bool:
    """Tell of the error, and see the other stages' jobs to their end. Returns whether it was a refusal."""
    report, state = run.report, run.report.state
    run.dispatcher.halt(error)
    status, text = "cancelled" if isinstance(error, Cancelled) else "failed", report.redact(str(error))
    rival = getattr(error, "cause", "") == Cause.OTHER_REQUEST
    if not rival:
        run.notify(f"{state.name}: {status}", text)
    if others := [name for name, stage in list(state.stages.items()) if stage.status == "running"]:
        report.note(f"Waiting for {', '.join(others)} to end. `pretrain-flows cancel` stops that.")
    try:
        _join(run)
    except BaseException as interrupt:
        _detach(run, connection, interrupt)
        raise
    state.status, state.error = status, text  # type: ignore[assignment]
    # Changed data shows only once it is tokenized, which does nothing to the run itself.
    untouched = isinstance(error, Mistake) and (
        error.cause == Cause.IDENTITY_CHANGED or not run.dispatcher.has_followed
    )
    return rival or (untouched and stored.found is not None and stored.found.status != "failed")


def _detach(run: Run, connection: Connection, interrupt: BaseException) -> None:
    run.dispatcher.watcher.detach()
    _join(run)
    if isinstance(interrupt, KeyboardInterrupt) and run.cluster.simulated:
        # The mock's jobs use this machine's cores, so Ctrl-C means them too. A real cluster's carry on.
        cancel_run(run.cluster, connection, run.dir)
        run.report.state.mark_cancelled()


def _join(run: Run) -> None:
    for wait in run.calls:
        # Each has told of its own failure.
        with suppress(Exception):
            wait()


def _close(run: Run, stored: StoredDisplay, refused: bool) -> None:
    report = run.report
    run.dispatcher.halt(Cancelled("The run is closed."))
    report.state.follower = None
    if not refused:
        sum_up_training(run)
    report.displays.remove(stored)
    if refused:
        # The run is as it was, and may still be going under another flow.
        stored.restore()
    else:
        # The end of a month's work is worth waiting for a cut connection. A person's Ctrl-C isn't.
        retrying = run.patiently if report.state.status == "done" else reconnecting
        try:
            with suppress(PretrainError):
                retrying(lambda: publish_report(run, stored.whole(report.state)))
        finally:
            stored.changed(report.state)
    report.changed()
