"""Whom to pair in the next round, and whom the results blame. Pure: it runs nothing.

A pair is as good as its worse node, so one pass clears both, and a failure beside a node that has passed
points at the other. A node is blamed only after two failures.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from jobs.contract.validation import NodeHealth, Pair

Group = tuple[str, ...]
NEARLY_ALL = 0.8
_USUAL_ROUNDS = 3
_MOST_ROUNDS = 6
"""For fleets with so few good nodes that suspects must take turns with them."""
_MISSING_SOFTWARE = re.compile(r"not found|No module named|cannot open shared object|Failed to open lib")
_SOCKET_FIX = (
    "NCCL fell back to TCP sockets on it. Check its InfiniBand or EFA devices, NCCL's network plugin "
    "and NCCL_IB_DISABLE."
)


@dataclass(frozen=True)
class Rules:
    floor: float = 0
    """For two nodes, in GB/s."""
    share_of_median: float = 0.85
    group_size: int = 2
    round_robin: bool = False
    switches: Mapping[str, str] = field(default_factory=dict)
    """By node. Partners share one where they can, so that a bad uplink blames no node."""
    stay_together: bool = False
    """Partners always share one, as in NVLink domains, between which the bandwidth is another."""

    def allows(self, group: Group) -> bool:
        return not self.stay_together or len({self.switches.get(node) for node in group}) == 1


class Evidence:
    """What the measurements so far say. `quantile` is the part of the fleet that sets the standard."""

    def __init__(self, measured: Sequence[Pair], rules: Rules, quantile: float = 0.5) -> None:
        self.pairs = _graded(measured, rules, quantile)
        self.passed = {node for pair in self.pairs if pair.result == "pass" for node in pair.nodes}
        self.failures: dict[str, list[Pair]] = defaultdict(list)
        for pair in self.pairs:
            for node in pair.nodes if pair.result in ("slow", "wrong", "error") else ():
                self.failures[node].append(pair)
        self.blamed = {
            node
            for node, failures in self.failures.items()
            if node not in self.passed and len(failures) >= 2 and self.failures_with_good_nodes(node)
            if not self._is_explained_by_an_uplink(node, rules.switches)
        }
        self.unexplained = self._trace_wrong_values()

    def failures_with_good_nodes(self, node: str) -> list[Pair]:
        """Return the node's failures beside nodes that have all passed."""
        return [pair for pair in self.failures.get(node, []) if set(pair.nodes) - {node} <= self.passed]

    def _is_explained_by_an_uplink(self, node: str, switches: Mapping[str, str]) -> bool:
        """Whether it has failed only across one other switch, whose uplink has passed no test."""
        across = {switches.get(n, "") for pair in self.failures[node] for n in pair.nodes if n != node}
        if len(across) > 1 or across <= {"", switches.get(node, "")}:
            return False
        passes = ({switches.get(n, "") for n in pair.nodes} for pair in self.pairs if pair.result == "pass")
        return not any(across < crossed for crossed in passes)

    def _trace_wrong_values(self) -> dict[str, Pair]:
        """Blame nodes that gave wrong values twice, even between passes. Returns who shares the rest."""
        wrong = [pair for pair in self.pairs if pair.result == "wrong"]
        counts = Counter(node for pair in wrong for node in pair.nodes)
        wrong = [pair for pair in wrong if not any(counts[n] >= 2 and n in self.blamed for n in pair.nodes)]
        counts = Counter(
            node for pair in wrong for node in pair.nodes if pair in self.failures_with_good_nodes(node)
        )
        repeaters = {node for node, count in counts.items() if count >= 2}
        self.blamed |= repeaters
        return {node: pair for pair in wrong if repeaters.isdisjoint(pair.nodes) for node in pair.nodes}


def _graded(measured: Sequence[Pair], rules: Rules, quantile: float) -> list[Pair]:
    # The standard comes from each node's best, so that a slow node doesn't drag its partners into it.
    best: dict[int, dict[str, float]] = defaultdict(dict)
    for pair in measured:
        for node in pair.nodes if pair.result == "pass" else ():
            best[len(pair.nodes)][node] = max(best[len(pair.nodes)].get(node, 0), pair.bandwidth or 0)
    usual = {size: sorted(nodes.values())[int(len(nodes) * quantile)] for size, nodes in best.items()}

    def grade(pair: Pair) -> Pair:
        speed, size = pair.bandwidth or 0, len(pair.nodes)
        if size == 2 and speed < rules.floor:
            limit = f"the floor of {rules.floor:g}"
        elif speed < rules.share_of_median * usual[size]:
            limit = f"{rules.share_of_median:.0%} of the fleet's median of {usual[size]:.4g}"
        else:
            return pair
        return pair.model_copy(update={"result": "slow", "detail": f"{speed:.4g} GB/s is under {limit}"})

    return [grade(pair) if pair.result == "pass" else pair for pair in measured]


