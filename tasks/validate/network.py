"""Run the rounds of all_reduce: between neighbours, across switches or domains, and over the whole fleet.

Switches are paired and blamed by the same rules as nodes, through all_reduces between their nodes.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from statistics import median

from jobs.contract.failures import Cause
from jobs.contract.records import Record
from jobs.contract.validation import BadSwitch, Health, NodeHealth, Pair, ValidationSettings
from tasks.validate.checks import Checks, Result
from tasks.validate.crossings import Crossings, next_crossings
from tasks.validate.node_checks import NodeFindings
from tasks.validate.pairing import Evidence, Group, Rules, by_switch, describe_failure, next_round, verdicts
from tasks.validate.plan import ValidationPlan, list_fleet, unavailable
from tasks.validate.probes import Probe, choose_probe

_FLEET_SHARE = 0.5
_SHARE_OF_MEDIAN = 0.7
_SHARE_OF_NEIGHBOURS = 0.6
_WORST_FIRST = ("wrong", "error", "pass", "not_run")
_PairUp = Callable[[set[str], list[Pair]], list[Group]]
"""From the free nodes and the results so far to the next round's groups."""


class _Round(Record):
    """Depends on the nodes' states of the moment, so the first flow to get here decides it for all."""

    groups: list[Group]
    gone: dict[str, NodeHealth]
    """Nodes that have become unavailable."""


def add_sweep(
    checks: Checks, settings: ValidationSettings, plan: ValidationPlan, found: NodeFindings, health: Health
) -> None:
    # Where DCGM fails everywhere, the network can still be tested.
    participants = {
        name: contents
        for name, contents in found.inventories.items()
        if (node := found.nodes[name]).verdict == "healthy" or (node.suspect and node.check == "dcgm")
    }
    measured: list[Pair] = []
    gone: dict[str, NodeHealth] = {}
    probe = choose_probe(checks, settings, participants, plan.gpus) if len(participants) >= 2 else None
    if probe:
        rules = replace(probe.rules, switches=plan.domains or plan.switches, stay_together=bool(plan.domains))
        probe, names = replace(probe, rules=rules), list(participants)
        pair_up = partial(next_round, names, rules=rules)
        measured, gone = _sweep(checks, probe, names, pair_up, "round", settings.nccl_timeout)
        evidence, health.method = Evidence(measured, probe.rules), probe.method
    else:
        evidence = Evidence([], Rules())
    judged, cause = verdicts(list(participants), evidence)
    if cause and probe and probe.job.mpi and all(pair.result == "error" for pair in measured):
        health.notes.append("No all_reduce_perf ran to its end. validation.probe: torch needs no MPI.")
    health.pairs, health.cause = evidence.pairs, "; ".join(filter(None, [health.cause, cause]))
    health.rounds = max((pair.round for pair in measured), default=0)
    for name, verdict in judged.items():
        if name in gone and verdict.verdict == "untested" and not cause:
            verdict = gone[name].model_copy(update={"suspect": verdict.suspect and not gone[name].bad})
        health.nodes[name] = _combined(health.nodes[name], verdict)
    if probe and plan.switches and not cause:
        _add_switches(checks, probe, health, settings.nccl_timeout)
    if probe and plan.domains and not cause:
        _add_failed_domains(health, plan.domains)
        # A node with no partner in its own domain is tested only across.
        paired = {name for pair in measured for name in pair.nodes}
        alone = {name: found.nodes[name] for name in participants if name not in paired}
        _add_crossings(checks, probe, health, alone, settings.nccl_timeout)


