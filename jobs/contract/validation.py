"""What a validation is asked, and what it finds."""

import re
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field, field_validator, model_validator

from jobs.contract.paths import StoredPath
from jobs.contract.records import Record
from jobs.contract.settings import Duration, Settings

Verdict = Literal["healthy", "faulty", "misconfigured", "untested"]
Status = Literal["pass", "incomplete", "fail", "error"]
Check = Literal["inventory", "compute", "dcgm", "nccl"]
_GPU_TAG = re.compile(r" \[GPUs (\w+)\]$")


def _as_node_list(value: Any) -> Any:
    return ",".join(map(str, value)) if isinstance(value, list | tuple) else value


class ValidationSettings(Settings):
    """Which nodes are checked, how, and what happens to those that fail."""

    nodelist: Annotated[str, BeforeValidator(_as_node_list)] = Field(
        "", description="The nodes to check, as sinfo writes them: gpu-[01-08]. Empty: all."
    )
    nodes: int = Field(0, ge=0, description="How many nodes to check, idle ones first. 0: all.")
    dcgm: bool = Field(True, description="Run `dcgmi diag` on each node.")
    nccl: bool = Field(True, description="Run all_reduce between nodes.")
    compute: bool = Field(
        True, description="Compare the speed and the answers of all GPUs, in a few seconds."
    )
    dcgm_level: int = Field(3, ge=1, le=4, description="The diagnostic's level. 1 tests no hardware.")
    dcgm_image: str = Field(
        "", description="DCGM's container, by name or as a .sqsh. Empty: the host, or the cluster's pods."
    )
    dcgm_timeout: Duration = Field(0, description="The longest a diagnostic may run. 0: by its level.")
    probe: Literal["auto", "nccl-tests", "torch"] = Field(
        "auto", description="What runs all_reduce. auto: nccl-tests where there are GPUs and MPI, else torch."
    )
    nccl_tests_source: str = Field(
        "https://github.com/NVIDIA/nccl-tests/archive/refs/tags/v2.17.1.tar.gz",
        description="What to build all_reduce_perf from where it is missing: a URL, .tar.gz or folder.",
    )
    nccl_timeout: Duration = Field(600, gt=0, description="The longest one all_reduce probe may run.")
    message_mib: int = Field(
        0, ge=0, le=65536, description="The largest message, where bandwidth is read. 0: the platform's."
    )
    min_bandwidth: float = Field(
        0, ge=0, description="The least bus bandwidth of two nodes, in GB/s. 0: the platform's floor."
    )
    min_bandwidth_across: float = Field(
        0, ge=0, description="The same for two nodes in different NVLink domains. 0: the platform's floor."
    )
    min_share_of_median: float = Field(
        0, ge=0, lt=1, description="A node is slow under this share of the median. 0: 0.85, or 0.1 on CPUs."
    )
    group_size: int = Field(2, ge=2, description="Nodes in each all_reduce of the first round.")
    round_robin: bool = Field(False, description="Test every pair of nodes, in as many rounds as nodes.")
    start_within: Duration = Field(
        900, gt=0, description="How long a check may wait in the queue before its nodes count as busy."
    )
    drain: bool = Field(False, description="Drain faulty nodes, and resume those drained that now pass.")
    max_drained_share: float = Field(
        0, ge=0, le=1, description="The most of the fleet to keep drained. 0: a fifth, and at least one node."
    )
    untested_nights: int = Field(
        3, ge=1, description="Notify when a node has gone untested in this many validations in a row."
    )
    heartbeat: str = Field(
        "", description="A URL to ping after each validation, or where it is kept: env:, file: or block:NAME."
    )

    def runs(self, check: str | None) -> bool:
        return {"dcgm": self.dcgm, "nccl": self.nccl, "compute": self.compute}.get(check or "", True)

    @field_validator("heartbeat")
    @classmethod
    def _is_url_or_reference(cls, value: str) -> str:
        if value and not re.fullmatch(r"https?://\S+|(env|file|block):.+", value):
            raise ValueError("give an http(s) URL, or its place: env:NAME, file:PATH or block:NAME")
        return value

    @model_validator(mode="after")
    def _makes_sense(self) -> "ValidationSettings":
        if not (self.dcgm or self.nccl):
            raise ValueError("dcgm and nccl are both off, so no node would be tested; turn one on")
        if self.round_robin and self.group_size > 2:
            raise ValueError("round_robin tests pairs, so it can't go with a group_size above 2")
        return self


