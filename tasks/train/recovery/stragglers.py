"""Telling of the straggler that a job names, and letting the job end once a spare can take its place."""

import math
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress

from jobs.contract.errors import PretrainError
from jobs.contract.events import Event
from jobs.contract.failures import Cause
from jobs.contract.pace import may_replace_straggler
from jobs.contract.rounds import Restart
from jobs.contract.train import REPLACE_MARKER
from tasks.runtime.context import Context
from tasks.runtime.ledger import Ledger
from tasks.runtime.work import Attempt, Outcome
from tasks.train.engines.base import TrainingPlan
from tasks.train.recovery.spares import has_spare

_LOOK_SECONDS = 60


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

    def consider(self, restarts: Iterable[Restart]) -> None:
        """`restarts` are this job's."""
        if not (self._pays and self._plan.settings.replace_stragglers):
            return
        if time.monotonic() - self._looked < _LOOK_SECONDS:
            return
        self._looked, run = time.monotonic(), self._ctx.run
        ended = [
            each.ended for each in self._earlier if each.failure and each.failure.cause == Cause.STRAGGLER
        ]
        earlier = (restart for each in self._earlier for restart in each.restarts)
        ended += [restart.seen_at for restart in earlier if restart.cause == Cause.STRAGGLER]
        ended += [restart.noticed for restart in restarts if restart.failure.cause == Cause.STRAGGLER]
        if may_replace_straggler(ended, time.time()):
            with suppress(PretrainError):
                if has_spare(run, self._ledger, self._plan, self._earlier):
                    run.files.write(self._marker, b"")
