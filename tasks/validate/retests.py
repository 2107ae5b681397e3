"""A second test for nodes that were found busy, and for those that would be drained."""

import re
from dataclasses import replace

from jobs.contract.errors import Mistake
from jobs.contract.validation import NodeHealth, ValidationSettings
from tasks.validate.checks import Checks
from tasks.validate.node_checks import FOUND_BUSY, NodeFindings, check_each_node
from tasks.validate.pairing import Group
from tasks.validate.plan import ValidationPlan

_CORRUPTION = re.compile(r"answer|mismatch|ECC|\bmemory failed|memtest|faulty element|\bXID", re.IGNORECASE)
"""A second test that passes doesn't clear a node of these."""


def retest(checks: Checks, settings: ValidationSettings, plan: ValidationPlan, found: NodeFindings) -> Group:
    """Corrects what was `found`. Returns the nodes that are now reserved."""
    busy = [name for name, node in found.nodes.items() if node.reason.startswith(FOUND_BUSY)]
    faulty = [
        name for name, node in found.nodes.items() if node.verdict == "faulty" and name not in plan.drained
    ]
    doomed = faulty if settings.drain else []
    if not (busy or doomed):
        return checks.reserved
    second = _closed_to_others(replace(checks, folder=f"{checks.folder}/retest"), doomed)
    again = check_each_node(second, settings, busy + doomed, plan.gpus, found.inventories, found.diagnosed)
    found.diagnosed |= again.diagnosed
    for name in busy + doomed:
        found.nodes[name] = _after_two_tests(found.nodes[name], again.nodes[name])
    found.inventories |= again.inventories
    return second.reserved


def _closed_to_others(checks: Checks, nodes: list[str]) -> Checks:
    """They stay closed until the validation has drained them or let them go."""
    # A job is in one reservation only, so this one has the nodes on trial as well.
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
