"""`@stage`: what turns a plain function into a retryable, reported step of a run."""

import inspect
import math
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context
from dataclasses import dataclass
from functools import cached_property, partial
from types import NoneType
from typing import TYPE_CHECKING, Any, Concatenate, Generic, ParamSpec, TypeVar, cast, get_args

from blocks.parsing import parse_settings
from tasks.reporting.report import in_flow
from tasks.runtime.context import Context, NotDone, named_errors
from tasks.runtime.executor import ClusterExecutor, DryExecutor, LookUpExecutor
from tasks.runtime.job_code import check_extras
from tasks.runtime.retries import with_retries
from tasks.runtime.run import Run
from tasks.runtime.work import Packages
from tasks.settings import JobName, RunSettings

if TYPE_CHECKING:
    from prefect import Task

P = ParamSpec("P")
T = TypeVar("T")


@dataclass(frozen=True)
class Missing:
    """Stands for the result of a stage that wasn't asked for and hasn't been done."""

    stages: tuple[str, ...]


def context_of(run: Run, stage: str, exclusive: bool = True) -> Context:
    """A stage that wasn't asked for only looks its records up, and shows nothing."""
    selected = run.selected(stage)
    executor = DryExecutor() if run.dry else ClusterExecutor() if selected else LookUpExecutor()
    return Context(
        run, stage, (run.report if selected else run.report.silent()).of(stage), executor, exclusive
    )


@dataclass(frozen=True)
class Stage(Generic[P, T]):
    body: Callable[Concatenate[Context, P], T]
    """Is called again from the top after a transient failure."""
    check: Callable[[Run], None] = lambda run: None
    """Refuses what can't work, before any job."""
    checks_ahead: bool = False
    """The check is of what earlier stages will leave, so it is of no use once this one is called."""
    packages: Callable[[RunSettings], Packages] = lambda settings: Packages()
    outputs: tuple[str, ...] = ()
    """Those that a custom stage may name."""
    recall: bool = True
    """When it isn't asked for, later stages get its result from its records. Otherwise they get None."""
    exclusive: bool = True
    named_by: str = ""
    """The argument that names each call, for a stage that has no one name."""

    @property
    def name(self) -> str:
        return self.body.__name__

    def admit(self, run: Run, ahead: bool = True) -> None:
        """Check it, once, and add its packages to the run's."""
        if run.selected(self.name):
            with named_errors(run.report.of(self.name)):
                run.packages[self.name] = self.packages(run.settings)
                check_extras(run.cluster, run.packages[self.name].extras)
                if ahead or not self.checks_ahead:
                    run.once(("checked", self.body), lambda: self.check(run))

    @cached_property
    def task(self) -> "Task[Concatenate[Run, P], T]":
        """Made on first use, since Prefect takes seconds to import."""
        from tasks.runtime.prefect_task import stage_task

        return stage_task(self.body, self._call, self.named_by)

    def __call__(self, run: Run, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return (self.task if self._is_task(run) else self._call)(run, *args, **kwargs)

    def submit(self, run: Run, /, *args: Any) -> "Future[T]":
        """Start it beside the caller. An argument may be a future, or a list that holds some."""
        if self._is_task(run):
            return cast("Future[T]", self.task.submit(run, *args))  # type: ignore[call-overload]
        with_results = partial(copy_context().run, lambda: self._call(run, *map(_resolved, args)))
        pool = ThreadPoolExecutor(1)
        future = pool.submit(with_results)
        # A dry run shows its jobs in order.
        pool.shutdown(wait=run.dry)
        run.calls.append(future.exception)
        return future

    def _is_task(self, run: Run) -> bool:
        return in_flow() and run.selected(self.name) and not run.dry

    def _call(self, run: Run, /, *args: Any, **kwargs: Any) -> T:
        signature = inspect.signature(self.body)
        arguments = dict(list(signature.bind(None, *args, **kwargs).arguments.items())[1:])
        name = (
            parse_settings(JobName, {"name": arguments[self.named_by]}).name if self.named_by else self.name
        )
        ctx = context_of(run, name, self.exclusive)
        missing = {key: lacked for key, value in arguments.items() if (lacked := _lacked(value))}
        needed = any(NoneType not in get_args(signature.parameters[key].annotation) for key in missing)
        lacked = tuple(dict.fromkeys(stage for stages in missing.values() for stage in stages))
        call = partial(cast(Callable[..., T], self.body), ctx, **arguments | dict.fromkeys(missing))
        if not run.selected(ctx.stage):
            return cast(T, self._look_up(ctx, None if needed else call, lacked))
        run.report.add_stage(ctx.stage)
        run.calls.append((ended := threading.Event()).wait)
        try:
            with ctx.running():
                return self._run(ctx, None if needed else call, lacked)
        finally:
            ended.set()

    def _run(self, ctx: Context, call: Callable[[], T] | None, lacked: tuple[str, ...]) -> T:
        def checked() -> T:
            if call is None:
                raise NotDone
            self.admit(ctx.run, ahead=False)
            return call()

        try:
            return with_retries(checked, ctx.report, ctx.settings.retries, ctx.pause, math.inf)
        except NotDone as error:
            if lacked:
                error.args = (
                    f'it needs the output of {lacked[0]}, which run "{ctx.settings.name}" lacks for '
                    f"these settings.\nAdd {', '.join(lacked)} to the stages.",
                )
            raise

    def _look_up(self, ctx: Context, call: Callable[[], T] | None, lacked: tuple[str, ...]) -> Any:
        if not self.recall:
            return None
        try:
            if call and ctx.settings.reaches(ctx.stage):
                with named_errors(ctx.report):
                    return ctx.run.patiently(call)
        except NotDone:
            pass
        return Missing((*lacked, ctx.stage))


def _resolved(value: Any) -> Any:
    if isinstance(value, list):
        return [_resolved(item) for item in value]
    return value.result() if isinstance(value, Future) else value


def _lacked(value: Any) -> tuple[str, ...]:
    items = value if isinstance(value, list) else [value]
    return tuple(stage for item in items if isinstance(item, Missing) for stage in item.stages)


def stage(**declared: Any) -> Callable[[Callable[Concatenate[Context, P], T]], Stage[P, T]]:
    """Make a stage of a function that takes its context first. The options are `Stage`'s fields."""
    return lambda body: Stage(body, **declared)
