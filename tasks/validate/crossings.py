"""Whom to pair across NVLink domains, and what the results blame. Pure: it runs nothing.

A pair within a domain never touches the network, so each node also gets a partner in another. These pairs
are judged only against each other. A failure is a node's if others pass between the same two domains, and
otherwise that of the link between the two, or of a domain none of whose links pass.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import combinations

from jobs.contract.validation import BadSwitch, NodeHealth, Pair
from tasks.validate.pairing import Evidence, Group, Rules, blame, by_switch, describe_failure

Link = tuple[str, ...]
"""Two domains, in order."""
_USUAL_ROUNDS = 4
_MOST_FAILURES = 4
"""After so many, a node that is neither cleared nor blamed stays a suspect."""
_MOST_PASSES = 2
"""Those of a node that has given wrong values once, in search of a second time."""
_UNTESTED = "it had no all_reduce with a good node of another NVLink domain, so its network is untested"
_FAILED = ("slow", "wrong", "error")


class Crossings:
    """What the all_reduces across domains say so far."""

    def __init__(
        self, domains: Mapping[str, str], measured: Sequence[Pair], rules: Rules, quantile: float = 0.5
    ) -> None:
        self._domains, self.evidence = domains, Evidence(measured, rules, quantile)
        self.pairs = self.evidence.pairs
        self.sound = {self.link(pair.nodes) for pair in self.pairs if pair.result == "pass"}
        self.connected = {domain for link in self.sound for domain in link}
        self.blamed = {
            node
            for node in self.evidence.blamed
            if any(self.link(p.nodes) in self.sound for p in self.evidence.failures_with_good_nodes(node))
        }
        self.failing: dict[Link, list[Pair]] = defaultdict(list)
        """The links that have never passed, with the failures that no node explains."""
        for pair in self.pairs:
            link = self.link(pair.nodes)
            if pair.result in _FAILED and link not in self.sound and self.blamed.isdisjoint(pair.nodes):
                self.failing[link].append(pair)

    def link(self, nodes: Group) -> Link:
        return tuple(sorted(self._domains[node] for node in nodes))

    def faults(self) -> dict[str, BadSwitch]:
        """The domains and links that are at fault, by name."""
        members = by_switch(list(self._domains), self._domains)
        found = {}
        for domain in members:
            links = [link for link in self.failing if domain in link]
            if self.sound and domain not in self.connected and len(links) > 1:
                reason = f"all_reduce fails with {len(links)} other domains, {self._example(links[0])}"
                found[domain] = BadSwitch(kind="NVLink domain", reason=reason, nodes=members[domain])
        for link in [link for link in self.failing if found.keys().isdisjoint(link)]:
            reason = f"all_reduce never passed between these NVLink domains, {self._example(link)}"
            nodes = min((members[domain] for domain in reversed(link)), key=len)
            found[" to ".join(link)] = BadSwitch(kind="link", reason=reason, nodes=nodes)
        return found

    def verdict(self, node: str) -> NodeHealth | None:
        """None for a node of a domain that is cut off, which is the domain's fault."""
        evidence = self.evidence
        if node in self.blamed:
            found = blame(node, evidence)
            return found.model_copy(update={"reason": f"across NVLink domains, {found.reason}"})
        own = [
            pair
            for pair in evidence.failures.get(node, [])
            if self.link(pair.nodes) in self.sound and self.blamed.isdisjoint(pair.nodes)
        ]
        if not own and node in evidence.passed:
            return NodeHealth(verdict="healthy")
        if not own:
            is_behind_a_fault = node in evidence.failures and self._domains[node] not in self.connected
            return (
                None if is_behind_a_fault else NodeHealth(verdict="untested", check="nccl", reason=_UNTESTED)
            )
        worst = max(own, key=lambda pair: pair.result == "wrong")
        failure = f"across NVLink domains, all_reduce {describe_failure(node, worst)}"
        if worst.result == "wrong":
            reason = f"{failure}. It didn't recur, so either node may be the cause"
            return NodeHealth(verdict="faulty", check="nccl", reason=reason, suspect=True)
        if node in evidence.passed:
            return NodeHealth(verdict="healthy", warnings=[f"it passed, but {failure}"])
        reason = f"too few good nodes to tell if it is at fault: {failure}"
        return NodeHealth(verdict="untested", check="nccl", reason=reason, suspect=True)

    def _example(self, link: Link) -> str:
        pair = self.failing[link][-1]
        return f"as {pair.nodes[0]} {describe_failure(pair.nodes[0], pair)}"


