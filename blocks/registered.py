"""The Prefect blocks. Prefect imports this module by itself, through the package's entry point."""

import base64
from typing import Any

from prefect.blocks.core import Block
from pydantic import ConfigDict

from blocks.kubernetes.settings import KubernetesSettings
from blocks.mock.settings import MockSettings
from blocks.settings import ClusterSettings
from blocks.slurm.settings import SlurmSettings
from jobs.contract.errors import Mistake

_LOGO = (
    '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 24 24" fill="#2563eb">'
    '<path d="M2 2h9v9H2zM13 2h9v9h-9zM2 13h9v9H2zM13 13h9v9h-9z"/></svg>'
)


class _ClusterBlock(Block):
    model_config = ConfigDict(extra="forbid")
    _logo_url: Any = "data:image/svg+xml;base64," + base64.b64encode(_LOGO.encode()).decode()


class MockCluster(MockSettings, _ClusterBlock):
    """A cluster on this machine: jobs queue on named nodes and run as local processes."""

    _block_type_name = "Mock Cluster"


class SlurmCluster(SlurmSettings, _ClusterBlock):
    """A Slurm cluster, reached over SSH or from its login node."""

    _block_type_name = "Slurm Cluster"


class KubernetesCluster(KubernetesSettings, _ClusterBlock):
    """A Kubernetes cluster with a shared volume, reached through its API."""

    _block_type_name = "Kubernetes Cluster"


AnyCluster = MockCluster | SlurmCluster | KubernetesCluster
_BY_KIND: dict[str, type[AnyCluster]] = {
    "mock": MockCluster,
    "slurm": SlurmCluster,
    "kubernetes": KubernetesCluster,
}


def as_block(cluster: ClusterSettings) -> AnyCluster:
    if isinstance(cluster, AnyCluster):
        return cluster
    return _BY_KIND[cluster.kind](**{name: getattr(cluster, name) for name in cluster.model_fields_set})


def load_saved(reference: str) -> AnyCluster:
    """`reference` is such as `slurm-cluster/prod`."""
    kind, _, name = reference.partition("-cluster/")
    try:
        block: AnyCluster = _BY_KIND[kind].load(name, _sync=True)  # type: ignore[assignment,call-arg]
    except ValueError as error:
        raise Mistake(
            f'Prefect has no block "{reference}". `pretrain-flows save-cluster` makes one.'
        ) from error
    return block
