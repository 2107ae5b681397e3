"""The operators that `setup` installs: each one's pinned chart, when it is of use, and our values for it."""

import json
import re
from dataclasses import dataclass
from typing import ClassVar

from blocks.kubernetes.fields import KubernetesFields
from blocks.kubernetes.pod_spec import Object, tolerations
from blocks.kubernetes.setup.helm import Chart, Release
from blocks.kubernetes.setup.survey import Survey
from blocks.kubernetes.setup_fields import ChartSettings
from blocks.platforms import domain_size
from blocks.provision.shapes import merged

_NVIDIA = "https://helm.ngc.nvidia.com/nvidia"
_NODE_FEATURE_DISCOVERY = r"(ose-)?node-feature-discovery.*"


@dataclass(frozen=True)
class Operator:
    settings: KubernetesFields
    survey: Survey

    title: ClassVar[str]
    key: ClassVar[str]
    """Of the cluster file's `setup` section."""
    name: ClassVar[str]
    """Of the chart, and of our release of it."""
    namespace: ClassVar[str]
    source: ClassVar[str]
    """The chart's repository, or the OCI folder that holds it."""
    version: ClassVar[str]
    image: ClassVar[str]
    """A pattern for the image of its controller."""
    oldest_kubernetes: ClassVar[tuple[int, int]] = (1, 29)

    @property
    def wishes(self) -> ChartSettings:
        wishes: ChartSettings = getattr(self.settings.setup, self.key)
        return wishes

    def why_not_needed(self) -> str:
        raise NotImplementedError

    def values(self) -> Object:
        raise NotImplementedError

    def substitute(self) -> str:
        """What else does its job here."""
        return ""

    def release(self) -> Release | None:
        """Ours, or else anyone's release of this chart."""
        place = (self.name, self.namespace)
        found = (
            each
            for each in self.survey.releases
            if re.match(rf"{self.name}-v?\d", each.chart) or (each.name, each.namespace) == place
        )
        return max(found, key=lambda each: each.is_ours, default=None)

    def found_otherwise(self) -> str:
        """How it shows that it is there, though no release has it."""
        controller = self.survey.running(self.image)
        return f"it runs as {controller}" if controller else self.substitute()

    def chart(self) -> Chart:
        wishes, is_oci = self.wishes, self.source.startswith("oci://")
        repository = wishes.repository or ("" if wishes.chart or is_oci else self.source)
        source = wishes.chart or (self.name if repository else f"{self.source}/{self.name}")
        values = merged(self.values(), wishes.values)
        return Chart(self.name, self.namespace, source, repository, wishes.version or self.version, values)

    def _discovery(self, enabled: bool) -> Object:
        """The values for Node Feature Discovery, without whose labels an operator ignores a node."""
        # Helm replaces a list whole, so this repeats the chart's own toleration.
        control_plane = {"key": "node-role.kubernetes.io/control-plane", "operator": "Exists"}
        worker = {"tolerations": [control_plane, *tolerations(self.settings)]}
        return {"nfd": {"enabled": enabled}, "node-feature-discovery": {"worker": worker}}

    def is_to_install(self) -> bool:
        if release := self.release():
            return release.is_unfinished and self.wishes.install is not False
        is_wanted = not self.why_not_needed() if self.wishes.install == "auto" else self.wishes.install
        return bool(is_wanted and not self.found_otherwise())


class GpuOperator(Operator):
    title, key = "GPU operator", "gpu_operator"
    name = namespace = "gpu-operator"
    source, version, image = _NVIDIA, "v26.7.0", "gpu-operator"

    def why_not_needed(self) -> str:
        if not self.settings.gpus_per_node:
            return "gpus_per_node is 0"
        if not self.settings.gpu_resource.startswith("nvidia.com/"):
            return f"{self.settings.gpu_resource} isn't NVIDIA's"
        return "GKE brings its own driver and device plugin" * self.survey.is_gke

    def substitute(self) -> str:
        if offered := self.survey.offered(r"nvidia\.com/(gpu|mig-).*"):
            return f"nodes offer {offered}"
        plugin = self.survey.running("k8s-device-plugin|nvidia-gpu-device-plugin")
        return plugin and f"the device plugin runs as {plugin}"

    def values(self) -> Object:
        # Its driver pods stand down by themselves on a node whose image has a driver.
        values = self._discovery(not self.survey.running(_NODE_FEATURE_DISCOVERY, but_for=self.name))
        values["daemonsets"] = {"tolerations": tolerations(self.settings)}
        if rancher := self.survey.ranchers_distribution:
            places = {
                "CONTAINERD_SOCKET": "/run/k3s/containerd/containerd.sock",
                "CONTAINERD_CONFIG": f"/var/lib/rancher/{rancher}/agent/etc/containerd/config.toml",
            }
            values["toolkit"] = {"env": [{"name": name, "value": path} for name, path in places.items()]}
        return values

    def supplies_driver(self) -> bool:
        """The label `gpu.deploy.driver` is "true" also where the operator's driver is turned off."""
        if self.survey.has_label("nvidia.com/gpu.deploy.driver", "pre-installed"):
            return False
        if self.is_to_install() or ((release := self.release()) and release.is_ours):
            return bool(self.chart().values.get("driver", {}).get("enabled", True))
        return bool(self.survey.running("driver"))


