"""The commands that show and stop runs: `runs`, `status`, `logs`, `compare` and `cancel`."""

import sys
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter
from rich.filesize import decimal

from blocks.secrets import resolve_secret
from blocks.settings import ClusterSettings
from flows.cli.common import (
    Assignments,
    Cluster,
    JsonFlag,
    RunFile,
    is_name,
    named_run,
    reached_cluster,
    reached_run,
)
from flows.cli.local_prefect import use_prefect
from flows.cli.output import print_json
from flows.cli.run_table import watch_runs
from flows.run_file import read_run_file
from jobs.contract.errors import Mistake
from jobs.contract.settings import format_duration, format_money
from tasks.reporting.console import new_console, print_rows, print_summary, printable
from tasks.reporting.redaction import Redactor
from tasks.reporting.summary import Row
from tasks.runs.comparing import (
    begun_members,
    compare_runs,
    render_comparison,
    with_members,
)
from tasks.runs.comparison_table import caveat, table_of
from tasks.runs.control import cancel_run
from tasks.runs.listing import Listed, list_runs
from tasks.runs.log_view import stage_log
from tasks.runs.status import Standing, standing
from tasks.runs.stored import stored_state
from tasks.runtime.cost import enter_cost, spans_of


def runs(
    *,
    cluster: Cluster = "",
    watch: Annotated[bool, Parameter(help="Keep a live table of their progress, until Ctrl-C.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """List the runs in a cluster's workdir, the most recently changed first."""
    if watch and as_json:
        raise Mistake("--watch is for a terminal. For a program, call `runs --json` as often as you need.")
    with reached_cluster(cluster) as (located, connection):
        if watch:
            watch_runs(located, connection)
            return
        found = list_runs(connection, located.workdir, located.node_hour_price)
    if as_json:
        print_json({"runs": [run.model_dump() for run in found]})
    elif found:
        print_rows(
            [_row(run, any(each.cost is not None for each in found)) for run in found],
            new_console(stderr=False),
        )
    else:
        print(printable(f"There is no run in {located.workdir}."))


def _row(run: Listed, priced: bool) -> Row:
    shown = run.model_dump(include={"name", "state", "step", "loss", "owner"})
    shown |= {"cost": "" if run.cost is None else format_money(run.cost)} if priced else {}
    return shown | {"age": format_duration(run.age_seconds), "size": decimal(run.bytes)}


def status(
    run_file: RunFile = None,
    /,
    *,
    cluster: Cluster = "",
    assignments: Assignments = (),
    as_json: JsonFlag = False,
) -> None:
    """Show where a run stands."""
    with reached_run(run_file, cluster, assignments) as (located, connection, run_dir):
        state = with_members(connection, standing(connection, run_dir))
        state.node_hour_price = located.node_hour_price or state.node_hour_price
        enter_cost(state, spans_of(connection.files, state, connection.scheduler))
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


def logs(
    run_file: RunFile = None,
    /,
    *,
    cluster: Cluster = "",
    assignments: Assignments = (),
    stage: Annotated[str, Parameter(help="A stage, or controller. By default, the one that matters.")] = "",
    follow: Annotated[
        bool, Parameter(alias="-f", help="Keep printing until the stage or the run ends.")
    ] = False,
) -> None:
    """Print the log of a stage's latest job."""
    with reached_run(run_file, cluster, assignments) as (located, connection, run_dir):
        given = read_run_file(None if is_name(run_file) else run_file, assignments)[0].shown()
        stored = stored_state(connection.files, run_dir)
        redact = _redactor([given, stored.settings if stored else {}], located)
        for line in stage_log(located, connection, run_dir, stage, follow, redact):
            print(printable(line), flush=follow)


def _redactor(settings: list[dict[str, Any]], cluster: ClusterSettings) -> Redactor:
    """Build a redactor for the secrets that the run file names, and those that the run was started with."""
    places = {cluster.ngc_key}
    for each in settings:
        places |= {
            *each.get("secrets", {}).values(),
            each.get("train", {}).get("wandb", {}).get("api_key", ""),
        }
    redact = Redactor()
    for place in sorted(filter(None, places)):
        try:
            if place.startswith("block:"):
                use_prefect()
            redact.add(resolve_secret(place).get_secret_value())
        except Mistake:
            print(f"The secret {place} can't be read here, so it isn't redacted.", file=sys.stderr)
    return redact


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
        print_json({"runs": rows, "note": caveat(rows), "report": str(to.absolute())})
    else:
        print_rows(table_of(rows), new_console(stderr=False))
        if text := caveat(rows):
            print(f"\n{text}")
        print(f"\nThe curves are in {to}.", file=sys.stderr)


def cancel(run_file: RunFile = None, /, *, cluster: Cluster = "", assignments: Assignments = ()) -> None:
    """Stop a run, its controller and its jobs. Checkpoints and finished stages are kept."""
    with reached_run(run_file, cluster, assignments) as (located, connection, run_dir):
        stopped = cancel_run(located, connection, run_dir)
    print(f"Cancelled job {', '.join(stopped)}." if stopped else "The run has no live job.")
