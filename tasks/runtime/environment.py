"""The packages that a job needs on the cluster."""

from typing import TYPE_CHECKING

from blocks.job import JobSpec

if TYPE_CHECKING:
    from tasks.runtime.run import Run


def with_environment(run: "Run", job: JobSpec) -> JobSpec:
    return job
