"""A rank's account of where it stands, from its stack and torch's flight recorder. It imports no torch."""

import json
import os
import sys
import threading
import traceback
from typing import Any

from jobs.contract.hangs import Collectives, HangDump
from jobs.contract.placement import Placement


def record_collectives() -> None:
    """Call before NCCL starts, to turn its flight recorder on."""
    os.environ.setdefault("TORCH_FR_BUFFER_SIZE", os.environ.get("TORCH_NCCL_TRACE_BUFFER_SIZE", "2000"))


def time_collectives() -> None:
    """Call before NCCL starts. Only with timing does its recorder tell which collectives have started."""
    # With one connection to the GPU, timing's events keep collectives from overlapping with compute.
    if os.environ.get("CUDA_DEVICE_MAX_CONNECTIONS") != "1":
        os.environ.setdefault("TORCH_NCCL_ENABLE_TIMING", "1")


def locate(rank: int, stack: list[str]) -> HangDump:
    report = HangDump(rank=rank, node=Placement().node, stack=stack)
    for trace in _traces():
        entries = trace.get("entries", [])
        names = {str(entry["pg_id"]): entry["process_group"][0] for entry in entries}
        paired = {str(entry["pg_id"]) for entry in entries if entry["is_p2p"]}
        groups = {}
        for number, status in trace.get("pg_status", {}).items():
            group = Collectives(*(int(status[f"last_{state}_collective"]) for state in Collectives._fields))
            if number in paired:
                report.awaits_neighbour |= group.enqueued > group.completed
            elif number in names:
                groups[names[number]] = group
        report.groups |= groups
        report.blocked_in = _oldest_pending(entries, groups) or report.blocked_in
    return report


def main_stack() -> list[str]:
    """Returns the main thread's frames, innermost last."""
    # `extract_stack` would read each frame's source, which usually lies on the shared disk.
    frames = traceback.walk_stack(sys._current_frames()[threading.main_thread().ident or 0])
    return [f"{frame.f_code.co_filename}:{line} in {frame.f_code.co_name}" for frame, line in frames][::-1]


def _oldest_pending(entries: list[dict[str, Any]], groups: dict[str, Collectives]) -> str:
    """The group of the first collective that hasn't completed. The recorder lists the oldest first."""
    for entry in entries:
        name = entry["process_group"][0]
        if name in groups and entry["collective_seq_id"] > groups[name].completed:
            return str(name)
    return ""


def _traces() -> list[dict[str, Any]]:
    """gloo's and NCCL's, as far as this torch has them and has been imported."""
    c10d = sys.modules.get("torch._C._distributed_c10d")
    dumps = (getattr(c10d, name, None) for name in ("_dump_fr_trace_json", "_dump_nccl_trace_json"))
    return [json.loads(dump()) for dump in dumps if dump]
