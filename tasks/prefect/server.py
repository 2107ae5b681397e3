"""Telling a Prefect server that has gone from one that is slow, so that nothing waits for it."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextvars import copy_context
from typing import TypeVar

T = TypeVar("T")
_HEALTH_SECONDS = 5


def server_answers() -> bool:
    from prefect.client.orchestration import get_client
    from prefect.settings import PREFECT_CLIENT_MAX_RETRIES, temporary_settings

    with temporary_settings({PREFECT_CLIENT_MAX_RETRIES: 0}):
        return get_client({"timeout": _HEALTH_SECONDS}, sync_client=True).api_healthcheck() is None


def while_server_answers(call: Callable[[], T]) -> T:
    """Raises `ConnectionError` once it doesn't, where Prefect's client would keep trying for minutes."""
    result: Future[T] = Future()

    def work() -> None:
        try:
            result.set_result(call())
        except Exception as error:
            result.set_exception(error)

    threading.Thread(target=copy_context().run, args=(work,), daemon=True).start()
    while not wait([result], timeout=1).done:
        if not server_answers():
            raise ConnectionError("Prefect's server doesn't answer.")
    return result.result()
