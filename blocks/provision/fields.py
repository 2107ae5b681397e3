"""The keys of the `provision` and `build_image` sections of a cluster file."""

import ipaddress
import re
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from blocks.provision.provisioner import Login, Provisioner
from blocks.settings import VariableName
from jobs.contract.settings import Duration, SecretReference, Settings

_SHORTEST_IDLE = 600
_USUAL_HEAD, _ARM_HEAD = "m5.8xlarge", "m7g.8xlarge"
_WIDEST_PREFIX = 12
_LONGEST_GKE_NAME = 24
_WORD = r"^[A-Za-z0-9][A-Za-z0-9._-]*$"


class ProvisionSettings(Settings):
    """What every cloud is told."""

    local_paths: ClassVar[tuple[str, ...]] = ()
    """The settings that name a file or folder on the flow's own machine."""

    kind: str
    name: str = Field(
        description="The cluster's name, by which it is found again: lower-case letters, digits and dashes."
    )
    nodes: int = Field(2, ge=1, le=5000, description="How many GPU nodes to create.")
    timeout: Duration = Field(7200, gt=0, description="The longest to wait for one step of the cloud's.")
    idle_teardown: Duration = Field(
        0,
        description="Release a GPU node that has had no job for so long, until the next. 0: never.",
    )

    @model_validator(mode="after")
    def _can_scale_to_zero(self) -> Self:
        if self.idle_teardown and (why := self.why_nodes_stay()):
            raise ValueError(
                f"idle_teardown can't be had: {why}. Leave it out, and see the run file's teardown"
            )
        if 0 < self.idle_teardown < _SHORTEST_IDLE:
            raise ValueError("idle_teardown must be 10m or more, or nodes would go between a run's stages")
        return self

    def why_nodes_stay(self) -> str:
        """Why the cloud can't release idle nodes by itself, if it can't."""
        return f"{self.kind} doesn't scale a Slurm cluster to zero"

    @field_validator("name")
    @classmethod
    def _suits_every_cloud(cls, name: str) -> str:
        if len(name) > 30 or not re.fullmatch(r"[a-z][a-z0-9]*(-[a-z0-9]+)*", name):
            raise ValueError("use up to 30 lower-case letters, digits and single dashes, from a letter on")
        return name

    def provisioner(self, login: Login) -> Provisioner[Any]:
        raise NotImplementedError

    def goes_with_cluster(self, workdir: str) -> str:
        """The shared folder that can't outlive the cluster's machines, if results may be in one."""
        return ""

    def relative_to(self, folder: Path) -> Self:
        """Return these settings, with the paths of the flow's own machine read from the cluster file's
        folder.
        """
        given = {name: path for name in self.local_paths if (path := getattr(self, name))}
        paths = {name: str(folder / Path(path).expanduser()) for name, path in given.items()}
        return self.model_copy(update=paths)


