"""What a job asks of a cluster, and what the cluster says of it. The same for every scheduler.

A cluster runs `command` in `folder`, once on each of an element's nodes, with the variables of
`jobs.contract.placement.Placement` set. If one node's process fails, the element's others are ended.
Its wrapper leaves these files in `folder`, the second form where each node writes its own:

    <element>.log    <element>.<node rank>.log     standard output and error
    <element>.exit   <element>.<node rank>.exit    the exit code, written atomically

A wrapper that the scheduler ends (cancel, time limit, preemption, eviction) leaves no exit code.
"""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, Literal, Self

from pydantic import BaseModel, Field, SecretStr

from jobs.contract.paths import StoredPath
from jobs.contract.settings import Settings, TimeLimit

PYTHON = "{python}"
"""As an argument of a command, stands for the cluster's interpreter."""
SETTINGS_FILE = "settings.json"


class Resources(Settings):
    """What a stage's jobs ask for. A key that is left out keeps the cluster's value."""

    time_limit: TimeLimit = Field(0, description="The longest a job may run. 0 leaves it to the cluster.")
    cpus: int = Field(0, ge=0, description="Cores on each node. 0 leaves it to the stage.")
    memory: str = Field("", description="Memory on each node, such as 64G.")
    gpus_per_node: int = Field(0, ge=0, description="GPUs on each node, for stages that use them. 0: CPUs.")
    max_parallel: int = Field(0, ge=0, description="The most array elements that run at once. 0: no limit.")
    exclusive: bool = Field(False, description="Share the nodes with no other job.")
    partition: str = Field("", description="Slurm: the partition.")
    account: str = Field("", description="Slurm: the account to charge.")
    qos: str = Field("", description="Slurm: the quality of service.")
    reservation: str = Field("", description="Slurm: the reservation.")
    constraint: str = Field("", description="Slurm: features that the nodes must have.")
    gpu_request: Literal["gpus-per-node", "gres", "none"] = Field(
        "gpus-per-node", description="Slurm: how the site wants GPUs asked for."
    )
    gpu_type: str = Field("", description="Slurm: the type of GPU, such as a100.")
    sbatch_args: list[str] = Field([], description="Slurm: more arguments for sbatch.")
    srun_args: list[str] = Field([], description="Slurm: more arguments for srun.")
    node_selector: dict[str, str] = Field({}, description="Kubernetes: labels that the nodes must have.")
    queue: str = Field("", description="Kubernetes: the Kueue queue.")

    def overridden_by(self, other: "Resources") -> "Resources":
        """Return these resources, overridden by the keys that `other` was given."""
        mine = {name: getattr(self, name) for name in Resources.model_fields}
        given = {name: getattr(other, name) for name in other.model_fields_set if name in mine}
        # The others stay unset, or the result would override every key of whatever it is laid over.
        return Resources.model_construct((self.model_fields_set & mine.keys()) | given.keys(), **mine | given)


class Container(Settings):
    """The container that jobs run in."""

    image: str = Field("", description="An image's name, or the path of a .sqsh or .sif. Empty: none.")
    runtime: Literal["pyxis", "apptainer"] = Field("pyxis", description="Slurm: what starts the container.")
    mounts: list[str] = Field([], description="Slurm: folders to mount, as PATH or SOURCE:TARGET.")
    pull_secret: str = Field("", description="Kubernetes: the Secret that holds the registry's login.")
    pull_policy: Literal["IfNotPresent", "Always", "Never"] = Field(
        "IfNotPresent", description="Kubernetes: when to pull the image."
    )


class JobRef(BaseModel):
    """All that a scheduler needs to find a submission again, from any machine."""

    id: str
    name: str
    folder: StoredPath
    elements: tuple[int, ...]


FLOW_LOGINS = ("PREFECT_API_KEY", "PREFECT_API_AUTH_STRING", "PREFECT_SERVER_API_AUTH_STRING")
"""Jobs inherit the flow's variables, but not these."""


class Private(bytes):
    """An input that only its owner may read."""


