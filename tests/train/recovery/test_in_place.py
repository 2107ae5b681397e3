"""Restarts within one job, with real training, against a run that nothing disturbs."""

import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

from blocks.mock.spool import NodeMark, Spool
from jobs.contract.errors import Mistake
from jobs.contract.rounds import Round
from jobs.train.recovery.rendezvous_store import RendezvousStore
from tasks.lineage.training_state import training_ledger
from tasks.train.recovery.spares import kept_off
from tasks.train.stage import train
from tests.clusters.kubernetes.fixtures import kubernetes, kubernetes_lab  # noqa: F401
from tests.conftest import wait_for
from tests.train.recovery.healing import nodes_of_attempts, opened
from tests.train.samples import events_in, largest_difference, make_corpus

pytestmark = pytest.mark.slow

# Each line of the file `plan` is: where, what, the round, the step, the node's rank. It strikes once.
PLANTED = """
import os, runpy, signal, sys, time
from pathlib import Path
from jobs.contract import pace
from jobs.contract.placement import Placement
from jobs.train.recovery import snapshot_server
from jobs.train.data.batches import Batches
from jobs.train.checkpoints import store
from jobs.train.engines.torch.learner import Learner

pace._LEAST_ON_CPUS = 5
HERE = Path(__file__).parent

def strike(place, step):
    here = Placement()
    for line in (HERE / "plan").read_text().splitlines():
        where, what, *when = line.split()
        if where == place and list(map(int, when)) == [here.round, step, here.node_rank]:
            if what == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            if what == "freeze":
                agent = Path(f"/proc/{os.getppid()}/stat").read_text().rpartition(")")[2].split()[1]
                for process in (int(agent), os.getpid()):
                    os.kill(process, signal.SIGSTOP)
            if what == "raise":
                raise KeyError("planted")
            if what == "wait":
                (HERE / "waiting").write_text(f"{here.node} {os.getpid()}")
                while (HERE / "waiting").exists():
                    time.sleep(0.05)
            else:
                time.sleep({"hang": 900, "linger": 9}[what])

def around(owner, name, place, step_of):
    inner = getattr(owner, name)
    def planted(*arguments):
        strike(place, step_of(*arguments))
        return inner(*arguments)
    setattr(owner, name, planted)

around(Learner, "learn", "step", lambda self, step, *rest: step)
around(Learner, "__init__", "start", lambda *rest: 0)
around(Batches, "_read", "disk", lambda self, index: index + 1)
around(store, "_sync_folder", "commit", lambda folder: store.read(folder).step if store.read(folder) else 0)
around(snapshot_server, "put", "snapshot", lambda participant, key, part, content: part.step)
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
            f'#!/bin/sh\n[ "$2" = jobs.train.engines.torch.pretrain ] || exec {python} "$@"\nshift\n'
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
        assert causes == ["node_failed", "node_failed", "hang"]
        assert most_lost <= 5
        assert [each.cause for each in ledger.outcome(1).restarts] == causes
        assert [[participant.node[-1] for participant in each.members] for each in rounds] == [
            *map(list, ["01", "21", "23", "24", ""])
        ]
        assert list(ledger.excluded()) == outputs["excluded_nodes"] == outputs["replaced_nodes"]
        assert outputs["replaced_nodes"] == ["node-00", "node-01", "node-03"]
        assert outputs["spare_node_hours"] > 0
        assert outputs["lost_seconds"]["detection"] > 10
        require_every_second(run)
    assert seen.messages == [*(f"run restarts ({cause})" for cause in causes), "run is trained"]


@pytest.mark.thorough
def test_a_spare_of_its_own_nvlink_domain_takes_the_place_of_a_lost_node(mock, corpus, undisturbed):
    cluster = mock(nodes=4, nodes_per_domain=2, faults=[{"kind": "dies", "node": "node-02", "at_step": 22}])
    with opened(cluster, spares=2, snapshot_every=5) as run:
        trained = train(run, corpus, None)
        assert [[member.node[-1] for member in each.members] for each in rounds_of(run)] == [
            *map(list, ["02", "03", ""])
        ]
    assert largest_difference(trained.checkpoint.path, undisturbed.checkpoint.path) == 0


def test_with_no_spare_a_crash_and_a_hang_restart_on_the_same_nodes_and_a_slow_disk_is_no_hang(
    mock, corpus, undisturbed, planted
):
    plan = ["snapshot kill 0 10 1", "step hang 1 23 0", "disk linger 2 34 1"]
    cluster = mock().model_copy(update={"python": planted(*plan)})
    with opened(cluster, snapshot_every=5, hang_timeout="auto", checkpoint_every="auto") as run:
        trained, rounds = train(run, corpus, None), rounds_of(run)
        assert largest_difference(trained.checkpoint.path, undisturbed.checkpoint.path) == 0
        assert causes_and_losses(run) == (["killed", "hang"], 5)
        assert outputs_of(run)["lost_seconds"]["repeated_steps"] > 0
        assert outputs_of(run)["lost_seconds"]["detection"] < 60
    assert [(each.snapshot.step, each.members) for each in rounds[1:3]] == [
        (n, rounds[0].members) for n in (5, 20)
    ]
    assert "Rank 0 on node-00 stopped at" in rounds[2].after.failure.message


def test_muon_goes_on_bit_for_bit_from_a_snapshot(mock, corpus, planted):
    settings = {
        "data_parallel": "sharded",
        "max_steps": 12,
        "checkpoint_every": 100,
        "optimizer": {"name": "muon"},
    }
    with opened(mock(), **settings) as run:
        calm = train(run, corpus, None)
    cluster = mock().model_copy(update={"python": planted("step kill 0 9 1")})
    with opened(cluster, snapshot_every=3, **settings) as run:
        assert largest_difference(train(run, corpus, None).checkpoint.path, calm.checkpoint.path) == 0
        assert rounds_of(run)[1].snapshot.step == 6


def test_uneven_shards_outlast_a_fault_during_a_restart_and_lose_no_milestone(mock, corpus, planted):
    # Step 8's save never ends, so the snapshot of step 10 would leave that milestone out.
    plan = ["commit hang 0 8 0", "step kill 0 12 0", "step raise 1 19 0", "start kill 2 0 0"]
    layout = {"nodes": 1, "processes_per_node": 3, "data_parallel": "sharded", "max_steps": 20}
    with opened(mock(), **layout) as run:
        calm = train(run, corpus, None)
    cluster = mock().model_copy(update={"python": planted(*plan)})
    with opened(cluster, spares=2, snapshot_every=2, keep_every=8, **layout) as run:
        trained = train(run, corpus, None)
        [log] = {
            text
            for path in Path(run.dir).glob("train/ledger/*/0.*.log")
            if "planted" in (text := path.read_text())
        }
        rows = outputs_of(run)["interruptions"]
    assert "KeyError: 'planted'" in log
    assert largest_difference(trained.checkpoint.path, calm.checkpoint.path) == 0
    assert [row["cause"] for row in rows] == ["killed", "error", "killed"]
    assert rows[0]["steps lost"] == 11
    assert [each.name for each in sorted(Path(run.dir).glob("checkpoints/*"))] == [
        f"step-{n:08d}" for n in (8, 16, 20)
    ]


def test_a_node_that_was_given_up_for_dead_wakes_and_writes_no_checkpoint(mock, corpus, planted, tmp_path):
    python = planted("commit wait 0 8 0")
    cluster = mock().model_copy(update={"python": python})
    with opened(cluster, nodes=1, spares=1, max_steps=16) as run, training(run, corpus) as future:
        _, process = held_at(tmp_path, future)
        agent = psutil.Process(process).parent().parent()
        [attempt] = training_ledger(run).attempts()
        [participant] = Path(attempt.job.folder).glob("rounds/seats/00000-*.json")
        # Its agent is frozen, so nobody ends its worker, which has all but committed step 8.
        agent.suspend()
        RendezvousStore(attempt.job.folder).lose(participant.stem, "hang")
        wait_for(lambda: future.done() or Path(attempt.job.folder, "rounds/0001.json").exists())
        (tmp_path / "waiting").unlink()
        wait_for(
            lambda: (
                psutil.Process(process).status() == psutil.STATUS_ZOMBIE
                if psutil.pid_exists(process)
                else True
            )
        )
        agent.resume()
        assert future.result().steps == 16
        saves = [events_in(Path(attempt.job.folder, f"0.{n}.log").read_text(), "checkpoint") for n in (0, 1)]
    assert [[each["step"] for each in own] for own in saves] == [[], [8, 16]]


def test_an_error_of_the_users_still_stops_the_run(mock, corpus, planted):
    cluster = mock().model_copy(update={"python": planted("step raise 0 3 0", "step raise 1 3 0")})
    with opened(cluster, nodes=1, spares=1) as run:
        with pytest.raises(Mistake, match=r"(?s)KeyError: 'planted'.*no node is to blame"):
            train(run, corpus, None)
        ledger = training_ledger(run)
        assert (len(ledger.attempts()), kept_off(ledger, ledger.outcomes())) == (2, [])


@pytest.mark.parametrize("began_small", [False, True])
def test_a_run_that_shrank_grows_back_at_a_checkpoint(
    mock, corpus, undisturbed, planted, tmp_path, began_small
):
    python = planted("step wait 0 12 0" if began_small else "step wait 1 15 0")
    faults = [] if began_small else [{"kind": "dies", "at_step": 10}]
    cluster = mock(nodes=2, faults=faults).model_copy(update={"python": python})
    with opened(cluster, min_nodes=1, data_parallel="sharded") as run:
        if began_small:
            Spool(Path(cluster.workdir, ".mock")).mark("node-01", NodeMark(state="down"))
            training_ledger(run).exclude("node-01", "it is down")
        with training(run, corpus) as future:
            held_at(tmp_path, future)
            run.nodes.resume("node-01")
            wait_for(lambda: future.done() or list(Path(run.dir).glob("train/ledger/*/grow")))
            (tmp_path / "plan").write_text("")
            (tmp_path / "waiting").unlink()
            trained = future.result()
        last = outputs_of(run)["interruptions"][-1]
        assert (last["cause"], last["step"], last["steps lost"]) == ("grown", 16, 0)
        if began_small:
            assert [len(nodes) for nodes in nodes_of_attempts(run)] == [1, 2]
        else:
            assert [len(each.members) for each in rounds_of(run)] == [2, 1, 2, 0]
    assert largest_difference(trained.checkpoint.path, undisturbed.checkpoint.path) < 1e-3


def lose_rank_0(run, corpus, folder, lose):
    with training(run, corpus) as future:
        node, _ = held_at(folder, future)
        lose(node)
        trained = future.result()
    before, after, _ = rounds_of(run)
    assert (before.members[0].node, after.members[1]) == (node, before.members[1])
    assert after.snapshot.step == 20
    assert causes_and_losses(run) == (["node_failed"], 2)
    assert outputs_of(run)["replaced_nodes"] == [node]
    return trained


@pytest.mark.slurm
def test_on_real_slurm_a_spare_takes_the_place_of_rank_0(slurm, corpus, undisturbed, planted, tmp_path):
    cluster = slurm.settings(gpus_per_node=0, python=planted("step wait 0 23 0"))
    with opened(cluster, spares=1, snapshot_every=5, checkpoint_every=1000) as run:
        trained = lose_rank_0(
            run,
            corpus,
            tmp_path,
            lambda node: slurm.run("scontrol", "update", f"nodename={node}", "state=down", "reason=test"),
        )
        assert training_ledger(run).outcome(1).endings[0].kind == "done"
    assert largest_difference(trained.checkpoint.path, undisturbed.checkpoint.path) == 0


@pytest.mark.slurm
@pytest.mark.thorough
def test_on_real_slurm_a_frozen_node_doesnt_keep_a_job_that_is_over(slurm, corpus, planted, tmp_path):
    cluster = slurm.settings(gpus_per_node=0, python=planted("step wait 0 3 0"))
    with opened(cluster, nodes=1, spares=1, max_steps=6) as run, training(run, corpus) as future:
        psutil.Process(held_at(tmp_path, future)[1]).parent().parent().suspend()
        assert future.result().steps == 6
        [attempt] = training_ledger(run).attempts()
        assert causes_and_losses(run) == (["hang"], 2)
    assert slurm.run("squeue", "-h", "-t", "all", "-j", attempt.job.id, "-o", "%T") == "COMPLETED"


@pytest.mark.kubernetes
def test_on_real_kubernetes_a_spare_takes_the_place_of_rank_0(kubernetes, undisturbed, planted):  # noqa: F811
    folder, corpus = kubernetes.volume, make_corpus(kubernetes.volume / "corpus")
    python = planted("step wait 0 23 0", folder=folder, python=sys.executable)

    def delete_pod(node):
        pods = kubernetes.get("pods", f"--field-selector=spec.nodeName={node}")
        [name] = (pod["metadata"]["name"] for pod in pods if "train" in pod["metadata"]["name"])
        kubernetes.kubectl("delete", "pod", name, "--grace-period=1", "--wait=false")

    with opened(kubernetes.settings(python=python), spares=1, snapshot_every=5, checkpoint_every=1000) as run:
        trained = lose_rank_0(run, corpus, folder, delete_pod)
    assert largest_difference(trained.checkpoint.path, undisturbed.checkpoint.path) == 0
    wait_for(lambda: not kubernetes.leftovers())


@pytest.mark.kubernetes
@pytest.mark.thorough
def test_on_real_kubernetes_a_frozen_pod_doesnt_keep_a_job_that_is_over(kubernetes, planted):  # noqa: F811
    python = planted("step freeze 0 3 0", folder=kubernetes.volume, python=sys.executable)
    with opened(kubernetes.settings(python=python), nodes=1, spares=1, max_steps=6) as run:
        assert train(run, make_corpus(kubernetes.volume / "corpus"), None).steps == 6
        assert causes_and_losses(run) == (["hang"], 2)
        assert len(training_ledger(run).attempts()) == 1
    wait_for(lambda: not kubernetes.leftovers())