class AwsSettings(ProvisionSettings):
    """What both of AWS's cluster services need. A prerequisite that isn't named is created."""

    region: str = Field(pattern=r"^[a-z]+(-[a-z]+)+-\d+$", description="The region, such as us-east-2.")
    zone: str = Field("", description="The zone of a new network, by name (us-east-2a) or id (use2-az1).")
    profile: str = Field("", description="The AWS profile. Empty: the usual chain of credentials.")
    subnet: str = Field("", description="An existing private subnet, with a route out, for the nodes.")
    security_group: str = Field("", description="With `subnet`: a group open to and from itself, for EFA.")
    bucket: str = Field("", description="An existing S3 bucket for the nodes' set-up scripts.")
    file_system: str = Field("", description="An existing FSx for Lustre file system, to mount at /fsx.")
    storage_gib: int = Field(1200, description="A new file system's size: 1200, or a multiple of 2400.")
    storage_throughput: Literal[125, 250, 500, 1000] = Field(
        250, description="A new file system's throughput, in MB/s for each TiB."
    )
    import_path: str = Field(
        "", pattern=r"^(s3://[^/]+.*)?$", description="An s3:// prefix whose files appear in /fsx/import."
    )
    mirror: str = Field(
        "",
        pattern=r"^(s3://[a-z0-9.-]+(/[\w./-]*)?)?$",
        description="A folder in S3 that the nodes may read and write, for `train.mirror`.",
    )
    volume_gib: int = Field(500, ge=50, le=16384, description="Each node's own disk, which holds images.")
    tags: dict[str, str] = Field({}, description="More tags for all that is created.")
    overrides: dict[str, Any] = Field({}, description="Merged over the cluster's config, in AWS's own keys.")

    @model_validator(mode="after")
    def _check_prerequisites(self) -> Self:
        if bool(self.subnet) != bool(self.security_group):
            raise ValueError("give subnet and security_group together, or neither for a new network")
        if not self.subnet and not self.zone:
            raise ValueError("give the zone that has your GPUs, or an existing subnet and security_group")
        if self.file_system and not self.subnet:
            raise ValueError("a new network can't reach file_system: give its subnet and security_group")
        if self.file_system and self.import_path:
            raise ValueError("import_path is for a new file system: link your own to S3 in the FSx console")
        if any(key.startswith(("pretrain-flows:", "aws:")) for key in self.tags):
            raise ValueError("tags that start with pretrain-flows: are ours, and those with aws: are AWS's")
        if self.storage_gib != 1200 and (self.storage_gib <= 0 or self.storage_gib % 2400):
            raise ValueError(f"storage_gib is {self.storage_gib}; FSx takes 1200, or a multiple of 2400")
        return self

    def goes_with_cluster(self, workdir: str) -> str:
        # Storage that `overrides` adds is deleted with the cluster unless it says otherwise.
        return "" if workdir.split("/")[1] == "fsx" else workdir


class ParallelClusterFields(AwsSettings):
    kind: Literal["parallelcluster"] = "parallelcluster"
    instance_type: str = Field("p5.48xlarge", pattern=_WORD, description="The GPU nodes' type.")
    head_type: str = Field(
        _USUAL_HEAD, pattern=_WORD, description=f"The head node's type. {_ARM_HEAD} beside GB200 nodes."
    )
    os: Literal["ubuntu2204", "ubuntu2404"] = Field("ubuntu2204", description="The nodes' system.")
    public_subnet: str = Field("", description="With `subnet`: the head node's. Empty puts it in `subnet`.")
    ssh_from: str = Field(
        "",
        pattern=r"^(\d+(\.\d+){3}/\d+)?$",
        description="The addresses that may reach SSH, as a CIDR. A new public head node needs it.",
    )
    key_pair: str = Field("", description="An existing EC2 key pair. Empty makes one from `ssh.key_file`.")
    efa: bool = Field(True, description="Join the nodes by EFA.")
    placement_group: bool = Field(
        True, description="Keep the nodes close together, in a new placement group."
    )
    capacity_reservation: str = Field("", pattern=r"^(cr-\w+)?$", description="A capacity reservation's id.")
    capacity_block: bool = Field(False, description="The reservation is a Capacity Block for ML.")
    ami: str = Field("", description="An AMI that already has ParallelCluster. Empty: AWS's own.")
    parent_ami: str = Field(
        "", description="An AMI, such as a Deep Learning AMI, to build the nodes' AMI on."
    )
    rollback: bool = Field(True, description="Let AWS remove a cluster that fails. false keeps it for study.")
    pcluster: str = Field("pcluster", description="The pcluster command, if it isn't on PATH.")

    @model_validator(mode="after")
    def _check_choices(self) -> Self:
        if self.ami and self.parent_ami:
            raise ValueError("give ami to use an image, or parent_ami to build one, but not both")
        if self.capacity_block and not self.capacity_reservation:
            raise ValueError("capacity_block needs the block's id in capacity_reservation")
        if self.public_subnet and not self.subnet:
            raise ValueError("public_subnet goes with subnet and security_group")
        if self.instance_type.startswith("p6e-gb") and self.head_type == _USUAL_HEAD:
            # ParallelCluster gives all nodes one image, so the head node must be Arm too.
            self.head_type = _ARM_HEAD
        return self

    def why_nodes_stay(self) -> str:
        return "a Capacity Block is paid for whether or not its nodes run" * self.capacity_block


