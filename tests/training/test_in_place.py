"""Restarts within one job, with real training, against a run that nothing disturbs."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest

from jobs.contract.rounds import Round
from tasks.train.stage import train
from tasks.training_state import training_ledger
from tests.conftest import wait_for
from tests.training.healing import opened
from tests.training.samples import largest_difference

pytestmark = pytest.mark.slow

# Each line of the file `plan` is: what, the round, the step, the node's rank. It strikes once.
PLANTED = """
import os, runpy, signal, sys, time
from pathlib import Path
from jobs.contract import pace
from jobs.contract.placement import Placement
from jobs.training.agent import vault
from jobs.training.batches import Batches
from jobs.training.learner import Learner

pace._LEAST_ON_CPUS = 6
HERE = Path(__file__).parent

def strike(place, step):
    here = Placement()
    for line in (HERE / "plan").read_text().splitlines():
        where, what, *when = line.split()
        if where == place and list(map(int, when)) == [here.round, step, here.node_rank]:
            if what == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            if what == "raise":
                raise KeyError("planted")
            if what == "wait":
                (HERE / "waiting").write_text(f"{here.node} {os.getpid()}")
                while (HERE / "waiting").exists():
                    time.sleep(0.05)
            else:
                time.sleep({"hang": 900, "linger": 14}[what])

def around(owner, name, place, step_of):
    inner = getattr(owner, name)
    def planted(*arguments):
        strike(place, step_of(*arguments))
        return inner(*arguments)
    setattr(owner, name, planted)

around(Learner, "learn", "step", lambda self, step, *rest: step)
around(Learner, "__init__", "start", lambda *rest: 0)
around(Batches, "_read", "disk", lambda self, index: index + 1)
around(vault, "put", "snapshot", lambda seat, key, part, content: part.step)
sys.argv = sys.argv[1:]
runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
"""


@pytest.fixture
def planted(tmp_path, preloaded_python):
    """Gives an interpreter whose training follows these lines."""

    def interpreter(*lines, folder=tmp_path, python=preloaded_python):
        (folder / "planted.py").write_text(PLANTED)
        (folder / "plan").write_text("\n".join(lines))
        (wrapper := folder / "python").write_text(
            f'#!/bin/sh\n[ "$2" = jobs.training.pretrain ] || exec {python} "$@"\nshift\n'
            f'PYTHONPATH={folder}:$PYTHONPATH exec {python} -m planted "$@"\n'
        )
        wrapper.chmod(0o755)
        return str(wrapper)

    return interpreter


def outputs_of(run):
    return run.report.state.stages["train"].outputs


def rounds_of(run):
    [attempt] = training_ledger(run).attempts()
    paths = sorted(Path(attempt.job.folder, "rounds").glob("[0-9]*.json"))
    return [Round.model_validate_json(path.read_bytes()) for path in paths]


def causes_and_losses(run):
    rows = outputs_of(run)["interruptions"]
    return [row["cause"] for row in rows], max(row["steps lost"] for row in rows)


def require_every_second(run):
    outputs, [(attempt, outcome)] = outputs_of(run), training_ledger(run).history()
    spent = outputs["useful_seconds"] + sum(outputs["lost_seconds"].values())
    assert (
        spent
        == pytest.approx(outputs["seconds"])
        == pytest.approx(outcome.ended - attempt.submitted, abs=0.01)
    )
    assert outputs["goodput"] == pytest.approx(outputs["useful_seconds"] / spent, abs=1e-3)
    assert all(outputs["lost_seconds"][kind] > 0 for kind in ("start_up", "saves", "validation", "restart"))


@contextmanager
def training(run, corpus):
    with ThreadPoolExecutor(1) as thread:
        future = thread.submit(train, run, corpus, None)
        try:
            yield future
        except BaseException:
            run.dispatcher.markers.cancel()
            raise


def held_at(folder, future):
    """The node and the process that wait where the plan says."""
    path = folder / "waiting"
    wait_for(lambda: future.done() or (path.exists() and path.read_text()), 400)
    assert not future.done(), future.result()
    node, process = path.read_text().split()
    return node, int(process)


def test_one_spare_outlasts_the_loss_of_rank_0_of_another_node_and_a_hang(mock, corpus, undisturbed, witness):
    faults = [
        {"kind": "dies", "node": "node-00", "at_step": 7},
        {"kind": "dies", "at_step": 22},
        {"kind": "hangs", "at_step": 37},
    ]
    with opened(mock(faults=faults), spares=1, snapshot_every=5, checkpoint_every=1000) as run:
        seen = witness(run)
        trained, outputs, rounds = train(run, corpus, None), outputs_of(run), rounds_of(run)
        ledger = training_ledger(run)
        assert largest_difference(trained.checkpoint.path, undisturbed.checkpoint.path) == 0
        assert (trained.first_loss, trained.final_loss) == (undisturbed.first_loss, undisturbed.final_loss)
        causes, most_lost = causes_and_losses(run)
        assert causes == ["node_failed", "node_failed", "hang"] and most_lost <= 5
        assert [each.cause for each in ledger.outcome(1).restarts] == causes
        assert [[seat.node[-1] for seat in each.members] for each in rounds] == [
            *map(list, ["01", "21", "23", "24", ""])
        ]
        assert list(ledger.excluded()) == outputs["excluded_nodes"] == outputs["replaced_nodes"]
        assert outputs["replaced_nodes"] == ["node-00", "node-01", "node-03"]
        assert outputs["spare_node_hours"] > 0 and outputs["lost_seconds"]["detection"] > 10
        require_every_second(run)
    assert seen.messages == [*(f"run restarts ({cause})" for cause in causes), "run is trained"]


def test_with_no_spare_crashes_and_a_hang_restart_on_the_same_nodes_and_a_slow_disk_is_no_hang(
    mock, corpus, undisturbed, planted
):
    plan = ["snapshot kill 0 10 1", "start raise 1 0 0", "disk linger 2 14 1", "step hang 2 23 0"]
    cluster = mock().model_copy(update={"python": planted(*plan)})
    with opened(cluster, snapshot_every=5, hang_timeout="auto", checkpoint_every=1000, spares=1) as run:
        trained, rounds = train(run, corpus, None), rounds_of(run)
        assert largest_difference(trained.checkpoint.path, undisturbed.checkpoint.path) == 0
        assert causes_and_losses(run) == (["killed", "error", "hang"], 5)
    assert [each.snapshot.step for each in rounds[1:4]] == [5, 5, 20]
    assert rounds[3].after.failure.culprit == rounds[2].members[0].node
