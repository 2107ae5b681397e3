"""What every kind of cluster is told. Importing this costs no Prefect, so a bad file is refused quickly."""

import posixpath
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, ClassVar, NamedTuple, Self

from pydantic import BeforeValidator, Field, StringConstraints

from blocks.cluster import Connection, Finding
from blocks.job import Container, JobSpec, Resources
from jobs.contract.errors import Mistake
from jobs.contract.settings import SecretReference

VariableName = Annotated[str, StringConstraints(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")]


def _flag_as_text(value: Any) -> Any:
    return str(value).lower() if isinstance(value, bool) else value


VariableValue = Annotated[str | None, BeforeValidator(_flag_as_text)]


class Training(NamedTuple):
    """What the controller must leave free."""

    resources: Resources
    nodes: int


@dataclass(frozen=True)
class ControllerHost:
    job: JobSpec
    """With no command yet. Its `python`, if any, is the first to try."""
    keys: dict[str, Any]
    """Those of the cluster file, as the controller needs them from where it runs."""
    where: str
    """For people, as in "on the login node"."""
    is_this_machine: bool = False
    warnings: tuple[str, ...] = ()


class ClusterSettings(Resources):
    """A cluster file. Its resources are the defaults of every stage."""

    simulated: ClassVar[bool] = False
    """Its GPUs are simulated, and its jobs run on the flow's own machine."""
    simulated_gpus: ClassVar[int] = 0
    """How many each node then seems to have."""
    runs_mpi: ClassVar[bool] = True
    runs_on_host: ClassVar[bool] = True
    """A job with no container is possible."""
    gang_schedules: ClassVar[bool] = True
    """A job takes all of its nodes at once, or none."""
    queues_behind: ClassVar[bool] = True
    """A job can wait in the queue for another's end."""
    replacement_seconds: ClassVar[float] = 10
    """Within how long a job that outlives a node is given another, if one is free. 0: never."""
    poll_seconds: ClassVar[tuple[float, float]] = (1.0, 30.0)
    """The pause between polls of a new job, and of one that has run for long."""

    kind: str
    workdir: str = Field(description="The folder, shared by all nodes, that holds runs and prepared data.")
    python: str = Field("", description="The jobs' interpreter, inside the container where there is one.")
    container: Container = Field(Container(), description="The image that jobs run in, and how.")
    platform: str = Field("", description="A profile of the GPUs and their network, such as aws-p5.")
    nodes_per_domain: int | None = Field(
        None,
        ge=0,
        description="How many nodes share an NVLink domain. 0: none do. null: as the platform has it.",
    )
    env: dict[VariableName, VariableValue] = Field({}, description="Variables for all jobs. null unsets one.")
    local_disk: str = Field(
        "",
        pattern=r"^(/.*)?$",
        description="A folder on each node's own disk, for a copy of training's tokens.",
    )
    node_hour_price: float = Field(0, ge=0, description="What a node costs an hour. 0: no money is shown.")
    ngc_key: SecretReference = Field("", description="Where the NGC API key is: env:, file: or block:NAME.")

    @property
    def outlives_nodes(self) -> bool:
        """Whether a job can ask for `JobSpec.outlives_nodes`."""
        return True

    @property
    def is_here(self) -> bool:
        """Whether its workdir is on a disk of this machine, where even a dry run can look."""
        return self.simulated

    @abstractmethod
    def connect(self) -> Connection:
        """Reach the cluster. Raises `Mistake` for what the user must fix, such as a refused key."""

    @abstractmethod
    def render(self, job: JobSpec) -> str:
        """The script or manifests that would be submitted. Needs no connection and shows no secret."""

    def check(self, connection: Connection) -> Iterator[Finding]:
        """What `pretrain-flows check` can tell of this kind of cluster without running a job."""
        yield from ()

    def host_controller(self, connection: Connection, training: Training) -> ControllerHost:
        """Say where a run's controller can live without being in its training's way."""
        raise Mistake(f"A {self.kind} cluster can't host a controller. Run without --detach.")

    def locate(self, path: str) -> str:
        """The absolute form of a path on the cluster that a user wrote."""
        return posixpath.normpath(posixpath.join(self.workdir, path))

    def relative_to(self, folder: Path) -> Self:
        """Return these settings, with the paths of the flow's own machine read from the cluster file's
        folder.
        """
        return self
