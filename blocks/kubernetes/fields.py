"""The keys of a Kubernetes cluster file."""

import json
import posixpath
import re
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, field_validator, model_validator

from blocks.kubernetes.setup_fields import SetupSettings
from blocks.platforms import known_platform, load_platform
from blocks.provision.fields import GKE_CLAIM, GKE_GIB, GKE_MACHINES, GKE_MOUNT
from blocks.provision.settings import GkeSettings
from blocks.settings import ClusterSettings
from jobs.contract.settings import Duration, Settings


def as_quantity(size: str) -> str:
    """Write a size as Kubernetes does. `64G` is 64 GiB and a bare number is MiB, as on Slurm."""
    if not size:
        return ""
    if not (found := re.fullmatch(r"(\d+(?:\.\d+)?)\s*(?:([KMGT])I?B?)?", size.strip().upper())):
        raise ValueError(f"{size!r} is not a size; write it as 512M or 64G")
    return f"{found[1]}{found[2] or 'M'}i"


def _absolute(path: str) -> str:
    if path and not path.startswith("/"):
        raise ValueError(f"{path!r} must be an absolute path")
    return path and posixpath.normpath(path)


def _as_text(value: Any) -> Any:
    """Labels are often `true`, which YAML doesn't read as text."""
    return json.dumps(value) if isinstance(value, bool) else value


_AbsolutePath = Annotated[str, AfterValidator(_absolute)]


class Volume(Settings):
    """A volume that every pod mounts. Give one of `claim`, `host_path` and `nfs`."""

    claim: str = Field("", description="The name of a PersistentVolumeClaim.")
    host_path: _AbsolutePath = Field("", description="A path that every node has.")
    nfs: str = Field("", description="An NFS export, as SERVER:/PATH.")
    mount: _AbsolutePath = Field(min_length=1, description="Where pods see it.")
    sub_path: str = Field("", description="Mount only this folder of the volume.")
    read_only: bool = Field(False, description="Pods can't write to it.")

    @field_validator("nfs", mode="before")
    @classmethod
    def _read_export(cls, value: Any) -> Any:
        if isinstance(value, dict) and set(value) == {"server", "path"}:  # As a pod's manifest has it.
            value = f"{value['server']}:{value['path']}"
        if value and not re.fullmatch(r".+:/.*", str(value)):
            raise ValueError("write an NFS export as SERVER:/PATH")
        return value

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if sum(map(bool, (self.claim, self.host_path, self.nfs))) != 1:
            raise ValueError("give exactly one of claim, host_path and nfs")
        return self


class Toleration(Settings):
    """A taint that pods put up with, with the keys that a pod's manifest has."""

    key: str = Field("", description="The taint's key. Empty, with the operator Exists: every taint.")
    operator: Literal["Equal", "Exists"] = Field("Equal", description="Exists accepts any value.")
    value: Annotated[str, BeforeValidator(_as_text)] = Field("", description="The taint's value.")
    effect: Literal["", "NoSchedule", "PreferNoSchedule", "NoExecute"] = Field(
        "", description="The taint's effect. Empty: any."
    )
    tolerationSeconds: int = Field(0, ge=0, description="How long to put up with NoExecute. 0: for ever.")


class KubernetesController(Settings):
    """The controller of `pretrain --detach`."""

    service_account: str = Field("pretrain-flows", min_length=1, description="The one with the shipped role.")
    image: str = Field("", description="An image with Python 3.11 or newer. Empty: the jobs' image.")
    python: str = Field("", description="The interpreter in that image. Empty: one is found.")
    node_selector: dict[str, str] | None = Field(None, description="In place of the cluster's.")


