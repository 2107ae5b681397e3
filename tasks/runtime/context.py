"""What one call of a stage is given: its run, its name, a reporter, and an executor for its work."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Protocol

from blocks.job import JobSpec, Resources
from jobs.contract.errors import Mistake, PretrainError
from jobs.contract.failures import Cause
from jobs.contract.records import R
from tasks.reporting.report import Report
from tasks.runtime.run import Run
from tasks.runtime.work import Survey, Work
from tasks.settings import RunSettings
from tasks.stages import STAGES


class NotDone(Mistake):
    """What a stage needs of an earlier one isn't there."""

    def __init__(self, message: str = "", cause: Cause = Cause.MISSING_INPUT) -> None:
        super().__init__(message, cause)


class Executor(Protocol):
    """Runs work on the cluster, looks its records up, or shows it in a dry run."""

    def execute(self, ctx: "Context", work: Work[R]) -> list[R]: ...

    def survey(self, ctx: "Context", job: JobSpec, folder: str, deadline: float, wait: float) -> Survey: ...


@dataclass(frozen=True, eq=False)
class Context:
    run: Run
    stage: str
    report: Report
    executor: Executor
    exclusive: bool = True
    """The stage starts no job while another flow's, with other settings, is live."""

    @property
    def settings(self) -> RunSettings:
        return self.run.settings

    def resources(self, wanted: Resources | None = None) -> Resources:
        return self.run.resources(self.stage, wanted)

    def execute(self, work: Work[R]) -> list[R]:
        """The work's records, in the order of its elements. Runs only those that are unfinished."""
        return self.executor.execute(self, work)

    def survey(self, job: JobSpec, folder: str, deadline: float, start_within: float) -> Survey:
        """Run the job once for this folder, and give each element's ending and log, whatever they are."""
        # Many nodes' raw output at once would bury the findings that are made of it.
        quiet = replace(self, report=replace(self.report, shows_job_output=False))
        return self.executor.survey(quiet, job, folder, deadline, start_within)

    def outputs(self, **values: Any) -> None:
        self.run.outputs[self.stage].update(values)
        self.report.outputs(values)

    def pause(self, seconds: float) -> None:
        self.run.dispatcher.pause(self.report, 0 if self.run.dry else seconds)

    def of(self, stage: str) -> "Context":
        """Return a context for jobs that belong to another stage."""
        return replace(self, stage=stage, report=self.report.of(stage), exclusive=True)

    @contextmanager
    def running(self) -> Iterator["Context"]:
        with self.report.running(), named_errors(self.report):
            yield self


@contextmanager
def named_errors(report: Report) -> Iterator[None]:
    """Redact an error, and put the stage's name in front unless it starts with a stage or a setting."""
    try:
        yield
    except PretrainError as error:
        subject = str(error).split(" ", 1)[0].rstrip(":").partition(".")[0]
        named = subject in (*STAGES, report.stage, "data", "validation", "custom_stages")
        error.args = (report.redact(str(error) if named else f"{report.stage}: {error}"),)
        raise