def next_crossings(
    domains: Mapping[str, str], free: Collection[str], measured: Sequence[Pair], rules: Rules
) -> list[Group]:
    """The pairs to run at once, of those nodes that are still `free`. Empty when the sweep is over."""
    # Retest against the fastest: behind one bad uplink, half of the first pairs may be slow.
    known = Crossings(domains, measured, rules, quantile=0.9)
    missed = Counter(node for pair in measured if pair.result == "not_run" for node in pair.nodes)
    present = [node for node in domains if node in free and missed[node] < 2]
    pairing = _Pairing(domains, present, known)
    is_early = max((pair.round for pair in measured), default=0) < _USUAL_ROUNDS
    # A small domain takes many rounds to meet all of a large one, and a node may fail in the last of them.
    doubted = [node for node in present if pairing.is_new(node) or pairing.is_in_doubt(node, is_early)]
    groups = [*pairing.for_failing_links(), *pairing.for_nodes(doubted)]
    return [*groups, *pairing.for_untested_links()] if is_early else groups


class _Pairing:
    """Hands out each node once in a round."""

    def __init__(self, domains: Mapping[str, str], present: list[str], known: Crossings) -> None:
        self._domains, self._known, self._idle = domains, known, by_switch(present, domains)
        ran = [pair for pair in known.pairs if pair.result != "not_run"]
        self._tried = Counter(frozenset(pair.nodes) for pair in ran)
        self._tests = Counter(node for pair in ran for node in pair.nodes)
        self._uses = Counter(known.link(pair.nodes) for pair in ran)
        evidence = known.evidence
        self._trusted = evidence.passed - known.blamed - evidence.unexplained.keys()

    def is_new(self, node: str) -> bool:
        return not self._tests[node]

    def is_in_doubt(self, node: str, is_early: bool) -> bool:
        known = self._known
        failures = known.evidence.failures.get(node, [])
        if node in self._trusted or node in known.blamed or len(failures) >= _MOST_FAILURES:
            return False
        can_tell = self._domains[node] in known.connected
        return is_early or (can_tell and self._tests[node] - len(failures) < _MOST_PASSES)

    def for_failing_links(self) -> Iterator[Group]:
        """Try each again between two nodes that have passed elsewhere, which settles it."""
        for link, failures in self._known.failing.items():
            if not any(self._trusted.issuperset(pair.nodes) for pair in failures[1:]):
                yield from self._between_good_nodes(link)

    def for_untested_links(self) -> Iterator[Group]:
        for link in combinations(sorted(self._idle), 2):
            if link not in self._known.sound and link not in self._known.failing:
                yield from self._between_good_nodes(link)

    def _between_good_nodes(self, link: Link) -> Iterator[Group]:
        ends = [next((node for node in self._idle[end] if node in self._trusted), "") for end in link]
        if all(ends):
            yield self._take(*ends)

    def for_nodes(self, nodes: list[str]) -> Iterator[Group]:
        waiting = by_switch(nodes, self._domains)
        # The domain with the most nodes left goes first, or its last ones would find no partner.
        while any(waiting.values()):
            node = max(waiting.values(), key=len).pop(0)
            if node in self._idle[self._domains[node]] and (partner := self._partner(node)):
                if partner in (theirs := waiting.get(self._domains[partner], [])):
                    theirs.remove(partner)
                yield self._take(node, partner)

    def _partner(self, node: str) -> str:
        """A node that has failed needs one that has passed, and any other needs one that is as new."""
        is_new, known = self.is_new(node), self._known

        def order(other: str) -> tuple[int, ...]:
            link = known.link((node, other))
            return (
                self._tried[frozenset((node, other))],
                0 if is_new and self.is_new(other) else 1 if other in self._trusted else 2,
                0 if is_new else (link in known.failing) - (link in known.sound),
                self._uses[link],
                -len(self._idle[self._domains[other]]),
            )

        others = (n for domain, idle in self._idle.items() if domain != self._domains[node] for n in idle)
        fit = [n for n in others if n not in known.blamed and self._tried[frozenset((node, n))] < 2]
        if not is_new and self._domains[node] in known.connected:
            # It is better to wait a round than to fail again for a link's sake.
            fit = [n for n in fit if known.link((node, n)) not in known.failing]
        return min(fit, key=order, default="")

    def _take(self, *nodes: str) -> Group:
        for node in nodes:
            self._idle[self._domains[node]].remove(node)
        self._uses[self._known.link(nodes)] += 1
        return tuple(sorted(nodes))
