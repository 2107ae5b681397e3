"""Platform profiles: a cloud's GPU nodes, and the variables, topology file and mounts that they need."""

import re
from functools import cache
from importlib.resources import files
from typing import Any, Literal

import yaml
from pydantic import Field

from blocks.gpus import GPUS, Gpu, gpu_named_in
from blocks.job import JobSpec, Resources
from blocks.settings import ClusterSettings, VariableName, VariableValue
from jobs.contract.errors import Mistake
from jobs.contract.settings import Settings
from jobs.contract.suggest import did_you_mean

_FOLDER = files("data") / "platforms"
_NAMES_HARDWARE = re.compile(r"gpu|accelerator|instance-type")


class Floor(Settings):
    """The least bus bandwidth that two healthy nodes reach in an all-reduce, as the platform publishes it."""

    bandwidth: float = Field(0, description="In GB/s. 0: none is published.")
    mib: int = Field(0, description="The message size at which it holds.")
    algorithm: str = Field("", description="The NCCL_ALGO under which it holds. Empty: NCCL's choice.")


class Platform(Settings):
    gpu: str = Field("", description="A name of `blocks.gpus.GPUS`. Empty: it varies.")
    gpus_per_node: int = Field(8, description="Those of a whole node. The floors hold for so many.")
    architecture: Literal["x86_64", "aarch64"] = Field("x86_64", description="That of the GPU nodes' CPUs.")
    nodes_per_domain: int = Field(0, description="How many nodes share an NVLink domain. 0: none do.")
    env: dict[VariableName, VariableValue] = Field({}, description="Variables for all jobs.")
    mounts: list[str] = Field([], description="Host folders that a GPU job's container needs.")
    library_path: list[str] = Field([], description="Goes in front of LD_LIBRARY_PATH.")
    topology_files: list[str] = Field([], description="The first that a job finds becomes NCCL_TOPO_FILE.")
    network_fix: str = Field("", description="What to do when NCCL falls back to sockets.")
    mpi: str = Field("pmix", description="Slurm's MPI plugin.")
    floor: Floor = Floor()
    floor_across_domains: float = Field(0, description="In GB/s, for the same message size as `floor`.")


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
    return Platform.model_validate(_read(name))


def known_platform(name: str) -> str:
    """For a validator of the cluster file's key."""
    try:
        load_platform(name)
    except Mistake as error:
        raise ValueError(str(error)) from error
    return name


def _read(name: str) -> dict[str, Any]:
    """A profile that `extends` another replaces its keys, and adds to its variables."""
    keys: dict[str, Any] = yaml.safe_load((_FOLDER / f"{name}.yaml").read_text(encoding="utf-8"))
    base = _read(keys.pop("extends")) if "extends" in keys else {}
    return base | keys | {"env": base.get("env", {}) | keys.get("env", {})}


def domain_size(cluster: ClusterSettings) -> int:
    """How many nodes share an NVLink domain, or 0 where NVLink ends at the node."""
    if cluster.nodes_per_domain is not None:
        return cluster.nodes_per_domain
    return load_platform(cluster.platform).nodes_per_domain


def is_arm(cluster: ClusterSettings) -> bool:
    return load_platform(cluster.platform).architecture == "aarch64"


def gpu_of(cluster: ClusterSettings, resources: Resources) -> Gpu | None:
    """The GPU that jobs with these resources get, if the cluster file tells."""
    provision = getattr(cluster, "provision", None)
    labels = [value for key, value in resources.node_selector.items() if _NAMES_HARDWARE.search(key)]
    machines = [getattr(provision, key, "") for key in ("instance_type", "machine_type", "node_type")]
    asked = gpu_named_in(" ".join([resources.gpu_type, *labels]))
    own = load_platform(cluster.platform).gpu or gpu_named_in(" ".join(machines))
    # A `gpu_type` of a100 doesn't say how much memory it has, and the platform does.
    return GPUS.get(own if own.startswith(asked) else asked)


def job_environment(cluster: ClusterSettings, job: JobSpec) -> dict[str, str | None]:
    """A job's variables: the profile's, then the job's, then the user's. None is one to unset."""
    return {**load_platform(cluster.platform).env, **job.env, **cluster.env}


def segment_size(nodes: int, domain: int) -> int:
    """The largest equal parts that fit a domain. Slurm takes no unequal ones."""
    return max(size for size in range(1, min(nodes, domain) + 1) if nodes % size == 0)


def has_even_spares(nodes: int, spares: int, domain: int) -> bool:
    """Whether each segment has as many spares as the next."""
    return spares % ((nodes + spares) // segment_size(nodes + spares, domain)) == 0
