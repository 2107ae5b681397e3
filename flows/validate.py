"""The `validate` flow. `python -m flows.validate` is the command of the same name."""

if __name__ == "__main__":
    # Ahead of the imports, so that a bad setting is refused before Prefect has loaded.
    from flows.cli import main

    main("validate")

from contextlib import suppress
from typing import Any

from prefect.runtime import flow_run as current_flow_run

from blocks.registered import AnyCluster, saved_name
from flows.hooks import cancel_if_asked, cluster_of, remember_for_cancel, stored_cluster
from flows.own_flow import ending, own_flow
from flows.validation_run import ValidationRun, run_validation
from jobs.contract.validation import Health
from tasks.reporting.notify import send_notification
from tasks.runs.opening import new_report
from tasks.validate.views import headline


def _settings(parameters: dict[str, Any]) -> ValidationRun:
    settings = ValidationRun.model_validate(parameters.get("settings") or {})
    # A block that can't be loaded is the flow's to complain of.
    with suppress(ValueError, RuntimeError):
        return settings.of_cluster(saved_name(stored_cluster(parameters)))
    return settings


def _run_name() -> str:
    return _settings(current_flow_run.parameters).title


def _cancel_jobs(flow: Any, flow_run: Any, state: Any) -> None:
    settings = _settings(flow_run.parameters)
    cancel_if_asked(flow_run, settings.as_run, settings.title)


def _tell_of_crash(flow: Any, flow_run: Any, state: Any) -> None:
    """Nobody watches a scheduled run, and a killed one can't speak for itself."""
    settings = _settings(flow_run.parameters)
    if settings.notify and flow_run.deployment_id:
        report = new_report(settings.as_run())
        send_notification(settings.notify, f"{settings.title}: crashed", state.message or "", report)


@own_flow("validate", flow_run_name=_run_name, on_cancellation=[_cancel_jobs], on_crashed=[_tell_of_crash])
def validate(cluster: AnyCluster | None = None, settings: ValidationRun = ValidationRun()) -> Health:  # noqa: B008
    """Test each node's GPUs and network, and name the bad ones in the run's state.

    Args:
        cluster: Where the jobs run. Without one, the mock in ./runs.
        settings: Which nodes, which checks, and whom to tell.
    """
    own, chosen = settings.of_cluster(saved_name(cluster)), cluster_of(settings.as_run(), cluster)
    remember_for_cancel(own.as_run().name, chosen)
    health = run_validation(own, chosen, saved_name(cluster))
    if health.status == "fail":
        return ending(health, headline(health), "FoundFault", alarming=True)
    if health.out_of_service:
        return ending(health, headline(health), "NodesDown", alarming=True)
    return ending(health, headline(health))
