"""`pretrain-flows runs`."""

from rich.filesize import decimal

from flows.cli.common import Cluster, JsonFlag, reached_cluster
from flows.cli.output import print_json
from jobs.contract.settings import format_duration
from tasks.reporting.console import new_console, print_rows, printable
from tasks.reporting.summary import Row
from tasks.runs.listing import Listed, list_runs


def runs(*, cluster: Cluster = "", as_json: JsonFlag = False) -> None:
    """List the runs in a cluster's workdir, the most recently changed first."""
    with reached_cluster(cluster) as (located, connection):
        found = list_runs(connection, located.workdir)
    if as_json:
        print_json({"runs": [run.model_dump() for run in found]})
    elif found:
        print_rows([_row(run) for run in found], new_console(stderr=False))
    else:
        print(printable(f"There is no run in {located.workdir}."))


def _row(run: Listed) -> Row:
    shown = run.model_dump(include={"name", "state", "step", "loss", "owner"})
    return shown | {"age": format_duration(run.age_seconds), "size": decimal(run.bytes)}
