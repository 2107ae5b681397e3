"""One examination of nodes, from its plan to a verdict for each: in a validation, or after a failure."""

from collections.abc import Sequence
from dataclasses import replace

from jobs.contract.validation import Health, Status, ValidationSettings
from tasks.runtime.context import Context
from tasks.validate.checks import Checks
from tasks.validate.network import add_sweep
from tasks.validate.node_checks import check_each_node
from tasks.validate.plan import ValidationPlan, plan_after_failure
from tasks.validate.retests import retest

_QUICK_DCGM_LEVEL = 2
_QUICK_START_WITHIN = 300
ENOUGH_TO_TELL = 4
"""With fewer nodes than this, a failure of them all says little of the rest of the cluster."""


def examine(ctx: Context, settings: ValidationSettings, plan: ValidationPlan, folder: str) -> Health:
    checks = Checks(ctx, folder, settings.start_within, tuple(plan.on_trial))
    found = check_each_node(checks, settings, plan.nodes, plan.gpus)
    checks = replace(checks, reserved=retest(checks, settings, plan, found))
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
