"""The provisioners as Prefect blocks. A saved one can be the `provision` of any number of Slurm clusters."""

from prefect.blocks.core import Block
from pydantic import ConfigDict

from blocks.provision.settings import (
    GcpToolkitSettings,
    HyperPodSettings,
    NepheleSettings,
    ParallelClusterSettings,
)


class _ProvisionerBlock(Block):
    model_config = ConfigDict(extra="forbid")


class ParallelClusterProvisioner(ParallelClusterSettings, _ProvisionerBlock):
    """Creates a Slurm cluster with AWS ParallelCluster."""

    _block_type_name = "ParallelCluster Provisioner"


class HyperPodProvisioner(HyperPodSettings, _ProvisionerBlock):
    """Creates a Slurm cluster with SageMaker HyperPod."""

    _block_type_name = "HyperPod Provisioner"


class NepheleProvisioner(NepheleSettings, _ProvisionerBlock):
    """Creates a Slurm cluster on Azure or OCI with NVIDIA's Nephele."""

    _block_type_name = "Nephele Provisioner"


class GcpToolkitProvisioner(GcpToolkitSettings, _ProvisionerBlock):
    """Creates a Slurm cluster on Google Cloud with the Cluster Toolkit."""

    _block_type_name = "GCP Toolkit Provisioner"
