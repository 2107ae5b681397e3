"""Which nodes training has to choose from, and which of them it would rather do without."""

import time
from collections.abc import Collection, Sequence
from typing import NamedTuple

from blocks.cluster import Node
from jobs.contract.failures import Failure
from jobs.contract.records import Record
from jobs.contract.validation import Health
from tasks.runtime.ledger import Ledger
from tasks.runtime.run import Run
from tasks.runtime.work import Outcome
from tasks.train.engines.base import TrainingPlan
from tasks.train.recovery import blame

_SWITCHES_FILE = "switches.json"


class _BadSwitches(Record):
    nodes: dict[str, list[str]] = {}
    """Those behind each."""


def kept_off(ledger: Ledger, outcomes: Sequence[Outcome]) -> list[str]:
    """The nodes that are excluded or suspected. Those that only make room for a spare aren't."""
    now = time.time()
    common, failures = blame.in_every_failure(outcomes, excluded := ledger.excluded(), now)
    singled_out = common if len(common) == 1 and failures > 1 else []
    return sorted({*excluded, *blame.suspects(outcomes, now), *singled_out})


def has_spare(run: Run, ledger: Ledger, plan: TrainingPlan, outcomes: Sequence[Outcome]) -> bool:
    suspected = kept_off(ledger, outcomes)
    return any(node.state == "idle" and node.name not in suspected for node in capable_nodes(run, plan))


class Suspects(NamedTuple):
    named: dict[str, blame.Suspect]
    switches: dict[str, list[str]]
    common: list[str]

    @classmethod
    def of(
        cls, run: Run, ledger: Ledger, outcomes: Sequence[Outcome], excluded: Collection[str]
    ) -> "Suspects":
        path, now = f"{ledger.folder}/{_SWITCHES_FILE}", time.time()
        switches = _BadSwitches.if_whole(run.files.read(path), path) or _BadSwitches()
        return cls(
            blame.suspects(outcomes, now), switches.nodes, blame.in_every_failure(outcomes, excluded, now)[0]
        )

    def to_avoid(self, healthy: list[Node], plan: TrainingPlan, fault: Failure | None) -> list[str]:
        names = {node.name for node in healthy}
        named = [node for node in self.named if node in names]
        # Fewer nodes are better than one that keeps failing the job.
        repeaters = sum(self.named[node].strikes > 1 for node in named)
        spares = len(healthy) - plan.nodes
        if repeaters > spares and 0 < plan.settings.min_nodes <= len(healthy) - repeaters:
            return [node for node in named if self.named[node].strikes > 1]
        switches = [[node for node in behind if node in names] for behind in self.switches.values()]
        common = [node for node in self.common if node in names]
        return blame.to_avoid(named, switches, common, spares, len(free_nodes(healthy, fault)) - plan.nodes)


def enter_switches(run: Run, ledger: Ledger, health: Health) -> None:
    behind = {name: switch.nodes for name, switch in health.switches.items()}
    run.write(f"{ledger.folder}/{_SWITCHES_FILE}", _BadSwitches(nodes=behind))


def capable_nodes(run: Run, plan: TrainingPlan) -> list[Node]:
    nodes = run.nodes.list(run.resources("train").partition)
    # Not every scheduler counts GPUs, and a node that is down may show none.
    if not any(node.gpus for node in nodes):
        return nodes
    return [node for node in nodes if node.gpus >= plan.gpus_per_node or node.state == "down"]


def free_nodes(healthy: list[Node], fault: Failure | None) -> list[Node]:
    """Return the nodes that could train.

    After a fault, one that is busy with someone else's job is no spare.
    """
    ours = set(fault.nodes) if fault else set()
    return [node for node in healthy if node.state == "idle" or not fault or node.name in ours]
