"""Which nodes a validation covers. Fixed in a record, so that every flow that joins it runs the same jobs."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace

from ClusterShell.NodeSet import RESOLVER_NOGROUP, NodeSet, NodeSetException

from blocks.cluster import RESERVED, Node
from blocks.platforms import domain_size
from jobs.contract.errors import Mistake
from jobs.contract.records import Record
from jobs.contract.suggest import did_you_mean
from jobs.contract.validation import NodeHealth, ValidationSettings
from tasks.runtime.run import Run
from tasks.validate.checks import resources_of

_MOST_NODES = 100_000
_BROKEN_OFF = "pretrain-flows retest: its second test was broken off"
_OUR_REASON = re.compile(r"pretrain-flows (inventory|compute|dcgm|nccl|retest): ")


class ValidationPlan(Record):
    request: str = ""
    """Tells it from validations with other settings."""
    fresh_until: float = 0
    """After this time its results are too old for another flow to take up."""
    nodes: list[str]
    """Those to test."""
    left_out: dict[str, NodeHealth] = {}
    gpus: int = 0
    """How many each node should have."""
    fleet: int = 0
    drained: dict[str, str] = {}
    """Nodes that earlier validations drained, with the reasons that they gave."""
    escaped: dict[str, str] = {}
    """Those of them that an interrupted validation let back in, and that this one doesn't test."""
    notes: list[str] = []
    switches: dict[str, str] = {}
    """By node."""
    domains: dict[str, str] = {}
    """Each node's NVLink domain. Where there are any, they take the place of `switches`."""

    @property
    def reopened(self) -> dict[str, str]:
        """Drained nodes that are opened to this validation's jobs, to be tested."""
        return {node: self.drained[node] for node in self.nodes if node in self.drained}


def drain_reason(node: NodeHealth) -> str:
    return f"pretrain-flows {node.check}: {node.reason}"


def drained_for(reason: str) -> str:
    """The check for which a validation drained the node. Empty if someone else did, or nobody."""
    found = _OUR_REASON.match(reason)
    return found[1] if found else ""


def named_nodes(settings: ValidationSettings) -> list[str]:
    """The nodes of `nodelist`, once it is known to agree with `nodes`."""
    text = settings.nodelist.strip()
    size = sum(
        math.prod(_range_size(ranges) for ranges in re.findall(r"\[([^][]*)\]", pattern))
        for pattern in re.findall(r"(?:\[[^][]*\]|[^,\[])+", text)
    )
    if size > _MOST_NODES:
        raise Mistake(f"validation.nodelist names more than {_MOST_NODES:,} nodes.")
    try:
        names = (
            list(NodeSet(re.sub(r"[\s,]+", ",", text).strip(","), resolver=RESOLVER_NOGROUP)) if text else []
        )
    except (NodeSetException, ValueError) as error:
        raise Mistake(
            f'validation.nodelist: can\'t read "{text:.200}". Write it as sinfo does: gpu-[01-08,12].'
        ) from error
    if text and not names:
        raise Mistake(f'validation.nodelist: "{text}" names no node.')
    if names and settings.nodes not in (0, len(names)):
        raise Mistake(
            f"validation.nodes is {settings.nodes}, but the node list has {len(names)}. Leave one out."
        )
    return names


def _range_size(ranges: str) -> int:
    if re.search(r"\d{19}", ranges):
        return _MOST_NODES + 1
    spans = re.findall(r"(\d+)-(\d+)", ranges)
    return ranges.count(",") + 1 + sum(max(0, int(last) - int(first)) for first, last in spans)


def list_fleet(run: Run) -> dict[str, Node]:
    """List the nodes by name, with numbers in their order, so that neighbours are paired."""
    nodes = run.nodes.list(resources_of(run).partition)
    if any(node.state == "busy" for node in nodes):
        # The run's data jobs go beside its validation, whose checks wait for the nodes that those have.
        ours = run.dispatcher.preparing_on() - {run.own_node}
        nodes = [replace(n, state="idle") if n.state == "busy" and n.name in ours else n for n in nodes]
    nodes.sort(key=lambda node: re.sub(r"\d+", lambda number: number[0].zfill(12), node.name))
    return {node.name: node for node in nodes}


def expected_gpus(run: Run, fleet: dict[str, Node]) -> int:
    simulated = max((node.gpus for node in fleet.values()), default=0) if run.cluster.simulated else 0
    return simulated or resources_of(run).gpus_per_node


