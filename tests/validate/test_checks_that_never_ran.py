"""Checks that the scheduler refuses, kills or loses, with the endings that a real Slurm gives them."""

from dataclasses import replace

import pytest

from blocks.job import State
from blocks.mock.fields import MockFields
from jobs.contract.failures import Failure
from tasks.runtime.context import Context
from tests.validate.conftest import not_healthy

pytestmark = pytest.mark.slow
REFUSED = (
    Failure(kind="mistake", cause="error", message="failed with exit code 168.", exit_code=168),
    "srun: error: Application launch failed: Job credential revoked\nsrun: Job step aborted\n",
)
KILLED = (
    Failure(kind="fault", cause="killed", message="was killed by a signal.", exit_code=143),
    "inventory begin node.sh\nsrun: forcing job termination\n",
)
NODE_FAILED = (Failure(kind="fault", cause=State.NODE_FAILED, message="lost a node."), "")
OVERDUE = (Failure(kind="fault", cause="deadline", message="passed its deadline."), "pyxis: importing\n")


@pytest.fixture
def with_bad_switch(validated, monkeypatch):
    """Validates three switches of two nodes, of which switch-1 is bad, and a seventh node at the last.

    `spoil(check, nodes, run)` may give the ending and the log to take the place of a group's own.
    """
    survey = Context.survey

    def validation(spoil, **settings):
        def spoiled(ctx, job, folder, *limits):
            found = survey(ctx, job, folder, *limits)
            endings, logs = dict(found.endings), dict(found.logs)
            for element, nodes in job.pinned.items():
                if instead := spoil(folder.rpartition("/")[2], set(nodes), ctx.run):
                    endings[element], logs[element] = instead
            return replace(found, endings=endings, logs=logs)

        monkeypatch.setattr(Context, "survey", spoiled)
        switches = {f"node-0{number}": f"switch-{min(number // 2, 2)}" for number in range(7)}
        monkeypatch.setattr(MockFields, "switches", lambda _: switches)
        faults, settings = {"node-02": "bad_switch"}, settings | {"start_within": 120}
        return validated(faults, {"nodes": 7, "nodes_per_switch": 2}, dcgm=False, compute=False, **settings)

    return validation


@pytest.mark.parametrize(
    "ended", [{"node-00": REFUSED}, {"node-01": KILLED, "node-04": NODE_FAILED}], ids=["refused", "killed"]
)
def test_a_step_that_ends_with_another_nodes_prolog_is_run_again(with_bad_switch, ended):
    def spoil(check, nodes, run):
        if (check, nodes) == ("inventory", {"node-06"}):
            run.nodes.drain("node-06", "Prolog error")
            return NODE_FAILED
        return check == "inventory" and ended.get(min(nodes))

    health = with_bad_switch(spoil)
    assert (list(health.switches), not_healthy(health)) == (["switch-1"], {"node-06": "faulty"})
    assert (health.fleet.result, len(health.fleet.nodes)) == ("pass", 4)


@pytest.mark.parametrize("ending", [REFUSED, pytest.param(OVERDUE, marks=pytest.mark.thorough)])
def test_a_probe_that_is_never_launched_blames_neither_node_nor_switch(with_bad_switch, ending):
    health = with_bad_switch(lambda _, nodes, run: len(nodes) > 1 and "node-06" in nodes and ending)
    assert (list(health.switches), not_healthy(health)) == (["switch-1"], {"node-06": "untested"})
    assert not health.avoid
    assert {pair.result for pair in health.pairs if "node-06" in pair.nodes} == {"not_run"}


def test_a_node_that_fails_during_a_crossing_is_blamed_in_place_of_its_switch(with_bad_switch):
    def spoil(check, nodes, run):
        if nodes == {"node-00", "node-04"}:
            run.nodes.drain("node-04", "Prolog error")
            return NODE_FAILED
        return None

    health = with_bad_switch(spoil)
    assert (list(health.switches), not_healthy(health)) == (["switch-1"], {"node-04": "faulty"})
    assert (health.fleet.result, len(health.fleet.nodes)) == ("pass", 4)


def test_a_node_on_which_no_job_ever_starts_is_still_kept_from_training(with_bad_switch):
    health = with_bad_switch(lambda _, nodes, run: nodes == {"node-06"} and REFUSED, nodelist="node-[04-06]")
    assert (not_healthy(health), list(health.avoid)) == ({"node-06": "misconfigured"}, ["node-06"])


def test_wrong_values_stand_though_the_probe_was_then_killed(validated, tools, tmp_path):
    once = f'mkdir {tmp_path}/seen 2>/dev/null || exec "$REAL" "$@"'
    corrupt = 'PF_MOCK_FAULTS=node-00=wrong_values "$REAL" "$@"'
    probe = f"[ $PF_NODE = node-00 ] || exit 0; {once}; {corrupt}; exit 143"
    health = validated(cluster={"nodes": 2, **tools(all_reduce_perf=probe)}, dcgm=False, compute=False)
    assert [pair.result for pair in health.pairs] == ["wrong"]
