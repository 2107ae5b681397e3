"""The body of a sweep: the cluster is validated once, and its runs go through the pipeline side by side."""

import threading
from collections.abc import Callable
from contextlib import suppress
from contextvars import copy_context
from functools import partial

from blocks.cluster import Connection
from blocks.settings import ClusterSettings
from flows import cluster_lifecycle
from jobs.contract.errors import Cancelled, Mistake, PretrainError
from jobs.contract.failures import Cause
from tasks.lineage.base_model import base_model
from tasks.lineage.past import recall_past
from tasks.lineage.training_state import checkpoint_folders, training_ledger
from tasks.reporting.report import Display, Report, displaying_only
from tasks.reporting.state import RunState
from tasks.runs.comparing import compare_runs, publish_comparison
from tasks.runs.grid import members_of, store_members
from tasks.runs.opening import as_part_of
from tasks.runtime.run import Run
from tasks.runtime.submission import NAME_PREFIX
from tasks.settings import RunSettings
from tasks.train.identity import find_fork, pin_fork
from tasks.train.resolve import resolve
from tasks.validate.stage import validate

Member = Callable[[RunSettings, ClusterSettings], object]
"""Takes one run through the pipeline."""
_NOT_STARTED = "It wasn't started."


def sweep_over(run: Run, call: Member) -> None:
    members, workdir = members_of(run.settings), run.cluster.workdir
    names = [member.name for member in members]
    store_members(run.files, run.dir, names)
    for stage in run.report.state.stages.keys() - {"provision", "validate"}:
        run.report.of(stage).mark("skipped")
    cluster_lifecycle.finish_bringing_up(run)
    ledgers = {name: training_ledger(run, f"{workdir}/{name}") for name in names}
    new = [name for name in names if not ledgers[name].head().number]
    for member in members:
        run.patiently(partial(_pin_parent_of, run, member))
    health = validate(run, len(new) == len(names))
    for name in new:
        for node, reason in health.avoid.items() if health else ():
            ledgers[name].exclude(node, reason)
    # Those with live jobs first, since they are under way whatever the limit.
    live = [job.folder for job in run.scheduler.live_jobs(NAME_PREFIX)]
    members.sort(key=lambda each: not any(folder.startswith(f"{workdir}/{each.name}/") for folder in live))
    with (report := run.report.of("train")).running():
        errors, did_work = _side_by_side(run, members, call)
        is_cancelled = bool(errors) and run.patiently(run.dispatcher.markers.cancelled)
        report.mark("cancelled" if is_cancelled else "failed" if errors else "done" if did_work else "cached")
    rows = run.patiently(
        lambda: compare_runs(Connection(run.scheduler, run.files, run.nodes), workdir, names, errors)
    )
    for row in (row for row in rows if is_cancelled and row.error == _NOT_STARTED):
        row.status = "cancelled"
    run.report.state.runs = [row.model_dump(mode="json") for row in rows]
    publish_comparison(report, rows)
    run.dispatcher.raise_if_stopping()
    if errors:
        told = "".join(f"\n  {name}: {error.splitlines()[0]}" for name, error in errors.items())
        raise Mistake(f"{len(errors)} of the sweep's {len(names)} runs didn't finish:{told}", Cause.SWEEP)


def _pin_parent_of(sweep: Run, member: RunSettings) -> None:
    """A run may wait for its turn for longer than a live parent keeps the step that it starts from."""
    if (member.train.resume_from or member.train.init_from) and member.selects("train"):
        connection = Connection(sweep.scheduler, sweep.files, sweep.nodes)
        run = Run(member, sweep.cluster, connection, Report(RunState(name=member.name), []), aside=True)
        # The run itself says what is wrong with it, when its turn comes.
        with suppress(Mistake):
            recall_past(run)
            if not checkpoint_folders(run):
                base = base_model(run)
                pin_fork(run, find_fork(run, resolve(run)) or (base.checkpoint if base else None))


def _side_by_side(run: Run, members: list[RunSettings], call: Member) -> tuple[dict[str, str], bool]:
    """Return the error of each run that didn't finish, and whether any run had something to do."""
    waiting, errors = iter(members), {member.name: _NOT_STARTED for member in members}
    displays, ended = {each.name: _Member(run.report.of(each.name)) for each in members}, list[str]()

    def work() -> None:
        for member in waiting:
            with suppress(Cancelled), displaying_only(displays[member.name]):
                run.patiently(run.dispatcher.raise_if_stopping)
                try:
                    with as_part_of(run, f"{run.cluster.workdir}/{member.name}"):
                        call(member, run.cluster)
                    del errors[member.name]
                except Exception as error:
                    errors[member.name] = str(error) if isinstance(error, PretrainError) else repr(error)
                    run.report.of(member.name).note(errors[member.name])
                ended.append(member.name)
                run.report.of("train").progress(len(ended) / len(members), f"{len(ended)} runs have ended")

    count = min(len(members), run.settings.sweep.at_once)
    # As daemons, since a flow that is stopped leaves the jobs running and doesn't wait for them.
    threads = [threading.Thread(target=copy_context().run, args=(work,), daemon=True) for _ in range(count)]
    for thread in threads:
        thread.start()
    for thread in threads:
        while thread.is_alive():
            thread.join(1)
            run.report.heartbeat()
    return errors, any(display.did_work for display in displays.values())


class _Member(Display):
    """Tells the sweep's displays of one of its runs."""

    def __init__(self, report: Report) -> None:
        self._report, self._statuses = report, dict[str, str]()
        # Prefect logs to whichever flow or task is calling, and that would be the run's own subflow.
        self._sweeps_context = copy_context()
        self.did_work = False

    def changed(self, state: RunState) -> None:
        for name, stage in state.stages.items():
            before, self._statuses[name] = self._statuses.get(name), stage.status
            if before == "running" and stage.status not in ("running", "skipped"):
                self.did_work |= stage.status == "done"
                self.note(name, stage.status)

    def note(self, stage: str, text: str) -> None:
        self._sweeps_context.copy().run(self._report.note, f"{stage}: {text}")

    def progress(self, stage: str, fraction: float | None, text: str) -> None:
        self._sweeps_context.copy().run(self._report.progress, None, f"{stage}: {text}")
