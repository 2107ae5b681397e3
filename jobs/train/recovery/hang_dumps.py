"""Where a stalled rank's whereabouts are kept.

They go to a folder on the node, from which the agent copies them into its report. So a hang adds no write to
the shared disk. Only in a job without agents does each rank write its own file there.
"""

import os
import secrets
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

from jobs.contract.atomic import write_atomically
from jobs.contract.hangs import HANG_FOLDER, HangDump
from jobs.contract.placement import ATTEMPT, FENCE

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

    def tell(self, report: HangDump) -> None:
        is_stalled, self._latest = report.waits and report == self._latest, report
        if path := self._on_node:
            with suppress(OSError):
                path.parent.mkdir(mode=0o700, exist_ok=True)
                write_atomically(path, report.encode())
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
