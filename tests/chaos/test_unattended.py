"""With the client gone, a run meets each kind of interruption on a real cluster, and ends unchanged."""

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
            stack.callback(lambda: print(run.said()))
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


@pytest.fixture
def partitions(slurm):
    """The keys of a cluster file for a site with CPU nodes."""
    for name, nodes in {"train": "gpu-[00-04]", "cpu": "gpu-[05-07]"}.items():
        slurm.run("scontrol", "create", f"PartitionName={name}", f"Nodes={nodes}")
    yield {"partition": "train", "controller": {"partition": "cpu", "time_limit": "1h"}}
    slurm.reset()
    for name in ("train", "cpu"):
        slurm.run("scontrol", "delete", f"PartitionName={name}")


@pytest.mark.slurm
@pytest.mark.xdist_group("flows")
def test_on_slurm_over_ssh(calm, slurm, partitions, python, detach, tmp_path):
    limited = {"train": {"time_limit": "10m"}}
    run = detach(tmp_path / "run", slurm.cluster(**partitions), python, resources=limited)

    def replace_controller(*command):
        before, restarts = run.standing().controller, run.said().count("Started again")
        slurm.run(*(word.format(id=before.id, node=before.node) for word in command))
        run.until(lambda: run.said().count("Started again") > restarts)
        assert run.standing().controller.id != before.id
        assert len(run.processes()[0]) == 1

    for name in ("hurry", "hold"):
        (run.folder / name).touch()
    first = run.start()
    assert on_the_client(run) == []
    assert slurm.run("squeue", "-h", "-j", first, "-o", "%T %P %C %b") == "RUNNING cpu 1 N/A"
    replace_controller("scontrol", "update", "nodename={node}", "state=down", "reason=test")
    run.until(lambda: list(run.dir.glob("train/ledger/0001-*/successor.json")))
    replace_controller("scontrol", "update", "jobid={id}", "EndTime=now+2")
    replace_controller("scancel", "--signal=KILL", "--full", "{id}")

    (run.folder / "hurry").unlink()
    (run.folder / "hold").unlink()
    run.until(lambda: stepping(run, 2))
    [job] = run.standing().jobs
    slurm.run("scontrol", "update", f"nodename={job.nodes[-1]}", "state=down", "reason=test")
    assert run.kill()
    assert run.finish() == calm[0]
    assert causes(run) == ["timed_out", "node_failed"]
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
    nodes = run.until(lambda: [node for job in run.standing().jobs for node in job.nodes])
    lost = {nodes[0], controller["spec"]["nodeName"]}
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