def _add_failed_domains(health: Health, domains: Mapping[str, str]) -> None:
    """Name the domains within which no pair passes, while pairs in others do."""
    for name, members in by_switch([node for node in health.nodes if node in domains], domains).items():
        pairs = [pair for pair in health.pairs if pair.nodes[0] in members and pair.result != "not_run"]
        tested = sorted({node for pair in pairs for node in pair.nodes})
        # Of two or three nodes, a bad one or two would do the same.
        if len(tested) > 3 and all(pair.result != "pass" for pair in pairs):
            seen = f"{pairs[0].nodes[0]} {describe_failure(pairs[0].nodes[0], pairs[0])}"
            reason = f"no all_reduce passes within it, as {seen}. Check its NVLink switches and IMEX"
            health.switches[name] = BadSwitch(kind="NVLink domain", reason=reason, nodes=tested)
            for node in (health.nodes[each] for each in tested if not health.nodes[each].bad):
                node.suspect, node.reason = True, f"its NVLink domain {name} is at fault"


def _add_crossings(
    checks: Checks, probe: Probe, health: Health, alone: Mapping[str, NodeHealth], deadline: float
) -> None:
    """Pairs within an NVLink domain have said nothing of the network."""
    nodes = {name: alone.get(name, node) for name, node in health.nodes.items()}
    domains = {n: domain for n, domain in probe.rules.switches.items() if nodes[n].verdict == "healthy"}
    if len(set(domains.values())) < 2:
        return
    rules = Rules(floor=probe.floor_across_domains, share_of_median=probe.rules.share_of_median)
    pair_up = partial(next_crossings, domains, rules=rules)
    measured, gone = _sweep(checks, probe, list(domains), pair_up, "across", deadline)
    found = Crossings(domains, measured, rules)
    health.pairs += [pair.model_copy(update={"round": health.rounds + pair.round}) for pair in found.pairs]
    health.rounds += max((pair.round for pair in measured), default=0)
    health.switches |= found.faults()
    for name in domains:
        verdict = gone[name] if name in gone and gone[name].bad else found.verdict(name)
        if verdict:
            verdict.bandwidth = health.nodes[name].bandwidth
            health.nodes[name] = _combined(nodes[name], verdict)
    behind = {node for fault in health.switches.values() for node in fault.nodes}
    sound = tuple(name for name in domains if health.nodes[name].verdict == "healthy" and name not in behind)
    if len({domains[name] for name in sound}) > 1:
        speeds = [pair.bandwidth or 0 for pair in found.pairs if pair.result == "pass"]
        _add_fleet(checks, probe, health, sound, deadline, median(speeds) if speeds and probe.method else 0)


def _add_switches(checks: Checks, probe: Probe, health: Health, deadline: float) -> None:
    """Neighbours share a switch, so their pairs have said nothing of its uplink."""
    switches = probe.rules.switches
    health.switches = failed_as_a_whole(health.nodes, switches)
    for name, switch in health.switches.items():
        for node in (health.nodes[each] for each in switch.nodes):
            node.verdict, node.suspect, node.reason = "untested", True, f"its switch {name} is at fault"
    healthy = [name for name, node in health.nodes.items() if node.verdict == "healthy" and name in switches]
    if len(switch_nodes := by_switch(healthy, switches)) < 2:
        return

    def run(groups: list[Group]) -> list[Pair]:
        health.rounds += 1
        checks.ctx.report.progress(None, f"all_reduce round {health.rounds}, across switches")
        results = probe.run(checks, groups, f"round-{health.rounds}", deadline)
        pairs = [_ignoring_lost_nodes(probe.measure(result, health.rounds), result) for result in results]
        health.pairs += pairs
        for result, pair in zip(results, pairs, strict=True):
            if result.ending.cause == Cause.NODE_FAILED and (lost := result.ending.culprit) in result.nodes:
                switch_nodes[switches[lost]].remove(lost)
                failed = NodeHealth(verdict="faulty", check="nccl", reason=f"across switches, {pair.detail}")
                health.nodes[lost] = _combined(health.nodes[lost], failed)
        return pairs

    # The speed of CPUs is noise.
    neighbours = median(health.nodes[name].bandwidth or 0 for name in healthy) if probe.method else 0
    within_switches = len(health.pairs)
    health.switches |= sweep_uplinks(switch_nodes, neighbours, run)
    health.notes += missed_crossings(health.pairs[within_switches:], switches)
    sound = tuple(
        node for name, members in switch_nodes.items() if name not in health.switches for node in members
    )
    if len({switches[node] for node in sound}) > 1:
        _add_fleet(checks, probe, health, sound, deadline, neighbours)


