"""`pretrain-flows compare`."""

import sys
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from flows.cli.common import Cluster, JsonFlag, named_run, reached_run
from flows.cli.output import print_json
from jobs.contract.errors import Mistake
from tasks.reporting.console import new_console, print_rows
from tasks.runs.comparing import begun_members, compare_runs, render_comparison, table_of


def compare(
    *names: Annotated[
        Path, Parameter(name="NAME", help="Runs' names or files. A sweep stands for its runs.")
    ],
    cluster: Cluster = "",
    to: Annotated[Path, Parameter(help="The page to write. By default, comparison.html.")] = Path(
        "comparison.html"
    ),
    as_json: JsonFlag = False,
) -> None:
    """Show the settings in which runs differ, their losses, evaluations and GPU-hours."""
    if not names:
        raise Mistake("Name the runs to compare. `pretrain-flows runs` lists them.")
    named = [named_run(each, cluster, ())[0].name for each in names]
    with reached_run(names[0], cluster, ()) as (located, connection, _):
        workdir = located.workdir
        members = (
            each for name in named for each in begun_members(connection, f"{workdir}/{name}") or [name]
        )
        runs = compare_runs(connection, workdir, list(dict.fromkeys(members)))
    try:
        to.write_text(render_comparison(runs), encoding="utf-8")
    except OSError as error:
        raise Mistake(f"Can't write {to}: {error.strerror}.") from error
    rows = [run.model_dump(mode="json") for run in runs]
    if as_json:
        print_json({"runs": rows, "report": str(to.absolute())})
    else:
        print_rows(table_of(rows), new_console(stderr=False))
        print(f"\nThe curves are in {to}.", file=sys.stderr)
