"""Kubernetes on Google Cloud, through the Cluster Toolkit's `gcluster`."""

import copy

from blocks.provision import local
from blocks.provision.fields import GkeFields
from blocks.provision.gcp_blueprint import LABEL, Blueprint
from blocks.provision.gcp_deployment import GCLOUD, TOOLS, Deployment
from blocks.provision.gke_blueprint import NETWORKS, authorized_networks, cluster_settings, render
from blocks.provision.provisioner import KubernetesAccess, NotProvisioned, ProvisionReport
from blocks.provision.shapes import not_ours
from blocks.provision.tools import Workshop, require_tools, workshop
from jobs.contract.atomic import PRIVATE, write_atomically

_LOGIN = "gke-gcloud-auth-plugin"
_TO_REACH = GCLOUD | {_LOGIN: f"gcloud components install {_LOGIN}"}
_ANSWERING = ("RUNNING", "RECONCILING", "DEGRADED")


class Gke(Deployment):
    _settings: GkeFields

    def plan(self, report: ProvisionReport) -> KubernetesAccess:
        blueprint = local.as_yaml(render(self._settings))
        report.show(f"Cluster Toolkit blueprint {self._name}, paid by the hour", blueprint)
        return KubernetesAccess("<kubeconfig>")

    def create(self, report: ProvisionReport) -> KubernetesAccess:
        # Helm is needed only later, but by then the nodes are being paid for.
        require_tools(TOOLS | _TO_REACH | {"helm": "install Helm, from https://helm.sh"})
        blueprint = render(self._settings)
        self._gcloud("auth", "application-default", "print-access-token")
        with workshop(self._folder, report, self._settings.timeout) as shop:
            clusters = self._machines()
            self._check(blueprint, clusters)
            if clusters:
                self._authorize(shop, clusters[0], authorized_networks(blueprint))
            if new := not self._is_deployed(clusters):
                self._deploy(shop, blueprint)
        return KubernetesAccess(self.find().kubeconfig, new)

    def find(self) -> KubernetesAccess:
        require_tools(_TO_REACH)
        clusters = self._machines()
        if clusters and LABEL not in clusters[0]["labels"]:
            raise not_ours(f'The GKE cluster "{self._name}"')
        if not clusters or clusters[0]["status"] not in _ANSWERING:
            state = f"is {clusters[0]['status']}" if clusters else "doesn't exist"
            raise NotProvisioned(self._name, f"{state} in {self._settings.project}")
        path = self._folder / "kubeconfig"
        write_atomically(path, local.as_yaml(self._kubeconfig(clusters[0])).encode(), PRIVATE)
        return KubernetesAccess(str(path))

    def _machines(self) -> list[Blueprint]:
        clusters = self._gcloud("container", "clusters", "list", f"--location={self._settings.region}")
        return [
            each | {"labels": each.get("resourceLabels", {})}
            for each in clusters
            if each["name"] == self._name
        ]

    def _shape(self, blueprint: Blueprint) -> Blueprint:
        shape = copy.deepcopy(blueprint)
        cluster_settings(shape).pop(NETWORKS, None)
        return shape

    def _authorize(self, shop: Workshop, cluster: Blueprint, networks: list[str]) -> None:
        """A laptop's address changes. Terraform can't follow that, since it must itself reach the cluster."""
        present = cluster.get("masterAuthorizedNetworksConfig", {})
        if (
            present.get("enabled")
            and sorted(each["cidrBlock"] for each in present.get("cidrBlocks", [])) == networks
        ):
            return
        shop.report.note(f"The control plane is opened to {', '.join(networks)}, and closed to all others.")
        shop.run(
            *("gcloud", "container", "clusters", "update", self._name, "--quiet"),
            *(f"--project={self._settings.project}", f"--location={self._settings.region}"),
            *("--enable-master-authorized-networks", f"--master-authorized-networks={','.join(networks)}"),
        )

    def _kubeconfig(self, cluster: Blueprint) -> Blueprint:
        """One of its own, so that the user's current context stays as it is. It holds no credential."""
        server = {
            "server": f"https://{cluster['endpoint']}",
            "certificate-authority-data": cluster["masterAuth"]["clusterCaCertificate"],
        }
        login = {"apiVersion": "client.authentication.k8s.io/v1beta1", "command": _LOGIN}
        return {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": self._name,
            "contexts": [{"name": self._name, "context": {"cluster": self._name, "user": self._name}}],
            "clusters": [{"name": self._name, "cluster": server}],
            "users": [{"name": self._name, "user": {"exec": login}}],
        }
