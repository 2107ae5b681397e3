"""What can be told of a Kubernetes cluster without starting a pod."""

import re
import shlex
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial

import yaml
from kubernetes.utils import parse_quantity

from blocks.cluster import Finding
from blocks.kubernetes import compute_domains
from blocks.kubernetes.api import CLUSTER_WIDE, ROLE_FILE, Api, Refused
from blocks.kubernetes.fields import KubernetesFields
from blocks.kubernetes.pod_spec import Object
from blocks.kubernetes.workloads import JOB, KINDS
from blocks.platforms import domain_size
from blocks.secrets import resolve_secret
from jobs.contract.errors import Mistake

_SETUP = "`pretrain-flows setup` installs NVIDIA's {}. If that is there already, look at its pods."
_EFA_PLUGIN = (
    "helm repo add eks https://aws.github.io/eks-charts && "
    "helm install efa eks/aws-efa-k8s-device-plugin --namespace kube-system"
)
_OLDEST = (1, 29)
"""The first with `backoffLimitPerIndex`, by which an array's elements fail one by one."""


def findings(settings: KubernetesFields) -> Iterator[Finding]:
    with closing(Api(settings)) as api:
        for subject, look in _Check(settings, api).subjects().items():
            try:
                yield look(subject)
            except Refused as error:
                yield Finding(subject, False, f"Can't tell. {str(error).splitlines()[0]}", "See permissions.")


