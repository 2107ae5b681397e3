"""What a provisioned Kubernetes cluster needs before its first job, and before its teardown."""

from contextlib import closing

from blocks.kubernetes.api import Api
from blocks.kubernetes.check import findings
from blocks.kubernetes.nodes import KubernetesNodes, working_pods
from blocks.kubernetes.settings import KubernetesSettings
from blocks.kubernetes.setup.steps import setting_up
from blocks.provision.provisioner import ProvisionReport
from jobs.contract.errors import Mistake
from tasks.provision import readiness


def make_ready(cluster: KubernetesSettings, new_nodes: int, report: ProvisionReport) -> None:
    """Run `setup` without asking, since the cluster is the file's own, and wait for `new_nodes`."""
    with setting_up(cluster) as setup:
        setup.apply(setup.steps(), report)
    if new_nodes:
        with closing(Api(cluster)) as api:
            readiness.await_gpus(KubernetesNodes(cluster, api).list, new_nodes, report)
    if failed := [finding for finding in findings(cluster) if not finding.ok]:
        lines = (f"  {finding.subject}: {finding.detail}. {finding.fix}" for finding in failed)
        raise Mistake("\n".join(["The cluster exists, but isn't ready:", *lines]))


def unfinished_pods(cluster: KubernetesSettings, report: ProvisionReport) -> list[str]:
    def names() -> list[str]:
        with closing(Api(cluster)) as api:
            return [pod["metadata"]["name"] for pod in working_pods(cluster, api)]

    return readiness.lasting(names, report)
