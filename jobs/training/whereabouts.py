"""A rank's account of where it stands, from its stack and torch's flight recorder. It imports no torch."""

import json
import os
import re
import sys
import threading
import time
import traceback
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any

from jobs.contract.atomic import write_atomically
from jobs.contract.hangs import DISK_SUFFIX, HANG_FOLDER, Collectives, Whereabouts
from jobs.contract.placement import ATTEMPT, Placement

_DISK_CODE = re.compile(
    r"/(batches|sequences|samples|dataloader|metrics|events|rephasing)\.py:|/checkpoints/\w+\.py:"
)
"""What reads tokens or writes logs and checkpoints."""
_SLOW_DISK_SECONDS = 2


def record_collectives() -> None:
    """Call before NCCL starts. Only with timing does its recorder tell which collectives have started."""
    os.environ.setdefault("TORCH_FR_BUFFER_SIZE", os.environ.get("TORCH_NCCL_TRACE_BUFFER_SIZE", "2000"))
    os.environ.setdefault("TORCH_NCCL_ENABLE_TIMING", "1")


def tell(rank: int) -> None:
    report = Whereabouts(rank=rank, node=Placement().node, stack=_main_stack())
    for trace in _traces():
        names = {str(entry["pg_id"]): entry["process_group"][0] for entry in trace.get("entries", [])}
        paired = {str(entry["pg_id"]) for entry in trace.get("entries", []) if entry["is_p2p"]}
        for number, status in trace.get("pg_status", {}).items():
            group = Collectives(*(int(status[f"last_{state}_collective"]) for state in Collectives._fields))
            if number in paired:
                report.awaits_neighbour |= group.enqueued > group.completed
            elif number in names:
                report.groups[names[number]] = group
    with suppress(KeyError, OSError):
        write_atomically(_path(rank), report.encode())
        if any(map(_DISK_CODE.search, report.stack)):
            _path(rank).with_suffix(DISK_SUFFIX).touch()
        else:
            _path(rank).with_suffix(DISK_SUFFIX).unlink(missing_ok=True)


def withdraw(rank: int) -> None:
    with suppress(KeyError, OSError):
        _path(rank).with_suffix(DISK_SUFFIX).unlink(missing_ok=True)
        _path(rank).unlink()


def is_disk_slow() -> bool:
    """Whether some rank says that it waits for a disk, or the shared one is too slow for it to say so."""
    began = time.monotonic()
    try:
        write_atomically(probe := _path(0).with_name(f".probe-{uuid.uuid4().hex}"), b"")
        probe.unlink()
        is_awaited = any(name.endswith(DISK_SUFFIX) for name in os.listdir(probe.parent))
    except (KeyError, OSError):
        return True
    return is_awaited or time.monotonic() - began > _SLOW_DISK_SECONDS


def _path(rank: int) -> Path:
    return Path(os.environ[ATTEMPT], HANG_FOLDER, f"{rank}.json")


def _main_stack() -> list[str]:
    frames = traceback.extract_stack(sys._current_frames()[threading.main_thread().ident or 0])
    return [f"{frame.filename}:{frame.lineno} in {frame.name}" for frame in frames]


def _traces() -> list[dict[str, Any]]:
    """gloo's and NCCL's, as far as this torch has them and has been imported."""
    c10d = sys.modules.get("torch._C._distributed_c10d")
    dumps = (getattr(c10d, name, None) for name in ("_dump_fr_trace_json", "_dump_nccl_trace_json"))
    return [json.loads(dump()) for dump in dumps if dump]
