"""Platform profiles: the network variables, topology file and mounts that a cloud's GPU nodes need."""

import difflib
from functools import cache
from importlib.resources import files

import yaml

from blocks.job import JobSpec
from blocks.settings import ClusterSettings, VariableName, VariableValue
from jobs.contract.errors import Mistake
from jobs.contract.settings import Settings

_FOLDER = files("data") / "platforms"


class Platform(Settings):
    env: dict[VariableName, VariableValue] = {}
    mounts: list[str] = []
    """Host folders that a GPU job's container needs."""
    library_path: list[str] = []
    """Goes in front of `LD_LIBRARY_PATH`."""
    topology_files: list[str] = []
    """The first that exists where the job runs becomes `NCCL_TOPO_FILE`."""
    mpi: str = "pmix"
    """Slurm's MPI plugin."""


def platform_names() -> list[str]:
    return sorted(entry.name.removesuffix(".yaml") for entry in _FOLDER.iterdir())


@cache
def load_platform(name: str) -> Platform:
    """The profile of this name, or an empty one for no name."""
    if not name:
        return Platform()
    names = platform_names()
    if name not in names:
        close = difflib.get_close_matches(name, names, n=1)
        hint = f'Did you mean "{close[0]}"? ' if close else ""
        raise Mistake(f'There is no platform "{name}". {hint}The platforms are {", ".join(names)}.')
    return Platform.model_validate(yaml.safe_load((_FOLDER / f"{name}.yaml").read_text(encoding="utf-8")))


def job_environment(cluster: ClusterSettings, job: JobSpec) -> dict[str, str | None]:
    """A job's variables: the profile's, then the job's, then the user's. None is one to unset."""
    return {**load_platform(cluster.platform).env, **job.env, **cluster.env}
