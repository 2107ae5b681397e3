"""Between attempts: find the node at fault, keep off it, and decide how many nodes go on."""

import time
from collections.abc import Sequence
from contextlib import suppress

from blocks.cluster import Node
from jobs.contract.errors import Mistake
from jobs.contract.failures import Cause, Failure
from jobs.contract.fingerprints import fingerprint
from jobs.contract.validation import Health
from tasks.runtime.context import Context
from tasks.runtime.ledger import Ledger
from tasks.runtime.work import Attempt, Outcome
from tasks.train.engines.base import TrainingPlan
from tasks.train.plan import on_fewer_nodes
from tasks.train.recovery import blame
from tasks.train.recovery.spares import Suspects, capable_nodes, enter_switches, free_nodes
from tasks.validate.examination import check_nodes
from tasks.validate.plan import fold

_RECHECK_SECONDS = 600


def heal(
    ctx: Context, ledger: Ledger, plan: TrainingPlan, health: Health | None, outcomes: Sequence[Outcome]
) -> tuple[TrainingPlan, list[str]]:
    """The plan for the next attempt, and the nodes that it must avoid. Waits while too few are healthy."""
    if health and health.nodes:
        _take_in(ctx, ledger, health)
    _, last, outcome = ledger.head()
    failure = outcome.failure if outcome else None
    fault = failure if failure and failure.kind == "fault" else None
    if last:
        _look_back(ctx, ledger, plan, last, fault, outcomes)
    excluded = ledger.excluded()
    suspects = Suspects.of(ctx.run, ledger, outcomes, excluded)
    if not (excluded or plan.settings.min_nodes or any(suspects) or plan.settings.spares):
        return plan, []
    waiting = _Waiting(ctx, ledger)
    while True:
        nodes = capable_nodes(ctx.run, plan)
        # A scheduler refuses to exclude a node that it doesn't know.
        avoided = [node.name for node in nodes if node.name in excluded]
        healthy = [node for node in nodes if node.state in ("idle", "busy") and node.name not in excluded]
        suspected = suspects.to_avoid(healthy, plan, fault)
        if last and not outcome:
            return plan, avoided + suspected
        if smaller := _with_fewer(plan, [n for n in healthy if n.name not in suspected], fault):
            ctx.report.note(f"With no spare node, training goes on with {smaller.nodes} of {plan.nodes}.")
            return smaller.with_settings(spares=0), avoided + suspected
        # Only a lack that exclusions cause is waited out here. The scheduler knows best about any other.
        if not (avoided and len(healthy) < plan.nodes <= len(nodes)):
            suspected = suspected[: max(0, len(healthy) - plan.nodes)]
            if fault and not fault.cause.is_blameless and suspected:
                ctx.report.note(f"Spares stand in for {fold(suspected)}.")
            free = [node for node in free_nodes(healthy, fault) if node.name not in suspected]
            return _with_spares(ctx, plan, len(free) - plan.nodes) if nodes else plan, avoided + suspected
        waiting.wait(nodes, f"waiting for {plan.nodes} healthy nodes: there are {len(healthy)}")
        excluded = ledger.excluded()


def _look_back(
    ctx: Context,
    ledger: Ledger,
    plan: TrainingPlan,
    last: Attempt,
    fault: Failure | None,
    outcomes: Sequence[Outcome],
) -> None:
    if fault:
        _investigate(ctx, ledger, last, fault, outcomes)
    elif last.queued_as and (before := ledger.attempt(last.number - 1)):
        at_limit = Failure.of(Cause.TIMED_OUT, "reached its time limit.")
        _investigate(ctx, ledger, before, at_limit, outcomes)
    if fault and fault.cause == Cause.GROWN:
        idle = {node.name for node in capable_nodes(ctx.run, plan) if node.state == "idle"}
        _check_again(ctx, ledger, sorted(idle & ledger.excluded().keys()), f"{last.job.folder}/recheck")


def _with_spares(ctx: Context, plan: TrainingPlan, left_over: int) -> TrainingPlan:
    """Training never waits for a standby node."""
    if (spares := max(0, left_over)) >= plan.settings.spares or getattr(
        ctx.run.cluster, "autoscaling", False
    ):
        return plan
    ctx.report.note(f"The job has {spares} of its {plan.settings.spares} spares, as no more nodes are free.")
    return plan.with_settings(spares=spares)


