"""Endings that the test cluster can't produce, from objects as Kubernetes writes them."""

from types import SimpleNamespace

import pytest

from blocks.job import JobRef, State
from blocks.kubernetes.job_folder import JobFolder
from blocks.kubernetes.objects import Pod, Workload
from blocks.kubernetes.status import Submission
from blocks.kubernetes.waiting import PendingPods
from blocks.local_files import LocalFiles

METADATA = {"name": "pf-x", "labels": {"pretrain-flows/id": "pf-x", "pretrain-flows/element": "0"}}


def terminated(**state):
    return {"containerStatuses": [{"name": "pytorch", "state": {"terminated": state}}]}


@pytest.mark.parametrize(
    ("pod_status", "first", "state"),
    [
        # Under cgroup v2 the wrapper is killed with the program, so only its peers note anything.
        (terminated(reason="OOMKilled", exitCode=137), "stopped n2", State.OUT_OF_MEMORY),
        (terminated(reason="OOMKilled", exitCode=137), "exited:1 n2", State.OUT_OF_MEMORY),
        (terminated(reason="StartError", exitCode=128, message="no sh"), "stopped n2", State.CANNOT_START),
        ({"reason": "Evicted", "message": "low on memory"}, "exited:1 n2", State.PREEMPTED),
        ({"reason": "UnexpectedAdmissionError", "message": "no healthy devices"}, "", State.NODE_FAILED),
        (
            {"initContainerStatuses": [{"name": "init-pytorch", "state": {"terminated": {"exitCode": 1}}}]},
            "",
            State.START_TIMED_OUT,
        ),
        (
            {"conditions": [{"type": "DisruptionTarget", "status": "True", "reason": "DeletionByPodGC"}]},
            "exited:1 n2",
            State.NODE_FAILED,
        ),
    ],
)
def test_the_cause_wins_over_what_it_did_to_the_peers(tmp_path, pod_status, first, state):
    folder = JobFolder(LocalFiles(), str(tmp_path))
    folder.write("0.first", first)
    job = JobRef(id="pf-x", name="x", folder=str(tmp_path), elements=(0,))
    workload = Workload({"metadata": METADATA, "spec": {"completions": 2}})
    spec = {"nodeName": "n1", "containers": [{}]}
    pod = Pod({"metadata": METADATA, "spec": spec, "status": {"phase": "Failed", **pod_status}})
    assert Submission(job, [workload], [pod], folder, now=0).status(0, waiting=None).state is state


QUOTA = "couldn't assign flavors to pod set main: insufficient {} for nvidia.com/gpu in flavor h100, {}"
TOO_LARGE = QUOTA.format(
    "quota",
    "previously considered podsets requests (0) + current podset request (64) > maximum capacity (32)",
)
IN_USE = QUOTA.format("unused quota", "8 more needed")


@pytest.mark.parametrize(
    ("said", "state"),
    [
        ("LocalQueue reserch doesn't exist", State.CANNOT_START),
        (TOO_LARGE, State.CANNOT_START),
        (IN_USE, State.WAITING),
        (f"{TOO_LARGE}, {IN_USE}", State.WAITING),
    ],
)
def test_kueue_says_why_it_admits_nothing(monkeypatch, said, state):
    monkeypatch.setattr("blocks.kubernetes.waiting.PATIENCE_SECONDS", 0)
    entries = [
        {
            "metadata": {"labels": {"kueue.x-k8s.io/job-uid": uid}},
            "status": {"conditions": [{"type": "QuotaReserved", "status": "False", "message": message}]},
        }
        for uid, message in (("another", "ClusterQueue x doesn't exist"), ("ours", said))
    ]
    api = SimpleNamespace(
        namespace="n", unless=lambda status, verb, path: "v1beta1" in path and {"items": entries}
    )
    workload = Workload({"metadata": METADATA | {"uid": "ours"}, "spec": {"suspend": True}})
    pending = PendingPods(None, api)
    pending.of_workload(workload)
    status = pending.of_workload(workload)
    assert status.state is state
    assert said in status.reason
