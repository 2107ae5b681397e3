"""A connection to a Kubernetes cluster."""

from blocks.cluster import Connection, Files
from blocks.kubernetes.api import Api
from blocks.kubernetes.fields import KubernetesFields
from blocks.kubernetes.files import PodFiles
from blocks.kubernetes.helper import Helper
from blocks.kubernetes.nodes import KubernetesNodes
from blocks.kubernetes.scheduler import KubernetesScheduler
from blocks.local_files import LocalFiles
from blocks.movable_files import movable


def connect(settings: KubernetesFields) -> Connection:
    """The helper pod starts only when a file is first asked for."""
    api = Api(settings)
    api.call("GET", "/version")
    helper = Helper(settings, api)
    files: Files = LocalFiles() if settings.volumes_mounted else PodFiles(settings, helper)

    def close() -> None:
        helper.close()
        api.close()

    return Connection(
        KubernetesScheduler(settings, api, files),
        movable(files, settings.workdir),
        KubernetesNodes(settings, api),
        close,
    )
