"""The environment variables by which a cluster tells each of a job's processes where it stands."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from jobs.contract.errors import TransientError
from jobs.contract.failures import Cause

RECORDS = "PF_RECORDS"
"""The folder that takes the job's records, as `<element>.json`. Set by the flow."""
WORKDIR = "PF_WORKDIR"
"""The cluster's workdir, from which records' paths are stored. Set by the flow."""
SUCCESSOR = "PF_SUCCESSOR"
"""The ledger entry that the next attempt would have. Set by the flow."""
FENCE = "PF_FENCE"
"""The record that the job's next round would have. Set by the node's agent."""
ROUND = "PF_ROUND"
"""How often the job has restarted in place. Set by the node's agent."""
ATTEMPT = "PF_ATTEMPT"
"""The attempt's own folder, for logs and markers. Set by the flow."""
NETWORK_FIX = "PF_NETWORK_FIX"
"""What to do about NCCL's fallback to sockets, or empty where they are expected. Set by the flow."""
ARCHITECTURE = "PF_ARCHITECTURE"
"""The CPU that an environment is to be built for, where that is known. Set by the flow."""
MOCK_DEFECTS = "PF_MOCK_DEFECTS"
"""What simulated GPUs do wrong in training, as JSON. Set by the mock."""
AT_LIMIT = "at-limit"
"""In the attempt's folder: it stopped for its time limit, so the job that is queued behind it may go on."""
_DRIVER = Path("/proc/driver/nvidia/version")


def _variable(name: str, default: Any) -> Any:
    return field(default_factory=lambda: type(default)(os.environ.get(name) or default))


@dataclass(frozen=True)
class Placement:
    """Set by the cluster. The defaults are those of a program run by hand."""

    element: int = _variable("PF_ELEMENT", 0)
    node: str = _variable("PF_NODE", "localhost")
    node_rank: int = _variable("PF_NODE_RANK", 0)
    nodes: int = _variable("PF_NODES", 1)
    master_addr: str = _variable("PF_MASTER_ADDR", "127.0.0.1")
    master_port: int = _variable("PF_MASTER_PORT", 29500)
    gpus: int = _variable("PF_GPUS", 0)
    granted_cpus: int = _variable("PF_CPUS", 0)
    deadline: float = _variable("PF_DEADLINE", 0.0)
    """When the time limit ends the job, in Unix time, or 0."""
    started: float = _variable("PF_STARTED", 0.0)
    """When the job got this node, in Unix time, or 0."""
    batch_host: str = _variable("PF_BATCH_HOST", "")
    """The node that the job can't outlive, if there is one."""
    round: int = _variable(ROUND, 0)
    rounds_from_disk: int = _variable("PF_ROUNDS_FROM_DISK", 0)

    @property
    def cpus(self) -> int:
        """The cores that this process may keep busy."""
        visible = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        return min(self.granted_cpus or visible, visible)


def driver_version() -> str:
    """Return the version of the node's NVIDIA driver, even if the job has no GPU. It is empty without one."""
    with suppress(OSError):
        if found := re.search(r" (\d{3,}\.\d+(\.\d+)?) ", _DRIVER.read_text()):
            return found[1]
    return ""


def ensure_newest() -> None:
    """Call before publishing or pruning: an attempt that was given up for lost may still be running."""
    if any(os.path.exists(os.environ.get(name, "")) for name in (SUCCESSOR, FENCE)):
        raise TransientError("A newer attempt has taken over, so this one stops.", Cause.SUPERSEDED)
