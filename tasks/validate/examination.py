"""Examine nodes, from a plan to a verdict for each, in a validation or after a training failure.

Nodes that were found busy, or that would be drained, are tested a second time before the verdict stands.
"""

import re
from collections.abc import Sequence
from dataclasses import replace

from jobs.contract.errors import Mistake
from jobs.contract.validation import Health, NodeHealth, Status, ValidationSettings
from tasks.runtime.context import Context
from tasks.validate.checks import Checks
from tasks.validate.network import add_sweep
from tasks.validate.node_checks import FOUND_BUSY, NodeFindings, check_each_node
from tasks.validate.pairing import Group
from tasks.validate.plan import ValidationPlan, plan_after_failure

_QUICK_DCGM_LEVEL = 2
_QUICK_START_WITHIN = 300
ENOUGH_TO_TELL = 4
"""With fewer nodes than this, a failure of them all says little of the rest of the cluster."""
_CORRUPTION = re.compile(r"answer|mismatch|ECC|\bmemory failed|memtest|faulty element|\bXID", re.IGNORECASE)
"""A second test that passes doesn't clear a node of these."""


def examine(ctx: Context, settings: ValidationSettings, plan: ValidationPlan, folder: str) -> Health:
    checks = Checks(ctx, folder, settings.start_within, tuple(plan.reopened))
    found = check_each_node(checks, settings, plan.nodes, plan.gpus)
    checks = replace(checks, reserved=_retest(checks, settings, plan, found))
    health = Health(simulated=ctx.run.cluster.simulated, folder=folder, notes=plan.notes + found.notes)
    health.nodes, health.cause = dict(found.nodes), found.cause
    if settings.nccl:
        add_sweep(checks, settings, plan, found, health)
    health.nodes = dict(sorted((health.nodes | plan.left_out).items()))
    health.status = _status(
        health, tested=found.diagnosed or any(p.result != "not_run" for p in health.pairs)
    )
    return health


def check_nodes(
    ctx: Context, nodes: Sequence[str], folder: str, suspects: Sequence[str] | None = None
) -> Health:
    """Check the nodes of a job that failed, once for each `folder`. Failures that all share blame nobody.

    All get the passive checks. If those find nothing, the `suspects`, by default all, get the long ones.
    """
    run = ctx.run
    if health := run.read(f"{folder}/health.json", Health):
        return health
    usual, suspects = run.settings.validation, nodes if suspects is None else suspects
    quick = usual.model_copy(
        update={
            "dcgm_level": min(usual.dcgm_level, _QUICK_DCGM_LEVEL),
            "start_within": min(usual.start_within, _QUICK_START_WITHIN),
            "group_size": 2,
            "round_robin": False,
            "drain": False,
        }
    )

    def examined(names: Sequence[str], settings: ValidationSettings, place: str) -> Health:
        partners = 2 if settings.nccl and len(names) < ENOUGH_TO_TELL else 0
        plan = run.create(f"{place}/plan.json", plan_after_failure(run, names, partners, settings.nccl))
        # These jobs take validation's resources, and aren't counted as tries of the caller's stage.
        found = examine(ctx.of("validate"), settings, plan, place)
        for node in found.nodes.values():
            node.suspect &= not found.cause
        return found

    passive = quick.model_copy(update=dict.fromkeys(("dcgm", "nccl", "compute"), False))
    health = examined(nodes, passive, f"{folder}/passive")
    testable = [name for name in suspects if name in health.nodes and health.nodes[name].verdict == "healthy"]
    if testable and not health.avoid:
        health = examined(testable, quick, folder)
    return run.create(f"{folder}/health.json", health)


def _status(health: Health, tested: bool) -> Status:
    if health.switches or any(node.bad for node in health.nodes.values()):
        return "fail"
    if health.cause or not tested:
        return "error"
    return "pass" if all(node.verdict == "healthy" for node in health.nodes.values()) else "incomplete"


def _retest(checks: Checks, settings: ValidationSettings, plan: ValidationPlan, found: NodeFindings) -> Group:
    """Corrects what was `found`. Returns the nodes that are now reserved."""
    busy = [name for name, node in found.nodes.items() if node.reason.startswith(FOUND_BUSY)]
    faulty = [
        name for name, node in found.nodes.items() if node.verdict == "faulty" and name not in plan.drained
    ]
    to_drain = faulty if settings.drain else []
    if not (busy or to_drain):
        return checks.reserved
    second = _reserved_for_retest(replace(checks, folder=f"{checks.folder}/retest"), to_drain)
    again = check_each_node(second, settings, busy + to_drain, plan.gpus, found.inventories, found.diagnosed)
    found.diagnosed |= again.diagnosed
    for name in busy + to_drain:
        found.nodes[name] = _after_two_tests(found.nodes[name], again.nodes[name])
    found.inventories |= again.inventories
    return second.reserved


def _reserved_for_retest(checks: Checks, nodes: list[str]) -> Checks:
    """They stay closed until the validation has drained them or let them go."""
    # A job is in one reservation only, so this one has the reopened nodes as well.
    both = (*checks.reserved, *nodes)
    try:
        if nodes:
            checks.run.nodes.reserve(both)
    except Mistake as error:
        checks.ctx.report.note(f"{error} They are tested again all the same.")
        return checks
    return replace(checks, reserved=both)


def _after_two_tests(first: NodeHealth, second: NodeHealth) -> NodeHealth:
    if first.verdict != "faulty" or second.verdict == "faulty":
        return second
    if second.verdict != "healthy" or _CORRUPTION.search(first.reason):
        outcome = (
            "It didn't recur" if second.verdict == "healthy" else f"A second test left it {second.verdict}"
        )
        return first.model_copy(update={"suspect": True, "reason": f"{first.reason.rstrip('.')}. {outcome}"})
    return second.model_copy(
        update={"warnings": [*second.warnings, f"it passed a second test, after: {first.reason}"]}
    )
