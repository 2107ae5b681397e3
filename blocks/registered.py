"""The Prefect blocks. Prefect imports this module by itself, through the package's entry point."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from prefect.client.orchestration import get_client
from prefect.exceptions import ObjectNotFound

from blocks.base_block import BaseBlock, synchronously
from blocks.kubernetes.settings import KubernetesSettings
from blocks.mock.settings import MockSettings
from blocks.parsing import parse_settings
from blocks.provision.registered import (
    GcpToolkitProvisioner,
    GkeProvisioner,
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
    GkeProvisioner,
)


def as_block(cluster: ClusterSettings) -> AnyCluster:
    if isinstance(cluster, AnyCluster):
        return cluster
    return _BY_KIND[cluster.kind](**{name: getattr(cluster, name) for name in cluster.model_fields_set})


def load_saved(reference: str) -> AnyCluster:
    """`reference` is such as `slurm-cluster/prod`."""
    kind, _, name = reference.partition("-cluster/")
    try:
        block: AnyCluster = synchronously(_BY_KIND[kind].load, name)
    except (ValueError, RuntimeError) as error:
        check_saved({"block_document_slug": reference})
        raise Mistake(f'Prefect couldn\'t load the block "{reference}": {error}') from error
    return block


def saved_name(cluster: ClusterSettings | None) -> str:
    """Empty for a cluster that isn't a saved block."""
    return getattr(cluster, "_block_document_name", None) or ""


def saved_mock() -> dict[str, Any]:
    """A reference, for a deployment. It isn't loaded: undoing a wrong edit needs the UI to start."""
    with suppress(Mistake):
        save(MockSettings().relative_to(Path.cwd()), "mock")
    with get_client(sync_client=True) as client:
        document = client.read_block_document_by_name("mock", MockCluster.get_block_type_slug())
    return {"$ref": {"block_document_id": str(document.id)}}


def check_values(slug: str, values: dict[str, Any], source: str = "") -> None:
    """Raises `Mistake`, which names the key, if a block of ours can't be made of them."""
    for block in BLOCKS:
        if block.get_block_type_slug() == slug:
            parse_settings(block, values, source)


def check_saved(reference: Any) -> None:
    """Raise `Mistake` if Prefect failed to load this `$ref` since the block is gone or holds an error."""
    named = reference if isinstance(reference, dict) else {"block_document_id": reference}
    kind, _, name = (slug := named.get("block_document_slug", "")).partition("/")
    with suppress(KeyError), get_client(sync_client=True) as client:
        try:
            if slug:
                document = client.read_block_document_by_name(name, kind)
            else:
                document = client.read_block_document(named["block_document_id"])
        except ObjectNotFound as error:
            raise Mistake(
                f'Prefect has no block "{slug}". `pretrain-flows save-cluster` makes one.'
                if slug
                else "The cluster's block has been deleted. Choose one in the form, or start `serve` again."
            ) from error
        if document.block_type:
            kind = document.block_type.slug
            check_values(kind, document.data, f"The block {kind}/{document.name}")


def save(cluster: ClusterSettings, name: str, overwrite: bool = False) -> str:
    """Returns the reference that loads it."""
    reference = f"{cluster.kind}-cluster/{name}"
    try:
        synchronously(as_block(cluster).save, name, overwrite=overwrite)
    except ValueError as error:
        raise Mistake(f'The block "{reference}" exists. Give --overwrite, or another name.') from error
    return reference
