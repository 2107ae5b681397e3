"""Whom failures are laid on, in simulated fleets."""

import random

import pytest

from jobs.contract.failures import Failure
from tasks.runtime.work import Outcome
from tasks.train.recovery import blame

DAY = 24 * 3600


class Fleet:
    """Runs attempts as the flow does, on a scheduler that takes any of the nodes that it may."""

    def __init__(self, count, spares, seed=0, retries=5):
        self.nodes, self.size, self.retries = [f"n{n:04d}" for n in range(count)], count - spares, retries
        self.chance, self.outcomes, self.spares = random.Random(seed), [], spares

    def next_nodes(self, now=0):
        common, _ = blame.in_every_failure(self.outcomes, (), now)
        avoided = set(
            blame.to_avoid(list(blame.suspects(self.outcomes, now)), [], common, self.spares, self.spares)
        )
        return tuple(
            sorted(self.chance.sample([node for node in self.nodes if node not in avoided], self.size))
        )

    def run(self, fails, max_skips=0):
        """`fails(nodes)` gives an ending's fields, or None. Returns the ending that stopped the run."""
        while found := fails(nodes := self.next_nodes()):
            failure = Failure(**{"kind": "fault", "nodes": nodes, "step": 3} | found)
            if failure.cause.is_bad_step:
                failure = blame.bad_step_verdict(failure, self.outcomes, "id", max_skips)
            else:
                failure = blame.verdict(failure, False, self.outcomes)
            self.outcomes.append(Outcome(endings={0: failure}, ended=0))
            if (
                failure.kind == "mistake"
                or sum(each.fruitless_fault for each in self.outcomes) > self.retries
            ):
                return failure
        return None


def named(node):
    return {"cause": "gpu_error", "culprit": node, "message": f"failed: A GPU of {node} failed. ECC"}


def unknown(node, words="KeyError: 17"):
    return {
        "kind": "mistake",
        "cause": "error",
        "culprit": node,
        "unexplained": True,
        "message": f"{words} on {node}",
    }


def fleets():
    for seed, count in enumerate([3, 4, 8, 9, 33, 128, 500, 1024] * 3):
        chance = random.Random(seed)
        yield Fleet(count, chance.randint(1, max(1, min(8, count - 2))), seed), chance


@pytest.mark.parametrize("evidence", [named, unknown])
def test_a_node_that_the_evidence_names_is_out_after_one_attempt(evidence):
    for fleet, chance in fleets():
        bad = chance.choice(fleet.nodes)
        assert fleet.run(lambda nodes, bad=bad: bad in nodes and evidence(bad)) is None
        assert list(blame.suspects(fleet.outcomes, 0)) == [bad] * len(fleet.outcomes)


@pytest.mark.parametrize("cause", ["hang", "peer_lost"])
def test_with_no_evidence_the_spares_go_round_and_the_error_says_what_is_ruled_out(cause):
    stopped = 0
    for fleet, chance in fleets():
        bad = chance.choice(fleet.nodes)
        last = fleet.run(lambda nodes, bad=bad: bad in nodes and {"cause": cause})
        assert not blame.suspects(fleet.outcomes, 0)
        if last:
            stopped += 1
            common, failures = blame.in_every_failure(fleet.outcomes, (), 0)
            assert (len(common), failures, bad in common) == (fleet.size - 5 * fleet.spares, 6, True)
            assert last.findings.endswith(f"In all 6 failed jobs: {blame.fold(common)}.")
            assert "Ruled out, as it also failed without them: n" in last.findings
        elif fleet.outcomes:
            assert all(bad not in fleet.next_nodes() for _ in range(5))
    assert 0 < stopped < 24


