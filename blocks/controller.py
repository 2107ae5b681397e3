"""What a cluster is asked, and answers, about a place for a run's controller."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from blocks.job import JobSpec, Resources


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