class NodeHealth(BaseModel):
    verdict: Verdict
    reason: str = ""
    check: Check | None = None
    """The check that it didn't pass."""
    suspect: bool = False
    """It has failed a test, but wasn't shown to be the cause. Training avoids it, and it isn't drained."""
    out_of_service: bool = False
    """It is untested because the scheduler has it as down or drained."""
    bandwidth: float | None = None
    """Its best bus bandwidth, in GB/s."""
    hardware: str = ""
    """A hash of its GPUs' ids, which changes when a cloud replaces the node under its old name."""
    inventory: dict[str, str] = {}
    warnings: list[str] = []

    @property
    def bad(self) -> bool:
        return self.verdict in ("faulty", "misconfigured")


class Pair(BaseModel):
    """One all_reduce between two or more nodes."""

    nodes: tuple[str, ...]
    round: int
    result: Literal["pass", "slow", "wrong", "error", "not_run"]
    bandwidth: float | None = None
    detail: str = ""
    on_sockets: tuple[str, ...] = ()
    """The nodes on which NCCL used TCP sockets."""


class BadSwitch(BaseModel):
    reason: str
    nodes: list[str]
    """Those behind it, which aren't blamed."""
    kind: Literal["switch", "NVLink domain", "link"] = "switch"
    """A link joins two NVLink domains, and has the nodes of one, without which a job doesn't cross it."""

    def title(self, name: str) -> str:
        return f"{self.kind[0].upper()}{self.kind[1:]} {name}"


class Health(Record):
    """What a validation found. `Health()` knows nothing, and avoids no node."""

    status: Status = "incomplete"
    simulated: bool = False
    cause: str = ""
    """What went wrong that no single node is to blame for."""
    rounds: int = 0
    pairs: list[Pair] = []
    method: str = ""
    """Stands for how bandwidth was measured. Empty where it can't be compared with other nights'."""
    nodes: dict[str, NodeHealth] = {}
    switches: dict[str, BadSwitch] = {}
    """Those that are at fault."""
    fleet: Pair | None = None
    """The all_reduce of all healthy nodes, where there are several switches."""
    notes: list[str] = []
    changes: list[str] = []
    """What is new since the run's earlier validations."""
    drained: list[str] = []
    resumed: list[str] = []
    folder: StoredPath = ""
    """Where its logs are, on the cluster."""

    @property
    def out_of_service(self) -> list[str]:
        return [name for name, node in self.nodes.items() if node.out_of_service]

    @property
    def avoid(self) -> dict[str, str]:
        """The nodes that training must keep off, each with a reason that names its GPUs."""
        return {name: self.tagged(name, n.reason) for name, n in self.nodes.items() if n.bad or n.suspect}

    def tagged(self, node: str, reason: str) -> str:
        """A reason to exclude a node, in the form that `still_excluded` can lift."""
        hardware = self._hardware(node)
        return f"{reason} [GPUs {hardware}]" if hardware else reason

    def still_excluded(self, excluded: dict[str, str]) -> dict[str, str]:
        """Earlier exclusions, under the names that their GPUs have now."""
        name_of = {node.hardware: name for name, node in self.nodes.items() if node.hardware}
        kept = {}
        for name, reason in excluded.items():
            tag = _GPU_TAG.search(reason)
            if tag and tag[1] in name_of:
                kept[name_of[tag[1]]] = reason
            elif not (tag and self._hardware(name)):
                kept[name] = reason
        return kept

    def _hardware(self, node: str) -> str:
        return self.nodes[node].hardware if node in self.nodes else ""
