"""`pretrain-flows sweep`."""

import json
import re
from collections.abc import Sequence
from typing import Annotated

from cyclopts import Parameter

from flows.cli.common import (
    Assignments,
    Cluster,
    DetachFlag,
    DryRunFlag,
    JsonFlag,
    RunFile,
    is_name,
    named_run,
)
from flows.cli.pretrain import pretrain
from jobs.contract.errors import Mistake

_VALUE = re.compile(r"""(?:\[[^][]*\]|\{[^{}]*\}|"[^"]*"|'[^']*'|[^,])+""")
"""A comma in brackets or quotes is a part of it."""


def sweep(
    run_file: RunFile = None,
    /,
    *,
    vary: Annotated[Sequence[str], Parameter(help="key=a,b,c. With several, every combination is run.")] = (),
    at_once: Annotated[int, Parameter(help="The most runs that are under way at once. By default, 2.")] = 0,
    cluster: Cluster = "",
    assignments: Assignments = (),
    dry_run: DryRunFlag = False,
    detach: DetachFlag = False,
    as_json: JsonFlag = False,
) -> int:
    """Run the pipeline for each combination of some settings' values. Run it again to attach or carry on."""
    given = [*assignments, *([f"sweep.at_once={at_once}"] if at_once else [])]
    given += [f"sweep.vary={json.dumps(_grid(vary))}"] if vary else []
    if not (vary or is_name(run_file) or named_run(run_file, cluster, given)[0].sweep.vary):
        raise Mistake("A sweep needs values to try, such as --vary train.optimizer.lr=3e-4,6e-4.")
    return pretrain(
        run_file, cluster=cluster, assignments=given, dry_run=dry_run, detach=detach, as_json=as_json
    )


def _grid(vary: Sequence[str]) -> dict[str, list[str]]:
    grid: dict[str, list[str]] = {}
    for each in vary:
        key, _, values = each.partition("=")
        if not (key.strip() and (found := _VALUE.findall(values))):
            raise Mistake(f'--vary takes key=a,b,c, such as train.optimizer.lr=3e-4,6e-4, not "{each}".')
        grid.setdefault(key.strip(), []).extend(found)
    return grid
