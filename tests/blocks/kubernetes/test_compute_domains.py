"""Jobs on NVLink domains. The ComputeDomain's CRD is our own, and the test stands in for NVIDIA's driver."""

import pytest
import yaml

from blocks.job import JobSpec, Resources
from jobs.contract.errors import Mistake
from tests.blocks.kubernetes.test_manifests import pod_of
from tests.clusters.kubernetes.charts import CRDS
from tests.clusters.kubernetes.kubeflow import installed
from tests.clusters.kubernetes.lab import NODES, until

ON_GPUS = {"uses_gpus": True, "resources": Resources(gpus_per_node=4)}


@pytest.fixture
def cliques(kubernetes):
    domains = dict(zip(NODES, "abab", strict=True))
    for name in "ab":
        members = (node for node in NODES if domains[node] == name)
        kubernetes.lab.kubectl("label", "nodes", *members, f"nvidia.com/gpu.clique={name}")
    yield domains
    kubernetes.lab.kubectl("label", "nodes", "--all", "nvidia.com/gpu.clique-")


@pytest.mark.kubernetes
def test_a_job_claims_its_own_compute_domain_keeps_to_one_domain_and_removes_it(kubernetes, drive, cliques):
    driver = drive(nodes_per_domain=2, volumes_mounted=True)
    assert driver.connection.nodes.domains() == cliques
    with pytest.raises(Mistake, match="lacks NVIDIA's DRA driver"):
        driver.submit("true", nodes=2, **ON_GPUS)
    with installed(kubernetes.lab, yaml.safe_dump(CRDS["dra-driver-nvidia-gpu"])):
        job = driver.start("true", nodes=2, **ON_GPUS)
        [domain] = kubernetes.get("computedomains")
        channel = domain["spec"]["channel"]["resourceClaimTemplate"]
        template = {"apiVersion": "resource.k8s.io/v1", "kind": "ResourceClaimTemplate"}
        kubernetes.apply(template | {"metadata": channel, "spec": {"spec": {"devices": {}}}})
        [status] = driver.ended(job).values()
        assert (status.exit_code, len({cliques[node] for node in status.nodes}), len(status.nodes)) == (
            0,
            1,
            2,
        )
        assert all(pod["status"]["resourceClaimStatuses"] for pod in kubernetes.get("pods"))
        driver.scheduler.clean_up(job)
        until(lambda: not kubernetes.get("computedomains"))


def test_on_gb200_every_job_runs_on_arm_and_only_those_that_span_gpus_claim_devices():
    keys = {"platform": "gke-a4x", "resource_claims": ["default-rdma"]}
    jobs = [{}, {"nodes": 2}, ON_GPUS, ON_GPUS | {"nodes": 2}]
    pods = [pod_of(JobSpec(("true",), name="a", folder="/shared/a", **job), **keys) for job in jobs]
    assert [len(pod.get("resourceClaims", [])) for pod in pods] == [0, 0, 0, 2]
    assert all(pod["nodeSelector"] == {"kubernetes.io/arch": "arm64"} for pod in pods)
    assert all("kubernetes.io/arch" in [each["key"] for each in pod["tolerations"]] for pod in pods)
