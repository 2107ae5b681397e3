"""Runs that are disturbed at random moments must end with the same model as one that isn't.

`make chaos` sets CHAOS_MOMENTS to 25 for each test. CHAOS_SEED picks other moments.
"""

import os
import random
import time

import pytest

from tasks.runs.control import cancel_run
from tests.chaos.runs import (
    RUN,
    Detached,
    Flow,
    during_a_restart,
    during_a_snapshot,
    fail_mock_node,
    fail_slurm_node,
)

MOMENTS = int(os.environ.get("CHAOS_MOMENTS", "4"))
SEED = int(os.environ.get("CHAOS_SEED", "1"))
MOMENTS_A_RUN = 7
"""A controller that dies more often within a minute is given up."""
# All compare with the same undisturbed run, and share that group's Prefect server.
pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("flows"), pytest.mark.timeout(900 + 120 * MOMENTS)]
MOCK = {"kind": "mock", "nodes": 16}


def disturb(calm, new_flow, disturbances):
    weights, seconds = calm
    chance, left, number = random.Random(SEED), MOMENTS, 0
    while left:
        flow, planned, number = new_flow(number), min(left, MOMENTS_A_RUN), number + 1
        flow.start()
        try:
            while planned and flow.is_going():
                time.sleep(chance.uniform(0, 0.5 * seconds))
                name = chance.choice(sorted(disturbances))
                if flow.is_going() and disturbances[name](flow, chance):
                    print(f"run {number}: {name}")
                    planned, left = planned - 1, left - 1
            assert flow.finish() == weights
        finally:
            flow.stop()


def cancel_as_it_restarts(run, chance):
    if not run.kill(with_its_job=chance.random() < 0.5):
        return False
    time.sleep(chance.uniform(0, 3))
    cancel_run(run.cluster, run.connection, str(run.dir))
    run.require_nothing_left()
    time.sleep(2)
    assert run.processes() == ([], [])
    state = run.standing()
    assert state.status in ("cancelled", "done")
    assert (state.controller, state.jobs) == (None, [])
    run.start()
    return True


STRIKES_AT_THE_CONTROLLER = {
    "kill the controller": lambda run, _: run.kill(),
    "kill the controller's job": lambda run, _: run.kill(with_its_job=True),
    "cancel as it restarts": cancel_as_it_restarts,
}


def test_on_the_mock(calm, prefect_server, python, tmp_path):
    disturbances = {"kill the flow": lambda flow, _: flow.kill(), "fail a node": fail_mock_node}
    disturb(calm, lambda number: Flow(tmp_path / str(number), MOCK, python), disturbances)


def test_with_a_spare_and_snapshots(calm, prefect_server, python, tmp_path):
    disturbances = {
        "kill the flow": lambda flow, _: flow.kill(),
        "fail a node during a snapshot": during_a_snapshot,
        "fail a node during a restart": during_a_restart,
    }
    train = RUN["train"] | {"spares": 1, "snapshot_every": 2}
    cluster = MOCK | {"nodes": 24}
    # The disturbances wait for their moments themselves.
    disturb(
        (calm[0], 2), lambda number: Flow(tmp_path / str(number), cluster, python, train=train), disturbances
    )
    assert list(tmp_path.glob("*/runs/sample/train/ledger/*/rounds/0002.json"))


@pytest.mark.thorough
def test_a_controller_on_the_mock(calm, python, tmp_path):
    disturbances = STRIKES_AT_THE_CONTROLLER | {"fail a node": fail_mock_node}
    disturb(calm, lambda number: Detached(tmp_path / str(number), MOCK, python), disturbances)


@pytest.mark.slurm
@pytest.mark.thorough
def test_on_slurm(calm, prefect_server, slurm, python, tmp_path):
    disturbances = {
        "kill the flow": lambda flow, _: flow.kill(),
        "fail a node": lambda _, chance: fail_slurm_node(slurm, chance),
        "cut the connection": lambda flow, _: flow.cut_connection(),
    }
    disturb(calm, lambda number: Flow(tmp_path / str(number), slurm.cluster(), python), disturbances)


@pytest.mark.slurm
@pytest.mark.parametrize("place", ["login", "job"])
@pytest.mark.thorough
def test_a_controller_on_slurm(calm, slurm, python, tmp_path, place):
    def new_run(number):
        return Detached(tmp_path / str(number), slurm.cluster(controller={"place": place}), python)

    disturb(
        calm, new_run, STRIKES_AT_THE_CONTROLLER | {"fail a node": lambda _, c: fail_slurm_node(slurm, c)}
    )
