"""Read the `inventory KEY VALUE` lines that a node prints about itself, and find the odd node."""

import hashlib
import re
from collections import Counter
from dataclasses import dataclass, field

from jobs.validate.text import labelled_lines

_COMPARED = {
    "gpus": "GPU count",
    "gpu": "GPU",
    "driver": "driver",
    "nccl": "NCCL",
    "efa": "EFA",
    "mpi": "MPI",
    "ports": "count of network ports",
}


@dataclass(frozen=True)
class Inventory:
    gpu_ids: tuple[str, ...] = ()
    facts: dict[str, str] = field(default_factory=dict)
    """`gpus`, `gpu_ids`, `gpu`, `driver`, `nccl`, `efa`, `mpi`, `ports`, `ecc_errors` and `xids`."""
    tools: frozenset[str] = frozenset()
    """The programs that were found."""
    problem: str = ""
    """What nvidia-smi said in place of a GPU."""
    begun: bool = False
    complete: bool = False
    rows: dict[str, list[list[str]]] = field(default_factory=dict)
    """The cells of every line, by its key."""

    @property
    def hardware(self) -> str:
        """Stays with the GPUs, whatever the node is called."""
        return hashlib.sha256(" ".join(sorted(self.gpu_ids)).encode()).hexdigest()[:8] if self.gpu_ids else ""


def read(text: str) -> Inventory:
    values: dict[str, list[str]] = {}
    for _, line in labelled_lines(text):
        if found := re.match(r"inventory (\w+) +(\S.*)", line):
            values.setdefault(found[1], []).append(found[2].strip())
    cells = {
        key: [[cell.strip() for cell in line.split(",")] for line in lines] for key, lines in values.items()
    }
    rows = cells.get("gpu", [])
    gpus = {row[0]: row for row in rows if len(row) == 4 and row[0].startswith("GPU-")}
    facts: dict[str, str] = {key: values[key][0] for key in ("nccl", "efa", "mpi") if key in values}
    if gpus:
        _, models, drivers, errors = zip(*gpus.values(), strict=True)
        facts |= {
            "gpus": str(len(gpus)),
            "gpu_ids": ",".join(gpus),
            "gpu": " + ".join(sorted(set(models))),
            "driver": drivers[0],
            "ecc_errors": str(sum(int(count) for count in errors if count.isdecimal())),
        }
    if ports := {row[0] for row in cells.get("port", [])}:
        facts["ports"] = str(len(ports))
    if xids := sorted({int(xid) for xid in values.get("xid", []) if xid.isdecimal()}):
        facts["xids"] = ",".join(map(str, xids))
    problem = next((", ".join(row) for row in rows if row[0] not in gpus), "")
    return Inventory(
        tuple(gpus),
        facts,
        frozenset(values.get("tool", [])),
        problem,
        "begin" in values,
        "end" in values,
        cells,
    )


def oddities(inventories: dict[str, Inventory]) -> dict[str, list[str]]:
    """How each node differs from most of the others."""
    found: dict[str, list[str]] = {name: [] for name in inventories}
    for key, label in _COMPARED.items():
        values = {name: inventory.facts.get(key, "none") for name, inventory in inventories.items()}
        for usual, count in Counter(values.values()).most_common(1):
            for name, value in values.items():
                if value != usual and count > len(values) / 2:
                    found[name].append(f"its {label} is {value}, and most nodes have {usual}")
    return found