class NetworkOperator(Operator):
    title, key = "network operator", "network_operator"
    name, namespace = "network-operator", "nvidia-network-operator"
    source, version, image = _NVIDIA, "26.4.1", "network-operator"

    def why_not_needed(self) -> str:
        if self._asked_for():
            return ""
        if not self.settings.gpus_per_node:
            return "gpus_per_node is 0"
        if self.settings.devices or self.settings.resource_claims:
            return "the cluster file names other network devices"
        return "the cloud has its own network devices" * (self.survey.is_gke or self.survey.is_aws)

    def substitute(self) -> str:
        offered = self.survey.offered(r"rdma/.*|.*/(hostdev|.*mlnx|.*rdma).*")
        return offered and f"nodes offer {offered}"

    def values(self) -> Object:
        # Two copies of Node Feature Discovery would remove each other's labels.
        gpus = GpuOperator(self.settings, self.survey)
        is_coming = gpus.is_to_install() and gpus.chart().values.get("nfd", {}).get("enabled", True)
        is_there = self.survey.running(_NODE_FEATURE_DISCOVERY, but_for=self.name)
        return self._discovery(not (is_coming or is_there))

    def policy(self) -> Object:
        """The operator does nothing without one. Ours offers the NICs, and leaves their driver alone."""
        names = self._asked_for() or ["rdma_shared_device_a"]
        pools = [{"resourceName": n, "rdmaHcaMax": 63, "selectors": {"vendors": ["15b3"]}} for n in names]
        plugin = {
            "repository": "nvcr.io/nvidia/mellanox",
            "image": "k8s-rdma-shared-dev-plugin",
            "version": f"network-operator-v{self.chart().version.removeprefix('v')}",
            "config": json.dumps({"configList": pools}),
        }
        return {
            "apiVersion": "mellanox.com/v1alpha1",
            "kind": "NicClusterPolicy",
            # The operator ignores any other name.
            "metadata": {"name": "nic-cluster-policy"},
            "spec": {"rdmaSharedDevicePlugin": plugin, "tolerations": tolerations(self.settings)},
        }

    def _asked_for(self) -> list[str]:
        return [name.removeprefix("rdma/") for name in self.settings.devices if name.startswith("rdma/")]


class DraDriver(Operator):
    title, key = "DRA driver", "dra_driver"
    name = namespace = "dra-driver-nvidia-gpu"
    source, version = "oci://registry.k8s.io/dra-driver-nvidia/charts", "0.4.0"
    image = "dra-driver-nvidia-gpu|k8s-dra-driver-gpu"
    oldest_kubernetes = (1, 32)

    def why_not_needed(self) -> str:
        return "" if domain_size(self.settings) else "the nodes share no NVLink domain"

    def values(self) -> Object:
        # The device plugin goes on offering the GPUs themselves.
        values: Object = {
            "resources": {"gpus": {"enabled": False}},
            "kubeletPlugin": {"tolerations": tolerations(self.settings)},
        }
        if not self.survey.is_gke:
            is_operators = GpuOperator(self.settings, self.survey).supplies_driver()
            return values | {"nvidiaDriverRoot": "/run/nvidia/driver" if is_operators else "/"}
        # GKE has none of the labels that the chart looks for, and keeps the critical priorities to itself.
        term = {"matchExpressions": [{"key": "cloud.google.com/gke-accelerator", "operator": "Exists"}]}
        nodes = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}
        values["kubeletPlugin"] |= {"affinity": {"nodeAffinity": nodes}, "priorityClassName": ""}
        return values | {
            "nvidiaDriverRoot": "/home/kubernetes/bin/nvidia",
            "controller": {"priorityClassName": ""},
        }


class Trainer(Operator):
    title, key = "Kubeflow Trainer", "trainer"
    name, namespace = "kubeflow-trainer", "kubeflow-system"
    source, version, image = "oci://ghcr.io/kubeflow/charts", "2.3.0", "trainer-controller-manager"
    oldest_kubernetes = (1, 31)

    def why_not_needed(self) -> str:
        if self.settings.train_as == "job" and self.survey.version < self.oldest_kubernetes:
            return "only `train_as: trainjob` uses it, and it needs Kubernetes 1.31"
        return "a PyTorchJob needs Kubeflow's older operator" * (self.settings.train_as == "pytorchjob")

    def values(self) -> Object:
        # The chart's default runtimes stay off, since each of our jobs brings its own.
        return {"jobset": {"install": not self.survey.running("jobset", but_for=self.name)}}


OPERATORS = (GpuOperator, NetworkOperator, DraDriver, Trainer)
"""In the order in which they are installed."""
