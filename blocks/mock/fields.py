"""The keys of the mock's cluster file."""

import os
import sys
from pathlib import Path
from typing import ClassVar, Literal, Self

from pydantic import Field, model_validator

from blocks.job import JobSpec
from blocks.settings import ClusterSettings
from jobs.contract.settings import Settings
from jobs.contract.suggest import did_you_mean

TRAINING_FAULTS = ("dies", "hangs", "preempted")


class Fault(Settings):
    """A node's lasting defect, or something that strikes each run's training once."""

    kind: Literal["slow_link", "gpu_memory", "wrong_values", "dcgm_down", "dies", "hangs", "preempted"] = (
        Field(description="dies, hangs and preempted strike training. The others show in validation.")
    )
    node: str = Field("", description="The node. If empty, a training fault strikes the job's last node.")
    at_step: int = Field(0, ge=0, description="The step at which a training fault strikes.")

    @model_validator(mode="after")
    def _is_placed(self) -> Self:
        if self.kind in TRAINING_FAULTS and not self.at_step:
            raise ValueError(f"{self.kind} needs at_step")
        if self.kind not in TRAINING_FAULTS and (self.at_step or not self.node):
            raise ValueError(f"{self.kind} needs a node, and takes no at_step")
        return self


class MockFields(ClusterSettings):
    simulated: ClassVar[bool] = True
    poll_seconds: ClassVar[tuple[float, float]] = (0.1, 0.5)

    kind: Literal["mock"] = Field("mock", description="The kind of cluster.")
    workdir: str = Field("./runs", description="The folder that holds runs and prepared data.")
    nodes: int = Field(8, ge=1, le=1024, description="How many nodes there are: node-00, node-01 and so on.")
    faults: list[Fault] = Field([], description="Faults to inject.")

    @model_validator(mode="after")
    def _faults_name_nodes(self) -> Self:
        names = self.node_names()
        for fault in self.faults:
            if fault.node and fault.node not in names:
                problem = f'faults: there is no "{fault.node}" among {names[0]} to {names[-1]}.'
                raise ValueError(problem + did_you_mean(fault.node, names))
        return self

    def node_names(self) -> list[str]:
        return [f"node-{number:02d}" for number in range(self.nodes)]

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
