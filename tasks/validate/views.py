"""A validation's findings, for people."""

from collections import Counter
from itertools import pairwise

from jobs.contract.validation import Health
from tasks.reporting.views import HeatMap, Table
from tasks.validate.plan import fold

_WORST_FIRST = ("faulty", "misconfigured", "untested", "healthy")


def title(run_name: str, cluster_name: str) -> str:
    return f"{run_name}-{cluster_name}" if cluster_name else run_name


def headline(health: Health) -> str:
    counts = Counter(node.verdict for node in health.nodes.values())
    parts = [f"{counts['healthy']} of {len(health.nodes)} nodes healthy"]
    for verdict in _WORST_FIRST[:-1]:
        if names := [
            n for n, node in health.nodes.items() if node.verdict == verdict and not node.out_of_service
        ]:
            parts.append(f"{verdict}: {fold(names)}")
    if health.out_of_service:
        parts.append(f"down or drained: {fold(health.out_of_service)}")
    for kind in dict.fromkeys(each.kind for each in health.switches.values()):
        parts.append(
            f"bad {kind}: {', '.join(n for n, each in health.switches.items() if each.kind == kind)}"
        )
    return "; ".join(parts) + _simulated(health)


def findings(health: Health) -> list[str]:
    """A line for each thing that is wrong or odd. Nodes that share one share its line."""
    nodes: dict[str, list[str]] = {}
    for name, node in sorted(health.nodes.items(), key=lambda item: _WORST_FIRST.index(item[1].verdict)):
        explained = node.verdict == "healthy" or (health.cause and node.verdict == "untested" and node.check)
        verdict = [] if explained else [f"{node.verdict}: {node.reason}"]
        for text in verdict + [f"warning: {warning}" for warning in node.warnings]:
            nodes.setdefault(text, []).append(name)
    lines = [f"{fold(names)} {text}" for text, names in nodes.items()]
    lines += [
        f"{each.title(name)}{f' ({fold(each.nodes)})' * (each.kind != 'link')} is at fault: {each.reason}"
        for name, each in health.switches.items()
    ]
    done = {"Drained": health.drained, "Returned to service": health.resumed}
    return lines + [f"{what}: {fold(names)}." for what, names in done.items() if names] + health.notes


def node_table(health: Health) -> Table:
    rows = [
        {
            "node": name,
            "verdict": node.verdict,
            "reason": node.reason,
            "GB/s": node.bandwidth,
            **{key: node.inventory.get(key, "") for key in ("gpus", "gpu", "driver", "nccl", "efa", "mpi")},
            "warnings": "; ".join(node.warnings),
        }
        for name, node in sorted(health.nodes.items(), key=lambda item: _WORST_FIRST.index(item[1].verdict))
    ]
    return Table.model_validate({"key": "nodes", "title": headline(health), "rows": rows})


def heat_map(health: Health) -> HeatMap:
    """A larger group shows as the links between its neighbours. A probe that failed shows as 0."""
    cells = {}
    for pair in health.pairs:
        for one, other in pairwise(pair.nodes) if pair.result != "not_run" else ():
            cells[one, other] = cells[other, one] = pair.bandwidth or 0.0
    return HeatMap(
        key="bandwidth",
        title=f"all_reduce bus bandwidth{_simulated(health)}",
        unit="GB/s",
        cells=[(row, column, value) for (row, column), value in sorted(cells.items())],
    )


def _simulated(health: Health) -> str:
    return " (simulated)" if health.simulated else ""
