"""A dry run shows each job instead of submitting it, on a cluster that it never reaches."""

from collections.abc import Callable
from typing import Any, cast

from blocks.cluster import Connection
from blocks.job import JobSpec
from jobs.contract.records import R
from tasks.runtime.context import Context
from tasks.runtime.packages import prepare
from tasks.runtime.submission import place
from tasks.runtime.work import Ending, Survey, Work

_LISTINGS = ("list", "list_many", "walk", "stat_many", "read_many")


class _Answers:
    """Gives each call the answer that is listed under its name."""

    def __init__(self, **answers: Any) -> None:
        self._answers = answers

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return lambda *arguments, **options: self._answers.get(name)


def no_connection() -> Connection:
    """To a cluster with no nodes, and an empty disk that keeps nothing."""
    disk = _Answers(create=True, free_bytes=1 << 62, **{name: {} for name in _LISTINGS})
    return Connection(cast(Any, None), cast(Any, disk), cast(Any, _Answers(list=[])))


class DryExecutor:
    def execute(self, ctx: Context, work: Work[R]) -> list[R]:
        job = work.job_for(work.job.elements)
        ctx.run.once(("shown", work.folder), lambda: _show(ctx, job, work.ledger_folder, work.records_folder))
        return [work.preview(element) for element in job.elements]

    def survey(self, ctx: Context, job: JobSpec, folder: str, deadline: float, wait: float) -> Survey:
        _show(ctx, job, f"{folder}/ledger", records="")
        ending = Ending(kind="fault", cause="not_started", message="wasn't submitted in a dry run.")
        return Survey(dict.fromkeys(job.elements, ending), dict.fromkeys(job.elements, ""))


def _show(ctx: Context, job: JobSpec, ledger_folder: str, records: str) -> None:
    if not ctx.run.selected(ctx.stage):
        return
    ledger = ctx.run.ledger(ledger_folder)
    job = place(prepare(ctx, job, ledger), ledger, 1, records, token="dryrun")
    ctx.report.show(f"{ctx.stage}: job {job.name}", ctx.run.cluster.render(job))
    for name, text in job.inputs.items():
        ctx.report.show(f"{ctx.stage}: {name}", text if isinstance(text, str) else f"({len(text):,} bytes)")
