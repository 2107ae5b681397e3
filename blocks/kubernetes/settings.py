"""A Kubernetes cluster. Each method imports its back end, so that a bad file is refused quickly."""

from collections.abc import Iterator

from blocks.cluster import Connection, Finding
from blocks.job import JobSpec, Resources
from blocks.kubernetes.fields import KubernetesFields
from blocks.settings import ControllerHost, Training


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

    def host_controller(self, connection: Connection, training: Training) -> ControllerHost:
        wishes = self.controller
        selector = self.node_selector if wishes.node_selector is None else wishes.node_selector
        job = JobSpec(
            (),
            service=True,
            container=self.container.model_copy(update={"image": wishes.image or self.container.image}),
            python=wishes.python or ("" if wishes.image else self.python),
            # It asks for no cores or memory, since a job that wants all of a node's would wait for ever.
            resources=Resources(**Resources().model_dump() | {"node_selector": selector}),
        )
        local = {"kubeconfig", "context", "provision", "setup"}
        keys = self.model_dump(mode="json", exclude_unset=True, exclude=local)
        return ControllerHost(job, keys | {"volumes_mounted": True}, "in a pod")
