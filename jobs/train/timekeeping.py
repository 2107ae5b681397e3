"""The leading rank's account of its time. Each event holds all of it, so a flow needs only the last."""

import time

from jobs.contract.events import emit
from jobs.contract.pace import RoundTiming
from jobs.contract.placement import Placement

_SECONDS_APART = 10


class Timekeeper:
    def __init__(self, resumed: int) -> None:
        now = time.time()
        self._stint = RoundTiming(round=Placement().round, resumed=resumed, step=resumed, ready=now, time=now)
        self._pause, self._told = "", now
        self.tell()

    def enter(self, phase: str) -> None:
        """After start-up, `starting` is a validation that compiles."""
        was_paused = self._count_pause()
        self._pause = {"saving": "saves", "validating": "validation", "starting": "validation"}.get(phase, "")
        if was_paused and not self._pause:
            self.tell()

    def stepped(self, step: int) -> None:
        stint = self._stint
        stint.step, stint.time, self._pause = step, time.time(), ""
        if is_first := not stint.first_step:
            stint.first_step, stint.first_seconds = step, stint.time - stint.ready - stint.saves
        if is_first or stint.time - self._told > _SECONDS_APART:
            self.tell()

    def add_snapshot(self, seconds: float) -> None:
        self._stint.saves += seconds

    def tell(self) -> None:
        self._told = time.time()
        emit("stint", **{name: max(0, round(value, 3)) for name, value in self._stint.model_dump().items()})

    def _count_pause(self) -> bool:
        if self._pause:
            stint, now = self._stint, time.time()
            setattr(stint, self._pause, getattr(stint, self._pause) + now - stint.time)
            stint.time = now
        return bool(self._pause)
