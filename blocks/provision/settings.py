"""The clouds. Each imports its provisioner only when asked for it, so that reading a file costs no boto3."""

from typing import Annotated

from pydantic import Field

from blocks.provision.fields import (
    GcpToolkitFields,
    GkeFields,
    HyperPodFields,
    NepheleFields,
    ParallelClusterFields,
)
from blocks.provision.provisioner import Access, KubernetesAccess, Login, Provisioner


class ParallelClusterSettings(ParallelClusterFields):
    """A Slurm cluster made by AWS ParallelCluster."""

    def provisioner(self, login: Login) -> Provisioner[Access]:
        from blocks.provision.aws.parallelcluster import ParallelCluster

        return ParallelCluster(self, login)


class HyperPodSettings(HyperPodFields):
    """A Slurm cluster made by SageMaker HyperPod."""

    def provisioner(self, login: Login) -> Provisioner[Access]:
        from blocks.provision.aws.hyperpod import HyperPod

        return HyperPod(self, login)


class NepheleSettings(NepheleFields):
    """A Slurm cluster on Azure or OCI, made by NVIDIA's Nephele."""

    def provisioner(self, login: Login) -> Provisioner[Access]:
        from blocks.provision.nephele import Nephele

        return Nephele(self)


class GcpToolkitSettings(GcpToolkitFields):
    """A Slurm cluster on Google Cloud, made by the Cluster Toolkit."""

    def provisioner(self, login: Login) -> Provisioner[Access]:
        from blocks.provision.gcp_toolkit import GcpToolkit

        return GcpToolkit(self, login)


class GkeSettings(GkeFields):
    """A Kubernetes cluster on Google Cloud, made by the Cluster Toolkit."""

    def provisioner(self, login: Login) -> Provisioner[KubernetesAccess]:
        from blocks.provision.gke import Gke

        return Gke(self)


AnyProvision = Annotated[
    ParallelClusterSettings | HyperPodSettings | NepheleSettings | GcpToolkitSettings,
    Field(discriminator="kind"),
]