def _ignoring_lost_nodes(pair: Pair, result: Result) -> Pair:
    """An all_reduce that lost a node says nothing of the switches that it was to cross."""
    if result.ending.cause != Cause.NODE_FAILED or pair.result == "wrong":
        return pair
    return pair.model_copy(update={"result": "not_run", "detail": f"the job {result.ending.message}"})


def _add_fleet(
    checks: Checks, probe: Probe, health: Health, nodes: Group, deadline: float, usual: float
) -> None:
    checks.ctx.report.progress(None, f"all_reduce on all {len(nodes)} healthy nodes")
    for name in ("fleet", "fleet-again"):
        [result] = probe.run(checks, [nodes], name, deadline)
        health.fleet = fleet = probe.measure(result, health.rounds + 1)
        if fleet.result != "error":
            break
    whole = f"all_reduce on all {len(nodes)} healthy nodes"
    if fleet.result in ("error", "wrong"):
        health.cause = "; ".join(
            filter(None, [health.cause, f"{whole} failed, though their pairs pass: {fleet.detail}"])
        )
    elif fleet.result == "not_run":
        health.notes.append(f"The {whole} didn't run: {fleet.detail}.")
    elif (fleet.bandwidth or 0) < _FLEET_SHARE * usual:
        health.notes.append(f"The {whole} reached only {fleet.bandwidth:.4g} GB/s, and pairs {usual:.4g}.")


def _sweep(
    checks: Checks, probe: Probe, nodes: list[str], pair_up: _PairUp, name: str, deadline: float
) -> tuple[list[Pair], dict[str, NodeHealth]]:
    run = checks.run
    measured: list[Pair] = []
    gone: dict[str, NodeHealth] = {}
    number = 1
    while True:
        path = f"{checks.folder}/{name}-{number}.json"
        if (planned := run.read(path, _Round)) is None:
            lost = _newly_unavailable(checks, [pair for pair in measured if pair.round == number - 1])
            groups = pair_up(set(nodes) - gone.keys() - lost.keys(), measured)
            planned = run.create(path, _Round(groups=groups, gone=lost))
        gone |= planned.gone
        if not planned.groups:
            return measured, gone
        checks.ctx.report.progress(
            None, f"all_reduce {name} {number}, on {sum(map(len, planned.groups))} nodes"
        )
        results = probe.run(checks, planned.groups, f"{name}-{number}", deadline)
        measured += [probe.measure(result, number) for result in results]
        number += 1


def _newly_unavailable(checks: Checks, last_round: Sequence[Pair]) -> dict[str, NodeHealth]:
    if all(pair.result == "pass" for pair in last_round):
        return {}
    fleet, lost = list_fleet(checks.run), {}
    for pair in last_round:
        for node in (fleet[name] for name in pair.nodes if name in fleet):
            if node.state == "down" and pair.result == "error":
                lost[node.name] = NodeHealth(
                    verdict="faulty", check="nccl", reason="it went down during all_reduce"
                )
            elif node.state == "drained" and node.name in checks.reserved:
                continue
            # A node that has just run a check may still show as busy with it.
            elif node.state in ("down", "drained") or (node.state == "busy" and pair.result == "not_run"):
                lost[node.name] = unavailable(node)
    return lost


def _combined(alone: NodeHealth, paired: NodeHealth) -> NodeHealth:
    decides = paired if alone.verdict == "healthy" or paired.bad else alone
    facts = {"hardware": alone.hardware, "inventory": alone.inventory, "bandwidth": paired.bandwidth}
    return decides.model_copy(update=facts | {"warnings": alone.warnings + paired.warnings})


