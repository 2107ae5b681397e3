"""Kubeflow's real CRDs, and stand-ins for its operators, whose images can't be had here.

The training operator's does what v1.9.4's source does for a job that is never restarted: its admission
webhook, a pod and a headless Service for each replica, their labels and variables, a new pod for one that is
missing, success as soon as the master succeeds, and `cleanPodPolicy`. Trainer's makes the Job and the Service
that its JobSet would, and reports how that Job ended.
"""

import copy
import gzip
import threading
import time
from contextlib import contextmanager

import pytest
import yaml

from blocks.kubernetes.api import Api
from tests.clusters.kubernetes.lab import ROOT, until

CRDS = ROOT.parent / "shared/clusters/kubernetes/crds"
_LABEL = "training.kubeflow.org"


def _crd(name):
    if not (path := CRDS / f"{name}.yaml.gz").exists():
        pytest.skip(f"Kubeflow's CRD isn't at {path}")
    return gzip.decompress(path.read_bytes()).decode()


@contextmanager
def installed(lab, crd):
    name = "crd/" + yaml.load(crd, yaml.CSafeLoader)["metadata"]["name"]
    lab.kubectl("apply", "--server-side", "-f", "-", stdin=crd)
    try:
        until(lambda: "Established" in lab.kubectl("get", name, "-o", "jsonpath={.status.conditions}"))
        lab.kubectl("wait", "--for=condition=Established", name, "--timeout=200s")
        yield
    finally:
        lab.kubectl("delete", name)


def pytorchjob_crd(lab, version):
    return installed(lab, _crd(f"pytorchjobs-{version}"))


@contextmanager
def trainjob_crds(lab):
    """A TrainingRuntime has a ClusterTrainingRuntime's spec, in a namespace."""
    runtime = _crd("clustertrainingruntimes-v2.3.0").replace("scope: Cluster", "scope: Namespaced")
    runtime = runtime.replace("clustertraining", "training").replace("ClusterTraining", "Training")
    with installed(lab, runtime), installed(lab, _crd("trainjobs-v2.3.0")):
        yield


@contextmanager
def stand_in_operator(namespace, resource="pytorchjobs"):
    reconcile = {"pytorchjobs": _reconcile, "trainjobs": _reconcile_trainjob}[resource]
    api = Api(namespace.settings(kubeconfig=str(namespace.lab.state / "kubeconfig")))
    stop, errors = threading.Event(), []

    def control():
        try:
            while not stop.wait(0.5):
                for job in api.find(resource):
                    reconcile(api, job)
        except Exception as error:
            errors.append(error)

    thread = threading.Thread(target=control)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
        api.close()
        assert not errors


def _reconcile(api, job):
    name, roles = job["metadata"]["name"], job["spec"]["pytorchReplicaSpecs"]
    assert set(roles) <= {"Master", "Worker"}
    assert roles["Master"]["replicas"] == 1
    pods = {pod["metadata"]["name"]: pod for pod in api.find("pods", f"{_LABEL}/job-name={name}")}
    phases = {pod_name: pod["status"]["phase"] for pod_name, pod in pods.items()}
    known = [condition["type"] for condition in job.get("status", {}).get("conditions", [])]
    if {"Succeeded", "Failed"} & set(known):
        _clean(api, job, [pod for pod, phase in phases.items() if phase in ("Pending", "Running")])
        return
    for role, spec in roles.items():
        for index in range(spec["replicas"]):
            if f"{name}-{role.lower()}-{index}" not in pods:
                _make_replica(api, job, role, index)
    state = {"Running": "Running", "Succeeded": "Succeeded"}.get(phases.get(f"{name}-master-0"), "Created")
    if state != "Succeeded" and "Failed" in phases.values():
        state = "Failed"
    if state not in known:
        now = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
        conditions = [{"type": kind, "status": "True", "lastTransitionTime": now} for kind in (*known, state)]
        status = {"status": {"conditions": conditions, "replicaStatuses": {}}}
        api.unless(404, "PATCH", _path(api, "apis/kubeflow.org/v1", f"pytorchjobs/{name}/status"), status)


def _clean(api, job, live_pods):
    if job["spec"].get("runPolicy", {}).get("cleanPodPolicy", "None") != "None":
        for name in live_pods:
            for resource in ("pods", "services"):
                api.unless(404, "DELETE", _path(api, "api/v1", f"{resource}/{name}"))