def next_round(
    nodes: Sequence[str], free: Collection[str], measured: Sequence[Pair], rules: Rules
) -> list[Group]:
    """The groups to run at once, of those `nodes` that are still `free`. Empty when the sweep is over."""
    done = max((pair.round for pair in measured), default=0)
    # Three nodes have no median until each pair has run: a slow one may be in the first two.
    every_pair = rules.round_robin or (len(nodes) == 3 and not rules.floor and rules.group_size == 2)
    if every_pair and (groups := _round_robin(nodes, free, measured, rules)):
        return groups
    if done == 0:
        present = [node for node in nodes if node in free]
        size = max(2, min(rules.group_size, len(present)))
        fallback = (2, rules.switches) if rules.stay_together else (size, {})
        return _first_groups(present, size, rules.switches) or _first_groups(present, *fallback)
    if done < _USUAL_ROUNDS:
        # Retest against the fastest: with many slow nodes, most pairs are slow, and so is the median.
        return _retests(nodes, free, Evidence(measured, rules, quantile=0.9), rules, confirm=True)
    evidence = Evidence(measured, rules)
    return (
        _retests(nodes, free, evidence, rules, confirm=False)
        if done < _MOST_ROUNDS and evidence.passed
        else []
    )


def by_switch(nodes: Sequence[str], switches: Mapping[str, str]) -> dict[str, list[str]]:
    switch_nodes: dict[str, list[str]] = defaultdict(list)
    for node in nodes:
        switch_nodes[switches.get(node, "")].append(node)
    return switch_nodes


def _first_groups(nodes: Sequence[str], size: int, switches: Mapping[str, str]) -> list[Group]:
    return [
        tuple(members[start : start + size])
        for members in by_switch(nodes, switches).values()
        for start in range(0, len(members) - size + 1, size)
    ]


