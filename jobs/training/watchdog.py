"""Has a hung rank say where it stands, and ends its job from the inside when no flow is watching."""

import faulthandler
import os
import signal
import threading
import time
from types import TracebackType

from jobs.contract.events import emit
from jobs.contract.placement import Placement
from jobs.contract.settings import format_duration
from jobs.contract.train_settings import TrainSettings
from jobs.training import whereabouts

_HEAD_START_SECONDS = 60
"""For a flow that is watching, which sees a hang only at its next poll."""


class Watchdog:
    def __init__(self, settings: TrainSettings, leads: bool, rank: int | None = None) -> None:
        """`rank` is given where every rank has a watchdog, so that one that says nothing stands out."""
        self._settings, self._leads, self._rank = settings, leads, rank
        self._ended = threading.Event()
        self._watching = ("starting", time.monotonic())

    def __enter__(self) -> "Watchdog":
        self.expect("starting")
        threading.Thread(target=self._watch, daemon=True).start()
        if self._rank is not None:
            # Apart, since reading the flight recorder of a hung GPU may hang as well.
            threading.Thread(target=self._tell_whereabouts, args=(self._rank,), daemon=True).start()
        return self

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        self._ended.set()
        signal.alarm(0)

    def expect(self, phase: str) -> None:
        """Start this phase's allowance, here and in the flow."""
        self.beat(phase)
        if self._leads:
            emit("phase", name=phase)

    def beat(self, phase: str = "stepping") -> None:
        self._watching = (phase, time.monotonic())
        # A hang that holds the interpreter's lock stops the thread as well, but not the kernel's timer.
        signal.alarm(min(int(self._limit(phase)) + _HEAD_START_SECONDS, 2**31 - 1))

    def _limit(self, phase: str) -> float:
        allowance = self._settings.allowance(phase)
        return allowance + min(allowance, _HEAD_START_SECONDS)

    def _tell_whereabouts(self, rank: int) -> None:
        """From half the allowance on, well before a flow ends the job, and again at each further quarter."""
        told = 0
        while not self._ended.wait(0.25):
            phase, since = self._watching
            quarters = int(4 * (time.monotonic() - since) / self._settings.allowance(phase))
            if quarters >= 2 and quarters != told:
                whereabouts.tell(rank)
                told = quarters
            elif quarters < 2 and told:
                whereabouts.withdraw(rank)
                told = 0

    def _watch(self) -> None:
        while not self._ended.wait(0.5):
            phase, since = self._watching
            if (silent := time.monotonic() - since) > self._limit(phase):
                message = f"{Placement().node} was stuck for {format_duration(silent)} while {phase}."
                emit("failure", passing=True, cause="hang", message=message, node=Placement().node)
                faulthandler.dump_traceback(2)
                os._exit(os.EX_TEMPFAIL)
