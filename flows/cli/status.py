"""`pretrain-flows status`."""

from flows.cli.common import Assignments, Cluster, JsonFlag, RunFile, reached_run
from flows.cli.output import print_json
from tasks.reporting.console import new_console, print_summary, printable
from tasks.runs.control import current_state


def status(
    run_file: RunFile = None,
    /,
    *,
    cluster: Cluster = "",
    assignments: Assignments = (),
    as_json: JsonFlag = False,
) -> None:
    """Show where a run stands."""
    with reached_run(run_file, cluster, assignments) as (_, connection, run_dir):
        state = current_state(connection, run_dir)
    if as_json:
        print_json(state.summary())
        return
    print_summary(state, new_console(stderr=False))
    if state.error:
        print(f"\n{printable(state.error)}")
