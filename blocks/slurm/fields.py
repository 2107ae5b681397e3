"""The keys of a Slurm cluster file."""

import posixpath
from pathlib import Path
from typing import ClassVar, Literal, Self

from pydantic import Field, field_validator, model_validator

from blocks.job import JobSpec
from blocks.platforms import known_platform
from blocks.provision.fields import ImageBuild
from blocks.provision.settings import AnyProvision
from blocks.settings import ClusterSettings
from blocks.ssh.settings import SshSettings
from jobs.contract.settings import Settings, TimeLimit


class SlurmController(Settings):
    """The controller of `pretrain --detach`."""

    place: Literal["auto", "job", "login"] = Field(
        "auto", description="A job, or a process on the login node. auto: a job if a node can be spared."
    )
    partition: str = Field("", description="Its job's partition, best one of CPUs. Empty: the cluster's.")
    account: str = Field("", description="Its job's account. Empty: the cluster's.")
    qos: str = Field("", description="Its job's QoS. Empty: the cluster's, in the cluster's partition.")
    time_limit: TimeLimit = Field(0, description="Of each of its jobs. 0: as for qos.")
    memory: str = Field("2G", description="Its job's memory.")
    sbatch_args: list[str] = Field([], description="More arguments for sbatch. The cluster's aren't used.")
    python: str = Field("", description="Python 3.11 or newer, outside any container. Empty: one is found.")
    ssh: SshSettings = Field(SshSettings(), description="With `internet: login`, its job's way to that node.")


class SlurmFields(ClusterSettings):
    replacement_seconds: ClassVar[float] = 0
    poll_seconds: ClassVar[tuple[float, float]] = (1.0, 30.0)

    kind: Literal["slurm"] = "slurm"
    ssh: SshSettings = Field(SshSettings(), description="The way to the login node. Leave it out there.")
    modules: list[str] = Field([], description="Environment modules to load, for Slurm and for the jobs.")
    internet: Literal["compute", "login"] = Field(
        "compute", description="Which nodes run the jobs that need the internet: installs and downloads."
    )
    proxy: str = Field("", description="The HTTP proxy of those jobs, such as http://proxy:3128.")
    provision: AnyProvision | None = Field(None, description="A cloud cluster to create. It fills in `ssh`.")
    build_image: ImageBuild = Field(ImageBuild(), description="A training image to build, for `container`.")
    controller: SlurmController = Field(SlurmController(), description="Where a detached run is driven from.")

    @field_validator("workdir")
    @classmethod
    def _is_absolute(cls, workdir: str) -> str:
        if not workdir.startswith("/"):
            raise ValueError(f"{workdir!r} must be an absolute path on the cluster, such as /fsx/me/runs")
        if "\\" in workdir or not workdir.isprintable():
            raise ValueError(f"Slurm can't write logs under {workdir!r}: it has a backslash or a line break")
        return posixpath.normpath(workdir)

    @field_validator("platform")
    @classmethod
    def _is_known(cls, platform: str) -> str:
        return known_platform(platform)

    @field_validator("proxy")
    @classmethod
    def _holds_no_password(cls, proxy: str) -> str:
        if "@" in proxy:
            raise ValueError("a proxy with a password goes in the run file's `secrets`, as https_proxy")
        return proxy

    @model_validator(mode="after")
    def _names_a_host(self) -> Self:
        if not self.ssh.host and not self.provision and self.ssh != SshSettings():
            raise ValueError("give ssh.host, or leave out `ssh` on the login node")
        return self

    def runs_on_login_node(self, job: JobSpec) -> bool:
        return job.on_login_node or (job.needs_internet and self.internet == "login" and not job.gpus)

    def relative_to(self, folder: Path) -> Self:
        provision = self.provision.relative_to(folder) if self.provision else None
        return self.model_copy(update={"ssh": self.ssh.relative_to(folder), "provision": provision})