_LIFECYCLE_COMMIT = "e1234e98fd8382f3c4bbef26ca0dbc675093f308"
_BROKEN_LIFECYCLE_COMMIT = "7217859f67bc693c52ff175ccc6082c41dbd7a1b"
"""Saved blocks hold it as the first release's default. Its GPU driver hotfix fails on the current AMI."""


class HyperPodFields(AwsSettings):
    local_paths = ("lifecycle_scripts",)

    kind: Literal["hyperpod"] = "hyperpod"
    instance_type: str = Field("ml.p5.48xlarge", description="The GPU nodes' type.")
    controller_type: str = Field("ml.m5.4xlarge", description="The controller's type.")
    login_type: str = Field(
        "ml.m5.4xlarge",
        description="The login node's type. Empty: no login node.",
    )
    role: str = Field(
        "", pattern=r"^(arn:.+:role/.+)?$", description="The ARN of an existing execution role."
    )
    training_plan: str = Field("", description="The ARN of a training plan that reserves the GPU nodes.")
    lifecycle_scripts: str = Field("", description="A folder with your on_create.sh. Empty: AWS's scripts.")
    lifecycle_commit: str = Field(
        _LIFECYCLE_COMMIT,
        pattern=r"^[0-9a-f]{40}$",
        description="The commit of awslabs/awsome-distributed-training that AWS's scripts come from.",
    )
    faulty_nodes: Literal["leave", "reboot", "replace"] = Field(
        "leave", description="What to do with nodes that validation finds faulty, before it runs again."
    )

    @field_validator("instance_type", "controller_type", "login_type")
    @classmethod
    def _is_sagemakers(cls, value: str, info: ValidationInfo) -> str:
        if not value.startswith("ml.") and (value or info.field_name != "login_type"):
            raise ValueError(f"HyperPod's types start with ml., as in ml.{value or 'm5.4xlarge'}")
        return value

    @field_validator("lifecycle_commit")
    @classmethod
    def _is_not_known_to_fail(cls, commit: str) -> str:
        return _LIFECYCLE_COMMIT if commit == _BROKEN_LIFECYCLE_COMMIT else commit


class NepheleFields(ProvisionSettings):
    local_paths = ("checkout",)

    kind: Literal["nephele"] = "nephele"
    checkout: str = Field(min_length=1, description="A recursive clone of Nephele, for this cluster alone.")
    cloud: Literal["azure", "oci"] = Field("azure", description="The cloud. The checkout must support it.")
    region: str = Field(min_length=1, description="The region, such as West US 2.")
    zone: str = Field("", description="The availability zone, such as 1.")
    node_type: Literal["x8a100", "x4v100"] = Field("x8a100", description="Nephele's type of node.")
    driver: str = Field(
        "535.129.03",
        pattern=r"^(\d+\.\d+\.\d+)?$",
        description="NVIDIA's driver, where the checkout pins an older one.",
    )
    credentials: dict[VariableName, SecretReference] = Field(
        {}, description="Where each of the cloud's variables is kept, if not in the environment already."
    )

    def goes_with_cluster(self, workdir: str) -> str:
        return "/nfs"


class GcpSettings(ProvisionSettings):
    """What the Cluster Toolkit is told of any cluster."""

    project: str = Field(min_length=1, description="The id of the Google Cloud project.")
    zone: str = Field(pattern=r"^[a-z]+-[a-z]+\d+-[a-z]$", description="The zone, such as us-central1-a.")
    reservation: str = Field("", description="The name of a reservation that holds the GPU nodes.")
    overrides: dict[str, Any] = Field({}, description="Merged over the blueprint, in the Toolkit's own keys.")

    @property
    def region(self) -> str:
        return self.zone.rpartition("-")[0]


class GcpToolkitFields(GcpSettings):
    local_paths = ("blueprint",)

    kind: Literal["gcp-toolkit"] = "gcp-toolkit"
    machine_type: str = Field("a2-ultragpu-8g", pattern=_WORD, description="The GPU nodes' type.")
    storage_gib: int = Field(2560, ge=2560, description="The size of the Filestore that is mounted at /home.")
    blueprint: str = Field("", description="Your own blueprint, in place of the one that is rendered.")

    def why_nodes_stay(self) -> str:
        return "your own blueprint decides that, by node_count_dynamic_max and suspend_time" * bool(
            self.blueprint
        )


