"""Telling of the straggler that a job names, and letting the job end once a spare can take its place."""

import math
import time
from collections.abc import Sequence
from contextlib import suppress

from jobs.contract.errors import PretrainError
from jobs.contract.events import Event
from jobs.contract.train import REPLACE_MARKER
from tasks.runtime.context import Context
from tasks.runtime.ledger import Ledger
from tasks.runtime.work import Attempt, Outcome
from tasks.train.engines.base import TrainingPlan
from tasks.train.spares import has_spare

_LOOK_SECONDS = 60
_MOST_REPLACED, _WITHIN_SECONDS = 2, 6 * 3600
"""With more than that, it is likely a rank's share of the work that is slow, on whichever node."""


class Replacement:
    def __init__(
        self, ctx: Context, ledger: Ledger, plan: TrainingPlan, attempt: Attempt, earlier: Sequence[Outcome]
    ) -> None:
        self._ctx, self._ledger, self._plan, self._earlier = ctx, ledger, plan, earlier
        self._marker = f"{attempt.job.folder}/{REPLACE_MARKER}"
        self._named: set[str] = set()
        self._pays, self._looked = False, -math.inf

    def take(self, event: Event) -> None:
        node, self._pays = event["node"], event["pays"]
        if node and node not in self._named:
            self._named.add(node)
            text = f"{node} is a straggler: rank {event['rank']} computes {event['ratio']:g} times as long."
            self._ctx.report.note(text)
            self._ctx.run.notify(f"{self._ctx.settings.name} has a straggler", text)

    def consider(self) -> None:
        if not (self._pays and self._plan.settings.replace_stragglers):
            return
        if time.monotonic() - self._looked < _LOOK_SECONDS:
            return
        self._looked, run = time.monotonic(), self._ctx.run
        recent = [each.failure for each in self._earlier if each.ended > time.time() - _WITHIN_SECONDS]
        if sum(bool(each and each.cause == "straggler") for each in recent) < _MOST_REPLACED:
            with suppress(PretrainError):
                if has_spare(run, self._ledger, self._plan, self._earlier):
                    run.files.write(self._marker, b"")
