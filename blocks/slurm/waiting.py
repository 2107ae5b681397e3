"""Telling a job that merely waits from one that can never start."""

import re
import time
from collections.abc import Callable

from blocks.job import State, Status
from blocks.slurm.nodes import NodeRow, in_partition
from blocks.slurm.parse import Row, expand

DOUBT_SECONDS = 20.0
"""Slurm gives some reasons for a moment only, as after a restart of the controller."""

_LOWER = "Lower the stage's `resources`, or choose another partition or `qos`."
_TOO_MUCH = (
    "no node of its partition has what it asks for ({}).\nCompare `gpus_per_node`, `gpu_type`, `cpus`, "
    "`memory` and `constraint` with `sinfo -o '%P %G %c %m %f'`."
)
_NEVER = {
    # sbatch would refuse such a job, but doesn't look at one that is held.
    r"BadConstraints": _TOO_MUCH,
    r"DependencyNeverSatisfied": "a job that it depends on has failed. Correct --dependency in sbatch_args.",
    r"(QOS|Assoc)Max\w*Per(Job|Node)\w*|MaxMemPerLimit": f"it is over a job's limit ({{}}). {_LOWER}",
    r"QOSMin\w+": "it asks for less than its QoS demands ({}). Give the stage another `partition` or `qos`.",
}
_NEVER_IF_IT_LASTS = {
    r"PartitionConfig": _TOO_MUCH,
    r"Invalid(Account|QOS)|(Account|QOS)NotAllowed|Job's (account|QOS) not permitted.*": "Slurm says {}. "
    "Correct `account` or `qos`.",
    r"ReservationDeleted": "its reservation was deleted. Correct `reservation`.",
}
_NODES_AWAY = re.compile(r"ReqNodeNotAvail|Nodes required for job are DOWN|Resources")
_PLAIN_WORDS = {
    "Resources": "for free nodes",
    "Priority": "behind other jobs",
    "JobHeldUser": "held",
    "JobHeldAdmin": "held by an admin",
    "JobArrayTaskLimit": "for its turn under max_parallel",
}


class Waiting:
    def __init__(self) -> None:
        self._doubted_since: dict[str, float] = {}

    def status(self, row: Row, nodes: Callable[[], list[NodeRow]]) -> Status:
        """`nodes` costs a call to Slurm, and is asked only for a reason that needs it."""
        if why := _certain(row, nodes):
            return Status(State.CANNOT_START, why)
        if lasting := _lasting_obstacle(row, nodes):
            now = time.monotonic()
            if now - self._doubted_since.setdefault(row.job_id, now) >= DOUBT_SECONDS:
                return lasting
        elif row.reason != "JobArrayTaskLimit":
            self._doubted_since.pop(row.job_id, None)
        reason = "" if row.reason == "None" else row.reason
        return Status(
            State.WAITING, f"{reason}: {_PLAIN_WORDS[reason]}" if reason in _PLAIN_WORDS else reason
        )


def _explained(table: dict[str, str], reason: str) -> str:
    return next((text.format(reason) for pattern, text in table.items() if re.fullmatch(pattern, reason)), "")


def _certain(row: Row, nodes: Callable[[], list[NodeRow]]) -> str:
    if row.reason not in ("PartitionNodeLimit", "PartitionTimeLimit") or "," in row.partition:
        # With several partitions, the reason may hold for one of them only.
        return _explained(_NEVER, row.reason)
    members = in_partition(nodes(), row.partition)
    if row.reason == "PartitionTimeLimit":
        longest = members[0].longest if members else "less"
        return (
            f'it asks for {row.time_limit}, and partition "{row.partition}" allows {longest} '
            f"({row.reason}).\nLower `time_limit` or choose another partition."
        )
    most = int(members[0].most_nodes) if members and members[0].most_nodes.isdigit() else len(members)
    limit = f"has {len(members)}" if most >= len(members) else f"allows a job {most}"
    if row.node_count <= min(most, len(members)):
        limit = "takes no job of that size"
    return (
        f'it asks for {row.node_count} nodes, and partition "{row.partition}" {limit} ({row.reason}).\n'
        "Change the number of nodes (train.nodes, for training) or choose another partition."
    )


def _lasting_obstacle(row: Row, nodes: Callable[[], list[NodeRow]]) -> Status | None:
    if why := _explained(_NEVER_IF_IT_LASTS, row.reason):
        return Status(State.CANNOT_START, why)
    if not _NODES_AWAY.match(row.reason):
        return None
    members = in_partition(nodes(), row.partition)
    if out := _in_the_way(row, members, [node for node in members if node.is_out_for_good]):
        fix = "Have them resumed, or ask for fewer or other nodes."
        why = f"it needs nodes that are out of service: {out}.\n{fix}"
        return Status(State.CANNOT_START, why, lacks_nodes=True)
    if out := _in_the_way(row, members, [node for node in members if node.is_out]):
        return Status(State.WAITING, f"it needs nodes that should come back: {out}.", lacks_nodes=True)
    return None


def _in_the_way(row: Row, members: list[NodeRow], out: list[NodeRow]) -> str:
    """Describe the nodes among those that are `out` that the job can't do without."""
    if len(members) - len(out) >= row.node_count:
        required = set(expand(row.required_nodes))
        out = [node for node in out if node.name in required]
    listed = ", ".join(f"{node.name} is {node.state} ({node.reason})" for node in out[:5])
    return listed + (", and more" if out[5:] else "")
