"""A dry run shows each job instead of submitting it, on a cluster that it never reaches."""

from blocks.job import JobSpec
from jobs.contract.failures import Cause, Failure
from jobs.contract.records import R
from tasks.runtime.context import Context
from tasks.runtime.packages import prepare
from tasks.runtime.submission import place
from tasks.runtime.work import Survey, Work


class DryExecutor:
    def execute(self, ctx: Context, work: Work[R]) -> list[R]:
        job = work.job_for(work.job.elements)
        ctx.run.once(("shown", work.folder), lambda: _show(ctx, job, work.ledger_folder, work.records_folder))
        return [work.preview(element) for element in job.elements]

    def survey(self, ctx: Context, job: JobSpec, folder: str, deadline: float, wait: float) -> Survey:
        _show(ctx, job, f"{folder}/ledger", records="")
        ending = Failure.of(Cause.NOT_STARTED, "wasn't submitted in a dry run.")
        return Survey(dict.fromkeys(job.elements, ending), dict.fromkeys(job.elements, ""))


def _show(ctx: Context, job: JobSpec, ledger_folder: str, records: str) -> None:
    if not ctx.run.selected(ctx.stage):
        return
    ledger = ctx.run.ledger(ledger_folder)
    job = place(prepare(ctx, job, ledger), ledger, 1, records, token="dryrun")
    ctx.report.show(f"{ctx.stage}: job {job.name}", ctx.run.cluster.render(job))
    for name, text in job.inputs.items():
        ctx.report.show(f"{ctx.stage}: {name}", text if isinstance(text, str) else f"({len(text):,} bytes)")
