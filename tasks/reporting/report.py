"""How stages tell people what is happening, whoever is looking. Nothing is decided from it."""

import sys
import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any

from jobs.contract.errors import Cancelled
from jobs.contract.settings import format_duration
from tasks.reporting.facts import Fact, Section
from tasks.reporting.redaction import Redactor
from tasks.reporting.state import RunState, StageState, StageStatus
from tasks.reporting.views import Page, View


class Display:
    """A place where people look: the console, Prefect, the run folder. Each takes what suits it."""

    def changed(self, state: RunState) -> None:
        """The run or one of its stages has a new status."""

    def ended(self, state: RunState, error: BaseException | None) -> None:
        """The pipeline is over, though Prefect may not have been told yet."""

    def heartbeat(self, state: RunState) -> None:
        """The flow is alive."""

    def progress(self, stage: str, fraction: float | None, text: str) -> None: ...

    def note(self, stage: str, text: str) -> None: ...

    def warn(self, stage: str, text: str) -> None:
        """A note that must not be overlooked."""
        self.note(stage, text)

    def failed(self, stage: str, text: str) -> None: ...

    def log(self, stage: str, line: str) -> None:
        """A line that a job printed."""

    def show(self, title: str, text: str) -> None:
        """A script, manifest or config, in a dry run."""

    def publish(self, stage: str, view: View) -> None: ...

    def withdraw_views(self, stage: str) -> None:
        """What the stage has published so far no longer holds."""

    def page(self, stage: str, page: Page) -> None:
        """The run's report has been written."""

    def event(self, stage: str, name: str, facts: dict[str, Any]) -> None:
        """Something that a program may want to act on."""

    def asset(self, stage: str, path: str, facts: dict[str, Any], made: bool) -> None:
        """A result of the stage, which it has `made` or found."""

    def waiting_to_retry(self, stage: str, text: str, retries: int, seconds: float) -> None: ...

    def retrying(self, stage: str) -> None: ...


_ambient: ContextVar[tuple[Display, ...]] = ContextVar("displays", default=())


@contextmanager
def displaying(display: Display) -> Iterator[None]:
    """Let every run that is opened meanwhile use this display, since a flow's parameters can't carry one."""
    token = _ambient.set((*_ambient.get(), display))
    try:
        yield
    finally:
        _ambient.reset(token)


@contextmanager
def displaying_only(display: Display) -> Iterator[None]:
    token = _ambient.set((display,))
    try:
        yield
    finally:
        _ambient.reset(token)


def in_flow() -> bool:
    """Whether a Prefect flow or task is calling, without the seconds that importing Prefect takes."""
    context = sys.modules.get("prefect.context")
    return context is not None and bool(context.FlowRunContext.get() or context.TaskRunContext.get())


