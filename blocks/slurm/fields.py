"""The keys of a Slurm cluster file."""

import posixpath
from pathlib import Path
from typing import ClassVar, Literal, Self

from pydantic import Field, field_validator, model_validator

from blocks.job import JobSpec
from blocks.platforms import load_platform
from blocks.provision.fields import ImageBuild
from blocks.provision.settings import AnyProvision
from blocks.settings import ClusterSettings
from blocks.ssh.settings import SshSettings
from jobs.contract.errors import Mistake


class SlurmFields(ClusterSettings):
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
        try:
            load_platform(platform)
        except Mistake as error:
            raise ValueError(str(error)) from error
        return platform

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
        return job.needs_internet and self.internet == "login" and not job.gpus

    def relative_to(self, folder: Path) -> Self:
        provision = self.provision.relative_to(folder) if self.provision else None
        return self.model_copy(update={"ssh": self.ssh.relative_to(folder), "provision": provision})
