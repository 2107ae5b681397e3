"""`pretrain-flows pretrain`."""

import shlex
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from blocks.settings import ClusterSettings
from flows.cli.common import Assignments, Cluster, DryRunFlag, JsonFlag, RunFile, named_run
from flows.cli.local_prefect import use_prefect
from flows.cli.output import fail, print_json
from flows.cli.running import PrefectGone, on_console, print_dry_run
from flows.pipeline import STAGES, check_offline, show_pipeline
from jobs.contract.errors import Cancelled, PretrainError
from tasks.provision.stage import wanted
from tasks.reporting.console import new_console, print_summary
from tasks.reporting.state import RunState
from tasks.runs.opening import admitted
from tasks.settings import RunSettings


def pretrain(
    run_file: RunFile = None,
    /,
    *,
    cluster: Cluster = "",
    stages: Annotated[str, Parameter(help="The stages to run, such as download,tokenize.")] = "",
    assignments: Assignments = (),
    dry_run: DryRunFlag = False,
    as_json: JsonFlag = False,
) -> int:
    """Run the pipeline, or carry on where it stopped."""
    settings, named = named_run(run_file, cluster, [*assignments, *([f"stages={stages}"] if stages else [])])
    if dry_run:
        resolved = {"settings": settings.shown(), "cluster": named.model_dump(mode="json")}
        print_dry_run(lambda: show_pipeline(settings, named), resolved, as_json)
        return 0
    with _checked(settings, named):
        state = _run(settings, named, _arguments(run_file, cluster, assignments))
    if as_json:
        print_json(state.summary())
    print_summary(state, new_console(stderr=as_json))
    return 0 if state.status == "done" else fail(f"\n{state.error}")


@contextmanager
def _checked(settings: RunSettings, cluster: ClusterSettings) -> Iterator[None]:
    """Refuse a mistake without waiting for Prefect, and keep the connection for the flow."""
    if "block:" in settings.model_dump_json() + cluster.model_dump_json():
        use_prefect()
    check_offline(settings, cluster)
    if wanted(cluster):
        yield
        return
    with admitted(settings, cluster, STAGES):
        yield


def _run(settings: RunSettings, cluster: ClusterSettings, arguments: str) -> RunState:
    state = RunState(name=settings.name)
    try:
        with on_console() as console:
            from blocks.registered import as_block
            from flows.pretrain import pretrain as flow

            try:
                flow(as_block(cluster), settings)
            finally:
                state = console.state or state
    except PretrainError as error:
        if isinstance(error, PrefectGone) and state.status != "running" and not settings.teardown:
            return state  # Prefect only shows what happens, so the run stands as it ended.
        state.status = "cancelled" if isinstance(error, Cancelled) else "failed"
        state.error = state.error or str(error)
    except (KeyboardInterrupt, SystemExit):
        state.error = _parting_words(state, arguments)
        if state.status == "done" and settings.teardown:
            state.status = "failed"
            state.error = (
                "The teardown was stopped, so the cluster may cost money. Run `pretrain-flows teardown`."
            )
    return state


def _parting_words(state: RunState, arguments: str) -> str:
    again = shlex.join(
        ["pretrain-flows", *(["pretrain"] if sys.argv[1:2] != ["pretrain"] else []), *sys.argv[1:]]
    )
    if state.status == "cancelled":
        return f"The flow and the mock's jobs were stopped. To carry on:\n  {again}"
    return (
        "The flow was stopped. Any job that it had submitted keeps running.\n"
        f"  To attach:  {again}\n  To cancel:  pretrain-flows cancel {arguments}".rstrip()
    )


def _arguments(run_file: Path | None, cluster: str, assignments: Sequence[str]) -> str:
    """What names this run to another command."""
    words = [str(run_file)] if run_file else []
    words += ["--cluster", cluster] if cluster else []
    return shlex.join([*words, *(word for assignment in assignments for word in ("--set", assignment))])
