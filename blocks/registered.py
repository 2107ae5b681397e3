"""The Prefect blocks. Prefect imports this module by itself, through the package's entry point."""

from blocks.base_block import BaseBlock
from blocks.kubernetes.settings import KubernetesSettings
from blocks.mock.settings import MockSettings
from blocks.provision.registered import (
    GcpToolkitProvisioner,
    HyperPodProvisioner,
    NepheleProvisioner,
    ParallelClusterProvisioner,
)
from blocks.settings import ClusterSettings
from blocks.slurm.settings import SlurmSettings
from jobs.contract.errors import Mistake


class MockCluster(MockSettings, BaseBlock):
    """A cluster on this machine: jobs queue on named nodes and run as local processes."""

    _block_type_name = "Mock Cluster"


class SlurmCluster(SlurmSettings, BaseBlock):
    """A Slurm cluster, reached over SSH or from its login node."""

    _block_type_name = "Slurm Cluster"


class KubernetesCluster(KubernetesSettings, BaseBlock):
    """A Kubernetes cluster with a shared volume, reached through its API."""

    _block_type_name = "Kubernetes Cluster"


AnyCluster = MockCluster | SlurmCluster | KubernetesCluster
_BY_KIND: dict[str, type[AnyCluster]] = {
    "mock": MockCluster,
    "slurm": SlurmCluster,
    "kubernetes": KubernetesCluster,
}
BLOCKS: tuple[type[BaseBlock], ...] = (
    *_BY_KIND.values(),
    ParallelClusterProvisioner,
    HyperPodProvisioner,
    NepheleProvisioner,
    GcpToolkitProvisioner,
)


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


def save(cluster: ClusterSettings, name: str, overwrite: bool = False) -> str:
    """Returns the reference that loads it."""
    reference = f"{cluster.kind}-cluster/{name}"
    try:
        as_block(cluster).save(name, overwrite=overwrite, _sync=True)  # type: ignore[call-arg]
    except ValueError as error:
        raise Mistake(f'The block "{reference}" exists. Give --overwrite, or another name.') from error
    return reference