@pytest.mark.parametrize(
    "bug",
    [
        lambda nodes, chance: unknown(chance.choice(nodes)),
        lambda nodes, chance: unknown(nodes[0], "".join(chance.sample("abcdefgh", 8))),
        lambda nodes, chance: named(nodes[-1]),
        lambda nodes, chance: {
            "cause": "hang",
            "culprit": nodes[0],
            "message": f"Rank 0 on {nodes[0]} stopped",
        },
    ],
)
def test_a_bug_stops_the_run_within_three_attempts_and_leaves_no_suspect(bug):
    for fleet, chance in fleets():
        last = fleet.run(lambda nodes, chance=chance: bug(nodes, chance))
        assert (last.kind, "no node is to blame" in last.findings) == ("mistake", True)
        assert len(fleet.outcomes) <= 3
        assert (blame.suspects(fleet.outcomes, 0), blame.in_every_failure(fleet.outcomes, (), 0)[0]) == (
            {},
            [],
        )


def test_an_unknown_error_gets_one_more_try_also_with_no_spare():
    fleet = Fleet(2, 0)
    assert "no spare" in fleet.run(lambda nodes: unknown(nodes[0])).findings
    assert len(fleet.outcomes) == 2


@pytest.mark.parametrize("cause", ["out_of_memory", "disk_full", "error"])
def test_a_known_error_of_the_users_stops_at_once(cause):
    fleet = Fleet(8, 2)
    fleet.run(lambda nodes: {"kind": "mistake", "cause": cause})
    assert len(fleet.outcomes) == 1


def test_hardware_that_fails_at_other_steps_or_dies_is_never_the_jobs():
    for failure in (
        lambda n, s: named(n[0]) | {"step": s},
        lambda n, s: named(n[0]) | {"cause": "node_failed"},
    ):
        steps = [1, 2, 3, 4]
        assert Fleet(64, 8).run(lambda nodes, f=failure, steps=steps: steps and f(nodes, steps.pop())) is None


def test_a_suspect_comes_back_after_a_day_and_stays_out_longer_if_it_fails_again():
    def failed(at):
        return Outcome(endings={0: Failure(kind="fault", **named("a"))}, ended=at)

    assert [list(blame.suspects([failed(0)], days * DAY)) for days in (0.9, 1.1)] == [["a"], []]
    assert [list(blame.suspects([failed(0), failed(2 * DAY)], d * DAY)) for d in (3.9, 4.1)] == [["a"], []]
    trained = Outcome(
        endings={0: Failure(kind="fault", cause="timed_out", nodes=("a",))}, ended=1, progressed=True
    )
    assert not blame.suspects([failed(0), trained], 2)


def test_the_nodes_behind_a_switch_are_avoided_all_or_none():
    assert blame.to_avoid(["x"], [["a", "b"]], [], spares=3, idle=0) == ["x", "a", "b"]
    assert blame.to_avoid(["x"], [["a", "b"]], [], spares=2, idle=0) == ["x"]


def nan(node):
    return {"kind": "mistake", "cause": "not_finite", "culprit": node, "batches": 1, "message": "NaN.\nFork."}


def test_a_nan_that_is_gone_on_other_nodes_leaves_its_node_suspected():
    fleet = Fleet(4, 1)
    bad = []
    assert fleet.run(lambda nodes: not bad and not bad.append(nodes[0]) and nan(nodes[0])) is None
    assert (list(blame.suspects(fleet.outcomes, 0)), blame.skips_in(fleet.outcomes, "id")) == (bad, {})


@pytest.mark.parametrize("allowed", [0, 1, 8])
def test_a_nan_that_recurs_is_skipped_as_often_as_allowed_and_then_stops_the_run(allowed):
    fleet = Fleet(4, 1)
    last = fleet.run(lambda nodes: nan(nodes[0]), allowed)
    assert (last.kind, "Fork." in last.message, "max_skips" in last.findings) == ("mistake", True, True)
    assert (blame.skips_in(fleet.outcomes, "id")[3], len(fleet.outcomes)) == (allowed, allowed + 2)
    assert not blame.skips_in(fleet.outcomes, "another run's")
    assert not blame.suspects(fleet.outcomes, 0)