def failed_as_a_whole(nodes: Mapping[str, NodeHealth], switches: Mapping[str, str]) -> dict[str, BadSwitch]:
    """Switches of which every node fails its all_reduces, while nodes elsewhere pass."""
    found = {}
    for name, members in by_switch([node for node in nodes if node in switches], switches).items():
        if len(members) > 1 and all(
            nodes[n].verdict == "faulty" and nodes[n].check == "nccl" for n in members
        ):
            reason = f"all of its {len(members)} nodes fail, such as {members[0]}: {nodes[members[0]].reason}"
            found[name] = BadSwitch(reason=reason, nodes=members)
    return found


def sweep_uplinks(
    switch_nodes: Mapping[str, list[str]], neighbours: float, run: Callable[[list[Group]], list[Pair]]
) -> dict[str, BadSwitch]:
    """The switches that are at fault.

    `switch_nodes` has each switch's healthy nodes, and `run` takes out those that fail meanwhile.
    `neighbours` is their usual bandwidth within a switch.
    """
    names = list(switch_nodes)
    # All nodes at once fill an uplink. Two switches have no third to compare with, so there one pair is held
    # to the speed of neighbours, which it reaches however oversubscribed the uplink is.
    width = 1 if len(names) == 2 else max(map(len, switch_nodes.values()))
    floor = _SHARE_OF_NEIGHBOURS * neighbours if width == 1 else 0
    rules = Rules(floor=floor, share_of_median=_SHARE_OF_MEDIAN if neighbours else 0)
    measured: list[Pair] = []
    while crossings := next_round(names, [name for name in names if switch_nodes[name]], measured, rules):
        number = 1 + max((pair.round for pair in measured), default=0)
        groups = {
            (a, b): list(zip(switch_nodes[a][:width], switch_nodes[b], strict=False)) for a, b in crossings
        }
        results = {pair.nodes: pair for pair in run([group for each in groups.values() for group in each])}
        measured += [
            _as_switch_pair(ends, [results[g] for g in each], number) for ends, each in groups.items()
        ]
    judged, cause = verdicts(names, Evidence(measured, rules))
    # A crossing that never ran might have cleared a switch that is only a suspect.
    undecided = {name for ends in _never_ran(measured) for name in ends}
    return {
        name: BadSwitch(reason=_describe_failure(health, cause), nodes=switch_nodes[name])
        for name, health in judged.items()
        if health.bad or (health.suspect and name not in undecided)
    }


def missed_crossings(pairs: Sequence[Pair], switches: Mapping[str, str]) -> list[str]:
    """A note for each two switches between whose nodes no all_reduce ran, though one was tried."""
    crossings = [p.model_copy(update={"nodes": tuple(switches[node] for node in p.nodes)}) for p in pairs]
    return [
        f"The all_reduce between switches {' and '.join(sorted(ends))} didn't run: {why.rstrip('.')}."
        for ends, why in _never_ran(crossings).items()
    ]


def _never_ran(crossings: Sequence[Pair]) -> dict[frozenset[str], str]:
    ran = {frozenset(pair.nodes) for pair in crossings if pair.result != "not_run"}
    return {frozenset(pair.nodes): pair.detail for pair in crossings if frozenset(pair.nodes) not in ran}


def _as_switch_pair(switches: Group, pairs: Sequence[Pair], number: int) -> Pair:
    worst = min(pairs, key=lambda pair: _WORST_FIRST.index(pair.result))
    speeds = [pair.bandwidth for pair in pairs if pair.bandwidth]
    # The slower half, since one bad cable of an uplink carries only some of the pairs.
    bandwidth = (
        median(sorted(speeds)[: (len(speeds) + 1) // 2]) if speeds and worst.result == "pass" else None
    )
    return Pair(nodes=switches, round=number, result=worst.result, bandwidth=bandwidth, detail=worst.detail)


def _describe_failure(health: NodeHealth, cause: str) -> str:
    reason = health.reason.replace("good nodes", "good switches").replace(" nodes,", " switches,")
    return reason if cause else f"across it, {reason}"
