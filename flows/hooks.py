"""What the flows give Prefect to call: a run's name, and what Cancel does."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any
from uuid import UUID

from prefect.blocks.core import Block
from prefect.client.orchestration import get_client
from prefect.client.schemas.filters import FlowRunFilter
from prefect.context import FlowRunContext
from prefect.logging.loggers import flow_run_logger
from prefect.runtime import flow_run as current_flow_run
from prefect.states import Cancelled
from pydantic import TypeAdapter

from blocks.base_block import synchronously
from blocks.cluster import Connection
from blocks.connecting import connected
from blocks.kinds import KINDS, load_cluster, parse_cluster
from blocks.parsing import parse_settings
from blocks.provision.provisioner import NotProvisioned
from blocks.registered import AnyCluster, saved_name
from blocks.settings import ClusterSettings
from flows.run_file import read_grid, read_pasted
from jobs.contract.data import DataSettings
from jobs.contract.errors import Mistake, PretrainError
from jobs.contract.failures import Cause
from tasks.provision.stage import locate
from tasks.reporting.prefect_display import PrefectDisplay
from tasks.reporting.report import displaying
from tasks.runs.control import cancel_run
from tasks.settings import RunSettings

_PLACE, _OWNER = "pretrain-flows.place", "pretrain-flows.flow-run"


def cluster_of(
    settings: RunSettings, cluster: ClusterSettings | None, flow_run: Any = None
) -> ClusterSettings:
    """A deployment's form starts on the saved mock, so there a run file that names a cluster wins over it."""
    flow_run = flow_run or getattr(FlowRunContext.get(), "flow_run", None)
    is_preset = cluster and cluster.simulated and saved_name(cluster) == "mock"
    if is_preset and flow_run and flow_run.deployment_id and settings.cluster != "mock":
        cluster = None
    return (cluster or load_cluster(settings.cluster)).relative_to(Path.cwd())


def named_after_run() -> str:
    return _settings(current_flow_run.parameters).name


def cancel_jobs(flow: Any, flow_run: Any, state: Any) -> None:
    cancel_if_asked(flow_run, lambda: _settings(flow_run.parameters))


def cancel_if_asked(flow_run: Any, read_settings: Callable[[], RunSettings], title: str = "") -> None:
    """Prefect calls hooks in another process than the flow's, so this works from the flow run alone."""
    if not someone_cancelled(flow_run):
        return
    try:
        name, named = remembered(flow_run) or _from_parameters(flow_run, read_settings())
        with connected(cluster := locate(named)) as connection:
            cancel_flow_run(flow_run, cluster, connection, name, title)
    except NotProvisioned:
        flow_run_logger(flow_run).info("Cancelled before its cluster was up, so there is no job to stop.")
    except (PretrainError, ValueError, RuntimeError) as error:
        flow_run_logger(flow_run).error(
            "No job was cancelled. `pretrain-flows cancel` tries again.\n%s", error
        )


def remember_for_cancel(name: str, cluster: ClusterSettings) -> None:
    """Label the flow run with its run and cluster, since the files that name them may move or change."""
    if flow_run_id := current_flow_run.id:
        # The jobs' variables are no help in reaching them, and needn't be on Prefect's server.
        keys = cluster.model_dump(
            mode="json", exclude_unset=True, include=set(KINDS[cluster.kind].model_fields) - {"env"}
        )
        place = json.dumps([name, keys | {"kind": cluster.kind, "workdir": cluster.workdir}])
        with get_client(sync_client=True) as client:
            client.update_flow_run_labels(UUID(flow_run_id), {_PLACE: place, _OWNER: flow_run_id})


def remembered(flow_run: Any) -> tuple[str, ClusterSettings] | None:
    with get_client(sync_client=True) as client:
        labels = client.read_flow_run(flow_run.id).labels or {}
    # A subflow starts with its parent's labels.
    if labels.get(_OWNER) != str(flow_run.id):
        return None
    name, keys = json.loads(str(labels[_PLACE]))
    return name, parse_cluster(keys, "the flow run's label")


def _from_parameters(flow_run: Any, settings: RunSettings) -> tuple[str, ClusterSettings]:
    return settings.name, cluster_of(settings, stored_cluster(flow_run.parameters), flow_run)


def cancel_flow_run(
    flow_run: Any, cluster: ClusterSettings, connection: Connection, name: str, title: str = ""
) -> None:
    """Stop the run's jobs, and leave the flow run's log, tasks and artifacts saying so."""
    try:
        with displaying(PrefectDisplay(name, title, flow_run.id)):
            stopped = cancel_run(cluster, connection, f"{cluster.workdir}/{name}")
    except Mistake as error:
        if error.cause != Cause.NO_RUN:
            raise
        stopped = []
    jobs = f"Cancelled job {', '.join(stopped)}." if stopped else "Cancelled, with no job to stop."
    flow_run_logger(flow_run).info("%s Checkpoints and finished stages are kept, and Retry carries on.", jobs)
    _mark_tasks_cancelled(flow_run)


def _mark_tasks_cancelled(flow_run: Any) -> None:
    """Prefect has them as crashed, or as running if the flow had to be killed."""
    own = FlowRunFilter.model_validate({"id": {"any_": [flow_run.id]}})
    with get_client(sync_client=True) as client:
        for task_run in client.read_task_runs(flow_run_filter=own):
            if task_run.state and (task_run.state.is_crashed() or not task_run.state.is_final()):
                client.set_task_run_state(
                    task_run.id, Cancelled(message="The run was cancelled."), force=True
                )


def someone_cancelled(flow_run: Any) -> bool:
    """A runner that shuts down calls the hook too, but only a person's Cancel reaches the server first."""
    with get_client(sync_client=True) as client:
        history = sorted(client.read_flow_run_states(flow_run.id), key=lambda state: state.timestamp)
    return [state for state in history if not state.is_final()][-1].is_cancelling()


def stored_cluster(parameters: dict[str, Any]) -> ClusterSettings | None:
    """The cluster among a flow run's parameters, where a saved block is only a reference."""
    value = parameters.get("cluster")
    if not isinstance(value, dict):
        return value
    if "$ref" in value:
        return synchronously(Block.load_from_ref, value["$ref"])
    return TypeAdapter(AnyCluster).validate_python(value)


def _settings(parameters: dict[str, Any]) -> RunSettings:
    if "data" in parameters:
        return RunSettings.for_data(DataSettings.model_validate(parameters["data"]))
    return with_grid(parameters.get("settings") or {}, parameters.get("grid"))


def with_grid(settings: Any, grid: Any) -> RunSettings:
    """The sweep's form gives both as text, and a program as settings."""
    given = read_pasted(settings) if isinstance(settings, str) else RunSettings.model_validate(settings)
    if isinstance(grid, str):
        grid = grid.strip() and given.sweep.model_dump(exclude_unset=True) | {"vary": read_grid(grid)}
    if not grid:
        return given
    return parse_settings(RunSettings, given.model_dump(exclude_unset=True) | {"sweep": grid})
