"""What a cluster already has, whoever installed it and by whatever means."""

import re
from dataclasses import dataclass

from blocks.kubernetes.api import Api
from blocks.kubernetes.pod_spec import Object
from blocks.kubernetes.setup.helm import Helm, Release


@dataclass(frozen=True)
class Survey:
    version: tuple[int, ...]
    nodes: list[Object]
    workloads: list[Object]
    """Deployments and DaemonSets. CRDs prove nothing: Helm leaves them behind, and makes them first."""
    releases: list[Release]

    @classmethod
    def of(cls, api: Api, helm: Helm) -> "Survey":
        version = tuple(map(int, re.findall(r"\d+", api.call("GET", "/version")["gitVersion"])[:2]))
        workloads = [each for kind in ("deployments", "daemonsets") for each in api.find(kind, anywhere=True)]
        return cls(version, api.find("nodes"), workloads, helm.releases())

    def running(self, image: str, but_for: str = "") -> str:
        """Name a workload with an image of this pattern, outside the release `but_for`."""
        for workload in self.workloads:
            metadata, pod = workload["metadata"], workload["spec"]["template"]["spec"]
            is_exempt = (
                but_for and metadata.get("annotations", {}).get("meta.helm.sh/release-name") == but_for
            )
            names = (re.split(r"[:@]", each["image"].rpartition("/")[2])[0] for each in pod["containers"])
            if not is_exempt and any(re.fullmatch(image, name) for name in names):
                return f"{metadata['namespace']}/{metadata['name']}"
        return ""

    def offered(self, resource: str) -> str:
        """Name a resource of this pattern that a node has."""
        names = (name for node in self.nodes for name in node["status"].get("capacity", {}))
        return next((name for name in names if re.fullmatch(resource, name)), "")

    def has_label(self, key: str, value: str = "") -> bool:
        labels = (node["metadata"].get("labels", {}) for node in self.nodes)
        return any(key in each and value in ("", each[key]) for each in labels)

    @property
    def is_gke(self) -> bool:
        return self.has_label("cloud.google.com/gke-nodepool")

    @property
    def ranchers_distribution(self) -> str:
        """`rke2` or `k3s`, whose containerd isn't where NVIDIA's toolkit looks. Otherwise empty."""
        versions = " ".join(
            node["status"].get("nodeInfo", {}).get("kubeletVersion", "") for node in self.nodes
        )
        return found[1] if (found := re.search(r"\+(rke2|k3s)", versions)) else ""

    @property
    def is_aws(self) -> bool:
        return any(node["spec"].get("providerID", "").startswith("aws:") for node in self.nodes)