@dataclass(frozen=True)
class Report:
    """A run's, or with `of` one stage's. Any thread may call it."""

    state: RunState
    displays: list[Display] = field(default_factory=lambda: list(_ambient.get()))
    stage: str = ""
    redact: Redactor = field(default_factory=Redactor)
    shows_job_output: bool = True
    _lock: threading.RLock = field(default_factory=threading.RLock)
    _calls: Counter[str] = field(default_factory=Counter)

    def of(self, stage: str) -> "Report":
        return replace(self, stage=stage)

    def silent(self) -> "Report":
        return Report(RunState(name=self.state.name), [], self.stage, self.redact)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Time a call of the stage, which is then done if it ran a job, and cached if it found records."""
        began = time.monotonic()
        with self._changing() as state:
            state.status = "running"
            self._calls[self.stage] += 1
        ending: StageStatus | None = None
        try:
            yield
            ending = "done" if state.jobs else "cached" if state.ledgers else "skipped"
        except Exception as error:
            ending = "cancelled" if isinstance(error, Cancelled) else "failed"
            self._tell("failed", self.redact(str(error)))
            raise
        finally:
            with self._changing():
                self._calls[self.stage] -= 1
                state.seconds = round(state.seconds + time.monotonic() - began, 2)
                last = state.status == "running" and not self._calls[self.stage]
                if ending and (last or ending in ("failed", "cancelled")):
                    state.status = ending

    def mark(self, status: StageStatus) -> None:
        """Set the status of a stage that does its work without a job, or has none to do."""
        with self._changing() as state:
            state.status = status

    def ledger(self, folder: str, jobs: Sequence[str] = ()) -> None:
        """The stage's work is entered in this ledger, and has taken these jobs so far."""
        with self._changing(tell=bool(jobs)) as state:
            state.ledgers += [] if folder in state.ledgers else [folder]
            state.attempts = max(state.attempts, len(jobs))
            state.jobs = list(dict.fromkeys([*state.jobs, *jobs]))

    def outputs(self, values: dict[str, Any]) -> None:
        with self._changing(tell=False) as state:
            state.outputs.update(values)

    def of_step(self, step: int) -> None:
        """The stage's results belong to this step of training."""
        with self._changing(tell=False) as state:
            state.step = step

    def headline(self, key: str, text: str, label: str = "", section: Section = "outcome") -> None:
        """Add a fact to the run's summary, and to this `section` of its report.

        A later fact with the same `key` replaces it. People see the `label`, or the key if there is none.
        """
        fact = Fact(label=label or key.replace("_", " "), text=self.redact(text), section=section)
        with self._changing(tell=False) as state:
            state.facts[key] = fact

    def changed(self) -> None:
        with self._lock:
            for display in self.displays:
                display.changed(self.state)

    def heartbeat(self) -> None:
        with self._lock:
            for display in self.displays:
                display.heartbeat(self.state)

    def progress(self, fraction: float | None, text: str) -> None:
        self._tell("progress", fraction, self.redact(text))

    def note(self, text: str) -> None:
        self._tell("note", self.redact(text))

    def warn(self, text: str) -> None:
        self._tell("warn", self.redact(text))

    def log(self, line: str) -> None:
        if self.shows_job_output:
            self._tell("log", self.redact(line))

    def show(self, title: str, text: str) -> None:
        for display in self.displays:
            display.show(title, self.redact(text))

    def publish(self, view: View) -> None:
        shown = {name: self.redact.within(value) for name, value in view if name not in ("key", "kind")}
        self._tell("publish", view.model_copy(update=shown))

    def withdraw_views(self) -> None:
        self._tell("withdraw_views")

    def page(self, page: Page) -> None:
        self._tell("page", page)

    def event(self, name: str, **facts: Any) -> None:
        self._tell("event", name, self.redact.within(facts))

    def asset(self, path: str, **facts: Any) -> None:
        self._tell("asset", path, facts, bool(self.state.stages.get(self.stage, StageState()).jobs))

    @contextmanager
    def waiting_to_retry(self, why: str, used: int, retries: int, seconds: float) -> Iterator[None]:
        """`used` is 0 after a failure that costs none of the `retries`."""
        when = f" in {format_duration(seconds)}" if seconds >= 1 else ""
        text = f"{why} Trying again{when}" + (f" (retry {used} of {retries})." if used else ".")
        self.note(text)
        self._tell("waiting_to_retry", self.redact(text), retries, seconds)
        yield
        self._tell("retrying")

    @contextmanager
    def _changing(self, tell: bool = True) -> Iterator[StageState]:
        """The stage's state, or one to throw away for what has no row, such as building packages."""
        with self._lock:
            yield self.state.stages.get(self.stage, StageState())
            if tell:
                self.changed()

    def add_stage(self, name: str) -> None:
        """Give a row to a stage that wasn't planned."""
        with self._lock:
            self.state.stages.setdefault(name, StageState())

    def _tell(self, method: str, *arguments: Any) -> None:
        with self._lock:
            for display in self.displays:
                getattr(display, method)(self.stage, *arguments)
