"""Taking faulty nodes out of service, and bringing back those that have been fixed."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from blocks.cluster import Nodes
from jobs.contract.errors import PretrainError
from jobs.contract.failures import Cause
from jobs.contract.validation import Health, NodeHealth
from jobs.validate.text import shorten
from tasks.validate.plan import ValidationPlan, drain_reason


def _reason(node: NodeHealth) -> str:
    return shorten(drain_reason(node), 200)


@contextmanager
def reopening_drained(nodes: Nodes, plan: ValidationPlan, drains: bool) -> Iterator[None]:
    """Open drained nodes to the validation's jobs alone, and leave them drained if it breaks off."""
    for name, reason in plan.escaped.items():
        nodes.drain(name, reason)
    try:
        if plan.reopened:
            nodes.reserve(list(plan.reopened))
        yield
    except BaseException:
        # If this fails too, they stay reserved, and the next validation finds them so.
        with suppress(PretrainError):
            for name, reason in plan.reopened.items():
                nodes.drain(name, reason)
            nodes.unreserve(plan.nodes if drains else [])
        raise
    if drains or plan.escaped:
        nodes.unreserve([*plan.nodes, *plan.escaped])


def apply_verdicts(nodes: Nodes, plan: ValidationPlan, health: Health, max_share: float) -> None:
    """Drain and resume as the verdicts say, and enter in `health` what was done. Safe to repeat."""
    for name, old_reason in plan.reopened.items():
        node = health.nodes[name]
        if node.verdict == "healthy":
            nodes.resume(name)
            health.resumed.append(name)
        else:
            nodes.drain(name, _reason(node) if node.bad else old_reason)
    limit = int(max_share * plan.fleet + 1e-9) if max_share else max(1, plan.fleet // 5)
    room = max(0, limit - len(plan.drained) + len(health.resumed))
    faulty = [
        name
        for name, node in health.nodes.items()
        if node.verdict == "faulty" and not node.suspect and name not in plan.drained
    ]
    for name in faulty[:room]:
        try:
            nodes.drain(name, _reason(health.nodes[name]))
        except PretrainError as error:
            if error.cause == Cause.CONNECTION:
                raise
            health.notes.append(f"{name} couldn't be drained: {error}")
        else:
            health.drained.append(name)
    if spared := faulty[room:]:
        health.notes.append(
            f"Faulty but left in service, since at most {limit} of {plan.fleet} nodes may be drained "
            f"(validation.max_drained_share): {', '.join(spared)}."
        )
