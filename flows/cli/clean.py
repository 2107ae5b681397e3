"""`pretrain-flows clean`."""

import sys
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter
from rich.filesize import decimal

from flows.cli.common import Cluster, JsonFlag, reached_run
from flows.cli.output import print_json
from jobs.contract.errors import Mistake
from tasks.reporting.console import new_console, print_rows
from tasks.reporting.summary import Row
from tasks.runs.cleaning import Removable, removable, remove, space_taken
from tasks.runs.stored import last_account

_MOST_SHOWN = 20


def clean(
    name: Annotated[Path | None, Parameter(name="NAME", help="A run. By default, the whole workdir.")] = None,
    /,
    *,
    cluster: Cluster = "",
    dry_run: Annotated[bool, Parameter(help="Only show it.")] = False,
    yes: Annotated[bool, Parameter(help="Don't ask first.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Show what takes the space, and remove what no run needs."""
    with reached_run(name, cluster, ()) as (located, connection, run_dir):
        workdir, only = located.workdir, run_dir.rpartition("/")[2] if name else ""
        if only:
            last_account(connection, run_dir)
        taken, doomed = space_taken(connection.files, workdir, only), removable(connection, workdir, only)
        _show(workdir, taken, doomed, as_json)
        removed: list[Removable] = []
        if doomed and not dry_run and (yes or _is_confirmed()):
            # A run may have started while the question waited.
            still = {each.path for each in (doomed if yes else removable(connection, workdir, only))}
            remove(connection.files, removed := [each for each in doomed if each.path in still])
            print(f"Removed {decimal(sum(each.bytes for each in removed))}.", file=sys.stderr)
    if as_json:
        listed = [each.model_dump() for each in doomed]
        print_json({"bytes": taken, "removable": listed, "removed": [each.path for each in removed]})


def _show(workdir: str, taken: dict[str, int], doomed: list[Removable], as_json: bool) -> None:
    console = new_console(stderr=as_json)
    sizes: list[Row] = [
        {"takes space": path.removeprefix(f"{workdir}/"), "size": decimal(size)}
        for path, size in taken.items()
    ]
    spare: list[Row] = [
        {
            "safe to remove": each.path.removeprefix(f"{workdir}/"),
            "size": decimal(each.bytes),
            "why": each.why,
        }
        for each in doomed
    ]
    for rows in filter(None, (sizes[:_MOST_SHOWN], spare)):
        print_rows(rows, console)
        console.print()
    total = decimal(sum(each.bytes for each in doomed))
    console.print(
        f"{total} of {decimal(sum(taken.values()))} can go." if doomed else "Nothing is safe to remove."
    )


def _is_confirmed() -> bool:
    if not sys.stdin.isatty():
        raise Mistake("Nothing was removed: there is no terminal to ask on. Add --yes, or --dry-run.")
    print("Remove it? [y/N] ", end="", file=sys.stderr, flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")
