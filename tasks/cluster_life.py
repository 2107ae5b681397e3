"""Where provisioning meets a run: before it is opened, after its validation, and when it is over."""

import time

from blocks.settings import ClusterSettings
from jobs.contract.validation import Health
from tasks.provision import stage as provisioning
from tasks.reporting.report import Report
from tasks.runtime.retries import with_retries
from tasks.runtime.run import Run
from tasks.runtime.stage import acting_as
from tasks.settings import RunSettings
from tasks.validate.stage import Unfit, validate


def bring_up(
    settings: RunSettings, cluster: ClusterSettings, report: Report, dry: bool = False
) -> ClusterSettings:
    """The settings that reach the cluster, which is created first if the run asks for that."""
    if not provisioning.wanted(cluster):
        return cluster
    if "provision" not in settings.stages and not dry:
        return provisioning.locate(cluster)
    with acting_as(report, "provision"):
        ready = with_retries(
            lambda: provisioning.provision(cluster, report, dry), report, settings.retries, time.sleep
        )
        report.stage_state.status = "done"
    return ready


def finish_bringing_up(run: Run) -> None:
    """The part of provisioning that runs on the cluster itself."""
    if not run.selected("provision") or not (run.cluster.simulated or provisioning.wanted(run.cluster)):
        return

    def finish() -> None:
        provisioning.prepare_image(run)
        if not run.dry:
            run.report.note(f"The {run.cluster.kind} cluster is up, with {len(run.nodes.list())} nodes.")

    with acting_as(run.report, "provision"):
        with_retries(finish, run.report, run.settings.retries, run.pause)
        run.report.stage_state.status = "done"


def validate_and_repair(run: Run) -> Health:
    try:
        health = validate(run)
    except Unfit as unfit:
        # Too few nodes are left, which replacing the faulty ones mends.
        if not provisioning.replace_faulty(run, unfit.health):
            raise
        return validate(run)
    # A validation that was skipped returns an earlier one's findings, which have been acted on.
    if run.report.state.stages["validate"].status == "done" and provisioning.replace_faulty(run, health):
        return validate(run)
    return health


def tear_down(settings: RunSettings, cluster: ClusterSettings, report: Report) -> None:
    if settings.teardown and report.state.stages["export"].status in ("done", "cached"):
        report.stage = "teardown"
        with_retries(
            lambda: provisioning.teardown(cluster, report, delete_storage=False),
            report,
            settings.retries,
            time.sleep,
        )
