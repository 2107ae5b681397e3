"""Where a run's controller goes on Slurm: a small job on a node that can be spared, or the login node."""

from dataclasses import replace
from typing import Any, cast

from blocks.cluster import Connection
from blocks.job import Container, JobSpec, Resources
from blocks.settings import ControllerHost, Training
from blocks.slurm.fields import SlurmFields
from blocks.slurm.login_node import ends_at_logout
from blocks.slurm.scheduler import SlurmScheduler
from jobs.contract.errors import Mistake

_NO_RESTART = "If the login node is restarted, the controller is gone until `resume --detach`."
_NO_NOTIFY = "The controller's node has no internet, so `notify` reaches only the cluster's own network."


def host_controller(cluster: SlurmFields, connection: Connection, training: Training) -> ControllerHost:
    host = _host(cluster, connection, training)
    if host.job.on_login_node and ends_at_logout(cast(SlurmScheduler, connection.scheduler).commands.shell):
        raise Mistake(
            "controller: the login node ends your processes when you log out (logind's KillUserProcesses).\n"
            "Set controller.partition to one of CPU nodes, or ask for `loginctl enable-linger` to be allowed."
        )
    return host


def _host(cluster: SlurmFields, connection: Connection, training: Training) -> ControllerHost:
    wishes = cluster.controller
    python = wishes.python or ("" if cluster.container.image else cluster.python)
    job = JobSpec((), service=True, container=Container(), python=python, resources=_resources(cluster))
    keys = cluster.model_dump(mode="json", exclude_unset=True, exclude={"ssh", "provision", "controller"})
    insists = wishes.place == "job" or bool(wishes.partition)
    on_login_node = ControllerHost(
        replace(job, on_login_node=True), keys, "on the login node", not cluster.ssh.host, (_NO_RESTART,)
    )
    if wishes.place == "login" or (cluster.internet == "login" and not insists):
        return on_login_node
    if (taken := _nodes_to_keep_off(connection, job.resources.partition, training)) is None:
        if insists:
            raise Mistake(
                f"controller: training may need every node of {_named(job.resources.partition)}.\n"
                "Set controller.partition to one of CPU nodes, or controller.place to login."
            )
        return replace(on_login_node, where="on the login node, since training may need every other")
    job, where = replace(job, excluded=taken), f"in {_named(job.resources.partition)}"
    if cluster.internet == "compute":
        return ControllerHost(replace(job, needs_internet=True), keys, where)
    keys["ssh"] = _way_to_login_node(cluster, connection)
    return ControllerHost(job, keys, where, warnings=(_NO_NOTIFY,))


def _named(partition: str) -> str:
    return f'partition "{partition}"' if partition else "the default partition"


def _resources(cluster: SlurmFields) -> Resources:
    """All keys are given, so that none of the cluster's, which suit GPU jobs, shows through."""
    wishes = cluster.controller
    usual = Resources() if wishes.partition else cluster
    chosen = {
        "cpus": 1,
        "memory": wishes.memory,
        "sbatch_args": wishes.sbatch_args,
        "partition": wishes.partition or cluster.partition,
        "account": wishes.account or cluster.account,
        "qos": wishes.qos or usual.qos,
        "time_limit": wishes.time_limit or usual.time_limit,
    }
    return Resources(**Resources().model_dump() | chosen)


def _nodes_to_keep_off(connection: Connection, partition: str, training: Training) -> tuple[str, ...] | None:
    """None if that leaves no node. One core in use keeps a job that wants the whole node waiting."""
    resources = training.resources
    offered, used = connection.nodes.list(partition), connection.nodes.list(resources.partition)
    counts_gpus = resources.gpus_per_node and any(node.gpus for node in used)
    needed = {node.name for node in used if training.nodes and (node.gpus or not counts_gpus)}
    if any(node.name not in needed and node.state in ("idle", "busy") for node in offered):
        return tuple(node.name for node in offered if node.name in needed)
    can_share = not (resources.gpus_per_node or resources.exclusive) and len(needed) > training.nodes
    return () if can_share else None


def _way_to_login_node(cluster: SlurmFields, connection: Connection) -> dict[str, Any]:
    """Downloads and installs are started there, which takes a shell on it."""
    landed_on = cast(SlurmScheduler, connection.scheduler).commands.shell.run("hostname").output.strip()
    return {"host": landed_on} | cluster.controller.ssh.model_dump(mode="json", exclude_unset=True)
