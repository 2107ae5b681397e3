"""`setup`, with the real Helm on a real Kubernetes. The charts are stand-ins."""

import base64
import json
import subprocess
import sys
from contextlib import closing, contextmanager

import psutil
import pytest
import yaml

from blocks.kubernetes.api import Api
from blocks.kubernetes.settings import KubernetesSettings
from blocks.kubernetes.setup.operators import OPERATORS, DraDriver, GpuOperator, NetworkOperator, Trainer
from blocks.kubernetes.setup.steps import setting_up
from blocks.kubernetes.setup.survey import Survey
from jobs.contract.errors import Mistake
from tests.blocks.kubernetes.test_manifests import cluster
from tests.clusters.kubernetes.lab import NODES, until
from tests.provision.lab import Notes

KEY = "nvapi-$(reboot)'\"key"
on_kubernetes = pytest.mark.kubernetes


def as_admin(kubernetes, charts, setup=None, **keys):
    admin = {"kubeconfig": str(kubernetes.lab.state / "kubeconfig"), "gpus_per_node": 8}
    return kubernetes.cluster(**admin | keys, setup=charts.section() | (setup or {}))


def set_up(keys):
    """What it had to do."""
    with setting_up(KubernetesSettings(**keys)) as setup:
        setup.apply(steps := setup.steps(), Notes())
    return [step.subject for step in steps if step.act]


def versions(lab):
    kinds = "secrets,configmaps,roles,rolebindings,clusterrolebindings,serviceaccounts,namespaces"
    found = json.loads(lab.kubectl("get", kinds, "--all-namespaces", "-o", "json"))["items"]
    # Earlier tests' namespaces may still be on their way out.
    about = [each["metadata"] for each in found]
    ours = [each for each in about if {"owner", "pretrain-flows/made-by"} & each.get("labels", {}).keys()]
    return {each["uid"]: each["resourceVersion"] for each in ours}


@contextmanager
def without_gpus(keys):
    def offer(count):
        for node in NODES:
            status = {part: {"nvidia.com/gpu": count} for part in ("capacity", "allocatable")}
            api.patch("nodes", f"{node}/status", {"status": status})

    with closing(Api(KubernetesSettings(**keys))) as api:
        offer(None)
        try:
            yield
        finally:
            offer("8")


@on_kubernetes
def test_a_killed_setup_carries_on_and_a_further_one_changes_nothing(
    kubernetes, charts, cli, tmp_path, monkeypatch
):
    monkeypatch.setenv("NGC", KEY)
    # Helm must go by the cluster file, as the rest does.
    monkeypatch.setenv("HELM_KUBECONTEXT", "another")
    gate, space = tmp_path / "gate", f"{kubernetes.name}-new"
    waiting = charts.section(network_operator={"values": {"gate": str(gate)}})
    keys = as_admin(kubernetes, charts, waiting, namespace=space, ngc_key="env:NGC", nodes_per_domain=2)
    (tmp_path / "cluster.yaml").write_text(yaml.safe_dump(keys))
    command = ("setup", "--cluster", tmp_path / "cluster.yaml")

    with without_gpus(keys):
        unasked = cli(*command)
        assert (unasked.returncode, charts.releases()) == (1, {})
        assert "to do GPU operator: install v26.7.0" in unasked.stdout
        assert "Add --yes" in unasked.stderr
        assert space not in kubernetes.lab.kubectl("get", "namespaces")
        with subprocess.Popen([sys.executable, "-m", "flows.cli", *command, "--yes"]) as first:
            until(
                lambda: first.poll() or kubernetes.lab.kubectl("-n", NetworkOperator.namespace, "get", "pods")
            )
            doomed = [parent := psutil.Process(first.pid), *parent.children(recursive=True)]
            assert not any(KEY in word for each in doomed for word in each.cmdline())
            for process in doomed:
                process.kill()
    assert charts.releases() == {"gpu-operator": ("deployed", 1), "network-operator": ("pending-install", 1)}

    # As if Helm hadn't got as far as this object.
    kubernetes.lab.kubectl("-n", NetworkOperator.namespace, "delete", "configmap", "network-operator-values")
    gate.touch()
    again = cli(*command, "--yes", "--json")
    assert again.returncode == 0, again.stdout + again.stderr
    result = json.loads(again.stdout)
    assert [step["subject"] for step in result["steps"] if step["changes"]] == [
        *("network operator", "NicClusterPolicy nic-cluster-policy", "DRA driver", "Kubeflow Trainer")
    ]
    assert {"DRA driver", "shared folder"} <= {finding["subject"] for finding in result["findings"]}
    assert {name: status for name, (status, _) in charts.releases().items()} == {
        each.name: "deployed" for each in OPERATORS
    }
    assert charts.values("network-operator")["gate"] == str(gate)
    assert charts.values("dra-driver-nvidia-gpu")["resources"] == {"gpus": {"enabled": False}}

    def login():
        secret = kubernetes.lab.kubectl("-n", space, "get", "secret", "pretrain-flows-ngc", "-o", "json")
        return json.loads(base64.b64decode(json.loads(secret)["data"][".dockerconfigjson"]))["auths"][
            "nvcr.io"
        ]

    stored = [path.read_text() for path in (tmp_path / "state").rglob("*") if path.is_file()]
    assert login()["password"] == KEY
    assert not any("nvapi" in text for text in [again.stdout, again.stderr, *stored])
    before = versions(kubernetes.lab)
    assert (set_up(keys), versions(kubernetes.lab)) == ([], before)
    monkeypatch.setenv("NGC", "rotated")
    assert (set_up(keys), login()["password"]) == (["Secret pretrain-flows-ngc"], "rotated")
    kubernetes.lab.kubectl("delete", "namespace", space, "--wait=false")


