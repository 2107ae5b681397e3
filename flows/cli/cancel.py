"""`pretrain-flows cancel`."""

from flows.cli.common import Assignments, Cluster, RunFile, reached_run
from tasks.runs.control import cancel_run


def cancel(run_file: RunFile = None, /, *, cluster: Cluster = "", assignments: Assignments = ()) -> None:
    """Stop a run, its controller and its jobs. Checkpoints and finished stages are kept."""
    with reached_run(run_file, cluster, assignments) as (located, connection, run_dir):
        stopped = cancel_run(located, connection, run_dir)
    print(f"Cancelled job {', '.join(stopped)}." if stopped else "The run has no live job.")
