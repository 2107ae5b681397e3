"""Platform profiles: the network variables, topology file and mounts that a cloud's GPU nodes need."""

from functools import cache
from importlib.resources import files

import yaml
from pydantic import Field

from blocks.job import JobSpec
from blocks.settings import ClusterSettings, VariableName, VariableValue
from jobs.contract.errors import Mistake
from jobs.contract.settings import Settings
from jobs.contract.suggest import did_you_mean

_FOLDER = files("data") / "platforms"


class Floor(Settings):
    """The least bus bandwidth that two healthy nodes reach in an all-reduce, as the platform publishes it."""

    bandwidth: float = Field(0, description="In GB/s. 0: none is published.")
    mib: int = Field(0, description="The message size at which it holds.")
    algorithm: str = Field("", description="The NCCL_ALGO under which it holds. Empty: NCCL's choice.")


class Platform(Settings):
    env: dict[VariableName, VariableValue] = Field({}, description="Variables for all jobs.")
    mounts: list[str] = Field([], description="Host folders that a GPU job's container needs.")
    library_path: list[str] = Field([], description="Goes in front of LD_LIBRARY_PATH.")
    topology_files: list[str] = Field([], description="The first that a job finds becomes NCCL_TOPO_FILE.")
    network_fix: str = Field("", description="What to do when NCCL falls back to sockets.")
    mpi: str = Field("pmix", description="Slurm's MPI plugin.")
    floor: Floor = Floor()


def platform_names() -> list[str]:
    return sorted(entry.name.removesuffix(".yaml") for entry in _FOLDER.iterdir())


@cache
def load_platform(name: str) -> Platform:
    """The profile of this name, or an empty one for no name."""
    if not name:
        return Platform()
    names = platform_names()
    if name not in names:
        hint = did_you_mean(name, names) or f" There are {', '.join(names)}."
        raise Mistake(f'There is no platform "{name}".{hint}')
    return Platform.model_validate(yaml.safe_load((_FOLDER / f"{name}.yaml").read_text(encoding="utf-8")))


def job_environment(cluster: ClusterSettings, job: JobSpec) -> dict[str, str | None]:
    """A job's variables: the profile's, then the job's, then the user's. None is one to unset."""
    return {**load_platform(cluster.platform).env, **job.env, **cluster.env}
