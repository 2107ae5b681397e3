"""Finding a bad switch. Switches are paired and blamed as nodes are, by all_reduces between their nodes."""

from collections.abc import Callable, Mapping, Sequence
from statistics import median

from jobs.contract.validation import BadSwitch, NodeHealth, Pair
from tasks.validate.pairing import Evidence, Group, Rules, by_switch, next_round, verdicts

_SHARE_OF_MEDIAN = 0.7
_SHARE_OF_NEIGHBOURS = 0.6
_WORST_FIRST = ("wrong", "error", "pass", "not_run")


def failed_as_a_whole(nodes: Mapping[str, NodeHealth], switches: Mapping[str, str]) -> dict[str, BadSwitch]:
    """Switches of which every node fails its all_reduces, while nodes elsewhere pass."""
    found = {}
    for name, island in by_switch([node for node in nodes if node in switches], switches).items():
        if len(island) > 1 and all(nodes[n].verdict == "faulty" and nodes[n].check == "nccl" for n in island):
            reason = f"all of its {len(island)} nodes fail, such as {island[0]}: {nodes[island[0]].reason}"
            found[name] = BadSwitch(reason=reason, nodes=island)
    return found


def sweep_uplinks(
    islands: Mapping[str, list[str]], neighbours: float, run: Callable[[list[Group]], list[Pair]]
) -> dict[str, BadSwitch]:
    """The switches that are at fault.

    `islands` has each switch's healthy nodes, and `run` takes out those that fail meanwhile. `neighbours` is
    their usual bandwidth within a switch.
    """
    names = list(islands)
    # All nodes at once fill an uplink. Two switches have no third to compare with, so there one pair is held
    # to the speed of neighbours, which it reaches however oversubscribed the uplink is.
    width = 1 if len(names) == 2 else max(map(len, islands.values()))
    floor = _SHARE_OF_NEIGHBOURS * neighbours if width == 1 else 0
    rules = Rules(floor=floor, share_of_median=_SHARE_OF_MEDIAN if neighbours else 0)
    measured: list[Pair] = []
    while crossings := next_round(names, [name for name in names if islands[name]], measured, rules):
        number = 1 + max((pair.round for pair in measured), default=0)
        groups = {(a, b): list(zip(islands[a][:width], islands[b], strict=False)) for a, b in crossings}
        results = {pair.nodes: pair for pair in run([group for each in groups.values() for group in each])}
        measured += [_as_one(ends, [results[g] for g in each], number) for ends, each in groups.items()]
    judged, cause = verdicts(names, Evidence(measured, rules))
    # A crossing that never ran might have cleared a switch that is only a suspect.
    undecided = {name for ends in _never_ran(measured) for name in ends}
    return {
        name: BadSwitch(reason=_told(health, cause), nodes=islands[name])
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


def _as_one(switches: Group, pairs: Sequence[Pair], number: int) -> Pair:
    worst = min(pairs, key=lambda pair: _WORST_FIRST.index(pair.result))
    speeds = [pair.bandwidth for pair in pairs if pair.bandwidth]
    # The slower half, since one bad cable of an uplink carries only some of the pairs.
    bandwidth = (
        median(sorted(speeds)[: (len(speeds) + 1) // 2]) if speeds and worst.result == "pass" else None
    )
    return Pair(nodes=switches, round=number, result=worst.result, bandwidth=bandwidth, detail=worst.detail)


def _told(health: NodeHealth, cause: str) -> str:
    reason = health.reason.replace("good nodes", "good switches").replace(" nodes,", " switches,")
    return reason if cause else f"across it, {reason}"
