"""`pretrain-flows logs`."""

import sys
from typing import Annotated, Any

from cyclopts import Parameter

from blocks.secrets import resolve_secret
from blocks.settings import ClusterSettings
from flows.cli.common import Assignments, Cluster, RunFile, is_name, reached_run
from flows.cli.local_prefect import use_prefect
from flows.run_file import read_run_file
from jobs.contract.errors import Mistake
from tasks.reporting.console import printable
from tasks.reporting.redaction import Redactor
from tasks.runs.log_view import stage_log
from tasks.runs.stored import stored_state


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
    """For the secrets that the run file names, and those that the run was started with."""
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
