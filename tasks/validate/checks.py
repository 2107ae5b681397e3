"""Running one check on many groups of nodes: once each, and in as few submissions as the site allows."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from importlib.resources import files
from typing import Any

from blocks.job import JobSpec, Resources
from jobs.contract.errors import Cancelled
from jobs.contract.failures import Cause
from jobs.contract.records import Record
from jobs.contract.settings import format_duration
from jobs.validate import nccl
from tasks.provision.training_site import training_container
from tasks.runtime.context import Context
from tasks.runtime.run import Run
from tasks.runtime.work import Ending, Success
from tasks.validate.pairing import Group

_TRIES = 3
_INTERRUPTIONS = (Cause.LOST, Cause.CANCELLED, Cause.PREEMPTED)
_OVERDUE = (Cause.DEADLINE, Cause.TIMED_OUT)
_NEVER_SCHEDULED = (Cause.NOT_STARTED, Cause.CANNOT_START)
_TIME_LIMIT_MARGIN = 120


@dataclass(frozen=True)
class Result:
    nodes: Group
    ending: Ending
    log: str
    deadline: float
    began: bool = True
    """False if its log shows that the check's program never started."""

    @property
    def interrupted(self) -> bool:
        """Groups share an allocation, which Slurm ends for all when one node can't begin."""
        elsewhere = self.ending.cause == Cause.NODE_FAILED and self.ending.culprit not in ("", *self.nodes)
        return elsewhere or self.ending.cause in _INTERRUPTIONS

    @property
    def deserves_another_try(self) -> bool:
        """Whether its failure may be the scheduler's doing.

        While Slurm ends an allocation, a step may be refused or killed before the allocation's state says
        why. It then leaves an exit code like that of any failure.
        """
        cause = self.ending.cause
        is_explained = self.ending.kind == "done" or cause in (
            *_OVERDUE,
            *_NEVER_SCHEDULED,
            Cause.NODE_FAILED,
        )
        is_in_doubt = not is_explained and (cause == Cause.KILLED or not self.began)
        # Wrong values are never retried into a pass.
        return (self.interrupted or is_in_doubt) and not nccl.read(self.log).wrong

    @property
    def not_run(self) -> str:
        """Why it says nothing of its nodes, if so."""
        if self.ending.cause == Cause.NOT_STARTED:
            return "it was busy, and the job didn't start in time"
        if self.ending.cause in _OVERDUE and not self.began:
            # A slow registry can use up the deadline, which is no fault of the node.
            return f"its job or container didn't start: {self.ended_early}"
        never_ran = self.ending.cause in (Cause.CANNOT_START, Cause.START_TIMED_OUT)
        return f"the job {self.ending.message}" if self.interrupted or never_ran else ""

    @property
    def ended_early(self) -> str:
        """How a job that ran was ended from outside, if so."""
        if self.ending.cause in _OVERDUE:
            return f"it didn't finish within {format_duration(self.deadline)}"
        return "a node failed while it ran" if self.ending.cause == Cause.NODE_FAILED else ""


class _Batches(Record):
    size: int


class _OutOfService(Record):
    """Depends on the nodes' states of the moment, so the first flow to look decides it for all."""

    nodes: list[str]


def resources_of(run: Run) -> Resources:
    """Checks go where training goes, and hold their nodes whole: DCGM fails healthy nodes otherwise."""
    training = run.resources("train").model_dump(exclude={"time_limit", "cpus", "memory"})
    return run.resources("validate", Resources(**training | {"exclusive": True, "max_parallel": 0}))


def script_job(script: str, *arguments: str, **options: Any) -> JobSpec:
    text = files("tasks.validate").joinpath("scripts", script).read_text(encoding="utf-8")
    return JobSpec(("sh", script, *arguments), {script: text}, uses_gpus=True, **options)


