"""One line of progress for a job, from its elements' states and `progress` events."""

import time
from collections.abc import Callable

from blocks.job import State, Status
from jobs.contract.events import Event
from jobs.contract.settings import format_duration


class JobProgress:
    def __init__(self, job_id: str, show: Callable[[float | None, str], None]) -> None:
        self._job_id = job_id
        self._show = show
        self._latest: dict[int, Event] = {}
        self._text = ""
        self._first: tuple[float, float, float] | None = None
        self._shown: tuple[float | None, str] | None = None

    def add(self, element: int, event: Event) -> None:
        self._latest[element] = event
        self._text = str(event.get("text", ""))

    def update(self, statuses: dict[int, Status]) -> None:
        line = self._measured(statuses) if self._latest else (None, self._queue_text(statuses))
        live = {status.state for status in statuses.values() if status.state.live}
        # Once the job runs only changes are shown, so that a stage's own progress isn't talked over.
        if live and (line != self._shown or live == {State.WAITING}):
            self._shown = line
            self._show(*line)

    def _queue_text(self, statuses: dict[int, Status]) -> str:
        states = [status.state for status in statuses.values()]
        if State.RUNNING not in states:
            reason = next((s.reason for s in statuses.values() if s.state is State.WAITING), "")
            return f"job {self._job_id} is waiting" + (f": {reason}" if reason else "")
        ended = sum(not state.live for state in states)
        return f"job {self._job_id} is running" + (f", {ended} of {len(states)} done" if ended else "")

    def _measured(self, statuses: dict[int, Status]) -> tuple[float | None, str]:
        shares = [1.0 if not s.state.live else self._share(element) for element, s in statuses.items()]
        fraction = sum(shares) / len(shares)
        done = sum(event.get("done", 0) for event in self._latest.values())
        unit = next(iter(self._latest.values())).get("unit", "")
        parts = [self._text] if self._text else []
        self._first = self._first or (time.monotonic(), done, fraction)
        began, done_then, fraction_then = self._first
        elapsed = time.monotonic() - began
        if unit == "bytes" and done > done_then:
            parts.append(f"{(done - done_then) / elapsed / 1e6:,.0f} MB/s")
        elif not parts:
            parts.append(f"{done:,} {unit}")
        if fraction > fraction_then and elapsed > 2:
            parts.append(f"{format_duration(elapsed * (1 - fraction) / (fraction - fraction_then))} left")
        return fraction or None, ", ".join(parts)

    def _share(self, element: int) -> float:
        event = self._latest.get(element, {})
        return min(1.0, event["done"] / event["total"]) if event.get("total") else 0.0