@dataclass(frozen=True)
class JobSpec:
    """One submission: a single job, or an array with one element for each of `elements`."""

    command: tuple[str, ...]
    inputs: dict[str, str | bytes] = field(default_factory=dict)
    """Files that the flow puts into `folder` first, by their paths there."""
    elements: tuple[int, ...] = (0,)
    nodes: int = 1
    """Nodes for each element."""
    pinned: dict[int, tuple[str, ...]] = field(default_factory=dict)
    """Each element's own nodes, in rank order, in place of `nodes`. Elements share no node."""
    excluded: tuple[str, ...] = ()
    reserved: tuple[str, ...] = ()
    """What `Nodes.reserve` was given, if it may run on those nodes."""
    tasks_per_node: int = 1
    """Above 1, each process also gets `PF_LOCAL_RANK`."""
    mpi: bool = False
    """The processes form one MPI program."""
    uses_gpus: bool = False
    """Without this the job asks for no GPU, whatever `resources` says."""
    training: bool = False
    """Kubernetes may run it as a PyTorchJob, and the mock's training faults strike it."""
    outlives_nodes: bool = False
    """It goes on when a node is lost or a process fails. Its exit code is the one in its file `over`."""
    needs_internet: bool = False
    on_login_node: bool = False
    """On Slurm it runs there, whatever it needs, and on the mock it takes no node."""
    service: bool = False
    """It runs beside the work: it takes none of the mock's nodes, and Kubernetes starts it again."""
    after: JobRef | None = None
    """It waits for this job's end, and is cancelled if that succeeds. See `queues_behind`."""
    resources: Resources = field(default_factory=Resources)
    """A stage gives its own defaults here. The flow completes them from the cluster and the run file."""
    container: Container | None = None
    """In place of the cluster's. One with no image runs the job on the host."""
    python: str = ""
    """In place of the cluster's interpreter."""
    python_path: tuple[str, ...] = ()
    """Goes in front of the `PYTHONPATH` that the node or the container has."""
    env: dict[str, str] = field(default_factory=dict)
    """The cluster's own `env` wins over these."""
    secrets: dict[str, SecretStr] = field(default_factory=dict)
    """More variables, which travel by file or Kubernetes Secret and show in no script."""
    name: str = ""
    """Set by the flow: lower-case letters, digits and dashes, at most 48. Rivals for an attempt share it."""
    folder: str = ""
    """Set by the flow: exists, and belongs to this submission alone."""

    @classmethod
    def module(cls, module: str, settings: BaseModel, **options: Any) -> Self:
        """Run one of the programs in `jobs` with these settings."""
        inputs = {SETTINGS_FILE: settings.model_dump_json(indent=1), **options.pop("inputs", {})}
        return cls((PYTHON, "-m", module, "--settings", SETTINGS_FILE), inputs, **options)

    @property
    def gpus(self) -> int:
        """GPUs on each node."""
        return self.resources.gpus_per_node if self.uses_gpus else 0

    def node_count(self, element: int) -> int:
        return len(self.pinned[element]) if self.pinned else self.nodes

    def argv(self, cluster_python: str) -> list[str]:
        return [(self.python or cluster_python) if word == PYTHON else word for word in self.command]


class State(StrEnum):
    WAITING = "waiting"
    RUNNING = "running"
    EXITED = "exited"
    """The program ended by itself, well or badly."""
    NODE_FAILED = "node_failed"
    PREEMPTED = "preempted"
    TIMED_OUT = "timed_out"
    OUT_OF_MEMORY = "out_of_memory"
    CANCELLED = "cancelled"
    CANNOT_START = "cannot_start"
    """It would wait for ever, or couldn't be launched. The flow cancels it."""
    START_TIMED_OUT = "start_timed_out"
    """Some of its nodes gave up waiting for the others, so nothing ran."""
    GONE = "gone"
    """The scheduler answered, and doesn't know the job."""

    @property
    def live(self) -> bool:
        return self in (State.WAITING, State.RUNNING)


@dataclass(frozen=True)
class Status:
    """Where one element stands."""

    state: State
    reason: str = ""
    """For people: why it waits, or why it ended and what to do."""
    nodes: tuple[str, ...] = ()
    exit_code: int | None = None
    lacks_nodes: bool = field(default=False, compare=False)
    """It waits, or can't start, only because nodes are out of service."""
    limited: bool = field(default=False, compare=False)
    """The scheduler gave it a time limit, perhaps unasked."""
    first_failed: str = field(default="", compare=False)
    """The node on which it first went wrong, where that is known."""
    started: float = field(default=0.0, compare=False)
    ended: float = field(default=0.0, compare=False)
    """By the scheduler's own clock, in Unix time. 0 where it hasn't happened, or isn't known."""
