"""Correct what Prefect says of the runs that `serve` was following when it stopped."""

from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Any
from uuid import UUID

from prefect.client.orchestration import get_client
from prefect.client.schemas.filters import FlowRunFilter
from prefect.client.schemas.sorting import FlowRunSort
from prefect.states import Crashed

from blocks.registered import saved_name
from blocks.settings import ClusterSettings
from flows.hooks import remembered, someone_cancelled, stored_cluster
from tasks.runs.stored import stored_state

_RUNNERS_WORDS = "Runner is shutting down."
_SHUTDOWN = timedelta(minutes=1)


def mark_left_running(deployments: Sequence[UUID]) -> list[str]:
    """Prefect calls them cancelled or crashed, though their jobs go on. Returns what each now says."""
    ended = {"state": {"type": {"any_": ["CANCELLED", "CRASHED"]}}, "deployment_id": {"any_": deployments}}
    messages = []
    with get_client(sync_client=True) as client:
        wanted = FlowRunFilter.model_validate(ended)
        for flow_run in client.read_flow_runs(flow_run_filter=wanted, sort=FlowRunSort.END_TIME_DESC):
            if _ended_with_serve(flow_run) and (run := remembered(flow_run)) and not _is_cancelled(*run):
                messages.append(message := _advice(flow_run, *run))
                client.set_flow_run_state(
                    flow_run.id, Crashed(name="Unfollowed", message=message), force=True
                )
    return messages


def _ended_with_serve(flow_run: Any) -> bool:
    state = flow_run.state
    is_recent = datetime.now(UTC) - state.timestamp < _SHUTDOWN
    by_shutdown = state.name == "Crashed" or state.message == _RUNNERS_WORDS
    return is_recent and by_shutdown and not someone_cancelled(flow_run)


def _is_cancelled(name: str, cluster: ClusterSettings) -> bool:
    """Ctrl-C does stop the mock's jobs."""
    state = stored_state(cluster.connect().files, f"{cluster.workdir}/{name}") if cluster.simulated else None
    return bool(state and state.status == "cancelled")


def _advice(flow_run: Any, name: str, cluster: ClusterSettings) -> str:
    named = "CLUSTER"
    with suppress(ValueError, RuntimeError):
        if (picked := stored_cluster(flow_run.parameters)) and picked.kind == cluster.kind:
            named = f"{cluster.kind}-cluster/{block}" if (block := saved_name(picked)) else named
    return (
        f'`serve` was stopped, so no flow follows run "{name}". Its jobs were not cancelled. '
        "To carry on, start `serve` and choose Retry. "
        f"To stop the jobs, run `pretrain-flows cancel {name} --cluster {named}`."
    )
