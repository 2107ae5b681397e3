"""What the flow does for recovery while it follows a training job.

It records and reports each restart in place, lets the job end when it could grow or replace a straggler, and
reads the hang dumps of a job that hung.
"""

import math
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace

from blocks.cluster import Files
from jobs.contract.errors import PretrainError
from jobs.contract.events import Event
from jobs.contract.failures import Cause, Failure
from jobs.contract.hangs import HANG_FOLDER, HangDump, find_stopped
from jobs.contract.pace import may_replace_straggler
from jobs.contract.records import R
from jobs.contract.rounds import GROW_MARKER, Report, Restart, reports_folder
from jobs.contract.train import REPLACE_MARKER
from tasks.runtime.context import Context
from tasks.runtime.ledger import Ledger, read_whole
from tasks.runtime.work import Attempt, Outcome
from tasks.train.attempt_metrics import AttemptMetrics, RoundMetrics
from tasks.train.engines.base import TrainingPlan
from tasks.train.recovery.in_place import rounds_from
from tasks.train.recovery.spares import capable_nodes, has_spare, kept_off
from tasks.validate.plan import fold

_LOOK_SECONDS = 60


def enter_rounds(ctx: Context, ledger: Ledger, attempt: Attempt, metrics: AttemptMetrics) -> None:
    """Enter the rounds that the attempt's metrics don't have yet."""
    for found in rounds_from(ctx.run.files, attempt.job.folder, len(metrics.rounds)):
        if after := found.after:
            after.failure = replace(after.failure, message=ctx.report.redact(after.failure.message))
            for node, reason in after.excluded.items() if found.members else ():
                ledger.exclude(node, reason)
                ctx.report.event("node.excluded", node=node, reason=reason)
        step = found.snapshot.step if found.snapshot else 0
        entered = RoundMetrics(
            began=found.began, nodes=len(found.members), spares=found.spares, snapshot=step, after=after
        )
        metrics.rounds.append(entered)
        if after and found.members:
            _tell(ctx, attempt, after, entered, step or max(metrics.saved, metrics.resumed))


def _tell(ctx: Context, attempt: Attempt, restart: Restart, entered: RoundMetrics, step: int) -> None:
    cause, without = str(restart.failure.cause), f" without {fold(restart.replaced)}" * bool(restart.replaced)
    source = f"the snapshot of step {entered.snapshot:,}" if entered.snapshot else "its last checkpoint"
    what = restart.failure.message.partition("\n")[0]
    text = (
        f"{what} Job {attempt.job.id} restarts in place{without}, "
        f"on {entered.nodes} nodes, from {source}. Spares left: {entered.spares}."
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
        nodes, suspected = capable_nodes(self._run, self._plan), kept_off(self._ledger, self._earlier)
        self._seen_out |= {node.name for node in nodes if node.state in ("down", "drained")}
        shunned = set(suspected) - self._seen_out
        return sum(node.state == "idle" and node.name not in shunned for node in nodes)


class Replacement:
    """Reports the straggler that a job names, and lets the job end once a spare can take its place."""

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


def explain_hang(
    ctx: Context, attempt: Attempt, metrics: AttemptMetrics, hang: Failure, ranks_a_node: int
) -> Failure:
    """Add to a hang where its ranks' dumps are, and the rank that stopped if the dumps single one out."""
    files, folder = ctx.run.files, f"{attempt.job.folder}/{HANG_FOLDER}"
    dumps = sorted(_records_in(files, folder, HangDump), key=lambda dump: dump.rank)
    if metrics.rounds and not metrics.rounds[-1].nodes:
        # The agents have judged it, and only they know which nodes trained.
        ended = reports_folder(attempt.job.folder, len(metrics.rounds) - 2)
        if in_reports := any(each.hang_dumps for each in _records_in(files, ended, Report)):
            folder = ended
        stacks = f"\nEach rank's stack is in {folder}." if in_reports or dumps else ""
        return replace(hang, message=hang.message + stacks)
    if (stopped := find_stopped(dumps, hang.nodes, ranks_a_node)) is None:
        return hang
    # A watchdog's own words name its node, which may only have been waiting.
    what = "hung." if hang.seen_on else hang.message
    message = f"{what} {ctx.report.redact(stopped.account)}\nEach rank's stack is in {folder}."
    return replace(hang, message=message, culprit=stopped.node)


def _records_in(files: Files, folder: str, kind: type[R]) -> list[R]:
    paths = [f"{folder}/{name}" for name in files.list(folder) if name.endswith(".json")]
    return list(read_whole(files, paths, kind).values())
