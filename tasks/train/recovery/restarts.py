"""Following a job's restarts in place: enter each in the ledger, tell of it, and let a small job grow."""

import math
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from jobs.contract.errors import PretrainError
from jobs.contract.rounds import GROW_MARKER, Restart
from tasks.runtime.context import Context
from tasks.runtime.ledger import Ledger
from tasks.runtime.work import Attempt, Outcome
from tasks.train.attempt_metrics import AttemptMetrics, RoundMetrics
from tasks.train.engines.base import TrainingPlan
from tasks.train.recovery.in_place import rounds_from
from tasks.train.recovery.spares import capable_nodes, kept_off
from tasks.validate.plan import fold

_LOOK_SECONDS = 60


def enter_rounds(ctx: Context, ledger: Ledger, attempt: Attempt, story: AttemptMetrics) -> None:
    """Those that the story doesn't have yet."""
    for found in rounds_from(ctx.run.files, attempt.job.folder, len(story.rounds)):
        if after := found.after:
            after.failure = replace(after.failure, message=ctx.report.redact(after.failure.message))
            for node, reason in after.excluded.items() if found.members else ():
                ledger.exclude(node, reason)
                ctx.report.event("node.excluded", node=node, reason=reason)
        step = found.snapshot.step if found.snapshot else 0
        told = RoundMetrics(
            began=found.began, nodes=len(found.members), spares=found.spares, snapshot=step, after=after
        )
        story.rounds.append(told)
        if after and found.members:
            _tell(ctx, attempt, after, told, step or max(story.saved, story.resumed))


def _tell(ctx: Context, attempt: Attempt, restart: Restart, told: RoundMetrics, step: int) -> None:
    cause, without = str(restart.failure.cause), f" without {fold(restart.replaced)}" * bool(restart.replaced)
    source = f"the snapshot of step {told.snapshot:,}" if told.snapshot else "its last checkpoint"
    what = restart.failure.message.partition("\n")[0]
    text = (
        f"{what} Job {attempt.job.id} restarts in place{without}, "
        f"on {told.nodes} nodes, from {source}. Spares left: {told.spares}."
    )
    ctx.report.note(text)
    facts = {"job": attempt.job.id, "attempt": attempt.number, "step": step}
    ctx.report.event("training.restarted", cause=cause, in_place=True, **facts)
    ctx.run.notify(f"{ctx.settings.name} restarts ({cause})", text)


class Growth:
    """Lets a job that trains on too few nodes end at a checkpoint, once the next can have them all."""

    def __init__(
        self, ctx: Context, ledger: Ledger, plan: TrainingPlan, attempt: Attempt, earlier: Sequence[Outcome]
    ) -> None:
        self._run, self._ledger, self._plan, self._earlier = ctx.run, ledger, plan, earlier
        self._marker, self._looked = f"{attempt.job.folder}/{GROW_MARKER}", -math.inf
        self._seen_out: set[str] = set()

    def consider(self, nodes: int) -> None:
        """`nodes` is how many train now."""
        lacking = self._plan.settings.nodes - nodes
        seconds = min(_LOOK_SECONDS, 4 * self._run.cluster.poll_seconds[1])
        if nodes and lacking > 0 and time.monotonic() - self._looked > seconds:
            self._looked = time.monotonic()
            with suppress(PretrainError):
                if self._count_free() >= lacking:
                    self._run.files.write(self._marker, b"")

    def _count_free(self) -> int:
        """A node that has been out of service and is back has likely been repaired, and is checked again."""
        nodes, doubted = capable_nodes(self._run, self._plan), kept_off(self._ledger, self._earlier)
        self._seen_out |= {node.name for node in nodes if node.state in ("down", "drained")}
        shunned = set(doubted) - self._seen_out
        return sum(node.state == "idle" and node.name not in shunned for node in nodes)
