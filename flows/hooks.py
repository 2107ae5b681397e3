"""What the flows give Prefect to call: a run's name, and what Cancel does."""

from pathlib import Path
from typing import Any

from prefect.blocks.core import Block
from prefect.client.orchestration import get_client
from prefect.runtime import flow_run as current_flow_run
from pydantic import TypeAdapter

from blocks.connecting import connected
from blocks.kinds import load_cluster
from blocks.registered import AnyCluster
from blocks.settings import ClusterSettings
from jobs.contract.data import DataSettings
from tasks.provision.stage import locate
from tasks.runs.control import cancel_run
from tasks.settings import RunSettings


def cluster_of(settings: RunSettings, cluster: ClusterSettings | None) -> ClusterSettings:
    return (cluster or load_cluster(settings.cluster)).relative_to(Path.cwd())


def named_after_run() -> str:
    return _settings(current_flow_run.parameters).name


def cancel_jobs(flow: Any, flow_run: Any, state: Any) -> None:
    cancel_if_asked(flow_run, _settings(flow_run.parameters))


def cancel_if_asked(flow_run: Any, settings: RunSettings) -> None:
    """Prefect calls hooks in another process than the flow's, so this works from the parameters alone."""
    if someone_cancelled(flow_run):
        cluster = locate(cluster_of(settings, _stored_cluster(flow_run.parameters)))
        with connected(cluster) as connection:
            cancel_run(cluster, connection, f"{cluster.workdir}/{settings.name}")


def someone_cancelled(flow_run: Any) -> bool:
    """A runner that shuts down calls the hook too, but only a person's Cancel reaches the server first."""
    with get_client(sync_client=True) as client:
        history = sorted(client.read_flow_run_states(flow_run.id), key=lambda state: state.timestamp)
    return [state for state in history if not state.is_final()][-1].is_cancelling()


def _stored_cluster(parameters: dict[str, Any]) -> ClusterSettings | None:
    """The cluster among a flow run's parameters, where a saved block is only a reference."""
    value = parameters.get("cluster")
    if not isinstance(value, dict):
        return value
    if "$ref" in value:
        block: Any = Block.load_from_ref(value["$ref"], _sync=True)  # type: ignore[call-arg]
        return block
    return TypeAdapter(AnyCluster).validate_python(value)


def _settings(parameters: dict[str, Any]) -> RunSettings:
    if "data" in parameters:
        return RunSettings.for_data(DataSettings.model_validate(parameters["data"]))
    return with_grid(parameters.get("settings") or {}, parameters.get("grid"))


def with_grid(settings: Any, grid: Any) -> RunSettings:
    given = RunSettings.model_validate(settings)
    return (
        RunSettings.model_validate(given.model_dump(exclude_unset=True) | {"sweep": grid}) if grid else given
    )
