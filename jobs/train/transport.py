"""Which network NCCL took between nodes. Only its log tells, and a fallback to TCP is otherwise silent."""

import os
import re
from pathlib import Path

from jobs.contract.errors import Mistake
from jobs.contract.events import emit
from jobs.contract.failures import Cause
from jobs.contract.placement import Placement

_FOLDER = "nccl"
_LOG_VARIABLE = "NCCL_DEBUG_FILE"
_NETWORK = re.compile(r"NCCL INFO Using network (\S.*)")
_MOST_WARNINGS = 5


def log_to_files() -> None:
    """Call before NCCL starts. At the level that names the network, its log would drown the job's own."""
    if Placement().nodes > 1 and _LOG_VARIABLE not in os.environ:
        (folder := _own_folder()).mkdir(parents=True, exist_ok=True)
        os.environ[_LOG_VARIABLE] = f"{folder}/%p.txt"
        if os.environ.get("NCCL_DEBUG", "").upper() != "TRACE":
            os.environ["NCCL_DEBUG"] = "INFO"
        if (parts := os.environ.get("NCCL_DEBUG_SUBSYS")) and not parts.startswith("^"):
            os.environ["NCCL_DEBUG_SUBSYS"] = f"{parts},INIT"


def network() -> str:
    """What this node's processes use, after their first collective. Empty if it wasn't logged."""
    names = {found[1].strip() for line in _lines() if (found := _NETWORK.search(line))}
    return "Socket" if "Socket" in names else min(names, default="")


def require_fast(name: str, fix: str) -> None:
    """`fix` is empty where sockets are expected."""
    if name == "Socket" and fix:
        raise Mistake(
            f"NCCL fell back to TCP sockets on {Placement().node}, which is many times slower. {fix}\n"
            f"Its log is in {_own_folder()}. To train so anyway, set train.allow_sockets.",
            Cause.SLOW_NETWORK,
        )


def report(fix: str, leads: bool) -> None:
    require_fast(name := network(), fix)
    if name and leads:
        emit("transport", network=name)


def show_warnings() -> None:
    """Print NCCL's warnings, since the log of a failed job would otherwise lack the reason."""
    for line in [line for line in _lines() if "NCCL WARN" in line][:_MOST_WARNINGS]:
        print(line, flush=True)


def _own_folder() -> Path:
    """Each node has its own, so that what a rank lists and reads doesn't grow with the job."""
    return Path.cwd() / _FOLDER / Placement().node


def _lines() -> list[str]:
    logs = _own_folder().glob("[0-9]*.txt")
    return [line for log in logs for line in log.read_text(errors="replace").splitlines()]
