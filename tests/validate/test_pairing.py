"""The pairing and the blame, against simulated fleets."""

import random
from itertools import combinations

import pytest

from jobs.contract.validation import Pair
from tasks.validate.network import failed_as_a_whole, missed_crossings, sweep_uplinks
from tasks.validate.pairing import Evidence, Rules, by_switch, next_round, verdicts

SPEED = 180.0


def names(count):
    return [f"n{number:04d}" for number in range(count)]


def sweep(nodes, measure, rules=Rules()):  # noqa: B008
    """`measure(group, round)` gives a bandwidth, a result, or the fields of a pair."""
    measured, rounds = [], 0
    while groups := next_round(nodes, set(nodes), measured, rules):
        rounds += 1
        members = [node for group in groups for node in group]
        assert len(members) == len(set(members)), "a node is in two groups at once"
        assert len({len(group) for group in groups}) == 1
        for group in groups:
            found = measure(group, rounds)
            if not isinstance(found, dict):
                found = (
                    {"result": found} if isinstance(found, str) else {"result": "pass", "bandwidth": found}
                )
            measured.append(Pair(nodes=group, round=rounds, **found))
    judged, cause = verdicts(nodes, Evidence(measured, rules))
    return judged, cause, measured


def fleet(defects, rng=None):
    """A defect is a share of the healthy speed, `wrong` or `error`."""

    def measure(group, _):
        present = [defects[node] for node in group if node in defects]
        noise = rng.gauss(1, 0.03) if rng else 1
        return next((kind for kind in ("error", "wrong") if kind in present), None) or (
            SPEED * min(present, default=1) * noise
        )

    return measure


def having(judged, verdict):
    return {node for node, health in judged.items() if health.verdict == verdict}


