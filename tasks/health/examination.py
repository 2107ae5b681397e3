"""One examination of nodes, from its plan to a verdict for each: in a validation, or after a failure."""

from collections.abc import Sequence

from jobs.contract.records import Record
from jobs.contract.validation import Health, NodeHealth, Pair, Status, ValidationSettings
from jobs.health.inventory import Inventory
from tasks.health.checks import Checks
from tasks.health.node_checks import NodeFindings, check_each_node
from tasks.health.plan import ValidationPlan, list_fleet, plan_after_failure, unavailable
from tasks.health.probes import Probe, choose_probe
from tasks.health.sweep import Evidence, Group, Rules, next_round, verdicts
from tasks.runtime.context import Context
from tasks.runtime.run import Run

_QUICK_DCGM_LEVEL = 2
_QUICK_START_WITHIN = 300
ENOUGH_TO_TELL = 4
"""With fewer nodes than this, a failure of them all says little of the rest of the cluster."""


class _Round(Record):
    """Depends on the nodes' states of the moment, so the first flow to get here decides it for all."""

    groups: list[Group]
    gone: dict[str, NodeHealth]
    """Nodes that have become unavailable."""


def examine(ctx: Context, settings: ValidationSettings, plan: ValidationPlan, folder: str) -> Health:
    checks = Checks(ctx, folder, settings.start_within)
    found = check_each_node(checks, settings, plan.nodes, plan.gpus)
    health = Health(simulated=ctx.run.cluster.simulated, folder=folder, notes=plan.notes + found.notes)
    health.nodes, health.cause = dict(found.nodes), found.cause
    if settings.nccl:
        _add_sweep(checks, settings, plan, found, health)
    health.nodes = dict(sorted((health.nodes | plan.left_out).items()))
    health.status = _status(
        health, tested=found.diagnosed or any(p.result != "not_run" for p in health.pairs)
    )
    return health


def check_nodes(ctx: Context, nodes: Sequence[str], folder: str) -> Health:
    """Check the nodes of a job that failed, once for each `folder`. Failures that all share blame nobody."""
    run = ctx.run
    if health := run.read(f"{folder}/health.json", Health):
        return health
    usual = run.settings.validation
    quick = {
        "dcgm_level": min(usual.dcgm_level, _QUICK_DCGM_LEVEL),
        "start_within": min(usual.start_within, _QUICK_START_WITHIN),
        "group_size": 2,
        "round_robin": False,
    }
    partners = 2 if usual.nccl and len(nodes) < ENOUGH_TO_TELL else 0
    plan: ValidationPlan = run.create(f"{folder}/plan.json", plan_after_failure(run, nodes, partners))
    # These jobs take validation's resources, and aren't counted as tries of the caller's stage.
    health = examine(ctx.of("validate"), usual.model_copy(update=quick), plan, folder)
    for node in health.nodes.values():
        node.suspect &= not health.cause
    return run.create(f"{folder}/health.json", health)


def _add_sweep(
    checks: Checks, settings: ValidationSettings, plan: ValidationPlan, found: NodeFindings, health: Health
) -> None:
    if checks.run.dry:
        entrants = dict.fromkeys(plan.nodes, Inventory())
    else:
        # Where DCGM fails everywhere, the network can still be tested.
        entrants = {
            name: contents
            for name, contents in found.inventories.items()
            if (node := found.nodes[name]).verdict == "healthy" or (node.suspect and node.check == "dcgm")
        }
    measured: list[Pair] = []
    gone: dict[str, NodeHealth] = {}
    probe = choose_probe(checks, settings, entrants, plan.gpus) if len(entrants) >= 2 else None
    if probe:
        measured, gone = _sweep(checks, probe, list(entrants), settings.nccl_timeout)
        evidence, health.method = Evidence(measured, probe.rules), probe.method
    else:
        evidence = Evidence([], Rules())
    judged, cause = verdicts(list(entrants), evidence)
    if cause and probe and probe.job.mpi and all(pair.result == "error" for pair in measured):
        health.notes.append("No all_reduce_perf ran to its end. validation.probe: torch needs no MPI.")
    health.pairs, health.cause = evidence.pairs, "; ".join(filter(None, [health.cause, cause]))
    health.rounds = max((pair.round for pair in measured), default=0)
    for name, verdict in judged.items():
        if name in gone and verdict.verdict == "untested" and not cause:
            verdict = gone[name].model_copy(update={"suspect": verdict.suspect and not gone[name].bad})
        health.nodes[name] = _combined(health.nodes[name], verdict)


def _sweep(
    checks: Checks, probe: Probe, nodes: list[str], deadline: float
) -> tuple[list[Pair], dict[str, NodeHealth]]:
    run = checks.run
    measured: list[Pair] = []
    gone: dict[str, NodeHealth] = {}
    number = 1
    while True:
        path = f"{checks.folder}/round-{number}.json"
        if (planned := run.read(path, _Round)) is None:
            lost = _newly_unavailable(run, [pair for pair in measured if pair.round == number - 1])
            groups = next_round(nodes, set(nodes) - gone.keys() - lost.keys(), measured, probe.rules)
            planned = run.create(path, _Round(groups=groups, gone=lost))
        gone |= planned.gone
        if not planned.groups or (run.dry and measured):
            return measured, gone
        checks.ctx.report.progress(
            None, f"all_reduce round {number}, on {sum(map(len, planned.groups))} nodes"
        )
        results = checks.on(planned.groups, f"round-{number}", probe.job, deadline)
        measured += [probe.measure(result, number) for result in results]
        number += 1


def _newly_unavailable(run: Run, last_round: Sequence[Pair]) -> dict[str, NodeHealth]:
    if all(pair.result == "pass" for pair in last_round):
        return {}
    fleet, lost = list_fleet(run), {}
    for pair in last_round:
        for node in (fleet[name] for name in pair.nodes if name in fleet):
            if node.state == "down" and pair.result == "error":
                lost[node.name] = NodeHealth(
                    verdict="faulty", check="nccl", reason="it went down during all_reduce"
                )
            # A node that has just run a check may still show as busy with it.
            elif node.state in ("down", "drained") or (node.state == "busy" and pair.result == "not_run"):
                lost[node.name] = unavailable(node)
    return lost


def _combined(alone: NodeHealth, paired: NodeHealth) -> NodeHealth:
    decides = paired if alone.verdict == "healthy" or paired.bad else alone
    facts = {"hardware": alone.hardware, "inventory": alone.inventory, "bandwidth": paired.bandwidth}
    return decides.model_copy(update=facts | {"warnings": alone.warnings + paired.warnings})


def _status(health: Health, tested: bool) -> Status:
    if any(node.bad for node in health.nodes.values()):
        return "fail"
    if health.cause or not tested:
        return "error"
    return "pass" if all(node.verdict == "healthy" for node in health.nodes.values()) else "incomplete"
