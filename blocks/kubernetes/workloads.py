"""The kinds of object that run a job's pods: how each is written, and how it is read."""

import copy
from abc import ABC, abstractmethod
from typing import ClassVar, NamedTuple

from blocks.kubernetes.pod_spec import Object

PORT = 29500
_REPLACEMENTS = 10
"""Of each pod of a job that outlives its nodes."""


class Gang(NamedTuple):
    """One element's pods, which start together, and fail together unless it `outlives_nodes`."""

    metadata: Object
    template: Object
    nodes: int
    outlives_nodes: bool = False


class Kind(ABC):
    name: ClassVar[str]
    api_version: ClassVar[str]
    prefix: ClassVar[str]
    """A submission's id starts with it, so that its kind is known after the cluster file has changed."""
    helpers: ClassVar[tuple[str, ...]] = ()
    """The resources of its own group that go with it."""
    variables: ClassVar[dict[str, str]] = {}
    """For the wrapper."""
    operator: ClassVar[str] = ""
    install: ClassVar[str] = ""

    @property
    def resource(self) -> str:
        return f"{self.name.lower()}s"

    @abstractmethod
    def objects(self, gang: Gang) -> list[Object]:
        """Return the objects in the order in which to create them. The last is the workload."""

    @abstractmethod
    def pod_count(self, spec: Object) -> int: ...

    def is_suspended(self, spec: Object) -> bool:
        return bool(spec.get("suspend"))

    def manifest(self, metadata: Object, spec: Object) -> Object:
        return {"apiVersion": self.api_version, "kind": self.name, "metadata": metadata, "spec": spec}


class IndexedJob(Kind):
    name, api_version, prefix = "Job", "batch/v1", "pf-"

    def objects(self, gang: Gang) -> list[Object]:
        if gang.outlives_nodes:
            counts = {
                "completions": gang.nodes,
                "parallelism": gang.nodes,
                "backoffLimitPerIndex": _REPLACEMENTS,
            }
            return [
                self.manifest(
                    gang.metadata, {"completionMode": "Indexed", **counts, "template": gang.template}
                )
            ]
        return [self.manifest(gang.metadata, _all_or_nothing(gang.template, gang.nodes))]

    def array(self, metadata: Object, template: Object, count: int, at_once: int) -> Object:
        counts = {"completions": count, "parallelism": at_once, "backoffLimitPerIndex": 0}
        return self.manifest(metadata, {"completionMode": "Indexed", **counts, "template": template})

    def service(self, metadata: Object, template: Object) -> Object:
        """Build a service's workload.

        Its pod is started again until it succeeds, so its command must limit its own crashes.
        """
        spec = _all_or_nothing(template, 1) | {"backoffLimit": 2**31 - 1, "ttlSecondsAfterFinished": 600}
        return self.manifest(metadata, spec)

    def pod_count(self, spec: Object) -> int:
        return int(spec["completions"])


class PyTorchJob(Kind):
    name, api_version, prefix = "PyTorchJob", "kubeflow.org/v1", "pt-"
    variables: ClassVar[dict[str, str]] = {"PF_MASTER_LEAVES_LAST": "1"}
    operator = "Kubeflow's training operator"
    install = (
        "kubectl apply --server-side -k "
        "'github.com/kubeflow/training-operator.git/manifests/overlays/standalone?ref=v1.9.4'"
    )

    def objects(self, gang: Gang) -> list[Object]:
        template = _with_container(gang.template, ports=[{"name": "pytorchjob-port", "containerPort": PORT}])
        replicas = {
            role: {"replicas": count, "restartPolicy": "Never", "template": template}
            for role, count in {"Master": 1, "Worker": gang.nodes - 1}.items()
            if count
        }
        # Left to its default, the operator lets a failed job's other pods run on.
        spec = {"runPolicy": {"cleanPodPolicy": "Running"}, "pytorchReplicaSpecs": replicas}
        return [self.manifest(gang.metadata, spec)]

    def pod_count(self, spec: Object) -> int:
        return sum(role["replicas"] for role in spec["pytorchReplicaSpecs"].values())

    def is_suspended(self, spec: Object) -> bool:
        return bool(spec.get("runPolicy", {}).get("suspend"))


class TrainJob(Kind):
    """With a runtime of its own. A site's would restart a failed pod, which no override can change."""

    name, api_version, prefix = "TrainJob", "trainer.kubeflow.org/v1alpha1", "tj-"
    helpers = ("trainingruntimes",)
    operator = "Kubeflow Trainer"
    install = "pretrain-flows setup --cluster CLUSTER.yaml"
    container = "node"
    """Trainer accepts no other name."""

    def objects(self, gang: Gang) -> list[Object]:
        job = {
            "metadata": {"labels": {"trainer.kubeflow.org/trainjob-ancestor-step": "trainer"}},
            "spec": _all_or_nothing(_with_container(gang.template, name=self.container), gang.nodes),
        }
        job_set = {"replicatedJobs": [{"name": self.container, "replicas": 1, "template": job}]}
        named = {key: gang.metadata[key] for key in ("name", "labels")}
        runtime = self.manifest(named, {"mlPolicy": {"numNodes": gang.nodes}, "template": {"spec": job_set}})
        reference = {"name": named["name"], "kind": "TrainingRuntime", "apiGroup": "trainer.kubeflow.org"}
        spec = {"runtimeRef": reference, "trainer": {"numNodes": gang.nodes}}
        return [runtime | {"kind": "TrainingRuntime"}, self.manifest(gang.metadata, spec)]

    def pod_count(self, spec: Object) -> int:
        return int(spec["trainer"]["numNodes"])


JOB = IndexedJob()
KINDS: dict[str, Kind] = {kind.name.lower(): kind for kind in (JOB, PyTorchJob(), TrainJob())}
"""By `train_as`."""


def kind_of(identifier: str) -> Kind:
    return next((kind for kind in KINDS.values() if identifier.startswith(kind.prefix)), JOB)


def _all_or_nothing(template: Object, nodes: int) -> Object:
    """When one pod fails, the Job's controller ends the others."""
    counts = {"completions": nodes, "parallelism": nodes, "backoffLimit": 0}
    return {"completionMode": "Indexed", **counts, "template": template}


def _with_container(template: Object, **fields: object) -> Object:
    template = copy.deepcopy(template)
    template["spec"]["containers"][0] |= fields
    return template
