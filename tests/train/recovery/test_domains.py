"""Spares where nodes share NVLink domains."""

import pytest

from jobs.contract.errors import Mistake
from jobs.contract.rounds import InPlace, Participant, Report
from jobs.train.recovery import policy
from tasks.train.preflight import check_training

DOMAINS = dict(zip("abcdef", "xyxyxy", strict=True))
SETTINGS = InPlace(files={4: ""}, domains=DOMAINS)
PARTICIPANTS = [Participant(id=name, node=name, address="", port=0) for name in DOMAINS]


def without(last, *lost):
    living = [each for each in PARTICIPANTS if each.id not in lost]
    reports = {each.id: Report(step=7) for each in living}
    return policy.next_round(
        SETTINGS, last, policy.Findings(0, living, reports, dict.fromkeys(lost, "node_failed")), 1
    )


def ranks(current):
    return "".join(member.node for member in current.members)


def test_each_domain_keeps_a_spare_which_takes_the_rank_of_its_own_lost_node():
    first = policy.first_round(SETTINGS, PARTICIPANTS, 0, 0)
    assert ranks(first) == "acbd"
    assert [ranks(without(first, *lost)) for lost in ("b", "c", "ad")] == ["acfd", "aebd", "ecbf"]
    # With none left in its domain, training goes on over the network.
    assert ranks(without(without(first, "b"), "b", "d")) == "acfe"


def test_spares_that_leave_a_domain_without_one_are_refused(mock_run):
    with pytest.raises(Mistake, match="Set it to 2"):
        check_training(mock_run({"nodes_per_domain": 3}, train={"nodes": 4, "spares": 1}))
