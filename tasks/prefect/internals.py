"""The names that Prefect doesn't document, each behind a function that says what we need of it.

The imports are inside the functions, since each is slow and no process needs them all.
"""

from typing import TYPE_CHECKING, Any
from uuid import UUID

if TYPE_CHECKING:
    from prefect.futures import PrefectFuture
    from prefect.states import State
    from starlette.types import ASGIApp


def enter_state(state: "State[Any]") -> None:
    """Put the current task run, if there is one, in this state.

    Prefect's retries can't follow the ledger's budget or be cancelled, so ours borrow their states.
    """
    from prefect.context import TaskRunContext
    from prefect.task_engine import SyncTaskRunEngine

    if context := TaskRunContext.get():
        SyncTaskRunEngine(task=context.task, task_run=context.task_run).set_state(state)


def current_run_ids() -> tuple[UUID | None, UUID | None]:
    """The ids of the current task run and flow run."""
    from prefect.utilities.context import get_task_and_flow_run_ids

    return get_task_and_flow_run_ids()


def was_waited_for(future: "PrefectFuture[Any]") -> bool:
    return future._final_state is not None


def class_path(cls: type[Any]) -> str:
    from prefect.utilities.importtools import to_qualified_name

    return to_qualified_name(cls)


def class_at(path: str) -> Any:
    from prefect.utilities.importtools import from_qualified_name

    return from_qualified_name(path)


def form_values(sent: dict[str, Any]) -> dict[str, Any]:
    """The plain values of a form that the UI sent. Raises `ValueError` if they can't be read."""
    from prefect.utilities.schema_tools.hydration import HydrationContext, HydrationError, hydrate

    try:
        return hydrate(sent, HydrationContext(raise_on_error=True))
    except HydrationError as error:
        raise ValueError(str(error)) from error


def reload_settings() -> None:
    """Read the environment again. Prefect did when it was imported, and its threads use that result."""
    import prefect.context

    prefect.context.GLOBAL_SETTINGS_CONTEXT = prefect.context.root_settings_context()


def deliver_logs_and_events(timeout: float) -> None:
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogWorker

    APILogWorker.drain_all(timeout=timeout)
    EventsWorker.drain_all(timeout=timeout)


def server_app(with_ui: bool) -> "ASGIApp":
    from prefect.server.api.server import create_app

    return create_app(ephemeral=not with_ui, final=True)