def _round_robin(
    nodes: Sequence[str], free: Collection[str], measured: Sequence[Pair], rules: Rules
) -> list[Group]:
    """The first round of the circle method that hasn't been run. A pair that didn't run gets one more try."""
    tries = Counter(frozenset(pair.nodes) for pair in measured)
    done = {frozenset(p.nodes) for p in measured if p.result != "not_run" or tries[frozenset(p.nodes)] > 1}
    seats = [*nodes, ""] if len(nodes) % 2 else list(nodes)
    for _ in seats[1:]:
        facing = zip(seats[: len(seats) // 2], reversed(seats), strict=False)
        groups: list[Group] = [(a, b) for a, b in facing if a in free and b in free]
        if groups := [group for group in groups if frozenset(group) not in done and rules.allows(group)]:
            return groups
        seats = [seats[0], seats[-1], *seats[1:-1]]
    return []


def _retests(
    nodes: Sequence[str],
    free: Collection[str],
    evidence: Evidence,
    rules: Rules,
    confirm: bool,
) -> list[Group]:
    """Give each node in doubt a new partner: one that has passed, or failing that another in doubt."""
    place, switches = {node: number for number, node in enumerate(nodes)}, rules.switches
    ran = [pair for pair in evidence.pairs if pair.result != "not_run"]
    tried = {frozenset(pair.nodes) for pair in ran}
    missed = Counter(node for pair in evidence.pairs if pair.result == "not_run" for node in pair.nodes)
    present = [node for node in nodes if node in free and missed[node] < 2]
    trusted = evidence.passed - evidence.blamed - evidence.unexplained.keys()
    good = [node for node in present if node in trusted]
    trusted_by_switch = by_switch(good, switches) if switches else {}
    waiting = sorted(
        (node for node in present if node not in trusted and _in_doubt(node, evidence, confirm)),
        key=lambda node: (node in evidence.blamed, len(evidence.failures.get(node, []))),
    )
    groups: list[Group] = []
    while waiting:
        node = waiting.pop(0)
        # It is better to wait a round for a partner at its own switch than to take one across.
        beside = {
            n for n in trusted_by_switch.get(switches.get(node, ""), []) if frozenset((node, n)) not in tried
        }
        # If it must go across, the uplink of a switch that it has failed with may be the cause.
        crossed = {switches.get(n) for pair in evidence.failures.get(node, []) for n in pair.nodes}
        for pool in (good, waiting):
            new = (n for n in pool if frozenset((node, n)) not in tried and (not beside or n in beside))
            # Nodes with neighbouring names tend to share a switch, as the pairs of the first round did.
            ranked = {
                n: (switches.get(n) in crossed, abs(place[n] - place[node]))
                for n in new
                if rules.allows((node, n))
            }
            if partner := min(ranked, key=ranked.__getitem__, default=""):
                pool.remove(partner)
                groups.append((node, partner))
                break
    if groups and not any(len(pair.nodes) == 2 for pair in ran):
        # Pairs are judged against pairs, and after a round of larger groups there are none yet.
        groups += _first_groups(good, 2, switches)
    return groups


def _in_doubt(node: str, evidence: Evidence, confirm: bool) -> bool:
    if node in evidence.blamed:
        return confirm and (len(evidence.failures_with_good_nodes(node)) < 2 or node in evidence.unexplained)
    return confirm or node not in evidence.passed


def verdicts(nodes: Sequence[str], evidence: Evidence) -> tuple[dict[str, NodeHealth], str]:
    """Each node's verdict, and the cause if failures can't be laid on single nodes."""
    tested = evidence.passed | evidence.failures.keys()
    failing = tested - evidence.passed
    cause = ""
    if failing and len(failing) >= NEARLY_ALL * len(tested):
        cause = _common_cause(evidence, len(failing), len(tested))
    taken_part: dict[str, list[Pair]] = defaultdict(list)
    for pair in evidence.pairs:
        for node in pair.nodes:
            taken_part[node].append(pair)
    found = {}
    for node in nodes:
        if cause and node not in evidence.passed:
            health = NodeHealth(verdict="untested", check="nccl", reason=cause, suspect=node in failing)
        else:
            health = _verdict(node, evidence, taken_part[node])
        health.bandwidth = max(
            (p.bandwidth for p in taken_part[node] if p.bandwidth is not None), default=None
        )
        found[node] = health
    return found, cause


def _common_cause(evidence: Evidence, failing: int, tested: int) -> str:
    failures = [pair for pair in evidence.pairs if pair.result in ("slow", "wrong", "error")]
    commonest = Counter(pair.result for pair in failures).most_common(1)[0][0]
    example = next(pair for pair in failures if pair.result == commonest)
    seen = f"{' with '.join(example.nodes[:2])}: {example.detail}"
    seen += "; NCCL fell back to TCP sockets" if example.on_sockets else ""
    if tested <= 3:
        return f"all_reduce failed, and there are too few good nodes to tell which is at fault ({seen})"
    return f"all_reduce failed on {failing} of {tested} nodes, so the cause is likely cluster-wide ({seen})"


def _verdict(node: str, evidence: Evidence, pairs: list[Pair]) -> NodeHealth:
    failures = evidence.failures.get(node, [])
    if node in evidence.blamed:
        return blame(node, evidence)
    if node in evidence.passed and (pair := evidence.unexplained.get(node)):
        failure = describe_failure(node, pair)
        reason = f"all_reduce {failure}. It didn't recur, so any of these nodes may be the cause"
        return NodeHealth(verdict="faulty", check="nccl", reason=reason, suspect=True)
    if node in evidence.passed:
        odd = [pair for pair in failures if set(pair.nodes) <= evidence.passed - evidence.blamed]
        warnings = [f"it passed, but all_reduce {describe_failure(node, pair)}" for pair in odd[:3]]
        return NodeHealth(verdict="healthy", warnings=warnings)
    missed = [pair for pair in pairs if pair.result == "not_run"]
    # If its own retests never ran, failures beside nodes that are to blame are all that is known of it.
    is_excused = missed and all(p.result != "wrong" and evidence.blamed & set(p.nodes) for p in failures)
    if failures and not is_excused:
        failure = describe_failure(node, failures[-1])
        reason = f"too few good nodes to tell if it is at fault: all_reduce {failure}"
        return NodeHealth(verdict="untested", check="nccl", reason=reason, suspect=True)
    reason = (
        f"all_reduce didn't run: {missed[-1].detail}"
        if missed
        else "too few nodes: it had no all_reduce partner"
    )
    return NodeHealth(verdict="untested", check="nccl", reason=reason)


def blame(node: str, evidence: Evidence) -> NodeHealth:
    failures = evidence.failures_with_good_nodes(node)
    worst = max(reversed(failures), key=lambda pair: pair.result == "wrong")
    reason = f"all_reduce {describe_failure(node, worst)}; it failed in {len(evidence.failures[node])} tests"
    sockets_are_usual = any(pair.on_sockets for pair in evidence.pairs if pair.result == "pass")
    if worst.result != "wrong" and node in worst.on_sockets and not sockets_are_usual:
        return NodeHealth(verdict="misconfigured", check="nccl", reason=f"{reason}. {_SOCKET_FIX}")
    if worst.result == "error" and _MISSING_SOFTWARE.search(worst.detail):
        return NodeHealth(verdict="misconfigured", check="nccl", reason=f"{reason}. Install what is missing.")
    return NodeHealth(verdict="faulty", check="nccl", reason=reason)


def describe_failure(node: str, pair: Pair) -> str:
    others = [other for other in pair.nodes if other != node]
    partners = others[0] if len(others) == 1 else f"{len(others)} nodes from {others[0]} to {others[-1]}"
    return f"{'was slow' if pair.result == 'slow' else 'failed'} with {partners}: {pair.detail}"