@on_kubernetes
def test_what_others_installed_is_left_and_our_failed_release_is_finished(kubernetes, charts, monkeypatch):
    monkeypatch.setenv("NGC", KEY)
    charts.helm("install", "theirs", charts.folder / "network-operator", "--namespace", kubernetes.name)
    kubernetes.kubectl("create", "secret", "generic", "regcred", "--from-literal=a=b")
    container = {"image": "any", "pull_secret": "regcred"}
    never = charts.section(trainer={"values": {"gate": "/usr/never"}}) | {"timeout": 1}
    with pytest.raises(Mistake, match="`helm install` failed"):
        set_up(as_admin(kubernetes, charts, never, ngc_key="env:NGC", container=container))
    assert set_up(as_admin(kubernetes, charts, ngc_key="env:NGC", container=container)) == [
        "Kubeflow Trainer"
    ]
    assert charts.releases() == {"theirs": ("deployed", 1), "kubeflow-trainer": ("deployed", 2)}
    assert kubernetes.get("secrets", "--field-selector=metadata.name=regcred")[0]["data"] == {"a": "Yg=="}
    assert not kubernetes.get("nicclusterpolicies")
    with pytest.raises(Mistake, match="needs the kubeconfig of a cluster admin"):
        set_up(kubernetes.cluster())


def found(*images, labels=None, provider="", version=(1, 34)):
    node = {"metadata": {"labels": labels or {}}, "spec": {"providerID": provider}, "status": {}}
    pod = {"spec": {"containers": [{"image": image} for image in images]}}
    return Survey(
        version, [node], [{"metadata": {"name": "a", "namespace": "b"}, "spec": {"template": pod}}], []
    )


@pytest.mark.parametrize(
    ("keys", "survey", "expected"),
    [
        ({}, found(), [GpuOperator, NetworkOperator, Trainer]),
        ({"gpus_per_node": 0}, found(version=(1, 30)), []),
        ({"train_as": "pytorchjob"}, found(provider="aws:///us-east-1a/i-1"), [GpuOperator]),
        ({"platform": "gke-a4x"}, found(labels={"cloud.google.com/gke-nodepool": "a"}), [DraDriver, Trainer]),
        (
            {"setup": {"trainer": {"install": False}}},
            found("nvcr.io/nvidia/k8s-device-plugin:v1"),
            [NetworkOperator],
        ),
        (
            {},
            found(
                "mirror:5000/gpu-operator@sha256:0", "r/network-operator:v1", "r/trainer-controller-manager"
            ),
            [],
        ),
    ],
)
def test_only_what_is_missing_and_of_use_is_installed(keys, survey, expected):
    assert [kind for kind in OPERATORS if kind(cluster(**keys), survey).is_to_install()] == expected


def test_the_charts_bring_no_second_copy_of_what_they_share():
    def brought(survey):
        gpus, network, trainer = (
            k(cluster(), survey).chart().values for k in (GpuOperator, NetworkOperator, Trainer)
        )
        return [gpus["nfd"]["enabled"], network["nfd"]["enabled"], trainer["jobset"]["install"]]

    assert brought(found()) == [True, False, True]
    assert brought(found("r/node-feature-discovery:v1", "r/jobset:v1")) == [False, False, False]
    assert brought(found("r/k8s-device-plugin:v1"))[1]


def test_the_operators_reach_tainted_nodes_and_ranchers_containerd():
    taint, survey = {"key": "dedicated", "value": "gpu", "effect": "NoSchedule"}, found()
    assert "toolkit" not in GpuOperator(cluster(), survey).values()
    survey.nodes[0]["status"] = {"nodeInfo": {"kubeletVersion": "v1.34.1+rke2r1"}}
    gpus, network = (
        kind(cluster(tolerations=[taint]), survey).values() for kind in (GpuOperator, NetworkOperator)
    )
    for pods in (gpus["daemonsets"], *(each["node-feature-discovery"]["worker"] for each in (gpus, network))):
        assert {"dedicated", "nvidia.com/gpu"} <= {each["key"] for each in pods["tolerations"]}
    assert gpus["toolkit"]["env"][1]["value"].startswith("/var/lib/rancher/rke2/")


@pytest.mark.parametrize(
    ("values", "images", "label", "root"),
    [
        ({}, [], "", "/run/nvidia/driver"),
        ({}, [], "pre-installed", "/"),
        ({"driver": {"enabled": False}}, [], "true", "/"),
        ({}, ["r/gpu-operator:v1"], "true", "/"),
        ({}, ["r/gpu-operator:v1", "nvcr.io/nvidia/driver:580"], "true", "/run/nvidia/driver"),
    ],
)
def test_the_dra_driver_looks_where_the_gpus_driver_is(values, images, label, root):
    settings = cluster(platform="gb200", setup={"gpu_operator": {"values": values}})
    survey = found(*images, labels={"nvidia.com/gpu.deploy.driver": label} if label else {})
    assert DraDriver(settings, survey).values()["nvidiaDriverRoot"] == root


def test_setup_is_refused_for_another_kind_of_cluster(cli):
    refused = cli("setup", "--cluster", "mock", "--dry-run")
    assert (refused.returncode, "is for Kubernetes" in refused.stderr) == (1, True)
