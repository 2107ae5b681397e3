"""Noticing that the phases have been edited while the job trains."""

import os
import time
from contextlib import suppress
from pathlib import Path

from jobs.contract.atomic import write_atomically
from jobs.contract.errors import TransientError
from jobs.contract.failures import Cause
from jobs.contract.mixture import TOO_LATE, WantedPhases, first_difference
from jobs.contract.placement import ATTEMPT
from jobs.contract.train import TrainJob

_SECONDS_APART = 1.0


class PhaseWatch:
    """For the leading rank. The job stops where the phases part, and the next has the new ones."""

    def __init__(self, job: TrainJob, first_step: int) -> None:
        self._job, self._first_step, self._path = job, first_step, WantedPhases.path(job.folder)
        self._looked, self._content = -_SECONDS_APART, b""
        self._last_step: int | None = None

    def must_stop(self, step: int) -> bool:
        """Whether edited phases require the job to stop once this step is done."""
        if self._job.phases and (
            step == self._last_step or time.monotonic() - self._looked >= _SECONDS_APART
        ):
            self._looked = time.monotonic()
            # A disk's hiccup mustn't end training. The flow waits for the answer.
            with suppress(OSError, KeyError):
                self._look(step)
        return step == self._last_step

    def _look(self, step: int) -> None:
        content = Path(self._path).read_bytes()
        if content != self._content and (wanted := WantedPhases.if_whole(content, self._path)):
            self._last_step = first_difference(self._job.phases, wanted.phases, self._first_step)
            is_late = self._last_step is not None and self._last_step < step
            write_atomically(Path(wanted.answer_path(os.environ[ATTEMPT])), TOO_LATE if is_late else b"")
            self._content = content


def rephased(step: int) -> TransientError:
    return TransientError(
        f"It stopped at step {step}, to go on with the edited train.phases.", Cause.REPHASED
    )