@dataclass(frozen=True)
class Checks:
    """The jobs of one validation."""

    ctx: Context
    folder: str
    start_within: float
    reserved: tuple[str, ...] = ()
    """The nodes that are open to these jobs alone."""

    @property
    def run(self) -> Run:
        return self.ctx.run

    def has_file(self, path: str) -> bool:
        return self.run.files.stat(path) is not None

    def on(
        self,
        groups: Sequence[Group],
        name: str,
        job: JobSpec,
        deadline: float,
        began: Callable[[Result], bool] = lambda result: True,
    ) -> list[Result]:
        """The result for each group. A group whose check was lost, killed or never launched is run again.

        `began` tells from a result's log whether the job's program started.
        """
        # The scheduler's own limit ends a hung check even if no flow is watching, and lets it backfill.
        limit = min(deadline + _TIME_LIMIT_MARGIN, self.run.resources("validate").time_limit or math.inf)
        job = replace(job, resources=resources_of(self.run).model_copy(update={"time_limit": limit}))
        job = replace(job, reserved=self.reserved)
        if job.container is None and not job.needs_internet:
            job = replace(job, container=training_container(self.run))
        deadline = min(deadline, limit)
        results: dict[Group, Result] = {}
        pending = list(groups)
        for attempt in range(1, _TRIES + 1):
            if pending:
                folder = f"{self.folder}/{name}" + (f"-try-{attempt}" if attempt > 1 else "")
                tried = self._in_batches(pending, folder, job, deadline)
                tried = [replace(result, began=began(result)) for result in tried]
                lost = self._out_of_service(tried, folder)
                results |= {result.nodes: _with_culprit(result, lost) for result in tried}
                # One node that is out of service would keep the whole allocation from starting.
                pending = [g for g in pending if results[g].deserves_another_try and set(g).isdisjoint(lost)]
        return [results[group] for group in groups]

    def _out_of_service(self, results: list[Result], folder: str) -> list[str]:
        """Return the results' nodes that are now down or drained.

        The scheduler is asked only after a mishap.
        """
        if not any(each.deserves_another_try or each.ending.cause == Cause.NODE_FAILED for each in results):
            return []
        states = {node.name: node.state for node in self.run.nodes.list(resources_of(self.run).partition)}
        lost = [
            name
            for result in results
            for name in result.nodes
            if states.get(name, "down") == "down" or (states[name] == "drained" and name not in self.reserved)
        ]
        return self.run.create(f"{folder}/out-of-service.json", _OutOfService(nodes=lost)).nodes

    def _in_batches(self, groups: list[Group], folder: str, job: JobSpec, deadline: float) -> list[Result]:
        room = self.run.scheduler.room(_pinned(job, groups))
        size = self.run.create(f"{folder}/batches.json", _Batches(size=room)).size
        results = []
        for start in range(0, len(groups), size):
            batch, place = groups[start : start + size], f"{folder}/{start}" if start else folder
            survey = self.ctx.survey(_pinned(job, batch), place, deadline, self.start_within)
            self._stop_if_cancelled(place, list(survey.endings.values()))
            results += [
                Result(group, survey.endings[e], survey.logs[e], deadline) for e, group in enumerate(batch)
            ]
        return results

    def _stop_if_cancelled(self, folder: str, endings: list[Ending]) -> None:
        """A cancel ends the flow that sees it happen. A later flow runs the cancelled part again."""
        if any(ending.kind == "cancelled" for ending in endings):
            attempt = self.run.ledger(f"{folder}/ledger").latest()
            if attempt and self.run.dispatcher.witnessed(attempt):
                raise Cancelled(f"job {attempt.job.id} was cancelled.", Cause.CANCELLED)


class DryChecks(Checks):
    """The checks of a dry run. Each job is shown and then counts as done, and every file counts as there."""

    def has_file(self, path: str) -> bool:
        return True

    def _in_batches(self, groups: list[Group], folder: str, job: JobSpec, deadline: float) -> list[Result]:
        self.ctx.survey(_pinned(job, groups), folder, deadline, self.start_within)
        return [Result(group, Success(), "", deadline) for group in groups]


def _with_culprit(result: Result, lost: list[str]) -> Result:
    """Slurm names one failed node of an allocation at most, and often none, so their states decide."""
    if result.ending.cause != Cause.NODE_FAILED:
        return result
    own = [name for name in result.nodes if name in lost]
    culprit = next(filter(None, [*own, result.ending.culprit, *lost]), "")
    return replace(result, ending=replace(result.ending, culprit=culprit))


def _pinned(job: JobSpec, groups: Sequence[Group]) -> JobSpec:
    return replace(
        job, elements=tuple(range(len(groups))), pinned=dict(enumerate(groups)), nodes=len(groups[0])
    )
