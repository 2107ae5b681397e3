"""With the client gone, a run meets each kind of interruption on a real cluster, and ends as a calm one does."""

import sys
from contextlib import ExitStack

import psutil
import pytest

from tests.chaos.runs import Detached
from tests.conftest import wait_for

pytestmark = pytest.mark.slow


@pytest.fixture
def detach(monkeypatch):
    monkeypatch.setenv("PLANTED", "hunter2-planted")
    with ExitStack() as stack:

        def started(*arguments, **settings):
            run = Detached(*arguments, secrets={"TOKEN": "env:PLANTED"}, **settings)
            stack.callback(run.stop)
            return run

        yield started


def on_the_client(run):
    """What the command left running: the cluster's processes are in namespaces of their own."""
    mine = psutil.Process().pid
    found = psutil.process_iter(["cwd"])
    return [each for each in found if each.info["cwd"] == str(run.folder) and each.pid != mine]


def stepping(run, attempt):
    return any('"step"' in log.read_text() for log in run.dir.glob(f"train/ledger/{attempt:04d}-*/0*.log"))


def causes(run):
    return [row["cause"] for row in run.standing().interruptions]


@pytest.mark.slurm
@pytest.mark.xdist_group("flows")
def test_on_slurm_over_ssh(calm, slurm, python, detach, tmp_path):
    run = detach(tmp_path / "run", slurm.cluster(), python, resources={"train": {"time_limit": "10m"}})
    (run.folder / "hurry").touch()
    first = run.start()
    assert on_the_client(run) == []
    assert slurm.run("squeue", "-h", "-j", first, "-o", "%T %C %b") == "RUNNING 1 N/A"

    # The next job goes on at the time limit, though the controller has lost its node just then.
    run.until(lambda: list(run.dir.glob("train/ledger/0001-*/successor.json")))
    slurm.run("scontrol", "update", f"nodename={run.standing().controller.node}", "state=down", "reason=test")
    run.until(lambda: list(run.dir.glob("train/ledger/*/at-limit")))
    (run.folder / "hurry").unlink()
    run.until(lambda: "Started again" in run.said())
    state = run.standing()
    assert state.controller.id != first

    [job] = run.until(lambda: [job for job in run.standing().jobs if job.stage == "train" and job.nodes])
    slurm.run("scontrol", "update", f"nodename={job.nodes[-1]}", "state=down", "reason=test")
    slurm.run("scancel", "--signal=KILL", "--full", state.controller.id)
    run.until(lambda: run.said().count("Started again") == 2)
    assert run.kill()
    assert run.finish() == calm[0]
    assert {"timed_out", "node_failed"} <= set(causes(run))
    assert not slurm.run("squeue", "-h")
    assert not [path for path in run.dir.rglob("*") if path.is_file() and b"hunter2" in path.read_bytes()]


@pytest.mark.kubernetes
def test_on_kubernetes(calm, kubernetes, detach):
    run = detach(kubernetes.volume / "run", kubernetes.cluster(grace_period=30), sys.executable)

    def pods(word):
        running = kubernetes.get("pods", "--field-selector=status.phase=Running")
        return [pod for pod in running if word in pod["metadata"]["name"]]

    run.start()
    assert on_the_client(run) == []
    [controller] = pods("control")
    assert controller["spec"]["serviceAccountName"] == "pretrain-flows"
    assert run.kill()
    run.until(lambda: "Started again" in run.said())

    run.until(lambda: stepping(run, 1))
    kubernetes.evict(pods("train")[-1]["metadata"]["name"])
    # As Kubernetes treats a node that has fallen silent: its pods are deleted, and no others go there.
    run.until(lambda: list(run.dir.glob("train/ledger/0002-*/0.1.log")))
    lost = {pods("train")[0]["spec"]["nodeName"], controller["spec"]["nodeName"]}
    with ExitStack() as stack:
        for node in lost:
            kubernetes.lab.kubectl("taint", "node", node, "node.kubernetes.io/out-of-service=lost:NoExecute")
            stack.callback(
                kubernetes.lab.kubectl, "taint", "node", node, "node.kubernetes.io/out-of-service-"
            )
        run.until(lambda: run.said().count("Started again") == 2)
        assert len(pods("control")) == 1
        assert run.finish() == calm[0]
    assert len(causes(run)) == 2
    run.connection.close()
    wait_for(lambda: not kubernetes.leftovers(), 60, "the objects' removal")