class KubernetesFields(ClusterSettings):
    poll_seconds: ClassVar[tuple[float, float]] = (1.0, 10.0)
    runs_mpi: ClassVar[bool] = False
    gang_schedules: ClassVar[bool] = False
    runs_on_host: ClassVar[bool] = False
    queues_behind: ClassVar[bool] = False
    replacement_seconds: ClassVar[float] = 45

    kind: Literal["kubernetes"] = "kubernetes"
    kubeconfig: str = Field(
        "", description="The kubeconfig file. Empty: $KUBECONFIG, ~/.kube/config or the pod's own account."
    )
    context: str = Field("", description="The kubeconfig's context. Empty: its current one.")
    namespace: str = Field(
        "",
        pattern=r"^([a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?)?$",
        description="Where jobs run. Empty: the context's namespace.",
    )
    volumes: list[Volume] = Field([], description="What every pod mounts. One of them holds `workdir`.")
    shm_size: Annotated[str, AfterValidator(as_quantity)] = Field(
        "", description="The most that the memory-backed /dev/shm may hold. Empty: the pod's memory."
    )
    gpu_resource: str = Field("nvidia.com/gpu", description="The name under which nodes offer GPUs.")
    devices: dict[str, Annotated[int, Field(ge=1)]] = Field(
        {}, description="Network devices for each pod that uses GPUs, such as vpc.amazonaws.com/efa: 32."
    )
    resource_claims: list[str] = Field(
        [], description="ResourceClaimTemplates, such as of RDMA devices, for GPU jobs that span nodes."
    )
    switch_label: str = Field("", description="The label that names a node's switch. Empty: the usual ones.")
    host_network: bool = Field(False, description="Jobs that span nodes use the nodes' own network.")
    tolerations: list[Toleration] = Field([], description="Taints that pods put up with.")
    annotations: dict[str, str] = Field({}, description="Annotations for the jobs' pods.")
    labels: dict[str, str] = Field({}, description="Labels for jobs and pods.")
    service_account: str = Field("", description="The service account that pods run as.")
    scheduler_name: str = Field("", description="The scheduler that places the jobs' pods.")
    priority_class: str = Field("", description="The PriorityClass of the jobs' pods.")
    security_context: dict[str, Any] = Field(
        {}, description="The containers' securityContext, such as runAsUser: 1000."
    )
    train_as: Literal["job", "pytorchjob", "trainjob"] = Field(
        "job", description="Run training as an Indexed Job, or as Kubeflow's PyTorchJob or TrainJob."
    )
    grace_period: Duration = Field(120, ge=1, description="How long a pod has to save after SIGTERM.")
    autoscaling: bool = Field(
        False, description="Nodes are added on demand, so a pod that fits none of today's waits on."
    )
    helper_image: str = Field(
        "", description="The image of the pod that reads and writes the volume. Empty: the jobs' image."
    )
    volumes_mounted: bool = Field(
        False, description="The flow's own machine has `volumes` at their `mount`, so it needs no such pod."
    )
    controller: KubernetesController = Field(
        KubernetesController(), description="The pod that drives a detached run."
    )

    provision: GkeSettings | None = Field(
        None, description="A GKE cluster to create. It fills in `kubeconfig`, `volumes` and the GPUs' keys."
    )
    setup: SetupSettings = Field(SetupSettings(), description="The charts of `pretrain-flows setup`.")

    @field_validator("annotations", "labels", "node_selector", mode="before")
    @classmethod
    def _flags_as_text(cls, values: Any) -> Any:
        return {key: _as_text(value) for key, value in values.items()} if isinstance(values, dict) else values

    @field_validator("platform")
    @classmethod
    def _is_known(cls, platform: str) -> str:
        return known_platform(platform)

    @field_validator("memory")
    @classmethod
    def _is_a_size(cls, size: str) -> str:
        as_quantity(size)
        return size

    @model_validator(mode="after")
    def _follows_provision(self) -> Self:
        """Fill in all that is known before the cluster exists, so that plans and dry runs have it too."""
        if not self.provision:
            return self
        if self.context or self.namespace not in ("", "default"):
            raise ValueError(
                "leave out context and namespace: provision has a kubeconfig of its own, and makes the "
                "volume and the RDMA claim in the namespace default"
            )
        machine = GKE_MACHINES[self.provision.machine_type]
        self.platform = self.platform or machine.platform
        self.gpus_per_node = self.gpus_per_node or load_platform(machine.platform).gpus_per_node
        self.node_selector = self.node_selector or {"cloud.google.com/gke-accelerator": machine.accelerator}
        self.resource_claims = self.resource_claims or ["default-rdma"]
        usual = [
            Volume(claim=GKE_CLAIM, mount=GKE_MOUNT),
            Volume(host_path=GKE_GIB, mount="/usr/local/gib", read_only=True),
        ]
        mounts = {volume.mount for volume in self.volumes}
        self.volumes = [*self.volumes, *(volume for volume in usual if volume.mount not in mounts)]
        return self

    @property
    def workdir_goes_with_cluster(self) -> bool:
        """Whether it lies on a volume that the teardown of a provisioned cluster may not keep."""
        volume = self.volume_of(self.workdir)
        return volume is not None and volume.claim != GKE_CLAIM and not volume.nfs

    @model_validator(mode="after")
    def _can_run_a_pod(self) -> Self:
        if not self.container.image:
            raise ValueError("container.image is needed: on Kubernetes every job runs in a container")
        mounts = [volume.mount for volume in self.volumes]
        if twice := next((mount for mount in mounts if mounts.count(mount) > 1), None):
            raise ValueError(f"two volumes are mounted at {twice}")
        volume = self.volume_of(self.workdir)
        if volume is None or volume.read_only:
            raise ValueError(
                f"workdir {self.workdir} must lie under the `mount` of one of the writable `volumes`, "
                "or what a pod writes there is lost with the pod"
            )
        return self

    @property
    def outlives_nodes(self) -> bool:
        return self.train_as == "job"

    def volume_of(self, path: str) -> Volume | None:
        """The volume that holds a path."""
        normal = PurePosixPath(posixpath.normpath(path))
        holders = [volume for volume in self.volumes if normal.is_relative_to(volume.mount)]
        return max(holders, key=lambda volume: len(volume.mount), default=None)

    def relative_to(self, folder: Path) -> Self:
        changes: dict[str, Any] = {}
        if self.kubeconfig and not self.kubeconfig.startswith("~"):
            changes["kubeconfig"] = str(folder / self.kubeconfig)
        if (setup := self.setup.relative_to(folder)) != self.setup:
            changes["setup"] = setup
        return self.model_copy(update=changes) if changes else self
