"""The watchdog, which has a hung rank take a hang dump and then ends it.

It tells a job that waits for a disk from one that hangs, at the same cost for a job of any size. On the
leading rank it also passes the phases on to the timekeeper.
"""

import faulthandler
import math
import os
import re
import signal
import threading
import time
import uuid
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from types import TracebackType

from jobs.contract.atomic import write_atomically
from jobs.contract.events import emit
from jobs.contract.failures import Cause, Failure
from jobs.contract.hangs import HANG_FOLDER
from jobs.contract.pace import hang_allowance
from jobs.contract.placement import ATTEMPT, FENCE, Placement
from jobs.contract.settings import format_duration
from jobs.contract.train_settings import TrainSettings
from jobs.train.metrics import Timekeeper
from jobs.train.recovery.hang_dumps import HangDumpWriter, main_stack, take_dump, time_collectives

_STEPS_REMEMBERED = 100
_HEAD_START_SECONDS = 60
"""For a flow that is watching, which sees a hang only at its next poll."""
_LOOK_SECONDS = 15
"""Between a stalled rank's dumps. It must have taken two when NCCL aborts it, 60 s after an error."""
_RANKS_A_QUARTER = 2048
"""Without agents, dumps go to the shared disk in turn. This many or more take a quarter of the allowance."""
_DISK_CODE = re.compile(
    r"/(batches|sequences|samples|dataloader|metrics|events|phase_edits)\.py:|/checkpoints/\w+\.py:"
)
"""What reads tokens or writes logs and checkpoints."""
_SLOW_DISK_SECONDS = 2
_MOST_PROBERS = 8


class Watchdog:
    def __init__(self, settings: TrainSettings, leads: bool, rank: int | None = None) -> None:
        """`rank` is given where every rank has a watchdog, so that one that says nothing stands out."""
        self._settings, self._leads, self._rank = settings, leads, rank
        self._ended = threading.Event()
        self._watching = ("starting", time.monotonic())
        self._timekeeper: Timekeeper | None = None
        self._step_seconds: deque[float] = deque(maxlen=_STEPS_REMEMBERED)
        self._measured = math.inf
        self._world_size = int(os.environ.get("WORLD_SIZE") or 1)

    def __enter__(self) -> "Watchdog":
        self.expect("starting")
        threading.Thread(target=self._watch, daemon=True).start()
        if self._rank is not None:
            time_collectives()
            # Apart, since reading the flight recorder of a hung GPU may hang as well.
            threading.Thread(target=self._keep_hang_dump, args=(self._rank,), daemon=True).start()
        return self

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        self._ended.set()
        signal.alarm(0)
        if self._timekeeper:
            self._timekeeper.enter("stepping")
            self._timekeeper.report()

    def expect(self, phase: str, pauses: bool = True) -> None:
        """Start this phase's allowance, here and in the flow. Unless it `pauses`, training goes on."""
        self.beat(phase)
        if self._leads:
            emit("phase", name=phase)
        if self._timekeeper and pauses:
            self._timekeeper.enter(phase)

    def beat(self, phase: str = "stepping") -> None:
        self._watching = (phase, time.monotonic())
        # A hang that holds the interpreter's lock stops the thread as well, but not the kernel's timer.
        signal.alarm(min(int(self._limit(phase)) + _HEAD_START_SECONDS, 2**31 - 1))

    def resumed(self, step: int) -> None:
        self._timekeeper = Timekeeper(step) if self._leads else None

    def stepped(self, step: int) -> None:
        if self._timekeeper:
            self._timekeeper.stepped(step)

    def snapshot_took(self, seconds: float) -> None:
        if self._timekeeper:
            self._timekeeper.add_snapshot(seconds)

    def step_took(self, seconds: float, gpus: bool) -> None:
        """Adapt the hang timeout to a step's time.

        Saves, validations and compiling must not be part of it.
        """
        if self._settings.hang_timeout == "auto":
            self._step_seconds.append(seconds)
            self._measured = hang_allowance(self._step_seconds, gpus)

    def _limit(self, phase: str) -> float:
        allowance = self._settings.allowance(phase)
        # Under an agent the job heals itself, and it is the flow that waits.
        return allowance if FENCE in os.environ else allowance + min(allowance, _HEAD_START_SECONDS)

    def _allowance(self, phase: str) -> float:
        is_measured = phase == "stepping" and self._measured < math.inf
        return min(self._measured if is_measured else math.inf, self._settings.allowance(phase))

    def _keep_hang_dump(self, rank: int) -> None:
        """Keep a dump up to date from half the allowance on at the latest, well before the job is ended."""
        dump, disk_wait = HangDumpWriter(rank), DiskWait(rank)
        delay = rank / max(self._world_size, _RANKS_A_QUARTER)
        told = shared = 0
        while not self._ended.wait(self._pause(longest=2)):
            phase, since = self._watching
            silent, quarter = time.monotonic() - since, self._allowance(phase) / 4
            looks = int(silent / (quarter if phase == "starting" else min(quarter, _LOOK_SECONDS)))
            if looks < 2:
                told = shared = 0
                dump.withdraw()
                disk_wait.update([])
            elif looks != told:
                told, stack = looks, main_stack()
                disk_wait.update(stack if self._may_end_early(phase) else [])
                dump.update(take_dump(rank, stack))
            if (quarters := int(silent / quarter - delay)) >= 2 and quarters != shared:
                shared = quarters
                dump.share()

    def _pause(self, longest: float) -> float:
        """A thread that wakes takes the interpreter's lock from training, so it wakes seldom."""
        return max(0.25, min(self._allowance("stepping") / 16, longest))

    def _may_end_early(self, phase: str) -> bool:
        return self._allowance(phase) < self._settings.allowance(phase)

    def _watch(self) -> None:
        """Every rank keeps the fixed limit. The measured one is kept by the few that probe the disk."""
        excused, probes = -math.inf, probes_disk(self._rank or 0, self._world_size)
        while not self._ended.wait(0.5 if probes else self._pause(longest=10)):
            watching = phase, since = self._watching
            if (silent := time.monotonic() - since) > self._limit(phase):
                self._give_up(phase, silent)
            allowance, waited = self._allowance(phase), time.monotonic() - max(since, excused)
            if probes and self._may_end_early(phase) and waited > allowance / 2:
                if is_disk_slow():
                    # Half the allowance is enough for a step that the disk held up to end.
                    excused = time.monotonic() - allowance / 2
                elif is_disk_awaited():
                    excused = time.monotonic()
                elif waited > allowance and watching == self._watching:
                    self._give_up(phase, silent)

    def _give_up(self, phase: str, silent: float) -> None:
        node = Placement().node
        message = f"{node} was stuck for {format_duration(silent)} while {phase}."
        faulthandler.dump_traceback(2)
        failure = replace(Failure.of(Cause.HANG, message), seen_on=node, seen_at=time.time())
        # It must end even if its log can't be written.
        with suppress(OSError):
            emit("failure", **failure.to_event())
        os._exit(os.EX_TEMPFAIL)


