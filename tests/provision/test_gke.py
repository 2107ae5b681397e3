"""GKE, with stand-ins for Google's tools. The cluster that they "create" is the tests' real Kubernetes."""

import base64
import json
from pathlib import Path

import pytest
import yaml
from pydantic import ValidationError

from blocks.kubernetes.settings import KubernetesSettings
from blocks.provision.gcp_blueprint import modules_from, split_groups
from blocks.provision.gke_blueprint import render
from blocks.provision.provisioner import NotProvisioned
from jobs.contract.errors import Mistake
from tasks.provision import kubernetes, readiness
from tasks.provision.stage import inventory, locate, provision, teardown

FILE = Path(__file__).parents[2] / "data/examples/gke.cluster.yaml"
EXAMPLE = yaml.safe_load(FILE.read_text())
OURS = {"pretrain-flows": "pretrain"}


def gke(keys=None, **changes):
    return KubernetesSettings(**EXAMPLE | (keys or {}) | {"provision": EXAMPLE["provision"] | changes})


def listed(path, endpoint="127.0.0.1:9", certificate="", labels=OURS):
    networks = {"enabled": True, "cidrBlocks": [{"cidrBlock": "203.0.113.7/32"}]}
    cluster = {"name": "pretrain", "status": "RUNNING", "endpoint": endpoint, "resourceLabels": labels}
    cluster |= {
        "masterAuth": {"clusterCaCertificate": certificate},
        "masterAuthorizedNetworksConfig": networks,
    }
    path.write_text(json.dumps([cluster | {"name": "pretrain-2"}, cluster]))


@pytest.fixture
def only_the_cloud(lab, monkeypatch):
    (lab / "bin/helm").symlink_to(lab / "bin/terraform")
    listed(lab / "new-clusters.json")
    monkeypatch.setattr(kubernetes, "make_ready", lambda *_: None)
    monkeypatch.setattr(kubernetes, "unfinished_pods", lambda *_: [])


@pytest.mark.kubernetes
def test_a_new_cluster_is_reached_set_up_and_kept_while_it_is_busy(lab, kubernetes_lab, charts, monkeypatch):
    kubectl = kubernetes_lab.kubectl
    admin = yaml.safe_load((kubernetes_lab.state / "kubeconfig").read_text())
    server = admin["clusters"][0]["cluster"]
    authority = base64.b64encode(Path(server["certificate-authority"]).read_bytes()).decode()
    listed(lab / "new-clusters.json", server["server"].removeprefix("https://"), authority)
    kubectl("create", "serviceaccount", "google-user")
    kubectl(
        "create",
        "clusterrolebinding",
        "google-user",
        "--clusterrole=cluster-admin",
        "--serviceaccount=default:google-user",
    )
    (lab / "token").write_text(kubectl("create", "token", "google-user").strip())
    keys = {"setup": charts.section(), "node_selector": {"kubernetes.io/os": "linux"}}
    with pytest.raises(Mistake, match=r"(?s)isn't ready:\s+claim shared: doesn't exist.*These still exist"):
        provision(gke(keys), lab.report, dry=False)

    # What the Toolkit would have made, and a job that waits for GPUs.
    size = {"accessModes": ["ReadWriteMany"], "storageClassName": ""}
    gpus = {"name": "a", "image": "none", "resources": {"limits": {"nvidia.com/gpu": 99}}}
    specs = {
        "PersistentVolume": size | {"capacity": {"storage": "1Gi"}, "hostPath": {"path": str(lab.folder)}},
        "PersistentVolumeClaim": size
        | {"resources": {"requests": {"storage": "1Gi"}}, "volumeName": "shared"},
        "Pod": {"containers": [gpus]},
    }
    objects = (
        {"apiVersion": "v1", "kind": k, "metadata": {"name": "shared"}, "spec": s} for k, s in specs.items()
    )
    kubectl("create", "-f", "-", stdin=yaml.safe_dump_all(objects))
    try:
        kubectl("wait", "pvc/shared", "--for=jsonpath={.status.phase}=Bound", "--timeout=240s")
        reached = provision(gke(keys), lab.report, dry=False)
        assert (len(lab.calls("gcluster deploy")), list(charts.releases())) == (1, ["kubeflow-trainer"])
        assert locate(gke(keys)) == reached
        assert (lab / "token").read_text() not in Path(reached.kubeconfig).read_text()
        monkeypatch.setattr(readiness, "FINISHING_SECONDS", 0)
        with pytest.raises(Mistake, match="other jobs are running or waiting"):
            teardown(gke(keys), lab.report, delete_storage=False)
        assert not lab.calls("gcluster destroy")
    finally:
        kubectl("delete", "pod/shared", "pvc/shared", "pv/shared", "--wait=false")


