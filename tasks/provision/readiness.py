"""What its scheduler says of a cluster, where the cloud only knows that its machines are on."""

from collections.abc import Callable, Collection

from blocks.cluster import Node
from blocks.connecting import connected
from blocks.provision.provisioner import ProvisionReport
from blocks.provision.waiting import Pending, wait
from blocks.slurm.scheduler import SlurmScheduler
from blocks.slurm.settings import SlurmSettings
from jobs.contract.errors import Mistake, PretrainError
from jobs.contract.failures import Cause

STARTUP_SECONDS = 1200.0
FINISHING_SECONDS = 120.0
"""A job stays in the queue for a while after it has ended."""


def await_slurm(cluster: SlurmSettings, count: int, report: ProvisionReport) -> None:
    """A new login node may refuse the key, or lack sinfo, until its start-up scripts have run."""
    up: list[Node] = []

    def look() -> Pending | None:
        try:
            with connected(cluster) as connection:
                up[:] = [node for node in connection.nodes.list() if node.state != "down"]
        except Mistake as mistake:
            if mistake.cause == Cause.HOST_KEY:
                raise
            return Pending(str(mistake))
        return None if len(up) >= count else Pending(f"{len(up)} of {count} nodes are up")

    if timeout := _timeout_of(lambda: wait("Slurm", look, report, STARTUP_SECONDS)):
        if not up:
            raise timeout
        report.note(f"Only {len(up)} of {count} nodes have joined Slurm.")


def await_gpus(list_nodes: Callable[[], list[Node]], count: int, report: ProvisionReport) -> None:
    """A Kubernetes node offers its GPUs only once its driver is installed."""

    def look() -> Pending | None:
        up = sum(node.state != "down" and node.gpus > 0 for node in list_nodes())
        return None if up >= count else Pending(f"{up} of {count} nodes offer GPUs")

    if timeout := _timeout_of(lambda: wait("the GPU nodes", look, report, STARTUP_SECONDS)):
        report.note(str(timeout))


def await_nodes(
    list_nodes: Callable[[], list[Node]], names: Collection[str], report: ProvisionReport
) -> None:
    """Wait for repaired nodes to rejoin. Validation tells of any that don't."""

    def look() -> Pending | None:
        down = [node.name for node in list_nodes() if node.name in names and node.state == "down"]
        return Pending(f"{len(down)} still down") if down else None

    _timeout_of(lambda: wait("the repaired nodes", look, report, STARTUP_SECONDS))


def unfinished_jobs(cluster: SlurmSettings, report: ProvisionReport) -> list[str]:
    """Anyone's, in any partition. A cluster that doesn't answer is an error, not an idle one."""

    def names() -> list[str]:
        with connected(cluster) as connection:
            assert isinstance(connection.scheduler, SlurmScheduler)
            return connection.scheduler.all_jobs()

    return lasting(names, report)


def lasting(list_jobs: Callable[[], list[str]], report: ProvisionReport) -> list[str]:
    """The jobs that are still there once those that were ending have had time to."""
    jobs: list[str] = []

    def look() -> Pending | None:
        jobs[:] = list_jobs()
        return Pending(f"{len(jobs)} jobs are running or waiting") if jobs else None

    timeout = _timeout_of(lambda: wait("the cluster's jobs", look, report, FINISHING_SECONDS))
    if timeout and not jobs:
        raise timeout
    return jobs


def _timeout_of(waiting: Callable[[], None]) -> PretrainError | None:
    try:
        waiting()
    except Mistake as mistake:
        if mistake.cause != Cause.TIMEOUT:
            raise
        return mistake
    return None
