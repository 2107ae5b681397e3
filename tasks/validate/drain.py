"""Taking faulty nodes out of service, and bringing back those that have been mended."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from blocks.cluster import Nodes
from jobs.contract.errors import PretrainError
from jobs.contract.validation import Health, NodeHealth
from jobs.health.text import shorten
from tasks.health.plan import ValidationPlan, drain_reason


def _reason(node: NodeHealth) -> str:
    return shorten(drain_reason(node), 200)


@contextmanager
def on_trial(nodes: Nodes, plan: ValidationPlan) -> Iterator[None]:
    """Let drained nodes run jobs, and drain them again if the validation breaks off."""
    for name, reason in plan.escaped.items():
        nodes.drain(name, reason)
    try:
        for name in plan.on_trial:
            nodes.resume(name)
        yield
    except BaseException:
        for name, reason in plan.on_trial.items():
            # If this fails too, the next validation finds the node in this one's plan.
            with suppress(PretrainError):
                nodes.drain(name, reason)
        raise


def settle(nodes: Nodes, plan: ValidationPlan, health: Health, max_share: float) -> None:
    """Drain and resume as the verdicts say, and enter in `health` what was done. Safe to repeat."""
    for name, old_reason in plan.on_trial.items():
        node = health.nodes[name]
        if node.verdict == "healthy":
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
            if error.cause == "connection":
                raise
            health.notes.append(f"{name} couldn't be drained: {error}")
        else:
            health.drained.append(name)
    if spared := faulty[room:]:
        health.notes.append(
            f"Faulty but left in service, since at most {limit} of {plan.fleet} nodes may be drained "
            f"(validation.max_drained_share): {', '.join(spared)}."
        )
