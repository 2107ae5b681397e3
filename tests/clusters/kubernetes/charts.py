"""Small charts of our own in place of the makers', whose images can't be had here, and the real Helm."""

import json
import os
import subprocess
from dataclasses import dataclass
from pathlib import Path

import yaml

from blocks.kubernetes.setup.operators import OPERATORS
from tests.clusters.kubernetes.images import HOSTFS
from tests.clusters.kubernetes.lab import TOOLS, Lab
from tests.conftest import unavailable

HELM = Path(os.environ.get("TESTS_HELM") or TOOLS / "helm/bin/helm")
_BY_HELM = "app.kubernetes.io/managed-by=Helm"
_VALUES = """
apiVersion: v1
kind: ConfigMap
metadata: {name: "{{ .Release.Name }}-values"}
data: {values: {{ toJson .Values | quote }}}
"""
# With `gate`, its pod is ready only once that file exists, which keeps Helm waiting.
_CONTROLLER = """
apiVersion: apps/v1
kind: Deployment
metadata: {name: "{{ .Release.Name }}"}
spec:
  replicas: {{ if .Values.gate }}1{{ else }}0{{ end }}
  strategy: {type: Recreate}
  selector: {matchLabels: {app: "{{ .Release.Name }}"}}
  template:
    metadata: {labels: {app: "{{ .Release.Name }}"}}
    spec:
      terminationGracePeriodSeconds: 0
      volumes:
        - {name: usr, hostPath: {path: /usr}}
        - {name: gate, hostPath: {path: "{{ dir (.Values.gate | default "/tmp/none") }}"}}
      containers:
        - name: controller
          image: IMAGE
          imagePullPolicy: Never
          command: [sleep, "600"]
          volumeMounts: [{name: usr, mountPath: /usr, readOnly: true}, {name: gate, mountPath: /gate}]
          readinessProbe:
            exec: {command: [test, -e, "/gate/{{ base (.Values.gate | default "none") }}"]}
            periodSeconds: 1
"""


def crd(group, version, kind, plural, scope="Namespaced"):
    """One that takes any content."""
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.{group}"},
        "spec": {
            "group": group,
            "scope": scope,
            "names": {"kind": kind, "plural": plural},
            "versions": [{"name": version, "served": True, "storage": True, "schema": schema}],
        },
    }


CRDS = {
    "network-operator": crd("mellanox.com", "v1alpha1", "NicClusterPolicy", "nicclusterpolicies", "Cluster"),
    "dra-driver-nvidia-gpu": crd("resource.nvidia.com", "v1beta1", "ComputeDomain", "computedomains"),
}


@dataclass(frozen=True)
class Charts:
    lab: Lab
    folder: Path

    def write(self):
        if not HELM.exists():
            unavailable("Helm isn't installed: run .ci/install-kubernetes")
        for operator in OPERATORS:
            about = {"apiVersion": "v2", "name": operator.name, "version": operator.version}
            files = {
                "Chart.yaml": yaml.safe_dump(about),
                "templates/values.yaml": _VALUES,
                "templates/controller.yaml": _CONTROLLER.replace("IMAGE", HOSTFS),
                **({"crds/own.yaml": yaml.safe_dump(CRDS[operator.name])} if operator.name in CRDS else {}),
            }
            for name, text in files.items():
                (path := self.folder / operator.name / name).parent.mkdir(parents=True, exist_ok=True)
                path.write_text(text)

    @property
    def variables(self):
        homes = {f"HELM_{name}_HOME": str(self.folder / "home") for name in ("CACHE", "CONFIG", "DATA")}
        homes["KUBECACHEDIR"] = str(self.folder / "home")
        return homes | {"PATH": f"{HELM.parent}{os.pathsep}{os.environ['PATH']}"}

    def section(self, **changes):
        """A cluster file's `setup`."""
        return {
            each.key: {"chart": str(self.folder / each.name)} | changes.get(each.key, {})
            for each in OPERATORS
        }

    def helm(self, *arguments):
        command = [HELM, "--kubeconfig", self.lab.state / "kubeconfig", *arguments]
        done = subprocess.run(command, text=True, capture_output=True, env=self.variables)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def releases(self):
        states = ("--deployed", "--failed", "--pending")
        listed = json.loads(self.helm("list", "--all-namespaces", "--output=json", *states))
        return {each["name"]: (each["status"], int(each["revision"])) for each in listed}

    def values(self, release):
        found = ("--all-namespaces", f"--field-selector=metadata.name={release}-values", "-o", "json")
        [config] = json.loads(self.lab.kubectl("get", "configmaps", *found))["items"]
        return json.loads(config["data"]["values"])

    def remove(self):
        """The namespaces stay, since removing one is slow."""
        for kinds, label in (("secrets", "owner=helm"), ("deployments,configmaps", _BY_HELM)):
            self.lab.kubectl("delete", kinds, "--all-namespaces", "-l", label, "--wait=false")
        names = (each["metadata"]["name"] for each in CRDS.values())
        self.lab.kubectl("delete", "crd", *names, "--ignore-not-found")