def probes_disk(rank: int, world_size: int) -> bool:
    """A few ranks probe for all. They are spread over the job, since the rank that hangs may be one."""
    return rank % math.ceil(world_size / _MOST_PROBERS) == 0


def is_disk_slow() -> bool:
    """Whether the shared disk is too slow, or too full, for a rank to say that it waits for a disk."""
    began = time.monotonic()
    try:
        write_atomically(probe := _markers() / f".probe-{uuid.uuid4().hex}", b"")
        probe.unlink()
    except (KeyError, OSError):
        return True
    return time.monotonic() - began > _SLOW_DISK_SECONDS


def is_disk_awaited() -> bool:
    """Whether some rank says that it waits for a disk."""
    try:
        # The first marker settles it, so the folder is never read to its end when there are many.
        with os.scandir(_markers()) as entries:
            return any(not entry.name.startswith(".") for entry in entries)
    except (KeyError, OSError):
        return True


class DiskWait:
    """A rank's marker on the shared disk, which exists while the rank waits for a disk."""

    def __init__(self, rank: int) -> None:
        self._name, self._is_marked = str(rank), False

    def update(self, stack: Sequence[str]) -> None:
        """Create or remove the marker, as the main thread's stack requires."""
        if (waits := any(map(_DISK_CODE.search, stack))) == self._is_marked:
            return
        with suppress(KeyError, OSError):
            marker = _markers() / self._name
            if waits:
                marker.parent.mkdir(parents=True, exist_ok=True)
                marker.touch()
            else:
                marker.unlink(missing_ok=True)
            self._is_marked = waits


def _markers() -> Path:
    """Each round has its own folder, since a rank that is killed leaves its marker behind."""
    return Path(os.environ[ATTEMPT], HANG_FOLDER, f"disk-{Placement().round}")
