"""The `validate` flow. `python -m flows.validate` is the command of the same name."""

if __name__ == "__main__":
    # Ahead of the imports, so that a bad setting is refused before Prefect has loaded.
    from flows.cli import main

    main("validate")

from typing import Any

from prefect import flow
from prefect.runtime import flow_run as current_flow_run

from blocks.registered import AnyCluster
from flows.hooks import cancel_if_asked, cluster_of
from jobs.contract.validation import Health
from tasks.reporting.notify import send_notification
from tasks.runs.opening import new_report
from tasks.validate.standalone import ValidationRun, run_validation


def _settings(parameters: dict[str, Any]) -> ValidationRun:
    return ValidationRun.model_validate(parameters.get("settings") or {})


def _run_name() -> str:
    return _settings(current_flow_run.parameters).name


def _cancel_jobs(flow: Any, flow_run: Any, state: Any) -> None:
    cancel_if_asked(flow_run, _settings(flow_run.parameters).as_run())


def _tell_of_crash(flow: Any, flow_run: Any, state: Any) -> None:
    """Nobody watches a scheduled run, and a killed one can't speak for itself."""
    settings = _settings(flow_run.parameters)
    if settings.notify and flow_run.deployment_id:
        report = new_report(settings.as_run())
        send_notification(settings.notify, f"{settings.name}: crashed", state.message or "", report)


@flow(
    name="validate",
    flow_run_name=_run_name,
    on_cancellation=[_cancel_jobs],
    on_crashed=[_tell_of_crash],
    persist_result=False,
)
def validate(cluster: AnyCluster | None = None, settings: ValidationRun = ValidationRun()) -> Health:  # noqa: B008
    """Test each node's GPUs and network, and name the bad ones. The run fails if the test itself does.

    Args:
        cluster: Where the jobs run. Without one, the mock in ./runs.
        settings: Which nodes, which checks, and whom to tell.
    """
    return run_validation(settings, cluster_of(settings.as_run(), cluster))
