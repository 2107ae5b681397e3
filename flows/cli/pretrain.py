"""The commands that run the pipeline: `pretrain`, `resume` and `sweep`."""

import json
import re
import shlex
import sys
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from blocks.connecting import connected
from blocks.mock.warm import warming
from blocks.settings import ClusterSettings
from flows.cli.common import (
    Assignments,
    Cluster,
    DetachFlag,
    DryRunFlag,
    JsonFlag,
    RunFile,
    is_name,
    named_run,
    whole_run,
)
from flows.cli.detached import is_to_watch, start_detached, watch
from flows.cli.local_prefect import configured_server, leave, use_prefect
from flows.cli.output import fail, print_json
from flows.cli.running import Conclusion, on_console, print_dry_run
from flows.pipeline import all_stages, check_offline, show_pipeline
from jobs.contract.errors import Cancelled, Mistake, PretrainError
from tasks.provision.stage import locate, wanted
from tasks.reporting.console import new_console, print_rows, print_summary
from tasks.reporting.state import RunState
from tasks.runs.comparison_table import caveat, table_of
from tasks.runs.opening import admitted
from tasks.runtime.run import Run
from tasks.settings import RunSettings
from tasks.train.preflight import will_start
from tasks.train.resolve import resolve


def pretrain(
    run_file: RunFile = None,
    /,
    *,
    cluster: Cluster = "",
    stages: Annotated[str, Parameter(help="The stages to run, such as download,tokenize.")] = "",
    assignments: Assignments = (),
    dry_run: DryRunFlag = False,
    detach: DetachFlag = False,
    as_json: JsonFlag = False,
) -> int:
    """Run the pipeline, or carry on where it stopped. If a controller has the run, watch it."""
    given = [*assignments, *([f"stages={stages}"] if stages else [])]
    arguments = _arguments(run_file, cluster, assignments)
    server = configured_server() if detach and not dry_run else {}
    with whole_run(run_file, cluster, given) as (settings, named):
        if settings.sweep.vary:
            arguments = _arguments(
                Path(settings.name), cluster or _cluster_beside(run_file, settings.cluster), ()
            )
        if dry_run:
            resolved = {"settings": settings.shown(), "cluster": named.model_dump(mode="json")}
            print_dry_run(lambda: show_pipeline(settings, named), resolved, as_json)
            return 0
        if "block:" in settings.model_dump_json() + named.model_dump_json() or (detach and settings.notify):
            use_prefect()
        if detach:
            return start_detached(settings, named, server, arguments, as_json)
        # An error is refused without waiting for Prefect, and the connection is kept for the flow.
        check_offline(settings, named)
        with ExitStack() as stack:
            if (located := _existing(named)) and is_to_watch(
                stack.enter_context(connected(located)), located, settings
            ):
                return watch(located, settings.name, arguments, as_json)
            if not wanted(named):
                run = stack.enter_context(admitted(settings, named, all_stages()))
                if _will_train_on_this_machine(run):
                    stack.enter_context(warming())
            conclusion = Conclusion(partial(_conclude, settings, arguments, as_json))
            return conclusion.of(lambda: _call_flow(settings, named))


def _will_train_on_this_machine(run: Run) -> bool:
    is_plain_mock = run.cluster.simulated and not (run.cluster.python or run.cluster.env)
    is_ours = run.settings.train.engine == "torch" and not run.resources("train").gpus_per_node
    with suppress(PretrainError):
        return is_plain_mock and is_ours and run.selected("train") and will_start(run, resolve(run))
    return False


def _existing(cluster: ClusterSettings) -> ClusterSettings | None:
    """None for one that is yet to be created, or to come up: the flow says what is wrong with it."""
    if not wanted(cluster):
        return cluster
    with suppress(PretrainError), connected(located := locate(cluster)):
        return located
    return None


def _call_flow(settings: RunSettings, cluster: ClusterSettings) -> None:
    with on_console():
        from flows.pretrain import flow_for

        flow_for(settings, cluster)


def _conclude(
    settings: RunSettings, arguments: str, as_json: bool, state: RunState | None, error: BaseException | None
) -> int:
    state = state or RunState(name=settings.name)
    if isinstance(error, PretrainError):
        state.status = "cancelled" if isinstance(error, Cancelled) else "failed"
        state.error = state.error or str(error)
    elif isinstance(error, Exception):
        raise error
    elif error:
        state.error = _parting_words(state, arguments)
        if state.status == "done" and settings.teardown:
            state.status = "failed"
            state.error = (
                "The teardown was stopped, so the cluster may cost money. Run `pretrain-flows teardown`."
            )
    if as_json:
        print_json(state.summary())
    print_summary(state, new_console(stderr=as_json))
    if state.runs:
        print_rows(table_of(state.runs), new_console(stderr=as_json))
    if text := caveat(state.runs):
        print(f"\n{text}", file=sys.stderr)
    code = 0 if state.status == "done" else fail(f"\n{state.error}")
    # The threads of a sweep's runs would go on following their jobs.
    return leave(code) if settings.sweep.vary and error and not isinstance(error, Exception) else code


def _parting_words(state: RunState, arguments: str) -> str:
    named = sys.argv[1:2] in (["pretrain"], ["resume"], ["sweep"])
    again = shlex.join(["pretrain-flows", *([] if named else ["pretrain"]), *sys.argv[1:]])
    if state.status == "cancelled":
        return f"The flow and the mock's jobs were stopped. To carry on:\n  {again}"
    return (
        "The flow was stopped. Any job that it had submitted keeps running.\n"
        f"  To attach:  {again}\n  To cancel:  pretrain-flows cancel {arguments}".rstrip()
    )


def _cluster_beside(run_file: Path | None, cluster: str) -> str:
    return str(path) if run_file and (path := run_file.parent / cluster).is_file() else cluster


def _arguments(run_file: Path | None, cluster: str, assignments: Sequence[str]) -> str:
    """What names this run to another command."""
    words = [str(run_file)] if run_file else []
    words += ["--cluster", cluster] if cluster else []
    return shlex.join([*words, *(word for assignment in assignments for word in ("--set", assignment))])


def resume(
    name: Annotated[Path, Parameter(name="NAME", help="The run's name.")],
    /,
    *,
    cluster: Cluster = "",
    assignments: Assignments = (),
    detach: DetachFlag = False,
    as_json: JsonFlag = False,
) -> int:
    """Carry on with a run, from the settings and files that its folder keeps."""
    return pretrain(name, cluster=cluster, assignments=assignments, detach=detach, as_json=as_json)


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
