"""Validation where nodes share NVLink domains."""

import random
from itertools import combinations

import pytest

from jobs.contract.validation import Pair
from tasks.validate import views
from tasks.validate.crossings import Crossings, next_crossings
from tasks.validate.pairing import Rules, next_round
from tasks.validate.stage import validate
from tests.validate.conftest import not_healthy

QUICK = {"dcgm": False, "compute": False}


def on_the_mock(mock_run, nodes, size, *faults):
    cluster = {"nodes": nodes, "nodes_per_domain": size, "faults": list(faults)}
    return validate(mock_run(cluster, stages=["validate"], validation=QUICK))


def test_a_fault_between_two_domains_is_named_and_no_node_is_blamed(mock_run):
    # The last node is alone in its domain.
    health = on_the_mock(mock_run, 7, 2, {"kind": "bad_link", "node": "node-00", "peer": "node-02"})
    assert (health.status, list(health.switches), not_healthy(health)) == (
        "fail",
        ["domain-0 to domain-1"],
        {},
    )
    assert "bad link: domain-0 to domain-1" in views.headline(health)
    passed = sorted(pair.bandwidth for pair in health.pairs if pair.result == "pass")
    assert passed[0] < passed[-1] / 3


def test_a_slow_nic_shows_only_across_domains_and_only_its_node_is_blamed(mock_run):
    health = on_the_mock(mock_run, 6, 3, {"kind": "slow_nic", "node": "node-04"})
    assert (not_healthy(health), health.switches) == ({"node-04": "faulty"}, {})
    assert health.nodes["node-04"].reason.startswith("across NVLink domains, all_reduce was slow")
    assert (health.fleet.result, len(health.fleet.nodes)) == ("pass", 5)


def test_a_domain_within_which_nothing_passes_is_named(mock_run):
    faults = [{"kind": "slow_link", "node": f"node-0{number}"} for number in range(4)]
    health = on_the_mock(mock_run, 8, 4, *faults)
    assert (list(health.switches), len(health.avoid)) == (["domain-0"], 4)
    assert not any(node.bad for node in health.nodes.values())


def fleet(*sizes):
    return {f"n{domain}-{n:02d}": f"d{domain}" for domain, size in enumerate(sizes) for n in range(size)}


def swept(domains, outcome, floor=0):
    """`outcome` gives a pair's bandwidth, or None for wrong values."""
    measured, rules, number = [], Rules(floor=floor), 0
    while groups := next_crossings(domains, set(domains), measured, rules):
        number += 1
        used = [node for group in groups for node in group]
        assert (len(used), number < 25) == (len(set(used)), True)
        assert all(domains[one] != domains[other] for one, other in groups)
        for group in groups:
            speed = outcome(group)
            measured.append(
                Pair(nodes=group, round=number, result="pass" if speed else "wrong", bandwidth=speed)
            )
    found = Crossings(domains, measured, rules)
    verdicts = {node: found.verdict(node) for node in domains}
    return sorted(found.faults()), {n for n, v in verdicts.items() if v and (v.bad or v.suspect)}, number


SHAPES = [(18, 18), (18, 18, 18), (18, 17, 9, 18), (3, 3, 3), (18,) * 8, (18, 2)]


@pytest.mark.parametrize("sizes", SHAPES)
def test_a_healthy_fleet_passes_and_any_bad_nic_is_found(sizes):
    domains, chance = fleet(*sizes), random.Random(0)
    assert swept(domains, lambda _: chance.uniform(178, 190))[:2] == ([], set())
    for bad in chance.sample(list(domains), 4):
        for speed in (70, None):
            assert swept(domains, lambda group: speed if bad in group else 186)[:2] == ([], {bad})  # noqa: B023


@pytest.mark.parametrize("sizes", SHAPES[1:5])
def test_any_bad_link_or_uplink_is_named_without_a_floor(sizes):
    domains = fleet(*sizes)

    def slow(is_hit):
        return swept(domains, lambda group: 70 if is_hit({domains[node] for node in group}) else 186)[:2]

    for link in list(combinations(sorted(set(domains.values())), 2))[-6:]:
        assert slow(set(link).issuperset) == ([" to ".join(link)], set())
    assert slow(lambda ends: "d1" in ends) == (["d1"], set())


def test_bad_nics_and_a_bad_link_at_once_are_told_apart():
    chance = random.Random(1)
    for _ in range(40):
        domains = fleet(*chance.choices([18, 17, 9, 4], k=chance.randint(3, 6)))
        nics, link = (
            set(chance.sample(list(domains), 2)),
            sorted(chance.sample(sorted({*domains.values()}), 2)),
        )

        def speed(group, domains=domains, nics=nics, link=link):
            return 70 if nics & set(group) or sorted(domains[node] for node in group) == link else 186

        assert swept(domains, speed, floor=100)[:2] == ([" to ".join(link)], nics)


def test_the_only_link_of_two_domains_is_held_to_the_floor():
    assert swept(fleet(18, 18), lambda _: 70, floor=100)[:2] == (["d0 to d1"], set())


@pytest.mark.parametrize("rules", [{}, {"round_robin": True}, {"group_size": 8}])
def test_the_pairs_that_test_nvlink_never_leave_their_domain(rules):
    domains, measured = fleet(3, 2, 1), []
    rules = Rules(switches=domains, stay_together=True, **rules)
    while groups := next_round(list(domains), set(domains), measured, rules):
        number = 1 + max((pair.round for pair in measured), default=0)
        measured += [
            Pair(nodes=g, round=number, result="pass", bandwidth=70 if "n1-00" in g else 720) for g in groups
        ]
    assert {len({domains[node] for node in pair.nodes}) for pair in measured} == {1}
    assert {node for pair in measured for node in pair.nodes} == domains.keys() - {"n2-00"}
