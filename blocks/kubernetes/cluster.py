"""A connection to a Kubernetes cluster."""

from blocks.cluster import Connection, Files
from blocks.kubernetes.api import Api
from blocks.kubernetes.fields import KubernetesFields
from blocks.kubernetes.helper import Helper, PodFiles
from blocks.kubernetes.nodes import KubernetesNodes
from blocks.kubernetes.scheduler import KubernetesScheduler
from blocks.local_files import LocalFiles


def connect(settings: KubernetesFields) -> Connection:
    """The helper pod starts only when a file is first asked for."""
    api = Api(settings)
    api.call("GET", "/version")
    helper = Helper(settings, api)
    files: Files = LocalFiles(settings.workdir) if settings.volumes_mounted else PodFiles(settings, helper)

    def close() -> None:
        helper.close()
        api.close()

    return Connection(KubernetesScheduler(settings, api, files), files, KubernetesNodes(settings, api), close)