def make_plan(run: Run, settings: ValidationSettings, forgotten: dict[str, str]) -> ValidationPlan:
    """`forgotten` are the drained nodes that an interrupted validation let back in."""
    named = named_nodes(settings)
    fleet = list_fleet(run)
    gpus = expected_gpus(run, fleet)
    # Some sites don't tell the scheduler of their GPUs.
    offered = gpus if any(node.gpus for node in fleet.values()) else 0
    if (most := max((node.gpus for node in fleet.values()), default=0)) < offered:
        raise Mistake(f"gpus_per_node is {gpus}, but no node offers more than {most}.")
    without_gpus = [name for name, node in fleet.items() if offered and not node.gpus and name not in named]
    fleet = {name: node for name, node in fleet.items() if name not in without_gpus}
    drained = {name: node.reason for name, node in fleet.items() if drained_for(node.reason)}
    drained = {name: _BROKEN_OFF if why == RESERVED else why for name, why in drained.items()}
    drained |= {n: why for n, why in forgotten.items() if n in fleet and fleet[n].reason in ("", RESERVED)}
    plan = ValidationPlan(nodes=[], gpus=gpus, fleet=len(fleet), drained=drained)
    for node in _choose(fleet, named, settings.nodes):
        if health := _obstacle(node, drained.get(node.name, ""), settings, offered):
            plan.left_out[node.name] = health
        else:
            plan.nodes.append(node.name)
    plan.escaped = {
        name: reason
        for name, reason in forgotten.items()
        if name not in plan.nodes and (name not in fleet or fleet[name].reason in ("", RESERVED))
    }
    if settings.nccl:
        _add_topology(run, plan, len(fleet))
    if without_gpus:
        plan.notes.append(f"Left out, since they offer no GPU: {fold(without_gpus)}.")
    if not gpus:
        plan.notes.append("gpus_per_node is 0, so all_reduce runs between CPUs and says nothing of GPUs.")
    return plan


def _add_topology(run: Run, plan: ValidationPlan, fleet: int) -> None:
    if not (size := domain_size(run.cluster)):
        known = run.nodes.switches()
        plan.switches = {node: known[node] for node in plan.nodes if node in known}
    elif known := run.nodes.domains():
        # A node whose domain isn't named is held only to the bandwidth between domains.
        plan.domains = {node: known.get(node, f"of {node}") for node in plan.nodes}
    elif fleet <= size:
        plan.domains = dict.fromkeys(plan.nodes, "of all nodes")
        plan.notes.append("The cluster names no NVLink domains, so all nodes are taken to share one.")
    else:
        raise Mistake(
            f"the cluster's {fleet} nodes lie in NVLink domains of {size}, but it doesn't say in which, so a "
            "slow pair can't be told from one that spans two.\nSlurm needs topology/block for that, and "
            "Kubernetes the label nvidia.com/gpu.clique. Or set validation.nccl to false."
        )


def _choose(fleet: dict[str, Node], named: list[str], count: int) -> list[Node]:
    if not fleet:
        raise Mistake("the cluster lists no nodes. Check the partition or the node selector.")
    if unknown := [name for name in named if name not in fleet]:
        hint = did_you_mean(unknown[0], list(fleet)) if len(unknown) == 1 else ""
        raise Mistake(f"validation.nodelist: there is no {fold(unknown)} among {fold(list(fleet))}.{hint}")
    if count > len(fleet):
        raise Mistake(f"validation.nodes is {count}, but there are only {len(fleet)}: {fold(list(fleet))}.")
    chosen = set(named or sorted(fleet, key=lambda name: fleet[name].state != "idle")[: count or None])
    return [node for name, node in fleet.items() if name in chosen]


def _obstacle(node: Node, drained: str, settings: ValidationSettings, gpus: int) -> NodeHealth | None:
    """What keeps the node from being tested."""
    if drained and node.state != "down":
        if not (settings.drain and settings.runs(drained_for(drained))):
            reason = f"it is drained ({drained}). A validation with --drain and that check tests it again"
            return NodeHealth(verdict="untested", reason=reason, suspect=True, out_of_service=True)
    elif node.state != "idle":
        return unavailable(node)
    if node.gpus < gpus:
        reason = f"it offers {node.gpus} of {gpus} GPUs. Check its GPUs and how the scheduler counts them."
        return NodeHealth(verdict="misconfigured", check="inventory", reason=reason)
    return None


def plan_after_failure(run: Run, nodes: Sequence[str], partners: int, paired: bool) -> ValidationPlan:
    """Plan the checks of a failed job's nodes, which may still show as busy, and up to `partners`
    idle ones.
    """
    fleet = list_fleet(run)
    plan = ValidationPlan(nodes=[], gpus=expected_gpus(run, fleet))
    for node in (
        fleet.get(name, Node(name, "down", reason="no longer listed")) for name in dict.fromkeys(nodes)
    ):
        if node.state in ("idle", "busy") and node.name != run.own_node:
            plan.nodes.append(node.name)
        elif node.state == "down":
            plan.left_out[node.name] = NodeHealth(verdict="faulty", reason=unavailable(node).reason)
        else:
            plan.left_out[node.name] = unavailable(node)
    idle = [
        n.name for n in fleet.values() if n.state == "idle" and n.gpus >= plan.gpus and n.name not in nodes
    ]
    if plan.nodes and partners:
        switches = run.nodes.domains() if domain_size(run.cluster) else run.nodes.switches()
        idle.sort(key=lambda name: switches.get(name) != switches.get(plan.nodes[0]))
        plan.nodes += idle[:partners]
    if paired:
        _add_topology(run, plan, len(fleet))
    return plan


def unavailable(node: Node) -> NodeHealth:
    reason = f"it is {node.state}" + (f" ({node.reason})" if node.reason else "")
    return NodeHealth(verdict="untested", reason=reason, out_of_service=node.state in ("down", "drained"))


def fold(names: list[str]) -> str:
    """Write node names as sinfo does, such as `gpu-[01-08]`."""
    return str(NodeSet.fromlist(names, resolver=RESOLVER_NOGROUP))