def _take_in(ctx: Context, ledger: Ledger, health: Health) -> None:
    """Enter what the validate stage found, once: what is learnt later must outrank it."""
    marker = f"{ledger.folder}/validated-{fingerprint(health)}"
    if ctx.run.files.stat(marker):
        return
    before = ledger.excluded()
    now = health.still_excluded(before) | health.avoid
    for node, reason in now.items():
        ledger.exclude(node, reason)
        if node not in before:
            ctx.report.event("node.excluded", node=node, reason=reason)
    for node in before.keys() - now.keys():
        ledger.readmit(node)
    enter_switches(ctx.run, ledger, health)
    ctx.run.files.write(marker, b"")


def _investigate(
    ctx: Context, ledger: Ledger, attempt: Attempt, fault: Failure, outcomes: Sequence[Outcome]
) -> None:
    marker = f"{attempt.job.folder}/investigated"
    if ctx.run.files.stat(marker):
        return
    findings, excluded = [], {}
    # A straggler has been measured, so checks would add nothing.
    is_explained = fault.cause.is_blameless or fault.cause is Cause.STRAGGLER
    if not is_explained and fault.nodes and not fault.skips_under:
        likeliest = _worth_long_checks(fault, outcomes, ledger)
        health = check_nodes(ctx, fault.nodes, f"{attempt.job.folder}/check", likeliest)
        excluded = health.avoid
        for node, reason in excluded.items():
            ledger.exclude(node, reason)
            ctx.report.event("node.excluded", node=node, reason=reason)
            findings.append(f"{node} is excluded: {health.nodes[node].reason}")
        if health.switches:
            enter_switches(ctx.run, ledger, health)
            findings += [
                f"{each.title(name)} is at fault: {each.reason}." for name, each in health.switches.items()
            ]
        if not (findings or fault.culprit):
            findings = [f"The checks find no node to blame. {health.cause}".strip()]
    if fault.culprit and fault.culprit not in excluded and not fault.cause.is_blameless:
        ctx.report.event("node.excluded", node=fault.culprit, reason=fault.message)
        findings.append(f"{fault.culprit} is suspected, and is avoided while there are spares.")
    for finding in findings:
        ctx.report.note(finding)
    if ctx.run.files.create(marker, b""):
        body = "\n".join([f"Job {attempt.job.id} {fault.message}", *findings])
        ctx.run.notify(f"{ctx.settings.name} restarts ({fault.cause})", body)


def _worth_long_checks(fault: Failure, outcomes: Sequence[Outcome], ledger: Ledger) -> list[str]:
    # The next attempt tells sooner than they would whether an unknown error is the user's.
    if fault.unexplained:
        return []
    if fault.culprit:
        return [fault.culprit]
    return blame.in_every_failure(outcomes, ledger.excluded(), time.time())[0] or list(fault.nodes)


def _with_fewer(plan: TrainingPlan, healthy: list[Node], fault: Failure | None) -> TrainingPlan | None:
    """The largest smaller plan that `min_nodes` and the engine allow, if there are too few nodes."""
    least = plan.settings.min_nodes
    free = free_nodes(healthy, fault)
    count = len(free) if len(free) >= least else len(healthy)
    if least and count < plan.nodes:
        for nodes in range(count, least - 1, -1):
            with suppress(Mistake):
                return on_fewer_nodes(plan, nodes)
    return None


class _Waiting:
    """Checks excluded nodes again, when they come back into service and every so often."""

    def __init__(self, ctx: Context, ledger: Ledger) -> None:
        self._ctx, self._ledger = ctx, ledger
        self._checked: dict[str, float] | None = None

    def wait(self, nodes: list[Node], why: str) -> None:
        ctx, now, excluded = self._ctx, time.time(), self._ledger.excluded()
        idle = [node.name for node in nodes if node.state == "idle" and node.name in excluded]
        if self._checked is None:
            self._checked = dict.fromkeys(idle, now)
            text = f"Training is {why}. Excluded: {', '.join(excluded)}. train.min_nodes allows fewer."
            ctx.report.note(text)
            ctx.run.notify(f"{ctx.settings.name} waits for nodes", text)
        self._checked = {name: self._checked.get(name, 0) for name in idle}
        if due := [name for name, when in self._checked.items() if now - when > _RECHECK_SECONDS]:
            self._checked |= dict.fromkeys(due, now)
            _check_again(ctx, self._ledger, due, f"{self._ledger.folder}/recheck-{now:.0f}")
        ctx.report.progress(None, why)
        ctx.pause(ctx.run.cluster.poll_seconds[1])


def _check_again(ctx: Context, ledger: Ledger, nodes: list[str], folder: str) -> None:
    found = check_nodes(ctx, nodes, folder).nodes if nodes else {}
    for name in nodes:
        if name in found and found[name].verdict == "healthy":
            ledger.readmit(name)
            ctx.report.note(f"{name} passes its checks again, and may train.")
