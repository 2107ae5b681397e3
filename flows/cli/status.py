"""`pretrain-flows status`."""

from flows.cli.common import Assignments, Cluster, JsonFlag, RunFile, reached_run
from flows.cli.output import print_json
from tasks.reporting.console import new_console, print_rows, print_summary, printable
from tasks.runs.comparing import table_of, with_members
from tasks.runs.status import Standing, standing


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
        state = with_members(connection, standing(connection, run_dir))
    print_standing(state, as_json)


def print_standing(state: Standing, as_json: bool) -> None:
    if as_json:
        print_json(state.summary())
        return
    print_summary(state, new_console(stderr=False), state.state, state.facts())
    if state.runs:
        print_rows(table_of(state.runs), new_console(stderr=False))
    for text in filter(None, [state.error, state.next and f"Next: {state.next}"]):
        print(f"\n{printable(text)}")
