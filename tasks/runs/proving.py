"""Before `clean` removes what a checkpoint makes needless, a job reads that checkpoint whole."""

import uuid
from collections.abc import Callable

from blocks.cluster import Connection
from blocks.job import JobSpec
from blocks.settings import ClusterSettings
from jobs.contract.train import Verified, VerifyJob
from tasks.lineage.training_state import run_folder_of
from tasks.reporting.report import Report
from tasks.reporting.state import RunState
from tasks.runs.cleaning import Removable
from tasks.runtime.context import Context
from tasks.runtime.run import Run
from tasks.runtime.stage import stage
from tasks.runtime.work import Work
from tasks.settings import RunSettings


@stage(exclusive=False)
def verify(ctx: Context, job: VerifyJob, folder: str) -> Verified:
    work = Work(JobSpec.module("jobs.train.checkpoints.verify", job), folder, Verified, lambda _: Verified())
    return ctx.execute(work)[0]


def proven(
    cluster: ClusterSettings, connection: Connection, doomed: list[Removable], tell: Callable[[str], None]
) -> list[Removable]:
    """Those that need no checkpoint, or whose checkpoint has the sums that training recorded."""
    if not (needed := {each.replaced_by.path: each.replaced_by for each in doomed if each.replaced_by}):
        return doomed
    tell(f"A job first verifies the checkpoints that take their place: {len(needed)} of them.")
    name = run_folder_of(min(needed)).rpartition("/")[2]
    run = Run(RunSettings(name=name), cluster, connection, Report(RunState(name=name), []), aside=True)
    run.dispatcher.markers.overlook_cancel()
    folder = f"{run.dir}/verify-{uuid.uuid4().hex[:12]}"
    damage = verify(run, VerifyJob(checkpoints=list(needed.values())), folder).damage
    connection.files.remove(folder)
    for path, found in damage.items():
        tell(f"In {path}, {found}. So what it would have replaced stays.")
    return [each for each in doomed if not (each.replaced_by and each.replaced_by.path in damage)]
