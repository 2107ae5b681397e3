"""`pretrain-flows logs`."""

from typing import Annotated

from cyclopts import Parameter

from flows.cli.common import Assignments, Cluster, RunFile, reached_run
from tasks.reporting.console import printable
from tasks.runs.log_view import stage_log
from tasks.settings import StageName


def logs(
    run_file: RunFile = None,
    /,
    *,
    cluster: Cluster = "",
    assignments: Assignments = (),
    stage: Annotated[
        StageName | None, Parameter(help="The stage. By default, the last that ran a job.")
    ] = None,
    follow: Annotated[bool, Parameter(alias="-f", help="Keep printing until the stage's jobs end.")] = False,
) -> None:
    """Print the log of a stage's latest job."""
    with reached_run(run_file, cluster, assignments) as (located, connection, run_dir):
        for line in stage_log(located, connection, run_dir, stage, follow):
            print(printable(line), flush=follow)
