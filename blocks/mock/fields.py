"""The keys of the mock's cluster file."""

import os
import sys
from pathlib import Path
from typing import ClassVar, Literal, Self

from pydantic import Field, field_validator, model_validator

from blocks.job import JobSpec
from blocks.platforms import domain_size, known_platform
from blocks.settings import ClusterSettings
from jobs.contract.settings import Settings
from jobs.contract.suggest import did_you_mean

TRAINING_FAULTS = ("dies", "hangs", "preempted")
"""The scheduler strikes with these."""
GPU_DEFECTS = ("gpu_error", "nan", "straggler", "wrong_answer")
"""Training's own processes act these out."""
_STRIKE_ONCE = (*TRAINING_FAULTS, "nan")
_FROM_A_STEP = ("gpu_error", "straggler")


class Fault(Settings):
    """A node's lasting defect, or something that strikes each run's training once."""

    kind: Literal[
        "slow_link", "gpu_memory", "wrong_values", "dcgm_down", "slow_gpu", "wrong_answer", "bad_switch",
        "slow_nic", "bad_link",
        "dies", "hangs", "preempted", "nan", "gpu_error", "straggler",
    ] = Field(description="Those from dies on show only in training.")  # fmt: skip
    node: str = Field("", description="The node. If empty, a fault that strikes once takes the job's last.")
    peer: str = Field("", description="For bad_link: a node of the NVLink domain at its other end.")
    at_step: int = Field(0, ge=0, description="The step at which a training fault strikes.")

    @model_validator(mode="after")
    def _is_placed(self) -> Self:
        if bool(self.peer) != (self.kind == "bad_link"):
            raise ValueError("bad_link needs a peer, and no other fault takes one")
        if self.kind in _STRIKE_ONCE:
            if not self.at_step:
                raise ValueError(f"{self.kind} needs at_step")
        elif self.kind in _FROM_A_STEP:
            if not self.node:
                raise ValueError(f"{self.kind} needs a node")
        elif self.at_step or not self.node:
            raise ValueError(f"{self.kind} needs a node, and takes no at_step")
        return self


class MockFields(ClusterSettings):
    simulated: ClassVar[bool] = True
    poll_seconds: ClassVar[tuple[float, float]] = (0.1, 0.5)

    simulated_gpus: ClassVar[int] = 8

    kind: Literal["mock"] = Field("mock", description="The kind of cluster.")
    workdir: str = Field("./runs", description="The folder that holds runs and prepared data.")
    nodes: int = Field(8, ge=1, le=1024, description="How many nodes there are: node-00, node-01 and so on.")
    nodes_per_switch: int = Field(0, ge=0, description="How many nodes share a switch. 0: no topology.")
    faults: list[Fault] = Field([], description="Faults to inject.")

    @field_validator("platform")
    @classmethod
    def _is_known(cls, platform: str) -> str:
        return known_platform(platform)

    @model_validator(mode="after")
    def _faults_name_nodes(self) -> Self:
        names = self.node_names()
        for fault in self.faults:
            for node in filter(None, (fault.node, fault.peer)):
                if node not in names:
                    problem = f'faults: there is no "{node}" among {names[0]} to {names[-1]}.'
                    raise ValueError(problem + did_you_mean(node, names))
            self._check_topology(fault)
        return self

    def _check_topology(self, fault: Fault) -> None:
        if fault.kind == "bad_switch" and not self.switches():
            raise ValueError("faults: bad_switch needs nodes_per_switch or nodes_per_domain")
        if fault.kind in ("slow_nic", "bad_link") and not (domains := self.domains()):
            raise ValueError(f"faults: {fault.kind} needs nodes_per_domain")
        if fault.kind == "bad_link" and domains[fault.node] == domains[fault.peer]:
            raise ValueError("faults: a bad_link's node and peer must lie in different NVLink domains")

    def node_names(self) -> list[str]:
        return [f"node-{number:02d}" for number in range(self.nodes)]

    def switches(self) -> dict[str, str]:
        size = self.nodes_per_switch
        own = {name: f"switch-{place // size}" for place, name in enumerate(self.node_names()) if size}
        return own or self.domains()

    def domains(self) -> dict[str, str]:
        size = domain_size(self)
        return {name: f"domain-{place // size}" for place, name in enumerate(self.node_names()) if size}

    def interpreter(self) -> str:
        return self.python or sys.executable

    def job_env(self, job: JobSpec) -> dict[str, str | None]:
        return {**job.env, **self.env}

    def locate(self, path: str) -> str:
        return os.path.abspath(os.path.expanduser(path))

    def relative_to(self, folder: Path) -> Self:
        return self.model_copy(
            update={"workdir": self.locate(str(folder / os.path.expanduser(self.workdir)))}
        )
