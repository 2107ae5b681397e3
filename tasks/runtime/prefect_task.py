"""A stage as a Prefect task. The ledger keeps the retry budget, so Prefect's own `retries` are left at 0."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from typing import Any, cast

from prefect import Task
from prefect.cache_policies import NO_CACHE
from prefect.context import TaskRunContext
from prefect.futures import PrefectFuture

from tasks.prefect.internals import was_waited_for
from tasks.prefect.logs import log_errors_once
from tasks.runtime.run import Run
from tasks.runtime.watcher import Detached

log_errors_once()
# Records on the cluster are the cache.
_OPTIONS: dict[str, Any] = {"retries": 0, "cache_policy": NO_CACHE, "persist_result": False}


class StageTask(Task[Any, Any]):
    """Tells its run of what is submitted, so that the run stays open for it."""

    def submit(self, *args: Any, **kwargs: Any) -> Any:
        future = super().submit(*args, **kwargs)
        _keep_open(args, kwargs, [future])
        return future

    def map(self, *args: Any, **kwargs: Any) -> Any:
        futures = super().map(*args, **kwargs)
        _keep_open(args, kwargs, futures)
        return futures

    def with_options(self, **options: Any) -> "StageTask":
        task = super().with_options(**options)
        # Prefect makes a plain Task, whatever it was called on.
        task.__class__, task.task_key = StageTask, self.task_key
        return task  # type: ignore[return-value]


def _keep_open(args: tuple[Any, ...], kwargs: dict[str, Any], futures: list[Any]) -> None:
    run = args[0] if args else kwargs["run"]
    run = getattr(run, "value", run)  # It may be `unmapped`.
    run.calls += [lambda each=each: _join(each) for each in futures if isinstance(each, PrefectFuture)]


def _join(future: PrefectFuture[Any]) -> None:
    """Wait for it, and raise a failure that the flow never waited for, or the flow would count as done."""
    if not was_waited_for(future):
        with suppress(Detached):
            future.wait()
            if future.state.is_failed():
                future.result()


def stage_task(body: Callable[..., Any], call: Callable[..., Any], named_by: str) -> Task[Any, Any]:
    """A task with the body's name, help and arguments, which takes a run in place of the context."""

    @wraps(body)
    def function(run: Run, *args: Any, **kwargs: Any) -> Any:
        return call(run, *args, **kwargs)

    def run_name(parameters: dict[str, Any]) -> str:
        # Not as text, which would be taken for a template, since a name may hold braces.
        return f"{parameters.get(named_by, body.__name__)} {parameters['run'].settings.name}"

    first, *rest = (signature := inspect.signature(body)).parameters.values()
    with_run = signature.replace(parameters=[first.replace(name="run", annotation=Run), *rest])
    function.__signature__ = with_run  # type: ignore[attr-defined]
    return StageTask(function, task_run_name=cast(Any, run_name), **_OPTIONS)


def as_task(name: str, run_name: str, call: Callable[[], Any]) -> Any:
    """Call a step that has no open run, such as creating the cluster, as a task unless it is in one."""
    if TaskRunContext.get():
        return call()
    task = Task(call, name=name, task_run_name=lambda: f"{name} {run_name}", **_OPTIONS)
    # Prefect tells tasks apart by their function, which here has no name.
    task.task_key = f"pretrain-flows-{name}"
    return task()
