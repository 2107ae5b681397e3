"""Tells the flow of a script's steps and saves, from its log and its folder."""

import math
import os
import re
import time
from contextlib import suppress
from pathlib import Path

from jobs.contract.atomic import write_atomically
from jobs.contract.events import emit
from jobs.contract.script import SCRIPT_FOLDER, Reading
from jobs.contract.train import Checkpoint, TrainJob
from jobs.train.recovery.watchdog import Watchdog

_SECONDS_BETWEEN_LOOKS = 2


class Follower:
    """On the first node. `standing` lasts over the attempts."""

    def __init__(self, job: TrainJob, watchdog: Watchdog) -> None:
        self._job, self._watchdog = job, watchdog
        self._path = Path(job.folder, "train", "script.json")
        stored = Checkpoint.if_whole(
            self._path.read_bytes() if self._path.exists() else None, str(self._path)
        )
        self._fresh = Checkpoint(path="", id="", step=0, engine="script", identity=job.identity)
        self._entries = self._look()
        self.standing = stored if stored and self._entries else self._fresh
        self._last: tuple[int, float] | None = None
        self._looked = self._beaten = 0.0
        self.is_finite = True

    def take(self, reading: Reading | None) -> None:
        """None is any other line, which shows life only until the first step."""
        if reading and reading.validation_loss is not None and math.isfinite(reading.validation_loss):
            step = reading.step or self.standing.step
            emit("validation", step=step, loss=reading.validation_loss)
            self.standing.validation_loss = reading.validation_loss
        if reading and reading.loss is not None and reading.step > (self._last[0] if self._last else 0):
            self._step(reading.step, reading.total, reading.loss)
        elif (reading or not self._last) and time.monotonic() - self._beaten > _SECONDS_BETWEEN_LOOKS:
            self._beaten = time.monotonic()
            self._watchdog.expect("stepping" if self._last else "starting")

    def keep_up(self, at_once: bool = False) -> None:
        """A change in the script's folder is taken for a save, and so for progress and a sign of life."""
        if not (self._last and (at_once or time.monotonic() - self._looked > _SECONDS_BETWEEN_LOOKS)):
            return
        self._looked, before, self._entries = time.monotonic(), self._entries, self._look()
        if changed := [name for name, when in self._entries.items() if before.get(name) != when]:
            named = [int(found[1]) for name in changed if (found := re.search(r"[-_](\d+)(\.\w+)?$", name))]
            emit(
                "checkpoint",
                step=max((step for step in named if step <= self._last[0]), default=self._last[0]),
            )
            # It trains on meanwhile, for all that is known.
            self._watchdog.expect("saving", pauses=False)
        write_atomically(self._path, self.standing.encode())

    def _step(self, step: int, total: int, loss: float) -> None:
        now, settings = time.monotonic(), self._job.settings
        if self._last is None:
            emit("resumed", step=min(step - 1, self.standing.step))
            # What came before its first line can't be told from its start-up.
            self._watchdog.resumed(step - 1)
        # The flow turns seconds into tokens a second, by the recipe's sizes.
        knows_sizes = settings.global_batch_size and settings.model.model_dump()["context"]
        timed = (
            {"seconds": (now - self._last[1]) / (step - self._last[0])} if self._last and knows_sizes else {}
        )
        self._last, self.is_finite = (step, now), math.isfinite(loss)
        self._watchdog.beat()
        self._watchdog.stepped(step)
        if self.is_finite:
            validated = self.standing.validation_loss
            self.standing.advance(step, loss)
            self.standing.validation_loss = validated
            emit(
                "step",
                step=step,
                total=total or settings.max_steps or None,
                loss=loss,
                time=time.time(),
                **timed,
            )

    def _look(self) -> dict[str, float]:
        found = {}
        for entry in os.scandir(Path(self._job.folder, SCRIPT_FOLDER)):
            with suppress(FileNotFoundError):
                found[entry.name] = entry.stat().st_mtime
        return found
