"""`@stage`: what turns a plain function into a retryable, reported step of a run."""

import inspect
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import NoneType
from typing import TYPE_CHECKING, Any, Concatenate, Generic, ParamSpec, TypeVar, cast, get_args, overload

from jobs.contract.errors import Cancelled, Mistake, PretrainError
from tasks.reporting.report import Report
from tasks.runtime.retrying import reconnecting, with_retries
from tasks.settings import STAGES

if TYPE_CHECKING:
    from tasks.runtime.run import Run

P = ParamSpec("P")
T = TypeVar("T")
Check = Callable[["Run"], None]


class NotDone(Exception):
    """A stage that wasn't asked for has work without a record."""


@dataclass(frozen=True)
class _Missing:
    """Stands for the result of a stage that wasn't asked for and hasn't been done."""

    stages: tuple[str, ...]


def is_missing(result: object) -> bool:
    return isinstance(result, _Missing)


@contextmanager
def named_errors(stage: str) -> Iterator[None]:
    """Put the stage's name in front of an error, unless it starts with a stage or a setting already."""
    try:
        yield
    except PretrainError as error:
        first_word = str(error).split(" ", 1)[0]
        if first_word.rstrip(":").partition(".")[0] not in (*STAGES, "data", "validation"):
            error.args = (f"{stage}: {error}",)
        raise


@contextmanager
def acting_as(report: Report, stage: str) -> Iterator[None]:
    """Time the stage and set its status: done if it ran a job, and cached if it only found records."""
    outer, report.stage = report.stage, stage
    state = report.stage_state
    began = time.monotonic()
    state.status = "running"
    report.changed()
    try:
        with named_errors(stage):
            yield
        if state.status == "running":
            state.status = "done" if state.jobs else "cached" if state.ledgers else "skipped"
    except Exception as error:
        state.status = "cancelled" if isinstance(error, Cancelled) else "failed"
        raise
    finally:
        state.seconds = round(state.seconds + time.monotonic() - began, 2)
        report.changed()
        report.stage = outer


class Stage(Generic[P, T]):
    def __init__(self, body: Callable[..., T], check: Check | None, recall: bool) -> None:
        self.name = body.__name__
        self.__doc__ = body.__doc__
        self._body = body
        self._check, self._recall = check, recall

    def check(self, run: "Run") -> None:
        """Refuse what can't work, before any job."""
        if self._check and run.selected(self.name):
            with named_errors(self.name):
                self._check(run)

    def __call__(self, run: "Run", /, *args: P.args, **kwargs: P.kwargs) -> T:
        arguments, missing = self._bind(run, args, kwargs)
        if not run.selected(self.name):
            return cast(T, self._look_up(run, arguments, missing))
        with acting_as(run.report, self.name):
            if missing:
                raise Mistake(
                    f'it needs the output of {missing[-1]}, which run "{run.settings.name}" lacks for '
                    f"these settings.\nAdd {', '.join(missing)} to the stages.",
                    "missing_input",
                )
            return with_retries(lambda: self._body(**arguments), run.report, run.settings.retries, run.pause)

    def _bind(self, run: "Run", args: Any, kwargs: Any) -> tuple[dict[str, Any], tuple[str, ...]]:
        """The arguments by name, and the stages whose results are needed but missing."""
        signature = inspect.signature(self._body)
        arguments = dict(signature.bind(run, *args, **kwargs).arguments)
        missing: set[str] = set()
        for name, value in arguments.items():
            if isinstance(value, _Missing):
                arguments[name] = None
                if NoneType not in get_args(signature.parameters[name].annotation):
                    missing.update(value.stages)
        return arguments, tuple(sorted(missing, key=STAGES.index))

    def _look_up(self, run: "Run", arguments: dict[str, Any], missing: tuple[str, ...]) -> T | _Missing:
        wanted_later = STAGES.index(self.name) < STAGES.index(run.settings.stages[-1])
        if missing or not (self._recall and wanted_later):
            return _Missing((*missing, self.name))
        report = run.report
        report.stage, report.muted = self.name, True
        try:
            with named_errors(self.name):
                return reconnecting(lambda: self._body(**arguments))
        except NotDone:
            return _Missing((self.name,))
        finally:
            report.stage, report.muted = "", False


@overload
def stage(body: Callable[Concatenate["Run", P], T], /) -> Stage[P, T]: ...
@overload
def stage(
    *, check: Check | None = None, recall: bool = True
) -> Callable[[Callable[Concatenate["Run", P], T]], Stage[P, T]]: ...
def stage(body: Any = None, /, *, check: Check | None = None, recall: bool = True) -> Any:
    """Make a stage, which is called again from the top after a passing fault.

    One that wasn't asked for is still called, to `recall` its outputs from their records for later stages.
    """
    return Stage(body, check, recall) if body else lambda function: Stage(function, check, recall)
