"""What an engine has to say for itself. Recipes, data, progress, hang detection and healing are shared."""

from abc import ABC, abstractmethod
from typing import ClassVar

from blocks.job import JobSpec
from jobs.contract.events import Event, parse_event
from jobs.contract.train import TrainJob
from tasks.train.plan import Plan


class Engine(ABC):
    feeds: ClassVar[tuple[str, ...]] = ("convert", "evaluate", "export")
    """The later stages that can use its checkpoints. Selecting another is refused before any job."""

    @abstractmethod
    def check(self, plan: Plan) -> None:
        """Raise `Mistake` for what this engine can't do. The sizes that all need are checked already."""

    @abstractmethod
    def job(self, plan: Plan, task: TrainJob) -> JobSpec:
        """The command, inputs, tasks a node and variables of an attempt on `plan.nodes` nodes.

        The stage adds nodes, exclusions, GPUs, secrets, `train.python` and `train.image`. The job resumes
        by itself from `task.checkpoints`, and ends by publishing a `TrainedModel`.
        """

    def translate(self, line: str) -> Event | None:
        """The event of `jobs.contract.train` that a log line stands for."""
        return parse_event(line)