def _make_replica(api, job, role, index):
    name, roles = job["metadata"]["name"], job["spec"]["pytorchReplicaSpecs"]
    template = copy.deepcopy(roles[role]["template"])
    assert roles[role]["restartPolicy"] == "Never"
    (container,) = (each for each in template["spec"]["containers"] if each["name"] == "pytorch")
    (port,) = (each["containerPort"] for each in container["ports"] if each["name"] == "pytorchjob-port")
    size, rank = sum(spec["replicas"] for spec in roles.values()), index + (role == "Worker")
    master = {"MASTER_ADDR": f"{name}-master-0", "MASTER_PORT": port}
    variables = master | {f"PET_{key}": value for key, value in master.items()}
    variables |= {"WORLD_SIZE": size, "RANK": rank, "PET_NODE_RANK": rank, "PET_NNODES": size}
    variables |= {"PET_NPROC_PER_NODE": "auto"}
    container["env"] += [{"name": key, "value": str(value)} for key, value in variables.items()]

    place = {"job-name": name, "replica-type": role.lower(), "replica-index": str(index)}
    labels = {f"{_LABEL}/{key}": value for key, value in place.items()}
    owner = {key: job[key] for key in ("apiVersion", "kind")} | {"name": name, "uid": job["metadata"]["uid"]}
    metadata = {"name": f"{name}-{role.lower()}-{index}", "ownerReferences": [owner | {"controller": True}]}
    service = {"clusterIP": "None", "selector": labels, "ports": [{"name": "pytorchjob-port", "port": port}]}
    api.create(
        {"apiVersion": "v1", "kind": "Service", "metadata": metadata | {"labels": labels}, "spec": service}
    )
    template["metadata"] |= metadata | {"labels": template["metadata"]["labels"] | labels}
    api.create({"apiVersion": "v1", "kind": "Pod", **template})


def _reconcile_trainjob(api, job):
    name, root = job["metadata"]["name"], "apis/trainer.kubeflow.org/v1alpha1"
    if not (made := api.unless(404, "GET", _path(api, "apis/batch/v1", f"jobs/{name}-node-0"))):
        reference = job["spec"]["runtimeRef"]
        assert reference["kind"] == "TrainingRuntime"
        if runtime := api.unless(404, "GET", _path(api, root, f"trainingruntimes/{reference['name']}")):
            _make_job_set(api, job, runtime)
        return
    now = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
    conditions = [
        {"type": each["type"], "status": "True", "reason": "JobSet", "message": "", "lastTransitionTime": now}
        for each in made["status"].get("conditions", [])
        if each["type"] in ("Complete", "Failed")
    ]
    if conditions:
        api.unless(
            404, "PATCH", _path(api, root, f"trainjobs/{name}/status"), {"status": {"conditions": conditions}}
        )


def _make_job_set(api, job, runtime):
    name, nodes = job["metadata"]["name"], job["spec"]["trainer"]["numNodes"]
    (replicated,) = runtime["spec"]["template"]["spec"]["replicatedJobs"]
    assert (
        replicated["template"]["metadata"]["labels"]["trainer.kubeflow.org/trainjob-ancestor-step"]
        == "trainer"
    )
    spec = replicated["template"]["spec"] | {"parallelism": nodes, "completions": nodes}
    assert [container["name"] for container in spec["template"]["spec"]["containers"]] == ["node"]
    labels = {"jobset.sigs.k8s.io/jobset-name": name}
    spec["template"]["metadata"]["labels"] |= labels
    spec["template"]["spec"]["subdomain"] = name
    owner = {key: job[key] for key in ("apiVersion", "kind")} | {"name": name, "uid": job["metadata"]["uid"]}
    metadata = {"labels": labels, "ownerReferences": [owner | {"controller": True}]}
    service = {"clusterIP": "None", "selector": labels, "publishNotReadyAddresses": True}
    api.create(
        {"apiVersion": "v1", "kind": "Service", "metadata": metadata | {"name": name}, "spec": service}
    )
    api.create(
        {
            "apiVersion": "batch/v1",
            "kind": "Job",
            "metadata": metadata | {"name": f"{name}-node-0"},
            "spec": spec,
        }
    )


def _path(api, root, rest):
    return f"/{root}/namespaces/{api.namespace}/{rest}"
