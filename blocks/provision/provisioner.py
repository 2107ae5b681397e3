"""What a cloud must do to give a stage a cluster. Any call may raise `TransientError` or `Mistake`."""

from dataclasses import dataclass
from typing import Protocol, TypeVar, runtime_checkable

from jobs.contract.errors import Mistake
from jobs.contract.failures import Cause

PARTITION = "gpu"


class NotProvisioned(Mistake):
    def __init__(self, name: str, detail: str) -> None:
        advice = "`pretrain-flows provision` creates it, or waits for it."
        super().__init__(f'The cluster "{name}" {detail}. {advice}', Cause.NOT_PROVISIONED)


class ProvisionReport(Protocol):
    def note(self, text: str) -> None: ...

    def progress(self, fraction: float | None, text: str) -> None: ...

    def show(self, title: str, text: str) -> None: ...


@dataclass(frozen=True)
class Login:
    """What the cluster file's `ssh` section says. Either may be empty."""

    user: str = ""
    key_file: str = ""


@dataclass(frozen=True)
class Access:
    """How to reach a cluster that exists."""

    host: str
    user: str
    key_file: str
    known_hosts: str
    """A file for this machine alone, since clouds give an old address or name to a new machine."""
    partition: str
    proxy_command: str = ""
    new: bool = False
    """It has only just come up, so its services may still be starting."""


@dataclass(frozen=True)
class KubernetesAccess:
    """How to reach a Kubernetes cluster that exists."""

    kubeconfig: str
    new: bool = False


AnyAccess = TypeVar("AnyAccess", Access, KubernetesAccess, covariant=True)


class Provisioner(Protocol[AnyAccess]):
    def plan(self, report: ProvisionReport) -> AnyAccess:
        """Show all that `create` would make, and return placeholders. Needs no tool or credentials."""

    def create(self, report: ProvisionReport) -> AnyAccess:
        """Make what is missing and adopt the rest. Safe to repeat after a crash at any point."""

    def find(self) -> AnyAccess:
        """Reach what exists, and change nothing."""

    def inventory(self, storage: bool) -> list[str]:
        """What `destroy` would remove, in words."""

    def destroy(self, report: ProvisionReport, storage: bool) -> None:
        """Remove what is ours, and the shared storage only if told to. Safe to repeat."""


@runtime_checkable
class Repairer(Protocol):
    """A provisioner that can also repair nodes."""

    def repair(self, nodes: list[str], report: ProvisionReport) -> list[str]:
        """Do to these Slurm nodes what the settings ask, wait, and return those it was done to."""
