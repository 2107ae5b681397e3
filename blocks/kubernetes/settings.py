"""A Kubernetes cluster. Each method imports its back end, so that a bad file is refused quickly."""

from collections.abc import Iterator

from blocks.cluster import Connection, Finding
from blocks.job import JobSpec
from blocks.kubernetes.fields import KubernetesFields


class KubernetesSettings(KubernetesFields):
    """A Kubernetes cluster, reached only through its API."""

    def connect(self) -> Connection:
        from blocks.kubernetes.cluster import connect

        return connect(self)

    def render(self, job: JobSpec) -> str:
        from blocks.kubernetes.manifests import render

        return render(self, job)

    def check(self, connection: Connection) -> Iterator[Finding]:
        from blocks.kubernetes.check import findings

        return findings(self)
