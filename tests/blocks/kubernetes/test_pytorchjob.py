"""Manifests against a real server and Kubeflow's real CRDs. The operators are stand-ins."""

import pytest
import yaml
from pydantic import SecretStr

from blocks.job import JobSpec, Resources, State
from jobs.contract.errors import Mistake
from tests.clusters.kubernetes.kubeflow import pytorchjob_crd, stand_in_operator, trainjob_crds
from tests.clusters.kubernetes.lab import until

pytestmark = [pytest.mark.kubernetes, pytest.mark.slow]

EVERY_SETTING = {
    "volumes": [
        {"claim": "shared", "mount": "/shared"},
        {"claim": "shared", "mount": "/sets", "sub_path": "sets", "read_only": True},
        {"nfs": "nfs.example.com:/export", "mount": "/nfs"},
    ],
    "container": {"image": "nvcr.io/nvidia/pytorch:25.06-py3", "pull_secret": "regcred"},
    "ngc_key": "env:NGC_API_KEY",
    "platform": "aws-p5",
    "env": {"YES": "y", "RATE": "1e3", "OCTAL": "0o7", "OFF": "off", "LINES": "a\nb: c", "GONE": None},
    "shm_size": "16G",
    "devices": {"vpc.amazonaws.com/efa": 32, "rdma/rdma_shared_device_a": 1},
    "host_network": True,
    "tolerations": [{"key": "team", "value": "llm", "effect": "NoExecute", "tolerationSeconds": 60}],
    "annotations": {"k8s.v1.cni.cncf.io/networks": "ib"},
    "labels": {"team": "1"},
    "service_account": "pretrain-flows",
    "scheduler_name": "volcano",
    "priority_class": "system-node-critical",
    "security_context": {"runAsUser": 1000, "capabilities": {"add": ["IPC_LOCK"]}},
    "train_as": "pytorchjob",
    "local_disk": "/mnt/nvme",
}
RESOURCES = Resources(
    gpus_per_node=8, cpus=96, memory="1T", queue="q", node_selector={"a": "b"}, exclusive=True
)
SHAPES = [
    {"training": True, "nodes": 4, "excluded": ("n1", "n2")},
    {"training": True},
    {"nodes": 2},
    {"elements": (0, 4, 9)},
    {"elements": (0, 1), "pinned": {0: ("n1", "n2"), 1: ("n3",)}},
]


@pytest.mark.parametrize("version", ["v1.5.0", "v1.9.4"])
def test_the_server_accepts_every_manifest_strictly(kubernetes, version):
    settings = kubernetes.settings(**EVERY_SETTING)
    common = {
        "uses_gpus": True,
        "resources": RESOURCES,
        "secrets": {"TOKEN": SecretStr("x")},
        "name": "É" * 9,
    }
    jobs = [JobSpec(("true",), folder=f"/shared/{n}", **common, **shape) for n, shape in enumerate(SHAPES)]
    text = "".join(map(settings.render, jobs))
    # A CRD checks little of a pod's template, so each is tried as a pod too.
    pods = [
        {"apiVersion": "v1", "kind": "Pod", "spec": role["template"]["spec"]}
        | {
            "metadata": role["template"]["metadata"]
            | {"name": f"{manifest['metadata']['name']}-{name.lower()}"}
        }
        for manifest in yaml.safe_load_all(text)
        if manifest["kind"] == "PyTorchJob"
        for name, role in manifest["spec"]["pytorchReplicaSpecs"].items()
    ]
    text += yaml.safe_dump_all(pods, explicit_start=True, default_style='"')
    with pytorchjob_crd(kubernetes.lab, version):
        made = kubernetes.kubectl("apply", "--dry-run=server", "--validate=strict", "-f", "-", stdin=text)
    kinds = [line.partition("/")[0] for line in made.splitlines()]
    assert [kinds.count(kind) for kind in ("pytorchjob.kubeflow.org", "job.batch", "pod")] == [2, 4, 3]


def test_a_pytorchjob_ends_as_a_job_would(kubernetes, drive):
    driver = drive(train_as="pytorchjob")
    with pytest.raises(Mistake, match="kubectl apply --server-side -k"):
        driver.submit("true", training=True)

    two = {"training": True, "nodes": 2}
    with pytorchjob_crd(kubernetes.lab, "v1.5.0"), stand_in_operator(kubernetes):
        slow_worker = driver.start('sleep $((PF_NODE_RANK * 4)); echo "$PF_NODE_RANK$RANK"', **two)
        failing = driver.start("[ $PF_NODE_RANK = 0 ] && sleep 3600; exit 7", **two)
        deleted = driver.running(**two)
        kubernetes.kubectl("delete", "pod", f"{deleted.id}-worker-0", "--force")

        assert driver.ended(slow_worker)[0].exit_code == 0
        assert driver.logs(slow_worker) == {"0.0.log": "0\n", "0.1.log": "1\n"}
        assert driver.ended(failing)[0].exit_code == 7
        assert driver.ended(deleted)[0].state is State.PREEMPTED
        assert driver.logs(deleted)["0.1.log"].count("started") == 1
        for job in (slow_worker, failing, deleted):
            driver.scheduler.clean_up(job)
        driver.connection.close()
        until(lambda: not kubernetes.leftovers() and not kubernetes.get("pytorchjobs"))


def test_a_trainjob_is_accepted_strictly_and_ends_as_a_job_would(kubernetes, drive):
    driver, two = drive(train_as="trainjob", local_disk="/tmp/own"), {"training": True, "nodes": 2}
    with pytest.raises(Mistake, match=r"lacks Kubeflow Trainer.*pretrain-flows setup"):
        driver.submit("true", training=True)

    with trainjob_crds(kubernetes.lab), stand_in_operator(kubernetes, "trainjobs"):
        settings = kubernetes.settings(**EVERY_SETTING | {"train_as": "trainjob"})
        text = settings.render(JobSpec(("true",), name="x", folder="/shared/x", resources=RESOURCES, **two))
        made = kubernetes.kubectl("apply", "--dry-run=server", "--validate=strict", "-f", "-", stdin=text)
        assert {"trainingruntime", "trainjob"} <= {line.partition(".")[0] for line in made.splitlines()}

        passing = driver.start('grep -q " /tmp/own " /proc/mounts && echo "$PF_NODE_RANK"', **two)
        failing = driver.start("[ $PF_NODE_RANK = 0 ] && sleep 3600; exit 7", **two)
        evicted = driver.running(**two)
        kubernetes.evict(driver.pods(evicted)[1])

        assert driver.ended(passing)[0].exit_code == 0
        assert driver.logs(passing) == {"0.0.log": "0\n", "0.1.log": "1\n"}
        assert driver.ended(failing)[0].exit_code == 7
        assert driver.ended(evicted)[0].state is State.PREEMPTED
        for job in (passing, failing, evicted):
            driver.scheduler.clean_up(job)
        driver.connection.close()
        until(lambda: not kubernetes.leftovers() and not kubernetes.get("trainjobs,trainingruntimes"))
