"""What our flows add to Prefect's: parameters that are safe to store, and endings that say what happened."""

import re
from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec, TypeVar, cast

from prefect import Flow, states
from prefect.client.orchestration import get_client
from prefect.client.schemas.objects import StateType
from prefect.context import FlowRunContext
from prefect.exceptions import Abort, ParameterTypeError
from prefect.runtime import flow_run as current_flow_run

from blocks.registered import check_saved
from jobs.contract.data import shown_address
from jobs.contract.errors import Cancelled, Mistake
from tasks.prefect.logs import log_errors_once

P = ParamSpec("P")
T = TypeVar("T")

log_errors_once()


class OwnFlow(Flow[P, T]):
    def serialize_parameters(self, parameters: dict[str, Any]) -> dict[str, Any]:
        """What Prefect stores and shows, which must not hold an address's password or signature."""
        return dict(_redacted(super().serialize_parameters(parameters)))

    def validate_parameters(self, parameters: dict[str, Any]) -> dict[str, Any]:
        """Prefect would say only that it failed to resolve a block's reference."""
        # Prefect calls nothing else of a flow's before it asks to run.
        self._honour_early_cancel()
        try:
            return super().validate_parameters(parameters)
        except ParameterTypeError:
            if isinstance(cluster := parameters.get("cluster"), dict) and "$ref" in cluster:
                check_saved(cluster["$ref"])
            raise

    def _honour_early_cancel(self) -> None:
        """A runner misses a Cancel that comes while it starts the flow's process, and calls no hook."""
        if FlowRunContext.get() or not (flow_run_id := current_flow_run.id):
            return
        with get_client(sync_client=True) as client:
            history = sorted(client.read_flow_run_states(flow_run_id), key=lambda state: state.timestamp)
            if [state.type for state in history[-2:]] != [StateType.PENDING, StateType.CANCELLING]:
                return
            flow_run = client.read_flow_run(flow_run_id)
            for hook in self.on_cancellation_hooks:
                hook(self, flow_run, history[-1])
            client.set_flow_run_state(flow_run_id, states.Cancelled(message="Cancelled before it began."))
        raise Abort("It was cancelled before it began.")


def _redacted(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _redacted(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_redacted(item) for item in value]
    if isinstance(value, str):
        # A pasted run file has its addresses inside.
        return re.sub(r"https?://\S+", lambda address: shown_address(address[0]), shown_address(value))
    return value


def own_flow(name: str, **options: Any) -> Callable[[Callable[P, T]], Flow[P, T]]:
    def decorate(body: Callable[P, T]) -> Flow[P, T]:
        @wraps(body)
        def function(*args: P.args, **kwargs: P.kwargs) -> T:
            try:
                return body(*args, **kwargs)
            except Cancelled as error:
                if not _own_context():
                    raise
                # Prefect raises a state's error to whoever called the flow.
                return cast(T, states.Cancelled(message=str(error), data=error))

        return OwnFlow(function, name=name, persist_result=False, **options)

    return decorate


def ending(result: T, message: str, name: str = "Completed", alarming: bool = False) -> T:
    """What a flow returns, for a state with this name and message. Its caller gets the `result`.

    An `alarming` one is a failure where a deployment ran it: nobody then gets the result, and only
    a failure is red in the list of runs.
    """
    if not (context := _own_context()):
        return result
    if alarming and context.flow_run and context.flow_run.deployment_id:
        return cast(T, states.Failed(name=name, message=message, data=Mistake(message)))
    return cast(T, states.Completed(name=name, message=message or None, data=result))


def _own_context() -> FlowRunContext | None:
    """None where the flow's function was called bare, as `flow.fn`."""
    context = FlowRunContext.get()
    return context if context and isinstance(context.flow, OwnFlow) else None
