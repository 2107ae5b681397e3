"""A stalled rank's hang dump: its stack, and its place in torch's flight recorder. This imports no torch.

Dumps go to a folder on the node, from which the agent copies them into its report, so a hang adds no write to
the shared disk. Only in a job without agents does each rank write its own file there.
"""

import json
import os
import secrets
import shutil
import sys
import tempfile
import threading
import traceback
from contextlib import suppress
from pathlib import Path
from typing import Any

from jobs.contract.atomic import write_atomically
from jobs.contract.hangs import HANG_FOLDER, Collectives, HangDump
from jobs.contract.placement import ATTEMPT, FENCE, Placement

NODE_DUMPS = "PF_HANG_DUMPS"
"""The node's folder of hang dumps. Set by whatever starts the ranks."""
_STALLED = ".stalled"
"""The suffix of a file for each rank that waited in the same place at its last two looks."""
_IN_MEMORY = "/dev/shm"


class NodeDumps:
    """The dumps of a node's ranks, as the agent or the launcher reads them."""

    def __init__(self) -> None:
        # Some sites put the temporary folder on the shared disk.
        home = _IN_MEMORY if os.access(_IN_MEMORY, os.W_OK) else tempfile.gettempdir()
        self.folder = Path(home, f"pretrain-flows-hang-{secrets.token_hex(8)}")

    def is_stalled(self, rank: int | str) -> bool:
        return (self.folder / f"{rank}{_STALLED}").exists()

    def collect(self) -> list[HangDump]:
        """Returns the dumps and removes them."""
        found = [HangDump.if_whole(path.read_bytes(), str(path)) for path in self.folder.glob("*.json")]
        shutil.rmtree(self.folder, ignore_errors=True)
        return list(filter(None, found))


class HangDumpWriter:
    """One rank's dump. A write that fails is passed over, since it must not stop the rank's watchdog."""

    def __init__(self, rank: int) -> None:
        name, on_node = f"{rank}.json", os.environ.get(NODE_DUMPS)
        shares = ATTEMPT in os.environ and FENCE not in os.environ
        self._on_node = Path(on_node, name) if on_node else None
        self._on_shared_disk = Path(os.environ[ATTEMPT], HANG_FOLDER, name) if shares else None
        self._latest: HangDump | None = None
        self._shared: HangDump | None = None

    def update(self, dump: HangDump) -> None:
        is_stalled, self._latest = dump.waits and dump == self._latest, dump
        if path := self._on_node:
            with suppress(OSError):
                path.parent.mkdir(mode=0o700, exist_ok=True)
                write_atomically(path, dump.encode())
                if is_stalled:
                    path.with_suffix(_STALLED).touch()
                else:
                    path.with_suffix(_STALLED).unlink(missing_ok=True)

    def share(self) -> None:
        """In a job without agents, copy the dump to the shared disk unless it is already there."""
        if self._on_shared_disk and self._latest and self._latest != self._shared:
            with suppress(OSError):
                write_atomically(self._on_shared_disk, self._latest.encode())
                self._shared = self._latest

    def withdraw(self) -> None:
        with suppress(OSError):
            if self._on_node and self._latest:
                self._on_node.with_suffix(_STALLED).unlink(missing_ok=True)
                self._on_node.unlink(missing_ok=True)
            if self._on_shared_disk and self._shared:
                self._on_shared_disk.unlink(missing_ok=True)
            self._latest = self._shared = None


def record_collectives() -> None:
    """Call before NCCL starts, to turn its flight recorder on."""
    os.environ.setdefault("TORCH_FR_BUFFER_SIZE", os.environ.get("TORCH_NCCL_TRACE_BUFFER_SIZE", "2000"))


def time_collectives() -> None:
    """Call before NCCL starts. Only with timing does its recorder tell which collectives have started."""
    # With one connection to the GPU, timing's events keep collectives from overlapping with compute.
    if os.environ.get("CUDA_DEVICE_MAX_CONNECTIONS") != "1":
        os.environ.setdefault("TORCH_NCCL_ENABLE_TIMING", "1")


def take_dump(rank: int, stack: list[str]) -> HangDump:
    dump = HangDump(rank=rank, node=Placement().node, stack=stack)
    for trace in _traces():
        entries = trace.get("entries", [])
        names = {str(entry["pg_id"]): entry["process_group"][0] for entry in entries}
        paired = {str(entry["pg_id"]) for entry in entries if entry["is_p2p"]}
        groups = {}
        for number, status in trace.get("pg_status", {}).items():
            group = Collectives(*(int(status[f"last_{state}_collective"]) for state in Collectives._fields))
            if number in paired:
                dump.awaits_neighbour |= group.enqueued > group.completed
            elif number in names:
                groups[names[number]] = group
        dump.groups |= groups
        dump.blocked_in = _oldest_pending(entries, groups) or dump.blocked_in
    return dump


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
