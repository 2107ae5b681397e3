"""With the client gone, a run meets each kind of interruption on a real cluster, and ends unchanged."""

import sys
from contextlib import ExitStack, suppress

import psutil
import pytest

from tests.chaos.runs import Detached
from tests.conftest import wait_for
from tests.data.test_hub import hub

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


def lose_the_batch_host(slurm, job):
    """As when its power fails: its processes vanish, and only then does Slurm notice."""
    host, doomed = slurm.run("squeue", "-h", "-j", job, "-o", "%B"), []
    for process in psutil.process_iter(["environ", "cwd"]):
        variables = process.info["environ"] or {}
        is_this_labs = (process.info["cwd"] or "").startswith(str(slurm.folder))
        if (variables.get("SLURMD_NODENAME"), variables.get("SLURM_JOB_ID")) == (host, job) and is_this_labs:
            doomed += [process, *(each for each in process.parents() if each.name() == "slurmstepd")]
    for act in ("suspend", "kill"):
        for process in doomed:
            with suppress(psutil.NoSuchProcess):
                getattr(process, act)()
    slurm.run("scontrol", "update", f"nodename={host}", "state=down", "reason=test")


@pytest.mark.slurm
@pytest.mark.xdist_group("flows")
def test_on_slurm_while_s3_and_the_hub_refuse_and_without_its_batch_host(
    slurm, partitions, python, site, bucket, s3_endpoint, tmp_path, monkeypatch
):
    site.meddle = hub
    monkeypatch.setenv("HF_ENDPOINT", site.url)
    monkeypatch.setenv("HF_TOKEN", "hf_letmein")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
    names = ("HF_ENDPOINT", "HF_TOKEN", "HF_HOME", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")
    mirror = {"mirror": f"s3://{bucket.name}/kept", "mirror_endpoint": s3_endpoint}
    source = {
        "source": "hf://datasets/team/texts",
        "hub": {"config": "second", "split": "extra", "revision": "v1", "jobs": 1},
    }
    run = Detached(
        tmp_path / "run",
        slurm.cluster(**partitions),
        python,
        name="sample",
        stages="download,extract,tokenize,train",
        data=source | {"tokenizer": "train", "vocab_size": 270},
        train={"max_steps": 10, "nodes": 2, "spares": 1, "model": {"context": 8}} | mirror,
        secrets={name: f"env:{name}" for name in names},
    )

    def reaching(address):
        return slurm.reaching(int(address.rpartition(":")[2]))

    (run.folder / "hold").touch()
    try:
        with reaching(site.url), reaching(s3_endpoint):
            first = run.start()
            run.until(lambda: [job for job in run.standing().jobs if job.stage == "train" and job.nodes])
        slurm.run("scancel", "--signal=KILL", "--full", first)
        run.until(lambda: "Training goes on without its mirror" in run.said())
        [job] = run.standing().jobs
        lose_the_batch_host(slurm, job.id)
        wait_for(lambda: list(run.dir.glob("train/ledger/0002-*/0*.log")), 200, "the next job")
        with reaching(s3_endpoint):
            (run.folder / "hold").unlink()
            wait_for(lambda: not run.is_going(), 400, "the run's end")
        assert (run.standing().status, causes(run)) == ("done", ["node_failed"])
        run.require_no_job_ran_twice()
        assert any(
            each.key.endswith("manifest.json")
            for each in bucket.objects.filter(Prefix="kept/sample/step-00000010")
        )
    finally:
        print(run.said())
        run.stop()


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