@pytest.mark.parametrize("floor", [0, 150])
@pytest.mark.parametrize(("sizes", "seeds"), [(range(3, 21), 25), ((33, 64, 127, 256), 4), ((1023, 1024), 1)])
def test_every_bad_node_is_named_and_no_other_within_three_rounds(sizes, seeds, floor):
    for count in sizes:
        for seed in range(seeds):
            rng = random.Random(f"{count} {seed} {floor}")
            nodes = names(count)
            bad = rng.sample(nodes, rng.randint(0, count // 5) if seed % 2 else count // 5)
            defects = {node: rng.choice([rng.uniform(0.05, 0.7), 0.5, "wrong", "error"]) for node in bad}
            judged, cause, measured = sweep(nodes, fleet(defects, rng), Rules(floor=floor))
            case = f"{count} nodes, seed {seed}"
            assert having(judged, "faulty") == set(bad), case
            assert having(judged, "healthy") == set(nodes) - set(bad), case
            assert measured[-1].round <= 3, case
            assert not cause


def test_a_healthy_even_fleet_takes_one_round_and_one_bad_node_two():
    assert sweep(names(8), fleet({}))[2][-1].round == 1
    judged, _, measured = sweep(names(8), fleet({"n0003": 0.4}))
    assert measured[-1].round == 2
    assert "72 GB/s is under 85% of the fleet's median of 180" in judged["n0003"].reason


@pytest.mark.parametrize("count", [3, 4, 5])
@pytest.mark.parametrize("defect", [0.5, "wrong", "error"])
def test_one_bad_node_of_a_few_is_found_in_any_place(count, defect):
    for bad in names(count):
        judged, _, measured = sweep(names(count), fleet({bad: defect}))
        assert having(judged, "healthy") == set(names(count)) - {bad}
        assert having(judged, "faulty") == {bad}
        assert measured[-1].round <= 3


def test_slow_nodes_in_most_pairs_do_not_become_the_standard():
    for bad in combinations(names(8), 3):
        judged, _, _ = sweep(names(8), fleet(dict.fromkeys(bad, 0.5)))
        assert having(judged, "faulty") == set(bad)
        assert len(having(judged, "healthy")) == 5


def test_a_failure_that_passes_is_only_a_warning():
    judged, _, _ = sweep(
        names(8), lambda group, number: "error" if "n0000" in group and number == 1 else SPEED
    )
    assert len(having(judged, "healthy")) == 8
    assert "failed with n0001" in judged["n0000"].warnings[0]


def test_wrong_values_seen_once_are_never_retried_into_a_pass():
    judged, _, _ = sweep(
        names(8), lambda group, number: "wrong" if "n0000" in group and number == 1 else SPEED
    )
    assert having(judged, "faulty") == {"n0000", "n0001"}
    assert judged["n0000"].suspect
    assert judged["n0001"].suspect


def test_wrong_values_that_come_back_after_a_pass_name_their_node():
    judged, _, _ = sweep(
        names(8), lambda group, number: "wrong" if "n0000" in group and number != 2 else SPEED
    )
    assert having(judged, "faulty") == {"n0000"}
    assert not judged["n0000"].suspect


def test_a_slow_partner_does_not_explain_wrong_values():
    def measure(group, number):
        return "wrong" if number == 1 and "n0000" in group else fleet({"n0001": 0.5})(group, number)

    judged, _, _ = sweep(names(8), measure)
    assert judged["n0000"].verdict != "healthy"


@pytest.mark.parametrize("defect", [0.5, "wrong", "error"])
@pytest.mark.parametrize("healthy", [0, 2])
def test_when_nearly_everything_fails_no_node_is_blamed(defect, healthy):
    judged, cause, _ = sweep(names(16), fleet(dict.fromkeys(names(16)[healthy:], defect)), Rules(floor=150))
    assert "cluster-wide" in cause
    assert len(having(judged, "untested")) == 16 - healthy


def test_two_nodes_that_fail_together_are_too_few_to_tell():
    judged, cause, _ = sweep(names(2), fleet({"n0001": "error"}))
    assert "too few good nodes" in cause
    assert having(judged, "untested") == set(names(2))


def test_a_node_whose_jobs_never_start_is_untested_and_its_partner_gets_another():
    judged, cause, _ = sweep(names(8), lambda group, _: "not_run" if "n0002" in group else SPEED)
    assert having(judged, "untested") == {"n0002"}
    assert not judged["n0002"].suspect
    assert not cause


def test_a_socket_fallback_is_a_setting():
    def measure(group, _):
        fallen = {"bandwidth": 2.0, "on_sockets": ("n0005",)} if "n0005" in group else {"bandwidth": SPEED}
        return {"result": "pass", **fallen}

    judged, _, _ = sweep(names(8), measure)
    assert having(judged, "misconfigured") == {"n0005"}
    assert "NCCL_IB_DISABLE" in judged["n0005"].reason


@pytest.mark.parametrize("count", [6, 7])
def test_a_round_robin_runs_every_pair_once_and_shows_a_bad_link(count):
    link = {"n0001", "n0004"}
    rules = Rules(round_robin=True)
    judged, _, measured = sweep(names(count), lambda group, _: 60.0 if set(group) == link else SPEED, rules)
    assert sorted(tuple(sorted(pair.nodes)) for pair in measured) == list(combinations(names(count), 2))
    assert len(having(judged, "healthy")) == count
    assert {node for node, health in judged.items() if health.warnings} == link


@pytest.mark.parametrize("defect", [0.5, "wrong", "error"])
def test_larger_groups_are_followed_by_pairs_that_name_the_node(defect):
    judged, _, measured = sweep(names(18), fleet({"n0006": defect, "n0017": defect}), Rules(group_size=4))
    assert {len(pair.nodes) for pair in measured if pair.round == 1} == {4}
    assert having(judged, "faulty") == {"n0006", "n0017"}
    assert len(having(judged, "healthy")) == 16


def racks(count, size):
    return {node: f"s{number // size:02d}" for number, node in enumerate(names(count))}


@pytest.mark.parametrize("defect", [0.3, "error"])
@pytest.mark.parametrize(
    ("count", "size"), [(9, 3), (12, 4), (25, 5), (63, 7), (256, 16), (1024, 32), (1023, 31)]
)
def test_a_bad_uplink_is_named_as_its_switch_beside_bad_nodes_and_blames_no_node(count, size, defect):
    for seed in range(3 if count < 500 else 1):
        rng, switches = random.Random(f"{count} {seed}"), racks(count, size)
        bad_switch = rng.choice(sorted(set(switches.values())))
        bad_nodes = {rng.choice(names(count)): 0.5} if size > 3 else {}

        def measure(group, number, switches=switches, bad_switch=bad_switch, bad_nodes=bad_nodes, rng=rng):
            ends = {switches[node] for node in group}
            uplink = {group[0]: defect} if len(ends) > 1 and bad_switch in ends else {}
            return fleet(bad_nodes | uplink, rng)(group, number)

        def run(groups, measure=measure):
            found = [measure(group, 0) for group in groups]
            results = [
                {"result": f} if isinstance(f, str) else {"result": "pass", "bandwidth": f} for f in found
            ]
            return [Pair(nodes=group, round=0, **each) for group, each in zip(groups, results, strict=True)]

        judged, cause, _ = sweep(names(count), measure, Rules(switches=switches))
        assert (having(judged, "healthy"), cause) == (set(names(count)) - set(bad_nodes), "")
        islands = by_switch(sorted(having(judged, "healthy")), switches)
        assert list(sweep_uplinks(islands, SPEED, run)) == [bad_switch]


def test_a_switch_whose_every_node_fails_is_named_in_their_place():
    switches = racks(16, 4)
    judged, _, _ = sweep(names(16), fleet(dict.fromkeys(names(16)[4:9], 0.5)), Rules(switches=switches))
    assert list(failed_as_a_whole(judged, switches)) == ["s01"]


def behind(switches, bad_switch, defect):
    def measure(group, _):
        ends = {switches[node] for node in group}
        return defect if len(ends) > 1 and bad_switch in ends else SPEED

    return measure


@pytest.mark.parametrize("defect", [0.3 * SPEED, "error"])
@pytest.mark.parametrize(("count", "verdict"), [(6, "healthy"), (4, "untested")])
def test_a_node_with_no_partner_at_its_switch_is_not_blamed_for_another_uplink(count, verdict, defect):
    switches = racks(count, 2)
    judged, _, _ = sweep(names(count)[1:], behind(switches, "s01", defect), Rules(switches=switches))
    assert [health.verdict for health in judged.values()] == [verdict] + ["healthy"] * (count - 2)


def test_a_failure_beside_a_faulty_node_is_no_suspicion_of_one_whose_retests_never_ran():
    def measure(group, _):
        return "error" if "n0000" in group else "not_run" if "n0001" in group else SPEED

    judged, _, _ = sweep(names(8), measure)
    assert having(judged, "faulty") == {"n0000"}
    assert (judged["n0001"].verdict, judged["n0001"].suspect) == ("untested", False)


def switches_named(count, defect, never_runs):
    """The switch s01 is bad. `never_runs(ends, round)` says which crossings aren't launched."""
    switches, rounds = racks(2 * count, 2), []

    def measured(group):
        if never_runs({switches[node] for node in group}, len(rounds)):
            return Pair(nodes=group, round=0, result="not_run", detail="no launch")
        if (found := behind(switches, "s01", defect)(group, 0)) == "error":
            return Pair(nodes=group, round=0, result="error")
        return Pair(nodes=group, round=0, result="pass", bandwidth=found)

    def run(groups):
        rounds.append([measured(group) for group in groups])
        return rounds[-1]

    named = list(sweep_uplinks(by_switch(list(switches), switches), SPEED, run))
    return named, missed_crossings([pair for pairs in rounds for pair in pairs], switches)


@pytest.mark.parametrize("defect", [0.3 * SPEED, "error"])
@pytest.mark.parametrize("count", [3, 4, 5])
@pytest.mark.parametrize("missed", [1, 2, 3])
def test_a_round_across_switches_that_never_ran_changes_no_verdict(count, defect, missed):
    assert switches_named(count, defect, lambda _, done: done + 1 == missed)[0] == ["s01"]


@pytest.mark.parametrize("count", [3, 4, 5])
def test_a_switch_that_could_only_be_tested_against_a_bad_one_is_not_named(count):
    named, notes = switches_named(count, "error", lambda ends, _: "s00" in ends and "s01" not in ends)
    assert named == ["s01"]
    assert "The all_reduce between switches s00 and s02 didn't run: no launch." in notes
