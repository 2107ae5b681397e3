"""How stages tell people what is happening, whoever is looking."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from tasks.reporting.views import View
from tasks.runtime.state import RunState, StageState


class Display:
    """A place where people look: the console, Prefect, the run folder. Each takes what suits it."""

    def changed(self, state: RunState) -> None:
        """The run or one of its stages has a new status."""

    def progress(self, stage: str, fraction: float | None, text: str) -> None: ...

    def note(self, stage: str, text: str) -> None: ...

    def log(self, stage: str, line: str) -> None:
        """A line that a job printed."""

    def show(self, title: str, text: str) -> None:
        """A script, manifest or config, in a dry run."""

    def publish(self, stage: str, view: View) -> None: ...


asked_at: ContextVar[float] = ContextVar("asked_at", default=0.0)
"""When a person gave the command, which may be long before Prefect has started its flow."""
_ambient: ContextVar[tuple[Display, ...]] = ContextVar("displays", default=())


@contextmanager
def displaying(display: Display) -> Iterator[None]:
    """Let every run that is opened meanwhile use this display, without a flow parameter for it."""
    token = _ambient.set((*_ambient.get(), display))
    try:
        yield
    finally:
        _ambient.reset(token)


class Report:
    def __init__(self, state: RunState, displays: Sequence[Display] | None = None) -> None:
        self.state = state
        self.displays = list(_ambient.get() if displays is None else displays)
        self.began = asked_at.get() or time.time()
        self.stage = ""
        self.muted = False
        """Set while a stage that wasn't asked for looks up its outputs."""
        self._secrets: set[str] = set()
        self._last_note = ""

    @property
    def stage_state(self) -> StageState:
        """The current stage's, or one to throw away outside any stage."""
        return StageState() if self.muted else self.state.stages.get(self.stage, StageState())

    def changed(self) -> None:
        for display in self.displays:
            display.changed(self.state)

    def progress(self, fraction: float | None, text: str) -> None:
        for display in self._listeners():
            display.progress(self.stage, fraction, self.redact(text))

    def note(self, text: str) -> None:
        # Each element of an array may say the same thing.
        if text != self._last_note:
            self._last_note = text
            for display in self._listeners():
                display.note(self.stage, self.redact(text))

    def log(self, line: str) -> None:
        for display in self._listeners():
            display.log(self.stage, line)

    def show(self, title: str, text: str) -> None:
        for display in self._listeners():
            display.show(title, self.redact(text))

    def publish(self, view: View) -> None:
        view = view.model_copy(update={name: self._redacted(value) for name, value in view if name != "key"})
        for display in self._listeners():
            display.publish(self.stage, view)

    def headline(self, label: str, text: str) -> None:
        """A line under the table that ends the run."""
        self.stage_state.headlines[label] = self.redact(text)

    def hide(self, secret: str) -> None:
        self._secrets.add(secret)

    def redact(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, "[secret]")
        return text

    def _redacted(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self._redacted(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._redacted(item) for item in value]
        return self.redact(value) if isinstance(value, str) else value

    def _listeners(self) -> list[Display]:
        return [] if self.muted else self.displays