def test_it_is_adopted_and_a_teardown_keeps_the_storage(lab, only_the_cloud):
    with pytest.raises(NotProvisioned):
        locate(gke())
    provision(gke(), lab.report, dry=False)
    provision(gke(authorized_networks="198.51.100.0/24"), lab.report, dry=False)
    [update] = lab.calls("gcloud container clusters update")
    assert (len(lab.calls("gcluster deploy")), update.split("=")[-1]) == (1, "198.51.100.0/24")
    with pytest.raises(Mistake, match="static_node_count is 2, and the cluster file asks for 3"):
        provision(gke(nodes=3), lab.report, dry=False)

    teardown(gke(), lab.report, delete_storage=False)
    assert lab.calls("gcluster destroy") == ["gcluster destroy pretrain --only cluster --auto-approve"]
    assert ["files" in line for line in inventory(gke(), storage=True)] == [True]
    with pytest.raises(Mistake, match='storage of "pretrain" exists with another shape'):
        provision(gke(storage_gib=4096), lab.report, dry=False)
    provision(gke(nodes=3), lab.report, dry=False)
    teardown(gke(), lab.report, delete_storage=True)
    assert "--only storage,cluster" in lab.calls("gcluster destroy")[-1]


@pytest.mark.slow
@pytest.mark.thorough
@pytest.mark.xdist_group("flows")
def test_a_saved_block_is_torn_down_by_the_flow(lab, only_the_cloud, prefect_server):
    from blocks.provision.registered import GkeProvisioner
    from blocks.registered import KubernetesCluster
    from flows.provision import teardown as flow

    GkeProvisioner(**EXAMPLE["provision"]).save("gke", overwrite=True)
    KubernetesCluster(**EXAMPLE | {"provision": GkeProvisioner.load("gke")}).save("gke", overwrite=True)
    provision(cluster := KubernetesCluster.load("gke"), lab.report, dry=False)
    flow(cluster, confirm="pretrain")
    assert (cluster.volumes, len(lab.calls("gcluster destroy"))) == (gke().volumes, 1)


def test_a_cluster_that_is_not_ours_is_never_touched(lab, only_the_cloud):
    listed(lab / "clusters.json", labels={})
    for action in (lambda: provision(gke(), lab.report, dry=False), lambda: locate(gke())):
        with pytest.raises(Mistake, match="wasn't made from this cluster file"):
            action()
    teardown(gke(), lab.report, delete_storage=True, even_if_busy=True)
    assert not lab.calls("gcluster") + lab.calls("gcloud container clusters update")


def test_a_dry_run_calls_no_tool_and_gb200_gets_a_pool_for_each_domain(lab):
    cluster = gke(machine_type="a4x-highgpu-4g", nodes=32)
    reached = provision(cluster, lab.report, dry=True)
    [blueprint] = map(yaml.safe_load, lab.report.shown.values())
    pool = modules_from(blueprint, "gke-node-pool")[0]["settings"]
    assert (pool["num_node_pools"], pool["static_node_count"], lab.calls("")) == (2, 16, [])
    assert (reached.platform, reached.gpus_per_node, reached.volume_of("/shared/a").claim) == (
        "gke-a4x",
        4,
        "shared",
    )
    assert [group["group"] for group in split_groups(blueprint)[0]] == ["storage"]
    assert KubernetesSettings(**cluster.model_dump(mode="json", exclude_unset=True)) == cluster


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"authorized_networks": ["0.0.0.0/0"]}, "much of the internet"),
        ({"authorized_networks": ["0.0.0.0/1", "128.0.0.0/1"]}, "much of the internet"),
        ({"authorized_networks": []}, "at least 1"),
        ({"reservation": ""}, "give reservation or spot"),
        ({"reservation": "$(file(1))"}, "isn't a name"),
        ({"machine_type": "a4x-highgpu-4g", "nodes": 19}, "divide evenly"),
        ({"idle_teardown": "1h"}, "idle_teardown can't be had"),
    ],
)
def test_bad_settings_are_refused(changes, message):
    with pytest.raises(ValidationError, match=message):
        gke(**changes)


def test_overrides_cannot_open_the_control_plane_and_a_teardown_takes_no_results_along(lab):
    opened = {"id": "cluster", "settings": {"master_authorized_networks": [{"cidr_block": "0.0.0.0/0"}]}}
    with pytest.raises(Mistake, match="much of the internet"):
        render(gke(overrides={"deployment_groups": [{"group": "cluster", "modules": [opened]}]}).provision)
    on_nodes = gke({"volumes": [{"host_path": "/mnt", "mount": "/mnt"}], "workdir": "/mnt/runs"})
    with pytest.raises(Mistake, match="a teardown would delete it"):
        teardown(on_nodes, lab.report, delete_storage=False)
