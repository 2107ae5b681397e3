"""A cluster's nodes, and which of them could ever hold a pod."""

from collections.abc import Sequence

from kubernetes.utils import parse_quantity

from blocks.cluster import RESERVED, Node
from blocks.kubernetes.api import Api, Refused
from blocks.kubernetes.compute_domains import DOMAIN_LABELS
from blocks.kubernetes.fields import KubernetesFields
from blocks.kubernetes.pod_spec import NAME_LABEL, Object, node_selector, tolerations

_REASON = "pretrain-flows/drain-reason"
_SWITCH_LABELS = (
    "fabric.topograph.run/tier-0",
    "network.topology.nvidia.com/leaf",
    "network.topology.nvidia.com/block",
    "topology.k8s.aws/network-node-layer-4",
    "topology.k8s.aws/network-node-layer-3",
    "cloud.google.com/gce-topology-subblock",
)
"""Those of NVIDIA's Topograph, EKS and GKE for the switch nearest to a node."""
_TRANSIENT_TAINTS = ("node.kubernetes.io/", "node.cloudprovider.kubernetes.io/")
"""Kubernetes sets these while a node is cordoned, starting or unwell."""


class KubernetesNodes:
    def __init__(self, settings: KubernetesFields, api: Api) -> None:
        self._settings, self._api = settings, api

    def drain(self, name: str, reason: str) -> None:
        self._cordon(name, reason)

    def resume(self, name: str) -> None:
        self._cordon(name, None)

    def reserve(self, names: Sequence[str]) -> None:
        """They stay cordoned, which the pods of a job that has them as `reserved` tolerate."""
        for node in self._api.find("nodes"):
            if node["metadata"]["name"] in names and not node["spec"].get("unschedulable"):
                self.drain(node["metadata"]["name"], RESERVED)

    def unreserve(self, names: Sequence[str]) -> None:
        for metadata in (node["metadata"] for node in self._api.find("nodes")):
            if metadata["name"] in names and metadata.get("annotations", {}).get(_REASON) == RESERVED:
                self.resume(metadata["name"])

    def switches(self) -> dict[str, str]:
        return self._by_label(
            [self._settings.switch_label] if self._settings.switch_label else _SWITCH_LABELS
        )

    def domains(self) -> dict[str, str]:
        return self._by_label(DOMAIN_LABELS)

    def _by_label(self, keys: Sequence[str]) -> dict[str, str]:
        """Each node's value of the first of these labels that any node has."""
        labels = {
            node["metadata"]["name"]: node["metadata"].get("labels", {}) for node in self._api.find("nodes")
        }
        key = next((key for key in keys if any(key in each for each in labels.values())), "")
        return {name: each[key] for name, each in labels.items() if key in each}

    def _cordon(self, name: str, reason: str | None) -> None:
        changes = {
            "metadata": {"annotations": {_REASON: reason}},
            "spec": {"unschedulable": reason is not None},
        }
        self._api.patch("nodes", name, changes)

    def _describe(self, node: Object, busy: set[str]) -> Node:
        name = node["metadata"]["name"]
        gpus = int(parse_quantity(node["status"].get("allocatable", {}).get(self._settings.gpu_resource, 0)))
        ready: Object = next((c for c in node["status"].get("conditions", []) if c["type"] == "Ready"), {})
        if ready.get("status") != "True":
            return Node(name, "down", gpus, ready.get("message", ""))
        if node["spec"].get("unschedulable"):
            return Node(
                name, "drained", gpus, node["metadata"].get("annotations", {}).get(_REASON, "cordoned")
            )
        return Node(name, "busy" if name in busy else "idle", gpus)

    def list(self, partition: str = "") -> list[Node]:
        """Kubernetes has no partitions: `node_selector` chooses the nodes."""
        settings = self._settings
        pod = {
            "nodeSelector": node_selector(settings, settings.node_selector),
            "tolerations": tolerations(settings),
        }
        usable = [node for node in self._api.find("nodes") if not obstacle(pod, node)]
        # Most GPU clusters have a few plain nodes for their own services.
        with_gpus = [node for node in usable if settings.gpu_resource in node["status"].get("capacity", {})]
        busy = {pod["spec"].get("nodeName", "") for pod in working_pods(settings, self._api)}
        return [self._describe(node, busy) for node in (settings.gpus_per_node and with_gpus) or usable]


def working_pods(settings: KubernetesFields, api: Api) -> list[Object]:
    """The unfinished pods of our jobs, and any with GPUs that we may see."""
    live = "status.phase!=Succeeded,status.phase!=Failed"
    try:
        pods = api.find("pods", fields=live, anywhere=True)
    except Refused:
        pods = api.find("pods", fields=live)
    return [
        pod
        for pod in pods
        if NAME_LABEL in pod["metadata"].get("labels", {}) or settings.gpu_resource in _requests(pod["spec"])
    ]


def obstacle(pod: Object, node: Object) -> str:
    """What would keep a pod with this spec off the node even if it were empty and well."""
    if not _named(pod, node["metadata"]["name"]):
        return "not among the nodes that the job may use"
    for key, value in pod.get("nodeSelector", {}).items():
        if node["metadata"].get("labels", {}).get(key) != value:
            return f"without the label {key}={value}"
    for taint in node["spec"].get("taints", []):
        lasting = taint["effect"] != "PreferNoSchedule" and not taint["key"].startswith(_TRANSIENT_TAINTS)
        if lasting and not any(_tolerates(toleration, taint) for toleration in pod.get("tolerations", [])):
            return f"with the taint {taint['key']}"
    for resource, amount in _requests(pod).items():
        offered = node["status"].get("allocatable", {}).get(resource, "0")
        if parse_quantity(offered) < parse_quantity(amount):
            return f"with {offered} {resource} where it asks for {amount}"
    return ""


def _requests(pod: Object) -> dict[str, str]:
    resources = (container.get("resources", {}) for container in pod.get("containers", []))
    return {name: amount for asked in resources for name, amount in asked.get("requests", {}).items()}


def _named(pod: Object, name: str) -> bool:
    affinity = pod.get("affinity", {}).get("nodeAffinity", {})
    terms = affinity.get("requiredDuringSchedulingIgnoredDuringExecution", {}).get("nodeSelectorTerms", [{}])
    return any(
        all((name in rule["values"]) == (rule["operator"] == "In") for rule in term.get("matchFields", []))
        for term in terms
    )


def _tolerates(toleration: Object, taint: Object) -> bool:
    return (
        toleration.get("key", taint["key"]) == taint["key"]
        and toleration.get("effect", taint["effect"]) == taint["effect"]
        and (toleration.get("operator") == "Exists" or toleration.get("value", "") == taint.get("value", ""))
    )