class _Check:
    def __init__(self, settings: KubernetesFields, api: Api) -> None:
        self._settings, self._api = settings, api
        self._kubectl = f"kubectl --namespace {api.namespace}"

    def subjects(self) -> dict[str, Callable[[str], Finding]]:
        claims = [volume.claim for volume in self._settings.volumes if volume.claim]
        return {
            "Kubernetes": self._version,
            "permissions": self._permissions,
            "GPU operator": self._gpus,
            "network operator": self._network,
            "training operator": self._training,
            **({"DRA driver": self._compute_domains} if domain_size(self._settings) else {}),
            **({"Kueue": self._kueue} if self._settings.queue else {}),
            **{f"claim {claim}": partial(self._claim, claim) for claim in claims},
            "pull secret": self._pull_secret,
        }

    def _version(self, subject: str) -> Finding:
        version = self._api.call("GET", "/version")["gitVersion"]
        if tuple(map(int, re.findall(r"\d+", version)[:2])) < _OLDEST:
            return Finding(subject, False, version, "Upgrade the cluster to {}.{} or later.".format(*_OLDEST))
        return Finding(subject, True, f"{version}, namespace {self._api.namespace}")

    def _permissions(self, subject: str) -> Finding:
        roles = [role for role in yaml.safe_load_all(ROLE_FILE.read_text()) if "rules" in role]
        others = [kind for name, kind in KINDS.items() if kind is not JOB and name != self._settings.train_as]
        unused = {resource for kind in others for resource in (kind.resource, *kind.helpers)}
        unused |= set() if self._settings.queue else {"workloads"}
        unused |= set() if domain_size(self._settings) else {compute_domains.RESOURCE}
        lacking = [
            f"{verb} {resource}"
            for role in roles
            for rule in role["rules"]
            for resource in rule["resources"]
            for verb in rule["verbs"]
            if resource not in unused and not self._may(verb, rule["apiGroups"][0], resource)
        ]
        if lacking in ([], ["patch nodes"]):
            return Finding(subject, True, "all but patch nodes, which --drain needs" if lacking else "all")
        fix = f"{self._kubectl} apply -f {shlex.quote(str(ROLE_FILE))}, and bind the roles as that file says"
        return Finding(subject, False, f"missing: {', '.join(lacking)}", fix)

    def _may(self, verb: str, group: str, path: str) -> bool:
        resource, _, subresource = path.partition("/")
        namespace = "" if resource in CLUSTER_WIDE else self._api.namespace
        wish = {"verb": verb, "group": group, "resource": resource, "subresource": subresource}
        review = {
            "apiVersion": "authorization.k8s.io/v1",
            "kind": "SelfSubjectAccessReview",
            "spec": {"resourceAttributes": wish | {"namespace": namespace}},
        }
        return bool((self._api.create(review) or {})["status"]["allowed"])

    def _gpus(self, subject: str) -> Finding:
        settings = self._settings
        if not settings.gpus_per_node:
            return Finding(subject, True, "not needed: gpus_per_node is 0")
        install = _SETUP.format("gpu-operator")
        return self._offered(subject, settings.gpu_resource, settings.gpus_per_node, install)

    def _network(self, subject: str) -> Finding:
        install = _SETUP.format("network-operator")
        found = [
            self._offered(subject, resource, count, _EFA_PLUGIN if resource.endswith("/efa") else install)
            for resource, count in self._settings.devices.items()
        ]
        if found:
            return min(found, key=lambda finding: finding.ok)
        if claims := self._settings.resource_claims:
            return Finding(subject, True, f"jobs that span nodes claim {', '.join(claims)}")
        offered = {name for node in self._nodes() for name in node["status"].get("allocatable", {})}
        if fast := sorted(name for name in offered if re.search(r"/efa$|rdma|hostdev|mlnx", name)):
            return Finding(subject, True, f"nodes offer {', '.join(fast)}: name it in `devices` to use it")
        return Finding(subject, True, f"no `devices`, so nodes talk over TCP. For InfiniBand: {install}")

    def _offered(self, subject: str, resource: str, wanted: int, install: str) -> Finding:
        amounts = (node["status"].get("allocatable", {}).get(resource, "0") for node in self._nodes())
        counts = [int(parse_quantity(amount)) for amount in amounts]
        if enough := sum(count >= wanted for count in counts):
            return Finding(subject, True, f"{enough} of {len(counts)} nodes offer {wanted} {resource}")
        if any(counts):
            detail = f"no node offers {wanted} {resource}"
            return Finding(subject, False, detail, f"Ask for at most {max(counts)}.")
        return Finding(subject, self._settings.autoscaling, f"no node offers {resource}", install)

    def _nodes(self) -> list[Object]:
        selector = ",".join(f"{key}={value}" for key, value in self._settings.node_selector.items())
        return self._api.find("nodes", selector)

    def _training(self, subject: str) -> Finding:
        served = [k for k in KINDS.values() if k.operator and self._serves(k.api_version, k.resource)]
        if (wanted := KINDS[self._settings.train_as]) is not JOB and wanted not in served:
            return Finding(subject, False, f"{wanted.name} isn't installed", wanted.install)
        if served:
            return Finding(subject, True, f"{' and '.join(kind.name for kind in served)} installed")
        return Finding(subject, True, "not installed. Only `train_as` needs one of Kubeflow's")

    def _compute_domains(self, subject: str) -> Finding:
        if self._serves(compute_domains.API_VERSION, compute_domains.RESOURCE):
            return Finding(subject, True, "ComputeDomain installed")
        detail = "not installed, so pods can't use NVLink between nodes"
        return Finding(subject, False, detail, _SETUP.format("DRA driver"))

    def _kueue(self, subject: str) -> Finding:
        if any(group["name"] == "kueue.x-k8s.io" for group in self._api.call("GET", "/apis")["groups"]):
            return Finding(subject, True, "installed")
        detail = f"not installed, so jobs would start without waiting in {self._settings.queue}"
        return Finding(subject, False, detail, "Install Kueue, or remove `queue`.")

    def _serves(self, version: str, resource: str) -> bool:
        served = self._api.unless(404, "GET", f"/apis/{version}") or {"resources": []}
        return any(entry["name"] == resource for entry in served["resources"])

    def _claim(self, name: str, subject: str) -> Finding:
        claim = self._api.get("persistentvolumeclaims", name)
        if claim is None:
            return Finding(subject, False, "doesn't exist", "Create it, with the access mode ReadWriteMany.")
        if (phase := claim["status"].get("phase")) != "Bound":
            fix = f"See why: {self._kubectl} describe pvc {name}"
            return Finding(subject, False, f"is not bound ({phase})", fix)
        modes = claim["status"].get("accessModes", [])
        shared = any(mode.endswith("Many") for mode in modes)
        return Finding(
            subject, True, "bound" if shared else f"bound as {modes[0]}: one node at a time can use it"
        )

    def _pull_secret(self, subject: str) -> Finding:
        name = self._settings.container.pull_secret
        if self._settings.ngc_key:
            try:
                resolve_secret(self._settings.ngc_key)
            except Mistake as error:
                return Finding(subject, False, str(error), "Correct `ngc_key`.")
            return Finding(subject, True, "made from `ngc_key` for each job")
        if not name:
            return Finding(subject, True, "none is named")
        found = self._api.get("secrets", name)
        if found and found["type"].startswith("kubernetes.io/docker"):
            return Finding(subject, True, name)
        fix = (
            f"Set `ngc_key`, or: {self._kubectl} create secret docker-registry {shlex.quote(name)} "
            "--docker-server=nvcr.io --docker-username='$oauthtoken' --docker-password=YOUR_NGC_KEY"
        )
        return Finding(
            subject, False, f"{name} isn't a registry login" if found else f"{name} is missing", fix
        )