class GkeMachine(NamedTuple):
    accelerator: str
    platform: str


GKE_MACHINES = {
    "a3-ultragpu-8g": GkeMachine("nvidia-h200-141gb", "gke-a3-ultra"),
    "a4-highgpu-8g": GkeMachine("nvidia-b200", "gke-a4"),
    "a4x-highgpu-4g": GkeMachine("nvidia-gb200", "gke-a4x"),
}
GKE_CLAIM, GKE_MOUNT = "shared", "/shared"
GKE_GIB = "/home/kubernetes/bin/gib"
"""Where each node keeps Google's NCCL plugin."""


def narrow_network(cidr: str) -> str:
    """The addresses as GKE writes them. Raises `ValueError` for more of them than any one team has."""
    network = ipaddress.IPv4Network(cidr)
    if network.prefixlen < _WIDEST_PREFIX:
        raise ValueError(
            f"{cidr} would open the control plane to much of the internet; give your own addresses, "
            "as in 203.0.113.7/32"
        )
    return str(network)


class GkeFields(GcpSettings):
    kind: Literal["gke"] = "gke"
    machine_type: Literal["a3-ultragpu-8g", "a4-highgpu-8g", "a4x-highgpu-4g"] = Field(
        "a4-highgpu-8g", description="The GPU nodes' type: 8 H200, 8 B200 or 4 GB200."
    )
    authorized_networks: list[str] = Field(
        min_length=1, description="The addresses that may reach the control plane, this machine's among them."
    )
    spot: bool = Field(False, description="Take Spot VMs, in place of a reservation.")
    version: str = Field("1.35", pattern=r"^1\.(3[5-9]|[4-9]\d)$", description="The version of Kubernetes.")
    storage_gib: int = Field(
        2560, ge=2560, description="The size of the Filestore that is mounted at /shared."
    )

    @field_validator("authorized_networks", mode="before")
    @classmethod
    def _takes_one(cls, networks: Any) -> Any:
        return [networks] if isinstance(networks, str) else networks

    @field_validator("authorized_networks")
    @classmethod
    def _are_narrow(cls, networks: list[str]) -> list[str]:
        return sorted(set(map(narrow_network, networks)))

    @field_validator("project", "reservation")
    @classmethod
    def _is_no_expression(cls, text: str) -> str:
        if not re.fullmatch(r"(\w[\w./:-]*)?", text):
            raise ValueError(f"{text!r} isn't a name of Google Cloud's")
        return text

    @model_validator(mode="after")
    def _can_be_had(self) -> Self:
        if len(self.name) > _LONGEST_GKE_NAME:
            raise ValueError(
                f"name may have {_LONGEST_GKE_NAME} characters, as a service account's begins with it"
            )
        if bool(self.reservation) == self.spot:
            raise ValueError(
                "Google has these machines only by reservation or as Spot VMs: give reservation or spot"
            )
        if self.is_gb200 and self.spot:
            raise ValueError(f"{self.machine_type} needs a reservation")
        if self.nodes % self.pools:
            raise ValueError(f"nodes must divide evenly among {self.pools} NVLink domains of up to 18 nodes")
        return self

    @property
    def is_gb200(self) -> bool:
        return self.machine_type == "a4x-highgpu-4g"

    @property
    def pools(self) -> int:
        """A pool of GB200s is one NVLink domain."""
        return -(-self.nodes // 18) if self.is_gb200 else 1

    def why_nodes_stay(self) -> str:
        return "GKE's autoscaler has no setting for how long a node may be idle"


class ImageBuild(Settings):
    """A training image to build on the cluster, which then takes the place of `container.image`."""

    base: str = Field(
        "",
        pattern=r"^([A-Za-z0-9][\w./:@-]*)?$",
        description="The NGC image to add to. Empty: build nothing.",
    )
    efa_installer: str = Field("1.43.2", pattern=_WORD, description="The version of AWS's EFA installer.")
    nccl_plugin: str = Field("1.16.3", pattern=_WORD, description="The version of aws-ofi-nccl.")
    nccl_tests: str = Field("2.16.9", pattern=_WORD, description="The version of nccl-tests.")
    steps: list[str] = Field([], description="More Dockerfile instructions, such as RUN pip install wandb.")
