"""The provisioners as Prefect blocks. A saved one can be the `provision` of any number of clusters."""

from blocks.base_block import BaseBlock
from blocks.provision.settings import (
    GcpToolkitSettings,
    GkeSettings,
    HyperPodSettings,
    NepheleSettings,
    ParallelClusterSettings,
)


class ParallelClusterProvisioner(ParallelClusterSettings, BaseBlock):
    """Creates a Slurm cluster with AWS ParallelCluster."""

    _block_type_name = "ParallelCluster Provisioner"


class HyperPodProvisioner(HyperPodSettings, BaseBlock):
    """Creates a Slurm cluster with SageMaker HyperPod."""

    _block_type_name = "HyperPod Provisioner"


class NepheleProvisioner(NepheleSettings, BaseBlock):
    """Creates a Slurm cluster on Azure or OCI with NVIDIA's Nephele."""

    _block_type_name = "Nephele Provisioner"


class GcpToolkitProvisioner(GcpToolkitSettings, BaseBlock):
    """Creates a Slurm cluster on Google Cloud with the Cluster Toolkit."""

    _block_type_name = "GCP Toolkit Provisioner"


class GkeProvisioner(GkeSettings, BaseBlock):
    """Creates a Kubernetes cluster on Google Cloud with the Cluster Toolkit."""

    _block_type_name = "GKE Provisioner"
